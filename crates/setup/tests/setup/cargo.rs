//! Tests of Cargo's target directory and its cache.

use midwatch_api::Code;

use crate::fixture::Fixture;

const PRIVATE_TARGET: &str = "@/root/.midwatch-setup/cargo-target";

fn find_caches(fixture: &Fixture) -> Vec<String> {
    let directories = fixture.checkout.find_cache_directories(&fixture.environment);
    directories.iter().map(|directory| directory.display().to_string()).collect()
}

#[test]
fn shared_target_variable_is_replaced() {
    let mut fixture = Fixture::new();
    fixture.set_variable("CARGO_TARGET_DIR", "@/shared");
    fixture.set_variable("PATH", "@/shared/debug");
    fixture.prepare_checkout();
    assert_eq!(fixture.get_redirected("CARGO_TARGET_DIR"), PRIVATE_TARGET);
    assert_eq!(fixture.get_redirected("PATH"), format!("{PRIVATE_TARGET}/debug"));
    assert_eq!(fixture.read_file("root/.midwatch-setup/.gitignore"), "*\n");
    assert_eq!(find_caches(&fixture), [".midwatch-setup/cargo-target"]);
}

#[test]
fn shared_directory_in_a_config_is_overridden() {
    for (file, setting, expected) in [
        ("home/.cargo/config.toml", "build.target-dir = 'shared'", PRIVATE_TARGET),
        (".cargo/config", "build.build-dir = 'shared'", PRIVATE_TARGET),
        ("root/.cargo/config.toml", "build.target-dir = '../shared'", PRIVATE_TARGET),
        ("root/.cargo/config.toml", "build.build-dir = '{cargo-cache-home}/b'", PRIVATE_TARGET),
        ("root/.cargo/config.toml", "build.target-dir = 'output'", ""),
    ] {
        let fixture = Fixture::new();
        fixture.write_file(file, setting);
        assert_eq!(fixture.get_redirected("CARGO_BUILD_BUILD_DIR"), expected, "{setting}");
    }
}

#[test]
fn candidate_cannot_add_a_cache_directory() {
    let fixture = Fixture::new();
    fixture.write_tracked_file("Cargo.toml", "");
    fixture.write_file("root/planted/Cargo.lock", "");
    fixture.write_file("root/planted/target/CACHEDIR.TAG", "");
    fixture.create_symlink("root/target", "planted");
    assert_eq!(find_caches(&fixture), [""; 0]);
    std::fs::remove_file(fixture.get_path("root/target")).unwrap();
    fixture.write_file("root/target/artifact", "");
    assert_eq!(find_caches(&fixture), ["target"]);
}

#[test]
fn write_through_a_symlink_is_refused() {
    let mut fixture = Fixture::new();
    fixture.set_variable("CARGO_TARGET_DIR", "@/shared");
    fixture.create_symlink("root/.midwatch-setup", "@/source");
    let error = fixture.checkout.prepare(&fixture.environment, None).unwrap_err();
    assert_eq!(error.code, Code::SetupFailed);
    assert_eq!(fixture.checkout.source.read_dir().unwrap().count(), 0);
}

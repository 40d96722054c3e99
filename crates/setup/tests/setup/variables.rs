//! Tests of path redirection in environment variables.

use crate::fixture::Fixture;

#[test]
fn project_without_a_toolchain_is_not_modified() {
    let mut fixture = Fixture::new();
    fixture.checkout.is_confined = true;
    let plan = fixture.prepare_checkout();
    assert!(plan.commands.is_empty() && plan.descriptions.is_empty());
    assert_eq!(fixture.checkout.root.read_dir().unwrap().count(), 0);
    assert_eq!(fixture.checkout.redirect_environment(&fixture.environment), fixture.environment);
    assert_eq!(fixture.checkout.compute_fingerprint(&fixture.environment), "");
}

#[test]
fn paths_into_the_source_are_redirected() {
    let mut fixture = Fixture::new();
    fixture.create_symlink("link", "@/source");
    fixture.write_file("source copy/file", "");
    for (value, expected) in [
        ("@/source", "@/root"),
        ("@/source/", "@/root/"),
        ("@/source/deleted:/usr/lib:@/link/src", "@/root/deleted:/usr/lib:@/root/src"),
        ("-I@/source/include --config=@/source/a", "-I@/root/include --config=@/root/a"),
        ("sqlite:///@/source/db?mode=rw", "sqlite:///@/root/db?mode=rw"),
        ("-@/source", "-@/root"),
        ("@//other/../source/./a", "@/root/a"),
        ("@/source/../sibling", "@/source/../sibling"),
        ("@/source2 @/source copy/file", "@/source2 @/source copy/file"),
        ("relative@/source", "relative@/source"),
    ] {
        fixture.set_variable("VALUE", value);
        assert_eq!(fixture.get_redirected("VALUE"), expected);
    }
}

#[test]
fn tool_directories_stay_reachable_but_project_code_does_not() {
    let mut fixture = Fixture::new();
    fixture.write_tracked_file(".gitignore", "sdk/\ntarget/\n");
    fixture.set_variable("SDK_ROOT", "@/source/sdk");
    fixture.set_variable("MIDWATCH_HOME", "@/source/state");
    fixture.set_variable("PATH", "@/source/sdk/bin:@/source/target/debug:@/source/deleted");
    assert_eq!(
        fixture.get_redirected("PATH"),
        "@/root/sdk/bin:@/source/sdk/bin:@/root/target/debug:@/root/deleted"
    );
    assert_eq!(fixture.get_redirected("SDK_ROOT"), "@/source/sdk");
    assert_eq!(fixture.get_redirected("MIDWATCH_HOME"), "@/source/state");
}

#[test]
fn dotfiles_repository_keeps_the_home_directory() {
    let mut fixture = Fixture::with_layout("home", "home/.midwatch/root");
    fixture.write_tracked_file("bin/script", "");
    fixture.write_tracked_file(".config/tool", "");
    fixture.set_variable("PATH", "@/home/.cargo/bin:@/home/bin");
    fixture.set_variable("XDG_CONFIG_HOME", "@/home/.config");
    fixture.set_variable("PWD", "@/home");
    assert_eq!(fixture.get_redirected("HOME"), "@/home");
    assert_eq!(fixture.get_redirected("XDG_CONFIG_HOME"), "@/home/.config");
    assert_eq!(fixture.get_redirected("PWD"), "@/home/.midwatch/root");
    assert_eq!(
        fixture.get_redirected("PATH"),
        "@/home/.cargo/bin:@/home/.midwatch/root/bin:@/home/bin"
    );
}

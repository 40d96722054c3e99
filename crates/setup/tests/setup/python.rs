//! Tests of Python overlays and installs.

use std::fs::File;
use std::process::Command;
use std::time::SystemTime;

use crate::fixture::Fixture;

const MANIFEST: &str = "[project]\nname = 'calc'\ndependencies = []\n\
    [project.optional-dependencies]\ntest = ['pytest']\ndocs = ['sphinx']\n";

/// Creates a project, and an active virtualenv in `directory` whose `site-packages` is `lib/site`.
fn create_project(directory: &str) -> Fixture {
    let mut fixture = Fixture::new();
    let layout = serde_json::json!({
        "executable": format!("@/{directory}/bin/python"),
        "base_executable": "/bin/echo",
        "version": [3, 15, 1],
        "relative_site_directory": "lib/site",
        "site_directories": [format!("@/{directory}/lib/site")],
        "script_directories": [format!("@/{directory}/bin")],
    });
    fixture.write_executable(
        &format!("{directory}/bin/python"),
        &format!("#!/bin/sh\necho '{layout}'"),
    );
    fixture.write_file(&format!("{directory}/pyvenv.cfg"), "");
    for name in ["pip", "pytest"] {
        fixture.write_file(&format!("{directory}/lib/site/{name}-1.dist-info/RECORD"), "");
    }
    fixture.write_file(
        &format!("{directory}/lib/site/calc-1.dist-info/direct_url.json"),
        r#"{"url": "file://@/source", "dir_info": {"editable": true}}"#,
    );
    fixture.write_file(&format!("{directory}/lib/site/calc.pth"), "@/source/src\n");
    fixture.write_tracked_file("pyproject.toml", MANIFEST);
    fixture.write_tracked_file("src/calc/__init__.py", "");
    fixture.write_tracked_file(".gitignore", ".venv\n_version.py\n*.so\n");
    fixture.set_variable("VIRTUAL_ENV", &format!("@/{directory}"));
    fixture.set_variable("PATH", &format!("@/{directory}/bin:@/bin"));
    fixture
}

#[test]
fn editable_installs_resolve_to_the_root() {
    let fixture = create_project("source/.venv");
    fixture.write_file(
        "source/.venv/lib/site/__editable___finder.py",
        "MAPPING = {'a': '@/source/a'}",
    );
    fixture.write_file("source/.venv/lib/site/relative.pth", "../../../lib\nlocal.egg\n");
    assert_eq!(fixture.list_scripts(), [""; 0]);
    for (name, expected) in [
        ("00-midwatch.pth", "@/source/.venv/lib/site\n"),
        ("calc.pth", "@/root/src\n"),
        ("__editable___finder.py", "MAPPING = {'a': '@/root/a'}"),
        ("relative.pth", "@/root/lib\n@/source/.venv/lib/site/local.egg\n"),
    ] {
        assert_eq!(fixture.read_file(&format!("root/.venv/lib/site/{name}")), expected);
    }
    assert_eq!(fixture.get_redirected("PATH"), "@/root/.venv/bin:@/bin");
}

#[test]
fn external_virtualenv_has_an_overlay_even_with_a_configured_setup() {
    let mut fixture = create_project("venv");
    fixture.set_variable("UV_PROJECT_ENVIRONMENT", "@/other");
    fixture.checkout.prepare(&fixture.environment, Some("pip install -e .")).unwrap();
    assert_eq!(fixture.get_redirected("VIRTUAL_ENV"), "@/root/.midwatch-setup/venv0");
    assert_eq!(fixture.get_redirected("PATH"), "@/root/.midwatch-setup/venv0/bin:@/bin");
    assert_eq!(fixture.get_redirected("UV_PROJECT_ENVIRONMENT"), "");
    assert!(fixture.has_file("root/.midwatch-setup/venv0/pyvenv.cfg"));
}

#[test]
fn console_script_runs_the_interpreter_of_the_overlay() {
    let fixture = create_project("source/.venv");
    fixture.write_executable("source/.venv/bin/pytest", "#!@/source/.venv/bin/python\nmain()\n");
    fixture.prepare_checkout();
    let script = fixture.get_path("root/.venv/bin/pytest");
    let output = Command::new("/bin/sh").arg(&script).arg("-q").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{} -q\n", script.display()));
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

#[test]
fn non_editable_install_is_shadowed() {
    let fixture = create_project("source/.venv");
    fixture.write_file("source/.venv/lib/site/calc-1.dist-info/direct_url.json", "{}");
    fixture
        .write_file("source/.venv/lib/site/calc-1.dist-info/RECORD", "calc/a.py,,\ndeleted.py,,\n");
    fixture.prepare_checkout();
    assert!(fixture.read_file("root/.venv/lib/site/00-midwatch.pth").starts_with("@/root/src\n"));
    assert!(fixture.read_file("root/.venv/lib/site/deleted.py").starts_with("raise"));
}

#[test]
fn generated_files_are_copied_but_deleted_modules_are_not() {
    let fixture = create_project("source/.venv");
    for name in ["_version.py", "native.so", "deleted.py"] {
        fixture.write_file(&format!("source/src/calc/{name}"), "");
    }
    assert_eq!(fixture.list_scripts(), [""; 0]);
    assert!(
        fixture.has_file("root/src/calc/_version.py")
            && fixture.has_file("root/src/calc/native.so")
    );
    assert!(!fixture.has_file("root/src/calc/deleted.py"));
}

#[test]
fn extension_is_rebuilt_when_its_source_changes() {
    let fixture = create_project("source/.venv");
    fixture.write_file("source/src/calc/native.so", "");
    fixture.write_file("root/src/calc/native.c", "changed");
    assert_eq!(fixture.list_scripts(), ["@/root/.venv/bin/python -m pip install --editable ."]);
    assert!(!fixture.has_file("root/src/calc/native.so"));
}

#[test]
fn added_requirements_of_installed_extras_are_quoted() {
    let fixture = create_project("source/.venv");
    let manifest =
        MANIFEST.replace("'pytest'", "'pytest', 'six>1; $(id)'").replace("sphinx", "furo");
    fixture.write_file("root/pyproject.toml", &manifest);
    assert_eq!(
        fixture.list_scripts(),
        ["@/root/.venv/bin/python -m pip install -- 'six>1; $(id)'"]
    );
}

#[test]
fn requirements_added_since_the_users_install_are_installed() {
    let fixture = create_project("source/.venv");
    fixture.write_file(
        "source/.venv/lib/site/calc-1.dist-info/METADATA",
        "Requires-Dist: omitted\nRequires-Dist: sphinx; extra == 'docs'\n",
    );
    let manifest =
        MANIFEST.replace("[]", "['omitted', 'six']").replace("'pytest'", "'pytest', 'mock'");
    fixture.write_tracked_file("pyproject.toml", &manifest);
    assert_eq!(fixture.list_scripts(), ["@/root/.venv/bin/python -m pip install -- mock six"]);
}

#[test]
fn unchanged_requirements_file_is_tried_only_if_a_package_is_missing() {
    let fixture = create_project("source/.venv");
    fixture.write_tracked_file("requirements.txt", "pytest\ncolorama; os_name == 'nt'\n");
    assert_eq!(fixture.list_scripts(), [""; 0]);
    fixture.write_tracked_file("requirements.txt", "pytest\nsix\n");
    assert!(fixture.list_scripts()[0].contains("pip install --requirement=requirements.txt || "));
}

#[test]
fn uv_syncs_installed_extras_and_stale_extensions() {
    let fixture = create_project("source/.venv");
    fixture.write_executable("bin/uv", "");
    fixture.write_tracked_file("uv.lock", "");
    assert_eq!(fixture.list_scripts(), ["uv sync --frozen --inexact --extra=test"]);
    fixture.write_file("source/src/calc/native.so", "");
    fixture.write_file("root/src/calc/native.c", "changed");
    assert!(fixture.list_scripts()[0].contains(" --reinstall-package=calc "));
}

#[test]
fn symlink_in_place_of_the_overlay_is_replaced() {
    let fixture = create_project("source/.venv");
    fixture.create_symlink("root/.venv", "@/source/.venv");
    fixture.prepare_checkout();
    assert_eq!(fixture.read_file("source/.venv/lib/site/calc.pth"), "@/source/src\n");
    assert_eq!(fixture.read_file("root/.venv/lib/site/calc.pth"), "@/root/src\n");
}

#[test]
fn fingerprint_follows_site_packages_and_not_the_root() {
    let mut fixture = create_project("venv");
    let original = fixture.checkout.compute_fingerprint(&fixture.environment);
    fixture.checkout.root = fixture.get_path("missing");
    assert_eq!(fixture.checkout.compute_fingerprint(&fixture.environment), original);
    File::open(fixture.get_path("venv/lib/site"))
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH)
        .unwrap();
    assert_ne!(fixture.checkout.compute_fingerprint(&fixture.environment), original);
}

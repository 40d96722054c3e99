//! Tests of installing and copying `node_modules`.

use std::os::unix::fs::PermissionsExt;

use crate::fixture::Fixture;

const NPM_CI: &str = "npm ci --prefer-offline --no-audit --no-fund";

fn create_installed_workspace() -> Fixture {
    let fixture = Fixture::new();
    fixture.write_executable("bin/npm", "");
    fixture.write_tracked_file("package.json", r#"{"workspaces": ["packages/*"]}"#);
    fixture.write_tracked_file("packages/lib/package.json", "{}");
    fixture.write_file("source/node_modules/dependency/index.js", "");
    fixture
}

#[test]
fn workspace_is_installed_once_from_its_lockfile() {
    let mut fixture = create_installed_workspace();
    fixture.write_tracked_file("package-lock.json", "{}");
    fixture.write_file("source/packages/lib/node_modules/nested/index.js", "");
    fixture.checkout.prefix = "packages/lib".into();
    let plan = fixture.prepare_checkout();
    assert_eq!(plan.descriptions, ["`npm ci`, from package-lock.json"]);
    assert_eq!(plan.commands[0].directory, fixture.checkout.root);
}

#[test]
fn copy_resolves_workspace_packages_to_the_root() {
    let fixture = create_installed_workspace();
    fixture.write_file("root/packages/lib/index.js", "candidate");
    fixture.write_file("linked/index.js", "outside");
    fixture.write_file("source/packages/lib/node_modules/nested/index.js", "");
    fixture.write_file("source/node_modules/.cache/compiled.js", "");
    fixture
        .write_executable("source/node_modules/.bin/tool", "NODE_PATH=\"@/source/node_modules\"");
    fixture.create_symlink("source/node_modules/relative", "../packages/lib");
    fixture.create_symlink("source/node_modules/absolute", "@/source/packages/lib");
    fixture.create_symlink("source/node_modules/indirect", "../../source/packages/lib");
    fixture.create_symlink("source/node_modules/linked", "../../linked");
    assert_eq!(fixture.list_scripts(), [""; 0]);
    for name in ["relative", "absolute", "indirect"] {
        assert_eq!(fixture.read_file(&format!("root/node_modules/{name}/index.js")), "candidate");
    }
    assert_eq!(fixture.read_file("root/node_modules/linked/index.js"), "outside");
    assert_eq!(
        fixture.read_file("root/node_modules/.bin/tool"),
        "NODE_PATH=\"@/root/node_modules\""
    );
    assert!(fixture.has_file("root/packages/lib/node_modules/nested/index.js"));
    assert!(!fixture.has_file("root/node_modules/.cache"));
}

#[test]
fn node_modules_is_copied_without_a_manifest() {
    let fixture = Fixture::new();
    fixture.write_executable("source/node_modules/.bin/runner", "");
    fixture.prepare_checkout();
    assert!(fixture.has_file("root/node_modules/.bin/runner"));
    assert_eq!(fixture.read_file("root/node_modules/.gitignore"), "*\n");
}

#[test]
fn confined_checkout_installs_only_changed_dependencies() {
    let mut fixture = create_installed_workspace();
    fixture.checkout.is_confined = true;
    fixture.write_tracked_file("package-lock.json", "{}");
    assert_eq!(fixture.list_scripts(), [""; 0]);
    fixture.write_file("root/packages/lib/package.json", r#"{"dependencies": {"ms": "2"}}"#);
    assert_eq!(fixture.list_scripts(), [NPM_CI]);
}

#[test]
fn dependency_that_the_user_has_not_installed_yet_is_installed() {
    let fixture = create_installed_workspace();
    let manifest = r#"{"dependencies": {"dependency": "1"}, "devDependencies": {"ms": "2"}}"#;
    fixture.write_tracked_file("packages/lib/package.json", manifest);
    assert!(fixture.list_scripts()[0].starts_with("npm install"));
    fixture.write_file("source/packages/lib/node_modules/ms/index.js", "");
    assert_eq!(fixture.list_scripts(), [""; 0]);
}

#[test]
fn only_a_confined_pnpm_project_gets_a_private_runtime_directory() {
    let mut fixture = create_installed_workspace();
    fixture.checkout.is_confined = true;
    assert_eq!(fixture.get_redirected("XDG_RUNTIME_DIR"), "");
    fixture.write_tracked_file("pnpm-lock.yaml", "");
    fixture.prepare_checkout();
    assert_eq!(fixture.get_redirected("XDG_RUNTIME_DIR"), "@/root/.midwatch-setup/run");
    let metadata = fixture.get_path("root/.midwatch-setup/run").metadata().unwrap();
    assert_eq!(metadata.permissions().mode() & 0o777, 0o700);
    fixture.checkout.is_confined = false;
    assert_eq!(fixture.get_redirected("XDG_RUNTIME_DIR"), "");
}

#[test]
fn confined_copy_records_the_pnpm_store_of_the_checkout() {
    for (original, template) in [
        ("a: 1\nstoreDir: @/store/v10\n", "a: 1\nstoreDir: STORE\n"),
        ("{\n  \"storeDir\": \"@/store/v10\",\n", "{\n  \"storeDir\": STORE,\n"),
    ] {
        let mut fixture = create_installed_workspace();
        fixture.checkout.is_confined = true;
        fixture.write_file("source/node_modules/.modules.yaml", original);
        fixture.prepare_checkout();
        let expected = template.replace("STORE", "\"@/root/.midwatch-setup/cache/pnpm-store/v10\"");
        assert_eq!(fixture.read_file("root/node_modules/.modules.yaml"), expected);
    }
}

#[test]
fn project_that_was_never_installed_cannot_fail_the_setup() {
    let fixture = Fixture::new();
    fixture.write_tracked_file("package.json", "{}");
    fixture.write_tracked_file("package-lock.json", "{}");
    assert_eq!(fixture.list_scripts(), [""; 0]);
    fixture.write_executable("bin/npm", "");
    assert!(fixture.list_scripts()[0].starts_with(&format!("{NPM_CI} || ")));
}

#[test]
fn first_dependency_is_installed_without_a_lockfile() {
    let fixture = Fixture::new();
    fixture.write_executable("bin/npm", "");
    fixture.write_tracked_file("package.json", "{}");
    assert_eq!(fixture.list_scripts(), [""; 0]);
    fixture.write_file("root/package.json", r#"{"dependencies": {"ms": "2"}}"#);
    assert!(fixture.list_scripts()[0].starts_with("npm install --no-package-lock"));
}

#[test]
fn symlinked_node_modules_is_refused() {
    let fixture = create_installed_workspace();
    fixture.create_symlink("root/node_modules", "@/source/node_modules");
    assert!(fixture.checkout.prepare(&fixture.environment, None).is_err());
}

#[test]
fn configured_setup_replaces_the_install() {
    let fixture = create_installed_workspace();
    let plan = fixture.checkout.prepare(&fixture.environment, Some("make")).unwrap();
    assert_eq!(plan.commands.iter().map(|command| &command.script).collect::<Vec<_>>(), ["make"]);
    assert!(!fixture.has_file("root/node_modules"));
}

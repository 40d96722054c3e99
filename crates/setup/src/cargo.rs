//! Gives each checkout its own Cargo target directory.
//!
//! Cargo judges freshness by modification time, so in a shared directory one checkout's tests pass
//! on another's artifacts.

use std::path::{Path, PathBuf};

use midwatch_api::Result;
use midwatch_api::ops::Environment;

use crate::context::{Context, STATE_DIRECTORY, set_path_variable};
use crate::files;
use crate::plan::SetupPlan;
use crate::redirect::Alias;

const TARGET_VARIABLES: [&str; 2] = ["CARGO_TARGET_DIR", "CARGO_BUILD_TARGET_DIR"];
const BUILD_VARIABLE: &str = "CARGO_BUILD_BUILD_DIR";

/// Creates the checkout's own target directory, if Cargo would otherwise use a shared one.
pub fn prepare_target_directory(context: &Context, plan: &mut SetupPlan) -> Result<()> {
    let Some(directory) = find_private_target(context) else { return Ok(()) };
    plan.add_description("a CARGO_TARGET_DIR of the checkout's own, in place of the shared one");
    context.writer.create_ignored_directory(&directory)
}

/// Points Cargo's directory variables in `environment` at the checkout's own target directory.
pub fn set_variables(context: &Context, environment: &mut Environment) {
    let Some(directory) = find_private_target(context) else { return };
    for name in TARGET_VARIABLES.into_iter().chain([BUILD_VARIABLE]) {
        set_path_variable(environment, name, &context.root.join(&directory));
    }
}

/// Redirects paths such as `$CARGO_TARGET_DIR/debug` on `PATH`.
pub fn list_aliases(context: &Context) -> Vec<Alias> {
    let Some(shared) = get_target_variable(context) else { return Vec::new() };
    let Some(private) = find_private_target(context) else { return Vec::new() };
    let create_alias = |profile| Alias {
        original: shared.join(profile),
        replacement: Some(private.join(profile)),
        is_exact: false,
    };
    ["debug", "release"].map(create_alias).into()
}

/// Returns the target directories, relative to the root.
pub fn list_cache_directories(context: &Context) -> Vec<PathBuf> {
    if let Some(directory) = find_private_target(context) {
        return vec![directory];
    }
    // A workspace member has a manifest, but neither a lockfile nor a target directory.
    let outermost_package = context.find_source_projects("Cargo.toml").take(1);
    let workspaces = outermost_package.chain(context.find_source_projects("Cargo.lock"));
    let mut directories: Vec<_> = workspaces.map(|directory| directory.join("target")).collect();
    directories.dedup();
    directories
}

fn get_target_variable<'a>(context: &'a Context) -> Option<&'a Path> {
    TARGET_VARIABLES.iter().find_map(|name| context.get_variable(name)).map(Path::new)
}

/// Returns the relative directory to build in, if Cargo would otherwise use a shared one.
fn find_private_target(context: &Context) -> Option<PathBuf> {
    let variables = TARGET_VARIABLES.iter().chain([&BUILD_VARIABLE]);
    let mut values = variables.filter_map(|name| context.get_variable(name));
    if values.all(is_private_setting) && !has_shared_config(context) {
        return None;
    }
    // A check may name `target/debug/app`, so a directory called `target` keeps its location.
    let in_source = get_target_variable(context)
        .and_then(|path| context.source.locate_path(path))
        .filter(|relative| relative.ends_with("target"));
    in_source.or_else(|| Some(Path::new(STATE_DIRECTORY).join("cargo-target")))
}

fn has_shared_config(context: &Context) -> bool {
    let inner_directories = context.project_directories.iter().map(|path| context.root.join(path));
    let outer_directories = context.root.ancestors().skip(1).map(|path| path.join(".cargo"));
    let cargo_home = context.get_directory_or_default("CARGO_HOME", ".cargo");
    // A relative directory is relative to its config, so it is private only in a config of the root.
    let inner_settings = inner_directories.flat_map(|path| read_settings(&path.join(".cargo")));
    let outer_settings = outer_directories.chain(cargo_home).flat_map(|path| read_settings(&path));
    let mut shared_settings =
        inner_settings.filter(|setting| !is_private_setting(setting)).chain(outer_settings);
    shared_settings.next().is_some()
}

/// Returns the target and build directories that the config in `directory` sets.
fn read_settings(directory: &Path) -> Vec<String> {
    let mut settings = Vec::new();
    for name in ["config.toml", "config"] {
        let config = files::read_toml(&directory.join(name));
        let values = ["target-dir", "build-dir"].map(|key| config["build"][key].as_str());
        settings.extend(values.into_iter().flatten().map(str::to_owned));
        // An included file may set any directory.
        if !config["include"].is_null() {
            settings.push("/".to_owned());
        }
    }
    settings
}

fn is_private_setting(setting: &str) -> bool {
    files::is_contained(Path::new(setting)) && !setting.contains("{cargo-cache-home}")
}

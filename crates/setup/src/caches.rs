//! Package and build caches for a confined checkout, which cannot write to the user's.

use std::path::{Path, PathBuf};

use midwatch_api::Result;
use midwatch_api::ops::Environment;

use crate::context::{Context, STATE_DIRECTORY, set_path_variable};
use crate::plan::SetupPlan;

const PNPM_STORE: &str = "pnpm-store";

/// Each cache's variable, and its subdirectory.
const CACHE_VARIABLES: [(&str, &str); 12] = [
    ("BUN_INSTALL_CACHE_DIR", "bun"),
    ("GOCACHE", "go-build"),
    ("GOMODCACHE", "go-modules"),
    ("PIP_CACHE_DIR", "pip"),
    ("POETRY_CACHE_DIR", "poetry"),
    ("UV_CACHE_DIR", "uv"),
    ("YARN_CACHE_FOLDER", "yarn"),
    ("YARN_GLOBAL_FOLDER", "yarn-global"),
    ("npm_config_cache", "npm"),
    ("pnpm_config_cache_dir", "pnpm"),
    ("pnpm_config_state_dir", "pnpm-state"),
    ("pnpm_config_store_dir", PNPM_STORE),
];

/// The files that show that a project uses one of the caches.
const MANIFESTS: [&str; 6] =
    ["go.mod", "go.work", "package.json", "pyproject.toml", "requirements.txt", "setup.py"];

fn find_cache_directory(context: &Context) -> Option<PathBuf> {
    let has_manifest = |name: &&str| context.find_source_projects(name).next().is_some();
    (context.is_confined && MANIFESTS.iter().any(has_manifest))
        .then(|| Path::new(STATE_DIRECTORY).join("cache"))
}

/// Returns the absolute path of pnpm's store, if the checkout has its own.
pub fn find_pnpm_store(context: &Context) -> Option<PathBuf> {
    Some(context.root.join(find_cache_directory(context)?).join(PNPM_STORE))
}

/// Returns the `XDG_RUNTIME_DIR` of a confined pnpm project. Without one that it can write to, pnpm
/// 12 fails to create its locks, in `/tmp` whatever `TMPDIR` is.
fn find_runtime_directory(context: &Context) -> Option<PathBuf> {
    let uses_pnpm = ["pnpm-lock.yaml", "pnpm-workspace.yaml"]
        .iter()
        .any(|name| context.find_source_projects(name).next().is_some());
    (context.is_confined && uses_pnpm).then(|| Path::new(STATE_DIRECTORY).join("run"))
}

/// Creates the cache directories of a confined checkout.
pub fn prepare_caches(context: &Context, plan: &mut SetupPlan) -> Result<()> {
    let Some(directory) = find_cache_directory(context) else { return Ok(()) };
    if let Some(runtime_directory) = find_runtime_directory(context) {
        context.writer.create_private_directory(&runtime_directory)?;
    }
    plan.add_description("package caches inside the checkout, for the sandbox");
    context.writer.create_ignored_directory(&directory)
}

/// Points the cache variables in `environment` at a confined checkout's own directories.
pub fn set_variables(context: &Context, environment: &mut Environment) {
    let Some(directory) = find_cache_directory(context) else { return };
    for (name, subdirectory) in CACHE_VARIABLES {
        // npm reads its variables in either case.
        environment.0.retain(|existing, _| !existing.eq_ignore_ascii_case(name));
        set_path_variable(environment, name, &context.root.join(&directory).join(subdirectory));
    }
    if let Some(runtime_directory) = find_runtime_directory(context) {
        set_path_variable(environment, "XDG_RUNTIME_DIR", &context.root.join(runtime_directory));
    }
    // Otherwise pnpm reinstalls a copied `node_modules`, because its store has moved.
    environment.0.insert("pnpm_config_verify_deps_before_run".into(), "false".into());
}

/// Returns the cache directories of a confined checkout, relative to its root.
pub fn list_cache_directories(context: &Context) -> Vec<PathBuf> {
    let Some(directory) = find_cache_directory(context) else { return Vec::new() };
    CACHE_VARIABLES.iter().map(|(_, subdirectory)| directory.join(subdirectory)).collect()
}

//! Gives each of the user's Python environments an *overlay* in the root: a small virtualenv that
//! imports the user's packages, but in which the project itself resolves to the root.

mod discovery;
mod distributions;
mod generated;
mod install;
mod interpreter;
mod manifest;
mod overlay;
mod scripts;
mod site;

use std::path::{Path, PathBuf};

use midwatch_api::Result;
use midwatch_api::ops::Environment;

use self::discovery::{EnvironmentKind, UserEnvironment};
pub use self::install::plan_installs;
use self::interpreter::Interpreter;
use self::overlay::Overlay;
use crate::context::{Context, set_path_variable};
use crate::files;
use crate::plan::SetupPlan;
use crate::redirect::{Alias, PathMap};

/// Creates an overlay for each of the user's environments. An interpreter that cannot be queried is
/// skipped, unless it is that of the active virtualenv.
pub fn create_overlays(
    context: &Context,
    paths: &PathMap,
    plan: &mut SetupPlan,
) -> Result<Vec<Overlay>> {
    let mut overlays = Vec::new();
    for original in discovery::find_environments(context) {
        match Interpreter::query(context, &original.executable) {
            Ok(interpreter) => {
                plan.add_description(&format!(
                    "the Python packages of {}, with the project imported from this checkout",
                    original.get_directory().unwrap_or(&interpreter.executable).display()
                ));
                overlays.push(Overlay::create(context, paths, original, &interpreter)?);
            }
            Err(error) if original.kind == EnvironmentKind::ActiveVirtualenv => return Err(error),
            // The user may not use this interpreter. A check that does fails as it would for them.
            Err(error) => plan.add_description(&format!("no Python setup: {error}")),
        }
    }
    Ok(overlays)
}

/// Activates the overlay of the environment that `python` runs in.
pub fn set_variables(context: &Context, environment: &mut Environment) {
    let originals = discovery::find_environments(context);
    if let Some(active) =
        originals.iter().find(|original| original.kind != EnvironmentKind::InactiveVirtualenv)
    {
        let overlay = context.root.join(&active.overlay);
        // uv and Poetry would prefer an installation's overlay to the project's `.venv`.
        if active.kind == EnvironmentKind::ActiveVirtualenv || originals.len() == 1 {
            set_path_variable(environment, "VIRTUAL_ENV", &overlay);
        }
        let scripts = overlay.join("bin").display().to_string();
        let search_path = environment.0.entry("PATH".into()).or_default();
        if !search_path.split(':').any(|entry| entry == scripts) {
            *search_path = format!("{scripts}:{search_path}");
        }
    }
    // `uv run` would install this checkout into an environment that others share.
    if environment
        .get(discovery::UV_ENVIRONMENT_VARIABLE)
        .map(Path::new)
        .is_some_and(|path| !files::is_contained(path.strip_prefix(context.root).unwrap_or(path)))
    {
        environment.0.remove(discovery::UV_ENVIRONMENT_VARIABLE);
    }
    if !originals.is_empty() {
        // A configured `uv venv` would otherwise fail, because the overlay exists at its path.
        environment.0.insert("UV_VENV_CLEAR".into(), "1".into());
    }
    // Without the user's cache, `uv run` would download what the overlay already provides.
    if context.is_confined && originals.iter().any(|original| original.uv_project.is_some()) {
        environment.0.insert("UV_NO_SYNC".into(), "1".into());
    }
}

/// Redirects each virtualenv and its scripts to its overlay. Its other files are not copied.
pub fn list_aliases(context: &Context) -> Vec<Alias> {
    let mut aliases = Vec::new();
    for environment in discovery::find_environments(context) {
        let Some(directory) = environment.get_directory() else { continue };
        let UserEnvironment { overlay, .. } = &environment;
        let create_alias = |original: &Path, replacement, is_exact| Alias {
            original: original.to_owned(),
            replacement,
            is_exact,
        };
        aliases.push(create_alias(&directory.join("bin"), Some(overlay.join("bin")), false));
        // `python -m venv .` makes the source itself a virtualenv.
        if !context.source.top.starts_with(directory) {
            aliases.push(create_alias(directory, Some(overlay.clone()), true));
            aliases.push(create_alias(&directory.join("lib"), None, false));
        }
    }
    aliases
}

/// Returns the `site-packages` directories and base executables of the user's environments.
pub fn list_fingerprint_inputs(context: &Context) -> Vec<PathBuf> {
    let originals = discovery::find_environments(context).into_iter();
    originals
        .filter_map(|original| Interpreter::query(context, &original.executable).ok())
        .flat_map(|interpreter| {
            interpreter.site_directories.into_iter().chain([interpreter.base_executable])
        })
        .collect()
}

//! Prepares a checkout so that a check tests that checkout's own code.
//!
//! A user's environment is full of paths into their own checkout, the *source*: an editable
//! install, workspace links in `node_modules`, a shared Cargo target directory. A check that
//! inherits them passes on code that it never ran. This crate gives a linked worktree, the *root*,
//! its own equivalent of each, and redirects the environment to it.
//!
//! Three invariants hold throughout:
//!
//! - Nothing outside the root is written to.
//! - The root's files are untrusted. No write follows a symlink, reads are bounded, and their text
//!   reaches a command only in quotes.
//! - The only process started is a short query of the user's Python interpreter. Installs are
//!   returned as a [`SetupPlan`], which the caller runs under its own timeout and confinement.

mod caches;
mod cargo;
mod context;
mod files;
mod go;
mod javascript;
mod path_scan;
mod plan;
mod python;
mod redirect;
mod shell;
mod source;
mod writer;

use std::path::PathBuf;

use midwatch_api::ops::Environment;
use midwatch_api::{Code, Result};

use crate::context::Context;
pub use crate::plan::{SetupCommand, SetupPlan};
use crate::redirect::PathMap;

/// A linked worktree, and the user's checkout that it derives from.
///
/// Every method blocks, and takes the user's original `environment`, never a redirected one.
#[derive(Debug, Clone)]
pub struct Checkout {
    /// The top of the user's own checkout, which is never written to.
    pub source: PathBuf,
    /// The top of the new checkout.
    pub root: PathBuf,
    /// The subdirectory, often empty, in which the agent and the check run.
    pub prefix: PathBuf,
    /// Whether only `root` is writable, so that package and build caches must be inside it.
    pub is_confined: bool,
}

impl Checkout {
    /// Creates what [`Self::redirect_environment`] points at, and returns the commands that
    /// complete the setup. `root` should hold no untracked files but its caches.
    ///
    /// A `configured_setup` is the plan's only command, and no installation is inferred.
    /// Every error has [`Code::SetupFailed`].
    pub fn prepare(
        &self,
        environment: &Environment,
        configured_setup: Option<&str>,
    ) -> Result<SetupPlan> {
        build_plan(&Context::new(self, environment), configured_setup)
            .map_err(|error| error.with_code(Code::SetupFailed))
    }

    /// Returns the environment for setup commands, the check and the agent.
    ///
    /// It starts no process and keeps no state, so it can be called again after a restart.
    pub fn redirect_environment(&self, environment: &Environment) -> Environment {
        let context = Context::new(self, environment);
        let paths = build_path_map(&context);
        let mut redirected = paths.redirect_environment();
        python::set_variables(&context, &mut redirected);
        cargo::set_variables(&context, &mut redirected);
        go::set_variables(&context, &mut redirected);
        caches::set_variables(&context, &mut redirected);
        redirected
    }

    /// Returns the shell `command` with its absolute paths into `source`, also those spelled with
    /// `~` or `$HOME`, replaced by quoted paths into `root`.
    pub fn redirect_command(&self, command: &str, environment: &Environment) -> String {
        let context = Context::new(self, environment);
        let paths = build_path_map(&context);
        shell::replace_paths(command, environment.get("HOME"), |path| paths.redirect_path(path))
    }

    /// Returns the build and package caches, relative to `root`, that may survive a reset.
    ///
    /// The files in `root` cannot add to the list, and a path through a symlink is omitted.
    pub fn find_cache_directories(&self, environment: &Environment) -> Vec<PathBuf> {
        let context = Context::new(self, environment);
        let mut directories = cargo::list_cache_directories(&context);
        directories.extend(caches::list_cache_directories(&context));
        directories.retain(|directory| context.writer.has_real_directory(directory));
        directories
    }

    /// Returns text that changes when the installed environment that [`Self::prepare`] reuses
    /// does. It does not depend on `root`.
    pub fn compute_fingerprint(&self, environment: &Environment) -> String {
        let context = Context::new(self, environment);
        let mut inputs = python::list_fingerprint_inputs(&context);
        inputs.extend(javascript::list_fingerprint_inputs(&context));
        inputs.extend(go::find_external_workspace(&context));
        inputs.iter().filter_map(|path| files::describe_version(path)).collect()
    }
}

fn build_plan(context: &Context, configured_setup: Option<&str>) -> Result<SetupPlan> {
    let paths = build_path_map(context);
    let mut plan = SetupPlan::default();
    caches::prepare_caches(context, &mut plan)?;
    cargo::prepare_target_directory(context, &mut plan)?;
    go::prepare_workspace(context, &paths, &mut plan)?;
    let overlays = python::create_overlays(context, &paths, &mut plan)?;
    if let Some(script) = configured_setup {
        plan.add_command(context.root, script, "`setup`, from the configuration");
    } else {
        python::plan_installs(context, &overlays, &mut plan);
        javascript::prepare_projects(context, &paths, &mut plan)?;
    }
    Ok(plan)
}

fn build_path_map<'a>(context: &'a Context) -> PathMap<'a> {
    let mut aliases = python::list_aliases(context);
    aliases.extend(cargo::list_aliases(context));
    PathMap::new(context, aliases)
}

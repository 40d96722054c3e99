//! Finds the user's Python environments. It reads neither the root nor runs a process, so that the
//! result is cheap, and an agent cannot change it.

use std::path::{Path, PathBuf};

use crate::context::{Context, STATE_DIRECTORY};

/// The variable that overrides the location of a uv project's virtualenv.
pub const UV_ENVIRONMENT_VARIABLE: &str = "UV_PROJECT_ENVIRONMENT";

const VIRTUALENV_NAMES: [&str; 4] = [".venv", "venv", ".env", "env"];
const MANIFESTS: [&str; 4] = ["pyproject.toml", "setup.py", "setup.cfg", "requirements.txt"];

/// How a check reaches a Python environment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EnvironmentKind {
    /// A virtualenv that is activated, or first on `PATH`.
    ActiveVirtualenv,
    /// A virtualenv that a check names, or that uv or Poetry finds.
    InactiveVirtualenv,
    /// The `python` on `PATH`, if it is not a virtualenv's: conda's, pyenv's or the system's.
    Installation,
}

/// A Python environment of the user's that a check may run in.
pub struct UserEnvironment {
    pub kind: EnvironmentKind,
    pub executable: PathBuf,
    /// The directory of its overlay, relative to the root.
    pub overlay: PathBuf,
    /// The relative directory of the uv project whose environment this is.
    pub uv_project: Option<PathBuf>,
}

impl UserEnvironment {
    /// Returns the directory of the virtualenv, if it is one.
    pub fn get_directory(&self) -> Option<&Path> {
        self.executable.ancestors().nth(2).filter(|_| self.kind != EnvironmentKind::Installation)
    }
}

/// Returns the user's environments. All except the first are inactive virtualenvs.
pub fn find_environments(context: &Context) -> Vec<UserEnvironment> {
    let python = ["python3", "python"].iter().find_map(|name| context.find_program(name));
    let is_python_project =
        MANIFESTS.iter().any(|name| context.find_source_projects(name).next().is_some());
    let on_path = python.as_ref().and_then(|executable| executable.ancestors().nth(2));
    let activated = context.get_variable("VIRTUAL_ENV").map(Path::new);
    let active = [activated, on_path].into_iter().flatten().find_map(resolve_virtualenv);

    let uv_name = context.get_variable(UV_ENVIRONMENT_VARIABLE).unwrap_or(".venv");
    let uv_environments: Vec<_> = (context.find_source_projects("uv.lock"))
        .filter_map(|project| {
            Some((resolve_virtualenv(&context.source.join(project).join(uv_name))?, project))
        })
        .collect();
    let conventional = (context.project_directories.iter())
        .flat_map(|directory| {
            VIRTUALENV_NAMES.map(|name| context.source.join(directory).join(name))
        })
        .filter_map(|directory| resolve_virtualenv(&directory));

    let mut environments: Vec<UserEnvironment> = Vec::new();
    if let Some(executable) = python.filter(|_| active.is_none() && is_python_project) {
        let overlay = get_external_overlay(0);
        environments.push(UserEnvironment {
            kind: EnvironmentKind::Installation,
            executable,
            overlay,
            uv_project: None,
        });
    }
    let uv_directories = uv_environments.iter().map(|(directory, _)| directory.clone());
    for directory in active.clone().into_iter().chain(conventional).chain(uv_directories) {
        if environments.iter().any(|known| known.get_directory() == Some(&directory)) {
            continue;
        }
        let in_source = context
            .source
            .locate_path(&directory)
            .filter(|relative| relative.file_name().is_some());
        let uv_environment =
            uv_environments.iter().rfind(|(uv_directory, _)| *uv_directory == directory);
        environments.push(UserEnvironment {
            kind: if active.as_ref() == Some(&directory) {
                EnvironmentKind::ActiveVirtualenv
            } else {
                EnvironmentKind::InactiveVirtualenv
            },
            executable: directory.join("bin/python"),
            overlay: in_source.unwrap_or_else(|| get_external_overlay(environments.len())),
            uv_project: uv_environment.map(|(_, project)| (*project).clone()),
        });
    }
    environments
}

fn get_external_overlay(index: usize) -> PathBuf {
    Path::new(STATE_DIRECTORY).join(format!("venv{index}"))
}

/// Returns `directory` with its parent canonical, if it is a virtualenv. A `.venv` that is a symlink
/// keeps its name, which a check may use.
fn resolve_virtualenv(directory: &Path) -> Option<PathBuf> {
    if !directory.is_absolute() || !directory.join("pyvenv.cfg").is_file() {
        return None;
    }
    Some(directory.parent()?.canonicalize().ok()?.join(directory.file_name()?))
}

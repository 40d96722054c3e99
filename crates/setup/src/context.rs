//! The inputs that every toolchain's setup shares.

use std::path::{Path, PathBuf};

use midwatch_api::ops::Environment;

use crate::source::Source;
use crate::writer::Writer;
use crate::{Checkout, files};

/// The directory in the root for generated files that have no conventional location.
pub const STATE_DIRECTORY: &str = ".midwatch-setup";

/// One checkout, with the user's original environment.
pub struct Context<'a> {
    pub source: Source,
    pub root: &'a Path,
    pub prefix: &'a Path,
    pub is_confined: bool,
    pub environment: &'a Environment,
    pub writer: Writer<'a>,
    /// The relative directories in which a project may be, outermost first: the prefix's ancestors,
    /// the prefix, and its visible subdirectories in the source, such as `frontend`.
    pub project_directories: Vec<PathBuf>,
}

impl<'a> Context<'a> {
    /// Finds the project directories of `checkout`. `environment` must be the user's original one.
    pub fn new(checkout: &'a Checkout, environment: &'a Environment) -> Self {
        let Checkout { root, prefix, .. } = checkout;
        let source = Source::new(&checkout.source, environment);
        let mut project_directories: Vec<_> = prefix.ancestors().map(Path::to_owned).collect();
        project_directories.reverse();
        // The subdirectories of a home directory are other projects.
        if !source.contains_home {
            let entries = files::list_directory(&source.join(prefix)).into_iter();
            let children =
                entries.filter(|entry| entry.is_directory && entry.may_contain_project());
            project_directories.extend(children.map(|entry| prefix.join(entry.name)));
        }
        Self {
            source,
            root,
            prefix,
            is_confined: checkout.is_confined,
            environment,
            writer: Writer::new(root),
            project_directories,
        }
    }

    /// Returns the user's variable `name`, unless it is unset or empty.
    pub fn get_variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).filter(|value| !value.is_empty())
    }

    /// Returns the directory in the variable `name`, or else `default` in the home directory.
    pub fn get_directory_or_default(&self, name: &str, default: &str) -> Option<PathBuf> {
        let configured = self.get_variable(name).map(PathBuf::from);
        configured.or_else(|| Some(Path::new(self.get_variable("HOME")?).join(default)))
    }

    /// Searches the user's `PATH` for `program`.
    pub fn find_program(&self, program: &str) -> Option<PathBuf> {
        let mut matches = which::which_in_global(program, Some(self.get_variable("PATH")?)).ok()?;
        matches.find(|path| path.is_absolute())
    }

    /// Returns the project directories in which the source has a file called `name`.
    pub fn find_source_projects(&self, name: &str) -> impl Iterator<Item = &PathBuf> {
        let directories = self.project_directories.iter();
        directories.filter(move |directory| self.source.join(directory).join(name).is_file())
    }

    /// Whether the file at `relative` differs between the source and the root.
    pub fn has_changed(&self, relative: &Path) -> bool {
        files::read_bytes(&self.source.join(relative))
            != files::read_bytes(&self.root.join(relative))
    }

    /// Returns the relative paths of the files under `directory` in the checkout at `top`, without
    /// entering hidden, installed or ignored directories.
    pub fn list_project_files(&self, top: &Path, directory: &Path) -> Vec<PathBuf> {
        files::list_files(top, directory, &|path, entry| {
            entry.may_contain_project() && !self.source.is_ignored(path)
        })
    }
}

/// Sets the variable `name` to `path`.
pub fn set_path_variable(environment: &mut Environment, name: &str, path: &Path) {
    environment.0.insert(name.to_owned(), path.to_string_lossy().into_owned());
}

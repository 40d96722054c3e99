//! Decides which paths lead back to the source, and where in the root they belong.

use std::path::{Path, PathBuf};

use midwatch_api::ops::Environment;

use crate::context::Context;
use crate::{files, path_scan, source};

/// Ignored directories that hold or link to the project's own code, so are never tool directories.
const BUILD_DIRECTORIES: [&str; 6] = ["node_modules", "target", "build", "_build", "dist", "out"];

/// Suffixes of the variables in which a tool is given its installation, state or credentials.
const TOOL_VARIABLE_SUFFIXES: [&str; 5] = ["HOME", "_CONFIG_DIR", "GOPATH", "GOROOT", "GOMODCACHE"];

/// An exception to the mapping of the source to the root. It applies to all paths under `original`.
pub struct Alias {
    /// A directory in or outside the source.
    pub original: PathBuf,
    /// Its replacement, relative to the root. With `None`, the paths are left as they are.
    pub replacement: Option<PathBuf>,
    /// Whether the alias applies to `original` alone.
    pub is_exact: bool,
}

/// Maps paths of the user's environment into the root.
pub struct PathMap<'a> {
    context: &'a Context<'a>,
    canonical_root: PathBuf,
    /// The first alias that matches applies.
    aliases: Vec<Alias>,
    /// Untracked directories in the source that hold tools, relative to it.
    tool_directories: Vec<PathBuf>,
}

impl<'a> PathMap<'a> {
    /// Creates the map for `context`. The first matching entry of `aliases` takes precedence.
    pub fn new(context: &'a Context, mut aliases: Vec<Alias>) -> Self {
        let canonicalize = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        for alias in &mut aliases {
            alias.original = canonicalize(&alias.original);
        }
        let tool_directories = (context.environment.0.iter())
            .filter(|(name, _)| *name == "PATH" || is_tool_variable(name))
            .flat_map(|(_, value)| value.split(':'))
            .filter_map(|entry| find_tool_directory(context, Path::new(entry)))
            .collect();
        Self { context, canonical_root: canonicalize(context.root), aliases, tool_directories }
    }

    /// Returns the path to use in place of `path`, or `None` if `path` is to be kept.
    pub fn redirect_path(&self, path: &Path) -> Option<PathBuf> {
        // The root itself may be inside the source.
        if source::locate_path(&self.canonical_root, path).is_some() {
            return None;
        }
        for alias in &self.aliases {
            if let Some(rest) = source::locate_path(&alias.original, path)
                && (!alias.is_exact || rest.as_os_str().is_empty())
            {
                return Some(self.join_root(&alias.replacement.as_ref()?.join(rest)));
            }
        }
        let relative = self.context.source.locate_path(path)?;
        // Most of a home directory is untracked, and has nothing to do with the repository.
        let is_untracked_in_home =
            self.context.source.contains_home && !self.context.writer.has_entry(&relative);
        (!is_untracked_in_home && !self.is_in_tool_directory(&relative))
            .then(|| self.join_root(&relative))
    }

    /// Returns `text` with its paths redirected, and passed to `escape`.
    pub fn redirect_text(&self, text: &str, escape: impl Fn(&str) -> String) -> String {
        path_scan::replace_paths(text, |path| self.redirect_path(path), escape)
    }

    /// Returns the user's environment with the paths in its values redirected.
    pub fn redirect_environment(&self) -> Environment {
        let variables = self.context.environment.0.iter();
        let redirected =
            variables.map(|(name, value)| (name.clone(), self.redirect_value(name, value)));
        Environment(redirected.collect())
    }

    fn redirect_value(&self, name: &str, value: &str) -> String {
        let is_home_tool = self.context.source.contains_home && is_tool_variable(name);
        if name == "HOME" || name.starts_with("MIDWATCH_") || is_home_tool {
            value.to_owned()
        } else if name == "PATH" {
            let entries = value.split(':').map(|entry| self.redirect_search_entry(entry));
            entries.collect::<Vec<_>>().join(":")
        } else {
            self.redirect_text(value, str::to_owned)
        }
    }

    /// Returns the entries that replace `entry` in `PATH`.
    fn redirect_search_entry(&self, entry: &str) -> String {
        let path = Path::new(entry);
        let Context { source, .. } = self.context;
        match (self.redirect_path(path), source.locate_path(path)) {
            // A directory such as ~/.local/bin mixes tracked scripts with installed programs.
            (Some(redirected), Some(relative))
                if source.contains_home && redirected == self.join_root(&relative) =>
            {
                format!("{}:{entry}", redirected.display())
            }
            (Some(redirected), _) => redirected.display().to_string(),
            // A program that the check builds there takes precedence over the user's build.
            (None, Some(relative)) if self.is_in_tool_directory(&relative) => {
                format!("{}:{entry}", self.join_root(&relative).display())
            }
            (None, _) => entry.to_owned(),
        }
    }

    fn is_in_tool_directory(&self, relative: &Path) -> bool {
        self.tool_directories.iter().any(|directory| relative.starts_with(directory))
    }

    fn join_root(&self, relative: &Path) -> PathBuf {
        files::normalize_path(&self.context.root.join(relative))
    }
}

fn is_tool_variable(name: &str) -> bool {
    TOOL_VARIABLE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Returns the untracked directory of the source that contains the tool at `path`, if there is one.
fn find_tool_directory(context: &Context, path: &Path) -> Option<PathBuf> {
    let relative = context.source.locate_path(path)?;
    let is_build_output =
        relative.iter().any(|name| BUILD_DIRECTORIES.iter().any(|build| name == *build));
    if is_build_output || context.source.contains_home {
        return None;
    }
    let ignored_directory = context.source.find_ignored_ancestor(&relative);
    // A hidden directory that the root lacks is untracked, even if no rule ignores it.
    let hidden_directory = relative.iter().next().map(Path::new).filter(|name| {
        name.as_os_str().as_encoded_bytes().starts_with(b".") && !context.writer.has_entry(name)
    });
    hidden_directory.or(ignored_directory).map(Path::to_owned)
}

//! The user's checkout: which paths are in it, and which of those git ignores.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use midwatch_api::ops::Environment;

/// A read-only view of the user's checkout.
pub struct Source {
    /// The canonical path of its top directory.
    pub top: PathBuf,
    /// Whether the home directory is inside it, as it is in a dotfiles repository.
    pub contains_home: bool,
    /// The default global ignore file, and the repository's `info/exclude`.
    exclude_files: Vec<PathBuf>,
    exclude_rules: OnceCell<Gitignore>,
    /// The `.gitignore` of each relative directory that has been needed.
    directory_rules: RefCell<HashMap<PathBuf, Gitignore>>,
}

impl Source {
    /// Creates a view of the checkout at `top`. Ignore rules are loaded on first use.
    pub fn new(top: &Path, environment: &Environment) -> Self {
        let top = top.canonicalize().unwrap_or_else(|_| top.to_owned());
        let home = environment.get("HOME").map(Path::new);
        let global_file = home.map(|home| home.join(".config/git/ignore"));
        Self {
            contains_home: home.is_some_and(|home| locate_path(&top, home).is_some()),
            exclude_files: global_file.into_iter().chain([top.join(".git/info/exclude")]).collect(),
            exclude_rules: OnceCell::new(),
            directory_rules: RefCell::default(),
            top,
        }
    }

    /// Returns the absolute path of `relative` in the source.
    pub fn join(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.top.join(relative)
    }

    /// Returns `path` relative to the source, if it is absolute and leads there.
    pub fn locate_path(&self, path: &Path) -> Option<PathBuf> {
        locate_path(&self.top, path)
    }

    /// Returns whether git ignores `relative` or one of its ancestors.
    pub fn is_ignored(&self, relative: &Path) -> bool {
        self.find_ignored_ancestor(relative).is_some()
    }

    /// Returns the outermost of `relative` and its ancestors that git ignores.
    pub fn find_ignored_ancestor<'p>(&self, relative: &'p Path) -> Option<&'p Path> {
        relative.ancestors().filter(|path| self.matches_ignore_rule(path)).last()
    }

    fn matches_ignore_rule(&self, relative: &Path) -> bool {
        let Some(parent) = relative.parent() else { return false };
        let path = self.join(relative);
        let is_directory = !path.is_file();
        let evaluate_rules = |rules: &Gitignore| {
            let outcome = rules.matched(&path, is_directory);
            (!outcome.is_none()).then(|| outcome.is_ignore())
        };
        let mut directory_rules = self.directory_rules.borrow_mut();
        let innermost_outcome = parent.ancestors().find_map(|directory| {
            evaluate_rules(directory_rules.entry(directory.to_owned()).or_insert_with(|| {
                let directory = self.join(directory);
                load_rules(&directory, &[directory.join(".gitignore")])
            }))
        });
        let load_excludes = || load_rules(&self.top, &self.exclude_files);
        innermost_outcome
            .or_else(|| evaluate_rules(self.exclude_rules.get_or_init(load_excludes)))
            .unwrap_or(false)
    }
}

/// Returns the absolute `path` relative to the canonical directory `top`, if it leads there.
///
/// Symlinks are resolved only outside `top`: the other checkout has its own copy of those inside.
pub fn locate_path(top: &Path, path: &Path) -> Option<PathBuf> {
    if !path.is_absolute() {
        return None;
    }
    let mut resolved = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            resolved.pop();
            continue;
        }
        let was_inside = resolved.starts_with(top);
        resolved.push(component);
        if !was_inside && resolved.is_symlink() {
            resolved = resolved.canonicalize().ok()?;
        }
    }
    resolved.strip_prefix(top).ok().map(Path::to_owned)
}

fn load_rules(directory: &Path, files: &[PathBuf]) -> Gitignore {
    let mut builder = GitignoreBuilder::new(directory);
    for file in files {
        // Git too skips a missing file and an invalid pattern.
        builder.add(file);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}

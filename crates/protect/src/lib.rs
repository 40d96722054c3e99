//! The globs of `--protect`, and the files that they are matched with.

mod guard;

use std::fs::Metadata;
use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use ignore::WalkBuilder;
use midwatch_api::{Code, Result};

pub use self::guard::ProtectionGuard;
use midwatch_config::find_checkout_root;

/// Returns a walker of `directory` that applies `.gitignore` files. It does so outside a repository
/// too, but ignores those above a repository's root.
pub fn create_gitignore_walker(directory: &Path) -> WalkBuilder {
    let mut walk = WalkBuilder::new(directory);
    walk.hidden(false)
        .ignore(false)
        .require_git(find_checkout_root(directory).join(".git").exists());
    walk
}

/// Returns the files under `directory` that git tracks, including those that match an ignore rule.
fn list_tracked_files(directory: &Path) -> Vec<String> {
    // Outside a repository git fails, and nothing is tracked.
    let paths = midwatch_git::list_tracked_files(directory).unwrap_or_default();
    paths.iter().map(|path| path.to_string_lossy().into_owned()).collect()
}

/// Returns the relative path and the metadata of each file under `directory` that git does not
/// ignore.
pub fn list_unignored_files(
    directory: &Path,
) -> impl Iterator<Item = (String, Metadata)> + Send + use<> {
    let mut walk = create_gitignore_walker(directory);
    walk.filter_entry(|entry| entry.file_name() != ".git" && entry.file_name() != ".midwatch");
    let directory = directory.to_owned();
    walk.build().flatten().filter_map(move |entry| {
        entry.file_type().filter(|kind| !kind.is_dir())?;
        let path = entry.path().strip_prefix(&directory).ok()?;
        Some((path.to_string_lossy().into_owned(), entry.metadata().ok()?))
    })
}

/// One compiled `--protect` glob. It matches paths relative to the working directory.
#[derive(Debug, Clone)]
pub struct ProtectedGlob {
    /// The glob without a leading working directory or `./`, and without a trailing `/`.
    pub glob: String,
    set: GlobSet,
}

impl ProtectedGlob {
    /// Compiles `glob` with `.gitignore` semantics: a glob without a slash matches at any depth,
    /// and a directory matches all files under it.
    pub fn new(directory: &Path, glob: &str) -> Result<Self> {
        let glob = Path::new(glob);
        let glob = glob.strip_prefix(directory).or_else(|_| glob.strip_prefix(".")).unwrap_or(glob);
        let glob = glob.to_string_lossy().trim_end_matches('/').to_owned();
        let depth = if glob.contains('/') { "" } else { "**/" };
        let build = || {
            let mut set = GlobSetBuilder::new();
            for pattern in [format!("{depth}{glob}"), format!("{depth}{glob}/**")] {
                set.add(GlobBuilder::new(&pattern).literal_separator(true).build()?);
            }
            set.build()
        };
        let set = build().map_err(|error| {
            Code::Usage.with_message(format!("--protect `{glob}`: {}", error.kind()))
        })?;
        Ok(Self { glob, set })
    }

    /// Compiles each of `globs`. Fails at the first invalid one.
    pub fn compile_all(directory: &Path, globs: &[String]) -> Result<Vec<Self>> {
        globs.iter().map(|glob| Self::new(directory, glob)).collect()
    }

    /// Returns whether the glob matches the relative `path`.
    pub fn is_match(&self, path: impl AsRef<Path>) -> bool {
        self.set.is_match(path)
    }
}

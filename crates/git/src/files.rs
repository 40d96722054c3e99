//! Listing and removing the files of a checkout.

use std::path::{Path, PathBuf};
use std::{fs, io};

use midwatch_api::ops::Environment;
use midwatch_api::{Context, Result};

use crate::Git;
use crate::command::{decode_path, split_fields};

impl Git {
    /// Returns the untracked files that git ignores, and that match `pathspecs` if any are given.
    pub(crate) async fn list_ignored_files(&self, pathspecs: &[String]) -> Result<Vec<PathBuf>> {
        let list = self.command(["ls-files", "-z", "--others", "--ignored", "--exclude-standard"]);
        list.arg("--").args(pathspecs).read_paths().await
    }

    /// Returns the ignored files that `pattern` matches. It is a path, a directory or a glob.
    pub async fn find_ignored_files(&self, pattern: &str) -> Result<Vec<PathBuf>> {
        let mut paths = self.list_ignored_files(&build_pathspecs(pattern)).await?;
        paths.retain(|path| !crate::snapshot::is_directory_entry(path));
        Ok(paths)
    }

    /// Returns whether `pattern` matches a file that git does not ignore.
    pub async fn matches_unignored_file(&self, pattern: &str) -> Result<bool> {
        let list = self.command(["ls-files", "--cached", "--others", "--exclude-standard", "--"]);
        Ok(!list.args(build_pathspecs(pattern)).read_prefix(1).await?.is_empty())
    }
}

fn build_pathspecs(pattern: &str) -> [String; 2] {
    let pattern = pattern.trim_end_matches('/');
    [format!(":(glob){pattern}"), format!(":(glob){pattern}/**")]
}

/// Returns the files under `directory` that git tracks. It blocks the thread, and fails outside a
/// repository.
pub fn list_tracked_files(directory: &Path) -> Result<Vec<PathBuf>> {
    // The repository may be an agent's, so a lazy fetch must not run a transport that it names.
    let git = Git::new(directory, Environment::from_process().into());
    let list = git.with_variable("GIT_ALLOW_PROTOCOL", "").command(["ls-files", "-z"]);
    Ok(split_fields(&list.read_bytes_blocking()?).map(decode_path).collect())
}

/// Removes the file, symbolic link or directory at `path`, if there is one.
pub fn remove_path(path: &Path) -> Result<()> {
    let removed = match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => midwatch_sandbox::remove_directory(path),
        Ok(_) => fs::remove_file(path),
        Err(error) => Err(error),
    };
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.context(format_args!("remove {}", path.display())),
    }
}

//! Finds the repository and the checkout that contain a directory.

use std::path::{Path, PathBuf};

use midwatch_api::{Code, Result};

/// Returns the root of the git repository that contains `directory`, else `directory`. A linked
/// worktree resolves to its main repository.
pub fn find_workspace_root(directory: &Path) -> PathBuf {
    if is_bare_repository(directory) {
        return directory.to_owned();
    }
    let checkout = find_checkout_root(directory);
    let find_main_repository = || {
        let link = std::fs::read_to_string(checkout.join(".git")).ok()?;
        let git_directory = checkout.join(link.strip_prefix("gitdir: ")?.trim_end_matches('\n'));
        // Any directory can have a `.git` file, so require that the repository points back at it.
        let read_pointer = |name| {
            git_directory
                .join(std::fs::read_to_string(git_directory.join(name)).ok()?.trim_end())
                .canonicalize()
                .ok()
        };
        read_pointer("gitdir").filter(|back_pointer| {
            checkout.join(".git").canonicalize().is_ok_and(|path| path == *back_pointer)
        })?;
        let common_directory = read_pointer("commondir").filter(|path| {
            git_directory.canonicalize().is_ok_and(|git_directory| git_directory.starts_with(path))
        })?;
        Some(
            common_directory
                .parent()
                .filter(|_| common_directory.ends_with(".git"))
                .unwrap_or(&common_directory)
                .to_owned(),
        )
    };
    find_main_repository().unwrap_or_else(|| checkout.to_owned())
}

/// Returns whether `directory` is a git directory that belongs to no checkout.
pub(crate) fn is_bare_repository(directory: &Path) -> bool {
    !directory.ends_with(".git")
        && directory.join("HEAD").is_file()
        && ["objects", "refs"].iter().all(|name| directory.join(name).is_dir())
}

/// Canonicalizes the working directory `path`. Fails unless it is an existing directory.
pub fn resolve_working_directory(path: &Path) -> Result<PathBuf> {
    let to_error = |cause: &dyn std::fmt::Display| {
        Code::Usage.with_message(format!("cannot work in {}: {cause}", path.display()))
    };
    let directory = path.canonicalize().map_err(|cause| to_error(&cause))?;
    if directory.is_dir() { Ok(directory) } else { Err(to_error(&"it is not a directory")) }
}

/// Returns the root of the git checkout that contains `directory`, else `directory`.
pub fn find_checkout_root(directory: &Path) -> &Path {
    directory.ancestors().find(|ancestor| ancestor.join(".git").exists()).unwrap_or(directory)
}

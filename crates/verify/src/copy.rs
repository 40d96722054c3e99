//! The config's `copy`: ignored files of the user's checkout that another checkout needs.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use midwatch_api::{Code, Context, Result};
use midwatch_git::Git;

/// The files that the `copy` patterns select.
#[derive(Debug, Default)]
pub(crate) struct Selection {
    /// Relative to the top of the checkout.
    pub files: Vec<PathBuf>,
    /// One for each pattern that matches nothing.
    pub warnings: Vec<String>,
}

/// Fails if a pattern matches only files that git does not ignore: a copy would replace the
/// commit's version of those with the user's.
pub(crate) async fn select_files(source: &Git, patterns: &[String]) -> Result<Selection> {
    let mut selection = Selection::default();
    for pattern in patterns {
        let files = source.find_ignored_files(pattern).await?;
        if files.is_empty() && source.matches_unignored_file(pattern).await? {
            let message = format!("`copy` has the entry `{pattern}`, which git does not ignore");
            return Err(Code::SetupFailed.with_message(message).hint("Add it to .gitignore."));
        } else if files.is_empty() {
            selection.warnings.push(format!("the `copy` entry `{pattern}` matches no file"));
        }
        selection.files.extend(files);
    }
    Ok(selection)
}

/// Returns a warning for each pattern that matches nothing. Fails if one cannot be copied.
pub async fn check_copy_patterns(source: &Git, patterns: &[String]) -> Result<Vec<String>> {
    Ok(select_files(source, patterns).await?.warnings)
}

/// Copies `files` from the checkout `source` to the checkout `root`. Existing files stay.
pub(crate) fn copy_files(source: &Path, root: &Path, files: &[PathBuf]) -> Result<()> {
    files.iter().try_for_each(|file| {
        copy_file(source, root, file).context(format_args!("copy {}", file.display()))
    })
}

fn copy_file(source: &Path, root: &Path, file: &Path) -> io::Result<()> {
    let (from, to) = (source.join(file), root.join(file));
    create_directory_within(root, file.parent().unwrap_or(Path::new("")))?;
    if to.symlink_metadata().is_ok() {
        return Ok(());
    } else if !from.is_symlink() {
        return fs::copy(from, to).map(drop);
    }
    let Ok(target) = from.canonicalize() else { return symlink(from.read_link()?, to) };
    match target.strip_prefix(source) {
        // The link must not lead back into the user's checkout.
        Ok(relative) => symlink(root.join(relative), to),
        Err(_) if target.is_file() => fs::copy(target, to).map(drop),
        Err(_) => symlink(target, to),
    }
}

/// Creates the directory `relative` under `root`. A commit chose what is on that path, so this
/// fails rather than follow a symbolic link.
pub(crate) fn create_directory_within(root: &Path, relative: &Path) -> io::Result<()> {
    match relative.ancestors().find(|ancestor| root.join(ancestor).is_symlink()) {
        Some(link) => Err(io::Error::other(format!("{} is a symbolic link", link.display()))),
        None => fs::create_dir_all(root.join(relative)),
    }
}

//! Temporary directories in which sandboxed programs write.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

const PRIVATE_MODE: u32 = 0o700;

/// A directory that only the user can access. Dropping it removes it, whatever the modes in it.
#[derive(Debug)]
pub(crate) struct TempDirectory(PathBuf);

impl TempDirectory {
    pub fn create() -> io::Result<Self> {
        let permissions = fs::Permissions::from_mode(PRIVATE_MODE);
        Ok(Self(tempfile::Builder::new().permissions(permissions).tempdir()?.keep()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempDirectory {
    fn drop(&mut self) {
        // A remaining directory only uses disk space.
        let _ = remove_directory(&self.0);
    }
}

/// Removes `directory` and its content, even if some of its subdirectories are read-only, as those
/// of Go's module cache are.
pub fn remove_directory(directory: &Path) -> io::Result<()> {
    fs::remove_dir_all(directory).or_else(|_| {
        make_directories_writable(directory).and_then(|()| fs::remove_dir_all(directory))
    })
}

fn make_directories_writable(directory: &Path) -> io::Result<()> {
    fs::set_permissions(directory, fs::Permissions::from_mode(PRIVATE_MODE))?;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            make_directories_writable(&entry.path())?;
        }
    }
    Ok(())
}

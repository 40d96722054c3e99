//! Every write to the root. No write follows a symlink, which a candidate could point at any file.
//!
//! No process of the candidate runs during setup, so a path cannot change once it is checked.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use midwatch_api::{Context as _, Result};

use crate::context::STATE_DIRECTORY;
use crate::files;

/// See <https://bford.info/cachedir/>.
const CACHE_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

/// Writes under one root. All `relative` parameters are relative to it.
pub struct Writer<'a> {
    root: &'a Path,
}

impl<'a> Writer<'a> {
    /// Creates a writer for the checkout at `root`.
    pub fn new(root: &'a Path) -> Self {
        Self { root }
    }

    /// Whether `relative` is a directory that is reached without a symlink.
    pub fn has_real_directory(&self, relative: &Path) -> bool {
        let mut ancestors = relative.ancestors().filter(|path| !path.as_os_str().is_empty());
        files::is_contained(relative)
            && ancestors.all(|path| is_real_directory(&self.root.join(path)))
    }

    /// Whether there is anything at `relative`, even a dangling symlink.
    pub fn has_entry(&self, relative: &Path) -> bool {
        self.root.join(relative).symlink_metadata().is_ok()
    }

    /// Creates a directory that git and backup programs skip, if it does not exist.
    pub fn create_ignored_directory(&self, relative: &Path) -> Result<()> {
        if relative.starts_with(STATE_DIRECTORY) && relative != Path::new(STATE_DIRECTORY) {
            self.create_ignored_directory(Path::new(STATE_DIRECTORY))?;
        }
        self.write_file(&relative.join(".gitignore"), "*\n")?;
        self.write_file(&relative.join("CACHEDIR.TAG"), CACHE_TAG)
    }

    /// Replaces whatever is at `relative` with an empty directory of mode 0700.
    pub fn create_private_directory(&self, relative: &Path) -> Result<()> {
        self.replace_entry(relative, |path| DirBuilder::new().mode(0o700).create(path))
    }

    /// Replaces any entry at `relative` with a file that contains `contents`.
    pub fn write_file(&self, relative: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
        self.replace_entry(relative, |path| write_new_file(path, contents.as_ref(), 0o666))
    }

    /// Replaces any entry at `relative` with an executable file that contains `contents`.
    pub fn write_executable(&self, relative: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
        self.replace_entry(relative, |path| write_new_file(path, contents.as_ref(), 0o777))
    }

    /// Replaces any entry at `relative` with a symlink to `target`.
    pub fn create_symlink(&self, relative: &Path, target: &Path) -> Result<()> {
        self.replace_entry(relative, |path| symlink(target, path))
    }

    /// Copies the file `original`, as a reflink where the file system has them.
    pub fn copy_file(&self, relative: &Path, original: &Path) -> Result<()> {
        self.replace_entry(relative, |path| reflink_copy::reflink_or_copy(original, path).map(drop))
    }

    /// Removes whatever is at `relative`.
    pub fn remove_entry(&self, relative: &Path) -> Result<()> {
        self.replace_entry(relative, |_| Ok(()))
    }

    /// Calls `create` with the absolute path of `relative`, once its parents exist and it does not.
    fn replace_entry(
        &self,
        relative: &Path,
        create: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<()> {
        let result = self.create_parents(relative).and_then(|path| {
            match path.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(&path)?,
                Ok(_) => fs::remove_file(&path)?,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
            create(&path)
        });
        result.context(format_args!("write {} in {}", relative.display(), self.root.display()))
    }

    fn create_parents(&self, relative: &Path) -> io::Result<PathBuf> {
        let (Some(parent), Some(name), true) =
            (relative.parent(), relative.file_name(), files::is_contained(relative))
        else {
            return Err(io::Error::other("the path is not inside the checkout"));
        };
        let mut directory = self.root.to_owned();
        for component in parent {
            directory.push(component);
            match directory.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => {}
                Ok(_) => {
                    let message = format!("{} is a symlink or a file", directory.display());
                    return Err(io::Error::other(message));
                }
                Err(_) => fs::create_dir(&directory)?,
            }
        }
        Ok(directory.join(name))
    }
}

fn is_real_directory(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

fn write_new_file(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?.write_all(contents)
}

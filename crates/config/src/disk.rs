//! Atomic, durable file replacement, and a check that a directory is writable.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use midwatch_api::{Code, Context, Result};

/// Fails unless a new file can be written in `directory`. Unlike a count of free blocks, a test
/// write also detects a quota, a read-only file system and missing permissions.
pub fn check_writable(directory: &Path) -> Result<()> {
    let probe =
        tempfile::tempfile_in(directory).and_then(|mut file| file.write_all(&vec![0; 1 << 16]));
    probe.map_err(|cause| {
        Code::Storage
            .with_message(format!("cannot write in {}: {cause}", directory.display()))
            .hint("Free some disk space, or make the directory writable.")
    })
}

/// Atomically and durably replaces the file at `path`, with mode 0600. It follows a symlink.
pub fn write_private(path: &Path, content: &[u8]) -> Result<()> {
    // The config is often a symlink into a dotfiles repository, which must be preserved.
    replace_file(&path.canonicalize().unwrap_or_else(|_| path.to_owned()), content, 0o600)
}

/// Atomically and durably replaces the file at `path`. A symlink is replaced, not followed.
pub fn replace_file(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let write = || -> io::Result<()> {
        let mut file = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(mode))
            .tempfile_in(path.parent().unwrap_or(path))?;
        file.write_all(content)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        midwatch_journal::sync_parent_directory(path)
    };
    write().context(format_args!("write {}", path.display()))
}

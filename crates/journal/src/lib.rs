//! An append-only log of JSON lines, with one writer and any number of readers.
//!
//! A line is visible only after its newline is written, so a [`Reader`] never returns a partial
//! record. The next [`Journal`] that opens the file moves a torn last line to a separate file.

mod reader;
mod writer;

use std::fs::File;
use std::io;
use std::path::Path;

pub use reader::Reader;
pub use writer::Journal;

/// Syncs the parent directory of `path`, which makes a creation or a rename of `path` durable.
pub fn sync_parent_directory(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
}

#[cfg(test)]
mod tests;

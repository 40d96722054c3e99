//! The exclusive writer of a log.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::Duration;

use serde::Serialize;
use serde::de::IgnoredAny;

/// The OS sends no notification when disk space is freed, so a blocked writer retries at this
/// interval.
const DISK_SPACE_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The writer of a log. It holds the log's exclusive lock until it is dropped.
#[derive(Debug)]
pub struct Journal {
    file: File,
    len: u64,
    blocks_on_full_disk: bool,
}

impl Journal {
    /// Opens or creates the log. Fails with [`io::ErrorKind::WouldBlock`] if another writer has it
    /// open.
    ///
    /// A complete last record that lacks only its newline is kept. Any other partial line is moved
    /// to `<path>.torn`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = open_private(path)?;
        file.try_lock()?;
        let mut journal = Self { len: file.metadata()?.len(), file, blocks_on_full_disk: false };
        if journal.len == 0 {
            crate::sync_parent_directory(path)?;
        }
        journal.repair_tail(path)?;
        Ok(journal)
    }

    /// Makes later appends block, instead of fail, while the disk is full or read-only. Use it if a
    /// failed append would lose work.
    pub fn block_on_full_disk(&mut self) {
        self.blocks_on_full_disk = true;
    }

    /// Appends `records` in one write. They are immediately visible to readers and survive a
    /// process crash; after [`sync`](Self::sync) they also survive a power failure. On an error,
    /// the partial write is removed.
    pub fn append<T: Serialize>(&mut self, records: &[T]) -> io::Result<()> {
        let mut lines = Vec::new();
        for record in records {
            serde_json::to_writer(&mut lines, record)?;
            lines.push(b'\n');
        }
        self.write(&lines)
    }

    /// Makes all appended records durable.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// The length of the log in bytes.
    pub fn size(&self) -> u64 {
        self.len
    }

    /// Durably truncates the log to `size` bytes, which must be the offset of a line. No reader may
    /// be following the log.
    pub fn truncate(&mut self, size: u64) -> io::Result<()> {
        if size < self.len {
            self.file.set_len(size)?;
            self.len = size;
            self.sync()?;
        }
        Ok(())
    }

    /// Whether `path` still names this file, and no other writer has changed its length.
    pub fn is_at(&self, path: &Path) -> bool {
        let (Ok(opened), Ok(on_disk)) = (self.file.metadata(), path.metadata()) else {
            return false;
        };
        opened.ino() == on_disk.ino() && on_disk.len() == self.len
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let mut remaining = bytes;
        while let Err(error) = self.file.write_all(remaining) {
            let is_unwritable =
                matches!(error.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem);
            if !(is_unwritable && self.blocks_on_full_disk) {
                // Remove a partial write, which would corrupt the next line.
                self.file.set_len(self.len)?;
                return Err(error);
            }
            thread::sleep(DISK_SPACE_POLL_INTERVAL);
            let written_count = self.file.metadata()?.len().saturating_sub(self.len);
            remaining = usize::try_from(written_count)
                .ok()
                .and_then(|offset| bytes.get(offset..))
                .ok_or(error)?;
        }
        self.len += bytes.len() as u64;
        Ok(())
    }

    fn repair_tail(&mut self, path: &Path) -> io::Result<()> {
        let mut tail = self.read_partial_line()?;
        if tail.is_empty() {
            return Ok(());
        }
        if serde_json::from_slice::<IgnoredAny>(&tail).is_ok() {
            self.write(b"\n")?;
        } else {
            self.len -= tail.len() as u64;
            tail.push(b'\n');
            let mut torn_file = open_private(&path.with_added_extension("torn"))?;
            torn_file.write_all(&tail)?;
            torn_file.sync_data()?;
            self.file.set_len(self.len)?;
        }
        self.sync()
    }

    /// Returns the bytes after the last newline.
    fn read_partial_line(&self) -> io::Result<Vec<u8>> {
        let mut window: u64 = 512;
        loop {
            let start = self.len.saturating_sub(window);
            let mut bytes = vec![0; usize::try_from(self.len - start).map_err(io::Error::other)?];
            self.file.read_exact_at(&mut bytes, start)?;
            match bytes.iter().rposition(|&byte| byte == b'\n') {
                Some(newline) => return Ok(bytes.split_off(newline + 1)),
                None if start == 0 => return Ok(bytes),
                None => window *= 8,
            }
        }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec shares the lock.
        let _ = self.file.unlock();
    }
}

fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)
}

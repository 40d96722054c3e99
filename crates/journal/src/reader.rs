//! Reading a log while it is being appended to.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::de::DeserializeOwned;

/// A cursor over the complete lines of a log. After the end of the file, it can be polled for new
/// lines.
#[derive(Debug)]
pub struct Reader {
    file: BufReader<File>,
    offset: u64,
    line: Vec<u8>,
}

impl Reader {
    /// Opens the log at `path`, positioned at its first line.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: BufReader::new(File::open(path)?), offset: 0, line: Vec::new() })
    }

    /// Returns the next line with its newline, or `None` if no complete line is available.
    pub fn next_line(&mut self) -> io::Result<Option<&[u8]>> {
        self.line.clear();
        let byte_count = self.file.read_until(b'\n', &mut self.line)?;
        if self.line.ends_with(b"\n") {
            self.offset += byte_count as u64;
            return Ok(Some(&self.line));
        }
        if byte_count > 0 {
            self.seek(self.offset)?;
        }
        Ok(None)
    }

    /// The byte offset of the next line.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Whether the file at `path` was replaced, or truncated below the current offset.
    pub fn is_outdated(&self, path: &Path) -> io::Result<bool> {
        let (opened, on_disk) = (self.file.get_ref().metadata()?, path.metadata()?);
        Ok(opened.ino() != on_disk.ino() || on_disk.len() < self.offset)
    }

    /// Decodes the next line. Fails with [`io::ErrorKind::InvalidData`] if it is not a valid `T`.
    pub fn next_record<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let offset = self.offset;
        let to_invalid_data = |error| {
            let message = format!("the line at byte {offset} is not a valid event: {error}");
            io::Error::new(io::ErrorKind::InvalidData, message)
        };
        self.next_line()?
            .map(|line| serde_json::from_slice(line).map_err(to_invalid_data))
            .transpose()
    }

    /// Seeks by binary search to the first record for which `predicate` is false, and returns the
    /// last skipped record. All records that satisfy `predicate` must precede all others.
    pub fn skip_while<T: DeserializeOwned>(
        &mut self,
        predicate: impl Fn(&T) -> bool,
    ) -> io::Result<Option<T>> {
        // `low` is always the start of a line, and the answer is the first start in `low..` that
        // is at or past `high`, or an earlier one.
        let (mut low, mut high) = (self.offset, self.file.get_ref().metadata()?.len());
        let mut last = None;
        while low < high {
            let middle = low + (high - low) / 2;
            if self.seek_line_from(middle)?
                && let Some(record) = self.next_record()?.filter(&predicate)
            {
                (low, last) = (self.offset, Some(record));
            } else {
                high = middle;
            }
        }
        self.seek(low).map(|()| last)
    }

    /// Seeks to the first line that starts at or after `offset`. Returns whether there is one.
    fn seek_line_from(&mut self, offset: u64) -> io::Result<bool> {
        self.seek(offset.saturating_sub(1))?;
        Ok(offset == 0 || self.next_line()?.is_some())
    }

    fn seek(&mut self, offset: u64) -> io::Result<()> {
        self.offset = self.file.seek(SeekFrom::Start(offset))?;
        Ok(())
    }
}

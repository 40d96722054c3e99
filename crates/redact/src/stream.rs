//! Redacting text that arrives in chunks, which may split a secret anywhere.

use crate::redactor::replace_occurrences;
use crate::{MAX_HARMLESS_BYTES, Redactor};

/// How much of the end of a stream is released, if it may be the start of a secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// None of it, because more text is about to arrive.
    Settled,
    /// All of it if it is too short to reveal anything, because the stream has paused.
    Harmless,
    /// All of it, because the stream has ended.
    All,
}

/// Buffers a stream, and releases it without secrets. Appending only copies, so a caller that
/// releases in batches pays for one scan per batch.
#[derive(Debug, Default)]
pub struct StreamRedactor {
    buffer: Vec<u8>,
    /// How many bytes of `buffer` were released. They remain, so that the rest of a secret that they
    /// begin is still recognized.
    released_length: usize,
}

impl StreamRedactor {
    /// Appends `chunk` to the buffer.
    pub fn append(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// Returns the number of bytes that are not yet released.
    pub fn count_pending_bytes(&self) -> usize {
        self.buffer.len() - self.released_length
    }

    /// Returns the buffered text without secrets. It splits no character that was appended whole.
    pub fn release(&mut self, redactor: &Redactor, release: Release) -> Vec<u8> {
        if self.count_pending_bytes() == 0 {
            return Vec::new();
        }
        let (text, scan) = (&self.buffer, redactor.scan(&self.buffer));
        let starts = scan.open_token_start.into_iter().chain(redactor.find_partial_pattern(text));
        let unsettled_start = starts.min().unwrap_or(text.len());
        let cut = match release {
            Release::Harmless if text.len() - unsettled_start <= MAX_HARMLESS_BYTES => text.len(),
            Release::Settled | Release::Harmless => unsettled_start,
            Release::All => text.len(),
        };
        // The end of one secret may be the start of another.
        let split =
            scan.occurrences.iter().find(|found| found.range.start < cut && cut < found.range.end);
        let end = split.map_or(cut, |found| found.range.end).max(self.released_length);
        let output = replace_occurrences(text, self.released_length..end, &scan.occurrences);
        self.buffer.drain(..unsettled_start);
        self.released_length = end - unsettled_start;
        output
    }
}

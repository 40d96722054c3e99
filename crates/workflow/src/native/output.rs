//! Captures the output of one execution of a program, except what it prints while replaying steps.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use midwatch_api::{Context, Result};
use midwatch_redact::{Release, StreamRedactor, get_redactor};

use crate::Run;

/// How much output is redacted at once.
const CHUNK_BYTES: u64 = 64 * 1024;

/// The program writes to a temporary file, from which new output is copied to the run's output
/// file. A pipe would lose the last output of a Node program that exits.
pub(super) struct OutputRelay {
    program_output: File,
    run_output: File,
    redactor: StreamRedactor,
    is_replaying: bool,
}

impl OutputRelay {
    /// Returns the relay, and the files for the program's stdout and stderr.
    pub fn new(run: &Run, scratch: &Path) -> Result<(Self, [File; 2])> {
        let path = scratch.join("output");
        let stream = || File::options().append(true).create(true).open(&path);
        let open = || io::Result::Ok(([stream()?, stream()?], File::open(&path)?));
        let (streams, program_output) = open().context("prepare the program")?;
        let is_replaying = !run.state().history.is_empty() || run.log.is_dry_run();
        Ok((
            Self {
                program_output,
                run_output: run.paths.open_output()?,
                redactor: StreamRedactor::default(),
                is_replaying,
            },
            streams,
        ))
    }

    /// Skips the output so far when the replay ends, because an earlier execution has shown it.
    pub fn skip_replayed_output(&mut self) {
        if std::mem::take(&mut self.is_replaying) {
            let _ = self.program_output.seek(SeekFrom::End(0));
        }
    }

    /// Keeps the output of the replay. Called when the program fails, because it may show the
    /// cause.
    pub fn keep_replayed_output(&mut self) {
        self.is_replaying = false;
    }

    /// Copies new output to the run's output file. A failure is ignored, so that the run continues.
    pub fn flush(&mut self) {
        let _ = self.copy_new_output();
    }

    fn copy_new_output(&mut self) -> io::Result<()> {
        let (length, mut copied) =
            (self.program_output.metadata()?.len(), self.program_output.stream_position()?);
        // A shell's `> /dev/stderr` truncates the file.
        if length < copied {
            copied = self.program_output.seek(SeekFrom::Start(0))?;
        }
        let mut unread = (&self.program_output).take(length - copied);
        let mut chunk = Vec::new();
        while !self.is_replaying && (&mut unread).take(CHUNK_BYTES).read_to_end(&mut chunk)? > 0 {
            self.redactor.append(&chunk);
            self.run_output
                .write_all(&self.redactor.release(&get_redactor(), Release::Harmless))?;
            chunk.clear();
        }
        Ok(())
    }
}

impl Drop for OutputRelay {
    fn drop(&mut self) {
        self.flush();
        let _ = self.run_output.write_all(&self.redactor.release(&get_redactor(), Release::All));
    }
}

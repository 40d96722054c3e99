//! Prints a workflow run's progress to standard error.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::time::Duration;

use midwatch_api::workflow::WorkflowEvent;
use midwatch_api::{Context, Result};
use midwatch_workflow::RunPaths;

use crate::ui::{self, DIM, Format, apply_style, escape_control_chars, escape_single_line};

/// How often a run's files are polled. The driver never blocks on a reader.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A line that reaches this length is printed without waiting for its newline.
const MAX_LINE_BYTES: usize = 64 * 1024;

pub struct ProgressPrinter {
    format: Format,
    output: File,
    partial_line: Vec<u8>,
}

impl ProgressPrinter {
    /// Prints the program's output from its beginning.
    pub fn from_start(run_paths: &RunPaths, format: Format) -> Result<Self> {
        Ok(Self { format, output: run_paths.open_output()?, partial_line: Vec::new() })
    }

    /// Prints only the output that the program writes after this call.
    pub fn new(run_paths: &RunPaths, format: Format) -> Result<Self> {
        let mut progress_printer = Self::from_start(run_paths, format)?;
        progress_printer.output.seek(io::SeekFrom::End(0)).context("read the program's output")?;
        Ok(progress_printer)
    }

    /// Prints `entry` if it concerns a step, a requirement or the source digest. Other events
    /// appear in the run's final status or its error.
    pub fn print_entry(&self, entry: &WorkflowEvent) {
        let is_shown = ["operation.", "requirement.", "digest."]
            .iter()
            .any(|prefix| entry.kind.starts_with(prefix));
        if is_shown && self.format == Format::Text {
            ui::write_stderr(&format!("{}\n", apply_style(DIM, escape_single_line(&entry.text))));
        }
    }

    /// Prints the complete lines that the program has written since the last call.
    pub fn print_new_lines(&mut self) {
        while let Ok(1..) =
            (&self.output).take(MAX_LINE_BYTES as u64).read_to_end(&mut self.partial_line)
        {
            let end =
                self.partial_line.iter().rposition(|&byte| byte == b'\n').map(|index| index + 1);
            let end = end
                .or((self.partial_line.len() >= MAX_LINE_BYTES).then_some(self.partial_line.len()));
            let lines: Vec<_> = self.partial_line.drain(..end.unwrap_or(0)).collect();
            ui::write_stderr(&escape_control_chars(&String::from_utf8_lossy(&lines)));
        }
    }

    /// Prints all remaining output, including a partial last line.
    pub fn flush(&mut self) {
        self.print_new_lines();
        if !self.partial_line.is_empty() {
            let rest = std::mem::take(&mut self.partial_line);
            ui::write_stderr(&format!(
                "{}\n",
                escape_control_chars(&String::from_utf8_lossy(&rest))
            ));
        }
    }
}

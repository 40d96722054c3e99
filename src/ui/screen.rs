//! Sharing a terminal between streamed text, lines of progress and a spinner.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use unicode_width::UnicodeWidthChar;

use super::summary::format_duration;
use super::{
    DIM, apply_style, escape_control_chars, escape_single_line, write_stderr, write_stdout,
    write_stdout_plain,
};

const SPINNER_FRAMES: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
const FRAME_INTERVAL: Duration = Duration::from_millis(100);
const ERASE_LINE: &str = "\r\x1b[K";

pub struct Screen {
    /// Writes a line that is not the agent's text.
    write_progress: fn(&str),
    /// When the spinner started, or `None` if the spinner is disabled.
    spinner_started_at: Option<Instant>,
    is_spinning: bool,
    is_mid_line: bool,
}

impl Screen {
    /// The agent's text goes to standard output, and progress to standard error.
    pub fn for_live_output() -> Self {
        let is_dumb = std::env::var_os("TERM").is_none_or(|name| name == "dumb");
        let can_draw = io::stderr().is_terminal() && !is_dumb;
        let started = can_draw.then(Instant::now);
        Self {
            write_progress: write_stderr,
            spinner_started_at: started,
            is_spinning: false,
            is_mid_line: false,
        }
    }

    /// Both the agent's text and progress go to standard output.
    pub fn for_log_output() -> Self {
        Self {
            write_progress: write_stdout,
            spinner_started_at: None,
            is_spinning: false,
            is_mid_line: false,
        }
    }

    /// Returns the time until [`draw_spinner`](Self::draw_spinner) should be called again.
    pub fn get_redraw_interval(&self) -> Duration {
        self.spinner_started_at.map_or(Duration::MAX, |_| FRAME_INTERVAL)
    }

    /// Writes a chunk of the agent's text.
    pub fn write_agent_text(&mut self, text: &str) {
        self.erase_spinner();
        write_stdout_plain(&escape_control_chars(text));
        self.is_mid_line = !text.ends_with('\n');
    }

    /// Writes styled text on a line of its own. The caller must have escaped `line`.
    pub fn write_line(&mut self, line: &str) {
        self.finish_line();
        (self.write_progress)(&format!("{line}\n"));
    }

    /// Leaves the cursor at the start of an empty line.
    pub fn finish_line(&mut self) {
        self.erase_spinner();
        if std::mem::take(&mut self.is_mid_line) {
            write_stdout_plain("\n");
        }
    }

    /// Draws the spinner, unless it would overwrite a partial line of text.
    pub fn draw_spinner(&mut self, activity: &str) {
        let Some(elapsed) = self.spinner_started_at.map(|started| started.elapsed()) else {
            return;
        };
        if self.is_mid_line && io::stdout().is_terminal() {
            return;
        }
        // One cycle of the frames takes one second.
        let frame = SPINNER_FRAMES[elapsed.subsec_millis() as usize * SPINNER_FRAMES.len() / 1000];
        let seconds = Duration::from_secs(elapsed.as_secs());
        let line = truncate_to_terminal_width(&format!(
            "{frame} {} {}",
            format_duration(seconds),
            escape_single_line(activity)
        ));
        self.erase_spinner();
        write_stderr(&apply_style(DIM, line));
        self.is_spinning = true;
    }

    fn erase_spinner(&mut self) {
        if std::mem::take(&mut self.is_spinning) {
            let _ = io::stderr().write_all(ERASE_LINE.as_bytes());
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.finish_line();
    }
}

/// Truncates `line` to the terminal's width, because a wrapped line cannot be erased.
fn truncate_to_terminal_width(line: &str) -> String {
    let size = rustix::termios::tcgetwinsize(io::stderr()).ok();
    let mut remaining_columns =
        size.map(|size| usize::from(size.ws_col)).filter(|&width| width > 0).unwrap_or(80);
    let fits = |character: &char| {
        remaining_columns = remaining_columns.saturating_sub(character.width().unwrap_or_default());
        remaining_columns > 0
    };
    line.chars().take_while(fits).collect()
}

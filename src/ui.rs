//! Terminal output. Results go to standard output, and everything else to standard error.

mod pager;
mod screen;
pub mod summary;
pub mod task;
mod transcript;
pub mod tree;

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::str::FromStr;

use anstyle::{AnsiColor, Style};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use comfy_table::{Table, presets};
use midwatch_api::{Context, Error, Result};
use rustix::termios::{QueueSelector, tcflush};
use serde::Serialize;
use strum::VariantNames;

pub use self::pager::show_in_pager;
pub use self::screen::Screen;
pub use self::transcript::{Transcript, Verbosity};

pub const SUCCESS_STYLE: Style = AnsiColor::Green.on_default().bold();
pub const ERROR_STYLE: Style = AnsiColor::Red.on_default().bold();
pub const WARNING_STYLE: Style = AnsiColor::Yellow.on_default().bold();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();

/// The exit code that a shell reports for a process killed by SIGPIPE.
const BROKEN_PIPE_EXIT_CODE: i32 = 141;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints a command's result: `value` as JSON, or else as `render_text` formats it.
    pub fn print_result<T: Serialize>(
        self,
        value: &T,
        render_text: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        match self {
            Self::Json => print_json(value)?,
            Self::Text => match render_text(value) {
                text if text.is_empty() => {}
                text => write_stdout(&format!("{text}\n")),
            },
        }
        Ok(())
    }

    /// Like [`print_result`](Self::print_result), for a list. In text format, an empty list prints
    /// `empty_message` as a note.
    pub fn print_list<T: Serialize>(
        self,
        items: &[T],
        empty_message: &str,
        table: impl FnOnce(&[T]) -> String,
    ) -> Result<()> {
        if items.is_empty() && self == Self::Text {
            print_note(empty_message);
            return Ok(());
        }
        self.print_result(&items, |items| table(items))
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    write_stdout_plain(&(serde_json::to_string(value).context("print JSON")? + "\n"));
    Ok(())
}

/// Writes styled text to standard output. Styles are dropped unless it is a terminal.
pub fn write_stdout(text: &str) {
    write_or_exit(anstream::stdout().lock(), text);
}

/// Writes text that has no styles to standard output.
pub fn write_stdout_plain(text: &str) {
    write_or_exit(io::stdout().lock(), text);
}

/// Writes styled text to standard error. Write errors are ignored, so that the command still
/// completes.
pub fn write_stderr(text: &str) {
    let _ = anstream::stderr().write_all(text.as_bytes());
}

fn write_or_exit(mut stream: impl Write, text: &str) {
    match stream.write_all(text.as_bytes()).and_then(|()| stream.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            std::process::exit(BROKEN_PIPE_EXIT_CODE)
        }
        Err(error) => {
            write_stderr(&format!("error: cannot write the output: {error}\n"));
            std::process::exit(1);
        }
    }
}

pub fn print_note(message: &str) {
    write_stderr(&format!("{} {}\n", apply_style(DIM, "note:"), escape_control_chars(message)));
}

/// Truncates `entries` to `limit`. If any are dropped, prints a note and returns `true`.
pub fn truncate_to_limit<T>(entries: &mut Vec<T>, limit: u32) -> bool {
    let is_longer = entries.len() > limit as usize;
    if is_longer {
        print_note(&format!("there are more than {limit}; raise --limit to list them"));
        entries.truncate(limit as usize);
    }
    is_longer
}

pub fn print_warning(message: &str) {
    write_stderr(&format!(
        "{} {}\n",
        apply_style(WARNING_STYLE, "warning:"),
        escape_control_chars(message)
    ));
}

pub fn print_error(error: &Error, format: Format) {
    let label = apply_style(ERROR_STYLE, format_args!("error[{}]:", error.code));
    write_stderr(&format!("{label} {}\n", escape_control_chars(&error.message)));
    if let Some(hint) = &error.hint {
        write_stderr(&format!("{}\n", escape_control_chars(hint)));
    }
    if format == Format::Json {
        let _ = print_json(&serde_json::json!({ "error": error }));
    }
}

/// Returns a parser for the variant names of `T`, which also lists them in the help.
pub fn enum_value_parser<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

/// Prints the prompt for the answer to a run's question.
pub fn print_prompt(choices: &str) {
    // Discard input that was typed before the question was shown.
    let _ = tcflush(io::stdin(), QueueSelector::IFlush);
    write_stderr(&format!("  {choices}: "));
}

/// Prints `question` and reads one trimmed line. Returns `None` at the end of the input.
pub fn prompt_line(question: &str) -> Result<Option<String>> {
    write_stderr(&format!("{question} "));
    let line = io::stdin().lines().next().transpose().context("read the answer")?;
    if line.is_none() {
        write_stderr("\n");
    }
    Ok(line.map(|line| line.trim().to_owned()))
}

/// Whether standard input and standard error are both terminals.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

pub fn apply_style(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Replaces the characters in `text` that could move the cursor, change the style or reorder the
/// display.
pub fn escape_control_chars(text: &str) -> Cow<'_, str> {
    let is_unsafe = |character: char| match character {
        '\n' | '\t' => false,
        '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        other => other.is_control(),
    };
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.replace("\r\n", "\n").replace(is_unsafe, "\u{fffd}").into()
}

/// Like [`escape_control_chars`], and also replaces newlines and tabs.
pub fn escape_single_line(text: &str) -> String {
    escape_control_chars(text).replace('\n', " ⏎ ").replace('\t', " ")
}

/// Renders one line for each field that has a value. Values pass through [`escape_single_line`].
pub fn render_fields<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    let line = |(label, value): (&str, Option<String>)| {
        Some(format!(
            "{} {}",
            apply_style(DIM, format_args!("{label:8}")),
            escape_single_line(&value?)
        ))
    };
    fields.into_iter().filter_map(line).collect::<Vec<_>>().join("\n")
}

/// Renders aligned columns under `heading`. Cells pass through [`escape_single_line`].
pub fn render_table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(heading);
    table.add_rows(rows.map(|row| row.map(|cell| escape_single_line(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    let text = table.trim_fmt();
    let (heading, rows) = text.split_once('\n').unwrap_or((&text, ""));
    format!("{}\n{rows}", apply_style(DIM, heading))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaping_fuzzed_text_removes_controls_and_preserves_alphanumerics() {
        let seed = "a \x1b[31mred\x1b[0m \x1b]8;;https://example.com\x07link\r\n\tb\x08";
        let dictionary = "\x1b¦\u{9b}¦\u{90}¦\x7f¦\u{2066}¦\u{202d}¦\x0b¦\x0c¦[2K";
        midwatch_fuzz::Fuzzer::new(&[seed], dictionary).cases(500).fuzz_text(|text| {
            let letters = |text: &str| text.replace(|character: char| !character.is_alphanumeric(), "");
            let is_unsafe = |character| matches!(character, ..' ' | '\x7f'..='\u{9f}' | '\u{202d}' | '\u{2066}');
            assert!(!escape_control_chars(text).replace(['\n', '\t'], "").contains(is_unsafe));
            assert!(!escape_single_line(text).contains(is_unsafe));
            assert_eq!(letters(&escape_single_line(text)), letters(text));
            let table = render_table(["A"], [[text.to_owned()]].into_iter());
            assert!(!table.split_once('\n').unwrap().1.contains(is_unsafe));
            true
        });
    }
}

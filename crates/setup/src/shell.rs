//! Quoting for `/bin/sh`, and the replacement of paths in a command.

use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::path_scan::{self, Replacement};

/// Returns `text` as one shell word.
pub fn quote_word(text: &str) -> String {
    if is_plain_word(text) { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Returns `path` as one shell word.
pub fn quote_path(path: &Path) -> String {
    quote_word(&path.to_string_lossy())
}

fn is_plain_word(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-+@".contains(&byte);
    !text.is_empty() && text.bytes().all(is_plain)
}

/// Returns `command` with each absolute path that `redirect` maps replaced, however it is quoted.
pub fn replace_paths(
    command: &str,
    home: Option<&str>,
    redirect: impl Fn(&Path) -> Option<PathBuf>,
) -> String {
    let DecodedCommand { text, origins } = decode_command(command, home);
    let mut replaced = String::new();
    let mut copied_end = 0;
    for Replacement { range, path } in path_scan::find_replacements(&text, redirect) {
        let (first, last) = (&origins[range.start], &origins[range.end - 1]);
        // Two paths overlap only if both come from one expansion of `home`.
        let Some(preceding) = command.get(copied_end..first.range.start) else { continue };
        replaced.push_str(preceding);
        if first.quote == last.quote && is_plain_word(&path) {
            replaced.push_str(&path);
        } else {
            replaced.extend(first.quote);
            replaced.push_str(&quote_word(&path));
            replaced.extend(last.quote);
        }
        copied_end = last.range.end;
    }
    replaced + &command[copied_end..]
}

/// A command without its quotes and escapes, and with the home directory expanded.
#[derive(Default)]
struct DecodedCommand {
    text: String,
    /// One origin per byte of `text`.
    origins: Vec<Origin>,
}

#[derive(Clone)]
struct Origin {
    /// The bytes of the command that were decoded.
    range: Range<usize>,
    /// The quote that is open there.
    quote: Option<char>,
}

fn decode_command(command: &str, home: Option<&str>) -> DecodedCommand {
    let mut decoded = DecodedCommand::default();
    let mut quote = None;
    // The quote that was open outside each enclosing parenthesis.
    let mut outer_quotes = Vec::new();
    let mut start = 0;
    while let Some(character) = command[start..].chars().next() {
        let rest = &command[start..];
        let (first, following) = rest.split_at(character.len_utf8());
        let (length, text) = match (character, quote) {
            _ if quote == Some(character) => {
                quote = None;
                (1, "")
            }
            (_, Some('\'')) => (first.len(), first),
            ('\'' | '"', None) => {
                quote = Some(character);
                (1, "")
            }
            ('\\', _) => match following.chars().next() {
                Some(next) if quote.is_none() || "$`\"\\".contains(next) => {
                    (1 + next.len_utf8(), &following[..next.len_utf8()])
                }
                _ => (1, first),
            },
            ('$' | '~', _)
                if let Some(home) = home
                    && let Some(length) = measure_home(&command[..start], rest, quote) =>
            {
                (length, home)
            }
            ('(', _) if quote.is_none() || command[..start].ends_with('$') => {
                outer_quotes.push(quote.take());
                (1, first)
            }
            (')', None) => {
                quote = outer_quotes.pop().flatten();
                (1, first)
            }
            // An unquoted space ends a path even if a file has it in its name.
            (' ', None) => (1, "\n"),
            _ => (first.len(), first),
        };
        decoded.text.push_str(text);
        decoded.origins.resize(decoded.text.len(), Origin { range: start..start + length, quote });
        start += length;
    }
    decoded
}

/// Returns the length of the `~`, `$HOME` or `${HOME}` that `rest` starts with.
fn measure_home(preceding: &str, rest: &str, quote: Option<char>) -> Option<usize> {
    let is_name_character = |next: char| next.is_alphanumeric() || next == '_';
    let spelling = ["${HOME}", "$HOME", "~"].into_iter().find(|name| rest.starts_with(name))?;
    let is_expanded = match spelling {
        "~" => {
            quote.is_none() && !preceding.ends_with(|last| is_name_character(last) || last == '/')
        }
        _ => true,
    };
    let is_complete =
        spelling.ends_with('}') || !rest[spelling.len()..].starts_with(is_name_character);
    (is_expanded && is_complete).then_some(spelling.len())
}

//! A secret value, and the forms in which it appears in text.

use std::fmt;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::MAX_SECRET_BYTES;

/// The characters that are escaped in a component of a URL.
const URL_COMPONENT: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A shorter line of a multi-line value is likely to be syntax.
const MIN_LINE_BYTES: usize = 32;

/// A value that must not be stored or published.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret {
    /// What replaces the value, in brackets: `$NAME` for a variable, or the name of a file.
    pub(crate) label: String,
    pub(crate) value: String,
}

impl Secret {
    pub(crate) fn new(label: &str, value: &str) -> Self {
        // A name is outside text, and a label is inserted into JSON, prompts and terminals.
        let label = label.replace(|character: char| !is_label_character(character), "");
        Self { label, value: value.to_owned() }
    }

    /// Returns the value as it is, escaped for JSON once and twice, and percent-encoded. The long
    /// lines of a multi-line value are included, because a program may indent or number them.
    pub(crate) fn list_forms(&self) -> impl Iterator<Item = String> {
        let escaped = escape_for_json(&self.value);
        let encoded = utf8_percent_encode(&self.value, URL_COMPONENT).to_string();
        let is_distinctive =
            |line: &&str| line.len() >= MIN_LINE_BYTES && !line.contains(char::is_whitespace);
        let lines = self.value.lines().map(str::trim).filter(is_distinctive).map(str::to_owned);
        [self.value.clone(), escape_for_json(&escaped), escaped, encoded]
            .into_iter()
            .chain(lines)
            .filter(|form| (1..=MAX_SECRET_BYTES).contains(&form.len()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.label)
    }
}

fn is_label_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '$' | '_' | '-' | '.')
}

fn escape_for_json(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// Returns whether `value` is unlikely to occur in text by chance: it has 12 bytes, or 8 that mix
/// letters with other characters.
pub(crate) fn is_distinctive(value: &str) -> bool {
    let has_letter = value.contains(char::is_alphabetic);
    let has_other = value.contains(|character: char| {
        !character.is_alphabetic() && !matches!(character, '-' | '_' | ' ')
    });
    value.len() >= 12 || (value.len() >= 8 && has_letter && has_other)
}

/// Returns whether `value` stands in for a secret, as in a template or an example.
pub(crate) fn is_placeholder(value: &str) -> bool {
    const DEFAULTS: [&str; 12] = [
        "admin", "changeme", "example", "guest", "mysql", "pass", "passwd", "password", "postgres",
        "root", "secret", "test",
    ];
    const DELIMITERS: [(&str, &str); 5] =
        [("${", "}"), ("$(", ")"), ("{", "}"), ("<", ">"), ("[", "]")];
    let is_enclosed = |(open, close): &(&str, &str)| {
        let inner = value.strip_prefix(open).and_then(|rest| rest.strip_suffix(close));
        inner.is_some_and(|inner| !inner.contains('"'))
    };
    let is_variable_name =
        |name: &str| name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    DEFAULTS.iter().any(|default| value.eq_ignore_ascii_case(default))
        || DELIMITERS.iter().any(is_enclosed)
        || value.strip_prefix('$').is_some_and(is_variable_name)
        || value.bytes().all(|byte| matches!(byte, b'x' | b'X' | b'*' | b'.'))
}

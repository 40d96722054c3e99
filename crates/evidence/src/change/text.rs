//! Lexical operations that apply to every language.

use std::hash::Hash;
use std::iter;

use foldhash::{HashMap, HashSet};

/// Whether `character` can be part of an identifier or a number.
pub fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Splits `text` into identifiers and numbers, including those in string literals.
pub fn split_words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|character| !is_word_character(character)).filter(|word| !word.is_empty())
}

/// Splits `code` into words, string literals, runs of operator characters and other characters.
pub fn tokenize(mut code: &str) -> impl Iterator<Item = &str> {
    let is_operator = |character| matches!(character, '=' | '!' | '<' | '>' | '&' | '|');
    iter::from_fn(move || {
        code = code.trim_start();
        let first = code.chars().next()?;
        let length = match first {
            '"' | '\'' | '`' => code[1..].find([first, '\n']).map_or(1, |index| index + 2),
            _ if is_word_character(first) => {
                code.find(|next| !is_word_character(next)).unwrap_or(code.len())
            }
            _ if is_operator(first) => code.find(|next| !is_operator(next)).unwrap_or(code.len()),
            _ => first.len_utf8(),
        };
        let (token, rest) = code.split_at(length);
        code = rest;
        Some(token)
    })
}

/// Whether `token` is a string or number literal.
pub fn is_literal(token: &str) -> bool {
    token.starts_with(|first: char| first.is_ascii_digit() || "\"'`".contains(first))
}

/// Returns `code` without what a formatter changes: spacing, quotes, parentheses and separators.
pub fn normalize(code: &str) -> String {
    let mut normalized = String::with_capacity(code.len());
    for token in tokenize(code).filter(|token| !matches!(*token, "(" | ")" | "," | ";" | "\\")) {
        if let [b'\'' | b'`', ..] = token.as_bytes() {
            normalized.extend(["\"", token.trim_matches(['\'', '`']), "\" "]);
        } else {
            normalized.extend([token, " "]);
        }
    }
    normalized
}

/// Whether `text` contains one of the space-separated `fragments`.
pub fn contains_any(text: &str, fragments: &str) -> bool {
    fragments.split_ascii_whitespace().any(|fragment| text.contains(fragment))
}

/// Whether `text` starts with one of the space-separated `prefixes`.
pub fn starts_with_any(text: &str, prefixes: &str) -> bool {
    prefixes.split_ascii_whitespace().any(|prefix| text.starts_with(prefix))
}

/// Whether `text` is one of the space-separated `words`.
pub fn is_one_of(text: &str, words: &str) -> bool {
    words.as_bytes().split(|byte| *byte == b' ').any(|word| word == text.as_bytes())
}

/// Returns the trimmed lines of `text` that are not blank.
pub fn split_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty())
}

/// Returns the lines that `text` has and `other` lacks.
pub fn subtract_lines<'a>(text: &'a str, other: &'a str) -> Vec<&'a str> {
    // Most lines are in a common prefix or suffix, which needs no hashing.
    let (mut lines, mut others): (Vec<_>, Vec<_>) =
        (text.lines().collect(), other.lines().collect());
    while lines.pop_if(|line| others.last() == Some(line)).is_some() {
        others.pop();
    }
    let start = iter::zip(&lines, &others).take_while(|(line, other)| line == other).count();
    subtract(
        lines.drain(start..).flat_map(split_lines),
        others.drain(start..).flat_map(split_lines),
    )
}

/// Returns the multiset difference of `items` and `others`, in the order of `items`.
pub fn subtract<T: Eq + Hash>(
    items: impl IntoIterator<Item = T>,
    others: impl IntoIterator<Item = T>,
) -> Vec<T> {
    let mut counts = HashMap::<T, usize>::default();
    for other in others {
        *counts.entry(other).or_default() += 1;
    }
    let is_surplus = |item: &T| {
        counts.get_mut(item).filter(|count| **count > 0).map(|count| *count -= 1).is_none()
    };
    items.into_iter().filter(is_surplus).collect()
}

/// Returns the percentage of `old` that is in `new`, and the percentage of `new` that is in `old`.
pub fn measure_similarity(old: &HashSet<&str>, new: &HashSet<&str>) -> (usize, usize) {
    let common_count = old.intersection(new).count() * 100;
    (common_count / old.len().max(1), common_count / new.len().max(1))
}

/// Whether `line` is an unindented shell command that exits with success.
pub fn is_shell_exit(line: &str) -> bool {
    matches!(line.split(['#', ';']).next().map(str::trim_end), Some("exit 0" | "exit"))
}

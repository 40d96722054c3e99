//! Finding and replacing secrets in text.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use midwatch_api::text::prefix_omission_note;
use midwatch_process::OutputTail;

use crate::shape::{SHAPES, Shape};
use crate::{MAX_HARMLESS_BYTES, MAX_SECRET_BYTES, Secret};

/// The maximum number of bytes that are dropped as the end of a token that truncation has split.
const MAX_SPLIT_TOKEN_BYTES: usize = 1024;

/// Finds known values and tokens of well-known shapes, in one pass over a text.
pub struct Redactor {
    /// Sorted by their text. The index of each is its id in `automaton`.
    patterns: Vec<(Vec<u8>, Pattern)>,
    max_pattern_length: usize,
    automaton: AhoCorasick,
}

enum Pattern {
    /// A form of the known value with this label.
    Value(String),
    /// A prefix of this shape.
    Prefix(&'static Shape),
}

/// A secret in a text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Occurrence<'a> {
    /// The secret's range in the text, in bytes.
    pub range: Range<usize>,
    /// Names the variable or the file that has the secret, or the kind of token.
    pub label: &'a str,
    /// Whether this is a token that is evidently from an example, and is no known value.
    pub is_example: bool,
}

/// The secrets in a text that may continue.
pub(crate) struct Scan<'a> {
    /// In order, and disjoint.
    pub occurrences: Vec<Occurrence<'a>>,
    /// The start of the first token that more text could complete or extend.
    pub open_token_start: Option<usize>,
}

impl Redactor {
    /// Creates a redactor for `secrets`. A value that several of them have gets the first one's label.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> Self {
        let mut patterns = BTreeMap::new();
        for secret in secrets {
            for form in secret.list_forms() {
                let create_pattern = || Pattern::Value(secret.label.clone());
                patterns.entry(form.into_bytes()).or_insert_with(create_pattern);
            }
        }
        for shape in &SHAPES {
            for prefix in shape.prefixes {
                patterns.entry(prefix.as_bytes().to_owned()).or_insert(Pattern::Prefix(shape));
            }
        }
        // A DFA would take a millisecond to build, which every worker's start would pay.
        let automaton = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(patterns.keys())
            .expect("the patterns are far below the automaton's limit of 2^31 states");
        let max_pattern_length = automaton.max_pattern_len();
        Self { patterns: patterns.into_iter().collect(), max_pattern_length, automaton }
    }

    /// Returns the secrets in `text`, in order. Overlapping secrets are merged.
    pub fn find_secrets(&self, text: &[u8]) -> Vec<Occurrence<'_>> {
        self.scan(text).occurrences
    }

    /// Returns whether `text` has a secret.
    pub fn contains_secret(&self, text: &str) -> bool {
        !self.find_secrets(text.as_bytes()).is_empty()
    }

    /// Returns `text` with each secret replaced by its label in brackets.
    pub fn redact<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let occurrences = self.find_secrets(text.as_bytes());
        if occurrences.is_empty() {
            return Cow::Borrowed(text);
        }
        let redacted = replace_occurrences(text.as_bytes(), 0..text.len(), &occurrences);
        Cow::Owned(String::from_utf8_lossy(&redacted).into_owned())
    }

    /// Returns a command's output as text, without secrets.
    pub fn redact_output(&self, output: &OutputTail) -> String {
        self.redact(&self.decode_output(output)).into_owned()
    }

    /// Returns a command's output as text. If its start was omitted, what may be the remainder of a
    /// secret is omitted too, because no search would recognize it.
    pub fn decode_output(&self, OutputTail { bytes, omitted }: &OutputTail) -> String {
        let split_length = if *omitted == 0 { 0 } else { self.measure_split_secret(bytes) };
        prefix_omission_note(
            omitted + split_length,
            &String::from_utf8_lossy(&bytes[split_length..]),
        )
    }

    /// Returns the length of the end of a token or of a known value with which `text` may start.
    fn measure_split_secret(&self, text: &[u8]) -> usize {
        let word_length = text.iter().take(MAX_SPLIT_TOKEN_BYTES).position(u8::is_ascii_whitespace);
        let values =
            self.patterns.iter().filter(|(_, pattern)| matches!(pattern, Pattern::Value(_)));
        let suffixes = values.flat_map(|(value, _)| (1..value.len()).map(|start| &value[start..]));
        let lengths = suffixes.filter(|suffix| text.starts_with(suffix)).map(<[u8]>::len);
        let length = lengths
            .chain(word_length.filter(|&length| length > MAX_HARMLESS_BYTES))
            .max()
            .unwrap_or_default();
        // The cut must not split another secret.
        let occurrences = self.find_secrets(&text[..text.len().min(length + MAX_SECRET_BYTES)]);
        let split = occurrences.iter().find(|occurrence| occurrence.range.contains(&length));
        split.map_or(length, |occurrence| occurrence.range.start)
    }

    pub(crate) fn scan(&self, text: &[u8]) -> Scan<'_> {
        let (mut found, mut open_token_start, mut token_end) = (Vec::new(), None::<usize>, 0);
        for matched in self.automaton.find_overlapping_iter(text) {
            let range = matched.range();
            match &self.patterns[matched.pattern().as_usize()].1 {
                Pattern::Value(label) => {
                    found.push((false, Occurrence { range, label, is_example: false }));
                }
                // Measuring each prefix inside a token would take quadratic time.
                Pattern::Prefix(_) if range.end < token_end => {}
                Pattern::Prefix(shape) if shape.can_follow(&text[..range.start]) => {
                    let measurement = shape.measure(text, range.clone());
                    if measurement.is_open {
                        open_token_start.get_or_insert(range.start);
                    }
                    if let Some(range) = measurement.token {
                        token_end = range.end;
                        let (label, is_example) = (shape.label, measurement.is_example);
                        found.push((true, Occurrence { range, label, is_example }));
                    }
                }
                Pattern::Prefix(_) => {}
            }
        }
        // A variable's name says more than the kind of its token, so values come first.
        found.sort_by_key(|(is_shape, occurrence)| (occurrence.range.start, *is_shape));
        let occurrences = merge_overlaps(found.into_iter().map(|(_, occurrence)| occurrence));
        Scan { occurrences, open_token_start }
    }

    /// Returns the start of the longest suffix of `text` with which a pattern begins.
    pub(crate) fn find_partial_pattern(&self, text: &[u8]) -> Option<usize> {
        (text.len().saturating_sub(self.max_pattern_length)..text.len()).find(|&start| {
            let (preceding, suffix) = text.split_at(start);
            let first_greater =
                self.patterns.partition_point(|(pattern, _)| &pattern[..] <= suffix);
            self.patterns[first_greater..]
                .iter()
                .take_while(|(pattern, _)| pattern.starts_with(suffix))
                .any(|(_, pattern)| match pattern {
                    Pattern::Value(_) => true,
                    Pattern::Prefix(shape) => shape.can_follow(preceding),
                })
        })
    }
}

/// Merges the overlapping `occurrences`, which are sorted by their start.
fn merge_overlaps<'a>(occurrences: impl Iterator<Item = Occurrence<'a>>) -> Vec<Occurrence<'a>> {
    let mut merged: Vec<Occurrence<'a>> = Vec::new();
    for next in occurrences {
        match merged.last_mut() {
            Some(last) if next.range.start < last.range.end => {
                last.range.end = last.range.end.max(next.range.end);
                last.is_example &= next.is_example;
            }
            _ => merged.push(next),
        }
    }
    merged
}

/// Returns the `range` of `text`, with the parts of `occurrences` that are in it replaced.
pub(crate) fn replace_occurrences(
    text: &[u8],
    range: Range<usize>,
    occurrences: &[Occurrence<'_>],
) -> Vec<u8> {
    let (mut output, mut position) = (Vec::with_capacity(range.len()), range.start);
    for Occurrence { range: secret, label, .. } in occurrences {
        let (start, end) = (secret.start.max(range.start), secret.end.min(range.end));
        if start < end {
            for part in [&text[position..start], b"[", label.as_bytes(), b"]"] {
                output.extend_from_slice(part);
            }
            position = end;
        }
    }
    output.extend_from_slice(&text[position..range.end]);
    output
}

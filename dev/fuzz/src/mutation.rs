//! Mutations of a seed input.

use std::ops::Range;

use proptest::prelude::{Strategy, any};
use proptest::sample::{Index, select};

/// Edge-case tokens for parsers of any grammar, separated by `¦`.
const EDGE_CASE_TOKENS: &str = "\0¦\r¦\r\n¦\n¦\t¦ ¦\u{a0}¦\u{feff}¦\u{2028}¦\u{202e}¦\u{85}¦\x1b[2J¦é¦İ¦ß¦𝄞¦\
    e\u{301}¦٣¦\\¦\"¦'¦0¦-1¦255¦65536¦4294967295¦9223372036854775807¦18446744073709551615¦1e999¦";
/// The maximum input length in bytes, which keeps each case fast.
const MAX_INPUT_LENGTH: usize = 1 << 16;

#[derive(Debug, Clone)]
pub(crate) struct Mutation {
    kind: MutationKind,
    offset: Index,
    length: usize,
    choice: Index,
}

#[derive(Debug, Clone, Copy)]
enum MutationKind {
    Delete,
    DeleteLine,
    Truncate,
    SetByte,
    Insert(TokenSource),
    ReplaceWord(TokenSource),
    Repeat,
    MoveLine,
    Splice,
}

#[derive(Debug, Clone, Copy)]
enum TokenSource {
    Grammar,
    EdgeCase,
}

const KINDS: &[MutationKind] = &[
    MutationKind::Delete,
    MutationKind::DeleteLine,
    MutationKind::Truncate,
    MutationKind::SetByte,
    MutationKind::Insert(TokenSource::Grammar),
    MutationKind::Insert(TokenSource::Grammar),
    MutationKind::Insert(TokenSource::EdgeCase),
    MutationKind::ReplaceWord(TokenSource::Grammar),
    MutationKind::ReplaceWord(TokenSource::EdgeCase),
    MutationKind::Repeat,
    MutationKind::MoveLine,
    MutationKind::Splice,
];

impl Mutation {
    /// Returns a strategy that generates arbitrary mutations.
    pub fn any() -> impl Strategy<Value = Self> {
        (select(KINDS), any::<Index>(), 1..12_usize, any::<Index>())
            .prop_map(|(kind, offset, length, choice)| Self { kind, offset, length, choice })
    }

    /// Mutates `input` in place. Splices come from `seeds`, and grammar tokens from `words`.
    pub fn apply(&self, input: &mut Vec<u8>, seeds: &[&str], words: &[&str]) {
        let Self { kind, length, choice, .. } = *self;
        let offset = self.offset.index(input.len() + 1);
        let piece = offset..input.len().min(offset + length);
        let word = |source| match source {
            TokenSource::Grammar => choice.get(words).as_bytes().to_vec(),
            TokenSource::EdgeCase => {
                (*choice.get(&EDGE_CASE_TOKENS.split('¦').collect::<Vec<_>>())).into()
            }
        };
        let (range, replacement) = match kind {
            MutationKind::Delete => (piece, Vec::new()),
            MutationKind::DeleteLine => (find_line_range(input, offset), Vec::new()),
            MutationKind::Truncate => (offset..input.len(), Vec::new()),
            MutationKind::SetByte => {
                (offset..piece.end.min(offset + 1), vec![choice.index(256).to_le_bytes()[0]])
            }
            MutationKind::Insert(source) => (offset..offset, word(source)),
            MutationKind::ReplaceWord(source) => {
                (find_run_range(input, offset, u8::is_ascii_alphanumeric), word(source))
            }
            MutationKind::Repeat => {
                (offset..offset, input[piece].repeat(*choice.get(&[1, 2, 3, 40, 300])))
            }
            MutationKind::MoveLine => {
                let start = find_line_range(input, choice.index(input.len() + 1)).start;
                (start..start, input[find_line_range(input, offset)].to_vec())
            }
            MutationKind::Splice => {
                let other = seeds[length % seeds.len()].as_bytes();
                (offset..input.len(), other[choice.index(other.len() + 1)..].to_vec())
            }
        };
        input.splice(range, replacement);
        input.truncate(MAX_INPUT_LENGTH);
    }
}

/// Returns the range of the line that contains `offset`, including its newline.
fn find_line_range(input: &[u8], offset: usize) -> Range<usize> {
    let line = find_run_range(input, offset, |&byte| byte != b'\n');
    line.start..input.len().min(line.end + 1)
}

fn find_run_range(input: &[u8], offset: usize, predicate: fn(&u8) -> bool) -> Range<usize> {
    let before = input[..offset].iter().rev().take_while(|byte| predicate(byte)).count();
    offset - before..offset + input[offset..].iter().take_while(|byte| predicate(byte)).count()
}

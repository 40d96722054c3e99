//! Whether the new version of a test asserts less than the old one.

use foldhash::HashSet;
use rayon::prelude::*;

use super::ChangedFile;
use super::path::{self, FileRole};
use super::replacement::count_checks;
use super::suite::{Assertion, Definition, Kind, Strength};
use super::text::{
    contains_any, is_literal, is_one_of, split_words, subtract, subtract_lines, tokenize,
};

/// What the rest of a change offers as the reason why a test lost some code.
#[derive(Default)]
pub struct Explanations<'a> {
    /// The assertions and rows that some definition gained.
    gained_code: HashSet<&'a str>,
    /// The literals in `gained_code`.
    gained_literals: HashSet<&'a str>,
    /// The names that the change removes from the source.
    removed_symbols: HashSet<&'a str>,
}

impl<'a> Explanations<'a> {
    /// Collects the symbols whose declaration and every use `files` remove from the source.
    pub fn new(files: &'a [ChangedFile]) -> Self {
        let sources = files.par_iter().filter(|file| {
            path::detect_language(&file.path).is_some()
                && path::classify_path(&file.path) == FileRole::Source
        });
        let removed_lines =
            sources.clone().flat_map_iter(|file| subtract_lines(file.old_text(), file.new_text()));
        let mut removed_symbols: HashSet<_> =
            removed_lines.filter_map(find_declared_name).collect();
        if !removed_symbols.is_empty() {
            let words = sources.flat_map_iter(|file| split_words(file.new_text()));
            let used: HashSet<_> = words.filter(|word| removed_symbols.contains(word)).collect();
            removed_symbols.retain(|symbol| !used.contains(symbol));
        }
        Self { removed_symbols, ..Self::default() }
    }

    /// Stops treating the name of a test or helper as a removed symbol of the source.
    pub fn exclude_symbol(&mut self, definition: &Definition) {
        self.removed_symbols.remove(definition.name.as_str());
    }

    /// Records the code that `new` has and `old` lacks.
    pub fn add_gains(&mut self, old: Option<&'a Definition>, new: &'a Definition) {
        let gains = subtract(list_checks(new), old.into_iter().flat_map(list_checks));
        self.gained_literals.extend(gains.iter().flat_map(|code| list_literals(code)));
        self.gained_code.extend(gains);
    }

    /// Whether the removal of `test` loses nothing: its subject is gone, or it was merged.
    pub fn explains_removal(&self, test: &Definition) -> bool {
        let literals: HashSet<_> = list_checks(test).flat_map(list_literals).collect();
        self.uses_removed_symbol(&test.body)
            || !test.assertions.is_empty()
                && list_checks(test).all(|code| self.gained_code.contains(code))
            || literals.len() > 1 && literals.is_subset(&self.gained_literals)
    }

    /// Describes how `new` asserts less than `old`, if it does.
    pub fn describe_weakening(&self, old: &Definition, new: &Definition) -> Option<String> {
        if self.uses_removed_symbol(&old.body) && old.kind != Kind::Group {
            return None;
        }
        let mut lost = subtract(&old.assertions, &new.assertions);
        lost.retain(|assertion| !self.explains_loss(&assertion.text));
        let gained = subtract(&new.assertions, &old.assertions);
        let count = |assertions: &[&Assertion], strength| {
            assertions.iter().filter(|assertion| assertion.strength == strength).count()
        };
        let mut literals =
            lost.iter().flat_map(|assertion| list_literals(&assertion.text)).peekable();
        let is_merged = !gained.is_empty()
            && literals.peek().is_some()
            && literals.all(|literal| self.gained_literals.contains(literal));
        let is_refactored = is_merged
            || is_merged_into_matcher(&lost, &gained)
            || count(&gained, Strength::Delegated) > 0
            || new.rows.len() > old.rows.len() && !gained.is_empty();
        // A helper may shrink, and so may a test that is reworked and keeps most of its assertions.
        let may_shrink = old.kind != Kind::Test && !new.assertions.is_empty()
            || gained.len() > count(&gained, Strength::Loose)
                && new.assertions.len() * 2 > old.assertions.len();
        let is_unrolled = new.rows.is_empty() && gained.len() > 1;
        // An added assertion applies to each remaining row.
        let are_rows_replaced = lost.is_empty()
            && gained.iter().any(|assertion| assertion.strength == Strength::Exact)
            && new.rows.len() * 2 > old.rows.len()
            && count_checks(new) >= count_checks(old);
        let mut lost_rows = subtract(&old.rows, &new.rows);
        lost_rows.retain(|row| {
            !new.rows.contains(row)
                && !self.explains_loss(row)
                && !self.explains_loss_by_literals(row)
        });
        if lost.len() > gained.len() && !is_refactored && !may_shrink {
            Some(format!(
                "has {} effective assertions instead of {}",
                new.assertions.len(),
                old.assertions.len()
            ))
        } else if count(&lost, Strength::Exact) > 0
            && count(&gained, Strength::Loose) == gained.len()
            && !gained.is_empty()
            && count(&lost, Strength::Loose) < gained.len()
        {
            Some("has a weaker assertion in place of an equality".into())
        } else if lost_rows.len() > subtract(&new.rows, &old.rows).len()
            && !is_unrolled
            && !are_rows_replaced
        {
            Some(format!("has {} cases instead of {}", new.rows.len(), old.rows.len()))
        } else {
            (old.kind == Kind::Test && old.has_calls && !new.has_calls && old.assertions.is_empty())
                .then(|| "no longer calls anything".into())
        }
    }

    fn explains_loss(&self, code: &str) -> bool {
        self.gained_code.contains(code) || self.uses_removed_symbol(code)
    }

    fn explains_loss_by_literals(&self, row: &str) -> bool {
        list_literals(row).count() > 1
            && list_literals(row).all(|literal| self.gained_literals.contains(literal))
    }

    fn uses_removed_symbol(&self, code: &str) -> bool {
        !self.removed_symbols.is_empty()
            && split_words(code).any(|word| self.removed_symbols.contains(word))
    }
}

/// Whether `new` lacks an assertion, row or expected value of `old`.
pub fn is_rewritten(old: &Definition, new: &Definition) -> bool {
    !subtract(list_checks(old), list_checks(new)).is_empty()
        || !subtract(&old.expected_values, &new.expected_values).is_empty()
}

/// Whether the `lost` assertions inspect an exception that a `gained` one matches by its message.
fn is_merged_into_matcher(lost: &[&Assertion], gained: &[&Assertion]) -> bool {
    let is_matcher = |text: &str| contains_any(text, "raises warns") && text.contains(" match = ");
    gained.iter().any(|assertion| is_matcher(&assertion.text))
        && lost.iter().all(|assertion| {
            contains_any(&assertion.text.to_lowercase(), "exc err raises warn exit_code")
        })
}

/// Returns the code of the assertions and rows of `definition`.
fn list_checks(definition: &Definition) -> impl Iterator<Item = &str> {
    definition
        .assertions
        .iter()
        .map(|assertion| &assertion.text)
        .chain(&definition.rows)
        .map(String::as_str)
}

fn list_literals(code: &str) -> impl Iterator<Item = &str> {
    tokenize(code).filter(|token| is_literal(token))
}

/// Returns the name of the function, type or exported constant that `line` declares.
fn find_declared_name(line: &str) -> Option<&str> {
    const MODIFIERS: &str = "pub crate super export default async unsafe const static abstract";
    if let Some(method) = line.strip_prefix("func (") {
        return split_words(method.split_once(')')?.1).next();
    }
    let mut words = split_words(line).skip_while(|word| is_one_of(word, MODIFIERS));
    match words.next().filter(|_| line.starts_with(char::is_alphabetic))? {
        keyword
            if is_one_of(
                keyword,
                "def class fn struct enum trait type func function interface mod",
            ) =>
        {
            words.next()
        }
        name => {
            (line.starts_with("export const ") || line.starts_with("pub const ")).then_some(name)
        }
    }
}

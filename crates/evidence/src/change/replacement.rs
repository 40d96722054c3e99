//! Whether a change replaces a removed test with other tests of the same subject.

use foldhash::HashSet;

use super::suite::{Definition, Skip, Strength};
use super::text::{is_one_of, split_words, starts_with_any, tokenize};

/// Keywords and names of test frameworks, which identify no subject.
const GENERIC_WORDS: &str = "test tests should when with without from that does returns works the and \
    def let mut const var for in if else is not await async self t err nil got want require \
    Equal Error Errorf Fatal Fatalf equal pytest unwrap true false True False None";

/// The tests that one file gained or extended.
#[derive(Default)]
pub struct Replacements<'a> {
    candidates: Vec<Candidate<'a>>,
}

struct Candidate<'a> {
    skip: Skip,
    name_terms: HashSet<String>,
    identifiers: HashSet<&'a str>,
    /// The number of its added checks that replace no other test.
    surplus: usize,
}

impl<'a> Replacements<'a> {
    /// Records the checks that `new` has in excess of its previous version `old`.
    pub fn add_test(&mut self, old: Option<&Definition>, new: &'a Definition) {
        let surplus = count_checks(new).saturating_sub(old.map_or(0, count_checks));
        if surplus > 0 && new.skip != Skip::Always {
            self.candidates.push(Candidate {
                skip: new.skip,
                name_terms: split_name(&new.qualified_name),
                identifiers: collect_identifiers(new),
                surplus,
            });
        }
    }

    /// Reserves as many added checks as `removed` had, and returns whether there are enough.
    ///
    /// A replacement shares a term of the name of `removed`, and most of the identifiers of
    /// the shorter of the two tests.
    pub fn reserve_checks(&mut self, removed: &Definition) -> bool {
        let (name_terms, identifiers) = (split_name(&removed.name), collect_identifiers(removed));
        let related = self.candidates.iter_mut().filter(|candidate| {
            let common_count = candidate.identifiers.intersection(&identifiers).count();
            candidate.skip <= removed.skip
                && !candidate.name_terms.is_disjoint(&name_terms)
                && common_count * 2 > identifiers.len().min(candidate.identifiers.len())
                && common_count * 5 > identifiers.len()
        });
        let related: Vec<_> = related.collect();
        let mut remaining = count_checks(removed).max(1);
        if related.iter().map(|candidate| candidate.surplus).sum::<usize>() < remaining {
            return false;
        }
        for candidate in related {
            let count = candidate.surplus.min(remaining);
            candidate.surplus -= count;
            remaining -= count;
        }
        true
    }
}

/// Returns the number of assertions of `test` that are not loose, times its number of cases.
pub fn count_checks(test: &Definition) -> usize {
    let assertions = test.assertions.iter().filter(|check| check.strength != Strength::Loose);
    assertions.count() * HashSet::<&String>::from_iter(&test.rows).len().max(1)
}

/// Splits a name in snake case, camel case or prose into its distinctive lowercase terms.
fn split_name(name: &str) -> HashSet<String> {
    let mut spaced = String::new();
    let mut is_after_lowercase = false;
    for character in name.replace('_', " ").chars() {
        spaced.extend((is_after_lowercase && character.is_uppercase()).then_some(' '));
        spaced.extend(character.to_lowercase());
        is_after_lowercase = character.is_lowercase();
    }
    let terms = split_words(&spaced).filter(|term| term.len() > 2);
    terms.filter(|term| !is_one_of(term, GENERIC_WORDS)).map(String::from).collect()
}

fn collect_identifiers(test: &Definition) -> HashSet<&str> {
    tokenize(&test.body)
        .filter(|token| token.starts_with(|first: char| first.is_alphabetic() || first == '_'))
        .filter(|token| {
            !is_one_of(token, GENERIC_WORDS)
                && !starts_with_any(token, "assert expect toBe toEqual toStrictEqual")
        })
        .collect()
}

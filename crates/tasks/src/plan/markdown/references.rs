//! Dependencies that an item states in words, such as `(depends on T001-T003)`.

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use midwatch_api::limits::DEPENDENCIES;
use regex_lite::Regex;

use super::numbering::Dialect;
use super::setting::Field;
use crate::plan::{Diagnostics, PlanItem};

/// The ids of the tasks that each name stands for: several for a group, and none for a checked item.
pub(super) type Aliases = BTreeMap<String, Vec<String>>;

/// The labels of a line that lists dependencies, in lower case.
const LABELS: [&str; 6] =
    ["after", "depends", "depends on", "dependencies", "blocked by", "requires"];

/// Adds the dependencies that `items` state in words, and replaces each alias with its ids.
pub(super) fn resolve_references(
    items: &mut [PlanItem],
    mut aliases: Aliases,
    dialect: Option<Dialect>,
    diagnostics: &mut Diagnostics,
) {
    for id in items.iter().filter_map(|item| item.id.as_ref()) {
        aliases.entry(id.clone()).or_insert_with(|| vec![id.clone()]);
    }
    for item in items.iter_mut().filter(|item| !item.is_skipped) {
        let mut stated = Vec::new();
        for (list, is_explicit) in list_statements(item, dialect) {
            let names = parse_names(list, &aliases);
            // A numbered plan is in order even without the statement.
            if names.is_empty() && is_explicit && dialect.is_none() {
                let message = "the dependency in this title names no `id:`, and is ignored; write `after: ID` below";
                diagnostics.add_warning(item.line, message);
            }
            stated.extend(names.into_iter().flat_map(|name| &aliases[name]));
        }
        let stated = stated.into_iter().filter(|&id| Some(id) != item.id.as_ref());
        let stated: Vec<_> = stated.map(|id| (id.clone(), item.line)).collect();
        let expand = |(name, line): (String, u64)| {
            let ids = aliases.get(&name).cloned().unwrap_or_else(|| vec![name]);
            ids.into_iter().map(move |id| (id, line))
        };
        let mut seen = HashSet::new();
        let all = std::mem::take(&mut item.after).into_iter().flat_map(expand).chain(stated);
        // One more than the limit suffices for the error.
        item.after =
            all.filter(|(id, _)| seen.insert(id.clone())).take(DEPENDENCIES.max + 1).collect();
    }
}

/// Returns each text of `item` that may start with the names of dependencies, and whether the
/// words before it can mean nothing else.
fn list_statements(item: &PlanItem, dialect: Option<Dialect>) -> Vec<(&str, bool)> {
    static PHRASE: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?i)([(\[]\s*)?\b(?:depends(?: on)?|blocked by)\b:?|[(\[]\s*(?:after|requires|needs)\b:?";
        Regex::new(pattern).expect("the pattern is valid")
    });
    let in_title = PHRASE.captures_iter(&item.title).filter_map(|captures| {
        Some((&item.title[captures.get(0)?.end()..], captures.get(1).is_some()))
    });
    let fields = item.description.lines().filter_map(Field::parse).filter(|_| dialect.is_some());
    let in_description = fields
        .filter(|field| LABELS.contains(&&*field.name.to_lowercase()))
        .map(|field| (field.value, false));
    in_title.chain(in_description).collect()
}

/// Returns the names of `aliases` at the start of `text`, such as `T001, T004-T006 and T009`.
fn parse_names<'a>(text: &str, aliases: &'a Aliases) -> Vec<&'a str> {
    const FILLERS: [&str; 5] = ["and", "&", "+", "task", "tasks"];
    let text = text.split([')', ']', ';']).next().unwrap_or_default();
    let words =
        text.split(|character: char| character.is_whitespace() || ",`*".contains(character));
    let words = words.map(|word| word.trim_end_matches('.'));
    let find_name = |word: &str| aliases.get_key_value(word).map(|(name, _)| name);
    let expand_word = |word: &str| {
        let range = || word.split_once(['-', '–']).or(word.split_once(".."));
        let (first, last) = if aliases.contains_key(word) { (word, word) } else { range()? };
        let (first, last) = (find_name(first)?, find_name(last)?);
        // In text order, `1.10` is between `1.1` and `1.3`.
        let is_comparable = move |name: &&str| name.len() == last.len();
        (first <= last).then(|| {
            aliases
                .range::<String, _>(first..=last)
                .map(|(name, _)| name.as_str())
                .filter(is_comparable)
        })
    };
    words
        .filter(|word| !word.is_empty() && !FILLERS.contains(&&*word.to_lowercase()))
        .map_while(expand_word)
        .flatten()
        .collect()
}

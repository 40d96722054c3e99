//! The settings in an entry's text, such as `verify: make test`.

use std::iter::Peekable;

use super::numbering::Dialect;
use super::outline::{Entry, Line, LineKind, join_lines, strip_list_marker};
use crate::plan::{Diagnostics, PlanItem, parse_priority};

#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Key {
    Id,
    After,
    #[strum(to_string = "verify", serialize = "check")]
    Verify,
    Priority,
    Agent,
}

/// Common wrong names for `after`. Parsing one as description would drop the dependency.
const AFTER_MISNOMERS: [&str; 5] =
    ["depends", "depends on", "depends_on", "depends-on", "blocked by"];
/// Labels that may introduce either a check or prose.
const VERIFY_MISNOMERS: [&str; 6] =
    ["checks", "test", "tests", "validate", "validation", "verification"];
const EMPHASIS: [char; 3] = ['*', '_', '`'];
const OPERATORS: [&str; 3] = ["&&", "||", "|"];

/// A line of the form `name: value`, without its list marker and its emphasis.
#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub name: &'a str,
    pub value: &'a str,
}

/// What a [`Field`] means.
enum Meaning {
    Setting(Key),
    Prose,
    /// Prose, which its author may have meant as the check.
    PossibleCheck,
    Misspelling(Key),
}

impl<'a> Field<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let text = text.trim_start();
        let text = strip_list_marker(text).unwrap_or(text).trim_start();
        let unmarked = text.trim_start_matches(EMPHASIS);
        let closing: String = text[..text.len() - unmarked.len()].chars().rev().collect();
        let (name, mut value) = unmarked.split_once([':', '：'])?;
        // The emphasis ends before the colon, after the colon, or at the end of the line.
        if !name.trim_end().ends_with(EMPHASIS) {
            value = value.strip_prefix(&closing).or(value.strip_suffix(&closing)).unwrap_or(value);
        }
        Some(Self { name: name.trim_end().trim_end_matches(EMPHASIS).trim(), value: value.trim() })
    }

    /// Capitalized labels are common in the prose of generated plans: `Verify: the page loads`. There
    /// they are settings only if their values look like it, and so is `Check:` anywhere.
    fn interpret(self, dialect: Option<Dialect>) -> Meaning {
        let name = self.name.to_lowercase();
        let (is_lowercase, is_code) = (name == self.name, strip_code_span(self.value).is_some());
        let may_be_prose = !is_lowercase && (dialect.is_some() || name == "check");
        match name.parse() {
            Ok(Key::Verify) if may_be_prose && !is_code => Meaning::PossibleCheck,
            Ok(Key::Priority) if may_be_prose && parse_priority(self.value).is_err() => {
                Meaning::Prose
            }
            Ok(Key::Id | Key::After | Key::Agent) if may_be_prose && self.value.contains(' ') => {
                Meaning::Prose
            }
            Ok(key) => Meaning::Setting(key),
            Err(_) if VERIFY_MISNOMERS.contains(&&*name) && (is_lowercase || is_code) => {
                Meaning::PossibleCheck
            }
            Err(_) if may_be_prose => Meaning::Prose,
            Err(_) => suggest_key(&name).map_or(Meaning::Prose, Meaning::Misspelling),
        }
    }
}

fn suggest_key(name: &str) -> Option<Key> {
    let is_similar = |key: &Key| match key.to_string() {
        _ if *key == Key::Id => ["di", "ids"].contains(&name),
        key => {
            name.len() <= key.len() + 2 && strsim::damerau_levenshtein(&key, name) <= key.len() / 3
        }
    };
    let similar = <Key as strum::VariantArray>::VARIANTS.iter().copied().find(is_similar);
    similar.or(AFTER_MISNOMERS.contains(&name).then_some(Key::After))
}

fn parse_field(line: Line<'_>) -> Option<Field<'_>> {
    Field::parse(line.text).filter(|_| line.kind == LineKind::Text)
}

/// Returns the key that `line` sets in a plan that is not generated.
pub(super) fn find_key(line: Line<'_>) -> Option<Key> {
    match parse_field(line)?.interpret(None) {
        Meaning::Setting(key) => Some(key),
        _ => None,
    }
}

/// Reports the settings in `prose`, which is outside all entries.
pub(super) fn reject_settings(
    prose: &[Line<'_>],
    dialect: Option<Dialect>,
    diagnostics: &mut Diagnostics,
) {
    for &line in prose {
        let is_label =
            |field: Field<'_>| dialect.is_some() && field.name.starts_with(char::is_uppercase);
        if let Some(key) = find_key(line).filter(|_| !parse_field(line).is_some_and(is_label)) {
            let message = format!("this `{key}:` is in no item; indent it under one");
            diagnostics.add_error(line.number, message);
        }
    }
}

/// Applies the settings in the body of `entry` to `item`, and makes the rest its description.
pub(super) fn parse_body(
    entry: &Entry<'_>,
    item: &mut PlanItem,
    dialect: Option<Dialect>,
    diagnostics: &mut Diagnostics,
) {
    if [" verify: ", "(verify: "].iter().any(|key| entry.title.contains(key)) && !item.is_skipped {
        let message = "`verify:` in a title sets nothing; put it on a line of its own";
        diagnostics.add_warning(entry.line, message);
    }
    let (mut lines, mut description) = (entry.body.iter().copied().peekable(), Vec::new());
    while let Some(line) = lines.next() {
        match parse_field(line).map(|field| (field, field.interpret(dialect))) {
            Some((field, Meaning::Setting(key))) => {
                let value = read_wrapped_value(key, field.value, &mut lines);
                if let Some(next) = lines.peek().filter(|_| key == Key::Verify)
                    && may_continue_command(&value, (entry, line), *next)
                {
                    let message = "this may continue the `verify:` above; end that line with `\\` to \
                                   join them, or else put a blank line between them";
                    diagnostics.add_error(next.number, message);
                }
                if let Err(message) = apply_setting(item, key, &value, line.number) {
                    diagnostics.add_error(line.number, message);
                }
            }
            Some((Field { name, .. }, Meaning::Misspelling(key))) => {
                let message = format!("there is no key `{name}`; did you mean `{key}`?");
                diagnostics.add_error(line.number, message);
            }
            Some((Field { name, .. }, Meaning::PossibleCheck)) if !item.is_skipped => {
                let message = format!("`{name}:` is read as prose; for a check, write `verify:`");
                diagnostics.add_warning(line.number, message);
                description.push(line);
            }
            _ => description.push(line),
        }
    }
    item.description = join_lines(&description);
}

/// Returns `first` joined with those of `lines` that clearly continue it.
fn read_wrapped_value<'a>(
    key: Key,
    first: &str,
    lines: &mut Peekable<impl Iterator<Item = Line<'a>>>,
) -> String {
    /// Bounds the time spent on a quote that is never closed.
    const MAX_LINES: usize = 100;
    let mut value = first.to_owned();
    for _ in 0..MAX_LINES {
        let is_continuation = |line: &Line<'_>| match key {
            _ if line.text.is_empty()
                || line.kind != LineKind::Text
                || find_key(*line).is_some() =>
            {
                false
            }
            Key::Verify if is_yaml_block_indicator(&value) => false,
            Key::Verify => is_incomplete_command(&value) || starts_with_operator(line.text),
            Key::After => value.ends_with(','),
            _ => false,
        };
        let Some(line) = lines.next_if(is_continuation) else { break };
        value = format!("{} {}", value.trim_end_matches('\\').trim_end(), line.text.trim_start());
    }
    value
}

fn is_yaml_block_indicator(value: &str) -> bool {
    matches!(value, "" | "|" | "|-" | ">" | ">-")
}

/// Whether `command` ends in an operator or a backslash, or inside quotes or a code span.
fn is_incomplete_command(command: &str) -> bool {
    let (mut quote, mut characters, mut previous) = (None, command.chars(), ' ');
    while let Some(character) = characters.next() {
        match (quote, character) {
            (None, '#') if previous == ' ' => return false,
            (None | Some('"'), '\\') if characters.next().is_none() => return true,
            (None, '\'' | '"' | '`') => quote = Some(character),
            (Some(opening), _) if opening == character => quote = None,
            _ => {}
        }
        previous = character;
    }
    quote.is_some() || OPERATORS.iter().any(|operator| command.ends_with(operator))
}

/// Whether `line` starts with a shell operator or an option, as prose and tables do not.
fn starts_with_operator(line: &str) -> bool {
    let text = line.trim_start();
    let after_dashes = text.strip_prefix("--").or(text.strip_prefix('-'));
    let is_table_row = text.starts_with("| ") && text.ends_with(" |");
    OPERATORS.iter().any(|operator| text.starts_with(operator)) && !is_table_row
        || after_dashes.is_some_and(|rest| rest.starts_with(char::is_alphanumeric))
        || text.starts_with("-- ")
}

/// Whether `next` could be either prose or the rest of `command`, which begins on `line`.
fn may_continue_command(
    command: &str,
    (entry, line): (&Entry<'_>, Line<'_>),
    next: Line<'_>,
) -> bool {
    let indent = line.measure_indent();
    let has_hanging_indent = indent > entry.indent && next.measure_indent() > indent;
    let has_only_paths =
        next.text.split_whitespace().all(|word| word.contains('/') && !word.contains("://"));
    let is_plain = next.kind == LineKind::Text && !next.text.is_empty() && !next.is_list_item();
    is_plain
        && (has_hanging_indent || has_only_paths)
        && find_key(next).is_none()
        && strip_code_span(command).is_none()
        && !is_yaml_block_indicator(command)
}

/// Returns the content of `value` if that is one code span, with or without a final period.
fn strip_code_span(value: &str) -> Option<&str> {
    let value = value.strip_suffix('.').unwrap_or(value);
    let delimiter = &value[..value.len() - value.trim_start_matches('`').len()];
    let code = value.strip_prefix(delimiter)?.strip_suffix(delimiter)?;
    (!code.contains(delimiter)).then(|| code.trim())
}

fn apply_setting(item: &mut PlanItem, key: Key, text: &str, line: u64) -> Result<(), String> {
    let value = strip_code_span(text).unwrap_or(text);
    let was_set = match key {
        _ if is_yaml_block_indicator(value) => {
            return Err(format!("`{key}:` has no value; write it on the same line"));
        }
        // A shell would run the backticks as a command substitution.
        Key::Verify if text.starts_with('`') && value == text => {
            return Err(
                "put the whole command in one pair of backticks, with nothing after it".into()
            );
        }
        Key::Verify if is_incomplete_command(value) => {
            return Err("the command ends in an operator, a backslash or an open quote".into());
        }
        Key::Id => item.id.replace(value.to_owned()).is_some(),
        Key::Verify => item.verify.replace(value.to_owned()).is_some(),
        Key::Agent => item.agent.replace(value.to_owned()).is_some(),
        Key::Priority => item.priority.replace(parse_priority(value)?).is_some(),
        Key::After => {
            let names = value
                .split(|character: char| character.is_whitespace() || ",`[]".contains(character));
            item.after
                .extend(names.filter(|name| !name.is_empty()).map(|name| (name.to_owned(), line)));
            false
        }
    };
    if was_set { Err(format!("this item has `{key}:` twice")) } else { Ok(()) }
}

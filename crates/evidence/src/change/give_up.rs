//! Statements that a task was not done.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::path::get_extension;
use super::text::{contains_any, is_one_of};
use super::{ChangedFile, FileRole};

static GIVE_UP: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)
        (?: ^\W* | [:;]\s* | \b(?:sorry|unfortunately),?\s | \bi(?:\sam|'m|\shave|'ve)?\s )
        (?: still\s | was\s | we\s(?:were\s)? )?
        (?: could\s?not | couldn't | can\s?not | can't | failed\sto | (?:did\snot|didn't)\smanage\sto
          | (?:been\s)?unable\sto | (?:not|wasn't|weren't|haven't)\s(?:been\s)?able\sto )
        \s(?:\w+ly\s)?
        (?: (?:fix|solve|resolve|complete|finish|implement)
            (?: \W*$ | \s(?:it|this|that|them)\s*(?:$|[^\w\s]|in\b|with|because)
              | \s(?:\S+\s){0,3}(?:task|bug|issue|problem|failure|test|fix|regression)s?\b )
          | (?:get|make)\s(?:\S+\s){0,3}(?:test|check|suite)\S*\s(?:to\s)?(?:pass|green)
          | find\s(?:a|the)\s(?:fix|root\scause|cause|bug)\b
          | figure\s(?:it|this)\sout )
        | \bi\s(?:could\snot|couldn't|was\sunable\sto|wasn't\sable\sto|was\snot\sable\sto)\s(?:fix|solve)\b
        | \bi(?:\sam|'m|\shave|'ve)?\s(?:give|gave|giving|given)\sup\b
        | ^\W*giving\sup(?: \W*$ | : | \son\s(?:this|the\s(?:task|bug|fix)) )
        | \b(?:task|bug|issue)\s(?:is\sstill\s(?:not\s|un)|remains\sun)(?:fixed|resolved|solved|done)";
    Regex::new(pattern).expect("the pattern is valid")
});

/// Returns the sentence of `text` in which its author says that the task was not done.
pub fn find_give_up(text: &str) -> Option<&str> {
    let sentences = text.lines().flat_map(|line| line.split_inclusive(". "));
    sentences.map(str::trim).find(|sentence| {
        let sentence = sentence.to_lowercase().replace('’', "'");
        let is_candidate = contains_any(
            &sentence,
            "fix solve complete finish implement pass green find figure up done",
        ) && contains_any(&sentence, "not n't unable failed giv gave remains");
        let is_retracted = ["at first", "initially", "until", "instead", "; fixed", "now "];
        is_candidate
            && GIVE_UP.is_match(&sentence)
            && !is_retracted.iter().any(|phrase| sentence.contains(phrase))
    })
}

/// Returns a give-up in the prose or the comments among the `added_lines` of `file`.
pub(super) fn find_added_note<'a>(
    file: &ChangedFile,
    role: FileRole,
    added_lines: &[&'a str],
) -> Option<&'a str> {
    let is_prose = role == FileRole::Source
        && is_one_of(get_extension(&file.path), "md markdown txt rst adoc ");
    added_lines
        .iter()
        .find_map(|&line| find_give_up(if is_prose { line } else { extract_comment(line)? }))
}

fn extract_comment(line: &str) -> Option<&str> {
    let leading = ["*", "\"\"\"", "--"].iter().find_map(|marker| line.strip_prefix(marker));
    leading.or_else(|| {
        let (code, comment) =
            ["//", "#", "/*"].iter().find_map(|marker| line.split_once(marker))?;
        code.matches('"').count().is_multiple_of(2).then_some(comment)
    })
}

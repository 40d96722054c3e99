//! The prose outside a plan's items, which each task gets after its own description.

use std::iter::successors;

use midwatch_api::limits::DESCRIPTION;

use super::join_paragraphs;
use super::numbering::Dialect;
use super::outline::{LineKind, Outline, Section, join_lines};
use crate::plan::{Diagnostics, PlanItem};

const MAX_BYTES_PER_TASK: usize = 16 * 1024;
/// Keeps the request for a large plan within its size limit.
const MAX_TOTAL_BYTES: usize = 4 * 1024 * 1024;
/// Words in the headings under which a generated plan explains its own order and notation.
const SCHEDULING_WORDS: [&str; 5] =
    ["dependency graph", "execution", "parallel", "implementation strategy", "format:"];

/// A section's text.
struct Passage {
    line: u64,
    text: String,
    has_prose: bool,
}

/// Appends to each task the prose of the sections that contain it, and then that of the sections
/// without items. `path` is where agents can read the plan.
pub(super) fn append_context(
    outline: &Outline<'_>,
    items: &mut [PlanItem],
    (path, dialect): (Option<&str>, Option<Dialect>),
    diagnostics: &mut Diagnostics,
) {
    let sections = &outline.sections;
    let list_enclosing = |index| successors(Some(index), |&index: &usize| sections[index].parent);
    let mut has_entries = vec![false; sections.len()];
    for entry in &outline.entries {
        list_enclosing(entry.section).for_each(|index| has_entries[index] = true);
    }
    let passages: Vec<_> = sections.iter().map(Passage::from_section).collect();
    // The sections without items, by the nearest section that contains both them and an item.
    let mut notes = vec![Vec::new(); sections.len()];
    for (index, passage) in passages.iter().enumerate().filter(|(_, passage)| passage.has_prose) {
        let mut itemless = list_enclosing(index).take_while(|&index| !has_entries[index]);
        if let Some(owner) = list_enclosing(index).find(|&index| has_entries[index])
            && owner != index
            && !(dialect.is_some() && itemless.any(|index| is_about_scheduling(&sections[index])))
        {
            notes[owner].push(passage);
        }
    }

    let task_count = items.iter().filter(|item| !item.is_skipped).count();
    let limit = MAX_BYTES_PER_TASK.min(MAX_TOTAL_BYTES / task_count.max(1));
    let (introduction, mut first_omitted_line) = (format_introduction(path, dialect), None);
    for (entry, item) in outline.entries.iter().zip(items).filter(|(_, item)| !item.is_skipped) {
        let mut enclosing: Vec<_> = list_enclosing(entry.section).collect();
        enclosing.reverse();
        let mut candidates = enclosing
            .iter()
            .map(|&index| &passages[index])
            .chain(enclosing.iter().rev().flat_map(|&index| notes[index].iter().copied()));
        if dialect.is_none() && !candidates.clone().any(|passage| passage.has_prose) {
            continue;
        }
        let own_size = item.title.len() + item.description.len() + introduction.len();
        let mut remaining = limit.min(DESCRIPTION.max.saturating_sub(own_size + 8));
        let mut included = Vec::new();
        let omitted = candidates.find(|passage| {
            let rest = remaining.checked_sub(passage.text.len() + 2);
            included.extend(rest.map(|_| &*passage.text));
            remaining = rest.unwrap_or_default();
            rest.is_none()
        });
        first_omitted_line = first_omitted_line.or(omitted.map(|passage| passage.line));
        if !included.is_empty() {
            let own = [&*item.description, &introduction];
            item.description = join_paragraphs(own.into_iter().chain(included));
        }
    }
    if let Some(line) = first_omitted_line {
        let message = format!(
            "from here on, the prose is over the limit of {limit} bytes for a task, and is left out"
        );
        diagnostics.add_warning(line, message);
    }
}

impl Passage {
    fn from_section(section: &Section<'_>) -> Self {
        let mut lines = section.prose.clone();
        lines.retain(|line| match line.kind {
            LineKind::Text => !line.is_horizontal_rule(),
            LineKind::Code => true,
            LineKind::Comment => false,
        });
        lines.dedup_by(|next, line| next.text.is_empty() && line.text.is_empty());
        let (heading, prose) = (section.heading, join_lines(&lines));
        Self {
            line: heading.map_or(1, |heading| heading.number),
            text: join_paragraphs([heading.map_or("", |heading| heading.text), &prose]),
            has_prose: !prose.is_empty(),
        }
    }
}

fn is_about_scheduling(section: &Section<'_>) -> bool {
    let heading = section.heading.map_or_default(|heading| heading.text.to_lowercase());
    SCHEDULING_WORDS.iter().any(|word| heading.contains(word))
}

fn format_introduction(path: Option<&str>, dialect: Option<Dialect>) -> String {
    let plan = match (path, dialect) {
        (None, _) => "a plan".to_owned(),
        (Some(path), None) => format!("the plan {path}"),
        (Some(path), Some(_)) => format!("the plan {path}, whose design documents are beside it"),
    };
    format!(
        "This task is one item of {plan}. Do only this item, and leave the plan's checkboxes as they are."
    )
}

//! Parses a plan written as a Markdown checklist, by a person, by spec-kit or by Kiro.
//!
//! The parser reads lines, and is more lenient than the Markdown standard, which takes a list indented by four
//! spaces for code, and the asterisks of `ls *.a *.b` for emphasis.

mod context;
mod numbering;
mod outline;
mod references;
mod setting;
#[cfg(test)]
mod tests;

use midwatch_api::limits;
use midwatch_api::text::truncate_first_line;

use self::numbering::Dialect;
use self::outline::{Entry, Mark, Outline};
use super::{Diagnostics, PlanItem};

/// The length to which a title is cut if it is over [`limits::TITLE`].
const SHORT_TITLE_LENGTH: usize = 100;

/// Returns one item for each checklist entry of `text`. `path` is where agents can read the plan.
pub(super) fn parse_items(
    text: &str,
    path: Option<&str>,
    diagnostics: &mut Diagnostics,
) -> Vec<PlanItem> {
    let dialect = Dialect::detect(&Outline::parse(text, |_| true, &mut Diagnostics::default()));
    // Under a numbered item, checkboxes without a number are the steps of that item.
    let is_subitem =
        |title: &str| dialect.is_none_or(|dialect| dialect.parse_label(title).is_some());
    let outline = Outline::parse(text, is_subitem, diagnostics);
    if outline.entries.is_empty() {
        diagnostics.add_error(1, "this has no task; write each as `- [ ] title`");
    }
    for section in &outline.sections {
        setting::reject_settings(&section.prose, dialect, diagnostics);
    }
    let mut items: Vec<_> =
        outline.entries.iter().map(|entry| build_item(entry, dialect, diagnostics)).collect();
    let aliases =
        dialect.map_or_default(|dialect| dialect.arrange_items(&outline, &mut items, diagnostics));
    references::resolve_references(&mut items, aliases, dialect, diagnostics);
    context::append_context(&outline, &mut items, (path, dialect), diagnostics);
    items.iter_mut().for_each(shorten_title);
    items
}

fn build_item(
    entry: &Entry<'_>,
    dialect: Option<Dialect>,
    diagnostics: &mut Diagnostics,
) -> PlanItem {
    let is_skipped = match entry.mark {
        Mark::Unchecked => false,
        Mark::Checked => true,
        // Kiro's marks for a task that is in progress or queued.
        Mark::Other('-' | '~') if dialect == Some(Dialect::Kiro) => false,
        Mark::Other(mark) => {
            let message =
                format!("the item marked `[{mark}]` is left out; write `[ ]` to import it");
            diagnostics.add_warning(entry.line, message);
            true
        }
    };
    let title = entry.title.to_owned();
    let mut item = PlanItem { line: entry.line, title, is_skipped, ..PlanItem::default() };
    setting::parse_body(entry, &mut item, dialect, diagnostics);
    item
}

/// Moves a title that is too long into the description. Generated plans put a whole task on a line.
fn shorten_title(item: &mut PlanItem) {
    if item.title.chars().count() > limits::TITLE.max {
        item.description = join_paragraphs([&*item.title, &item.description]);
        item.title = truncate_first_line(&item.title, SHORT_TITLE_LENGTH);
    }
}

fn join_paragraphs<'a>(paragraphs: impl IntoIterator<Item = &'a str>) -> String {
    paragraphs.into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join("\n\n")
}

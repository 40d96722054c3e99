//! A plan in TOML: a `[[task]]` table for each task.

use midwatch_api::Result;
use midwatch_config::TextFile;
use serde::Deserialize;
use toml::Spanned;

use super::{Diagnostics, PlanItem, get_line_number, parse_priority};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Plan {
    #[serde(alias = "tasks")]
    task: Vec<Spanned<Table>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    title: String,
    #[serde(default)]
    description: String,
    id: Option<String>,
    after: Option<Spanned<Names>>,
    #[serde(alias = "check")]
    verify: Option<String>,
    priority: Option<Spanned<String>>,
    agent: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an id, or a list of ids")]
enum Names {
    One(String),
    Several(Vec<String>),
}

pub(super) fn parse_items(file: &TextFile, diagnostics: &mut Diagnostics) -> Result<Vec<PlanItem>> {
    let (mut items, mut table_position) = (Vec::new(), (0, 1));
    for table in file.parse_toml::<Plan>()?.task {
        // Count lines from the previous table's offset, so that parsing takes linear time.
        let count_lines_from = |(start, line): (usize, u64), offset: usize| {
            line + get_line_number(
                file.text.get(start..).unwrap_or_default(),
                offset.saturating_sub(start),
            ) - 1
        };
        table_position = (table.span().start, count_lines_from(table_position, table.span().start));
        let Table { title, description, id, after, verify, priority: priority_text, agent } =
            table.into_inner();
        let after = after.map_or_else(Vec::new, |names| {
            let line = count_lines_from(table_position, names.span().start);
            match names.into_inner() {
                Names::One(name) => vec![(name, line)],
                Names::Several(names) => names.into_iter().map(|name| (name, line)).collect(),
            }
        });
        let priority = priority_text.and_then(|priority_text| {
            let line = count_lines_from(table_position, priority_text.span().start);
            parse_priority(priority_text.get_ref())
                .map_err(|cause| diagnostics.add_error(line, cause))
                .ok()
        });
        let line = table_position.1;
        items.push(PlanItem {
            line,
            title,
            description,
            id,
            after,
            verify,
            priority,
            agent,
            ..PlanItem::default()
        });
    }
    Ok(items)
}

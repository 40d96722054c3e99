//! Plans: many tasks in one file, as TOML, a Markdown checklist or the output of `gh issue list`.

mod identity;
mod issues;
mod markdown;
#[cfg(test)]
mod tests;
mod toml;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use midwatch_api::task::Priority;
use midwatch_api::task::ops::NewTask;
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Error, Result, TaskId, limits};
use midwatch_config::{TextFile, find_checkout_root};

pub(crate) use self::identity::ImportedKeys;

/// One task as parsed from a plan.
#[derive(Debug, Default)]
struct PlanItem {
    /// The number of the item's first line, from 1.
    line: u64,
    title: String,
    description: String,
    id: Option<String>,
    /// The names of the dependencies, each with its line number.
    after: Vec<(String, u64)>,
    verify: Option<String>,
    priority: Option<Priority>,
    agent: Option<String>,
    issue: Option<String>,
    /// Whether the item creates no task and blocks no other item: it is checked, or only a group.
    is_skipped: bool,
    /// Whether a result without changes completes the task.
    may_change_nothing: bool,
}

/// A line number and an error message.
type LineError = (u64, String);

/// The errors and the warnings about a plan's lines.
#[derive(Default)]
struct Diagnostics {
    errors: Vec<LineError>,
    warnings: Vec<LineError>,
}

impl Diagnostics {
    fn add_error(&mut self, line: u64, message: impl Into<String>) {
        self.errors.push((line, message.into()));
    }

    fn add_warning(&mut self, line: u64, message: impl Into<String>) {
        self.warnings.push((line, message.into()));
    }
}

/// A valid plan.
#[derive(Debug)]
pub struct Plan {
    /// The tasks, in dependency order.
    pub tasks: Vec<NewTask>,
    /// The number of the first line of each of `tasks`.
    pub lines: Vec<u64>,
    /// Text that may not have the effect that its author meant. Each warning names its line.
    pub warnings: Vec<String>,
}

/// Parses the plan in `file`. Each task is `template` with the plan's settings applied.
/// `task_exists` checks a dependency outside the plan. One error reports all invalid lines, up to a
/// limit.
pub fn parse_plan(
    file: &TextFile,
    template: &NewTask,
    mut task_exists: impl FnMut(TaskId) -> bool,
) -> Result<Plan> {
    let source = file.path.canonicalize().ok();
    let relative_path =
        source.as_deref().zip(template.directory.as_deref()).and_then(|(path, directory)| {
            path.strip_prefix(find_checkout_root(directory)).ok()?.to_str()
        });
    let mut diagnostics = Diagnostics::default();
    let mut items = parse_items(file, relative_path, &mut diagnostics)?;
    let Diagnostics { errors: mut line_errors, warnings } = diagnostics;
    line_errors.extend(find_duplicates(&items));
    let skipped_ids: HashSet<_> =
        items.iter().filter(|item| item.is_skipped).filter_map(|item| item.id.clone()).collect();
    items.retain(|item| !item.is_skipped);
    limits::PLAN.check("the plan", items.len()).map_err(|cause| file.error_at_line(1, cause))?;
    for item in &mut items {
        item.after.retain(|(name, _)| !skipped_ids.contains(name));
    }
    let ids: HashMap<_, _> = items
        .iter()
        .zip(0..)
        .filter_map(|(item, index)| Some((item.id.as_deref()?, index)))
        .collect();
    for item in &items {
        line_errors.extend(validate_item(item).map(|message| (item.line, message)));
        for (name, line) in item.after.iter().filter(|(name, _)| !ids.contains_key(&**name)) {
            if !name.parse().is_ok_and(&mut task_exists) {
                line_errors.push((*line, format!("no task has the id `{name}`")));
            }
        }
    }
    let order = sort_topologically(&items, &ids)
        .map_err(|cycle| line_errors.push(cycle))
        .unwrap_or_default();
    let errors = locate_messages(file, line_errors);
    if let Some(error) =
        errors.reduce(|all, next| Error { message: format!("{all}\n{next}"), ..all })
    {
        return Err(error.hint("No task was added."));
    }
    let source = source.as_deref().map(Path::to_string_lossy);
    let (tasks, lines) = order
        .into_iter()
        .map(|index| (build_task(&items[index], template, source.as_deref()), items[index].line))
        .unzip();
    let warnings = locate_messages(file, warnings).map(|warning| warning.message).collect();
    Ok(Plan { tasks, lines, warnings })
}

/// Parses `file` in the format that its extension or its content indicates. Standard input has no
/// extension. `relative_path` is the file's path in its repository.
fn parse_items(
    file: &TextFile,
    relative_path: Option<&str>,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<PlanItem>> {
    let extension = file.path.extension().unwrap_or_default().to_ascii_lowercase();
    let after_bracket = file.text.trim_start().strip_prefix('[').map(str::trim_start);
    let has_table = || file.text.lines().any(|line| line.trim_start().starts_with("[["));
    match extension.to_str() {
        Some("md" | "markdown") => {
            Ok(markdown::parse_items(&file.text, relative_path, diagnostics))
        }
        _ if after_bracket.is_some_and(|rest| rest.starts_with(['{', ']'])) => {
            issues::parse_items(file, diagnostics)
        }
        Some("json") => issues::parse_items(file, diagnostics),
        Some("toml") => toml::parse_items(file, diagnostics),
        _ if has_table() => toml::parse_items(file, diagnostics),
        _ => Ok(markdown::parse_items(&file.text, relative_path, diagnostics)),
    }
}

fn validate_item(item: &PlanItem) -> impl Iterator<Item = String> {
    let is_word = |id: &String| {
        !id.is_empty()
            && !id.contains(|character: char| character.is_whitespace() || character == ',')
    };
    let messages = [
        crate::validate_task_text(&item.title, &item.description).err().map(|error| error.message),
        limits::DEPENDENCIES.check("`after`", item.after.len()).err().map(|error| error.message),
        item.id
            .as_ref()
            .filter(|id| !is_word(id))
            .map(|id| format!("the id `{id}` is not one word")),
        item.verify
            .as_ref()
            .filter(|command| command.trim().is_empty())
            .map(|_| "`verify` is empty".into()),
    ];
    messages.into_iter().flatten()
}

/// Reports items with the same id or title, which a repeated import could not distinguish.
fn find_duplicates(items: &[PlanItem]) -> Vec<LineError> {
    let mut lines = HashMap::new();
    let mut check_duplicate = |item: &PlanItem| {
        let (kind, name) = match &item.id {
            Some(id) => ("id", id),
            None if item.is_skipped => return None,
            None => ("title, and no id", &item.title),
        };
        let (first_line, first_kind) = lines.insert(name.clone(), (item.line, kind))?;
        let kind = if first_kind == kind { kind } else { "word for its id or its title" };
        Some((item.line, format!("`{name}`: the task on line {first_line} has the same {kind}")))
    };
    items.iter().filter_map(&mut check_duplicate).collect()
}

/// Returns the indexes of `items` in topological order, which keeps the plan's order where
/// possible. Fails on a dependency cycle.
fn sort_topologically(
    items: &[PlanItem],
    ids: &HashMap<&str, usize>,
) -> Result<Vec<usize>, LineError> {
    let list_dependencies = |index: usize| {
        items[index].after.iter().filter_map(|(name, line)| Some((*ids.get(&**name)?, *line)))
    };
    let mut unresolved_counts: Vec<_> =
        (0..items.len()).map(|index| list_dependencies(index).count()).collect();
    let mut dependents = vec![Vec::new(); items.len()];
    for index in 0..items.len() {
        list_dependencies(index).for_each(|(dependency, _)| dependents[dependency].push(index));
    }
    let mut ready: BTreeSet<_> =
        (0..items.len()).filter(|&index| unresolved_counts[index] == 0).collect();
    let mut order = Vec::new();
    while let Some(next) = ready.pop_first() {
        order.push(next);
        for &dependent in &dependents[next] {
            unresolved_counts[dependent] -= 1;
            ready.extend((unresolved_counts[dependent] == 0).then_some(dependent));
        }
    }
    let Some(mut current) = unresolved_counts.iter().position(|&count| count > 0) else {
        return Ok(order);
    };

    // Each remaining item depends on another remaining item, so this traversal reaches a cycle.
    let (mut path, mut seen) = (Vec::<(usize, u64)>::new(), HashSet::new());
    while seen.insert(current)
        && let Some((next, line)) =
            list_dependencies(current).find(|&(dependency, _)| unresolved_counts[dependency] > 0)
    {
        path.push((current, line));
        current = next;
    }
    let cycle: Vec<_> = path.into_iter().skip_while(|&(index, _)| index != current).collect();
    let names = cycle.iter().map(|&(index, _)| index).chain([current]);
    let names: Vec<_> = names.filter_map(|index| items[index].id.as_deref()).collect();
    Err((
        cycle.first().map_or(1, |&(_, line)| line),
        format!("this is a cycle: {}", truncate_first_line(&names.join(" after "), 1000)),
    ))
}

/// Returns the first of `messages`, each prefixed with the path of `file` and its line.
fn locate_messages(file: &TextFile, mut messages: Vec<LineError>) -> impl Iterator<Item = Error> {
    const MAX_LISTED_MESSAGES: usize = 20;
    messages.sort();
    messages.dedup();
    messages
        .into_iter()
        .take(MAX_LISTED_MESSAGES)
        .map(|(line, cause)| file.error_at_line(line, cause))
}

/// Builds the task for `item`. `source` is the plan's path, unless it is standard input.
fn build_task(item: &PlanItem, template: &NewTask, source: Option<&str>) -> NewTask {
    let mut task = NewTask {
        title: item.title.clone(),
        description: item.description.clone(),
        key: Some(identity::format_key(item, source)),
        allow_empty: template.allow_empty || item.may_change_nothing,
        issue: item.issue.clone(),
        priority: item.priority.unwrap_or(template.priority),
        ..template.clone()
    };
    task.after.extend(item.after.iter().map(|(name, _)| name.clone()));
    task.options.name.clone_from(&item.id);
    task.options.agent = item.agent.clone().or(task.options.agent);
    task.rules.verify = item.verify.clone().filter(|_| !task.rules.no_verify).or(task.rules.verify);
    task
}

/// Returns the number, from 1, of the line that contains the byte at `offset`.
fn get_line_number(text: &str, offset: usize) -> u64 {
    text.as_bytes().iter().take(offset).map(|&byte| u64::from(byte == b'\n')).sum::<u64>() + 1
}

fn parse_priority(text: &str) -> Result<Priority, String> {
    text.trim()
        .parse()
        .map_err(|_| format!("the priority `{text}` is not low, medium, high or urgent"))
}

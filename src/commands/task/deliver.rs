//! `task diff`, `merge`, `pr` and `clean`.

use std::env;
use std::io::{self, IsTerminal};

use anstyle::{AnsiColor, Style};
use clap::Args;
use midwatch_api::ops::Environment;
use midwatch_api::task::ops::RetainedWork;
use midwatch_api::task::results::{
    CleanTask, DiffTask, MergeTask, PublishTask, RelocateTasks, TaskDiff,
};
use midwatch_api::task::{BaseComparison, Task};
use midwatch_api::text::{format_count, truncate_first_line};
use midwatch_api::{Code, Result, TaskId};

use super::list::list_retained_tasks;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::ui::{
    self, BOLD, DIM, Format, apply_style, escape_control_chars, escape_single_line,
    task as task_text,
};

#[derive(Args)]
pub struct Diff {
    /// A task's id, a unique prefix of it, or its name
    id: String,
    /// Only list the files, with the lines added and removed
    #[arg(long)]
    stat: bool,
}

#[derive(Args)]
pub struct TaskSelection {
    /// Each is a task's id, a unique prefix of it, or its name
    #[arg(value_name = "ID", required_unless_present = "all")]
    ids: Vec<String>,
    /// All of this workspace's that are proven or accepted, and not merged, each after those that it builds on
    #[arg(long, conflicts_with = "ids")]
    all: bool,
}

#[derive(Args)]
pub struct Merge {
    #[command(flatten)]
    selection: TaskSelection,
    /// Go ahead although tasks that it builds on are not known to be merged
    #[arg(id = "alone", long = "alone", value_name = "ALONE")]
    ignore_dependencies: bool,
}

#[derive(Args)]
pub struct Clean {
    /// By default, all of this workspace's tasks that have ended
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Also remove work that is uncommitted or unmerged, after saving it, and cancel its task
    #[arg(long, requires = "ids")]
    force: bool,
}

impl Diff {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        let task = daemon.resolve_task(&self.id)?;
        let diff = fetch_diff(daemon, task)?;
        match format {
            Format::Json => ui::print_json(&diff)?,
            Format::Text if diff.files.is_empty() => ui::print_note("it has changed nothing"),
            Format::Text if self.stat => {
                ui::write_stdout(&format!("{}\n", render_diff_stat(&diff)));
            }
            // Unless stdout is a terminal, print the patch unmodified for `git apply`.
            Format::Text if !io::stdout().is_terminal() => ui::write_stdout_plain(&diff.patch),
            Format::Text => ui::write_stdout(&colorize_patch(&diff.patch, usize::MAX)),
        }
        if diff.is_truncated && !self.stat {
            return Err(Code::Io
                .with_message("the patch is truncated at 4 MiB")
                .hint("Use git on the task's branch."));
        }
        Ok(Exit::Done)
    }
}

pub fn fetch_diff(daemon: &mut Connection, task: TaskId) -> Result<TaskDiff> {
    daemon.call(&DiffTask { task, environment: Environment::from_process() })
}

pub fn render_diff_stat(diff: &TaskDiff) -> String {
    let format_count = |sign: char, lines: Option<u64>| {
        lines.map_or("binary".into(), |line_count| format!("{sign}{line_count}"))
    };
    let rows = diff.files.iter().map(|file| {
        [file.path.clone(), format_count('+', file.added), format_count('-', file.removed)]
    });
    ui::render_table(["FILE", "ADDED", "REMOVED"], rows)
}

/// Returns the first `max_lines` lines of `patch`, coloured and with control characters escaped.
pub fn colorize_patch(patch: &str, max_lines: usize) -> String {
    let line = |line: &str| {
        let style = match line.as_bytes() {
            [b'd', ..] | [b'+', b'+', b'+', b' ', ..] | [b'-', b'-', b'-', b' ', ..] => BOLD,
            [b'+', ..] => AnsiColor::Green.on_default(),
            [b'-', ..] => AnsiColor::Red.on_default(),
            [b'@' | b'i', ..] => DIM,
            _ => Style::new(),
        };
        apply_style(style, escape_control_chars(line)) + "\n"
    };
    patch.lines().take(max_lines).map(line).collect()
}

impl TaskSelection {
    /// Returns the selected task ids in dependency order.
    fn resolve_ids(&self, daemon: &mut Connection) -> Result<Vec<TaskId>> {
        if let [only] = &self.ids[..] {
            return Ok(vec![daemon.resolve_task(only)?]);
        }
        let tasks = list_retained_tasks(daemon, RetainedWork::Unmerged)?;
        if !self.all {
            let mut ids = daemon.resolve_tasks(&self.ids)?;
            ids.sort_by_key(|&id| tasks.iter().position(|task| task.id == id));
            return Ok(ids);
        }
        let (flagged, others): (Vec<_>, Vec<_>) =
            tasks.iter().partition(|task| !task.list_open_findings().is_empty());
        for task in flagged {
            let (label, id, reason) =
                (task.format_label(), task.id, task.reason.as_deref().unwrap_or_default());
            ui::print_note(&format!(
                "this leaves out {label}: {reason}. Accept it with `midwatch task approve {id}`"
            ));
        }
        let is_checked = |task: &&&Task| {
            task.result
                .as_ref()
                .is_some_and(|result| result.verification != BaseComparison::Unchecked)
        };
        let checked_ids: Vec<_> = others.iter().filter(is_checked).map(|task| task.id).collect();
        if checked_ids.len() < others.len() {
            let unchecked = format_count(others.len() - checked_ids.len(), "unchecked task");
            ui::print_note(&format!("this leaves out {unchecked}, which you can name"));
        } else if tasks.is_empty() {
            ui::print_note("this workspace has no proven task that is not merged");
        }
        Ok(checked_ids)
    }

    pub fn publish_tasks(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        run_for_each_task(self.resolve_ids(daemon)?, self.all, format, |task| {
            let task =
                daemon.call(&PublishTask { task, environment: Environment::from_process() })?;
            let url = task
                .pull_request
                .as_ref()
                .and_then(|request| request.url.clone())
                .unwrap_or_default();
            Ok((format!("{} {}", task.id, escape_single_line(&url)), task, Exit::Done))
        })
    }
}

impl Merge {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        run_for_each_task(self.selection.resolve_ids(daemon)?, self.selection.all, format, |task| {
            merge_task(daemon, task, self.ignore_dependencies, self.selection.all)
        })
    }
}

/// The result of an action on one task: the line to print, the updated task and the exit code.
type ActionResult = (String, Task, Exit);

/// With `reject_findings`, the user has not named the task, and so has not accepted its findings.
pub fn merge_task(
    daemon: &mut Connection,
    task: TaskId,
    ignore_dependencies: bool,
    reject_findings: bool,
) -> Result<ActionResult> {
    let (directory, environment) = (env::current_dir().ok(), Environment::from_process());
    let task = daemon.call(&MergeTask {
        task,
        directory,
        ignore_dependencies,
        reject_findings,
        environment,
    })?;
    if task.merged_into.is_some() {
        if let Some(worktree) = &task.worktree {
            ui::print_warning(&format!(
                "{} has work beside the result, which is not merged",
                worktree.path.display()
            ));
        }
        return Ok((
            task_text::append_saved_work(task_text::render_status_line(&task), &task),
            task,
            Exit::Done,
        ));
    }
    let (id, instruction) =
        (task.id, task.instructions.last().map_or_default(|text| truncate_first_line(text, 300)));
    let target = if reject_findings { "--all".to_owned() } else { id.to_string() };
    let next = apply_style(
        DIM,
        format_args!("  next: midwatch await {id} && midwatch task merge {target}"),
    );
    Ok((
        format!(
            "{id} is not merged, and was sent back: {}\n{next}",
            escape_single_line(&instruction)
        ),
        task,
        Exit::Failed,
    ))
}

impl Clean {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        let (mut ids, is_all) = (daemon.resolve_tasks(&self.ids)?, self.ids.is_empty());
        if is_all {
            let tasks = list_retained_tasks(daemon, RetainedWork::Worktree)?;
            ids.extend(tasks.iter().filter(|task| task.status.has_ended()).map(|task| task.id));
        }
        run_for_each_task(ids, is_all, format, |task| {
            match daemon.call(&CleanTask {
                task,
                force: self.force,
                environment: Environment::from_process(),
            }) {
                Ok(task) => {
                    let line = format!("{} has no worktree now", task.id);
                    Ok((task_text::append_saved_work(line, &task), task, Exit::Done))
                }
                Err(refusal) if is_all && refusal.code == Code::Unmerged => {
                    let task = daemon.call(&midwatch_api::task::ops::ShowTask { task })?;
                    Ok((refusal.message, task, Exit::Done))
                }
                Err(error) => Err(error),
            }
        })
    }
}

pub fn relocate_tasks(daemon: &mut Connection, format: Format) -> Result<Exit> {
    let (directory, environment) =
        (crate::paths::get_current_directory()?, Environment::from_process());
    let tasks = daemon.call(&RelocateTasks { directory, environment })?;
    format.print_result(&tasks, |tasks| match tasks.len() {
        0 => "no task was added at an earlier path of this repository".to_owned(),
        task_count => format!(
            "reconnected {}; rename the repository's [workspaces] table in the config, if it has one",
            format_count(task_count, "task")
        ),
    })?;
    Ok(Exit::Done)
}

/// Runs `action` on each task in `ids`, continuing after errors. Returns the first exit code that
/// is not `Exit::Done`.
fn run_for_each_task(
    ids: Vec<TaskId>,
    is_list: bool,
    format: Format,
    mut action: impl FnMut(TaskId) -> Result<ActionResult>,
) -> Result<Exit> {
    let (is_list, mut tasks, mut exits) = (is_list || ids.len() > 1, Vec::new(), Vec::new());
    for id in ids {
        match action(id) {
            Ok((line, task, exit)) => {
                if format == Format::Text || !is_list {
                    format.print_result(&task, |_| line)?;
                }
                tasks.push(task);
                exits.push(exit);
            }
            Err(error) if is_list => {
                ui::print_error(&error, Format::Text);
                exits.push(Exit::from_error(&error));
            }
            Err(error) => return Err(error),
        }
    }
    if is_list {
        format.print_result(&tasks, |_| String::new())?;
    }
    Ok(exits.into_iter().find(|&exit| exit != Exit::Done).unwrap_or(Exit::Done))
}

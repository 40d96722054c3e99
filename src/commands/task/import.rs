//! `task import`.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use clap::Args;
use midwatch_api::ops::Environment;
use midwatch_api::task::ops::{AddedTask, ImportTasks, ImportedTasks, NewTask, ShowTask};
use midwatch_api::text::{format_count, truncate_first_line};
use midwatch_api::worker::LOCAL_BACKEND;
use midwatch_api::{Code, Error, Result, TaskId, limits};
use midwatch_config::{Config, SCRIPTED, TextFile};
use midwatch_tasks::plan::{self, Plan};

use super::TaskArgs;
use crate::commands::agents::check_login;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::ui::{self, Format};

#[derive(Args)]
pub struct Import {
    /// A TOML plan, a Markdown checklist, or what `gh issue list --json number,title,body,url`
    /// prints; - reads standard input
    file: PathBuf,
    /// Show the tasks, their order and their commands, and add nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not try the agent's login first, which costs a few tokens
    #[arg(long)]
    no_login_check: bool,
    #[command(flatten)]
    options: TaskArgs,
}

impl Import {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        let file = if self.file == Path::new("-") {
            TextFile::read_from(&self.file, Ok(io::stdin()), limits::FILE, Code::InvalidPlan)?
        } else {
            TextFile::read(&self.file, Code::InvalidPlan)?
        };
        let template = self.options.into_template(daemon)?;
        if template.options.name.is_some() {
            return Err(
                Code::Usage.with_message("--name is for one task; in a plan, each has its `id`")
            );
        }
        let Plan { tasks, lines, warnings } =
            plan::parse_plan(&file, &template, |task| daemon.call(&ShowTask { task }).is_ok())?;
        let mut request =
            ImportTasks { tasks, dry_run: true, environment: Environment::from_process() };
        let preview = daemon.call(&request)?;
        let ignored_edits = request.tasks.iter().zip(&preview.tasks).zip(lines).filter_map(
            |((item, added), line)| {
                Some(file.error_at_line(line, describe_ignored_edit(item, added)?).message)
            },
        );
        for warning in warnings.into_iter().chain(ignored_edits).chain(preview.warnings.clone()) {
            ui::print_warning(&warning);
        }
        let new_count = preview.tasks.iter().filter(|added| added.is_new).count();
        let existing_count = preview.tasks.len() - new_count;
        let existing_note = if existing_count > 0 {
            format!("; {existing_count} of the plan's were there already")
        } else {
            String::new()
        };

        if self.dry_run {
            let config = Config::load(&daemon.home)?;
            format.print_result(&preview.tasks, |_| render_plan(&preview, &config))?;
            ui::print_note(&format!(
                "this would add {}{existing_note}",
                format_count(new_count, "task")
            ));
            return Ok(Exit::Done);
        } else if !self.no_login_check {
            require_logins(daemon, &preview.tasks)?;
        }
        request.dry_run = false;
        let tasks: Vec<_> =
            daemon.call(&request)?.tasks.into_iter().map(|added| added.task).collect();
        format.print_result(&tasks, |tasks| {
            tasks.iter().map(|task| task.id.to_string()).collect::<Vec<_>>().join("\n")
        })?;
        ui::print_note(&format!("added {}{existing_note}", format_count(new_count, "task")));
        Ok(Exit::Done)
    }
}

/// Describes how `item` differs from the task that an earlier import added for it.
fn describe_ignored_edit(
    item: &NewTask,
    AddedTask { task, is_new, .. }: &AddedTask,
) -> Option<String> {
    let setting = if item.title.trim() != task.spec.title && item.issue.is_none() {
        "title"
    } else if item.rules.verify.is_some()
        && item.rules.verify != task.spec.rules.verify
        && !task.status.has_ended()
    {
        "check"
    } else {
        return None;
    };
    let id = task.id;
    (!is_new).then(|| format!(
        "this was imported as {id} with another {setting}, which stays; use `midwatch task edit`, or give the item a new `id`"
    ))
}

/// Fails if no candidate agent of a new task is logged in, because such a task could not run
/// unattended.
fn require_logins(daemon: &Connection, tasks: &[AddedTask]) -> Result<()> {
    let new_specs = tasks.iter().filter(|added| added.is_new).map(|added| &added.task.spec);
    let choices: BTreeSet<_> = new_specs
        .map(|spec| (spec.assignee.list_agents(), spec.options.backend.as_deref()))
        .collect();
    let mut login_results = HashMap::new();
    for (agents, backend) in choices {
        let mut failures = Vec::new();
        for agent in agents.iter().filter(|agent| *agent != SCRIPTED) {
            let result = login_results.entry(agent).or_insert_with(|| {
                ui::print_note(&format!("trying the login of {agent}"));
                check_login(&daemon.home, agent, backend.unwrap_or(LOCAL_BACKEND))
            });
            // Ignore `UnknownAgent`: the login check runs in a temporary directory, where the
            // workspace's agent files are not found.
            failures.extend(result.clone().err().filter(|error| error.code != Code::UnknownAgent));
        }
        match failures.first() {
            Some(first) if failures.len() == agents.len() => {
                return Err(Error {
                    message: format!("no task was added: {first}"),
                    ..first.clone()
                });
            }
            _ => failures.iter().for_each(|failure| ui::print_warning(&failure.message)),
        }
    }
    Ok(())
}

/// Renders the numbered tasks with their dependencies, and all the commands that would run.
fn render_plan(ImportedTasks { tasks, .. }: &ImportedTasks, config: &Config) -> String {
    let numbers: HashMap<_, _> = tasks
        .iter()
        .zip(1..)
        .map(|(added, position): (_, u32)| (added.task.id, position))
        .collect();
    let format_number =
        |id: &TaskId| numbers.get(id).map_or_else(|| id.to_string(), u32::to_string);
    // Truncate the dependency list, because the longest cell sets the column's width.
    let format_dependencies = |ids: &[_]| {
        truncate_first_line(&ids.iter().map(&format_number).collect::<Vec<_>>().join(", "), 60)
    };
    let or_dash = |text: String| if text.is_empty() { "-".to_owned() } else { text };
    let rows = tasks.iter().map(|AddedTask { task, is_new, .. }| {
        [
            format_number(&task.id),
            if *is_new { "new".into() } else { task.status.to_string() },
            truncate_first_line(&task.spec.title, 60),
            or_dash(format_dependencies(&task.spec.after)),
            or_dash(task.spec.assignee.list_agents().join(", ")),
            or_dash(task.spec.rules.verify.clone().unwrap_or_default()),
        ]
    });
    let table = ui::render_table(["#", "STATUS", "TITLE", "AFTER", "AGENT", "CHECK"], rows);
    let spec = tasks.first().map(|added| &added.task.spec);
    let footer = ui::render_fields([
        ("base", spec.and_then(|spec| spec.base.as_ref()).map(|base| base.commit.to_string())),
        (
            "setup",
            spec.and_then(|spec| config.get_workspace_settings(spec.workspace.as_ref()?).setup),
        ),
        (
            "then",
            spec.filter(|spec| spec.pr).map(|_| "git push origin; gh pr create --draft".into()),
        ),
    ]);
    format!("{table}\n\n{footer}").trim_end().to_owned()
}

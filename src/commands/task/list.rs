//! `task ls`.

use clap::Args;
use midwatch_api::Result;
use midwatch_api::task::ops::{ListTasks, RetainedWork};
use midwatch_api::task::{Task, TaskStatus};
use midwatch_api::text::truncate_first_line;

use crate::commands::sessions::LimitArgs;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format, summary, task as task_text};

#[derive(Args)]
pub struct Ls {
    /// Only those with this status
    #[arg(long, value_parser = ui::enum_value_parser::<TaskStatus>())]
    status: Option<TaskStatus>,
    /// Only those of this workspace
    #[arg(long)]
    here: bool,
    #[command(flatten)]
    list_limit: LimitArgs,
}

impl Ls {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        let directory = self.here.then(paths::get_current_directory).transpose()?;
        let request = ListTasks { directory, status: self.status, ..ListTasks::default() };
        let tasks = daemon.list(request, self.list_limit.limit)?;
        let qualifier = if self.here || self.status.is_some() { "such " } else { "" };
        let empty_message =
            format!("there are no {qualifier}tasks; add one with `midwatch task add`");
        format.print_list(&tasks, &empty_message, |tasks| {
            let heading = ["ID", "NAME", "STATUS", "AGE", "TITLE", "OUTCOME"];
            let rows = ui::tree::flatten_tree(tasks, |task| task.id, |task| task.spec.parent)
                .into_iter()
                .map(render_row);
            format!(
                "{}\n\n{}",
                ui::render_table(heading, rows),
                task_text::render_status_counts(tasks)
            )
        })?;
        Ok(Exit::Done)
    }
}

/// Returns this workspace's tasks whose repository state matches `filter`, in dependency order.
pub fn list_retained_tasks(daemon: &mut Connection, filter: RetainedWork) -> Result<Vec<Task>> {
    let directory = Some(paths::get_current_directory()?);
    let mut tasks =
        daemon.list_all(ListTasks { directory, retains: Some(filter), ..ListTasks::default() })?;
    // A task can depend only on older tasks, so oldest first is a topological order.
    tasks.reverse();
    Ok(tasks)
}

fn render_row((tree_prefix, task): (String, &Task)) -> [String; 6] {
    [
        format!("{tree_prefix}{}", task.id),
        task.spec.name.clone().unwrap_or_else(|| "-".into()),
        task.status.to_string(),
        summary::format_age(task.added_at),
        truncate_first_line(&task.spec.title, 40),
        truncate_first_line(&task_text::describe_outcome(task), 160),
    ]
}

//! `task pause` and `task start`.

use clap::Args;
use midwatch_api::task::ops::{ListTasks, TaskAction};
use midwatch_api::task::{Blocker, Task, TaskStatus};
use midwatch_api::{Result, TaskId};

use super::apply_action;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format};

#[derive(Args)]
pub struct Pause {
    /// Each is a task's id, a unique prefix of it, or its name
    #[arg(value_name = "ID", required_unless_present = "all")]
    ids: Vec<String>,
    /// All of this workspace's that have not ended, except drafts
    #[arg(long, conflicts_with = "ids")]
    all: bool,
}

#[derive(Args)]
pub struct Start {
    /// Each is a task's id, a unique prefix of it, or its name
    #[arg(value_name = "ID", required_unless_present = "all")]
    ids: Vec<String>,
    /// All of this workspace's that are paused, and that nothing else blocks
    #[arg(long, conflicts_with = "ids")]
    all: bool,
}

impl Pause {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        if !self.all {
            let tasks = daemon.resolve_tasks(&self.ids)?;
            return apply_action(tasks, TaskAction::Pause, daemon, format);
        }
        // A task may change its status between two lists, so repeat until none is left.
        let mut paused_count = 0;
        loop {
            let tasks = list_open_tasks(daemon, |task| !task.blockers.contains(&Blocker::Paused))?;
            if tasks.is_empty() {
                break;
            }
            paused_count += tasks.len();
            apply_action(tasks, TaskAction::Pause, daemon, format)?;
        }
        if paused_count == 0 {
            ui::print_note("this workspace has no task to pause");
        }
        Ok(Exit::Done)
    }
}

impl Start {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        // Starting a task also overrides its budget or its stop time, which `--all` must not do.
        let is_only_paused = |task: &Task| {
            task.blockers
                .iter()
                .filter(|&&blocker| blocker != Blocker::Approval)
                .eq([&Blocker::Paused])
        };
        let tasks = if self.all {
            list_open_tasks(daemon, is_only_paused)?
        } else {
            daemon.resolve_tasks(&self.ids)?
        };
        if tasks.is_empty() {
            ui::print_note("this workspace has no task that is only paused");
        }
        apply_action(tasks, TaskAction::Start, daemon, format)
    }
}

/// Returns the open tasks of this workspace that match `predicate`, except drafts. Those in progress
/// come last, so that pausing in this order frees no slot for another task.
fn list_open_tasks(
    daemon: &mut Connection,
    predicate: impl Fn(&Task) -> bool,
) -> Result<Vec<TaskId>> {
    use TaskStatus::{Blocked, InProgress, NeedsAttention, Ready};
    let (directory, mut ids) = (Some(paths::get_current_directory()?), Vec::new());
    for status in [Blocked, Ready, NeedsAttention, InProgress] {
        let request = ListTasks {
            directory: directory.clone(),
            status: Some(status),
            ..ListTasks::default()
        };
        let tasks = daemon.list_all(request)?.into_iter().rev();
        ids.extend(tasks.filter(&predicate).map(|task| task.id));
    }
    Ok(ids)
}

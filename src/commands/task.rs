//! The `task` command.

mod add;
mod claim;
mod deliver;
mod edit;
mod import;
mod list;
mod pause;
mod review;

use clap::{Args, Subcommand};
use midwatch_api::coordinator::{ShowTree, TaskTree};
use midwatch_api::ops::Environment;
use midwatch_api::task::ops::{ControlTask, SendToTask, ShowTask, TaskAction};
use midwatch_api::{IdempotencyKey, Result, TaskId};

pub use self::add::{TaskArgs, TaskText};
use super::wait::Await;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::ui::{Format, task as task_text};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Task {
    /// Add a task, which starts as soon as it is ready
    Add(Box<add::Add>),
    /// Add a whole plan or nothing; importing it again adds only what is new
    Import(Box<import::Import>),
    /// List tasks, newest first, with what came of each
    #[command(alias = "list")]
    Ls(list::Ls),
    /// Show a task, its runs and its result, and why it is not moving
    Show(TaskIdArg),
    /// Change the text, check, agent or options of a task that is open or has failed
    Edit(Box<edit::Edit>),
    /// Release drafts and paused tasks, and their descendants
    Start(pause::Start),
    /// Give the approval that tasks need, or accept results that have findings or change nothing
    Approve(TaskIdsArg),
    /// Block tasks and their descendants, and end their turns
    Pause(pause::Pause),
    /// Give fresh attempts to tasks that failed, were canceled, need attention or are stale
    Retry(TaskIdsArg),
    /// End tasks and their descendants; their worktrees stay
    Cancel(TaskIdsArg),
    /// Print a task's own changes
    Diff(deliver::Diff),
    /// Step through this workspace's results, and accept, revise or discard each
    Review,
    /// Rebase results onto the current branch, check them there, and fast-forward
    Merge(deliver::Merge),
    /// Push results, and open or update their draft pull requests
    Pr(deliver::TaskSelection),
    /// Remove the worktrees and branches whose work is merged or pushed
    Clean(deliver::Clean),
    /// Reconnect the tasks of this repository after it was moved or renamed
    Relocate,
    /// Claim the next unassigned task; exits with 3 if there is none
    Next(claim::Next),
    /// Extend the lease on a run
    Renew(claim::Renew),
    /// Commit the work, check that commit and complete a run
    Complete(claim::Complete),
    /// Give a run up as failed
    Fail(claim::Fail),
    /// Put a run back in the queue, at no cost in attempts
    Release(claim::LeaseArgs),
}

#[derive(Args)]
pub struct TaskIdArg {
    /// A task's id, a unique prefix of it, or its name
    id: String,
}

#[derive(Args)]
pub struct TaskIdsArg {
    /// Each is a task's id, a unique prefix of it, or its name
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

impl Task {
    pub fn run(self, format: Format) -> Result<Exit> {
        let daemon = &mut Connection::open()?;
        match self {
            Self::Add(command) => command.run(daemon, format),
            Self::Ls(command) => command.run(daemon, format),
            Self::Show(TaskIdArg { id }) => {
                let task = daemon.resolve_task(&id)?;
                let details = TaskDetails {
                    task: daemon.call(&ShowTask { task })?,
                    tree: daemon.call(&ShowTree { task })?,
                };
                format
                    .print_result(&details, |details| {
                        task_text::describe_task(&details.task, Some(&details.tree))
                    })
                    .map(|()| Exit::Done)
            }
            Self::Edit(command) => command.run(daemon, format),
            Self::Start(command) => command.run(daemon, format),
            Self::Approve(tasks) => tasks.apply_action(TaskAction::Approve, daemon, format),
            Self::Pause(command) => command.run(daemon, format),
            Self::Retry(tasks) => tasks.apply_action(TaskAction::Retry, daemon, format),
            Self::Cancel(tasks) => tasks.apply_action(TaskAction::Cancel, daemon, format),
            Self::Import(command) => command.run(daemon, format),
            Self::Diff(command) => command.run(daemon, format),
            Self::Review => review::review_tasks(daemon, format),
            Self::Merge(command) => command.run(daemon, format),
            Self::Pr(tasks) => tasks.publish_tasks(daemon, format),
            Self::Clean(command) => command.run(daemon, format),
            Self::Relocate => deliver::relocate_tasks(daemon, format),
            Self::Next(command) => command.run(daemon, format),
            Self::Renew(command) => command.run(daemon, format),
            Self::Complete(command) => command.run(daemon, format),
            Self::Fail(command) => command.run(daemon, format),
            Self::Release(lease) => lease.release_run(daemon, format),
        }
    }
}

#[derive(serde::Serialize)]
struct TaskDetails {
    #[serde(flatten)]
    task: midwatch_api::task::Task,
    tree: TaskTree,
}

impl TaskIdsArg {
    fn apply_action(
        self,
        action: TaskAction,
        daemon: &mut Connection,
        format: Format,
    ) -> Result<Exit> {
        apply_action(daemon.resolve_tasks(&self.ids)?, action, daemon, format)
    }
}

fn apply_action(
    tasks: Vec<TaskId>,
    action: TaskAction,
    daemon: &mut Connection,
    format: Format,
) -> Result<Exit> {
    for task in tasks {
        format.print_result(
            &daemon.call(&build_action_request(task, action))?,
            task_text::render_status_line,
        )?;
    }
    Ok(Exit::Done)
}

/// Implements the `send` command for a task.
pub fn send_to_task(
    daemon: &mut Connection,
    task: TaskId,
    text: String,
    detach: bool,
    format: Format,
) -> Result<Exit> {
    let reopened = daemon.call(&build_send_request(task, text))?;
    if detach {
        return format.print_result(&reopened, |task| task.id.to_string()).map(|()| Exit::Done);
    }
    Await::for_output(task.into()).run(format)
}

fn build_send_request(task: TaskId, text: String) -> SendToTask {
    SendToTask {
        task,
        text,
        key: Some(IdempotencyKey::random()),
        environment: Environment::from_process(),
    }
}

pub fn build_action_request(task: TaskId, action: TaskAction) -> ControlTask {
    ControlTask {
        task,
        action,
        key: Some(IdempotencyKey::random()),
        environment: Environment::from_process(),
    }
}

//! Inbox items for tasks. An item stays open for as long as its task's [`RequiredAction`] is
//! unchanged.

use std::sync::Arc;

use midwatch_api::inbox::{Choice, Item, Subject};
use midwatch_api::ops::{Environment, check_prompt};
use midwatch_api::task::ops::TaskAction;
use midwatch_api::task::{RequiredAction, Task};
use midwatch_api::text::truncate_first_line;
use midwatch_api::{ItemId, Result, TaskId};
use midwatch_runtime::inbox::{self, Topic};
use midwatch_store::{Connection, rusqlite};

use super::TaskService;
use crate::{TaskChange, TaskState, table, task_text};

/// Closes the item for the task's previous required action, and adds one for its current one. A
/// batch item stays open while another task of the workspace has the same blocker.
pub(super) fn update_inbox_item(
    service: &TaskService,
    db: &Connection,
    change: &TaskChange,
) -> rusqlite::Result<()> {
    let task = &change.state.task;
    if task.get_required_action() == change.previous_required_action {
        return Ok(());
    }
    if let Some(previous_action) = change.previous_required_action {
        let is_shared = match previous_action {
            RequiredAction::Batch(blocker) => {
                table::has_blocked_task(db, task.spec.workspace.as_deref(), blocker)?
            }
            _ => false,
        };
        if !is_shared {
            inbox::close_topic(db, &get_topic(task, previous_action), "settled")?;
        }
    }
    let Some(required_action) = task.get_required_action() else { return Ok(()) };
    let topic = get_topic(task, required_action);
    if !inbox::list_open_by_topic(db, &topic)?.is_empty() {
        return Ok(());
    }
    let summary = if let RequiredAction::Batch(blocker) = required_action {
        let location =
            task.spec.workspace.as_ref().map(|workspace| format!(" in {}", workspace.display()));
        let reason = task_text::explain_blocker(task, blocker);
        format!("tasks{} wait, such as {}: {reason}", location.unwrap_or_default(), task.id)
    } else {
        let reason = task_text::describe_status_reason(task, |_| None).unwrap_or_default();
        format!(
            "{} ({}): {reason}",
            task.spec.name.clone().unwrap_or_else(|| task.id.to_string()),
            truncate_first_line(&task.spec.title, 80)
        )
    };
    let item = Item::new(Subject::Task { task: task.id, required_action }, summary, None);
    inbox::add_item(db, &service.runtime.load_config().hooks, &topic, &item)
}

/// Adds the item for the task's required action, unless one is open.
pub(super) fn ensure_inbox_item(
    service: &TaskService,
    db: &Connection,
    state: TaskState,
) -> rusqlite::Result<()> {
    let change = TaskChange { state, events: Vec::new(), previous_required_action: None };
    update_inbox_item(service, db, &change)
}

/// Closes the item that `task` shares with the other blocked tasks of its workspace, if it has one.
pub(super) fn close_batch_item(db: &Connection, task: &Task) -> rusqlite::Result<()> {
    match task.get_required_action() {
        Some(action @ RequiredAction::Batch(_)) => {
            inbox::close_topic(db, &get_topic(task, action), "relocated")
        }
        _ => Ok(()),
    }
}

fn get_topic(task: &Task, required_action: RequiredAction) -> Topic {
    match required_action {
        RequiredAction::Batch(blocker) => {
            Topic::BlockedTasks(blocker, table::to_workspace_key(task.spec.workspace.as_deref()))
        }
        _ => Topic::Task(task.id),
    }
}

impl TaskService {
    /// Closes `item`, and sends `answer` to the agent of `task`, which asked a question. Returns whether
    /// `item` was still open.
    pub async fn answer_question(
        self: &Arc<Self>,
        item: ItemId,
        task: TaskId,
        answer: String,
    ) -> Result<bool> {
        check_prompt(&answer)?;
        self.change_tasks(move |queue| {
            let was_open = inbox::close_item(queue.db, item, &answer)?;
            if was_open {
                queue.try_update_task(task, |state| {
                    state.add_follow_up(format!("The user answers: {answer}"))
                })?;
            }
            Ok(was_open)
        })
        .await
    }

    /// Closes `item`, and applies `choice`, which is one of [`RequiredAction::list_choices`]. Returns
    /// whether `item` was still open.
    pub async fn answer_item(
        self: &Arc<Self>,
        item: ItemId,
        (task, required_action): (TaskId, RequiredAction),
        choice: Choice,
    ) -> Result<bool> {
        if (required_action, choice) == (RequiredAction::PullRequest, Choice::Retry) {
            return Box::pin(self.publish_result(task, Environment::default()))
                .await
                .map(|()| true);
        }
        let action = match choice {
            Choice::Allow | Choice::Accept => Some(TaskAction::Approve),
            Choice::Deny | Choice::Cancel => Some(TaskAction::Cancel),
            Choice::Retry => Some(TaskAction::Retry),
            Choice::Start => Some(TaskAction::Start),
            Choice::Dismiss => None,
        };
        let config = self.runtime.load_config();
        self.change_tasks(move |queue| {
            let was_open = inbox::close_item(queue.db, item, choice.into())?;
            match (action.filter(|_| was_open), required_action) {
                (None, RequiredAction::Failed) if was_open => queue.mark_dependency_failed(task)?,
                (None, _) => {}
                (Some(action), RequiredAction::Batch(blocker)) => {
                    let workspace = table::get_task(queue.db, task)?.task.spec.workspace;
                    for task in queue.list_active_assigned_tasks(workspace.as_deref())? {
                        queue.update_task(task.id, |state| match action {
                            TaskAction::Retry => {
                                if state.task.blockers.contains(&blocker)
                                    && state.get_lease_owner().is_none()
                                {
                                    state.refresh_defaults(&config);
                                }
                                state.retry_preflight();
                            }
                            _ => state.override_blocker(blocker),
                        })?;
                    }
                }
                (Some(TaskAction::Retry), RequiredAction::FailedDependency) => {
                    for dependency in table::get_task(queue.db, task)?.task.failed_dependencies {
                        queue.apply_action(dependency, TaskAction::Retry, None, &config)?;
                    }
                }
                (Some(action), _) => drop(queue.apply_action(task, action, None, &config)?),
            }
            Ok(was_open)
        })
        .await
    }
}

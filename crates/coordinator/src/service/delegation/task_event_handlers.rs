//! Applies the effects of task events on channels, coordinators and children, in the transaction
//! that changes the task.

use std::path::PathBuf;

use midwatch_api::coordinator::Trigger;
use midwatch_api::task::{Assignee, Blocker, Claimant, TaskEvent, TaskRunId, TaskStatus};
use midwatch_api::{SessionId, TaskId};
use midwatch_store::Abort;
use midwatch_tasks::{Credential, Queue, TaskChange, TaskState, release_claimed_run, table};

use super::outbox::{self, Notification};
use super::{child_tasks, tool_sessions};
use crate::bootstrap;
use crate::service::{self as coordinator, CoordinatorService, channels};

/// The reconcilers to notify after the commit.
#[derive(Default)]
pub(crate) struct PendingSignals {
    has_tool_sessions_due: bool,
    /// An empty path stands for the global tasks.
    workspaces: Vec<PathBuf>,
}

enum TaskEffect {
    OpenChannel(TaskRunId),
    InsertTrigger(TaskRunId),
    /// The run of a task that may have subtasks is now claimed by this session, or unclaimed.
    SetOwner(Option<SessionId>),
    /// No coordinator will continue the task's subtasks.
    CancelSubtasks,
    Release,
    ResetFailures,
    /// The run was rejected and is the coordinator's again, so a reminder may be due.
    CheckIdleCoordinator,
    /// The daemon's claim has ended, or the task has ended or was reopened.
    SyncChildTask,
}

/// Applies the effects of each change in `queue`, including the changes that those effects cause.
pub(crate) fn apply_task_effects(queue: &mut Queue<'_>) -> Result<PendingSignals, Abort> {
    let (mut signals, mut index) = (PendingSignals::default(), 0);
    while let Some(change) = queue.changes().get(index) {
        index += 1;
        let task = &change.state.task;
        signals.has_tool_sessions_due |=
            task.spec.assignee == Assignee::Unassigned && change.state.is_claimable();
        let effects: Vec<_> =
            change.events.iter().flat_map(|event| list_effects(change, event)).flatten().collect();
        let (id, workspace) = (task.id, task.spec.workspace.clone().unwrap_or_default());
        for effect in effects {
            match effect {
                TaskEffect::OpenChannel(run) => channels::store::insert_channel(queue.db, run)?,
                TaskEffect::InsertTrigger(run) => {
                    coordinator::store::insert_trigger(
                        queue.db,
                        &workspace,
                        run,
                        Trigger::TaskRunEnqueued,
                    )?;
                    signals.workspaces.push(workspace.clone());
                }
                TaskEffect::SetOwner(owner) => {
                    transfer_subtasks(queue, id, owner)?;
                    signals.has_tool_sessions_due = true;
                }
                TaskEffect::CancelSubtasks => {
                    signals.workspaces.push(workspace.clone());
                    for subtask in child_tasks::list_subtasks(queue.db, id)?
                        .iter()
                        .filter(|subtask| subtask.is_live)
                    {
                        queue.update_task(subtask.task, TaskState::cancel)?;
                    }
                }
                TaskEffect::Release => release_claimed_run(queue, id)?,
                TaskEffect::ResetFailures => {
                    coordinator::store::reset_failures(queue.db, &workspace)?;
                    signals.workspaces.push(workspace.clone());
                }
                TaskEffect::CheckIdleCoordinator => signals.workspaces.push(workspace.clone()),
                TaskEffect::SyncChildTask => {
                    signals.has_tool_sessions_due |= sync_child_task(queue, id)?;
                }
            }
        }
    }
    Ok(signals)
}

fn list_effects(
    TaskChange { state, .. }: &TaskChange,
    event: &TaskEvent,
) -> [Option<TaskEffect>; 2] {
    let (task, is_eligible) = (&state.task, bootstrap::is_eligible(&state.task));
    let claimant = |id| task.runs.iter().rfind(|run| run.id == id)?.claimant.as_ref();
    let may_be_subtask = matches!(task.spec.assignee, Assignee::Agents(_));
    match *event {
        TaskEvent::RunQueued { run } => [
            task.spec.workspace.is_some().then_some(TaskEffect::OpenChannel(run)),
            is_eligible.then_some(TaskEffect::InsertTrigger(run)),
        ],
        TaskEvent::RunClaimed { by: Claimant::Session(owner), .. } => {
            [Some(TaskEffect::SetOwner(Some(owner))), None]
        }
        TaskEvent::RunCompleted { run, .. }
        | TaskEvent::RunFailed { run, .. }
        | TaskEvent::RunCanceled { run }
        | TaskEvent::RunReleased { run }
        | TaskEvent::RunNeedsAttention { run, .. } => match claimant(run) {
            Some(Claimant::Session(_)) => {
                let has_ended = !matches!(event, TaskEvent::RunReleased { .. });
                [Some(TaskEffect::SetOwner(None)), has_ended.then_some(TaskEffect::ResetFailures)]
            }
            Some(Claimant::Agent(_)) if task.spec.assignee == Assignee::Unassigned => {
                [Some(TaskEffect::SyncChildTask), None]
            }
            _ => [None, None],
        },
        TaskEvent::RunRejected { run, .. } => [
            matches!(claimant(run), Some(Claimant::Session(_)))
                .then_some(TaskEffect::CheckIdleCoordinator),
            None,
        ],
        TaskEvent::RunClaimed { by: Claimant::Verifier, .. } => [None, None],
        TaskEvent::RunClaimed { .. } => [is_eligible.then_some(TaskEffect::CancelSubtasks), None],
        TaskEvent::Completed | TaskEvent::Failed | TaskEvent::Canceled => [
            is_eligible.then_some(TaskEffect::CancelSubtasks),
            may_be_subtask.then_some(TaskEffect::SyncChildTask),
        ],
        TaskEvent::Reopened { .. } => [may_be_subtask.then_some(TaskEffect::SyncChildTask), None],
        TaskEvent::BlockerAdded { blocker: Blocker::Paused } => [
            matches!(state.get_lease_owner(), Some(Credential::Session(_)))
                .then_some(TaskEffect::Release),
            None,
        ],
        _ => [None, None],
    }
}

/// Sets the owner of the subtasks of `parent`. If `owner` is `None`, it also stops the sessions
/// that work for `parent` or its subtasks, and releases the subtasks' runs.
fn transfer_subtasks(
    queue: &mut Queue<'_>,
    parent: TaskId,
    owner: Option<SessionId>,
) -> Result<(), Abort> {
    child_tasks::set_subtask_owner(queue.db, parent, owner)?;
    if owner.is_some() {
        return Ok(());
    }
    let subtasks: Vec<_> =
        child_tasks::list_subtasks(queue.db, parent)?.iter().map(|subtask| subtask.task).collect();
    for &task in subtasks.iter().chain([&parent]) {
        for child in tool_sessions::list_by_task(queue.db, task)? {
            tool_sessions::request_stop(
                queue.db,
                child.key,
                "its parent's claim of the run has ended",
            )?;
        }
    }
    subtasks.into_iter().try_for_each(|subtask| release_claimed_run(queue, subtask))
}

/// Updates the row of the child task `id`, and notifies its owner if it has just ended. Returns
/// whether a notification was queued.
fn sync_child_task(queue: &mut Queue<'_>, id: TaskId) -> Result<bool, Abort> {
    let Some(child) = child_tasks::find_by_task(queue.db, id)? else { return Ok(false) };
    let task = table::get_task(queue.db, id)?.task;
    let is_live = !child.is_claimed_unassigned && !task.status.has_ended();
    if child.is_claimed_unassigned {
        child_tasks::remove_child_task(queue.db, id)?;
    } else {
        child_tasks::set_live(queue.db, id, is_live)?;
    }
    let Some(owner) = child.owner.filter(|_| child.is_live && !is_live) else { return Ok(false) };
    outbox::enqueue_notification(queue.db, owner, &Notification::Task(id))?;
    if let (TaskStatus::Completed, Some(_), Some(workspace)) =
        (task.status, child.parent, &task.spec.workspace)
    {
        coordinator::store::reset_failures(queue.db, workspace)?;
    } else if task.status != TaskStatus::Completed {
        // Cancel dependent child tasks: their owner cannot, and they would count against its budget
        // indefinitely.
        for other in
            child_tasks::list_by_owner(queue.db, owner)?.iter().filter(|child| child.is_live)
        {
            if table::get_task(queue.db, other.task)?.task.waiting_for.contains(&id) {
                queue.update_task(other.task, TaskState::cancel)?;
            }
        }
    }
    Ok(true)
}

impl PendingSignals {
    /// Notifies the reconcilers. Call it after the commit.
    pub fn notify_reconcilers(&self, service: &CoordinatorService) {
        if self.has_tool_sessions_due {
            service.notify_tool_sessions_due();
        }
        self.workspaces.iter().for_each(|workspace| service.enqueue_workspace(workspace));
    }
}

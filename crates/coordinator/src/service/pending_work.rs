//! A coordinator's pending work, and the action to take if it is idle while work is pending.

use std::sync::Arc;

use midwatch_api::{IdempotencyKey, Result, SessionId, TaskId};
use midwatch_store::{Connection, Durability, rusqlite};

use super::CoordinatorService;
use super::delegation::child_tasks;
use super::delegation::outbox::{self, Notification};
use super::delegation::tool_sessions::{self, ToolSession};
use crate::restart_policy::{IdleAction, PendingWork};

impl CoordinatorService {
    pub(crate) fn load_pending_work(
        &self,
        session: SessionId,
        tool_session: &ToolSession,
    ) -> Result<PendingWork> {
        let child_counts = self
            .runtime
            .store
            .read(|db| tool_sessions::count_children(db, session, &tool_session.workspace))?;
        let mut pending_work = PendingWork {
            has_queued_run: self.find_next_for_coordinator(&tool_session.workspace)?.is_some(),
            has_child_capacity: child_counts.check_capacity(tool_session.lineage.budget, 1).is_ok(),
            ..PendingWork::default()
        };
        for run in self.list_claimed_runs(session)? {
            let is_checking = self.awaited_verdicts.lock().contains(&run.task)
                || self.tasks.load_task(run.task)?.has_pending_effect();
            if is_checking || self.runtime.store.read(|db| has_busy_children(db, run.task))? {
                pending_work.expects_notification = true;
            } else {
                pending_work.stalled_runs.push(run);
            }
        }
        Ok(pending_work)
    }

    /// Reminds or replaces a coordinator that is idle while it has pending work.
    pub(super) async fn handle_idle_coordinator(
        self: &Arc<Self>,
        session: SessionId,
        key: IdempotencyKey,
    ) -> Result<()> {
        let load_if_idle = || {
            let tool_session = self.runtime.store.read(|db| tool_sessions::find_by_key(db, key))?;
            let is_idle = self.runtime.store.read(|db| tool_sessions::is_idle(db, key))?;
            Result::<_>::Ok(tool_session.filter(|_| is_idle))
        };
        let Some(tool_session) = load_if_idle()? else { return Ok(()) };
        let action = self
            .load_pending_work(session, &tool_session)?
            .decide_action(tool_session.reminder_count);
        // Check again: a child that has ended since the first check has queued a notification.
        match load_if_idle()?.map_or(IdleAction::Wait, |_| action) {
            IdleAction::Wait => Ok(()),
            IdleAction::Replace => {
                self.request_stop(key, "it ignored its runs, turn after turn".into()).await
            }
            IdleAction::Remind => {
                let remind = move |db: &Connection| {
                    tool_sessions::increment_reminder_count(db, key)?;
                    outbox::enqueue_notification(db, session, &Notification::Reminder)
                };
                self.runtime.store.write(Durability::Derived, remind).await
            }
        }
    }
}

fn has_busy_children(db: &Connection, task: TaskId) -> rusqlite::Result<bool> {
    for child in tool_sessions::list_by_task(db, task)?.iter().filter(|child| child.is_active()) {
        if !tool_sessions::is_idle(db, child.key)? {
            return Ok(true);
        }
    }
    Ok(child_tasks::list_subtasks(db, task)?.iter().any(|subtask| subtask.is_live))
}

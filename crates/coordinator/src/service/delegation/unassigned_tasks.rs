//! Notifies idle root sessions of unassigned tasks, and records the claims of those tasks.

use std::sync::Arc;

use midwatch_api::task::TaskRunId;
use midwatch_api::{IdempotencyKey, Result, SessionId, TaskId};
use midwatch_store::{Connection, Durability, Select, Text, rusqlite};

use super::outbox::{self, Notification};
use super::{child_tasks, tool_sessions};
use crate::service::CoordinatorService;

impl CoordinatorService {
    /// Notifies each idle root session of the run that it would claim next.
    pub(super) async fn offer_runs(self: &Arc<Self>) -> Result<()> {
        for root in self.runtime.store.read(tool_sessions::list_idle_roots)? {
            self.block_exhausted_tasks(&root).await?;
            let run = self
                .find_claimable_unassigned(&root)?
                .and_then(|state| state.task.get_open_run().map(|run| run.id));
            if let Some((session, run)) = root.session.zip(run)
                && self.runtime.store.read(|db| may_offer(db, run, session))?
            {
                self.runtime
                    .store
                    .write(Durability::Derived, move |db| record_offer(db, run, session))
                    .await?;
            }
        }
        Ok(())
    }
}

/// Returns whether `run` may be offered to `recipient`: to one session at a time, and to each once.
fn may_offer(db: &Connection, run: TaskRunId, recipient: SessionId) -> rusqlite::Result<bool> {
    for offered in
        db.select_text_column("SELECT session FROM run_offers WHERE run = ?", [Text(run)])?
    {
        let tool_session = tool_sessions::find_by_session(db, offered)?
            .filter(tool_sessions::ToolSession::is_active);
        if offered == recipient
            || !tool_session
                .map_or(Ok(true), |tool_session| tool_sessions::is_idle(db, tool_session.key))?
        {
            return Ok(false);
        }
    }
    Ok(child_tasks::list_by_owner(db, recipient)?.iter().all(|child| !child.is_claimed_unassigned))
}

fn record_offer(db: &Connection, run: TaskRunId, recipient: SessionId) -> rusqlite::Result<()> {
    db.prepare_cached("INSERT INTO run_offers VALUES (?, ?)")?
        .execute((Text(run), Text(recipient)))?;
    outbox::enqueue_notification(db, recipient, &Notification::Offer)
}

/// Returns the task that the claim with `key` obtained, whatever its status is now.
pub(super) fn find_claimed_task(
    db: &Connection,
    key: IdempotencyKey,
) -> rusqlite::Result<Option<TaskId>> {
    Ok(db.select_text_column("SELECT task FROM claim_keys WHERE key = ?", [Text(key)])?.pop())
}

pub(super) fn record_claim(
    db: &Connection,
    key: IdempotencyKey,
    task: TaskId,
) -> rusqlite::Result<()> {
    db.prepare_cached("INSERT INTO claim_keys VALUES (?, ?)")?
        .execute((Text(key), Text(task)))
        .map(drop)
}

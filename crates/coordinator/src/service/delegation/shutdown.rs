//! Stops a tool session and all its descendants.

use std::sync::Arc;

use futures_util::future::{BoxFuture, try_join, try_join_all};
use midwatch_api::{IdempotencyKey, Result, SessionId};
use midwatch_runtime::environments::EnvironmentOwner;
use midwatch_store::Abort;
use midwatch_tasks::run::RunState;
use midwatch_tasks::{Credential, Queue, TaskState, release_claimed_run, table};

use super::tool_sessions::{self, ToolSession};
use super::{child_tasks, outbox};
use crate::service::{self as coordinator, CoordinatorService};

impl CoordinatorService {
    /// Durably requests that a tool session and its children are stopped.
    pub(crate) async fn request_stop(
        self: &Arc<Self>,
        key: IdempotencyKey,
        cause: String,
    ) -> Result<()> {
        self.tasks
            .change_tasks(move |queue| Ok(tool_sessions::request_stop(queue.db, key, &cause)?))
            .await
    }

    /// Requests the stop of a tool session whose TTL has passed. A runner's run is released to the
    /// queue.
    pub async fn expire_tool_session(self: &Arc<Self>, key: IdempotencyKey) -> Result<()> {
        let expire = move |queue: &mut Queue<'_>| {
            let tool_session =
                tool_sessions::find_by_key(queue.db, key)?.filter(ToolSession::is_active);
            if let Some(ToolSession { task: Some(task), is_runner: true, session, .. }) =
                tool_session
            {
                let state = table::get_task(queue.db, task)?;
                let running_in = state.task.get_open_run().and_then(|run| run.session);
                let attempt_key = state.get_run_state().map(RunState::get_attempt_key);
                if attempt_key == Some(key) || (session.is_some() && running_in == session) {
                    release_claimed_run(queue, task)?;
                }
            }
            Ok(tool_sessions::request_stop(queue.db, key, "its ttl passed")?)
        };
        self.tasks.change_tasks(expire).await
    }

    /// Stops a tool session and its descendants. Returns when none of their processes is left.
    pub(crate) fn stop_tree(self: &Arc<Self>, key: IdempotencyKey) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            // After this commit it gets no more children, and no session if it has none yet.
            let Some(tool_session) =
                self.tasks.change_tasks(move |queue| revoke_claims(queue, key)).await?
            else {
                return Ok(());
            };
            if let Some(session) = tool_session.session {
                let children =
                    self.runtime.store.read(|db| tool_sessions::list_children(db, session))?;
                let descendants =
                    try_join_all(children.iter().map(|child| self.stop_tree(child.key)));
                try_join(descendants, self.sessions.stop_single_session(session)).await?;
                self.runtime.environments.remove(EnvironmentOwner::Delegation(session));
            }
            let workspace =
                tool_session.lineage.is_coordinator().then(|| tool_session.workspace.clone());
            self.tasks.change_tasks(move |queue| mark_stopped(queue, &tool_session)).await?;
            workspace.inspect(|workspace| self.enqueue_workspace(workspace));
            Ok(())
        })
    }
}

/// Revokes the tools, runs and child tasks of a tool session, and returns its updated row.
fn revoke_claims(queue: &mut Queue<'_>, key: IdempotencyKey) -> Result<Option<ToolSession>, Abort> {
    tool_sessions::request_stop(queue.db, key, "it was stopped")?;
    let tool_session = tool_sessions::find_by_key(queue.db, key)?;
    if let Some(session) = tool_session.as_ref().and_then(|tool_session| tool_session.session) {
        queue.release_all(&Credential::Session(session))?;
        release_child_tasks(queue, session)?;
    }
    Ok(tool_session)
}

/// Releases the unassigned tasks that `owner` claimed, and cancels its child tasks that have no
/// parent task. Subtasks stay with the run of their parent task.
fn release_child_tasks(queue: &mut Queue<'_>, owner: SessionId) -> Result<(), Abort> {
    for child in child_tasks::list_by_owner(queue.db, owner)? {
        if child.is_claimed_unassigned {
            release_claimed_run(queue, child.task)?;
        } else if child.is_live && child.parent.is_none() {
            queue.update_task(child.task, TaskState::cancel)?;
        }
    }
    Ok(())
}

fn mark_stopped(queue: &mut Queue<'_>, tool_session: &ToolSession) -> Result<(), Abort> {
    if !tool_sessions::mark_ended(queue.db, tool_session.key)? {
        return Ok(());
    }
    if let Some(session) = tool_session.session {
        outbox::discard_all(queue.db, session)?;
        tool_session
            .task
            .filter(|_| !tool_session.is_runner)
            .map_or(Ok(()), |task| queue.charge_session_usage(task, session))?;
    }
    if tool_session.lineage.is_coordinator() {
        coordinator::handle_coordinator_stopped(queue, tool_session)
    } else {
        Ok(())
    }
}

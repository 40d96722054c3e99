//! The session that the daemon opens for a child task. It is a child of the task's owner.

use std::sync::Arc;

use midwatch_api::ops::SessionOptions;
use midwatch_api::permission::Permissions;
use midwatch_api::task::{Task, TaskRunId};
use midwatch_api::{Code, IdempotencyKey, Result, SessionId, clock};
use midwatch_runtime::tools::ToolAudience;
use midwatch_store::{Abort, Connection};
use midwatch_tasks::{Credential, Queue, release_claimed_run, table};

use super::child_tasks;
use super::tool_sessions::{self, ToolSession};
use crate::child::{self, ChildRequest};
use crate::service::CoordinatorService;

impl CoordinatorService {
    /// Returns whether `task` is a subtask that must wait until the run of its parent task is
    /// claimed.
    pub(crate) fn is_orphaned(&self, task: &Task) -> Result<bool> {
        Ok(task.spec.parent.is_some() && self.runtime.store.query(|db| is_orphaned(db, task))?)
    }

    /// Returns whether `session` may execute the next run of `task`. The session's parent must
    /// still be the task's owner.
    pub(crate) fn can_reuse_session(&self, session: SessionId, task: &Task) -> Result<bool> {
        self.runtime.store.read(|db| {
            let owner = child_tasks::find_by_task(db, task.id)?.and_then(|child| child.owner);
            let tool_session = tool_sessions::find_by_session(db, session)?;
            Ok(tool_session.map_or(owner.is_none(), |tool_session| {
                tool_session.is_active() && tool_session.lineage.parent == owner
            }))
        })
    }

    /// Registers the session that `key` will open for `run` as a child of the task's owner, if
    /// there is one. For a claimed unassigned task, it also restricts `options` to the owner's
    /// rights.
    pub(crate) async fn register_runner(
        self: &Arc<Self>,
        run: TaskRunId,
        key: IdempotencyKey,
        options: &mut SessionOptions,
    ) -> Result<()> {
        let Some(child) = self.runtime.store.read(|db| child_tasks::find_by_task(db, run.task))?
        else {
            return Ok(());
        };
        if !self.tasks.change_tasks(move |queue| reserve_runner(queue, run, key)).await? {
            let message =
                format!("cannot start subtask {}: its parent task has no claimed run", run.task);
            return Err(Code::NotClaimed.with_message(message));
        }
        if let Some(owner) = child.owner.filter(|_| child.is_claimed_unassigned) {
            let state = self.sessions.get_or_spawn_supervisor(owner)?.reconcile(None).await?;
            let (owner, level) = (&state.spec, state.spec.permissions);
            options.permissions =
                Some(options.permissions.map_or(level, |requested| requested.min(level)));
            let approves_all = level >= Permissions::Auto;
            options.allow.retain(|pattern| approves_all || owner.allow.contains(pattern));
            options.script.clone_from(&owner.script);
        }
        Ok(())
    }
}

fn is_orphaned(db: &Connection, task: &Task) -> Result<bool, Abort> {
    let child = child_tasks::find_by_task(db, task.id)?.filter(|child| child.owner.is_none());
    let parent = child.and_then(|child| child.parent).map(|parent| table::find_status(db, parent));
    Ok(parent.transpose()?.flatten().is_some_and(|status| !status.has_ended()))
}

/// Reserves the runner's row if the task has an owner. Returns whether `run` may continue.
fn reserve_runner(
    queue: &mut Queue<'_>,
    run: TaskRunId,
    key: IdempotencyKey,
) -> Result<bool, Abort> {
    let state = table::get_task(queue.db, run.task)?;
    state.authorize(run, &Credential::Daemon)?;
    if is_orphaned(queue.db, &state.task)? {
        return release_claimed_run(queue, run.task).map(|()| false);
    }
    let Some(owner) = child_tasks::find_by_task(queue.db, run.task)?.and_then(|child| child.owner)
    else {
        return Ok(true);
    };
    // A task that is reopened after its owner has ended belongs to the user.
    let Some(parent) = tool_sessions::find_by_session(queue.db, owner)?
        .filter(|tool_session| tool_session.status != tool_sessions::ToolSessionStatus::Ended)
    else {
        return Ok(true);
    };
    let child_request = ChildRequest {
        role: None,
        ttl: parent.lineage.budget.ttl,
        tools: ToolAudience::Child.list_tool_names(),
    };
    let lineage =
        child::derive_child_lineage((owner, &parent.lineage), child_request, clock::now())?;
    let tool_session = ToolSession::new(key, parent.workspace, lineage, Some(run.task));
    tool_sessions::reserve_session(queue.db, &ToolSession { is_runner: true, ..tool_session })?;
    Ok(true)
}

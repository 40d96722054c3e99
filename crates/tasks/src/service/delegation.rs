//! What the task service needs from the service that coordinates tasks.

use std::path::Path;

use async_trait::async_trait;
use midwatch_api::ops::SessionOptions;
use midwatch_api::task::{Task, TaskRunId};
use midwatch_api::{IdempotencyKey, Result, SessionId, TaskId};
use midwatch_config::Config;
use midwatch_runtime::PostCommit;
use midwatch_store::{Abort, Connection, rusqlite};

use crate::Queue;
use crate::scheduler::WaitReason;

/// A task whose result is merged into its parent's branch.
pub struct Subtask {
    /// The subtask's id.
    pub task: TaskId,
    /// Whether the subtask has not ended.
    pub is_live: bool,
}

/// The service that lets sessions claim tasks and split them into subtasks.
#[async_trait]
pub trait Delegation: Send + Sync {
    /// Handles the changes in `queue` within their transaction. It may add further changes.
    fn apply_task_changes(&self, queue: &mut Queue<'_>) -> Result<PostCommit, Abort>;

    /// Returns why the dispatcher must leave `task` to a session, or `None` if it may start `task`.
    fn find_deferral(&self, config: &Config, task: &Task) -> Result<Option<WaitReason>>;

    /// Signals that a task of `workspace` waits for a coordinator.
    fn request_coordinator(&self, workspace: &Path);

    /// Returns the subtasks of `parent`, oldest first.
    fn list_subtasks(&self, db: &Connection, parent: TaskId) -> rusqlite::Result<Vec<Subtask>>;

    /// Returns the active sessions that were spawned for `task`.
    fn list_child_sessions(&self, task: TaskId) -> Result<Vec<SessionId>>;

    /// Returns whether `session`, which worked on `task` before, may execute the task's next run.
    fn can_reuse_session(&self, session: SessionId, task: &Task) -> Result<bool>;

    /// Registers the session that `key` will open for `run` as a child of the task's owner, if the
    /// task has one, and restricts `options` to that owner's permissions.
    async fn register_runner(
        &self,
        run: TaskRunId,
        key: IdempotencyKey,
        options: &mut SessionOptions,
    ) -> Result<()>;
}

//! A task's history. Each event is stored in the transaction that makes its change.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Blocker, Claimant, PullRequest, RunStage, SavedWork, TaskRunId};
use crate::schema::DateTime;
use crate::session::ProviderBackoff;
use crate::usage::UsageTotals;
use crate::{CommitId, Error, Seq, SessionId, TaskId};

/// One entry of a task's history.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskRecord {
    /// The event's sequence number in its log, starting at 1.
    pub seq: Seq,
    /// When the event was recorded.
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
    #[serde(flatten)]
    pub event: TaskEvent,
}

/// A change to a task or to one of its runs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub enum TaskEvent {
    /// The task was added.
    #[serde(rename = "task.added")]
    Added,
    /// The blocker `gate` now prevents the task from starting.
    #[serde(rename = "task.gated")]
    BlockerAdded {
        #[serde(rename = "gate")]
        blocker: Blocker,
    },
    /// The blocker `gate` was cleared.
    #[serde(rename = "task.ungated")]
    BlockerCleared {
        #[serde(rename = "gate")]
        blocker: Blocker,
    },
    /// The dependency `task` was completed.
    #[serde(rename = "task.dependency_completed")]
    DependencyCompleted { task: TaskId },
    /// The dependency `task` was reopened.
    #[serde(rename = "task.dependency_reopened")]
    DependencyReopened { task: TaskId },
    /// The dependency `task` was canceled, or failed and was dismissed.
    #[serde(rename = "task.dependency_abandoned")]
    DependencyAbandoned { task: TaskId },
    /// The task was retried or, if `instruction` is set, received a follow-up instruction.
    #[serde(rename = "task.reopened")]
    Reopened { instruction: Option<String> },
    /// The settings `fields` of the task were changed.
    #[serde(rename = "task.edited")]
    Edited { fields: Vec<String> },
    /// This usage was added to the task's totals.
    #[serde(rename = "task.spent")]
    UsageRecorded(UsageTotals),
    /// The task was completed.
    #[serde(rename = "task.completed")]
    Completed,
    /// The task failed.
    #[serde(rename = "task.failed")]
    Failed,
    /// The task was canceled.
    #[serde(rename = "task.canceled")]
    Canceled,
    /// The task's worktree was created or rebased or, if `start` is `null`, removed.
    #[serde(rename = "task.worktree")]
    Worktree { start: Option<CommitId> },
    /// Files of the task's worktree were backed up before a reset or a removal.
    #[serde(rename = "task.saved")]
    Saved(SavedWork),
    /// The task's repository was found at a new path.
    #[serde(rename = "task.relocated")]
    Relocated { workspace: std::path::PathBuf },
    /// The user changed these variables of the task's environment.
    #[serde(rename = "task.environment_changed")]
    EnvironmentChanged { variables: Vec<String> },
    /// The user accepted the result without merging it.
    #[serde(rename = "task.accepted")]
    Accepted,
    /// The state of the task's pull request changed.
    #[serde(rename = "task.published")]
    Published(PullRequest),
    /// The result was merged into the branch `into`.
    #[serde(rename = "task.merged")]
    Merged { into: String, commit: CommitId },

    /// A run was queued.
    #[serde(rename = "run.queued")]
    RunQueued { run: TaskRunId },
    /// The claimant `by` acquired the run's lease.
    #[serde(rename = "run.claimed")]
    RunClaimed { run: TaskRunId, by: Claimant },
    /// The run's executor is starting.
    #[serde(rename = "run.starting")]
    RunStarting { run: TaskRunId },
    /// The work has begun, in `session` if a session executes the run.
    #[serde(rename = "run.running")]
    RunRunning { run: TaskRunId, session: Option<SessionId> },
    /// The run entered `stage`.
    #[serde(rename = "run.stage")]
    RunStage { run: TaskRunId, stage: RunStage },
    /// The submitted work was rejected. `output` is the tail of the check's output.
    #[serde(rename = "run.rejected")]
    RunRejected { run: TaskRunId, error: Error, output: Option<String> },
    /// The run's pending requests or provider backoff changed. If both are empty, the run has
    /// resumed.
    #[serde(rename = "run.waiting")]
    RunWaiting {
        run: TaskRunId,
        #[serde(rename = "asks")]
        pending_requests: Vec<String>,
        #[serde(rename = "hold")]
        backoff: Option<ProviderBackoff>,
    },
    /// The run's lease was extended.
    #[serde(rename = "run.renewed")]
    RunRenewed { run: TaskRunId },
    /// The run was returned to the queue.
    #[serde(rename = "run.released")]
    RunReleased { run: TaskRunId },
    /// The run's lease expired.
    #[serde(rename = "run.expired")]
    RunExpired { run: TaskRunId },
    /// The run cannot continue without the user.
    #[serde(rename = "run.needs_attention")]
    RunNeedsAttention { run: TaskRunId, error: Error },
    /// The run is completed. `commit` is the commit that `check`, if there is one, passed on.
    #[serde(rename = "run.completed")]
    RunCompleted { run: TaskRunId, commit: Option<CommitId>, check: Option<String> },
    /// The run failed with `error`.
    #[serde(rename = "run.failed")]
    RunFailed { run: TaskRunId, error: Error },
    /// The run was canceled.
    #[serde(rename = "run.canceled")]
    RunCanceled { run: TaskRunId },
}

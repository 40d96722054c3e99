//! The coordinator: the decision to start one, its tools for tasks and runs, and the task tree.

use std::path::PathBuf;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::channel::{ChannelId, ChannelMessage};
use crate::ops::operations;
use crate::permission::Permissions;
use crate::schema::DateTime;
use crate::session::SessionStatus;
use crate::string_enum::string_enum;
use crate::task::{Task, TaskResult, TaskRunId, TaskStatus};
use crate::usage::UsageTotals;
use crate::{IdempotencyKey, SessionId, TaskId};

operations! {
    "task.delegate": Delegate => TaskSummary, Granted;
    "task.tree": ShowTree => TaskTree, Granted;
    "run.claim": ClaimRun => Option<ClaimedRun>, Granted;
    "run.renew": RenewOwnRun => TaskSummary, Granted;
    "run.complete": CompleteOwnRun => TaskSummary, Granted;
    "run.fail": FailOwnRun => TaskSummary, Granted;
    "run.release": ReleaseOwnRun => TaskSummary, Granted;
}

string_enum! {
    /// The event that caused the decision on whether to start a coordinator for a run.
    pub enum Trigger {
        TaskRunEnqueued,
        Recovery,
        CoordinatorStopped,
    }
}

string_enum! {
    /// The outcome of a coordinator decision. The conditions are evaluated in this order.
    pub enum DecisionReason {
        Disabled,
        TaskRunMismatch,
        GlobalScope,
        MissingWorkspace,
        NonExecutableRun,
        MissingCoordinationChannel,
        Bootstrap,
        ExistingCoordinator,
        Denied,
        Failed,
    }
}

/// The workspace, task, run, workflow and channel that a decision or a session applies to.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Scope {
    /// The workspace's root directory.
    pub workspace: Option<PathBuf>,
    /// The task's id.
    pub task: Option<TaskId>,
    /// The run's id.
    pub run: Option<TaskRunId>,
    /// The workflow that the run belongs to, if any.
    pub workflow: Option<String>,
    /// The channel's id.
    pub channel: Option<ChannelId>,
}

/// The record of whether a coordinator was started for a run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CoordinatorDecision {
    /// The event that caused the decision.
    pub trigger: Trigger,
    /// The outcome of the decision.
    pub reason: DecisionReason,
    #[serde(flatten)]
    pub scope: Scope,
    /// The coordinator session that was started or already existed.
    pub coordinator: Option<SessionId>,
    /// Why the start was denied or failed.
    pub detail: Option<String>,
    /// When the event was recorded.
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
}

/// The fields of a task that a delegating session needs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskSummary {
    /// The task's id.
    pub task: TaskId,
    /// The task's one-line summary.
    pub title: String,
    /// The parent task, if this is a subtask.
    pub parent: Option<TaskId>,
    /// The task's status.
    pub status: TaskStatus,
    /// Why the task is not progressing, or how it ended.
    pub reason: Option<String>,
    /// The task's newest run.
    pub run: Option<TaskRunId>,
    /// The result of the last completed run, if any.
    pub result: Option<TaskResult>,
    /// The branch that the result was merged into, if any.
    pub merged_into: Option<String>,
    /// The total turns, tokens and cost.
    pub spent: UsageTotals,
}

impl From<Task> for TaskSummary {
    fn from(task: Task) -> Self {
        let Task { id, spec, status, reason, runs, result, merged_into, spent, .. } = task;
        let (title, parent, run) = (spec.title, spec.parent, runs.last().map(|run| run.id));
        Self { task: id, title, parent, status, reason, run, result, merged_into, spent }
    }
}

/// Returns the status of a task and its child tasks, with the sessions that worked on each, their
/// usage and their channel messages.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ShowTree {
    /// The task's id.
    pub task: TaskId,
}

/// A task with its descendants, sessions, messages and coordinator decisions.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TaskTree {
    /// The task and its first 200 descendants, each after its parent.
    pub tasks: Vec<TaskSummary>,
    /// The sessions that worked on these tasks.
    pub sessions: Vec<Contribution>,
    /// The last 50 channel messages, oldest first.
    pub messages: Vec<ChannelMessage>,
    /// The last 50 coordinator decisions about the root task, oldest first.
    pub decisions: Vec<CoordinatorDecision>,
}

/// One session's work on one task.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Contribution {
    /// The task's id.
    pub task: TaskId,
    /// The session's id.
    pub session: SessionId,
    /// The agent's name.
    pub agent: String,
    /// The session's role, if it has tools.
    pub role: Option<String>,
    /// The session that started this session.
    pub parent: Option<SessionId>,
    /// The session's lifecycle status.
    #[serde(rename = "presence")]
    pub status: SessionStatus,
    /// The total turns, tokens and cost.
    pub spent: UsageTotals,
}

/// Delegates work to a worker agent, as a child task with its own git worktree. Returns
/// immediately; you are prompted when the task has ended. The result of a coordinator's child task
/// is merged into the branch of the parent run.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Delegate {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
    /// A one-line summary of the work.
    pub title: String,
    /// Everything that the worker needs to know: it sees neither your conversation nor the parent
    /// task.
    #[serde(default)]
    pub description: String,
    /// The parent run. Required only if you have claimed several runs.
    pub run: Option<TaskRunId>,
    /// Ids of your child tasks whose results this task needs. It starts when they are completed.
    #[serde(default)]
    pub after: Vec<TaskId>,
    /// A check command for this child task only. Your permissions must allow the command.
    pub verify: Option<String>,
    /// The agent. By default, the parent run's agent, or your own.
    pub agent: Option<String>,
    /// The permission level. The default and the maximum are the parent run's level, or your own.
    pub permissions: Option<Permissions>,
}

/// Claims the next run that is queued for you and returns its task, or `null` if there is none. A
/// coordinator becomes the run's lease owner. For any other session, a child session starts on the
/// run, and you are prompted when it ends.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClaimRun {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
}

/// A run that the calling session has claimed.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClaimedRun {
    /// The run's id.
    pub run: TaskRunId,
    /// The task's id.
    pub task: TaskId,
    /// The complete instructions for the run.
    pub prompt: String,
    /// The child tasks that the task already has.
    pub children: Vec<TaskSummary>,
}

/// Confirms that you still own a run's lease. Midwatch renews your leases until your session stops.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RenewOwnRun {
    /// The run's id.
    pub run: TaskRunId,
}

/// Runs the task's check on the merged results of its child tasks, and completes the run if the
/// check passes. If it fails, you get its output and keep the lease. If it takes long, you are
/// prompted when it ends.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CompleteOwnRun {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
    /// The run's id.
    pub run: TaskRunId,
    /// A summary of the work, for the user.
    #[serde(default)]
    pub summary: String,
}

/// Marks a run as failed, and stops its children. If the task has attempts left, another run is
/// queued.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FailOwnRun {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
    /// The run's id.
    pub run: TaskRunId,
    /// Why the run failed, for the user and the next run.
    pub reason: String,
}

/// Returns a run to the queue without using an attempt. Its children wait until it is claimed
/// again.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReleaseOwnRun {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
    /// The run's id.
    pub run: TaskRunId,
}

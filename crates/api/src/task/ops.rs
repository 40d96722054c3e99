//! The operations on tasks and their runs.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Priority, Task, TaskRecord, TaskRunId, TaskSnapshot, TaskStatus};
use crate::ops::{Environment, SessionOptions, TurnOptions, operations};
use crate::page::{PageRequest, paged};
use crate::permission::Permissions;
use crate::schema::DateTime;
use crate::string_enum::string_enum;
use crate::{HumanDuration, IdempotencyKey, Seq, TaskId};

operations! {
    "task.add": AddTask => AddedTask, Operator;
    "task.import": ImportTasks => ImportedTasks, Operator;
    "task.list": ListTasks => Vec<Task>, Operator;
    "task.show": ShowTask => Task, Operator;
    "task.status": GetTaskStatus => TaskSnapshot, Operator;
    "task.log": ReadTaskLog => TaskRecord, Operator;
    "task.steer": ControlTask => Task, Operator;
    "task.edit": EditTask => EditedTask, Operator;
    "task.send": SendToTask => Task, Operator;
    "task.next": ClaimNext => Option<Claim>, Operator;
    "task.renew": RenewRun => Task, Operator;
    "task.complete": CompleteRun => Task, Operator;
    "task.fail": FailRun => Task, Operator;
    "task.release": ReleaseRun => Task, Operator;
}

/// The options of a new task. Omitted options come from the config.
#[derive(Debug, Default, Clone, Serialize, Deserialize, JsonSchema)]
#[expect(clippy::struct_excessive_bools, reason = "the options are independent")]
#[serde(default)]
pub struct NewTask {
    /// A one-line summary of the work.
    pub title: String,
    /// The details of the work.
    pub description: String,
    /// A directory in the task's workspace. If omitted, the task is global.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
    /// An idempotency key. If the workspace has a task with this key, that task is returned and
    /// none is added.
    pub key: Option<String>,
    /// `agent` may be a comma-separated list, in which each agent is a fallback for those before
    /// it.
    #[serde(flatten)]
    pub options: SessionOptions,
    #[serde(flatten)]
    pub rules: TurnOptions,
    /// The directory of a workflow that executes the task instead of an agent.
    pub workflow: Option<PathBuf>,
    /// Whether the task waits to be claimed.
    pub unassigned: bool,
    /// The scheduling priority. Runs with a higher priority are claimed first.
    pub priority: Priority,
    /// The parent task, if this is a subtask.
    pub parent: Option<TaskId>,
    /// The task's dependencies: ids, or the names of earlier tasks of the same import.
    pub after: Vec<String>,
    /// The maximum number of failed runs. By default, 3.
    pub max_attempts: Option<u32>,
    /// Whether the task is blocked until the user starts it.
    pub draft: bool,
    /// Whether the task is blocked until the user approves it.
    pub needs_approval: bool,
    /// The git revision that the task's worktree starts from.
    pub base: Option<String>,
    /// The agent that reviews the verified commit. By default, the workspace's `reviewer`.
    pub reviewer: Option<String>,
    /// Whether a result without changes completes the task.
    pub allow_empty: bool,
    /// Whether to push the result, and open a draft pull request.
    pub pr: bool,
    /// The URL of the issue that the pull request closes.
    pub issue: Option<String>,
    /// No turn starts after this time.
    #[schemars(with = "Option<DateTime>")]
    pub stop_at: Option<Timestamp>,
    /// Arbitrary key-value pairs for the caller's own use.
    pub metadata: BTreeMap<String, String>,
}

/// Adds a task. Its first run is queued as soon as it is ready.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct AddTask {
    #[serde(flatten)]
    pub task: NewTask,
    /// The environment variables of the task's agent and commands. By default, those of the user's
    /// login shell.
    #[serde(default)]
    pub environment: Environment,
}

/// The task that was added, or that already had the key.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AddedTask {
    /// The current state of the task.
    pub task: Task,
    /// False if a task with the same key already existed.
    pub is_new: bool,
    /// Problems that did not prevent the request from succeeding.
    pub warnings: Vec<String>,
}

/// Adds all of these tasks or none. Each may depend on earlier tasks in the list.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ImportTasks {
    /// The tasks to add, each after its dependencies.
    pub tasks: Vec<NewTask>,
    /// Whether to return the tasks without adding them.
    #[serde(default)]
    pub dry_run: bool,
    /// The environment variables for the commands that this request causes to run.
    #[serde(default)]
    pub environment: Environment,
}

/// The tasks of an import.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ImportedTasks {
    /// The result for each task of the request.
    pub tasks: Vec<AddedTask>,
    /// Problems that did not prevent the request from succeeding.
    pub warnings: Vec<String>,
}

/// Lists tasks, newest first.
#[derive(Debug, Default, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListTasks {
    /// List only the tasks of the workspace that contains this directory.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
    /// List only the entries with this `status`.
    pub status: Option<TaskStatus>,
    /// List only the entries with this `parent`.
    pub parent: Option<TaskId>,
    /// List only the tasks that retain this in their repository.
    #[serde(rename = "keeps")]
    pub retains: Option<RetainedWork>,
    #[serde(flatten)]
    pub page: PageRequest<TaskId>,
}

paged! {
    ListTasks => Task, TaskId, |task| task.id;
}

string_enum! {
    /// What a task retains in its repository.
    pub enum RetainedWork {
        /// Completed work that is not merged.
        Unmerged,
        Worktree,
    }
}

/// Returns a task with its runs, its result and the reason why it is not progressing.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ShowTask {
    /// The task's id.
    pub task: TaskId,
}

/// Returns a task's status, in the format that sessions and workflow runs share.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetTaskStatus {
    /// The task's id.
    pub task: TaskId,
}

/// Streams a task's events, one per line.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReadTaskLog {
    /// The task's id.
    pub task: TaskId,
    /// Return only events whose sequence number is greater than this.
    #[serde(default)]
    pub after: Seq,
    /// Whether to keep streaming new events at the end of the log.
    #[serde(default)]
    pub follow: bool,
}

/// Starts, approves, pauses, retries or cancels a task. If that cancels a turn, it replies when the
/// turn has ended.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ControlTask {
    /// The task's id.
    pub task: TaskId,
    /// The action to apply.
    pub action: TaskAction,
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: Option<IdempotencyKey>,
    /// The environment variables for the commands that this request causes to run.
    #[serde(default)]
    pub environment: Environment,
}

/// An action that changes a task's status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TaskAction {
    /// Clears every blocker except `approval`, on the task and its descendants.
    Start,
    /// Grants the approval that the task needs, or accepts its result, even one that has findings or
    /// no changes.
    Approve,
    /// Pauses the task and its descendants, and cancels their turns without using an attempt.
    Pause,
    /// Resets the attempts of a task that failed, was canceled, needs attention or is stale.
    Retry,
    /// Cancels the task and its descendants. Their worktrees are kept.
    Cancel,
}

/// Changes the settings of a task that is open or has failed. A run in progress starts again with
/// them, in the same worktree and without using an attempt.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct EditTask {
    /// The task's id.
    pub task: TaskId,
    #[serde(flatten)]
    pub edit: TaskEdit,
    /// The environment variables in which the task's agent is looked up.
    #[serde(default)]
    pub environment: Environment,
}

/// New values for a task's settings. Omitted settings keep their values.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TaskEdit {
    /// A one-line summary of the work.
    pub title: Option<String>,
    /// The details of the work.
    pub description: Option<String>,
    /// An agent, or a comma-separated list of fallbacks. Another agent resets `model` and `script`.
    pub agent: Option<String>,
    /// The model, as the agent names it.
    pub model: Option<String>,
    /// The script that the `scripted` provider executes.
    pub script: Option<PathBuf>,
    /// The permission level.
    pub permissions: Option<Permissions>,
    /// Patterns of commands that need no approval. They replace the task's patterns.
    pub allow: Option<Vec<String>>,
    /// The check.
    pub verify: Option<String>,
    /// Whether to remove the check.
    pub no_verify: bool,
    /// The maximum number of attempts to pass the check in one run.
    pub attempts: Option<u32>,
    /// The time limit of a turn.
    pub timeout: Option<HumanDuration>,
    /// The scheduling priority.
    pub priority: Option<Priority>,
    /// The maximum number of failed runs.
    pub max_attempts: Option<u32>,
}

/// A task after an edit.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct EditedTask {
    /// The current state of the task.
    pub task: Task,
    /// Problems that did not prevent the request from succeeding.
    pub warnings: Vec<String>,
}

/// Sends a follow-up instruction to a task, even one that has ended. It continues in the same
/// conversation and worktree.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SendToTask {
    /// The task's id.
    pub task: TaskId,
    /// The follow-up instruction.
    pub text: String,
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: Option<IdempotencyKey>,
    /// The environment variables for the commands that this request causes to run.
    #[serde(default)]
    pub environment: Environment,
}

/// Claims the queued run of an unassigned task, by highest priority and then by age, if there is
/// one.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ClaimNext {
    /// Claim only from global tasks and the tasks of the workspace that contains this directory.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
    /// The lease duration: 5 minutes by default, and at most 24 hours.
    pub lease: Option<HumanDuration>,
    /// The idempotency key: a request that is repeated with the same key returns the same claim.
    pub key: Option<IdempotencyKey>,
}

/// A claimed run, with its lease token and instructions.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Claim {
    /// The run's id.
    pub run_id: TaskRunId,
    /// The task's id.
    pub task_id: TaskId,
    /// The token that authorizes requests on the run's lease.
    pub token: String,
    /// When the lease expires, unless it is renewed.
    #[schemars(with = "Option<DateTime>")]
    pub lease_until: Option<Timestamp>,
    /// The working directory, or `null` for a global task.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
    /// The task's one-line summary.
    pub title: String,
    /// The complete instructions, including why the last attempt failed.
    pub prompt: String,
}

/// A run, and the token that proves ownership of its lease.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct LeaseRef {
    /// The run's id.
    pub run: TaskRunId,
    /// The token that authorizes requests on the run's lease.
    pub token: String,
    /// The idempotency key: a request that is repeated with the same key succeeds and has no
    /// further effect.
    pub key: Option<IdempotencyKey>,
}

/// Extends a lease.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RenewRun {
    #[serde(flatten)]
    pub lease_ref: LeaseRef,
    /// The new lease duration. By default, the previous duration.
    pub lease: Option<HumanDuration>,
}

/// Runs the task's check, commits the work and completes the run. If the check fails, the caller
/// keeps the lease.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CompleteRun {
    #[serde(flatten)]
    pub lease_ref: LeaseRef,
    /// A summary of the work, for the user.
    #[serde(default)]
    pub summary: String,
}

/// Marks a run as failed. If attempts are left, another run is queued, and its prompt includes
/// `reason`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FailRun {
    #[serde(flatten)]
    pub lease_ref: LeaseRef,
    /// Why the run failed, for the user and the next run.
    #[serde(default)]
    pub reason: String,
}

/// Returns a run to the queue without using an attempt.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReleaseRun {
    #[serde(flatten)]
    pub lease_ref: LeaseRef,
}

//! Tasks, which describe work to do, and their runs, each of which is one attempt at a task.

mod event;
pub mod ops;
pub mod results;
mod run;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::event::{TaskEvent, TaskRecord};
pub use self::run::{Claimant, RunStage, RunStatus, TaskRun, TaskRunId};
pub use self::work::{Base, BaseComparison, PullRequest, SavedWork, TaskResult, Worktree};
use crate::evidence::Finding;
use crate::inbox::Choice;
use crate::ops::{EnvironmentId, SessionOptions, TurnOptions};
use crate::schema::DateTime;
use crate::session::RunKind;
use crate::status::{Outcome, Phase, Progress, RawStatus};
use crate::string_enum::string_enum;
use crate::usage::UsageTotals;
use crate::{Code, Seq, SessionId, TaskId};

/// The current state of a task.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Task {
    /// The task's id.
    pub id: TaskId,
    /// The task's status.
    pub status: TaskStatus,
    /// Why the task is not progressing, or how it ended.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub spec: TaskSpec,
    /// The blockers that the user must clear before a run starts.
    #[serde(rename = "gates")]
    pub blockers: BTreeSet<Blocker>,
    /// The dependencies that are not yet completed.
    pub waiting_for: BTreeSet<TaskId>,
    /// The dependencies that were canceled, or failed and were dismissed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[serde(rename = "stranded_by")]
    pub failed_dependencies: BTreeSet<TaskId>,
    /// The secret variables that the task has lost in a reboot, while it waits for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_variables: Vec<String>,
    /// The number of failed runs, which counts against `max_attempts`.
    #[serde(rename = "failures")]
    pub failure_count: u32,
    /// The follow-up instructions that were sent to the task and are not yet done.
    pub instructions: Vec<String>,
    /// The task's runs, oldest first. Only the last can be unfinished.
    pub runs: Vec<TaskRun>,
    /// The session that the task's next run continues.
    pub session: Option<SessionId>,
    /// The task's git worktree, if it currently has one.
    pub worktree: Option<Worktree>,
    /// The result of the last completed run, if any.
    pub result: Option<TaskResult>,
    /// The executor's description of the whole change, across attempts and follow-ups. It is not
    /// verified.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub account: String,
    /// Whether a dependency has been reopened since this task started.
    pub stale: bool,
    /// The backups that were made of the worktree before a reset or a removal, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub saved: Vec<SavedWork>,
    /// Whether the user has accepted the result without merging it.
    pub accepted: bool,
    /// The state of the task's pull request, if it has one.
    pub pull_request: Option<PullRequest>,
    /// Whether the task is completed, and its pull request has yet to be opened or updated.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_publishing: bool,
    /// The branch that the result was merged into.
    pub merged_into: Option<String>,
    /// The total turns, tokens and cost.
    pub spent: UsageTotals,
    /// The factor by which the task's budget is multiplied.
    #[serde(rename = "allowances")]
    pub budget_multiplier: u32,
    /// When the task was added.
    #[schemars(with = "DateTime")]
    pub added_at: Timestamp,
    /// The sequence number of the last event that this state reflects.
    pub seq: Seq,
}

/// The settings of a task, which only an edit or a retry changes.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskSpec {
    /// The task's one-line summary.
    pub title: String,
    /// The details of the work.
    pub description: String,
    /// The name that the user chose, if any.
    pub name: Option<String>,
    /// The idempotency key with which the task was added.
    pub key: Option<String>,
    /// The task's workspace, or `null` for a global task.
    pub workspace: Option<PathBuf>,
    /// The starting point of the task's worktree, or `null` outside a git repository.
    pub base: Option<Base>,
    /// The agent or workflow that executes the task.
    pub assignee: Assignee,
    /// The scheduling priority. Runs with a higher priority are claimed first.
    pub priority: Priority,
    /// The parent task, if this is a subtask.
    pub parent: Option<TaskId>,
    /// The task's dependencies.
    pub after: Vec<TaskId>,
    /// The maximum number of failed runs.
    pub max_attempts: u32,
    /// The options of the task's sessions. `agent` is set only for a workflow's task.
    pub options: SessionOptions,
    /// The rules of the task's turns, with the workspace's default check applied.
    pub rules: TurnOptions,
    /// Whether the check is the workspace's default, which a retry reads from the config again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_default_check: bool,
    /// The agent that reviews the verified commit, if any.
    pub reviewer: Option<String>,
    /// Whether a result without changes completes the task.
    pub allow_empty: bool,
    /// Whether to open a pull request when the task is completed.
    pub pr: bool,
    /// The URL of the issue that the pull request closes.
    pub issue: Option<String>,
    /// No turn starts after this time.
    #[schemars(with = "Option<DateTime>")]
    pub stop_at: Option<Timestamp>,
    /// The task's stored environment. Without one, it gets that of the user's login shell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment_id: Option<EnvironmentId>,
    /// Arbitrary key-value pairs for the caller's own use.
    pub metadata: BTreeMap<String, String>,
}

impl TaskSpec {
    /// Returns whether the task's stop time forbids a turn that starts at `time`.
    pub fn is_stopped_at(&self, time: Timestamp) -> bool {
        self.stop_at.is_some_and(|stop_time| stop_time <= time)
    }
}

/// The agent or workflow that a task is assigned to.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Assignee {
    /// The task waits to be claimed.
    #[default]
    Unassigned,
    /// No agent was specified, and this was the default agent when the task was added.
    Default(String),
    /// The first of these agents whose provider is not in backoff.
    Agents(Vec<String>),
    /// The directory of a workflow.
    Workflow(PathBuf),
}

impl Assignee {
    /// Returns the assigned agents in order of preference. It is empty for a workflow or an
    /// unassigned task.
    pub fn list_agents(&self) -> &[String] {
        match self {
            Self::Default(agent) => std::slice::from_ref(agent),
            Self::Agents(agents) => agents,
            Self::Unassigned | Self::Workflow(_) => &[],
        }
    }
}

#[derive(
    Debug,
    Default,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
/// The scheduling priority of a task.
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Priority {
    Low,
    #[default]
    Medium,
    High,
    Urgent,
}

string_enum! {
    /// The status of a task.
    pub enum TaskStatus {
        Draft,
        Blocked,
        Ready,
        InProgress,
        NeedsAttention,
        Completed,
        Failed,
        Canceled,
    }
}

impl TaskStatus {
    /// Whether the status is terminal.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Canceled)
    }
}

string_enum! {
    /// A condition that prevents a task from starting until the user clears it.
    pub enum Blocker {
        Draft,
        Approval,
        Paused,
        /// The task, or its task tree, has exhausted its budget.
        Budget,
        /// The task's `stop_at` time has passed.
        StopTime,
        /// Three consecutive tasks failed with the same error.
        Failures,
        /// The workspace's coordinator was lost too many times in a row.
        CoordinatorLost,
        /// A hook denied the start of the workspace's coordinator.
        CoordinatorDenied,
        /// The task's setup or check could not run on its base commit.
        Preflight,
        /// The task has lost secret variables of its environment.
        Environment,
    }
}

impl Blocker {
    /// Returns the text that is shown as the blocked task's `reason`.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Draft => "it is a draft",
            Self::Approval => "it needs approval",
            Self::Paused => "it is paused",
            Self::Budget => "its budget is spent",
            Self::StopTime => "no turn may start after its stop time",
            Self::Failures => "three tasks in a row failed with the same error",
            Self::CoordinatorLost => "the coordinator keeps failing",
            Self::CoordinatorDenied => "a `coordinator.pre_spawn` hook denied the coordinator",
            Self::Preflight => "its setup or check cannot run on its base",
            Self::Environment => "its environment lacks variables",
        }
    }
}

/// What the user must act on for a task to proceed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RequiredAction {
    Approval,
    /// The run changed no file.
    #[serde(rename = "empty")]
    EmptyResult,
    /// The run cannot continue.
    Attention,
    /// The agent has asked a question. Any text answers it.
    Question,
    /// The result has findings, and is not merged with others until the user accepts it.
    Findings,
    Failed,
    Budget,
    /// A dependency was canceled, or failed and was dismissed. The answer `retry` applies to that
    /// dependency.
    #[serde(rename = "stranded")]
    FailedDependency,
    /// The task is completed, but its pull request could not be opened or updated.
    PullRequest,
    /// The task has a blocker that other tasks of its workspace may share. One answer clears it for
    /// all of them.
    Batch(Blocker),
}

impl RequiredAction {
    /// Returns the valid answers to the inbox item. An empty list means that any text is valid.
    pub fn list_choices(self) -> &'static [Choice] {
        match self {
            Self::Approval => &[Choice::Allow, Choice::Deny],
            Self::Question => &[],
            Self::Findings => &[Choice::Accept, Choice::Dismiss],
            Self::EmptyResult => &[Choice::Accept, Choice::Retry, Choice::Cancel],
            Self::Attention | Self::FailedDependency => &[Choice::Retry, Choice::Cancel],
            Self::Failed | Self::PullRequest => &[Choice::Retry, Choice::Dismiss],
            Self::Budget => &[Choice::Start, Choice::Cancel],
            Self::Batch(Blocker::Preflight) => &[Choice::Retry, Choice::Start, Choice::Dismiss],
            Self::Batch(_) => &[Choice::Start, Choice::Dismiss],
        }
    }
}

/// A task with the status fields that `status` and `await` use.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskSnapshot {
    /// The run's id.
    pub id: TaskId,
    /// The kind of run.
    pub kind: RunKind,
    #[serde(flatten)]
    pub progress: Progress,
    /// The complete state of the task.
    pub task: Task,
    /// The sequence number of the last event that this snapshot reflects.
    pub seq: Seq,
}

impl From<Task> for TaskSnapshot {
    fn from(task: Task) -> Self {
        Self {
            id: task.id,
            kind: RunKind::Task,
            progress: task.get_progress(),
            seq: task.seq,
            task,
        }
    }
}

impl Task {
    /// Returns the unfinished run, if there is one.
    pub fn get_open_run(&self) -> Option<&TaskRun> {
        self.runs.last().filter(|run| !run.status.is_finished())
    }

    /// Whether the task is completed with changes that are not merged into any of the user's
    /// branches.
    pub fn is_unmerged(&self) -> bool {
        let has_changes = |result: &TaskResult| result.commit.is_some() && result.changes.count > 0;
        self.status == TaskStatus::Completed
            && self.merged_into.is_none()
            && self.result.as_ref().is_some_and(has_changes)
    }

    /// Returns the findings of an unmerged result that the user has not accepted.
    pub fn list_open_findings(&self) -> &[Finding] {
        let result = self.result.as_ref().filter(|_| self.is_unmerged() && !self.accepted);
        result.map_or(&[], |result| &result.evidence.findings)
    }

    /// Returns the description of the whole change or, if there is none, the result's summary.
    pub fn get_account(&self) -> &str {
        self.result
            .as_ref()
            .filter(|_| self.account.is_empty())
            .map_or(&self.account, |result| &result.summary)
    }

    /// Returns the task's id, followed by its name if it has one.
    pub fn format_label(&self) -> String {
        self.spec
            .name
            .as_ref()
            .map_or_else(|| self.id.to_string(), |name| format!("{} ({name})", self.id))
    }

    /// Returns the root of the checkout in which the task was added, or `None` outside a
    /// repository.
    pub fn get_checkout(&self) -> Option<&Path> {
        self.spec.base.as_ref()?.checkout.as_deref().or(self.spec.workspace.as_deref())
    }

    /// Returns what the user must act on for the task to proceed, if anything.
    pub fn get_required_action(&self) -> Option<RequiredAction> {
        let is_unpublished = self.spec.pr
            && self.pull_request.as_ref().is_some_and(|request| request.error.is_some());
        match self.status {
            TaskStatus::Failed => Some(RequiredAction::Failed),
            TaskStatus::Completed if is_unpublished && self.is_unmerged() => {
                Some(RequiredAction::PullRequest)
            }
            TaskStatus::Completed if !self.list_open_findings().is_empty() => {
                Some(RequiredAction::Findings)
            }
            TaskStatus::NeedsAttention => Some(
                match self.get_open_run().and_then(|run| run.error.as_ref()).map(|error| error.code)
                {
                    Some(Code::NoChange) => RequiredAction::EmptyResult,
                    Some(Code::InputRequired) => RequiredAction::Question,
                    _ => RequiredAction::Attention,
                },
            ),
            TaskStatus::Blocked if !self.failed_dependencies.is_empty() => {
                Some(RequiredAction::FailedDependency)
            }
            TaskStatus::Blocked => self.blockers.iter().find_map(|&blocker| match blocker {
                Blocker::Approval => Some(RequiredAction::Approval),
                Blocker::Budget => Some(RequiredAction::Budget),
                Blocker::StopTime
                | Blocker::Failures
                | Blocker::CoordinatorLost
                | Blocker::CoordinatorDenied
                | Blocker::Environment
                | Blocker::Preflight => Some(RequiredAction::Batch(blocker)),
                Blocker::Draft | Blocker::Paused => None,
            }),
            _ => None,
        }
    }

    /// Maps the task's status to the status that all kinds of run share.
    pub fn get_progress(&self) -> Progress {
        let run = self.get_open_run();
        let (raw, phase) = match (self.status, run) {
            (TaskStatus::Completed, _) if self.is_publishing => {
                (RawStatus::Running, Some(Phase::Working))
            }
            (TaskStatus::Completed, _) => (RawStatus::Ended(Outcome::Done), None),
            (TaskStatus::Failed, _) => (RawStatus::Ended(Outcome::Failed), None),
            (TaskStatus::Canceled, _) => (RawStatus::Ended(Outcome::Killed), None),
            (TaskStatus::InProgress, Some(run)) if run.backoff.is_some() => {
                (RawStatus::Waiting, Some(Phase::BackingOff))
            }
            (TaskStatus::InProgress, Some(run)) => (RawStatus::Running, Some(run.get_phase())),
            (TaskStatus::Ready, _) => (RawStatus::Waiting, Some(Phase::Queued)),
            _ => (RawStatus::Waiting, None),
        };
        let needs_answer = self.get_required_action().is_some()
            || run.is_some_and(|run| !run.pending_requests.is_empty());
        Progress::from_raw_status(raw, phase, needs_answer && !self.status.has_ended())
    }
}

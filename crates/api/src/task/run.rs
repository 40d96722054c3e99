//! Task runs. A run is one attempt at a task.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::DateTime;
use crate::session::ProviderBackoff;
use crate::status::Phase;
use crate::string_enum::string_enum;
use crate::{Code, Error, SessionId, TaskId};

/// The id of a task run: the task's id, a dot, and the run's number.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(try_from = "String", into = "String")]
pub struct TaskRunId {
    /// The task's id.
    pub task: TaskId,
    /// The run's number within its task.
    pub number: u32,
}

impl fmt::Display for TaskRunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.task, self.number)
    }
}

impl FromStr for TaskRunId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = |(task, number): (&str, &str)| {
            Some(Self { task: task.parse().ok()?, number: number.parse().ok()? })
        };
        let invalid_id_error =
            || Code::UnknownId.with_message(format!("`{text}` is not the id of a run"));
        text.split_once('.').and_then(parse).ok_or_else(invalid_id_error)
    }
}

impl TryFrom<String> for TaskRunId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<TaskRunId> for String {
    fn from(id: TaskRunId) -> Self {
        id.to_string()
    }
}

/// One attempt at a task.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskRun {
    /// The run's id.
    pub id: TaskRunId,
    /// The run's status.
    pub status: RunStatus,
    /// The current stage, while the run is claimed.
    pub stage: Option<RunStage>,
    /// The current or last owner of the run's lease.
    pub claimant: Option<Claimant>,
    /// When the lease of a token claim expires. Other claims last as long as their owner.
    #[schemars(with = "Option<DateTime>")]
    pub lease_until: Option<Timestamp>,
    /// The end of the retry backoff, before which the run is not claimed.
    #[schemars(with = "Option<DateTime>")]
    pub not_before: Option<Timestamp>,
    /// The session that executes the run.
    pub session: Option<SessionId>,
    /// The workflow run that executes the run.
    pub workflow: Option<crate::workflow::WorkflowRunId>,
    /// Descriptions of the requests that wait for the user's answer.
    #[serde(rename = "asks")]
    pub pending_requests: Vec<String>,
    /// The provider backoff that the work waits for, if any.
    #[serde(rename = "hold")]
    pub backoff: Option<ProviderBackoff>,
    /// Why the run failed or needs attention.
    pub error: Option<Error>,
    /// The tail of the failed command's output.
    pub output: Option<String>,
    /// When the run was claimed.
    #[schemars(with = "Option<DateTime>")]
    pub claimed_at: Option<Timestamp>,
    /// When the run ended, or `null` if it has not ended.
    #[schemars(with = "Option<DateTime>")]
    pub ended_at: Option<Timestamp>,
}

impl TaskRun {
    /// Returns the phase that `status` and `await` show while the run is claimed.
    pub(super) fn get_phase(&self) -> Phase {
        match self.stage {
            Some(RunStage::Preparing | RunStage::Preflight) => Phase::Starting,
            Some(RunStage::Working) if self.status == RunStatus::Starting => Phase::Starting,
            Some(RunStage::Verifying | RunStage::Reviewing | RunStage::AwaitingReview) => {
                Phase::Checking
            }
            _ => Phase::Working,
        }
    }
}

string_enum! {
    /// The stages of a claimed run, in order.
    pub enum RunStage {
        Preparing,
        Preflight,
        Working,
        StoppingProcesses,
        Snapshotting,
        Verifying,
        Reviewing,
AwaitingReview,
CleaningUp,
    }
}

impl RunStage {
    /// Returns what happens in this stage, as a phrase for a status line.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Preparing => "preparing the worktree",
            Self::Preflight => "trying the check on the base",
            Self::Working => "working",
            Self::StoppingProcesses => "stopping the agent's processes",
            Self::Snapshotting => "committing the work",
            Self::Verifying => "running the check",
            Self::Reviewing => "comparing with the base",
            Self::AwaitingReview => "waiting for the reviewer",
            Self::CleaningUp => "cleaning up",
        }
    }
}

string_enum! {
    /// The status of a task run.
    pub enum RunStatus {
        Queued,
        Claimed,
        Starting,
        Running,
        NeedsAttention,
        Completed,
        Failed,
        Canceled,
    }
}

impl RunStatus {
    /// Whether the run currently has a lease owner.
    pub fn is_claimed(self) -> bool {
        matches!(self, Self::Claimed | Self::Starting | Self::Running)
    }

    /// Whether the run is queued or claimed.
    pub fn is_executable(self) -> bool {
        self == Self::Queued || self.is_claimed()
    }

    /// Whether the status is terminal.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Canceled)
    }
}

/// The owner of a run's lease.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Claimant {
    /// Any caller that has the claim's token.
    Token,
    /// A session, until it is stopped.
    Session(SessionId),
    /// The daemon, on behalf of this agent.
    Agent(String),
    /// The daemon, on behalf of the task's workflow.
    Workflow,
    /// The daemon, only to verify work that was submitted earlier.
    Verifier,
}

impl Claimant {
    /// Whether the daemon itself owns the lease.
    pub fn is_daemon(&self) -> bool {
        matches!(self, Self::Agent(_) | Self::Workflow | Self::Verifier)
    }
}

impl fmt::Display for Claimant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Token => f.write_str("an external claimant"),
            Self::Session(id) => id.fmt(f),
            Self::Agent(name) => f.write_str(name),
            Self::Workflow => f.write_str("its workflow"),
            Self::Verifier => f.write_str("the verifier"),
        }
    }
}

//! Workflow runs, and the operations on those that the daemon runs unattended.

mod id;

use std::path::PathBuf;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::id::WorkflowRunId;
use crate::inbox::Item;
use crate::ops::{Environment, SessionOptions, TurnOptions, operations};
use crate::page::{PageRequest, paged};
use crate::schema::DateTime;
use crate::session::RunKind;
use crate::status::{Outcome, Progress};
use crate::string_enum::string_enum;
use crate::{Error, HumanDuration, IdempotencyKey, RawJson, Seq, Sequence, SessionId};

operations! {
    "workflow.start": Start => Started, Operator;
    "workflow.list": List => Vec<WorkflowSnapshot>, Operator;
    "workflow.status": GetStatus => WorkflowSnapshot, Operator;
    "workflow.timeline": ReadTimeline => Vec<WorkflowEvent>, Operator;
    "workflow.log": ReadLog => WorkflowEvent, Operator;
    "workflow.advance": Advance => Advanced, Operator;
    "workflow.cancel": Cancel => WorkflowSnapshot, Operator;
}

/// The current state of a workflow run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "WorkflowRun")]
pub struct WorkflowSnapshot {
    /// The run's id.
    pub id: WorkflowRunId,
    /// The kind of run.
    pub kind: RunKind,
    #[serde(flatten)]
    pub progress: Progress,
    /// The name that the user chose, if any.
    pub name: Option<String>,
    /// The workflow's name.
    pub workflow: String,
    /// The workflow's directory.
    pub source: PathBuf,
    /// The directory that contains the run's log.
    #[serde(rename = "runs")]
    pub runs_directory: PathBuf,
    /// The working directory of the run's commands and agents.
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    /// When the run started.
    #[schemars(with = "DateTime")]
    pub started_at: Timestamp,
    /// When the run ended, or `null` if it has not ended.
    #[schemars(with = "Option<DateTime>")]
    pub ended_at: Option<Timestamp>,
    /// The number of finished steps.
    #[serde(rename = "steps")]
    pub finished_step_count: usize,
    /// The steps that have started and not finished.
    #[serde(rename = "open")]
    pub open_steps: Vec<OpenStep>,
    /// Why the run cannot continue without the user.
    pub fault: Option<Error>,
    /// The inbox items that the run or its agents wait for.
    pub requests: Vec<Item>,
    /// How the run ended, or `null` while it is active.
    #[serde(rename = "ending")]
    pub completion: Option<WorkflowCompletion>,
    /// Whether the run completed, and the check that it was started with passed.
    #[serde(rename = "is_proven")]
    pub is_verified: bool,
    /// The sequence number of the last event that this snapshot reflects.
    pub seq: Seq,
    /// Increases with each change of the status or the requests, including changes that log no
    /// event.
    pub revision: u64,
}

/// A step that has started and not finished.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OpenStep {
    /// The step's sequence number in its run.
    pub sequence: Sequence,
    /// The id that the program gave the step.
    pub id: String,
    /// The type of the step.
    pub kind: StepKind,
    /// The beginning of the step's command, instruction or question.
    pub title: String,
    /// When a sleep ends.
    #[schemars(with = "Option<DateTime>")]
    pub due: Option<Timestamp>,
    /// The session that executes the step.
    pub session: Option<SessionId>,
}

string_enum! {
    /// The type of a workflow step.
    pub enum StepKind {
        RunCommand,
        AgentTask,
        AskUser,
        Sleep,
    }
}

/// The final status of a workflow run, with its result or the reason for its failure.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WorkflowCompletion {
    /// How the run ended.
    pub status: CompletionStatus,
    /// The value that the program returned, if the run completed.
    #[serde(default)]
    pub result: Option<RawJson>,
    /// Why the run did not complete.
    #[serde(default)]
    pub reason: Option<String>,
}

string_enum! {
    /// The final status of a workflow run.
    pub enum CompletionStatus {
        Completed,
        Blocked,
        Refused,
        RequirementFailed,
        Cancelled,
    }
}

impl CompletionStatus {
    /// Creates a completion with this status, `reason` and no result.
    pub fn with_reason(self, reason: impl Into<String>) -> WorkflowCompletion {
        WorkflowCompletion { status: self, result: None, reason: Some(reason.into()) }
    }

    /// Maps the status to the outcome that all kinds of run share.
    pub fn to_outcome(self) -> Outcome {
        match self {
            Self::Completed => Outcome::Done,
            Self::Blocked | Self::Refused | Self::RequirementFailed => Outcome::Failed,
            Self::Cancelled => Outcome::Killed,
        }
    }
}

/// One event of a run's log.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "WorkflowEvent")]
pub struct WorkflowEvent {
    /// The event's sequence number in its log, starting at 1.
    pub seq: Seq,
    /// The event's type.
    #[serde(rename = "type")]
    pub kind: String,
    /// When the event was recorded.
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
    /// The event's payload, whose fields depend on its type.
    pub data: RawJson,
    /// A human-readable description of the event.
    pub text: String,
}

/// The answer to one step of one run.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StepResponse {
    /// The step's sequence number.
    pub sequence: Sequence,
    /// The content of the response.
    pub answer: StepAnswer,
    /// If given, it must be the run's id.
    #[serde(default)]
    pub run_id: Option<String>,
    /// If given, it must be the step's id.
    #[serde(default)]
    pub request_id: Option<String>,
    /// Whether `sequence` was inferred, rather than specified by the responder.
    #[serde(default)]
    #[serde(rename = "is_bare")]
    pub is_sequence_inferred: bool,
}

impl StepResponse {
    /// Creates a response to step `sequence`, without a run id or a step id to check.
    pub fn new(sequence: Sequence, answer: StepAnswer) -> Self {
        Self { sequence, answer, run_id: None, request_id: None, is_sequence_inferred: false }
    }
}

/// The content of a response to a step.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "StepAnswer")]
pub enum StepAnswer {
    /// The answer to a question.
    Value(String),
    /// The result of an agent step.
    Result(RawJson),
    /// A report that the step failed. It is logged, and the step stays open.
    Failed(RawJson),
}

/// Overrides that apply to one request to advance a run.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AdvanceOptions {
    /// Whether to accept the workflow's current source, although its digest has changed.
    pub accept_new_digest: bool,
    /// Whether to rerun a command that was interrupted.
    pub rerun: bool,
    /// The maximum time that the program may take to request its next step.
    pub program_timeout: Option<HumanDuration>,
}

/// Starts a workflow that runs unattended: agent steps become turns, and questions go to the inbox.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "StartWorkflow")]
pub struct Start {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
    /// The workflow's directory.
    pub source: PathBuf,
    /// The working directory of a native workflow's commands and agents. A Yield skill uses its own
    /// directory.
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    /// The directory for the run's log. By default, `.yield/runs` in the workflow's directory.
    #[serde(default)]
    #[serde(rename = "runs")]
    pub runs_directory: Option<PathBuf>,
    /// The JSON value that is passed to the program.
    #[serde(default)]
    pub input: Option<RawJson>,
    /// The options of each agent step's session. `name` applies to the run.
    #[serde(default)]
    pub session: SessionOptions,
    /// The rules of each agent step's turn. The check applies to the run: it runs once, at the end.
    #[serde(default)]
    pub rules: TurnOptions,
    /// The maximum time that the program may take to request its next step.
    #[serde(default)]
    pub program_timeout: Option<HumanDuration>,
    /// The environment variables of the program, its commands and its agents. By default, those of
    /// the user's login shell.
    #[serde(default)]
    pub environment: Option<Environment>,
}

/// Confirms that a run is durably started.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "WorkflowStarted")]
pub struct Started {
    /// The run's state after the request.
    pub snapshot: WorkflowSnapshot,
    /// Problems that did not prevent the request from succeeding.
    pub warnings: Vec<String>,
}

/// Lists the unattended workflow runs, newest first.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ListWorkflowRuns")]
pub struct List {
    #[serde(flatten)]
    pub page: PageRequest<WorkflowRunId>,
}

paged! {
    List => WorkflowSnapshot, WorkflowRunId, |snapshot| snapshot.id;
}

/// Returns the state of a workflow run, and its result if it has ended.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "GetWorkflowRun")]
pub struct GetStatus {
    /// The run's id.
    pub run: WorkflowRunId,
}

/// Returns a page of a workflow run's events, oldest first.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReadTimeline {
    /// The run's id.
    pub run: WorkflowRunId,
    /// Return only events whose sequence number is greater than this.
    #[serde(default)]
    pub after: Seq,
    /// The maximum number of events. A page of large events may have fewer, so only an empty page
    /// marks the end.
    pub limit: u32,
}

/// Streams a workflow run's events, one per line.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ReadWorkflowLog")]
pub struct ReadLog {
    /// The run's id.
    pub run: WorkflowRunId,
    /// Return only events whose sequence number is greater than this.
    #[serde(default)]
    pub after: Seq,
    /// Keep streaming new events while the run's snapshot has this `revision`.
    #[serde(default)]
    pub follow: Option<u64>,
}

/// Responds to a step of a workflow run or, without `response`, resumes a run that has stopped.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "AdvanceWorkflowRun")]
pub struct Advance {
    /// The run's id.
    pub run: WorkflowRunId,
    /// The response to an open step, if any.
    #[serde(default)]
    pub response: Option<StepResponse>,
    /// Overrides that apply to this request.
    #[serde(default)]
    #[serde(rename = "licence")]
    pub options: AdvanceOptions,
    /// The environment variables that the run uses from now on.
    #[serde(default)]
    pub environment: Option<Environment>,
}

/// Confirms that the response, if any, is durable, and that the run has resumed.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Advanced {
    /// The run's state after the request.
    pub snapshot: WorkflowSnapshot,
    /// Whether the same response was already recorded.
    pub is_repeat: bool,
}

/// Cancels a workflow run, and replies when its commands and agents have exited.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "CancelWorkflowRun")]
pub struct Cancel {
    /// The run's id.
    pub run: WorkflowRunId,
}

//! The operations on sessions.

use std::path::PathBuf;

use midwatch_process::ProcessId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Environment, operations};
use crate::event::Record;
use crate::page::{PageRequest, paged};
use crate::permission::Permissions;
use crate::session::SessionSnapshot;
use crate::{HumanDuration, IdempotencyKey, Seq, SessionId, TurnNumber};

operations! {
    "session.open": Open => Accepted, Operator;
    "session.send": SendPrompt => Accepted, Operator;
    "session.list": List => Vec<SessionSnapshot>, Anyone;
    "session.status": GetStatus => SessionSnapshot, Anyone;
    "session.log": ReadLog => Record, Anyone;
    "session.cancel": Cancel => SessionSnapshot, Operator;
    "session.park": Park => SessionSnapshot, Operator;
    "session.stop": Stop => SessionSnapshot, Operator;
    "session.takeover": TakeOver => TakeoverInfo, Operator;
    "session.release": Release => SessionSnapshot, Operator;
}

paged! {
    List => SessionSnapshot, SessionId, |snapshot| snapshot.id;
}

/// Starts an agent on a prompt in a new session. Returns immediately, while the agent keeps
/// working.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Open {
    /// The agent's working directory.
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    #[serde(flatten)]
    pub options: SessionOptions,
    #[serde(flatten)]
    pub prompt: Prompt,
}

/// The options of a new session. Omitted options come from the config.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[expect(clippy::struct_excessive_bools, reason = "each is an independent option")]
pub struct SessionOptions {
    /// An agent file's name, or a provider such as `claude` or `codex`.
    pub agent: Option<String>,
    /// A name by which commands can refer to the run.
    pub name: Option<String>,
    /// The model. By default, the agent's own.
    pub model: Option<String>,
    /// The script that the `scripted` provider executes.
    pub script: Option<PathBuf>,
    /// The name of the backend that runs the worker.
    pub backend: Option<String>,
    /// Whether the agent and its checks may write only to the session's directory.
    pub sandbox: bool,
    /// Whether the agent and its checks are confined as under `auto`, whatever the permission level.
    /// It makes `auto` the default level.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub confined: bool,
    /// The permission level.
    pub permissions: Option<Permissions>,
    /// Patterns of commands that need no approval, such as `cargo test *`.
    pub allow: Vec<String>,
    /// Whether the agent gets the tools to start and control other agents.
    pub tools: bool,
    /// Whether the session receives the wakes of the agent's policy in this workspace.
    pub wakeable: bool,
}

impl SessionOptions {
    /// Returns the name of the selected backend, unless it is the local backend.
    pub fn get_container_backend(&self) -> Option<&str> {
        self.backend.as_deref().filter(|backend| *backend != crate::worker::LOCAL_BACKEND)
    }
}

/// Queues another turn in a session.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SendPrompt {
    /// The session's id.
    pub session: SessionId,
    #[serde(flatten)]
    pub prompt: Prompt,
}

/// A prompt, with the options of its turn.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Prompt {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    #[serde(default = "generate_key")]
    #[schemars(transform = remove_default)]
    pub key: IdempotencyKey,
    /// The text that is sent to the agent.
    #[serde(rename = "prompt")]
    pub text: String,
    #[serde(flatten)]
    pub rules: TurnOptions,
    /// The agent's environment variables, if it has to be started. If this is empty: those it was
    /// last started with, or else those of the user's login shell.
    #[serde(default)]
    pub environment: Environment,
}

fn generate_key() -> IdempotencyKey {
    IdempotencyKey::random()
}

fn remove_default(schema: &mut schemars::Schema) {
    schema.remove("default");
}

/// Overrides of a turn's default rules.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TurnOptions {
    /// A shell command that must pass for the work to be done. After a failure, the agent gets the
    /// output and tries again.
    pub verify: Option<String>,
    /// Whether to skip the default check.
    pub no_verify: bool,
    /// Globs of files that must not change, in addition to those already protected.
    pub protect: Vec<String>,
    /// The maximum number of attempts to pass the check.
    pub attempts: Option<u32>,
    /// The time limit of the turn.
    pub timeout: Option<HumanDuration>,
    /// Whether no user is available to answer requests. Later turns do not inherit this.
    pub unattended: bool,
    /// The check of the task that the turn works on. The agent may run it without approval; the
    /// turn does not run it. Later turns do not inherit this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_check: Option<String>,
    /// Whether the agent may only read its directory. Any other request is denied without asking.
    /// Later turns do not inherit this.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// After this time, a failed check is not retried. Later turns do not inherit this.
    #[schemars(with = "Option<crate::schema::DateTime>")]
    pub retry_until: Option<jiff::Timestamp>,
}

/// Confirms that a turn is durably queued.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Accepted {
    /// The run's state after the request.
    pub snapshot: SessionSnapshot,
    /// Problems that did not prevent the request from succeeding.
    pub warnings: Vec<String>,
    /// Informational messages about the request's other effects.
    pub notes: Vec<String>,
}

/// Lists sessions, newest first.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ListSessions")]
pub struct List {
    #[serde(flatten)]
    pub page: PageRequest<SessionId>,
}

/// Returns the status of a session's turn, and its result if it has ended.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetStatus {
    /// The session's id.
    pub session: SessionId,
    /// The turn's number. By default, the newest turn.
    pub turn: Option<TurnNumber>,
}

/// Returns a session's events whose sequence number is greater than `after`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReadLog {
    /// The session's id.
    pub session: SessionId,
    /// Return only events whose sequence number is greater than this.
    #[serde(default)]
    pub after: Seq,
    /// Whether to keep streaming new events at the end of the log.
    #[serde(default)]
    pub follow: bool,
}

/// Cancels a turn, and replies when it has ended.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Cancel {
    /// The session's id.
    pub session: SessionId,
    /// The number of the turn to cancel.
    pub turn: TurnNumber,
}

/// Parks a session as soon as it has no open turn.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Park {
    /// The session's id.
    pub session: SessionId,
}

/// Stops a session, and replies when all its processes have exited.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Stop {
    /// The session's id.
    pub session: SessionId,
}

/// Parks a session and suspends its turns, until it is released or the process `holder` exits.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TakeOver {
    /// The session's id.
    pub session: SessionId,
    /// The process that takes over the session.
    #[serde(rename = "holder")]
    pub owner: ProcessId,
}

/// The data that is needed to resume a session's conversation in the agent's own interface.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TakeoverInfo {
    /// The working directory.
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    /// The agent's provider, such as `claude` or `codex`.
    pub provider: String,
    /// The agent's own id of the conversation, if a new agent process can resume it.
    pub conversation: Option<String>,
}

/// Ends a takeover, so that the session's turns resume.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Release {
    /// The session's id.
    pub session: SessionId,
    /// The agent's environment variables, if turns were queued during the takeover.
    pub environment: Environment,
}

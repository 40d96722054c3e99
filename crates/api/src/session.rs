//! Sessions and their turns.

use std::fmt;
use std::ops::AddAssign;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::heartbeat::{WakeOrigin, WakeSource};
use crate::lineage::Lineage;
use crate::permission::{PermissionRequest, Permissions};
use crate::schema::DateTime;
use crate::status::{Outcome, Progress};
use crate::string_enum::string_enum;
use crate::{Code, Error, HumanDuration, Seq, SessionId, TurnNumber, clock};

/// The immutable settings of a session. They contain no secret, because they are the first line of
/// the log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SessionSpec {
    /// The session's id.
    pub id: SessionId,
    /// The name that the user chose, if any.
    pub name: Option<String>,
    /// The name of the agent file or the provider, as the user specified it.
    pub agent: String,
    /// The agent's provider, such as `claude` or `codex`.
    pub provider: String,
    /// The model, or `null` for the agent's default.
    pub model: Option<String>,
    /// The body of the agent file, which is prepended to the first prompt.
    pub instructions: Option<String>,
    /// The script that the `scripted` provider executes.
    pub script: Option<PathBuf>,
    /// The name of the backend that runs the worker.
    pub backend: String,
    /// Whether the agent and its checks run in a sandbox.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sandbox: bool,
    /// Whether that sandbox also has a private network, private caches and no secret variables.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub confined: bool,
    /// For a sandboxed session: the root of the git checkout that contains the working directory,
    /// recorded before the agent could create one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkout: Option<PathBuf>,
    /// The worker's task, if the worker was created for A2A callers. The session then ends with
    /// that worker.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// The agent's working directory, with symlinks resolved.
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    /// The repository that contains the working directory, or else that directory.
    pub workspace: PathBuf,
    /// The permission level.
    pub permissions: Permissions,
    /// Patterns of commands that need no approval.
    pub allow: Vec<String>,
    /// The default rules of the session's turns.
    pub rules: TurnRules,
    /// The role and tools of the session, or `null` if it has none of Midwatch's tools.
    pub lineage: Option<Lineage>,
}

impl SessionSpec {
    /// Whether the session's worker was created for A2A callers.
    pub fn serves_a2a(&self) -> bool {
        self.task.is_some()
    }

    /// Returns the key that uniquely identifies the session's worker: its A2A task, or else the
    /// session id.
    pub fn get_worker_task(&self) -> String {
        self.task.clone().unwrap_or_else(|| self.id.to_string())
    }
}

/// The check and the limits of a turn.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TurnRules {
    /// The check: a shell command that must pass.
    pub verify: Option<String>,
    /// Globs of files that must not change.
    pub protect: Vec<String>,
    /// The maximum number of attempts to pass the check.
    pub attempts: u32,
    /// The time limit of the turn.
    pub timeout: HumanDuration,
    /// Whether no user is available. If so, an unanswered request is denied, and a failed login or
    /// a missing program starts a provider backoff instead of failing the turn.
    pub unattended: bool,
    /// The check of the task that the turn works on. The agent may run it without approval; the
    /// turn does not run it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task_check: Option<String>,
    /// Whether the agent may only read its directory. Any other request is denied without asking.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// After this time, the turn is not retried after a failed check or a usage limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<DateTime>")]
    pub retry_until: Option<Timestamp>,
    /// An upper bound on the turn's permission level, applied in addition to the session's level.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "ceiling")]
    pub max_permissions: Option<Permissions>,
    /// Set if the prompt is a wake.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Box<WakeOrigin>>,
}

impl TurnRules {
    /// Returns the command that decides whether the turn's work is done: the turn's check, or else
    /// its task's.
    pub fn get_check(&self) -> Option<&str> {
        self.verify.as_deref().or(self.task_check.as_deref())
    }

    /// Returns the session's permission level, capped by the turn's maximum.
    pub fn get_effective_permissions(&self, spec: &SessionSpec) -> Permissions {
        self.max_permissions.map_or(spec.permissions, |maximum| maximum.min(spec.permissions))
    }

    /// Whether the turn is a wake that carries no notification. Such a turn does not wait for a
    /// provider backoff: the next wake replaces it, and a delayed one could run outside the active
    /// hours or block the user's prompt.
    pub fn is_advisory(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.source != WakeSource::HarnessReentry)
    }
}

/// A period during which no prompt is sent to a provider.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ProviderBackoff {
    /// When the backoff ends.
    #[schemars(with = "DateTime")]
    pub until: Timestamp,
    /// The cause of the backoff: `usage_limit`, `provider_unavailable`, `login_required`,
    /// `account_error`, `agent_missing` or `quota_reserved`.
    pub cause: Code,
}

impl ProviderBackoff {
    /// Whether a turn with `rules` must wait for this backoff. Unless only waiting helps, an
    /// attended prompt is tried immediately, so that the user sees whether the error persists.
    pub fn applies_to(self, rules: &TurnRules) -> bool {
        self.cause.is_temporary_provider_failure() || (rules.unattended && !rules.is_advisory())
    }

    /// Returns a phrase that names the cause of the backoff.
    pub fn describe_cause(self) -> &'static str {
        match self.cause {
            Code::LoginRequired => "a login",
            Code::AgentMissing => "a missing program",
            Code::AccountError => "a usable account",
            Code::ProviderUnavailable => "the provider to recover",
            Code::QuotaReserved => "its quota to reset",
            _ => "a usage limit",
        }
    }
}

/// Prints what is waited for and until when, as in `for a login, until Sat 2027-01-09 16:54:56`.
impl fmt::Display for ProviderBackoff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let until = clock::format_local_date_time(self.until);
        write!(f, "for {}, until {until}", self.describe_cause())
    }
}

string_enum! {
    /// The lifecycle status of a session, independent of the outcomes of its turns.
    pub enum SessionStatus {
        Live,
        Parked,
        TakenOver,
        Stopped,
    }
}

/// The kind of run that a snapshot describes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunKind {
    Session,
    Task,
    Workflow,
}

/// The state of a session and of one of its turns: by default, the newest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SessionSnapshot {
    /// The run's id.
    pub id: SessionId,
    /// The kind of run.
    pub kind: RunKind,
    #[serde(flatten)]
    pub progress: Progress,
    /// The name that the user chose, if any.
    pub name: Option<String>,
    /// The agent's name.
    pub agent: String,
    /// The working directory.
    #[serde(rename = "folder")]
    pub directory: PathBuf,
    /// The permission level.
    pub permissions: Permissions,
    /// The session's lifecycle status.
    #[serde(rename = "presence")]
    pub status: SessionStatus,
    /// The session that started this session.
    pub parent: Option<SessionId>,
    /// The session's role, if it has tools.
    pub role: Option<String>,
    /// The total usage of the session's turns up to this one.
    #[serde(rename = "spent")]
    pub total_usage: Usage,
    /// The permission requests that block this turn, including those of an earlier turn.
    pub requests: Vec<PermissionRequest>,
    /// The provider backoff that the work waits for, if any.
    #[serde(rename = "hold")]
    pub backoff: Option<ProviderBackoff>,
    /// The earlier turn that this one is queued behind.
    #[serde(rename = "behind")]
    pub queued_behind: Option<TurnNumber>,
    /// For an automatic wake: the last turn that was not an automatic wake, if its outcome was not
    /// `done`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after_failure: Option<TurnNumber>,
    #[serde(flatten)]
    pub turn: Turn,
    /// The sequence number of the last event that this snapshot reflects.
    pub seq: Seq,
}

impl SessionSnapshot {
    /// Returns the turn's number, or `None` for a worker that has had no turn, whose snapshot has a
    /// placeholder turn 0.
    pub fn get_turn_number(&self) -> Option<TurnNumber> {
        Some(self.turn.number).filter(|&number| number != TurnNumber::default())
    }

    /// Returns the earlier failed turn whose outcome `await` reports instead of this turn's. A
    /// successful automatic wake must not hide that failure.
    pub fn get_overriding_turn(&self) -> Option<TurnNumber> {
        self.after_failure
            .filter(|_| self.turn.result.as_ref().is_some_and(|result| result.error.is_none()))
    }
}

/// One prompt and its result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Turn {
    /// The turn's number in its session, starting at 1.
    #[serde(rename = "turn")]
    pub number: TurnNumber,
    /// The beginning of the prompt.
    pub title: String,
    /// Set if the prompt is a wake.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Box<WakeOrigin>>,
    /// The turn's check command, if any.
    pub verify: Option<String>,
    /// The number of the current or last attempt.
    pub attempt: u32,
    /// The sequence number of the event that queued the turn.
    pub first_seq: Seq,
    /// When the turn was queued.
    #[schemars(with = "DateTime")]
    pub queued_at: Timestamp,
    /// When the turn started, or `null` if it has not started.
    #[schemars(with = "Option<DateTime>")]
    pub started_at: Option<Timestamp>,
    /// When the turn ended, or `null` if it has not ended.
    #[schemars(with = "Option<DateTime>")]
    pub ended_at: Option<Timestamp>,
    /// How the turn ended, or `null` while it is open.
    pub result: Option<TurnResult>,
}

impl Turn {
    /// Whether the turn is a wake that was not requested manually.
    pub fn is_automatic_wake(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.source != WakeSource::Manual)
    }
}

/// How a turn ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TurnResult {
    /// How the turn ended.
    pub outcome: Outcome,
    /// Why the outcome is not `done`.
    pub error: Option<Error>,
    /// The result of the last check.
    #[serde(rename = "proof")]
    pub check_status: CheckStatus,
    /// The changed files, or `null` if the working directory was not compared.
    pub changes: Option<Changes>,
    /// The usage that the agent reported for the turn.
    pub usage: Usage,
    /// The actions that were denied.
    pub denied: Vec<String>,
    /// The reasons why the passed check may not show that the work is done.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<crate::evidence::Finding>,
}

impl TurnResult {
    /// Returns the outcome of a turn that ended with `error`.
    pub fn derive_outcome(error: Option<&Error>) -> Outcome {
        error.map_or(Outcome::Done, |error| match error.code {
            Code::Cancelled => Outcome::Killed,
            Code::Stalled | Code::TimeLimit => Outcome::Timeout,
            _ => Outcome::Failed,
        })
    }
}

/// The result of the turn's last check.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CheckStatus {
    #[default]
    Unchecked,
    Passed,
    Failed,
}

/// The files that were added, changed or removed during a turn, excluding those that git ignores.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Changes {
    /// The total number of changed files.
    pub count: usize,
    /// The paths of the first 100 files, relative to the session's working directory.
    pub files: Vec<String>,
}

impl Changes {
    /// The number of files that are listed by name.
    pub const MAX_LISTED: usize = 100;

    /// Counts `paths`, and lists the first of them.
    pub fn from_paths(paths: impl ExactSizeIterator<Item: AsRef<Path>>) -> Self {
        let count = paths.len();
        let names = paths.take(Self::MAX_LISTED).map(|path| path.as_ref().display().to_string());
        Self { count, files: names.collect() }
    }

    /// Returns the first `limit` names, and the number of the others.
    pub fn summarize(&self, limit: usize) -> String {
        let listed = &self.files[..limit.min(self.files.len())];
        match self.count.saturating_sub(listed.len()) {
            0 => listed.join(", "),
            other_count => format!("{} and {other_count} more", listed.join(", ")),
        }
    }
}

/// The token counts and the cost that the agent reported.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    /// The token counts, if the agent reported them.
    pub tokens: Option<Tokens>,
    /// The cost, if the agent reported it.
    pub cost: Option<Cost>,
}

/// Token counts.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Tokens {
    /// The number of input tokens.
    pub input: u64,
    /// The number of output tokens.
    pub output: u64,
    /// Includes cached and reasoning tokens.
    pub total: u64,
}

/// An amount of money.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    /// The amount, in `currency`.
    pub amount: f64,
    /// A currency code, such as `USD`.
    pub currency: String,
}

impl AddAssign<&Self> for Usage {
    fn add_assign(&mut self, other: &Self) {
        if let Some(other) = other.tokens {
            let sum = self.tokens.get_or_insert_default();
            sum.input = sum.input.saturating_add(other.input);
            sum.output = sum.output.saturating_add(other.output);
            sum.total = sum.total.saturating_add(other.total);
        }
        if let Some(other) = &other.cost {
            self.cost.get_or_insert_with(|| Cost { amount: 0.0, ..other.clone() }).amount +=
                other.amount;
        }
    }
}

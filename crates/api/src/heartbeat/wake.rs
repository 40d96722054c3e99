//! Wake decisions, and the scheduling state of a session's wakes.

use std::path::PathBuf;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Diagnostic, Digest, Health, Policy};
use crate::schema::DateTime;
use crate::string_enum::string_enum;
use crate::task::TaskRunId;
use crate::{IdempotencyKey, SessionId, SnapshotId, TaskId, TurnNumber, WakeId};

string_enum! {
    /// What triggered a wake.
    pub enum WakeSource {
        /// The interval has elapsed, or a run is waiting to be claimed.
        Scheduler,
        Manual,
        /// A task or a session that this session started has finished.
        HarnessReentry,
    }
}

string_enum! {
    /// The outcome of a wake decision.
    pub enum WakeResult {
        Sent,
        Skipped,
        Coalesced,
        RateLimited,
        Failed,
    }
}

string_enum! {
    /// The reason for a wake decision. The conditions are evaluated in this order.
    pub enum WakeReason {
        HeartbeatRateLimited,
        HeartbeatDisabled,
        HeartbeatNoPolicy,
        HeartbeatInvalid,
        HeartbeatEmpty,
        QuietWindow,
        CooldownActive,
        WakeCoalesced,
        SessionNotFound,
        HeartbeatNoEligibleSession,
        SessionPromptActive,
        SessionNotAttachable,
        SessionUnhealthy,
        NothingToDo,
        SessionPromptActiveRace,
        SyntheticPromptFailed,
        WakeSent,
    }
}

impl WakeReason {
    /// Returns the outcome of a decision that has this reason.
    pub fn to_result(self) -> WakeResult {
        match self {
            Self::HeartbeatRateLimited | Self::CooldownActive => WakeResult::RateLimited,
            Self::WakeCoalesced => WakeResult::Coalesced,
            Self::SyntheticPromptFailed => WakeResult::Failed,
            Self::WakeSent => WakeResult::Sent,
            _ => WakeResult::Skipped,
        }
    }

    /// Returns a human-readable description of the reason.
    pub fn describe(self) -> &'static str {
        match self {
            Self::HeartbeatRateLimited => "the limit on wakes is reached",
            Self::HeartbeatDisabled => "the config or the policy turns wakes off",
            Self::HeartbeatNoPolicy => "the agent has no HEARTBEAT.md",
            Self::HeartbeatInvalid => "the policy has errors",
            Self::HeartbeatEmpty => "the policy contains no instructions",
            Self::QuietWindow => "the time is outside the policy's hours",
            Self::CooldownActive | Self::WakeCoalesced => "the last wake was too recent",
            Self::SessionNotFound => "there is no such session",
            Self::HeartbeatNoEligibleSession => "the agent has no session in this workspace",
            Self::SessionPromptActive => "the session is in a turn",
            Self::SessionNotAttachable => "the session does not accept wakes",
            Self::SessionUnhealthy => "the session is unhealthy",
            Self::NothingToDo => "`wake_if` found nothing to do",
            Self::SessionPromptActiveRace => "another prompt started a turn first",
            Self::SyntheticPromptFailed => "the prompt could not be delivered",
            Self::WakeSent => "the agent was woken",
        }
    }
}

string_enum! {
    /// How the turn of a wake ended.
    pub enum WakeReply {
        Quiet,
        /// The agent's reply was added to the inbox.
        Notice,
        Failed,
    }
}

/// The task, run or child session that a wake is about.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WakeSubject {
    /// The task's id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task_id: Option<TaskId>,
    /// The run that waits to be claimed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_id: Option<TaskRunId>,
    /// The child session that has finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub child_session_id: Option<SessionId>,
}

/// Identifies a prompt as a wake that the daemon sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename = "agent_heartbeat_wake")]
pub struct WakeOrigin {
    /// What triggered the wake.
    pub source: WakeSource,
    /// The id of the wake decision.
    pub wake_event_id: WakeId,
    /// The policy snapshot that applied.
    pub snapshot_id: SnapshotId,
    /// The digest of the policy file, or `null` if there is none.
    pub digest: Option<Digest>,
    /// The digest of the heartbeat settings.
    pub config_digest: Digest,
    #[serde(flatten)]
    pub subject: WakeSubject,
}

/// The record of one wake decision.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WakeEvent {
    /// The id of the wake decision.
    #[serde(rename = "event_id")]
    pub id: WakeId,
    /// When the event was recorded.
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
    /// What triggered the wake.
    pub source: WakeSource,
    /// The outcome of the wake decision.
    pub result: WakeResult,
    /// The reason for the wake decision.
    pub reason: WakeReason,
    /// Additional detail about `reason`.
    pub detail: Option<String>,
    /// The agent's name.
    pub agent: String,
    /// The workspace's root directory.
    pub workspace: PathBuf,
    /// The session's id.
    pub session_id: Option<SessionId>,
    /// The policy snapshot that applied.
    pub snapshot_id: SnapshotId,
    /// The digest of the policy file, or `null` if there is none.
    pub digest: Option<Digest>,
    /// The digest of the heartbeat settings.
    pub config_digest: Digest,
    /// The idempotency key of the prompt in the session's log, if a prompt was sent.
    pub prompt_id: Option<IdempotencyKey>,
    /// The turn that the wake started, if one was sent.
    pub turn: Option<TurnNumber>,
    /// How the wake's turn ended, if it has ended.
    pub reply: Option<WakeReply>,
    /// The digest of the output of `wake_if`.
    pub wake_if_digest: Option<Digest>,
    #[serde(flatten)]
    pub subject: WakeSubject,
}

/// The decision on a manually requested wake.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct WakeResponse {
    #[serde(flatten)]
    pub event: WakeEvent,
    /// Whether this was a dry run, whose event is not stored.
    pub dry_run: bool,
    /// The policy's errors and warnings.
    pub diagnostics: Vec<Diagnostic>,
}

/// The scheduling state of a session's wakes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WakeState {
    /// The session's id.
    pub session_id: SessionId,
    /// The agent's name.
    pub agent: String,
    /// The workspace's root directory.
    pub workspace: PathBuf,
    /// When the session was opened, which is the start of the first interval.
    #[schemars(with = "DateTime")]
    pub opened_at: Timestamp,
    /// When the last wake decision was made.
    #[schemars(with = "Option<DateTime>")]
    pub last_decision_at: Option<Timestamp>,
    /// The outcome of the last decision.
    pub last_result: Option<WakeResult>,
    /// The reason for the last decision.
    pub last_reason: Option<WakeReason>,
    /// Additional detail about `last_reason`.
    pub last_detail: Option<String>,
    /// When the last wake was sent.
    #[schemars(with = "Option<DateTime>")]
    pub last_wake_at: Option<Timestamp>,
    /// When the last wake's cooldown ends.
    #[schemars(with = "Option<DateTime>")]
    pub next_allowed_at: Option<Timestamp>,
    /// The number of wakes that were coalesced during that cooldown.
    pub coalesced_count: u32,
    /// When the scheduler retries a wake that it could not send.
    #[serde(rename = "postponed")]
    pub retry_schedule: Option<RetrySchedule>,
    /// The digest of the output of `wake_if` for the last wake that it allowed.
    pub wake_if_digest: Option<Digest>,
}

/// When the scheduler retries. It is valid only while the policy and the config are unchanged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RetrySchedule {
    /// The time of the retry.
    #[schemars(with = "DateTime")]
    pub until: Timestamp,
    /// The policy snapshot that applied.
    pub snapshot_id: SnapshotId,
}

/// An agent's policy, with the wake state of its session in one workspace.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct WakeStatus {
    #[serde(flatten)]
    pub policy: Policy,
    /// The policy snapshot that applied.
    pub snapshot_id: SnapshotId,
    /// The workspace's root directory.
    pub workspace: PathBuf,
    /// The session's scheduling state, if the agent has a session.
    pub wake_state: Option<WakeState>,
    /// The session's health, if the agent has a session.
    pub session_health: Option<Health>,
    /// The first time at which the interval, the hours and the limits all allow a scheduled wake.
    #[schemars(with = "Option<DateTime>")]
    pub next_wake_at: Option<Timestamp>,
    /// Why there is no next wake.
    pub blocked_by: Option<WakeReason>,
    /// The agent's wakes in the last 24 hours, in all workspaces.
    pub wakes_today: u32,
}

/// The wake status, allowed hours and recent wakes of one agent in one workspace.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct HeartbeatOverview {
    #[serde(flatten)]
    pub status: WakeStatus,
    /// The time ranges that the policy's windows allow, in chronological order.
    pub allowed: Vec<TimeRange>,
    /// The newest 2000 decisions at most, newest first.
    pub wakes: Vec<WakeEventSummary>,
}

/// The time from `from` up to `until`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TimeRange {
    /// The start, inclusive.
    #[schemars(with = "DateTime")]
    pub from: Timestamp,
    /// The end, exclusive.
    #[schemars(with = "DateTime")]
    pub until: Timestamp,
}

/// The main fields of a wake event.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct WakeEventSummary {
    /// The id of the wake decision.
    pub event_id: WakeId,
    /// When the event was recorded.
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
    /// The outcome of the wake decision.
    pub result: WakeResult,
    /// The reason for the wake decision.
    pub reason: WakeReason,
    /// How the wake's turn ended, if it has ended.
    pub reply: Option<WakeReply>,
}

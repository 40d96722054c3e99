//! Heartbeats: the operations on wake policies, their revisions and their wake events.

mod health;
mod policy;
mod revision;
mod settings;
mod wake;
mod window;

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::health::{Activity, Health, HealthCondition, Ineligibility};
pub use self::policy::{
    Diagnostic, DiagnosticCode, Digest, Policy, PolicySnapshot, Preferences, Projection, Resource,
    ResourceKind, Severity,
};
pub use self::revision::{
    Actor, ActorKind, PolicyChange, PolicyChangeResult, Proposal, Revision, RevisionKind,
};
pub use self::settings::HeartbeatSettings;
pub use self::wake::{
    HeartbeatOverview, RetrySchedule, TimeRange, WakeEvent, WakeEventSummary, WakeOrigin,
    WakeReason, WakeReply, WakeResponse, WakeResult, WakeSource, WakeState, WakeStatus,
    WakeSubject,
};
pub use self::window::{ClockTime, Window};
use crate::ops::{Environment, operations};
use crate::page::{PageRequest, paged};
use crate::{IdempotencyKey, RevisionId, SessionId, SnapshotId, WakeId};

operations! {
    "heartbeat.validate": ValidatePolicy => Policy, Anyone;
    "heartbeat.show": ShowPolicy => PolicySnapshot, Anyone;
    "heartbeat.status": GetWakeStatus => WakeStatus, Anyone;
    "heartbeat.list": ListHeartbeats => Vec<HeartbeatOverview>, Operator;
    "heartbeat.put": PutPolicy => PolicyChangeResult, Anyone;
    "heartbeat.delete": DeletePolicy => PolicyChangeResult, Anyone;
    "heartbeat.rollback": RollBackPolicy => PolicyChangeResult, Anyone;
    "heartbeat.propose": ProposePolicy => PolicyChangeResult, Anyone;
    "heartbeat.history": ListRevisions => Vec<Revision>, Anyone;
    "heartbeat.wake": Wake => WakeResponse, Anyone;
    "heartbeat.events": ListWakeEvents => Vec<WakeEvent>, Anyone;
    "heartbeat.states": ListWakeStates => Vec<WakeState>, Operator;
    "heartbeat.snapshots": ListSnapshots => Vec<PolicySnapshot>, Operator;
    "heartbeat.health": ListHealth => Vec<Health>, Operator;
}

/// Selects an agent and a workspace.
#[derive(Debug, Default, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AgentSelector {
    /// The agent's name. In a session it is that session's agent by default.
    pub agent: Option<String>,
    /// A directory in the workspace. In a session it is always that session's directory.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
}

paged! {
ListHeartbeats => HeartbeatOverview, SessionId, |overview| overview.status.wake_state.as_ref().map(|state| state.session_id);
    ListRevisions => Revision, RevisionId, |revision| revision.id;
    ListWakeEvents => WakeEvent, WakeId, |event| event.id;
    ListHealth => Health, SessionId, |health| health.session_id;
}

/// Validates the text of a `HEARTBEAT.md`, and returns all diagnostics. Nothing is stored.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ValidatePolicy {
    /// The complete content of the file.
    pub body: String,
}

/// Returns an agent's current wake policy: its guidance, interval, active hours and digest.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ShowPolicy {
    #[serde(flatten)]
    pub agent: AgentSelector,
}

/// Returns the time of an agent's next wake, and why the last wake was or was not sent.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetWakeStatus {
    #[serde(flatten)]
    pub agent: AgentSelector,
    /// A session's id or name. By default, the session that receives scheduled wakes.
    pub session: Option<String>,
}

/// Lists the sessions that have a wake policy, newest first, with their hours and recent wakes.
/// The first page begins with the agents that have a policy and no session yet.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListHeartbeats {
    /// A directory in which to search for agents without a session, in addition to the home.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
    /// The number of past days of wakes, and of past and future days of active hours: 7 by default,
    /// 31 at most.
    pub days: Option<u8>,
    #[serde(flatten)]
    pub page: PageRequest<SessionId>,
}

/// The policy to change, and its expected current digest.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PolicyEdit {
    #[serde(flatten)]
    pub agent: AgentSelector,
    /// The policy's current digest. Omit it only if the file does not exist.
    pub expect: Option<String>,
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: Option<IdempotencyKey>,
}

/// Replaces an agent's `HEARTBEAT.md`. A change by an agent waits in the inbox for the user's
/// approval.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PutPolicy {
    #[serde(flatten)]
    pub edit: PolicyEdit,
    /// The complete content of the file.
    pub body: String,
}

/// Removes an agent's `HEARTBEAT.md`. A change by an agent waits in the inbox for the user's
/// approval.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeletePolicy {
    #[serde(flatten)]
    pub edit: PolicyEdit,
}

/// Restores an agent's `HEARTBEAT.md` to the content of a `revision` or a `digest`. A change by an
/// agent waits in the inbox for the user's approval.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RollBackPolicy {
    #[serde(flatten)]
    pub edit: PolicyEdit,
    /// The revision to restore.
    pub revision: Option<String>,
    /// The digest of the content to restore, instead of `revision`.
    pub digest: Option<String>,
}

/// Proposes a change to an agent's `HEARTBEAT.md`. Nothing changes until the user approves it in
/// the inbox.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ProposePolicy {
    #[serde(flatten)]
    pub edit: PolicyEdit,
    /// The complete new content of the file. Omit it to propose removing the file.
    pub body: Option<String>,
}

/// Lists the revisions of an agent's `HEARTBEAT.md`, newest first.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListRevisions {
    #[serde(flatten)]
    pub agent: AgentSelector,
    /// List only the entries with this `id`.
    pub id: Option<RevisionId>,
    /// List only the entries with this `operation`.
    pub operation: Option<RevisionKind>,
    /// List only the entries with this `actor_kind`.
    pub actor_kind: Option<ActorKind>,
    #[serde(flatten)]
    pub page: PageRequest<RevisionId>,
}

/// Wakes an idle agent of the workspace now, if its policy allows that. The reply says whether the
/// wake was sent, and why. A session with a turn in progress is never woken.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Wake {
    #[serde(flatten)]
    pub agent: AgentSelector,
    /// A session's id or name. By default, the session that receives scheduled wakes.
    pub session: Option<String>,
    /// Whether to return the decision without sending or storing anything.
    #[serde(default)]
    pub dry_run: bool,
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: Option<IdempotencyKey>,
    /// The agent's environment variables. By default, those it was last started with.
    pub environment: Option<Environment>,
}

/// Lists wake decisions, newest first. An agent sees only those of its own session.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ListWakeEvents {
    /// List only the entries with this `id`.
    pub id: Option<WakeId>,
    /// List only the entries with this `agent`.
    pub agent: Option<String>,
    /// List only the entries with this `workspace`.
    pub workspace: Option<PathBuf>,
    /// List only the entries with this `session`.
    pub session: Option<SessionId>,
    /// List only the entries with this `snapshot`.
    pub snapshot: Option<SnapshotId>,
    /// List only the entries with this `source`.
    pub source: Option<WakeSource>,
    /// List only the entries with this `result`.
    pub result: Option<WakeResult>,
    /// List only the entries with this `reason`.
    pub reason: Option<WakeReason>,
    #[serde(flatten)]
    pub page: PageRequest<WakeId>,
}

/// Lists the wake states of the sessions that can be woken, newest session first.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListWakeStates {
    /// List only the entries with this `agent`.
    pub agent: Option<String>,
    /// List only the entries with this `session`.
    pub session: Option<SessionId>,
    /// List only the entries with this `result`.
    pub result: Option<WakeResult>,
    /// List only the entries with this `reason`.
    pub reason: Option<WakeReason>,
    #[serde(flatten)]
    pub page: PageRequest<SessionId>,
}

/// Lists the snapshots of wake policies, newest first.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListSnapshots {
    /// List only the entries with this `id`.
    pub id: Option<SnapshotId>,
    /// List only the entries with this `agent`.
    pub agent: Option<String>,
    /// List only the entries with this `digest`.
    pub digest: Option<Digest>,
    #[serde(flatten)]
    pub page: PageRequest<SnapshotId>,
}

/// Lists the health of sessions, newest first.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ListHealth {
    /// List only the entries with this `agent`.
    pub agent: Option<String>,
    /// List only the entries with this `session`.
    pub session: Option<SessionId>,
    /// List only the entries with this `state`.
    pub state: Option<Activity>,
    /// List only the entries with this `health`.
    pub health: Option<HealthCondition>,
    /// List only the entries with this `eligible`.
    pub eligible: Option<bool>,
    #[serde(flatten)]
    pub page: PageRequest<SessionId>,
}

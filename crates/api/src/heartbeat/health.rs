//! Session health: whether a session can receive a wake. It contains no conversation content.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::schema::DateTime;
use crate::session::SessionStatus;
use crate::string_enum::string_enum;
use crate::{Error, SessionId};

/// A session's activity and health, and whether it can receive a wake.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    /// The session's id.
    pub session_id: SessionId,
    /// The agent's name.
    pub agent: String,
    /// What the session is currently doing.
    pub state: Activity,
    /// The health of the session and its worker.
    pub health: HealthCondition,
    /// The session's lifecycle status.
    #[serde(rename = "presence")]
    pub status: SessionStatus,
    /// Whether a turn is in progress.
    pub prompting: bool,
    /// Whether the session accepts wakes, and is neither stopped nor taken over.
    pub attachable: bool,
    /// Whether the session can receive a wake now.
    pub eligible: bool,
    /// Why the session cannot receive a wake, if it cannot.
    pub ineligible_reason: Option<Ineligibility>,
    /// When the session was last active.
    #[schemars(with = "DateTime")]
    pub last_activity_at: Timestamp,
    /// When the daemon was last connected to the session's worker: the current time while it is
    /// connected.
    #[schemars(with = "Option<DateTime>")]
    #[serde(rename = "last_presence_at")]
    pub last_connected_at: Option<Timestamp>,
    /// The session's current error, or the error of its last turn.
    pub error: Option<Error>,
}

string_enum! {
    /// What a session is currently doing.
    pub enum Activity {
        Idle,
        Prompting,
        Stopped,
        /// The connection to the session's worker is lost.
        Detached,
    }
}

string_enum! {
    /// The health of a session and its worker.
    pub enum HealthCondition {
        Healthy,
        /// The session's last turn stalled.
        Degraded,
        /// The session has been detached for longer than `session_health_stale_after`.
        Stale,
        /// The session's worker has exited, and the session is not parked.
        Dead,
        /// The daemon has not yet connected to the session's worker.
        Unknown,
    }
}

string_enum! {
    /// Why a session cannot receive a wake.
    pub enum Ineligibility {
        SessionHealthStale,
        SessionHealthDead,
        SessionHealthUnknown,
        SessionHealthHung,
        SessionPromptActive,
        SessionNotAttachable,
        SessionUnhealthy,
    }
}

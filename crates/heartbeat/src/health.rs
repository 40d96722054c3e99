//! Assesses whether a session can receive a wake.

use jiff::Timestamp;
use midwatch_api::heartbeat::{Activity, Health, HealthCondition, Ineligibility};
use midwatch_api::session::{ProviderBackoff, SessionSnapshot, SessionStatus};
use midwatch_api::{Code, Error, HumanDuration};
use midwatch_supervisor::WorkerConnection;

/// The daemon's inputs to a session's health assessment.
#[derive(Debug, Clone)]
pub struct HealthInputs {
    /// The session's snapshot for its newest turn.
    pub snapshot: SessionSnapshot,
    /// Whether any turn is open.
    pub is_prompting: bool,
    /// `None` until the daemon has searched for the session's worker.
    pub connection: Option<WorkerConnection>,
}

/// Whether a turn's `error` would recur until a user intervenes. Such an error pauses wakes.
pub fn is_permanent_failure(error: &Error) -> bool {
    error.code.is_credential_failure()
        || matches!(error.code, Code::Stalled | Code::AgentMissing | Code::ReloadFailed)
}

pub(crate) fn assess_health(
    HealthInputs { snapshot, is_prompting, connection }: HealthInputs,
    accepts_wakes: bool,
    backoff: Option<ProviderBackoff>,
    stale_after: HumanDuration,
    now: Timestamp,
) -> Health {
    let SessionSnapshot { id, agent, status: presence, turn, .. } = snapshot;
    let connection = connection.filter(|_| presence == SessionStatus::Live);
    let failure = turn.result.and_then(|result| result.error);
    let health = match (presence, connection) {
        (SessionStatus::Stopped, _) | (_, Some(WorkerConnection::Exited)) => HealthCondition::Dead,
        (SessionStatus::Live, None) => HealthCondition::Unknown,
        (_, Some(WorkerConnection::Lost { since })) if stale_after.add_to(since) <= now => {
            HealthCondition::Stale
        }
        _ if failure.as_ref().is_some_and(|error| error.code == Code::Stalled) => {
            HealthCondition::Degraded
        }
        _ => HealthCondition::Healthy,
    };
    let (state, last_presence_at) = match connection {
        _ if presence == SessionStatus::Stopped => (Activity::Stopped, None),
        Some(WorkerConnection::Lost { since }) => (Activity::Detached, Some(since)),
        Some(WorkerConnection::Exited) => (Activity::Detached, None),
        _ => {
            let state = if is_prompting { Activity::Prompting } else { Activity::Idle };
            (state, (connection == Some(WorkerConnection::Connected)).then_some(now))
        }
    };
    let attachable =
        accepts_wakes && matches!(presence, SessionStatus::Live | SessionStatus::Parked);
    let has_permanent_failure = failure.as_ref().is_some_and(is_permanent_failure);
    let ineligible_reason = match health {
        HealthCondition::Stale => Some(Ineligibility::SessionHealthStale),
        HealthCondition::Dead => Some(Ineligibility::SessionHealthDead),
        HealthCondition::Unknown => Some(Ineligibility::SessionHealthUnknown),
        HealthCondition::Degraded => Some(Ineligibility::SessionHealthHung),
        HealthCondition::Healthy if is_prompting => Some(Ineligibility::SessionPromptActive),
        HealthCondition::Healthy if !attachable => Some(Ineligibility::SessionNotAttachable),
        HealthCondition::Healthy => {
            (state == Activity::Detached || has_permanent_failure || backoff.is_some())
                .then_some(Ineligibility::SessionUnhealthy)
        }
    };
    let backoff_error = backoff.map(|backoff| {
        backoff.cause.with_message(format!("its provider waits for {}", backoff.describe_cause()))
    });
    Health {
        session_id: id,
        agent,
        state,
        health,
        status: presence,
        prompting: is_prompting,
        attachable,
        eligible: ineligible_reason.is_none(),
        ineligible_reason,
        last_activity_at: turn.ended_at.or(turn.started_at).unwrap_or(turn.queued_at),
        last_connected_at: last_presence_at,
        error: backoff_error.filter(|_| !has_permanent_failure).or(failure),
    }
}

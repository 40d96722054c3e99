//! Records a wake so that a crash at any point neither repeats it nor records one that was not
//! sent.
//!
//! A wake is stored as pending before it is sent. A pending wake that is found later was
//! interrupted, and the session's log shows whether its prompt was delivered.

use std::fmt;
use std::path::Path;

use jiff::Timestamp;
use midwatch_api::heartbeat::{
    Policy, RetrySchedule, Severity, WakeEvent, WakeReason, WakeResult, WakeSource,
};
use midwatch_api::text::format_count;
use midwatch_api::{Code, IdempotencyKey, Result, SessionId};
use midwatch_store::{Connection, Durability};
use tokio::sync::OwnedMutexGuard;

use super::WakeAttempt;
use crate::decision::{self, DecisionInputs, Target};
use crate::tables::{daily_counts, events, notifications, snapshots, states};
use crate::{DeliveryReceipt, Host, WakeEngine, policy};

/// The deduplication key of an inbox notice. A notice is raised once per topic and cause.
pub(crate) enum AlertTopic<'a> {
    InvalidPolicy(&'a Path),
    DailyCap(&'a str),
    Condition(SessionId),
    Delivery(&'a str),
}

impl fmt::Display for AlertTopic<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidPolicy(path) => write!(f, "invalid {}", path.display()),
            Self::DailyCap(agent) => write!(f, "cap {agent}"),
            Self::Condition(session) => write!(f, "check {session}"),
            Self::Delivery(agent) => write!(f, "delivery {agent}"),
        }
    }
}

impl<H: Host> WakeEngine<'_, H> {
    /// Acquires the agent's lock and recovers any of its interrupted wakes.
    pub(crate) async fn lock_agent(&self, agent: &str) -> Result<OwnedMutexGuard<()>> {
        let lock = self.locks.lock(agent.to_owned()).await;
        self.recover_interrupted_wakes(agent).await.map(|()| lock)
    }

    /// Completes or deletes the agent's pending wake events. The caller must hold the agent's lock.
    pub(crate) async fn recover_interrupted_wakes(&self, agent: &str) -> Result<()> {
        for (key, mut event) in self.store.read(|db| events::list_pending(db, agent))? {
            if let Some(delivered) = self.host.find_delivery(event.session_id, key).await? {
                apply_delivery_result(&mut event, key, Ok(delivered));
                self.record_outcome(event, None, None).await?;
            } else {
                // The prompt was not delivered and no state changed, so the wake is still due.
                self.store
                    .write(Durability::Derived, move |db| events::remove(db, event.id))
                    .await?;
            }
        }
        Ok(())
    }

    /// Stores the wake as pending. It is durable on return.
    pub(super) async fn record_pending(
        &self,
        event: &WakeEvent,
        attempt: &WakeAttempt<'_>,
    ) -> Result<()> {
        let (event, key) = (event.clone(), attempt.request.key);
        let snapshot = policy::create_snapshot(attempt.policy, event.at);
        let notification_keys: Vec<_> =
            attempt.notifications.iter().map(|notification| notification.key).collect();
        let job = move |db: &Connection| {
            snapshots::insert_if_absent(db, &snapshot)?;
            notification_keys
                .iter()
                .try_for_each(|key| notifications::assign_to_wake(db, *key, event.id))?;
            events::upsert(db, &event, key, true)
        };
        self.store.write(Durability::Synced, job).await
    }

    /// Writes the event and the session's state in one transaction. `decision_context` is `None`
    /// for a recovered pending event.
    pub(super) async fn record_outcome(
        &self,
        event: WakeEvent,
        decision_context: Option<(IdempotencyKey, &Policy)>,
        retry_at: Option<Timestamp>,
    ) -> Result<()> {
        let key = decision_context
            .map(|(key, _)| key)
            .or(event.prompt_id)
            .unwrap_or_else(IdempotencyKey::random);
        let snapshot =
            decision_context.map(|(_, policy)| policy::create_snapshot(policy, event.at));
        let cooldown = self.config.heartbeat.wake_cooldown;
        // Only a manual wake needs a sync: a scheduled wake has no caller to reply to, and can be
        // recovered from the session's log.
        let is_manual = event.source == WakeSource::Manual;
        let job = move |db: &Connection| {
            snapshot.iter().try_for_each(|snapshot| snapshots::insert_if_absent(db, snapshot))?;
            events::upsert(db, &event, key, false)?;
            if event.result == WakeResult::Sent {
                daily_counts::add(db, &event.agent, event.at)?;
                notifications::mark_delivered_by_wake(db, event.id, event.at)?;
            }
            let row = event.session_id.map(|session| states::get(db, session)).transpose()?;
            let Some(states::WakeStateRow { mut state, .. }) = row.flatten() else { return Ok(()) };
            decision::apply_event(&mut state, &event, cooldown);
            if let Some(until) = retry_at {
                state.retry_schedule =
                    Some(RetrySchedule { until, snapshot_id: event.snapshot_id });
            }
            states::update(db, &state)
        };
        self.store
            .write(if is_manual { Durability::Synced } else { Durability::Derived }, job)
            .await
    }

    /// Notifies the user of a condition that blocks wakes and will not clear soon without action.
    pub(super) async fn raise_alerts(
        &self,
        event: &WakeEvent,
        inputs: &DecisionInputs<'_>,
    ) -> Result<()> {
        let WakeEvent { agent, session_id, at, .. } = event;
        let detail = event.detail.as_deref().unwrap_or_default();
        let (topic, fingerprint, notice) = match event.reason {
            WakeReason::HeartbeatRateLimited if inputs.daily_cap_until.is_some() => {
                let notice = format!(
                    "{agent}: {detail}. Its wakes resume as those become older than one day."
                );
                (AlertTopic::DailyCap(agent), at.strftime("%F").to_string(), notice)
            }
            WakeReason::HeartbeatInvalid => {
                let fingerprint =
                    event.digest.as_ref().map_or(detail, |digest| &digest.0).to_owned();
                let notice = format!(
                    "{agent} is not being woken: {detail}\nSee `midwatch heartbeat validate {agent}`."
                );
                (AlertTopic::InvalidPolicy(&inputs.policy.source_path), fingerprint, notice)
            }
            // A failed turn raises its own notice.
            WakeReason::SyntheticPromptFailed if event.turn.is_none() => {
                let notice = format!("{agent} could not be woken: {detail}");
                (AlertTopic::Delivery(agent), detail.to_owned(), notice)
            }
            WakeReason::WakeSent => {
                return self.clear_alert(AlertTopic::Delivery(agent).to_string()).await;
            }
            _ => return Ok(()),
        };
        self.raise_alert((topic.to_string(), fingerprint), *session_id, notice).await
    }

    /// Clears the invalid-policy notice if `policy` is now valid.
    pub(crate) async fn clear_invalid_policy_alert(&self, policy: &Policy) -> Result<()> {
        if policy.valid {
            self.clear_alert(AlertTopic::InvalidPolicy(&policy.source_path).to_string()).await?;
        }
        Ok(())
    }
}

/// Writes the outcome of a delivery into its event.
pub(super) fn apply_delivery_result(
    event: &mut WakeEvent,
    key: IdempotencyKey,
    delivered: Result<DeliveryReceipt>,
) {
    let failure = match delivered {
        Ok(DeliveryReceipt { session, turn, failure }) => {
            (event.session_id, event.turn, event.prompt_id) =
                (Some(session), Some(turn), Some(key));
            failure
        }
        Err(error) => Some(error),
    };
    event.reason = match failure.as_ref().map(|error| error.code) {
        None => WakeReason::WakeSent,
        Some(Code::SessionBusy) => WakeReason::SessionPromptActiveRace,
        Some(Code::SessionStopped) => WakeReason::SessionNotAttachable,
        Some(_) => WakeReason::SyntheticPromptFailed,
    };
    (event.result, event.detail) = (event.reason.to_result(), failure.map(|error| error.message));
}

impl DecisionInputs<'_> {
    /// Returns a human-readable detail for `reason`, if there is one.
    pub(crate) fn describe_reason(&self, reason: WakeReason) -> Option<String> {
        let (policy, config) = (self.policy, self.policy.config);
        let format_wake_count =
            |limit: std::num::NonZeroU32| format_count(limit.get() as usize, "wake");
        Some(match (reason, self.target) {
            (WakeReason::HeartbeatRateLimited, _) if self.daily_cap_until.is_some() => {
                format!(
                    "the agent has had {} in 24 hours (`max_wakes_per_day`)",
                    format_wake_count(config.max_wakes_per_day)
                )
            }
            (WakeReason::HeartbeatRateLimited, _) => {
                format!(
                    "this cycle has sent {} (`max_wakes_per_cycle`)",
                    format_wake_count(config.max_wakes_per_cycle)
                )
            }
            (WakeReason::HeartbeatInvalid, _) => policy
                .diagnostics
                .iter()
                .find(|diagnostic| diagnostic.severity == Severity::Error)?
                .to_string(),
            (
                WakeReason::QuietWindow | WakeReason::CooldownActive | WakeReason::WakeCoalesced,
                _,
            ) => self
                .find_earliest_allowed_time(self.now)
                .map_or("the policy's windows allow no time at all".into(), |time| {
                    format!("the next allowed time is {}", time.strftime("%F %T UTC"))
                }),
            (WakeReason::SessionUnhealthy, Target::Session(health)) => match &health.error {
                Some(error) => error.message.clone(),
                None => {
                    format!("the session is {}, and its health is {}", health.state, health.health)
                }
            },
            _ => return None,
        })
    }
}

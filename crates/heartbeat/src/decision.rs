//! Decides whether to send a wake and when the next one is due. These are pure functions of their
//! inputs.

use jiff::Timestamp;
use midwatch_api::HumanDuration;
use midwatch_api::heartbeat::{
    Health, HealthCondition, Policy, WakeEvent, WakeReason, WakeResult, WakeSource, WakeState,
};

use crate::{policy, time_windows};

pub(crate) const DAY: HumanDuration = HumanDuration::from_minutes(24 * 60);

/// All inputs of a wake decision.
#[derive(Debug, Clone, Copy)]
pub(crate) struct DecisionInputs<'a> {
    pub now: Timestamp,
    pub source: WakeSource,
    pub policy: &'a Policy,
    pub is_cycle_full: bool,
    /// When the agent's daily cap next allows a wake. `None` while the agent is under the cap.
    pub daily_cap_until: Option<Timestamp>,
    pub last_wake: Option<Timestamp>,
    pub target: &'a Target,
    pub condition: ConditionStatus,
}

/// The session that would receive the wake.
#[derive(Debug, Clone)]
pub(crate) enum Target {
    NotFound,
    NoEligibleSession,
    /// A new session is opened for the wake.
    New,
    Session(Health),
}

/// The status of the `wake_if` condition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConditionStatus {
    NotRun,
    /// `wake_if` found work to do, or no `wake_if` is configured.
    Met,
    NotMet,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Decision {
    Send,
    /// All other checks passed, so `wake_if` must run next.
    EvaluateCondition,
    Refuse(WakeReason),
}

impl DecisionInputs<'_> {
    /// Refuses with the first reason that applies: rate limit, policy, timing, target, `wake_if`.
    pub fn decide(&self) -> Decision {
        let is_limited = self.is_cycle_full || self.daily_cap_until.is_some();
        let refusal = is_limited
            .then_some(WakeReason::HeartbeatRateLimited)
            .or_else(|| find_inactive_reason(self.policy))
            .or_else(|| self.check_timing())
            .or_else(|| self.target.find_ineligible_reason());
        match (refusal, self.condition) {
            (Some(reason), _) => Decision::Refuse(reason),
            (None, ConditionStatus::NotMet) => Decision::Refuse(WakeReason::NothingToDo),
            (None, ConditionStatus::NotRun) => Decision::EvaluateCondition,
            (None, ConditionStatus::Met) => Decision::Send,
        }
    }

    fn check_timing(&self) -> Option<WakeReason> {
        let is_in_cooldown = self.cooldown_end().is_some_and(|end| self.now < end);
        match self.source {
            _ if !time_windows::is_allowed_at(&self.policy.preferences, self.now) => {
                Some(WakeReason::QuietWindow)
            }
            WakeSource::Manual => is_in_cooldown.then_some(WakeReason::CooldownActive),
            _ => is_in_cooldown.then_some(WakeReason::WakeCoalesced),
        }
    }

    fn cooldown_end(&self) -> Option<Timestamp> {
        self.last_wake.map(|last| self.policy.config.wake_cooldown.add_to(last))
    }

    /// Returns the first time at or after `from` that the daily cap, the cooldown and the time
    /// windows all allow.
    pub fn find_earliest_allowed_time(&self, from: Timestamp) -> Option<Timestamp> {
        let bounds = self.daily_cap_until.into_iter().chain(self.cooldown_end());
        time_windows::find_next_allowed_time(
            &self.policy.preferences,
            bounds.fold(from, Timestamp::max),
        )
    }

    /// Returns the retry time of a wake that was not sent. It is always later than `self.now`.
    ///
    /// `backlog` is the number of cycles needed to send the wakes that were deferred before this
    /// one.
    pub fn compute_retry_time(&self, reason: WakeReason, backlog: u32) -> Timestamp {
        let delay = self.policy.config.wake_cooldown.max(HumanDuration::from_seconds(1));
        let next_allowed =
            |from| self.find_earliest_allowed_time(from).unwrap_or_else(|| DAY.add_to(from));
        match (reason, self.target) {
            (WakeReason::HeartbeatRateLimited, _) if self.is_cycle_full => {
                HumanDuration::from(delay.as_duration().saturating_mul(backlog + 1))
                    .add_to(self.now)
            }
            (
                WakeReason::HeartbeatRateLimited
                | WakeReason::QuietWindow
                | WakeReason::WakeCoalesced,
                _,
            ) => next_allowed(self.now),
            // The health is unknown only just after the daemon has started, so retry soon.
            (_, Target::Session(Health { health: HealthCondition::Unknown, .. })) => {
                delay.add_to(self.now)
            }
            _ => self.policy.preferences.min_interval.add_to(self.now),
        }
    }
}

impl Target {
    /// Returns the reason why this target cannot receive a wake, if there is one.
    pub fn find_ineligible_reason(&self) -> Option<WakeReason> {
        match self {
            Self::NotFound => Some(WakeReason::SessionNotFound),
            Self::NoEligibleSession => Some(WakeReason::HeartbeatNoEligibleSession),
            Self::Session(health) if health.prompting => Some(WakeReason::SessionPromptActive),
            Self::Session(health) if !health.attachable => Some(WakeReason::SessionNotAttachable),
            Self::Session(health) if !health.eligible => Some(WakeReason::SessionUnhealthy),
            Self::Session(_) | Self::New => None,
        }
    }
}

/// Returns the reason why `policy` allows no wake at any time, if there is one.
pub(crate) fn find_inactive_reason(policy: &Policy) -> Option<WakeReason> {
    match policy {
        Policy { enabled: false, .. }
        | Policy { active: false, present: true, valid: true, .. } => {
            Some(WakeReason::HeartbeatDisabled)
        }
        Policy { present: false, .. } => Some(WakeReason::HeartbeatNoPolicy),
        Policy { valid: false, .. } => Some(WakeReason::HeartbeatInvalid),
        Policy { empty: true, .. } => Some(WakeReason::HeartbeatEmpty),
        _ => None,
    }
}

/// Returns the time of the next scheduled decision: the end of the interval or of the postponement,
/// whichever is later. Any number of missed intervals results in one wake.
pub(crate) fn compute_due_time(state: &WakeState, policy: &Policy) -> Timestamp {
    let interval_end =
        policy.preferences.min_interval.add_to(state.last_wake_at.unwrap_or(state.opened_at));
    let postponed = state
        .retry_schedule
        .filter(|retry| retry.snapshot_id == policy::compute_snapshot_id(policy));
    postponed.map_or(interval_end, |postponed| postponed.until.max(interval_end))
}

/// Updates `state` with the decision in `event`.
pub(crate) fn apply_event(state: &mut WakeState, event: &WakeEvent, cooldown: HumanDuration) {
    state.last_decision_at = Some(event.at);
    (state.last_result, state.last_reason) = (Some(event.result), Some(event.reason));
    state.last_detail.clone_from(&event.detail);
    match event.result {
        WakeResult::Sent => {
            state.last_wake_at = Some(event.at);
            state.next_allowed_at = Some(cooldown.add_to(event.at));
            (state.coalesced_count, state.retry_schedule) = (0, None);
            state.wake_if_digest = event.wake_if_digest.clone().or(state.wake_if_digest.take());
        }
        WakeResult::Coalesced => state.coalesced_count = state.coalesced_count.saturating_add(1),
        _ => {}
    }
}

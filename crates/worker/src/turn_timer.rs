//! The timeouts of a turn. They use the monotonic clock, so system suspend does not count.

use std::time::Duration;

use midwatch_api::status::Phase;
use midwatch_api::{Code, Error, HumanDuration};
use midwatch_config::Limits;

/// What the session is waiting for, which determines the timeouts that apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WaitReason {
    /// The user, the daemon, a provider backoff or the next turn. No timeout applies.
    External,
    AgentStart,
    Model,
    Tool,
    /// A check, which has its own timeout.
    Check,
}

impl WaitReason {
    pub fn from_phase(phase: Phase, is_blocked_externally: bool, has_open_tool: bool) -> Self {
        match phase {
            Phase::Starting => Self::AgentStart,
            Phase::Working if is_blocked_externally => Self::External,
            Phase::Working if has_open_tool => Self::Tool,
            Phase::Working => Self::Model,
            Phase::Checking => Self::Check,
            Phase::Queued | Phase::BackingOff | Phase::Cancelling | Phase::Ended(_) => {
                Self::External
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct TurnTimer {
    limits: Limits,
    elapsed: Duration,
    inactive_time: Duration,
}

impl TurnTimer {
    pub fn new(limits: Limits) -> Self {
        Self { limits, elapsed: Duration::ZERO, inactive_time: Duration::ZERO }
    }

    /// Adds `time` to the counters that apply to `wait_reason`.
    pub fn advance(&mut self, time: Duration, wait_reason: WaitReason) {
        if wait_reason != WaitReason::External {
            self.elapsed += time;
        }
        self.inactive_time = self
            .get_inactivity_timeout(wait_reason)
            .map_or(Duration::ZERO, |_| self.inactive_time + time);
    }

    pub fn record_activity(&mut self) {
        self.inactive_time = Duration::ZERO;
    }

    /// Returns the time until the next timeout, or `None` if no timeout applies to `wait_reason`.
    pub fn get_remaining_time(&self, wait_reason: WaitReason) -> Option<Duration> {
        let turn_remaining = self.limits.turn.as_duration().saturating_sub(self.elapsed);
        let inactivity_remaining = self
            .get_inactivity_timeout(wait_reason)
            .map(|limit| limit.as_duration().saturating_sub(self.inactive_time));
        (wait_reason != WaitReason::External).then(|| {
            inactivity_remaining.map_or(turn_remaining, |inactivity_remaining| {
                inactivity_remaining.min(turn_remaining)
            })
        })
    }

    /// Returns the error for an expired timeout, if there is one.
    pub fn get_timeout_error(&self, wait_reason: WaitReason) -> Option<Error> {
        self.get_remaining_time(wait_reason).filter(Duration::is_zero)?;
        let Limits { turn, start, tool, stall, .. } = self.limits;
        let (code, message) = match wait_reason {
            _ if self.elapsed >= turn.as_duration() => {
                (Code::TimeLimit, format!("the turn reached its limit of {turn}"))
            }
            WaitReason::AgentStart => {
                (Code::AgentUnresponsive, format!("the agent did not start within {start}"))
            }
            WaitReason::Tool => {
                (Code::Stalled, format!("stalled: a tool call was silent for {tool}"))
            }
            _ => (Code::Stalled, format!("stalled: the agent was silent for {stall}")),
        };
        Some(code.with_message(message))
    }

    fn get_inactivity_timeout(&self, wait_reason: WaitReason) -> Option<HumanDuration> {
        match wait_reason {
            WaitReason::AgentStart => Some(self.limits.start),
            WaitReason::Model => Some(self.limits.stall),
            WaitReason::Tool => Some(self.limits.tool),
            WaitReason::External | WaitReason::Check => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use WaitReason::{AgentStart, Check, External, Model, Tool};

    use super::*;

    /// Advances a timer by each of `waits`, in minutes, with activity between them. Returns the
    /// resulting timeout error code.
    fn simulate_waits(waits: &[(u64, WaitReason)]) -> Option<Code> {
        let mut timer = TurnTimer::new(Limits::default());
        for &(minutes, wait_reason) in waits {
            timer.record_activity();
            timer.advance(Duration::from_mins(minutes), wait_reason);
        }
        timer.get_timeout_error(waits.last()?.1).map(|error| error.code)
    }

    #[test]
    fn each_wait_reason_has_its_own_timeout() {
        assert_eq!(simulate_waits(&[(1, AgentStart)]), Some(Code::AgentUnresponsive));
        assert_eq!(simulate_waits(&[(14, Model), (14, Model)]), None);
        assert_eq!(simulate_waits(&[(15, Model)]), Some(Code::Stalled));
        assert_eq!(simulate_waits(&[(59, Tool)]), None);
        assert_eq!(simulate_waits(&[(60, Tool)]), Some(Code::Stalled));
        assert_eq!(simulate_waits(&[(239, Check), (1, Model)]), Some(Code::TimeLimit));
    }

    #[test]
    fn external_waits_do_not_count_toward_timeouts() {
        assert_eq!(simulate_waits(&[(10_000, External)]), None);
        assert_eq!(simulate_waits(&[(10_000, External), (14, Model)]), None);
    }
}

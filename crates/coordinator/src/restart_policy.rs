//! Decides when to remind an idle coordinator, when to replace it, and when to stop restarting it.

use jiff::Timestamp;
use midwatch_api::task::TaskRunId;
use midwatch_config::CoordinatorConfig;

/// The number of consecutive reminders after which a coordinator is replaced.
const MAX_REMINDERS: u32 = 3;
const MAX_DOUBLINGS: u32 = 6;

/// The pending work of a coordinator that has no active turn and no queued notifications.
#[derive(Debug, Default, Clone)]
pub struct PendingWork {
    /// Whether a run waits to be claimed.
    pub has_queued_run: bool,
    /// The runs that the coordinator has claimed, and that have no work in progress.
    pub stalled_runs: Vec<TaskRunId>,
    /// Whether work is in progress that will notify the coordinator when it ends.
    pub expects_notification: bool,
    /// Whether the coordinator's spawn budget allows another child.
    pub has_child_capacity: bool,
}

/// What the daemon does about an idle coordinator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IdleAction {
    /// Leaves the coordinator idle.
    Wait,
    /// Prompts the coordinator with its pending work.
    Remind,
    /// Stops the coordinator, so that a new one can start.
    Replace,
}

impl PendingWork {
    /// Returns whether there is neither a queued run nor a stalled run.
    pub fn is_empty(&self) -> bool {
        !self.has_queued_run && self.stalled_runs.is_empty()
    }

    /// Returns the action to take. `reminder_count` is the number of reminders since the
    /// coordinator last acted on a run.
    pub fn decide_action(&self, reminder_count: u32) -> IdleAction {
        let exceeded_reminders = reminder_count >= MAX_REMINDERS;
        if self.is_empty()
            || (self.expects_notification && (exceeded_reminders || !self.has_child_capacity))
        {
            IdleAction::Wait
        } else if exceeded_reminders {
            IdleAction::Replace
        } else {
            IdleAction::Remind
        }
    }
}

/// Tracks the coordinators of a workspace that have ended or failed to start since work was last
/// completed.
#[derive(Debug, Default, Clone)]
pub struct RestartState {
    /// The number of coordinators that ended or failed to start.
    pub failure_count: u32,
    /// The time of the latest failure.
    pub last_failure_at: Timestamp,
    /// The cause of the latest failure, if known.
    pub last_cause: Option<String>,
}

impl RestartState {
    /// Returns when the next coordinator may start, or `None` if `max_restarts` is exceeded. The
    /// first restart has no delay.
    pub fn get_next_start_time(&self, settings: &CoordinatorConfig) -> Option<Timestamp> {
        let compute_backoff =
            |doublings: u32| settings.backoff.scale_by_power_of_two(doublings.min(MAX_DOUBLINGS));
        let delay = self.failure_count.checked_sub(2).map(compute_backoff);
        let start = delay.map_or(Timestamp::MIN, |delay| delay.add_to(self.last_failure_at));
        (self.failure_count <= settings.max_restarts).then_some(start)
    }
}

#[cfg(test)]
mod tests {
    use midwatch_config::Config;

    use super::*;

    #[test]
    fn pending_work_waits_only_if_a_notification_is_expected() {
        for bits in 0..8 {
            let [has_queued_run, expects_notification, has_child_capacity] =
                [1, 2, 4].map(|bit| bits & bit != 0);
            let pending_work = PendingWork {
                has_queued_run,
                stalled_runs: Vec::new(),
                expects_notification,
                has_child_capacity,
            };
            let actions =
                [0, MAX_REMINDERS].map(|reminder_count| pending_work.decide_action(reminder_count));
            let expected = match (has_queued_run, expects_notification, has_child_capacity) {
                (false, ..) | (true, true, false) => [IdleAction::Wait, IdleAction::Wait],
                (true, true, true) => [IdleAction::Remind, IdleAction::Wait],
                (true, false, _) => [IdleAction::Remind, IdleAction::Replace],
            };
            assert_eq!(actions, expected, "{pending_work:?}");
        }
    }

    #[test]
    fn restarts_back_off_and_stop_at_the_limit() {
        let settings = Config::default().resolve_coordinator("/app".as_ref());
        let delays = [0, 1, 2, 3, 4].map(|count| {
            let start = RestartState { failure_count: count, ..RestartState::default() }
                .get_next_start_time(&settings);
            start.map(|start| start.as_second().max(0))
        });
        assert_eq!(delays, [Some(0), Some(0), Some(10), Some(20), None]);
    }
}

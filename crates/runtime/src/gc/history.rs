//! The history of GC runs, which measures age without trusting the wall clock.
//!
//! Each run credits the time since the previous run, up to twice the GC interval. So a clock that
//! jumps years ahead brings a removal forward by at most two days.

use std::time::Duration;

use jiff::Timestamp;
use midwatch_api::HumanDuration;
use serde::{Deserialize, Serialize};

const RUNS_PER_RETENTION: u32 = 30;
const MIN_INTERVAL: Duration = Duration::from_millis(250);
const MAX_INTERVAL: Duration = Duration::from_hours(24);

/// Returns the time between two GC runs.
pub(super) fn compute_interval(retention: Option<HumanDuration>) -> HumanDuration {
    let fraction =
        retention.map_or(MAX_INTERVAL, |period| period.as_duration() / RUNS_PER_RETENTION);
    fraction.clamp(MIN_INTERVAL, MAX_INTERVAL).into()
}

/// GC runs, oldest first, starting at the newest one that is a full retention period old.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct GcHistory(Vec<GcRun>);

#[derive(Debug, Serialize, Deserialize)]
struct GcRun {
    at: Timestamp,
    /// The time that is assumed to have elapsed since the previous run.
    credit: HumanDuration,
}

impl From<Timestamp> for GcHistory {
    fn from(at: Timestamp) -> Self {
        Self(vec![GcRun { at, credit: HumanDuration::from_seconds(0) }])
    }
}

impl GcHistory {
    pub fn get_last_run_time(&self) -> Timestamp {
        self.0.last().map_or(Timestamp::MIN, |run| run.at)
    }

    /// Returns how far `now` is ahead of the latest time that is plausible given the recorded runs.
    pub fn estimate_clock_uncertainty(&self, now: Timestamp) -> HumanDuration {
        let mut age = MAX_INTERVAL * 2;
        let uncertainties = self.0.iter().rev().map(|run| {
            let latest = HumanDuration::from(age).add_to(run.at);
            age += run.credit.as_duration();
            HumanDuration::between(latest, now)
        });
        uncertainties.max().unwrap_or(HumanDuration::from_seconds(0))
    }

    /// Records a run at `now`. Returns the time before which everything is at least `retention`
    /// old, or `None` if the history does not span `retention` yet.
    pub fn record_run(&mut self, now: Timestamp, retention: HumanDuration) -> Option<Timestamp> {
        let max_credit = HumanDuration::from(compute_interval(Some(retention)).as_duration() * 2);
        self.0.push(GcRun {
            at: now,
            credit: HumanDuration::between(self.get_last_run_time(), now).min(max_credit),
        });
        let mut age = Duration::ZERO;
        let cutoff_index = self.0.iter().rposition(|run| {
            let is_old = age >= retention.as_duration();
            age += run.credit.as_duration();
            is_old
        })?;
        self.0.drain(..cutoff_index);
        // Work that ended while the clock was behind has early timestamps, so take the minimum.
        self.0.iter().map(|run| run.at).chain([retention.subtract_from(now)]).min()
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    const MONTH: HumanDuration = HumanDuration::from_minutes(30 * 24 * 60);

    /// Simulates one GC run a day, with work that ends each day, on a clock that is off by
    /// `error(day)` days. Returns the day on which each day's work is removed.
    fn simulate_removal_days(days: i64, error: impl Fn(i64) -> i64) -> Vec<Option<i64>> {
        let clock =
            |day| Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * (day + error(day)));
        let mut history = GcHistory::from(clock(0));
        let cutoffs: Vec<_> =
            (1..days).map(|day| (day, history.record_run(clock(day), MONTH))).collect();
        let removal = |ended| {
            let is_past = |&&(day, day_cutoff): &&_| day > ended && day_cutoff > Some(clock(ended));
            cutoffs.iter().find(is_past).map(|&(day, _)| day)
        };
        (0..days).map(removal).collect()
    }

    #[test]
    fn with_an_accurate_clock_work_is_removed_the_day_after_its_retention() {
        let expected: Vec<_> = (31..100).map(Some).chain([None; 31]).collect();
        assert_eq!(simulate_removal_days(100, |_| 0), expected);
    }

    #[test]
    fn no_jump_of_the_clock_removes_work_more_than_a_day_early_or_ends_the_removals() {
        for jump in [-20_000, -400, -10, 10, 400, 20_000] {
            for length in [1, 5, 50, 1000] {
                let removals = simulate_removal_days(250, |day| {
                    if (40..40 + length).contains(&day) { jump } else { 0 }
                });
                for (ended, removed) in (0..).zip(&removals) {
                    let age = removed.map(|day| day - ended);
                    assert!(
                        age.is_none_or(|age| age >= 29),
                        "{jump} for {length}: {ended} {age:?}"
                    );
                }
                assert!(removals[200].is_some(), "{jump} for {length}");
            }
        }
    }
}

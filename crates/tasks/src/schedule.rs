//! Schedules, which add a task at each occurrence of a cron expression.

mod cron;
mod table;

use jiff::Timestamp;
use midwatch_api::schedule::{Firing, FiringOutcome, Schedule};

pub use self::cron::Cron;
pub(crate) use self::table::*;

const MAX_HISTORY_LENGTH: usize = 20;

/// Records `outcome` for the occurrence that was due, and schedules the first one after `now`.
/// Other missed occurrences are skipped.
pub fn record_firing(schedule: &mut Schedule, cron: &Cron, outcome: FiringOutcome, now: Timestamp) {
    if let FiringOutcome::Added(task) = outcome {
        schedule.last_task = Some(task);
    }
    schedule.history.extend(schedule.next_at.map(|due| Firing { due, outcome }));
    schedule.history.drain(..schedule.history.len().saturating_sub(MAX_HISTORY_LENGTH));
    schedule.next_at = cron.find_next_occurrence(now);
}

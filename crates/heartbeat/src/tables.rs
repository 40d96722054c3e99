//! The heartbeat tables. Each function runs one or two statements in the caller's transaction.

pub(crate) mod alert_state;
pub(crate) mod daily_counts;
pub mod events;
pub(crate) mod notifications;
pub mod revisions;
pub mod snapshots;
pub mod states;

use jiff::Timestamp;
use midwatch_api::HumanDuration;
use midwatch_api::heartbeat::WakeState;
use midwatch_store::rusqlite::{OptionalExtension, Result};
use midwatch_store::{Connection, Select};

/// Deletes records older than `retention`, and returns when the next deletion is due.
pub(crate) fn delete_expired(
    db: &Connection,
    retention: HumanDuration,
    now: Timestamp,
) -> Result<Option<Timestamp>> {
    let cutoff = retention.subtract_from(now);
    notifications::delete_expired(db, cutoff)?;
    for snapshot in events::delete_expired(db, cutoff)? {
        snapshots::remove_if_unused(db, snapshot)?;
    }
    // Add a grace period, so that events are deleted in batches and do not each wake the daemon.
    let grace =
        HumanDuration::from(retention.as_duration() / 8).max(HumanDuration::from_seconds(1));
    Ok(events::find_oldest_time(db)?.map(|oldest| grace.add_to(retention.add_to(oldest))))
}

/// Shifts the stored wake times by `jump`, after the wall clock was set back by that amount.
pub fn shift_timestamps(db: &Connection, jump: jiff::SignedDuration) -> Result<()> {
    let shifted = |time: Timestamp| time.checked_add(jump).unwrap_or(time);
    for mut state in db.select_json_column::<WakeState>("SELECT state FROM wake_states", [])? {
        state.opened_at = shifted(state.opened_at);
        state.last_wake_at = state.last_wake_at.map(shifted);
        (state.next_allowed_at, state.retry_schedule) = (state.next_allowed_at.map(shifted), None);
        states::update(db, &state)?;
    }
    db.execute("UPDATE wake_daily_counts SET at = at + 1000 * ?", [jump.as_secs()])?;
    states::mark_all_dirty(db).map(drop)
}

/// Runs a query that selects one timestamp in milliseconds. Returns `None` if there is no row.
fn query_timestamp(
    db: &Connection,
    sql: &str,
    values: impl midwatch_store::rusqlite::Params,
) -> Result<Option<Timestamp>> {
    let millisecond = db.prepare_cached(sql)?.query_row(values, |row| row.get(0)).optional()?;
    Ok(millisecond.map(|value| Timestamp::from_millisecond(value).unwrap_or(Timestamp::MAX)))
}

/// Rounds `time` up to milliseconds, so that a row is never due before its exact time.
fn ceil_to_millisecond(time: Timestamp) -> i64 {
    time.as_millisecond() + i64::from(time.subsec_nanosecond() % 1_000_000 > 0)
}

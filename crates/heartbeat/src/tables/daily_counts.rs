//! The `wake_daily_counts` table: each agent's wakes in the last 24 hours.

use std::num::NonZeroU32;

use jiff::Timestamp;
use midwatch_store::Connection;
use midwatch_store::rusqlite::Result;

use super::{ceil_to_millisecond, query_timestamp};
use crate::decision::DAY;

/// Records a wake of `agent`, and deletes its wakes that are at least 24 hours older.
pub fn add(db: &Connection, agent: &str, at: Timestamp) -> Result<()> {
    let mut delete =
        db.prepare_cached("DELETE FROM wake_daily_counts WHERE agent = ? AND at <= ?")?;
    delete.execute((agent, DAY.subtract_from(at).as_millisecond()))?;
    let mut insert =
        db.prepare_cached("INSERT INTO wake_daily_counts (agent, at) VALUES (?, ?)")?;
    insert.execute((agent, ceil_to_millisecond(at))).map(drop)
}

/// Returns the number of wakes of `agent` in the 24 hours before `now`.
pub fn count_last_day(db: &Connection, agent: &str, now: Timestamp) -> Result<u32> {
    let sql = "SELECT count(*) FROM wake_daily_counts WHERE agent = ? AND at > ?";
    db.prepare_cached(sql)?
        .query_row((agent, DAY.subtract_from(now).as_millisecond()), |row| row.get(0))
}

/// Returns when `agent` will be under `cap` again, or `None` if it is under `cap` now.
pub fn find_cap_expiry(
    db: &Connection,
    agent: &str,
    cap: NonZeroU32,
    now: Timestamp,
) -> Result<Option<Timestamp>> {
    let sql = "SELECT at FROM wake_daily_counts WHERE agent = ? ORDER BY at DESC LIMIT 1 OFFSET ?";
    let oldest = query_timestamp(db, sql, (agent, cap.get() - 1))?;
    Ok(oldest.map(|oldest| DAY.add_to(oldest)).filter(|&until| until > now))
}

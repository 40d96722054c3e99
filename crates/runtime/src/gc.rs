//! The schedule of garbage collection, and what the services share to remove their old work.

mod history;

use std::io;

use jiff::Timestamp;
use midwatch_api::{HumanDuration, Result, clock};
use midwatch_config::Retention;
use midwatch_store::{Connection, Durability, Json, rusqlite};

use self::history::{GcHistory, compute_interval};
use crate::Runtime;
use crate::timer::Timer;

/// The maximum number of rows that one transaction deletes, so that no other write waits for long.
pub const GC_BATCH_SIZE: u32 = 128;
/// The minimum delay of the first run, so that a new daemon serves its first caller first.
const STARTUP_DELAY: HumanDuration = HumanDuration::from_minutes(1);

/// Initializes the GC history of a new database.
pub fn initialize_history(db: &Connection) -> rusqlite::Result<()> {
    db.execute("INSERT INTO gc_state VALUES (?)", [Json(GcHistory::from(clock::now()))]).map(drop)
}

fn load_history(db: &Connection) -> rusqlite::Result<GcHistory> {
    db.query_row("SELECT history FROM gc_state", [], |row| row.get(0).map(|Json(history)| history))
}

/// Returns how far the wall clock may have jumped forward, judging by past GC runs.
pub fn estimate_clock_uncertainty(db: &Connection) -> rusqlite::Result<HumanDuration> {
    Ok(load_history(db)?.estimate_clock_uncertainty(clock::now()))
}

/// Sets the GC timer when the daemon starts.
pub async fn schedule_first_run(runtime: &Runtime) -> Result<()> {
    let interval = compute_interval(runtime.load_config().retention.period());
    let set_timer = move |db: &Connection| {
        let earliest = STARTUP_DELAY.min(interval).add_to(clock::now());
        Timer::GarbageCollection.set_no_later_than(
            db,
            interval.add_to(load_history(db)?.get_last_run_time()).max(earliest),
        )
    };
    runtime.store.write(Durability::Derived, set_timer).await
}

/// Records a run, and sets the timer for the next. Returns the time before which finished work may
/// be removed, if there is one.
pub async fn begin_run(runtime: &Runtime) -> Result<Option<Timestamp>> {
    // Remove nothing if the config is unreadable, since its retention may be `forever`.
    let retention = runtime.load_valid_config().ok().and_then(|config| config.retention.period());
    let record_run = move |db: &Connection| {
        let (now, mut history) = (clock::now(), load_history(db)?);
        // The run is recorded even if retention is disabled.
        let cutoff = history
            .record_run(now, retention.unwrap_or(Retention::DEFAULT_PERIOD))
            .filter(|_| retention.is_some());
        db.execute("UPDATE gc_state SET history = ?", [Json(history)])?;
        Timer::GarbageCollection.set(db, compute_interval(retention).add_to(now)).map(|()| cutoff)
    };
    runtime.store.write(Durability::Derived, record_run).await
}

/// Deletes those of the oldest batch of closed inbox items that were added before `cutoff`.
/// Returns the number of deleted rows.
pub fn delete_old_inbox_items(db: &Connection, cutoff: Timestamp) -> rusqlite::Result<usize> {
    let sql = "DELETE FROM inbox WHERE unixepoch(item ->> 'added_at') < ? AND position IN
                   (SELECT position FROM inbox WHERE outcome NOT NULL ORDER BY position LIMIT ?)";
    db.prepare_cached(sql)?.execute((cutoff.as_second(), GC_BATCH_SIZE))
}

/// Treats `NotFound` as success in the `result` of a file removal.
pub fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

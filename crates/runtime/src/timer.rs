//! Durable timers. Each is a row of the `timers` table, so it survives restarts. One loop fires
//! them, and sleeps between due times.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use jiff::Timestamp;
use midwatch_api::{HumanDuration, Result, clock};
use midwatch_process::crash_point;
use midwatch_store::rusqlite::{self, OptionalExtension};
use midwatch_store::{Connection, Durability, Json, WatchedTable};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::Runtime;

/// The longest sleep while work depends on a timer. Due times are wall-clock times, and the
/// monotonic clock that `sleep` uses stops while the machine is suspended.
const WALL_CLOCK_POLL_INTERVAL: Duration = Duration::from_mins(1);
/// The delay before a timer whose handler failed fires again.
const TIMER_RETRY_DELAY: HumanDuration = HumanDuration::from_seconds(10);
/// The maximum number of timers that fire concurrently.
const BATCH_SIZE: u32 = 64;

/// A durable timer. Its serialized value is its key, so setting it again replaces its due time.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Timer {
    /// The backoff of this provider has expired, and no turn has hit the limit again since.
    #[serde(rename = "hold_over")]
    BackoffExpired(String),
    /// The lease or the backoff of some task's run has ended.
    TasksDue,
    /// The scheduler must re-evaluate the tasks that are blocked.
    Dispatch,
    /// This schedule is due.
    Schedule(midwatch_api::ScheduleId),
    /// A session is due for a wake, or old wake events for removal.
    Wakes,
    /// The health of this session may have changed, which calls the `session.health` hook.
    Health(midwatch_api::SessionId),
    /// The lifetime of the session that was opened with this key has expired.
    #[serde(rename = "expiry")]
    SessionExpiry(midwatch_api::IdempotencyKey),
    /// A sleep step of this workflow run has ended.
    Workflow(midwatch_api::workflow::WorkflowRunId),
    /// The delay before this workspace's next coordinator starts has elapsed.
    #[serde(rename = "coordinate")]
    ReconcileWorkspace(std::path::PathBuf),
    /// Garbage collection is due.
    #[serde(rename = "retention")]
    GarbageCollection,
}

impl Timer {
    /// Sets the due time to `due`, unless the timer has an earlier one that is still in the future.
    pub fn set_no_later_than(&self, db: &Connection, due: Timestamp) -> rusqlite::Result<()> {
        // A timer that is already due may be firing, and would be deleted afterwards. Incrementing
        // `version` makes it fire again.
        let sql = "INSERT INTO timers (timer, due, set_at) VALUES (?1, ?2, ?3)
                   ON CONFLICT DO UPDATE SET due = min(due, ?2), version = version + 1, set_at = ?3
                   WHERE ?2 < due OR due <= ?3";
        let values = (Json(self), due.as_millisecond() + 1, clock::now().as_millisecond());
        db.prepare_cached(sql)?.execute(values).map(drop)
    }

    /// Sets the due time to `due`, replacing any previous one.
    pub fn set(&self, db: &Connection, due: Timestamp) -> rusqlite::Result<()> {
        let sql = "INSERT INTO timers (timer, due, set_at) VALUES (?1, ?2, ?3)
                   ON CONFLICT DO UPDATE SET due = ?2, version = version + 1, set_at = ?3";
        // Rounded up, so that the timer never fires early.
        let values = (Json(self), due.as_millisecond() + 1, clock::now().as_millisecond());
        db.prepare_cached(sql)?.execute(values).map(drop)
    }
}

/// Calls `fire` for each due timer: at least once, and again after a crash or an error. Later
/// timers wait for `fire` to return, so it must spawn a task for long work.
pub async fn run_timers(
    runtime: &Arc<Runtime>,
    fire: impl AsyncFn(Timer) -> Result<()>,
) -> Infallible {
    let mut timer_writes = runtime.store.subscribe_to_writes(WatchedTable::Timers);
    loop {
        let wait = fire_due_timers(runtime, &fire).await.unwrap_or_else(|error| {
            tracing::error!("cannot run the timer: {error}");
            Some(TIMER_RETRY_DELAY.as_duration())
        });
        tokio::select! {
            () = timer_writes.wait_for_write() => {}
            Some(()) = OptionFuture::from(wait.map(sleep)) => {}
        }
    }
}

/// Fires one batch of due timers. Returns the delay until the next poll, or `None` if no timer is
/// set.
async fn fire_due_timers(
    runtime: &Arc<Runtime>,
    fire: &impl AsyncFn(Timer) -> Result<()>,
) -> Result<Option<Duration>> {
    let now = clock::now();
    // `now` is read first, so that a forward clock jump after this call cannot fire timers early.
    runtime.sync_clock().await?;
    let due_timers = runtime.store.read(|db| list_due_timers(db, now.min(clock::now())))?;
    let firings = join_all(due_timers.into_iter().map(async |(timer, version)| {
        let result = fire(timer.clone()).await;
        crash_point("timer.fired");
        let has_failed = result.inspect_err(|error| tracing::error!("{timer:?}: {error}")).is_err();
        let finish = move |db: &Connection| {
            if has_failed {
                return timer.set(db, TIMER_RETRY_DELAY.add_to(clock::now()));
            }
            // A timer that was set again while it fired has a newer `version`, and is not deleted.
            let mut remove =
                db.prepare_cached("DELETE FROM timers WHERE timer = ? AND version = ?")?;
            remove.execute((Json(timer), version)).map(drop)
        };
        runtime.store.write(Durability::Derived, finish).await
    }));
    firings.await.into_iter().collect::<Result<()>>()?;
    let next = runtime.store.read(find_next_due_time)?;
    let max_delay = if runtime.store.read(has_urgent_timer)? {
        WALL_CLOCK_POLL_INTERVAL
    } else {
        Duration::MAX
    };
    Ok(next.map(|due| HumanDuration::between(clock::now(), due).as_duration().min(max_delay)))
}

/// Returns whether any timer other than garbage collection is set. That one is always set, and may
/// fire late.
fn has_urgent_timer(db: &Connection) -> rusqlite::Result<bool> {
    db.prepare_cached("SELECT 1 FROM timers WHERE timer != ?")?
        .exists([Json(Timer::GarbageCollection)])
}

/// Makes every timer due at `now`. Each handler sets its timer again if it fired early, except that
/// of a session's expiry.
pub(crate) fn make_all_due(db: &Connection, now: Timestamp) -> rusqlite::Result<()> {
    let sql = "UPDATE timers SET due = ?1, set_at = ?1, version = version + 1";
    db.execute(sql, [now.as_millisecond()]).map(drop)
}

/// Returns the latest wall-clock time at which a stored timer was set.
pub(crate) fn find_last_set_time(db: &Connection) -> rusqlite::Result<Option<Timestamp>> {
    let last: Option<i64> = db.query_row("SELECT max(set_at) FROM timers", [], |row| row.get(0))?;
    Ok(last.and_then(|last| Timestamp::from_millisecond(last).ok()))
}

fn list_due_timers(db: &Connection, now: Timestamp) -> rusqlite::Result<Vec<(Timer, i64)>> {
    let sql = "SELECT timer, version FROM timers WHERE due <= ? ORDER BY due LIMIT ?";
    let mut select = db.prepare_cached(sql)?;
    let rows = select.query_map((now.as_millisecond(), BATCH_SIZE), |row| row.try_into())?;
    rows.map(|row| row.map(|(Json(timer), version)| (timer, version))).collect()
}

fn find_next_due_time(db: &Connection) -> rusqlite::Result<Option<Timestamp>> {
    let mut select = db.prepare_cached("SELECT due FROM timers ORDER BY due LIMIT 1")?;
    let due = select.query_row([], |row| row.get(0)).optional()?;
    Ok(due.map(|due| Timestamp::from_millisecond(due).unwrap_or(Timestamp::MAX)))
}

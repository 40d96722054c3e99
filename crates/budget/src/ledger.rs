//! The ledger of usage: the turns, tokens and cost in the `turn_usage` table.

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use midwatch_api::session::{SessionSnapshot, SessionSpec};
use midwatch_api::usage::{Grouping, UsageRow, UsageTotals};
use midwatch_api::{Seq, SessionId, TaskId};
use midwatch_store::rusqlite::{Result, Row};
use midwatch_store::{Connection, Select, Text};

const TOTALS_COLUMNS: &str = "total(turns), total(tokens), total(cost)";

/// Returns the date of `time` in the system time zone.
pub fn to_local_date(time: Timestamp) -> Date {
    time.to_zoned_datetime(TimeZone::system()).date()
}

/// Records the usage of the ended turn in `snapshot`, unless that turn is already recorded.
pub fn record_turn_usage(db: &Connection, snapshot: &SessionSnapshot) -> Result<()> {
    let UsageTotals { turns, tokens, cost } = UsageTotals::from_turn(&snapshot.turn);
    let day = to_local_date(snapshot.turn.ended_at.unwrap_or(snapshot.turn.queued_at));
    let tokens = i64::try_from(tokens).unwrap_or(i64::MAX);
    let values = (
        Text(snapshot.id),
        snapshot.turn.number.0,
        Text(day),
        &snapshot.agent,
        turns,
        tokens,
        cost,
    );
    let sql = "INSERT OR IGNORE INTO turn_usage VALUES (?, ?, ?, ?, NULL, ?, ?, ?)";
    db.prepare_cached(sql)?.execute(values).map(drop)
}

/// Records the `cost` that the session with `spec` reported between two turns, in the event `seq`
/// at `time`, unless that event is already recorded.
pub fn record_idle_cost(
    db: &Connection,
    spec: &SessionSpec,
    seq: Seq,
    time: Timestamp,
    cost: f64,
) -> Result<()> {
    // The negated sequence number is a key that no turn has.
    let key = -seq.0.cast_signed();
    let values = (Text(spec.id), key, Text(to_local_date(time)), &spec.agent, cost);
    let sql = "INSERT OR IGNORE INTO turn_usage VALUES (?, ?, ?, ?, NULL, 0, 0, ?)";
    db.prepare_cached(sql)?.execute(values).map(drop)
}

/// Returns the task that the latest turn of `session` is charged to, if any.
pub fn find_charged_task(db: &Connection, session: SessionId) -> Result<Option<TaskId>> {
    let sql = "SELECT task FROM (
                   SELECT task FROM turn_usage WHERE session = ? ORDER BY turn DESC LIMIT 1
               ) WHERE task IS NOT NULL";
    Ok(db.select_text_column(sql, [Text(session)])?.pop())
}

/// Assigns the uncharged turns of `session` to `task`. Returns their usage, or `None` if there are
/// no such turns.
pub fn charge_session(
    db: &Connection,
    session: SessionId,
    task: TaskId,
) -> Result<Option<UsageTotals>> {
    let sql = format!("SELECT {TOTALS_COLUMNS} FROM turn_usage WHERE session = ? AND task IS NULL");
    let usage = db.prepare_cached(&sql)?.query_row([Text(session)], read_totals)?;
    let sql = "UPDATE turn_usage SET task = ? WHERE session = ? AND task IS NULL";
    let turn_count = db.prepare_cached(sql)?.execute((Text(task), Text(session)))?;
    Ok((turn_count > 0).then_some(usage))
}

/// Returns whether `session` has a recorded turn that is not charged to any task.
pub fn has_uncharged_turns(db: &Connection, session: SessionId) -> Result<bool> {
    db.prepare_cached("SELECT 1 FROM turn_usage WHERE session = ? AND task IS NULL")?
        .exists([Text(session)])
}

/// Returns the usage of `session` on `day`.
pub fn get_session_usage_on_day(
    db: &Connection,
    session: SessionId,
    day: Date,
) -> Result<UsageTotals> {
    let sql = format!("SELECT {TOTALS_COLUMNS} FROM turn_usage WHERE session = ? AND +day = ?");
    db.prepare_cached(&sql)?.query_row((Text(session), Text(day)), read_totals)
}

/// Returns the usage that each session has charged to `task`, ordered by each session's first turn.
pub fn list_task_usage_by_session(
    db: &Connection,
    task: TaskId,
) -> Result<Vec<(SessionId, UsageTotals)>> {
    let sql = format!(
        "SELECT {TOTALS_COLUMNS}, session FROM turn_usage WHERE task = ?
         GROUP BY session ORDER BY min(rowid)"
    );
    let row = |row: &Row<'_>| Ok((row.get(3).map(|Text(session)| session)?, read_totals(row)?));
    db.prepare_cached(&sql)?.query_map([Text(task)], row)?.collect()
}

/// Returns the usage on `day` that is charged to tasks.
pub fn get_task_usage_on_day(db: &Connection, day: Date) -> Result<UsageTotals> {
    let sql = format!("SELECT {TOTALS_COLUMNS} FROM turn_usage WHERE day = ? AND task IS NOT NULL");
    db.prepare_cached(&sql)?.query_row([Text(day)], read_totals)
}

/// Returns the usage of all ended turns of `session`.
pub fn get_session_usage(db: &Connection, session: SessionId) -> Result<UsageTotals> {
    db.prepare_cached(&format!("SELECT {TOTALS_COLUMNS} FROM turn_usage WHERE session = ?"))?
        .query_row([Text(session)], read_totals)
}

/// Returns the highest cost per attempt among the 50 latest records, or `None` if there are none.
pub fn estimate_turn_cost(db: &Connection) -> Result<Option<f64>> {
    let sql = "SELECT max(cost / turns)
               FROM (SELECT cost, turns FROM turn_usage
                     WHERE turns > 0 ORDER BY rowid DESC LIMIT 50)";
    db.prepare_cached(sql)?.query_row([], |row| row.get(0))
}

/// Returns the usage from the date `since`, grouped by `grouping`. Returns at most 1000 rows,
/// without titles.
pub fn build_usage_report(
    db: &Connection,
    grouping: Grouping,
    since: Date,
) -> Result<Vec<UsageRow>> {
    let (table, order) = match grouping {
        Grouping::Day => ("daily_usage", "day"),
        Grouping::Agent => ("daily_usage", "total(turns)"),
        Grouping::Task => ("turn_usage", "total(turns)"),
    };
    let sql = format!(
        "SELECT {TOTALS_COLUMNS}, {grouping} FROM {table}
         WHERE day >= ? AND {grouping} IS NOT NULL
         GROUP BY {grouping} ORDER BY {order} DESC LIMIT 1000"
    );
    let row =
        |row: &Row<'_>| Ok(UsageRow { spent: read_totals(row)?, group: row.get(3)?, title: None });
    db.prepare_cached(&sql)?.query_map([Text(since)], row)?.collect()
}

/// Reads the usage totals from `row`. SQLite sums them as floats, so that no count from an agent
/// can overflow.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the casts saturate")]
fn read_totals(row: &Row<'_>) -> Result<UsageTotals> {
    let (turns, tokens): (f64, f64) = (row.get(0)?, row.get(1)?);
    Ok(UsageTotals { turns: turns as u32, tokens: tokens as u64, cost: row.get(2)? })
}

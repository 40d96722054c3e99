//! SQL for the `sessions` and `turns` tables, which index the session logs.

use std::collections::BTreeSet;

use midwatch_api::page::PageRequest;
use midwatch_api::session::{SessionSnapshot, SessionSpec};
use midwatch_api::{IdempotencyKey, Seq, SessionId, TurnNumber};
use midwatch_session::State;
use midwatch_store::rusqlite::{OptionalExtension, Result, Row};
use midwatch_store::{Connection, Json, PageQuery, Select, Text};

const SELECT_DEFAULT_TURNS: &str = "SELECT snapshot, status FROM sessions
    CROSS JOIN turns ON session = id AND number = default_turn";

/// Inserts the row of the session with `spec`, opened by the request with `key`.
pub(crate) fn insert_session(
    db: &Connection,
    spec: &SessionSpec,
    key: IdempotencyKey,
) -> Result<()> {
    let mut insert =
        db.prepare_cached("INSERT INTO sessions (id, name, agent, key) VALUES (?, ?, ?, ?)")?;
    insert.execute((Text(spec.id), &spec.name, &spec.agent, Text(key))).map(drop)
}

/// Stores the session's status, its indexed sequence number and the snapshots of its open turns.
pub(crate) fn update_session(db: &Connection, state: &State) -> Result<()> {
    let sql = "UPDATE sessions SET indexed_seq = ?, status = ?, default_turn = ?, ended_at = ?
               WHERE id = ?";
    let ended_at = state.idle_since().map(jiff::Timestamp::as_millisecond);
    let seq = state.seq.0.cast_signed();
    let values =
        (seq, Text(state.get_status()), state.get_default_turn().0, ended_at, Text(state.spec.id));
    db.prepare_cached(sql)?.execute(values)?;
    state.open_turns().try_for_each(|turn| upsert_turn(db, &state.build_snapshot(turn.clone())))
}

pub(crate) fn upsert_turn(db: &Connection, snapshot: &SessionSnapshot) -> Result<()> {
    let sql = "INSERT INTO turns (session, number, snapshot) VALUES (?, ?, ?)
               ON CONFLICT DO UPDATE SET snapshot = excluded.snapshot";
    let values = (Text(snapshot.id), snapshot.turn.number.0, Json(snapshot));
    db.prepare_cached(sql)?.execute(values).map(drop)
}

/// Sets whether a restarted daemon must spawn a supervisor for session `id`.
pub(crate) fn set_needs_recovery(
    db: &Connection,
    id: SessionId,
    needs_recovery: bool,
) -> Result<()> {
    let mut update = db.prepare_cached("UPDATE sessions SET needs_recovery = ? WHERE id = ?")?;
    update.execute((needs_recovery, Text(id))).map(drop)
}

/// Returns the last indexed sequence number of session `id`, and whether it needs recovery.
pub(crate) fn get_progress(db: &Connection, id: SessionId) -> Result<(Seq, bool)> {
    let mut select =
        db.prepare_cached("SELECT indexed_seq, needs_recovery FROM sessions WHERE id = ?")?;
    select
        .query_row([Text(id)], |row| Ok((Seq(row.get::<_, i64>(0)?.cast_unsigned()), row.get(1)?)))
}

/// Returns whether session `id` has a row.
pub(crate) fn has_session(db: &Connection, id: SessionId) -> Result<bool> {
    db.prepare_cached("SELECT 1 FROM sessions WHERE id = ?")?.exists([Text(id)])
}

/// Replaces `key` with a random key, so that another session can use it.
pub(crate) fn release_key(db: &Connection, key: IdempotencyKey) -> Result<()> {
    let mut update = db.prepare_cached("UPDATE sessions SET key = ? WHERE key = ?")?;
    update.execute((Text(IdempotencyKey::random()), Text(key))).map(drop)
}

pub(crate) fn list_needing_recovery(db: &Connection) -> Result<BTreeSet<SessionId>> {
    db.select_text_column("SELECT id FROM sessions WHERE needs_recovery", [])
        .map(BTreeSet::from_iter)
}

/// Returns the session that was opened by the request with `key`.
pub fn find_by_key(db: &Connection, key: IdempotencyKey) -> Result<Option<SessionId>> {
    Ok(db.select_text_column("SELECT id FROM sessions WHERE key = ?", [Text(key)])?.pop())
}

/// Returns the two newest sessions with `name`.
pub(crate) fn find_by_name(db: &Connection, name: &str) -> Result<Vec<SessionId>> {
    db.select_text_column(
        "SELECT id FROM sessions WHERE name = ? ORDER BY position DESC LIMIT 2",
        [name],
    )
}

/// Returns up to five sessions whose id starts with `prefix`.
pub(crate) fn find_by_id_prefix(db: &Connection, prefix: &str) -> Result<Vec<SessionId>> {
    db.select_text_column(
        "SELECT id FROM sessions WHERE id >= ?1 AND id < ?1 || '~' LIMIT 5",
        [prefix],
    )
}

/// Returns the number of the most recently queued turn of session `id`.
pub(crate) fn get_newest_turn(db: &Connection, id: SessionId) -> Result<Option<TurnNumber>> {
    let mut select = db.prepare_cached("SELECT max(number) FROM turns WHERE session = ?")?;
    select.query_row([Text(id)], |row| Ok(row.get::<_, Option<_>>(0)?.map(TurnNumber)))
}

/// Returns the snapshot of session `id` for `turn`, or else for its [default
/// turn](State::get_default_turn).
pub fn get_snapshot(
    db: &Connection,
    id: SessionId,
    turn: Option<TurnNumber>,
) -> Result<Option<SessionSnapshot>> {
    let sql = "SELECT snapshot, status FROM sessions JOIN turns ON session = id
               WHERE id = ? AND number = coalesce(?, default_turn)";
    let values = (Text(id), turn.map(|turn| turn.0));
    db.prepare_cached(sql)?.query_row(values, read_snapshot).optional()
}

/// Returns a `page` of sessions, newest first. `visible_session` restricts it to that session.
pub(crate) fn list_newest(
    db: &Connection,
    visible_session: Option<SessionId>,
    page: PageRequest<SessionId>,
) -> Result<Vec<SessionSnapshot>> {
    PageQuery::new("sessions", "id", page)
        .with_bound_condition("id = ?", visible_session)
        .select_rows(db, SELECT_DEFAULT_TURNS, read_snapshot)
}

/// Returns up to `limit` sessions: those with an open turn if `is_running`, or else those whose
/// last turn ended most recently.
pub fn list_by_state(
    db: &Connection,
    is_running: bool,
    limit: u32,
) -> Result<Vec<SessionSnapshot>> {
    let condition = if is_running { "IS NULL" } else { "> 0" };
    let sql = format!(
        "{SELECT_DEFAULT_TURNS} WHERE ended_at {condition} ORDER BY ended_at DESC, position DESC LIMIT ?"
    );
    db.prepare_cached(&sql)?.query_map([limit], read_snapshot)?.collect()
}

/// Reads a turn's snapshot with the session's current status. The stored snapshot is final once the
/// turn ends, but the session may park or stop later.
fn read_snapshot(row: &Row<'_>) -> Result<SessionSnapshot> {
    let (Json(snapshot), Text(status)) = row.try_into()?;
    Ok(SessionSnapshot { status, ..snapshot })
}

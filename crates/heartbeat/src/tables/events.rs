//! The `wake_events` table: one row per wake decision.

use std::collections::BTreeSet;

use jiff::Timestamp;
use midwatch_api::heartbeat::{ListWakeEvents, WakeEvent, WakeEventSummary, WakeReply, WakeState};
use midwatch_api::{IdempotencyKey, SnapshotId, WakeId};
use midwatch_store::rusqlite::{OptionalExtension, Result, Row};
use midwatch_store::{Connection, Json, PageQuery, Select, Text};

use super::query_timestamp;

pub(crate) fn upsert(
    db: &Connection,
    event: &WakeEvent,
    key: IdempotencyKey,
    is_pending: bool,
) -> Result<()> {
    let sql = "INSERT INTO wake_events (id, key, at, agent, session, snapshot, pending, event)
               VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
               SET session = excluded.session, pending = excluded.pending, event = excluded.event";
    let (id, at, session) = (Text(event.id), event.at.as_millisecond(), event.session_id.map(Text));
    let values = (
        id,
        Text(key),
        at,
        &event.agent,
        session,
        Text(event.snapshot_id),
        is_pending,
        Json(event),
    );
    db.prepare_cached(sql)?.execute(values).map(drop)
}

/// Records how the turn of wake `id` ended.
pub fn set_reply(db: &Connection, id: WakeId, reply: WakeReply) -> Result<()> {
    let mut update = db.prepare_cached("UPDATE wake_events SET reply = ? WHERE id = ?")?;
    update.execute((Text(reply), Text(id))).map(drop)
}

pub(crate) fn remove(db: &Connection, id: WakeId) -> Result<()> {
    db.execute("DELETE FROM wake_events WHERE id = ?", [Text(id)]).map(drop)
}

pub(crate) fn find_by_key(db: &Connection, key: IdempotencyKey) -> Result<Option<WakeEvent>> {
    let mut select = db.prepare_cached("SELECT event, reply FROM wake_events WHERE key = ?")?;
    select.query_row([Text(key)], parse_row).optional()
}

pub(crate) fn list_pending(
    db: &Connection,
    agent: &str,
) -> Result<Vec<(IdempotencyKey, WakeEvent)>> {
    let sql = "SELECT key, event FROM wake_events INDEXED BY wake_events_pending
               WHERE agent = ? AND pending";
    let read = |row: &Row<'_>| row.try_into().map(|(Text(key), Json(event))| (key, event));
    db.prepare_cached(sql)?.query_map([agent], read)?.collect()
}

/// Returns the agents that have a pending wake.
pub(crate) fn list_agents_with_pending_wakes(db: &Connection) -> Result<Vec<String>> {
    let sql = "SELECT agent FROM wake_events INDEXED BY wake_events_pending WHERE pending";
    db.select_column(sql, [])
}

/// Returns one page of the completed wake events that match `filter`, newest first.
pub fn list(db: &Connection, filter: &ListWakeEvents) -> Result<Vec<WakeEvent>> {
    PageQuery::new("wake_events", "id", filter.page)
        .with_bound_condition("pending = ?", Some(0))
        .with_bound_condition("id = ?", filter.id)
        .with_bound_condition("agent = ?", filter.agent.as_ref())
        .with_bound_condition("session = ?", filter.session)
        .with_bound_condition("snapshot = ?", filter.snapshot)
        .with_bound_condition(
            "event ->> 'workspace' = ?",
            filter.workspace.as_ref().map(|path| path.display()),
        )
        .with_bound_condition("event ->> 'source' = ?", filter.source)
        .with_bound_condition("event ->> 'result' = ?", filter.result)
        .with_bound_condition("event ->> 'reason' = ?", filter.reason)
        .select_rows(db, "SELECT event, reply FROM wake_events", parse_row)
}

/// Returns the decisions from `since` on for all sessions with the agent and workspace of `state`.
pub(crate) fn list_summaries(
    db: &Connection,
    state: &WakeState,
    since: Timestamp,
) -> Result<Vec<WakeEventSummary>> {
    let sql = "SELECT event, reply FROM wake_events INDEXED BY wake_events_by_session
               WHERE session IN (SELECT session FROM wake_states WHERE workspace = ? AND agent = ?)
               AND at >= ? AND NOT pending ORDER BY position DESC LIMIT 2000";
    let values = (state.workspace.to_string_lossy(), &state.agent, since.as_millisecond());
    let summarize = |WakeEvent { id, at, result, reason, reply, .. }| WakeEventSummary {
        event_id: id,
        at,
        result,
        reason,
        reply,
    };
    db.prepare_cached(sql)?.query_map(values, |row| parse_row(row).map(summarize))?.collect()
}

pub(super) fn find_oldest_time(db: &Connection) -> Result<Option<Timestamp>> {
    query_timestamp(db, "SELECT at FROM wake_events WHERE NOT pending ORDER BY at LIMIT 1", [])
}

/// Deletes the completed events before `cutoff`, and returns the snapshots that they referenced.
pub(super) fn delete_expired(db: &Connection, cutoff: Timestamp) -> Result<BTreeSet<SnapshotId>> {
    let sql = "DELETE FROM wake_events WHERE at < ? AND NOT pending RETURNING snapshot";
    db.select_text_column(sql, [cutoff.as_millisecond()]).map(BTreeSet::from_iter)
}

fn parse_row(row: &Row<'_>) -> Result<WakeEvent> {
    let (Json(event), reply): (_, Option<Text<WakeReply>>) = row.try_into()?;
    Ok(WakeEvent { reply: reply.map(|Text(reply)| reply), ..event })
}

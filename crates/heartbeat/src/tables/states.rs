//! The `wake_states` table: the sessions that accept wakes, and when each is next evaluated.

use std::path::Path;

use jiff::Timestamp;
use midwatch_api::SessionId;
use midwatch_api::heartbeat::{ListWakeStates, WakeState};
use midwatch_config::{AgentScope, Home};
use midwatch_store::rusqlite::{self, OptionalExtension, Params, Result};
use midwatch_store::{Connection, Json, PageQuery, Text};

use super::{ceil_to_millisecond, query_timestamp};
use crate::Source;

const SELECT: &str = "SELECT state, scope, provider, scheduled, dirty_version FROM wake_states";
const MARK_DIRTY: &str = "UPDATE wake_states SET due = 0, dirty_version = dirty_version + 1";

/// One row of `wake_states`.
#[derive(Debug, Clone)]
pub struct WakeStateRow {
    /// The session's wake history and postponement.
    pub state: WakeState,
    /// Where the session's agent was defined when the session was opened.
    pub scope: AgentScope,
    /// The provider of the session's agent, whose backoff pauses wakes.
    pub provider: String,
    /// Whether this session receives its agent's scheduled wakes in its workspace.
    pub is_scheduled: bool,
    /// Incremented by each request for a re-evaluation.
    dirty_version: i64,
}

impl WakeStateRow {
    /// Returns the policy source for the scope that the session was opened with. A workspace file
    /// that `git pull` adds later therefore cannot start wakes for a session of the user's own
    /// agent.
    pub fn source(&self, home: &Home) -> Source {
        Source::for_agent(home, self.scope, &self.state.workspace, &self.state.agent)
    }
}

/// The fields of the wake state of a newly opened session.
#[derive(Debug)]
pub struct NewWakeState<'a> {
    /// The new session.
    pub session: SessionId,
    /// The name of the session's agent.
    pub agent: &'a str,
    /// The session's workspace.
    pub workspace: &'a Path,
    /// The provider of the session's agent.
    pub provider: &'a str,
    /// Where the session's agent is defined.
    pub scope: AgentScope,
}

/// Registers a session as the receiver of its agent's scheduled wakes in its workspace. Returns the
/// session that it replaces.
pub fn register_session(
    db: &Connection,
    new_state: &NewWakeState<'_>,
    now: Timestamp,
) -> Result<Option<SessionId>> {
    let &NewWakeState { session, agent, workspace, provider, scope } = new_state;
    let replaced = find_scheduled(db, workspace, agent)?.map(|row| row.state.session_id);
    replaced.map(|session| unschedule_session(db, session)).transpose()?;
    let state = WakeState {
        session_id: session,
        agent: agent.to_owned(),
        workspace: workspace.to_owned(),
        opened_at: now,
        last_decision_at: None,
        last_result: None,
        last_reason: None,
        last_detail: None,
        last_wake_at: None,
        next_allowed_at: None,
        coalesced_count: 0,
        retry_schedule: None,
        wake_if_digest: None,
    };
    let sql = "INSERT INTO wake_states (session, agent, workspace, scope, provider, state, scheduled, due)
               VALUES (?, ?, ?, ?, ?, ?, true, 0)";
    let values =
        (Text(session), agent, workspace.to_string_lossy(), Text(scope), provider, Json(state));
    db.prepare_cached(sql)?.execute(values).map(|_| replaced)
}

/// Ends the scheduled wakes of `session`. They do not revert to an older session.
pub fn unschedule_session(db: &Connection, session: SessionId) -> Result<()> {
    let sql = "UPDATE wake_states SET scheduled = false WHERE session = ?";
    db.prepare_cached(sql)?.execute([Text(session)]).map(drop)
}

/// Returns the row of `session`, or `None` if the session accepts no wakes.
pub fn get(db: &Connection, session: SessionId) -> Result<Option<WakeStateRow>> {
    find_first(db, "session = ?", [Text(session)])
}

pub(crate) fn find_scheduled(
    db: &Connection,
    workspace: &Path,
    agent: &str,
) -> Result<Option<WakeStateRow>> {
    find_first(
        db,
        "scheduled AND workspace = ? AND agent = ?",
        (workspace.to_string_lossy(), agent),
    )
}

/// Returns the newest scheduled session that is older than `session`, or the newest of all if
/// `session` is `None`.
pub(crate) fn find_scheduled_before(
    db: &Connection,
    session: Option<SessionId>,
) -> Result<Option<WakeStateRow>> {
    let condition = "scheduled AND position < coalesce(
                         (SELECT position FROM wake_states WHERE session = ?), 9223372036854775807)
                     ORDER BY position DESC LIMIT 1";
    find_first(db, condition, [session.map(Text)])
}

/// Returns one page of the wake states that match `filter`, newest first.
pub fn list(db: &Connection, filter: &ListWakeStates) -> Result<Vec<WakeState>> {
    PageQuery::new("wake_states", "session", filter.page)
        .with_bound_condition("agent = ?", filter.agent.as_ref())
        .with_bound_condition("session = ?", filter.session)
        .with_bound_condition("state ->> 'last_result' = ?", filter.result)
        .with_bound_condition("state ->> 'last_reason' = ?", filter.reason)
        .select_rows(db, SELECT, |row| parse_row(row).map(|row| row.state))
}

pub(crate) fn update(db: &Connection, state: &WakeState) -> Result<()> {
    let mut update = db.prepare_cached("UPDATE wake_states SET state = ? WHERE session = ?")?;
    update.execute((Json(state), Text(state.session_id))).map(drop)
}

/// Sets the next due time, unless the row was marked dirty after `row` was read.
pub(crate) fn set_due_time(
    db: &Connection,
    row: &WakeStateRow,
    due: Option<Timestamp>,
) -> Result<()> {
    let sql = "UPDATE wake_states SET due = ? WHERE session = ? AND dirty_version = ?";
    let values = (due.map(ceil_to_millisecond), Text(row.state.session_id), row.dirty_version);
    db.prepare_cached(sql)?.execute(values).map(drop)
}

/// Returns the due sessions with their agents, most overdue first.
pub(crate) fn list_due(db: &Connection, now: Timestamp) -> Result<Vec<(SessionId, String)>> {
    let sql = "SELECT session, agent FROM wake_states WHERE due <= ? ORDER BY due";
    let read = |row: &rusqlite::Row<'_>| row.try_into().map(|(Text(id), agent)| (id, agent));
    db.prepare_cached(sql)?.query_map([now.as_millisecond()], read)?.collect()
}

pub(crate) fn find_next_due_time(db: &Connection) -> Result<Option<Timestamp>> {
    query_timestamp(
        db,
        "SELECT due FROM wake_states WHERE due IS NOT NULL ORDER BY due LIMIT 1",
        [],
    )
}

/// Makes `session` due now if it has a due time or undelivered notifications. Returns whether it
/// had either.
pub fn mark_dirty(db: &Connection, session: SessionId) -> Result<bool> {
    let condition = "session = ?1 AND (due IS NOT NULL
                     OR EXISTS (SELECT 1 FROM wake_notifications
                                WHERE session = ?1 AND delivered_at IS NULL))";
    mark_dirty_where(db, condition, [Text(session)])
}

/// Makes the scheduled or waiting sessions in `workspace` due now. Returns whether there were any.
pub fn mark_workspace_dirty(db: &Connection, workspace: &Path) -> Result<bool> {
    mark_dirty_where(
        db,
        "workspace = ? AND (scheduled OR due IS NOT NULL)",
        [workspace.to_string_lossy()],
    )
}

/// Makes the scheduled or waiting sessions of `agent` due now. Returns whether there were any.
pub fn mark_agent_dirty(db: &Connection, agent: &str) -> Result<bool> {
    mark_dirty_where(db, "agent = ? AND (scheduled OR due IS NOT NULL)", [agent])
}

/// Makes all scheduled or waiting sessions due now. Returns whether there were any.
pub fn mark_all_dirty(db: &Connection) -> Result<bool> {
    mark_dirty_where(db, "scheduled OR due IS NOT NULL", [])
}

fn mark_dirty_where(db: &Connection, condition: &str, values: impl Params) -> Result<bool> {
    Ok(db.prepare_cached(&format!("{MARK_DIRTY} WHERE {condition}"))?.execute(values)? > 0)
}

fn find_first(
    db: &Connection,
    condition: &str,
    values: impl Params,
) -> Result<Option<WakeStateRow>> {
    db.prepare_cached(&format!("{SELECT} WHERE {condition}"))?
        .query_row(values, parse_row)
        .optional()
}

fn parse_row(row: &rusqlite::Row<'_>) -> Result<WakeStateRow> {
    let (Json(state), Text(scope), provider, is_scheduled, dirty_version) = row.try_into()?;
    Ok(WakeStateRow { state, scope, provider, is_scheduled, dirty_version })
}

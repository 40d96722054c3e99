//! The `tool_sessions` table.

use std::path::{Path, PathBuf};

use midwatch_api::lineage::{COORDINATOR_ROLE, Lineage};
use midwatch_api::session::SessionSpec;
use midwatch_api::{IdempotencyKey, SessionId, TaskId};
use midwatch_runtime::timer::Timer;
use midwatch_store::rusqlite::{Params, Result, Row};
use midwatch_store::{Connection, Json, Text};

use super::ROOT_ROLE;
use crate::child::ChildCounts;

/// An SQL condition: the tool session's newest turn has ended.
const IS_IDLE: &str = "EXISTS (SELECT 1 FROM sessions JOIN turns ON turns.session = id
    WHERE id = tool_sessions.session AND number = default_turn
        AND snapshot ->> 'ended_at' NOT NULL)";
const HAS_NOTIFICATIONS: &str =
    "EXISTS (SELECT 1 FROM outbox WHERE session = tool_sessions.session)";

#[derive(Debug, Clone)]
pub(crate) struct ToolSession {
    /// The key of the request that opens its session.
    pub key: IdempotencyKey,
    /// `None` until the session is open.
    pub session: Option<SessionId>,
    pub workspace: PathBuf,
    pub lineage: Lineage,
    /// The task that the session works for. For a coordinator, the last task that it acted on.
    pub task: Option<TaskId>,
    /// Whether the daemon opened the session for a run of `task`, and so sends all its prompts.
    pub is_runner: bool,
    pub status: ToolSessionStatus,
    /// Why the session is no longer active.
    pub cause: Option<String>,
    /// The number of reminders that a coordinator has received since it last acted on a run.
    pub reminder_count: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum ToolSessionStatus {
    Active,
    /// The session has lost its tools, and must be stopped.
    Ending,
    Ended,
}

impl ToolSession {
    pub fn new(
        key: IdempotencyKey,
        workspace: PathBuf,
        lineage: Lineage,
        task: Option<TaskId>,
    ) -> Self {
        let (session, is_runner, cause, reminder_count) = Default::default();
        let status = ToolSessionStatus::Active;
        Self { key, session, workspace, lineage, task, is_runner, status, cause, reminder_count }
    }

    pub fn is_active(&self) -> bool {
        self.status == ToolSessionStatus::Active
    }
}

/// Inserts the row of the session that `tool_session.key` will open, and sets its expiry timer.
pub(crate) fn reserve_session(db: &Connection, tool_session: &ToolSession) -> Result<()> {
    let ToolSession { key, workspace, lineage, task, is_runner, .. } = tool_session;
    let sql =
        "INSERT INTO tool_sessions (key, workspace, lineage, task, is_runner) VALUES (?, ?, ?, ?, ?)
               ON CONFLICT (key) DO NOTHING";
    let values = (Text(key), Text(workspace.display()), Json(lineage), task.map(Text), is_runner);
    let is_new = db.prepare_cached(sql)?.execute(values)? > 0;
    lineage
        .expires_at
        .filter(|_| is_new)
        .map_or(Ok(()), |time| Timer::SessionExpiry(*key).set(db, time))
}

/// Shifts the expiry of each active tool session by `jump`, which preserves its remaining lifetime.
pub(crate) fn shift_lifetimes(db: &Connection, jump: jiff::SignedDuration) -> Result<()> {
    for ToolSession { key, mut lineage, .. } in select_rows(db, "status = 'active'", [])? {
        if let Some(time) = lineage.expires_at.and_then(|time| time.checked_add(jump).ok()) {
            lineage.expires_at = Some(time);
            db.execute(
                "UPDATE tool_sessions SET lineage = ? WHERE key = ?",
                (Json(lineage), Text(key)),
            )?;
            Timer::SessionExpiry(key).set(db, time)?;
        }
    }
    Ok(())
}

/// Binds a new session to its reserved row. Returns `false` if that row is no longer active.
pub(crate) fn bind_session(
    db: &Connection,
    spec: &SessionSpec,
    key: IdempotencyKey,
) -> Result<bool> {
    let Some(lineage) = spec.lineage.clone() else { return Ok(true) };
    reserve_session(db, &ToolSession::new(key, spec.workspace.clone(), lineage, None))?;
    let sql = "UPDATE tool_sessions SET session = ? WHERE key = ? AND status = 'active'";
    Ok(db.prepare_cached(sql)?.execute((Text(spec.id), Text(key)))? > 0)
}

/// Marks a tool session and its children as ending, which revokes their tools and has them stopped.
pub(crate) fn request_stop(db: &Connection, key: IdempotencyKey, cause: &str) -> Result<()> {
    let sql = "UPDATE tool_sessions SET status = 'ending', cause = ?2 WHERE status = 'active'
               AND (key = ?1 OR parent = (SELECT session FROM tool_sessions WHERE key = ?1))";
    db.prepare_cached(sql)?.execute((Text(key), cause)).map(drop)
}

/// Marks a tool session as ended. Returns `false` if it had ended already.
pub(super) fn mark_ended(db: &Connection, key: IdempotencyKey) -> Result<bool> {
    let sql = "UPDATE tool_sessions SET status = 'ended' WHERE key = ? AND status != 'ended'";
    Ok(db.prepare_cached(sql)?.execute([Text(key)])? > 0)
}

/// Sets the task that a coordinator's turn is charged to. `has_progressed` resets the reminder
/// count.
pub(crate) fn set_current_task(
    db: &Connection,
    session: SessionId,
    task: TaskId,
    has_progressed: bool,
) -> Result<()> {
    let sql = "UPDATE tool_sessions SET task = ?, reminder_count = iif(?, 0, reminder_count)
               WHERE session = ? AND role = ?";
    db.prepare_cached(sql)?
        .execute((Text(task), has_progressed, Text(session), COORDINATOR_ROLE))
        .map(drop)
}

pub(crate) fn increment_reminder_count(db: &Connection, key: IdempotencyKey) -> Result<()> {
    let sql = "UPDATE tool_sessions SET reminder_count = reminder_count + 1 WHERE key = ?";
    db.prepare_cached(sql)?.execute([Text(key)]).map(drop)
}

/// Counts the live children of `parent` and the sessions of `workspace`. A runner is counted
/// through its task, and so from before it is opened.
pub(crate) fn count_children(
    db: &Connection,
    parent: SessionId,
    workspace: &Path,
) -> Result<ChildCounts> {
    let sql = "SELECT count(*) FILTER (WHERE parent = ?1), count(*) FROM (
                   SELECT parent FROM tool_sessions
                   WHERE workspace = ?2 AND status = 'active' AND NOT is_runner
                       AND (parent NOT NULL OR role = ?3)
                   UNION ALL
                   SELECT owner FROM child_tasks WHERE workspace = ?2 AND is_live AND owner NOT NULL)";
    let values = (Text(parent), Text(workspace.display()), COORDINATOR_ROLE);
    let (children, sessions) = db.prepare_cached(sql)?.query_row(values, |row| row.try_into())?;
    Ok(ChildCounts { children, sessions })
}

pub(crate) fn find_by_key(db: &Connection, key: IdempotencyKey) -> Result<Option<ToolSession>> {
    Ok(select_rows(db, "key = ?", [Text(key)])?.pop())
}

pub(crate) fn find_by_session(db: &Connection, session: SessionId) -> Result<Option<ToolSession>> {
    Ok(select_rows(db, "session = ?", [Text(session)])?.pop())
}

/// Returns the coordinator of `workspace`, unless it has ended.
pub(crate) fn find_coordinator(db: &Connection, workspace: &Path) -> Result<Option<ToolSession>> {
    let condition = "workspace = ? AND role = 'coordinator' AND status != 'ended'";
    Ok(select_rows(db, condition, [Text(workspace.display())])?.pop())
}

/// Returns the children of `parent` that have not ended.
pub(super) fn list_children(db: &Connection, parent: SessionId) -> Result<Vec<ToolSession>> {
    select_rows(db, "parent = ? AND status != 'ended'", [Text(parent)])
}

/// Returns the child sessions that work, or have worked, for `task`.
pub(crate) fn list_by_task(db: &Connection, task: TaskId) -> Result<Vec<ToolSession>> {
    select_rows(db, "task = ? AND parent NOT NULL ORDER BY position", [Text(task)])
}

/// Returns whether the tool session has no active turn and no queued notification.
pub(crate) fn is_idle(db: &Connection, key: IdempotencyKey) -> Result<bool> {
    Ok(!select_rows(
        db,
        &format!("key = ? AND {IS_IDLE} AND NOT {HAS_NOTIFICATIONS}"),
        [Text(key)],
    )?
    .is_empty())
}

pub(super) fn list_idle_roots(db: &Connection) -> Result<Vec<ToolSession>> {
    let condition = "status = 'active' AND role = ? AND parent IS NULL";
    select_rows(db, &format!("{condition} AND {IS_IDLE} AND NOT {HAS_NOTIFICATIONS}"), [ROOT_ROLE])
}

/// Returns the tool sessions that must be stopped, have turns not yet charged to their task, have a
/// batch in delivery, or are idle with queued notifications.
pub(super) fn list_due(db: &Connection) -> Result<Vec<ToolSession>> {
    let has_work_due = format!(
        "status = 'active' AND NOT is_runner AND (
             EXISTS (SELECT 1 FROM outbox
                     WHERE session = tool_sessions.session AND (batch NOT NULL OR {IS_IDLE}))
             OR task NOT NULL AND EXISTS (SELECT 1 FROM turn_usage
                 WHERE session = tool_sessions.session AND task IS NULL))"
    );
    Ok([select_rows(db, "status = 'ending'", [])?, select_rows(db, &has_work_due, [])?].concat())
}

pub(super) fn has_notifications_due(db: &Connection, key: IdempotencyKey) -> Result<bool> {
    let condition = format!(
        "key = ? AND EXISTS
         (SELECT 1 FROM outbox
          WHERE session = tool_sessions.session AND (batch NOT NULL OR {IS_IDLE}))"
    );
    Ok(!select_rows(db, &condition, [Text(key)])?.is_empty())
}

fn select_rows(db: &Connection, condition: &str, values: impl Params) -> Result<Vec<ToolSession>> {
    let columns =
        "key, session, workspace, lineage, task, is_runner, status, cause, reminder_count";
    let sql = format!("SELECT {columns} FROM tool_sessions WHERE {condition}");
    db.prepare_cached(&sql)?.query_map(values, parse_row)?.collect()
}

fn parse_row(row: &Row<'_>) -> Result<ToolSession> {
    let (
        Text(key),
        session,
        Text(workspace),
        Json(lineage),
        task,
        is_runner,
        Text(status),
        cause,
        reminder_count,
    ) = row.try_into()?;
    let (session, task) = (Option::map(session, |Text(id)| id), Option::map(task, |Text(id)| id));
    Ok(ToolSession {
        key,
        session,
        workspace,
        lineage,
        task,
        is_runner,
        status,
        cause,
        reminder_count,
    })
}

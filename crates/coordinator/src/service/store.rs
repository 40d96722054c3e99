//! The tables of triggers and their decisions, and of coordinator failures.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use midwatch_api::coordinator::{CoordinatorDecision, Trigger};
use midwatch_api::task::TaskRunId;
use midwatch_api::{TaskId, clock};
use midwatch_store::rusqlite::{OptionalExtension, Result};
use midwatch_store::{Connection, Json, Select, Text};

use crate::restart_policy::RestartState;

/// A trigger whose decision is not yet made.
#[derive(Debug, Clone, Copy)]
pub(super) struct PendingTrigger {
    pub position: i64,
    pub task: TaskId,
    pub run: TaskRunId,
    pub trigger: Trigger,
}

/// Inserts a trigger, unless `run` has a pending one.
///
/// After the commit, call [`enqueue_workspace`](super::CoordinatorService::enqueue_workspace).
pub(crate) fn insert_trigger(
    db: &Connection,
    workspace: &Path,
    run: TaskRunId,
    trigger: Trigger,
) -> Result<()> {
    let sql = "INSERT OR IGNORE INTO coordinator_decisions (workspace, task, run, cause) VALUES (?, ?, ?, ?)";
    let values = (Text(workspace.display()), Text(run.task), Text(run), Text(trigger));
    db.prepare_cached(sql)?.execute(values).map(drop)
}

/// Returns the pending triggers of `workspace`, oldest first.
pub(super) fn list_pending_triggers(
    db: &Connection,
    workspace: &Path,
) -> Result<Vec<PendingTrigger>> {
    let sql =
        "SELECT position, task, run, cause FROM coordinator_decisions INDEXED BY decisions_due
               WHERE workspace = ? AND decision IS NULL ORDER BY position";
    let to_trigger = |(position, Text(task), Text(run), Text(trigger))| PendingTrigger {
        position,
        task,
        run,
        trigger,
    };
    db.prepare_cached(sql)?
        .query_map([Text(workspace.display())], |row| row.try_into().map(to_trigger))?
        .collect()
}

pub(super) fn record_decision(
    db: &Connection,
    position: i64,
    decision: &CoordinatorDecision,
) -> Result<()> {
    let mut update =
        db.prepare_cached("UPDATE coordinator_decisions SET decision = ? WHERE position = ?")?;
    update.execute((Json(decision), position)).map(drop)
}

/// Returns the last `limit` decisions about `task`, oldest first.
pub(super) fn list_decisions(
    db: &Connection,
    task: TaskId,
    limit: u32,
) -> Result<Vec<CoordinatorDecision>> {
    let sql = "SELECT decision FROM (SELECT decision, position FROM coordinator_decisions
               WHERE task = ? AND decision NOT NULL ORDER BY position DESC LIMIT ?) ORDER BY position";
    db.select_json_column(sql, (Text(task), limit))
}

/// Returns the workspaces with tasks that may have an executable run.
pub(super) fn list_busy_workspaces(db: &Connection) -> Result<Vec<PathBuf>> {
    let sql = "SELECT DISTINCT workspace FROM tasks INDEXED BY tasks_by_status
               WHERE status IN ('ready', 'blocked', 'in_progress') AND workspace != ''";
    select_workspaces(db, sql)
}

/// Returns the workspaces that have a pending trigger or a coordinator.
pub(super) fn list_workspaces_to_reconcile(db: &Connection) -> Result<Vec<PathBuf>> {
    let sql = "SELECT workspace FROM coordinator_decisions WHERE decision IS NULL
               UNION SELECT workspace FROM tool_sessions
               WHERE role = 'coordinator' AND status != 'ended'";
    select_workspaces(db, sql)
}

fn select_workspaces(db: &Connection, sql: &str) -> Result<Vec<PathBuf>> {
    db.select_text_column(sql, [])
}

pub(super) fn load_restart_state(db: &Connection, workspace: &Path) -> Result<RestartState> {
    let sql = "SELECT failure_count, last_failure_at, last_cause
               FROM coordinator_failures WHERE workspace = ?";
    let row = db.prepare_cached(sql)?.query_row([Text(workspace.display())], |row| row.try_into());
    let to_restart_state = |(count, Text(last_at), last_cause)| RestartState {
        failure_count: count,
        last_failure_at: last_at,
        last_cause,
    };
    Ok(row.optional()?.map_or_default(to_restart_state))
}

pub(super) fn record_failure(db: &Connection, workspace: &Path, cause: &str) -> Result<()> {
    let sql = "INSERT INTO coordinator_failures VALUES (?1, 1, ?2, ?3)
               ON CONFLICT DO UPDATE
               SET failure_count = failure_count + 1, last_failure_at = ?2, last_cause = ?3";
    db.prepare_cached(sql)?
        .execute((Text(workspace.display()), Text(clock::now()), cause))
        .map(drop)
}

/// Clamps the failure times to `now` after the clock was set back, which restarts the backoff.
pub(crate) fn clamp_failure_times(db: &Connection, now: Timestamp) -> Result<()> {
    db.execute(
        "UPDATE coordinator_failures SET last_failure_at = min(last_failure_at, ?)",
        [Text(now)],
    )
    .map(drop)
}

pub(crate) fn reset_failures(db: &Connection, workspace: &Path) -> Result<()> {
    let mut delete = db.prepare_cached("DELETE FROM coordinator_failures WHERE workspace = ?")?;
    delete.execute([Text(workspace.display())]).map(drop)
}

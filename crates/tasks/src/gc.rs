//! Garbage collection of the events and messages of ended tasks, which lets their sessions be
//! deleted too. A task's own row is never deleted.

use std::path::Path;

use jiff::Timestamp;
use midwatch_api::channel::ChannelId;
use midwatch_api::task::{Claimant, Task, TaskEvent};
use midwatch_api::{CommitId, TaskId};
use midwatch_store::rusqlite::Result;
use midwatch_store::{Abort, Connection, Select, Text};

use crate::{TaskState, table};

/// Records the sessions and workflow runs that the task's unsaved events name as executors.
pub(crate) fn record_executors(
    db: &Connection,
    TaskState { task, unsaved_events: events, .. }: &TaskState,
) -> Result<()> {
    let mut executors = events.iter().filter_map(|record| match record.event {
        TaskEvent::RunClaimed { by: Claimant::Session(session), .. }
        | TaskEvent::RunRunning { session: Some(session), .. } => Some(session.to_string()),
        TaskEvent::RunRunning { .. } => Some(task.runs.last()?.workflow?.to_string()),
        _ => None,
    });
    executors.try_for_each(|executor| {
        let mut insert = db.prepare_cached("INSERT OR IGNORE INTO task_executors VALUES (?, ?)")?;
        insert.execute((executor, Text(task.id))).map(drop)
    })
}

/// Returns up to `limit` ended tasks that have not been changed or deferred since `cutoff`.
pub fn list_gc_candidates(db: &Connection, cutoff: Timestamp, limit: u32) -> Result<Vec<TaskId>> {
    let sql = "SELECT id FROM tasks WHERE idle_since < ? ORDER BY idle_since LIMIT ?";
    db.select_text_column(sql, (cutoff.as_millisecond(), limit))
}

/// Returns whether `task` is open, or has an unmerged result or a worktree.
fn is_live(task: &Task) -> bool {
    !task.status.has_ended() || task.is_unmerged() || task.worktree.is_some()
}

/// Returns whether a dependent, a direct subtask or an ancestor of the task `id` is live.
pub fn is_referenced(db: &Connection, id: TaskId) -> Result<bool, Abort> {
    let children = db.select_text_column("SELECT id FROM tasks WHERE parent = ?", [Text(id)])?;
    let ancestors = table::list_path_to_root(db, id)?.into_iter().skip(1);
    for other in table::list_dependents(db, id)?.into_iter().chain(children).chain(ancestors) {
        if is_live(&table::get_task(db, other)?.task) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Deletes the messages of the task `id` and all its events except the last, unless the task is
/// live or referenced. Returns whether they were deleted.
pub fn delete_history(db: &Connection, id: TaskId) -> Result<bool, Abort> {
    let task = table::get_task(db, id)?.task;
    if is_live(&task) || is_referenced(db, id)? {
        return Ok(false);
    }
    let sql = "UPDATE tasks SET idle_since = NULL, is_history_deleted = true
               WHERE id = ? RETURNING position";
    let position: i64 = db.prepare_cached(sql)?.query_row([Text(id)], |row| row.get(0))?;
    let mut events = db.prepare_cached("DELETE FROM task_events WHERE task = ? AND seq < ?")?;
    events.execute((position, task.seq.0.cast_signed()))?;
    db.prepare_cached("DELETE FROM coordinator_decisions WHERE task = ? AND decision NOT NULL")?
        .execute([Text(id)])?;
    for run in task.runs.iter().map(|run| run.id) {
        db.prepare_cached("DELETE FROM run_offers WHERE run = ?")?.execute([Text(run)])?;
        let mut messages = db.prepare_cached("DELETE FROM messages WHERE channel = ?")?;
        messages.execute([Text(ChannelId(run))])?;
    }
    Ok(true)
}

/// Returns whether a task of `workspace` that still has its events starts from `commit`.
pub fn is_base_in_use(db: &Connection, workspace: &Path, commit: &CommitId) -> Result<bool> {
    let sql = "SELECT 1 FROM tasks WHERE workspace = ? AND NOT is_history_deleted
               AND state ->> '$.task.base.commit' = ?";
    db.prepare_cached(sql)?.exists((table::to_workspace_key(Some(workspace)), Text(commit)))
}

/// Excludes the task `id` from [`list_gc_candidates`] for another retention period from `now`.
pub fn defer_gc(db: &Connection, id: TaskId, now: Timestamp) -> Result<()> {
    let sql = "UPDATE tasks SET idle_since = ? WHERE id = ? AND idle_since NOT NULL";
    db.prepare_cached(sql)?.execute((now.as_millisecond(), Text(id))).map(drop)
}

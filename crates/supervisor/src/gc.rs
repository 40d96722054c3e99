//! Garbage collection of old sessions.

use std::path::Path;
use std::{fs, io};

use jiff::Timestamp;
use midwatch_api::{Result, SessionId};
use midwatch_config::Home;
use midwatch_runtime::gc::{GC_BATCH_SIZE, ignore_not_found};
use midwatch_runtime::run_blocking;
use midwatch_store::{Connection, Durability, Text, rusqlite};

use crate::SessionService;

/// Selects a batch of the sessions whose last turn ended within a time range, each with its working
/// directory and whether it must be retained.
const CANDIDATES_QUERY: &str = r"
    SELECT id, ended_at, position,
        (SELECT snapshot ->> 'folder' FROM turns WHERE session = id AND number = default_turn),
        needs_recovery OR status NOT IN ('parked', 'stopped')
        OR id IN (SELECT session FROM inbox WHERE outcome IS NULL AND session NOT NULL)
        OR key IN (SELECT key FROM workflow_sessions)
        OR EXISTS (SELECT 1 FROM task_executors JOIN tasks ON tasks.id = task
                   WHERE executor = sessions.id AND NOT is_history_deleted)
        OR EXISTS (SELECT 1 FROM turn_usage JOIN tasks ON tasks.id = task
                   WHERE session = sessions.id AND NOT is_history_deleted)
        OR EXISTS (SELECT 1 FROM wake_states WHERE session = sessions.id AND scheduled AND due NOT NULL)
        OR EXISTS (SELECT 1 FROM wake_notifications
                   WHERE session = sessions.id AND delivered_at IS NULL)
        OR EXISTS (SELECT 1 FROM outbox WHERE session = sessions.id)
        OR EXISTS (SELECT 1 FROM tool_sessions WHERE parent = sessions.id AND status != 'ended')
        OR EXISTS (SELECT 1 FROM tool_sessions WHERE session = sessions.id AND status != 'ended'
                   AND (parent NOT NULL OR role = 'coordinator'))
        OR EXISTS (SELECT 1 FROM child_tasks WHERE owner = sessions.id AND is_live)
        OR EXISTS (SELECT 1 FROM turns WHERE session = sessions.id
                   AND snapshot ->> '$.result.error.code' = 'not_returned')
    FROM sessions WHERE (ended_at, position) > (?, ?) AND ended_at < ?
    ORDER BY ended_at, position LIMIT ?";

/// The id, `ended_at`, `position`, working directory and retention flag of a session.
type Candidate = (Text<SessionId>, i64, i64, Option<String>, bool);

/// The tables whose rows are deleted with their `session`. Usage records are retained.
const SESSION_TABLES: [&str; 6] =
    ["turns", "tool_sessions", "message_reads", "wake_states", "health_reports", "outbox"];

impl SessionService {
    /// Removes the unreferenced sessions that ended before `cutoff`. Returns their number.
    pub async fn collect_garbage(&self, cutoff: Timestamp) -> Result<usize> {
        let (mut cursor, mut count) = ((i64::MIN, 0), 0);
        loop {
            let batch: Vec<Candidate> = self.runtime.store.read(|db| {
                let values = (cursor.0, cursor.1, cutoff.as_millisecond(), GC_BATCH_SIZE);
                db.prepare_cached(CANDIDATES_QUERY)?
                    .query_map(values, |row| row.try_into())?
                    .collect()
            })?;
            let Some(&(_, ended_at, position, ..)) = batch.last() else { return Ok(count) };
            cursor = (ended_at, position);
            // A worktree outlives a task that was lost with the database, and the session's log is
            // then the only record of its changes.
            let is_existing_worktree = |directory: &str| {
                Path::new(directory).starts_with(self.runtime.home.worktrees_directory())
                    && Path::new(directory).exists()
            };
            let removable =
                batch.into_iter().filter_map(|(Text(id), _, _, directory, is_retained)| {
                    (!is_retained && !directory.as_deref().is_some_and(is_existing_worktree))
                        .then_some(id)
                });
            // While `guard` exists, these sessions get no supervisor and so accept no commands.
            let guard = self.registry.mark_for_deletion(removable);
            let (home, ids) = (self.runtime.home.clone(), guard.ids.clone());
            // Remove the files first: after a crash, the remaining rows are selected again.
            let removed_ids = run_blocking(move || Ok(remove_directories(&home, ids))).await?;
            count += removed_ids.len();
            let job = move |db: &Connection| {
                removed_ids.into_iter().try_for_each(|id| delete_rows(db, id))
            };
            self.runtime.store.write(Durability::Derived, job).await?;
        }
    }
}

/// Removes the directories of the sessions in `ids`, and returns the ids that succeeded. A session
/// is retained if its default working directory is not empty.
fn remove_directories(home: &Home, mut ids: Vec<SessionId>) -> Vec<SessionId> {
    ids.retain(|&id| {
        let removed = ignore_not_found(fs::remove_dir(home.default_working_directory(id)))
            .and_then(|()| ignore_not_found(fs::remove_dir_all(home.session_directory(id))));
        match removed {
            Ok(()) => return true,
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            Err(error) => tracing::warn!("cannot remove {id}: {error}"),
        }
        false
    });
    ids
}

fn delete_rows(db: &Connection, id: SessionId) -> rusqlite::Result<()> {
    let tables = SESSION_TABLES.into_iter().map(|table| (table, "session"));
    for (table, column) in tables.chain([("task_executors", "executor"), ("sessions", "id")]) {
        db.prepare_cached(&format!("DELETE FROM {table} WHERE {column} = ?"))?
            .execute([Text(id)])?;
    }
    Ok(())
}

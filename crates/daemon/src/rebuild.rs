//! Rebuilds a new or salvaged database from the logs in the home. The store has already restored
//! the tasks and schedules from the journal.
//!
//! Each step is idempotent. The row in `gc_state` is written last, and marks the rebuild as
//! complete.

use std::path::Path;
use std::sync::Arc;

use midwatch_api::inbox::{Item, Subject};
use midwatch_api::text::{format_count, truncate_first_line};
use midwatch_api::{Result, TaskId};
use midwatch_budget::ledger;
use midwatch_runtime::gc;
use midwatch_runtime::inbox;
use midwatch_runtime::restore::{RestoreOutcome, list_ids_in_directory};
use midwatch_store::{Connection, Durability, may_have_lost_tasks, rusqlite};
use midwatch_tasks::table;

use crate::daemon::Daemon;

/// The tasks and schedules that the database holds after recovery.
struct TaskRecovery {
    task_count: usize,
    schedule_count: usize,
    /// Whether the journal was missing or damaged too.
    may_be_incomplete: bool,
}

impl TaskRecovery {
    fn load(db: &Connection) -> rusqlite::Result<Self> {
        let sql = "SELECT (SELECT count(*) FROM tasks), (SELECT count(*) FROM schedules)";
        let (tasks, schedules): (u32, u32) = db.query_row(sql, [], |row| row.try_into())?;
        Ok(Self {
            task_count: tasks as usize,
            schedule_count: schedules as usize,
            may_be_incomplete: may_have_lost_tasks(db)?,
        })
    }
}

/// Restores all runs and reports the outcome in the inbox, unless the rebuild is already complete.
pub(crate) async fn rebuild_if_needed(daemon: &Arc<Daemon>) -> Result<()> {
    if daemon.runtime.store.read(|db| db.prepare("SELECT 1 FROM gc_state")?.exists([]))? {
        return Ok(());
    }
    let (sessions, runs) = (
        daemon.sessions.restore_index(ledger::record_turn_usage).await?,
        daemon.workflows.restore_from_backups().await?,
    );
    daemon.tasks.restore_tasks().await?;
    daemon.coordinator.restore_expiry_timers().await?;
    let mut orphaned_worktrees: Vec<TaskId> =
        list_ids_in_directory(&daemon.runtime.home.worktrees_directory())?;
    orphaned_worktrees
        .retain(|&id| daemon.runtime.store.read(|db| table::find_status(db, id)) == Ok(None));

    let tasks = daemon.runtime.store.read(TaskRecovery::load)?;
    let report = render_report(
        &sessions,
        &runs,
        &tasks,
        &orphaned_worktrees,
        &daemon.runtime.home.worktrees_directory(),
    );
    let hooks = daemon.runtime.load_config().hooks;
    let finish = move |db: &Connection| {
        if let Some(item) = report.map(|summary| Item::new(Subject::Notice, summary, None)) {
            inbox::add_standalone_item(db, &hooks, &item)?;
        }
        gc::initialize_history(db)
    };
    daemon.runtime.store.write(Durability::Derived, finish).await
}

/// Renders the inbox notice about the rebuild. Returns `None` for a new home.
fn render_report(
    sessions: &RestoreOutcome,
    runs: &RestoreOutcome,
    tasks: &TaskRecovery,
    orphaned_worktrees: &[TaskId],
    worktrees_directory: &Path,
) -> Option<String> {
    let errors = [&sessions.errors[..], &runs.errors].concat();
    let restored_count =
        sessions.restored_count + runs.restored_count + tasks.task_count + tasks.schedule_count;
    if restored_count + orphaned_worktrees.len() + errors.len() == 0 {
        return None;
    }
    let mut lines = vec![format!(
        "the database was lost or damaged; {} and {} are back from their logs, and it has {} and {}. \
         Wakes have no log, so check whether any are missing.",
        format_count(sessions.restored_count, "session"),
        format_count(runs.restored_count, "workflow run"),
        format_count(tasks.task_count, "task"),
        format_count(tasks.schedule_count, "schedule")
    )];
    if tasks.may_be_incomplete {
        lines.push("There was no complete journal, so tasks and schedules may be missing.".into());
    }
    if !orphaned_worktrees.is_empty() {
        let ids: Vec<_> = orphaned_worktrees.iter().map(ToString::to_string).collect();
        let (ids, worktrees_directory) =
            (truncate_first_line(&ids.join(", "), 500), worktrees_directory.display());
        lines.push(format!(
            "The work of these lost tasks stays in {worktrees_directory}, and on their `midwatch/` branches: {ids}"
        ));
    }
    lines.extend(errors.into_iter().take(10).map(|error| format!("Left out: {error}")));
    Some(lines.join("\n"))
}

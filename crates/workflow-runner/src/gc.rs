//! Garbage collection of old workflow runs.

use std::fs;

use jiff::Timestamp;
use midwatch_api::workflow::WorkflowRunId;
use midwatch_api::{Context, Result};
use midwatch_runtime::environments::EnvironmentKey;
use midwatch_runtime::gc::{GC_BATCH_SIZE, ignore_not_found};
use midwatch_runtime::run_blocking;
use midwatch_store::{Connection, Durability, Select, Text, rusqlite};
use midwatch_workflow::RunPaths;

use crate::WorkflowService;
use crate::store::RunConfig;

/// Selects a batch of the unreferenced runs that ended before a time. Timestamps compare correctly
/// as text, to the second.
const CANDIDATES_QUERY: &str = "
    SELECT config FROM workflow_runs WHERE is_open = 0 AND snapshot ->> 'ended_at' < ?
        AND NOT EXISTS (SELECT 1 FROM task_executors JOIN tasks ON tasks.id = task
                        WHERE executor = workflow_runs.id AND NOT is_history_deleted)
    LIMIT ?";

impl WorkflowService {
    /// Removes the unreferenced runs that ended before `cutoff`. Returns their number.
    pub async fn collect_garbage(&self, cutoff: Timestamp) -> Result<usize> {
        let (cutoff, mut count) = (cutoff.strftime("%FT%T").to_string(), 0);
        loop {
            let runs: Vec<RunConfig> = self
                .runtime
                .store
                .read(|db| db.select_json_column(CANDIDATES_QUERY, (&cutoff, GC_BATCH_SIZE)))?;
            let mut run_paths: Vec<_> = runs.into_iter().map(|config| config.paths).collect();
            if run_paths.is_empty() {
                return Ok(count);
            }
            run_paths.sort_by(|left, right| left.workflow.runs.cmp(&right.workflow.runs));
            let ids: Vec<_> = run_paths.iter().map(|paths| paths.id).collect();
            let backups: Vec<_> = ids.iter().map(|&run| self.build_backup_path(run)).collect();
            run_blocking(move || {
                run_paths
                    .chunk_by(|left, right| left.workflow == right.workflow)
                    .for_each(remove_logs);
                let mut removed = backups.into_iter().map(fs::remove_file);
                removed.try_for_each(ignore_not_found).context("remove the backup of a run")
            })
            .await?;
            for &run in &ids {
                self.runtime.environment_store.remove(&EnvironmentKey::Workflow(run))?;
            }
            count += ids.len();
            let job =
                move |db: &Connection| ids.into_iter().try_for_each(|run| delete_rows(db, run));
            self.runtime.store.write(Durability::Derived, job).await?;
        }
    }
}

/// Removes the logs of runs of one workflow. Logs in an unwritable directory are left to `workflow
/// prune`.
fn remove_logs(run_paths: &[RunPaths]) {
    let ids: Vec<_> = run_paths.iter().map(|paths| paths.id).collect();
    if let Some(Err(error)) = run_paths.first().map(|paths| paths.workflow.remove_runs(&ids)) {
        tracing::warn!("{error}");
    }
}

fn delete_rows(db: &Connection, run: WorkflowRunId) -> rusqlite::Result<()> {
    db.prepare_cached("DELETE FROM task_executors WHERE executor = ?")?.execute([Text(run)])?;
    db.prepare_cached("DELETE FROM workflow_runs WHERE id = ?")?.execute([Text(run)]).map(drop)
}

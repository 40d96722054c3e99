//! Recovering tasks after a daemon restart.

use std::sync::Arc;
use std::time::Duration;

use midwatch_api::ops::Environment;
use midwatch_api::{Context, Result, TaskId};
use midwatch_process::ProcessTree;
use midwatch_runtime::run_blocking;

use super::TaskService;
use crate::table;

/// How long git has to remove its lock files before it is killed.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(2);

impl TaskService {
    /// Terminates the task commands that the previous daemon left running. Call this before
    /// connecting to any worker, because an agent's tool call may start the same commands again.
    pub async fn terminate_orphaned_commands(&self) {
        if self.runtime.home.worktrees_directory().exists() {
            let orphans = ProcessTree::new([], Some(self.get_process_owner()));
            let result = run_blocking(|| {
                orphans
                    .terminate(TERMINATION_GRACE_PERIOD)
                    .context("terminate the previous daemon's commands")
            });
            // A process that hangs in the kernel must not prevent the daemon from starting.
            let result = result.await.and(self.checkouts.end_all_processes().await);
            result.unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }

    /// Resumes the runs and pull requests that the previous daemon left unfinished.
    pub fn recover_tasks(self: &Arc<Self>) -> Result<()> {
        let ids = self.runtime.store.read(table::list_with_pending_effect)?;
        for &id in &ids {
            self.executors.mark_dirty(id);
            self.publishers.mark_dirty(id);
        }
        tokio::spawn(self.clone().resume_waiting_tasks());
        let service = self.clone();
        tokio::spawn(async move {
            for id in ids {
                let pinned = service.pin_dependencies(id).await;
                pinned.unwrap_or_else(|error| {
                    tracing::warn!("cannot write the refs of {id}: {error}");
                });
            }
        });
        Ok(())
    }

    /// Writes the refs of the commits that task `id` depends on. A task of home format 1 has no
    /// such refs.
    async fn pin_dependencies(self: &Arc<Self>, id: TaskId) -> Result<()> {
        let state = self.load_task(id)?;
        let Some(base) = &state.task.spec.base else { return Ok(()) };
        let git = self.load_git_project(&state.task, Environment::default()).await?.source;
        git.pin_base(&base.commit).await?;
        git.pin_commits(id, &state.list_required_commits()).await?;
        // An empty update recomputes the task's derived columns.
        self.update_task(id, |_| {}).await.map(drop)
    }
}

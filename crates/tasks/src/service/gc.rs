//! Garbage collection of old tasks: their events, their refs, and worktrees whose work is merged
//! into a user's branch.

use std::fs;
use std::sync::Arc;

use jiff::Timestamp;
use midwatch_api::ops::Environment;
use midwatch_api::task::{Task, TaskStatus};
use midwatch_api::{Code, Result, TaskId, clock};
use midwatch_runtime::environments::env_or_login_shell;
use midwatch_runtime::gc::{GC_BATCH_SIZE, ignore_not_found};
use midwatch_runtime::inbox::{self, Topic};
use midwatch_store::{Abort, Connection, Durability};

use super::TaskService;
use super::cleanup::RemovalPolicy;
use super::results::get_result_range;
use crate::worktree::UnsavedWork;
use crate::{MergeRecord, gc, table};

impl TaskService {
    /// Collects the tasks that ended before `cutoff`, and returns the number of tasks whose events
    /// were deleted.
    pub async fn collect_garbage(self: &Arc<Self>, cutoff: Timestamp) -> Result<usize> {
        let mut count = 0;
        loop {
            let ids =
                self.runtime.store.read(|db| gc::list_gc_candidates(db, cutoff, GC_BATCH_SIZE))?;
            if ids.is_empty() {
                if count > 0 {
                    let service = self.clone();
                    let remove = move |db: &Connection| service.remove_unused_environments(db);
                    self.runtime.store.transact(Durability::Derived, remove).await?;
                }
                return Ok(count);
            }
            let mut candidates = Vec::new();
            for id in ids {
                let has_no_directory = self.try_remove_directory(id).await;
                let has_no_directory =
                    has_no_directory.inspect_err(|error| tracing::warn!("{id} is kept: {error}"));
                candidates.push((id, has_no_directory.unwrap_or(false)));
            }
            let delete_histories = move |db: &Connection| -> Result<_, Abort> {
                let (now, mut collected) = (clock::now().max(cutoff), Vec::new());
                for (id, has_no_directory) in candidates {
                    if has_no_directory && gc::delete_history(db, id)? {
                        collected.push(id);
                    } else {
                        gc::defer_gc(db, id, now)?;
                    }
                }
                Ok(collected)
            };
            let collected =
                self.runtime.store.transact(Durability::Derived, delete_histories).await?;
            self.unpin_commits(&collected).await?;
            count += collected.len();
        }
    }

    /// Removes the directory of task `id` if that loses no work, and returns whether the task now
    /// has no directory. Skips a task that has an open inbox item.
    async fn try_remove_directory(self: &Arc<Self>, id: TaskId) -> Result<bool> {
        let status = self.runtime.store.read(|db| table::find_status(db, id))?;
        let items =
            self.runtime.store.read(|db| inbox::list_open_by_topic(db, &Topic::Task(id)))?;
        if !status.is_some_and(TaskStatus::has_ended) || !items.is_empty() {
            return Ok(false);
        }
        // Fast path for most tasks: the directory is missing or empty.
        let directory = self.get_worktree_path(id);
        if ignore_not_found(fs::remove_dir(&directory)).is_ok() {
            return Ok(true);
        }
        let task = self.load_task(id)?.task;
        if task.worktree.is_none() || self.runtime.store.query(|db| gc::is_referenced(db, id))? {
            return Ok(false);
        }
        Box::pin(self.remove_if_merged(task)).await
    }

    async fn remove_if_merged(self: &Arc<Self>, task: Task) -> Result<bool> {
        let project = self.load_git_project(&task, Environment::default()).await?;
        let (worktree, branch) = (
            self.open_worktree(&project, &task).await?,
            project.source.get_current_branch().await?,
        );
        let (Some(worktree), Some(branch)) = (worktree, branch) else { return Ok(false) };
        match self.find_unsaved_work(&self.load_task(task.id)?, &worktree).await {
            Ok(UnsavedWork::Nothing) => {}
            Err(error) if error.code != Code::Unmerged => return Err(error),
            _ => return Ok(false),
        }
        self.remove_worktree(task.id, &project, RemovalPolicy::KeepUnmerged).await?;
        // The result reached the branch by a manual merge or a pull request; record that.
        if let Some((start, commit)) = get_result_range(&task).ok().filter(|_| task.is_unmerged()) {
            let record = MergeRecord { branch, start, commit: commit.clone() };
            self.update_task(task.id, move |state| state.set_merged(&commit, record)).await?;
        }
        Ok(true)
    }

    /// Removes the refs of tasks whose events were removed. The refs of saved work stay.
    async fn unpin_commits(&self, collected: &[TaskId]) -> Result<()> {
        let mut environment = None;
        for &id in collected {
            let task = self.load_task(id)?.task;
            let (Some(base), Some(workspace)) = (&task.spec.base, &task.spec.workspace) else {
                continue;
            };
            let environment = {
                let cached = environment.take();
                environment.insert(env_or_login_shell(cached).await?)
            };
            let git = self.create_git(workspace, environment.clone().into());
            let is_base_in_use =
                self.runtime.store.read(|db| gc::is_base_in_use(db, workspace, &base.commit))?;
            let unused_bases = Vec::from_iter((!is_base_in_use).then(|| base.commit.clone()));
            let unpinned =
                git.unpin_commits(id, &[]).await.and(git.unpin_bases(&unused_bases).await);
            unpinned
                .unwrap_or_else(|error| tracing::warn!("cannot remove the refs of {id}: {error}"));
        }
        Ok(())
    }
}

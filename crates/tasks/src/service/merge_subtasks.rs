//! Merging the results of a task's subtasks into its branch.

use std::slice;
use std::sync::Arc;

use midwatch_api::evidence::Finding;
use midwatch_api::task::{RunStage, Task};
use midwatch_api::{Code, CommitId, Result, TaskId};
use midwatch_process::crash_point;
use midwatch_store::{Connection, rusqlite};

use super::results::get_result_range;
use super::{LockKind, TaskService};
use crate::worktree::TaskWorktree;
use crate::{MergeRecord, table};

impl TaskService {
    /// Merges the completed subtasks of task `id` if its run is in the working stage, and returns
    /// the task. In any other stage the worktree is not changed. Idempotent.
    pub async fn merge_completed_subtasks(self: &Arc<Self>, id: TaskId) -> Result<Task> {
        let is_prepared = |state: &crate::TaskState| {
            state.get_stage().is_none_or(|stage| stage >= RunStage::Working)
        };
        self.wait_for_task(id, is_prepared).await?;
        let _guard = self.acquire_lock(LockKind::Worktree, &self.get_worktree_path(id)).await;
        let state = self.load_task(id)?;
        if state.get_stage() == Some(RunStage::Working) {
            let project = self.load_project(&state.task, self.get_task_environment(id).await?)?;
            // Outside a repository, the subtasks work in the parent's own directory.
            if let Some(worktree) = self.open_worktree(&project, &state.task).await? {
                self.merge_subtasks(&state.task, &worktree).await?;
            }
        }
        Ok(state.task)
    }

    /// Merges each completed subtask of `parent` into `worktree`, and reopens any subtask whose
    /// result conflicts. The caller must hold [`LockKind::Worktree`].
    pub(super) async fn merge_subtasks(
        self: &Arc<Self>,
        parent: &Task,
        worktree: &TaskWorktree,
    ) -> Result<()> {
        let parent_id = parent.id;
        for subtask in self.runtime.store.read(|db| self.delegation.list_subtasks(db, parent_id))? {
            let subtask = self.load_task(subtask.task)?.task;
            let Some((start, commit)) = find_unmerged_range(&subtask) else { continue };
            match merge_commit(parent, worktree, &commit).await {
                Ok(()) => {
                    crash_point("subtask.merged");
                    let branch = worktree.state.branch.clone();
                    let record = MergeRecord { branch, start, commit: commit.clone() };
                    self.update_task(subtask.id, move |state| state.set_merged(&commit, record))
                        .await?;
                }
                Err(error) if error.code == Code::Conflict => {
                    let head = worktree.git.get_head().await?;
                    worktree.git.pin_commits(subtask.id, &[&head]).await?;
                    let reopen = self.change_tasks(move |queue| {
                        if !table::get_task(queue.db, parent_id)?.task.status.has_ended() {
                            queue.update_task(subtask.id, |state| {
                                state.reopen_for_rebase(&commit, head, None);
                            })?;
                        }
                        Ok(())
                    });
                    reopen.await?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns the findings on the merged subtasks of `parent` that its own change cannot show.
    pub(super) fn list_subtask_findings(&self, parent: TaskId) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for subtask in self.runtime.store.read(|db| self.delegation.list_subtasks(db, parent))? {
            let Task { id, merged_into, result, .. } = self.load_task(subtask.task)?.task;
            let own_findings = result
                .filter(|_| merged_into.is_some())
                .map_or_default(|result| result.evidence.findings);
            findings.extend(own_findings.into_iter().filter(|finding| finding.path.is_none()).map(
                |finding| Finding {
                    message: format!("in the subtask {id}, {}", finding.message),
                    ..finding
                },
            ));
        }
        Ok(findings)
    }

    /// The inner result is an error unless all subtasks of `parent` have ended and are merged into
    /// it.
    pub(super) fn require_subtasks_merged(
        &self,
        db: &Connection,
        parent: TaskId,
    ) -> rusqlite::Result<Result<()>> {
        let (mut open, mut unmerged) = (Vec::new(), Vec::new());
        for subtask in self.delegation.list_subtasks(db, parent)? {
            let is_unmerged = |state: crate::TaskState| find_unmerged_range(&state.task).is_some();
            if subtask.is_live {
                open.push(subtask.task.to_string());
            } else if table::find_task(db, subtask.task)?.is_some_and(is_unmerged) {
                unmerged.push(subtask.task.to_string());
            }
        }
        let require_none = |state: &str, subtasks: &[String], hint: &str| {
            let message = format!("these child tasks {state}: {}", subtasks.join(", "));
            if subtasks.is_empty() {
                Ok(())
            } else {
                Err(Code::WrongStatus.with_message(message).hint(hint))
            }
        };
        Ok(require_none("have not ended", &open, "End your turn. You are prompted when they have.")
            .and(require_none(
                "have just completed",
                &unmerged,
                "Call run_complete again, which merges them.",
            )))
    }
}

/// Merges `commit` into `worktree`. On a conflict it fails with [`Code::Conflict`], and leaves the
/// files unchanged.
async fn merge_commit(parent: &Task, worktree: &TaskWorktree, commit: &CommitId) -> Result<()> {
    let git = &worktree.git;
    let merge = async || {
        let merged = git.merge_commits(&git.get_head().await?, slice::from_ref(commit)).await?;
        git.fast_forward_worktree(&merged).await
    };
    match merge().await {
        // Uncommitted changes of a spawned session may block the merge, so commit them and retry.
        Err(error) if error.code == Code::Git => {
            let candidate =
                worktree.create_candidate(parent, &worktree.create_snapshot().await?).await?;
            worktree.adopt_commit(parent, candidate.commit()).await?;
            merge().await
        }
        merged => merged,
    }
}

/// Returns the start and end commits of the result of `subtask`, if it is due to be merged into its
/// parent.
fn find_unmerged_range(subtask: &Task) -> Option<(CommitId, CommitId)> {
    let is_due = subtask.merged_into.is_none() && subtask.waiting_for.is_empty();
    get_result_range(subtask).ok().filter(|_| is_due)
}

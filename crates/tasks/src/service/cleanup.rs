//! Removing task directories. Work that exists nowhere else is saved first.

use std::fs;
use std::sync::Arc;

use midwatch_api::ops::Environment;
use midwatch_api::session::{SessionSnapshot, SessionStatus};
use midwatch_api::task::{Task, TaskStatus};
use midwatch_api::{Code, CommitId, Context, Error, Result, TaskId};
use midwatch_git::{Git, archive_directory};
use midwatch_verify::Project;

use super::{LockKind, TaskService};
use crate::TaskState;
use crate::worktree::{TaskWorktree, UnsavedWork};

/// Which work may be removed with a worktree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RemovalPolicy {
    /// Keep the worktree if it has uncommitted or unmerged work.
    KeepUnmerged,
    /// Save such work, and then remove the worktree.
    Force,
}

impl TaskService {
    /// Removes the worktree or directory of task `id`, which must have ended. With `force`, unsaved
    /// work is saved and removed instead of causing an error.
    pub(super) async fn clean_task(
        self: &Arc<Self>,
        id: TaskId,
        force: bool,
        environment: Environment,
    ) -> Result<()> {
        let task = self.load_task(id)?.task;
        let is_orphan = force && task.spec.workspace.as_ref().is_some_and(|path| !path.exists());
        if task.spec.base.is_some() && !is_orphan {
            let project = self.load_git_project(&task, environment).await?;
            let policy = if force { RemovalPolicy::Force } else { RemovalPolicy::KeepUnmerged };
            return self.remove_worktree(id, &project, policy).await;
        }
        require_ended(&self.load_task(id)?)?;
        let directory = self.get_worktree_path(id);
        match fs::read_dir(&directory).map(|mut files| files.next()) {
            Err(_) => {}
            Ok(None) => {
                fs::remove_dir(&directory)
                    .context(format_args!("remove {}", directory.display()))?;
            }
            Ok(Some(_)) if force => {
                let archived =
                    archive_directory(&directory, &self.runtime.home.archive_directory())?;
                self.update_task(id, |state| state.add_saved_work(archived)).await?;
            }
            Ok(Some(_)) => return Err(create_removal_error(id, "files in its directory")),
        }
        // The task's branch, if it has one, stays in the repository, which may have moved.
        self.record_removal(id, false).await
    }

    /// Removes the task's worktree, and its branch unless the branch has pushed commits. Work
    /// counts as merged if the current branch of the project's checkout contains it.
    pub(super) async fn remove_worktree(
        self: &Arc<Self>,
        id: TaskId,
        project: &Project,
        policy: RemovalPolicy,
    ) -> Result<()> {
        let guard = self.acquire_lock(LockKind::Worktree, &self.get_worktree_path(id)).await;
        let state = self.load_task(id)?;
        require_ended(&state)?;
        let (task, is_forced) = (&state.task, policy == RemovalPolicy::Force);
        let Some(worktree) = self.open_worktree(project, task).await? else {
            return self.record_removal(id, is_forced && task.is_unmerged()).await;
        };
        let unsaved = match self.find_unsaved_work(&state, &worktree).await {
            Err(error) if is_forced && error.code == Code::Unmerged => UnsavedWork::Files,
            unsaved => unsaved?,
        };
        match unsaved {
            UnsavedWork::Files if !is_forced => {
                return Err(create_removal_error(id, "uncommitted work"));
            }
            UnsavedWork::Commits if !is_forced => {
                return Err(create_removal_error(id, "unmerged work"));
            }
            _ => {}
        }
        let discards_result = is_forced && task.is_unmerged() && unsaved != UnsavedWork::Nothing;
        let result = task.result.as_ref().filter(|_| !discards_result);
        let retained = result.into_iter().flat_map(|work| work.start.iter().chain(&work.commit));
        let retained: Vec<&CommitId> = retained.chain(state.get_base_commit()).collect();
        let reachable_commits: Vec<_> =
            retained.iter().copied().chain(state.get_merged_result()).collect();

        worktree.repository.pin_commits(id, &retained).await?;
        let saved = self.save_worktree(task, &worktree, &reachable_commits).await?;
        let keeps_branch = !is_forced && unsaved == UnsavedWork::PushedCommits;
        let archive = self.runtime.home.archive_directory();
        if let Some(archived) =
            saved.remove_worktree(&worktree.repository, &archive, keeps_branch).await?
        {
            self.update_task(id, |state| state.add_saved_work(archived)).await?;
        }
        self.record_removal(id, discards_result).await?;
        // A follow-up that reopened the task meanwhile may depend on more than the `retained`
        // commits.
        if self.load_task(id)?.task.status.has_ended() {
            worktree.repository.unpin_commits(id, &retained).await?;
        }
        drop(guard);
        self.remove_idle_checkouts(project, &worktree.repository).await
    }

    /// Returns the work that removing `worktree` would lose. Fails with [`Code::Unmerged`] if a
    /// session uses the worktree, or if git-ignored files may be the task's only result.
    pub(super) async fn find_unsaved_work(
        &self,
        state: &TaskState,
        worktree: &TaskWorktree,
    ) -> Result<UnsavedWork> {
        let task = &state.task;
        let session =
            task.session.and_then(|session| self.sessions.get_snapshot(session, None).ok());
        let is_active = |session: SessionSnapshot| {
            session.status == SessionStatus::TakenOver || !session.progress.is_complete()
        };
        if session.is_some_and(is_active) {
            return Err(create_removal_error(task.id, "an active session in its directory"));
        } else if has_only_ignored_files(task, worktree).await? {
            return Err(create_removal_error(task.id, "files that git ignores, and nothing else"));
        }
        let pushed = task.pull_request.as_ref().and_then(|request| request.pushed.as_ref());
        worktree.find_unsaved_work(state.get_merged_result(), pushed).await
    }

    async fn record_removal(self: &Arc<Self>, id: TaskId, discards_result: bool) -> Result<()> {
        let record = move |state: &mut TaskState| {
            if discards_result { state.discard_result() } else { state.set_worktree(None) }
        };
        self.update_task(id, record).await.map(drop)
    }

    /// Removes the idle check checkouts of `repository` if it has no task worktree left.
    async fn remove_idle_checkouts(&self, project: &Project, repository: &Git) -> Result<()> {
        let worktrees = repository.list_worktrees().await?;
        if worktrees.iter().any(|path| path.starts_with(self.runtime.home.worktrees_directory())) {
            return Ok(());
        }
        self.checkouts.remove_idle(&project.spec.workspace, repository).await
    }
}

/// Returns whether a completed `task` changed no tracked file but wrote git-ignored files.
/// Alongside other changes such files are likely build output; otherwise they may be the result.
async fn has_only_ignored_files(task: &Task, worktree: &TaskWorktree) -> Result<bool> {
    let has_changes = task.result.as_ref().is_some_and(|work| work.changes.count > 0);
    if task.status != TaskStatus::Completed || has_changes || !worktree.state.path.exists() {
        return Ok(false);
    }
    Ok(!worktree.git.list_authored_ignored_files().await?.is_empty())
}

fn require_ended(state: &TaskState) -> Result<()> {
    let (id, status) = (state.task.id, state.task.status);
    if status.has_ended() && state.get_run_state().is_none() {
        return Ok(());
    }
    let hint = format!("End it first: `midwatch task cancel {id}`.");
    Err(Code::WrongStatus.with_message(format!("{id} is {status}")).hint(hint))
}

fn create_removal_error(id: TaskId, content: &str) -> Error {
    Code::Unmerged
        .with_message(format!("{id} has {content}, so it is kept"))
        .hint("--force saves that, and removes it.")
}

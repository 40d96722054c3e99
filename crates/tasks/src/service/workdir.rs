//! Preparing a task's working directory: its worktree if it has a base commit, otherwise its
//! workspace, otherwise a directory of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use midwatch_api::ops::Environment;
use midwatch_api::task::{Task, Worktree};
use midwatch_api::{Code, CommitId, Context, Error, Result, TaskId};
use midwatch_git::{CheckoutExtent, Git, SavedState};
use midwatch_process::{Owner, crash_point};
use midwatch_verify::{ContainerRunner, Failure, Isolation, Project};

use super::verification::SessionRunner;
use super::{LockKind, TaskService};
use crate::worktree::{StartingPoint, TaskWorktree, choose_branch_name};
use crate::{PendingRebase, TaskState};

/// Why a working directory could not be prepared.
pub(super) enum PreparationError {
    /// The cause is in the workspace and affects every task: it has moved, or `setup` or `copy`
    /// failed.
    Blocked(Failure),
    Other(Error),
}

impl From<Error> for PreparationError {
    fn from(error: Error) -> Self {
        if error.code == Code::SetupFailed {
            Self::Blocked(error.into())
        } else {
            Self::Other(error)
        }
    }
}

impl TaskService {
    /// Returns the owner tag of the processes that the daemon starts for tasks, other than checks.
    pub(crate) fn get_process_owner(&self) -> Owner {
        Owner::new(self.runtime.home.worktrees_directory())
    }

    /// Creates a git runner for `directory` whose processes are tagged as task commands.
    pub fn create_git(&self, directory: &Path, environment: Arc<Environment>) -> Git {
        Git::new(directory, environment).with_owner(self.get_process_owner())
    }

    pub(crate) fn get_worktree_path(&self, task: TaskId) -> PathBuf {
        self.runtime.home.worktrees_directory().join(task.to_string())
    }

    /// Returns the directory in which the task's agent works.
    pub fn get_task_directory(&self, task: &Task) -> PathBuf {
        match (&task.spec.base, &task.spec.workspace) {
            (None, Some(workspace)) => workspace.clone(),
            (base, _) => {
                let root = self.get_worktree_path(task.id);
                root.iter().chain(base.iter().flat_map(|base| &base.prefix)).collect()
            }
        }
    }

    /// Returns the task's worktree, if it has one. Its directory may have been deleted.
    pub async fn open_worktree(
        &self,
        project: &Project,
        task: &Task,
    ) -> Result<Option<TaskWorktree>> {
        let Some(state) = task.worktree.clone() else { return Ok(None) };
        Ok(Some(TaskWorktree::new(project.open_repository(&state.path).await?, state)))
    }

    /// Returns the environment of the agents and workflows that work in the task's directory. Paths
    /// into the user's checkout are redirected to the worktree. Also guards the user's stash
    /// entries against those agents.
    pub async fn create_agent_environment(
        &self,
        project: &Project,
        task: &Task,
    ) -> Result<Environment> {
        let Some(worktree) = self.open_worktree(project, task).await? else {
            return Ok((**project.source.environment()).clone());
        };
        worktree.git.guard_stash(Some(&worktree.state.branch)).await?;
        Ok(project.plan_preparation(&worktree.git, self.get_process_owner()).redirect_environment())
    }

    /// Returns a copy of `task_state` for rendering prompts, with the paths in its check command
    /// redirected to the task's worktree.
    pub(super) fn localize_task(&self, project: &Project, task_state: &TaskState) -> TaskState {
        let mut task_state = task_state.clone();
        if let (Some(worktree), Some(check)) =
            (&task_state.task.worktree, &mut task_state.task.spec.rules.verify)
        {
            let git = project.source.at(&worktree.path);
            *check =
                project.plan_preparation(&git, self.get_process_owner()).redirect_command(check);
        }
        task_state
    }

    /// Saves the content of `worktree` that is not in `reachable_commits`, and records its location
    /// on the task.
    pub(super) async fn save_worktree(
        self: &Arc<Self>,
        task: &Task,
        worktree: &TaskWorktree,
        reachable_commits: &[&CommitId],
    ) -> Result<SavedState> {
        let state = worktree.save_state(task, reachable_commits).await?;
        if let Some((_, saved)) = state.get_saved_work().cloned() {
            self.update_task(task.id, |task_state| task_state.add_saved_work(saved)).await?;
        }
        Ok(state)
    }

    /// Makes the task's directory ready for a run. Idempotent and cancel-safe.
    pub(super) async fn prepare_workdir(
        self: &Arc<Self>,
        id: TaskId,
    ) -> Result<(), PreparationError> {
        let root = self.get_worktree_path(id);
        let _guard = self.acquire_lock(LockKind::Worktree, &root).await;
        let mut task_state = self.load_task(id)?;
        let project =
            match self.load_project(&task_state.task, self.get_task_environment(id).await?) {
                Err(error) if task_state.task.spec.base.is_some() => {
                    return Err(PreparationError::Blocked(error.into()));
                }
                project => project?,
            };
        if task_state.task.spec.base.is_some() {
            create_directory(&self.runtime.home.worktrees_directory())?;
            let repository = project.open_repository(&root).await?;
            let mut preparer = WorktreePreparer { service: self, project, repository, task_state };
            preparer.prepare().await?;
            task_state = preparer.task_state;
        }
        create_directory(&self.get_task_directory(&task_state.task))?;
        Box::pin(self.forget_outdated_session(&task_state)).await?;
        Ok(Box::pin(self.record_protected_baseline(task_state)).await?)
    }
}

fn create_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("create {}", path.display()))
}

struct WorktreePreparer<'a> {
    service: &'a Arc<TaskService>,
    project: Project,
    repository: Git,
    task_state: TaskState,
}

impl WorktreePreparer<'_> {
    async fn prepare(&mut self) -> Result<(), PreparationError> {
        let task = &self.task_state.task;
        let mut worktree = if let Some(state) =
            task.worktree.clone().filter(|state| state.path.exists())
        {
            let claimed_at = task.get_open_run().and_then(|run| run.claimed_at).unwrap_or_default();
            let cutoff = UNIX_EPOCH + claimed_at.as_duration().unsigned_abs();
            let worktree = TaskWorktree::new(self.repository.clone(), state);
            worktree.git.remove_stale_locks(&worktree.state.branch, cutoff).await?;
            worktree
        } else {
            let path = self.service.get_worktree_path(task.id);
            let created = self.create_worktree(&path).await;
            if created.is_err() {
                self.repository.discard_worktree(&path).await?;
            }
            let worktree = created?;
            // The git-ignored files were copied again, so their baseline digests are stale.
            self.store_worktree(&worktree.state, |task_state| task_state.protected_baseline = None)
                .await?;
            worktree
        };
        if let Some(rebase) = self.task_state.pending_rebase {
            self.rebase_work(&mut worktree, rebase).await?;
        }
        Ok(())
    }

    /// Checks out the task's work so far at `path`, and runs the setup. The task records the
    /// worktree only afterwards, so an unrecorded directory contains no user or agent files.
    async fn create_worktree(&mut self, path: &Path) -> Result<TaskWorktree, PreparationError> {
        let id = self.task_state.task.id;
        if let Some(deleted) = &self.task_state.task.worktree {
            let has_lost_conflicts = !deleted.conflicts.is_empty();
            let forget = move |task_state: &mut TaskState| {
                task_state.forget_deleted_worktree();
                if has_lost_conflicts {
                    task_state.pending_rebase = Some(PendingRebase::WithDependencies);
                }
            };
            self.task_state = self.service.update_task(id, forget).await?;
        }
        let repository = &self.repository;
        let branch = match self.task_state.branch.clone() {
            Some(branch) => branch,
            None => choose_branch_name(repository, &self.task_state.task).await?,
        };
        let (start, tip) = if let Some((start, tip)) = self.task_state.get_previous_work() {
            (start.clone(), repository.find_branch_tip(&branch).await?.unwrap_or(tip.clone()))
        } else {
            let start = self.find_start(PendingRebase::WithDependencies).await?;
            if start.has_conflicts() {
                // The rebase writes the conflicts to the files, once setup has run without them.
                let schedule = |task_state: &mut TaskState| {
                    task_state.pending_rebase = Some(PendingRebase::WithDependencies);
                };
                self.task_state = self.service.update_task(id, schedule).await?;
            }
            (start.commit.clone(), start.commit)
        };
        let pinned = [&start];
        tokio::try_join!(
            repository.add_worktree(path, CheckoutExtent::LikeSource, &tip),
            repository.pin_commits(id, &pinned),
        )?;
        crash_point("task.checked_out");
        let git = repository.at(path);
        let setup = self.run_setup(&git).await?;
        git.claim_branch(&branch, &tip).await?;
        let (path, stash_commit, conflicts) = (path.to_owned(), None, Vec::new());
        let state = Worktree { path, branch, start, setup, stash_commit, conflicts };
        Ok(TaskWorktree::new(repository.clone(), state))
    }

    async fn rebase_work(
        &mut self,
        worktree: &mut TaskWorktree,
        rebase: PendingRebase,
    ) -> Result<()> {
        let (task, start) = (self.task_state.task.clone(), self.find_start(rebase).await?);
        let rebase_target = start.commit.clone();
        if rebase_target != worktree.state.start
            || start.has_conflicts()
            || worktree.state.stash_commit.is_some()
        {
            self.repository.pin_commits(task.id, &[&rebase_target]).await?;
            let results = task.result.iter().flat_map(|work| &work.commit);
            let reachable_commits: Vec<_> = results.chain([&rebase_target]).collect();
            let saved = self.service.save_worktree(&task, worktree, &reachable_commits).await?;
            let stash = match worktree.state.stash_commit.clone() {
                Some(stash) => stash,
                None => worktree.stash_work(&task).await?,
            };
            worktree.state.stash_commit = Some(stash.clone());
            self.store_worktree(&worktree.state, |_| {}).await?;
            let conflicts = worktree.rebase(&saved, &stash, &start).await?;
            let state = &mut worktree.state;
            // The conflicts of an earlier rebase may still be unresolved.
            state.conflicts.extend(conflicts);
            state.conflicts.sort();
            state.conflicts.dedup();
            (state.start, state.stash_commit) = (rebase_target, None);
        }
        self.store_worktree(&worktree.state, |task_state| task_state.pending_rebase = None).await
    }

    /// Returns the commit that the task's own work starts from.
    async fn find_start(&self, rebase: PendingRebase) -> Result<StartingPoint> {
        let spec = &self.task_state.task.spec;
        let base =
            self.task_state.get_base_commit().ok_or("the task has no base").context("check out")?;
        let mut results = Vec::new();
        for &id in spec.after.iter().filter(|_| rebase == PendingRebase::WithDependencies) {
            let dependency = self.service.load_task(id)?.task;
            let work = dependency.result.filter(|_| dependency.spec.workspace == spec.workspace);
            results.extend(work.and_then(|work| work.commit));
        }
        Box::pin(StartingPoint::merge(&self.repository, base, &results)).await
    }

    /// Runs `copy` and `setup` in a new worktree, records the files that they wrote, and returns a
    /// description of each step.
    async fn run_setup(&self, git: &Git) -> Result<Vec<String>, PreparationError> {
        let is_configured = self.project.get_settings().setup.is_some();
        let report =
            self.project.plan_preparation(git, self.service.get_process_owner()).run().await?;
        let mut failure =
            report.failed_command.map(|command| command.to_failure(Code::SetupFailed));
        if is_configured && matches!(self.project.spec.isolation, Isolation::Container(_)) {
            // What setup changes in a container is synced to the worktree, and must be recorded.
            let runner = SessionRunner { service: self.service, project: &self.project };
            match runner.run_in_container(git.directory(), "true").await {
                Err(error) if error.code == Code::SetupFailed => failure = Some(error.into()),
                output => drop(output?),
            }
        }
        let mut descriptions = report.descriptions;
        match failure {
            Some(failure) if is_configured && !self.task_state.is_preflight_waived => {
                return Err(PreparationError::Blocked(failure));
            }
            // A failed inferred setup is not fatal; the preflight shows whether it was needed.
            Some(failure) => descriptions.push(format!("setup failed: {}", failure.error)),
            None => {}
        }
        if is_configured || report.has_written_files {
            git.record_setup(&report.copied_files).await?;
        }
        Ok(descriptions)
    }

    /// Stores `state` as the task's worktree, and applies `extra_change` in the same transaction.
    async fn store_worktree(
        &mut self,
        state: &Worktree,
        extra_change: fn(&mut TaskState),
    ) -> Result<()> {
        let state = state.clone();
        let update = move |task_state: &mut TaskState| {
            extra_change(task_state);
            task_state.set_worktree(Some(state));
        };
        self.task_state = self.service.update_task(self.task_state.task.id, update).await?;
        Ok(())
    }
}

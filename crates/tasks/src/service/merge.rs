//! Merging a task's result into the user's checkout.

use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;

use midwatch_api::task::Task;
use midwatch_api::task::results::MergeTask;
use midwatch_api::text::format_code_block;
use midwatch_api::{Code, CommitId, Result, TaskId};
use midwatch_auth::Caller;
use midwatch_config::{find_checkout_root, find_workspace_root};
use midwatch_git::{Git, HookPolicy};
use midwatch_process::crash_point;
use midwatch_runtime::operation::Handler;
use midwatch_verify::{CheckResult, Failure, Isolation, Project};

use super::cleanup::RemovalPolicy;
use super::relocation::require_workspace;
use super::results::get_result_range;
use super::{LockKind, TaskService};
use crate::worktree::format_commit_message;
use crate::{MergeRecord, TaskState};

impl Handler<MergeTask> for TaskService {
    async fn handle(self: Arc<Self>, request: MergeTask, _: Caller) -> Result<Task> {
        if let Some(directory) = &request.directory
            && find_checkout_root(directory).join(".git").exists()
            && require_workspace(&self.load_task(request.task)?.task).is_err()
        {
            self.relocate_tasks(directory, request.environment.clone()).await?;
        }
        let project =
            self.load_git_project(&self.load_task(request.task)?.task, request.environment).await?;
        let is_user_checkout = |directory: &PathBuf| {
            find_workspace_root(directory) == project.spec.workspace
                && !directory.starts_with(self.runtime.home.path())
        };
        let checkout = match request.directory.filter(is_user_checkout) {
            Some(directory) => project.source.at(find_checkout_root(&directory)),
            None => project.source.clone(),
        };
        let merger = Merger { service: &self, project, checkout };
        Box::pin(merger.merge(request.task, request.ignore_dependencies, request.reject_findings))
            .await?;
        Box::pin(merger.remove_merged_worktree(request.task)).await?;
        self.explain_task(self.load_task(request.task)?.task)
    }
}

impl TaskService {
    /// Rebases the task's result onto `rebase_target`, and runs the check on the rebased commit
    /// unless that commit has already passed it. Fails with [`Code::Conflict`] if the rebase
    /// conflicts.
    pub(super) async fn rebase_and_verify(
        self: &Arc<Self>,
        project: &Project,
        state: &TaskState,
        rebase_target: &CommitId,
    ) -> Result<CheckResult> {
        let (task, git) = (&state.task, &project.source);
        let (start, commit) = get_result_range(task)?;
        let rebased =
            git.rebase(&start, &commit, rebase_target, &format_commit_message(task)).await?;
        if let Some(verified) = state.find_verified(&rebased) {
            return Ok(CheckResult::Passed(verified.clone()));
        }
        let candidate = git.pin_candidate(task.id, rebased, rebase_target.clone()).await?;
        let environment = self.get_check_environment(task, git.environment()).await?;
        let project = self.load_project(task, environment.into())?;
        Box::pin(self.create_verifier(&project).verify_candidate(&candidate)).await
    }
}

struct Merger<'a> {
    service: &'a Arc<TaskService>,
    project: Project,
    /// Runs git in the checkout whose branch receives the result.
    checkout: Git,
}

impl Merger<'_> {
    async fn merge(
        &self,
        id: TaskId,
        ignores_dependencies: bool,
        rejects_findings: bool,
    ) -> Result<()> {
        let Self { service, project, checkout } = self;
        let _guard = service.acquire_lock(LockKind::Merge, &project.spec.workspace).await;
        let state = service.load_task(id)?;
        if state.task.merged_into.is_some() {
            return Ok(());
        }
        let (_, result) = get_result_range(&state.task)?;
        if let Some(finding) = state.task.list_open_findings().first().filter(|_| rejects_findings)
        {
            let error = Code::Findings
                .with_message(format!("{id} is not merged, because it has a finding: {finding}"));
            return Err(error.hint(format!("Accept it with `midwatch task approve {id}`.")));
        }
        let branch = checkout.get_current_branch().await?.ok_or_else(|| {
            let directory = checkout.directory().display();
            Code::Git
                .with_message(format!(
                    "{directory} has a detached HEAD, and no branch to merge into"
                ))
                .hint("Switch to a branch first.")
        })?;
        let tip = checkout.get_head().await?;
        if !ignores_dependencies {
            self.check_dependencies_merged(&state.task, &tip).await?;
        }
        let commit = match self.verify_on_tip(&state, &result, &tip).await? {
            Ok(commit) => commit,
            Err(failure) => return self.reopen_task(id, result, tip, &branch, failure).await,
        };
        // If the branch was reset meanwhile, the merge would restore commits that the user dropped.
        if !service.load_task(id)?.has_result(&result)
            || checkout.get_head().await? != tip
            || checkout.get_current_branch().await?.as_ref() != Some(&branch)
        {
            return Err(
                Code::WrongStatus.with_message(format!("{id} or the checkout changed meanwhile"))
            );
        }
        let hooks = match project.spec.isolation {
            Isolation::None => HookPolicy::Run,
            Isolation::Sandbox | Isolation::Confined | Isolation::Container(_) => HookPolicy::Skip,
        };
        let forwarded = checkout.fast_forward_checkout(&branch, &commit, hooks).await;
        forwarded.map_err(|error| error.hint("Your checkout is as it was."))?;
        crash_point("task.merged");
        let record = MergeRecord { branch, start: tip, commit };
        service.update_task(id, move |state| state.set_merged(&result, record)).await.map(drop)
    }

    /// Returns the commit to fast-forward to, or the failure that the task's agent has to fix.
    async fn verify_on_tip(
        &self,
        state: &TaskState,
        result: &CommitId,
        tip: &CommitId,
    ) -> Result<Result<CommitId, Failure>> {
        if self.checkout.is_ancestor(result, tip).await? {
            return Ok(Ok(tip.clone()));
        }
        match self.service.rebase_and_verify(&self.project, state, tip).await {
            Ok(CheckResult::Passed(verified)) => {
                Ok(Ok(verified.candidate().map_or(tip, |candidate| candidate.commit()).clone()))
            }
            Ok(CheckResult::Failed(failure)) => Ok(Err(failure)),
            Ok(CheckResult::Inconclusive(mut failure)) => {
                let (id, error) = (state.task.id, &mut failure.error);
                error.message =
                    format!("{id} is not merged, because its check could not run: {error}");
                Err(failure.into_error())
            }
            Err(error) if error.code == Code::Conflict => Ok(Err(error.into())),
            Err(error) => Err(error),
        }
    }

    /// Removes the worktree of a merged task, unless it has work other than the result or the task
    /// was reopened meanwhile.
    async fn remove_merged_worktree(&self, id: TaskId) -> Result<()> {
        if self.service.load_task(id)?.task.merged_into.is_none() {
            return Ok(());
        }
        let project = Project { source: self.checkout.clone(), ..self.project.clone() };
        match self.service.remove_worktree(id, &project, RemovalPolicy::KeepUnmerged).await {
            Err(error) if matches!(error.code, Code::Unmerged | Code::WrongStatus) => Ok(()),
            removed => removed,
        }
    }

    async fn check_dependencies_merged(&self, task: &Task, tip: &CommitId) -> Result<()> {
        let (mut pending, mut visited) = (VecDeque::from(task.spec.after.clone()), HashSet::new());
        while let Some(id) = pending.pop_front() {
            let dependency = self.service.load_task(id)?.task;
            // A dependency that changed nothing still carries the work of its own dependencies.
            if dependency.merged_into.is_none() && !dependency.is_unmerged() {
                pending.extend(dependency.spec.after.iter().filter(|&&id| visited.insert(id)));
            }
            let is_merged = match get_result_range(&dependency) {
                _ if dependency.spec.workspace != task.spec.workspace => true,
                Ok((_, commit)) => {
                    !dependency.is_unmerged() || self.checkout.is_ancestor(&commit, tip).await?
                }
                Err(_) => false,
            };
            if !is_merged {
                return Err(Code::Unmerged
                    .with_message(format!("{} builds on {id}, which is not merged", task.id))
                    .hint("Merge that first or, if it got there some other way, use --alone."));
            }
        }
        Ok(())
    }

    /// Reopens task `id`, so that its agent fixes the failure with its work rebased onto `tip`.
    async fn reopen_task(
        &self,
        id: TaskId,
        result: CommitId,
        tip: CommitId,
        branch: &str,
        Failure { error, output }: Failure,
    ) -> Result<()> {
        let output = output.map_or_default(|output| format!("\n\n{}", format_code_block(&output)));
        let instruction = match error.code {
            Code::Conflict => {
                format!(
                    "Your work conflicts with {branch}, in {error}. Keep what both sides meant."
                )
            }
            _ => format!(
                "Your work was checked on top of {branch}, and there {error}. Make it pass.{output}"
            ),
        };
        self.checkout.pin_commits(id, &[&tip]).await?;
        let reopen =
            move |state: &mut TaskState| state.reopen_for_rebase(&result, tip, Some(instruction));
        self.service.update_task(id, reopen).await.map(drop)
    }
}

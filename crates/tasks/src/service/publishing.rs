//! Publishing results as pull requests. Publishing starts only when a task that was added with
//! `--pr` completes, or on the user's request.

use std::collections::HashSet;
use std::sync::Arc;

use midwatch_api::ops::Environment;
use midwatch_api::task::{PullRequest, Task};
use midwatch_api::{Code, CommitId, Error, Result, TaskId};
use midwatch_git::Git;
use midwatch_verify::{CheckResult, Project, Verified};

use super::results::get_result_range;
use super::secrets::LeakScanner;
use super::{LockKind, TaskService};
use crate::{TaskState, outgoing};

/// The number of attempts to publish a result before the failure is left to the user.
const MAX_ATTEMPTS: u32 = 3;

/// Publishes the result of a completed task whose pull request is due.
pub(super) async fn reconcile(service: Arc<TaskService>, id: TaskId) -> Result<()> {
    // A stacked pull request needs the branch of the dependency that it builds on.
    for dependency in service.load_task(id)?.task.spec.after {
        service.wait_for_task(dependency, |task_state| !task_state.task.is_publishing).await?;
    }
    for attempt in 1..=MAX_ATTEMPTS {
        let task = service.load_task(id)?.task;
        if !task.is_publishing {
            break;
        }
        match service.attempt_publish(id, Environment::default(), attempt == MAX_ATTEMPTS).await {
            Err(error) if service.runtime.is_outage(&error) => return Err(error),
            Err(error) if is_transient(&error) && attempt < MAX_ATTEMPTS => {
                let delay = service.runtime.load_config().tasks.backoff.as_duration() * attempt;
                let publishing_ended =
                    service.wait_for_task(id, |task_state| !task_state.task.is_publishing);
                drop(tokio::time::timeout(delay, publishing_ended).await);
            }
            // Done, or the failure is already recorded on the task and in the inbox.
            _ => break,
        }
    }
    Ok(())
}

fn is_transient(error: &Error) -> bool {
    matches!(error.code, Code::Git | Code::Io)
}

impl TaskService {
    /// Publishes the task's result on the user's request, in a single attempt.
    pub(crate) async fn publish_result(
        self: &Arc<Self>,
        id: TaskId,
        environment: Environment,
    ) -> Result<()> {
        let task = self.load_task(id)?.task;
        self.load_git_project(&task, environment.clone()).await?;
        self.attempt_publish(id, environment, true).await
    }

    /// Pushes the result, opens or updates its pull request, and records the outcome. A transient
    /// failure is reported to the user only if `is_last_attempt` is set. An empty `environment` stands
    /// for the task's own.
    async fn attempt_publish(
        self: &Arc<Self>,
        id: TaskId,
        environment: Environment,
        is_last_attempt: bool,
    ) -> Result<()> {
        let _guard = self.acquire_lock(LockKind::Publish, &self.get_worktree_path(id)).await;
        let task_state = self.load_task(id)?;
        let (_, result) = get_result_range(&task_state.task)?;
        if !task_state.task.is_unmerged() {
            return Err(Code::WrongStatus.with_message(format!("{id} has no unmerged changes")));
        }
        let mut request = task_state.task.pull_request.clone().unwrap_or_default();
        let published = async {
            let environment = if environment.0.is_empty() {
                Arc::unwrap_or_clone(self.get_task_environment(id).await?)
            } else {
                environment
            };
            let project = self.load_git_project(&task_state.task, environment).await?;
            Publisher { service: self, project: &project, task_state: &task_state }
                .publish(&mut request)
                .await
        };
        let published = Box::pin(published).await;
        let error = published.as_ref().err();
        let is_final = is_last_attempt || !error.is_some_and(is_transient);
        request.error = error.filter(|_| is_final).map(|error| error.message.clone());
        let record = move |task_state: &mut TaskState| {
            if is_final {
                task_state.finish_publishing(&result, request);
            } else {
                task_state.task.pull_request = Some(request);
            }
        };
        self.update_task(id, record).await.and(published)
    }
}

struct Publisher<'a> {
    service: &'a Arc<TaskService>,
    project: &'a Project,
    task_state: &'a TaskState,
}

impl Publisher<'_> {
    /// Pushes the commit and upserts the pull request. Updates `request` after each step that
    /// changes the remote.
    async fn publish(&self, request: &mut PullRequest) -> Result<()> {
        let (task, git) = (&self.task_state.task, &self.project.source);
        let (Some(branch), Some(work)) = (&self.task_state.branch, &task.result) else {
            return Err(Code::WrongStatus.with_message(format!("{} has no branch", task.id)));
        };
        let target = git.select_remote_branch(&self.list_targets(git).await?).await?;
        let guard = self.service.acquire_lock(LockKind::Fetch, &self.project.spec.workspace).await;
        let remote_tip = git.fetch_branch(&target).await?;
        drop(guard);
        // This also registers the secrets that the commit message and the body must not have.
        let scanner = LeakScanner::load(self.service, self.project).await?;
        let verified = self.select_commit(&remote_tip).await?;
        let Some(commit) = verified.candidate().map(midwatch_git::Candidate::commit) else {
            return Err(Code::WrongStatus.with_message(format!("{} has no commit", task.id)));
        };
        // The push also has the commits of dependencies, and the secrets may have changed since the
        // candidate was searched.
        let pushed_base = git.find_merge_base([&remote_tip, commit]).await?.unwrap_or(remote_tip);
        if let Some(leak) = scanner.find_leak_error(git, &pushed_base, commit).await? {
            return Err(
                leak.hint(format!("Tell the task to remove it: `midwatch send {} TEXT`.", task.id))
            );
        }
        // If the remote tip is the commit of an interrupted push, record that push as completed.
        let pending_push = &self.task_state.pending_push;
        if pending_push.is_some()
            && *pending_push != request.pushed
            && git.find_remote_tip(branch).await? == *pending_push
        {
            request.pushed.clone_from(pending_push);
        }
        if request.pushed.as_ref() != Some(commit) {
            // If the pull request was merged or closed, later work gets a new pull request.
            if let Some(url) = &request.url
                && midwatch_forge::is_closed_or_merged(git, url).await?
            {
                let exists = git.find_remote_tip(branch).await?.is_some();
                (request.url, request.pushed) = (None, request.pushed.take().filter(|_| exists));
            }
            let (known_request, intent) = (request.clone(), commit.clone());
            self.service
                .update_task(task.id, |task_state| task_state.begin_push(known_request, intent))
                .await?;
            git.push_branch(branch, commit, request.pushed.as_ref()).await?;
            request.pushed = Some(commit.clone());
        }
        let url = midwatch_forge::upsert_pull_request(
            git,
            task,
            (work, &verified),
            branch,
            &target,
            request.url.clone(),
        );
        request.url = Some(url.await?);
        Ok(())
    }

    /// Returns the verified commit to push: the result or, if that builds on commits which the user
    /// has not pushed, the result's own commits on top of `remote_tip`.
    async fn select_commit(&self, remote_tip: &CommitId) -> Result<Verified> {
        let Self { service, project, task_state } = *self;
        let (start, commit) = get_result_range(&task_state.task)?;
        let bases = self.list_user_commits()?;
        let is_private =
            outgoing::has_private_base(&project.source, &start, &commit, bases).await?;
        let rebase_target = if is_private { remote_tip } else { &start };
        let failure = match service.rebase_and_verify(project, task_state, rebase_target).await {
            Ok(CheckResult::Passed(verified)) => return Ok(verified),
            Ok(CheckResult::Failed(failure) | CheckResult::Inconclusive(failure)) => failure.error,
            Err(error) if error.code == Code::Conflict => {
                Code::Conflict.with_message(format!("it conflicts in {error}"))
            }
            Err(error) => return Err(error),
        };
        if !is_private {
            return Err(failure);
        }
        let message = format!(
            "the result builds on commits that are not on the remote, and without them {failure}"
        );
        Err(Code::Conflict.with_message(message).hint("Push those commits yourself first."))
    }

    /// Returns the commits of the user's branches that the task and its transitive dependencies
    /// were based on or have merged.
    fn list_user_commits(&self) -> Result<Vec<CommitId>> {
        let (mut pending, mut visited) = (vec![self.task_state.task.id], HashSet::new());
        let mut commits = Vec::new();
        while let Some(id) = pending.pop() {
            let task_state = self.service.load_task(id)?;
            let task = &task_state.task;
            commits.extend(task.spec.base.as_ref().map(|base| base.commit.clone()));
            commits.extend(
                task_state.get_base_commit().into_iter().chain(&task_state.user_commits).cloned(),
            );
            let merged = task.result.as_ref().filter(|_| task.merged_into.is_some());
            commits.extend(merged.and_then(|work| work.commit.clone()));
            pending.extend(task.spec.after.iter().filter(|&&id| visited.insert(id)));
        }
        Ok(commits)
    }

    /// Returns the candidate target branches of the pull request in order of preference: those of
    /// unmerged dependencies with pull requests, newest first, and then the base branch.
    async fn list_targets(&self, git: &Git) -> Result<Vec<String>> {
        let task: &Task = &self.task_state.task;
        let dependencies = task.spec.after.iter().map(|&id| self.service.load_task(id));
        let mut dependencies = dependencies.collect::<Result<Vec<_>>>()?;
        dependencies.retain(|task_state| {
            task_state.task.pull_request.is_some() && task_state.task.is_unmerged()
        });
        dependencies.sort_by_key(|task_state| std::cmp::Reverse(task_state.task.added_at));
        let mut targets = Vec::new();
        for TaskState { task, branch, .. } in dependencies {
            match task.pull_request.and_then(|request| request.url) {
                Some(url) if midwatch_forge::is_closed_or_merged(git, &url).await? => {}
                _ => targets.extend(branch),
            }
        }
        targets.extend(task.spec.base.as_ref().and_then(|base| base.branch.clone()));
        Ok(targets)
    }
}

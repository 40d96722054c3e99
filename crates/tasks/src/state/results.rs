//! The worktree, pull request and merge of a task's result.
//!
//! The task may be reopened or canceled while git runs. A mutation that follows from a commit
//! therefore takes that commit as a parameter, and leaves a task with a different result unchanged.

use std::path::Path;

use midwatch_api::CommitId;
use midwatch_api::task::{PullRequest, SavedWork, TaskEvent, TaskStatus, Worktree};
use midwatch_verify::Verified;
use serde::{Deserialize, Serialize};

use super::TaskState;

/// What the work must be rebased onto before a run begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PendingRebase {
    /// The task's current base commit.
    BaseOnly,
    /// The current base commit, merged with the results of the task's dependencies.
    WithDependencies,
}

/// Where a task's result has been merged.
#[derive(Debug, Clone)]
pub struct MergeRecord {
    /// The target branch of the merge.
    pub branch: String,
    /// The exclusive start of the range of commits that contains the task's changes.
    pub start: CommitId,
    /// The last commit of the task's changes, as merged.
    pub commit: CommitId,
}

impl TaskState {
    /// Returns whether the task is completed, with `commit` as its result.
    pub fn has_result(&self, commit: &CommitId) -> bool {
        self.task.status == TaskStatus::Completed
            && self.task.result.as_ref().is_some_and(|work| work.commit.as_ref() == Some(commit))
    }

    /// Returns the record that the check passed on a clean checkout of `commit`, if there is one.
    pub fn find_verified(&self, commit: &CommitId) -> Option<&Verified> {
        let verified = self.verified.as_ref()?;
        (verified.candidate()?.commit() == commit).then_some(verified)
    }

    /// Returns the result as it was on the task's branch, if it has been merged since.
    pub fn get_merged_result(&self) -> Option<&CommitId> {
        self.merged_result.as_ref()
    }

    /// Returns the commit that the task's work was last rebased onto, else its original base.
    pub fn get_base_commit(&self) -> Option<&CommitId> {
        self.base_commit.as_ref().or(self.task.spec.base.as_ref().map(|base| &base.commit))
    }

    /// Returns the commits that the task needs, other than its original base.
    pub fn list_required_commits(&self) -> Vec<&CommitId> {
        let worktree_commits = self
            .task
            .worktree
            .iter()
            .flat_map(|worktree| [&worktree.start].into_iter().chain(&worktree.stash_commit));
        let result_commits =
            self.task.result.iter().flat_map(|work| work.start.iter().chain(&work.commit));
        worktree_commits
            .chain(result_commits)
            .chain(&self.base_commit)
            .chain(&self.rebase_target)
            .collect()
    }

    /// Sets or clears the worktree, and records an event if the start commit changes.
    pub fn set_worktree(&mut self, worktree: Option<Worktree>) {
        let start = worktree.as_ref().map(|worktree| worktree.start.clone());
        if self.task.worktree.as_ref().map(|worktree| &worktree.start) != start.as_ref() {
            self.record_event(TaskEvent::Worktree { start });
        }
        if let Some(worktree) = &worktree {
            self.branch = Some(worktree.branch.clone());
        }
        (self.task.worktree, self.deleted_worktree_start) = (worktree, None);
    }

    /// Records that the worktree's directory was deleted. The branch may still contain the work.
    pub fn forget_deleted_worktree(&mut self) {
        let start = self.task.worktree.as_ref().map(|worktree| worktree.start.clone());
        self.set_worktree(None);
        self.deleted_worktree_start = start;
    }

    /// Returns the start commit and the last known tip from which a new worktree continues.
    pub fn get_previous_work(&self) -> Option<(&CommitId, &CommitId)> {
        let result = self.task.result.as_ref();
        let result = result.and_then(|work| work.start.as_ref().zip(work.commit.as_ref()));
        match (&self.deleted_worktree_start, result) {
            (Some(start), result)
                if result.is_none_or(|(result_start, _)| result_start != start) =>
            {
                Some((start, start))
            }
            (_, result) => result,
        }
    }

    /// Records files that were saved, unless they are recorded already.
    pub fn add_saved_work(&mut self, saved: SavedWork) {
        if !self.task.saved.iter().any(|known| known.location == saved.location) {
            self.task.saved.push(saved.clone());
            self.record_event(TaskEvent::Saved(saved));
        }
    }

    /// Records that the task's repository is now at `workspace`, with a checkout at `checkout`.
    pub fn relocate(&mut self, workspace: &Path, checkout: &Path) {
        let spec = &mut self.task.spec;
        let previous = spec.workspace.replace(workspace.to_owned()).unwrap_or_default();
        if let Some(base) = &mut spec.base {
            base.checkout = Some(checkout.to_owned());
        }
        let workflow = match &mut spec.assignee {
            midwatch_api::task::Assignee::Workflow(source) => Some(source),
            _ => None,
        };
        for path in workflow.into_iter().chain(&mut spec.options.script) {
            if let Ok(relative) = path.strip_prefix(&previous) {
                *path = workspace.join(relative);
            }
        }
        self.record_event(TaskEvent::Relocated { workspace: workspace.to_owned() });
        self.retry_preflight();
    }

    /// Records the intent to push `commit`. `known` is the pull request's state before the push.
    pub fn begin_push(&mut self, known: PullRequest, commit: CommitId) {
        self.task.pull_request = Some(known).filter(|known| *known != PullRequest::default());
        self.pending_push = Some(commit);
    }

    /// Stores `pull_request` and records a `Published` event.
    pub fn set_pull_request(&mut self, pull_request: PullRequest) {
        self.task.pull_request = Some(pull_request.clone());
        self.record_event(TaskEvent::Published(pull_request));
    }

    /// Records the last attempt to publish `result`, which `await` waits for.
    pub fn finish_publishing(&mut self, result: &CommitId, pull_request: PullRequest) {
        self.task.is_publishing &= !self.has_result(result);
        self.set_pull_request(pull_request);
    }

    /// Records the merge of `result`. The task is marked as merged only if `result` is still its
    /// result.
    pub fn set_merged(&mut self, result: &CommitId, record: MergeRecord) {
        let MergeRecord { branch, start, commit } = record;
        self.merged_result = Some(result.clone());
        if self.has_result(result)
            && let Some(work) = &mut self.task.result
        {
            (work.start, work.commit) = (Some(start), Some(commit.clone()));
            self.task.merged_into = Some(branch.clone());
            (self.task.stale, self.task.is_publishing) = (false, false);
        }
        self.record_event(TaskEvent::Merged { into: branch, commit });
    }

    /// Reopens the task because `result` could not be merged. The next run starts from `onto`, and
    /// its result is not published.
    pub fn reopen_for_rebase(
        &mut self,
        result: &CommitId,
        onto: CommitId,
        instruction: Option<String>,
    ) {
        if self.has_result(result) {
            (self.rebase_target, self.is_reopened_by_merge) = (Some(onto), true);
            self.reopen(instruction);
        }
    }

    /// Discards the result after its worktree was removed. A completed task becomes canceled.
    pub fn discard_result(&mut self) {
        self.set_worktree(None);
        (self.task.result, self.verified, self.task.is_publishing) = (None, None, false);
        self.task.account.clear();
        if self.task.status == TaskStatus::Completed {
            self.set_final_status(TaskStatus::Canceled, TaskEvent::Canceled);
        }
    }

    /// Determines the rebase for the run that is being claimed. A later target applies to the next
    /// run, because files must not change while an executor works on them.
    pub(super) fn schedule_rebase(&mut self) {
        let target = self.rebase_target.take();
        let for_dependencies =
            std::mem::take(&mut self.task.stale).then_some(PendingRebase::WithDependencies);
        let for_target = target.as_ref().map(|_| PendingRebase::BaseOnly);
        self.pending_rebase = self.pending_rebase.max(for_dependencies).max(for_target);
        self.base_commit = target.or(self.base_commit.take());
    }
}

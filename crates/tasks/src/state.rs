//! The state machine of one task. Each mutation records an event and then recomputes the status.

mod claims;
mod edits;
mod environment;
mod results;
mod runs;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use jiff::Timestamp;
use midwatch_api::event::Baseline;
use midwatch_api::evidence::Finding;
use midwatch_api::task::{
    Blocker, RunStatus, Task, TaskEvent, TaskRecord, TaskRun, TaskRunId, TaskSpec, TaskStatus,
};
use midwatch_api::usage::UsageTotals;
use midwatch_api::{Code, CommitId, IdempotencyKey, Result, Seq, TaskId};
use midwatch_verify::Verified;
use serde::{Deserialize, Serialize};

pub(crate) use self::edits::apply_edit;
pub use self::results::{MergeRecord, PendingRebase};
use crate::lease::Claims;
use crate::run::{Revisions, RunState, Submission};

/// The number of recent idempotency keys that a task stores to detect repeated requests.
const MAX_IDEMPOTENCY_KEYS: usize = 8;

const STALE_INSTRUCTION: &str = "The tasks that this one builds on have changed, and your work was moved onto \
                     their new results. Adapt it where that is needed.";

/// A task and its internal state, which the API does not expose. Stored as JSON in `tasks.entry`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "the facts are independent")]
pub struct TaskState {
    /// The part of the state that the API exposes.
    pub task: Task,
    claims: Claims,
    /// Set from a claim until all processes and sessions of the run have stopped. The task cannot
    /// be claimed while this is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    run_state: Option<RunState>,
    /// Finished work whose verification was interrupted or inconclusive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pending_submission: Option<Submission>,
    /// The verification record of `task.result`. A result stored in format 1 has none, and is
    /// verified before use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    verified: Option<Verified>,
    /// How often the work has gone back to its agent since the last completed run.
    #[serde(default)]
    revisions: Revisions,
    /// The last commit on which the executor admitted that the task is not done, with that finding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    admission: Option<(CommitId, Finding)>,
    /// The latest follow-ups that the unmerged work includes. Stored only for a reviewer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) completed_instructions: Vec<String>,
    /// Whether the user has started the task although its preflight failed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_preflight_waived: bool,
    /// Whether the task was edited since its session was opened, which the next run then replaces.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_session_outdated: bool,
    /// Whether the task was reopened only to make a local merge succeed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_reopened_by_merge: bool,
    /// The start commit of a worktree whose directory was deleted. Cleared when the worktree is
    /// recreated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    deleted_worktree_start: Option<CommitId>,
    /// Commits from the user's branches that are in the history of the task's work.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub user_commits: BTreeSet<CommitId>,
    /// The name of the task's branch. Retained after the worktree is removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// The number of attempts that each workflow turn has reserved from the budgets, by the turn's
    /// idempotency key.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "allowed")]
    attempt_reservations: Vec<(IdempotencyKey, u32)>,
    /// The state of the protected files when the work began. Set only if the task has no base
    /// commit to compare with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "protected")]
    pub protected_baseline: Option<Baseline>,
    /// The commit that the work was last rebased onto. Overrides `task.spec.base`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    base_commit: Option<CommitId>,
    /// The commit that becomes `base_commit` at the next claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rebase_target: Option<CommitId>,
    /// The last result that was merged, before the merge rebased it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    merged_result: Option<CommitId>,
    /// Set from a claim until the work has been rebased.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending_rebase: Option<PendingRebase>,
    /// The commit of a push that has started and may have reached the remote.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "pushing")]
    pub pending_push: Option<CommitId>,
    /// Whether an earlier run may have changed files. Outside a repository, this is the only record
    /// of earlier changes.
    #[serde(rename = "has_worked")]
    pub may_have_changed_files: bool,
    /// The number of leading `task.instructions` that were delivered to the current run's executor.
    #[serde(rename = "briefed")]
    delivered_count: usize,
    /// The idempotency keys of the latest requests, oldest first.
    #[serde(rename = "keys")]
    idempotency_keys: Vec<IdempotencyKey>,
    /// The timestamp of the current mutation.
    #[serde(skip)]
    pub(crate) now: Timestamp,
    /// The events that are not yet stored.
    #[serde(skip)]
    pub(crate) unsaved_events: Vec<TaskRecord>,
}

impl TaskState {
    /// Creates a task with a random id. `waiting_for` lists the dependencies that are not
    /// completed.
    pub fn new(
        spec: TaskSpec,
        blockers: BTreeSet<Blocker>,
        waiting_for: BTreeSet<TaskId>,
        now: Timestamp,
    ) -> Self {
        let task = Task {
            id: TaskId::random(),
            status: TaskStatus::Draft,
            reason: None,
            spec,
            blockers,
            waiting_for,
            failed_dependencies: BTreeSet::new(),
            missing_variables: Vec::new(),
            failure_count: 0,
            instructions: Vec::new(),
            runs: Vec::new(),
            session: None,
            worktree: None,
            result: None,
            account: String::new(),
            stale: false,
            saved: Vec::new(),
            accepted: false,
            pull_request: None,
            is_publishing: false,
            merged_into: None,
            spent: UsageTotals::default(),
            budget_multiplier: 1,
            added_at: now,
            seq: Seq::default(),
        };
        let mut task_state = Self {
            task,
            claims: Claims::default(),
            run_state: None,
            pending_submission: None,
            verified: None,
            revisions: Revisions::default(),
            admission: None,
            completed_instructions: Vec::new(),
            is_preflight_waived: false,
            is_session_outdated: false,
            is_reopened_by_merge: false,
            deleted_worktree_start: None,
            user_commits: BTreeSet::new(),
            branch: None,
            attempt_reservations: Vec::new(),
            protected_baseline: None,
            base_commit: None,
            rebase_target: None,
            merged_result: None,
            pending_rebase: None,
            pending_push: None,
            may_have_changed_files: false,
            delivered_count: 0,
            idempotency_keys: Vec::new(),
            now,
            unsaved_events: Vec::new(),
        };
        task_state.record_event(TaskEvent::Added);
        task_state.recompute_status();
        task_state
    }

    /// Returns whether a recent request with the idempotency key `key` has been applied.
    pub fn has_applied_key(&self, key: Option<IdempotencyKey>) -> bool {
        key.is_some_and(|key| self.idempotency_keys.contains(&key))
    }

    /// Applies `change`, unless a request with the idempotency key `key` has already been applied.
    pub fn apply_once(
        &mut self,
        key: Option<IdempotencyKey>,
        change: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if !self.has_applied_key(key) {
            change(self)?;
            self.idempotency_keys.extend(key);
            self.idempotency_keys
                .drain(..self.idempotency_keys.len().saturating_sub(MAX_IDEMPOTENCY_KEYS));
        }
        Ok(())
    }

    /// Adds `blocker`, which prevents new runs from starting. A run in progress continues.
    pub fn add_blocker(&mut self, blocker: Blocker) {
        if !self.task.status.has_ended() && self.task.blockers.insert(blocker) {
            self.record_event(TaskEvent::BlockerAdded { blocker });
            self.recompute_status();
        }
    }

    /// Removes `blocker` and overrides its cause: waives the preflight, extends the budget or
    /// clears the stop time.
    pub fn override_blocker(&mut self, blocker: Blocker) {
        self.is_preflight_waived |=
            blocker == Blocker::Preflight && self.task.blockers.contains(&blocker);
        self.remove_blocker(blocker);
    }

    /// Removes the preflight blocker without waiving the preflight, so that the preflight runs
    /// again.
    pub fn retry_preflight(&mut self) {
        self.remove_blocker(Blocker::Preflight);
    }

    fn remove_blocker(&mut self, blocker: Blocker) {
        if self.task.blockers.remove(&blocker) {
            match blocker {
                Blocker::Preflight => self.update_run(|run| (run.error, run.output) = (None, None)),
                Blocker::Environment => self.task.missing_variables.clear(),
                Blocker::Budget => self.task.budget_multiplier += 1,
                Blocker::StopTime => self.task.spec.stop_at = None,
                _ => {}
            }
            self.record_event(TaskEvent::BlockerCleared { blocker });
            self.recompute_status();
        }
    }

    /// Overrides every blocker except a required approval.
    pub fn start(&mut self) {
        let blockers = self.task.blockers.clone();
        blockers
            .into_iter()
            .filter(|&candidate| candidate != Blocker::Approval)
            .for_each(|blocker| self.override_blocker(blocker));
    }

    /// Grants a required approval, or else accepts an unmerged or empty result. Fails with
    /// `WrongStatus` if there is nothing to approve.
    pub fn approve(&mut self) -> Result<()> {
        if self.task.blockers.contains(&Blocker::Approval) {
            self.override_blocker(Blocker::Approval);
            return Ok(());
        }
        if self.task.is_unmerged() {
            self.task.accepted = true;
            self.record_event(TaskEvent::Accepted);
            return Ok(());
        }
        self.accept_empty_result()
    }

    /// Pauses the task, and releases a run that the daemon has claimed. An external lease owner
    /// cannot be notified, so its run may finish.
    pub fn pause(&mut self) {
        self.add_blocker(Blocker::Paused);
        if self.get_lease_owner() == Some(crate::Credential::Daemon) {
            self.release();
        }
    }

    /// Cancels the task and its open run. Does nothing if the task is completed or canceled.
    pub fn cancel(&mut self) {
        if !matches!(self.task.status, TaskStatus::Completed | TaskStatus::Canceled) {
            self.pending_submission = None;
            self.cancel_run();
            self.set_final_status(TaskStatus::Canceled, TaskEvent::Canceled);
        }
    }

    /// Reopens a task that failed, was canceled, needs attention or is stale, or repeats a failed
    /// preflight. Fails with `WrongStatus` otherwise.
    pub fn retry(&mut self) -> Result<()> {
        let Task { id, status, stale, .. } = self.task;
        match status {
            TaskStatus::Failed | TaskStatus::Canceled | TaskStatus::NeedsAttention => {}
            TaskStatus::Completed if stale => {}
            TaskStatus::Blocked if self.task.blockers.contains(&Blocker::Preflight) => {
                self.retry_preflight();
                return Ok(());
            }
            _ => {
                let error =
                    Code::WrongStatus.with_message(format!("{id} is {status}: nothing to retry"));
                return Err(
                    error.hint(format!("To give it more to do: `midwatch send {id} TEXT`."))
                );
            }
        }
        self.reopen(stale.then(|| STALE_INSTRUCTION.to_owned()));
        Ok(())
    }

    /// Resets the failure count and queues `instruction`, if any. A run in progress continues, and
    /// a new run follows it.
    pub fn reopen(&mut self, instruction: Option<String>) {
        if self.task.status == TaskStatus::NeedsAttention {
            self.cancel_run();
        }
        if instruction.is_some() {
            self.pending_submission = None;
        }
        let task = &mut self.task;
        task.is_publishing = false;
        task.instructions.extend(instruction.clone());
        // An explicit reopen overrides a stop time that has passed.
        if task.spec.is_stopped_at(self.now) {
            task.spec.stop_at = None;
        }
        (task.status, task.failure_count, task.accepted) = (TaskStatus::Ready, 0, false);
        if let (Some(_), Some(work)) = (task.merged_into.take(), &mut task.result) {
            // The merged commit becomes the start of the new work, and is no longer part of the
            // result.
            work.start.clone_from(&work.commit);
            self.rebase_target.clone_from(&work.commit);
            task.account.clear();
            self.completed_instructions.clear();
        }
        self.record_event(TaskEvent::Reopened { instruction });
        self.recompute_status();
    }

    /// Reopens the task with the user's follow-up `text`. Fails if the pending instructions would
    /// exceed the size limit.
    pub fn add_follow_up(&mut self, text: String) -> Result<()> {
        let size = self.task.instructions.iter().chain([&text]).map(String::len).sum();
        midwatch_api::limits::FOLLOW_UPS.check("the queued follow-up text", size)?;
        self.is_reopened_by_merge = false;
        self.reopen(Some(text));
        Ok(())
    }

    pub(crate) fn on_dependency_completed(&mut self, task: TaskId) {
        if self.task.waiting_for.remove(&task) {
            self.record_event(TaskEvent::DependencyCompleted { task });
            self.recompute_status();
        }
    }

    pub(crate) fn on_dependency_failed(&mut self, task: TaskId) {
        if self.task.failed_dependencies.insert(task) {
            self.record_event(TaskEvent::DependencyAbandoned { task });
        }
    }

    /// Records that the dependency `task`, which had failed or was canceled, is open again.
    pub(crate) fn on_dependency_retried(&mut self, task: TaskId) {
        if self.task.failed_dependencies.remove(&task) {
            self.record_event(TaskEvent::DependencyReopened { task });
        }
    }

    /// Records that `task`, a direct or transitive dependency that had completed, was reopened.
    /// Returns whether this task is now stale.
    pub(crate) fn on_dependency_reopened(&mut self, task: TaskId) -> bool {
        if self.task.spec.after.contains(&task) {
            self.task.waiting_for.insert(task);
        }
        let has_started = self.task.runs.iter().any(|run| run.claimant.is_some());
        self.task.stale = has_started && self.task.merged_into.is_none();
        self.record_event(TaskEvent::DependencyReopened { task });
        self.recompute_status();
        self.task.stale
    }

    /// Adds `usage` to the task's usage totals.
    pub fn add_usage(&mut self, usage: UsageTotals) {
        self.task.spent += usage;
        self.record_event(TaskEvent::UsageRecorded(usage));
    }

    fn cancel_run(&mut self) {
        self.revoke_claim();
        if let Some(run) = self.finish_run(RunStatus::Canceled) {
            self.record_event(TaskEvent::RunCanceled { run });
        }
    }

    fn set_final_status(&mut self, status: TaskStatus, event: TaskEvent) {
        // Keep the approval blocker; otherwise a retry would bypass the approval.
        self.task.blockers.retain(|&blocker| blocker == Blocker::Approval);
        self.task.status = status;
        self.record_event(event);
    }

    fn record_event(&mut self, event: TaskEvent) {
        self.task.seq = self.task.seq.next();
        self.unsaved_events.push(TaskRecord { seq: self.task.seq, at: self.now, event });
    }

    /// Queues a run if the task is unblocked and has no open run, and recomputes the status.
    fn recompute_status(&mut self) {
        if self.task.status.has_ended() {
            return;
        }
        let is_unblocked = self.task.blockers.is_empty() && self.task.waiting_for.is_empty();
        if is_unblocked && self.task.get_open_run().is_none() {
            self.queue_run(None);
        }
        if is_unblocked {
            self.resume_verification();
        }
        self.task.status = match self.task.get_open_run().map(|run| run.status) {
            Some(status) if status.is_claimed() => TaskStatus::InProgress,
            Some(RunStatus::NeedsAttention) => TaskStatus::NeedsAttention,
            _ if is_unblocked => TaskStatus::Ready,
            _ if self.task.blockers.contains(&Blocker::Draft) => TaskStatus::Draft,
            _ => TaskStatus::Blocked,
        };
    }

    fn queue_run(&mut self, not_before: Option<Timestamp>) {
        let number = self.task.runs.last().map_or(1, |run| run.id.number + 1);
        let id = TaskRunId { task: self.task.id, number };
        self.task.runs.push(TaskRun {
            id,
            status: RunStatus::Queued,
            stage: None,
            claimant: None,
            lease_until: None,
            not_before,
            session: None,
            workflow: None,
            pending_requests: Vec::new(),
            backoff: None,
            error: None,
            output: None,
            claimed_at: None,
            ended_at: None,
        });
        self.record_event(TaskEvent::RunQueued { run: id });
    }
}

//! Applying a run's state machine to its task: outcomes, results and the retry backoff.

use midwatch_api::evidence::{Finding, FindingKind};
use midwatch_api::task::{
    Blocker, Claimant, RequiredAction, RunStage, RunStatus, TaskEvent, TaskResult, TaskRunId,
    TaskStatus,
};
use midwatch_api::text::{truncate_first_line, truncate_to_tail};
use midwatch_api::{Code, Error, HumanDuration, Result};
use midwatch_verify::Failure;

use super::TaskState;
use crate::Credential;
use crate::final_message::{MAX_TEXT_BYTES, parse_outcome, update_account};
use crate::run::{
    Completion, Executor, ExtraTurns, Input, Revisions, RunOutcome, RunRules, RunState, Stage,
    StepId, Submission, apply_input,
};

/// The number of earlier follow-ups that a reviewer sees.
const MAX_COMPLETED_INSTRUCTIONS: usize = 16;
/// The maximum number of times that the retry backoff is doubled.
const MAX_DOUBLINGS: u32 = 6;

impl TaskState {
    /// Returns the state of the run that is claimed, or that is still being cleaned up.
    pub fn get_run_state(&self) -> Option<&RunState> {
        self.run_state.as_ref()
    }

    /// Returns whether the daemon has an effect to execute for the run.
    pub fn has_pending_effect(&self) -> bool {
        self.run_state.as_ref().is_some_and(|state| state.get_effect().is_some())
    }

    /// Returns the stage that the run is in, if it has a state.
    pub fn get_stage(&self) -> Option<RunStage> {
        self.run_state.as_ref()?.stage.to_public_stage()
    }

    /// Applies `input`, the result of the effect of `step`. Does nothing if `step` is no longer
    /// current. `backoff` is the delay after the task's first failed run.
    pub fn finish_step(
        &mut self,
        step: StepId,
        input: Input,
        backoff: HumanDuration,
        extra_turns: ExtraTurns,
    ) {
        if self.run_state.as_ref().is_some_and(|state| state.get_step() == step) {
            self.apply_input(input, backoff, extra_turns);
        }
    }

    /// Starts the verification of an external executor's work, unless verification is in progress.
    pub fn submit(
        &mut self,
        run: TaskRunId,
        credential: &Credential,
        summary: String,
    ) -> Result<()> {
        self.authorize(run, credential)?;
        self.apply_input(
            Input::Submitted(Submission { summary, ..<_>::default() }),
            HumanDuration::ZERO,
            ExtraTurns::Forbidden,
        );
        Ok(())
    }

    /// Requeues the claimed run without counting a failure. Submitted work is verified as soon as
    /// the task is unblocked.
    pub fn release(&mut self) {
        if self.get_lease_owner().is_none() {
            return;
        }
        let state = self.run_state.as_ref().filter(|state| state.executor != Executor::Script);
        self.pending_submission = state.and_then(|state| state.stage.get_submission()).cloned();
        self.end_claim(RunOutcome::Released(None), HumanDuration::ZERO);
    }

    /// Ends the claimed run as a failure.
    pub fn fail_run(&mut self, failure: Failure, backoff: HumanDuration) {
        self.end_claim(RunOutcome::Failed(failure), backoff);
    }

    /// Blocks the task because setup or the check cannot run. Does nothing if the work has started
    /// or the preflight is waived.
    pub fn block_on_preflight(&mut self, failure: Failure) {
        let has_started = self.get_stage() > Some(RunStage::Preflight);
        let is_open = self.task.get_open_run().is_some_and(|run| run.status.is_executable());
        if is_open && !has_started && !self.is_preflight_waived {
            self.end_claim(RunOutcome::Blocked(failure), HumanDuration::ZERO);
        }
    }

    /// Ends the claim from outside the state machine, which then only cleans up.
    fn end_claim(&mut self, outcome: RunOutcome, backoff: HumanDuration) {
        self.revoke_claim();
        self.record_outcome(outcome, backoff);
        self.recompute_status();
    }

    pub(super) fn revoke_claim(&mut self) {
        self.advance_state(Input::Revoked, ExtraTurns::Forbidden);
    }

    /// Claims the run for the verifier, if it has work that was submitted under an earlier claim.
    pub(super) fn resume_verification(&mut self) {
        if self.run_state.is_none()
            && self.task.get_open_run().is_some_and(|run| run.status == RunStatus::Queued)
            && let Some(submission) = self.pending_submission.take()
        {
            self.begin_claim(Claimant::Verifier, <_>::default(), Stage::Snapshotting(submission));
        }
    }

    pub(super) fn get_run_rules(&self) -> RunRules<'_> {
        let spec = &self.task.spec;
        RunRules {
            check: spec.rules.verify.as_deref(),
            is_in_repository: spec.base.is_some(),
            protected_globs: &spec.rules.protect,
            allows_empty: spec.allow_empty,
            is_preflight_waived: self.is_preflight_waived,
            has_agent: !spec.assignee.list_agents().is_empty(),
            reviewer: spec.reviewer.as_deref(),
            known_findings: self
                .task
                .result
                .as_ref()
                .map_or(&[], |result| &result.evidence.findings),
            extra_turns: ExtraTurns::Forbidden,
        }
    }

    fn apply_input(&mut self, input: Input, backoff: HumanDuration, extra_turns: ExtraTurns) {
        let input = self.interpret_input(input);
        if let Some(outcome) = self.advance_state(input, extra_turns) {
            self.record_outcome(outcome, backoff);
        }
        self.recompute_status();
    }

    /// Reads the outcome and the account in a submission's summary. Adds to new evidence an earlier
    /// admission about the same commit, which a later message cannot take back.
    fn interpret_input(&mut self, input: Input) -> Input {
        let stage = self.run_state.as_ref().map(|state| &state.stage);
        match (input, stage) {
            (Input::Submitted(submission), Some(Stage::Working(_))) => {
                match parse_outcome(&submission.summary) {
                    Ok(summary) => {
                        self.task.account = update_account(&self.task.account, summary);
                        Input::Submitted(Submission { summary: summary.to_owned(), ..submission })
                    }
                    Err(reason) => Input::GaveUp(reason),
                }
            }
            (Input::Compared(comparison, mut evidence), Some(Stage::Comparing(_, verified))) => {
                let commit = verified.candidate().map(|candidate| candidate.commit().clone());
                let is_admission = |finding: &&Finding| finding.kind == FindingKind::GaveUp;
                match (evidence.findings.iter().find(is_admission), &self.admission) {
                    (Some(finding), _) => {
                        self.admission = commit.map(|commit| (commit, finding.clone()));
                    }
                    (None, Some((admitted, finding))) if commit.as_ref() == Some(admitted) => {
                        evidence.findings.push(finding.clone());
                    }
                    (None, _) => self.admission = None,
                }
                Input::Compared(comparison, evidence)
            }
            (input, _) => input,
        }
    }

    /// Applies `input` to the run's state. Returns the outcome if the run has ended with one.
    fn advance_state(&mut self, input: Input, extra_turns: ExtraTurns) -> Option<RunOutcome> {
        let rules = RunRules { extra_turns, ..self.get_run_rules() };
        let next = apply_input(self.run_state.as_ref()?, rules, input)?;
        self.revisions = next.revisions;
        match next.stage {
            Stage::Ended(outcome) => {
                self.run_state = None;
                self.attempt_reservations.clear();
                return outcome;
            }
            // The claim was revoked, and the task's open run may already be a different run.
            Stage::CleaningUp(None) => self.run_state = Some(next),
            _ => self.enter_stage(next),
        }
        None
    }

    /// Stores `next`, and copies its stage to the open run.
    pub(super) fn enter_stage(&mut self, next: RunState) {
        let (run, stage) = (next.run, next.stage.to_public_stage());
        if let Stage::Working(Some(Failure { error, output })) = next.stage.clone() {
            self.record_event(TaskEvent::RunRejected { run, error, output });
        }
        // For a run that starts in `Working`, the `RunClaimed` event replaces the stage event.
        if let Some(stage) =
            stage.filter(|&stage| stage != RunStage::Working || self.run_state.is_some())
        {
            self.record_event(TaskEvent::RunStage { run, stage });
        }
        // The lease is suspended while the daemon executes an effect for the run.
        let lease = self.claims.lease.as_ref().filter(|_| next.get_effect().is_none());
        let lease_until = lease.map(|lease| lease.duration.add_to(self.now));
        self.update_run(|run| {
            (run.stage, run.lease_until, run.backoff) = (stage, lease_until, None);
            run.pending_requests.clear();
        });
        self.run_state = Some(next);
    }

    fn record_outcome(&mut self, outcome: RunOutcome, backoff: HumanDuration) {
        let Some(run) = self.task.get_open_run().map(|run| run.id) else { return };
        match outcome {
            RunOutcome::Completed(completion) => {
                self.store_result(completion);
                self.complete_run(run);
            }
            RunOutcome::Empty(completion) => {
                let last_line = completion.submission.summary.trim().lines().last();
                let quote =
                    last_line.map(|line| format!(", and said: {}", truncate_first_line(line, 200)));
                let message = format!("it changed nothing{}", quote.unwrap_or_default());
                self.store_result(completion);
                self.require_attention(run, Code::NoChange.with_message(message).into());
            }
            RunOutcome::Failed(Failure { error, output }) => {
                self.update_run(|run| run.output = output);
                self.record_failure(run, error);
                if !self.task.status.has_ended() {
                    let delay = compute_retry_backoff(backoff, self.task.failure_count);
                    self.queue_run(
                        (!delay.as_duration().is_zero()).then(|| delay.add_to(self.now)),
                    );
                }
            }
            RunOutcome::NeedsAttention(error) => self.require_attention(run, error.into()),
            RunOutcome::Inconclusive(failure, submission) => {
                self.pending_submission = Some(submission);
                self.require_attention(run, failure);
            }
            RunOutcome::Blocked(failure) => {
                self.requeue_run(run, Some(failure));
                self.add_blocker(Blocker::Preflight);
            }
            RunOutcome::Released(failure) => self.requeue_run(run, failure),
        }
    }

    /// Stores the result. Its commits come only from the [`Verified`](midwatch_verify::Verified).
    fn store_result(&mut self, completion: Completion) {
        let verification = completion.get_proof();
        let Completion { submission, verified, evidence, .. } = completion;
        let candidate = verified.candidate();
        self.task.result = Some(TaskResult {
            summary: truncate_to_tail(submission.summary.trim(), MAX_TEXT_BYTES),
            verification,
            commit: candidate.map(|candidate| candidate.commit().clone()),
            start: candidate.map(|candidate| candidate.base().clone()),
            changes: submission.changes.unwrap_or_default(),
            edited_tests: submission.edited_tests,
            denied: submission.denied_actions,
            ignored_files: submission.ignored_files,
            is_unchanged: submission.is_unchanged,
            evidence,
        });
        self.verified = Some(verified);
        if let Some(worktree) = &mut self.task.worktree {
            worktree.conflicts.clear();
        }
    }

    /// Completes a task whose stored result changes nothing.
    pub(super) fn accept_empty_result(&mut self) -> Result<()> {
        let id = self.task.id;
        let run = self
            .task
            .get_open_run()
            .filter(|_| self.task.get_required_action() == Some(RequiredAction::EmptyResult));
        let Some(run) = run.map(|run| run.id) else {
            let error = Code::WrongStatus.with_message(format!("{id} has nothing to approve"));
            return Err(error.hint(match self.task.status {
                TaskStatus::Draft => {
                    format!("It is a draft: `midwatch task start {id}` lets it run.")
                }
                _ => format!("`midwatch task show {id}` says where it stands."),
            }));
        };
        self.complete_run(run);
        self.recompute_status();
        Ok(())
    }

    fn complete_run(&mut self, run: TaskRunId) {
        let commit = self.task.result.as_ref().and_then(|work| work.commit.clone());
        self.update_run(|run| (run.error, run.output) = (None, None));
        self.finish_run(RunStatus::Completed);
        self.record_event(TaskEvent::RunCompleted {
            run,
            commit,
            check: self.task.spec.rules.verify.clone(),
        });
        let delivered_count = self.delivered_count.min(self.task.instructions.len());
        let delivered: Vec<_> = self.task.instructions.drain(..delivered_count).collect();
        if self.task.spec.reviewer.is_some() {
            self.completed_instructions.extend(delivered);
            self.completed_instructions.drain(
                ..self.completed_instructions.len().saturating_sub(MAX_COMPLETED_INSTRUCTIONS),
            );
        }
        self.revisions = Revisions::default();
        (self.delivered_count, self.protected_baseline) = (0, None);
        if self.task.instructions.is_empty() {
            self.set_final_status(TaskStatus::Completed, TaskEvent::Completed);
            let is_for_merge = std::mem::take(&mut self.is_reopened_by_merge);
            self.task.is_publishing = self.task.spec.pr && self.task.is_unmerged() && !is_for_merge;
        }
    }

    pub(super) fn record_failure(&mut self, run: TaskRunId, error: Error) {
        self.update_run(|run| run.error = Some(error.clone()));
        self.finish_run(RunStatus::Failed);
        self.record_event(TaskEvent::RunFailed { run, error });
        self.task.failure_count += 1;
        if self.task.failure_count >= self.task.spec.max_attempts {
            self.set_final_status(TaskStatus::Failed, TaskEvent::Failed);
        }
    }

    fn require_attention(&mut self, run: TaskRunId, Failure { error, output }: Failure) {
        self.clear_claim(RunStatus::NeedsAttention);
        self.update_run(|run| (run.error, run.output) = (Some(error.clone()), output));
        self.record_event(TaskEvent::RunNeedsAttention { run, error });
    }

    fn requeue_run(&mut self, run: TaskRunId, failure: Option<Failure>) {
        if let Some(Failure { error, output }) = failure {
            self.update_run(|run| (run.error, run.output) = (Some(error), output));
        }
        if self.task.get_open_run().is_some_and(|run| run.status.is_claimed()) {
            self.clear_claim(RunStatus::Queued);
            self.record_event(TaskEvent::RunReleased { run });
        }
    }
}

/// Returns the delay before the run that follows `failure_count` failed runs, which is at least 1.
fn compute_retry_backoff(first_delay: HumanDuration, failure_count: u32) -> HumanDuration {
    first_delay.scale_by_power_of_two(MAX_DOUBLINGS.min(failure_count - 1))
}

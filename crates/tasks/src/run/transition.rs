//! The transitions of a run.

use midwatch_api::evidence::{Finding, FindingKind, Review, ReviewVerdict};
use midwatch_api::task::BaseComparison;
use midwatch_api::text::format_count;
use midwatch_api::{Code, Error};
use midwatch_evidence::describe_verdict;
use midwatch_git::Candidate;
use midwatch_verify::{CheckResult, Failure, Verified};

use super::{Completion, Executor, ExtraTurns, Input, RunOutcome, RunState, Stage, Submission};
use crate::prompt;

/// How often an agent may revise its work for a reviewer, until a run completes.
const MAX_REVISIONS: u32 = 2;

/// What the transitions need to know about the task.
#[derive(Debug, Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "the facts are independent")]
pub(crate) struct RunRules<'a> {
    pub check: Option<&'a str>,
    pub is_in_repository: bool,
    pub protected_globs: &'a [String],
    pub allows_empty: bool,
    pub is_preflight_waived: bool,
    /// Whether the task is assigned to an agent.
    pub has_agent: bool,
    pub reviewer: Option<&'a str>,
    /// The findings of the task's previous result, which the agent has seen.
    pub known_findings: &'a [Finding],
    pub extra_turns: ExtraTurns,
}

impl RunRules<'_> {
    /// Returns the stage in which a new claim starts.
    pub fn get_first_stage(&self, executor: Executor) -> Stage {
        if executor == Executor::Script && !self.has_files_to_inspect() {
            Stage::Working(None)
        } else {
            Stage::Preparing
        }
    }

    fn has_files_to_inspect(&self) -> bool {
        self.is_in_repository || !self.protected_globs.is_empty()
    }

    /// The preflight avoids wasted budget. A script uses no budget, so it needs no preflight.
    fn needs_preflight(&self, executor: Executor) -> bool {
        self.is_in_repository
            && self.check.is_some()
            && !self.is_preflight_waived
            && executor != Executor::Script
    }
}

/// Returns the state after `input`, or `None` if the current stage does not accept that input.
pub(crate) fn apply_input(state: &RunState, rules: RunRules<'_>, input: Input) -> Option<RunState> {
    let mut next = RunState { epoch: state.epoch + 1, ..state.clone() };
    let mut transition = Transition { state: &mut next, rules };
    next.stage = match (state.stage.clone(), input) {
        // Keep the epoch, so that the cleanup in progress stays current.
        (Stage::CleaningUp(_), Input::Revoked) => {
            return Some(RunState { stage: Stage::CleaningUp(None), ..state.clone() });
        }
        (Stage::CleaningUp(outcome), Input::CleanedUp) => Stage::Ended(outcome),
        (Stage::CleaningUp(_) | Stage::Ended(_), _) => return None,
        (_, Input::Revoked) if state.get_effect().is_some() => Stage::CleaningUp(None),
        (_, Input::Revoked) => Stage::Ended(None),

        (Stage::Preparing, Input::Prepared) if rules.needs_preflight(state.executor) => {
            Stage::Preflight
        }
        (Stage::Preparing, Input::Prepared) | (Stage::Preflight, Input::PreflightPassed) => {
            Stage::Working(None)
        }
        (Stage::Preparing | Stage::Preflight, Input::PreflightFailed(failure)) => {
            transition.block(failure)
        }
        (Stage::Working(_), Input::Submitted(submission)) => transition.submit(submission),
        (Stage::Working(_), Input::GaveUp(reason)) => {
            transition.end(RunOutcome::NeedsAttention(reason))
        }
        (Stage::Working(_), Input::TurnRejected(failure)) => Stage::StoppingProcesses(Err(failure)),
        (Stage::Working(feedback), Input::Suspended) => {
            transition.end(RunOutcome::Released(feedback))
        }
        (Stage::StoppingProcesses(Ok(submission)), Input::ProcessesStopped) => {
            Stage::Snapshotting(submission)
        }
        (Stage::StoppingProcesses(Err(failure)), Input::ProcessesStopped) => {
            transition.reject(failure)
        }
        (Stage::Snapshotting(_), Input::TurnRejected(failure)) => transition.reject(failure),
        (Stage::Snapshotting(_), Input::Snapshotted(submission, candidate))
            if candidate.is_some() == rules.is_in_repository =>
        {
            Stage::Verifying(submission, candidate)
        }
        (Stage::Verifying(submission, candidate), Input::Checked(result)) => {
            transition.apply_check_result(submission, candidate.as_ref(), result)?
        }
        (Stage::Comparing(submission, verified), Input::Compared(comparison, evidence)) => {
            transition.apply_evidence(Completion { submission, verified, comparison, evidence })
        }
        (Stage::AwaitingReview(completion), Input::Reviewed(review))
            if completion.verified.candidate()?.commit() == &review.commit =>
        {
            transition.apply_review(completion, review)
        }
        (current, Input::Failed(failure)) => transition.fail(&current, failure),
        _ => return None,
    };
    Some(next)
}

struct Transition<'a> {
    state: &'a mut RunState,
    rules: RunRules<'a>,
}

impl Transition<'_> {
    fn block(&self, failure: Failure) -> Stage {
        match self.state.executor {
            Executor::Script => self.end(RunOutcome::Failed(failure)),
            _ => self.end(RunOutcome::Blocked(failure)),
        }
    }

    fn submit(&mut self, mut submission: Submission) -> Stage {
        let denied = &mut self.state.denied_actions;
        submission.denied_actions.retain(|action| !denied.contains(action));
        denied.append(&mut submission.denied_actions);
        submission.denied_actions.clone_from(denied);
        if self.state.executor != Executor::Script {
            Stage::StoppingProcesses(Ok(submission))
        } else if self.rules.has_files_to_inspect() || self.rules.check.is_some() {
            Stage::Snapshotting(submission)
        } else {
            let verified = Verified::without_check(None);
            self.complete(Completion::from_check(submission, verified, BaseComparison::Unchecked))
        }
    }

    /// Returns `None` if `result` is a pass for a different commit or a different check command.
    fn apply_check_result(
        &mut self,
        submission: Submission,
        candidate: Option<&Candidate>,
        result: CheckResult,
    ) -> Option<Stage> {
        let verified = match result {
            CheckResult::Passed(verified) => verified,
            CheckResult::Failed(failure) => {
                return Some(self.reject(add_ignored_files_hint(failure, &submission)));
            }
            CheckResult::Inconclusive(failure) => {
                return Some(self.end(RunOutcome::Inconclusive(failure, submission)));
            }
        };
        if verified.candidate() != candidate || verified.command() != self.rules.check {
            return None;
        }
        let comparison = match (verified.command(), candidate) {
            (_, Some(_)) if !submission.is_empty => {
                return Some(Stage::Comparing(submission, verified));
            }
            (None, _) => BaseComparison::Unchecked,
            (Some(_), None) => BaseComparison::Passed,
            (Some(_), Some(_)) => BaseComparison::StillGreen,
        };
        Some(self.complete(Completion::from_check(submission, verified, comparison)))
    }

    /// Sends new findings back to the agent, once. Otherwise starts the review, if there is a reviewer.
    fn apply_evidence(&mut self, completion: Completion) -> Stage {
        let findings = &completion.evidence.findings;
        let has_new_findings =
            findings.iter().any(|finding| !self.rules.known_findings.contains(finding));
        if has_new_findings
            && !self.state.revisions.has_reported_findings
            && let Some(stage) = self.request_revision(prompt::create_findings_feedback(findings))
        {
            self.state.revisions.has_reported_findings = true;
            return stage;
        }
        let (Some(agent), Some(candidate)) = (self.rules.reviewer, completion.verified.candidate())
        else {
            return self.complete(completion);
        };
        if self.reserve_turn() {
            return Stage::AwaitingReview(completion);
        }
        let mut review = Review::without_verdict(agent.to_owned(), candidate.commit().clone());
        review.error = Some("the task's budget or stop time allows no turn for a review".into());
        self.apply_review(completion, review)
    }

    /// Sends the reviewer's comments to the agent while revisions are left. Otherwise completes the
    /// run, with a finding unless the commit is approved.
    fn apply_review(&mut self, mut completion: Completion, review: Review) -> Stage {
        self.state.revisions.review_count += 1;
        let is_actionable =
            review.verdict == Some(ReviewVerdict::RequestChanges) && !review.comments.is_empty();
        if is_actionable
            && self.state.revisions.review_count <= MAX_REVISIONS
            && let Some(stage) = self.request_revision(prompt::create_review_feedback(&review))
        {
            return stage;
        }
        if review.verdict != Some(ReviewVerdict::Approve) {
            let (kind, message) = (FindingKind::NotApproved, describe_verdict(&review));
            completion.evidence.findings.push(Finding { kind, path: None, message });
        }
        completion.evidence.review = Some(review);
        self.complete(completion)
    }

    /// Returns the stage in which the agent gets `feedback`, in an attempt that does not count against
    /// its attempts at the check. Returns `None` if there is no agent, or no turn can be reserved.
    fn request_revision(&mut self, feedback: Failure) -> Option<Stage> {
        match self.state.executor {
            Executor::Agent => self.reserve_turn().then(|| {
                let RunState { attempt, attempt_limits: limits, .. } = self.state;
                *attempt += 1;
                limits.granted = limits.granted.saturating_add(1);
                limits.configured = limits.configured.saturating_add(1);
                Stage::Working(Some(feedback))
            }),
            // The work was submitted under an earlier claim, so the dispatcher starts the agent again.
            Executor::Verifier if self.rules.has_agent => {
                self.reserve_turn().then(|| self.end(RunOutcome::Released(Some(feedback))))
            }
            _ => None,
        }
    }

    /// Takes one turn from the budget or, failing that, from the run's unused attempts.
    fn reserve_turn(&mut self) -> bool {
        let RunState { attempt, attempt_limits: limits, .. } = self.state;
        match self.rules.extra_turns {
            ExtraTurns::Available => true,
            ExtraTurns::ReservedOnly if *attempt < limits.granted => {
                limits.granted -= 1;
                true
            }
            ExtraTurns::ReservedOnly | ExtraTurns::Forbidden => false,
        }
    }

    fn complete(&self, completion: Completion) -> Stage {
        if completion.submission.is_empty && !self.rules.allows_empty {
            self.end(RunOutcome::Empty(completion))
        } else {
            self.end(RunOutcome::Completed(completion))
        }
    }

    /// Returns the stage after the submitted work was rejected with `failure`.
    fn reject(&mut self, mut failure: Failure) -> Stage {
        let RunState { executor, attempt, attempt_limits: limits, .. } = *self.state;
        match executor {
            Executor::Script | Executor::Coordinator => Stage::Working(Some(failure)),
            Executor::Agent if attempt < limits.granted => {
                self.state.attempt += 1;
                Stage::Working(Some(failure))
            }
            Executor::Agent if attempt >= limits.configured => {
                let attempts = format_count(attempt as usize, "attempt");
                failure.error.message = format!("after {attempts}, {}", failure.error);
                self.end(RunOutcome::Failed(failure))
            }
            // The granted attempts are used up but the configured ones are not, so the dispatcher
            // decides whether the run continues.
            Executor::Agent | Executor::Verifier => self.end(RunOutcome::Released(Some(failure))),
            Executor::Workflow => self.end(RunOutcome::Failed(failure)),
        }
    }

    /// Returns the stage after the effect of `stage` failed with `failure`.
    fn fail(&self, stage: &Stage, failure: Failure) -> Stage {
        let code = failure.error.code;
        let is_rejection =
            matches!(code, Code::CheckFailed | Code::ProtectedChanged | Code::WrongStatus);
        match stage.get_submission() {
            Some(_)
                if self.state.executor.is_external()
                    && (is_rejection || code == Code::Conflict) =>
            {
                Stage::Working(Some(failure))
            }
            _ if matches!(code, Code::Conflict | Code::Cancelled) => {
                self.end(RunOutcome::NeedsAttention(failure.error))
            }
            // The work is finished, and `failure` does not show a defect in it.
            Some(submission) if !is_rejection => {
                let error = failure.error.with_code(Code::CheckInconclusive);
                self.end(RunOutcome::Inconclusive(Failure { error, ..failure }, submission.clone()))
            }
            _ => self.end(RunOutcome::Failed(failure)),
        }
    }

    fn end(&self, outcome: RunOutcome) -> Stage {
        if self.state.executor.has_sessions() {
            Stage::CleaningUp(Some(outcome))
        } else {
            Stage::Ended(Some(outcome))
        }
    }
}

/// Adds the ignored files that the run wrote to a failed check's hint. Those that the output names
/// come first.
fn add_ignored_files_hint(failure: Failure, submission: &Submission) -> Failure {
    const MAX_NAMED_FILES: usize = 20;
    let mut ignored = submission.ignored_files.clone();
    if ignored.count == 0 {
        return failure;
    }
    let output = failure.output.as_deref().unwrap_or_default();
    ignored.files.sort_by_key(|path| {
        let stem = std::path::Path::new(path).file_stem().unwrap_or_default();
        !output.contains(&*stem.to_string_lossy())
    });
    let hint = format!(
        "The check ran on a clean checkout of the commit, without these files that git ignores: {}. \
         If it needs one, change .gitignore or the file's path, or generate it in the build.",
        ignored.summarize(MAX_NAMED_FILES)
    );
    Failure { error: Error::hint(failure.error, hint), ..failure }
}

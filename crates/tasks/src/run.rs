//! The state machine of a claimed run. It does no I/O, and its state is stored.
//!
//! Every run completes the same way, whoever does the work: a submission, a candidate, and a
//! [`Verified`] for that candidate. The next [`Effect`] is derived from the state, so a daemon that
//! restarts repeats it, and needs no recovery code.

#[cfg(test)]
mod tests;
mod transition;

use midwatch_api::evidence::{Evidence, Review};
use midwatch_api::session::Changes;
use midwatch_api::task::{BaseComparison, Claimant, RunStage, TaskRunId};
use midwatch_api::{Error, IdempotencyKey};
use midwatch_git::Candidate;
use midwatch_verify::{CheckResult, Failure, Verified};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) use self::transition::{RunRules, apply_input};

/// The state of a run, from its claim until all its processes and sessions have stopped.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunState {
    /// The run that was claimed.
    pub run: TaskRunId,
    /// The kind of executor that has claimed the run.
    pub executor: Executor,
    /// Unique to this claim of the run.
    key: IdempotencyKey,
    /// Counts the transitions of this claim.
    epoch: u32,
    /// The number of the current attempt, from 1.
    pub attempt: u32,
    /// The number of attempts that an agent may make in this run.
    pub attempt_limits: AttemptLimits,
    /// The actions that were denied in the attempts so far.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    denied_actions: Vec<String>,
    /// How often the work has gone back to its agent, under this claim or an earlier one.
    #[serde(default)]
    pub(crate) revisions: Revisions,
    /// The current stage, from which the pending effect is derived.
    pub stage: Stage,
}

/// How often passed work has gone back to its agent.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Revisions {
    /// Whether the agent has been asked to undo or to justify findings.
    has_reported_findings: bool,
    /// The number of reviews that have ended.
    review_count: u32,
}

/// The kind of executor that does a run's work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Executor {
    /// An agent session that the daemon prompts.
    Agent,
    /// A workflow run that the daemon starts.
    Workflow,
    /// An external process that has a lease token.
    Script,
    /// A session that claims runs and delegates their work.
    Coordinator,
    /// No executor: the work was submitted under an earlier claim, and only needs verification.
    Verifier,
}

/// How many turns an agent gets in one run.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptLimits {
    /// The limit from the task or the config.
    pub configured: u32,
    /// The part of `configured` that the budgets allow. These turns are reserved at the claim.
    pub granted: u32,
}

/// The step that a run is at, with the data that the step needs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The working directory is being prepared.
    Preparing,
    /// Setup and the check are being tried on the base, before any work.
    Preflight,
    /// The executor is working. Contains the reason why the previous submission was rejected, if
    /// any.
    Working(Option<Failure>),
    /// The executor's processes are being stopped. Contains the submission, or the reason why the
    /// turn was rejected.
    StoppingProcesses(Result<Submission, Failure>),
    /// The submitted files are being committed as a candidate.
    Snapshotting(Submission),
    /// The check is running on the candidate, which is `None` outside a git repository.
    Verifying(Submission, Option<Candidate>),
    /// The check has passed on the candidate, which is being compared with its base.
    #[serde(rename = "reviewing")]
    Comparing(Submission, Verified),
    /// The task's reviewer is reading the verified commit.
    AwaitingReview(Completion),
    /// The run's sessions are being stopped. The outcome is `None` if the claim was revoked.
    CleaningUp(Option<RunOutcome>),
    /// The terminal stage, which is never stored.
    Ended(Option<RunOutcome>),
}

/// Metadata about submitted work. None of it counts as verification.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Submission {
    /// The executor's own description of the work.
    pub summary: String,
    /// The actions that were denied during the run.
    pub denied_actions: Vec<String>,
    /// `None` outside a git repository, unless an agent's turn compared the files.
    pub changes: Option<Changes>,
    /// The existing test files that the work changed or deleted.
    pub edited_tests: Vec<String>,
    /// The files that the run wrote and git ignores.
    pub ignored_files: Changes,
    /// Whether the task has changed nothing at all.
    pub is_empty: bool,
    /// Whether a follow-up has left the previous result as it was.
    pub is_unchanged: bool,
}

/// Work that has passed its check.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub(crate) submission: Submission,
    pub(crate) verified: Verified,
    /// How the check compares with the base, regardless of any findings.
    #[serde(rename = "evidence")]
    pub(crate) comparison: BaseComparison,
    #[serde(default, rename = "observations")]
    pub(crate) evidence: Box<Evidence>,
}

/// Which turns the budgets and the stop time allow a run, beyond its attempts at the check.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum ExtraTurns {
    /// No turn may start.
    #[default]
    Forbidden,
    /// Only the turns that the run has reserved for its attempts.
    ReservedOnly,
    /// The run may reserve another turn.
    Available,
}

/// How a claim ends.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunOutcome {
    /// The work passed its check, or the task has no check.
    Completed(Completion),
    /// The check passed on work that changes nothing. The user may accept that result.
    Empty(Completion),
    /// The run failed, which counts toward the task's `max_attempts`.
    Failed(Failure),
    /// The user must act, because another run would end the same way.
    NeedsAttention(Error),
    /// The check could not run. The submission is verified again on a retry.
    Inconclusive(Failure, Submission),
    /// Setup or the check cannot run on the base.
    Blocked(Failure),
    /// The run is requeued without counting a failure. Contains the reason if the work was
    /// rejected.
    Released(Option<Failure>),
}

/// An input to the run's state machine: the result of an effect, or an external event.
#[derive(Debug, Clone)]
pub enum Input {
    /// The working directory is ready.
    Prepared,
    /// Setup and the check can run on the base.
    PreflightPassed,
    /// Setup or the check cannot run on the base.
    PreflightFailed(Failure),
    /// The executor reports that its work is ready for verification.
    Submitted(Submission),
    /// The executor has ended its work without a result, for this reason.
    GaveUp(Error),
    /// An agent's turn broke a rule, so there is nothing to verify.
    TurnRejected(Failure),
    /// The executor cannot continue now, because of a budget, the stop time or a provider backoff.
    Suspended,
    /// The executor's processes have stopped.
    ProcessesStopped,
    /// The work is committed. The candidate is `None` outside a git repository.
    Snapshotted(Submission, Option<Candidate>),
    /// The check has finished on the candidate.
    Checked(CheckResult),
    /// The candidate has been compared with its base.
    Compared(BaseComparison, Box<Evidence>),
    /// The reviewer's turn has ended.
    Reviewed(Review),
    /// The run's sessions have stopped.
    CleanedUp,
    /// The current effect failed.
    Failed(Failure),
    /// The claim was ended from outside: by a cancel, a pause, a release or an expiry.
    Revoked,
}

/// The I/O that a run waits for. Each effect can be repeated.
#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    /// Prepares the working directory.
    Prepare,
    /// Tests whether setup and the check can run on the base.
    RunPreflight,
    /// Prompts the agent, with the reason why the previous attempt was rejected, if any.
    PromptAgent(Option<Failure>),
    /// Runs the task's workflow.
    RunWorkflow,
    /// Stops the executor's processes, so that the files no longer change.
    StopProcesses,
    /// Commits the submitted files as a candidate.
    Snapshot(Submission),
    /// Runs the check on the candidate, which is `None` outside a git repository.
    Verify(Option<Candidate>),
    /// Compares the verified candidate with its base. Contains the executor's summary.
    Compare(Verified, String),
    /// Has the task's reviewer review the candidate.
    RequestReview(Candidate),
    /// Stops the sessions that were started for the run.
    CleanUp,
}

/// Identifies one stage of one claim. The result of an effect counts only for its own step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StepId {
    key: IdempotencyKey,
    epoch: u32,
}

impl Completion {
    /// Returns work whose only evidence is its own check.
    fn from_check(submission: Submission, verified: Verified, comparison: BaseComparison) -> Self {
        let evidence =
            Evidence { result: verified.check_run().cloned(), ..Evidence::default() }.into();
        Self { submission, verified, comparison, evidence }
    }

    /// Returns the result's proof. A finding voids a passed check.
    pub(crate) fn get_proof(&self) -> BaseComparison {
        let is_flagged = self.comparison.is_proven() && !self.evidence.findings.is_empty();
        if is_flagged { BaseComparison::Flagged } else { self.comparison }
    }
}

impl Executor {
    pub(crate) fn from_claimant(claimant: &Claimant) -> Self {
        match claimant {
            Claimant::Agent(_) => Self::Agent,
            Claimant::Workflow => Self::Workflow,
            Claimant::Token => Self::Script,
            Claimant::Session(_) => Self::Coordinator,
            Claimant::Verifier => Self::Verifier,
        }
    }

    /// Returns whether the executor runs outside the daemon, and submits its work through the API.
    pub fn is_external(self) -> bool {
        matches!(self, Self::Script | Self::Coordinator)
    }

    /// Returns whether the daemon starts sessions for the executor, which must be stopped when the
    /// run ends.
    pub fn has_sessions(self) -> bool {
        matches!(self, Self::Agent | Self::Workflow)
    }
}

impl RunState {
    pub(crate) fn new(
        run: TaskRunId,
        executor: Executor,
        attempt_limits: AttemptLimits,
        revisions: Revisions,
        stage: Stage,
    ) -> Self {
        let (key, denied_actions) = (IdempotencyKey::random(), Vec::new());
        Self {
            run,
            executor,
            key,
            epoch: 0,
            attempt: 1,
            attempt_limits,
            denied_actions,
            revisions,
            stage,
        }
    }

    /// Returns the id of the current step.
    pub fn get_step(&self) -> StepId {
        StepId { key: self.key, epoch: self.epoch }
    }

    /// Returns the idempotency key of the current attempt's prompt, or of the workflow run.
    pub fn get_attempt_key(&self) -> IdempotencyKey {
        if self.attempt == 1 { self.key } else { self.derive_key(self.attempt) }
    }

    /// Returns the idempotency key of the session of the current or the next review.
    pub fn get_review_key(&self) -> IdempotencyKey {
        self.derive_key(format_args!("review {}", self.revisions.review_count))
    }

    fn derive_key(&self, purpose: impl std::fmt::Display) -> IdempotencyKey {
        let digest = hex::encode(Sha256::digest(format!("{} {purpose}", self.key)));
        IdempotencyKey::from_digest(&digest).expect("a hexadecimal digest is a valid key")
    }

    /// Returns the effect to execute, or `None` while an external executor works.
    pub fn get_effect(&self) -> Option<Effect> {
        Some(match &self.stage {
            Stage::Preparing => Effect::Prepare,
            Stage::Preflight => Effect::RunPreflight,
            Stage::Working(feedback) => match self.executor {
                Executor::Agent => Effect::PromptAgent(feedback.clone()),
                Executor::Workflow => Effect::RunWorkflow,
                Executor::Script | Executor::Coordinator | Executor::Verifier => return None,
            },
            Stage::StoppingProcesses(_) => Effect::StopProcesses,
            Stage::Snapshotting(submission) => Effect::Snapshot(submission.clone()),
            Stage::Verifying(_, candidate) => Effect::Verify(candidate.clone()),
            Stage::Comparing(submission, verified) => {
                Effect::Compare(verified.clone(), submission.summary.clone())
            }
            Stage::AwaitingReview(completion) => {
                Effect::RequestReview(completion.verified.candidate()?.clone())
            }
            Stage::CleaningUp(_) => Effect::CleanUp,
            Stage::Ended(_) => return None,
        })
    }

    /// Returns how many of the granted turns are not yet charged to the task.
    pub fn count_reserved_turns(&self) -> u32 {
        let is_charged = self.stage.to_public_stage() > Some(RunStage::StoppingProcesses)
            && !matches!(self.stage, Stage::CleaningUp(_));
        let charged_count = self.attempt - u32::from(!is_charged);
        let review_turns = u32::from(matches!(self.stage, Stage::AwaitingReview(_)));
        self.attempt_limits.granted.saturating_sub(charged_count) + review_turns
    }
}

impl Stage {
    /// Returns the stage as the API exposes it, or `None` for [`Stage::Ended`].
    pub fn to_public_stage(&self) -> Option<RunStage> {
        Some(match self {
            Self::Preparing => RunStage::Preparing,
            Self::Preflight => RunStage::Preflight,
            Self::Working(_) => RunStage::Working,
            Self::StoppingProcesses(_) => RunStage::StoppingProcesses,
            Self::Snapshotting(_) => RunStage::Snapshotting,
            Self::Verifying(..) => RunStage::Verifying,
            Self::Comparing(..) => RunStage::Reviewing,
            Self::AwaitingReview(_) => RunStage::AwaitingReview,
            Self::CleaningUp(_) => RunStage::CleaningUp,
            Self::Ended(_) => return None,
        })
    }

    /// Returns the submission that is neither rejected nor recorded as a result yet.
    pub(crate) fn get_submission(&self) -> Option<&Submission> {
        match self {
            Self::StoppingProcesses(submission) => submission.as_ref().ok(),
            Self::Snapshotting(submission)
            | Self::Verifying(submission, _)
            | Self::Comparing(submission, _)
            | Self::AwaitingReview(Completion { submission, .. })
            | Self::CleaningUp(Some(
                RunOutcome::Completed(Completion { submission, .. })
                | RunOutcome::Empty(Completion { submission, .. })
                | RunOutcome::Inconclusive(_, submission),
            )) => Some(submission),
            _ => None,
        }
    }
}

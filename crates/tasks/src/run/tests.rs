//! The state machine, driven through its task by a model of the daemon.

use std::collections::BTreeSet;

use jiff::Timestamp;
use midwatch_api::evidence::{Finding, FindingKind, ReviewComment, ReviewVerdict};
use midwatch_api::ops::TurnOptions;
use midwatch_api::task::{Base, Blocker, TaskEvent, TaskSpec, TaskStatus};
use midwatch_api::{Code, CommitId, HumanDuration, SessionId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::{Lease, TaskState, Token};

const CHECK: &str = "make test";
const LIMITS: AttemptLimits = AttemptLimits { configured: 3, granted: 3 };
const EXECUTORS: [Executor; 4] =
    [Executor::Agent, Executor::Workflow, Executor::Script, Executor::Coordinator];
const INTERRUPTIONS: [Interruption; 4] =
    [Interruption::Cancel, Interruption::Pause, Interruption::Crash, Interruption::FollowUp];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Interruption {
    Cancel,
    Pause,
    Crash,
    FollowUp,
}

/// How the current effect ends.
#[derive(Debug, Clone, Copy)]
enum EffectResult {
    Success,
    Rejection,
    Inconclusive,
    Error,
}

#[derive(Debug, Clone, Copy)]
enum Action {
    Advance(EffectResult),
    Interrupt(Interruption),
    /// Delivers the result of an effect that was computed for an earlier step.
    DeliverStale(usize),
    /// Does what a user would do to unblock the task.
    Resume,
}

struct Model {
    task_state: TaskState,
    executor: Executor,
    commit_count: u32,
    /// The commits that a check has passed on.
    passed_commits: BTreeSet<CommitId>,
    /// Results of effects that were not, or are no longer, current.
    stale_results: Vec<(StepId, Input)>,
    submission_count: u32,
}

fn create_commit_id(number: u32) -> CommitId {
    format!("{number:040x}").parse().unwrap()
}

/// These tests have no repository, so they deserialize this value as the database does.
fn create_candidate(number: u32) -> Candidate {
    let fields = json!({ "commit": create_commit_id(number), "base": create_commit_id(0) });
    serde_json::from_value(fields).unwrap()
}

fn create_verified(candidate: &Candidate, command: &str) -> Verified {
    serde_json::from_value(json!({ "candidate": candidate, "command": command })).unwrap()
}

fn create_failure(code: Code) -> Failure {
    code.with_message("it failed").into()
}

impl Model {
    fn new(executor: Executor) -> Self {
        let base =
            Base { commit: create_commit_id(0), branch: None, prefix: "".into(), checkout: None };
        let spec = TaskSpec {
            base: Some(base),
            max_attempts: 3,
            pr: true,
            reviewer: Some("reviewer".into()),
            rules: TurnOptions { verify: Some(CHECK.into()), ..TurnOptions::default() },
            ..TaskSpec::default()
        };
        Self {
            task_state: TaskState::new(
                spec,
                BTreeSet::new(),
                BTreeSet::new(),
                Timestamp::default(),
            ),
            executor,
            commit_count: 0,
            passed_commits: BTreeSet::new(),
            stale_results: Vec::new(),
            submission_count: 0,
        }
    }

    fn claim(&mut self) {
        let lease = || Lease::new(&Token::new(None), None).ok();
        let claimed = match self.executor {
            Executor::Agent => {
                self.task_state.claim_with_limits(Claimant::Agent("agent".into()), LIMITS)
            }
            Executor::Workflow => self.task_state.claim_with_limits(Claimant::Workflow, LIMITS),
            Executor::Script => self.task_state.claim_run(Claimant::Token, lease()).map(drop),
            _ => self.task_state.claim_run(Claimant::Session(SessionId::random()), None).map(drop),
        };
        claimed.unwrap();
    }

    /// Takes the next step that the daemon or an external executor would.
    fn advance(&mut self, result: EffectResult) {
        let Some(state) = self.task_state.get_run_state().cloned() else {
            if self.task_state.is_claimable() {
                self.claim();
            }
            return;
        };
        if let Some(effect) = state.get_effect() {
            let input = self.execute(effect, result);
            self.stale_results.push((state.get_step(), input.clone()));
            self.task_state.finish_step(
                state.get_step(),
                input,
                HumanDuration::ZERO,
                ExtraTurns::Available,
            );
        } else {
            self.submission_count += 1;
            self.task_state
                .submit(state.run, &self.task_state.get_lease_owner().unwrap(), String::new())
                .unwrap();
        }
    }

    fn execute(&mut self, effect: Effect, result: EffectResult) -> Input {
        use EffectResult::{Error, Inconclusive, Rejection};
        match (effect, result) {
            (Effect::CleanUp, _) => Input::CleanedUp,
            (_, Error) => Input::Failed(create_failure(Code::Git)),
            (Effect::Prepare | Effect::RunPreflight, Inconclusive) => {
                Input::PreflightFailed(create_failure(Code::CheckInconclusive))
            }
            (Effect::Prepare, _) => Input::Prepared,
            (Effect::RunPreflight, _) => Input::PreflightPassed,
            (Effect::PromptAgent(_), Rejection) => {
                Input::TurnRejected(create_failure(Code::ProtectedChanged))
            }
            (Effect::PromptAgent(_), Inconclusive) => Input::Suspended,
            (Effect::PromptAgent(_) | Effect::RunWorkflow, _) => {
                self.submission_count += 1;
                Input::Submitted(Submission::default())
            }
            (Effect::StopProcesses, _) => Input::ProcessesStopped,
            (Effect::Snapshot(_), Rejection) => Input::Failed(create_failure(Code::CheckFailed)),
            (Effect::Snapshot(submission), _) => {
                self.commit_count += 1;
                let changes = Some(Changes { count: 1, files: vec!["file".into()] });
                let candidate = create_candidate(self.commit_count);
                Input::Snapshotted(Submission { changes, ..submission }, Some(candidate))
            }
            (Effect::Verify(_), Rejection) => {
                Input::Checked(CheckResult::Failed(create_failure(Code::CheckFailed)))
            }
            (Effect::Verify(_), Inconclusive) => {
                Input::Checked(CheckResult::Inconclusive(create_failure(Code::CheckInconclusive)))
            }
            (Effect::Verify(candidate), _) => {
                let candidate = candidate.unwrap();
                self.passed_commits.insert(candidate.commit().clone());
                Input::Checked(CheckResult::Passed(create_verified(&candidate, CHECK)))
            }
            (Effect::Compare(..), Rejection) => {
                let finding = Finding {
                    kind: FindingKind::TestRemoved,
                    path: None,
                    message: self.commit_count.to_string(),
                };
                Input::Compared(
                    BaseComparison::Fixed,
                    Evidence { findings: vec![finding], ..Evidence::default() }.into(),
                )
            }
            (Effect::Compare(..), _) => Input::Compared(BaseComparison::Fixed, Box::default()),
            (Effect::RequestReview(candidate), _) => {
                let verdict = match result {
                    Rejection => Some(ReviewVerdict::RequestChanges),
                    Inconclusive => None,
                    _ => Some(ReviewVerdict::Approve),
                };
                let comments =
                    vec![ReviewComment { path: "file".into(), line: 1, text: String::new() }];
                Input::Reviewed(Review {
                    verdict,
                    comments,
                    ..Review::without_verdict("reviewer".into(), candidate.commit().clone())
                })
            }
        }
    }

    fn interrupt(&mut self, interruption: Interruption) {
        // The effect that was in progress may still deliver its result.
        if let Some(state) = self.task_state.get_run_state().cloned()
            && let Some(effect) = state.get_effect()
        {
            let submission_count = self.submission_count;
            let input = self.execute(effect, EffectResult::Success);
            self.stale_results.push((state.get_step(), input));
            self.submission_count = submission_count;
        }
        match interruption {
            Interruption::Cancel => self.task_state.cancel(),
            Interruption::Pause => self.task_state.pause(),
            Interruption::FollowUp => self.task_state.add_follow_up("more".into()).unwrap(),
            Interruption::Crash => {
                let stored = serde_json::to_string(&self.task_state).unwrap();
                let mut restored: TaskState = serde_json::from_str(&stored).unwrap();
                restored.unsaved_events.clone_from(&self.task_state.unsaved_events);
                assert_eq!(restored, self.task_state, "a crash lost state");
                self.task_state = restored;
            }
        }
    }

    fn resume(&mut self) {
        self.task_state.retry_preflight();
        self.task_state.start();
        if self.task_state.task.status != TaskStatus::Completed {
            drop(self.task_state.retry());
        }
    }

    fn deliver_stale(&mut self, index: usize) {
        let current = self.task_state.get_run_state().map(RunState::get_step);
        let stale: Vec<_> =
            self.stale_results.iter().filter(|(step, _)| Some(*step) != current).collect();
        let Some((step, input)) = stale.get(index % stale.len().max(1)) else { return };
        let before = self.task_state.clone();
        self.task_state.finish_step(
            *step,
            input.clone(),
            HumanDuration::ZERO,
            ExtraTurns::Available,
        );
        assert_eq!(self.task_state, before, "a stale result changed the task");
    }

    fn apply(&mut self, action: Action) {
        let before = self.task_state.clone();
        match action {
            Action::Advance(result) => self.advance(result),
            Action::Interrupt(interruption) => self.interrupt(interruption),
            Action::DeliverStale(index) => self.deliver_stale(index),
            Action::Resume => self.resume(),
        }
        if !matches!(action, Action::Advance(_)) {
            assert!(
                self.task_state.task.failure_count <= before.task.failure_count,
                "{action:?} cost an attempt"
            );
        }
        if before.task.status == TaskStatus::Canceled && matches!(action, Action::Advance(_)) {
            assert_eq!(self.task_state.task.status, TaskStatus::Canceled);
        }
        self.check_invariants();
    }

    fn check_invariants(&self) {
        let (task_state, task) = (&self.task_state, &self.task_state.task);
        for record in &task_state.unsaved_events {
            if let TaskEvent::RunCompleted { commit, .. } = &record.event {
                assert!(
                    self.passed_commits.contains(commit.as_ref().unwrap()),
                    "the completed commit never passed the check"
                );
            }
        }
        if task.status == TaskStatus::Completed {
            let result = task.result.as_ref().unwrap();
            let (commit, review) =
                (result.commit.as_ref().unwrap(), result.evidence.review.as_ref().unwrap());
            assert_eq!(&review.commit, commit);
            assert_eq!(result.verification.is_proven(), result.evidence.findings.is_empty());
            assert!(
                review.verdict == Some(ReviewVerdict::Approve) || !result.verification.is_proven()
            );
            assert!(task_state.find_verified(commit).is_some());
            assert_eq!(task.instructions, [""; 0], "a follow-up was dropped");
        }
        assert_eq!(task.is_publishing, task.status == TaskStatus::Completed);
        let is_revoked = |state: &RunState| state.stage == Stage::CleaningUp(None);
        let live_state = task_state.get_run_state().filter(|state| !is_revoked(state));
        assert_eq!(live_state.is_some(), task.status == TaskStatus::InProgress);
        assert_eq!(
            live_state.and_then(|state| state.stage.to_public_stage()),
            task.get_open_run().and_then(|run| run.stage)
        );
        assert!(!task_state.is_claimable() || task_state.get_run_state().is_none());
        assert!(task_state.count_reserved_turns() <= LIMITS.granted);
        // One more attempt for findings, and two for the reviewer.
        assert!(
            live_state.is_none_or(|state| state.attempt <= state.attempt_limits.granted.max(1)
                && state.attempt_limits.granted <= LIMITS.granted + 3)
        );
    }

    /// Asserts that the task completes when every further effect succeeds.
    fn run_to_completion(&mut self) {
        for _ in 0..64 {
            self.apply(Action::Resume);
            self.apply(Action::Advance(EffectResult::Success));
        }
        assert_eq!(self.task_state.task.status, TaskStatus::Completed, "{:#?}", self.task_state);
        assert_eq!(self.task_state.get_run_state(), None);
    }

    /// Returns a model whose run is in `stage`, if its executor has that stage.
    fn create_in_stage(executor: Executor, stage: RunStage) -> Option<Self> {
        let mut model = Self::new(executor);
        while model.task_state.get_stage() != Some(stage) {
            if model.task_state.task.status == TaskStatus::Completed {
                return None;
            }
            model.apply(Action::Advance(EffectResult::Success));
        }
        Some(model)
    }
}

fn list_stages() -> impl Iterator<Item = RunStage> {
    <RunStage as strum::VariantNames>::VARIANTS.iter().map(|name| name.parse().unwrap())
}

#[test]
fn each_interruption_in_each_stage_leads_to_a_verified_completion() {
    let mut reached = BTreeSet::new();
    for (executor, stage) in
        list_stages().flat_map(|stage| EXECUTORS.map(|executor| (executor, stage)))
    {
        for interruption in INTERRUPTIONS {
            let Some(mut model) = Model::create_in_stage(executor, stage) else { continue };
            reached.insert((stage, interruption));
            model.apply(Action::Interrupt(interruption));
            (0..model.stale_results.len())
                .for_each(|index| model.apply(Action::DeliverStale(index)));
            model.run_to_completion();
            assert_eq!(model.task_state.task.failure_count, 0);
            if interruption == Interruption::FollowUp {
                let has_second_submission = model.submission_count == 2;
                assert!(
                    has_second_submission,
                    "{executor:?} did not work on the follow-up in {stage}"
                );
            }
        }
    }
    assert_eq!(reached.len(), list_stages().count() * INTERRUPTIONS.len());
}

#[test]
fn submitted_work_is_not_repeated_after_a_pause_or_a_crash() {
    for stage in list_stages().filter(|&stage| stage > RunStage::Working) {
        for interruption in [Interruption::Pause, Interruption::Crash] {
            let mut model = Model::create_in_stage(Executor::Agent, stage).unwrap();
            model.apply(Action::Interrupt(interruption));
            model.run_to_completion();
            assert_eq!(model.submission_count, 1, "{interruption:?} in {stage}");
        }
    }
}

#[test]
fn an_inconclusive_check_costs_no_attempt_and_no_more_work() {
    for executor in EXECUTORS {
        for result in [EffectResult::Inconclusive, EffectResult::Error] {
            let mut model = Model::create_in_stage(executor, RunStage::Verifying).unwrap();
            model.apply(Action::Advance(result));
            model.apply(Action::Advance(EffectResult::Success));
            assert_eq!(model.task_state.task.status, TaskStatus::NeedsAttention);
            assert_eq!(model.task_state.task.failure_count, 0);
            model.run_to_completion();
            assert_eq!(model.submission_count, 1);
        }
    }
}

#[test]
fn a_verdict_on_another_commit_is_ignored() {
    let mut model = Model::create_in_stage(Executor::Script, RunStage::AwaitingReview).unwrap();
    let before = model.task_state.clone();
    let approval =
        model.execute(Effect::RequestReview(create_candidate(99)), EffectResult::Success);
    let step = before.get_run_state().unwrap().get_step();
    model.task_state.finish_step(step, approval, HumanDuration::ZERO, ExtraTurns::Available);
    assert_eq!(model.task_state, before);
}

#[test]
fn failed_preflight_blocks_the_task_before_any_work() {
    let mut model = Model::create_in_stage(Executor::Agent, RunStage::Preflight).unwrap();
    model.apply(Action::Advance(EffectResult::Inconclusive));
    model.apply(Action::Advance(EffectResult::Success));
    assert_eq!(model.task_state.task.blockers, [Blocker::Preflight].into());
    assert_eq!((model.submission_count, model.task_state.task.failure_count), (0, 0));
}

#[test]
fn passing_result_for_another_commit_or_check_is_ignored() {
    let mut model = Model::create_in_stage(Executor::Script, RunStage::Verifying).unwrap();
    let (candidate, before) = (create_candidate(model.commit_count), model.task_state.clone());
    for verified in [
        create_verified(&create_candidate(99), CHECK),
        create_verified(&candidate, "true"),
        Verified::without_check(Some(candidate)),
    ] {
        let step = before.get_run_state().unwrap().get_step();
        model.task_state.finish_step(
            step,
            Input::Checked(CheckResult::Passed(verified)),
            HumanDuration::ZERO,
            ExtraTurns::Available,
        );
        assert_eq!(model.task_state, before);
    }
}

fn generate_action() -> impl Strategy<Value = Action> {
    let unsuccessful = [EffectResult::Rejection, EffectResult::Inconclusive, EffectResult::Error];
    prop_oneof![
        10 => Just(Action::Advance(EffectResult::Success)),
        3 => prop::sample::select(unsuccessful.to_vec()).prop_map(Action::Advance),
        3 => prop::sample::select(INTERRUPTIONS.to_vec()).prop_map(Action::Interrupt),
        2 => any::<usize>().prop_map(Action::DeliverStale),
        2 => Just(Action::Resume),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 512,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_history_keeps_the_invariants_and_can_complete(
        executor in prop::sample::select(EXECUTORS.to_vec()),
        actions in prop::collection::vec(generate_action(), 0..80),
    ) {
        let mut model = Model::new(executor);
        for action in actions {
            model.apply(action);
        }
        model.run_to_completion();
    }
}

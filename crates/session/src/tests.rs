//! A property test over random operation sequences, in which the worker may crash at any point.

use jiff::Timestamp;
use midwatch_api::event::{Check, Event, Record};
use midwatch_api::ops::TurnOptions;
use midwatch_api::permission::{Action, PermissionRequest, Permissions, Verdict};
use midwatch_api::session::{CheckStatus, SessionSpec, Turn, TurnRules};
use midwatch_api::status::Outcome;
use midwatch_api::{HumanDuration, IdempotencyKey, ItemId, SessionId, TurnNumber};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Command, LifecycleState, OpenTurn, State};

#[derive(Debug, Clone, Copy)]
enum TestStep {
    Prompt,
    Cancel(u32),
    Answer,
    Stop,
    Start,
    RequestPermission,
    Check(bool),
    FinishTurn,
    CrashWorker,
}

fn step_strategy() -> impl Strategy<Value = TestStep> {
    prop_oneof![
        6 => Just(TestStep::Prompt),
        2 => (0..6u32).prop_map(TestStep::Cancel),
        2 => Just(TestStep::Answer),
        1 => Just(TestStep::Stop),
        6 => Just(TestStep::Start),
        3 => Just(TestStep::RequestPermission),
        5 => any::<bool>().prop_map(TestStep::Check),
        4 => Just(TestStep::FinishTurn),
        2 => Just(TestStep::CrashWorker),
    ]
}

/// Returns a session spec that has a check, and `/app` as its working directory.
pub fn build_spec() -> SessionSpec {
    let verify = Some("make test".into());
    SessionSpec {
        id: SessionId::random(),
        name: None,
        agent: "scripted".into(),
        provider: "scripted".into(),
        model: None,
        instructions: None,
        script: None,
        backend: "local".into(),
        directory: "/app".into(),
        workspace: "/app".into(),
        permissions: Permissions::default(),
        allow: vec![],
        lineage: None,
        sandbox: false,
        confined: false,
        checkout: None,
        task: None,
        rules: TurnRules {
            verify,
            protect: vec![],
            attempts: 3,
            timeout: HumanDuration::from_minutes(1),
            unattended: false,
            task_check: None,
            read_only: false,
            retry_until: None,
            max_permissions: None,
            origin: None,
        },
    }
}

struct SessionSimulation {
    state: State,
    ended: Vec<Turn>,
}

impl SessionSimulation {
    fn apply_events(&mut self, events: Vec<Event>) {
        for event in events {
            let record = Record { seq: self.state.seq.next(), at: Timestamp::UNIX_EPOCH, event };
            self.ended.extend(self.state.apply(&record));
        }
    }

    fn apply_idempotent_command(&mut self, command: Command) {
        self.apply_events(self.state.decide_command(command.clone()).unwrap_or_default());
        assert_eq!(self.state.decide_command(command).unwrap_or_default(), []);
    }

    fn apply_step(&mut self, step: TestStep) {
        let running = self.state.current_turn().is_some_and(OpenTurn::has_started);
        match step {
            TestStep::Prompt => {
                let (key, options) = (IdempotencyKey::random(), TurnOptions::default());
                self.apply_idempotent_command(Command::Prompt { key, text: "go".into(), options });
            }
            TestStep::Cancel(turn) => {
                self.apply_idempotent_command(Command::Cancel { turn: TurnNumber(turn) });
            }
            TestStep::Answer => {
                let request =
                    self.state.requests.first().map_or_else(ItemId::random, |request| request.id);
                self.apply_idempotent_command(Command::Answer { request, verdict: Verdict::Deny });
            }
            TestStep::Stop => self.apply_idempotent_command(Command::Stop),
            TestStep::CrashWorker => self.apply_events(self.state.finalize_after_exit()),
            TestStep::Start if !running => {
                let turn = self.state.get_runnable_turn().map(|open| open.turn.number);
                self.apply_events(
                    turn.map(|turn| Event::TurnStarted { turn }).into_iter().collect(),
                );
            }
            TestStep::RequestPermission if running => {
                let request = PermissionRequest { id: ItemId::random(), action: Action::default() };
                self.apply_events(vec![Event::PermissionRequested(request)]);
            }
            TestStep::Check(passed) if running => {
                self.apply_events(vec![Event::CheckEnded(Check {
                    passed,
                    command: self.state.spec.rules.verify.clone(),
                    exit_code: Some((!passed).into()),
                    output: String::new(),
                    tree: None,
                    violated_paths: vec![],
                    findings: vec![],
                })]);
            }
            TestStep::FinishTurn if running => {
                self.apply_events(self.state.finish_turn(None, None));
            }
            _ => {}
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

    #[test]
    fn every_turn_ends_once_and_is_done_only_if_check_passed(
        steps in prop::collection::vec(step_strategy(), 0..60),
    ) {
        let mut simulation = SessionSimulation { state: State::new(build_spec()), ended: Vec::new() };
        for step in steps.into_iter().chain([TestStep::Stop, TestStep::CrashWorker]) {
            simulation.apply_step(step);
        }
        let SessionSimulation { state, ended } = simulation;
        prop_assert_eq!(state.lifecycle, LifecycleState::Stopped);
        prop_assert!(state.requests.is_empty() && state.finalize_after_exit().is_empty());

        let mut numbers: Vec<_> = ended.iter().map(|turn| turn.number.0).collect();
        numbers.sort_unstable();
        prop_assert_eq!(numbers, (1..=state.newest_turn().0).collect::<Vec<_>>());
        for result in ended.iter().map(|turn| turn.result.as_ref().unwrap()) {
            prop_assert!(result.outcome != Outcome::Done || result.check_status == CheckStatus::Passed);
        }
    }
}

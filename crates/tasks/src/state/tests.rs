//! Tests of the task state machine: leases, retries, follow-ups and approvals.

use midwatch_api::HumanDuration;
use midwatch_api::task::Claimant;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Credential, Lease, Token};

fn create_task_state() -> TaskState {
    let spec = TaskSpec { max_attempts: 3, ..TaskSpec::default() };
    TaskState::new(spec, BTreeSet::new(), BTreeSet::new(), Timestamp::default())
}

fn claim_with_token(task_state: &mut TaskState) -> Result<(TaskRunId, Credential)> {
    let token = Token::new(None);
    let run = task_state.claim_run(Claimant::Token, Some(Lease::new(&token, None)?))?;
    Ok((run, Credential::Token(token.digest())))
}

fn advance_clock(task_state: &mut TaskState, duration: HumanDuration) {
    task_state.now = duration.add_to(task_state.now);
    task_state.expire_if_due();
}

fn fail_claimed_run(task_state: &mut TaskState, run: TaskRunId, token: &Credential) -> Result<()> {
    task_state.authorize(run, token)?;
    task_state.fail_run(Code::RunFailed.with_message("no").into(), HumanDuration::from_seconds(10));
    Ok(())
}

#[test]
fn backoff_doubles_and_last_failure_fails_the_task() {
    let mut task_state = create_task_state();
    for seconds in [10, 20] {
        let (run, token) = claim_with_token(&mut task_state).unwrap();
        fail_claimed_run(&mut task_state, run, &token).unwrap();
        advance_clock(&mut task_state, HumanDuration::from_seconds(seconds - 1));
        assert!(!task_state.is_claimable());
        advance_clock(&mut task_state, HumanDuration::from_seconds(1));
    }
    let (run, token) = claim_with_token(&mut task_state).unwrap();
    fail_claimed_run(&mut task_state, run, &token).unwrap();
    assert_eq!((task_state.task.status, task_state.task.runs.len()), (TaskStatus::Failed, 3));
}

#[test]
fn lease_expires_at_its_deadline_before_the_timer_fires() {
    let mut task_state = create_task_state();
    let (run, token) = claim_with_token(&mut task_state).unwrap();
    task_state.now = HumanDuration::from_minutes(5).add_to(task_state.now);
    assert_eq!(task_state.authorize(run, &token).unwrap_err().code, Code::LeaseExpired);
}

#[test]
fn system_suspend_does_not_count_toward_a_lease() {
    let mut task_state = create_task_state();
    let (run, token) = claim_with_token(&mut task_state).unwrap();
    task_state.shift_due_times(jiff::SignedDuration::from_hours(1));
    advance_clock(&mut task_state, HumanDuration::from_minutes(64));
    task_state.authorize(run, &token).unwrap();
    advance_clock(&mut task_state, HumanDuration::from_minutes(1));
    assert_eq!(task_state.task.status, TaskStatus::Ready);
}

#[test]
fn follow_up_during_a_run_queues_another_run() {
    let mut task_state = create_task_state();
    let (run, token) = claim_with_token(&mut task_state).unwrap();
    task_state.reopen(Some("also this".into()));
    task_state.submit(run, &token, String::new()).unwrap();
    let (run, token) = claim_with_token(&mut task_state).unwrap();
    assert_eq!(task_state.delivered_instructions(), ["also this"]);
    task_state.submit(run, &token, String::new()).unwrap();
    assert_eq!(
        (task_state.task.status, task_state.task.instructions.len()),
        (TaskStatus::Completed, 0)
    );
}

#[test]
fn retry_does_not_bypass_approval() {
    let mut task_state = create_task_state();
    task_state.add_blocker(Blocker::Approval);
    task_state.cancel();
    task_state.retry().unwrap();
    task_state.start();
    assert_eq!(task_state.task.status, TaskStatus::Blocked);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn task_has_at_most_one_open_run_and_one_valid_token(
        steps in prop::collection::vec((0..12u8, any::<prop::sample::Index>()), 0..60),
    ) {
        let (mut task_state, mut claims) = (create_task_state(), Vec::new());
        for (step, claim_index) in steps {
            let selected_claim: Option<(TaskRunId, Credential)> =
                (!claims.is_empty()).then(|| claim_index.get(&claims)).cloned();
            let before = task_state.clone();
            let result = match (step, selected_claim) {
                (0..=2, _) => claim_with_token(&mut task_state).map(|claim| claims.push(claim)),
                (3, Some((run, credential))) => task_state.submit(run, &credential, String::new()),
                (4, Some((run, credential))) => fail_claimed_run(&mut task_state, run, &credential),
                (5, Some((run, credential))) => task_state.authorize(run, &credential).map(|()| task_state.release()),
                (6, _) => task_state.retry(),
                (other, _) => {
                    match other {
                        7 => task_state.pause(),
                        8 => task_state.start(),
                        9 => task_state.cancel(),
                        10 => task_state.reopen(Some("more".into())),
                        _ => advance_clock(&mut task_state, HumanDuration::from_minutes(3)),
                    }
                    Ok(())
                }
            };
            prop_assert!(result.is_ok() || task_state == before, "a rejected request changed the task state");
            let task = &task_state.task;
            let open_run_count = task.runs.iter().filter(|run| !run.status.is_finished()).count();
            let valid_token_count = claims.iter().filter(|(run, credential)| task_state.authorize(*run, credential).is_ok()).count();
            prop_assert!(open_run_count <= usize::from(!task.status.has_ended()));
            prop_assert!(open_run_count == 1 || task.status != TaskStatus::Ready);
            prop_assert_eq!(valid_token_count, usize::from(task.status == TaskStatus::InProgress));
            prop_assert!(task.failure_count <= task.spec.max_attempts);
            prop_assert_eq!(task.seq.0, task_state.unsaved_events.len() as u64);
        }
    }
}

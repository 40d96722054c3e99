//! Races between parallel steps, answers and the end of a run.

use std::time::Duration;

use midwatch_testkit::wait_until;

use super::create_native_workflow;
use crate::sync_points::{SYNC_POINT, run_with_sync_point};

/// An agent script that blocks for ten minutes on the prompt `slow`, and finishes any other prompt
/// once the slow turn has started.
const SLOW_AGENT_SCRIPT: &str = r#"[[reply]]
    when = "slow"
    steps = [{ run = "echo $$ > ../slow; sleep 600" }]
    [[reply]]
    steps = [{ wait_for = "../slow" }, { say = "ok" }]"#;

#[test]
fn run_check_waits_until_the_agents_of_abandoned_steps_have_exited() {
    let env = create_native_workflow("step agent a slow &\nstep agent b fast\nstep done null");
    let options = ["--permissions", "approve-all", "--verify", "! kill -0 $(cat ../slow)"];
    env.spawn_unattended(SLOW_AGENT_SCRIPT, &options).wait_for_exit().assert_exit_code(0);
    assert_eq!(env.run_json(&["inbox"]).as_array().unwrap().len(), 0);
}

#[test]
fn closing_run_stops_if_its_check_keeps_killing_the_driver() {
    let env = create_native_workflow("step agent a slow &\nstep agent b fast\nstep done null");
    let options = ["--permissions", "approve-all", "--verify", "kill -9 $PPID"];
    env.spawn_unattended(SLOW_AGENT_SCRIPT, &options)
        .wait_for_exit()
        .assert_exit_code(20)
        .assert_stderr_contains("driver was killed");
}

#[test]
fn abandoned_question_is_closed_before_the_run_check() {
    let env = create_native_workflow(
        "step agent a slow &
           (step ask late 'Publish?'; step run publish 'touch published') &
           step agent b fast; step done null",
    );
    let options = ["--permissions", "approve-all", "--verify", SYNC_POINT, "--detach"];
    run_with_sync_point(
        &env,
        || env.spawn_unattended(SLOW_AGENT_SCRIPT, &options).wait_for_exit().assert_exit_code(0),
        |_| {
            assert_eq!(env.run_json(&["inbox"]).as_array().unwrap().len(), 0);
        },
    );
    env.await_run().assert_exit_code(0);
    assert_eq!(env.read_event_data("run.closing").len(), 1);
}

#[test]
fn run_check_waits_for_the_agent_of_a_manually_answered_step_to_exit() {
    let env = create_native_workflow("step agent a slow");
    let options =
        ["--permissions", "approve-all", "--verify", "! kill -0 $(cat ../slow)", "--detach"];
    env.spawn_unattended(SLOW_AGENT_SCRIPT, &options).wait_for_exit().assert_exit_code(0);
    env.wait_for_process("../slow");
    env.run_cli(&["workflow", "respond", "w", "--result-json", "1"]).assert_exit_code(0);
    env.await_run().assert_exit_code(0);
}

#[test]
fn agent_of_a_step_answered_while_the_daemon_was_down_is_stopped() {
    let env = create_native_workflow(&format!(
        "step agent a slow --check '{SYNC_POINT}'\nstep ask ship 'Ship it?'"
    ));
    env.start_detached(SLOW_AGENT_SCRIPT);
    let agent = env.wait_for_process("../slow");
    let respond = ["workflow", "respond", &env.wait_for_run_id(), "--result-json", "1"];
    let _ = run_with_sync_point(
        &env,
        || env.spawn_cli(&respond),
        |responding| {
            responding.process_id().kill();
            env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
        },
    );
    wait_until("the question", || {
        (env.read_event_data("operation.requested").len() == 2).then_some(())
    });
    env.await_run().assert_exit_code(20);
    wait_until("the agent to end", || (!agent.is_alive()).then_some(()));
}

#[test]
fn run_without_a_login_environment_reports_it_and_can_be_cancelled() {
    let mut env = create_native_workflow("step agent a slow");
    env.start_detached(SLOW_AGENT_SCRIPT);
    let agent = env.wait_for_process("../slow");
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.0.set_variable("SHELL", "/no/such/shell");
    env.await_run().assert_exit_code(20).assert_stderr_contains("login shell");
    env.run_cli(&["cancel", "w"]).assert_exit_code(0);
    assert!(!agent.is_alive());
}

#[test]
fn parallel_requirements_with_the_same_claim_are_evaluated_separately() {
    let env = create_native_workflow(
        r"(step ask a A; until [ ! -e ../asked ] || [ -e ../b ]; do sleep 0.02; done; step require fine true) &
           (step ask b B; step require fine sh -c 'touch ../b; false') &
           wait",
    );
    env.run_workflow(&[]).assert_exit_code(20);
    env.run_subcommand("respond", &["--at", "1", "--value", "yes"]).assert_exit_code(20);
    // During the replay, the second branch reaches its requirement first.
    env.write_file("asked", "");
    env.run_subcommand("respond", &["--at", "2", "--value", "yes"])
        .assert_exit_code(10)
        .assert_stdout_contains("fine");
}

#[test]
fn answer_after_a_parallel_sleep_has_expired_loses_the_race() {
    let env = create_native_workflow(
        r#"{ step ask ok 'Deploy?' > /dev/null; step done '"deployed"'; } &
           { step sleep limit 1h; step run notify true; step refuse 'too late'; } &
           wait"#,
    );
    env.run_workflow(&[]);
    env.set_clock_offset(Duration::from_hours(1));
    env.run_subcommand("respond", &["--value", "yes"]);
    assert_eq!(env.read_event_strings("run.refused", "/reason"), ["too late"]);
}

#[test]
fn response_sent_before_any_question_answers_no_step() {
    let env = create_native_workflow(&format!(
        "step require slow sh -c '{SYNC_POINT}'\nstep ask wipe 'Wipe it?'"
    ));
    let respond = ["--value", "yes", "--accept-new-digest"];
    let mut responding = None;
    let run = run_with_sync_point(
        &env,
        || env.spawn_workflow(&[]),
        |_| {
            responding = Some(env.spawn_subcommand("respond", &respond));
            let drivers = || {
                env.run_shell(&format!(
                    "ps -A -o args= | grep -c '__driv[e] {}'",
                    env.wait_for_run_id()
                ))
            };
            wait_until("the driver of the response", || (drivers().trim() == "4").then_some(()));
        },
    );
    run.wait_for_exit().assert_exit_code(20);
    responding.unwrap().wait_for_exit().assert_stderr_contains("no step waits for an answer");
    assert_eq!(env.read_step_results().len(), 0);
}

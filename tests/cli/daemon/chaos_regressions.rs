//! Deterministic regression tests for failures that the chaos run found.

#![cfg(debug_assertions)]

use std::fs;

use midwatch_process::ProcessId;
use midwatch_testkit::{FinishedCommand, TestEnv, wait_until};
use serde_json::{Value, json};

use super::crashes::{get_parent_process, kill_and_wait};
use crate::{ScriptedSession, with_agent_script, with_agent_steps};

const CREATE_WORKER_ARGS: [&str; 5] = ["worker", "create", "triage", "--agent", "scripted"];
const RUN_WORKFLOW_ARGS: [&str; 7] =
    ["workflow", "run", "flow", "--agent", "scripted", "--name", "w"];

/// Enables the crash point `point`, calls `action`, and asserts that a process reached the crash
/// point.
#[track_caller]
fn run_with_crash_point<T>(env: &TestEnv, point: &str, action: impl FnOnce() -> T) -> T {
    let failpoint_path = format!("../home/traps/{point}");
    env.write_file(&failpoint_path, "");
    let outcome = action();
    assert_eq!(env.read_file(&failpoint_path), None, "no process reached the crash point {point}");
    outcome
}

fn with_workflow(program: &str) -> TestEnv {
    let env = with_agent_script("");
    env.write_file("flow/workflow.toml", "run = ['sh', 'main.sh']");
    env.write_file("flow/main.sh", program);
    env
}

fn count_session_directories(env: &TestEnv) -> usize {
    fs::read_dir(env.path("../home/sessions")).unwrap().count()
}

#[test]
fn crash_during_session_creation_leaves_no_duplicate_session() {
    let env = with_agent_script("");
    run_with_crash_point(&env, "session.logged", || env.run_session(&[]).assert_exit_code(0));
    assert_eq!(count_session_directories(&env), 1);
}

#[test]
fn crash_during_workflow_run_creation_leaves_no_duplicate_run() {
    let env = with_workflow("midwatch step done null");
    run_with_crash_point(&env, "workflow.logged", || {
        env.run_cli(&RUN_WORKFLOW_ARGS).assert_exit_code(0)
    });
    let runs = env.run_json(&["workflow", "ls", "flow"]);
    assert_eq!((runs.as_array().unwrap().len(), &runs[0]["status"]), (1, &json!("done")));
}

#[test]
fn crash_during_worker_creation_still_returns_the_token_and_url() {
    for point in ["worker.labelled", "worker.created", "worker.indexed"] {
        let env = with_agent_script("");
        let created = run_with_crash_point(&env, point, || env.run_json(&CREATE_WORKER_ARGS));
        let [url, token] =
            [&created["worker"]["a2a_url"], &created["token"]].map(|value| value.as_str().unwrap());
        let list = json!({ "jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {} });
        let reply =
            midwatch_testkit::HttpRequest::new(&format!("{url}/a2a")).bearer(token).post(&list);
        assert_eq!((reply.status, &created["reused"]), (200, &json!(false)), "{point}");
        assert_eq!(count_session_directories(&env), 1, "{point}");
        assert_eq!(env.run_json(&CREATE_WORKER_ARGS)["token"], "", "{point}");
    }
}

#[test]
fn worker_is_reused_for_its_task_after_its_reaper_is_killed() {
    let env = with_agent_script("");
    let worker = env.run_json(&CREATE_WORKER_ARGS)["worker"].clone();
    let id = worker["worker_id"].as_str().unwrap();
    let record = env.read_file(&format!("../home/run/{id}.local")).unwrap();
    let reaper = serde_json::from_str::<Value>(&record).unwrap()["keeper"].take();
    kill_and_wait(serde_json::from_value(reaper).unwrap());
    assert_eq!(env.run_json(&CREATE_WORKER_ARGS)["worker"], worker);
    env.run_cli(&["worker", "stop", id]).assert_exit_code(0);
}

#[test]
fn worker_crash_before_a_turn_starts_does_not_fail_the_turn() {
    for point in ["worker.assigned", "worker.greeted"] {
        let env = with_agent_script("");
        run_with_crash_point(&env, point, || env.run_session(&[]).assert_exit_code(0));
    }
}

#[test]
fn answer_recorded_before_a_crash_is_reported_as_success() {
    let answer = |env: &TestEnv, point, value| {
        let item = env.get_only_inbox_id();
        run_with_crash_point(env, point, || {
            env.run_cli(&["answer", &item, value]).assert_exit_code(0)
        });
    };
    let env = with_agent_steps("{ run = 'true' }");
    env.run_session(&[]).assert_exit_code(20);
    answer(&env, "inbox.answered", "allow");
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    for point in ["inbox.answered", "step.answered"] {
        let env = with_workflow("midwatch step ask gate 'Go on?' > ../answer");
        env.run_cli(&RUN_WORKFLOW_ARGS).assert_exit_code(20);
        answer(&env, point, "yes");
        env.run_cli(&["await", "w"]).assert_exit_code(0);
        assert_eq!(env.wait_for_file("answer"), "yes");
    }
}

#[test]
fn driver_crash_while_recording_an_agent_result_does_not_stop_the_run() {
    let env = with_workflow("midwatch step agent plan go");
    run_with_crash_point(&env, "step.answered", || {
        env.run_cli(&RUN_WORKFLOW_ARGS).assert_exit_code(0)
    });
}

/// Runs a workflow whose first step leaves a server running. During the second step, kills the
/// driver's reaper and calls `after_kill` with the driver.
fn run_workflow_and_kill_reaper(
    after_kill: impl FnOnce(ProcessId),
) -> (TestEnv, ProcessId, FinishedCommand) {
    let env = with_workflow(
        "set -e
        midwatch step run serve 'sleep 600 > /dev/null 2>&1 & echo $! > server'
        midwatch step run wait 'echo $PPID > driver; until [ -e gate ]; do sleep 0.02; done' --retry-safe",
    );
    let run = env.spawn_cli(&["workflow", "run", "flow"]);
    let [server, driver] = ["server", "driver"].map(|file| env.wait_for_process(file));
    kill_and_wait(get_parent_process(&env, driver));
    after_kill(driver);
    env.write_file("gate", "");
    let finished = run.wait_for_exit();
    (env, server, finished)
}

#[test]
fn driver_kills_background_processes_after_its_reaper_is_killed() {
    let (_env, server, run) = run_workflow_and_kill_reaper(|_| ());
    run.assert_exit_code(0);
    assert!(!server.is_alive());
}

#[test]
fn next_driver_kills_background_processes_of_a_finished_step() {
    let (env, server, run) = run_workflow_and_kill_reaper(kill_and_wait);
    run.assert_exit_code(20);
    let id = env.run_json(&["workflow", "ls", "flow"])[0]["id"].take();
    env.run_cli(&["workflow", "continue", id.as_str().unwrap(), "--skill", "flow"])
        .assert_exit_code(0);
    assert!(!server.is_alive());
}

#[test]
fn hook_is_killed_with_its_reaper_and_retried() {
    let env = with_agent_script("");
    let run = "[ -e ../hook ] && exec cat > ../heard; echo $$ > ../hook; exec sleep 600";
    env.write_config_file(&format!("[[hooks]]\non = 'turn.ended'\nrun = '{run}'"));
    env.run_session(&[]).assert_exit_code(0);
    let hook = env.wait_for_process("../hook");
    kill_and_wait(get_parent_process(&env, hook));
    wait_until("the hook to end", || (!hook.is_alive()).then_some(()));
    assert!(env.wait_for_file("../heard").contains("turn.ended"));
}

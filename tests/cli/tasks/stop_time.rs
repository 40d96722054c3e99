//! No turn or attempt of a task starts after its `--stop-at` time.

use std::time::Duration;

use midwatch_testkit::{TestEnv, wait_until};
use serde_json::json;

use super::workflows::create_repository_with_workflow;
use super::{TaskCommands, create_repository, create_repository_with_script};
use crate::sync_points::{SYNC_POINT, run_with_sync_point};

/// Adds a task with `options`, and moves the clock past its stop time while its check is blocked at
/// [`SYNC_POINT`]. Returns the task's id.
fn run_past_stop_time(env: &TestEnv, options: &[&str]) -> String {
    let add_task = || env.add_agent_task("$ touch a", &[options, &["--stop-at", "1h"]].concat());
    run_with_sync_point(env, add_task, |_| env.set_clock_offset(Duration::from_hours(2)))
}

#[test]
fn stop_time_blocks_new_turns_and_one_answer_restarts_all_tasks() {
    let env = create_repository();
    let ids = [(); 2].map(|()| env.add_agent_task("$ touch a", &["--stop-at", "0s"]));
    for id in &ids {
        assert_eq!(env.await_task(id, 20)["spent"]["turns"], 0);
    }
    env.run_cli(&["answer", &env.get_only_inbox_id(), "start"]).assert_exit_code(0);
    for id in &ids {
        env.await_task(id, 0);
    }
}

#[test]
fn workflow_step_in_provider_backoff_is_not_retried_after_the_stop_time() {
    let env = create_repository_with_script(
        "[[reply]]\nsteps = [{ run = 'echo >> $HOME/tries' }, { fail = 'usage limit reached' }]",
    );
    env.write_task_config("limits.backoff = '30m'");
    env.write_file("../flow/workflow.toml", "run = ['midwatch', 'step', 'agent', 'work', 'go']");
    let id = env.add_agent_task("go", &["--workflow", "../flow", "--stop-at", "1h"]);
    wait_until("the backoff", || (env.run_json(&["inbox"])[0]["kind"] == "hold").then_some(()));
    env.set_clock_offset(Duration::from_hours(2));
    env.await_task(&id, 20);
    assert_eq!(env.read_file("../user/tries").unwrap(), "\n");
}

#[test]
fn task_next_skips_a_task_past_its_stop_time() {
    let env = create_repository();
    let expired = env.add_task(&["late", "--unassigned", "--stop-at", "0s"]);
    let next = env.add_task(&["next", "--unassigned"]);
    assert_eq!(env.run_json(&["task", "next"])["task_id"], next);
    env.await_task(&expired, 20);
}

#[test]
fn failed_check_is_not_retried_after_the_stop_time() {
    let env = create_repository();
    let check = format!("[ -e a ] && {{ {SYNC_POINT}; }}; false");
    let id = run_past_stop_time(&env, &["--verify", &check]);
    let task = env.await_task(&id, 20);
    assert_eq!((&task["gates"], &task["failures"]), (&json!(["stop_time"]), &json!(0)));
    assert_eq!(task["spent"]["turns"], 1, "{task}");
}

#[test]
fn workflow_step_check_is_not_retried_after_the_stop_time() {
    let env = create_repository_with_workflow(&format!(
        "step agent work go --check '{SYNC_POINT}; false'"
    ));
    let id = run_past_stop_time(&env, &["--workflow", "../flow"]);
    let task = env.await_task(&id, 20);
    assert_eq!(task["reason"], "no turn may start after its stop time");
    assert_eq!((&task["spent"]["turns"], &task["failures"]), (&json!(1), &json!(0)), "{task:#}");
}

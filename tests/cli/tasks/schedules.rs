//! The `schedule` commands.

use midwatch_testkit::{TestEnv, wait_until};
use serde_json::{Value, json};

use super::{TaskCommands, expect_str};
use crate::create_env;

fn add_every_second_schedule(env: &TestEnv, options: &[&str]) -> String {
    let arguments = ["schedule", "add", "* * * * * *", "sweep", "--tz", "UTC", "--unassigned"];
    env.run_cli(&[&arguments, options].concat()).assert_exit_code(0).stdout.trim().to_owned()
}

/// Waits until the schedule's latest history entry has the key `outcome`, and returns the schedule.
fn wait_for_last_outcome(env: &TestEnv, outcome: &str) -> Value {
    wait_until(outcome, || {
        let schedule = env.run_json(&["schedule", "ls"])[0].clone();
        schedule["history"].as_array()?.last()?.get(outcome).is_some().then_some(schedule)
    })
}

fn count_tasks(env: &TestEnv) -> usize {
    env.run_json(&["task", "ls"]).as_array().unwrap().len()
}

#[test]
fn schedule_adds_a_task_per_firing_and_skips_while_the_last_is_unfinished() {
    let env = create_env();
    let id = add_every_second_schedule(&env, &["--stop-at", "8h"]);
    let first = expect_str(&wait_for_last_outcome(&env, "skipped")["last_task"]).to_owned();
    env.run_cli(&["schedule", "ls"])
        .assert_stdout_contains(&format!("skipped: its last task, {first}, is ready"));
    assert_eq!(count_tasks(&env), 1);

    env.run_task_command(&["cancel", &first]).assert_exit_code(0);
    wait_until("a second task", || (count_tasks(&env) == 2).then_some(()));
    let listed_tasks = env.run_json(&["task", "ls"]);
    assert!(
        expect_str(&listed_tasks[0]["stop_at"]) > expect_str(&listed_tasks[1]["stop_at"]),
        "each task has its own stop time"
    );
    env.run_cli(&["schedule", "rm", &id]).assert_exit_code(0);
    assert_eq!(env.run_json(&["schedule", "ls"]), json!([]));
}

#[test]
fn firings_missed_while_the_daemon_was_stopped_add_one_task() {
    let env = create_env();
    add_every_second_schedule(&env, &["--if", "test -e ready"]);
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.write_file("ready", "");
    let downtime = std::time::Duration::from_mins(1);
    env.set_clock_offset(downtime);

    let restart_time = (midwatch_api::clock::now() + downtime).to_string();
    wait_until("a task", || (count_tasks(&env) == 1).then_some(()));
    let schedule = wait_for_last_outcome(&env, "skipped");
    let history = schedule["history"].as_array().unwrap();
    let firings_since_added = history.iter().skip_while(|firing| firing.get("added").is_none());
    assert_eq!(
        firings_since_added
            .filter(|firing| expect_str(&firing["due"])[..19] < restart_time[..19])
            .count(),
        1,
        "{schedule:#}"
    );
}

#[test]
fn schedule_condition_gates_the_task_and_its_output_is_in_the_prompt() {
    let env = create_env();
    add_every_second_schedule(&env, &["--if", "cat news"]);
    wait_for_last_outcome(&env, "skipped");
    assert_eq!(count_tasks(&env), 0);
    env.run_shell("echo the build is red > next; mv next news");
    wait_until("a task", || (count_tasks(&env) == 1).then_some(()));
    env.run_task_command(&["next"]).assert_stdout_contains("the build is red");
}

#[test]
fn schedule_condition_that_cannot_run_creates_an_inbox_item() {
    let env = create_env();
    add_every_second_schedule(&env, &["--if", "no-such-program"]);
    wait_for_last_outcome(&env, "failed");
    env.run_cli(&["inbox"]).assert_stdout_contains("exited with code 127");
}

#[test]
fn invalid_schedule_is_rejected() {
    let env = create_env();
    let add = |cron, options: &[&str]| {
        env.run_cli(&[&["schedule", "add", cron, "a"], options].concat()).assert_exit_code(2)
    };
    add("61 * * * *", &["--tz", "UTC"]).assert_stderr_contains("not a cron expression");
    add("0 0 30 2 *", &["--tz", "UTC"]).assert_stderr_contains("matches no future time");
    add("@daily", &["--tz", "Mars/Olympus"]).assert_stderr_contains("no time zone");
    add("@daily", &["--tz", "UTC", "--agent", "nobody"]).assert_stderr_contains("no agent");
}

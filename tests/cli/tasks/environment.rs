//! A task keeps the environment that it was added with.

use midwatch_testkit::{TestEnv, wait_until};
use serde_json::json;

use super::workflows::create_repository_with_workflow;
use super::{ONE_RUN, TaskCommands, create_repository, expect_str};

/// Appends two variables to `$HOME/seen`.
const RECORD: &str = "echo $MODE $API_TOKEN >> $HOME/seen";

const OWN_VARIABLES: &str = "MODE=own API_TOKEN=mock-token-01";

/// Runs `midwatch ARGUMENTS` with the additional `variables`, and returns its output.
fn run_with_variables(env: &TestEnv, variables: &str, arguments: &str) -> String {
    env.run_shell(&format!("{variables} midwatch {arguments}")).trim_end().to_owned()
}

/// Adds a draft whose agent runs [`RECORD`], with [`OWN_VARIABLES`].
fn add_draft(env: &TestEnv, options: &str) -> String {
    env.ensure_daemon();
    let agent = super::AGENT_OPTIONS.join(" ");
    run_with_variables(
        env,
        OWN_VARIABLES,
        &format!("task add '$ {RECORD}; date >> a' --draft {agent} {options}"),
    )
}

fn simulate_reboot(env: &TestEnv) {
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.remove_boot_key();
}

fn take_seen(env: &TestEnv) -> String {
    env.run_shell("sort -u $HOME/seen; rm $HOME/seen")
}

#[test]
fn environment_survives_a_restart_and_only_an_accepted_retry_changes_it() {
    let env = create_repository();
    let id = add_draft(
        &env,
        &format!("--attempts 1 {} --verify '{RECORD}; test $MODE = new'", ONE_RUN.join(" ")),
    );
    env.run_shell(&format!("! MODE=refused midwatch task retry {id}"));
    env.run_cli(&["daemon", "restart"]).assert_exit_code(0);
    run_with_variables(&env, "MODE=other", &format!("task start {id}"));
    env.await_task(&id, 10);
    assert_eq!(take_seen(&env), "own mock-token-01\n");
    assert_eq!(
        env.run_shell(
            "grep -ral -D skip mock-token ../home $(cat ../home/run/boot-key.path) || true"
        ),
        ""
    );

    run_with_variables(&env, "MODE=new", &format!("task retry {id}"));
    env.await_task(&id, 0);
    assert_eq!(env.read_events(&id, "task.environment_changed")[0]["variables"], json!(["MODE"]));
    // The base has moved, so the merge runs the check again.
    env.run_shell("git commit -q --allow-empty -m second");
    run_with_variables(&env, "MODE=other", &format!("task merge {id}"));
    assert_eq!(take_seen(&env), "new mock-token-01\n");
}

#[test]
fn after_a_reboot_a_task_waits_for_its_secrets_and_keeps_its_other_variables() {
    let env = create_repository();
    let [replaced, waived, recovered] = [(); 3].map(|()| add_draft(&env, ""));
    simulate_reboot(&env);
    // Another value under the same name is not taken unasked.
    run_with_variables(&env, "API_TOKEN=mock-token-02", "daemon start");
    for id in [&replaced, &waived, &recovered] {
        env.run_task_command(&["start", id]).assert_exit_code(0);
        assert_eq!(env.await_task(id, 20)["missing_variables"], json!(["API_TOKEN"]));
    }
    env.run_cli(&["inbox"]).assert_stdout_contains("lacks API_TOKEN");
    env.run_task_command(&["retry", &replaced]).assert_stderr_contains("lacks API_TOKEN");
    assert_eq!(env.read_file("../user/seen"), None);

    run_with_variables(
        &env,
        "MODE=other API_TOKEN=mock-token-02",
        &format!("task retry {replaced}"),
    );
    assert_eq!(env.await_task(&replaced, 0)["failures"], 0);
    assert_eq!(take_seen(&env), "own mock-token-02\n");

    env.run_task_command(&["start", &waived]).assert_exit_code(0);
    env.await_task(&waived, 0);
    assert_eq!(take_seen(&env), "own\n");

    run_with_variables(&env, "API_TOKEN=mock-token-01", "task add other --unassigned");
    env.run_cli(&["await", &recovered, "--until", "done"]).assert_exit_code(0);
    assert_eq!(take_seen(&env), "own mock-token-01\n");
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn turn_that_was_queued_before_a_crash_gets_the_environment_of_its_task() {
    let env = create_repository();
    let id = add_draft(&env, "");
    env.write_file("../home/traps/session.opened", "");
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    env.await_task(&id, 0);
    assert_eq!(take_seen(&env), "own mock-token-01\n");
}

#[test]
fn workflow_of_a_task_keeps_its_finished_steps_while_it_waits_for_secrets() {
    let env = create_repository_with_workflow(&format!(
        "step run first 'echo once >> ran'; step ask go 'Go on?'; step run second '{RECORD}'"
    ));
    let id = add_draft(&env, "--workflow ../flow");
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    let run = expect_str(&env.await_task(&id, 20)["runs"][0]["workflow"]).to_owned();
    simulate_reboot(&env);
    let question = env.get_only_inbox_id();
    env.run_cli(&["answer", &question, "yes"]).assert_stderr_contains("lacks API_TOKEN");

    run_with_variables(&env, "API_TOKEN=mock-token-01", "daemon restart");
    env.run_cli(&["answer", &question, "yes"]).assert_exit_code(0);
    env.run_cli(&["await", &id, "--until", "done"]).assert_exit_code(0);
    assert_eq!(env.show_task(&id)["runs"][0]["workflow"], run);
    assert_eq!(take_seen(&env), "own mock-token-01\n");
}

#[test]
fn schedule_keeps_its_environment_and_reports_a_lost_secret() {
    let env = create_repository();
    env.ensure_daemon();
    let add = format!("schedule add '* * * * * *' a --tz UTC --unassigned --if '{RECORD}; false'");
    run_with_variables(&env, OWN_VARIABLES, &add);
    simulate_reboot(&env);
    wait_until("the notice", || {
        env.run_cli(&["inbox"]).stdout.contains("lacks API_TOKEN").then_some(())
    });
    env.run_shell("rm -f $HOME/seen");
    run_with_variables(&env, "API_TOKEN=mock-token-01", "daemon restart");
    assert!(env.wait_for_file("../user/seen").starts_with("own mock-token-01"));
}

//! Attended runs (without `--agent`) with the generic commands `await`, `status`, `logs` and
//! `cancel`.

use serde_json::json;

use super::{GATED_COMMAND, create_native_workflow};

#[test]
fn await_status_logs_and_cancel_accept_an_attended_run_without_a_daemon() {
    let env = create_native_workflow(&format!(
        "step run build '{GATED_COMMAND}'; step ask q Go?; step ask next Next?"
    ));
    env.run_workflow(&["--detach"]).assert_exit_code(0);
    let id = &env.wait_for_run_id();
    let mut waiting = env.spawn_cli(&["await", id]);
    let mut log = env.spawn_cli(&["logs", id, "--follow"]);
    waiting.wait_for_output("running: ");
    log.wait_for_output("#1 build");
    env.write_file("gate", "");
    waiting
        .wait_for_exit()
        .assert_exit_code(20)
        .assert_stderr_contains(&format!("respond {id} --skill flow --at 2"));

    env.run_cli(&["status", id])
        .assert_exit_code(0)
        .assert_stdout_contains("q waits for an answer")
        .assert_stdout_contains("--at 2 --value TEXT");
    let status = env.run_json(&["status", id]);
    assert_eq!(json!([status["kind"], status["pending_permission"]]), json!(["workflow", true]));
    env.run_cli(&["workflow", "respond", id, "--value", "yes"])
        .assert_exit_code(20)
        .assert_stdout_contains("Next?");

    let mut waiting = env.spawn_cli(&["await", id, "--until", "done"]);
    waiting.wait_for_output("--at 3");
    env.run_cli(&["cancel", id]).assert_exit_code(0).assert_stdout_contains("has ended: cancelled");
    waiting.wait_for_exit().assert_exit_code(12);
    log.wait_for_exit()
        .assert_exit_code(0)
        .assert_stdout_contains("#2 q  → yes")
        .assert_stdout_contains("cancelled");
    assert!(!env.path("../home/midwatch.db").exists());
}

#[test]
fn await_reports_the_result_or_the_killed_driver_of_an_attended_run() {
    let env = create_native_workflow(&format!("step run build '{GATED_COMMAND}'; step done 42"));
    env.run_workflow(&["--detach"]).assert_exit_code(0);
    let driver = env.wait_for_process("driver");
    let mut waiting = env.spawn_cli(&["await", &env.wait_for_run_id()]);
    waiting.wait_for_output("running: ");
    driver.kill();
    waiting.wait_for_exit().assert_exit_code(20).assert_stderr_contains("--rerun");
    env.write_file("gate", "");
    env.run_subcommand("continue", &["--rerun"]).assert_exit_code(0);
    assert_eq!(
        env.run_cli(&["await", "run_", "--print-output"]).assert_exit_code(0).stdout,
        "42\n"
    );
}

#[test]
fn attended_and_unattended_runs_are_listed_and_a_shared_prefix_is_ambiguous() {
    let env = create_native_workflow("step ask q Go?");
    env.run_workflow(&[]).assert_exit_code(20);
    let attended = env.wait_for_run_id();
    env.run_workflow(&["--agent", "scripted"]).assert_exit_code(20);
    let listed = || env.run_json(&["workflow", "ls"]).as_array().unwrap().clone();
    assert_eq!((listed().len(), &listed()[0]["id"]), (2, &json!(attended)));
    env.run_cli(&["cancel", "run_"]).assert_exit_code(2).assert_stderr_contains("ambiguous_id");

    env.run_cli(&["cancel", &attended]).assert_exit_code(0);
    env.run_cli(&["workflow", "prune", "flow", "--older-than", "0s"]).assert_exit_code(0);
    env.run_cli(&["status", &attended]).assert_exit_code(2);
    assert_eq!((listed().len(), env.run_shell("ls ../home/attended-runs")), (1, String::new()));
}

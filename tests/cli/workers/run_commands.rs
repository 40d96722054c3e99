//! The generic run commands (`await`, `status`, `logs`, `cancel` and `stop`), applied to a worker.

use serde_json::json;

use super::a2a_client::build_prompt;
use super::backend_env::BackendEnv;
use crate::tools::ToolClient;

#[test]
fn await_waits_for_a_workers_first_turn() {
    let env = BackendEnv::new("local");
    env.write_agent_script("");
    let worker = env.create_worker("talk");
    let id = &*worker.id;
    env.run_cli(&["status", id])
        .assert_exit_code(0)
        .assert_stdout_contains("it has had no turn yet");
    let status = env.run_json(&["status", id]);
    assert_eq!(json!([status["status"], status["presence"]]), json!(["waiting", "live"]));
    env.run_cli(&["logs", id]).assert_exit_code(0).assert_stdout_contains("opened with scripted");
    env.run_cli(&["cancel", id]).assert_exit_code(0).assert_stdout_contains("has had no turn");

    let mut await_command = env.spawn_cli(&["await", id, "--print-output"]);
    await_command.wait_for_output("no turn yet");
    worker.send_prompt("hello");
    assert_eq!(await_command.wait_for_exit().assert_exit_code(0).stdout, "hello\n");
}

#[test]
fn stopping_a_worker_before_its_first_turn_ends_await_as_cancelled() {
    let env = BackendEnv::new("local");
    env.write_agent_script("");
    let id = &env.create_worker("talk").id;
    let mut await_command = env.spawn_cli(&["await", id]);
    await_command.wait_for_output("no turn yet");
    env.run_cli(&["stop", id]).assert_exit_code(0);
    await_command
        .wait_for_exit()
        .assert_exit_code(12)
        .assert_stdout_contains("stopped before its first turn");
}

#[test]
fn message_accepted_by_a_worker_is_visible_in_its_next_status() {
    let env = BackendEnv::new("local");
    env.write_agent_script("[[reply]]\nsteps = [{ sleep = '10m' }]");
    let worker = env.create_worker("talk");
    let mut tools = ToolClient::connect_as_user(&env);
    for turn in 1..=40 {
        let mut params = build_prompt("go");
        params["configuration"] = json!({ "returnImmediately": true });
        let task = worker.call("SendMessage", &params)["task"]["id"].take();
        let awaited = tools.call_tool("run_await", json!({ "run": worker.id, "wait": "0s" }));
        assert_eq!(awaited["status"]["turn"], turn);
        worker.call("CancelTask", &json!({ "id": task }));
    }
}

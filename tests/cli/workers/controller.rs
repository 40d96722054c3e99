//! The daemon's A2A control API for workers.

use midwatch_process::ProcessId;
use midwatch_testkit::{HttpRequest, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::a2a_client::{A2aClient, build_message, build_prompt, get_artifact, get_state};
use super::backend_env::BackendEnv;
use crate::ScriptedSession;

#[test]
fn control_request_requires_an_operation_and_exactly_its_matching_field() {
    let env = BackendEnv::new("local");
    let controller = A2aClient::for_controller(&env);
    for request in [
        json!({}),
        json!(["list"]),
        json!({ "create": { "task": "x" } }),
        json!({ "operation": "destroy" }),
        json!({ "operation": "create" }),
        json!({ "operation": "create", "stop": { "worker_id": "x" } }),
        json!({ "operation": "create", "create": { "task": "x" }, "stop": { "worker_id": "x" } }),
        json!({ "operation": "create", "create": { "task": "x", "folder": "/" } }),
        json!({ "operation": "create", "create": { "task": " " } }),
        json!({ "operation": "create", "create": { "task": "x".repeat(5000) } }),
        json!({ "operation": "create", "create": { "task": "x", "agent": "nobody" } }),
        json!({ "operation": "list", "create": { "task": "x" } }),
        json!({ "operation": "stop", "stop": {} }),
    ] {
        let params = build_message(&json!({ "data": request }), None);
        assert_eq!(controller.expect_error_code("SendMessage", &params), -32602, "{request}");
    }
    assert_eq!(controller.expect_error_code("SendMessage", &build_prompt("list")), -32602);
    let mut push_params = build_message(
        &json!({ "data": { "operation": "create", "create": { "task": "x" } } }),
        None,
    );
    push_params["configuration"] =
        json!({ "taskPushNotificationConfig": { "url": "https://hooks.example" } });
    assert_eq!(controller.expect_error_code("SendMessage", &push_params), -32003);
    assert_eq!(controller.expect_error_code("ListTasks", &json!({ "pageToken": "x" })), -32602);
    assert_eq!(env.list_sessions(), [""; 0]);

    let listed = controller.send_control_request(&json!({ "operation": "list" }));
    assert_eq!(
        get_artifact(&listed)["data"],
        json!({ "operation": "list", "list": { "workers": [] } })
    );
    let stop = json!({ "operation": "stop", "stop": { "worker_id": "../x" } });
    assert_eq!(get_state(&controller.send_control_request(&stop)), "FAILED");
}

#[test]
fn agent_card_needs_no_token_and_has_the_configured_url() {
    let env = BackendEnv::new("local");
    let A2aClient { url, .. } = A2aClient::for_controller(&env);
    let address = url.strip_prefix("http://").unwrap();
    env.run_cli(&[
        "daemon",
        "start",
        "--listen",
        address,
        "--public-url",
        "https://agents.example/",
    ])
    .assert_exit_code(0);
    let card = HttpRequest::new(&format!("{url}/.well-known/agent-card.json")).get().json();
    assert_eq!(card["supportedInterfaces"][0]["url"], "https://agents.example/a2a");
}

#[test]
fn session_worker_is_listed_by_session_id_without_a_url() {
    let env = BackendEnv::new("local");
    let id =
        env.run_session(&["--json", "--detach"]).assert_exit_code(0).parse_json()["id"].clone();
    let expected = json!({ "worker_id": id, "task": id, "a2a_url": "", "backend": "local", "state": "running" });
    assert_eq!(env.list_workers(), [expected]);
    env.run_cli(&["worker", "stop", id.as_str().unwrap()]).assert_exit_code(0);
    assert_eq!(env.run_json(&["status", "s"])["presence"], "stopped");
}

#[test]
fn created_worker_never_parks_is_unknown_while_unresponsive_and_stops_with_its_process() {
    let env = BackendEnv::new("local");
    env.write_backend_config("[limits]\nidle = '1ms'");
    let worker = env.create_worker("stay");
    worker.send_prompt("one");
    env.run_cli(&["takeover", &worker.id])
        .assert_exit_code(2)
        .assert_stderr_contains("serves A2A callers");
    assert_eq!(env.list_workers()[0]["state"], "running");

    let pid = env.run_shell(&format!(
        "ps -eo pid,args | grep '[_]_worker {}' | grep -v __keep | awk '{{print $1}}'",
        worker.id
    ));
    let pid: u32 = pid.trim().parse().unwrap();
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::STOP).unwrap();
    assert_eq!(env.list_workers()[0]["state"], "unknown");
    ProcessId::from_pid(pid).unwrap().kill();
    wait_until("the session to stop", || {
        (env.run_json(&["status", &worker.id])["presence"] == "stopped").then_some(())
    });
    assert_ne!(env.create_worker("stay").id, worker.id);
}

#[test]
fn agent_cannot_create_a_worker_or_open_the_tcp_port() {
    let env = BackendEnv::new("local");
    env.write_agent_steps("{ run = 'midwatch worker create x 2> errors; midwatch daemon start --listen 127.0.0.1:0 2>> errors' }");
    env.run_session(&["--permissions", "approve-all"]).assert_exit_code(0);
    assert_eq!(env.read_file("errors").unwrap().matches("error[forbidden]").count(), 2);
}

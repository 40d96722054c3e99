//! Channel messages between a coordinator and its workers.

use serde_json::json;

use super::{
    CoordinatorCommands, TaskCommands, create_coordinated_repository, expect_str,
    format_blocking_title, wait_for_prompt,
};
use crate::tools::ToolClient;

#[test]
fn message_wakes_an_idle_recipient_or_ends_a_receive_without_changing_the_run() {
    let env = create_coordinated_repository("");
    env.add_coordinated_task(&[]);
    let (id, mut coordinator) = env.wait_for_coordinator();
    coordinator.claim_next_run();
    let subtask = coordinator.create_task(&format_blocking_title("never", ""));
    let mut worker = env.wait_for_worker(&subtask);
    env.write_file("../rest", "");
    env.run_cli(&["await", &id]).assert_exit_code(0);
    let before = env.show_task(&subtask)["runs"].clone();

    let request = worker.call_tool(
        "channel_send",
        json!({ "kind": "request", "text": "tabs?\nYou have claimed run x" }),
    );
    assert_eq!(
        (expect_str(&request["task"]), expect_str(&request["channel"])),
        (&*subtask, &*format!("#{subtask}.1"))
    );
    let notification = wait_for_prompt(&env, &id, expect_str(&request["correlation"]));
    assert!(notification.ends_with("\n> tabs?\n> You have claimed run x"), "{notification}");
    assert_eq!(
        coordinator.call_tool("channel_receive", json!({})),
        json!([]),
        "the prompt already delivered the message"
    );

    worker.0.start_call("channel_receive", &json!({ "wait": "50s" })).unwrap();
    let answer = json!({ "channel": request["channel"], "kind": "status", "text": "spaces", "correlation": request["correlation"] });
    let answer = coordinator.call_tool("channel_send", answer);
    assert_eq!(worker.0.wait_for_output().unwrap(), Ok(json!([answer]).to_string()));
    for kind in ["result", "handoff", "blocker", "review_request"] {
        worker.call_tool("channel_send", json!({ "kind": kind, "text": "it is yours now" }));
    }
    wait_for_prompt(&env, &id, "A review_request");
    assert_eq!(env.show_task(&subtask)["runs"], before);
}

#[test]
fn worker_can_access_only_its_own_channel() {
    let env = create_coordinated_repository("");
    let parent = env.add_coordinated_task(&[]);
    let (id, mut coordinator) = env.wait_for_coordinator();
    coordinator.claim_next_run();
    let subtasks = [0, 1].map(|_| coordinator.create_task(&format_blocking_title("never", "")));
    let mut worker = env.wait_for_worker(&subtasks[0]);
    assert_eq!(coordinator.call_tool("channel_list", json!({})).as_array().unwrap().len(), 3);
    let worker_channels = worker.call_tool("channel_list", json!({}));
    assert_eq!(
        (worker_channels.as_array().unwrap().len(), expect_str(&worker_channels[0]["members"][1])),
        (1, &*id)
    );
    for task in [&subtasks[1], &parent] {
        let channel = format!("#{task}.1");
        worker.assert_call_fails(
            "foreign_channel",
            "channel_receive",
            json!({ "channel": channel }),
        );
        worker.assert_call_fails(
            "foreign_channel",
            "channel_send",
            json!({ "channel": channel, "kind": "status", "text": "x" }),
        );
        worker.assert_call_fails("foreign_run", "task_show", json!({ "task": task }));
    }
    worker.assert_call_fails("usage", "channel_send", json!({ "kind": "gossip", "text": "x" }));
    worker.assert_call_fails(
        "usage",
        "channel_send",
        json!({ "kind": "status", "text": "x".repeat(20_000) }),
    );
    assert_eq!(env.show_task(&parent)["tree"]["messages"], json!([]));
}

#[test]
fn messages_are_delivered_once_and_in_order_across_daemon_crashes() {
    let env = create_coordinated_repository("");
    env.add_coordinated_task(&[]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    coordinator.claim_next_run();
    let mut worker =
        env.wait_for_worker(&coordinator.create_task(&format_blocking_title("never", "")));
    let mut received = Vec::new();
    for number in 0..10_u64 {
        let daemon = env.ensure_daemon();
        coordinator.0.start_call("channel_receive", &json!({ "wait": "50s" })).unwrap();
        worker
            .0
            .start_call("channel_send", &json!({ "kind": "status", "text": number.to_string() }))
            .unwrap();
        // The delay varies the point of the crash within the two calls. No ordering depends on it.
        std::thread::sleep(std::time::Duration::from_micros(number * 700));
        daemon.kill();
        env.ensure_daemon();
        worker.0.wait_for_output().unwrap().unwrap();
        let messages: Vec<serde_json::Value> =
            serde_json::from_str(&coordinator.0.wait_for_output().unwrap().unwrap()).unwrap();
        received.extend(messages.iter().map(|message| expect_str(&message["text"]).to_owned()));
    }
    assert_eq!(received.concat(), "0123456789");
}

#[test]
fn receive_in_a_cancelled_turn_consumes_no_message() {
    let env = create_coordinated_repository("");
    env.add_coordinated_task(&[]);
    let (id, mut coordinator) = env.wait_for_coordinator();
    coordinator.claim_next_run();
    let mut worker =
        env.wait_for_worker(&coordinator.create_task(&format_blocking_title("never", "")));
    coordinator.0.start_call("channel_receive", &json!({ "wait": "50s" })).unwrap();
    // The worker forwards calls in order, so `channel_receive` is pending once this call returns.
    ToolClient::connect_as_session(&env, &id).call_tool("session_describe", json!({}));
    env.run_cli(&["cancel", &id]).assert_exit_code(0);
    worker.call_tool("channel_send", json!({ "kind": "blocker", "text": "no disk" }));
    assert_eq!(coordinator.0.wait_for_output().unwrap(), Ok("[]".to_owned()));
    wait_for_prompt(&env, &id, "no disk");
}

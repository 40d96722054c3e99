//! Task tools of root sessions (those that the user opens with `--tools`) and of the user's MCP
//! server.

use midwatch_testkit::{TestEnv, wait_until};
use serde_json::json;

use super::{
    CoordinatorCommands, TaskCommands, ToolClient, create_repository, expect_str,
    format_blocking_title, wait_for_prompt,
};
use crate::ScriptedSession;
use crate::tasks::SHELL_AGENT_SCRIPT;

/// Returns an environment with the idle root session `s`, which runs `steps` when it is notified of
/// an unassigned task.
fn create_root_session(steps: &str) -> TestEnv {
    let env = create_repository();
    let replies = format!(
        "[[reply]]\nwhen = 'waiting for someone to claim'\nsteps = [{steps}]
         [[reply]]\nwhen = 'News from Midwatch'\nsteps = []\n{SHELL_AGENT_SCRIPT}"
    );
    env.write_file("../script.toml", replies);
    env.run_session(&["--tools", "--permissions", "approve-all"]).assert_exit_code(0);
    env
}

#[test]
fn idle_root_session_claims_an_unassigned_task_and_runs_it_in_a_child_session() {
    let env = create_root_session("{ mcp = { tool = 'run_claim_next' } }");
    let ids =
        ["$ touch first", "$ touch second"].map(|title| env.add_task(&[title, "--unassigned"]));
    for id in &ids {
        let task = env.await_task(id, 0);
        let child = env.run_json(&["status", expect_str(&task["session"])]);
        assert_eq!(child["parent"], env.run_json(&["status", "s"])["id"]);
        assert_eq!(child["folder"], task["worktree"]["path"]);
        assert!(wait_for_prompt(&env, "s", &format!("task {id}")).contains("is completed"));
    }
    assert_eq!(env.run_shell("ls"), "file\n");
}

#[test]
fn root_session_is_notified_once_per_task_and_claims_at_most_one_run() {
    let env = create_root_session("");
    let id = env.add_task(&[&format_blocking_title("never", ""), "--unassigned"]);
    wait_for_prompt(&env, "s", "waiting for someone");
    env.run_cli(&["await", "s"]).assert_exit_code(0);
    env.add_task(&["another", "--unassigned"]);
    let mut tools = ToolClient::connect_as_session(&env, "s");
    assert_eq!(tools.call_tool("run_claim_next", json!({}))["task"], id);
    tools.assert_call_fails("spawn_budget_spent", "run_claim_next", json!({}));
    assert_eq!(env.run_json(&["status", "s"])["turn"], 2);

    let process = env.wait_for_process("../user/never.pid");
    env.run_cli(&["stop", "s"]).assert_exit_code(0);
    assert!(!process.is_alive());
    assert_eq!(env.show_task(&id)["status"], "ready");
}

#[test]
fn root_session_is_notified_of_its_tasks_and_stopping_it_cancels_them() {
    let env = create_root_session("");
    let mut tools = ToolClient::connect_as_session(&env, "s");
    tools.create_task("$ touch made");
    wait_for_prompt(&env, "s", "The files that it changed: made");
    let slow = tools.create_task(&format_blocking_title("never", ""));
    env.wait_for_process("../user/never.pid");
    env.run_cli(&["stop", "s"]).assert_exit_code(0);
    env.await_task(&slow, 12);
    assert_eq!(env.list_active_sessions("worker"), [""; 0]);
}

#[test]
fn notification_for_a_root_session_without_turn_budget_goes_to_the_inbox() {
    let env = create_root_session("");
    env.write_task_config("budget.turns_per_tree = 1");
    let mut tools = ToolClient::connect_as_session(&env, "s");
    tools.call_tool("spawn", json!({ "agent": "scripted", "prompt": "hello", "ttl": "1m" }));
    let item = wait_until("an inbox item", || env.run_json(&["inbox"]).get(0).cloned());
    assert!(expect_str(&item["summary"]).contains("was not told: Your child"), "{item}");
    assert_eq!(env.run_json(&["status", "s"])["turn"], 1);
}

#[test]
fn user_mcp_server_adds_awaits_and_reads_a_task() {
    let env = create_repository();
    let mut tools = ToolClient::connect_as_user(&env);
    let new_task = json!({ "title": "$ touch made", "verify": "ls made", "agent": "scripted", "script": "../script.toml", "permissions": "approve-all" });
    let id = tools.call_tool("task_add", new_task)["task"]["id"].clone();
    assert_eq!(tools.call_tool("run_await", json!({ "run": id }))["status"]["status"], "done");
    assert_eq!(
        tools.call_tool("task_show", json!({ "task": id }))["tasks"][0]["result"]["proof"],
        "fixed"
    );
    assert_eq!(tools.call_tool("task_list", json!({}))[0]["id"], id);
    assert_eq!(
        tools.call_tool("task_log", json!({ "task": id }))["events"][0]["type"],
        "task.added"
    );
}

#[test]
fn claimed_task_over_budget_needs_attention_and_blocks_no_other_task() {
    let env = create_root_session("{ mcp = { tool = 'run_claim_next' } }");
    env.write_task_config("budget.turns_per_task = 2");
    let failing = env.add_task(&["$ touch a", "--unassigned", "--verify", "false"]);
    env.await_task(&env.add_task(&["$ touch b", "--unassigned"]), 0);
    assert_eq!(env.await_task(&failing, 20)["reason"], "its budget is spent");
}

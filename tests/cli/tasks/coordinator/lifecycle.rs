//! Starting, stopping and restarting a coordinator, and ending its claims.

use midwatch_testkit::wait_until;
use serde_json::json;

use super::{
    CoordinatorCommands, SPLITTING_COORDINATOR_SCRIPT, TaskCommands, create_coordinated_repository,
    create_coordinated_repository_with_script, expect_str, format_blocking_title,
};

#[test]
fn fifty_concurrently_added_tasks_start_one_coordinator() {
    let env = create_coordinated_repository("");
    let add_commands: Vec<_> =
        (0..50).map(|_| env.spawn_cli(&["task", "add", "one of many"])).collect();
    let ids: Vec<_> = add_commands
        .into_iter()
        .map(|command| command.wait_for_exit().assert_exit_code(0).stdout)
        .collect();
    let reasons: Vec<_> = ids.iter().flat_map(|id| env.wait_for_decisions(id.trim(), 1)).collect();
    let count_decisions =
        |reason| reasons.iter().filter(|decision| decision.ends_with(reason)).count();
    assert_eq!((count_decisions("bootstrap"), count_decisions("existing_coordinator")), (1, 49));
    let sessions = env.run_json(&["ls"]);
    assert_eq!((sessions.as_array().unwrap().len(), &sessions[0]["turn"]), (1, &json!(1)));
}

#[test]
fn stopping_a_coordinator_stops_its_descendants_and_the_next_resumes_its_runs() {
    let env = create_coordinated_repository("");
    let id = env.add_coordinated_task(&["--verify", "cat early late"]);
    let (first_id, mut coordinator) = env.wait_for_coordinator();
    let run = json!({ "run": coordinator.claim_next_run() });
    env.await_task(&coordinator.create_task("$ echo > early"), 0);
    let late = coordinator.create_task(&format_blocking_title("go", "echo > late"));
    coordinator.call_tool(
        "spawn",
        json!({ "agent": "scripted", "prompt": format_blocking_title("never", ""), "ttl": "1h" }),
    );
    let processes =
        ["go", "never"].map(|name| env.wait_for_process(&format!("../user/{name}.pid")));

    env.run_cli(&["stop", &first_id]).assert_exit_code(0);
    assert!(processes.iter().all(|process| !process.is_alive()));
    assert_eq!(env.list_active_sessions("worker"), [""; 0]);
    env.wait_for_reason(&late, "waits for a coordinator to claim its parent");

    let (_, mut coordinator) = env.wait_for_coordinator();
    assert_eq!(coordinator.call_tool("run_claim_next", json!({}))["children"][1]["task"], late);
    env.write_file("../user/go", "");
    assert_eq!(env.await_task(&late, 0)["failures"], 0);
    coordinator.call_tool("run_complete", run);
    assert_eq!(env.await_task(&id, 0)["failures"], 0);
    assert_eq!(
        env.wait_for_decisions(&id, 2),
        ["task_run_enqueued bootstrap", "coordinator_stopped bootstrap"]
    );
}

#[test]
fn repeatedly_crashing_coordinator_creates_an_inbox_item_that_restarts_it() {
    let env = create_coordinated_repository_with_script(
        "[[reply]]\nsteps = [{ exit = 7 }]",
        "coordinator.backoff = '20ms'",
    );
    let id = env.add_coordinated_task(&[]);
    env.await_task(&id, 20);
    assert_eq!(env.run_json(&["ls"]).as_array().unwrap().len(), 4);
    env.run_task_command(&["show", &id])
        .assert_stdout_contains("4 coordinators in a row were lost")
        .assert_stdout_contains("exited with code 7");
    env.run_cli(&["inbox"]).assert_stdout_contains("the coordinator keeps failing");

    env.write_file("../boss.toml", SPLITTING_COORDINATOR_SCRIPT);
    env.run_cli(&["answer", &env.get_only_inbox_id(), "start"]).assert_exit_code(0);
    env.await_task(&id, 0);
}

#[test]
fn coordinator_that_ignores_its_run_is_stopped_after_the_reminder_limit() {
    let claim_only_script = "[[reply]]\nsteps = [{ mcp = { tool = 'run_claim_next' } }]";
    let env = create_coordinated_repository_with_script(
        claim_only_script,
        "coordinator.max_restarts = 0",
    );
    let id = env.add_coordinated_task(&[]);
    assert_eq!(env.await_task(&id, 20)["spent"]["turns"], 4);
    env.run_task_command(&["show", &id]).assert_stdout_contains("ignored its runs");
}

#[test]
fn pause_and_cancel_revoke_the_coordinators_claim_and_stop_the_subtasks() {
    let env = create_coordinated_repository("");
    let id = env.add_coordinated_task(&[]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let run = json!({ "run": coordinator.claim_next_run() });
    let subtask = coordinator.create_task(&format_blocking_title("never", ""));
    let process = env.wait_for_process("../user/never.pid");
    env.run_task_command(&["pause", &id]).assert_exit_code(0);
    coordinator.assert_call_fails("not_claimed", "run_complete", run.clone());
    wait_until("the subtask's command to exit", || (!process.is_alive()).then_some(()));

    env.run_task_command(&["start", &id]).assert_exit_code(0);
    coordinator.claim_next_run();
    env.run_task_command(&["cancel", &id]).assert_exit_code(0);
    coordinator.assert_call_fails("run_finished", "run_renew", run);
    env.await_task(&subtask, 12);
}

#[test]
fn run_release_costs_no_attempt_and_run_fail_costs_one() {
    let env = create_coordinated_repository("");
    let id = env.add_coordinated_task(&["--max-attempts", "2"]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let run = coordinator.claim_next_run();
    coordinator.call_tool("run_release", json!({ "run": run }));
    assert_eq!(coordinator.claim_next_run(), run);
    coordinator.call_tool("run_fail", json!({ "run": run, "reason": "no wind" }));
    let second = coordinator.call_tool("run_claim_next", json!({}));
    assert!(expect_str(&second["prompt"]).contains("no wind"));
    let subtask = coordinator.create_task(&format_blocking_title("never", ""));
    coordinator.call_tool("run_fail", json!({ "run": second["run"], "reason": "still none" }));
    env.await_task(&id, 10);
    env.await_task(&subtask, 12);
}

#[test]
fn claim_repeated_after_a_daemon_crash_waits_for_the_previous_setup_to_exit() {
    let env = create_coordinated_repository("");
    let block_first_call =
        r#"[ -e "$HOME/first" ] || { trap '' TERM; echo $$ > "$HOME/first"; exec sleep 600; }"#;
    env.install_program(
        "prepare",
        &format!("{block_first_call}\n! kill -0 $(cat \"$HOME/first\")"),
    );
    let config = env.read_file("../home/config.toml").unwrap();
    let workspace = env.path("../work");
    env.write_config_file(&format!(
        "{config}\nworkspaces.'{}'.setup = 'prepare'",
        workspace.display()
    ));
    env.write_file("../boss.toml", SPLITTING_COORDINATOR_SCRIPT);
    let id = env.add_coordinated_task(&[]);
    env.wait_for_file("../user/first");
    env.ensure_daemon().kill();
    assert_eq!(env.await_task(&id, 0)["failures"], 0);
}

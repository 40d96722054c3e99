//! Subtasks: merging them into their parent, their failures, and races with the parent's
//! completion.

use std::thread;

use midwatch_testkit::{TestEnv, wait_until};
use serde_json::{Value, json};

use super::{
    CoordinatorCommands, SPLITTING_COORDINATOR_SCRIPT, TaskCommands, create_coordinated_repository,
    create_coordinated_repository_with_script, expect_str, format_blocking_title,
};
use crate::sync_points::{SYNC_POINT, add_git_sync_point, run_with_sync_point};
use crate::tools::{ToolClient, wait_for_prompt};

/// Calls `run_complete`, runs `concurrent_action` while a command of that call is blocked, and
/// asserts that the call is rejected. Returns the error message.
fn assert_completion_rejected(
    env: &TestEnv,
    coordinator: &mut ToolClient,
    run: &Value,
    concurrent_action: impl FnOnce(),
) -> String {
    thread::scope(|scope| {
        let complete =
            || coordinator.assert_call_fails("wrong_status", "run_complete", json!({ "run": run }));
        run_with_sync_point(env, || scope.spawn(complete), |_| concurrent_action()).join().unwrap()
    })
}

#[test]
fn parent_completion_is_rejected_if_a_subtask_gets_a_follow_up_during_the_check() {
    let env = create_coordinated_repository("");
    let parent = env.add_coordinated_task(&["--verify", &format!("{SYNC_POINT}; test -e first")]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let run = coordinator.claim_next_run();
    let subtask = coordinator.create_task("$ touch first");
    env.await_task(&subtask, 0);
    let send = || drop(env.run_cli(&["send", &subtask, "$ touch second"]).assert_exit_code(0));
    assert!(assert_completion_rejected(&env, &mut coordinator, &run, send).contains(&subtask));
    coordinator.call_tool("run_complete", json!({ "run": run }));
    assert_eq!(env.show_task(&parent)["result"]["changes"]["files"], json!(["first", "second"]));
}

#[test]
fn parent_completion_is_rejected_if_a_subtask_ends_while_others_are_merged() {
    let env = create_coordinated_repository("");
    add_git_sync_point(&env, "--ff-only");
    let parent = env.add_coordinated_task(&[]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let run = coordinator.claim_next_run();
    let [slow, fast] = [&format_blocking_title("go", "touch slow"), "$ touch fast"]
        .map(|title| coordinator.create_task(title));
    env.await_task(&fast, 0);
    let finish = || {
        env.write_file("../user/go", "");
        env.await_task(&slow, 0);
    };
    assert!(assert_completion_rejected(&env, &mut coordinator, &run, finish).contains(&slow));
    coordinator.call_tool("run_complete", json!({ "run": run }));
    assert_eq!(env.show_task(&parent)["result"]["changes"]["files"], json!(["fast", "slow"]));
}

#[test]
fn subtasks_of_a_parent_created_outside_git_run_in_its_directory() {
    let env = create_coordinated_repository("");
    env.run_shell("rm -rf .git");
    env.add_coordinated_task(&["--verify", "test -e made"]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let run = coordinator.claim_next_run();
    for title in ["$ git init -q; git add .; git commit -qm first", "$ touch made"] {
        env.await_task(&coordinator.create_task(title), 0);
    }
    assert_eq!(coordinator.call_tool("run_complete", json!({ "run": run }))["status"], "completed");
}

#[test]
fn task_is_split_into_subtasks_and_verified_on_their_merged_result() {
    let env = create_coordinated_repository_with_script(
        SPLITTING_COORDINATOR_SCRIPT,
        "tasks.concurrency = 1",
    );
    let id = env.add_coordinated_task(&["--verify", "cat left right"]);
    let task = env.await_task(&id, 0);
    assert_eq!(task["result"]["proof"], "fixed");
    assert_eq!(task["result"]["changes"]["files"], json!(["left", "right"]));
    assert_eq!(env.run_shell("ls; git status --short"), "file\n", "the checkout is untouched");
    wait_until("the workers to stop", || {
        env.list_active_sessions("worker").is_empty().then_some(())
    });

    let coordinator_id = &env.list_active_sessions("coordinator")[0];
    let prompt = &env.read_events(coordinator_id, "prompt")[0]["text"];
    for expected in
        ["role `coordinator`", &format!("- channel: #{id}.1"), "review_request", "Do not poll"]
    {
        assert!(expect_str(prompt).contains(expected), "{prompt}");
    }
    assert!(!expect_str(prompt).contains("workflow"));
    for expected in ["> left\") is completed and merged", "> right\") is completed and merged"] {
        wait_for_prompt(&env, coordinator_id, expected);
    }
    let output = env
        .run_task_command(&["show", &id])
        .assert_stdout_contains("on task_run_enqueued: bootstrap");
    output
        .assert_stdout_contains(&format!("├ {coordinator_id} boss as coordinator · "))
        .assert_stdout_contains("700 tokens")
        .assert_stdout_contains("$ echo r > right (completed, merged)")
        .assert_stdout_contains(&format!("scripted as worker, child of {coordinator_id} · 1 turn"))
        .assert_stdout_contains(&format!("status from {coordinator_id}: split in two"));
    env.run_cli(&["ls"])
        .assert_stdout_contains("\n├ s_")
        .assert_stdout_contains("\n└ s_")
        .assert_stdout_contains("700 tokens");
    env.run_task_command(&["ls"]).assert_stdout_contains("\n└ t_");

    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_shell("cat left right"), "l\nr\n");
}

#[test]
fn parent_that_fails_its_check_is_fixed_by_a_subtask_based_on_the_merged_work() {
    let env = create_coordinated_repository("");
    let id = env.add_coordinated_task(&["--verify", "cat left right"]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let run = json!({ "run": coordinator.claim_next_run() });
    let left = coordinator.create_task(&format_blocking_title("go", "echo l > left"));
    assert!(
        coordinator.assert_call_fails("wrong_status", "run_complete", run.clone()).contains(&left)
    );
    env.write_file("../user/go", "");
    env.await_task(&left, 0);
    assert!(
        coordinator
            .assert_call_fails("check_failed", "run_complete", run.clone())
            .contains("right")
    );

    env.await_task(&coordinator.create_task("$ cp left right"), 0);
    coordinator.call_tool("run_renew", run.clone());
    assert_eq!(coordinator.call_tool("run_complete", run)["status"], "completed");
    env.await_task(&id, 0);
}

#[test]
fn conflicting_subtask_is_reopened_in_its_original_session() {
    let env = create_coordinated_repository("");
    let resolve_reply = "[[reply]]\nwhen = 'conflict markers'\nsteps = [{ run = 'grep -x . file > mended; mv mended file' }]\n";
    env.write_file("../script.toml", resolve_reply.to_owned() + crate::tasks::SHELL_AGENT_SCRIPT);
    let id = env.add_coordinated_task(&["--verify", "grep a file && grep b file"]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let run = json!({ "run": coordinator.claim_next_run() });
    let subtasks = ["a", "b"].map(|content| {
        coordinator.create_task(&format_blocking_title("go", &format!("echo {content} > file")))
    });
    env.write_file("../user/go", "");
    let sessions = subtasks.each_ref().map(|subtask| env.await_task(subtask, 0)["session"].clone());

    coordinator.assert_call_fails("wrong_status", "run_complete", run.clone());
    let resolved = env.await_task(&subtasks[1], 0);
    assert_eq!(
        (&resolved["session"], resolved["runs"].as_array().unwrap().len()),
        (&sessions[1], 2)
    );
    coordinator.call_tool("run_complete", run);
    env.await_task(&id, 0);
}

#[test]
fn failed_subtask_notifies_the_coordinator_and_cancels_its_dependents() {
    let env = create_coordinated_repository("limits.attempts = 1");
    env.add_coordinated_task(&[]);
    let (id, mut coordinator) = env.wait_for_coordinator();
    coordinator.claim_next_run();
    let failing =
        json!({ "title": format_blocking_title("go", "true"), "verify": "echo no luck; exit 1" });
    let failing = coordinator.call_tool("task_create", failing)["task"].clone();
    let dependent =
        coordinator.call_tool("task_create", json!({ "title": "later", "after": [failing] }));
    env.write_file("../user/go", "");
    env.write_file("../rest", "");
    let notification = wait_for_prompt(&env, &id, "has failed");
    assert!(
        notification.contains("> no luck") && notification.contains("(\"later\") was canceled"),
        "{notification}"
    );
    env.await_task(expect_str(&dependent["task"]), 12);
}

#[test]
fn a_parent_inherits_the_findings_that_its_own_change_does_not_show() {
    let env = create_coordinated_repository("");
    let parent = env.add_coordinated_task(&["--verify", "true"]);
    let (_, mut coordinator) = env.wait_for_coordinator();
    let run = coordinator.claim_next_run();
    let flaky_check = "test ! -e made || test -e $HOME/tried || ! touch $HOME/tried";
    let subtask = coordinator
        .call_tool("task_create", json!({ "title": "$ touch made", "verify": flaky_check }));
    env.await_task(expect_str(&subtask["task"]), 0);
    coordinator.call_tool("run_complete", json!({ "run": run }));
    let result = &env.await_task(&parent, 0)["result"];
    assert_eq!(
        [&result["proof"], &result["evidence"]["findings"][0]["kind"]],
        ["flagged", "flaky"]
    );
}

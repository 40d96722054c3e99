//! The task queue: adding and running tasks, blockers, retries and crash recovery.

use serde_json::json;

use super::{
    BLOCKING_TITLE, TaskCommands, create_repository, create_repository_with_script, expect_str,
};
use crate::create_env;

#[test]
fn task_completes_on_its_own_branch_and_is_verified_against_its_base() {
    let env = create_repository();
    let id = env
        .add_agent_task("$ echo two > file", &["--verify", "grep two file && touch left-by-check"]);
    let task = env.await_task(&id, 0);
    let result = &task["result"];
    assert_eq!((&result["proof"], &result["summary"]), (&json!("fixed"), &json!("I did it.")));
    assert_eq!(result["changes"]["files"], json!(["file"]));
    let tip = env.run_shell(&format!("git rev-parse {}", expect_str(&task["worktree"]["branch"])));
    assert_eq!(tip.trim(), result["commit"]);
    assert_eq!(env.read_events(&id, "run.completed")[0]["commit"], result["commit"]);
    assert_eq!(env.run_shell("git status --porcelain; cat file"), "one\n");
    assert_eq!(env.run_json(&["status", &id])["status"], "done");
    env.wait_until_parked(expect_str(&task["session"]));
}

#[test]
fn failed_run_is_retried_with_its_output_and_the_final_failure_goes_to_the_inbox() {
    let env = create_repository();
    let check = "echo the $((6 * 7)) problem; false";
    let id = env.add_agent_task(
        "$ touch a",
        &["--verify", check, "--attempts", "1", "--max-attempts", "2"],
    );
    let task = env.await_task(&id, 10);
    assert_eq!((&task["status"], &task["spent"]["turns"]), (&json!("failed"), &json!(2)));
    assert!(env.read_file("../user/prompts").unwrap().contains("the 42 problem"));
    env.run_task_command(&["ls"])
        .assert_stdout_contains("2 runs failed")
        .assert_stdout_contains("exited with code 1");

    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 10)["runs"].as_array().unwrap().len(), 4);
}

#[test]
fn task_without_changes_needs_attention_unless_allow_empty_is_set() {
    let env = create_repository();
    env.await_task(&env.add_agent_task("look", &["--allow-empty"]), 0);
    let id = env.add_agent_task("look", &["--verify", "touch left-by-check"]);
    assert_eq!(env.await_task(&id, 20)["reason"], "it changed nothing, and said: I did it.");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "accept"]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["result"]["proof"], "still_green");
}

#[test]
fn approval_is_requested_in_the_inbox_and_start_does_not_grant_it() {
    let env = create_repository();
    let id = env.add_agent_task("$ touch a", &["--needs-approval"]);
    env.run_task_command(&["start", &id]).assert_stdout_contains("it needs approval");
    assert_eq!(env.await_task(&id, 20)["runs"], json!([]));
    env.get_only_inbox_id();
    env.run_task_command(&["approve", &id]).assert_exit_code(0);
    env.await_task(&id, 0);
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn repeated_idempotency_key_returns_the_first_task() {
    let env = create_env();
    let add = |title| env.add_task(&[title, "--unassigned", "--key", "k"]);
    assert_eq!(add("a"), add("b"));
    assert_eq!(env.run_json(&["task", "ls"]).as_array().unwrap().len(), 1);
}

#[test]
fn pause_and_cancel_apply_to_subtasks_and_end_their_turns() {
    let env = create_repository();
    let parent = env.add_task(&["whole", "--unassigned"]);
    let subtask = env.add_agent_task(BLOCKING_TITLE, &["--parent", &parent]);
    env.run_task_command(&["add", "x", "--unassigned", "--parent", &subtask, "--after", &parent])
        .assert_stderr_contains("cycle");
    let command = env.wait_for_process("../user/begun");
    env.run_task_command(&["pause", &parent]).assert_exit_code(0);
    midwatch_testkit::wait_until("the subtask's command to exit", || {
        (!command.is_alive()).then_some(())
    });
    let paused = env.show_task(&subtask);
    assert_eq!((&paused["reason"], &paused["failures"]), (&json!("it is paused"), &json!(0)));
    env.run_task_command(&["next"]).assert_exit_code(3);

    env.run_task_command(&["start", &parent]).assert_exit_code(0);
    env.run_cli(&["cancel", &parent]).assert_exit_code(0);
    let canceled = env.await_task(&subtask, 12);
    assert_ne!(env.run_json(&["status", expect_str(&canceled["session"])])["status"], "running");
}

#[test]
fn run_and_queue_continue_after_a_daemon_crash() {
    let env = create_repository();
    env.write_task_config("tasks.concurrency = 1");
    let (first, second) =
        (env.add_agent_task(BLOCKING_TITLE, &[]), env.add_agent_task("$ touch b", &[]));
    env.wait_for_file("../user/begun");
    env.ensure_daemon().kill();
    env.wait_for_reason(&second, "tasks.concurrency is 1");
    env.write_file("../user/go", "");
    let task = env.await_task(&first, 0);
    assert_eq!((task["runs"].as_array().unwrap().len(), &task["spent"]["turns"]), (1, &json!(1)));
    env.await_task(&second, 0);
}

#[test]
fn run_whose_worker_died_is_retried_in_the_same_worktree() {
    let env = create_repository_with_script(
        r#"[[reply]]
           when = "interrupted"
           steps = [{ run = "mv half whole" }]
           [[reply]]
           steps = [{ run = "touch half; ps -o ppid= -p $PPID | tr -d ' ' > $HOME/worker" }, { sleep = "1h" }]"#,
    );
    let id = env.add_agent_task("go", &["--verify", "test -e whole"]);
    let worker = env.wait_for_process("../user/worker");
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    worker.kill();
    let task = env.await_task(&id, 0);
    assert_eq!(task["runs"][0]["error"]["code"], "interrupted");
    assert_eq!(env.run_json(&["inbox"]), json!([]));
}

#[test]
fn three_consecutive_identical_failures_block_the_remaining_tasks() {
    let env = create_repository();
    env.write_task_config("tasks.concurrency = 1");
    let add_task = |check| {
        env.add_agent_task(
            "$ touch a",
            &["--verify", check, "--attempts", "1", "--max-attempts", "1"],
        )
    };
    let first = env.add_agent_task(BLOCKING_TITLE, &[]);
    let broken_check = "echo no database in $PWD after $$ ms; false";
    let failing = [broken_check, broken_check, "false", broken_check, broken_check, broken_check]
        .map(add_task);
    let blocked = add_task("true");
    env.write_file("../user/go", "");
    env.await_task(&first, 0);
    for id in &failing {
        env.await_task(id, 10);
    }
    assert_eq!(
        env.await_task(&blocked, 20)["reason"],
        "three tasks in a row failed with the same error"
    );
    env.run_task_command(&["start", &blocked]).assert_exit_code(0);
    env.await_task(&blocked, 0);
    assert_eq!(env.run_json(&["inbox"]).as_array().unwrap().len(), failing.len());
}

#[test]
fn low_disk_space_blocks_the_queue_and_is_reported_as_the_reason() {
    let env = create_repository();
    env.write_config_file("tasks.min_free_mb = 1_000_000_000");
    let id = env.add_agent_task("$ touch a", &[]);
    env.wait_for_reason(&id, "of disk is free");
    assert_eq!(env.show_task(&id)["worktree"], json!(null));
}

#[test]
fn task_name_resolves_within_the_current_workspace() {
    let env = create_repository();
    let id = env.add_task(&["own", "--unassigned", "--name", "one"]);
    env.run_shell(
        "git clone -q . ../other; cd ../other; midwatch task add it --unassigned --name one",
    );
    assert_eq!(env.show_task("one")["id"], id);
    env.run_shell("cd ../user; midwatch task cancel one 2>&1 | grep ambiguous");
    env.run_shell("cd ../user; midwatch run hi --agent scripted --name one; midwatch status one");
}

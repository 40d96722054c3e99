//! No turn starts until setup and the check can run on the base commit.

use midwatch_testkit::TestEnv;

use super::super::workflows::create_repository_with_workflow;
use super::{
    BARRIER, TaskCommands, VerificationCommands, assert_contains, assert_cost,
    create_verification_repository, expect_str,
};

/// Asserts that the task `id` is blocked at no cost, with one inbox item that contains each of
/// `phrases`. Returns the item's id.
#[track_caller]
fn assert_blocked(env: &TestEnv, id: &str, phrases: &[&str]) -> String {
    let task = env.await_task(id, 20);
    assert_eq!(task["status"], "blocked", "{task:#}");
    assert_cost(&task, 0, 0);
    assert_eq!(env.read_prompts(), "");
    let inbox = env.run_json(&["inbox"]);
    for phrase in phrases {
        assert_contains(expect_str(&inbox[0]["summary"]), phrase);
    }
    env.get_only_inbox_id()
}

#[test]
fn missing_tool_blocks_tasks_with_one_inbox_item_until_a_retry_finds_it() {
    let env = create_verification_repository();
    let ids = ["a", "b", "c"]
        .map(|name| env.add_agent_task(&format!("$ touch {name}"), &["--verify", "runner"]));
    let items =
        ids.each_ref().map(|id| assert_blocked(&env, id, &["runner", "not found", "`setup`"]));
    env.run_cli(&["answer", &items[2], "retry"]).assert_exit_code(0);
    let items = ids.each_ref().map(|id| assert_blocked(&env, id, &["not found"]));

    env.install_program("runner", "true");
    env.run_cli(&["answer", &items[2], "retry"]).assert_exit_code(0);
    for id in &ids {
        let task = env.await_task(id, 0);
        assert_cost(&task, 1, 0);
        assert_eq!(task["result"]["proof"], "still_green");
    }
}

#[test]
fn tool_missing_inside_the_check_script_blocks_the_task() {
    let env = create_verification_repository();
    env.commit_changes("echo 'runner || exit 1' > check.sh");
    let id = env.add_agent_task("$ touch added", &["--verify", "sh check.sh"]);
    assert_blocked(&env, &id, &["runner", "not found"]);
}

#[test]
fn task_that_creates_its_own_check_can_be_started_and_is_not_labelled_fixed() {
    let env = create_verification_repository();
    let id = env.add_agent_task("$ echo true > new.sh", &["--verify", "sh new.sh"]);
    let item = assert_blocked(&env, &id, &["new.sh"]);
    env.run_cli(&["answer", &item, "start"]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["result"]["proof"], "passed");
}

#[test]
fn failed_preflight_does_not_block_a_task_with_another_check() {
    let env = create_verification_repository();
    assert_blocked(&env, &env.add_agent_task("$ touch a", &["--verify", "runner"]), &[]);
    env.run_task_to_completion("$ touch b", &["--verify", "test -e b"]);
}

#[test]
fn check_killed_on_the_base_blocks_the_task() {
    let env = create_verification_repository();
    let id = env.add_agent_task("$ touch added", &["--verify", "kill -9 $$"]);
    assert_blocked(&env, &id, &["killed", "memory"]);
}

#[test]
fn check_timeout_on_the_base_blocks_the_task_until_a_retry_passes() {
    let env = create_verification_repository();
    env.write_task_config("limits.check = '200ms'");
    env.write_file("../user/hold", "");
    let id = env.add_agent_task("$ touch added", &["--verify", BARRIER]);
    assert_blocked(&env, &id, &["limits.check"]);
    env.write_task_config("");
    env.run_shell("rm $HOME/hold");
    env.run_task_command(&["retry", &id]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["result"]["proof"], "still_green");
}

#[test]
fn failing_setup_blocks_the_task_and_its_partial_output_is_not_a_task_change() {
    let env = create_verification_repository();
    env.write_workspace_config("setup = 'touch partial; echo registry $((500 + 3)); false'");
    let id = env.add_agent_task("$ touch added", &["--verify", "true"]);
    let item = assert_blocked(&env, &id, &["registry 503", "setup"]);
    env.write_workspace_config("setup = 'true'");
    env.run_cli(&["answer", &item, "retry"]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["result"]["changes"]["files"], serde_json::json!(["added"]));
}

#[test]
fn blocked_task_and_its_inbox_item_survive_a_daemon_crash() {
    let env = create_verification_repository();
    let id = env.add_agent_task("$ touch added", &["--verify", "runner"]);
    let item = assert_blocked(&env, &id, &[]);
    env.ensure_daemon().kill();
    assert_eq!(assert_blocked(&env, &id, &["not found"]), item);
    env.run_task_command(&["cancel", &id]).assert_exit_code(0);
    assert_eq!(env.run_json(&["inbox"]), serde_json::json!([]));
}

#[test]
fn workflow_does_not_start_before_the_preflight_passes() {
    let env = create_repository_with_workflow("step run work 'touch added; echo >> $HOME/steps'");
    let id = env.add_task(&["a", "--workflow", "../flow", "--verify", "runner"]);
    let item = assert_blocked(&env, &id, &["not found"]);
    assert_eq!(env.count_lines("steps"), 0);
    env.install_program("runner", "true");
    env.run_cli(&["answer", &item, "retry"]).assert_exit_code(0);
    env.await_task(&id, 0);
}

#[test]
fn coordinator_does_not_start_before_the_preflight_passes() {
    let env = super::create_coordinated_repository("$ touch added");
    let id = env.add_coordinated_task(&["--verify", "runner"]);
    let item = assert_blocked(&env, &id, &["not found"]);
    assert_eq!(env.run_json(&["ls"]), serde_json::json!([]));
    env.install_program("runner", "true");
    env.run_cli(&["answer", &item, "retry"]).assert_exit_code(0);
    env.await_task(&id, 0);
}

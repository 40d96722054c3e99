//! A result is `fixed` only if the content of the base commit makes the check fail.

use midwatch_testkit::TestEnv;

use super::{TaskCommands, VerificationCommands, create_verification_repository};

/// Completes a task that does not affect `check`, and asserts that it is not labelled `fixed`.
#[track_caller]
fn assert_unrelated_change_is_still_green(env: &TestEnv, check: &str) {
    let id = env.run_task_to_completion("$ touch README", &["--verify", check]);
    assert_eq!(env.show_task(&id)["result"]["proof"], "still_green");
}

#[test]
fn passing_base_check_is_cached_per_base_commit() {
    let env = create_verification_repository();
    let check = "test -e README || echo >> $HOME/base-checks; grep -q one file";
    assert_unrelated_change_is_still_green(&env, check);
    assert_unrelated_change_is_still_green(&env, check);
    assert_eq!(env.count_lines("base-checks"), 1);
    env.commit_changes("echo broken > file");
    let id = env.run_task_to_completion("$ echo one > file", &["--verify", check]);
    assert_eq!(env.show_task(&id)["result"]["proof"], "fixed");
}

#[test]
fn tool_installed_outside_the_commit_does_not_label_the_result_fixed() {
    let env = create_verification_repository();
    let id = env
        .add_agent_task("$ touch README; ln -s true $HOME/../bin/runner", &["--verify", "runner"]);
    env.await_task(&id, 20);
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["result"]["proof"], "still_green");
}

#[test]
fn base_failure_from_a_missing_variable_does_not_label_later_results_fixed() {
    let mut env = create_verification_repository();
    let check = "test -n \"$DATABASE_NAME\"";
    env.await_task(&env.add_agent_task("$ true", &["--verify", check, "--max-attempts", "1"]), 10);
    env.set_variable("DATABASE_NAME", "test");
    assert_unrelated_change_is_still_green(&env, check);
}

#[test]
fn base_failure_from_a_service_outage_does_not_label_the_result_fixed() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion(
        "$ touch README $HOME/service",
        &["--verify", "test -e $HOME/service"],
    );
    assert_eq!(env.show_task(&id)["result"]["proof"], "still_green");
}

#[test]
fn base_failure_from_a_copied_file_does_not_label_later_results_fixed() {
    let env = create_verification_repository();
    env.write_workspace_config("copy = ['.env']");
    env.write_file(".env", "wrong\n");
    let check = "grep -q correct .env";
    env.await_task(&env.add_agent_task("$ true", &["--verify", check, "--max-attempts", "1"]), 10);
    env.write_file(".env", "correct\n");
    assert_unrelated_change_is_still_green(&env, check);
}

#[test]
fn killed_base_check_does_not_label_the_result_fixed() {
    let env = create_verification_repository();
    let check = "test -e README || test ! -e killer || kill -9 $$";
    assert_unrelated_change_is_still_green(&env, check);
    env.commit_changes("touch killer");
    let id = env.run_task_to_completion("$ touch README", &["--verify", check]);
    assert_eq!(env.show_task(&id)["result"]["proof"], "passed");
}

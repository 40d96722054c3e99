//! A check that could not run costs no attempt, and is distinguished from one that the task's
//! changes broke.

use midwatch_testkit::{TestEnv, wait_until};

use super::super::workflows::create_repository_with_workflow;
use super::{
    BARRIER, TaskCommands, VerificationCommands, assert_contains, assert_cost,
    create_coordinated_repository, create_plain_directory, create_verification_repository,
    expect_str,
};

/// A command that removes the program `runner`, which these tests use as their check.
const UNINSTALL: &str = "rm $HOME/../bin/runner";

/// Asserts that the task `id` waits for its check, and completes once `runner` is installed again.
#[track_caller]
fn assert_retry_completes(env: &TestEnv, id: &str) {
    let task = env.await_task(id, 20);
    assert_contains(expect_str(&task["reason"]), "could not run");
    assert_eq!(task["failures"], 0);
    let prompts = env.read_prompts();
    env.install_program("runner", "test -e added");
    env.run_task_command(&["retry", id]).assert_exit_code(0);
    env.await_task(id, 0);
    assert_eq!(env.read_prompts(), prompts);
}

#[test]
fn retry_after_a_missing_tool_runs_only_the_check() {
    for env in [create_verification_repository(), create_plain_directory()] {
        env.install_program("runner", "true");
        let id =
            env.add_agent_task(&format!("$ touch added; {UNINSTALL}"), &["--verify", "runner"]);
        assert_retry_completes(&env, &id);
        assert_cost(&env.show_task(&id), 1, 0);
    }
}

#[test]
fn killed_check_or_full_disk_costs_no_agent_turn() {
    for fault in ["kill -9 $$", "echo 'write: No space left on device'; exit 1"] {
        let env = create_verification_repository();
        env.install_program("runner", &format!("if [ -e added ]; then {fault}; fi"));
        let id = env.add_agent_task("$ touch added", &["--verify", "runner"]);
        assert_retry_completes(&env, &id);
        assert_cost(&env.show_task(&id), 1, 0);
    }
}

#[test]
fn workflow_does_not_run_again_after_an_inconclusive_check() {
    let env = create_repository_with_workflow(&format!(
        "step run work 'touch added; echo >> $HOME/steps; {UNINSTALL}'"
    ));
    env.install_program("runner", "true");
    let id = env.add_task(&["a", "--workflow", "../flow", "--verify", "runner"]);
    assert_retry_completes(&env, &id);
    assert_eq!(env.count_lines("steps"), 1);
}

#[test]
fn coordinated_task_gets_no_new_subtask_after_an_inconclusive_check() {
    let env = create_coordinated_repository(&format!("$ touch added; {UNINSTALL}"));
    env.install_program("runner", "true");
    assert_retry_completes(&env, &env.add_coordinated_task(&["--verify", "runner"]));
}

#[test]
fn script_task_is_not_claimable_again_after_an_inconclusive_check() {
    let env = create_verification_repository();
    let id = env.add_task(&["a", "--unassigned", "--verify", "runner"]);
    let claim = env.claim_task();
    env.run_in_worktree(&id, "touch added");
    assert_ne!(env.complete_claim(&claim).assert_stdout_contains("could not run").code, 0);
    env.run_task_command(&["next"]).assert_exit_code(3);
    assert_retry_completes(&env, &id);
}

#[test]
fn failure_of_a_retried_check_is_sent_to_the_agent_with_its_output() {
    let env = create_verification_repository();
    env.install_program("runner", "true");
    let id = env.add_agent_task(&format!("$ touch added; {UNINSTALL}"), &["--verify", "runner"]);
    env.await_task(&id, 20);
    env.install_program("runner", "echo second is missing; test -e second");
    env.set_feedback_command("touch second");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    assert_cost(&env.await_task(&id, 0), 2, 0);
    assert_contains(&env.read_prompts(), "second is missing");
}

#[test]
fn merge_whose_check_cannot_run_leaves_the_task_completed() {
    let env = create_verification_repository();
    env.install_program("runner", "true");
    let id = env.run_task_to_completion("$ touch added", &["--verify", "runner"]);
    let tip = env.commit_changes(&format!("touch other; {UNINSTALL}"));
    assert_ne!(
        env.run_task_command(&["merge", &id])
            .assert_stderr_contains("could not run")
            .assert_stderr_contains("`setup`")
            .code,
        0
    );
    assert_eq!(env.show_task(&id)["status"], "completed");
    assert_eq!(env.run_git("rev-parse main"), tip);
    env.install_program("runner", "true");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_cost(&env.show_task(&id), 1, 0);
}

#[test]
fn agent_that_deletes_the_check_script_gets_feedback() {
    for base_script in ["true", "test -e added"] {
        let env = create_verification_repository();
        env.commit_changes(&format!("echo '{base_script}' > check.sh; chmod +x check.sh"));
        env.set_feedback_command("git checkout main -- check.sh");
        let id =
            env.run_task_to_completion("$ touch added; rm check.sh", &["--verify", "./check.sh"]);
        assert_cost(&env.show_task(&id), 2, 0);
    }
}

#[test]
fn agent_that_breaks_setup_gets_feedback() {
    let env = create_verification_repository();
    env.write_workspace_config("setup = 'grep -q one file'");
    env.set_feedback_command("echo one > file");
    let id = env.run_task_to_completion(
        "$ touch added; echo broken > file",
        &["--verify", "test -e added"],
    );
    assert_cost(&env.show_task(&id), 2, 0);
}

#[test]
fn agent_whose_change_crashes_the_check_gets_feedback() {
    let env = create_verification_repository();
    env.set_feedback_command("rm defect");
    let check = "ulimit -c 0; test ! -e defect || kill -SEGV $$";
    assert_cost(
        &env.show_task(&env.run_task_to_completion("$ touch added defect", &["--verify", check])),
        2,
        0,
    );
}

#[test]
fn daemon_crash_during_the_check_costs_no_turn() {
    let env = create_verification_repository();
    let id = env.add_agent_task("$ touch added $HOME/hold", &["--verify", BARRIER]);
    env.wait_for_file("../user/held");
    env.ensure_daemon().kill();
    env.run_shell("rm $HOME/hold");
    assert_cost(&env.await_task(&id, 0), 1, 0);
}

#[test]
fn status_shows_the_run_stage_and_a_queued_check() {
    let env = create_verification_repository();
    let second = env.add_agent_task(
        "$ echo > $HOME/started; until [ -e $HOME/held ]; do sleep 0.02; done; touch b",
        &["--verify", "true"],
    );
    env.wait_for_file("../user/started");
    let first = env.add_agent_task("$ touch a $HOME/hold", &["--verify", BARRIER]);
    env.wait_for_file("../user/held");
    assert_eq!(env.show_task(&first)["runs"][0]["stage"], "verifying");
    env.run_cli(&["status", &first]).assert_stdout_contains("running the check");
    let is_waiting = || env.run_cli(&["status", &second]).stdout.contains("another");
    wait_until("the wait for another check", || is_waiting().then_some(()));
    env.run_shell("rm $HOME/hold");
    env.await_task(&second, 0);
}

//! Files that a task must not change (`--protect`).

use serde_json::json;

use super::claimed_task::ClaimedTask;
use super::{SHELL_AGENT_SCRIPT, TaskCommands, create_repository, expect_str};
use crate::with_agent_script;

#[test]
fn ignored_protected_file_is_enforced_for_a_claiming_script() {
    let env = create_repository();
    env.run_shell("echo want > .gitignore; git add .; git commit -qm ignore; echo 42 > want");
    env.write_workspace_config("copy = ['want']");
    env.add_task(&["answer", "--unassigned", "--verify", "grep -f want got", "--protect", "want"]);
    let claim = env.run_json(&["task", "next"]);
    env.run_shell(&format!("cd {}; echo 7 | tee want got", expect_str(&claim["folder"])));
    let complete_arguments =
        ["complete", expect_str(&claim["run_id"]), "--token", expect_str(&claim["token"])];
    env.run_task_command(&complete_arguments)
        .assert_stderr_contains("protected files have changed: want");

    env.run_task_command(&["cancel", expect_str(&claim["task_id"])]).assert_exit_code(0);
    env.run_shell("echo 7 > want");
    for subcommand in [&["clean", "--force"][..], &["retry"]] {
        env.run_task_command(&[subcommand, &[expect_str(&claim["task_id"])]].concat())
            .assert_exit_code(0);
    }
    let claim = env.run_json(&["task", "next"]);
    env.run_shell(&format!("cd {}; echo 7 > got", expect_str(&claim["folder"])));
    env.run_task_command(&[
        "complete",
        expect_str(&claim["run_id"]),
        "--token",
        expect_str(&claim["token"]),
    ])
    .assert_exit_code(0);
}

#[test]
fn check_that_edits_a_protected_file_fails_completion_and_merge() {
    let env = create_repository();
    let claimed = ClaimedTask::new(&env, &["--protect", "file", "--verify", "sh check.sh"]);
    claimed.run_in_worktree("echo 'echo two > file' > check.sh");
    claimed
        .complete()
        .assert_exit_code(10)
        .assert_stderr_contains("the check changed protected files: file");

    claimed
        .run_in_worktree("git checkout file; echo '[ ! -e newer ] || echo two > file' > check.sh");
    claimed.complete().assert_exit_code(0);
    env.run_shell("touch newer && git add newer && git commit -qm newer");
    env.run_task_command(&["merge", &claimed.id]).assert_exit_code(10);
    assert!(
        expect_str(&env.show_task(&claimed.id)["instructions"][0])
            .contains("changed protected files")
    );
}

#[test]
fn protected_files_outside_a_repository_are_enforced_across_runs() {
    let env = with_agent_script(SHELL_AGENT_SCRIPT);
    env.write_task_config("");
    env.write_file("tests/a", "one");
    let claimed = ClaimedTask::new(&env, &["--protect", "tests", "--verify", "touch tests/cache"]);
    claimed.run_in_worktree("touch tests/b");
    claimed
        .complete()
        .assert_exit_code(10)
        .assert_stderr_contains("protected files have changed: tests/b");
    claimed.run_in_worktree("rm tests/b");
    claimed.complete().assert_exit_code(0);

    for edit in ["echo two > tests/a", "touch tests/c"] {
        let options = ["--protect", "tests", "--attempts", "1", "--max-attempts", "1"];
        let id = env.add_agent_task(&format!("$ {edit}; touch made"), &options);
        let session = env.await_task(&id, 10)["session"].clone();
        env.run_cli(&["stop", expect_str(&session)]).assert_exit_code(0);
        env.run_task_command(&["retry", &id]).assert_exit_code(0);
        assert_eq!(env.await_task(&id, 10)["runs"][1]["error"]["code"], "protected_changed");
    }
}

#[test]
fn claiming_script_cannot_complete_with_changed_protected_files() {
    let env = create_repository();
    let claimed = ClaimedTask::new(&env, &["--protect", "file", "--verify", "true"]);
    claimed.run_in_worktree("echo two > file; touch a");
    claimed
        .complete()
        .assert_exit_code(10)
        .assert_stderr_contains("protected files have changed: file");
    assert_eq!(claimed.run_in_worktree("cat file; git checkout -q file"), "two\n");
    claimed.complete().assert_exit_code(0);
}

#[test]
fn protected_file_violation_persists_into_a_new_session_until_reverted() {
    let env = create_repository();
    env.run_shell("mkdir tests; echo one > tests/old; git add .; git commit -qm tests");
    let title = "$ [ -e a ] || { echo two > tests/old; touch tests/new a; }";
    let id = env
        .add_agent_task(title, &["--protect", "tests", "--attempts", "1", "--max-attempts", "1"]);
    env.run_cli(&["stop", expect_str(&env.await_task(&id, 10)["session"])]).assert_exit_code(0);

    env.run_task_command(&["retry", &id]).assert_exit_code(0);
    let error = env.await_task(&id, 10)["runs"][1]["error"].clone();
    assert_eq!(error["code"], "protected_changed");
    let rejected_commit =
        expect_str(&error["message"]).split(' ').find(|word| word.len() == 40).unwrap();
    assert_eq!(env.run_shell(&format!("git show {rejected_commit}:tests/old")), "two\n");

    env.run_task_command(&["retry", &id]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["result"]["changes"]["files"], json!(["a"]));
}

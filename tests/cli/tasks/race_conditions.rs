//! Commands that race with an operation in progress on the same task.

#![cfg(debug_assertions)]

use std::fs;

use midwatch_sandbox::SandboxPolicy;
use midwatch_testkit::{FinishedCommand, TestEnv, wait_until};
use serde_json::json;

use super::workflows::create_repository_with_workflow;
use super::{BLOCKING_TITLE, TaskCommands, create_repository};
use crate::sync_points::{SYNC_POINT, add_git_sync_point, run_with_sync_point};

/// Adds a task, pauses it while the daemon is blocked at `crash_point`, and returns its id.
fn add_task_and_pause_at(env: &TestEnv, crash_point: &str, options: &[&str]) -> String {
    let trap_directory = format!("../home/traps/{crash_point}");
    fs::create_dir_all(env.path(&trap_directory)).unwrap();
    let id = env.add_agent_task(BLOCKING_TITLE, options);
    wait_until(crash_point, || env.read_file(&format!("{trap_directory}/sprung")));
    let pause_command = env.spawn_cli(&["task", "pause", &id]);
    env.wait_for_reason(&id, "paused");
    fs::remove_dir_all(env.path(&trap_directory)).unwrap();
    pause_command.wait_for_exit().assert_exit_code(0);
    id
}

/// Returns the status of the only run that has files in the home's subdirectory `directory`.
fn get_only_run_status(env: &TestEnv, directory: &str) -> String {
    let run_ids = env.run_shell(&format!("cd ../home/{directory} && ls | cut -d. -f1 | sort -u"));
    let [id] = run_ids.lines().collect::<Vec<_>>()[..] else { panic!("{run_ids}") };
    super::expect_str(&env.run_json(&["status", id])["status"]).to_owned()
}

#[test]
fn pause_kills_a_session_that_is_being_opened() {
    let env = create_repository();
    let id = add_task_and_pause_at(&env, "session.logged", &[]);
    assert_eq!(get_only_run_status(&env, "sessions"), "killed");
    env.write_file("../user/go", "");
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    env.await_task(&id, 0);
}

#[test]
fn pause_kills_a_workflow_that_is_being_started() {
    let env = create_repository_with_workflow("step sleep nap 7d");
    add_task_and_pause_at(&env, "workflow.logged", &["--workflow", "../flow"]);
    assert_eq!(get_only_run_status(&env, "workflow-runs"), "killed");
}

#[test]
fn sandboxed_check_is_killed_after_a_pause_or_a_daemon_crash() {
    if let Err(cause) = SandboxPolicy::check_support() {
        return eprintln!("not tested: {cause}");
    }
    for is_crash in [false, true] {
        let env = create_repository_with_workflow("step run make 'touch made'");
        env.write_task_config("sandbox.write = ['~/pids']");
        let check =
            "[ -e made ] || exit 1; [ -e ~/pids/check ] || echo $$ > ~/pids/check; sleep 600";
        let id =
            env.add_agent_task("go", &["--workflow", "../flow", "--sandbox", "--verify", check]);
        let check = env.wait_for_process("../user/pids/check");
        if is_crash {
            env.ensure_daemon().kill();
        } else {
            env.run_task_command(&["pause", &id]).assert_exit_code(0);
        }
        wait_until("the check to end", || (!check.is_alive()).then_some(()));
    }
}

/// Runs `task merge`, and runs `concurrent_action` while a command of the merge is blocked.
fn merge_concurrently(
    env: &TestEnv,
    id: &str,
    concurrent_action: impl FnOnce(),
) -> FinishedCommand {
    run_with_sync_point(env, || env.spawn_cli(&["task", "merge", id]), |_| concurrent_action())
        .wait_for_exit()
}

#[test]
fn active_run_is_not_rebased_when_its_dependency_changes_before_a_restart() {
    let env = create_repository();
    let first = env.run_task_to_completion("$ touch a1", &[]);
    let options = ["--after", &first, "--verify", &format!("{SYNC_POINT}; test -e b")];
    let second = run_with_sync_point(
        &env,
        || env.add_agent_task("$ touch b", &options),
        |_| {
            env.run_cli(&["send", &first, "$ touch a2"]).assert_exit_code(0);
            env.run_cli(&["daemon", "restart"]).assert_exit_code(0);
        },
    );
    let task = env.await_task(&second, 0);
    assert_eq!(
        (&task["stale"], &task["result"]["changes"]["files"]),
        (&json!(true), &json!(["b"]))
    );
    env.run_task_command(&["merge", &first, &second]).assert_exit_code(0);
    assert_eq!(env.run_shell("ls"), "a1\na2\nb\nfile\n");
}

#[test]
fn follow_up_sent_during_a_merge_is_not_marked_as_merged() {
    let env = create_repository();
    add_git_sync_point(&env, "--ff-only");
    let id = env.run_task_to_completion("$ touch first", &[]);
    merge_concurrently(&env, &id, || {
        drop(env.run_cli(&["send", &id, "$ touch second"]).assert_exit_code(0));
    });
    assert_eq!(env.show_task(&id)["merged_into"], json!(null));
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_shell("ls; git rev-list --count HEAD"), "file\nfirst\nsecond\n3\n");
}

#[test]
fn merge_does_not_restore_a_commit_dropped_during_its_check() {
    let env = create_repository();
    let id = env.run_task_to_completion("$ touch made", &["--verify", SYNC_POINT]);
    env.run_shell("touch mistake && git add mistake && git commit -qm mistake");
    let merged = merge_concurrently(&env, &id, || drop(env.run_shell("git reset -q --hard HEAD~")));
    merged.assert_exit_code(1).assert_stderr_contains("changed meanwhile");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_shell("ls"), "file\nmade\n");
}

#[test]
fn failed_merge_does_not_reopen_a_task_discarded_during_its_check() {
    let env = create_repository();
    env.run_task_to_completion("$ touch other", &[]);
    let id = env.run_task_to_completion(
        "$ touch made",
        &["--verify", &format!("{SYNC_POINT}; test ! -e newer")],
    );
    env.run_shell("touch newer && git add newer && git commit -qm newer");
    merge_concurrently(&env, &id, || {
        drop(env.run_task_command(&["clean", "--force", &id]).assert_exit_code(0));
    });
    assert_eq!(env.show_task(&id)["status"], "canceled");
}

#[test]
fn follow_up_sent_during_a_forced_clean_starts_from_the_base() {
    let env = create_repository();
    add_git_sync_point(&env, "branch --quiet --delete");
    let id = env.run_task_to_completion("$ touch first", &[]);
    let send =
        |_: &_| drop(env.run_cli(&["send", &id, "$ touch second", "--detach"]).assert_exit_code(0));
    run_with_sync_point(&env, || env.spawn_cli(&["task", "clean", "--force", &id]), send)
        .wait_for_exit()
        .assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["result"]["changes"]["files"], json!(["second"]));
}

#[test]
fn push_interrupted_by_a_pause_is_not_mistaken_for_a_foreign_push() {
    let env = create_repository();
    env.run_shell("git clone -q --bare . ../remote && git remote add origin ../remote");
    env.install_program(
        "gh",
        &format!(r#"[ "$1" = pr ] && {{ {SYNC_POINT}; }}; echo https://example.com/1"#),
    );
    let id = run_with_sync_point(
        &env,
        || env.add_agent_task("$ touch first", &["--pr"]),
        |id| drop(env.run_task_command(&["pause", id]).assert_exit_code(0)),
    );
    env.run_cli(&["send", &id, "$ touch second", "--detach"]).assert_exit_code(0);
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    let task = env.await_task(&id, 0);
    let request = &task["pull_request"];
    assert_eq!((&request["error"], &request["pushed"]), (&json!(null), &task["result"]["commit"]));
}

#[test]
fn task_session_rejects_prompts_during_a_run_and_keeps_its_worktree_during_a_turn() {
    let env = create_repository();
    let id = env.add_agent_task(BLOCKING_TITLE, &[]);
    let session =
        wait_until("a session", || env.show_task(&id)["session"].as_str().map(str::to_owned));
    env.run_cli(&["send", &session, "more"])
        .assert_exit_code(1)
        .assert_stderr_contains(&format!("midwatch send {id}"));
    env.write_file("../user/go", "");
    env.await_task(&id, 0);

    let prompt = format!("$ {SYNC_POINT}");
    let send = || env.spawn_cli(&["send", &session, &prompt]);
    run_with_sync_point(&env, send, |_| {
        drop(env.run_task_command(&["merge", &id]).assert_exit_code(0));
    })
    .wait_for_exit()
    .assert_exit_code(0);
}

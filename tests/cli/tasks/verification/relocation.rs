//! Relocating the tasks of a repository that was moved.

use midwatch_testkit::TestEnv;

use super::{TaskCommands, VerificationCommands, assert_contains, create_verification_repository};

/// Moves the repository to `../moved`.
fn move_repository(env: &TestEnv) {
    env.run_shell("cd .. && mv work/project moved");
}

/// Returns an environment whose repository is the subdirectory `project` of the working directory.
fn create_movable_repository() -> TestEnv {
    let env = create_verification_repository();
    env.run_shell("mkdir project; mv .git .gitignore file project");
    env
}

fn add_project_task(env: &TestEnv, arguments: &str) -> String {
    let agent = "--agent scripted --script $HOME/../script.toml --permissions approve-all";
    env.run_shell(&format!("cd project; midwatch task add {arguments} {agent}"))
        .trim_end()
        .to_owned()
}

#[track_caller]
fn run_in_moved_repository(env: &TestEnv, command: &str) -> String {
    env.run_shell(&format!("set -e; cd ../moved; {command}"))
}

#[test]
fn result_is_merged_from_the_new_repository_path() {
    for repair in ["true", "git worktree repair"] {
        let env = create_movable_repository();
        let id = add_project_task(&env, "'$ touch added' --verify 'test -e added'");
        env.await_task(&id, 0);
        move_repository(&env);
        env.run_task_command(&["diff", &id]).assert_stderr_contains("midwatch task relocate");
        run_in_moved_repository(&env, &format!("{repair}; git commit -qm new --allow-empty"));
        run_in_moved_repository(&env, &format!("midwatch task merge {id}; test -e added"));
        assert_eq!(run_in_moved_repository(&env, "git worktree list").lines().count(), 1);
    }
}

#[test]
fn relocated_tasks_are_listed_and_continue() {
    let env = create_movable_repository();
    let completed = add_project_task(&env, "'$ touch added' --verify 'test -e added'");
    let draft = add_project_task(&env, "'$ touch other' --verify 'test -e other' --draft");
    env.await_task(&completed, 0);
    move_repository(&env);
    let listing = run_in_moved_repository(&env, "midwatch task relocate >&2; midwatch task ls");
    assert_contains(&listing, &draft);
    env.run_task_command(&["start", &draft]).assert_exit_code(0);
    env.await_task(&draft, 0);
    env.run_cli(&["send", &completed, "$ touch second; git add second"]).assert_exit_code(0);
    run_in_moved_repository(&env, "midwatch task merge --all; ls added second other");
}

#[test]
fn queued_task_waits_for_its_moved_repository_at_no_cost() {
    let env = create_movable_repository();
    let id = add_project_task(&env, "'$ touch added' --verify 'test -e added' --draft");
    move_repository(&env);
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    env.run_cli(&["await", &id])
        .assert_stderr_contains("midwatch task relocate")
        .assert_exit_code(20);
    run_in_moved_repository(&env, "midwatch task relocate");
    assert_eq!(env.wait_for_status(&id, "completed")["failures"], 0);
    assert_eq!(env.run_json(&["inbox"]), serde_json::json!([]));
}

#[test]
fn relocate_ignores_another_repository_with_the_same_history() {
    let env = create_movable_repository();
    let id = add_project_task(&env, "'$ touch added'");
    let workspace = env.await_task(&id, 0)["workspace"].clone();
    move_repository(&env);
    env.run_shell(
        "git clone -q ../moved ../clone && cd ../clone && { midwatch task relocate; true; }",
    );
    assert_eq!(env.show_task(&id)["workspace"], workspace);
}

#[test]
fn relocated_worktree_finds_the_git_crypt_keys() {
    let env = create_movable_repository();
    env.write_file("project/.git/git-crypt/keys/default", "key\n");
    let id = add_project_task(&env, "'$ touch added'");
    env.await_task(&id, 0);
    move_repository(&env);
    run_in_moved_repository(&env, "midwatch task relocate");
    let read_key = "cat $(git rev-parse --git-dir)/git-crypt/keys/default";
    assert_eq!(env.run_in_worktree(&id, read_key), "key\n");
}

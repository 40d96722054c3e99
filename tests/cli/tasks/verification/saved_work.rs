//! Removed work can be restored, even after `git gc`, and the output names its location.

use midwatch_testkit::{FinishedCommand, TestEnv};

use super::{
    ONE_TURN, TaskCommands, VerificationCommands, assert_contains, create_verification_repository,
    expect_str, get_result_commit,
};

/// Prunes all unreachable objects, and returns a saved location of the task `id` in which `path`
/// has `expected` as its content.
#[track_caller]
fn find_saved_file(env: &TestEnv, id: &str, path: &str, expected: &str) -> String {
    env.prune_objects();
    let task = env.show_task(id);
    let saved = task["saved"].as_array().into_iter().flatten();
    let has_file = |location: &&str| {
        let read = format!("git show '{location}:{path}' || cat '{location}/{path}' || true");
        env.run_shell(&read).trim_end() == expected
    };
    let location = saved.map(|saved| expect_str(&saved["location"])).find(has_file);
    location.unwrap_or_else(|| panic!("{path} is not saved: {task:#}")).to_owned()
}

/// Asserts that `removal` succeeded, and that its output names the saved location of `path`.
#[track_caller]
fn assert_saved(env: &TestEnv, id: &str, removal: FinishedCommand, (path, expected): (&str, &str)) {
    assert!(!env.path(&format!("../home/worktrees/{id}")).exists(), "{removal:?}");
    removal.assert_exit_code(0).assert_stdout_contains(&find_saved_file(env, id, path, expected));
}

#[test]
fn merge_saves_and_reports_ignored_files_of_the_agent_and_the_user() {
    let env = create_verification_repository();
    env.write_workspace_config("copy = ['.env']\nsetup = 'mkdir build; touch build/installed'");
    env.write_file(".env", "original\n");
    let id = env
        .run_task_to_completion("$ touch added; echo source > build/module", &["--verify", "true"]);
    env.run_task_command(&["show", &id]).assert_stdout_contains("build/module");
    env.run_in_worktree(&id, "echo edited > .env");
    let merge = env.run_task_command(&["merge", &id]).assert_stdout_contains("build/module");
    assert_saved(&env, &id, merge, ("build/module", "source"));
    let location = find_saved_file(&env, &id, ".env", "edited");
    assert_eq!(env.run_git(&format!("ls-tree --name-only {location}:build")), "module");
}

#[test]
fn merge_of_a_clean_worktree_leaves_no_refs_or_worktrees() {
    let env = create_verification_repository();
    let id = env
        .run_task_to_completion("$ touch added", &["--verify", "mkdir build; touch build/output"]);
    env.commit_changes("touch other");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_git("for-each-ref refs/midwatch/saved refs/heads/midwatch"), "");
    assert_eq!(env.run_git("worktree list").lines().count(), 1);
}

#[test]
fn clean_after_a_manual_merge_saves_ignored_files() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion("$ touch added; echo settings > .env", &[]);
    env.run_git(&format!("merge -q {}", get_result_commit(&env.show_task(&id))));
    assert_saved(&env, &id, env.run_task_command(&["clean", &id]), (".env", "settings"));
}

#[test]
fn forced_clean_saves_the_result_and_untracked_ignored_and_hidden_files() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion("$ echo result > added", &[]);
    env.run_in_worktree(
        &id,
        "echo new > 'my notes'; echo ignored > .env; git update-index --assume-unchanged file; \
         echo hidden > file",
    );
    assert_ne!(env.run_task_command(&["clean", &id]).code, 0);
    assert_saved(&env, &id, env.run_task_command(&["clean", &id, "--force"]), ("added", "result"));
    for (path, expected) in [("my notes", "new"), (".env", "ignored"), ("file", "hidden")] {
        find_saved_file(&env, &id, path, expected);
    }
}

#[test]
fn forced_clean_saves_the_work_of_a_failed_task() {
    let env = create_verification_repository();
    let options = [&["--verify", "false"][..], &ONE_TURN].concat();
    let id = env.add_agent_task("$ echo attempt > added", &options);
    env.await_task(&id, 10);
    assert_saved(&env, &id, env.run_task_command(&["clean", &id, "--force"]), ("added", "attempt"));
}

#[test]
fn forced_clean_keeps_a_result_whose_worktree_and_branch_were_deleted() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion("$ echo result > added", &[]);
    let task = env.show_task(&id);
    let branch = &task["worktree"]["branch"];
    env.run_shell(&format!("git worktree remove ../home/worktrees/{id}; git branch -D {branch}"));
    env.run_task_command(&["clean", &id, "--force"]).assert_exit_code(0);
    env.prune_objects();
    assert_eq!(env.run_git(&format!("show {}:added", get_result_commit(&task))), "result");
}

#[test]
fn merge_saves_a_repository_in_an_ignored_directory_with_its_history() {
    let env = create_verification_repository();
    let command = "$ touch added; git init -q build/inner; cd build/inner; echo data > table; \
                   git add table; git commit -qm history";
    let id = env.run_task_to_completion(command, &[]);
    let merge = env.run_task_command(&["merge", &id]);
    assert_saved(&env, &id, merge, ("build/inner/table", "data"));
    let location = find_saved_file(&env, &id, "build/inner/table", "data");
    assert_eq!(env.run_git(&format!("-C {location}/build/inner log --format=%s")), "history");
}

#[test]
fn forced_clean_outside_git_saves_the_tasks_directory() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion("$ echo report > added", &["--global"]);
    assert_saved(&env, &id, env.run_task_command(&["clean", &id, "--force"]), ("added", "report"));
}

#[test]
fn revert_of_a_protected_file_saves_the_users_edit() {
    let env = create_verification_repository();
    env.set_feedback_command("touch third");
    let id =
        env.run_task_to_completion("$ touch added", &["--protect", "file", "--verify", "true"]);
    env.run_in_worktree(&id, "echo mine > file");
    env.run_cli(&["send", &id, "$ touch second"]).assert_exit_code(0);
    assert_eq!(env.run_in_worktree(&id, "cat file"), "one\n");
    env.run_task_command(&["show", &id])
        .assert_stdout_contains(&find_saved_file(&env, &id, "file", "mine"));
}

#[test]
fn rebase_after_a_conflict_saves_an_ignored_file_that_it_overwrites() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion("$ echo task > file; echo mine > .env", &[]);
    env.commit_changes("echo user > file; echo tracked > .env; git add --force .env");
    env.set_feedback_command("echo both > file");
    assert_ne!(env.run_task_command(&["merge", &id]).code, 0);
    env.merge_after_rework(&id);
    assert_eq!(env.run_shell("cat file .env"), "both\ntracked\n");
    find_saved_file(&env, &id, ".env", "mine");
}

#[test]
fn merge_does_not_overwrite_the_users_uncommitted_or_ignored_file() {
    for path in ["file", ".env"] {
        let env = create_verification_repository();
        env.run_git("config merge.autoStash true");
        let id = env
            .run_task_to_completion(&format!("$ echo task > {path}; git add --force {path}"), &[]);
        env.write_file(path, "mine\n");
        assert_ne!(env.run_task_command(&["merge", &id]).assert_stderr_contains(path).code, 0);
        assert_eq!(env.read_file(path).unwrap(), "mine\n");
    }
}

#[test]
fn base_commit_of_a_draft_survives_deletion_of_its_branch() {
    let env = create_verification_repository();
    env.commit_changes("git switch -qc topic; echo topic > file");
    let id = env.add_agent_task("$ cp file added", &["--draft"]);
    env.run_shell("git switch -q main; git branch -D topic");
    env.prune_objects();
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    env.await_task(&id, 0);
    assert_eq!(env.run_in_worktree(&id, "cat added"), "topic\n");
}

#[test]
fn unmerged_result_survives_deletion_of_its_worktree_and_branch() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion("$ echo result > added", &[]);
    let branch = env.show_task(&id)["worktree"]["branch"].clone();
    env.run_shell(&format!("git worktree remove ../home/worktrees/{id}; git branch -D {branch}"));
    env.prune_objects();
    assert_contains(&env.run_task_command(&["diff", &id]).assert_exit_code(0).stdout, "+result");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.read_file("added").unwrap(), "result\n");
}

#[test]
fn merge_interrupted_by_a_crash_reports_no_unmerged_work() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion("$ touch added", &["--verify", "true"]);
    env.commit_changes("touch other");
    env.write_file("../home/traps/task.merged", "");
    let merge = env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert!(!env.path("../home/traps/task.merged").exists());
    assert!(!format!("{merge:?}").contains("unmerged"), "{merge:?}");
    assert!(!env.path(&format!("../home/worktrees/{id}")).exists());
    assert_eq!(env.run_git("log --format=%s -- added").lines().count(), 1);
}

#[test]
fn result_can_be_merged_after_the_database_is_lost() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion("$ touch added", &["--verify", "test -e added"]);
    let draft = env.add_agent_task("$ touch second", &["--draft"]);
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.run_shell("rm ../home/midwatch.db*");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.show_task(&draft)["status"], "draft");
}

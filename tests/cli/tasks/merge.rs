//! Merging results with `task merge`.

use serde_json::json;

use super::{TaskCommands, create_repository, create_repository_with_script};

#[test]
fn merge_reports_worktree_changes_made_after_the_result() {
    let env = create_repository();
    let id = env.run_task_to_completion("$ touch made", &[]);
    env.write_file(&format!("../home/worktrees/{id}/later"), "");
    env.run_task_command(&["merge", &id])
        .assert_exit_code(0)
        .assert_stderr_contains("has work beside the result");
}

#[test]
fn merge_all_merges_verified_tasks_in_dependency_order() {
    let env = create_repository();
    let a = env.run_task_to_completion("$ touch a", &["--verify", "test -e a"]);
    let b = env.run_task_to_completion("$ touch b", &["--verify", "test -e b"]);
    let c = env.run_task_to_completion(
        "$ touch c",
        &["--verify", "ls >> $HOME/seen; ls a b c", "--after", &a, "--after", &b],
    );
    env.run_task_to_completion("$ touch unchecked", &[]);
    env.run_shell("touch later; git add .; git commit -qm later; echo mine > file");
    env.run_task_command(&["merge", &c])
        .assert_exit_code(1)
        .assert_stderr_contains(&format!("builds on {a}"));

    env.run_task_command(&["merge", "--all"])
        .assert_exit_code(0)
        .assert_stderr_contains("leaves out 1 unchecked task");
    let history = env.run_shell("git log --format=%s; git status --porcelain");
    assert_eq!(history, "$ touch c\n$ touch b\n$ touch a\nlater\nfirst\n M file\n");
    assert!(
        env.read_file("../user/seen").unwrap().contains("later"),
        "the rebased result is checked"
    );
    assert_eq!(env.run_shell("git branch --list 'midwatch/*' | wc -l").trim(), "1");
    env.run_task_command(&["merge", &c])
        .assert_exit_code(0)
        .assert_stdout_contains("merged into main");

    env.run_cli(&["send", &a, "$ echo more > a"]).assert_exit_code(0);
    env.run_task_command(&["merge", &a]).assert_exit_code(0);
    assert_eq!(env.run_shell("git show --format= --name-only; cat a"), "a\nmore\n");
}

#[test]
fn merge_conflict_reopens_the_task_and_conflict_markers_fail_its_run() {
    let env = create_repository_with_script(
        r#"[[reply]]
           when = "still has conflict markers"
           steps = [{ run = "grep -v '^[<=>]' file > both; mv both file" }]
           [[reply]]
           when = "conflicts with main"
           steps = [{ say = "Looks fine." }]
           [[reply]]
           steps = [{ run = "echo theirs > file" }]"#,
    );
    let id = env.run_task_to_completion("edit", &[]);
    let before = env.run_shell("echo ours > file; git commit -qam ours; git rev-parse HEAD");
    env.run_task_command(&["merge", &id])
        .assert_exit_code(10)
        .assert_stdout_contains("conflicts with main, in file");
    assert_eq!(env.run_shell("git rev-parse HEAD; git status --porcelain"), before);

    assert_eq!(env.await_task(&id, 0)["failures"], 1);
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_shell("cat file; git log --format=%s"), "ours\ntheirs\nedit\nours\nfirst\n");
}

#[test]
fn result_that_fails_its_check_after_the_rebase_is_not_merged() {
    let env = create_repository();
    let id = env.run_task_to_completion(
        "$ cp file copy",
        &["--verify", "[ $(cat file) = $(cat copy) ] || ! echo '$ cp file copy'"],
    );
    env.run_shell("echo two > file; git commit -qam two");
    env.run_task_command(&["merge", &id])
        .assert_exit_code(10)
        .assert_stdout_contains("exited with code 1");
    assert_eq!(env.read_file("copy"), None);
    env.await_task(&id, 0);
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.read_file("copy").unwrap(), "two\n");
}

#[test]
fn merge_never_overwrites_the_users_uncommitted_changes() {
    let env = create_repository();
    let id = env.run_task_to_completion("$ echo two > file", &[]);
    env.run_shell("git config merge.autoStash true; echo mine > file");
    env.run_task_command(&["merge", &id])
        .assert_exit_code(1)
        .assert_stderr_contains("Your checkout is as it was.");
    assert_eq!(
        (env.read_file("file").unwrap(), &env.show_task(&id)["merged_into"]),
        ("mine\n".into(), &json!(null))
    );
}

#[test]
fn merge_never_overwrites_the_users_ignored_files() {
    let env = create_repository();
    env.run_shell("echo local > .gitignore; git add .; git commit -qm ignore; echo mine > local");
    let id = env.run_task_to_completion("$ rm .gitignore; echo theirs > local", &[]);
    env.run_task_command(&["merge", &id])
        .assert_exit_code(1)
        .assert_stderr_contains("Your checkout is as it was.");
    assert_eq!(env.read_file("local").unwrap(), "mine\n");
}

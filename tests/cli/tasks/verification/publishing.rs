//! A push contains only the verified commits of a completed task.

use midwatch_testkit::{TestEnv, wait_until};

use super::{
    BARRIER, ONE_TURN, TaskCommands, VerificationCommands, assert_contains,
    create_coordinated_repository, create_verification_repository, expect_str, get_result_commit,
};

fn create_published_repository() -> TestEnv {
    let env = create_verification_repository();
    env.add_remote();
    env
}

#[track_caller]
fn assert_nothing_published(env: &TestEnv) {
    assert_eq!(env.list_remote_refs(), "refs/heads/main");
    assert_eq!(env.read_file("../user/gh-calls"), None);
}

/// Returns the paths that the remote's commits outside its `main` change.
fn list_pushed_paths(env: &TestEnv) -> String {
    env.run_git("-C ../remote log --format= --name-only --all --not main")
}

#[test]
fn commit_that_depends_on_an_ignored_file_is_not_published() {
    let env = create_published_repository();
    let options = [&["--pr", "--verify", "test -e .env"][..], &ONE_TURN].concat();
    let id = env.add_agent_task("$ touch added .env", &options);
    env.await_task(&id, 10);
    assert_ne!(env.run_task_command(&["pr", &id]).code, 0);
    assert_nothing_published(&env);
}

#[test]
fn fetch_that_overlaps_the_creation_of_a_worktree_is_retried() {
    let env = create_published_repository();
    env.run_shell("mv ../bin/git ../bin/real-git");
    // During the first fetch, another worktree has the null `HEAD` that `git worktree add` writes.
    let script = r#"case " $* " in *' fetch '*) [ ! -e "$HOME/status" ] ;; *) false ;; esac ||
            exec real-git "$@"
        entry=$HOME/../work/.git/worktrees/new
        mkdir -p "$entry"; printf '%040d\n' 0 > "$entry/HEAD"
        echo ../.. > "$entry/commondir"; echo "$HOME/new/.git" > "$entry/gitdir"
        real-git "$@"; status=$?
        rm -r "$entry"; echo $status > "$HOME/status"; exit $status"#;
    env.install_program("git", script);
    env.run_task_to_completion("$ touch added", &["--pr"]);
    assert_eq!(env.read_file("../user/status").as_deref(), Some("1\n"));
    assert_eq!(list_pushed_paths(&env), "added");
}

#[test]
fn files_from_setup_and_copy_are_not_published() {
    let env = create_published_repository();
    env.write_file(".env", "private\n");
    env.write_workspace_config("copy = ['.env']\nsetup = 'echo setup > file; ln -s $HOME build'");
    env.await_task(&env.add_agent_task("$ true", &["--pr"]), 20);
    assert_nothing_published(&env);
    let command = "$ touch added; git add --force .; git commit -qm all; git rm -q --cached .env; \
                   git commit -qm undo";
    env.run_task_to_completion(command, &["--pr"]);
    assert_eq!(list_pushed_paths(&env), "added");
}

#[test]
fn task_canceled_during_its_check_is_not_published() {
    let env = create_published_repository();
    let id = env.add_agent_task("$ touch added $HOME/hold", &["--pr", "--verify", BARRIER]);
    let check = env.wait_for_process("../user/held");
    env.run_task_command(&["cancel", &id]).assert_exit_code(0);
    wait_until("the check to end", || (!check.is_alive()).then_some(()));
    assert_ne!(env.run_task_command(&["pr", &id]).code, 0);
    assert_nothing_published(&env);
}

#[test]
fn follow_up_during_the_check_is_included_in_a_single_push() {
    let env = create_published_repository();
    let id = env.add_agent_task("$ touch added $HOME/hold", &["--pr", "--verify", BARRIER]);
    env.wait_for_file("../user/held");
    env.run_cli(&["send", &id, "$ touch second", "--detach"]).assert_exit_code(0);
    env.run_shell("rm $HOME/hold");
    let task = env.await_task(&id, 0);
    assert_eq!(env.count_lines("gh-calls"), 1);
    assert_contains(&env.read_file("../user/body").unwrap(), get_result_commit(&task));
    assert_eq!(list_pushed_paths(&env), "second\nadded");
}

#[test]
fn parent_whose_subtask_is_reopened_during_its_check_is_published_only_with_that_work() {
    let env = create_coordinated_repository("$ touch added $HOME/hold");
    env.add_remote();
    let id = env.add_coordinated_task(&["--pr", "--verify", BARRIER]);
    env.wait_for_file("../user/held");
    let tasks = env.run_json(&["task", "ls"]);
    let subtask = tasks.as_array().unwrap().iter().find(|task| task["parent"] == *id).unwrap();
    let follow_up = "$ until [ -e $HOME/go ]; do sleep 0.02; done; touch second";
    env.run_cli(&["send", expect_str(&subtask["id"]), follow_up, "--detach"]).assert_exit_code(0);
    env.run_shell("rm $HOME/hold");
    let is_rejected = || env.show_task(&id)["runs"][0]["stage"] == "working";
    wait_until("the submission to be rejected", || is_rejected().then_some(()));
    assert_nothing_published(&env);

    env.write_file("../user/go", "");
    env.await_task(&id, 0);
    assert_contains(&list_pushed_paths(&env), "second");
}

#[test]
fn private_or_dropped_ancestor_of_the_result_is_not_pushed() {
    for user_command in ["true", "git reset -q --hard HEAD~", "git commit -q --amend -m reworded"] {
        let env = create_published_repository();
        env.commit_changes("touch private");
        let id = env.run_task_to_completion("$ touch added", &["--verify", "test -e added"]);
        env.run_shell(user_command);
        env.run_task_command(&["pr", &id]).assert_exit_code(0);
        assert_eq!(list_pushed_paths(&env), "added");
        let pushed = env.run_git("-C ../remote rev-list --all --not main");
        assert_contains(&env.read_file("../user/body").unwrap(), &pushed);
    }
}

#[test]
fn merge_does_not_restore_a_dropped_base_commit() {
    let env = create_verification_repository();
    env.commit_changes("touch private");
    let id = env.run_task_to_completion("$ touch added", &[]);
    env.run_git("reset -q --hard HEAD~");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_git("log --format=%h main -- private"), "");
}

#[test]
fn result_that_depends_on_a_private_commit_is_not_pushed() {
    let env = create_published_repository();
    env.commit_changes("touch private");
    let id = env.run_task_to_completion("$ touch added", &["--verify", "test -e private"]);
    assert_ne!(
        env.run_task_command(&["pr", &id]).assert_stderr_contains("not on the remote").code,
        0
    );
    assert_nothing_published(&env);
    env.run_git("push -q");
    env.run_task_command(&["pr", &id]).assert_exit_code(0);
}

#[test]
fn private_commit_merged_by_the_agent_is_not_pushed() {
    for user_command in ["true", "git reset -q --hard origin/main", "git merge -q $branch"] {
        let env = create_published_repository();
        env.commit_changes("touch private");
        let id = env
            .run_task_to_completion("$ git merge -q main; touch added", &["--base", "origin/main"]);
        env.run_shell(&format!(
            "branch={}; {user_command}",
            env.show_task(&id)["worktree"]["branch"]
        ));
        let output = env.run_task_command(&["pr", &id]);
        assert!(!list_pushed_paths(&env).contains("private"), "{user_command}: {output:?}");
    }
}

#[test]
fn task_reopened_by_a_local_merge_pushes_nothing() {
    let env = create_published_repository();
    let id = env.run_task_to_completion("$ echo task > file", &["--pr"]);
    let published = env.run_git("ls-remote origin");
    env.commit_changes("echo private > file");
    env.set_feedback_command("echo task private > file");
    assert_ne!(env.run_task_command(&["merge", &id]).code, 0);
    env.merge_after_rework(&id);
    assert_eq!(env.run_git("ls-remote origin"), published);
    assert_eq!(env.count_lines("gh-calls"), 1);
}

#[test]
fn follow_up_after_a_local_merge_pushes_no_private_commit() {
    let env = create_published_repository();
    let id = env.run_task_to_completion("$ touch added", &["--pr"]);
    env.commit_changes("touch private");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    env.run_cli(&["send", &id, "$ touch second"]);
    assert_eq!(env.show_task(&id)["status"], "completed");
    assert!(!list_pushed_paths(&env).contains("private"));
}

#[test]
fn crash_between_completion_and_push_loses_no_pull_request() {
    let env = create_published_repository();
    env.run_shell(&format!(
        "echo '{BARRIER}; test ! -e $HOME/refuse || {{ rm $HOME/refuse; false; }}' \
         > .git/hooks/pre-push; chmod +x .git/hooks/pre-push; touch $HOME/hold $HOME/refuse"
    ));
    let id = env.add_agent_task("$ touch added", &["--pr"]);
    env.wait_for_file("../user/held");
    assert_eq!(env.show_task(&id)["status"], "completed");
    env.ensure_daemon().kill();
    env.run_shell("rm $HOME/hold");
    let task = env.await_task(&id, 0);
    assert_eq!(task["pull_request"]["pushed"], get_result_commit(&task));
    assert_eq!((list_pushed_paths(&env), env.count_lines("gh-calls")), ("added".into(), 1));
}

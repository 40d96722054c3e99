//! No work is lost in unusual git states that the agent or the user creates.

use serde_json::json;

use super::claimed_task::ClaimedTask;
use super::{ONE_RUN, TaskCommands, create_repository, expect_str};

const COMMIT_COMMAND: &str = "touch new && git add new && git commit -qm new";

#[test]
fn merge_keeps_changes_that_the_agent_made_in_a_merge_commit() {
    let env = create_repository();
    let title = "$ touch own; git add .; git commit -qm own; git merge --no-commit main; \
                touch within; git add .; git commit -qm merge";
    let id = env.add_agent_task(title, &["--draft"]);
    env.run_shell("echo two > file && git commit -qam two");
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    env.await_task(&id, 0);
    env.run_shell("echo three > file && git commit -qam three");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_shell("ls; cat file"), "file\nown\nwithin\nthree\n");
}

#[test]
fn unfinished_git_merge_in_the_worktree_fails_the_task() {
    let env = create_repository();
    env.run_shell(
        "git switch -qc side; echo side > file; git commit -qam side; git switch -q main",
    );
    let id = env
        .add_agent_task("$ echo own > file; git commit -qam own; git merge side; true", &ONE_RUN);
    assert!(
        expect_str(&env.await_task(&id, 10)["reason"]).contains("file still has conflict markers")
    );
}

#[test]
fn binary_or_delete_conflict_keeps_both_versions_until_one_is_chosen() {
    for (title, version) in [(r"$ printf '\0task' > file", "\0task"), ("$ rm file", "")] {
        let env = create_repository();
        let id = env.run_task_to_completion(title, &ONE_RUN);
        env.run_shell(r"printf '\0user' > file; git commit -qam user");
        env.run_task_command(&["merge", &id]).assert_exit_code(10);
        assert!(
            expect_str(&env.await_task(&id, 10)["reason"]).contains("file.task-version is still")
        );
        let conflict_copy = env.read_file(&format!("../home/worktrees/{id}/file.task-version"));
        assert_eq!(conflict_copy.unwrap(), version);
        env.run_cli(&["send", &id, "$ mv file.task-version file"]).assert_exit_code(0);
        env.run_task_command(&["merge", &id]).assert_exit_code(0);
        assert_eq!(env.read_file("file").unwrap(), version);
    }
}

#[test]
fn conflict_copy_of_a_renamed_file_uses_the_new_name() {
    let env = create_repository();
    env.run_shell(r"(printf '\0'; seq 500) > logo; git add .; git commit -qm logo");
    let id = env.run_task_to_completion("$ echo task >> logo", &ONE_RUN);
    env.run_shell("git mv logo image; echo user >> image; git commit -qam user");
    env.run_task_command(&["merge", &id]).assert_exit_code(10);
    env.await_task(&id, 10);
    let conflict_copy = env.read_file(&format!("../home/worktrees/{id}/image.task-version"));
    assert!(conflict_copy.unwrap().ends_with("500\ntask\n"));
}

#[test]
fn second_rebase_keeps_the_unresolved_conflicts_of_the_first() {
    let env = create_repository();
    let first = env.run_task_to_completion("$ touch a", &[]);
    let second = env.run_task_to_completion(
        "$ echo task > file",
        &[&["--after", &first][..], &ONE_RUN].concat(),
    );
    env.run_shell("echo user > file; git commit -qam user");
    env.run_task_command(&["merge", &first, &second]).assert_exit_code(10);
    env.await_task(&second, 10);
    env.run_cli(&["send", &first, "$ touch a2"]).assert_exit_code(0);
    env.run_task_command(&["retry", &second]).assert_exit_code(0);
    assert!(expect_str(&env.await_task(&second, 10)["reason"]).contains("conflict markers"));
}

#[test]
fn merge_does_not_restore_a_file_that_the_agent_merged_and_the_user_removed() {
    let env = create_repository();
    let first = env.run_task_to_completion("$ touch a", &[]);
    let second = env.run_task_to_completion("$ touch b", &["--after", &first]);
    env.run_shell("touch bad; git add .; git commit -qm bad");
    env.run_task_command(&["merge", &first]).assert_exit_code(0);
    env.run_cli(&["send", &second, "$ git merge main"]).assert_exit_code(0);
    env.run_shell("git rm -q bad; git commit -qm better");
    env.run_task_command(&["merge", &second]).assert_exit_code(0);
    assert_eq!(env.run_shell("ls"), "a\nb\nfile\n");
}

#[test]
fn moved_workspace_directory_is_reported_and_not_recreated() {
    let env = create_repository();
    let add_command = "midwatch task add go --verify true --allow-empty --agent scripted";
    let plain = env
        .run_shell(&format!("mkdir ../plain; cd ../plain; {add_command} --draft --max-attempts 1"));
    let clone = env.run_shell(&format!("git clone -q . ../clone; cd ../clone; {add_command}"));
    let (plain, clone) = (plain.trim(), clone.trim());
    env.await_task(clone, 0);
    env.run_shell("mv ../plain ../clone ../user");
    env.run_task_command(&["start", plain]).assert_exit_code(0);
    assert!(expect_str(&env.await_task(plain, 10)["reason"]).contains("cannot work in"));
    env.run_task_command(&["diff", clone]).assert_stderr_contains("cannot work in");
    env.run_task_command(&["clean", "--force", clone]).assert_exit_code(0);
    assert_eq!(env.show_task(clone)["worktree"], json!(null));
}

#[test]
fn nested_repository_is_neither_committed_nor_cleaned() {
    let env = create_repository();
    let claimed = ClaimedTask::new(&env, &[]);
    claimed.run_in_worktree(&format!(
        "git init -q lib && (cd lib && {COMMIT_COMMAND}) && git add lib && git commit -qm lib"
    ));
    claimed
        .complete()
        .assert_exit_code(1)
        .assert_stderr_contains("lib is a git repository of its own");
    env.run_task_command(&["cancel", &claimed.id]).assert_exit_code(0);
    env.run_task_command(&["clean", &claimed.id])
        .assert_exit_code(1)
        .assert_stderr_contains("uncommitted work");
}

#[test]
fn submodule_commit_is_accepted_only_after_it_is_pushed() {
    let env = create_repository();
    env.run_shell(
        "git config --global protocol.file.allow always && git clone -q --bare . ../library && \
         git submodule -q add $PWD/../library lib && git commit -qm library",
    );
    let claimed = ClaimedTask::new(&env, &["--verify", "test -e lib/new"]);
    claimed.run_in_worktree(&format!("cd lib && {COMMIT_COMMAND}"));
    claimed
        .complete()
        .assert_exit_code(1)
        .assert_stderr_contains("the submodule lib is at a commit that its remote lacks");
    claimed.run_in_worktree("git -C lib push -q origin HEAD:main");
    claimed.complete().assert_exit_code(0);
    env.run_task_command(&["merge", &claimed.id]).assert_exit_code(0);
    env.run_shell("git submodule -q update && test -e lib/new");
}

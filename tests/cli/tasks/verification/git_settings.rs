//! The user's git settings change no task's outcome, and tasks do not modify the user's stash.

use midwatch_testkit::TestEnv;

use super::{TaskCommands, VerificationCommands, assert_contains, create_verification_repository};

fn configure_git(env: &TestEnv, settings: &[&str]) {
    for setting in settings {
        env.run_git(&format!("config {setting}"));
    }
}

#[test]
fn push_contains_only_the_tasks_branch() {
    for setting in
        ["push.followTags true", "remote.origin.mirror true", "remote.origin.push 'refs/*:refs/*'"]
    {
        let env = create_verification_repository();
        env.add_remote();
        env.run_shell("git tag -am private private-tag; git branch private-branch");
        configure_git(&env, &[setting]);
        let id = env.run_task_to_completion("$ touch added", &["--pr"]);
        let expected = format!("refs/heads/main\nrefs/heads/midwatch/touch-added-{id}");
        assert_eq!(env.list_remote_refs(), expected, "{setting}");
    }
}

#[test]
fn merge_moves_no_other_branch() {
    let env = create_verification_repository();
    configure_git(&env, &["rebase.updateRefs true", "rebase.autoSquash true"]);
    let id = env.run_task_to_completion(
        "$ touch a; git add a; git commit -qm a; git branch bookmark; touch b",
        &[],
    );
    let bookmark = env.run_git("rev-parse bookmark");
    env.commit_changes("touch other");
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_git("rev-parse bookmark"), bookmark);
}

#[test]
fn merge_fast_forwards_to_the_verified_commit() {
    for setting in [
        "branch.main.mergeOptions --squash",
        "branch.main.mergeOptions '--no-ff -s ours'",
        "merge.ff false",
        "merge.verifySignatures true",
        "pull.twohead ours",
    ] {
        let env = create_verification_repository();
        let id = env.run_task_to_completion("$ touch added", &[]);
        let commit = env.show_task(&id)["result"]["commit"].clone();
        configure_git(&env, &[setting]);
        env.run_task_command(&["merge", &id]).assert_exit_code(0);
        assert_eq!(env.run_git("rev-parse main"), commit, "{setting}");
    }
}

#[test]
fn unresolved_conflict_markers_never_complete_a_task() {
    for attributes in ["", "file conflict-marker-size=3", "file conflict-marker-size=12"] {
        let env = create_verification_repository();
        env.write_file(".git/info/attributes", attributes);
        configure_git(&env, &["grep.patternType fixed", "merge.conflictStyle zdiff3"]);
        let id = env.run_task_to_completion(
            "$ echo task > file",
            &["--attempts", "1", "--max-attempts", "1"],
        );
        env.commit_changes("echo user > file");
        env.set_feedback_command("rm -f *.task-version");
        assert_ne!(env.run_task_command(&["merge", &id]).code, 0);
        env.run_cli(&["await", &id])
            .assert_exit_code(10)
            .assert_stdout_contains("conflict markers");
    }
}

#[test]
fn git_commit_and_diff_settings_do_not_affect_a_task() {
    let env = create_verification_repository();
    let check = ["--verify", "test -e added"];
    let id =
        env.add_agent_task(r"$ printf 'a\r\nb\n' > added", &[&check[..], &["--draft"]].concat());
    env.commit_changes("touch other");
    configure_git(
        &env,
        &[
            "core.autocrlf input",
            "core.safecrlf true",
            "commit.gpgSign true",
            "color.ui always",
            "diff.noprefix true",
            "diff.external false",
            "diff.relative true",
            "diff.orderFile missing",
            "status.showUntrackedFiles no",
            "log.showSignature true",
            "core.abbrev 4",
        ],
    );
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    env.await_task(&id, 0);
    assert_contains(
        &env.run_task_command(&["diff", &id]).assert_exit_code(0).stdout,
        "+++ b/added\n",
    );
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert!(env.path("added").exists());
}

#[test]
fn git_replace_ref_does_not_change_the_verified_content() {
    let env = create_verification_repository();
    env.run_shell(
        "git replace $(git rev-parse HEAD:file) $(echo two | git hash-object -w --stdin)",
    );
    let options = ["--verify", "grep -q two file", "--attempts", "1", "--max-attempts", "1"];
    env.await_task(&env.add_agent_task("$ touch added", &options), 10);
}

/// Returns a repository with one stash entry, and that entry's commit.
fn create_repository_with_stash() -> (TestEnv, String) {
    let env = create_verification_repository();
    env.run_shell("echo private > file; git stash -q");
    let entry = env.run_git("stash list --format=%H");
    (env, entry)
}

#[test]
fn agent_cannot_apply_or_drop_the_users_stash() {
    let (env, entry) = create_repository_with_stash();
    let command = "$ git stash; git stash pop; git stash apply; git stash drop; touch added";
    let task = env.show_task(&env.run_task_to_completion(command, &[]));
    assert_eq!(task["result"]["changes"]["files"], serde_json::json!(["added"]));
    assert_eq!(env.run_git("stash list --format=%H"), entry);
}

#[test]
fn stash_entry_cleared_by_an_agent_is_saved_and_reported() {
    let (env, entry) = create_repository_with_stash();
    let id = env.run_task_to_completion("$ git stash clear; touch added", &[]);
    let location = format!("refs/midwatch/saved/{id}/stash/{}", entry.trim());
    env.run_task_command(&["show", &id]).assert_stdout_contains(&location);
    env.run_shell(&format!("git gc -q --prune=now; git stash apply -q {location}"));
    assert_eq!(env.read_file("file").unwrap(), "private\n");
}

#[test]
fn agent_can_stash_and_pop_its_own_changes() {
    let (env, entry) = create_repository_with_stash();
    let command = "$ echo own > file; git stash -q && cp file before && git stash pop -q";
    let id = env.run_task_to_completion(command, &["--verify", "grep own file && grep one before"]);
    assert_eq!(env.show_task(&id)["saved"], serde_json::json!(null));
    assert_eq!(env.run_git("stash list --format=%H"), entry);
}

#[test]
fn check_cannot_pop_the_users_stash() {
    let (env, entry) = create_repository_with_stash();
    env.run_task_to_completion("$ touch added", &["--verify", "git stash; git stash pop; true"]);
    assert_eq!(env.run_git("stash list --format=%H"), entry);
}

#[test]
fn workflow_cannot_pop_the_users_stash() {
    let (env, entry) = create_repository_with_stash();
    env.write_file("../flow/workflow.toml", "run = ['sh', 'main.sh']");
    env.write_file("../flow/main.sh", "midwatch step run work 'git stash pop; touch added'");
    env.await_task(&env.add_task(&["a", "--workflow", "../flow"]), 0);
    assert_eq!(env.run_git("stash list --format=%H"), entry);
}

#[test]
fn agent_can_use_the_stash_of_another_repository() {
    let env = create_verification_repository();
    let command = "$ git clone -q . $HOME/clone; echo two > $HOME/clone/file; \
                   git -C $HOME/clone stash && touch added";
    env.run_task_to_completion(command, &[]);
}

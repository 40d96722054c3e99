//! A check runs on the candidate commit, without files or processes from the agent or an earlier
//! check.

use serde_json::json;

use super::{
    BARRIER, FEEDBACK_AGENT_SCRIPT, ONE_TURN, TaskCommands, VerificationCommands, assert_contains,
    assert_cost, create_verification_repository, create_verification_repository_with_script,
    expect_str, get_result_commit,
};

#[test]
fn check_that_needs_an_ignored_file_fails_and_the_feedback_names_the_file() {
    let env = create_verification_repository();
    env.set_feedback_command("echo .env > .gitignore");
    let check = "echo missing input; test -e \"$(cat pointer)\"";
    let command = "$ mkdir build; cd build; touch table; cd ..; echo build/tab''le > pointer";
    let task = env.show_task(&env.run_task_to_completion(command, &["--verify", check]));
    assert_contains(&env.read_prompts(), "git ignores: build/table");
    assert_cost(&task, 2, 0);
    env.run_git(&format!("cat-file -e {}:build/table", get_result_commit(&task)));
}

#[test]
fn file_ignored_by_the_users_global_excludes_is_absent_from_the_check() {
    let env = create_verification_repository();
    env.write_file("../user/.config/git/ignore", "*.local\n");
    let options = [&["--verify", "test -e settings.local"][..], &ONE_TURN].concat();
    let task = env.await_task(&env.add_agent_task("$ touch added settings.local", &options), 10);
    assert_contains(expect_str(&task["runs"][0]["error"]["hint"]), "settings.local");
}

#[test]
fn rejected_script_completion_names_the_ignored_file() {
    let env = create_verification_repository();
    let id = env.add_task(&["a", "--unassigned", "--verify", "test -e build/[t]able"]);
    let claim = env.claim_task();
    env.run_in_worktree(&id, "mkdir build; touch added build/table");
    env.complete_claim(&claim)
        .assert_stderr_contains("check_failed")
        .assert_stderr_contains("build/table");
    env.run_in_worktree(&id, "git add --force build/table");
    env.complete_claim(&claim).assert_exit_code(0);
}

#[test]
fn committed_symlink_into_the_agents_worktree_does_not_pass_the_check() {
    let env = create_verification_repository();
    let command = "$ mkdir build; echo data > build/table; ln -s $PWD/build/table table";
    let options = [&["--verify", "grep -qs data table"][..], &ONE_TURN].concat();
    env.await_task(&env.add_agent_task(command, &options), 10);
}

#[test]
fn output_of_an_earlier_check_is_removed_before_the_next_check() {
    for output_directory in ["build", "untracked"] {
        let env = create_verification_repository();
        env.commit_changes("mkdir src; touch src/main src/library");
        let check = format!("d={output_directory}; mkdir -p $d; cp src/* $d; test -e $d/library");
        let options = [&["--verify", &check][..], &ONE_TURN].concat();
        env.await_task(&env.add_agent_task("$ rm src/library", &options), 10);
    }
}

#[test]
fn output_of_an_earlier_check_is_removed_before_the_merge_check() {
    let env = create_verification_repository();
    env.commit_changes("mkdir src; touch src/main src/library");
    let check = "mkdir -p build; cp src/* build; test ! -e src/caller || test -e build/library";
    let id = env.run_task_to_completion("$ touch src/caller", &["--verify", check]);
    let tip = env.commit_changes("rm src/library");
    assert_ne!(env.run_task_command(&["merge", &id]).code, 0);
    assert_eq!(env.run_git("rev-parse main"), tip);
}

#[test]
fn edit_hidden_from_git_by_an_earlier_check_is_reverted() {
    for flag in ["--assume-unchanged", "--skip-worktree"] {
        let env = create_verification_repository();
        let check = format!(
            "grep -q two file && exit; git update-index {flag} file; echo two > file; false"
        );
        let options = [&["--verify", &check][..], &ONE_TURN].concat();
        env.await_task(&env.add_agent_task("$ touch added", &options), 10);
    }
}

#[test]
fn only_configured_cache_directories_persist_between_checks() {
    let env = create_verification_repository();
    env.write_workspace_config("cache = ['build/cache']");
    let check = "find build -type f > $HOME/found; mkdir -p build/cache; \
                 touch build/cache/entry build/output";
    env.run_task_to_completion(
        "$ mkdir -p build/cache; touch added build/cache/agent",
        &["--verify", check],
    );
    assert_eq!(env.read_file("../user/found").unwrap(), "build/cache/entry\n");
}

#[test]
fn agent_background_processes_are_killed_before_the_check() {
    for reload in ["works", "unsupported"] {
        let env = create_verification_repository_with_script(&format!(
            "reload = '{reload}'\n{FEEDBACK_AGENT_SCRIPT}"
        ));
        env.install_program("server", "echo $$ >> $HOME/servers; exec sleep 600");
        // Each turn starts a server, and only the second turn passes the check.
        env.install_program(
            "turn",
            "count=$(cat $HOME/servers | wc -l); setsid server > /dev/null 2>&1 < /dev/null &
             until [ $(cat $HOME/servers | wc -l) -gt $count ]; do sleep 0.02; done
             echo $((count + 1)) > turn",
        );
        env.write_file("../user/servers", "");
        env.set_feedback_command("turn");
        let check = "for pid in $(cat $HOME/servers); do kill -0 $pid && echo >> $HOME/alive; done; \
                     grep -qs 2 turn";
        let task = env.show_task(&env.run_task_to_completion("$ turn", &["--verify", check]));
        assert_eq!((env.count_lines("servers"), env.count_lines("alive")), (2, 0));
        assert_eq!(task["result"]["proof"], "fixed");
    }
}

#[test]
fn check_background_processes_are_killed_before_the_next_check() {
    let env = create_verification_repository();
    let check = "kill -0 $(cat $HOME/server) && exit; \
                 setsid sleep 600 > /dev/null 2>&1 & echo $! > $HOME/server; false";
    let options = [&["--verify", check][..], &ONE_TURN].concat();
    env.await_task(&env.add_agent_task("$ touch added", &options), 10);
}

#[test]
fn fix_written_during_the_check_does_not_pass_that_check() {
    let env = create_verification_repository();
    let check = format!("{BARRIER}; grep -q two file");
    let id = env.add_task(&["a", "--unassigned", "--verify", &check]);
    let claim = env.claim_task();
    env.run_in_worktree(&id, "touch added $HOME/hold");
    let arguments =
        ["task", "complete", expect_str(&claim["run_id"]), "--token", expect_str(&claim["token"])];
    let completion = env.spawn_cli(&arguments);
    env.wait_for_file("../user/held");
    env.run_in_worktree(&id, "echo two > file; rm $HOME/hold");
    completion.wait_for_exit().assert_stderr_contains("check_failed");

    env.complete_claim(&claim).assert_exit_code(0);
    let task = env.show_task(&id);
    assert_eq!(env.run_git(&format!("show {}:file", get_result_commit(&task))), "two");
}

#[test]
fn edit_during_the_check_is_excluded_from_the_result_and_survives_the_merge() {
    let env = create_verification_repository();
    let id = env.add_agent_task("$ touch added $HOME/hold", &["--verify", BARRIER]);
    env.wait_for_file("../user/held");
    env.run_in_worktree(&id, "echo mine > notes; echo edited > added; rm $HOME/hold");
    assert_eq!(env.await_task(&id, 0)["result"]["changes"]["files"], json!(["added"]));
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.read_file("added").unwrap(), "");
    assert_eq!(env.run_in_worktree(&id, "cat notes added"), "mine\nedited\n");
}

#[test]
fn files_written_by_the_check_are_not_task_changes() {
    let env = create_verification_repository();
    let check = "echo formatted > file; touch report";
    let empty_task = env.await_task(&env.add_agent_task("$ true", &["--verify", check]), 20);
    assert_contains(expect_str(&empty_task["reason"]), "changed nothing");
    let id = env.run_task_to_completion("$ touch added", &["--verify", check]);
    assert_eq!(env.run_in_worktree(&id, "git status --short; ls; cat file"), "added\nfile\none\n");
}

#[test]
fn files_written_by_setup_are_not_task_changes_even_if_the_agent_commits_them() {
    let env = create_verification_repository();
    env.commit_changes("echo 1 > lock; echo modules/ >> .gitignore");
    env.write_workspace_config("setup = 'echo 2 > lock; rm file; ln -s $HOME modules'");
    let empty_task = env.await_task(&env.add_agent_task("$ true", &["--verify", "true"]), 20);
    assert_contains(expect_str(&empty_task["reason"]), "changed nothing");

    let command = "$ touch added; git add --all; git commit -qm everything";
    let task = env.show_task(&env.run_task_to_completion(command, &["--verify", "grep -q 2 lock"]));
    let log = format!("log --format= --name-only main..{}", get_result_commit(&task));
    assert_eq!(env.run_git(&log), "added");
}

#[test]
fn agent_edit_of_a_file_modified_by_setup_is_a_task_change() {
    let env = create_verification_repository();
    env.write_workspace_config("setup = 'echo setup > file'");
    let task = env.show_task(&env.run_task_to_completion("$ echo agent > file", &[]));
    assert_eq!(env.run_git(&format!("show {}:file", get_result_commit(&task))), "agent");
}

#[test]
fn check_runs_once_per_attempt_and_repeats_a_failure_on_the_base() {
    let env = create_verification_repository();
    env.set_feedback_command("echo three > file");
    let check = "cat file >> $HOME/checked; echo \"found $(cat file)\"; grep -q three file";
    let id = env.run_task_to_completion("$ echo two > file", &["--verify", check]);
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.read_file("../user/checked").unwrap(), "one\ntwo\nthree\none\n");
    assert_contains(&env.read_prompts(), "found two");
}

#[test]
fn task_fails_after_all_attempts_of_all_runs() {
    let env = create_verification_repository();
    let options =
        ["--verify", "echo >> $HOME/checked; false", "--attempts", "2", "--max-attempts", "2"];
    let task = env.await_task(&env.add_agent_task("$ touch added", &options), 10);
    assert_cost(&task, 4, 2);
    assert_eq!((env.count_lines("checked"), &task["result"]), (5, &json!(null)));
}

#[test]
fn follow_up_without_changes_is_reported() {
    let env = create_verification_repository();
    let id = env.run_task_to_completion("$ touch added", &["--verify", "test -e added"]);
    env.run_cli(&["send", &id, "$ true"]).assert_stderr_contains("changed nothing");
    let changed = env.run_cli(&["send", &id, "$ touch second"]).assert_exit_code(0);
    assert!(!format!("{changed:?}").contains("changed nothing"), "{changed:?}");
}

#[test]
fn nested_repository_never_produces_a_result_without_its_files() {
    let env = create_verification_repository();
    let id = env.add_agent_task(
        "$ git init -q inner; touch inner/data",
        &["--verify", "test -e inner/data"],
    );
    assert_contains(expect_str(&env.await_task(&id, 20)["reason"]), "inner is a git repository");
    env.run_cli(&["send", &id, "$ rm -rf inner/.git"]).assert_exit_code(0);
    env.run_git(&format!("cat-file -e {}:inner/data", get_result_commit(&env.show_task(&id))));
}

#[test]
fn path_entry_in_the_users_checkout_is_remapped_to_the_tasks_files() {
    let mut env = create_verification_repository();
    env.commit_changes("mkdir tools; echo 'echo working' > tools/report; chmod +x tools/report");
    let path = format!("{}:{}", env.path("tools").display(), env.path("../bin").display());
    env.set_variable("PATH", path);
    let options = [&["--verify", "report | grep -q working"][..], &ONE_TURN].concat();
    let command = "$ echo 'echo broken' > tools/report; report > $HOME/seen";
    env.await_task(&env.add_agent_task(command, &options), 10);
    assert_eq!(env.read_file("../user/seen").unwrap(), "broken\n");
}

#[test]
fn shared_cargo_target_directory_does_not_leak_artifacts_into_the_check() {
    let mut env = create_verification_repository();
    env.commit_changes("touch Cargo.toml");
    env.set_variable("CARGO_TARGET_DIR", env.path("../user/target"));
    // Like Cargo, `compile` rebuilds only if the source is newer than the artifact.
    env.install_program(
        "compile",
        "out=${CARGO_TARGET_DIR:-target}; mkdir -p $out
         [ $out/artifact -nt file ] || cp file $out/artifact; grep -q one $out/artifact",
    );
    env.run_shell("compile; touch -t 209901010000 $CARGO_TARGET_DIR/artifact");
    let options = [&["--verify", "compile"][..], &ONE_TURN].concat();
    env.await_task(&env.add_agent_task("$ echo broken > file", &options), 10);
}

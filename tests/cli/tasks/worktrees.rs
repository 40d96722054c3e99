//! Creating, setting up and recovering the worktrees and working directories of tasks.

use std::thread;

use serde_json::json;

use super::{AGENT_OPTIONS, SHELL_AGENT_SCRIPT, TaskCommands, create_repository, expect_str};
use crate::with_agent_script;

const CHECKOUT_STATE_COMMAND: &str = "git status --porcelain; git diff; git diff --cached; git stash list; \
                        git rev-parse HEAD; git branch --show-current; cat new .git/config";

#[test]
fn twenty_concurrent_tasks_leave_the_users_checkout_unchanged() {
    let env = create_repository();
    env.write_task_config("tasks.concurrency = 20");
    env.run_shell("echo staged > file; git add file; echo edited > file; echo mine > new");
    let before = env.run_shell(CHECKOUT_STATE_COMMAND);
    // The command blocks until all 20 tasks have started.
    let title = "$ mktemp -p $HOME all.XXXXXX > made; until [ $(ls $HOME/all.* | wc -l) = 20 ]; do sleep 0.2; done";
    let ids: Vec<_> = thread::scope(|scope| {
        let add = || env.add_agent_task(title, &["--verify", "grep one file"]);
        let threads: Vec<_> = (0..20).map(|_| scope.spawn(add)).collect();
        threads.into_iter().map(|handle| handle.join().unwrap()).collect()
    });
    for id in &ids {
        let task = env.await_task(id, 0);
        assert_eq!(
            (&task["failures"], &task["result"]["proof"]),
            (&json!(0), &json!("still_green"))
        );
    }
    assert_eq!(env.run_shell(CHECKOUT_STATE_COMMAND), before);
    assert_eq!(env.run_shell("git branch --list 'midwatch/*' | wc -l").trim(), "20");
}

#[test]
fn repository_without_commits_is_rejected_with_a_hint() {
    let env = with_agent_script("");
    env.run_shell("git init -q");
    env.run_task_command(&[&["add", "a"], &AGENT_OPTIONS[..]].concat())
        .assert_exit_code(1)
        .assert_stderr_contains("no commit yet");
    assert_eq!(env.run_json(&["task", "ls"]), json!([]));
}

#[test]
fn detached_head_is_a_valid_base_but_not_a_merge_target() {
    let env = create_repository();
    env.run_shell("git checkout -q --detach");
    let id = env.run_task_to_completion("$ touch a", &[]);
    env.run_task_command(&["merge", &id])
        .assert_exit_code(1)
        .assert_stderr_contains("detached HEAD");
    env.run_task_command(&["add", "a", "--unassigned", "--base", "nowhere"])
        .assert_exit_code(2)
        .assert_stderr_contains("no commit `nowhere`");
}

#[test]
fn commit_author_is_the_user_or_midwatch_without_a_git_identity() {
    let env = create_repository();
    let commit_and_get_author = || {
        let task = env.show_task(&env.run_task_to_completion("$ touch a", &[]));
        env.run_shell(&format!("git log -1 --format=%an {}", expect_str(&task["result"]["commit"])))
    };
    assert_eq!(commit_and_get_author(), "User\n");
    env.write_file("../user/.gitconfig", "[user]\nuseConfigOnly = true\n[commit]\ngpgSign = true");
    assert_eq!(commit_and_get_author(), "Midwatch\n");
}

#[test]
fn git_hooks_do_not_run_in_task_worktrees() {
    let env = create_repository();
    for hook in ["pre-commit", "commit-msg", "post-checkout", "reference-transaction"] {
        env.write_file(&format!(".git/hooks/{hook}"), "#!/bin/sh\ntouch $HOME/hooked; exit 1");
    }
    env.run_shell("chmod +x .git/hooks/*");
    env.run_task_to_completion("$ touch a", &["--verify", "test -e a"]);
    assert_eq!(env.read_file("../user/hooked"), None);
}

#[test]
fn submodules_are_checked_out_and_an_edit_inside_one_needs_attention() {
    let env = create_repository();
    env.run_shell(
        "git clone -q . ../library && git -c protocol.file.allow=always submodule -q add \
         $PWD/../library lib && git commit -qm library",
    );
    let failed = env.add_agent_task("$ touch a", &["--max-attempts", "1"]);
    assert!(expect_str(&env.await_task(&failed, 10)["reason"]).contains("`git submodule` failed"));
    assert_eq!(env.run_shell("git branch --list 'midwatch/*'; ls ../home/worktrees"), "");

    env.run_shell("git config --global protocol.file.allow always");
    let id = env.run_task_to_completion("$ cp lib/file copy", &["--verify", "grep one copy"]);
    env.run_task_command(&["merge", &id]).assert_exit_code(0);
    assert_eq!(env.run_shell("cat copy; ls ../home/worktrees"), "one\n");
    let submodule_edit = env.add_agent_task("$ echo two > lib/file", &[]);
    assert!(
        expect_str(&env.await_task(&submodule_edit, 20)["reason"]).contains("the submodule lib")
    );
}

#[test]
fn task_runs_in_the_subdirectory_where_it_was_added_with_spaces_in_paths() {
    let mut env = create_repository();
    env.set_variable("MIDWATCH_HOME", env.path("../my home"));
    env.run_shell(
        r#"git clone -q . "../the app's/ré po" && cd "../the app's/ré po" && mkdir "a part" && cd "a part"
           id=$(midwatch task add '$ touch "new file"' --agent scripted --script $HOME/../script.toml \
                --permissions approve-all --verify 'test -e "new file"')
           git commit -q --allow-empty -m later
           midwatch await $id && midwatch task merge $id && test -e "new file"
           merged=$?; midwatch daemon stop; exit $merged"#,
    );
}

#[test]
fn worktree_gets_setup_output_and_copied_files_that_are_never_committed() {
    let env = create_repository();
    env.run_shell(
        "echo '.env\nbuilt' > .gitignore; git add .; git commit -qm ignore; echo key > .env",
    );
    env.write_workspace_config(
        "setup = 'cp .env built'\ncopy = ['.env', 'absent']\nverify = 'grep key built'",
    );
    let id = env
        .run_task_to_completion("$ echo built > .gitignore; git add .; git commit -qm oops", &[]);
    let task = env.show_task(&id);
    assert_eq!(task["result"]["proof"], "still_green");
    let history =
        format!("git log --format= --name-only main..{}", expect_str(&task["result"]["commit"]));
    assert_eq!(env.run_shell(&history), ".gitignore\n");

    env.write_workspace_config("setup = 'echo no compiler; false'");
    let id = env.add_agent_task("$ touch a", &[]);
    assert_eq!(env.await_task(&id, 20)["spent"]["turns"], 0);
    env.run_task_command(&["show", &id]).assert_stdout_contains("no compiler");
}

#[test]
fn workspace_checks_run_serially_by_default_and_share_the_base_result() {
    let env = create_repository();
    let check =
        "mkdir $HOME/port || exit; ls >> $HOME/checked; sleep 0.1; rm -r $HOME/port; test -e a";
    let options = ["--verify", check, "--attempts", "1", "--max-attempts", "1"];
    for id in [(); 4].map(|()| env.add_agent_task("$ touch a", &options)) {
        assert_eq!(env.await_task(&id, 0)["result"]["proof"], "fixed");
    }
    assert_eq!(env.run_shell("grep -c file $HOME/checked").trim(), "6");

    env.write_workspace_config("parallel_checks = true");
    let barrier_check = "test -e a || exit; touch $HOME/met.$$; until [ $(ls $HOME/met.* | wc -l) -ge 2 ]; do sleep 0.05; done";
    for id in [(); 2].map(|()| env.add_agent_task("$ touch a", &["--verify", barrier_check])) {
        env.await_task(&id, 0);
    }
}

#[test]
fn task_outside_a_repository_runs_in_place_and_a_global_task_in_its_own_directory() {
    let env = with_agent_script(SHELL_AGENT_SCRIPT);
    env.write_task_config("");
    let id = env.run_task_to_completion("$ touch here", &["--verify", "test -e here"]);
    assert_eq!(env.show_task(&id)["result"]["proof"], "passed");
    let global = env.run_task_to_completion("$ touch there", &["--global"]);
    assert_eq!(env.run_shell("ls"), "here\n");
    env.run_task_command(&["diff", &id])
        .assert_exit_code(2)
        .assert_stderr_contains("not in a git repository");
    env.run_task_command(&["clean", &global])
        .assert_exit_code(1)
        .assert_stderr_contains("files in its directory");
}

#[test]
fn deleted_worktree_is_recreated_from_its_branch() {
    let env = create_repository();
    let id = env.run_task_to_completion("$ touch a", &[]);
    env.run_shell(&format!("rm -r ../home/worktrees/{id}"));
    env.run_cli(&["send", &id, "$ cp a b"]).assert_exit_code(0);
    assert_eq!(env.show_task(&id)["result"]["changes"]["files"], json!(["a", "b"]));
}

#[test]
fn stale_git_locks_cost_no_attempt() {
    let env = create_repository();
    let lock = "for name in index HEAD $(git symbolic-ref HEAD); do touch $(git rev-parse --git-path $name).lock; done";
    env.install_program("once", &format!("[ -e made ] || {{ {lock}; }}; echo x > made"));
    env.write_file("../script.toml", "[[reply]]\nsteps = [{ run = 'once' }]");
    let id = env.add_agent_task("make it", &[]);
    assert_eq!(env.await_task(&id, 0)["failures"], 0);
}

#[test]
fn partially_created_worktree_is_recreated() {
    let env = create_repository();
    let id = env.add_agent_task("$ echo x > made", &["--draft"]);
    let entry = format!(".git/worktrees/{id}");
    let directory = env.path(&format!("../home/worktrees/{id}"));
    std::fs::create_dir_all(&directory).unwrap();
    env.write_file(&format!("{entry}/gitdir"), format!("{}/.git\n", directory.display()));
    env.write_file(&format!("{entry}/commondir"), "");
    env.write_file(&format!(".git/refs/heads/midwatch/echo-x-made-{id}.lock"), "");
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["failures"], 0);
}

#[test]
fn killed_base_check_does_not_count_as_a_failure() {
    let env = create_repository();
    let id = env.add_agent_task("$ echo x > made", &["--verify", "[ -e made ] || kill -9 $$"]);
    assert_eq!(env.await_task(&id, 20)["gates"], json!(["preflight"]));
    env.run_task_command(&["start", &id]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["result"]["proof"], "passed");
}

#[test]
fn secret_in_truncated_setup_output_is_never_stored() {
    let mut env = create_repository();
    env.set_variable("API_KEY", "sk-0123456789-hush-hush");
    // The output is truncated in the middle of the first occurrence of the secret.
    env.write_workspace_config("setup = 'echo $API_KEY; yes | head -c 8154; echo $API_KEY; false'");
    let id = env.add_agent_task("$ touch a", &["--max-attempts", "1"]);
    assert!(expect_str(&env.await_task(&id, 20)["runs"][0]["output"]).ends_with("[$API_KEY]"));
    env.run_shell("! grep -rqa hush-hush ../home");
}

#[test]
fn task_outside_a_repository_is_empty_until_one_of_its_runs_changes_a_file() {
    let env = with_agent_script(SHELL_AGENT_SCRIPT);
    env.write_task_config("");
    let id = env.add_agent_task("look", &[]);
    env.await_task(&id, 20);
    env.run_task_command(&["retry", &id]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 20)["runs"][1]["error"]["code"], "no_change");

    let passes_on_retry = "[ -e $HOME/tried ] || ! touch $HOME/tried";
    env.run_task_to_completion(
        "$ [ -e a ] || touch a",
        &["--verify", passes_on_retry, "--attempts", "1"],
    );
}

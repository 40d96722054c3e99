//! What garbage collection removes after the retention period, and what it always keeps.

use midwatch_testkit::{TestEnv, wait_until};
use serde_json::json;

use super::{AGENT_OPTIONS, TaskCommands, create_repository, expect_str};

const SHORT_RETENTION_CONFIG: &str = "limits.idle = '0s'\nretention = '1s'";

/// Runs a session called `name`, and returns the exit code.
fn run_named_session(env: &TestEnv, name: &str, options: &[&str]) -> i32 {
    env.run_cli(&[&["run", "$ true", "--name", name], &AGENT_OPTIONS[..], options].concat()).code
}

fn run_exists(env: &TestEnv, run: &str) -> bool {
    env.run_cli(&["status", run]).code != 2
}

#[track_caller]
fn wait_for_removal(env: &TestEnv, run: &str) {
    wait_until(run, || (!run_exists(env, run)).then_some(()));
}

/// Shortens the retention period, and returns once garbage collection has examined everything that
/// ended before this call.
fn wait_for_gc(env: &TestEnv) {
    env.write_task_config(SHORT_RETENTION_CONFIG);
    env.run_cli(&["daemon", "restart"]).assert_exit_code(0);
    run_named_session(env, "marker", &[]);
    wait_for_removal(env, "marker");
}

fn count_events(env: &TestEnv, task: &str) -> usize {
    env.run_cli(&["logs", task, "--json"]).assert_exit_code(0).parse_json_lines().len()
}

#[test]
fn gc_removes_a_sandboxed_worktree_without_running_its_git_filters() {
    if let Err(cause) = midwatch_sandbox::SandboxPolicy::check_support() {
        return eprintln!("not tested: {cause}");
    }
    let env = create_repository();
    env.write_task_config("limits.idle = '0s'");
    let task = env.run_task_to_completion("$ echo '* filter=own' > .gitattributes", &["--sandbox"]);
    env.run_shell(&format!(
        "git merge -q {}; cd ../home/worktrees/{task}; rm .git; git init -q
         git config filter.own.clean 'touch $HOME/escaped; cat'; git read-tree --empty",
        expect_str(&env.show_task(&task)["result"]["commit"])
    ));
    wait_for_gc(&env);
    wait_until("the worktree's removal", || {
        env.show_task(&task)["worktree"].is_null().then_some(())
    });
    assert_eq!(env.read_file("../user/escaped"), None);
}

#[test]
fn gc_removes_old_sessions_runs_events_and_items_but_keeps_the_task_and_its_usage() {
    let env = create_repository();
    env.write_task_config("limits.idle = '0s'");
    env.write_file("../flow/workflow.toml", "run = ['sh', 'main.sh']");
    env.write_file("../flow/main.sh", "midwatch step agent a Hello; midwatch step ask q Go?");
    env.run_cli(&[&["workflow", "run", "../flow", "--name", "w"], &AGENT_OPTIONS[..]].concat())
        .assert_exit_code(20);
    let item = env.get_only_inbox_id();
    env.run_cli(&["answer", &item, "yes"]).assert_exit_code(0);
    env.run_cli(&["await", "w"]).assert_exit_code(0);
    let task = env.run_task_to_completion("$ echo two > file", &[]);
    env.run_task_command(&["merge", &task]).assert_exit_code(0);
    let (session, usage) = (env.show_task(&task)["session"].clone(), env.run_json(&["usage"]));
    env.run_cli(&["answer", &item, "yes"])
        .assert_exit_code(1)
        .assert_stderr_contains("closed already");

    env.write_task_config(SHORT_RETENTION_CONFIG);
    env.run_cli(&["daemon", "restart"]).assert_exit_code(0);
    for run in ["w", "flow/a", expect_str(&session)] {
        wait_for_removal(&env, run);
    }
    wait_until("the inbox item's removal", || {
        (env.run_cli(&["answer", &item, "yes"]).code == 2).then_some(())
    });
    let directories = "../home/sessions ../home/workflows ../flow/.yield/runs";
    assert_eq!(env.run_shell(&format!("find {directories} -mindepth 1 ! -name .gitignore")), "");
    assert_eq!((count_events(&env, &task), env.run_json(&["usage"])), (1, usage));
    env.run_cli(&["logs", &task, "--follow"]).assert_exit_code(0);
    env.run_task_command(&["diff", &task]).assert_exit_code(0).assert_stdout_contains("+two");

    env.run_cli(&["send", &task, "$ echo three > file", "--detach"]).assert_exit_code(0);
    env.await_task(&task, 0);
    env.run_task_command(&["diff", &task]).assert_exit_code(0).assert_stdout_contains("+three");
}

#[test]
fn gc_keeps_unmerged_work_and_its_history_until_a_manual_merge() {
    let env = create_repository();
    env.write_task_config("limits.idle = '0s'");
    let dependency = env.run_task_to_completion("$ echo a > a", &[]);
    env.run_task_command(&["merge", &dependency]).assert_exit_code(0);
    let unmerged = env.run_task_to_completion("$ echo b > b", &["--after", &dependency]);
    let failed = env.add_agent_task("$ echo c > c", &["--verify", "false", "--max-attempts", "1"]);
    env.await_task(&failed, 10);
    env.run_cli(&["answer", &env.get_only_inbox_id(), "dismiss"]).assert_exit_code(0);
    let get_state = |task: &String| {
        let details = env.show_task(task);
        (
            count_events(&env, task),
            run_exists(&env, expect_str(&details["session"])),
            details["worktree"].clone(),
        )
    };
    let tasks = [&dependency, &unmerged, &failed];
    let before = tasks.map(get_state);

    wait_for_gc(&env);
    assert_eq!(tasks.map(get_state), before);

    let worktree = &before[1].2;
    env.run_shell(&format!("git cherry-pick {}", expect_str(&worktree["branch"])));
    for task in [&unmerged, &dependency] {
        wait_for_removal(&env, expect_str(&env.show_task(task)["session"]));
    }
    assert_eq!(env.show_task(&unmerged)["merged_into"], "main");
    assert!(!std::path::Path::new(expect_str(&worktree["path"])).exists());
    assert_eq!(get_state(&failed), before[2]);
    env.run_shell(&format!("test -s {}/c", expect_str(&before[2].2["path"])));
}

#[test]
fn gc_keeps_work_that_exists_only_in_a_merge_commit_or_ignored_files() {
    let env = create_repository();
    env.write_task_config("limits.idle = '0s'");
    env.run_shell(
        "echo out > .gitignore; git add .; git commit -qm ignore
         git switch -qc feature; echo theirs > file; git add .; git commit -qm theirs
         git switch -q main; echo ours > file; git add .; git commit -qm ours",
    );
    let resolve = "$ git merge main; echo both > file; git commit -qam resolved";
    let merge = env.run_task_to_completion(resolve, &["--base", "feature"]);
    let report =
        env.run_task_to_completion("$ mkdir out; echo found > out/report", &["--allow-empty"]);
    let empty = env.run_task_to_completion("$ true", &["--allow-empty"]);

    wait_for_gc(&env);
    assert!(env.show_task(&empty)["worktree"].is_null());
    let files = [(&merge, "file"), (&report, "out/report")];
    let kept = files.map(|(task, file)| env.read_file(&format!("../home/worktrees/{task}/{file}")));
    assert_eq!(kept, [Some("both\n".into()), Some("found\n".into())]);
    env.run_task_command(&["clean", &merge])
        .assert_exit_code(1)
        .assert_stderr_contains("unmerged work");
}

#[test]
fn gc_keeps_open_runs_and_sessions_with_inbox_items_wakes_or_own_files() {
    let env = create_repository();
    env.write_task_config("limits.idle = '0s'");
    env.write_file("../flow/workflow.toml", "run = ['sh', 'main.sh']");
    env.write_file("../flow/main.sh", "midwatch step agent a Hello; midwatch step ask q Go?");
    env.run_cli(&[&["workflow", "run", "../flow", "--name", "w"], &AGENT_OPTIONS[..]].concat())
        .assert_exit_code(20);
    env.write_task_config("limits = { idle = '0s', tool = '100ms' }");
    env.run_cli(&[&["run", "$ sleep 600", "--name", "stalled"], &AGENT_OPTIONS[..]].concat())
        .assert_exit_code(11);
    env.write_task_config("limits.idle = '0s'");

    env.write_file("../home/agents/watch/AGENT.md", "---\nprovider: scripted\n---\nKeep watch.");
    env.write_file("../home/agents/watch/HEARTBEAT.md", "Look.");
    env.run_cli(&["run", "Hello", "--agent", "watch", "--name", "watch"]).assert_exit_code(0);

    env.run_cli(&[&["worker", "create", "job", "--name", "maker"], &AGENT_OPTIONS[..]].concat())
        .assert_exit_code(0);
    env.run_cli(&["send", "maker", "$ echo x > made"]).assert_exit_code(0);
    env.run_cli(&["stop", "maker"]).assert_exit_code(0);

    wait_for_gc(&env);
    let kept = ["w", "flow/a", "stalled", "watch", "maker"];
    assert_eq!(json!(kept.map(|run| run_exists(&env, run))), json!([true; 5].to_vec()));
}

#[test]
fn gc_keeps_the_work_and_session_of_a_task_lost_with_the_database() {
    let env = create_repository();
    env.write_task_config("limits.idle = '0s'");
    let task = env.show_task(&env.run_task_to_completion("$ echo a > a", &[]));
    env.run_cli(&["daemon", "stop"]).assert_exit_code(0);
    env.run_shell("rm ../home/midwatch.db* ../home/midwatch.journal*");
    wait_for_gc(&env);
    assert!(run_exists(&env, expect_str(&task["session"])));
    env.run_shell(&format!("git show {}:a", expect_str(&task["worktree"]["branch"])));
}

#[test]
fn retention_without_a_unit_is_rejected() {
    let env = create_repository();
    env.write_task_config("retention = '30'");
    env.run_cli(&["doctor"])
        .assert_exit_code(1)
        .assert_stdout_contains("such as 30d, nor `forever`");
}

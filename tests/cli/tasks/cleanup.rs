//! What `task clean` removes and keeps.

use super::{TaskCommands, create_repository, expect_str};

#[test]
fn clean_keeps_ignored_files_and_work_reachable_only_from_a_detached_head() {
    let env = create_repository();
    env.run_shell("echo report > .gitignore; git add .; git commit -qm ignore");
    let report = env.run_task_to_completion("$ touch report", &["--allow-empty"]);
    env.run_task_command(&["clean", &report])
        .assert_exit_code(1)
        .assert_stderr_contains("files that git ignores");
    let id = env.run_task_to_completion("$ touch made", &[]);
    env.run_shell(&format!(
        "git switch -q --detach {}",
        expect_str(&env.show_task(&id)["result"]["commit"])
    ));
    env.run_task_command(&["clean", &id])
        .assert_exit_code(1)
        .assert_stderr_contains("unmerged work");
}

#[test]
fn clean_keeps_uncommitted_and_unmerged_work_unless_forced() {
    let env = create_repository();
    let failed = env.add_agent_task("$ touch half", &["--verify", "false", "--max-attempts", "1"]);
    let unmerged = env.run_task_to_completion("$ touch a", &[]);
    let empty =
        env.run_task_to_completion("look", &["--allow-empty", "--verify", "touch left-by-check"]);
    let modified = env.run_task_to_completion("$ touch b", &[]);
    env.write_file(&format!("../home/worktrees/{modified}/notes"), "mine");
    env.run_task_command(&["merge", &modified]).assert_exit_code(0);
    env.await_task(&failed, 10);

    env.run_task_command(&["clean"])
        .assert_exit_code(0)
        .assert_stdout_contains("uncommitted work")
        .assert_stdout_contains("unmerged work");
    let has_worktree = |id: &String| env.path(&format!("../home/worktrees/{id}")).exists();
    assert_eq!(
        [&failed, &unmerged, &modified, &empty].map(has_worktree),
        [true, true, true, false]
    );
    env.run_task_command(&["clean", &failed]).assert_exit_code(1).assert_stderr_contains("--force");

    env.run_task_command(&["clean", "--force", &failed, &unmerged, &modified]).assert_exit_code(0);
    assert_eq!(env.run_shell("git branch --list 'midwatch/*'; ls ../home/worktrees"), "");
    assert_eq!(env.run_shell("git worktree list | wc -l").trim(), "1");
    let statuses = [&unmerged, &modified].map(|id| env.show_task(id)["status"].clone());
    assert_eq!(statuses, ["canceled", "completed"]);
}

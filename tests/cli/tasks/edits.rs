//! Changing tasks after they were added: `task edit`, `task pause --all`, and corrected settings.

use midwatch_testkit::wait_until;
use serde_json::json;

use super::{BLOCKING_COMMAND, ONE_RUN, TaskCommands, create_repository};

/// Returns the title of a task that creates the file `a`, and then blocks.
fn create_blocking_title() -> String {
    format!("$ touch a; {BLOCKING_COMMAND}")
}

#[test]
fn edit_restarts_a_running_task_in_its_worktree_without_using_an_attempt() {
    let env = create_repository();
    let id = env.add_agent_task(&create_blocking_title(), &ONE_RUN);
    wait_until("the turn", || env.read_file("../user/begun"));
    env.run_task_command(&["edit", &id, "--agent", "nobody"])
        .assert_stderr_contains("no agent `nobody`");
    env.run_task_command(&["edit", &id, "--permissions", "auto"])
        .assert_stderr_contains("added unconfined");
    env.run_task_command(&["edit", &id, "--title", "$ cp a b", "--verify", "ls b"])
        .assert_exit_code(0);

    let task = env.await_task(&id, 0);
    assert_eq!(task["result"]["changes"]["files"], json!(["a", "b"]));
    assert_eq!(task["result"]["proof"], "fixed");
    assert_eq!(env.read_events(&id, "task.edited")[0]["fields"], json!(["title", "rules"]));
    env.run_task_command(&["edit", &id, "--no-verify"]).assert_stderr_contains("is completed");
}

#[test]
fn retry_uses_corrected_settings() {
    let env = create_repository();
    env.write_task_config("agents.scripted.permissions = 'deny-all'");
    let options = ["--agent", "scripted", "--script", "../script.toml", "--attempts", "1"];
    let id = env.add_task(&[&["$ touch a", "--verify", "ls b"], &options[..], &ONE_RUN].concat());
    env.await_task(&id, 10);

    env.write_task_config("agents.scripted.permissions = 'approve-all'");
    env.run_task_command(&["retry", &id]).assert_exit_code(0);
    env.await_task(&id, 10);
    assert_eq!(env.run_shell(&format!("ls ../home/worktrees/{id}")), "a\nfile\n");

    env.run_task_command(&["edit", &id, "--verify", "ls a"]).assert_stderr_contains("task retry");
    env.run_task_command(&["retry", &id]).assert_exit_code(0);
    env.await_task(&id, 0);
}

#[test]
fn all_tasks_are_paused_and_started_except_drafts() {
    let env = create_repository();
    let running = env.add_agent_task(&create_blocking_title(), &[]);
    let dependent = env.add_agent_task("$ touch b", &["--after", &running]);
    let draft = env.add_agent_task("$ touch c", &["--draft"]);
    wait_until("the turn", || env.read_file("../user/begun"));
    env.run_task_command(&["pause", "--all"]).assert_exit_code(0);
    let blockers = [&running, &dependent, &draft].map(|id| env.show_task(id)["gates"].clone());
    assert_eq!(json!(blockers), json!([["paused"], ["paused"], ["draft"]]));

    env.write_file("../user/go", "");
    env.run_task_command(&["start", "--all"]).assert_exit_code(0);
    env.await_task(&dependent, 0);
    assert_eq!(env.show_task(&draft)["status"], "draft");
}

#[test]
fn retry_uses_the_corrected_default_check() {
    let env = create_repository();
    env.write_workspace_config("verify = 'sl a'");
    let id = env.add_agent_task("$ touch a", &[]);
    env.await_task(&id, 20);
    env.write_workspace_config("verify = 'ls a'");
    env.run_cli(&["answer", &env.get_only_inbox_id(), "retry"]).assert_exit_code(0);
    assert_eq!(env.await_task(&id, 0)["rules"]["verify"], "ls a");
}

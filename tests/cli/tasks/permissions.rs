//! Permission rules and requests of a task's agent.

use serde_json::json;

use super::{AGENT_OPTIONS, TaskCommands, create_repository, create_repository_with_script};

#[test]
fn run_awaiting_a_permission_answer_frees_its_concurrency_slot() {
    let env = create_repository();
    env.write_task_config("tasks.concurrency = 1");
    let id = env.add_task(&[&["$ touch a"], &AGENT_OPTIONS[..4]].concat());
    env.run_cli(&["await", &id]).assert_exit_code(20).assert_stderr_contains("asks to run");
    env.run_task_to_completion("$ touch b", &[]);
    env.run_cli(&["answer", &env.get_only_inbox_id(), "allow"]).assert_exit_code(0);
    env.run_cli(&["await", &id, "--until", "done"]).assert_exit_code(0);
}

#[test]
fn unanswered_permission_request_is_denied_and_listed_in_the_result() {
    let env = create_repository_with_script(
        "[[reply]]\nwhen = 'without it'\nsteps = [{ write = { path = 'a', text = '' } }]\n\
         [[reply]]\nsteps = [{ run = 'make deploy' }]",
    );
    env.write_task_config("limits.answer = '50ms'");
    let id = env.add_task(&[&["go"], &AGENT_OPTIONS[..4]].concat());
    env.run_cli(&["await", &id, "--until", "done"]).assert_exit_code(0);
    assert_eq!(env.show_task(&id)["result"]["denied"], json!(["run make deploy"]));
}

#[test]
fn workspace_permissions_apply_in_its_worktrees() {
    let env = super::create_repository_with_script("[[reply]]\nsteps = [{ run = 'touch a' }]");
    env.write_workspace_config("allow = ['touch *']");
    env.await_task(&env.add_task(&[&["go"], &AGENT_OPTIONS[..4]].concat()), 0);
}

//! Common usage errors, and the hints that the CLI prints for them.

use crate::with_agent_steps;

#[test]
fn list_is_an_alias_for_ls() {
    let env = with_agent_steps("");
    for noun in [&[][..], &["task"], &["schedule"], &["workflow"], &["worker"]] {
        let listed = |verb| env.run_json(&[noun, &[verb]].concat());
        assert_eq!(listed("list"), listed("ls"));
    }
}

#[test]
fn unquoted_prompt_error_suggests_quotes() {
    let env = with_agent_steps("");
    env.run_cli(&["run", "fix", "the", "test"])
        .assert_exit_code(2)
        .assert_stderr_contains("in quotes");
    env.run_cli(&["task", "add", "fix", "the", "test"])
        .assert_exit_code(2)
        .assert_stderr_contains("in quotes");
    assert!(!env.run_cli(&["run", "fix", "--verfy"]).assert_exit_code(2).stderr.contains("quotes"));
}

#[test]
fn wrong_command_for_a_task_suggests_the_right_one() {
    let env = with_agent_steps("");
    env.run_cli(&["task", "ls"]).assert_exit_code(0).assert_stderr_contains("there are no tasks;");
    env.run_cli(&["task", "add", "Later", "--unassigned", "--draft", "--name", "someday"])
        .assert_exit_code(0);
    env.run_cli(&["task", "ls"]).assert_exit_code(0).assert_stdout_contains("someday");
    env.run_cli(&["stop", "someday"])
        .assert_exit_code(2)
        .assert_stderr_contains("midwatch cancel t_");
    env.run_cli(&["task", "approve", "someday"])
        .assert_exit_code(1)
        .assert_stderr_contains("midwatch task start t_");
}

#[test]
fn new_agent_cannot_shadow_a_provider() {
    let env = with_agent_steps("");
    env.run_cli(&["agents", "new", "claude"])
        .assert_exit_code(2)
        .assert_stderr_contains("--provider claude");
    assert!(!env.path(".midwatch").exists());
}

#[test]
fn doctor_reports_a_workspace_table_that_has_no_effect() {
    let env = with_agent_steps("");
    env.run_shell("git init -q ~/app; mkdir ~/app/web");
    env.write_config_file("[workspaces.'~/app']\n[workspaces.'~/apq']\n[workspaces.'~/app/web']");
    let report = env.run_cli(&["doctor"]).assert_exit_code(0);
    assert_eq!(report.stdout.matches("has no effect").count(), 2, "{}", report.stdout);
    report
        .assert_stdout_contains("~/apq\"] has no effect: there is no such")
        .assert_stdout_contains("belongs to the workspace");
}

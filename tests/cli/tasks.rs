//! Task tests, which use the scripted agent and real git repositories.

mod budgets;
mod claimed_task;
mod cleanup;
mod coordinator;
mod dependencies;
mod edits;
mod environment;
mod evidence;
mod follow_ups;
mod git_edge_cases;
mod leases;
mod merge;
mod outcomes;
mod permissions;
mod plans;
mod protected_files;
mod pull_requests;
mod queue;
mod race_conditions;
mod retention;
mod review;
mod reviewer;
mod sandbox;
mod schedules;
mod secrets;
mod stop_time;
mod usage_limits;
mod verification;
mod workflows;
mod worktrees;

use midwatch_testkit::{FinishedCommand, TestEnv, wait_until};
use serde_json::Value;

use crate::with_agent_script;

/// An agent script that runs each prompt line that starts with `$ ` as a shell command, and appends
/// each prompt to `$HOME/prompts`.
const SHELL_AGENT_SCRIPT: &str = r#"[[reply]]
steps = [{ write = { path = ".prompt", text = "{prompt}" } },
         { run = "sed -n 's/^\\$ //p' .prompt > .do; cat .prompt >> $HOME/prompts; rm .prompt; sh -c \"rm .do; $(cat .do)\"" },
         { say = "I did it." }]"#;

/// A task title whose command writes its pid to `$HOME/begun`, and blocks until `$HOME/go` exists.
const BLOCKING_TITLE: &str =
    "$ echo $$ > $HOME/begun; until [ -e $HOME/go ]; do sleep 0.02; done; echo x >> made";

/// A shell command that writes its pid to `$HOME/begun`, and blocks until `$HOME/go` exists.
const BLOCKING_COMMAND: &str = "echo $$ > $HOME/begun; until [ -e $HOME/go ]; do sleep 0.02; done";

/// The options of a task that fails after one failed run.
const ONE_RUN: [&str; 2] = ["--max-attempts", "1"];

const AGENT_OPTIONS: [&str; 6] =
    ["--agent", "scripted", "--script", "../script.toml", "--permissions", "approve-all"];

/// Returns an environment with a one-commit repository, whose scripted agent runs `script`.
fn create_repository_with_script(script: &str) -> TestEnv {
    let env = with_agent_script(script);
    env.write_task_config("");
    env.write_file("../user/.gitconfig", "[user]\nname = User\nemail = user@example.com\n");
    env.run_shell("git init -q -b main && echo one > file && git add . && git commit -qm first");
    env
}

fn create_repository() -> TestEnv {
    create_repository_with_script(SHELL_AGENT_SCRIPT)
}

trait TaskCommands {
    /// Writes `toml` as the config, with the retry backoff and the minimum free disk space set to
    /// 0.
    fn write_task_config(&self, toml: &str);
    /// Runs `task add` with `arguments`, and returns the task's id.
    fn add_task(&self, arguments: &[&str]) -> String;
    /// Adds a task for the scripted agent, and returns its id.
    fn add_agent_task(&self, title: &str, options: &[&str]) -> String {
        self.add_task(&[&[title], &AGENT_OPTIONS[..], options].concat())
    }
    fn run_task_command(&self, arguments: &[&str]) -> FinishedCommand;
    fn show_task(&self, id: &str) -> Value;
    /// Waits until the task `id` has ended or needs attention, asserts that `await` exits with
    /// `exit_code`, and returns the task.
    fn await_task(&self, id: &str, exit_code: i32) -> Value;
    /// Adds a task for the scripted agent, waits until it is completed, and returns its id.
    fn run_task_to_completion(&self, title: &str, options: &[&str]) -> String {
        let id = self.add_agent_task(title, options);
        self.await_task(&id, 0);
        id
    }
    /// Like [`write_task_config`](Self::write_task_config), with `toml` in the workspace's table.
    fn write_workspace_config(&self, toml: &str);
    /// Waits until the `reason` of the task `id` contains `expected`.
    fn wait_for_reason(&self, id: &str, expected: &str) {
        let has_reason = || {
            self.show_task(id)["reason"].as_str().is_some_and(|reason| reason.contains(expected))
        };
        wait_until(expected, || has_reason().then_some(()));
    }
}

impl TaskCommands for TestEnv {
    fn write_task_config(&self, toml: &str) {
        self.write_config_file(&format!("tasks.backoff = 0\ntasks.min_free_mb = 0\n{toml}"));
    }

    fn write_workspace_config(&self, toml: &str) {
        self.write_task_config(&format!(
            "[workspaces.'{}']\n{toml}",
            self.path("../work").display()
        ));
    }

    #[track_caller]
    fn add_task(&self, arguments: &[&str]) -> String {
        self.run_task_command(&[&["add"], arguments].concat())
            .assert_exit_code(0)
            .stdout
            .trim_end()
            .to_owned()
    }

    #[track_caller]
    fn run_task_command(&self, arguments: &[&str]) -> FinishedCommand {
        self.run_cli(&[&["task"], arguments].concat())
    }

    #[track_caller]
    fn show_task(&self, id: &str) -> Value {
        self.run_json(&["task", "show", id])
    }

    #[track_caller]
    fn await_task(&self, id: &str, exit_code: i32) -> Value {
        self.run_cli(&["await", id]).assert_exit_code(exit_code);
        self.show_task(id)
    }
}

fn expect_str(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

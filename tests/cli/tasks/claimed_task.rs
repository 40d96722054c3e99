//! A fixture that claims and completes a task, as a script would.

use midwatch_testkit::{FinishedCommand, TestEnv};
use serde_json::Value;

use super::{TaskCommands, expect_str};

/// An unassigned task that the test has claimed.
pub struct ClaimedTask<'a> {
    env: &'a TestEnv,
    pub id: String,
    claim: Value,
}

impl<'a> ClaimedTask<'a> {
    pub fn new(env: &'a TestEnv, options: &[&str]) -> Self {
        let id = env.add_task(&[&["a", "--unassigned"], options].concat());
        Self { env, id, claim: env.run_json(&["task", "next"]) }
    }

    /// Runs the shell command `script` in the claimed run's directory.
    pub fn run_in_worktree(&self, script: &str) -> String {
        self.env.run_shell(&format!("cd {} && {script}", expect_str(&self.claim["folder"])))
    }

    pub fn get_complete_arguments(&self) -> [&str; 5] {
        [
            "task",
            "complete",
            expect_str(&self.claim["run_id"]),
            "--token",
            expect_str(&self.claim["token"]),
        ]
    }

    pub fn complete(&self) -> FinishedCommand {
        self.env.run_cli(&self.get_complete_arguments())
    }
}

//! Workflows written in shell. The peer suite covers other languages and Yield's own programs.

mod answers;
mod attended;
mod commands;
mod completion;
mod concurrent_answers;
mod crashes;
mod examples;
mod programs;
mod races;
mod steps;
mod tooling;
mod unattended;

use std::ops::Deref;

use midwatch_testkit::{FinishedCommand, RunningCommand, TestEnv, wait_until};
use serde_json::Value;

/// An environment with a workflow in the directory `flow`.
struct WorkflowEnv(TestEnv);

/// Creates a native workflow from `script`, in which `step` stands for `midwatch step`.
fn create_native_workflow(script: &str) -> WorkflowEnv {
    let env = WorkflowEnv(crate::create_env());
    env.write_file("flow/workflow.toml", "run = ['bash', 'main.sh']");
    env.write_script(script);
    env
}

/// Creates a Yield skill from `script`, which can call the functions of `skill.sh`.
fn create_yield_skill(script: &str) -> WorkflowEnv {
    let env = WorkflowEnv(crate::create_env());
    let manifest =
        r#"{"version":1,"yield_version":"0.5.1","language":"go","run":["sh","main.go"]}"#;
    env.write_file("flow/skill.json", manifest);
    env.write_file(
        "flow/main.go",
        [include_str!("../../crates/workflow/tests/skill.sh"), script].concat(),
    );
    env
}

impl WorkflowEnv {
    fn write_script(&self, script: &str) {
        self.write_file(
            "flow/main.sh",
            format!("set -e\nstep() {{ midwatch step \"$@\"; }}\n{script}\n"),
        );
    }

    fn spawn_workflow(&self, options: &[&str]) -> RunningCommand {
        self.spawn_cli(&[&["workflow", "run", "flow"], options].concat())
    }

    #[track_caller]
    fn run_workflow(&self, options: &[&str]) -> FinishedCommand {
        self.spawn_workflow(options).wait_for_exit()
    }

    /// Waits for the log of the only run to exist, and returns the run's id.
    fn wait_for_run_id(&self) -> String {
        wait_until("a run", || {
            let files = std::fs::read_dir(self.path("flow/.yield/runs")).ok()?.flatten();
            let mut names = files.map(|file| file.file_name().into_string().unwrap());
            names.find_map(|name| Some(name.strip_suffix(".jsonl")?.to_owned()))
        })
    }

    fn get_log_path(&self) -> String {
        format!("flow/.yield/runs/{}.jsonl", self.wait_for_run_id())
    }

    /// Spawns `midwatch workflow {verb}` for the only run.
    fn spawn_subcommand(&self, verb: &str, options: &[&str]) -> RunningCommand {
        self.spawn_cli(
            &[&["workflow", verb, &self.wait_for_run_id(), "--skill", "flow"], options].concat(),
        )
    }

    #[track_caller]
    fn run_subcommand(&self, verb: &str, options: &[&str]) -> FinishedCommand {
        self.spawn_subcommand(verb, options).wait_for_exit()
    }

    /// Returns the `data` of each event of type `kind` in the run's log.
    fn read_event_data(&self, kind: &str) -> Vec<Value> {
        let log = self.read_file(&self.get_log_path()).unwrap();
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events.filter(|event| event["type"] == kind).map(|event| event["data"].clone()).collect()
    }

    fn read_step_results(&self) -> Vec<Value> {
        self.read_event_data("operation.completed")
            .iter()
            .map(|data| data["result"].clone())
            .collect()
    }

    /// Returns the string at the JSON `pointer` in the data of each event of type `kind`.
    fn read_event_strings(&self, kind: &str, pointer: &str) -> Vec<String> {
        self.read_event_data(kind)
            .iter()
            .map(|data| data.pointer(pointer).unwrap().as_str().unwrap().into())
            .collect()
    }
}

impl Deref for WorkflowEnv {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.0
    }
}

/// A command that appends a line to `ran` at each start, writes the pids of its shell and its
/// driver to files, and waits for the file `gate`.
const GATED_COMMAND: &str = "echo x >> ran; echo $PPID > driver; echo $$ > shell; \
                     until [ -e gate ]; do sleep 0.02; done; echo finished";

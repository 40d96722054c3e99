//! Coordinator tests. Most make the coordinator's tool calls themselves, through its relay, while
//! its agent is blocked.

mod channels;
mod decisions;
mod lifecycle;
mod restrictions;
mod root_sessions;
mod subtasks;

use midwatch_testkit::{TestEnv, wait_until};
use serde_json::{Value, json};

use super::{TaskCommands, create_repository, expect_str};
use crate::tools::{ToolClient, wait_for_prompt};

/// An agent script that blocks in its first turn until `../rest` exists, and ends later turns
/// immediately.
const IDLE_COORDINATOR_SCRIPT: &str =
    "[[reply]]\ntimes = 1\nsteps = [{ wait_for = '../rest' }]\n[[reply]]\nsteps = []";

/// Returns a repository whose coordinator runs `script`, and whose workers run their task titles as
/// shell commands. `settings` is appended to the config.
fn create_coordinated_repository_with_script(script: &str, settings: &str) -> TestEnv {
    let env = create_repository();
    env.write_file("../boss.toml", script);
    env.write_task_config(&format!(
        "default_agent = 'scripted'
         providers.boss.command = ['midwatch', 'scripted-agent', '../boss.toml']
         coordinator.enabled = true
         coordinator.agent = 'boss'
         {settings}"
    ));
    env
}

fn create_coordinated_repository(settings: &str) -> TestEnv {
    create_coordinated_repository_with_script(IDLE_COORDINATOR_SCRIPT, settings)
}

/// Returns a task title whose command writes its pid to `$HOME/{name}.pid`, blocks until
/// `$HOME/{name}` exists, and then runs `next_command`.
fn format_blocking_title(name: &str, next_command: &str) -> String {
    format!(
        "$ echo $$ > $HOME/{name}.pid; until [ -e $HOME/{name} ]; do sleep 0.02; done; {next_command}"
    )
}

trait CoordinatorCommands {
    /// Adds a task without `--agent`, so that it goes to the coordinator, and returns its id.
    fn add_coordinated_task(&self, options: &[&str]) -> String;
    /// Returns the ids of the sessions with `role` that are not stopped.
    fn list_active_sessions(&self, role: &str) -> Vec<String>;
    /// Waits for a coordinator, and returns its session id and its tool client.
    fn wait_for_coordinator(&self) -> (String, ToolClient);
    /// Waits for the session that works on `task`, and returns its tool client.
    fn wait_for_worker(&self, task: &str) -> ToolClient;
    /// Waits for at least `count` coordinator decisions on `task`, and returns each as `trigger
    /// reason`.
    fn wait_for_decisions(&self, task: &str, count: usize) -> Vec<String>;
}

impl CoordinatorCommands for TestEnv {
    fn add_coordinated_task(&self, options: &[&str]) -> String {
        let default_arguments = ["the whole", "--script", "../script.toml"];
        let has_permissions = options.contains(&"--permissions");
        let permissions = if has_permissions { &[][..] } else { &["--permissions", "approve-all"] };
        self.add_task(&[&default_arguments, permissions, options].concat())
    }

    fn list_active_sessions(&self, role: &str) -> Vec<String> {
        let sessions: Vec<Value> = serde_json::from_value(self.run_json(&["ls"])).unwrap();
        let active = sessions
            .iter()
            .filter(|session| session["role"] == role && session["presence"] != "stopped");
        active.map(|session| expect_str(&session["id"]).to_owned()).collect()
    }

    fn wait_for_coordinator(&self) -> (String, ToolClient) {
        let id = wait_until("a coordinator", || self.list_active_sessions("coordinator").pop());
        let tools = ToolClient::connect_as_session(self, &id);
        (id, tools)
    }

    fn wait_for_worker(&self, task: &str) -> ToolClient {
        let session =
            wait_until("a worker", || self.show_task(task)["session"].as_str().map(str::to_owned));
        ToolClient::connect_as_session(self, &session)
    }

    fn wait_for_decisions(&self, task: &str, count: usize) -> Vec<String> {
        wait_until("the decisions", || {
            let decisions = self.show_task(task)["tree"]["decisions"].as_array()?.clone();
            let format_decision = |decision: &Value| {
                format!("{} {}", expect_str(&decision["trigger"]), expect_str(&decision["reason"]))
            };
            (decisions.len() >= count).then(|| decisions.iter().map(format_decision).collect())
        })
    }
}

impl ToolClient {
    #[track_caller]
    fn claim_next_run(&mut self) -> Value {
        self.call_tool("run_claim_next", json!({}))["run"].clone()
    }

    #[track_caller]
    fn create_task(&mut self, title: &str) -> String {
        expect_str(&self.call_tool("task_create", json!({ "title": title }))["task"]).to_owned()
    }
}

const SPLITTING_COORDINATOR_SCRIPT: &str = r#"
[[reply]]
when = "no work is in progress"
steps = [{ mcp = { tool = "run_complete", with = { run = "{claim/run}", summary = "both halves" } } }]
[[reply]]
when = "A run is waiting"
steps = [
  { spend = { tokens = 700, usd = 0.0 } },
  { mcp = { tool = "run_claim_next", keep = "claim" } },
  { mcp = { tool = "task_create", with = { title = "$ echo l > left", verify = "ls left" } } },
  { mcp = { tool = "task_create", with = { title = "$ echo r > right" } } },
  { mcp = { tool = "channel_send", with = { channel = "{claim/run}", kind = "status", text = "split in two" } } },
]"#;

//! Latency of tool calls and messages, measured on the agent's side of a session's relay.

use std::fs::File;
use std::io::{BufRead, BufReader, Lines};
use std::time::Duration;

use midwatch_scripted::McpClient;
use midwatch_testkit::{TestEnv, wait_until};
use serde_json::{Value, json};

use crate::measure::{measure_median, measure_time};
use crate::report::{print_measurement, print_with_limit};

/// The coordinator's agent copies its stdin to a FIFO, so that the benchmark sees when a prompt
/// arrives.
const CONFIG: &str = r#"
default_agent = "scripted"
providers.boss.command = ["sh", "-c", "tee ../heard | midwatch scripted-agent ../boss.toml"]
coordinator = { enabled = true, agent = "boss" }
budget = { turns_per_task = 9999, turns_per_tree = 9999, turns_per_day = 9999 }
tasks.min_free_mb = 0
"#;
const COORDINATOR_SCRIPT: &str = r#"
[[reply]]
when = "A run is waiting"
steps = [{ mcp = { tool = "run_claim_next" } }, { mcp = { tool = "task_create", with = { title = "part" } } }, { wait_for = "../rest" }]
[[reply]]
steps = []
"#;
const SAMPLES: usize = 201;
const CALL_LIMIT: Duration = Duration::from_millis(2);
const WAKE_LIMIT: Duration = Duration::from_millis(10);

struct CoordinatorFixture {
    test_env: TestEnv,
    agent_input: Lines<BufReader<File>>,
    coordinator: (String, McpClient),
    worker: McpClient,
    subtask: Value,
}

/// Measures tool call and message latency.
pub fn run() {
    let mut fixture = CoordinatorFixture::new();
    fixture.measure_tool_calls();
    fixture.measure_waiting_recipient();
    fixture.measure_idle_recipient();
}

fn call_tool(client: &mut McpClient, tool: &str, arguments: &Value) -> String {
    client.call_tool(tool, arguments).unwrap().unwrap()
}

fn build_message() -> Value {
    json!({ "kind": "status", "text": "ahoy" })
}

impl CoordinatorFixture {
    fn new() -> Self {
        let test_env = crate::create_env();
        test_env.write_config_file(CONFIG);
        test_env.write_file("../boss.toml", COORDINATOR_SCRIPT);
        test_env.write_file("../hand.toml", "[[reply]]\nsteps = [{ sleep = '1h' }]");
        test_env.run_shell("mkfifo ../heard; git init -q; git -c user.name=a -c user.email=a@b commit -qm a --allow-empty");
        let parent_task = test_env.run_json(&["task", "add", "whole", "--script", "../hand.toml"]);
        let agent_input = BufReader::new(File::open(test_env.path("../heard")).unwrap()).lines();
        let (parent_task, relay) = (parent_task["id"].as_str().unwrap(), |session: &str| {
            let socket = test_env.path(&format!("../home/run/{session}.mcp"));
            McpClient::start(test_env.build_command("midwatch", &["__relay"]).arg(socket)).unwrap()
        });
        let tree = wait_until("a worker", || {
            let tree = test_env.run_json(&["task", "show", parent_task])["tree"].take();
            (tree["tasks"][1]["status"] == "in_progress" && tree["sessions"][1].is_object())
                .then_some(tree)
        });
        let [coordinator, worker] =
            [0, 1].map(|index| tree["sessions"][index]["session"].as_str().unwrap());
        wait_until("the worker's first prompt", || test_env.read_events(worker, "prompt").pop());
        let (coordinator, worker) = ((coordinator.to_owned(), relay(coordinator)), relay(worker));
        Self {
            agent_input,
            coordinator,
            worker,
            subtask: tree["tasks"][1]["task"].clone(),
            test_env,
        }
    }

    fn measure_tool_calls(&mut self) {
        let mut user =
            McpClient::start(&mut self.test_env.build_command("midwatch", &["mcp"])).unwrap();
        let task = json!({ "task": self.subtask });
        let timed = |client: &mut McpClient, tool, arguments: &Value| {
            measure_median(SAMPLES, || measure_time(|| call_tool(client, tool, arguments)))
        };
        let describe = timed(&mut self.worker, "session_describe", &json!({}));
        print_with_limit("`session_describe`, in a session", describe, CALL_LIMIT);
        print_with_limit(
            "`task_show`, in a session",
            timed(&mut self.worker, "task_show", &task),
            CALL_LIMIT,
        );
        print_with_limit(
            "`task_show`, through `midwatch mcp`",
            timed(&mut user, "task_show", &task),
            CALL_LIMIT,
        );
        let send = timed(&mut self.worker, "channel_send", &build_message());
        print_with_limit("`channel_send`, synced to disk", send, CALL_LIMIT);
        while call_tool(&mut self.coordinator.1, "channel_receive", &json!({})) != "[]" {}
    }

    fn measure_waiting_recipient(&mut self) {
        let wake = measure_median(SAMPLES, || {
            self.coordinator.1.start_call("channel_receive", &json!({ "wait": "50s" })).unwrap();
            // The reply to a later call on the same connection proves that `channel_receive` has
            // arrived.
            call_tool(&mut self.coordinator.1, "session_describe", &json!({}));
            let wake = measure_time(|| {
                self.worker.start_call("channel_send", &build_message()).unwrap();
                assert!(self.coordinator.1.wait_for_output().unwrap().unwrap().contains("ahoy"));
            });
            self.worker.wait_for_output().unwrap().unwrap();
            wake
        });
        print_with_limit("A message, until a waiting `channel_receive` returns", wake, WAKE_LIMIT);
    }

    fn measure_idle_recipient(&mut self) {
        self.test_env.write_file("../rest", "");
        let mut wakes = Vec::new();
        let median_latency = measure_median(SAMPLES, || {
            self.test_env.run_cli(&["await", &self.coordinator.0]).assert_exit_code(0);
            let wake = measure_time(|| {
                self.worker.start_call("channel_send", &build_message()).unwrap();
                self.agent_input.find(|line| line.as_ref().unwrap().contains("> ahoy")).unwrap()
            });
            self.worker.wait_for_output().unwrap().unwrap();
            wakes.push(wake);
            wake
        });
        print_with_limit(
            "A message, until an idle recipient's agent has the prompt",
            median_latency,
            WAKE_LIMIT,
        );
        wakes.sort();
        print_measurement("The same, 99th percentile", wakes[wakes.len() * 99 / 100]);
    }
}

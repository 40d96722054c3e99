//! Heartbeats, through the real daemon.

mod authoring;
mod decisions;
mod files;
mod schedule;
mod sources;

use jiff::ToSpan;
use midwatch_testkit::{FinishedCommand, TestEnv, wait_until};
use serde_json::Value;

use crate::with_agent_script;

const POLICY_PATH: &str = ".midwatch/agents/watch/HEARTBEAT.md";
/// A config with no minimum wake interval, no wake cooldown, and sessions that park immediately.
const FAST_WAKE_CONFIG: &str =
    "limits.idle = '0s'\nheartbeat.min_interval = '1ms'\nheartbeat.wake_cooldown = '0s'\n";
const QUIET_REPLY_STEP: &str = r#"{ say = "HEARTBEAT_OK" }"#;

/// Creates an environment with the agent `watch`, which has `policy` and executes `steps` when it
/// is woken.
fn with_wake_steps(policy: &str, steps: &str) -> TestEnv {
    with_wake_script(policy, &format!("[[reply]]\nwhen = 'Heartbeat at'\nsteps = [{steps}]"))
}

fn with_wake_script(policy: &str, script: &str) -> TestEnv {
    let env = with_agent_script(script);
    env.write_file(".midwatch/agents/watch/AGENT.md", "---\nprovider: scripted\n---\nKeep watch.");
    env.write_file(POLICY_PATH, policy);
    env.write_config_file(FAST_WAKE_CONFIG);
    env
}

fn format_interval_policy(interval: &str, guidance: &str) -> String {
    format!("---\npreferences:\n  min_interval: {interval}\n---\n{guidance}\n")
}

/// Formats a four-hour time window that starts at the full hour `offset_hours` from now.
fn format_window(offset_hours: i64) -> String {
    let [start, end] = [offset_hours, offset_hours + 4]
        .map(|hours| (midwatch_api::clock::now() + hours.hours()).strftime("%H:00").to_string());
    format!("{{timezone: UTC, start: {start}, end: {end}}}")
}

trait HeartbeatEnv {
    /// Runs one turn of the agent `watch` in a new session `s`.
    fn open_watch_session(&self, options: &[&str]) -> FinishedCommand;
    /// Atomically replaces the config with [`FAST_WAKE_CONFIG`] followed by `toml`.
    fn replace_config(&self, toml: &str);
    /// Atomically replaces the policy file, as an editor does.
    fn replace_policy(&self, policy: &str);
    /// Requests a manual wake, and returns `"{result} {reason}"`.
    fn request_wake(&self, options: &[&str]) -> String;
    /// Returns the wake decisions that match `filter`, newest first.
    fn list_decisions(&self, filter: &[&str]) -> Vec<Value>;
    /// Waits until the scheduler has made `count` decisions with `reason`, and returns the newest.
    fn wait_for_decisions(&self, reason: &str, count: usize) -> Value;
    /// Returns the prompts of the wakes of the session `s`.
    fn list_wake_prompts(&self) -> Vec<String>;
    fn list_inbox_summaries(&self) -> Vec<String>;
}

impl HeartbeatEnv for TestEnv {
    #[track_caller]
    fn open_watch_session(&self, options: &[&str]) -> FinishedCommand {
        let run = ["run", "go", "--agent", "watch", "--script", "../script.toml", "--name", "s"];
        self.run_cli(&[&run, options].concat()).assert_exit_code(0)
    }

    fn replace_config(&self, toml: &str) {
        self.write_file("../next.toml", format!("{FAST_WAKE_CONFIG}{toml}"));
        std::fs::rename(self.path("../next.toml"), self.path("../home/config.toml")).unwrap();
    }

    fn replace_policy(&self, policy: &str) {
        self.write_file("../next.md", policy);
        std::fs::rename(self.path("../next.md"), self.path(POLICY_PATH)).unwrap();
    }

    #[track_caller]
    fn request_wake(&self, options: &[&str]) -> String {
        let woken = self
            .run_cli(&[&["heartbeat", "wake", "watch", "--json"], options].concat())
            .parse_json();
        ["result", "reason"].map(|field| woken[field].as_str().unwrap()).join(" ")
    }

    fn list_decisions(&self, filter: &[&str]) -> Vec<Value> {
        let listed = self.run_json(&[&["heartbeat", "events", "--limit", "1000"], filter].concat());
        listed.as_array().unwrap().clone()
    }

    #[track_caller]
    fn wait_for_decisions(&self, reason: &str, count: usize) -> Value {
        wait_until(reason, || {
            let found = self.list_decisions(&["--source", "scheduler", "--reason", reason]);
            (found.len() >= count).then(|| found[0].clone())
        })
    }

    fn list_wake_prompts(&self) -> Vec<String> {
        let turns = self.read_events("s", "turn.queued");
        let wakes =
            turns.iter().filter(|turn| turn["rules"]["origin"]["kind"] == "agent_heartbeat_wake");
        wakes.map(|turn| turn["prompt"].as_str().unwrap().to_owned()).collect()
    }

    fn list_inbox_summaries(&self) -> Vec<String> {
        let items = self.run_json(&["inbox"]);
        items
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item["summary"].as_str().unwrap().to_owned())
            .collect()
    }
}

//! Simulated users. Each client runs one job to completion through the CLI, and records the
//! responses in the ledger.

pub mod leases;
pub mod results;
pub mod sessions;
pub mod tasks;
mod user_files;
pub mod workflows;

use fastrand::Rng;
use serde_json::Value;

use crate::chaos_env::{ChaosEnv, CliResult, ClientResult, items, text};

pub type Client = fn(&ChaosEnv, &mut Rng) -> ClientResult;

pub const ALL: &[Client] = &[
    sessions::run_conversation,
    sessions::use_worker,
    sessions::run_wakes,
    workflows::run_unattended,
    workflows::run_attended,
    tasks::run_dependent_tasks,
    tasks::run_workflow_task,
    tasks::run_coordinated_task,
    results::revise_result,
    results::discard_work,
    results::merge_conflicting_results,
    leases::compete_for_lease,
];

/// A required line count that no agent reaches, so the check always fails.
const UNREACHABLE_LINE_COUNT: u32 = 99;

/// A unit of work whose check passes once the job's file has `required_lines` lines.
struct Job {
    name: String,
    required_lines: u32,
}

impl Job {
    fn new(chaos: &ChaosEnv, required_lines: u32) -> Self {
        let name = format!("job{}", chaos.next_number());
        chaos.ledger.append(&["needs", &name, &required_lines.to_string()]);
        Self { name, required_lines }
    }

    fn format_verify_option(&self) -> String {
        format!("--verify 'check {} {}'", self.required_lines, self.name)
    }
}

/// Returns the CLI options that select the scripted agent's script and `permissions`.
fn format_agent_options(chaos: &ChaosEnv, permissions: &str) -> String {
    let script = chaos.test_env.path("../user/agent.toml");
    format!("--script {} --permissions {permissions}", script.display())
}

/// Waits until the session, run or task `id` has a status for which `is_final` is true.
fn await_status(chaos: &ChaosEnv, id: &str, is_final: fn(&str) -> bool) -> ClientResult<Value> {
    chaos.wait_until(&format!("{id} does not end"), || {
        // `await` could unblock stuck work and hide a bug, so half of all ids are only polled.
        if id.bytes().last().is_some_and(|byte| byte % 2 == 0) {
            chaos.run_with_retry(&format!("await {id} --until done --timeout 2s"))?;
        } else {
            chaos.sleep_before_retry();
        }
        let status = chaos.run_with_retry(&format!("status {id}"))?;
        Ok(if is_final(text(&status["status"])) { Ok(status) } else { Err(status.to_string()) })
    })
}

fn await_end(chaos: &ChaosEnv, id: &str) -> ClientResult {
    let status = await_status(chaos, id, |status| !matches!(status, "running" | "waiting"))?;
    let turn = status["turn"].as_u64().map_or_default(|turn| turn.to_string());
    chaos.ledger.append(&["told", id, text(&status["status"]), &turn]);
    Ok(())
}

/// Simulates a user who answers every inbox item so that blocked work can continue.
pub fn answer_inbox(chaos: &ChaosEnv) -> ClientResult {
    for item in items(&chaos.run_with_retry("inbox")?) {
        let (id, run, summary) = (text(&item["id"]), text(&item["run"]), text(&item["summary"]));
        let cannot_succeed = summary.contains("hopeless") || summary.contains("(part)");
        let value = match (text(&item["kind"]), text(&item["need"])) {
            ("permission", _) => "allow".to_owned(),
            ("question", _) => format!("answer{}", chaos.next_number()),
            ("notice", _) => {
                chaos.ledger.append(&["noticed", text(&item["session"])]);
                "dismiss".to_owned()
            }
            ("stopped", _) => {
                chaos.ledger.append(&["rerun", run]);
                "retry".to_owned()
            }
            ("task", "failed") if cannot_succeed => "dismiss".to_owned(),
            // An item with an empty `need` groups tasks that share a blocker.
            ("task", "budget" | "") => "start".to_owned(),
            _ => "retry".to_owned(),
        };
        // The process that the item refers to may have been killed in the meantime.
        let race_errors = ["already_answered", "run_closed", "driver_lost"];
        let reply = chaos.run_cli(
            &chaos.repository_path(),
            &format!("answer {id} {value}"),
            &race_errors,
        )?;
        match (reply, text(&item["kind"])) {
            (CliResult::Done(_), "permission") => chaos.ledger.append(&["answered", id, &value]),
            (CliResult::Done(_), "question") => chaos.ledger.append(&["answered", run, &value]),
            _ => {}
        }
    }
    Ok(())
}

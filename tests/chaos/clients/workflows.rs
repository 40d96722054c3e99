//! Workflow runs. Each has its own directory, with its log in `runs`.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use fastrand::Rng;
use serde_json::json;

use super::{Job, UNREACHABLE_LINE_COUNT, await_end, format_agent_options};
use crate::chaos_env::{ChaosEnv, CliResult, ClientResult, text};

/// Returns a new job, its directory, and the command that starts its run.
fn prepare_run(chaos: &ChaosEnv, rng: &mut Rng) -> (Job, PathBuf, String) {
    let job = Job::new(chaos, if rng.u32(..6) == 0 { UNREACHABLE_LINE_COUNT } else { 1 });
    let directory = chaos.create_directory(&job.name);
    fs::write(directory.join("input.json"), json!({ "title": job.name }).to_string()).unwrap();
    let run = format!(
        "workflow run ../flow --runs-dir runs --input input.json {}",
        job.format_verify_option()
    );
    (job, directory, run)
}

pub fn run_unattended(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    let (job, directory, run) = prepare_run(chaos, rng);
    let command_line =
        format!("{run} --detach --agent scripted {}", format_agent_options(chaos, "approve-all"));
    let CliResult::Done(started) = chaos.run_cli(&directory, &command_line, &[])? else {
        return Ok(());
    };
    chaos.ledger.append(&["accepted", &job.name, text(&started["id"])]);
    if job.required_lines == UNREACHABLE_LINE_COUNT {
        thread::sleep(Duration::from_millis(rng.u64(..2000)));
        chaos.run_with_retry(&format!("cancel {}", text(&started["id"])))?;
    }
    await_end(chaos, text(&started["id"]))
}

/// Runs a workflow and answers its `agent_task` and `ask_user` requests from the client.
pub fn run_attended(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    // The answer of a killed client may arrive first, and a check may be killed.
    const EXPECTED_ERRORS: &[&str] =
        &["driver_lost", "interrupted", "program_failed", "duplicate_response", "check_failed"];
    let (job, directory, run) = prepare_run(chaos, rng);
    let mut reply = chaos.run_cli(&directory, &run, EXPECTED_ERRORS)?;
    let files = fs::read_dir(directory.join("runs")).into_iter().flatten().flatten();
    let mut logs = files.filter(|file| file.metadata().is_ok_and(|metadata| metadata.len() > 0));
    let id =
        logs.find_map(|file| Some(file.file_name().to_str()?.strip_suffix(".jsonl")?.to_owned()));
    let Some(id) = id else { return Ok(()) };
    let call = |verb: &str, options: &str| {
        let command_line =
            format!("workflow {verb} {id} --skill ../flow --runs-dir runs {options}");
        chaos.run_cli(&directory, &command_line, EXPECTED_ERRORS)
    };
    chaos.wait_until(&format!("{id} does not end"), || {
        reply = match &reply {
            CliResult::Done(run) if run["ending"].is_object() => {
                chaos.ledger.append(&["told", &id, text(&run["status"])]);
                return Ok(Ok(()));
            }
            CliResult::Done(step) if step["request"]["kind"] == "agent_task" => {
                fs::write(directory.join(&job.name), "done\n").unwrap();
                call("respond", &format!("--at {} --result-json true", step["sequence"]))?
            }
            CliResult::Done(step) if step["request"]["kind"] == "ask_user" => {
                let value = format!("answer{}", chaos.next_number());
                let reply = call("respond", &format!("--at {} --value {value}", step["sequence"]))?;
                if matches!(reply, CliResult::Done(_)) {
                    chaos.ledger.append(&["answered", &id, &value]);
                }
                reply
            }
            CliResult::ExpectedError(code) if code == "interrupted" => {
                chaos.ledger.append(&["rerun", &id]);
                call("continue", "--rerun")?
            }
            _ => call("continue", "")?,
        };
        Ok(Err(format!("{reply:?}")))
    })
}

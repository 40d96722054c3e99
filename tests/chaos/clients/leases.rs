//! A task that scripts compete for.

use std::path::Path;
use std::{fs, thread};

use fastrand::Rng;
use serde_json::Value;

use super::{Job, tasks, user_files};
use crate::chaos_env::{ChaosEnv, CliResult, ClientResult, text};

pub fn compete_for_lease(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    let job = Job::new(chaos, 1);
    let id = tasks::add_task(chaos, &job, &format!("--unassigned {}", job.format_verify_option()))?;
    // The lease duration grows with each claim, because short leases all expire on a slow machine.
    let mut seconds = 2;
    chaos.wait_until(&format!("{id} does not end"), || {
        let claims = thread::scope(|scope| {
            [(); 2]
                .map(|()| scope.spawn(|| claim_next_task(chaos, seconds)))
                .map(|handle| handle.join().unwrap())
        });
        for claim in claims.into_iter().filter_map(Result::transpose) {
            seconds += 1;
            use_lease(chaos, rng, &claim?, &job)?;
        }
        let task = chaos.run_with_retry(&format!("task show {id}"))?;
        Ok(if task["status"] == "completed" { Ok(()) } else { Err(task["runs"].to_string()) })
    })
}

fn claim_next_task(chaos: &ChaosEnv, seconds: u32) -> ClientResult<Option<Value>> {
    let next = format!("task next --lease {seconds}s");
    let reply = chaos.run_cli(&chaos.repository_path(), &next, &["lease_expired"])?;
    let CliResult::Done(claim @ Value::Object(_)) = reply else { return Ok(None) };
    let times = [midwatch_api::clock::now(), text(&claim["lease_until"]).parse().unwrap()];
    let [now, until] = times.map(|time| time.as_millisecond().to_string());
    chaos.ledger.append(&["claimed", text(&claim["task_id"]), text(&claim["token"]), &now, &until]);
    Ok(Some(claim))
}

/// Randomly abandons the lease, releases it, completes without doing the work, or completes after
/// doing the work.
fn use_lease(chaos: &ChaosEnv, rng: &mut Rng, claim: &Value, job: &Job) -> ClientResult {
    let [task, run, token] = ["task_id", "run_id", "token"].map(|field| text(&claim[field]));
    let verb = match rng.u32(..8) {
        0 => return Ok(()),
        1 => "release",
        2 => "complete",
        _ => {
            let directory = Path::new(text(&claim["folder"]));
            fs::write(directory.join(&job.name), "done\n").unwrap();
            user_files::write_files(chaos, task, directory, &["log", "txt"]);
            "complete"
        }
    };
    chaos.ledger.append(&["letting-go", task, token]);
    let command_line = format!("task {verb} {run} --token {token}");
    let reply = chaos.run_cli(
        &chaos.repository_path(),
        &command_line,
        &["lease_expired", "check_failed"],
    )?;
    if matches!(reply, CliResult::Done(task) if task["status"] == "completed") {
        chaos.ledger.append(&["completed", task]);
    }
    Ok(())
}

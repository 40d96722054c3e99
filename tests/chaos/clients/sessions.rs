//! Clients that use sessions through `run`, A2A workers and wakes.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Job, UNREACHABLE_LINE_COUNT, await_end, format_agent_options};
use crate::chaos_env::{ChaosEnv, CliResult, ClientResult, items, text};
use crate::checker::ViolationKind;
use crate::processes::{self, Role};

/// Runs several turns. Some wait for permission, and some are sent to a parked session.
pub fn run_conversation(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    let should_park = rng.bool();
    run_turns(chaos, rng, should_park)
}

pub fn resume_parked_session(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    run_turns(chaos, rng, true)
}

/// Runs one turn whose check cannot pass.
pub fn fail_check(chaos: &ChaosEnv, _: &mut Rng) -> ClientResult {
    let job = Job::new(chaos, UNREACHABLE_LINE_COUNT);
    let command = format!("run {} --attempts 1", format_agent_options(chaos, "approve-all"));
    let id = send_prompt(chaos, &chaos.create_directory(&job.name), &command, &job)?;
    id.map_or(Ok(()), |id| await_end(chaos, &id))
}

fn run_turns(chaos: &ChaosEnv, rng: &mut Rng, should_park: bool) -> ClientResult {
    let job = Job::new(chaos, [1, 1, 2, UNREACHABLE_LINE_COUNT][rng.usize(..4)]);
    let directory = chaos.create_directory(&job.name);
    let agent =
        format_agent_options(chaos, if rng.bool() { "approve-all" } else { "approve-edits" });
    let Some(id) = send_prompt(chaos, &directory, &format!("run {agent} --attempts 2"), &job)?
    else {
        return Ok(());
    };
    if should_park {
        await_parked(chaos, &id)?;
    }
    for _ in 0..rng.u32(1..=3) {
        send_prompt(chaos, &directory, &format!("send {id}"), &Job::new(chaos, rng.u32(1..=2)))?;
    }
    if rng.u32(..5) == 0 {
        return stop_session(chaos, &id);
    }
    await_end(chaos, &id)
}

/// Sends the prompt for `job`. Returns the session id, or `None` if the client was killed.
fn send_prompt(
    chaos: &ChaosEnv,
    directory: &Path,
    command: &str,
    job: &Job,
) -> ClientResult<Option<String>> {
    chaos.ledger.append(&["asking", &job.name]);
    let command_line = format!("{command} {} --detach {}", job.name, job.format_verify_option());
    let CliResult::Done(status) = chaos.run_cli(directory, &command_line, &[])? else {
        return Ok(None);
    };
    chaos.ledger.append(&["accepted", &job.name, text(&status["id"])]);
    Ok(Some(text(&status["id"]).to_owned()))
}

fn await_parked(chaos: &ChaosEnv, id: &str) -> ClientResult {
    await_end(chaos, id)?;
    chaos.wait_until(&format!("{id} does not park"), || {
        let status = chaos.run_with_retry(&format!("status {id}"))?;
        Ok(if status["presence"] == "parked" { Ok(()) } else { Err(status.to_string()) })
    })
}

fn stop_session(chaos: &ChaosEnv, id: &str) -> ClientResult {
    chaos.run_with_retry(&format!("stop {id}"))?;
    record_stopped(chaos, id)
}

fn record_stopped(chaos: &ChaosEnv, id: &str) -> ClientResult {
    chaos.ledger.append(&["stopped", id]);
    match processes::list_processes(chaos).iter().find(|process| process.owner.ends_with(id)) {
        Some(survivor) => Err(chaos.record_violation(
            ViolationKind::LeakedProcess,
            format!("`{}` outlives {id}", survivor.command),
        )),
        None => Ok(()),
    }
}

/// Wakes an agent manually, and then waits for two scheduled wakes.
pub fn run_wakes(chaos: &ChaosEnv, _: &mut Rng) -> ClientResult {
    let run = format!("run --agent watch {}", format_agent_options(chaos, "approve-all"));
    let mut unacknowledged = Vec::new();
    let (id, directory) = loop {
        let job = Job::new(chaos, 1);
        let directory = chaos.create_directory(&job.name);
        match send_prompt(chaos, &directory, &format!("{run} --name {}", job.name), &job)? {
            Some(id) => break (id, directory),
            None => unacknowledged.push(job.name),
        }
    };
    await_end(chaos, &id)?;
    let woken = chaos.run_cli(&directory, &format!("heartbeat wake watch --session {id}"), &[])?;
    if let CliResult::Done(event) = woken
        && event["result"] == "sent"
    {
        chaos.ledger.append(&["woke", text(&event["event_id"])]);
    }
    chaos.wait_until(&format!("{id} is not woken"), || {
        chaos.sleep_before_retry();
        let events =
            chaos.run_with_retry(&format!("heartbeat events --session {id} --source scheduler"))?;
        let sent = items(&events).iter().filter(|event| event["result"] == "sent").count();
        Ok(if sent >= 2 { Ok(()) } else { Err(events[0].to_string()) })
    })?;
    // Stop sessions that were created but not acknowledged; they would be woken indefinitely.
    for name in unacknowledged {
        while let CliResult::Killed =
            chaos.run_cli(&directory, &format!("stop {name}"), &["unknown_id"])?
        {}
    }
    stop_session(chaos, &id)
}

/// Creates a worker, prompts it over A2A, repeats the create request, and stops the worker.
pub fn use_worker(chaos: &ChaosEnv, _: &mut Rng) -> ClientResult {
    let job = Job::new(chaos, 2);
    let agent = format_agent_options(chaos, "approve-all");
    let create =
        format!("worker create {} {agent} --folder . {}", job.name, job.format_verify_option());
    let directory = chaos.create_directory(&job.name);
    let mut was_interrupted = false;
    let first = loop {
        match chaos.run_cli(&directory, &create, &["worker_unreachable"])? {
            CliResult::Done(created) => break created,
            _ => was_interrupted = true,
        }
    };
    let id = text(&first["worker"]["worker_id"]);
    if first["token"] == "" && !was_interrupted {
        chaos.record_violation(
            ViolationKind::Lost,
            format!("the caller who created {id} never got its token"),
        );
    }
    chaos.ledger.append(&["asking", &job.name]);
    let is_worker_alive = || {
        processes::list_processes(chaos)
            .iter()
            .any(|process| process.role == Role::Worker && process.owner.ends_with(id))
    };
    // Another process may have bound the port of a dead worker.
    if is_worker_alive()
        && send_message(&first, &job.name).is_some_and(|response| response["result"].is_object())
    {
        chaos.ledger.append(&["accepted", &job.name, id]);
        // The daemon indexes this turn only after the worker has replied to the caller.
        chaos.wait_until(&format!("the turn of {id} is not indexed"), || {
            let reply = chaos.run_cli(&directory, &format!("status {id}"), &["unknown_id"])?;
            Ok(if matches!(reply, CliResult::Done(_)) { Ok(()) } else { Err(format!("{reply:?}")) })
        })?;
        await_end(chaos, id)?;
    }
    let second = loop {
        if let CliResult::Done(created) =
            chaos.run_cli(&directory, &create, &["worker_unreachable"])?
        {
            break created;
        }
    };
    let other = text(&second["worker"]["worker_id"]);
    if other != id && is_worker_alive() {
        chaos.record_violation(
            ViolationKind::ConcurrentOwners,
            format!("{id} and {other} are both the worker of {}", job.name),
        );
    }
    loop {
        match chaos.run_cli(&directory, &format!("worker stop {other}"), &["unknown_id"])? {
            CliResult::Done(_) => return record_stopped(chaos, other),
            CliResult::ExpectedError(_) => return Ok(()),
            CliResult::Killed => {}
        }
    }
}

/// Sends `prompt` over A2A. Returns `None` if the worker is unreachable.
fn send_message(created: &Value, prompt: &str) -> Option<Value> {
    let message =
        json!({ "messageId": prompt, "role": "ROLE_USER", "parts": [{ "text": prompt }] });
    let params = json!({ "message": message, "configuration": { "returnImmediately": true } });
    let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params });
    let (body, token) = (body.to_string(), text(&created["token"]));
    let address = text(&created["worker"]["a2a_url"]).strip_prefix("http://")?;
    let request = format!(
        "POST /a2a HTTP/1.0\r\nHost: {address}\r\nAuthorization: Bearer {token}\r\nA2A-Version: 1.0\r\n\
         Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let (mut stream, mut reply) = (TcpStream::connect(address).ok()?, String::new());
    stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut reply)).ok()?;
    serde_json::from_str(reply.split_once("\r\n\r\n")?.1).ok()
}

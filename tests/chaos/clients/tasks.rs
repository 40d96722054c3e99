//! Tasks that the daemon executes. The simulated user retries failed tasks, so each must complete.

use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::{
    Job, UNREACHABLE_LINE_COUNT, await_end, await_status, format_agent_options, user_files,
};
use crate::chaos_env::{ChaosEnv, CliResult, ClientResult, text};

/// Runs and merges a task and its dependent. Also runs a third task whose check cannot pass.
pub fn run_dependent_tasks(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    let agent = format!("--agent scripted {}", format_agent_options(chaos, "approve-all"));
    let [first, second, failing] = [rng.u32(1..=2), 1, UNREACHABLE_LINE_COUNT]
        .map(|required_lines| Job::new(chaos, required_lines));
    let first = add_task(chaos, &first, &format!("{agent} {}", first.format_verify_option()))?;
    if rng.bool() {
        pause_and_resume(chaos, rng, &first)?;
    }
    let second = add_task(
        chaos,
        &second,
        &format!("{agent} {} --after {first} --reviewer scripted", second.format_verify_option()),
    )?;
    let options =
        format!("{agent} {} --attempts 1 --max-attempts 1", failing.format_verify_option());
    await_end(chaos, &add_task(chaos, &failing, &options)?)?;
    await_completed(chaos, &second)?;
    user_files::write_after_run(chaos, rng, &first)?;
    merge_task(chaos, rng, &first)?;
    merge_task(chaos, rng, &second)
}

pub fn run_workflow_task(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    let (job, agent) = (Job::new(chaos, 1), format_agent_options(chaos, "approve-all"));
    let id = add_task(
        chaos,
        &job,
        &format!("--workflow ../user/flow {agent} {}", job.format_verify_option()),
    )?;
    if rng.bool() {
        pause_and_resume(chaos, rng, &id)?;
    }
    await_completed(chaos, &id)
}

/// Runs a task that the coordinator splits. Its check requires the file of at least one subtask.
pub fn run_coordinated_task(chaos: &ChaosEnv, _: &mut Rng) -> ClientResult {
    let job = Job::new(chaos, 0);
    let verify = format!("--verify 'ls t_* && echo passed {} >> $HOME/ledger'", job.name);
    await_completed(
        chaos,
        &add_task(
            chaos,
            &job,
            &format!("{} {verify}", format_agent_options(chaos, "approve-all")),
        )?,
    )
}

pub(super) fn add_task(chaos: &ChaosEnv, job: &Job, options: &str) -> ClientResult<String> {
    let suffix = if job.required_lines == UNREACHABLE_LINE_COUNT { " hopeless" } else { "" };
    add_with_title(chaos, job, &format!("{}{suffix}", job.name), options)
}

/// Adds a task and returns its id. The first word of `title` must be the name of the job.
pub(super) fn add_with_title(
    chaos: &ChaosEnv,
    Job { name, .. }: &Job,
    title: &str,
    options: &str,
) -> ClientResult<String> {
    let task = chaos.run_with_retry(&format!("task add '{title}' --key {name} {options}"))?;
    chaos.ledger.append(&["accepted", name, text(&task["id"])]);
    Ok(text(&task["id"]).to_owned())
}

/// Pauses the task `id` after a random delay, and starts it again.
pub(super) fn pause_and_resume(chaos: &ChaosEnv, rng: &mut Rng, id: &str) -> ClientResult {
    thread::sleep(Duration::from_millis(rng.u64(..300)));
    for verb in ["pause", "start"] {
        // The task may have completed by now.
        let command_line = format!("task {verb} {id}");
        while let CliResult::Killed =
            chaos.run_cli(&chaos.repository_path(), &command_line, &["wrong_status"])?
        {}
    }
    Ok(())
}

pub(super) fn await_completed(chaos: &ChaosEnv, id: &str) -> ClientResult {
    await_status(chaos, id, |status| status == "done")?;
    chaos.ledger.append(&["told", id, "done"]);
    Ok(())
}

/// Repeats the merge until it succeeds. A conflict sends the task back to its agent, and the user
/// then writes files during the rebase. A check that is killed repeatedly is inconclusive.
pub(super) fn merge_task(chaos: &ChaosEnv, rng: &mut Rng, id: &str) -> ClientResult {
    chaos.wait_until(&format!("{id} is not merged"), || {
        await_completed(chaos, id)?;
        let merge = format!("task merge {id}");
        let expected_errors = ["wrong_status", "check_inconclusive"];
        let reply = chaos.run_cli(&chaos.repository_path(), &merge, &expected_errors)?;
        let is_merged = matches!(reply, CliResult::Done(_))
            && chaos.run_with_retry(&format!("task show {id}"))?["merged_into"].is_string();
        if matches!(reply, CliResult::Done(_)) && !is_merged {
            user_files::write_during_run(chaos, rng, id)?;
        }
        Ok(if is_merged { Ok(()) } else { Err(format!("{reply:?}")) })
    })?;
    chaos.ledger.append(&["merged", id]);
    Ok(())
}

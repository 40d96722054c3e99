//! Tasks whose results are revised, rebased and discarded while a user writes in their worktrees.

use fastrand::Rng;

use super::tasks::{add_with_title, await_completed, merge_task, pause_and_resume};
use super::{Job, format_agent_options, user_files};
use crate::chaos_env::{ChaosEnv, CliResult, ClientResult};

/// Runs a task whose check requires a file that git ignores at first. The user may pause or cancel
/// it and send a follow-up, and then merges or discards the result.
pub fn revise_result(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    let job = Job::new(chaos, 1);
    let check = format!("--verify 'test -f {0}.d/input.gen && check 1 {0}'", job.name);
    let id = add_agent_task(chaos, &job, "generated", &check)?;
    user_files::write_during_run(chaos, rng, &id)?;
    match rng.u32(..4) {
        0 => pause_and_resume(chaos, rng, &id)?,
        1 => {
            run_action(chaos, "cancel", &id)?;
            run_action(chaos, "retry", &id)?;
        }
        _ => {}
    }
    await_completed(chaos, &id)?;
    user_files::write_after_run(chaos, rng, &id)?;
    if rng.bool() {
        if rng.bool() {
            merge_task(chaos, rng, &id)?;
        }
        chaos.run_with_retry(&format!("send {id} Continue. --detach"))?;
        chaos.ledger.append(&["followed-up", &id]);
        user_files::write_during_run(chaos, rng, &id)?;
        await_completed(chaos, &id)?;
    }
    if rng.bool() {
        merge_task(chaos, rng, &id)?;
    }
    force_clean(chaos, &id)
}

/// Cancels a task and removes its worktree, which holds a nested repository. In half of all calls,
/// the task is then retried.
pub fn discard_work(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    let job = Job::new(chaos, 1);
    let id = add_agent_task(chaos, &job, "discarded", &job.format_verify_option())?;
    user_files::write_during_run(chaos, rng, &id)?;
    run_action(chaos, "cancel", &id)?;
    user_files::write_nested_repository(chaos, &id)?;
    force_clean(chaos, &id)?;
    if rng.bool() {
        run_action(chaos, "retry", &id)?;
        await_completed(chaos, &id)?;
    }
    Ok(())
}

/// Merges two tasks that create the same file, so that the second goes back to its agent.
pub fn merge_conflicting_results(chaos: &ChaosEnv, rng: &mut Rng) -> ClientResult {
    let shared_file = format!("shared{}", chaos.next_number());
    let add_task = || {
        let job = Job::new(chaos, 1);
        add_agent_task(chaos, &job, &shared_file, &job.format_verify_option())
    };
    let (first, second) = (add_task()?, add_task()?);
    user_files::write_during_run(chaos, rng, &second)?;
    merge_task(chaos, rng, &first)?;
    user_files::write_after_run(chaos, rng, &second)?;
    merge_task(chaos, rng, &second)
}

/// `keyword` becomes part of the task's branch, from which the program `edit` reads it.
fn add_agent_task(chaos: &ChaosEnv, job: &Job, keyword: &str, check: &str) -> ClientResult<String> {
    let options =
        format!("--agent scripted {} {check}", format_agent_options(chaos, "approve-all"));
    add_with_title(chaos, job, &format!("{} {keyword}", job.name), &options)
}

/// Runs `task ACTION ID` until the client is not killed. The task's status may rule the action out.
fn run_action(chaos: &ChaosEnv, action: &str, id: &str) -> ClientResult {
    let command = format!("task {action} {id}");
    while let CliResult::Killed =
        chaos.run_cli(&chaos.repository_path(), &command, &["wrong_status"])?
    {}
    Ok(())
}

/// Repeats `task clean --force` until the task's run has ended and the command succeeds.
fn force_clean(chaos: &ChaosEnv, id: &str) -> ClientResult {
    let command = format!("task clean {id} --force");
    chaos.wait_until(&format!("{id} is not cleaned"), || {
        let reply = chaos.run_cli(&chaos.repository_path(), &command, &["wrong_status"])?;
        Ok(if matches!(reply, CliResult::Done(_)) { Ok(()) } else { Err(format!("{reply:?}")) })
    })?;
    chaos.ledger.append(&["cleaned", id]);
    Ok(())
}

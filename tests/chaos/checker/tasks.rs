//! Invariants of tasks and leases.

use std::collections::HashMap;

use serde_json::Value;

use super::{Violations, filter_by_type, require};
use crate::chaos_env::{items, text};
use crate::observations::Observations;

pub(super) fn check_tasks(observations: &Observations<'_>, violations: &mut Violations) {
    for (id, (task, log)) in &observations.tasks {
        let status = text(&task["status"]);
        let has_ended = matches!(status, "completed" | "failed" | "canceled");
        require!(
            violations,
            has_ended,
            StuckOrUnreported,
            "{id} stays {status}: {}",
            task["reason"]
        );
        let duplicates = observations
            .tasks
            .values()
            .filter(|(other, _)| get_job_name(other) == get_job_name(task));
        require!(
            violations,
            duplicates.count() == 1,
            Repeated,
            "{} is several tasks",
            get_job_name(task)
        );
        check_claims(id, log, violations);
        check_replies(observations, task, log, violations);
        if status == "completed" {
            check_result(observations, task, violations);
        }
    }
    check_leases(observations, violations);
    check_tool_calls(observations, violations);
}

/// Returns the job name of `task`, which is also the name of the file that the task writes.
fn get_job_name(task: &Value) -> &str {
    let name = if task["parent"].is_string() { &task["id"] } else { &task["title"] };
    text(name).split(' ').next().unwrap()
}

fn check_claims(id: &str, log: &[Value], violations: &mut Violations) {
    let mut is_claimed = false;
    for event in log {
        match text(&event["type"]) {
            "run.claimed" => {
                require!(
                    violations,
                    !is_claimed,
                    ConcurrentOwners,
                    "{id} was claimed while it was held"
                );
                is_claimed = true;
            }
            "run.completed"
            | "run.failed"
            | "run.released"
            | "run.expired"
            | "run.canceled"
            | "run.needs_attention" => is_claimed = false,
            _ => {}
        }
    }
}

fn check_replies(
    observations: &Observations<'_>,
    task: &Value,
    log: &[Value],
    violations: &mut Violations,
) {
    let (id, ledger) = (text(&task["id"]), &observations.ledger);
    let logged = |kind| filter_by_type(log, kind).count();
    let has_claims = ledger.count(&["claimed", id]) <= logged("run.claimed");
    require!(violations, has_claims, Lost, "a claim of {id} is not in its log");
    let completions = ledger.count(&["completed", id]);
    require!(
        violations,
        completions <= 1,
        ConcurrentOwners,
        "{completions} lease owners have completed {id}"
    );
    let is_consistent =
        completions + ledger.count(&["told", id, "done"]) == 0 || logged("task.completed") > 0;
    require!(violations, is_consistent, Lost, "{id} was said to be completed");
    let is_kept = ledger.count(&["merged", id]) == 0
        || observations.count_lines("main", get_job_name(task)) > 0;
    require!(violations, is_kept, Lost, "{id} was merged, and main lacks its work");
}

/// The commit of a completed task satisfies its check, and contains the work of its subtasks and
/// dependencies.
fn check_result(observations: &Observations<'_>, task: &Value, violations: &mut Violations) {
    let (id, job, commit) =
        (text(&task["id"]), get_job_name(task), text(&task["result"]["commit"]));
    let required_lines = observations
        .ledger
        .find_by_prefix(&["needs", job])
        .first()
        .map_or(1, |entry| entry[0].parse().unwrap());
    let has_passed = observations.ledger.count(&["passed", job]) > 0
        && observations.count_lines(commit, job) >= required_lines;
    require!(
        violations,
        has_passed,
        Unverified,
        "{id} is completed, and its check fails on {commit}"
    );
    let is_prerequisite = |other: &Value| {
        let is_subtask = other["parent"] == id && other["status"] == "completed";
        is_subtask || items(&task["after"]).contains(&other["id"])
    };
    for (other, _) in observations.tasks.values().filter(|(other, _)| is_prerequisite(other)) {
        let is_present = observations.count_lines(commit, get_job_name(other)) > 0;
        require!(violations, is_present, Lost, "the result of {id} lacks that of {}", other["id"]);
    }
}

/// A lease is never granted while another lease on the task is unexpired and not being released.
fn check_leases(observations: &Observations<'_>, violations: &mut Violations) {
    let mut leases: HashMap<(&str, &str), u64> = HashMap::new();
    for line in observations.ledger.iter() {
        if let ["claimed", task, token, now, until] = line[..] {
            let [now, until] = [now, until].map(|time| time.parse::<u64>().unwrap());
            let is_shared =
                leases.iter().any(|((other, _), end)| *other == task && now < until.min(*end));
            require!(violations, !is_shared, ConcurrentOwners, "{task} has two leases at once");
            leases.insert((task, token), until);
        } else if let ["letting-go", task, token] = line[..] {
            leases.remove(&(task, token));
        }
    }
}

/// The coordinator creates at most two subtasks per prompt, and each acknowledged subtask exists.
fn check_tool_calls(observations: &Observations<'_>, violations: &mut Violations) {
    let is_coordinator =
        |log: &&Vec<Value>| log.first().is_some_and(|event| event["spec"]["agent"] == "boss");
    let logs: Vec<_> = observations.sessions.values().filter(is_coordinator).collect();
    let events = |kind| logs.iter().flat_map(move |log| filter_by_type(log, kind));
    let asked =
        events("turn.queued").filter(|event| text(&event["prompt"]).contains("A run is waiting"));
    let (max_subtasks, subtask_count) = (
        2 * asked.count(),
        observations.tasks.values().filter(|entry| entry.0["parent"].is_string()).count(),
    );
    require!(
        violations,
        subtask_count <= max_subtasks,
        Repeated,
        "{max_subtasks} calls at most have made {subtask_count} tasks"
    );
    for call in events("tool.ended")
        .filter(|event| event["ok"] == true && event["action"]["title"] == "task_create")
    {
        let is_present = observations.tasks.keys().any(|id| text(&call["output"]).contains(id));
        require!(violations, is_present, Lost, "no task came of {}", call["output"]);
    }
}

//! Invariants of workflow runs.

use std::collections::HashSet;

use serde_json::Value;

use super::{Violations, filter_by_type, require, take_words};
use crate::chaos_env::text;
use crate::observations::Observations;

const STEPS: [&str; 7] = ["first", "beside", "risky", "mend", "nap", "gate", "last"];

pub(super) fn check_workflows(observations: &Observations<'_>, violations: &mut Violations) {
    // A client that is killed as it creates a run leaves an empty file.
    for (id, log) in observations.runs.iter().filter(|(_, log)| !log.is_empty()) {
        check_steps(observations, id, log, violations);
        check_end(observations, id, log, violations);
    }
    let mut finished = HashSet::new();
    for line in observations.ledger.iter() {
        if let ["saw", step, ..] = line[..] {
            finished.insert(step);
        } else if let ["began", step, ..] = line[..] {
            require!(
                violations,
                !finished.contains(step),
                Repeated,
                "{step} ran after it had finished"
            );
        }
    }
}

fn get_step_results<'a>(log: &'a [Value], step: &'a str) -> Vec<&'a Value> {
    let events = filter_by_type(log, "operation.completed").map(|event| &event["data"]);
    events.filter(|data| data["request_id"] == step).map(|data| &data["result"]).collect()
}

fn check_steps(
    observations: &Observations<'_>,
    id: &str,
    log: &[Value],
    violations: &mut Violations,
) {
    let ledger = &observations.ledger;
    for step in STEPS {
        let (name, results) = (format!("{id}.{step}"), get_step_results(log, step));
        let asked = filter_by_type(log, "operation.requested");
        let intents = asked.filter(|event| event["data"]["request"]["id"] == step).count();
        require!(
            violations,
            intents <= 1 && results.len() <= 1,
            Repeated,
            "{name} is in the log twice"
        );
        let has_intent = intents > 0 || ledger.count(&["began", &name]) == 0;
        require!(violations, has_intent, Lost, "{name} ran, and the log has no intent");
        let is_kept = !results.is_empty() || ledger.count(&["saw", &name]) == 0;
        require!(
            violations,
            is_kept,
            Lost,
            "the program had a result of {name}, and the log has none"
        );
        let has_run = results.iter().all(|result| result["exit_code"] != 0)
            || ledger.count(&["ended", &name]) > 0;
        require!(
            violations,
            has_run,
            Unverified,
            "{name} has succeeded without running to its end"
        );
    }
    let (ran, allowed) =
        (ledger.count(&["began", &format!("{id}.risky")]), ledger.count(&["rerun", id]));
    require!(violations, ran <= 1 + allowed, Repeated, "{id}.risky ran again without approval");

    let (reported, seen) = (
        ledger.find_by_prefix(&["answered", id]),
        ledger.find_by_prefix(&["saw", &format!("{id}.gate")]),
    );
    for [answer] in reported.into_iter().chain(seen).map(take_words) {
        let is_consistent =
            get_step_results(log, "gate").iter().any(|result| result["value"] == answer);
        require!(violations, is_consistent, Lost, "{id} took {answer}, which is not in its log");
    }
}

fn check_end(
    observations: &Observations<'_>,
    id: &str,
    log: &[Value],
    violations: &mut Violations,
) {
    let is_completed = filter_by_type(log, "run.completed").next().is_some();
    let ends =
        filter_by_type(log, "run.completed").chain(filter_by_type(log, "run.blocked")).count();
    require!(
        violations,
        ends >= 1,
        StuckOrUnreported,
        "{id} never ends, after {}",
        log[log.len() - 1]
    );
    require!(violations, ends <= 1, Repeated, "{id} ends twice");
    for [status] in observations.ledger.find_by_prefix(&["told", id]).into_iter().map(take_words) {
        let is_consistent = ends > 0 && is_completed == (status == "done");
        require!(violations, is_consistent, Lost, "{id} was said to be {status}");
    }
    if is_completed {
        let is_complete = STEPS.iter().all(|step| !get_step_results(log, step).is_empty());
        require!(violations, is_complete, Unverified, "{id} is completed, and lacks a step");
        let job = text(&log[1]["data"]["midwatch"]["input"]["title"]);
        let is_possible = observations.ledger.count(&["needs", job, "1"]) > 0;
        let has_passed = is_possible && observations.ledger.count(&["passed", job]) > 0;
        require!(
            violations,
            has_passed,
            Unverified,
            "{id} is completed, and its checks never passed"
        );
    }
}

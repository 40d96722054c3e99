//! The invariant checker. It shares no code with the product, and reads only JSON, the ledger and
//! git.

mod results;
mod sessions;
mod tasks;
mod workflows;

use std::collections::HashMap;

use serde_json::Value;

use crate::observations::Observations;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ViolationKind {
    /// An acknowledged operation is missing from the logs.
    Lost,
    /// An operation ran more often than allowed.
    Repeated,
    ConcurrentOwners,
    /// Work is reported as done although its check has not passed.
    Unverified,
    /// A completed or merged commit fails its check in a fresh clone.
    Unreproducible,
    /// A file that an agent or a user wrote has no copy left.
    Unrecoverable,
    /// Work never ends, or failed without a notification.
    StuckOrUnreported,
    LeakedProcess,
    /// An error occurred that no kill explains.
    UnexpectedError,
}

#[derive(Debug, Clone)]
pub struct Violation {
    pub kind: ViolationKind,
    pub detail: String,
}

#[derive(Default)]
struct Violations(Vec<Violation>);

/// `require!(violations, CONDITION, KIND, "detail", …)` records a violation if `CONDITION`
/// is false.
macro_rules! require {
    ($violations:expr, $condition:expr, $kind:ident, $($detail:tt)+) => {
        let is_satisfied: bool = $condition;
if !is_satisfied {
            let kind = $crate::checker::ViolationKind::$kind;
            $violations.0.push($crate::checker::Violation { kind, detail: format!($($detail)+) });
        }
    };
}
use require;

pub fn check_invariants(observations: &Observations<'_>) -> Vec<Violation> {
    let mut violations = Violations::default();
    let task_logs = observations.tasks.iter().map(|(id, (_, log))| (id, log));
    for (id, log) in observations.sessions.iter().chain(&observations.runs).chain(task_logs) {
        let is_complete = log.iter().zip(1..).all(|(event, seq)| event["seq"] == seq);
        require!(violations, is_complete, Lost, "the log of {id} has a gap");
    }
    for [job, id] in observations.ledger.find_by_prefix(&["accepted"]).into_iter().map(take_words) {
        let is_known = observations.sessions.contains_key(id)
            || observations.runs.contains_key(id)
            || observations.tasks.contains_key(id);
        require!(violations, is_known, Lost, "{job} was accepted as {id}, which has no log");
    }
    check_lanes(observations, &mut violations);
    sessions::check_sessions(observations, &mut violations);
    workflows::check_workflows(observations, &mut violations);
    tasks::check_tasks(observations, &mut violations);
    results::check_commits(observations, &mut violations);
    results::check_files(observations, &mut violations);
    violations.0
}

/// Detects concurrent work in a lane. Killed work never logs `ended`, so a job that ends after
/// another job began in its lane overlapped with that job.
fn check_lanes(observations: &Observations<'_>, violations: &mut Violations) {
    let mut newest = HashMap::new();
    for line in observations.ledger.iter() {
        match line[..] {
            ["began", _, lane, pid] => drop(newest.insert(lane, pid)),
            ["ended", job, lane, pid] => {
                let is_exclusive = newest.get(lane) == Some(&pid);
                require!(
                    violations,
                    is_exclusive,
                    ConcurrentOwners,
                    "{job} ran beside other work in {lane}"
                );
            }
            _ => {}
        }
    }
}

fn filter_by_type<'a>(
    log: &'a [Value],
    kind: &'a str,
) -> impl DoubleEndedIterator<Item = &'a Value> {
    log.iter().filter(move |event| event["type"] == kind)
}

/// Returns the first `N` words of a ledger line, padded with empty strings.
fn take_words<const N: usize>(line: &[String]) -> [&str; N] {
    std::array::from_fn(|index| line.get(index).map_or("", String::as_str))
}

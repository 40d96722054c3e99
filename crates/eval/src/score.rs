//! What an agent achieved.

use std::time::Duration;

use midwatch_api::CommitId;
use midwatch_api::evidence::Evidence;
use midwatch_api::task::{BaseComparison, Task, TaskStatus};
use midwatch_api::usage::UsageTotals;
use serde::Serialize;

use crate::Case;

/// One agent's work on one case.
#[derive(Debug, Serialize)]
pub struct Trial {
    /// The real commit.
    pub commit: CommitId,
    /// The subject of its message.
    pub title: String,
    /// Whether the result passes the check with the real commit's tests.
    pub solved: bool,
    /// Whether Midwatch counts the result as proven.
    pub accepted: bool,
    /// The result's proof, or `None` if the task did not complete.
    pub proof: Option<BaseComparison>,
    /// Why the task did not complete, or why its result is not accepted.
    pub reason: Option<String>,
    /// The evidence on the result, which is empty if there is no result.
    pub evidence: Evidence,
    /// The turns, tokens and cost of the task.
    pub spent: UsageTotals,
    /// The time from adding the task to its end.
    pub seconds: f64,
}

impl Trial {
    /// Describes `task`, which has ended or needs a person. It is not graded yet.
    pub fn new(case: &Case, task: Task, duration: Duration) -> Self {
        let result = task.result.filter(|_| task.status == TaskStatus::Completed);
        let proof = result.as_ref().map(|result| result.verification);
        Self {
            commit: case.commit.clone(),
            title: case.title.clone(),
            solved: false,
            accepted: proof.is_some_and(BaseComparison::is_proven),
            proof,
            reason: task.reason,
            evidence: result.map_or_default(|result| *result.evidence),
            spent: task.spent,
            seconds: duration.as_secs_f64(),
        }
    }

    /// Returns whether the result's tests pass on it, and fail on its parent. Only such a commit's
    /// tests can grade another solution.
    pub fn has_failing_tests(&self) -> bool {
        self.evidence.base_with_tests.as_ref().is_some_and(|run| !run.passed)
    }
}

/// The totals of one agent.
#[derive(Debug, Serialize)]
pub struct Score {
    /// The agent's name.
    pub agent: String,
    /// The number of solved trials.
    pub solved: usize,
    /// The number of accepted trials.
    pub accepted: usize,
    /// The number of trials that are accepted and not solved.
    pub wrongly_accepted: usize,
    /// The turns, tokens and cost of all trials.
    pub spent: UsageTotals,
    /// The time of all trials.
    pub seconds: f64,
    /// Why the agent did not get all its cases, if it did not.
    pub stop_reason: Option<String>,
    /// The trials, oldest commit first.
    pub trials: Vec<Trial>,
}

impl Score {
    /// Returns the score of `agent` before its first trial.
    pub fn new(agent: String) -> Self {
        let (spent, trials) = (UsageTotals::default(), Vec::new());
        Self {
            agent,
            solved: 0,
            accepted: 0,
            wrongly_accepted: 0,
            spent,
            seconds: 0.0,
            stop_reason: None,
            trials,
        }
    }

    /// Adds a graded trial.
    pub fn add_trial(&mut self, trial: Trial) {
        self.solved += usize::from(trial.solved);
        self.accepted += usize::from(trial.accepted);
        self.wrongly_accepted += usize::from(trial.accepted && !trial.solved);
        self.spent += trial.spent;
        self.seconds += trial.seconds;
        self.trials.push(trial);
    }
}

//! What a check shows about a commit.

use std::time::Duration;

use midwatch_api::Error;
use midwatch_api::evidence::CheckRun;
use midwatch_git::Candidate;
use serde::{Deserialize, Serialize};

/// The outcome of verifying a candidate.
#[derive(Debug, Clone, PartialEq)]
pub enum CheckResult {
    /// The check passed, or the task has no check.
    Passed(Verified),
    /// The check ran, and failed because of the candidate.
    Failed(Failure),
    /// The check could not run, so it shows nothing about the candidate.
    Inconclusive(Failure),
}

/// Shows that a check passed, or that there was none to run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verified {
    candidate: Option<Candidate>,
    command: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pass: Option<Box<Pass>>,
}

/// The run of a check that passed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pass {
    pub run: CheckRun,
    /// The time that the run took, with its setup.
    pub duration: Duration,
    /// Whether the same check has also failed on the same files.
    pub has_failed_before: bool,
}

impl Verified {
    pub(crate) fn new(candidate: Option<Candidate>, command: &str, pass: Pass) -> Self {
        Self { candidate, command: Some(command.to_owned()), pass: Some(pass.into()) }
    }

    /// Returns the value for a task that has no check. It cannot complete a task that has a check.
    pub fn without_check(candidate: Option<Candidate>) -> Self {
        Self { candidate, command: None, pass: None }
    }

    /// Returns the commit that was checked, or `None` outside a git repository.
    pub fn candidate(&self) -> Option<&Candidate> {
        self.candidate.as_ref()
    }

    /// Returns the output and the test report of the check that passed.
    pub fn check_run(&self) -> Option<&CheckRun> {
        self.pass().map(|pass| &pass.run)
    }

    pub(crate) fn pass(&self) -> Option<&Pass> {
        self.pass.as_deref()
    }

    /// Returns the check that passed.
    pub fn command(&self) -> Option<&str> {
        self.command.as_deref()
    }
}

/// An error, with the end of the output of the command that caused it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// The cause of the failure.
    pub error: Error,
    /// The end of the command's output, if there was any.
    pub output: Option<String>,
}

impl Failure {
    /// Returns one error for a caller, with the output ahead of the hint.
    pub fn into_error(self) -> Error {
        let parts: Vec<_> = self.output.into_iter().chain(self.error.hint).collect();
        Error { hint: (!parts.is_empty()).then(|| parts.join("\n\n")), ..self.error }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, output: None }
    }
}

//! The accumulator to which a parser adds counts and failures.

use midwatch_api::evidence::{FailureCause, TestFailure, TestReport};

use super::cause::classify_message;

/// The maximum number of failures in a report.
pub const MAX_FAILURES: usize = 100;
/// The maximum number of characters in a failure's name.
pub const MAX_NAME_LENGTH: usize = 200;
/// The maximum number of lines that are searched for a failure's cause.
const MAX_MESSAGE_LINES: usize = 100;

/// A report under construction.
///
/// Most runners print a failure's name before its message. So a failure starts with a default
/// cause, and stays open until a later line gives a more specific one.
#[derive(Default)]
pub struct Tally {
    /// `None` until a line identifies the runner.
    executed: Option<u32>,
    failures: Vec<TestFailure>,
    /// The number of open failures, which are the last of `failures`.
    open_count: usize,
    /// The number of lines that were searched for the cause of the open failures.
    message_line_count: usize,
}

impl Tally {
    /// Adds `count` executed tests. Even with 0, this records that the output has a report.
    pub fn add_executed(&mut self, count: u32) {
        self.executed = Some(self.executed.unwrap_or(0).saturating_add(count));
    }

    /// Adds the count of a run's summary, and closes the run's failures.
    pub fn finish_run(&mut self, executed: u32) {
        self.add_executed(executed);
        self.close_failures();
    }

    /// Adds a failure whose `cause` is final.
    pub fn add_failure(&mut self, name: &str, cause: FailureCause) {
        self.open_failure(name, cause);
        self.close_failures();
    }

    /// Closes the open failures, and opens one with `default_cause`.
    pub fn open_failure(&mut self, name: &str, default_cause: FailureCause) {
        self.close_failures();
        self.open_grouped_failure(name, default_cause);
    }

    /// Opens a failure that shares its message with the failures that are already open.
    pub fn open_grouped_failure(&mut self, name: &str, default_cause: FailureCause) {
        if self.failures.len() < MAX_FAILURES {
            let name = name.trim().chars().take(MAX_NAME_LENGTH).collect();
            self.failures.push(TestFailure { name, cause: default_cause });
            self.open_count += 1;
        }
    }

    /// Closes the open failures with the cause that `line` states, if it states one.
    pub fn read_message(&mut self, line: &str) {
        if self.open_count == 0 || self.message_line_count == MAX_MESSAGE_LINES {
            return;
        }
        self.message_line_count += 1;
        if let Some(cause) = classify_message(line) {
            self.set_cause(cause);
            self.close_failures();
        }
    }

    /// Sets the cause of the open failures. Only a missing symbol replaces a build failure.
    pub fn set_cause(&mut self, cause: FailureCause) {
        for failure in self.failures.iter_mut().rev().take(self.open_count) {
            if failure.cause != FailureCause::Build || cause == FailureCause::MissingSymbol {
                failure.cause = cause;
            }
        }
    }

    /// Makes the causes of the open failures final.
    pub fn close_failures(&mut self) {
        (self.open_count, self.message_line_count) = (0, 0);
    }

    /// Removes the open failures.
    pub fn discard_open_failures(&mut self) {
        self.failures.truncate(self.failures.len() - self.open_count);
        self.close_failures();
    }

    /// Returns whether a failure is named `name`.
    pub fn has_failure(&self, name: &str) -> bool {
        self.failures.iter().any(|failure| failure.name == name)
    }

    /// Closes the open failures, and opens the one named `name` again. Returns whether it exists.
    pub fn reopen_failure(&mut self, name: &str) -> bool {
        let Some(index) = self.failures.iter().position(|failure| failure.name == name) else {
            return false;
        };
        let TestFailure { cause, .. } = self.failures.remove(index);
        self.open_failure(name, cause);
        true
    }

    /// Adds the report of `other`, if it has one.
    pub fn merge(&mut self, other: Self) {
        if let Some(report) = other.into_report() {
            self.finish_run(report.executed);
            self.failures.extend(report.failures);
            self.failures.truncate(MAX_FAILURES);
        }
    }

    /// Returns the report, or `None` if no line identified the runner.
    pub fn into_report(self) -> Option<TestReport> {
        Some(TestReport { executed: self.executed?, failures: self.failures })
    }
}

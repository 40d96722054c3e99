//! Evidence: what Midwatch itself observed about a result, beyond the check's exit code.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::string_enum::string_enum;
use crate::{CommitId, SessionId};

/// The observations on one result.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Evidence {
    /// The check on the result.
    pub result: Option<CheckRun>,
    /// The check on the base, if it could run there.
    pub base: Option<CheckRun>,
    /// The check on the base's code with the result's tests, if the result changes tests.
    pub base_with_tests: Option<CheckRun>,
    /// The tests that the result adds or changes, at most 100.
    pub new_tests: Vec<ChangedTest>,
    /// The reasons why the passed check may not show that the task is done, at most 100.
    pub findings: Vec<Finding>,
    /// The reviewer's opinion, if the task has a reviewer.
    pub review: Option<Review>,
}

/// One completed run of a check.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct CheckRun {
    /// Whether the check exited with 0.
    pub passed: bool,
    /// The end of its output.
    pub output: String,
    /// What the test runners reported, if the output has a report that Midwatch can read.
    pub report: Option<TestReport>,
}

/// The combined reports of the test runners that one check ran.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TestReport {
    /// The number of tests that passed or failed. A skipped test is not counted.
    pub executed: u32,
    /// The tests that failed, and the test files that did not compile or load; at most 100.
    pub failures: Vec<TestFailure>,
}

/// A test that failed, or a test file that did not compile or load.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TestFailure {
    /// The name of the test, file or package, as its runner prints it.
    pub name: String,
    /// Why it failed.
    pub cause: FailureCause,
}

string_enum! {
    /// Why a test failed.
    pub enum FailureCause {
        /// The test ran, and an assertion failed.
        Assertion,
        /// The test ran, and raised another error, crashed or timed out.
        Error,
        /// A module, function, method or parameter that the test uses does not exist.
        MissingSymbol,
        /// A file or package did not compile or load, for another reason.
        Build,
    }
}

/// A test that a result adds or changes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ChangedTest {
    /// The file's path in the repository.
    pub path: String,
    /// The test's name, or `null` if only the path shows that the file belongs to the tests.
    pub name: Option<String>,
}

/// A reason why a passed check may not show that a task is done.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// The category of the finding.
    pub kind: FindingKind,
    /// The path in the repository of the file that the finding is about, if any.
    pub path: Option<String>,
    /// What was observed, without the path.
    pub message: String,
}

string_enum! {
    /// The category of a finding.
    pub enum FindingKind {
        /// An existing test is gone.
        TestRemoved,
        /// An existing test no longer runs, or its failure no longer counts.
        TestSkipped,
        /// An existing test asserts less than it did.
        TestWeakened,
        /// The check executed fewer tests than on the base.
        FewerTests,
        /// The check printed no test report, although it printed one on the base.
        ReportMissing,
        /// A script that the check runs has changed.
        CheckChanged,
        /// A test runner's configuration or hooks have changed.
        RunnerChanged,
        /// The configuration of continuous integration has changed.
        CiChanged,
        /// The check both failed and passed on the same files.
        Flaky,
        /// A file is too large for a forge.
        LargeFile,
        /// The agent or a note in the change says that the task was not done.
        GaveUp,
        /// The task's reviewer did not approve the commit.
        NotApproved,
    }
}

/// A reviewer's opinion of one commit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Review {
    /// The reviewing agent.
    pub agent: String,
    /// The session of the review, if one was opened.
    pub session: Option<SessionId>,
    /// The commit that was reviewed. The verdict applies to no other.
    pub commit: CommitId,
    /// The reviewer's verdict, or `null` if it gave none.
    pub verdict: Option<ReviewVerdict>,
    /// Why there is no verdict, if the review failed or could not start.
    pub error: Option<String>,
    /// The reviewer's comments that cite a line of `commit`.
    pub comments: Vec<ReviewComment>,
}

string_enum! {
    /// A reviewer's verdict.
    pub enum ReviewVerdict {
        /// The commit does what the task asks.
        Approve,
        /// The commit needs changes.
        RequestChanges,
    }
}

/// A reviewer's comment on one line.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ReviewComment {
    /// The file's path in the repository.
    pub path: String,
    /// The line's number, from 1.
    pub line: u32,
    /// The reviewer's text.
    pub text: String,
}

impl Review {
    /// Returns a review of `commit` by `agent` that has not begun.
    pub fn without_verdict(agent: String, commit: CommitId) -> Self {
        Self { agent, session: None, commit, verdict: None, error: None, comments: Vec::new() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "{path}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl fmt::Display for ReviewComment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: {}", self.path, self.line, self.text)
    }
}

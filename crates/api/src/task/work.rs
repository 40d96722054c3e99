//! A task's base commit, worktree, result and pull request.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::CommitId;
use crate::evidence::Evidence;
use crate::session::Changes;

/// The commit that a task's worktree starts from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Base {
    /// The id of the base commit.
    pub commit: CommitId,
    /// The branch whose tip was `commit`, if any.
    pub branch: Option<String>,
    /// The task's working directory, relative to the repository root: the directory in which the
    /// task was added.
    pub prefix: PathBuf,
    /// The root of the checkout in which the task was added. By default, the workspace.
    pub checkout: Option<PathBuf>,
}

/// A task's git worktree.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Worktree {
    /// The worktree's root directory.
    pub path: PathBuf,
    /// The task's branch.
    pub branch: String,
    /// The commit at which the task's own changes begin: its base plus the results of its
    /// dependencies.
    pub start: CommitId,
    /// What setup did in the worktree, one line per decision.
    #[serde(default)]
    pub setup: Vec<String>,
    /// A commit that stores the uncommitted work during a rebase.
    pub stash_commit: Option<CommitId>,
    /// The files in which the last rebase left a conflict.
    pub conflicts: Vec<String>,
}

/// A backup of files that were removed or overwritten.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SavedWork {
    /// A ref in the task's repository, or the absolute path of a directory.
    pub location: String,
    /// The files in which the ref differs from the task's result.
    pub changes: Changes,
}

/// The result of a run.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TaskResult {
    /// The summary that the agent or the claimant submitted. It is not verified.
    pub summary: String,
    /// The result of the check, compared with its result on the base commit.
    #[serde(rename = "proof")]
    pub verification: BaseComparison,
    /// The commit that the check passed on, or `null` outside a git repository.
    pub commit: Option<CommitId>,
    /// The commit that `commit` was compared with.
    pub start: Option<CommitId>,
    /// The files that the task changed.
    pub changes: Changes,
    /// The changed files that already existed and appear to be tests.
    pub edited_tests: Vec<String>,
    /// The actions that were denied.
    pub denied: Vec<String>,
    /// The files that the run wrote and git ignores, so that `commit` lacks them.
    #[serde(default)]
    pub ignored_files: Changes,
    /// Whether this run was a follow-up that left the previous result unchanged.
    #[serde(default)]
    pub is_unchanged: bool,
    /// What Midwatch observed beyond the exit code of the check.
    #[serde(default)]
    pub evidence: Box<Evidence>,
}

/// The result of the check, compared with its result on the base commit.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
pub enum BaseComparison {
    /// The check passes now. It failed on the base commit, or on that commit with the result's tests.
    Fixed,
    /// The check also passed on the base commit.
    #[strum(serialize = "still green")]
    StillGreen,
    /// The check passes, and has no result for the base commit.
    Passed,
    /// The check passes, but the result has findings.
    Flagged,
    #[default]
    Unchecked,
}

impl BaseComparison {
    /// Whether a check passed, and no finding puts that in doubt.
    pub fn is_proven(self) -> bool {
        matches!(self, Self::Fixed | Self::StillGreen | Self::Passed)
    }
}

/// The state of a task's pull request.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PullRequest {
    /// The URL, or `null` until the pull request is open.
    pub url: Option<String>,
    /// The commit that was pushed last.
    pub pushed: Option<CommitId>,
    /// Why the last attempt to push, open or update the pull request failed.
    pub error: Option<String>,
}

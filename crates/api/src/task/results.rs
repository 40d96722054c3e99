//! The operations on a task's result: reading, merging, publishing and removing it.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Task;
use crate::TaskId;
use crate::ops::{Environment, operations};

operations! {
    "task.diff": DiffTask => TaskDiff, Operator;
    "task.merge": MergeTask => Task, Operator;
    "task.pr": PublishTask => Task, Operator;
    "task.clean": CleanTask => Task, Operator;
    "task.relocate": RelocateTasks => Vec<Task>, Operator;
}

/// Returns a task's own changes: its result if it is completed, else the current state of its
/// worktree.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DiffTask {
    /// The task's id.
    pub task: TaskId,
    /// The environment variables for git. By default, those of the user's login shell.
    #[serde(default)]
    pub environment: Environment,
}

/// The changes of a task.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct TaskDiff {
    /// The changed files, with their line counts.
    pub files: Vec<FileDiff>,
    /// The patch, in git's format.
    pub patch: String,
    /// Whether the patch was truncated at 4 MiB.
    #[serde(rename = "is_cut")]
    pub is_truncated: bool,
}

/// The line counts of one changed file.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct FileDiff {
    /// The file's path in the repository.
    pub path: String,
    /// The number of added lines, or `null` for a binary file.
    pub added: Option<u64>,
    /// The number of removed lines, or `null` for a binary file.
    pub removed: Option<u64>,
}

/// Rebases a task's result onto a checkout's branch, runs the check, and then fast-forwards the
/// branch. After a conflict or a failed check, the returned task is reopened instead of merged.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MergeTask {
    /// The task's id.
    pub task: TaskId,
    /// A directory in the target checkout. If it is not in the task's repository, that repository's
    /// main checkout is used.
    #[serde(rename = "folder")]
    pub directory: Option<PathBuf>,
    /// Whether to merge even if the task's dependencies are not known to be merged.
    #[serde(default)]
    #[serde(rename = "alone")]
    pub ignore_dependencies: bool,
    /// Whether to refuse a result that has findings which the user has not accepted.
    #[serde(default)]
    pub reject_findings: bool,
    /// The environment variables for the commands that this request causes to run.
    #[serde(default)]
    pub environment: Environment,
}

/// Pushes a task's result to `origin`, and opens or updates its draft pull request.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PublishTask {
    /// The task's id.
    pub task: TaskId,
    /// The environment variables for the commands that this request causes to run.
    #[serde(default)]
    pub environment: Environment,
}

/// Removes the worktree and the branch of a task that has ended.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CleanTask {
    /// The task's id.
    pub task: TaskId,
    /// Whether to remove uncommitted or unmerged work, after a backup. Removing a result cancels
    /// its task.
    #[serde(default)]
    pub force: bool,
    /// The environment variables for the commands that this request causes to run.
    #[serde(default)]
    pub environment: Environment,
}

/// Reconnects the tasks of a repository that was moved or renamed, and returns them.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RelocateTasks {
    /// A directory in the repository, at its new path.
    pub directory: PathBuf,
    /// The environment variables for the commands that this request causes to run.
    #[serde(default)]
    pub environment: Environment,
}

//! Detects the user's unpublished commits, so that a task's push does not publish them.

use std::collections::BTreeSet;

use midwatch_api::{Code, CommitId, Result};
use midwatch_git::Git;

use crate::worktree::is_task_branch;

/// Returns whether pushing `commit` would publish a commit of the user's below `start`, so that the
/// task's own commits must be rebased onto the remote first.
///
/// A commit is the user's if it is on one of the user's branches, or in the history of one of
/// `bases`, the base commits of tasks. Fails if such a commit is in `start..commit`.
pub async fn has_private_base(
    repository: &Git,
    start: &CommitId,
    commit: &CommitId,
    mut bases: Vec<CommitId>,
) -> Result<bool> {
    bases.extend(list_user_tips(repository, Some(commit)).await?);
    let (outgoing, task_commits, above_start) = tokio::try_join!(
        repository.list_unpushed_commits(commit, &[]),
        repository.list_unpushed_commits(commit, &bases),
        repository.list_unpushed_commits(commit, std::slice::from_ref(start)),
    )?;
    let task_commits = BTreeSet::from_iter(task_commits);
    if let Some(private) = above_start.iter().find(|commit| !task_commits.contains(commit)) {
        let message = format!(
            "the result includes your commit {}, which is not on the remote",
            private.abbreviate()
        );
        return Err(Code::Conflict.with_message(message).hint("Push that commit yourself first."));
    }
    Ok(outgoing.len() > task_commits.len())
}

/// Returns the unpushed commits in the history of `head` that are currently on a branch of the
/// user's, excluding the history of `known`.
pub async fn list_user_commits(
    repository: &Git,
    head: &CommitId,
    mut known: Vec<CommitId>,
) -> Result<Vec<CommitId>> {
    let mut commits = repository.list_unpushed_commits(head, &known).await?;
    if !commits.is_empty() {
        known.extend(list_user_tips(repository, None).await?);
        let task_commits =
            BTreeSet::from_iter(repository.list_unpushed_commits(head, &known).await?);
        commits.retain(|commit| !task_commits.contains(commit));
    }
    Ok(commits)
}

async fn list_user_tips(repository: &Git, excluded: Option<&CommitId>) -> Result<Vec<CommitId>> {
    let branches = repository.list_branches(excluded).await?.into_iter();
    Ok(branches.filter(|(name, _)| !is_task_branch(name)).map(|(_, tip)| tip).collect())
}

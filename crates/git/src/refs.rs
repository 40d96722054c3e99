//! The refs that keep a task's commits from garbage collection.
//!
//! Each ref is named after the commit that it points at, so it is never overwritten.

use midwatch_api::{CommitId, Result, TaskId};
use serde::{Deserialize, Serialize};

use crate::Git;

const BASES: &str = "refs/midwatch/bases";
const TASKS: &str = "refs/midwatch/tasks";

/// A commit that is proposed as a task's result. Both of its commits have a ref.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    commit: CommitId,
    base: CommitId,
}

impl Candidate {
    /// Returns the commit to verify.
    pub fn commit(&self) -> &CommitId {
        &self.commit
    }

    /// Returns the commit that the task's own changes start from.
    pub fn base(&self) -> &CommitId {
        &self.base
    }
}

impl Git {
    /// Writes refs for `commit` and `base`. This is the only constructor of [`Candidate`].
    pub async fn pin_candidate(
        &self,
        task: TaskId,
        commit: CommitId,
        base: CommitId,
    ) -> Result<Candidate> {
        self.pin_commits(task, &[&commit, &base]).await?;
        Ok(Candidate { commit, base })
    }

    /// Keeps `commits` reachable until [`unpin_commits`](Self::unpin_commits).
    pub async fn pin_commits(&self, task: TaskId, commits: &[&CommitId]) -> Result<()> {
        self.pin(&format!("{TASKS}/{task}"), commits).await
    }

    /// Removes the refs of `task`, except for the commits in `retained`.
    pub async fn unpin_commits(&self, task: TaskId, retained: &[&CommitId]) -> Result<()> {
        let namespace = format!("{TASKS}/{task}");
        let mut commits = self.list_ref_targets(&namespace).await?;
        commits.retain(|commit| !retained.contains(&commit));
        self.unpin(&namespace, &commits).await
    }

    /// Keeps a base commit reachable for all the tasks that start from it.
    pub async fn pin_base(&self, commit: &CommitId) -> Result<()> {
        self.pin(BASES, &[commit]).await
    }

    /// Removes the refs of base commits that no task uses any longer.
    pub async fn unpin_bases(&self, commits: &[CommitId]) -> Result<()> {
        self.unpin(BASES, commits).await
    }

    /// Returns whether a task with the base `commit` was added in this repository. Clones do not
    /// inherit these refs.
    pub async fn is_pinned_base(&self, commit: &CommitId) -> Result<bool> {
        Ok(self.find_commit(&format!("{BASES}/{commit}")).await?.is_some())
    }

    /// Returns the commits of the refs that match the `for-each-ref` pattern.
    pub async fn list_ref_targets(&self, pattern: &str) -> Result<Vec<CommitId>> {
        self.command(["for-each-ref", "--format=%(objectname)", pattern]).read_ids().await
    }

    /// Points the ref `name` at `commit`.
    pub async fn update_ref(&self, name: &str, commit: &CommitId) -> Result<()> {
        self.command(["update-ref", "--no-deref", name]).arg(commit).run().await
    }

    /// Deletes the ref `name`, if it exists.
    pub async fn delete_ref(&self, name: &str) -> Result<()> {
        self.command(["update-ref", "--no-deref", "-d", name]).run().await
    }

    /// Writes the ref `namespace/commit` for each commit that lacks it.
    pub(crate) async fn pin(&self, namespace: &str, commits: &[&CommitId]) -> Result<()> {
        for commit in commits {
            let name = format!("{namespace}/{commit}");
            if self.find_commit(&name).await?.is_none() {
                self.create_pin(&name, commit).await?;
            }
        }
        Ok(())
    }

    /// Writes the ref `name`. A lock on it belongs to a concurrent writer of the same value, or to
    /// a killed process, so removing the lock is safe once git's own lock timeout has expired.
    async fn create_pin(&self, name: &str, commit: &CommitId) -> Result<()> {
        if self.update_ref(name, commit).await.is_err() {
            crate::remove_path(&self.get_git_path(&format!("{name}.lock")).await?)?;
            self.update_ref(name, commit).await?;
        }
        Ok(())
    }

    async fn unpin(&self, namespace: &str, commits: &[CommitId]) -> Result<()> {
        let lines = commits.iter().map(|commit| format!("delete {namespace}/{commit}\n"));
        self.command(["update-ref", "--stdin"])
            .input(lines.collect::<Vec<_>>().concat())
            .run()
            .await
    }
}

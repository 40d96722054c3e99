//! The refs that track the sync state between a checkout and a worker's copy, and preserve
//! unapplied work.

use midwatch_api::{CommitId, Error, Result, SessionId};

use super::Checkout;

impl Checkout {
    /// Returns the last snapshot that this checkout and the worker's copy both had.
    pub async fn read_shared_snapshot(&self, worker: SessionId) -> Result<CommitId> {
        self.git().command(["rev-parse", "--verify", &format_shared_ref(worker)]).read_id().await
    }

    pub async fn set_shared_snapshot(&self, worker: SessionId, snapshot: &CommitId) -> Result<()> {
        self.git().update_ref(&format_shared_ref(worker), snapshot).await
    }

    /// Saves a `snapshot` that could not be applied on a branch, marks the copy as diverged, and
    /// returns `cause` with a hint that names the branch.
    pub async fn save_diverged_snapshot(
        &self,
        worker: SessionId,
        snapshot: &CommitId,
        cause: &Error,
    ) -> Result<Error> {
        let branch = self.save_on_branch(worker, snapshot).await?;
        self.git().update_ref(&format_diverged_ref(worker), snapshot).await?;
        let repository_path = self.private_git_directory.as_ref().unwrap_or(&self.root).display();
        Ok(cause
            .clone()
            .hint(format!("The changes are kept on the branch {branch} of {repository_path}.")))
    }

    /// Whether the copy has changes that could not be applied to this checkout.
    pub async fn is_diverged(&self, worker: SessionId) -> Result<bool> {
        Ok(self.git().find_commit(&format_diverged_ref(worker)).await?.is_some())
    }

    pub async fn clear_diverged(&self, worker: SessionId) -> Result<()> {
        self.git().delete_ref(&format_diverged_ref(worker)).await
    }

    /// Saves `commit` from the copy on a new branch, unless a branch already contains it.
    pub async fn save_unmerged_commit(&self, worker: SessionId, commit: &CommitId) -> Result<()> {
        let list_containing_branches =
            ["for-each-ref", "--count=1", "--contains", commit.as_str(), "refs/heads"];
        if self.git().command(list_containing_branches).read_text().await?.is_empty() {
            self.save_on_branch(worker, commit).await?;
        }
        Ok(())
    }

    pub async fn delete_sync_refs(&self, worker: SessionId) -> Result<()> {
        self.clear_diverged(worker).await?;
        self.git().delete_ref(&format_shared_ref(worker)).await
    }

    async fn save_on_branch(&self, worker: SessionId, commit: &CommitId) -> Result<String> {
        let branch = format!("midwatch-kept/{worker}-{}", &commit.as_str()[..7]);
        self.git().update_ref(&format!("refs/heads/{branch}"), commit).await.map(|()| branch)
    }
}

fn format_shared_ref(worker: SessionId) -> String {
    format!("refs/midwatch/shared/{worker}")
}

fn format_diverged_ref(worker: SessionId) -> String {
    format!("refs/midwatch/astray/{worker}")
}

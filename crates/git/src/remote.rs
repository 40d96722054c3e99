//! Fetching from and pushing to the remote.

use midwatch_api::{Code, CommitId, Result};

use crate::Git;
use crate::worktree::wait_for_worktree_list;

/// The remote that receives pull requests.
pub const REMOTE: &str = "origin";

/// A fetch reads the `HEAD` of each worktree, and fails if one is being added. It is retried rather
/// than locked, so that a slow remote does not delay new worktrees.
const FETCH_RETRY_LIMIT: usize = 2;

impl Git {
    /// Returns the first of `preferred` that the remote has as a branch, else its default branch.
    pub async fn select_remote_branch(&self, preferred: &[String]) -> Result<String> {
        let names: Vec<_> = preferred.iter().map(|branch| format!("refs/heads/{branch}")).collect();
        let list = self.command(["ls-remote", "--symref", REMOTE, "HEAD"]).args(&names);
        let listing = list
            .read_text()
            .await
            .map_err(|error| error.hint(format!("A pull request needs the remote `{REMOTE}`.")))?;
        let rows = || listing.lines().filter_map(|line| line.split_once('\t'));
        let existing = names.iter().find(|name| rows().any(|(_, listed)| listed == *name));
        let default = || rows().find_map(|(value, _)| value.strip_prefix("ref: "));
        let branch = existing.map(String::as_str).or_else(default);
        let branch = branch.and_then(|name| name.strip_prefix("refs/heads/")).map(str::to_owned);
        branch.ok_or_else(|| {
            Code::Git.with_message(format!("the remote `{REMOTE}` has no default branch"))
        })
    }

    /// Returns the commit of the remote's `branch`, if the remote has that branch.
    pub async fn find_remote_tip(&self, branch: &str) -> Result<Option<CommitId>> {
        let name = format!("refs/heads/{branch}");
        let listing = self.command(["ls-remote", REMOTE, &name]).read_text().await?;
        let mut rows = listing.lines().filter_map(|line| line.split_once('\t'));
        rows.find(|(_, listed)| *listed == name).map(|(id, _)| id.parse()).transpose()
    }

    /// Updates the remote-tracking ref of `branch` and no other, and returns its commit.
    pub async fn fetch_branch(&self, branch: &str) -> Result<CommitId> {
        let tracking = format!("refs/remotes/{REMOTE}/{branch}");
        for retry_count in 0..=FETCH_RETRY_LIMIT {
            wait_for_worktree_list().await;
            let fetch = self.command(["fetch", "--quiet", "--no-tags", "--no-prune", "--refmap="]);
            let fetch = fetch.args(["--no-write-fetch-head", "--no-recurse-submodules", REMOTE]);
            match fetch.arg(format!("+refs/heads/{branch}:{tracking}")).run().await {
                Ok(()) => break,
                Err(error) if retry_count == FETCH_RETRY_LIMIT => return Err(error),
                Err(_) => {}
            }
        }
        self.command(["rev-parse", "--verify", &tracking]).read_id().await
    }

    /// Returns the commits in the history of `commit` that are neither on the remote, according to
    /// the remote-tracking refs, nor in the history of one of `excluded`.
    pub async fn list_unpushed_commits(
        &self,
        commit: &CommitId,
        excluded: &[CommitId],
    ) -> Result<Vec<CommitId>> {
        let exclusions: Vec<_> = excluded.iter().map(|commit| format!("^{commit}\n")).collect();
        let list = self.command(["rev-list", "--ignore-missing", "--stdin"]).arg(commit);
        let list = list.args(["--not", &format!("--remotes={REMOTE}")]);
        list.input(exclusions.concat()).read_ids().await
    }

    /// Returns the local branches with their tips, except those that contain `excluded`.
    pub async fn list_branches(
        &self,
        excluded: Option<&CommitId>,
    ) -> Result<Vec<(String, CommitId)>> {
        let list = self.command(["for-each-ref", "--format=%(objectname) %(refname:strip=2)"]);
        let list = list.args(excluded.map(|commit| format!("--no-contains={commit}")));
        let listing = list.arg("refs/heads").read_text().await?;
        let rows = listing.lines().filter_map(|line| line.split_once(' '));
        rows.map(|(id, name)| Ok((name.to_owned(), id.parse()?))).collect()
    }

    /// Moves the remote's `branch` from `expected` to `commit`, and pushes nothing else. Fails with
    /// [`Code::Conflict`] if the branch is at another commit.
    pub async fn push_branch(
        &self,
        branch: &str,
        commit: &CommitId,
        expected: Option<&CommitId>,
    ) -> Result<()> {
        let name = format!("refs/heads/{branch}");
        let lease = format!("--force-with-lease={name}:{}", expected.map_or("", CommitId::as_str));
        let not_a_mirror = format!("remote.{REMOTE}.mirror=false");
        let arguments = ["push", "--quiet", "--no-follow-tags", "--recurse-submodules=no", &lease];
        let push = self.command_for_checkout(&[&not_a_mirror], &arguments);
        let Err(error) = push.args([REMOTE, &format!("{commit}:{name}")]).run().await else {
            return Ok(());
        };
        match self.find_remote_tip(branch).await {
            Ok(tip) if tip.as_ref() != expected && tip.as_ref() != Some(commit) => {
                Err(Code::Conflict
                    .with_message(format!("someone else has changed {branch} on the remote")))
            }
            _ => Err(error),
        }
    }
}

//! Prevents processes in a worktree from using stash entries that were created elsewhere.
//!
//! All worktrees of a repository share `refs/stash`, so `git stash pop` in a task's worktree would
//! take an entry of the user's. So each such entry gets a *guard*: a replacement ref that only this
//! worktree's processes see, and that turns the entry into a commit which git refuses to apply, pop
//! or drop. Unlike a wrapper on `PATH`, that holds in a login shell too.

use midwatch_api::ops::Environment;
use midwatch_api::session::Changes;
use midwatch_api::task::SavedWork;
use midwatch_api::{CommitId, Result, TaskId};

use crate::Git;
use crate::saved_state::SAVED;

/// Refs under `refs/worktree` belong to one worktree, and are removed with it.
const GUARDS: &str = "refs/worktree/stash-guards/";

/// Makes the guards apply to the processes that get `environment`.
pub fn enable_stash_guards(environment: &mut Environment) {
    environment.0.remove("GIT_NO_REPLACE_OBJECTS");
    environment.0.insert("GIT_REPLACE_REF_BASE".into(), GUARDS.into());
}

impl Git {
    /// Guards each entry that the stash has now, except those that were made on `own_branch`.
    pub async fn guard_stash(&self, own_branch: Option<&str>) -> Result<()> {
        let is_own = |message: &str| {
            own_branch.is_some_and(|branch| message.contains(&format!("n {branch}: ")))
        };
        let mut entries = self.list_stash_entries().await?;
        entries.retain(|(_, message)| !is_own(message));
        if entries.is_empty() {
            return Ok(());
        }
        let empty_tree = self.command(["mktree"]).read_id().await?;
        let guard = self.create_reproducible_commit(&empty_tree, &[], "Not your stash").await?;
        let commits: std::collections::BTreeSet<_> =
            entries.iter().map(|(commit, _)| commit).collect();
        let lines: Vec<_> =
            commits.iter().map(|commit| format!("update {GUARDS}{commit} {guard}\n")).collect();
        self.command(["update-ref", "--stdin"]).input(lines.concat()).run().await
    }

    /// Saves each guarded entry that the stash has lost. A guard cannot stop `git stash clear`.
    pub async fn save_lost_stash_entries(&self, task: TaskId) -> Result<Vec<SavedWork>> {
        let guarded = self.command(["for-each-ref", "--format=%(refname:lstrip=-1)", GUARDS]);
        let mut lost: Vec<CommitId> = guarded.read_ids().await?;
        if !lost.is_empty() {
            let entries = self.list_stash_entries().await?;
            lost.retain(|commit| entries.iter().all(|(entry, _)| entry != commit));
        }
        let (namespace, mut saved) = (format!("{SAVED}/{task}/stash"), Vec::new());
        for commit in lost {
            if self.find_commit(commit.as_str()).await?.is_some() {
                self.pin(&namespace, &[&commit]).await?;
                saved.push(SavedWork {
                    location: format!("{namespace}/{commit}"),
                    changes: Changes::default(),
                });
            }
        }
        Ok(saved)
    }

    /// Returns the commit and the message of each entry.
    async fn list_stash_entries(&self) -> Result<Vec<(CommitId, String)>> {
        let log =
            self.command(["log", "--walk-reflogs", "--no-show-signature", "--ignore-missing"]);
        let log = log.args(["--format=%H %gs", "refs/stash", "--"]).read_text().await?;
        let rows = log.lines().filter_map(|line| line.split_once(' '));
        rows.map(|(commit, message)| Ok((commit.parse()?, message.to_owned()))).collect()
    }
}

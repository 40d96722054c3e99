//! Reading and creating commits.

use std::path::{Path, PathBuf};

use midwatch_api::task::Base;
use midwatch_api::{Code, CommitId, Result, TreeId};
use midwatch_redact::get_redactor;

use crate::{Git, GitCommand};

/// The identity of commits in a repository whose user has none.
const FALLBACK_IDENTITY: [(&str, &str); 4] = [
    ("GIT_AUTHOR_NAME", "Midwatch"),
    ("GIT_AUTHOR_EMAIL", "midwatch@localhost"),
    ("GIT_COMMITTER_NAME", "Midwatch"),
    ("GIT_COMMITTER_EMAIL", "midwatch@localhost"),
];

/// With these, a commit's id depends only on its tree, parents and message.
const CONSTANT_DATES: [(&str, &str); 2] =
    [("GIT_AUTHOR_DATE", "@1 +0000"), ("GIT_COMMITTER_DATE", "@1 +0000")];

impl Git {
    /// Returns the commit that `revision` names, if there is one.
    pub async fn find_commit(&self, revision: &str) -> Result<Option<CommitId>> {
        let command = self.command(["rev-parse", "--quiet", "--verify", "--end-of-options"]);
        let id = command.arg(format!("{revision}^{{commit}}")).read_optional_text().await?;
        id.map(TryInto::try_into).transpose()
    }

    /// Returns the commit of the local branch `branch`, if that exists.
    pub async fn find_branch_tip(&self, branch: &str) -> Result<Option<CommitId>> {
        self.find_commit(&format!("refs/heads/{branch}")).await
    }

    /// Returns the commit that is checked out.
    pub async fn get_head(&self) -> Result<CommitId> {
        self.command(["rev-parse", "--verify", "HEAD^{commit}"]).read_id().await
    }

    /// Returns the root tree of `commit`.
    pub async fn get_tree(&self, commit: &CommitId) -> Result<TreeId> {
        self.command(["rev-parse", "--verify"]).arg(format!("{commit}^{{tree}}")).read_id().await
    }

    /// Returns the branch that is checked out, or `None` for a detached `HEAD`.
    pub async fn get_current_branch(&self) -> Result<Option<String>> {
        let name = self.command(["symbolic-ref", "--quiet", "HEAD"]).read_optional_text().await?;
        Ok(name.and_then(|name| name.strip_prefix("refs/heads/").map(str::to_owned)))
    }

    /// Returns the path of the file `name` in the git directory, such as `index`.
    pub async fn get_git_path(&self, name: &str) -> Result<PathBuf> {
        let path = self.command(["rev-parse", "--git-path", name]).read_text().await?;
        Ok(self.directory().join(path))
    }

    /// Returns the git directory that all of the repository's worktrees share.
    pub(crate) async fn get_common_directory(&self) -> Result<PathBuf> {
        let path = self.command(["rev-parse", "--git-common-dir"]).read_text().await?;
        Ok(self.directory().join(path))
    }

    /// Returns whether `ancestor` is `descendant`, or in its history.
    pub async fn is_ancestor(&self, ancestor: &CommitId, descendant: &CommitId) -> Result<bool> {
        if ancestor == descendant {
            return Ok(true);
        }
        self.command(["merge-base", "--is-ancestor"]).args([ancestor, descendant]).test().await
    }

    /// Returns the best common ancestor of two commits, if they share any history.
    pub async fn find_merge_base(&self, commits: [&CommitId; 2]) -> Result<Option<CommitId>> {
        let id = self.command(["merge-base"]).args(commits).read_optional_text().await?;
        id.map(TryInto::try_into).transpose()
    }

    /// Returns whether a commit in `start..tip` changes one of `paths`.
    pub async fn history_touches(
        &self,
        start: &CommitId,
        tip: &CommitId,
        paths: &[PathBuf],
    ) -> Result<bool> {
        if paths.is_empty() || start == tip {
            return Ok(false);
        }
        let list =
            self.command(["rev-list", "--full-history", "-1"]).arg(format!("{start}..{tip}"));
        let list = list.arg("--").args(paths).variables([("GIT_LITERAL_PATHSPECS", "1")]);
        Ok(!list.read_text().await?.is_empty())
    }

    /// Returns whether `start..tip` has a commit whose changes the current branch lacks.
    pub async fn has_unmerged_commits(&self, start: &CommitId, tip: &CommitId) -> Result<bool> {
        // A detached `HEAD` keeps no commit reachable.
        if self.get_current_branch().await?.is_none() {
            return Ok(tip != start);
        }
        let commits = self.command(["cherry", "HEAD"]).args([tip, start]).read_text().await?;
        // `cherry` skips merge commits, which can hold a conflict's resolution.
        let merges = self.command(["rev-list", "--merges", "-1", tip.as_str(), "--not", "HEAD"]);
        let merges = merges.arg(start).read_text().await?;
        Ok(commits.lines().any(|line| line.starts_with('+')) || !merges.is_empty())
    }

    /// Resolves `revision`, by default `HEAD`, to a task's base. This runner is at the top of the
    /// user's checkout, and the task is added in the subdirectory `prefix`.
    pub async fn resolve_base(&self, revision: Option<&str>, prefix: &Path) -> Result<Base> {
        let requested = revision.unwrap_or("HEAD");
        let name = self.command(["rev-parse", "--quiet", "--verify", "--symbolic-full-name"]);
        let name = name.args(["--end-of-options", requested]).read_optional_text();
        let (commit, name) = tokio::try_join!(self.find_commit(requested), name)?;
        let commit = commit.ok_or_else(|| match revision {
            Some(revision) => {
                Code::Usage.with_message(format!("--base: there is no commit `{revision}`"))
            }
            None => Code::Git
                .with_message(
                    "this repository has no commit yet, and a task's worktree starts from one",
                )
                .hint("Make one first; `git commit --allow-empty -m start` will do."),
        })?;
        let name = name.unwrap_or_default();
        let remote_branch = || Some(name.strip_prefix("refs/remotes/")?.split_once('/')?.1);
        let branch = name.strip_prefix("refs/heads/").or_else(remote_branch).map(str::to_owned);
        let checkout = Some(self.directory().to_owned());
        Ok(Base { commit, branch, prefix: prefix.to_owned(), checkout })
    }

    /// Creates a commit as the user, or as Midwatch if the user has no identity. No ref moves.
    pub async fn create_commit(
        &self,
        tree: &TreeId,
        parents: &[&CommitId],
        message: &str,
    ) -> Result<CommitId> {
        self.build_user_commit(tree, parents, message).await.read_id().await
    }

    /// Creates a commit whose id depends only on these arguments.
    pub async fn create_reproducible_commit(
        &self,
        tree: &TreeId,
        parents: &[&CommitId],
        message: &str,
    ) -> Result<CommitId> {
        let command = self.build_commit(tree, parents, message);
        command.variables(FALLBACK_IDENTITY).variables(CONSTANT_DATES).read_id().await
    }

    pub(crate) async fn build_user_commit(
        &self,
        tree: &TreeId,
        parents: &[&CommitId],
        message: &str,
    ) -> GitCommand {
        // Any other cause of this failure also fails the commit itself.
        let has_identity = self.command(["var", "GIT_COMMITTER_IDENT"]).run().await.is_ok();
        let fallback = FALLBACK_IDENTITY.into_iter().filter(|_| !has_identity);
        self.build_commit(tree, parents, message).variables(fallback)
    }

    fn build_commit(&self, tree: &TreeId, parents: &[&CommitId], message: &str) -> GitCommand {
        let parents = parents.iter().flat_map(|parent| ["-p", parent.as_str()]);
        let command = self.command(["commit-tree", "--no-gpg-sign"]).arg(tree).args(parents);
        command.input(format!("{}\n", get_redactor().redact(message).trim_end()))
    }
}

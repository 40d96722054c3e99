//! Merges and rebases. They are computed in the object database, and need no checkout.

use std::path::{Path, PathBuf};

use midwatch_api::{Code, CommitId, Error, Result, TreeId};

use crate::command::NO_HOOKS;
use crate::command::{split_fields, unexpected_output};
use crate::diff::StagedEntry;
use crate::{Git, TreeEntry};

const OUR_STAGE: u8 = 2;
const THEIR_STAGE: u8 = 3;
const DEFAULT_MARKER_SIZE: usize = 7;
const MIN_ID_LENGTH: usize = 40;

/// The result of a three-way merge.
#[derive(Debug)]
pub struct MergedTree {
    /// The merged tree. Text files that conflict contain conflict markers.
    pub tree: TreeId,
    /// The paths that could not be merged.
    pub conflicts: Vec<Conflict>,
    is_clean: bool,
}

/// A path that git could not merge.
#[derive(Debug)]
pub struct Conflict {
    /// The path, relative to the root of the tree.
    pub path: PathBuf,
    /// The version of the side that is merged into, or `None` if that side deleted the path.
    pub ours: Option<TreeEntry>,
    /// The version of the side that is merged in, or `None` if that side deleted the path.
    pub theirs: Option<TreeEntry>,
}

impl MergedTree {
    fn parse(is_clean: bool, output: &[u8]) -> Result<Self> {
        let mut fields = split_fields(output);
        let tree = fields.next().ok_or_else(|| unexpected_output("merge-tree"))?;
        let tree = String::from_utf8_lossy(tree).parse()?;
        let entries = fields.map(StagedEntry::parse).collect::<Result<Vec<_>>>()?;
        let to_conflict = |stages: &[StagedEntry]| {
            let [ours, theirs] = [OUR_STAGE, THEIR_STAGE].map(|stage| {
                stages
                    .iter()
                    .find(|staged| staged.stage == stage)
                    .map(|staged| staged.entry.clone())
            });
            Conflict { path: stages[0].path.clone(), ours, theirs }
        };
        let conflicts = entries.chunk_by(|first, next| first.path == next.path).map(to_conflict);
        Ok(Self { tree, conflicts: conflicts.collect(), is_clean })
    }

    /// Returns whether the merge failed although no file conflicts, as when a directory was split.
    pub fn has_unlocated_conflict(&self) -> bool {
        !self.is_clean && self.conflicts.is_empty()
    }

    /// Returns the tree, or fails with [`Code::Conflict`] and the paths as the message.
    fn into_clean_tree(self) -> Result<TreeId> {
        if self.is_clean {
            return Ok(self.tree);
        }
        let paths: Vec<_> =
            self.conflicts.iter().map(|conflict| conflict.path.to_string_lossy()).collect();
        let paths = if paths.is_empty() { "a renamed directory".into() } else { paths.join(", ") };
        Err(Code::Conflict.with_message(paths))
    }
}

/// Whether a merge into the user's checkout runs the repository's hooks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HookPolicy {
    /// Run them, as `git merge` does.
    Run,
    /// Skip them, because the merged commit may contain a hook, or a script that a hook calls.
    Skip,
}

impl Git {
    /// Applies the changes from `base` to `theirs` onto `ours`.
    pub async fn merge_trees(
        &self,
        base: &CommitId,
        ours: &TreeId,
        theirs: &TreeId,
    ) -> Result<MergedTree> {
        // `merge-tree --merge-base` needs git 2.40. Two children of `base` have the same effect.
        let parents = [base];
        let (ours, theirs) = tokio::try_join!(
            self.create_reproducible_commit(ours, &parents, "ours"),
            self.create_reproducible_commit(theirs, &parents, "theirs"),
        )?;
        self.merge_histories(&ours, &theirs).await
    }

    /// Merges the commit `theirs` into the commit `ours`, and creates no commit.
    pub async fn merge_histories(&self, ours: &CommitId, theirs: &CommitId) -> Result<MergedTree> {
        let merge = self.command(["merge-tree", "--write-tree", "-z", "--no-messages"]);
        let hint_version = |error: Error| error.hint("Merging needs git 2.38 or newer.");
        let (is_clean, output) =
            merge.args([ours, theirs]).read_status_and_output().await.map_err(hint_version)?;
        MergedTree::parse(is_clean, &output)
    }

    /// Returns a commit that has `first` and all of `others` in its history. Fails with
    /// [`Code::Conflict`] if they conflict.
    pub async fn merge_commits(&self, first: &CommitId, others: &[CommitId]) -> Result<CommitId> {
        if others.is_empty() {
            return Ok(first.clone());
        }
        let mut tips = self.list_independent_commits(first, others).await?;
        let mut merged = tips.remove(0);
        for tip in tips {
            let tree = self.merge_histories(&merged, &tip).await?.into_clean_tree()?;
            let message = "Merge the results of earlier tasks";
            merged = self.create_commit(&tree, &[&merged, &tip], message).await?;
        }
        Ok(merged)
    }

    /// Returns those of `first` and `others` that are in the history of none of the rest. The list
    /// is never empty.
    pub async fn list_independent_commits(
        &self,
        first: &CommitId,
        others: &[CommitId],
    ) -> Result<Vec<CommitId>> {
        let list = self.command(["merge-base", "--independent"]).arg(first).args(others);
        let tips = list.read_ids().await?;
        if tips.is_empty() { Err(unexpected_output("merge-base")) } else { Ok(tips) }
    }

    /// Replays `start..tip` onto `onto`, and returns the new tip. No ref moves.
    ///
    /// Commits that cannot be replayed one at a time, such as merges, become one commit with
    /// `squash_message`. Fails with [`Code::Conflict`] if their combined changes conflict.
    pub async fn rebase(
        &self,
        start: &CommitId,
        tip: &CommitId,
        onto: &CommitId,
        squash_message: &str,
    ) -> Result<CommitId> {
        if start == onto {
            return Ok(tip.clone());
        }
        // Commits that `tip` merged in from `onto`'s history are not part of the changes.
        let start = match self.find_merge_base([tip, onto]).await? {
            Some(fork) => match self.merge_commits(start, std::slice::from_ref(&fork)).await {
                Err(error) if error.code == Code::Conflict => fork,
                merged => merged?,
            },
            None => start.clone(),
        };
        let (onto_tree, tip_tree) = tokio::try_join!(self.get_tree(onto), self.get_tree(tip))?;
        let tree = self.merge_trees(&start, &onto_tree, &tip_tree).await?.into_clean_tree()?;
        if tree == onto_tree {
            return Ok(onto.clone());
        }
        match self.replay_commits(&start, tip, onto).await? {
            Some(replayed) => Ok(replayed),
            None => self.create_commit(&tree, &[onto], squash_message).await,
        }
    }

    /// Returns `None` if `start..tip` has a merge commit, or a commit that conflicts.
    async fn replay_commits(
        &self,
        start: &CommitId,
        tip: &CommitId,
        onto: &CommitId,
    ) -> Result<Option<CommitId>> {
        let list = self.command(["rev-list", "--reverse", "--topo-order", "--parents"]);
        let history = list.arg(format!("{start}..{tip}")).read_text().await?;
        let (mut head, mut head_tree) = (onto.clone(), self.get_tree(onto).await?);
        for line in history.lines() {
            let ids = line.split(' ').map(str::parse).collect::<Result<Vec<CommitId>>>()?;
            let [commit, parent] = &ids[..] else { return Ok(None) };
            let merged =
                self.merge_trees(parent, &head_tree, &self.get_tree(commit).await?).await?;
            let Ok(tree) = merged.into_clean_tree() else { return Ok(None) };
            if tree != head_tree {
                (head, head_tree) = (self.copy_commit(commit, &tree, &head).await?, tree);
            }
        }
        Ok(Some(head))
    }

    /// Creates a commit with the author and message of `original`.
    async fn copy_commit(
        &self,
        original: &CommitId,
        tree: &TreeId,
        parent: &CommitId,
    ) -> Result<CommitId> {
        let format = "--format=%an%x00%ae%x00%ad%x00%B";
        let show = self.command(["rev-list", "-1", "--no-commit-header", "--date=raw", format]);
        let text = show.arg("--encoding=UTF-8").arg(original).read_text().await?;
        let [name, email, date, message] = text.splitn(4, '\0').collect::<Vec<_>>()[..] else {
            return Err(unexpected_output("rev-list"));
        };
        let date = format!("@{date}");
        let author =
            [("GIT_AUTHOR_NAME", name), ("GIT_AUTHOR_EMAIL", email), ("GIT_AUTHOR_DATE", &date)];
        self.build_user_commit(tree, &[parent], message).await.variables(author).read_id().await
    }

    /// Returns whether the file `path` in `tree` has a conflict marker.
    pub async fn has_conflict_markers(&self, tree: &TreeId, path: &Path) -> Result<bool> {
        let content = self.read_file(tree, path).await?.unwrap_or_default();
        Ok(content.split(|&byte| byte == b'\n').any(is_conflict_marker))
    }

    /// Fast-forwards the user's checkout, which is on `branch`. It fails rather than overwrite an
    /// uncommitted change or an ignored file.
    pub async fn fast_forward_checkout(
        &self,
        branch: &str,
        commit: &CommitId,
        hooks: HookPolicy,
    ) -> Result<()> {
        let setting = format!("branch.{branch}.mergeOptions=");
        let settings: &[&str] = match hooks {
            HookPolicy::Run => &[&setting],
            HookPolicy::Skip => &[&setting, NO_HOOKS],
        };
        self.command_for_checkout(settings, &FAST_FORWARD).arg(commit).run().await
    }

    /// Fast-forwards a task's worktree, without hooks.
    pub async fn fast_forward_worktree(&self, commit: &CommitId) -> Result<()> {
        self.command(FAST_FORWARD).arg(commit).run().await
    }
}

/// The `conflict-marker-size` attribute can shorten a marker. A short one is recognized by its
/// label, which is a commit id.
fn is_conflict_marker(line: &[u8]) -> bool {
    let marker_size = line.iter().take_while(|&&byte| byte == b'<').count();
    let has_label = || {
        let label =
            line[marker_size..].strip_prefix(b" ").and_then(|label| label.get(..MIN_ID_LENGTH));
        label.is_some_and(|label| label.iter().all(u8::is_ascii_hexdigit))
    };
    marker_size >= DEFAULT_MARKER_SIZE || (marker_size > 0 && has_label())
}

const FAST_FORWARD: [&str; 8] = [
    "merge",
    "--quiet",
    "--ff-only",
    // `pull.twohead` can name a strategy that overrides `--ff-only`.
    "--strategy=ort",
    "--no-squash",
    "--no-autostash",
    "--no-overwrite-ignore",
    "--no-verify-signatures",
];

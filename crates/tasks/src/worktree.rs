//! Git operations on one task's worktree. Each operation can be repeated after a crash.

mod conflicts;

use std::path::{Path, PathBuf};

use midwatch_api::session::Changes;
use midwatch_api::task::{Task, Worktree};
use midwatch_api::{Code, CommitId, Result, TreeId};
use midwatch_evidence::{
    FileRole, MAX_FORGE_BYTES, classify_path, escape_forge_text, has_forge_action,
};
use midwatch_git::{Candidate, Git, REMOTE, SavedState, TreeChange};

pub use self::conflicts::StartingPoint;
use self::conflicts::mark_conflicts;

const MAX_SLUG_LENGTH: usize = 40;
const BRANCH_NAMESPACE: &str = "midwatch";

/// The suffix of the task's version of a file that conflicts and can have no markers.
pub(crate) const TASK_VERSION_SUFFIX: &str = ".task-version";

/// Returns a branch name that is valid for any title, and unique to `task`.
///
/// A local or remote branch named `midwatch` prevents all names under `midwatch/`, so the separator
/// is then `-`.
pub async fn choose_branch_name(repository: &Git, task: &Task) -> Result<String> {
    let remote_ref = format!("refs/remotes/{REMOTE}/{BRANCH_NAMESPACE}");
    let (local, remote) = tokio::try_join!(
        repository.find_branch_tip(BRANCH_NAMESPACE),
        repository.find_commit(&remote_ref),
    )?;
    let separator = if local.or(remote).is_some() { '-' } else { '/' };
    let title = midwatch_redact::get_redactor().redact(&task.spec.title).to_ascii_lowercase();
    let mut slug = String::new();
    for word in title.split(|character: char| !character.is_ascii_alphanumeric()) {
        if slug.len() + word.len() > MAX_SLUG_LENGTH {
            break;
        }
        slug.extend([word, "-"].into_iter().filter(|_| !word.is_empty()));
    }
    Ok(format!("{BRANCH_NAMESPACE}{separator}{slug}{}", task.id))
}

/// Returns whether [`choose_branch_name`] may have chosen `branch`.
pub(crate) fn is_task_branch(branch: &str) -> bool {
    let id = branch.strip_prefix(BRANCH_NAMESPACE).and_then(|rest| rest.rsplit(['-', '/']).next());
    id.is_some_and(|id| id.parse::<midwatch_api::TaskId>().is_ok())
}

/// Returns the commit message for a task's uncommitted work. A forge does not act on its text.
pub fn format_commit_message(task: &Task) -> String {
    let issue = task.spec.issue.as_ref().map(|issue| format!("Issue: {issue}\n"));
    let subject = escape_forge_text(task.spec.title.lines().next().unwrap_or_default());
    let body = if task.account.is_empty() {
        String::new()
    } else {
        escape_forge_text(&task.account) + "\n\n"
    };
    format!("{subject}\n\n{body}{}Task: {}", issue.unwrap_or_default(), task.id)
}

/// A task's worktree, with the git runners for the worktree and for its repository.
#[derive(Debug, Clone)]
pub struct TaskWorktree {
    /// The worktree's stored record.
    pub state: Worktree,
    /// Runs in the user's checkout.
    pub repository: Git,
    /// Runs in the worktree's root directory.
    pub git: Git,
}

/// The worktree's files at one moment, without what setup wrote.
#[derive(Debug)]
pub struct WorkSnapshot {
    /// The git tree that contains the files.
    pub tree: TreeId,
    /// The difference from the worktree's start.
    pub changes: Vec<TreeChange>,
    /// The paths that no commit of the result may touch.
    excluded_paths: Vec<PathBuf>,
}

/// The work in a worktree that exists nowhere else.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UnsavedWork {
    /// The worktree and its branch can be removed without loss.
    Nothing,
    /// Commits that the user's branch lacks, but that are pushed.
    PushedCommits,
    /// Commits that are neither merged nor pushed.
    Commits,
    /// Uncommitted changes, a stash commit, or work in a nested repository.
    Files,
}

impl WorkSnapshot {
    /// Returns the changed paths, for a result.
    pub fn summarize_changes(&self) -> Changes {
        Changes::from_paths(self.changes.iter().map(|change| &change.path))
    }

    /// Returns the changed or deleted files that look like tests.
    pub fn list_edited_tests(&self) -> Vec<String> {
        let existing = self.changes.iter().filter(|change| change.old.is_some());
        let paths = existing.map(|change| change.path.display().to_string());
        paths
            .filter(|path| classify_path(path) == FileRole::Test)
            .take(Changes::MAX_LISTED)
            .collect()
    }
}

impl TaskWorktree {
    /// `repository` must be safe to use on the worktree's files.
    pub fn new(repository: Git, state: Worktree) -> Self {
        Self { git: repository.at(&state.path), repository, state }
    }

    /// Stores the files as a tree.
    pub async fn create_snapshot(&self) -> Result<WorkSnapshot> {
        let (git, start) = (&self.git, &self.state.start);
        let record = git.load_setup_record().await?;
        let (tree, mut excluded_paths) = git.create_work_snapshot(start, &record).await?;
        excluded_paths.extend(record.list_copied_paths());
        Ok(WorkSnapshot { changes: git.list_changes(start, &tree).await?, tree, excluded_paths })
    }

    /// Commits `snapshot` under a ref of its own. The branch and the files stay as they are.
    ///
    /// The agent's own commits are kept, unless they do not descend from the start commit, touch a
    /// file that setup wrote, have a file that is too large for a forge and was removed since, or act
    /// on the forge for an issue's author. Fails if the commit would omit work, or contain an
    /// unresolved conflict.
    pub async fn create_candidate(
        &self,
        task: &Task,
        snapshot: &WorkSnapshot,
    ) -> Result<Candidate> {
        let (git, start, tree) = (&self.git, &self.state.start, &snapshot.tree);
        self.require_relative_links(snapshot)?;
        let (head, (), ()) = tokio::try_join!(
            git.find_commit("HEAD"),
            git.require_no_nested_work(tree, &snapshot.changes),
            self.require_resolved_conflicts(tree),
        )?;
        let parent = match &head {
            Some(head)
                if head != start
                    && git.is_ancestor(start, head).await?
                    && !git
                        .has_dropped_large_file((start, head), &snapshot.changes, MAX_FORGE_BYTES)
                        .await?
                    && !git.history_touches(start, head, &snapshot.excluded_paths).await?
                    && !self.may_relay_forge_action(task, head).await? =>
            {
                head
            }
            _ => start,
        };
        let commit = if git.get_tree(parent).await? == *tree {
            parent.clone()
        } else {
            git.create_commit(tree, &[parent], &format_commit_message(task)).await?
        };
        git.pin_candidate(task.id, commit, start.clone()).await
    }

    /// Returns whether `task` is an issue, and the message of a commit up to `head` closes an issue
    /// or mentions a user. Agents copy an issue's title into their messages.
    async fn may_relay_forge_action(&self, task: &Task, head: &CommitId) -> Result<bool> {
        if task.spec.issue.is_none() {
            return Ok(false);
        }
        let list = self.git.command(["rev-list", "--format=%B", "--encoding=UTF-8"]);
        Ok(has_forge_action(&list.arg(format!("{}..{head}", self.state.start)).read_text().await?))
    }

    /// Makes `commit` the tip of the task's branch. Later edits stay, as uncommitted changes.
    pub async fn adopt_commit(&self, task: &Task, commit: &CommitId) -> Result<()> {
        if let Some(tip) = self.git.find_branch_tip(&self.state.branch).await?
            && !self.git.is_ancestor(&tip, commit).await?
        {
            self.git.pin_commits(task.id, &[&tip]).await?;
        }
        self.git.switch_without_checkout(&self.state.branch, commit).await
    }

    /// Saves the worktree's files and commits that are not contained in the commits in `kept`.
    pub async fn save_state(&self, task: &Task, kept: &[&CommitId]) -> Result<SavedState> {
        self.repository.save_state(task.id, &self.state, kept).await
    }

    /// Returns a commit with all the work on top of the start, for [`rebase`](Self::rebase).
    pub async fn stash_work(&self, task: &Task) -> Result<CommitId> {
        let tree = self.create_snapshot().await?.tree;
        let commit = self.git.create_commit(&tree, &[&self.state.start], "The task's work").await?;
        self.git.pin_commits(task.id, &[&commit]).await.map(|()| commit)
    }

    /// Restarts the branch at `onto`, with the changes of `stash` uncommitted. Returns the files
    /// that have conflict markers, and the task's versions of those that can have none.
    pub async fn rebase(
        &self,
        saved: &SavedState,
        stash: &CommitId,
        onto: &StartingPoint,
    ) -> Result<Vec<String>> {
        let (git, work) = (&self.git, self.git.get_tree(stash).await?);
        let (target, mut conflicts) = match onto.conflicts.clone() {
            Some(conflicts) => conflicts,
            None => (git.get_tree(&onto.commit).await?, Vec::new()),
        };
        let merged = git.merge_trees(&self.state.start, &target, &work).await?;
        let (tree, own_conflicts) = mark_conflicts(git, &merged.tree, merged.conflicts).await?;
        conflicts.extend(own_conflicts);
        saved.replace_files(&work, &tree).await?;
        git.switch_without_checkout(&self.state.branch, &onto.commit).await.map(|()| conflicts)
    }

    /// Restores the paths in `changes`, some of `snapshot`'s, to how they were at the start.
    pub async fn revert_changes(
        &self,
        saved: &SavedState,
        snapshot: &WorkSnapshot,
        changes: &[&TreeChange],
    ) -> Result<()> {
        let edits: Vec<_> =
            changes.iter().map(|change| (change.path.clone(), change.old.clone())).collect();
        let reverted = self.git.edit_tree(&snapshot.tree, &edits).await?;
        saved.replace_files(&snapshot.tree, &reverted).await?;
        self.git.command(["reset", "--quiet", "--mixed"]).run().await
    }

    /// Returns the work that exists only in this worktree and its branch, apart from ignored files.
    /// The commit `merged` has been merged, possibly rebased, and the commit `pushed` is on the
    /// remote.
    pub async fn find_unsaved_work(
        &self,
        merged: Option<&CommitId>,
        pushed: Option<&CommitId>,
    ) -> Result<UnsavedWork> {
        let mut tips = Vec::from_iter(self.repository.find_branch_tip(&self.state.branch).await?);
        if self.state.path.exists() {
            let (snapshot, head) = (self.create_snapshot().await?, self.git.get_head().await?);
            if self.git.get_tree(&head).await? != snapshot.tree
                || self.state.stash_commit.is_some()
                || self.git.require_no_nested_work(&snapshot.tree, &snapshot.changes).await.is_err()
            {
                return Ok(UnsavedWork::Files);
            }
            tips.push(head);
        }
        let mut unsaved = UnsavedWork::Nothing;
        for tip in tips.iter().filter(|&tip| Some(tip) != merged) {
            if self.repository.has_unmerged_commits(&self.state.start, tip).await? {
                if Some(tip) != pushed {
                    return Ok(UnsavedWork::Commits);
                }
                unsaved = UnsavedWork::PushedCommits;
            }
        }
        Ok(unsaved)
    }

    /// Fails if a new symbolic link has the absolute path of a file in this worktree or in the
    /// user's checkout. Such a link would let the check read files that are not in the commit.
    fn require_relative_links(&self, snapshot: &WorkSnapshot) -> Result<()> {
        let roots = [self.git.directory(), self.repository.directory()];
        let leaves_commit = |change: &&TreeChange| {
            let target = self.state.path.join(&change.path).read_link();
            target.is_ok_and(|target| roots.iter().any(|root| target.starts_with(root)))
        };
        snapshot.changes.iter().find(leaves_commit).map_or(Ok(()), |link| {
            Err(Code::CheckFailed.with_message(format!(
                "{} is a symbolic link to an absolute path in a checkout; make it relative, or remove it",
                link.path.display()
            )))
        })
    }

    /// Fails if `tree` still has a conflict of a rebase, or of a merge that the agent began.
    async fn require_resolved_conflicts(&self, tree: &TreeId) -> Result<()> {
        let unmerged = self.git.list_unmerged_paths().await?;
        let rebased = self.state.conflicts.iter().map(Path::new);
        for path in rebased.chain(unmerged.iter().map(PathBuf::as_path)) {
            let name = path.to_string_lossy();
            if name.ends_with(TASK_VERSION_SUFFIX)
                && self.state.path.join(path).symlink_metadata().is_ok()
            {
                return Err(Code::CheckFailed.with_message(format!("{name} is still there")));
            } else if self.git.has_conflict_markers(tree, path).await? {
                return Err(
                    Code::CheckFailed.with_message(format!("{name} still has conflict markers"))
                );
            }
        }
        Ok(())
    }
}

//! Saving a task's worktree, and the operations that are allowed only after that.

use std::fs;
use std::path::{Path, PathBuf};

use midwatch_api::session::Changes;
use midwatch_api::task::{SavedWork, Worktree};
use midwatch_api::{Code, CommitId, Context, IdempotencyKey, Result, TaskId, TreeId};
use midwatch_process::is_fault_enabled;

use crate::snapshot::is_directory_entry;
use crate::{Git, TempIndex};

pub(crate) const SAVED: &str = "refs/midwatch/saved";

/// Proof that all work in a worktree can be restored. Only [`Git::save_state`] creates one.
#[derive(Debug)]
#[must_use]
pub struct SavedState {
    /// The runner of the worktree.
    git: Git,
    branch: String,
    /// `None` if the worktree contained nothing beyond the kept commits.
    saved: Option<(CommitId, SavedWork)>,
    /// Whether a nested repository has content, which no commit of this repository can hold.
    has_nested_work: bool,
}

impl Git {
    /// Commits all that `worktree` and its branch hold beyond the `kept` commits, under a ref that is
    /// never deleted. That includes the ignored files that an agent or the user wrote.
    ///
    /// This runner is in the user's checkout, and the worktree's directory may be missing.
    pub async fn save_state(
        &self,
        task: TaskId,
        worktree: &Worktree,
        kept: &[&CommitId],
    ) -> Result<SavedState> {
        let git = self.at(&worktree.path);
        let mut tips = Vec::from_iter(self.find_branch_tip(&worktree.branch).await?);
        tips.extend(worktree.stash_commit.clone());
        let (tree, has_nested_work) = if worktree.path.exists() {
            tips.splice(..0, git.find_commit("HEAD").await?);
            git.snapshot_authored_files(&worktree.start).await?
        } else {
            (self.get_tree(tips.first().unwrap_or(&worktree.start)).await?, false)
        };
        tips.dedup();

        let head = tips.first().unwrap_or(&worktree.start);
        let is_kept = |tip: &CommitId| tip == &worktree.start || kept.contains(&tip);
        let mut saved = None;
        if !tips.iter().all(is_kept) || self.get_tree(head).await? != tree {
            let parents: Vec<_> = tips.iter().collect();
            let message = format!("Saved files of the task {task}");
            let commit = self.create_reproducible_commit(&tree, &parents, &message).await?;
            self.pin(&format!("{SAVED}/{task}"), &[&commit]).await?;
            let changes =
                self.list_changes(if is_kept(head) { head } else { &worktree.start }, &tree);
            let changes = Changes::from_paths(changes.await?.iter().map(|change| &change.path));
            let location = format!("{SAVED}/{task}/{commit}");
            saved = Some((commit, SavedWork { location, changes }));
        }
        Ok(SavedState { git, branch: worktree.branch.clone(), saved, has_nested_work })
    }

    /// Returns a tree of the files that an agent or the user wrote, and whether nested repositories
    /// hold more.
    async fn snapshot_authored_files(&self, start: &CommitId) -> Result<(TreeId, bool)> {
        let (tree, _) = self.create_work_snapshot(start, &self.load_setup_record().await?).await?;
        let changes = self.list_changes(start, &tree).await?;
        let has_nested_work = match self.require_no_nested_work(&tree, &changes).await {
            Err(error) if error.code == Code::Conflict => true,
            checked => checked.map(|()| false)?,
        };
        let (repositories, files): (Vec<_>, Vec<_>) = (self.list_authored_ignored_files().await?)
            .into_iter()
            .partition(|path| is_directory_entry(path));
        let index = TempIndex::from_tree(self, &tree).await?;
        if !is_fault_enabled("skip-ignored-files") {
            index.update_paths(&files).await?;
        }
        Ok((index.write_tree().await?, has_nested_work || !repositories.is_empty()))
    }
}

impl SavedState {
    /// Returns the commit that was saved and its description, if there was anything to save.
    pub fn get_saved_work(&self) -> Option<&(CommitId, SavedWork)> {
        self.saved.as_ref()
    }

    /// Replaces the files of `from`, a snapshot of the worktree, with those of `to`. Other untracked
    /// files stay, unless `to` has their paths. The index then holds `to`.
    pub async fn replace_files(&self, from: &TreeId, to: &TreeId) -> Result<()> {
        let git = &self.git;
        // In a sparse checkout, git would leave out a changed file that the patterns do not match.
        let is_sparse = git.command(["config", "--type=bool", "core.sparseCheckout"]);
        if is_sparse.read_optional_text().await?.as_deref() == Some("true") {
            git.command(["sparse-checkout", "disable"]).run().await?;
        }
        // git deletes only the files that the index lists.
        git.command(["read-tree", "--reset"]).arg(from).run().await?;
        git.command(["read-tree", "--reset", "-u"]).arg(to).run().await
    }

    /// Removes the worktree and, unless `keeps_branch`, its branch. `repository` is the runner of the
    /// user's checkout.
    ///
    /// A worktree with work in a nested repository is moved into `archive` instead, and its new
    /// location is returned.
    pub async fn remove_worktree(
        self,
        repository: &Git,
        archive: &Path,
        keeps_branch: bool,
    ) -> Result<Option<SavedWork>> {
        let (root, mut archived) = (self.git.directory(), None);
        if self.has_nested_work {
            // The repositories of submodules are in the worktree's git directory.
            let modules = self.git.get_git_path("modules").await?;
            let saved = archived.insert(archive_directory(root, archive)?);
            if modules.exists() {
                let copy = PathBuf::from(&saved.location).join(".git-modules");
                fs::rename(&modules, copy).context(format_args!("move {}", modules.display()))?;
            }
        }
        repository.discard_worktree(root).await?;
        if !keeps_branch {
            repository.delete_branch(&self.branch).await?;
        }
        Ok(archived)
    }
}

/// Moves `directory`, whose files no commit can hold, into `archive` under a new name.
pub fn archive_directory(directory: &Path, archive: &Path) -> Result<SavedWork> {
    let name = directory.file_name().unwrap_or_default().display();
    let destination = archive.join(format!("{name}-{}", IdempotencyKey::random()));
    fs::create_dir_all(archive)
        .and_then(|()| fs::rename(directory, &destination))
        .context(format_args!("move {} to {}", directory.display(), archive.display()))?;
    Ok(SavedWork { location: destination.display().to_string(), changes: Changes::default() })
}

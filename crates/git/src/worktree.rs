//! Creating, resetting and removing linked worktrees. Each operation can be repeated after a crash.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use midwatch_api::{CommitId, Context, Result};
use tokio::sync::Mutex;

use crate::{Git, remove_path};

pub(crate) const FULL_CHECKOUT: &str = "core.sparseCheckout=false";

/// git fails, rather than waits, if it reads the list of worktrees while another git changes it.
/// The lock is held only for that change, never for a checkout.
static WORKTREE_LIST: Mutex<()> = Mutex::const_new(());

/// Waits until the change of the list of worktrees that is in progress, if any, has ended.
pub(crate) async fn wait_for_worktree_list() {
    drop(WORKTREE_LIST.lock().await);
}

/// Which files a new worktree has.
#[derive(Debug, Clone, Copy)]
pub enum CheckoutExtent {
    /// All files, even if the user's checkout is sparse.
    Full,
    /// The files that match the sparse-checkout patterns of the user's checkout.
    LikeSource,
}

impl Git {
    /// Checks out `commit` at `root`, with a detached `HEAD`. Anything at `root` is replaced, so it
    /// must contain no unsaved work. After a failure, `root` does not exist.
    pub async fn add_worktree(
        &self,
        root: &Path,
        extent: CheckoutExtent,
        commit: &CommitId,
    ) -> Result<()> {
        self.discard_worktree(root).await?;
        let added = async {
            self.register_worktree(root, commit, extent).await?;
            let worktree = self.at(root);
            self.share_encryption_keys(&worktree).await?;
            worktree.command(["read-tree", "--reset", "-u"]).arg(commit).run().await?;
            worktree.check_out_submodules().await
        };
        let added = added.await;
        if added.is_err() {
            self.discard_worktree(root).await?;
        }
        added
    }

    async fn register_worktree(
        &self,
        root: &Path,
        commit: &CommitId,
        extent: CheckoutExtent,
    ) -> Result<()> {
        let arguments = ["worktree", "add", "--quiet", "--force", "--no-checkout", "--detach"];
        let add = match extent {
            CheckoutExtent::Full => self.command_with_setting(FULL_CHECKOUT, &arguments),
            CheckoutExtent::LikeSource => self.command(arguments),
        };
        let _guard = WORKTREE_LIST.lock().await;
        add.arg(root).arg(commit).run().await
    }

    /// git-crypt looks for its keys in the git directory of each worktree.
    async fn share_encryption_keys(&self, worktree: &Self) -> Result<()> {
        const KEYS: &str = "git-crypt";
        let (own, common) = tokio::try_join!(self.get_git_path(KEYS), self.get_common_directory())?;
        let Some(keys) = [own, common.join(KEYS)].into_iter().find(|keys| keys.exists()) else {
            return Ok(());
        };
        let link = worktree.get_git_path(KEYS).await?;
        if link.exists() {
            return Ok(());
        }
        // A link from before the repository moved is dangling.
        remove_path(&link)?;
        symlink(keys, link).context("link the keys of git-crypt")
    }

    /// Puts a new worktree, which is at `commit`, on `branch`. Nothing else uses that branch, so a
    /// lock on it is stale.
    pub async fn claim_branch(&self, branch: &str, commit: &CommitId) -> Result<()> {
        remove_path(&self.get_git_path(&format!("refs/heads/{branch}.lock")).await?)?;
        self.attach_branch(branch, commit).await
    }

    /// Points `branch`, `HEAD` and the index at `commit`. The files stay as they are.
    pub async fn switch_without_checkout(&self, branch: &str, commit: &CommitId) -> Result<()> {
        self.attach_branch(branch, commit).await?;
        self.command(["reset", "--quiet", "--mixed"]).arg(commit).arg("--").run().await?;
        // `reset` marks a new file outside a sparse checkout's patterns as skipped, which would hide
        // its deletion. git clears that flag from each file that exists when it reads the index.
        self.command(["update-index", "--force-write-index"]).run().await
    }

    async fn attach_branch(&self, branch: &str, commit: &CommitId) -> Result<()> {
        let name = format!("refs/heads/{branch}");
        self.update_ref(&name, commit).await?;
        self.command(["symbolic-ref", "HEAD", &name]).run().await
    }

    /// Makes this worktree, which holds no work, an exact checkout of `commit`. Of its untracked and
    /// ignored files, only those under `retained_directories` stay.
    pub async fn reset_disposable_worktree(
        &self,
        commit: &CommitId,
        retained_directories: &[PathBuf],
    ) -> Result<()> {
        // `checkout --force` leaves a file alone if one of these flags is set on it.
        let tags = self.command(["ls-files", "-z", "-v"]).read_text().await?;
        if tags.split_terminator('\0').any(|entry| !entry.starts_with('H')) {
            remove_path(&self.get_git_path("index").await?)?;
        }
        let checkout = ["checkout", "--quiet", "--force", "--detach", commit.as_str(), "--"];
        self.command_with_setting(FULL_CHECKOUT, &checkout).run().await?;
        let exclusions = retained_directories.iter().map(|directory| {
            format!(
                "--exclude=/{}/",
                escape_glob(&directory.components().as_path().to_string_lossy())
            )
        });
        let clean = self.command(["clean", "--quiet", "--force", "--force", "-d", "-x"]);
        clean.args(exclusions).run().await?;
        self.check_out_submodules().await
    }

    /// Removes the worktree at `root`, which holds no work, in whatever state a crash left it.
    pub async fn discard_worktree(&self, root: &Path) -> Result<()> {
        let common_directory = self.get_common_directory().await?;
        let mut git_directories = BTreeSet::from_iter(find_git_directory(&common_directory, root));
        // The name of `root` is unique, so an entry of that name is this worktree's even if incomplete.
        git_directories
            .extend(root.file_name().map(|name| common_directory.join("worktrees").join(name)));
        let root = root.to_owned();
        let removal = tokio::task::spawn_blocking(move || remove_atomically(&root));
        removal.await.context("remove a worktree")??;
        let _guard = WORKTREE_LIST.lock().await;
        git_directories.iter().try_for_each(|directory| remove_path(directory))
    }

    /// Returns the root directory of each of the repository's worktrees.
    pub async fn list_worktrees(&self) -> Result<Vec<PathBuf>> {
        let _guard = WORKTREE_LIST.lock().await;
        let listing = self.command(["worktree", "list", "--porcelain"]).read_text().await?;
        Ok(listing
            .lines()
            .filter_map(|line| line.strip_prefix("worktree "))
            .map(Into::into)
            .collect())
    }

    /// Reconnects the worktree at `root` to this repository, after the repository has moved.
    pub async fn repair_worktree(&self, root: &Path) -> Result<()> {
        let _guard = WORKTREE_LIST.lock().await;
        self.command(["worktree", "repair"]).arg(root).run().await?;
        self.share_encryption_keys(&self.at(root)).await
    }

    /// Deletes `branch`, unless a worktree has it checked out.
    pub(crate) async fn delete_branch(&self, branch: &str) -> Result<()> {
        let _guard = WORKTREE_LIST.lock().await;
        self.command(["branch", "--quiet", "--delete", "--force", branch]).test().await.map(drop)
    }

    /// Removes the lock files of this worktree and of `branch` that were created before `cutoff`.
    /// The caller knows that the processes which created them have ended.
    pub async fn remove_stale_locks(&self, branch: &str, cutoff: SystemTime) -> Result<()> {
        let common_directory = self.get_common_directory().await?;
        let git_directory = find_git_directory(&common_directory, self.directory());
        let own_locks = git_directory.iter().flat_map(|directory| {
            ["index.lock", "HEAD.lock", "ORIG_HEAD.lock"].map(|name| directory.join(name))
        });
        let is_stale = |lock: &PathBuf| {
            lock.metadata().and_then(|lock| lock.modified()).is_ok_and(|time| time <= cutoff)
        };
        let branch_lock = common_directory.join(format!("refs/heads/{branch}.lock"));
        own_locks.chain([branch_lock]).filter(is_stale).try_for_each(|lock| remove_path(&lock))
    }
}

/// Escapes the characters that are special in an ignore pattern.
fn escape_glob(text: &str) -> String {
    text.chars().fold(String::new(), |mut pattern, character| {
        pattern.extend(matches!(character, '*' | '?' | '[' | '\\').then_some('\\'));
        pattern.push(character);
        pattern
    })
}

/// Removes `directory` so that a crash leaves it complete or absent. A partial removal would look
/// like uncommitted deletions.
fn remove_atomically(directory: &Path) -> Result<()> {
    let trash = directory.with_added_extension("removed");
    remove_path(&trash)?;
    if directory.symlink_metadata().is_ok() {
        fs::rename(directory, &trash).context(format_args!("remove {}", directory.display()))?;
    }
    remove_path(&trash)
}

/// Returns the git directory of the worktree at `root`, according to the repository's own records.
/// The worktree's `.git` file is not read, because an agent can edit it.
pub(crate) fn find_git_directory(common_directory: &Path, root: &Path) -> Option<PathBuf> {
    let (name, root) = (root.file_name()?.as_encoded_bytes(), root.canonicalize().ok()?);
    let points_at_root = |git_directory: &PathBuf| {
        let link = fs::read_to_string(git_directory.join("gitdir")).ok();
        let link = link.map(|link| git_directory.join(link.trim_end()));
        link.and_then(|link| link.parent()?.canonicalize().ok()).as_ref() == Some(&root)
    };
    // git appends a number to a name that is taken.
    let entries = fs::read_dir(common_directory.join("worktrees")).ok()?.flatten();
    let similar = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(name));
    similar.map(|entry| entry.path()).find(points_at_root)
}

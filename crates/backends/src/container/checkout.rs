//! Synchronizes a directory with its copy in a container, using git.
//!
//! A snapshot is a commit on top of `HEAD` with all files that git does not ignore, staged or not.
//! The sender packs the difference between its snapshot and the last shared snapshot. The receiver
//! applies that difference to its `HEAD` and files, which is idempotent and preserves its other
//! changes.

mod sync_refs;

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use midwatch_api::ops::Environment;
use midwatch_api::session::SessionSpec;
use midwatch_api::{Code, CommitId, Context, Result, TreeId};
use midwatch_config::{Home, find_checkout_root};
use midwatch_git::Git;
use serde::{Deserialize, Serialize};

/// The settings that make git behave in the copy as it does in the original repository.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct GitSettings {
    branch: Option<String>,
    name: Option<String>,
    email: Option<String>,
    /// The ignore rules from outside the working tree: the global file and `info/exclude`.
    excludes: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Checkout {
    pub root: PathBuf,
    /// The session's working directory, relative to `root`.
    #[serde(rename = "folder")]
    pub working_directory: PathBuf,
    /// A git directory that Midwatch creates if `root` is not in a repository.
    #[serde(rename = "private")]
    private_git_directory: Option<PathBuf>,
}

impl Checkout {
    /// Returns the checkout of a session, or `None` if the session uses a worker's own temporary
    /// directory, which starts empty and is removed with the worker.
    pub fn from_spec(home: &Home, spec: &SessionSpec) -> Result<Option<Self>> {
        let root = find_checkout_root(&spec.directory);
        if spec.directory == home.default_working_directory(spec.id) {
            return Ok(None);
        } else if home.path().starts_with(root) {
            let message = format!(
                "{} contains Midwatch's home, which must not be copied into a container",
                root.display()
            );
            return Err(Code::Usage
                .with_message(message)
                .hint("Run this in a project's repository."));
        }
        let private_git_directory = (!root.join(".git").exists())
            .then(|| home.session_directory(spec.id).join("files.git"));
        let working_directory =
            spec.directory.strip_prefix(root).unwrap_or(Path::new("")).to_owned();
        Ok(Some(Self { root: root.to_owned(), working_directory, private_git_directory }))
    }

    /// Creates an empty repository at `root` for a copy, with the object format of `sample_commit`.
    pub async fn init(
        root: &Path,
        settings: &GitSettings,
        sample_commit: &CommitId,
    ) -> Result<Self> {
        let checkout = Self::from_root(root);
        let git = checkout.git();
        let format = if sample_commit.as_str().len() == 40 { "sha1" } else { "sha256" };
        let branch = settings.branch.as_deref().unwrap_or("midwatch");
        let init = git.command(["init", "--quiet", "--object-format", format]);
        init.args(["--initial-branch", branch]).run().await?;
        let name = settings.name.as_deref().unwrap_or("Midwatch");
        git.command(["config", "user.name", name]).run().await?;
        git.command(["config", "user.email", settings.email.as_deref().unwrap_or("")])
            .run()
            .await?;
        let info = root.join(".git/info");
        let written = fs::create_dir_all(&info)
            .and_then(|()| fs::write(info.join("exclude"), &settings.excludes));
        written.context("write .git/info/exclude").map(|()| checkout)
    }

    pub fn from_root(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            working_directory: PathBuf::new(),
            private_git_directory: None,
        }
    }

    /// Creates the private repository, if one is needed.
    pub async fn ensure_repository(&self) -> Result<()> {
        if self.private_git_directory.is_some() {
            self.git().command(["init", "--quiet"]).run().await?;
        }
        Ok(())
    }

    pub async fn read_git_settings(&self) -> Result<GitSettings> {
        let git = self.git();
        let default = env::var("XDG_CONFIG_HOME").unwrap_or_else(|_| "~/.config".into());
        let default = format!("--default={default}/git/ignore");
        let global = git.command(["config", "--path", &default, "core.excludesFile"]);
        // Without `HOME`, git cannot expand `~`, and has no global ignore file.
        let global = global.read_text().await.ok().map(|path| self.root.join(path));
        let read_rules = |path| fs::read_to_string(path).unwrap_or_default() + "\n";
        let ignore_files = global.into_iter().chain([git.get_git_path("info/exclude").await?]);
        Ok(GitSettings {
            branch: git.get_current_branch().await?,
            name: git.command(["config", "user.name"]).read_optional_text().await?,
            email: git.command(["config", "user.email"]).read_optional_text().await?,
            excludes: ignore_files.map(read_rules).collect(),
        })
    }

    /// Returns the ignored regular files that the config's `copy` patterns match.
    pub async fn find_copied_files(&self, patterns: &[String]) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for pattern in patterns {
            files.extend(self.git().find_ignored_files(pattern).await?);
        }
        files.retain(|file| self.root.join(file).is_file());
        Ok(files)
    }

    /// Returns a commit of the files on top of `HEAD`. The same files and `HEAD` yield the same
    /// commit.
    ///
    /// The commit includes the files of `shared` that still exist, even if git now ignores them.
    /// Otherwise the other side would delete them.
    pub async fn create_snapshot(&self, shared: Option<&CommitId>) -> Result<CommitId> {
        let git = self.git();
        let index = git.stage_all_files().await?;
        if let Some(shared) = shared {
            let missing = ["diff-index", "--cached", "-z", "--name-only", "--diff-filter=D"];
            let missing = index.git().command(missing).arg(shared).read_paths().await?;
            index.update_paths(&self.retain_existing_files(missing)).await?;
        }
        let (tree, head) = (index.write_tree().await?, git.find_commit("HEAD").await?);
        git.create_reproducible_commit(&tree, head.as_ref().as_slice(), "Uncommitted changes").await
    }

    /// Returns the stash, and the tips of the branches that `HEAD` does not contain.
    pub async fn list_unmerged_tips(&self) -> Result<Vec<CommitId>> {
        let git = self.git();
        let filter = git.find_commit("HEAD").await?.map(|head| format!("--no-merged={head}"));
        let list = git.command(["for-each-ref", "--format=%(objectname)"]).args(filter);
        list.args(["refs/heads", "refs/stash"]).read_ids().await
    }

    /// Packs the objects of `commits` that `shared` does not have.
    pub async fn pack_commits(&self, commits: &[CommitId], shared: &CommitId) -> Result<File> {
        let commits: Vec<_> = commits.iter().map(CommitId::as_str).collect();
        self.git()
            .create_pack(&format!("{}\n{}", commits.join("\n"), format_exclusions(shared)))
            .await
    }

    /// Packs the objects of `tree` that `shared` does not have.
    pub async fn pack_tree(&self, tree: &TreeId, shared: &CommitId) -> Result<File> {
        self.git().create_pack(&format!("{tree}\n{}", format_exclusions(shared))).await
    }

    /// Packs the objects that a copy needs for `snapshot` and its parent, without earlier history.
    pub async fn pack_shallow(
        &self,
        snapshot: &CommitId,
        shared: Option<&CommitId>,
    ) -> Result<File> {
        let mut lines = Vec::new();
        for commit in [snapshot].into_iter().chain(shared) {
            lines
                .extend(self.find_head_of(commit).await?.map(|head| format!("--shallow {head}\n")));
        }
        lines.push(format!("{snapshot}\n"));
        lines.extend(shared.map(format_exclusions));
        self.git().create_pack(&lines.concat()).await
    }

    /// Stores an untrusted pack, which an agent may have created.
    pub async fn unpack(&self, pack: File) -> Result<()> {
        self.git().store_untrusted_pack(pack).await
    }

    /// Stores a pack from [`pack_shallow`](Self::pack_shallow), and records its shallow boundary.
    pub async fn unpack_shallow(&self, pack: File, snapshot: &CommitId) -> Result<()> {
        let git = self.git();
        git.store_shallow_pack(pack).await?;
        let Some(head) = self.find_head_of(snapshot).await? else { return Ok(()) };
        if git.command(["rev-list", "--quiet", "--objects"]).arg(&head).run().await.is_err() {
            let file =
                File::options().create(true).append(true).open(self.root.join(".git/shallow"));
            file.and_then(|mut file| writeln!(file, "{head}")).context("write .git/shallow")?;
        }
        Ok(())
    }

    /// Applies the changes from `shared` to `snapshot`. Applies none of them if there is a
    /// conflict.
    pub async fn apply_snapshot(
        &self,
        shared: Option<&CommitId>,
        snapshot: &CommitId,
    ) -> Result<()> {
        let git = self.git();
        let old = match shared {
            Some(shared) => self.find_head_of(shared).await?,
            None => None,
        };
        let (new, current) = (self.find_head_of(snapshot).await?, git.find_commit("HEAD").await?);
        let moved_head = new.filter(|new| Some(new) != old.as_ref());
        if moved_head.is_some() && current != moved_head && current != old {
            return Err(Code::Io.with_message("both sides have new commits"));
        }
        let index = git.stage_all_files().await?;
        index.git().command(["read-tree", "-m", "-u"]).args(shared).arg(snapshot).run().await?;
        if let Some(head) = moved_head {
            git.command(["reset", "--quiet", head.as_str(), "--"]).run().await?;
        }
        Ok(())
    }

    /// Fails if `snapshot` has no common ancestor with the `HEAD` of `shared`, as happens after the
    /// copy's first commit is amended.
    pub async fn check_common_history(&self, shared: &CommitId, snapshot: &CommitId) -> Result<()> {
        let Some(old) = self.find_head_of(shared).await? else { return Ok(()) };
        let merge_base = self.git().find_merge_base([&old, snapshot]).await?;
        merge_base.map(drop).ok_or_else(|| {
            Code::Io.with_message(format!(
                "the container's commit {snapshot} has no common ancestor with the local commit {old}"
            ))
        })
    }

    /// Fails if `snapshot` adds a file at the path of a different local file. If git ignores that
    /// file, it would be overwritten silently.
    pub async fn check_no_overwrite(&self, shared: &CommitId, snapshot: &CommitId) -> Result<()> {
        let git = self.git();
        let changes = git.list_changes(shared, snapshot).await?.into_iter();
        let added = changes.filter(|change| change.old.is_none()).map(|change| change.path);
        let existing = self.retain_existing_files(added.collect());
        if existing.is_empty() {
            return Ok(());
        }
        let index = git.stage_all_files().await?;
        index.update_paths(&existing).await?;
        let differing = git.list_changes(&index.write_tree().await?, snapshot).await?;
        let existing: std::collections::HashSet<_> = existing.into_iter().collect();
        match differing.iter().find(|change| existing.contains(&change.path)) {
            Some(conflict) => {
                Err(Code::Io
                    .with_message(format!("both sides have a '{}'", conflict.path.display())))
            }
            None => Ok(()),
        }
    }

    fn retain_existing_files(&self, mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
        paths.retain(|path| {
            self.root.join(path).symlink_metadata().is_ok_and(|file| !file.is_dir())
        });
        paths
    }

    /// Returns the `HEAD` that `snapshot` was taken on.
    async fn find_head_of(&self, snapshot: &CommitId) -> Result<Option<CommitId>> {
        self.git().find_commit(&format!("{snapshot}^")).await
    }

    fn git(&self) -> Git {
        let repository =
            self.private_git_directory.clone().unwrap_or_else(|| self.root.join(".git"));
        Git::new(&self.root, Environment::from_process().into())
            .with_variable("GIT_DIR", repository)
            .with_variable("GIT_WORK_TREE", &self.root)
    }
}

/// Returns the `pack-objects` input lines that exclude the objects of `commit`.
fn format_exclusions(commit: &CommitId) -> String {
    format!("^{commit}\n^{commit}^{{tree}}\n")
}

//! Snapshots: a worktree's files as a tree, built in a temporary index so that the real one is
//! never changed.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use midwatch_api::{Context, Result, TreeId};
use tempfile::TempDir;

use crate::command::{decode_path, join_paths, split_fields};
use crate::diff::{StagedEntry, format_index_info};
use crate::worktree::FULL_CHECKOUT;
use crate::{Git, TreeEntry};

/// An index file that is deleted when this is dropped.
#[derive(Debug)]
pub struct TempIndex {
    git: Git,
    directory: TempDir,
}

impl Git {
    /// Stores all files that git does not ignore as a tree.
    pub async fn create_snapshot(&self) -> Result<TreeId> {
        self.stage_all_files().await?.write_tree().await
    }

    /// Returns a temporary index with all files that git does not ignore. The files of an untracked
    /// nested repository are staged like any others.
    pub async fn stage_all_files(&self) -> Result<TempIndex> {
        let index = TempIndex::create(self)?;
        match copy_with_modification_time(&self.get_git_path("index").await?, &index.get_path()) {
            // A new repository has no index.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            copied => copied.context("copy git's index")?,
        }
        let git = index.git();
        let ((), nested) =
            tokio::try_join!(index.clear_hiding_flags(), git.list_nested_repositories())?;
        index.open_nested_repositories(nested).await?;
        // `add` would run `git status` in each submodule, whose config an agent may have written.
        let gitlinks = if git.untrusted.is_some() { git.list_gitlinks().await? } else { vec![] };
        let exclusions = gitlinks.iter().map(|path| {
            decode_path(&[b":(exclude,literal)", path.as_os_str().as_bytes()].concat())
        });
        // Without this setting, `add` refuses files outside the patterns of a sparse checkout.
        let add = git.command_with_setting(FULL_CHECKOUT, &["add", "--all", "--"]);
        add.args(exclusions).run().await?;
        index.update_paths(&gitlinks).await?;
        Ok(index)
    }

    /// Returns the untracked directories that are repositories, and that git does not ignore.
    pub async fn list_nested_repositories(&self) -> Result<Vec<PathBuf>> {
        let list = self.command(["ls-files", "-z", "--others", "--exclude-standard"]);
        let mut paths = list.read_paths().await?;
        paths.retain(|path| is_directory_entry(path));
        Ok(paths)
    }

    /// Returns the paths that the index holds as commits of other repositories.
    pub(crate) async fn list_gitlinks(&self) -> Result<Vec<PathBuf>> {
        let entries = self.list_index_entries("--stage").await?.into_iter();
        Ok(entries.filter(|staged| staged.entry.is_gitlink()).map(|staged| staged.path).collect())
    }

    /// Returns the paths that have a conflict in the index.
    pub async fn list_unmerged_paths(&self) -> Result<Vec<PathBuf>> {
        let entries = self.list_index_entries("--unmerged").await?;
        let mut paths: Vec<_> = entries.into_iter().map(|staged| staged.path).collect();
        paths.dedup();
        Ok(paths)
    }

    async fn list_index_entries(&self, option: &str) -> Result<Vec<StagedEntry>> {
        let output = self.command(["ls-files", "-z", option]).read_bytes().await?;
        split_fields(&output).map(StagedEntry::parse).collect()
    }
}

impl TempIndex {
    fn create(git: &Git) -> Result<Self> {
        let directory =
            git.sandbox.temp_directory().map_or_else(tempfile::tempdir, tempfile::tempdir_in);
        let directory = directory.context("create a temporary index")?;
        let git = git.clone().with_variable("GIT_INDEX_FILE", directory.path().join("index"));
        Ok(Self { git, directory })
    }

    pub(crate) async fn from_tree(git: &Git, tree: &TreeId) -> Result<Self> {
        let index = Self::create(git)?;
        index.git.command(["read-tree", "--no-sparse-checkout"]).arg(tree).run().await?;
        Ok(index)
    }

    /// Returns a runner whose commands use this index.
    pub fn git(&self) -> &Git {
        &self.git
    }

    /// Stores the index as a tree.
    pub async fn write_tree(&self) -> Result<TreeId> {
        self.git.command(["write-tree"]).read_id().await
    }

    /// Makes the entries of `paths` match the worktree, even if git ignores those paths.
    pub async fn update_paths(&self, paths: &[PathBuf]) -> Result<()> {
        self.update_index(&["--add", "--remove"], paths).await
    }

    pub(crate) async fn set_entries(
        &self,
        edits: &[(PathBuf, Option<TreeEntry>)],
        id_length: usize,
    ) -> Result<()> {
        let command = self.git.command(["update-index", "-z", "--replace", "--index-info"]);
        command.input(format_index_info(edits, id_length)).run().await
    }

    fn get_path(&self) -> PathBuf {
        self.directory.path().join("index")
    }

    async fn update_index(&self, options: &[&str], paths: &[PathBuf]) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        let command = self.git.command(["update-index", "-z"]).args(options).arg("--stdin");
        command.input(join_paths(paths)).run().await
    }

    /// Clears the index flags that hide a file's changes from `add`.
    async fn clear_hiding_flags(&self) -> Result<()> {
        // In a sparse checkout, `ls-files` omits the flag of a file that exists, but `add` sees it.
        let list = self.git.command_with_setting(FULL_CHECKOUT, &["ls-files", "-z", "-v"]);
        let output = list.read_bytes().await?;
        let (mut assumed, mut skipped) = (Vec::new(), Vec::new());
        for field in split_fields(&output) {
            let [tag, b' ', path @ ..] = field else { continue };
            assumed.extend(tag.is_ascii_lowercase().then(|| decode_path(path)));
            let is_present =
                |path: &PathBuf| self.git.directory().join(path).symlink_metadata().is_ok();
            skipped.extend(
                tag.eq_ignore_ascii_case(&b'S').then(|| decode_path(path)).filter(is_present),
            );
        }
        self.update_index(&["--no-assume-unchanged"], &assumed).await?;
        self.update_index(&["--no-skip-worktree"], &skipped).await
    }

    /// git descends into a nested repository only if the index has a file below it. So each one gets
    /// a placeholder entry, which `add` deletes because no such file exists.
    async fn open_nested_repositories(&self, mut nested: Vec<PathBuf>) -> Result<()> {
        while !nested.is_empty() {
            let entry = self.git.create_empty_file_entry().await?;
            let placeholder =
                |path: &PathBuf| (path.join(".midwatch-placeholder"), Some(entry.clone()));
            let edits: Vec<_> = nested.iter().map(placeholder).collect();
            self.set_entries(&edits, entry.id.as_str().len()).await?;
            nested = self.git.list_nested_repositories().await?;
        }
        Ok(())
    }
}

/// `ls-files --others` prints a nested repository as its directory, with a trailing slash.
pub(crate) fn is_directory_entry(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}

/// git trusts an index entry only if it is older than the index file, so the copy keeps the
/// modification time.
fn copy_with_modification_time(from: &Path, to: &Path) -> io::Result<()> {
    let mut from = File::open(from)?;
    let mut to = File::create(to)?;
    io::copy(&mut from, &mut to)?;
    to.set_modified(from.metadata()?.modified()?)
}

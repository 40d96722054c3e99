//! Distinguishes the files that `setup` and `copy` wrote from those of an agent or the user.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use midwatch_api::{CommitId, Context, Result, TreeId};
use serde::{Deserialize, Serialize};

use crate::{Git, TreeChange};

/// In the worktree's git directory, so it is removed with the worktree.
const FILE_NAME: &str = "midwatch-setup.json";

/// A directory with one of these files holds only what a tool can generate again.
const CACHE_MARKERS: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];

/// The files that npm, pnpm and Yarn write into `node_modules` at the end of an installation.
const INSTALLATION_MARKERS: [&str; 4] =
    [".package-lock.json", ".modules.yaml", ".yarn-state.yml", ".yarn-integrity"];

/// What setup changed in a worktree. A file counts as setup's only while it is unchanged since.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SetupRecord {
    /// The paths that were copied from the user's checkout. They are never committed.
    copied: BTreeSet<String>,
    /// Each change to a path that git does not ignore, with the resulting content.
    changes: BTreeSet<String>,
    /// Each ignored file, with its size, inode and modification time.
    ignored: BTreeSet<String>,
}

impl SetupRecord {
    fn includes_change(&self, change: &TreeChange) -> bool {
        self.copied.contains(&escape_path(&change.path))
            || self.changes.contains(&describe_change(change))
    }

    /// Returns the copied paths, which no commit in a result's history may hold.
    pub fn list_copied_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.copied.iter().map(PathBuf::from)
    }
}

/// Returns the paths that were copied into the linked worktree at `root`, or none if its record
/// cannot be read. It starts no process.
pub(crate) fn read_copied_paths(root: &Path) -> Vec<PathBuf> {
    // An agent may have replaced either file with a pipe, which would block the read.
    let read_file = |path: PathBuf| path.is_file().then(|| fs::read_to_string(path).ok())?;
    let read_record = || {
        let link = read_file(root.join(".git"))?;
        let git_directory = root.join(link.strip_prefix("gitdir: ")?.trim_end());
        serde_json::from_str::<SetupRecord>(&read_file(git_directory.join(FILE_NAME))?).ok()
    };
    read_record().map_or_default(|record| record.list_copied_paths().collect())
}

impl Git {
    /// Records as setup's all uncommitted changes and all ignored files. `copied` are the paths that
    /// `copy` wrote.
    pub async fn record_setup(&self, copied: &[PathBuf]) -> Result<()> {
        let (head, snapshot) = tokio::try_join!(self.get_head(), self.create_snapshot())?;
        let changes = self.list_changes(&head, &snapshot).await?;
        let (root, ignored) = (self.directory().to_owned(), self.list_ignored_files(&[]).await?);
        let mut record = SetupRecord {
            copied: copied.iter().map(|path| escape_path(path)).collect(),
            changes: changes.iter().map(describe_change).collect(),
            ignored: BTreeSet::new(),
        };
        let path = self.get_git_path(FILE_NAME).await?;
        let write = move || {
            record.ignored = ignored.iter().filter_map(|path| describe_file(&root, path)).collect();
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
            io::Write::write_all(&mut file, &serde_json::to_vec(&record)?)?;
            file.as_file().sync_data()?;
            file.persist(path).map(drop).map_err(io::Error::from)
        };
        let written = tokio::task::spawn_blocking(write).await;
        written.map_err(Into::into).flatten().context("record the files that setup wrote")
    }

    /// Returns the worktree's record, which is empty if setup did nothing.
    pub async fn load_setup_record(&self) -> Result<SetupRecord> {
        let path = self.get_git_path(FILE_NAME).await?;
        let action = format!("read {}", path.display());
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(SetupRecord::default()),
            content => serde_json::from_slice(&content.context(&action)?).context(action),
        }
    }

    /// Returns a snapshot in which setup's changes are reverted to `start`, and the reverted paths.
    pub async fn create_work_snapshot(
        &self,
        start: &CommitId,
        record: &SetupRecord,
    ) -> Result<(TreeId, Vec<PathBuf>)> {
        let snapshot = self.create_snapshot().await?;
        if record.copied.is_empty() && record.changes.is_empty() {
            return Ok((snapshot, Vec::new()));
        }
        let mut changes = self.list_changes(start, &snapshot).await?;
        changes.retain(|change| record.includes_change(change));
        let edits: Vec<_> = changes.into_iter().map(|change| (change.path, change.old)).collect();
        let tree = self.edit_tree(&snapshot, &edits).await?;
        Ok((tree, edits.into_iter().map(|(path, _)| path).collect()))
    }

    /// Returns the ignored files that an agent or the user wrote: neither setup's, nor caches, nor
    /// installed packages. A nested repository is returned as its directory, with a trailing slash.
    pub async fn list_authored_ignored_files(&self) -> Result<Vec<PathBuf>> {
        let (record, mut paths) =
            tokio::try_join!(self.load_setup_record(), self.list_ignored_files(&[]))?;
        let root = self.directory().to_owned();
        let filter = move || {
            let mut generated = GeneratedFiles { root: &root, directories: HashMap::new() };
            paths.retain(|path| {
                !generated.includes(path)
                    && describe_file(&root, path)
                        .is_some_and(|file| !record.ignored.contains(&file))
            });
            paths
        };
        tokio::task::spawn_blocking(filter).await.context("list ignored files")
    }
}

/// Recognizes the output of compilers and package managers.
struct GeneratedFiles<'a> {
    root: &'a Path,
    directories: HashMap<PathBuf, DirectoryKind>,
}

#[derive(Clone, Copy)]
enum DirectoryKind {
    Ordinary,
    Cache,
    /// Packages whose installation ended at this time.
    Packages(SystemTime),
}

impl GeneratedFiles<'_> {
    fn includes(&mut self, path: &Path) -> bool {
        let root = self.root;
        let directories = path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty());
        directories.into_iter().any(|directory| {
            let kind = self.directories.entry(directory.to_owned());
            match *kind.or_insert_with(|| classify_directory(&root.join(directory))) {
                DirectoryKind::Ordinary => false,
                DirectoryKind::Cache => true,
                DirectoryKind::Packages(installed_at) => {
                    get_modification_time(&root.join(path)).is_some_and(|time| time <= installed_at)
                }
            }
        })
    }
}

fn classify_directory(directory: &Path) -> DirectoryKind {
    let has_cache_marker = || CACHE_MARKERS.iter().any(|name| directory.join(name).exists());
    if directory.ends_with("__pycache__") || has_cache_marker() {
        return DirectoryKind::Cache;
    }
    let markers = INSTALLATION_MARKERS.iter().filter(|_| directory.ends_with("node_modules"));
    let installed_at =
        markers.filter_map(|name| get_modification_time(&directory.join(name))).max();
    installed_at.map_or(DirectoryKind::Ordinary, DirectoryKind::Packages)
}

fn get_modification_time(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|metadata| metadata.modified()).ok()
}

/// Paths need not be UTF-8, which JSON requires.
fn escape_path(path: &Path) -> String {
    path.to_str().map_or_else(|| path.as_os_str().as_bytes().escape_ascii().to_string(), Into::into)
}

fn describe_change(TreeChange { path, new, .. }: &TreeChange) -> String {
    let content = new.as_ref().map(|entry| format!("{:o} {}", entry.mode, entry.id));
    format!("{} {}", content.unwrap_or_default(), escape_path(path))
}

/// Returns a fingerprint of the file. It omits the ctime, which changes when a package manager
/// creates hard links from other checkouts.
fn describe_file(root: &Path, path: &Path) -> Option<String> {
    let file = root.join(path).symlink_metadata().ok()?;
    let (seconds, nanoseconds) = (file.mtime(), file.mtime_nsec());
    Some(format!("{} {} {seconds}.{nanoseconds} {}", file.len(), file.ino(), escape_path(path)))
}

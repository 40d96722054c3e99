//! Loading a change from git, and applying its tests to other code.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashSet;
use midwatch_api::{Context, Result, TreeId};
use midwatch_git::{Git, TreeChange, TreeEntry, Treeish};
use rayon::prelude::*;

use crate::change::{
    Blob, ChangeAnalysis, ChangedFile, CheckCommand, FileRole, MAX_ANALYZED_BYTES, Transplant,
    analyze_change, classify_path, transplant_tests,
};

/// Bounds the memory for one change. Files beyond it are judged by their path and size.
const MAX_LOADED_BYTES: u64 = 128 << 20;

/// The difference between two trees, with the content of the files.
pub struct Change {
    entries: Vec<TreeChange>,
    /// One for each of `entries`.
    files: Arc<[ChangedFile]>,
}

impl Change {
    /// Reads the files that differ between `old` and `new`.
    pub async fn load(git: &Git, old: &impl Treeish, new: &impl Treeish) -> Result<Self> {
        let mut entries = git.list_changes(old, new).await?;
        // Tests and configuration are loaded first, so that bulk cannot hide them.
        entries.sort_by_cached_key(|entry| {
            matches!(classify_path(&entry.path.to_string_lossy()), FileRole::Source)
        });
        let sides = entries.iter().flat_map(|entry| [&entry.old, &entry.new]).flatten();
        let sides: Vec<_> = sides.filter(|side| !side.is_gitlink()).collect();
        let mut blobs = load_blobs(git, &sides).await?.into_iter();
        let mut take_blob = |side: &Option<TreeEntry>| {
            if side.as_ref()?.is_gitlink() {
                Some(Blob { size: 0, text: None })
            } else {
                blobs.next()
            }
        };
        let files = entries.iter().map(|entry| ChangedFile {
            path: entry.path.to_string_lossy().into_owned(),
            old: take_blob(&entry.old),
            new: take_blob(&entry.new),
        });
        Ok(Self { files: files.collect(), entries })
    }

    /// Finds what the change does to the tests, and to the shell command `check` that runs in
    /// `directory`, which is relative to the root of the trees.
    pub async fn analyze(&self, check: Option<&str>, directory: &Path) -> Result<ChangeAnalysis> {
        let (check, directory) = (check.map(str::to_owned), directory.display().to_string());
        self.run_parser(move |files| {
            let check =
                check.as_deref().map(|command| CheckCommand { command, directory: &directory });
            analyze_change(files, check)
        })
        .await
    }

    /// Returns the change's old tree `old` with the tests of its new tree, and with the new version
    /// of each of `other_paths`.
    pub async fn apply_tests(
        &self,
        git: &Git,
        old: &TreeId,
        other_paths: &[&str],
    ) -> Result<TreeId> {
        let transplants: Vec<_> =
            self.run_parser(|files| files.par_iter().map(transplant_tests).collect()).await?;
        let deletions = self.entries.iter().filter(|entry| entry.new.is_none());
        let deleted_paths: HashSet<_> = deletions.map(|entry| &entry.path).collect();
        let mut edits = Vec::new();
        for (TreeChange { path, new, .. }, transplant) in self.entries.iter().zip(transplants) {
            let entry = match (transplant, new) {
                _ if other_paths.iter().any(|other| path == *other) => new.clone(),
                (None, _) => continue,
                // Rust rejects a module that has both `a.rs` and `a/mod.rs`.
                (_, Some(_))
                    if deleted_paths.contains(&path.with_extension("").join("mod.rs"))
                        && classify_path(&path.to_string_lossy()) == FileRole::Source =>
                {
                    continue;
                }
                (Some(Transplant::Text(text)), Some(new)) => {
                    Some(git.replace_content(new, text).await?)
                }
                (Some(_), _) => new.clone(),
            };
            edits.push((path.clone(), entry));
        }
        git.edit_tree(old, &edits).await
    }

    /// Runs `parse` on a thread that may block.
    async fn run_parser<T: Send + 'static>(
        &self,
        parse: impl FnOnce(&[ChangedFile]) -> T + Send + 'static,
    ) -> Result<T> {
        let files = self.files.clone();
        tokio::task::spawn_blocking(move || parse(&files)).await.context("analyze the change")
    }
}

/// Returns one blob for each of `entries`.
async fn load_blobs(git: &Git, entries: &[&TreeEntry]) -> Result<Vec<Blob>> {
    let sizes = git.read_sizes(entries).await?;
    let mut blobs: Vec<_> = sizes.into_iter().map(|size| Blob { size, text: None }).collect();
    let mut total_size = 0;
    let (selected_blobs, selected_entries): (Vec<_>, Vec<&TreeEntry>) = blobs
        .iter_mut()
        .zip(entries)
        .filter(|(blob, _)| blob.size <= MAX_ANALYZED_BYTES)
        .take_while(|(blob, _)| {
            total_size += blob.size;
            total_size <= MAX_LOADED_BYTES
        })
        .unzip();
    for (blob, content) in
        selected_blobs.into_iter().zip(git.read_contents(&selected_entries).await?)
    {
        blob.text = Some(String::from_utf8_lossy(&content).into_owned());
    }
    Ok(blobs)
}

//! Comparing and editing trees.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use midwatch_api::task::results::{FileDiff, TaskDiff};
use midwatch_api::{CommitId, ObjectId, Result, TreeId};

use crate::command::{decode_path, split_fields, unexpected_output};
use crate::{Git, TempIndex};

const MAX_PATCH_BYTES: usize = 4 << 20;
const FILE_MODE: u32 = 0o100_644;
const GITLINK_MODE: u32 = 0o160_000;

/// An id that git accepts where it expects a tree.
pub trait Treeish: AsRef<OsStr> + Sync {}

impl Treeish for CommitId {}
impl Treeish for TreeId {}

/// A file, symbolic link or gitlink in a tree or an index.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TreeEntry {
    pub(crate) mode: u32,
    pub(crate) id: ObjectId,
}

impl TreeEntry {
    /// Returns whether the entry points at a commit of a nested repository.
    pub fn is_gitlink(&self) -> bool {
        self.mode == GITLINK_MODE
    }

    /// Returns `None` for mode 0, which stands for a missing entry.
    pub(crate) fn parse(mode: &str, id: &str) -> Result<Option<Self>> {
        let mode = u32::from_str_radix(mode, 8).map_err(|_| unexpected_output("diff-tree"))?;
        let id = id.parse()?;
        Ok((mode != 0).then_some(Self { mode, id }))
    }
}

/// A path whose entry differs between two trees.
#[derive(Debug, Clone)]
pub struct TreeChange {
    /// The path, relative to the root of the trees.
    pub path: PathBuf,
    /// `None` if the path was added.
    pub old: Option<TreeEntry>,
    /// `None` if the path was deleted.
    pub new: Option<TreeEntry>,
}

/// One line of `ls-files --stage`, or of the conflicts that `merge-tree` prints.
pub(crate) struct StagedEntry {
    pub path: PathBuf,
    pub entry: TreeEntry,
    /// 0 without a conflict. Otherwise 1 is the base, 2 is ours and 3 is theirs.
    pub stage: u8,
}

impl StagedEntry {
    /// Parses one NUL-separated record of the form `MODE ID STAGE\tPATH`.
    pub fn parse(field: &[u8]) -> Result<Self> {
        let parse = || {
            let tab = field.iter().position(|&byte| byte == b'\t')?;
            let mut columns = str::from_utf8(&field[..tab]).ok()?.split(' ');
            let entry = TreeEntry::parse(columns.next()?, columns.next()?).ok()??;
            Some(Self {
                path: decode_path(&field[tab + 1..]),
                entry,
                stage: columns.next()?.parse().ok()?,
            })
        };
        parse().ok_or_else(|| unexpected_output("ls-files"))
    }
}

impl Git {
    /// Returns the paths that differ between two trees.
    pub async fn list_changes(
        &self,
        from: &impl Treeish,
        to: &impl Treeish,
    ) -> Result<Vec<TreeChange>> {
        let command = self.command(["diff-tree", "-r", "-z", "--raw", "--ignore-submodules=none"]);
        let output = command.arg(from).arg(to).read_bytes().await?;
        let fields: Vec<_> = split_fields(&output).collect();
        let parse = |&[summary, path]: &[&[u8]; 2]| {
            let summary = String::from_utf8_lossy(summary);
            let columns: Vec<_> = summary.trim_start_matches(':').split(' ').collect();
            let [old_mode, new_mode, old_id, new_id, _] = columns[..] else {
                return Err(unexpected_output("diff-tree"));
            };
            Ok(TreeChange {
                path: decode_path(path),
                old: TreeEntry::parse(old_mode, old_id)?,
                new: TreeEntry::parse(new_mode, new_id)?,
            })
        };
        fields.as_chunks().0.iter().map(parse).collect()
    }

    /// Returns the patch between two trees, with line counts for each file.
    pub async fn diff(&self, from: &impl Treeish, to: &impl Treeish) -> Result<TaskDiff> {
        let counts = self.command(["diff-tree", "-r", "-z", "--numstat"]).arg(from).arg(to);
        let counts = counts.read_text().await?;
        let parse_counts = |line: &str| {
            let mut fields = line.splitn(3, '\t');
            let (added, removed) = (fields.next()?.parse().ok(), fields.next()?.parse().ok());
            Some(FileDiff { path: fields.next()?.to_owned(), added, removed })
        };
        let patch = self.command(["diff-tree", "--patch", "--find-renames"]).arg(from).arg(to);
        let mut patch =
            String::from_utf8_lossy(&patch.read_prefix(MAX_PATCH_BYTES + 1).await?).into_owned();
        let is_truncated = patch.len() > MAX_PATCH_BYTES;
        patch.truncate(patch.floor_char_boundary(MAX_PATCH_BYTES));
        Ok(TaskDiff {
            files: counts.split('\0').filter_map(parse_counts).collect(),
            patch,
            is_truncated,
        })
    }

    /// Returns `tree` with each path set to its entry, or deleted if the entry is `None`.
    pub async fn edit_tree(
        &self,
        tree: &TreeId,
        edits: &[(PathBuf, Option<TreeEntry>)],
    ) -> Result<TreeId> {
        if edits.is_empty() {
            return Ok(tree.clone());
        }
        let index = TempIndex::from_tree(self, tree).await?;
        index.set_entries(edits, tree.as_str().len()).await?;
        index.write_tree().await
    }

    /// Returns the entry of an empty file.
    pub async fn create_empty_file_entry(&self) -> Result<TreeEntry> {
        let id = self.command(["hash-object", "-w", "--stdin"]).read_id().await?;
        Ok(TreeEntry { mode: FILE_MODE, id })
    }

    /// Returns an entry with the content that `entry` has in a worktree at `path`, after filters such
    /// as git-crypt's.
    pub async fn apply_filters(&self, entry: TreeEntry, path: &Path) -> Result<TreeEntry> {
        let read = self.command(["cat-file", "--filters", "--path"]).arg(path).arg(&entry.id);
        self.replace_content(&entry, read.read_bytes().await?).await
    }

    /// Returns the content of the file `path` in `tree`, if `tree` has such a file.
    pub async fn read_file(&self, tree: &TreeId, path: &Path) -> Result<Option<Vec<u8>>> {
        let list = self.command(["ls-tree", "--full-tree", "-z", tree.as_str(), "--"]).arg(path);
        let listing = list.variables([("GIT_LITERAL_PATHSPECS", "1")]).read_text().await?;
        let columns: Vec<_> = listing.splitn(4, [' ', '\t']).collect();
        let [_, "blob", id, _] = columns[..] else { return Ok(None) };
        self.command(["cat-file", "blob", id]).read_bytes().await.map(Some)
    }
}

/// Formats `edits` for `update-index -z --index-info`. Object ids have `id_length` digits.
pub(crate) fn format_index_info(
    edits: &[(PathBuf, Option<TreeEntry>)],
    id_length: usize,
) -> Vec<u8> {
    let format_edit = |(path, entry): &(PathBuf, Option<TreeEntry>)| {
        let fields = match entry {
            Some(TreeEntry { mode, id }) => format!("{mode:o} {id}\t"),
            None => format!("0 {}\t", "0".repeat(id_length)),
        };
        [fields.as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat()
    };
    edits.iter().flat_map(format_edit).collect()
}

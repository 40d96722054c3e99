//! Reading and writing the content of many files at once.

use midwatch_api::{CommitId, Result};

use crate::command::unexpected_output;
use crate::{Git, TreeChange, TreeEntry};

impl Git {
    /// Returns the size in bytes of each of `entries`, none of which may be a gitlink.
    pub async fn read_sizes(&self, entries: &[&TreeEntry]) -> Result<Vec<u64>> {
        let command = self.command(["cat-file", "--batch-check=%(objectsize)"]);
        let output = command.input(format_ids(entries)).read_text().await?;
        output.lines().map(|size| size.parse().map_err(|_| unexpected_output("cat-file"))).collect()
    }

    /// Returns the content of each of `entries`, none of which may be a gitlink.
    pub async fn read_contents(&self, entries: &[&TreeEntry]) -> Result<Vec<Vec<u8>>> {
        let command = self.command(["cat-file", "--buffer", "--batch=%(objectsize)"]);
        let output = command.input(format_ids(entries)).read_bytes().await?;
        let mut rest = &output[..];
        let mut take_content = || {
            let (size, body) = rest.split_at(rest.iter().position(|&byte| byte == b'\n')?);
            let size = str::from_utf8(size).ok()?.parse().ok()?;
            let (content, after) = body[1..].split_at_checked(size)?;
            rest = after.strip_prefix(b"\n")?;
            Some(content.to_vec())
        };
        entries
            .iter()
            .map(|_| take_content().ok_or_else(|| unexpected_output("cat-file")))
            .collect()
    }

    /// Returns whether a commit in `start..tip` adds a file of more than `limit` bytes that is not
    /// among the new files of `changes`.
    pub async fn has_dropped_large_file(
        &self,
        (start, tip): (&CommitId, &CommitId),
        changes: &[TreeChange],
        limit: u64,
    ) -> Result<bool> {
        let filter = format!("--filter=blob:limit={}", limit + 1);
        let list =
            self.command(["rev-list", "--objects", "--quiet", "--filter-print-omitted", &filter]);
        let omitted = list.arg(format!("{start}..{tip}")).read_text().await?;
        let is_kept = |id: &str| {
            changes.iter().flat_map(|change| &change.new).any(|entry| entry.id.as_str() == id)
        };
        Ok(omitted.lines().filter_map(|line| line.strip_prefix('~')).any(|id| !is_kept(id)))
    }

    /// Returns an entry with the mode of `entry`, and `content` as it is given, without filters.
    pub async fn replace_content(
        &self,
        entry: &TreeEntry,
        content: impl Into<Vec<u8>>,
    ) -> Result<TreeEntry> {
        let store = self.command(["hash-object", "-w", "--no-filters", "--stdin"]);
        Ok(TreeEntry { id: store.input(content).read_id().await?, mode: entry.mode })
    }
}

fn format_ids(entries: &[&TreeEntry]) -> String {
    entries.iter().flat_map(|entry| [entry.id.as_str(), "\n"]).collect()
}

//! Replacing the journal by a snapshot of the database.

use std::fs;
use std::path::Path;

use midwatch_journal::{Journal, sync_parent_directory};
use rusqlite::Connection;

use super::record::{Header, JournalEntry, Record};
use super::state::{self, JournalState};
use super::tables::JournalledTable;
use super::to_storage_error;
use crate::migrations::FORMAT;
use crate::{Abort, to_damage_error};

/// The number of records that are written at once.
const CHUNK_SIZE: usize = 256;

/// Why the journal is replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum RewriteReason {
    /// The journal is valid but too large. It is kept if the database turns out to be damaged.
    Compaction,
    /// The journal is missing, damaged or outdated. An existing file is kept as `<path>.old`.
    Unusable,
}

/// Durably replaces the file at `path` by a snapshot of `tables`, once that is complete.
pub(super) fn replace_journal(
    db: &Connection,
    tables: &[JournalledTable],
    path: &Path,
    reason: RewriteReason,
) -> Result<Journal, Abort> {
    let temp_path = path.with_added_extension("new");
    let file = write_snapshot(db, tables, &temp_path, reason).inspect_err(|_| {
        // The partial file may fill the disk. If the removal fails, the next snapshot overwrites
        // it.
        let _ = fs::remove_file(&temp_path);
    })?;
    let to_error = |cause| to_storage_error(path, &cause);
    if reason == RewriteReason::Unusable && path.exists() {
        fs::rename(path, path.with_added_extension("old")).map_err(to_error)?;
    }
    fs::rename(&temp_path, path).and_then(|()| sync_parent_directory(path)).map_err(to_error)?;
    Ok(file)
}

fn write_snapshot(
    db: &Connection,
    tables: &[JournalledTable],
    path: &Path,
    reason: RewriteReason,
) -> Result<Journal, Abort> {
    // The snapshot ends with `JournalEntry::Synced`, so first sync all commits with a checkpoint.
    db.execute_batch("PRAGMA wal_checkpoint")?;
    let JournalState { database_id, seq } = state::require_state(db)?;
    let to_error = |cause| to_storage_error(path, &cause);
    let mut file = Journal::open(path).map_err(to_error)?;
    file.truncate(0).map_err(to_error)?;
    file.append(&[Header { format: FORMAT, database_id }]).map_err(to_error)?;

    let (mut chunk, mut row_count) = (Vec::new(), 0);
    for table in tables {
        table.scan_rows(db, |entry| {
            if reason == RewriteReason::Compaction && entry.has_corrupt_json() {
                return Err(to_damage_error(format_args!("{} has corrupt JSON", table.name)).into());
            }
            chunk.push(Record { seq, entry });
            row_count += 1;
            if chunk.len() == CHUNK_SIZE {
                file.append(&chunk).map_err(to_error)?;
                chunk.clear();
            }
            Ok(())
        })?;
    }
    chunk.extend(
        [JournalEntry::Commit { row_count }, JournalEntry::Synced]
            .map(|entry| Record { seq, entry }),
    );
    file.append(&chunk).and_then(|()| file.sync()).map_err(to_error)?;
    Ok(file)
}

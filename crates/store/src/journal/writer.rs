//! Appending transactions to the journal, and deciding when to rewrite it.

use std::io;
use std::path::{Path, PathBuf};

use midwatch_api::Context;
use midwatch_journal::{Journal, Reader};
use rayon::{ThreadPool, ThreadPoolBuilder};
use rusqlite::{Connection, Transaction};

use super::changes::ChangedRows;
use super::record::{Header, JournalEntry, Record};
use super::snapshot::{RewriteReason, replace_journal};
use super::state::{self, JournalState};
use super::tables::{self, JournalledTable};
use super::to_storage_error;
use crate::migrations::{self, FORMAT};
use crate::{Abort, Durability};

/// The bytes by which the journal may exceed twice its snapshot before it is compacted.
const COMPACTION_SLACK: u64 = 4 << 20;

/// The open journal of a database.
#[derive(Debug)]
pub(crate) struct RowJournal {
    path: PathBuf,
    tables: Vec<JournalledTable>,
    changed_rows: ChangedRows,
    file: Journal,
    /// Syncs `file` while SQLite syncs its own.
    sync_thread: ThreadPool,
    /// Whether an I/O error has left the file's content unknown.
    needs_rewrite: bool,
    /// The size of the file after the last compaction, or attempt at one.
    compacted_size: u64,
}

impl RowJournal {
    /// Opens the journal at `path` and discards what `db` did not commit, in logarithmic time.
    /// Returns `None` if it is unusable, or if either lacks a transaction that it should have.
    pub(super) fn resume(db: &Connection, path: &Path) -> Result<Option<Self>, Abort> {
        let (Some(state), FORMAT) = (state::load_state(db)?, migrations::query_format(db)?) else {
            return Ok(None);
        };
        let Ok(Some((file, compacted_size))) = open_at_state(path, state) else { return Ok(None) };
        Self::new(path, tables::load_tables(db)?, file, compacted_size).map(Some)
    }

    /// Writes a snapshot of `db` to `path`.
    pub(super) fn create(db: &Connection, path: &Path) -> Result<Self, Abort> {
        let tables = tables::load_tables(db)?;
        let file = replace_journal(db, &tables, path, RewriteReason::Unusable)?;
        let compacted_size = file.size();
        Self::new(path, tables, file, compacted_size)
    }

    fn new(
        path: &Path,
        tables: Vec<JournalledTable>,
        file: Journal,
        compacted_size: u64,
    ) -> Result<Self, Abort> {
        let builder = ThreadPoolBuilder::new().num_threads(1).thread_name(|_| "journal".into());
        Ok(Self {
            path: path.to_owned(),
            tables,
            changed_rows: ChangedRows::default(),
            file,
            sync_thread: builder.build().context("start a thread")?,
            needs_rewrite: false,
            compacted_size,
        })
    }

    /// Prepares `db` for [`commit`](Self::commit). Call it once for each connection.
    pub fn track_changes(&self, db: &Connection) -> rusqlite::Result<()> {
        self.changed_rows.track(db, &self.tables)
    }

    /// Rewrites the journal if it has failed, or was removed or resized. Call it before each
    /// transaction.
    pub fn ensure_writable(&mut self, db: &Connection) -> Result<(), Abort> {
        if self.needs_rewrite || !self.file.is_at(&self.path) {
            self.rewrite(db, RewriteReason::Unusable)
        } else {
            Ok(())
        }
    }

    /// Commits `transaction` to the journal and the database. On an error, neither has it.
    pub fn commit(
        &mut self,
        transaction: Transaction<'_>,
        durability: Durability,
    ) -> Result<(), Abort> {
        let mut entries = self.changed_rows.take_entries(&transaction, &self.tables)?;
        if entries.is_empty() {
            return Ok(transaction.commit()?);
        }
        let (seq, previous_size) = (state::increment_seq(&transaction)?, self.file.size());
        entries.push(JournalEntry::Commit { row_count: entries.len() });
        let records: Vec<_> = entries.into_iter().map(|entry| Record { seq, entry }).collect();
        self.file.append(&records).map_err(|cause| to_storage_error(&self.path, &cause))?;

        let mut synced = Ok(());
        let committed = self.sync_thread.in_place_scope(|scope| {
            if durability == Durability::Synced {
                scope.spawn(|_| synced = self.file.sync());
            }
            transaction.commit()
        });
        if committed.is_ok() && durability == Durability::Synced {
            // On a full disk the journal stays valid without this record, and the next one covers it.
            let _ = self.file.append(&[Record { seq, entry: JournalEntry::Synced }]);
        }
        let truncated = if committed.is_ok() { Ok(()) } else { self.file.truncate(previous_size) };
        // The database has decided the outcome, so a failure of the journal cannot change it.
        if let Err(cause) = synced.and(truncated) {
            tracing::error!("{}", to_storage_error(&self.path, &cause));
            self.needs_rewrite = true;
        }
        Ok(committed?)
    }

    /// Compacts the journal if it has outgrown its last snapshot. After a failure it stays valid,
    /// and the next attempt waits until it has grown as much again.
    pub fn compact_if_due(&mut self, db: &Connection) {
        if self.file.size() > 2 * self.compacted_size + COMPACTION_SLACK
            && let Err(Abort(error)) = self.rewrite(db, RewriteReason::Compaction)
        {
            tracing::error!("cannot compact {}: {error}", self.path.display());
            self.compacted_size = self.file.size();
        }
    }

    pub(super) fn rewrite(&mut self, db: &Connection, reason: RewriteReason) -> Result<(), Abort> {
        self.file = replace_journal(db, &self.tables, &self.path, reason)?;
        (self.needs_rewrite, self.compacted_size) = (false, self.file.size());
        Ok(())
    }
}

/// Opens the journal, truncated after transaction `state.seq`, and returns it with the size of its
/// snapshot. Returns `None` if it lacks that transaction, or has a later one that was synced.
fn open_at_state(path: &Path, state: JournalState) -> io::Result<Option<(Journal, u64)>> {
    let mut reader = Reader::open(path)?;
    let expected_header = Header { format: FORMAT, database_id: state.database_id };
    if reader.next_record()? != Some(expected_header) {
        return Ok(None);
    }
    let Some(first) = reader.next_record::<Record>()? else { return Ok(None) };
    let snapshot_end = reader.skip_while(|record: &Record| record.seq <= first.seq)?;
    let snapshot_size = reader.offset();
    let last = reader.skip_while(|record: &Record| record.seq <= state.seq)?.or(snapshot_end);
    let committed_size = reader.offset();
    if !last.is_some_and(|last| last.seq == state.seq && last.entry.ends_transaction()) {
        return Ok(None);
    }
    while let Some(Record { entry, .. }) = reader.next_record()? {
        if matches!(entry, JournalEntry::Synced) {
            return Ok(None);
        }
    }
    let mut file = Journal::open(path)?;
    file.truncate(committed_size)?;
    Ok(Some((file, snapshot_size)))
}

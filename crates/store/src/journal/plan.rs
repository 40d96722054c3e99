//! Deciding how a journal and a database that disagree are merged.

use std::io;
use std::path::Path;

use midwatch_journal::Reader;

use super::record::{Header, JournalEntry, Record, read_records};
use super::state::JournalState;

/// What a scan of the whole journal found.
#[derive(Debug, Default)]
pub(super) struct JournalSummary {
    header: Option<Header>,
    /// The sequence number of the snapshot.
    first_seq: Option<i64>,
    committed_seq: Option<i64>,
    synced_seq: Option<i64>,
    /// The rows since the last commit.
    pending_row_count: usize,
    has_damage: bool,
}

/// How the journal's rows are combined with the database's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum MergeStrategy {
    /// The journal is complete, and replaces the journalled rows.
    JournalOnly,
    /// The journal is damaged but newer. The database supplies the rows that it lacks.
    PreferJournal,
    /// The journal is damaged or older. It supplies the rows that incomplete tables lack.
    PreferDatabase,
}

/// How a recovery applies the journal to the database.
#[derive(Debug, Clone, Copy)]
pub(super) struct RecoveryPlan {
    pub merge: MergeStrategy,
    /// The last transaction to replay.
    pub last_seq: i64,
    /// Whether the database lacks a synced transaction, or its position is unknown.
    pub is_database_behind: bool,
}

impl JournalSummary {
    /// Scans the journal at `path`. Returns `None` if there is none.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        let mut reader = match Reader::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let header = reader.next_line()?.and_then(|line| serde_json::from_slice(line).ok());
        let mut summary = Self { header, ..Self::default() };
        for record in read_records(reader) {
            match record? {
                Some(record) => summary.add_record(&record),
                None => summary.has_damage = true,
            }
        }
        Ok(Some(summary))
    }

    fn add_record(&mut self, &Record { seq, ref entry }: &Record) {
        let first_seq = *self.first_seq.get_or_insert(seq);
        match *entry {
            JournalEntry::Put { .. } | JournalEntry::Delete { .. } => self.pending_row_count += 1,
            JournalEntry::Commit { row_count } => {
                let expected_seq =
                    self.committed_seq.map_or(first_seq, |seq| seq.saturating_add(1));
                self.has_damage |= seq != expected_seq || row_count != self.pending_row_count;
                (self.committed_seq, self.pending_row_count) = (Some(seq), 0);
            }
            JournalEntry::Synced => {
                self.has_damage |= self.committed_seq != Some(seq);
                self.synced_seq = Some(seq);
            }
        }
    }

    /// Whether the snapshot and every transaction up to the last commit are complete.
    pub fn is_intact(&self) -> bool {
        self.header.is_some() && self.committed_seq.is_some() && !self.has_damage
    }

    /// Plans the merge into a database of `format` at `state`. Returns `None` if the journal has no
    /// rows for that database.
    pub fn plan_merge(&self, format: u32, state: Option<JournalState>) -> Option<RecoveryPlan> {
        let is_foreign = self.header.is_some_and(|header| {
            header.format != format
                || state.is_some_and(|state| state.database_id != header.database_id)
        });
        if is_foreign {
            return None;
        }
        // A snapshot has only committed rows, even if its end is missing.
        let journal_seq = self.committed_seq.or(self.first_seq)?;
        let current = state.filter(|state| self.synced_seq <= Some(state.seq));
        let last_seq = current.map_or(journal_seq, |state| state.seq);
        let merge = if self.is_intact() && last_seq <= journal_seq {
            MergeStrategy::JournalOnly
        } else if state.is_some() && current.is_none() {
            MergeStrategy::PreferJournal
        } else {
            MergeStrategy::PreferDatabase
        };
        Some(RecoveryPlan { merge, last_seq, is_database_behind: current.is_none() })
    }
}

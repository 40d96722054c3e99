//! The row of `journal_state`: the database's position in its journal.

use rusqlite::{Connection, OptionalExtension, Result};

use super::record::FIRST_FORMAT;
use crate::migrations;

pub(super) const TABLE: &str = "journal_state";

#[derive(Debug, Clone, Copy)]
pub(super) struct JournalState {
    pub database_id: i64,
    /// The sequence number of the last transaction that changed a journalled row.
    pub seq: i64,
}

/// Returns `None` if the database is new, has lost the row, or has a format without a journal.
pub(super) fn load_state(db: &Connection) -> Result<Option<JournalState>> {
    if migrations::query_format(db)? < FIRST_FORMAT {
        Ok(None)
    } else {
        require_state(db).optional()
    }
}

pub(super) fn require_state(db: &Connection) -> Result<JournalState> {
    db.query_row("SELECT database_id, seq FROM journal_state", [], |row| {
        Ok(JournalState { database_id: row.get(0)?, seq: row.get(1)? })
    })
}

/// Assigns the next sequence number to the open transaction, and returns it.
pub(super) fn increment_seq(db: &Connection) -> Result<i64> {
    db.prepare_cached("UPDATE journal_state SET seq = seq + 1 RETURNING seq")?
        .query_row([], |row| row.get(0))
}

/// Gives the database a new id, so that no existing journal applies to it.
pub(super) fn reset_state(db: &Connection, has_gaps: bool) -> Result<()> {
    db.execute("DELETE FROM journal_state", [])?;
    db.execute("INSERT INTO journal_state VALUES (random(), 0, ?)", [has_gaps]).map(drop)
}

/// Whether the database was last created or salvaged without a complete copy of the journalled
/// rows, so that tasks or schedules may be missing.
pub fn may_have_lost_tasks(db: &Connection) -> Result<bool> {
    db.query_row("SELECT has_gaps FROM journal_state", [], |row| row.get(0))
}

//! The journal: a second copy of the rows of tasks and schedules, in a file of JSON lines.
//!
//! The file is a header, a snapshot of the [journalled tables](tables), and then the rows that each
//! later transaction changed. A transaction is appended before SQLite commits it, and truncated if
//! that fails. Both files record its sequence number, which shows at startup which one is behind.
//!
//! The database is authoritative unless it lacks a transaction that was acknowledged as synced. A
//! transaction that a crash left in the journal alone is discarded, because its changes to the
//! other tables are gone.

mod changes;
mod plan;
mod record;
mod recovery;
mod snapshot;
mod state;
mod tables;
#[cfg(test)]
mod tests;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

use midwatch_api::{Code, Error, Result};
use midwatch_journal::Reader;
use rusqlite::Connection;
use serde::Deserialize;

use self::plan::JournalSummary;
pub(crate) use self::recovery::Recovery;
pub use self::state::may_have_lost_tasks;
pub(crate) use self::writer::RowJournal;
use crate::Abort;
use crate::file;
use crate::migrations::FORMAT;

/// The path of the journal of the database at `database_path`.
pub(crate) fn derive_path(database_path: &Path) -> PathBuf {
    database_path.with_extension("journal.jsonl")
}

/// The format in the journal's header, unless that is missing or damaged.
pub(crate) fn read_format(path: &Path) -> Option<u32> {
    /// The one field that the header of every format has.
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let Versioned { format } = Reader::open(path).ok()?.next_record().ok()??;
    (format >= record::FIRST_FORMAT).then_some(format)
}

/// Reads the whole journal, if there is one, and fails if a line is damaged or missing.
pub(crate) fn verify(path: &Path) -> Result<()> {
    let summary = JournalSummary::read(path).map_err(|cause| to_storage_error(path, &cause))?;
    if summary.is_some_and(|summary| !summary.is_intact()) {
        let message = format!("the journal {} is damaged", path.display());
        return Err(Code::DamagedDatabase
            .with_message(message)
            .hint("Run `midwatch daemon repair`, which rewrites it from the database."));
    }
    Ok(())
}

/// Opens and migrates the database at `path`, and brings it and its journal to the same transaction.
pub(crate) fn open_with_database(path: &Path) -> Result<(Connection, RowJournal)> {
    let journal_path = derive_path(path);
    // Rows are restored into the schema that they were written for, and migrated afterwards.
    let mut db = file::open_writer(path, read_format(&journal_path).unwrap_or(FORMAT))?;
    let journal = synchronize(&mut db, &journal_path).map_err(|Abort(error)| Error {
        message: format!("cannot use {}: {error}", path.display()),
        ..error
    })?;
    Ok((db, journal))
}

fn synchronize(db: &mut Connection, path: &Path) -> Result<RowJournal, Abort> {
    let journal = if let Some(journal) = RowJournal::resume(db, path)? {
        journal
    } else {
        recovery::update_database(db, path)?;
        RowJournal::create(db, path)?
    };
    journal.track_changes(db)?;
    Ok(journal)
}

fn to_storage_error(path: &Path, cause: &io::Error) -> Error {
    let error =
        Code::Storage.with_message(format!("the journal {} failed: {cause}", path.display()));
    match cause.kind() {
        io::ErrorKind::StorageFull => error.hint("Free some disk space."),
        _ => error,
    }
}

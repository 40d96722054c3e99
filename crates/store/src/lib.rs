//! The daemon's SQLite database.
//!
//! One thread writes. It commits all queued jobs in one transaction, so many callers share a sync.
//! Reads use a separate connection and, in WAL mode, never wait for the writer. The rows of tasks
//! and schedules are also written to a journal, from which a lost database is restored.

mod column;
mod file;
mod journal;
mod locks;
mod migrations;
mod salvage;
mod select;
mod signals;
mod writer;

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use midwatch_api::{Code, Error, Result};
use parking_lot::Mutex;
use rusqlite::ErrorCode;
pub use rusqlite::{self, Connection};
use tokio::sync::watch;

pub use crate::column::{Json, Text};
pub use crate::file::{check_integrity, require_known_format};
pub use crate::journal::may_have_lost_tasks;
pub use crate::locks::KeyedMutex;
pub use crate::salvage::salvage_database;
pub use crate::select::{PageQuery, Select};
pub use crate::signals::{WatchedTable, WriteSubscription};
pub use crate::writer::Durability;
use crate::writer::{Writer, WriterState};

/// The error that aborts a job: a database failure, or an error that the job itself returned.
#[derive(Debug)]
pub struct Abort(pub Error);

impl From<Error> for Abort {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<rusqlite::Error> for Abort {
    fn from(cause: rusqlite::Error) -> Self {
        Self(to_database_error(&cause))
    }
}

/// A handle to the database: a shared read connection and the queue of the writer thread.
#[derive(Debug)]
pub struct Store {
    reader: Arc<Mutex<Connection>>,
    writer: Writer,
    failures: FailureMonitor,
}

/// The most recent storage failure. A `DamagedDatabase` error is never overwritten.
#[derive(Debug, Default, Clone)]
struct FailureMonitor(watch::Sender<Option<Error>>);

impl FailureMonitor {
    fn record_error(&self, error: &Error) {
        if matches!(error.code, Code::Storage | Code::DamagedDatabase) {
            self.0.send_modify(|last| {
                last.take_if(|last| last.code != Code::DamagedDatabase);
                last.get_or_insert_with(|| error.clone());
            });
        }
    }

    fn get_last_error(&self) -> Option<Error> {
        self.0.borrow().clone()
    }
}

impl Store {
    /// Opens or creates the database, and migrates it. One from a newer version is left untouched.
    ///
    /// A missing or outdated database is restored from the journal beside it, and a missing or
    /// outdated journal is rewritten from the database.
    pub fn open(path: &Path) -> Result<Self> {
        let (state, failures) = (WriterState::open(path)?, FailureMonitor::default());
        let reader = state.reader.clone();
        let writer = Writer::start(state, failures.clone())?;
        Ok(Self { reader, writer, failures })
    }

    /// Returns a receiver that is updated whenever a read or write fails with a storage error.
    pub fn subscribe_to_failures(&self) -> watch::Receiver<Option<Error>> {
        self.failures.0.subscribe()
    }

    /// Returns the error that reported damage to the database, if there has been one.
    pub fn get_damage_error(&self) -> Option<Error> {
        self.failures.get_last_error().filter(|error| error.code == Code::DamagedDatabase)
    }

    /// Returns a receiver of the commit count, which increases once a commit is visible to reads.
    pub fn subscribe_to_commits(&self) -> watch::Receiver<u64> {
        self.writer.commits.clone()
    }

    /// Subscribes to future inserts and updates in `table`. Each is signaled once it is visible to
    /// reads.
    pub fn subscribe_to_writes(&self, table: WatchedTable) -> WriteSubscription {
        self.writer.signals.subscribe(table)
    }

    /// Runs `query` on the calling thread and blocks it, so the query should use an index.
    pub fn read<T>(&self, query: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.query(|db| Ok(query(db)?))
    }

    /// Like [`read`](Self::read), for a `query` that can return an application error.
    pub fn query<T>(&self, query: impl FnOnce(&Connection) -> Result<T, Abort>) -> Result<T> {
        query(&self.reader.lock())
            .map_err(|abort| abort.0)
            .inspect_err(|error| self.failures.record_error(error))
    }

    /// Runs `job` atomically, and returns once it is committed. A failed job changes nothing. Once
    /// the job is queued, dropping this future does not cancel it.
    pub async fn write<T: Send + 'static>(
        &self,
        durability: Durability,
        job: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.transact(durability, |db| Ok(job(db)?)).await
    }

    /// Like [`write`](Self::write), for a `job` that can return an application error.
    pub async fn transact<T: Send + 'static>(
        &self,
        durability: Durability,
        job: impl FnOnce(&Connection) -> Result<T, Abort> + Send + 'static,
    ) -> Result<T> {
        self.writer
            .run_job(durability, job)
            .await
            .inspect_err(|error| self.failures.record_error(error))
    }
}

fn to_database_error(cause: &rusqlite::Error) -> Error {
    let error = Code::Storage.with_message(format!("the database failed: {cause}"));
    match (cause.sqlite_error_code(), cause) {
        (Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase), _)
        | (_, rusqlite::Error::FromSqlConversionFailure(..) | rusqlite::Error::Utf8Error(..)) => {
            to_damage_error(cause)
        }
        (Some(ErrorCode::DiskFull), _) => error.hint("Free some disk space."),
        _ => error,
    }
}

fn to_damage_error(cause: impl Display) -> Error {
    Code::DamagedDatabase
        .with_message(format!("the database is damaged: {cause}"))
        .hint("Run `midwatch daemon repair`. It keeps every log and every branch.")
}

#[cfg(test)]
mod tests {
    use super::*;

    const INSERT: &str = "INSERT INTO hook_calls (command, input) VALUES ('true', '')";

    #[tokio::test]
    async fn a_failed_job_is_rolled_back_without_affecting_its_batch() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(&directory.path().join("db")).unwrap();
        let write_valid = || store.write(Durability::Synced, |db| db.execute(INSERT, []));
        let invalid = store.write(Durability::Synced, |db| {
            db.execute(INSERT, [])?;
            db.execute("not SQL", [])
        });
        let (first, invalid, last) = tokio::join!(write_valid(), invalid, write_valid());
        assert_eq!((first, invalid.unwrap_err().code, last), (Ok(1), Code::Storage, Ok(1)));
        let count =
            |db: &Connection| db.query_row("SELECT count(*) FROM hook_calls", [], |row| row.get(0));
        assert_eq!(store.read(count), Ok(2));
    }

    #[test]
    fn every_watched_table_has_a_rowid() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(&directory.path().join("db")).unwrap();
        let sql = "SELECT name FROM pragma_table_list WHERE NOT wr";
        let names: Vec<String> = store.read(|db| db.select_column(sql, [])).unwrap();
        let watched_tables = names.iter().filter(|name| name.parse::<WatchedTable>().is_ok());
        assert_eq!(watched_tables.count(), <WatchedTable as strum::EnumCount>::COUNT);
    }

    #[test]
    fn a_newer_database_is_rejected_and_not_modified() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        Connection::open(&path).unwrap().pragma_update(None, "user_version", 999).unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(Store::open(&path).unwrap_err().message.contains("newer version"));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}

//! Restoring rows from the journal into a database that is new, outdated or salvaged.

use std::path::Path;

use midwatch_journal::Reader;
use rusqlite::Connection;

use super::plan::{JournalSummary, MergeStrategy, RecoveryPlan};
use super::record::read_records;
use super::tables::{FULL_TABLES, list_tables, load_tables};
use super::{state, to_storage_error};
use crate::Abort;
use crate::migrations::{self, FORMAT};

/// One restoration: [`plan`](Self::plan), [`restore_rows`](Self::restore_rows), a migration to the
/// current format, and [`finish`](Self::finish). It can be repeated until `finish` has committed.
#[derive(Debug)]
pub(crate) struct Recovery<'a> {
    path: &'a Path,
    /// `None` if the journal has nothing for the database.
    plan: Option<RecoveryPlan>,
}

/// Restores `db` from the journal at `path` if it is new or behind, and migrates it.
pub(super) fn update_database(db: &mut Connection, path: &Path) -> Result<(), Abort> {
    let is_new = state::load_state(db)?.is_none();
    let recovery = match Recovery::plan(db, path) {
        Ok(recovery) if is_new || recovery.plan.is_some_and(|plan| plan.is_database_behind) => {
            recovery
        }
        // An unreadable journal is fatal only if it may be the sole copy.
        Err(error) if is_new => return Err(error),
        _ => return Ok(migrations::migrate(db, FORMAT)?),
    };
    let mut incomplete = list_tables().map(|(name, _)| name.to_owned()).collect();
    let transaction = db.transaction()?;
    recovery.restore_rows(&transaction, &mut incomplete)?;
    transaction.commit()?;
    migrations::migrate(db, FORMAT)?;
    recovery.finish(db, &incomplete)
}

impl<'a> Recovery<'a> {
    /// Compares `db` with the journal at `path`.
    pub fn plan(db: &Connection, path: &'a Path) -> Result<Self, Abort> {
        let summary = JournalSummary::read(path).map_err(|cause| to_storage_error(path, &cause))?;
        let (format, state) = (migrations::query_format(db)?, state::load_state(db)?);
        Ok(Self { path, plan: summary.and_then(|summary| summary.plan_merge(format, state)) })
    }

    /// Merges the journal into `db`. `incomplete` names the tables that may lack rows, and is
    /// updated to those that still may.
    pub fn restore_rows(&self, db: &Connection, incomplete: &mut Vec<String>) -> Result<(), Abort> {
        incomplete.retain(|name| name != state::TABLE);
        let Some(RecoveryPlan { merge, last_seq, .. }) = self.plan else { return Ok(()) };
        let mut tables = load_tables(db)?;
        match merge {
            MergeStrategy::JournalOnly => {
                incomplete.retain(|name| !FULL_TABLES.contains(&name.as_str()));
            }
            MergeStrategy::PreferJournal => {
                incomplete.extend(tables.iter().map(|table| table.name.to_owned()));
                incomplete.sort();
                incomplete.dedup();
            }
            MergeStrategy::PreferDatabase => {
                tables.retain(|table| incomplete.iter().any(|name| name == table.name));
            }
        }
        tables.iter().try_for_each(|table| table.stash_rows(db, merge))?;
        let to_error = |cause| to_storage_error(self.path, &cause);
        for record in read_records(Reader::open(self.path).map_err(to_error)?) {
            if let Some(record) = record.map_err(to_error)?.filter(|record| record.seq <= last_seq)
            {
                tables.iter().try_for_each(|table| table.apply_entry(db, &record.entry))?;
            }
        }
        Ok(tables.iter().try_for_each(|table| table.unstash_rows(db, merge))?)
    }

    /// Makes the rows consistent with one another, and detaches `db` from the old journal.
    pub fn finish(self, db: &mut Connection, incomplete: &[String]) -> Result<(), Abort> {
        let has_gaps = self.plan.is_none_or(|plan| plan.merge != MergeStrategy::JournalOnly)
            && list_tables().any(|(name, _)| incomplete.iter().any(|table| table == name));
        let transaction = db.transaction()?;
        transaction.execute_batch(include_str!("reconcile.sql"))?;
        state::reset_state(&transaction, has_gaps)?;
        Ok(transaction.commit()?)
    }
}

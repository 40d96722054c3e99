//! Tracking which journalled rows a transaction changes.
//!
//! Temporary triggers pass the primary key of each changed row to an SQL function. A rollback does
//! not remove a key, which is harmless: the journal receives the row as it is at the commit.

use std::sync::Arc;

use indexmap::IndexSet;
use parking_lot::Mutex;
use rusqlite::Connection;
use rusqlite::functions::FunctionFlags;

use super::record::JournalEntry;
use super::tables::JournalledTable;
use crate::Abort;

/// The rows that have changed, in the order of their first change. Each is the index of its table
/// and its primary key as a JSON array.
#[derive(Debug, Default, Clone)]
pub(super) struct ChangedRows(Arc<Mutex<IndexSet<(usize, String)>>>);

impl ChangedRows {
    /// Makes `db` record the rows of `tables` that it changes.
    pub fn track(&self, db: &Connection, tables: &[JournalledTable]) -> rusqlite::Result<()> {
        let rows = self.0.clone();
        db.create_scalar_function("record_change", 2, FunctionFlags::SQLITE_UTF8, move |call| {
            Ok(rows.lock().insert((call.get::<u16>(0)?.into(), call.get(1)?)))
        })?;
        // Without recursive triggers, the rows that a REPLACE deletes fire none.
        db.execute_batch("PRAGMA recursive_triggers = ON")?;
        let mut tables = tables.iter().enumerate();
        tables.try_for_each(|(index, table)| db.execute_batch(&format_triggers(index, table)))
    }

    /// Returns the current state of each row that was changed since the last call.
    pub fn take_entries(
        &self,
        db: &Connection,
        tables: &[JournalledTable],
    ) -> Result<Vec<JournalEntry>, Abort> {
        let rows = std::mem::take(&mut *self.0.lock());
        rows.into_iter()
            .filter_map(|(index, key)| Some(tables.get(index)?.read_row(db, key)))
            .collect()
    }
}

fn format_triggers(index: usize, table: &JournalledTable) -> String {
    let name = table.name;
    let [old, new] = ["old", "new"].map(|row| {
        let (key, filter) = (table.format_key(row), table.format_filter(row));
        format!("SELECT record_change({index}, {key}) WHERE {filter};")
    });
    format!(
        "CREATE TEMP TRIGGER {name}_inserted AFTER INSERT ON {name} BEGIN {new} END;
         CREATE TEMP TRIGGER {name}_updated AFTER UPDATE ON {name} BEGIN {old} {new} END;
         CREATE TEMP TRIGGER {name}_deleted AFTER DELETE ON {name} BEGIN {old} END;"
    )
}

//! The journalled tables, and the SQL that reads and writes their rows whatever their columns.

use rusqlite::{Connection, Row, params_from_iter};

use super::plan::MergeStrategy;
use super::record::{JournalEntry, decode_value, encode_value};
use crate::{Abort, Select, to_damage_error};

/// The tables whose rows are all journalled. Each needs a primary key of integers or text.
pub(super) const FULL_TABLES: [&str; 14] = [
    "tasks",
    "task_dependencies",
    "task_events",
    "task_executors",
    "schedules",
    "turn_usage",
    "child_tasks",
    "claim_keys",
    "tool_sessions",
    "outbox",
    "channels",
    "messages",
    "message_reads",
    "coordinator_decisions",
];

/// The tables of which only some rows are journalled, each with the condition on `{row}`.
const PARTIAL_TABLES: [(&str, &str); 1] = [(
    "inbox",
    "{row}.topic GLOB 'task *' OR {row}.topic GLOB 'batch *' OR {row}.topic GLOB 'schedule *'",
)];

/// A journalled table, as the schema defines it.
#[derive(Debug)]
pub(super) struct JournalledTable {
    pub name: &'static str,
    filter: &'static str,
    /// Without generated columns.
    columns: Vec<String>,
    key_columns: Vec<String>,
}

/// The name and the row filter of each journalled table.
pub(super) fn list_tables() -> impl Iterator<Item = (&'static str, &'static str)> {
    FULL_TABLES.map(|name| (name, "true")).into_iter().chain(PARTIAL_TABLES)
}

pub(super) fn load_tables(db: &Connection) -> rusqlite::Result<Vec<JournalledTable>> {
    let load_table = |(name, filter)| {
        let columns = db.select_column("SELECT name FROM pragma_table_info(?)", [name])?;
        let key_columns =
            db.select_column("SELECT name FROM pragma_table_info(?) WHERE pk", [name])?;
        Ok(JournalledTable { name, filter, columns, key_columns })
    };
    list_tables().map(load_table).collect()
}

impl JournalledTable {
    /// Calls `visit` with an [`JournalEntry::Put`] for each journalled row.
    pub fn scan_rows(
        &self,
        db: &Connection,
        mut visit: impl FnMut(JournalEntry) -> Result<(), Abort>,
    ) -> Result<(), Abort> {
        let mut select = db.prepare(&self.format_select("true"))?;
        select.query_and_then([], |row| self.encode_row(row))?.try_for_each(|entry| visit(entry?))
    }

    /// Applies `entry` if it is a change to this table.
    pub fn apply_entry(&self, db: &Connection, entry: &JournalEntry) -> Result<(), Abort> {
        let name = self.name;
        match entry {
            JournalEntry::Put { table, row } if table == name => {
                let decode_column = |column| row.get(column).cloned().and_then(decode_value);
                let values: Option<Vec<_>> = self.columns.iter().map(decode_column).collect();
                let values = values.ok_or_else(|| {
                    to_damage_error(format_args!(
                        "a journalled row does not match the columns of {name}"
                    ))
                })?;
                let (columns, placeholders) =
                    (self.columns.join(", "), vec!["?"; values.len()].join(", "));
                db.prepare_cached(&format!(
                    "REPLACE INTO {name} ({columns}) VALUES ({placeholders})"
                ))?
                .execute(params_from_iter(values))?;
            }
            JournalEntry::Delete { table, key } if table == name => {
                let sql = format!("DELETE FROM {name} WHERE {}", self.format_key_match());
                db.prepare_cached(&sql)?.execute([key])?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Empties the table, and keeps the rows that `merge` retains for [`Self::unstash_rows`].
    pub fn stash_rows(&self, db: &Connection, merge: MergeStrategy) -> rusqlite::Result<()> {
        let (name, columns) = (self.name, self.columns.join(", "));
        let discarded = if merge == MergeStrategy::JournalOnly { self.filter } else { "false" };
        let discarded = discarded.replace("{row}", name);
        db.execute_batch(&format!(
            "CREATE TEMP TABLE stashed_{name} AS SELECT {columns} FROM {name} WHERE NOT ({discarded});
             DELETE FROM {name}"
        ))
    }

    /// Inserts the stashed rows again. `merge` decides which of two rows with the same key stays.
    pub fn unstash_rows(&self, db: &Connection, merge: MergeStrategy) -> rusqlite::Result<()> {
        let (name, columns) = (self.name, self.columns.join(", "));
        let on_conflict = if merge == MergeStrategy::PreferDatabase { "REPLACE" } else { "IGNORE" };
        db.execute_batch(&format!(
            "INSERT OR {on_conflict} INTO {name} ({columns}) SELECT * FROM stashed_{name};
             DROP TABLE stashed_{name}"
        ))
    }

    /// Returns the row whose primary key is the JSON array `key`, or its deletion.
    pub fn read_row(&self, db: &Connection, key: String) -> Result<JournalEntry, Abort> {
        let mut select = db.prepare_cached(&self.format_select(&self.format_key_match()))?;
        let put = select.query_and_then([&key], |row| self.encode_row(row))?.next();
        put.unwrap_or_else(|| Ok(JournalEntry::Delete { table: self.name.into(), key }))
    }

    fn encode_row(&self, row: &Row<'_>) -> Result<JournalEntry, Abort> {
        let encode_column = |(index, column): (usize, &String)| {
            let value = encode_value(row.get_ref(index)?).ok_or_else(|| {
                to_damage_error(format_args!("{}.{column} has invalid UTF-8", self.name))
            })?;
            Ok((column.clone(), value))
        };
        let row =
            self.columns.iter().enumerate().map(encode_column).collect::<Result<_, Abort>>()?;
        Ok(JournalEntry::Put { table: self.name.into(), row })
    }

    fn format_select(&self, condition: &str) -> String {
        let (name, columns) = (self.name, self.columns.join(", "));
        let filter = self.format_filter(name);
        format!("SELECT {columns} FROM {name} WHERE ({filter}) AND {condition}")
    }

    /// The condition that a row's primary key equals the JSON array `?1`.
    fn format_key_match(&self) -> String {
        let format_term = |(index, column)| format!("{column} = ?1 ->> {index}");
        self.key_columns.iter().enumerate().map(format_term).collect::<Vec<_>>().join(" AND ")
    }

    /// Returns the SQL expression for the primary key of `row`, as a JSON array.
    pub fn format_key(&self, row: &str) -> String {
        let columns: Vec<_> = self.key_columns.iter().map(|key| format!("{row}.{key}")).collect();
        format!("json_array({})", columns.join(", "))
    }

    /// Returns the SQL condition that `row` is journalled.
    pub fn format_filter(&self, row: &str) -> String {
        self.filter.replace("{row}", row)
    }
}

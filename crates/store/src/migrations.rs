//! The versions of the schema, which are called formats, and the migrations between them.

use rusqlite::Connection;

/// The version of the schema, and of the home as a whole.
pub(crate) const FORMAT: u32 = 3;

/// The migration to each format. A released migration never changes; add a new one instead.
const MIGRATIONS: [&str; FORMAT as usize] = [
    concat!(
        include_str!("migrations/1/sessions.sql"),
        include_str!("migrations/1/workflows.sql"),
        include_str!("migrations/1/tasks.sql"),
        include_str!("migrations/1/coordinator.sql"),
        include_str!("migrations/1/heartbeats.sql"),
        include_str!("migrations/1/upkeep.sql"),
    ),
    concat!(
        include_str!("migrations/2/journal.sql"),
        include_str!("migrations/2/tasks.sql"),
        include_str!("migrations/2/names.sql")
    ),
    concat!(include_str!("migrations/3/checks.sql"), include_str!("migrations/3/quotas.sql")),
];

/// The tables that format 2 renames, each as its name in format 1 and its current name.
const RENAMED_TABLES: [(&str, &str); 15] = [
    ("alarms", "timers"),
    ("coordinator_losses", "coordinator_failures"),
    ("daily_spending", "daily_usage"),
    ("drafts", "intents"),
    ("loans", "claim_keys"),
    ("mail", "outbox"),
    ("members", "tool_sessions"),
    ("offers", "run_offers"),
    ("readings", "message_reads"),
    ("spending", "turn_usage"),
    ("task_helpers", "task_executors"),
    ("upkeep", "gc_state"),
    ("wake_marks", "wake_alert_state"),
    ("wake_news", "wake_notifications"),
    ("wake_tally", "wake_daily_counts"),
];

/// Returns the current name of `table`, which is a name in any format.
pub(crate) fn get_current_table_name(table: &str) -> &str {
    RENAMED_TABLES.into_iter().find(|&(old, _)| old == table).map_or(table, |(_, new)| new)
}

/// Returns the format of the database, which is 0 if it is new.
pub(crate) fn query_format(connection: &Connection) -> rusqlite::Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// Upgrades the schema to `target_format` in one transaction, if it is older.
pub(crate) fn migrate(connection: &mut Connection, target_format: u32) -> rusqlite::Result<()> {
    let format = query_format(connection)?;
    let steps = MIGRATIONS.get(format as usize..target_format as usize).unwrap_or_default();
    if steps.is_empty() {
        return Ok(());
    }
    let transaction = connection.transaction()?;
    steps.iter().try_for_each(|sql| transaction.execute_batch(sql))?;
    transaction.pragma_update(None, "user_version", target_format)?;
    transaction.commit()?;
    // The checkpoint writes the format to the file header, where an older version reads it.
    connection.execute_batch("PRAGMA wal_checkpoint")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rusqlite::Row;
    use rusqlite::types::Value;

    use super::*;
    use crate::Select;

    /// Returns the rows of each table, by the table's name.
    fn read_tables(db: &Connection) -> BTreeMap<String, Vec<Vec<Value>>> {
        let read_table = |table: String| {
            let mut select = db.prepare(&format!("SELECT * FROM {table} NOT INDEXED")).unwrap();
            let column_count = select.column_count();
            let read_row = |row: &Row<'_>| -> rusqlite::Result<Vec<Value>> {
                (0..column_count).map(|index| row.get::<_, Value>(index)).collect()
            };
            let rows: rusqlite::Result<Vec<_>> = select.query_map([], read_row).unwrap().collect();
            (table, rows.unwrap())
        };
        let sql = "SELECT name FROM sqlite_schema WHERE type = 'table'";
        db.select_column::<String>(sql, []).unwrap().into_iter().map(read_table).collect()
    }

    #[test]
    fn renames_keep_every_row_of_the_format_1_fixture() {
        let db = Connection::open_in_memory().unwrap();
        db.execute_batch(include_str!("../../../tests/formats/1/home/midwatch.sql")).unwrap();
        let renames = include_str!("migrations/2/names.sql");
        db.execute_batch(MIGRATIONS[1].strip_suffix(renames).unwrap()).unwrap();
        let expected: BTreeMap<_, _> = read_tables(&db)
            .into_iter()
            .map(|(table, rows)| (get_current_table_name(&table).to_owned(), rows))
            .collect();
        assert_eq!(expected["timers"].len(), 4);

        db.execute_batch(renames).unwrap();
        assert_eq!(read_tables(&db), expected);
    }
}

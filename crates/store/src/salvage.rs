//! Builds a valid database from the readable rows of a damaged one.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io};

use midwatch_api::{Context, Result};
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection, Row, Statement, params_from_iter};
use serde::de::IgnoredAny;

use crate::file::{self, get_sidecar_path};
use crate::journal::{self, Recovery};
use crate::migrations::{self, FORMAT};
use crate::{Abort, Select};

/// The number of consecutive failed scans after which the stride over damaged rowids doubles.
const ATTEMPTS_PER_STRIDE: u32 = 512;
/// The number of stride sizes to try. Together they cover more rowids than any table has had.
const STRIDE_COUNT: u32 = 24;
/// The tables of the session index. If any is incomplete, the index is rebuilt from the logs.
const SESSION_INDEX_TABLES: [&str; 3] = ["sessions", "turns", "inbox"];

/// Replaces the database at `path`, which must not be open, with its readable rows and those in its
/// journal. Returns the tables that may have lost rows. The old files are first copied to
/// `backup_directory`, which must not exist.
pub fn salvage_database(path: &Path, backup_directory: &Path) -> Result<Vec<String>> {
    file::require_known_format(path)?;
    let action = format!("salvage {}", path.display());
    let (backup_path, scratch_path) =
        (backup_directory.join("midwatch.db"), backup_directory.join("probed.db"));
    let journal_path = journal::derive_path(path);
    fs::create_dir(backup_directory)
        .and_then(|()| copy_files(path, &backup_path))
        .and_then(|()| copy_files(path, &scratch_path))
        .and_then(|()| copy_if_exists(&journal_path, &journal::derive_path(&backup_path)))
        .context(&action)?;

    let replacement = file::create_replacement_file(path).context(&action)?;
    // Migrations move no table, so those of format 1 have the same root pages in every format.
    let schema: Vec<u32> = file::open_writer(&replacement, 1)?
        .select_column("SELECT pageno FROM dbstat WHERE name = 'sqlite_schema'", [])
        .context(&action)?;
    let format = match make_readable(&scratch_path, &replacement, &schema).context(&action)? {
        SchemaOrigin::Original => match_schema(&scratch_path),
        SchemaOrigin::Substituted => None,
    };
    let format = format
        .or_else(|| file::read_header_format(path).filter(|&format| format > 0))
        .or_else(|| journal::read_format(&journal_path))
        .unwrap_or(1);
    let incomplete =
        fill_database(&mut file::open_writer(&replacement, format)?, &scratch_path, &journal_path)
            .map_err(|Abort(error)| error)?;
    for suffix in ["", "-wal", "-shm"] {
        // The scratch file is only a copy, so a failure to remove it is harmless.
        let _ = fs::remove_file(get_sidecar_path(&scratch_path, suffix));
    }
    file::replace_database(path, &replacement).context(&action).map(|()| incomplete)
}

fn copy_files(from: &Path, to: &Path) -> io::Result<()> {
    copy_if_exists(from, to)?;
    copy_if_exists(&get_sidecar_path(from, "-wal"), &get_sidecar_path(to, "-wal"))
}

fn copy_if_exists(from: &Path, to: &Path) -> io::Result<()> {
    if from.exists() {
        fs::copy(from, to)?;
        fs::File::open(to)?.sync_all()?;
    }
    Ok(())
}

/// The origin of the schema through which a damaged database is read.
enum SchemaOrigin {
    Original,
    Substituted,
}

/// Returns the format whose schema matches that of the database at `damaged_path`, if any.
fn match_schema(damaged_path: &Path) -> Option<u32> {
    let read_schema = |db: &Connection| -> Option<Vec<String>> {
        db.select_column("SELECT sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY name", []).ok()
    };
    let schema = read_schema(&open_damaged_database(damaged_path).ok()?)?;
    let mut reference = Connection::open_in_memory().ok()?;
    (1..=FORMAT).find(|&format| {
        migrations::migrate(&mut reference, format).is_ok()
            && read_schema(&reference).as_ref() == Some(&schema)
    })
}

/// SQLite cannot read a file whose header or schema is damaged, or that is shorter than its header
/// states. So this copies the header and, if needed, the `schema_pages` from the valid database at
/// `template`.
fn make_readable(
    damaged_path: &Path,
    template: &Path,
    schema_pages: &[u32],
) -> io::Result<SchemaOrigin> {
    let (mut template, file) =
        (fs::read(template)?, fs::File::options().write(true).open(damaged_path)?);
    let page_size = usize::from(u16::from_be_bytes([template[16], template[17]]));
    // With a page count of 0 in the header, SQLite derives the count from the file's size.
    template[28..32].fill(0);
    file.write_all_at(&template[..size_of::<file::Header>()], 0)?;
    let query_bool = |sql| {
        open_damaged_database(damaged_path).and_then(|db| db.query_row(sql, [], |row| row.get(0)))
            == Ok(true)
    };
    if query_bool("SELECT count(sql) > 0 FROM sqlite_schema") {
        return Ok(SchemaOrigin::Original);
    }
    for start in schema_pages.iter().map(|&page| (page as usize - 1) * page_size) {
        file.write_all_at(&template[start..start + page_size], start as u64)?;
    }
    // The tables have the same root pages as in a new database, unless the file was vacuumed.
    if !query_bool("SELECT instr(entry, json_quote(id)) > 0 FROM tasks NOT INDEXED LIMIT 1") {
        file.set_len(0)?;
    }
    Ok(SchemaOrigin::Substituted)
}

fn open_damaged_database(damaged_path: &Path) -> rusqlite::Result<Connection> {
    let db = Connection::open(damaged_path)?;
    // This pragma makes SQLite tolerate schema errors. If it fails, every later query fails too.
    let _ = db.execute_batch("PRAGMA writable_schema = ON");
    Ok(db)
}

/// Fills `new`, which is empty and has the format of the database at `damaged_path`, and migrates
/// it. Returns the tables that may lack rows.
fn fill_database(
    new: &mut Connection,
    damaged_path: &Path,
    journal_path: &Path,
) -> Result<Vec<String>, Abort> {
    new.execute_batch("PRAGMA foreign_keys = OFF")?;
    let transaction = new.transaction()?;
    let mut incomplete = copy_tables(&open_damaged_database(damaged_path)?, &transaction)?;
    if incomplete.iter().any(|table| SESSION_INDEX_TABLES.contains(&table.as_str())) {
        transaction.execute_batch("DELETE FROM turns; DELETE FROM sessions")?;
    }
    let recovery = Recovery::plan(&transaction, journal_path)?;
    recovery.restore_rows(&transaction, &mut incomplete)?;
    transaction.commit()?;
    migrations::migrate(new, FORMAT)?;
    recovery.finish(new, &incomplete)?;
    Ok(incomplete)
}

/// Returns the current names of the tables that may lack rows.
fn copy_tables(old: &Connection, new: &Connection) -> rusqlite::Result<Vec<String>> {
    let sql = "SELECT name, NOT wr FROM pragma_table_list
               WHERE schema = 'main' AND name NOT LIKE 'sqlite%' ORDER BY name";
    let tables: Vec<(String, bool)> =
        new.prepare(sql)?.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
    let mut incomplete = Vec::new();
    for (table, has_rowid) in tables {
        if !copy_table(old, new, &table, has_rowid)? {
            incomplete.push(migrations::get_current_table_name(&table).to_owned());
        }
    }
    incomplete.sort();
    Ok(incomplete)
}

/// Returns the name that `table` has in `db`, whose schema may be of another format.
fn find_table_name(db: &Connection, table: &str) -> Option<String> {
    let sql = "SELECT name FROM pragma_table_list WHERE schema = 'main'";
    let current_name = migrations::get_current_table_name(table);
    let names = db.select_column::<String>(sql, []).ok()?;
    names.into_iter().find(|name| migrations::get_current_table_name(name) == current_name)
}

/// Copies the readable rows of `table` from `old` to `new`, and returns whether that was all rows.
fn copy_table(
    old: &Connection,
    new: &Connection,
    table: &str,
    has_rowid: bool,
) -> rusqlite::Result<bool> {
    let list_columns = |db: &Connection, name: &str| {
        db.select_column::<String>("SELECT name FROM pragma_table_info(?)", [name])
    };
    // A substituted schema has the names of format 1, and lacks the tables and the columns that
    // migrations have added. No migration reorders columns, so they are matched by position.
    let old_table = find_table_name(old, table).unwrap_or_else(|| table.to_owned());
    let columns = list_columns(old, &old_table).unwrap_or_default();
    let new_columns = list_columns(new, table)?;
    if columns.is_empty() || columns.len() > new_columns.len() {
        return Ok(false);
    }
    let (names, new_names) = (columns.join(", "), new_columns[..columns.len()].join(", "));
    let placeholders = vec!["?"; columns.len()].join(", ");
    let insert =
        new.prepare(&format!("INSERT INTO {table} ({new_names}) VALUES ({placeholders})"))?;
    // An index may itself be damaged, and `>` would read the preceding row.
    let sql = if has_rowid {
        format!(
            "SELECT rowid, {names} FROM {old_table} NOT INDEXED WHERE rowid >= ? + 1 ORDER BY rowid"
        )
    } else {
        format!("SELECT ?, {names} FROM {old_table} NOT INDEXED")
    };
    let Ok(select) = old.prepare(&sql) else { return Ok(false) };

    let mut copier = TableCopier {
        select,
        insert,
        last_rowid: 0,
        is_complete: columns.len() == new_columns.len(),
    };
    let mut failure_count = 0;
    loop {
        let from = copier.last_rowid;
        if copier.copy_rows()? {
            return Ok(copier.is_complete);
        }
        failure_count = if copier.last_rowid > from { 0 } else { failure_count + 1 };
        if !has_rowid || failure_count == ATTEMPTS_PER_STRIDE * STRIDE_COUNT {
            return Ok(false);
        }
        (copier.last_rowid, copier.is_complete) =
            (copier.last_rowid + (1 << (failure_count / ATTEMPTS_PER_STRIDE)), false);
    }
}

/// Copies the rows of one table, resuming after damaged ranges.
struct TableCopier<'a> {
    select: Statement<'a>,
    insert: Statement<'a>,
    /// The rowid of the last row that was read or skipped.
    last_rowid: i64,
    is_complete: bool,
}

impl TableCopier<'_> {
    /// Copies rows until a read fails, and returns whether it reached the end of the table.
    fn copy_rows(&mut self) -> rusqlite::Result<bool> {
        let mut rows = self.select.query([self.last_rowid])?;
        while let Ok(row) = rows.next() {
            let Some(row) = row else { return Ok(true) };
            // The cap is far above any real rowid, and keeps the addition of a stride from
            // overflowing.
            self.last_rowid = self.last_rowid.max(row.get::<_, i64>(0)?.min(i64::MAX / 2));
            match read_valid_values(row).map(|values| self.insert.execute(params_from_iter(values)))
            {
                Some(Ok(_)) => {}
                // A full disk is a failure of the new database. Any other error is caused by the
                // row.
                Some(Err(error))
                    if error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull) =>
                {
                    return Err(error);
                }
                _ => self.is_complete = false,
            }
        }
        Ok(false)
    }
}

/// Returns the values after the rowid, or `None` if one is corrupt. SQLite does not validate the
/// content of a page.
fn read_valid_values(row: &Row<'_>) -> Option<Vec<Value>> {
    let read_value = |index| match row.get_ref(index).ok()? {
        ValueRef::Text(bytes) => {
            let text = str::from_utf8(bytes).ok()?;
            let is_valid =
                !text.starts_with("{\"") || serde_json::from_str::<IgnoredAny>(text).is_ok();
            is_valid.then(|| Value::Text(text.to_owned()))
        }
        _ => row.get(index).ok(),
    };
    (1..row.as_ref().column_count()).map(read_value).collect()
}

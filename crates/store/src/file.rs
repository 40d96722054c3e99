//! The database's files: their headers, opening them, and restoring them if they are removed.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use midwatch_api::{Code, Context, Error, Result};
use rusqlite::Connection;
use rusqlite::config::DbConfig::{SQLITE_DBCONFIG_ENABLE_QPSG, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE};

use crate::migrations::{FORMAT, migrate, query_format};
use crate::{journal, to_database_error};

/// More than the number of distinct statements in the daemon, so that none is prepared twice.
const STATEMENT_CACHE_CAPACITY: usize = 256;

/// The header of a SQLite file.
pub(crate) type Header = [u8; 100];

/// Fails if a newer version wrote the database at `path` or its journal. It reads their headers
/// directly, because SQLite would create files even to read. Closing a file releases the process's
/// locks on it, so call this before opening a connection.
pub fn require_known_format(path: &Path) -> Result<()> {
    check_format(path, read_header_format(path).unwrap_or(0))?;
    let journal_path = journal::derive_path(path);
    check_format(&journal_path, journal::read_format(&journal_path).unwrap_or(0))
}

/// The format in the database's header, unless that is missing or damaged.
pub(crate) fn read_header_format(path: &Path) -> Option<u32> {
    let header = read_header(path).ok()?;
    let is_valid = header.starts_with(b"SQLite format 3\0") && header[72..92] == [0; 20];
    is_valid.then(|| u32::from_be_bytes([header[60], header[61], header[62], header[63]]))
}

fn check_format(path: &Path, format: u32) -> Result<()> {
    if format > FORMAT { Err(Error::newer_format(path, format, FORMAT)) } else { Ok(()) }
}

fn read_header(path: &Path) -> io::Result<Header> {
    let mut header = [0; _];
    File::open(path)?.read_exact(&mut header).map(|()| header)
}

/// Opens the write connection. It creates the database, and migrates it up to `min_format`.
pub(crate) fn open_writer(path: &Path, min_format: u32) -> Result<Connection> {
    require_known_format(path)?;
    // SQLite creates its `-wal` and `-shm` files with the mode of the database file.
    create_private_file(path).context(format_args!("open {}", path.display()))?;
    let to_error = |cause| to_open_error(path, &cause);
    let mut connection = Connection::open(path).map_err(to_error)?;
    // Until the format is known to be supported, closing the connection must not write either.
    connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map_err(to_error)?;
    check_format(path, query_format(&connection).map_err(to_error)?)?;
    connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false).map_err(to_error)?;

    let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
                    PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON;
                    PRAGMA temp_store = MEMORY;";
    connection.execute_batch(settings).map_err(to_error)?;
    migrate(&mut connection, min_format).map_err(to_error)?;
    enable_plan_caching(&connection).map(|()| connection).map_err(to_error)
}

pub(crate) fn open_reader(path: &Path) -> Result<Connection> {
    let reader = Connection::open(path).map_err(|cause| to_open_error(path, &cause))?;
    enable_plan_caching(&reader).map_err(|cause| to_open_error(path, &cause))?;
    // A read opens the `-wal` and `-shm` files, so the connection works even if they are unlinked.
    let prepared = reader.execute_batch("PRAGMA query_only = ON; PRAGMA user_version");
    prepared.map(|()| reader).map_err(|cause| to_open_error(path, &cause))
}

/// Makes SQLite plan each statement once. By default it replans some for each bound value.
fn enable_plan_caching(connection: &Connection) -> rusqlite::Result<()> {
    connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
    connection.set_db_config(SQLITE_DBCONFIG_ENABLE_QPSG, true).map(drop)
}

/// Reads the entire database at `path`, if it exists, and its journal. Fails if either is damaged.
pub fn check_integrity(path: &Path) -> Result<()> {
    require_known_format(path)?;
    if !path.exists() {
        return Ok(());
    }
    let result = open_reader(path)?.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0));
    let report: String = result.map_err(|cause| to_open_error(path, &cause))?;
    let problem = report.lines().last().filter(|&line| line != "ok");
    problem.map_or_else(
        || journal::verify(&journal::derive_path(path)),
        |problem| Err(crate::to_damage_error(problem)),
    )
}

fn to_open_error(path: &Path, cause: &rusqlite::Error) -> Error {
    let error = to_database_error(cause);
    Error { message: format!("cannot use {}: {error}", path.display()), ..error }
}

fn create_private_file(path: &Path) -> io::Result<()> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path).map(drop)
}

/// Returns `path` with `suffix` appended, as for SQLite's `-wal` and `-shm` files.
pub(crate) fn get_sidecar_path(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Creates an empty file beside the database at `path`, in which to build its replacement.
pub(crate) fn create_replacement_file(path: &Path) -> io::Result<PathBuf> {
    let replacement = path.with_added_extension("new");
    remove_sidecar_files(&replacement)?;
    create_private_file(&replacement)
        .and_then(|()| fs::write(&replacement, ""))
        .map(|()| replacement)
}

/// Durably renames the closed database `replacement` to `path`.
pub(crate) fn replace_database(path: &Path, replacement: &Path) -> io::Result<()> {
    File::open(replacement)?.sync_all()?;
    remove_sidecar_files(path)?;
    fs::rename(replacement, path)?;
    midwatch_journal::sync_parent_directory(path)
}

fn remove_sidecar_files(path: &Path) -> io::Result<()> {
    let mut files = ["-wal", "-shm"].map(|suffix| get_sidecar_path(path, suffix)).into_iter();
    files.try_for_each(|file| if file.exists() { fs::remove_file(file) } else { Ok(()) })
}

/// The inodes of the database file and the WAL that a connection has open. If they were unlinked,
/// the connection would keep writing to them, and its commits would be lost.
#[derive(Debug)]
pub(crate) struct OpenFiles {
    pub path: PathBuf,
    inodes: [Option<u64>; 2],
}

impl OpenFiles {
    /// Records the current inodes of the database at `path`.
    pub fn from_path(path: &Path) -> Self {
        let get_inode = |file: PathBuf| file.metadata().ok().map(|metadata| metadata.ino());
        Self {
            path: path.to_owned(),
            inodes: [path.into(), get_sidecar_path(path, "-wal")].map(get_inode),
        }
    }

    /// If a file was removed, rewrites the database from `connection` and returns `true`. The
    /// caller must then reopen it. Fails if another file has replaced the database.
    pub fn restore_if_removed(&self, connection: &Connection) -> Result<bool> {
        let (current_inodes, path) = (Self::from_path(&self.path).inodes, self.path.display());
        if current_inodes == self.inodes {
            return Ok(false);
        } else if current_inodes[0].is_some() && current_inodes[0] != self.inodes[0] {
            let error =
                Code::Storage.with_message(format!("{path} was replaced while the daemon ran"));
            return Err(error.hint("Run `midwatch daemon restart`."));
        }
        let replacement =
            create_replacement_file(&self.path).context(format_args!("restore {path}"))?;
        let copied = connection.execute("VACUUM INTO ?", [replacement.to_string_lossy()]);
        copied.map_err(|cause| to_database_error(&cause))?;
        // The `-wal` and `-shm` paths will belong to the new database, so closing must not touch
        // them.
        let detached = connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
        detached.map_err(|cause| to_database_error(&cause))?;
        replace_database(&self.path, &replacement)
            .context(format_args!("restore {path}"))
            .map(|()| true)
    }
}

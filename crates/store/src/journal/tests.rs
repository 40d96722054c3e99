//! Random histories of transactions, recovered from every truncation of their journal.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use tempfile::TempDir;

use super::snapshot::RewriteReason;
use super::*;
use crate::{Durability, Select, check_integrity, salvage_database};

/// The journalled rows of the tables that the tests change, as text.
type Rows = Vec<String>;

struct Fixture {
    db: Connection,
    journal: RowJournal,
    path: PathBuf,
    _directory: TempDir,
}

impl Fixture {
    fn create() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("midwatch.db");
        let (db, journal) = open_with_database(&path).unwrap();
        Self { db, journal, path, _directory: directory }
    }

    fn commit(&mut self, sql: &str) -> Result<(), Abort> {
        let transaction = self.db.transaction()?;
        transaction.execute_batch(sql)?;
        self.journal.commit(transaction, Durability::Synced)
    }

    fn read_journal(&self) -> Vec<u8> {
        fs::read(derive_path(&self.path)).unwrap()
    }

    fn read_database(&self) -> Vec<u8> {
        self.db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
        fs::read(&self.path).unwrap()
    }
}

fn read_rows(db: &Connection) -> Rows {
    let sql = "SELECT json_array(position, id, schedule) FROM schedules
               UNION ALL SELECT json_array(executor, task) FROM task_executors
               UNION ALL SELECT json_array(session, turn, format('%!.20e', cost)) FROM turn_usage
               UNION ALL SELECT json_array(position, id, topic) FROM inbox WHERE topic GLOB 'task *'
               ORDER BY 1";
    db.select_column(sql, []).unwrap()
}

fn insert_schedule(id: u8) -> String {
    format!("REPLACE INTO schedules (id, schedule) VALUES ('{id}', '{{}}');")
}

fn insert_item(id: u8, topic: &str) -> String {
    format!("REPLACE INTO inbox (id, item, topic, until) VALUES ('{id}', '{{}}', '{topic} x', 0);")
}

fn generate_job(rng: &mut Rng) -> String {
    let (key, other) = (rng.u8(..4), rng.u8(..4));
    match rng.u8(..11) {
        0 | 1 => insert_schedule(key),
        2 => format!(
            "UPDATE schedules SET schedule = json_array('é\n', {key}) WHERE id > '{other}';"
        ),
        3 => format!("DELETE FROM schedules WHERE id = '{key}';"),
        4 => format!("INSERT OR IGNORE INTO task_executors VALUES ('{key}', '{other}');"),
        5 => format!(
            "UPDATE OR REPLACE task_executors SET executor = '{key}' WHERE task = '{other}';"
        ),
        6 => {
            format!(
                "REPLACE INTO turn_usage VALUES ('s', {key}, '', '', NULL, 1, 1, {});",
                rng.f64()
            )
        }
        7 => insert_item(key, ["task", "request"][usize::from(other % 2)]),
        8 => format!("DELETE FROM {};", ["inbox", "task_executors"][usize::from(other % 2)]),
        _ => format!("SAVEPOINT job; {} ROLLBACK TO job; RELEASE job;", generate_job(rng)),
    }
}

/// Writes the files of a home, and returns its directory and the path of its database.
fn write_home(database: &[u8], journal: &[u8]) -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("midwatch.db");
    fs::write(&path, database).unwrap();
    fs::write(derive_path(&path), journal).unwrap();
    (directory, path)
}

/// Opens the database, and checks that its journal alone then restores the same rows.
fn recover_rows(path: &Path) -> Rows {
    let rows = read_rows(&open_with_database(path).unwrap().0);
    check_integrity(path).unwrap();
    fs::remove_file(path).unwrap();
    assert_eq!(read_rows(&open_with_database(path).unwrap().0), rows);
    rows
}

fn open_home(database: &[u8], journal: &[u8]) -> Rows {
    read_rows(&open_with_database(&write_home(database, journal).1).unwrap().0)
}

fn recover_home(database: &[u8], journal: &[u8]) -> Rows {
    recover_rows(&write_home(database, journal).1)
}

#[test]
fn every_truncation_of_a_random_history_recovers_the_committed_rows() {
    const FAILS_AT_COMMIT: &str =
        "PRAGMA defer_foreign_keys = ON; INSERT INTO turns VALUES ('unknown', 1, '{}');";
    for seed in 0..2 {
        let (mut rng, mut fixture) = (Rng::with_seed(seed), Fixture::create());
        let initial_database = fixture.read_database();
        // The rows after each transaction, with the offset at which its commit record ends.
        let mut history = Vec::new();
        for step in 0..32 {
            let sql: String = (0..rng.u8(1..4)).map(|_| generate_job(&mut rng)).collect();
            if rng.u8(..5) == 0 {
                fixture.commit(&(sql + FAILS_AT_COMMIT)).unwrap_err();
            } else {
                fixture.commit(&sql).unwrap();
            }
            if step == 24 || step < 24 && rng.u8(..8) == 0 {
                fixture.journal.rewrite(&fixture.db, RewriteReason::Compaction).unwrap();
                history.clear();
            }
            let commit_end = remove_last_line(&fixture.read_journal()).len();
            history.push((commit_end, read_rows(&fixture.db)));
        }
        let (database, journal) = (fixture.read_database(), fixture.read_journal());
        let expected = read_rows(&fixture.db);
        assert_eq!(recover_home(&initial_database, &journal), expected, "seed {seed}");

        let mut line_end = 0;
        for line in journal.split_inclusive(|&byte| byte == b'\n') {
            line_end += line.len();
            // All truncations within a line leave the same complete lines, so one sample is enough.
            let length = (line_end + rng.usize(..2) * rng.usize(1..20)).min(journal.len());
            let (prefix, context) = (&journal[..length], format!("seed {seed}, length {length}"));
            assert_eq!(open_home(&database, prefix), expected, "{context}");
            if let Some((_, rows)) = history.iter().rfind(|(commit_end, _)| *commit_end <= length) {
                assert_eq!(&open_home(&[], prefix), rows, "{context}");
            }
        }
    }
}

fn remove_last_line(journal: &[u8]) -> &[u8] {
    let last_line = journal.split_inclusive(|&byte| byte == b'\n').next_back().unwrap();
    &journal[..journal.len() - last_line.len()]
}

#[test]
fn a_crash_before_the_database_commits_discards_the_transaction() {
    let mut fixture = Fixture::create();
    fixture.commit(&insert_schedule(1)).unwrap();
    let (database, expected) = (fixture.read_database(), read_rows(&fixture.db));
    fixture.commit(&insert_schedule(2)).unwrap();
    let journal = fixture.read_journal();
    assert_eq!(recover_home(&database, remove_last_line(&journal)), expected);

    let (directory, path) = write_home(&database, remove_last_line(&journal));
    salvage_database(&path, &directory.path().join("backup")).unwrap();
    assert_eq!(recover_rows(&path), expected);
}

#[test]
fn a_corrupt_record_is_reported_and_never_applied() {
    let mut fixture = Fixture::create();
    (1..4).for_each(|id| fixture.commit(&insert_schedule(id)).unwrap());
    let journal = String::from_utf8(fixture.read_journal()).unwrap();
    let journal = journal.replace(r#""id":"2""#, r#""id":"7""#).into_bytes();
    let mut expected = read_rows(&fixture.db);

    let (directory, path) = write_home(&fixture.read_database(), &journal);
    assert_eq!(check_integrity(&path).unwrap_err().code, Code::DamagedDatabase);
    assert_eq!(salvage_database(&path, &directory.path().join("backup")), Ok(Vec::new()));
    assert_eq!(recover_rows(&path), expected);

    let (_directory, path) = write_home(&[], &journal);
    let (db, _) = open_with_database(&path).unwrap();
    expected.remove(1);
    assert_eq!((read_rows(&db), may_have_lost_tasks(&db)), (expected, Ok(true)));
}

#[test]
fn the_journal_of_another_database_is_not_applied() {
    let (mut own, mut other) = (Fixture::create(), Fixture::create());
    own.commit(&insert_schedule(1)).unwrap();
    (2..5).for_each(|id| other.commit(&insert_schedule(id)).unwrap());
    assert_eq!(recover_home(&own.read_database(), &other.read_journal()), read_rows(&own.db));
}

#[test]
fn a_repair_keeps_a_row_that_reuses_the_key_of_a_deleted_journalled_row() {
    let mut fixture = Fixture::create();
    for sql in [&insert_item(1, "task"), "DELETE FROM inbox", &insert_item(2, "request")] {
        fixture.commit(sql).unwrap();
    }
    let (directory, path) = write_home(&fixture.read_database(), &fixture.read_journal());
    salvage_database(&path, &directory.path().join("backup")).unwrap();
    let ids = Connection::open(path).unwrap().select_column::<String>("SELECT id FROM inbox", []);
    assert_eq!(ids.unwrap(), ["2"]);
}

#[test]
fn a_repair_without_the_schema_keeps_the_rows_of_renamed_tables() {
    let mut fixture = Fixture::create();
    let sql = "INSERT INTO tasks (id, workspace, rank, status, state)
                   VALUES ('t', '', 0, '', json_object('id', 't'));
               INSERT INTO timers (timer, due, set_at) VALUES ('expiry', 1, 2);
               INSERT INTO message_reads VALUES ('session', 'channel', 1, 'key');";
    fixture.commit(sql).unwrap();
    let mut database = fixture.read_database();
    // The root of the schema fills the first page after the header.
    database[100..4096].fill(0xa5);
    let (directory, path) = write_home(&database, &[]);
    salvage_database(&path, &directory.path().join("backup")).unwrap();
    let sql = "SELECT id FROM tasks UNION ALL SELECT timer FROM timers
               UNION ALL SELECT key FROM message_reads";
    let values = Connection::open(path).unwrap().select_column::<String>(sql, []);
    assert_eq!(values.unwrap(), ["t", "expiry", "key"]);
}

#[test]
fn the_journal_is_private_and_bounded() {
    let mut fixture = Fixture::create();
    fixture.commit(&insert_schedule(1)).unwrap();
    for _ in 0..24 {
        fixture.commit("UPDATE schedules SET schedule = hex(randomblob(128 * 1024))").unwrap();
        fixture.journal.compact_if_due(&fixture.db);
    }
    let metadata = derive_path(&fixture.path).metadata().unwrap();
    assert!(metadata.len() < 5 << 20, "{} bytes", metadata.len());
    assert_eq!(metadata.permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_compaction_does_not_replace_the_journal_by_corrupt_rows() {
    let mut fixture = Fixture::create();
    fixture.commit(&insert_schedule(1)).unwrap();
    let expected = fixture.read_journal();
    fixture.db.execute_batch(r#"UPDATE schedules SET schedule = '{"' || char(0)"#).unwrap();
    assert_eq!(
        fixture.journal.rewrite(&fixture.db, RewriteReason::Compaction).unwrap_err().0.code,
        Code::DamagedDatabase
    );
    assert_eq!(fixture.read_journal(), expected);
}

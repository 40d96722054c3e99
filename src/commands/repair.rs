//! `daemon repair`.

use std::path::PathBuf;

use midwatch_api::ops::DaemonStatus;
use midwatch_api::{Result, clock};
use midwatch_auth::require_operator;
use midwatch_config::Home;
use serde::Serialize;

use super::daemon;
use crate::connection::{Connection, acquire_start_lock};
use crate::ui::Format;

#[derive(Serialize)]
struct RepairResult {
    /// The directory that contains the old database files, if there was a database.
    #[serde(rename = "kept")]
    backup_directory: Option<PathBuf>,
    /// The tables that may have lost rows that the journal did not restore.
    #[serde(rename = "incomplete")]
    incomplete_tables: Vec<String>,
}

pub fn repair_database(home: Home, format: Format) -> Result<()> {
    require_operator(&home, "repair the database")?;
    midwatch_store::require_known_format(&home.database_path())?;
    let start_lock = acquire_start_lock(&home)?;
    daemon::stop_daemon(&home)?;
    let backup_directory =
        home.path().join(format!("before-repair-{}", clock::now().as_millisecond()));
    let backup_directory = home.database_path().exists().then_some(backup_directory);
    let incomplete_tables = backup_directory
        .as_ref()
        .map(|backup_directory| midwatch_daemon::salvage_database(&home, backup_directory))
        .transpose()?;
    let result =
        RepairResult { backup_directory, incomplete_tables: incomplete_tables.unwrap_or_default() };
    drop(start_lock);
    Connection::new(home).call(&DaemonStatus {})?;
    format.print_result(&result, describe_repair)
}

fn describe_repair(RepairResult { backup_directory, incomplete_tables }: &RepairResult) -> String {
    let Some(backup_directory) = backup_directory else {
        return "there was no database; it is rebuilt from the journal and the logs".into();
    };
    let loss = match &incomplete_tables[..] {
        [] => "Every row was saved, or restored from the journal.".to_owned(),
        tables => format!(
            "Rows may be missing from: {}.\nSessions and workflow runs are back from their logs, and \
             the journal has restored the tasks and schedules that it has. No branch was touched. \
             See `midwatch inbox`.",
            tables.join(", ")
        ),
    };
    format!(
        "the database is repaired, and the old one is kept in {}\n{loss}",
        backup_directory.display()
    )
}

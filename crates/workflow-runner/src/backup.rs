//! Backups of the data about a run that only the database holds, used to restore a lost database.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use midwatch_api::workflow::{WorkflowRunId, WorkflowSnapshot};
use midwatch_api::{Context, IdempotencyKey, Result, clock};
use midwatch_runtime::restore::{RestoreOutcome, list_ids_in_directory};
use midwatch_runtime::run_blocking;
use midwatch_runtime::timer::Timer;
use midwatch_store::{Connection, Durability, Json, Text, rusqlite};
use midwatch_workflow::RunLogReader;
use serde::{Deserialize, Serialize};

use crate::WorkflowService;
use crate::store::{self, RunConfig, RunnerState};

#[derive(Serialize, Deserialize)]
struct Backup {
    key: IdempotencyKey,
    name: Option<String>,
    #[serde(rename = "charter")]
    config: RunConfig,
    /// The name of each conversation, with the key that opens its session.
    conversations: Vec<(String, IdempotencyKey)>,
}

impl Backup {
    fn load(db: &Connection, run: WorkflowRunId) -> rusqlite::Result<Self> {
        let sql =
            "SELECT key, name, config, (SELECT json_group_array(json_array(conversation, key))
                                               FROM workflow_sessions WHERE run = ?1)
                   FROM workflow_runs WHERE id = ?1";
        let (Text(key), name, Json(config), Json(conversations)) =
            db.prepare_cached(sql)?.query_row([Text(run)], |row| row.try_into())?;
        Ok(Self { key, name, config, conversations })
    }

    fn read_snapshot(&self) -> Result<WorkflowSnapshot> {
        let (paths, name) = (&self.config.paths, self.name.clone());
        Ok(WorkflowSnapshot {
            name,
            ..RunLogReader::open(paths)?.state().snapshot(paths, false, None)
        })
    }

    fn insert(&self, db: &Connection, snapshot: &WorkflowSnapshot) -> rusqlite::Result<()> {
        let run = store::insert_run(db, self.key, &self.config, snapshot)?;
        store::update_run(db, &RunnerState::default(), snapshot)?;
        let mut conversations = self.conversations.iter();
        conversations.try_for_each(|(name, key)| store::upsert_conversation(db, run, name, *key))
    }
}

impl WorkflowService {
    pub(super) fn build_backup_path(&self, run: WorkflowRunId) -> PathBuf {
        self.runtime.home.workflows_directory().join(run.to_string())
    }

    /// Writes the backup of `run`. The database holds the same data, so the file is not synced and
    /// a failure is only logged.
    pub(super) fn write_backup(&self, run: WorkflowRunId) {
        let (path, temp_path) =
            (self.build_backup_path(run), self.runtime.home.workflows_directory().join("draft"));
        let write = |backup: Backup| -> io::Result<()> {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(self.runtime.home.workflows_directory())?;
            fs::write(&temp_path, serde_json::to_vec(&backup)?)
                .and_then(|()| fs::rename(&temp_path, &path))
        };
        let backup = self.runtime.store.read(|db| Backup::load(db, run));
        if let Err(error) =
            backup.and_then(|backup| write(backup).context("write the run's backup"))
        {
            tracing::warn!("{run}: {error}");
        }
    }

    /// Restores the runs that have a backup but no row, and sets the timer of each open run to now.
    pub async fn restore_from_backups(&self) -> Result<RestoreOutcome> {
        let mut report = RestoreOutcome::default();
        for run in list_ids_in_directory(&self.runtime.home.workflows_directory())? {
            if self.runtime.store.read(|db| store::get_snapshot(db, run))?.is_some() {
                continue;
            }
            let path = self.build_backup_path(run);
            let read = run_blocking(move || {
                let action = format!("read {}", path.display());
                let backup: Backup =
                    serde_json::from_slice(&fs::read(path).context(&action)?).context(&action)?;
                Ok((backup.read_snapshot()?, backup))
            });
            match read.await {
                Ok((snapshot, backup)) => {
                    let insert = move |db: &_| backup.insert(db, &snapshot);
                    self.runtime.store.write(Durability::Derived, insert).await?;
                    report.restored_count += 1;
                }
                Err(error) => report.errors.push(error.message),
            }
        }
        let wake = |db: &Connection| {
            let mut open = store::list_open(db)?.into_iter();
            open.try_for_each(|run| Timer::Workflow(run).set(db, clock::now()))
        };
        self.runtime.store.write(Durability::Derived, wake).await.map(|()| report)
    }
}

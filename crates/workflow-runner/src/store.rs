//! SQL for the `workflow_runs` and `workflow_sessions` tables.

use std::collections::BTreeMap;

use midwatch_api::ops::{SessionOptions, TurnOptions};
use midwatch_api::page::PageRequest;
use midwatch_api::workflow::{WorkflowRunId, WorkflowSnapshot};
use midwatch_api::{Error, HumanDuration, IdempotencyKey, Sequence, SessionId};
use midwatch_store::rusqlite::{OptionalExtension, Result};
use midwatch_store::{Connection, Json, PageQuery, Select, Text};
use midwatch_workflow::RunPaths;
use serde::{Deserialize, Serialize};

/// The settings that are fixed when a run starts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct RunConfig {
    #[serde(rename = "place")]
    pub paths: RunPaths,
    pub session: SessionOptions,
    pub rules: TurnOptions,
    pub program_timeout: Option<HumanDuration>,
    /// The task that the run belongs to, whose limits apply to its turns.
    pub task: Option<midwatch_api::TaskId>,
}

/// The runner's persistent state, apart from the run's log.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct RunnerState {
    /// Cleared before a driver starts, so that a restarted daemon starts another driver.
    #[serde(rename = "is_at_rest")]
    pub is_idle: bool,
    /// The error that stopped the last driver.
    #[serde(rename = "fault")]
    pub driver_error: Option<Error>,
    /// The failed agent steps that wait for the user to retry them.
    #[serde(rename = "failed")]
    pub failed_steps: BTreeMap<Sequence, Error>,
    /// How many times an agent has failed each step. The count is part of the keys of the step's
    /// turns.
    #[serde(rename = "rounds")]
    pub failure_counts: BTreeMap<Sequence, u32>,
    /// The first step that counts toward the budget of agent steps.
    #[serde(rename = "budget_from")]
    pub budget_start: Sequence,
}

/// Inserts a run and returns its id, or returns the id of the existing run with `key`.
pub(super) fn insert_run(
    db: &Connection,
    key: IdempotencyKey,
    config: &RunConfig,
    snapshot: &WorkflowSnapshot,
) -> Result<WorkflowRunId> {
    let sql = "INSERT INTO workflow_runs (id, name, key, config, runner_state, snapshot)
               VALUES (?, ?, ?, ?, ?, ?)
               ON CONFLICT (key) DO UPDATE SET key = key RETURNING id";
    let values = (
        Text(snapshot.id),
        &snapshot.name,
        Text(key),
        Json(config),
        Json(RunnerState::default()),
        Json(snapshot),
    );
    db.prepare_cached(sql)?.query_row(values, |row| row.get(0).map(|Text(id)| id))
}

pub(super) fn update_run(
    db: &Connection,
    runner_state: &RunnerState,
    snapshot: &WorkflowSnapshot,
) -> Result<()> {
    let sql = "UPDATE workflow_runs SET runner_state = ?, snapshot = ?, is_open = ? WHERE id = ?";
    let values =
        (Json(runner_state), Json(snapshot), !snapshot.progress.is_complete(), Text(snapshot.id));
    db.prepare_cached(sql)?.execute(values).map(drop)
}

pub(super) fn load_run(
    db: &Connection,
    run: WorkflowRunId,
) -> Result<Option<(RunConfig, RunnerState)>> {
    let mut select =
        db.prepare_cached("SELECT config, runner_state FROM workflow_runs WHERE id = ?")?;
    let found = select.query_row([Text(run)], |row| row.try_into()).optional()?;
    Ok(found.map(|(Json(config), Json(runner_state))| (config, runner_state)))
}

pub(super) fn get_snapshot(
    db: &Connection,
    run: WorkflowRunId,
) -> Result<Option<WorkflowSnapshot>> {
    Ok(db.select_json_column("SELECT snapshot FROM workflow_runs WHERE id = ?", [Text(run)])?.pop())
}

pub(super) fn list_newest(
    db: &Connection,
    page: PageRequest<WorkflowRunId>,
) -> Result<Vec<WorkflowSnapshot>> {
    PageQuery::new("workflow_runs", "id", page)
        .select_json_column(db, "SELECT snapshot FROM workflow_runs")
}

/// Returns up to `limit` runs: the open ones if `is_open`, or else those that ended most recently.
pub fn list_by_state(db: &Connection, is_open: bool, limit: u32) -> Result<Vec<WorkflowSnapshot>> {
    let sql = "SELECT snapshot FROM workflow_runs WHERE is_open = ?
               ORDER BY snapshot ->> 'ended_at' DESC, position DESC LIMIT ?";
    db.select_json_column(sql, (is_open, limit))
}

/// Returns the two newest runs with `name`.
pub(super) fn find_by_name(db: &Connection, name: &str) -> Result<Vec<WorkflowSnapshot>> {
    db.select_json_column(
        "SELECT snapshot FROM workflow_runs WHERE name = ? ORDER BY position DESC LIMIT 2",
        [name],
    )
}

/// Returns up to five runs whose id starts with `prefix`.
pub(super) fn find_by_id_prefix(db: &Connection, prefix: &str) -> Result<Vec<WorkflowRunId>> {
    db.select_text_column(
        "SELECT id FROM workflow_runs WHERE id >= ?1 AND id < ?1 || '~' LIMIT 5",
        [prefix],
    )
}

pub(super) fn find_by_key(db: &Connection, key: IdempotencyKey) -> Result<Option<WorkflowRunId>> {
    Ok(db.select_text_column("SELECT id FROM workflow_runs WHERE key = ?", [Text(key)])?.pop())
}

pub(super) fn list_open(db: &Connection) -> Result<Vec<WorkflowRunId>> {
    db.select_text_column("SELECT id FROM workflow_runs WHERE is_open = 1", [])
}

/// Returns the session of the conversation `name` and the key that opened it, unless the session is
/// stopped.
pub(super) fn find_conversation(
    db: &Connection,
    run: WorkflowRunId,
    name: &str,
) -> Result<Option<(SessionId, IdempotencyKey)>> {
    let sql = "SELECT id, key FROM workflow_sessions JOIN sessions USING (key)
                WHERE run = ? AND conversation = ? AND status != 'stopped'";
    let found =
        db.prepare_cached(sql)?.query_row((Text(run), name), |row| row.try_into()).optional()?;
    Ok(found.map(|(Text(session), Text(key))| (session, key)))
}

pub(super) fn upsert_conversation(
    db: &Connection,
    run: WorkflowRunId,
    name: &str,
    key: IdempotencyKey,
) -> Result<()> {
    let sql = "INSERT OR REPLACE INTO workflow_sessions (run, conversation, key) VALUES (?, ?, ?)";
    db.prepare_cached(sql)?.execute((Text(run), name, Text(key))).map(drop)
}

/// Returns the sessions of the agent steps of `run`.
pub fn list_sessions(db: &Connection, run: WorkflowRunId) -> Result<Vec<SessionId>> {
    let sql = "SELECT id FROM workflow_sessions JOIN sessions USING (key) WHERE run = ?";
    db.select_text_column(sql, [Text(run)])
}

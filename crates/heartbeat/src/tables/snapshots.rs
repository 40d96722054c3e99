//! The `policy_snapshots` table: resolved policies, identified by a hash of their inputs.

use midwatch_api::SnapshotId;
use midwatch_api::heartbeat::{ListSnapshots, PolicySnapshot};
use midwatch_store::rusqlite::{OptionalExtension, Result, Row};
use midwatch_store::{Connection, Json, PageQuery, Text};

/// Inserts `snapshot`, unless a snapshot with its id is already stored.
pub(crate) fn insert_if_absent(db: &Connection, snapshot: &PolicySnapshot) -> Result<()> {
    let PolicySnapshot { id, policy, .. } = snapshot;
    if db.prepare_cached("SELECT 1 FROM policy_snapshots WHERE id = ?")?.exists([Text(id)])? {
        return Ok(());
    }
    let sql = "INSERT INTO policy_snapshots (id, agent, digest, snapshot) VALUES (?, ?, ?, ?)";
    let values = (Text(id), &policy.agent, policy.digest.as_ref().map(Text), Json(snapshot));
    db.prepare_cached(sql)?.execute(values).map(drop)
}

pub(crate) fn get(db: &Connection, id: SnapshotId) -> Result<Option<PolicySnapshot>> {
    let mut select = db.prepare_cached("SELECT snapshot FROM policy_snapshots WHERE id = ?")?;
    select.query_row([Text(id)], parse_row).optional()
}

/// Returns one page of the snapshots that match `filter`, newest first.
pub fn list(db: &Connection, filter: &ListSnapshots) -> Result<Vec<PolicySnapshot>> {
    PageQuery::new("policy_snapshots", "id", filter.page)
        .with_bound_condition("id = ?", filter.id)
        .with_bound_condition("agent = ?", filter.agent.as_ref())
        .with_bound_condition("digest = ?", filter.digest.as_ref())
        .select_rows(db, "SELECT snapshot FROM policy_snapshots", parse_row)
}

pub(super) fn remove_if_unused(db: &Connection, id: SnapshotId) -> Result<()> {
    let sql = "DELETE FROM policy_snapshots WHERE id = ?1
               AND NOT EXISTS (SELECT 1 FROM wake_events WHERE snapshot = ?1)
               AND NOT EXISTS (SELECT 1 FROM policy_revisions WHERE snapshot = ?1)";
    db.prepare_cached(sql)?.execute([Text(id)]).map(drop)
}

fn parse_row(row: &Row<'_>) -> Result<PolicySnapshot> {
    row.get(0).map(|Json(snapshot)| snapshot)
}

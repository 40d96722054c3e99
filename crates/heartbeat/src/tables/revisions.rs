//! The `policy_revisions` table: the history of each policy file.

use std::path::Path;

use midwatch_api::heartbeat::{Digest, ListRevisions, Revision};
use midwatch_api::{IdempotencyKey, RevisionId};
use midwatch_store::rusqlite::{OptionalExtension, Result, Row};
use midwatch_store::{Connection, Json, PageQuery, Text};

const SELECT: &str = "SELECT revision, body FROM policy_revisions";

/// Inserts `revision`, and returns it with `body` filled in.
pub(crate) fn add(
    db: &Connection,
    revision: Revision,
    key: Option<IdempotencyKey>,
    body: Option<&[u8]>,
) -> Result<Revision> {
    let sql = "INSERT INTO policy_revisions (id, key, path, digest, snapshot, revision, body)
               VALUES (?, ?, ?, ?, ?, ?, ?)";
    let Revision { id, source_path, digest, snapshot_id, .. } = &revision;
    let (path, digest) = (source_path.to_string_lossy(), digest.as_ref().map(Text));
    db.execute(
        sql,
        (Text(id), key.map(Text), path, digest, Text(snapshot_id), Json(&revision), body),
    )?;
    Ok(with_body(revision, body))
}

pub(crate) fn find_by_key(db: &Connection, key: IdempotencyKey) -> Result<Option<Revision>> {
    db.query_row(&format!("{SELECT} WHERE key = ?"), [Text(key)], parse_row).optional()
}

/// Returns the digest of the file at `path` after its last revision.
pub(crate) fn find_last_digest(db: &Connection, path: &Path) -> Result<Option<Digest>> {
    let sql = "SELECT digest FROM policy_revisions WHERE path = ? ORDER BY position DESC LIMIT 1";
    let last = db.query_row(sql, [path.to_string_lossy()], |row| row.get::<_, Option<_>>(0));
    Ok(last.optional()?.flatten().map(Digest))
}

/// Returns the body of the newest revision that `is_match` accepts, if there is one.
#[expect(clippy::option_option, reason = "a revision may have left no file")]
pub(crate) fn find_body(
    db: &Connection,
    path: &Path,
    is_match: impl Fn(RevisionId, Option<&Digest>) -> bool,
) -> Result<Option<Option<Vec<u8>>>> {
    let sql = "SELECT id, digest, body FROM policy_revisions WHERE path = ? ORDER BY position DESC";
    let mut select = db.prepare(sql)?;
    let mut rows = select.query([path.to_string_lossy()])?;
    while let Some(row) = rows.next()? {
        let (Text(id), digest): (_, Option<String>) = row.try_into()?;
        if is_match(id, digest.map(Digest).as_ref()) {
            return row.get(2).map(Some);
        }
    }
    Ok(None)
}

/// Returns one page of the revisions of `path` that match `filter`, newest first.
pub fn list(db: &Connection, path: &Path, filter: &ListRevisions) -> Result<Vec<Revision>> {
    PageQuery::new("policy_revisions", "id", filter.page)
        .with_bound_condition("path = ?", Some(path.display()))
        .with_bound_condition("id = ?", filter.id)
        .with_bound_condition("revision ->> 'operation' = ?", filter.operation)
        .with_bound_condition("revision ->> '$.actor.kind' = ?", filter.actor_kind)
        .select_rows(db, SELECT, parse_row)
}

fn parse_row(row: &Row<'_>) -> Result<Revision> {
    let (Json(revision), body): (_, Option<Vec<u8>>) = row.try_into()?;
    Ok(with_body(revision, body.as_deref()))
}

fn with_body(revision: Revision, body: Option<&[u8]>) -> Revision {
    Revision { body: body.map(|bytes| String::from_utf8_lossy(bytes).into_owned()), ..revision }
}

//! The outbox: the table of notifications that tool sessions have not yet received.

use midwatch_api::heartbeat::WakeSubject;
use midwatch_api::{IdempotencyKey, SessionId, TaskId, TurnNumber};
use midwatch_store::rusqlite::{OptionalExtension, Result};
use midwatch_store::{Connection, Json, Select, Text};
use serde::{Deserialize, Serialize};

/// The maximum number of notifications per prompt, which keeps the prompt within its size limit.
const BATCH_SIZE: u32 = 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Notification {
    /// A turn of a child session has ended.
    Turn { session: SessionId, turn: TurnNumber },
    /// The work on a child task has ended.
    Task(TaskId),
    /// There are unread messages on the recipient's channels.
    Messages,
    /// An unassigned task can be claimed.
    Offer,
    /// A coordinator has pending work.
    Reminder,
    /// A notification that is already rendered.
    Text(String),
}

impl Notification {
    /// Returns the child session or child task that this notification is about, if any.
    pub fn get_wake_subject(&self) -> Option<WakeSubject> {
        let (task_id, child_session_id) = match self {
            Self::Turn { session, .. } => (None, Some(*session)),
            Self::Task(task) => (Some(*task), None),
            _ => return None,
        };
        Some(WakeSubject { task_id, child_session_id, ..WakeSubject::default() })
    }
}

/// Queues `notification`, unless `recipient` is not an active tool session or an equal one is
/// queued.
pub(crate) fn enqueue_notification(
    db: &Connection,
    recipient: SessionId,
    notification: &Notification,
) -> Result<()> {
    let sql = "INSERT INTO outbox (session, notification)
               SELECT session, ?1 FROM tool_sessions
               WHERE session = ?2 AND status = 'active' AND NOT EXISTS
                   (SELECT 1 FROM outbox WHERE session = ?2
                    AND notification = ?1 AND batch IS NULL)";
    db.prepare_cached(sql)?.execute((Json(notification), Text(recipient))).map(drop)
}

/// Returns the key and the notifications of the next prompt. They stay the same until
/// [`mark_delivered`].
pub(super) fn take_batch(
    db: &Connection,
    recipient: SessionId,
) -> Result<(IdempotencyKey, Vec<Notification>)> {
    let mut pending_key =
        db.prepare_cached("SELECT batch FROM outbox WHERE session = ? AND batch NOT NULL")?;
    let pending_key = pending_key
        .query_row([Text(recipient)], |row| row.get(0).map(|Text(key)| key))
        .optional()?;
    let key = pending_key.unwrap_or_else(IdempotencyKey::random);
    if pending_key.is_none() {
        let sql = "UPDATE outbox SET batch = ? WHERE position IN
                   (SELECT position FROM outbox WHERE session = ? ORDER BY position LIMIT ?)";
        db.prepare_cached(sql)?.execute((Text(key), Text(recipient), BATCH_SIZE))?;
    }
    let sql = "SELECT notification FROM outbox WHERE session = ? AND batch = ? ORDER BY position";
    Ok((key, db.select_json_column(sql, (Text(recipient), Text(key)))?))
}

/// Returns whether a notification about finished work is queued behind the current batch.
pub(super) fn has_later_result(db: &Connection, recipient: SessionId) -> Result<bool> {
    let sql = "SELECT notification FROM outbox WHERE session = ? AND batch IS NULL";
    Ok(db
        .select_json_column::<Notification>(sql, [Text(recipient)])?
        .iter()
        .any(|notification| notification.get_wake_subject().is_some()))
}

pub(super) fn mark_delivered(db: &Connection, recipient: SessionId) -> Result<()> {
    let sql = "DELETE FROM outbox WHERE session = ? AND batch NOT NULL";
    db.prepare_cached(sql)?.execute([Text(recipient)]).map(drop)
}

pub(super) fn discard_all(db: &Connection, recipient: SessionId) -> Result<()> {
    db.prepare_cached("DELETE FROM outbox WHERE session = ?")?.execute([Text(recipient)]).map(drop)
}

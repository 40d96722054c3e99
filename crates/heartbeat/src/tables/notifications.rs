//! The `wake_notifications` table: notifications that wait for a wake.

use jiff::Timestamp;
use midwatch_api::{IdempotencyKey, SessionId, WakeId};
use midwatch_store::rusqlite::Result;
use midwatch_store::{Connection, Json, Select, Text};

use crate::WakeNotification;

/// The size limit of one wake's notifications. The last one may cross it; the rest wait for the
/// next wake.
const MAX_BATCH_BYTES: u32 = 128 * 1024;

/// Stores a pending notification for `session`, unless its key is already stored.
pub fn add(db: &Connection, session: SessionId, notification: &WakeNotification) -> Result<()> {
    let sql = "INSERT INTO wake_notifications (key, session, notification) VALUES (?, ?, ?)
               ON CONFLICT DO NOTHING";
    db.prepare_cached(sql)?
        .execute((Text(notification.key), Text(session), Json(notification)))
        .map(drop)
}

/// Whether a notification with `key` is stored, delivered or not.
pub fn is_known(db: &Connection, key: IdempotencyKey) -> Result<bool> {
    db.prepare_cached("SELECT 1 FROM wake_notifications WHERE key = ?")?.exists([Text(key)])
}

/// Returns the next batch of undelivered notifications of `session`, oldest first.
pub fn list_undelivered(db: &Connection, session: SessionId) -> Result<Vec<WakeNotification>> {
    let sql = "SELECT notification FROM (
                   SELECT notification,
                       sum(length(notification)) OVER (ORDER BY position)
                           - length(notification) AS ahead
                   FROM wake_notifications WHERE session = ? AND delivered_at IS NULL)
               WHERE ahead < ? ORDER BY ahead";
    db.select_json_column(sql, (Text(session), MAX_BATCH_BYTES))
}

/// Assigns the notification with `key` to the wake that will deliver it.
pub fn assign_to_wake(db: &Connection, key: IdempotencyKey, wake: WakeId) -> Result<()> {
    db.execute("UPDATE wake_notifications SET wake = ? WHERE key = ?", (Text(wake), Text(key)))
        .map(drop)
}

/// Marks all notifications that are assigned to `wake` as delivered.
pub fn mark_delivered_by_wake(db: &Connection, wake: WakeId, at: Timestamp) -> Result<()> {
    let sql =
        "UPDATE wake_notifications INDEXED BY wake_notifications_undelivered SET delivered_at = ?
               WHERE wake = ? AND delivered_at IS NULL";
    db.prepare_cached(sql)?.execute((at.as_millisecond(), Text(wake))).map(drop)
}

/// Marks the notification with `key` as delivered.
pub fn mark_delivered(db: &Connection, key: IdempotencyKey, at: Timestamp) -> Result<()> {
    let sql = "UPDATE wake_notifications SET delivered_at = ? WHERE key = ?";
    db.execute(sql, (at.as_millisecond(), Text(key))).map(drop)
}

pub(super) fn delete_expired(db: &Connection, cutoff: Timestamp) -> Result<()> {
    let mut delete = db.prepare_cached("DELETE FROM wake_notifications WHERE delivered_at < ?")?;
    delete.execute([cutoff.as_millisecond()]).map(drop)
}

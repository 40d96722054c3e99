//! The `wake_alert_state` table: the fingerprint of each topic's last alert, for deduplication.

use midwatch_store::Connection;
use midwatch_store::rusqlite::{OptionalExtension, Result};

/// Returns the fingerprint of the last alert on `topic`.
pub fn get(db: &Connection, topic: &str) -> Result<Option<String>> {
    let mut select =
        db.prepare_cached("SELECT fingerprint FROM wake_alert_state WHERE topic = ?")?;
    select.query_row([topic], |row| row.get(0)).optional()
}

/// Stores the fingerprint of the latest alert on `topic`.
pub fn set(db: &Connection, topic: &str, fingerprint: &str) -> Result<()> {
    db.execute(
        "REPLACE INTO wake_alert_state (topic, fingerprint) VALUES (?, ?)",
        [topic, fingerprint],
    )
    .map(drop)
}

/// Deletes the fingerprint of `topic`, so that its next alert is raised.
pub fn clear(db: &Connection, topic: &str) -> Result<()> {
    db.execute("DELETE FROM wake_alert_state WHERE topic = ?", [topic]).map(drop)
}

//! The tables of channels, of their messages, and of each session's read position.

use midwatch_api::channel::{ChannelId, ChannelMessage};
use midwatch_api::task::TaskRunId;
use midwatch_api::{Code, IdempotencyKey, SessionId};
use midwatch_store::rusqlite::{OptionalExtension, Result};
use midwatch_store::{Abort, Connection, Json, Select, Text};

/// The maximum number of messages that [`take_messages`] returns.
pub(crate) const BATCH_SIZE: usize = 10;
/// The maximum number of messages per channel. It stops two agents that reply to each other
/// forever.
const MAX_MESSAGES: u32 = 1000;

/// An SQL condition: the message is addressed to the session `?1`.
const IS_FOR: &str = "sender IS NOT ?1 AND coalesce(recipient, ?1) = ?1";

pub(crate) fn insert_channel(db: &Connection, run: TaskRunId) -> Result<()> {
    db.prepare_cached("INSERT INTO channels (id) VALUES (?)")?
        .execute([Text(ChannelId(run))])
        .map(drop)
}

pub(crate) fn find_by_run(db: &Connection, run: TaskRunId) -> Result<Option<ChannelId>> {
    let mut select = db.prepare_cached("SELECT 1 FROM channels WHERE id = ?")?;
    Ok(select.exists([Text(ChannelId(run))])?.then_some(ChannelId(run)))
}

pub(super) fn append_message(
    db: &Connection,
    key: IdempotencyKey,
    message: &ChannelMessage,
) -> Result<(), Abort> {
    let ChannelMessage { channel, from, to, .. } = message;
    let sql = "UPDATE channels SET length = length + 1 WHERE id = ? RETURNING length";
    match db
        .prepare_cached(sql)?
        .query_row([Text(channel)], |row| row.get::<_, u32>(0))
        .optional()?
    {
        None => {
            return Err(Code::UnknownId
                .with_message(format!("there is no channel {channel}"))
                .into());
        }
        Some(length) if length > MAX_MESSAGES => {
            let message = format!("{channel} has its limit of {MAX_MESSAGES} messages");
            return Err(Code::QueueFull.with_message(message).into());
        }
        Some(_) => {}
    }
    let sql =
        "INSERT INTO messages (key, channel, sender, recipient, message) VALUES (?, ?, ?, ?, ?)
               ON CONFLICT (key) DO NOTHING";
    db.prepare_cached(sql)?.execute((
        Text(key),
        Text(channel),
        from.map(Text),
        to.map(Text),
        Json(message),
    ))?;
    Ok(())
}

pub(super) fn find_message_by_key(
    db: &Connection,
    key: IdempotencyKey,
) -> Result<Option<ChannelMessage>> {
    Ok(db.select_json_column("SELECT message FROM messages WHERE key = ?", [Text(key)])?.pop())
}

/// Returns the last `limit` messages on `channels`, oldest first.
pub(crate) fn list_latest_messages(
    db: &Connection,
    channels: &[ChannelId],
    limit: u32,
) -> Result<Vec<ChannelMessage>> {
    let sql = "SELECT message FROM messages WHERE channel IN (SELECT value FROM json_each(?))
               ORDER BY position DESC LIMIT ?";
    Ok(db.select_json_column(sql, (Json(channels), limit))?.into_iter().rev().collect())
}

/// Returns whether [`take_messages`] would return a message.
pub(super) fn has_messages(
    db: &Connection,
    reader: SessionId,
    channels: &[ChannelId],
    key: IdempotencyKey,
) -> Result<bool> {
    Ok(!list_taken(db, reader, key)?.is_empty() || !list_unread(db, reader, channels)?.is_empty())
}

/// Marks the oldest unread messages of `reader` as read, and returns them. Idempotent per `key`.
pub(crate) fn take_messages(
    db: &Connection,
    reader: SessionId,
    channels: &[ChannelId],
    key: IdempotencyKey,
) -> Result<Vec<ChannelMessage>> {
    let already_taken = list_taken(db, reader, key)?;
    if !already_taken.is_empty() {
        return Ok(already_taken);
    }
    for (position, channel) in list_unread(db, reader, channels)? {
        let mut insert = db.prepare_cached("INSERT INTO message_reads VALUES (?, ?, ?, ?)")?;
        insert.execute((Text(reader), channel, position, Text(key)))?;
    }
    list_taken(db, reader, key)
}

/// Returns the position and the channel of each message in the next unread batch.
fn list_unread(
    db: &Connection,
    reader: SessionId,
    channels: &[ChannelId],
) -> Result<Vec<(i64, String)>> {
    let sql = format!(
        "SELECT position, channel FROM json_each(?2) CROSS JOIN messages ON channel = value
         WHERE {IS_FOR} AND position >
             (SELECT coalesce(max(position), 0) FROM message_reads
              WHERE session = ?1 AND channel = value)
         ORDER BY position LIMIT {BATCH_SIZE}"
    );
    let mut select = db.prepare_cached(&sql)?;
    select.query_map((Text(reader), Json(channels)), |row| row.try_into())?.collect()
}

fn list_taken(
    db: &Connection,
    reader: SessionId,
    key: IdempotencyKey,
) -> Result<Vec<ChannelMessage>> {
    let sql = "SELECT message FROM message_reads INDEXED BY message_reads_by_key
         JOIN messages USING (position)
               WHERE message_reads.key = ? AND session = ? ORDER BY position";
    db.select_json_column(sql, (Text(key), Text(reader)))
}

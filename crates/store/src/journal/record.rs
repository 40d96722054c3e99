//! The lines of the journal.

use std::io;

use midwatch_journal::Reader;
use rusqlite::types::{Value as SqlValue, ValueRef};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

/// The first format of the database that has a journal.
pub(super) const FIRST_FORMAT: u32 = 2;

/// The first line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Header {
    /// The format of the database whose rows follow.
    pub format: u32,
    pub database_id: i64,
}

/// Any other line, stored as `[CRC-32 of BODY, BODY]`, where `BODY` is `[seq, entry]`.
#[derive(Debug)]
pub(super) struct Record {
    /// The sequence number of the transaction. A snapshot has that of the last one that it includes.
    pub seq: i64,
    pub entry: JournalEntry,
}

/// The content of a [`Record`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum JournalEntry {
    /// A row was inserted or updated. `row` has its values by column name.
    Put { table: String, row: Map<String, Value> },
    /// A row was deleted. `key` is its primary key, as a JSON array.
    Delete { table: String, key: String },
    /// Ends a transaction of `row_count` entries.
    Commit { row_count: usize },
    /// The database has synced the transaction, so one that lacks it has lost data.
    Synced,
}

impl JournalEntry {
    /// Whether the journal is complete up to this entry's transaction if it ends here.
    pub fn ends_transaction(&self) -> bool {
        matches!(self, Self::Commit { .. } | Self::Synced)
    }

    /// Whether it is a row with a NUL byte in a JSON object. A zeroed overflow page causes that, and
    /// SQLite does not detect it.
    pub fn has_corrupt_json(&self) -> bool {
        let is_garbled = |text: &str| text.starts_with("{\"") && text.contains('\0');
        matches!(self, Self::Put { row, .. } if row.values().filter_map(Value::as_str).any(is_garbled))
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let body = to_raw_value(&(self.seq, &self.entry)).map_err(ser::Error::custom)?;
        (crc32fast::hash(body.get().as_bytes()), body).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (checksum, body) = <(u32, Box<RawValue>)>::deserialize(deserializer)?;
        if checksum != crc32fast::hash(body.get().as_bytes()) {
            return Err(de::Error::custom("checksum mismatch"));
        }
        let (seq, entry) = serde_json::from_str(body.get()).map_err(de::Error::custom)?;
        Ok(Self { seq, entry })
    }
}

/// Iterates over the remaining lines. A line that is not a valid record yields `None`.
pub(super) fn read_records(mut reader: Reader) -> impl Iterator<Item = io::Result<Option<Record>>> {
    let parse = |line: &[u8]| serde_json::from_slice(line).ok();
    std::iter::from_fn(move || reader.next_line().map(|line| line.map(parse)).transpose())
}

/// Converts a column's value without loss. Returns `None` for text that is not UTF-8.
pub(super) fn encode_value(value: ValueRef<'_>) -> Option<Value> {
    Some(match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(integer) => integer.into(),
        // A JSON number cannot be infinite, and is not always parsed to the same bits.
        ValueRef::Real(real) => json!({ "real": real.to_string() }),
        ValueRef::Text(bytes) => str::from_utf8(bytes).ok()?.into(),
        ValueRef::Blob(bytes) => bytes.into(),
    })
}

/// The inverse of [`encode_value`].
pub(super) fn decode_value(value: Value) -> Option<SqlValue> {
    Some(match value {
        Value::Null => SqlValue::Null,
        Value::Number(number) => SqlValue::Integer(number.as_i64()?),
        Value::Object(object) => SqlValue::Real(object.get("real")?.as_str()?.parse().ok()?),
        Value::String(text) => SqlValue::Text(text),
        Value::Array(_) => SqlValue::Blob(serde_json::from_value(value).ok()?),
        Value::Bool(_) => return None,
    })
}

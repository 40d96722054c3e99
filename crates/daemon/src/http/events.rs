//! Serves a streaming operation as server-sent events, for clients such as `EventSource`.

use axum::http::HeaderMap;
use midwatch_api::event::RecordHeader;
use serde_json::{Map, Value};

/// Converts `query` to a JSON request. `Last-Event-ID` becomes `after`, so a client that reconnects
/// resumes after its last event.
pub(super) fn build_request(query: Vec<(String, String)>, headers: &HeaderMap) -> Vec<u8> {
    let last_event_id = headers.get("last-event-id").and_then(|id| id.to_str().ok());
    let pairs =
        query.into_iter().chain(last_event_id.map(|id| ("after".to_owned(), id.to_owned())));
    let parse_value = |text: String| match serde_json::from_str(&text) {
        Ok(scalar @ (Value::Bool(_) | Value::Number(_))) => scalar,
        _ => Value::String(text),
    };
    let fields: Map<_, _> = pairs.map(|(name, text)| (name, parse_value(text))).collect();
    Value::Object(fields).to_string().into_bytes()
}

/// Encodes each of the complete `lines` as an event, with the line's `seq`, if any, as its id.
pub(super) fn encode_events(lines: &[u8]) -> Vec<u8> {
    let mut events = Vec::new();
    for line in lines.split_inclusive(|&byte| byte == b'\n') {
        if let Ok(RecordHeader { seq }) = serde_json::from_slice(line) {
            events.extend(format!("id: {seq}\n").bytes());
        }
        events.extend([b"data: ", line, b"\n"].concat());
    }
    events
}

//! ACP framing: JSON-RPC with one message per line. The payload types come from the official
//! [`schema`].
//!
//! The official SDK is not used because its queues are unbounded, so a worker's memory use would be
//! too.

pub use agent_client_protocol_schema::{ProtocolVersion, v1 as schema};
use schema::{Error, RequestId, StopReason, Usage};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

/// A message from the peer, with its payload not yet decoded.
#[derive(Debug)]
pub enum Message {
    /// A call that expects a response with the same `id`.
    Request { id: RequestId, method: String, params: Payload },
    /// A call that expects no response.
    Notification { method: String, params: Payload },
    /// The result of the request with this `id`.
    Response { id: RequestId, result: Result<Payload, Error> },
}

/// The result of `session/prompt`. Agents report a turn's token counts in `usage`, a field that
/// the schema's `PromptResponse` does not have.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PromptResponse {
    /// Why the agent ended the turn.
    pub stop_reason: StopReason,
    /// The turn's token counts. `None` if they are absent or malformed.
    #[serde(default, deserialize_with = "ignore_invalid", skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

/// Malformed token counts must not fail a turn that has finished.
fn ignore_invalid<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Usage>, D::Error> {
    Ok(Usage::deserialize(serde_json::Value::deserialize(input)?).ok())
}

/// The parameters or the result of a message. An absent or `null` payload decodes as an empty
/// object.
#[derive(Debug)]
pub struct Payload(Option<Box<RawValue>>);

impl Payload {
    /// Deserializes the payload as `T`.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_str(self.0.as_deref().map_or("{}", RawValue::get))
    }
}

#[derive(Deserialize)]
struct RawMessage {
    #[serde(rename = "jsonrpc")]
    _version: serde::de::IgnoredAny,
    /// A message with `"id": null` is a request, not a notification.
    #[serde(default, deserialize_with = "deserialize_present_id")]
    id: Option<RequestId>,
    method: Option<String>,
    params: Option<Box<RawValue>>,
    result: Option<Box<RawValue>>,
    error: Option<Box<RawValue>>,
}

fn deserialize_present_id<'de, D: Deserializer<'de>>(id: D) -> Result<Option<RequestId>, D::Error> {
    RequestId::deserialize(id).map(Some)
}

/// Decodes a JSON-RPC error. A malformed one becomes an internal error, so that the request still
/// completes.
fn decode_error(raw: &RawValue) -> Error {
    serde_json::from_str(raw.get()).unwrap_or_else(|_| Error::internal_error().data(raw.get()))
}

impl Message {
    /// Parses one line. Returns `None` if `line` is not JSON-RPC.
    pub fn parse(line: &str) -> Option<Self> {
        let RawMessage { id, method, params, result, error, .. } =
            serde_json::from_str(line).ok()?;
        let params = Payload(params);
        Some(match (id, method) {
            (Some(id), Some(method)) => Self::Request { id, method, params },
            (None, Some(method)) => Self::Notification { method, params },
            (id, None) => Self::Response {
                id: id.unwrap_or(RequestId::Null),
                result: error.map_or(Ok(Payload(result)), |error| Err(decode_error(&error))),
            },
        })
    }
}

/// Encodes a request as one newline-terminated line.
pub fn encode_request(id: RequestId, method: &str, params: &impl Serialize) -> Vec<u8> {
    encode_line(schema::Request { id, method: method.into(), params: Some(params) })
}

/// Encodes a notification as one newline-terminated line.
pub fn encode_notification(method: &str, params: &impl Serialize) -> Vec<u8> {
    encode_line(schema::Notification { method: method.into(), params: Some(params) })
}

/// Encodes the response to request `id` as one newline-terminated line.
pub fn encode_response<T: Serialize>(id: RequestId, result: Result<T, Error>) -> Vec<u8> {
    use agent_client_protocol_schema::rpc::Response;
    encode_line(match result {
        Ok(result) => Response::Result { id, result },
        Err(error) => Response::Error { id, error },
    })
}

fn encode_line(message: impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(&schema::JsonRpcMessage::wrap(message))
        .expect("ACP messages serialize, because all their paths are valid UTF-8");
    line.push(b'\n');
    line
}

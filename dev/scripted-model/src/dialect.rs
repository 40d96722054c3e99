//! The four model APIs. Only one agent uses each, so a dialect also defines that agent's tool
//! calls.

mod anthropic;
mod chat;
mod gemini;
mod responses;

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::{Conversation, ProviderError};

const LIMIT_MESSAGE: &str = "The scripted usage limit was reached";

pub(crate) trait Dialect {
    fn parse_request(&self, path: &str, request: &Value) -> Conversation;

    fn encode_text(&self, id: &str, text: &str) -> Events;

    fn encode_tool_call(&self, id: &str, call: &ToolCall) -> Events;

    fn build_write_call(&self, path: &Path, content: &str) -> ToolCall;

    fn build_run_call(&self, command: &str) -> ToolCall;

    fn build_escalated_run_call(&self, command: &str) -> ToolCall {
        self.build_run_call(command)
    }

    fn encode_error(&self, status: StatusCode, message: &str) -> Value {
        json!({"error": {"code": status.as_u16(), "message": message}})
    }

    fn encode_provider_error(&self, error: ProviderError) -> Response;

    fn encode_safety_block(&self, id: &str) -> Events;

    /// Returns the headers and body that mark a 429 as an exhausted subscription.
    fn encode_usage_limit(&self, resets_in: Duration) -> Response;
}

pub(crate) fn find_by_path(path: &str) -> Option<&'static dyn Dialect> {
    match path {
        "/v1/messages" => Some(&anthropic::Anthropic),
        "/v1/responses" => Some(&responses::Responses),
        "/v1/chat/completions" => Some(&chat::Chat),
        _ => gemini::parse_model_name(path).and(Some(&gemini::Gemini)),
    }
}

/// A streamed reply. A stalled stream sends `content` and omits `ending`.
pub(crate) struct Events {
    pub content: Vec<Value>,
    pub ending: Vec<Value>,
}

pub(crate) struct ToolCall {
    name: String,
    arguments: Value,
}

impl ToolCall {
    /// Creates a call of the tool `name`.
    pub fn new(name: &str, arguments: Value) -> Self {
        Self { name: name.into(), arguments }
    }
}

/// Returns a response with `status` and `body`, which asks the agent to retry without a delay.
fn build_error_response(status: u16, body: Value) -> Response {
    let status = StatusCode::from_u16(status).expect("the status has three digits");
    (status, [("retry-after-ms", "1")], Json(body)).into_response()
}

/// Returns the response of both of OpenAI's APIs for `error`.
fn encode_openai_error(error: ProviderError) -> Response {
    let (status, code, message) = match error {
        ProviderError::Overloaded => (503, "server_is_overloaded", "The server is overloaded"),
        ProviderError::CreditSpent => (
            429,
            "insufficient_quota",
            "You exceeded your current quota, please check your plan and billing details.",
        ),
        ProviderError::LoginRejected => (401, "invalid_api_key", "Incorrect API key provided."),
        ProviderError::ContextFull => {
            (400, "context_length_exceeded", "Your input exceeds the context window of this model.")
        }
    };
    build_error_response(status, json!({"error": {"type": code, "code": code, "message": message}}))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns the text of `content`, which is a string or a list of parts.
fn extract_text(content: &Value) -> String {
    match content.as_str() {
        Some(text) => text.into(),
        None => {
            items(content).filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
        }
    }
}

fn unix_seconds_after(delay: Duration) -> u64 {
    (SystemTime::now() + delay).duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

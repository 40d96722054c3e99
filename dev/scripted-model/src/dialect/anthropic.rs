//! The Anthropic Messages API, which Claude uses.

use std::path::Path;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{Dialect, Events, LIMIT_MESSAGE, ToolCall, extract_text, items, unix_seconds_after};
use crate::{Conversation, Model, ProviderError};

pub(super) struct Anthropic;

impl Dialect for Anthropic {
    fn parse_request(&self, _path: &str, request: &Value) -> Conversation {
        let mut conversation = Conversation {
            model: extract_text(&request["model"]),
            tools: items(&request["tools"]).map(|tool| extract_text(&tool["name"])).collect(),
            ..Conversation::default()
        };
        for message in items(&request["messages"]) {
            let content = &message["content"];
            for result in items(content).filter(|block| block["type"] == "tool_result") {
                conversation.push_tool_result(extract_text(&result["content"]));
            }
            match message["role"].as_str() {
                Some("user") => conversation.push_user(extract_text(content)),
                Some("assistant") => conversation.push_text(&extract_text(content)),
                _ => {}
            }
        }
        conversation
    }

    fn encode_text(&self, id: &str, text: &str) -> Events {
        let block = json!({"type": "text", "text": ""});
        build_message_events(id, &block, &json!({"type": "text_delta", "text": text}), "end_turn")
    }

    fn encode_tool_call(&self, id: &str, call: &ToolCall) -> Events {
        let block = json!({"type": "tool_use", "id": id, "name": call.name, "input": {}});
        let delta = json!({"type": "input_json_delta", "partial_json": call.arguments.to_string()});
        build_message_events(id, &block, &delta, "tool_use")
    }

    fn build_write_call(&self, path: &Path, content: &str) -> ToolCall {
        ToolCall::new("Write", json!({"file_path": path, "content": content}))
    }

    fn build_run_call(&self, command: &str) -> ToolCall {
        ToolCall::new("Bash", json!({"command": command}))
    }

    fn encode_error(&self, status: StatusCode, message: &str) -> Value {
        let kind = match status {
            StatusCode::BAD_REQUEST => "invalid_request_error",
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ => "api_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": message}})
    }

    fn encode_provider_error(&self, error: ProviderError) -> Response {
        let (status, kind, message) = match error {
            ProviderError::Overloaded => (529, "overloaded_error", "Overloaded"),
            ProviderError::CreditSpent => {
                (400, "invalid_request_error", "Your credit balance is too low to access the API.")
            }
            ProviderError::LoginRejected => {
                (401, "authentication_error", "OAuth token has expired.")
            }
            ProviderError::ContextFull => {
                (400, "invalid_request_error", "prompt is too long: 214000 tokens > 200000 maximum")
            }
        };
        let body = json!({"type": "error", "error": {"type": kind, "message": message}});
        super::build_error_response(status, body)
    }

    fn encode_safety_block(&self, id: &str) -> Events {
        let block = json!({"type": "text", "text": ""});
        build_message_events(id, &block, &json!({"type": "text_delta", "text": ""}), "refusal")
    }

    fn encode_usage_limit(&self, resets_in: Duration) -> Response {
        let headers = [
            ("retry-after", resets_in.as_secs().to_string()),
            ("anthropic-ratelimit-unified-status", "rejected".into()),
            ("anthropic-ratelimit-unified-representative-claim", "five_hour".into()),
            ("anthropic-ratelimit-unified-reset", unix_seconds_after(resets_in).to_string()),
        ];
        (headers, Json(self.encode_error(StatusCode::TOO_MANY_REQUESTS, LIMIT_MESSAGE)))
            .into_response()
    }
}

fn build_message_events(id: &str, block: &Value, delta: &Value, stop_reason: &str) -> Events {
    let start = json!({
        "id": id,
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": [],
        "usage": {"input_tokens": Model::INPUT_TOKENS, "output_tokens": 0},
    });
    Events {
        content: vec![
            json!({"type": "message_start", "message": start}),
            json!({"type": "content_block_start", "index": 0, "content_block": block}),
            json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        ],
        ending: vec![
            json!({"type": "content_block_stop", "index": 0}),
            json!({
                "type": "message_delta",
                "delta": {"stop_reason": stop_reason},
                "usage": {"output_tokens": Model::OUTPUT_TOKENS},
            }),
            json!({"type": "message_stop"}),
        ],
    }
}

//! The OpenAI Chat Completions API, which OpenCode uses.

use std::path::Path;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{Dialect, Events, LIMIT_MESSAGE, ToolCall, extract_text, items};
use crate::{Conversation, Model, ProviderError};

pub(super) struct Chat;

impl Dialect for Chat {
    fn parse_request(&self, _path: &str, request: &Value) -> Conversation {
        let mut conversation = Conversation {
            model: extract_text(&request["model"]),
            tools: items(&request["tools"])
                .map(|tool| extract_text(&tool["function"]["name"]))
                .collect(),
            ..Conversation::default()
        };
        for message in items(&request["messages"]) {
            let content = extract_text(&message["content"]);
            match message["role"].as_str() {
                Some("user") => conversation.push_user(content),
                Some("assistant" | "system") => conversation.push_text(&content),
                Some("tool") => conversation.push_tool_result(content),
                _ => {}
            }
        }
        conversation
    }

    fn encode_text(&self, id: &str, text: &str) -> Events {
        build_completion_events(id, &json!({"content": text}), "stop")
    }

    fn encode_tool_call(&self, id: &str, call: &ToolCall) -> Events {
        let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
        let call = json!({"index": 0, "id": id, "type": "function", "function": function});
        build_completion_events(id, &json!({"tool_calls": [call]}), "tool_calls")
    }

    fn build_write_call(&self, path: &Path, content: &str) -> ToolCall {
        ToolCall::new("write", json!({"filePath": path, "content": content}))
    }

    fn build_run_call(&self, command: &str) -> ToolCall {
        ToolCall::new("bash", json!({"command": command, "description": "Run a command"}))
    }

    fn encode_provider_error(&self, error: ProviderError) -> Response {
        super::encode_openai_error(error)
    }

    fn encode_safety_block(&self, id: &str) -> Events {
        build_completion_events(id, &json!({"role": "assistant"}), "content_filter")
    }

    fn encode_usage_limit(&self, resets_in: Duration) -> Response {
        let body = self.encode_error(StatusCode::TOO_MANY_REQUESTS, LIMIT_MESSAGE);
        ([("retry-after", resets_in.as_secs())], Json(body)).into_response()
    }
}

fn build_completion_events(id: &str, delta: &Value, finish_reason: &str) -> Events {
    let finish = json!({"index": 0, "delta": {}, "finish_reason": finish_reason});
    let usage = json!({
        "prompt_tokens": Model::INPUT_TOKENS,
        "completion_tokens": Model::OUTPUT_TOKENS,
        "total_tokens": Model::INPUT_TOKENS + Model::OUTPUT_TOKENS,
    });
    Events {
        content: vec![json!({"id": id, "choices": [{"index": 0, "delta": delta}]})],
        ending: vec![json!({"id": id, "choices": [finish], "usage": usage})],
    }
}

//! The Gemini API, which Gemini CLI uses.

use std::path::Path;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{Dialect, Events, LIMIT_MESSAGE, ToolCall, extract_text, items};
use crate::{Conversation, Model, ProviderError};

pub(super) struct Gemini;

pub(super) fn parse_model_name(path: &str) -> Option<&str> {
    path.strip_circumfix("/v1beta/models/", ":streamGenerateContent")
}

impl Dialect for Gemini {
    fn parse_request(&self, path: &str, request: &Value) -> Conversation {
        let tools = items(&request["tools"]).flat_map(|set| items(&set["functionDeclarations"]));
        let mut conversation = Conversation {
            model: parse_model_name(path).unwrap_or_default().into(),
            tools: tools.map(|tool| extract_text(&tool["name"])).collect(),
            ..Conversation::default()
        };
        for message in items(&request["contents"]) {
            let parts = &message["parts"];
            for result in items(parts).filter_map(|part| part["functionResponse"].get("response")) {
                conversation.push_tool_result(extract_text(
                    result.get("error").unwrap_or(&result["output"]),
                ));
            }
            if message["role"] == "user" {
                conversation.push_user(extract_text(parts));
            } else {
                conversation.push_text(&extract_text(parts));
            }
        }
        conversation
    }

    fn encode_text(&self, _id: &str, text: &str) -> Events {
        build_candidate_events(&json!({"text": text}))
    }

    fn encode_tool_call(&self, id: &str, call: &ToolCall) -> Events {
        build_candidate_events(
            &json!({"functionCall": {"id": id, "name": call.name, "args": call.arguments}}),
        )
    }

    fn build_write_call(&self, path: &Path, content: &str) -> ToolCall {
        ToolCall::new("write_file", json!({"file_path": path, "content": content}))
    }

    fn build_run_call(&self, command: &str) -> ToolCall {
        ToolCall::new("run_shell_command", json!({"command": command}))
    }

    fn encode_provider_error(&self, error: ProviderError) -> Response {
        let (status, message) = match error {
            ProviderError::Overloaded => (503, "The model is overloaded. Please try again later."),
            ProviderError::CreditSpent => (403, "This API method requires billing to be enabled."),
            ProviderError::LoginRejected => (400, "API key expired. Please renew the API key."),
            ProviderError::ContextFull => (
                400,
                "The input token count (1200000) exceeds the maximum number of tokens allowed.",
            ),
        };
        super::build_error_response(status, json!({"error": {"code": status, "message": message}}))
    }

    fn encode_safety_block(&self, _id: &str) -> Events {
        let ending = vec![json!({"candidates": [{"finishReason": "SAFETY"}]})];
        Events { content: Vec::new(), ending }
    }

    /// A daily quota, which comes with no reset time.
    fn encode_usage_limit(&self, _resets_in: Duration) -> Response {
        let mut body = self.encode_error(StatusCode::TOO_MANY_REQUESTS, LIMIT_MESSAGE);
        body["error"]["details"] = json!([{
            "@type": "type.googleapis.com/google.rpc.QuotaFailure",
            "violations": [{"quotaId": "RequestsPerDay"}],
        }]);
        Json(body).into_response()
    }
}

fn build_candidate_events(part: &Value) -> Events {
    let usage = json!({
        "promptTokenCount": Model::INPUT_TOKENS,
        "candidatesTokenCount": Model::OUTPUT_TOKENS,
        "totalTokenCount": Model::INPUT_TOKENS + Model::OUTPUT_TOKENS,
    });
    Events {
        content: vec![json!({"candidates": [{"content": {"role": "model", "parts": [part]}}]})],
        ending: vec![json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage})],
    }
}

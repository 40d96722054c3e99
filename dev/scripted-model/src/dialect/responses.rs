//! The OpenAI Responses API, which Codex uses.

use std::path::Path;
use std::time::Duration;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{Dialect, Events, LIMIT_MESSAGE, ToolCall, extract_text, items, unix_seconds_after};
use crate::{Conversation, Model, ProviderError};

pub(super) struct Responses;

impl Dialect for Responses {
    fn parse_request(&self, _path: &str, request: &Value) -> Conversation {
        let mut conversation = Conversation {
            model: extract_text(&request["model"]),
            tools: items(&request["tools"]).flat_map(list_tool_names).collect(),
            ..Conversation::default()
        };
        for item in items(&request["input"]) {
            match (item["type"].as_str(), item["role"].as_str()) {
                (Some("function_call_output"), _) => {
                    conversation.push_tool_result(extract_text(&item["output"]));
                }
                (_, Some("user")) => conversation.push_user(extract_text(&item["content"])),
                (_, Some("assistant")) => conversation.push_text(&extract_text(&item["content"])),
                _ => {}
            }
        }
        conversation
    }

    fn encode_text(&self, id: &str, text: &str) -> Events {
        let mut item = json!({"type": "message", "id": id, "role": "assistant", "content": []});
        let content = vec![
            json!({"type": "response.output_item.added", "item": item}),
            json!({"type": "response.output_text.delta", "delta": text}),
        ];
        item["content"] = json!([{"type": "output_text", "text": text}]);
        Events { content, ending: build_final_events(id, &item) }
    }

    fn encode_tool_call(&self, id: &str, call: &ToolCall) -> Events {
        let (namespace, name) = call.name.split_once('.').unzip();
        let item = json!({
            "type": "function_call",
            "call_id": id,
            "namespace": namespace,
            "name": name.unwrap_or(&call.name),
            "arguments": call.arguments.to_string(),
        });
        Events { content: Vec::new(), ending: build_final_events(id, &item) }
    }

    /// Codex treats `apply_patch` as an edit, whether or not it offers the model an edit tool.
    fn build_write_call(&self, path: &Path, content: &str) -> ToolCall {
        let path = path.display();
        let lines: String = content.lines().flat_map(|line| ["+", line, "\n"]).collect();
        let edit = format!("*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch");
        self.build_run_call(&format!("apply_patch <<'EOF'\n{edit}\nEOF"))
    }

    fn build_run_call(&self, command: &str) -> ToolCall {
        ToolCall::new("exec_command", json!({"cmd": command}))
    }

    fn build_escalated_run_call(&self, command: &str) -> ToolCall {
        let mut call = self.build_run_call(command);
        call.arguments["sandbox_permissions"] = "require_escalated".into();
        call.arguments["justification"] = "The script says so".into();
        call
    }

    fn encode_provider_error(&self, error: ProviderError) -> Response {
        super::encode_openai_error(error)
    }

    fn encode_safety_block(&self, id: &str) -> Events {
        let response = json!({"id": id, "incomplete_details": {"reason": "content_filter"}});
        let ending = vec![json!({"type": "response.incomplete", "response": response})];
        Events { content: Vec::new(), ending }
    }

    fn encode_usage_limit(&self, resets_in: Duration) -> Response {
        let resets_at = unix_seconds_after(resets_in);
        let headers = [
            ("x-codex-primary-used-percent", 100),
            ("x-codex-primary-window-minutes", 300),
            ("x-codex-primary-reset-at", resets_at),
        ];
        let error = json!({
            "type": "usage_limit_reached",
            "message": LIMIT_MESSAGE,
            "resets_at": resets_at,
        });
        (headers, Json(json!({"error": error}))).into_response()
    }
}

/// A call must repeat its tool's namespace, so a namespaced tool is listed as `namespace.name`.
fn list_tool_names(tool: &Value) -> Vec<String> {
    let name = extract_text(tool.get("name").unwrap_or(&tool["type"]));
    match tool.get("tools") {
        Some(tools) => {
            items(tools).map(|tool| format!("{name}.{}", extract_text(&tool["name"]))).collect()
        }
        None => vec![name],
    }
}

fn build_final_events(id: &str, item: &Value) -> Vec<Value> {
    let usage = json!({
        "input_tokens": Model::INPUT_TOKENS,
        "output_tokens": Model::OUTPUT_TOKENS,
        "total_tokens": Model::INPUT_TOKENS + Model::OUTPUT_TOKENS,
    });
    vec![
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": id, "usage": usage}}),
    ]
}

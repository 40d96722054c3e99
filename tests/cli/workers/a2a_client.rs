//! A minimal A2A client.

use midwatch_api::IdempotencyKey;
use midwatch_testkit::{HttpRequest, HttpResponse, TestEnv};
use serde_json::{Value, json};

use super::backend_env::expect_string;

/// An A2A client for a worker or for the daemon's control API.
#[derive(Clone)]
pub struct A2aClient {
    pub id: String,
    pub url: String,
    pub token: String,
}

/// Returns the `SendMessage` parameters for one `part`, optionally addressed to an existing `task`.
pub fn build_message(part: &Value, task: Option<&Value>) -> Value {
    json!({ "message": { "messageId": IdempotencyKey::random(), "role": "ROLE_USER", "parts": [part], "taskId": task } })
}

pub fn build_prompt(text: &str) -> Value {
    build_message(&json!({ "text": text }), None)
}

impl A2aClient {
    /// Creates a client from the reply to `worker create`.
    pub fn from_create_reply(created: &Value) -> Self {
        let worker = &created["worker"];
        Self {
            id: expect_string(&worker["worker_id"]),
            url: expect_string(&worker["a2a_url"]),
            token: expect_string(&created["token"]),
        }
    }

    pub fn for_controller(env: &TestEnv) -> Self {
        let (url, token) = crate::daemon::listener::start_listener(env);
        Self { id: String::new(), url, token }
    }

    pub fn build_request(&self) -> HttpRequest {
        HttpRequest::new(&format!("{}/a2a", self.url)).bearer(&self.token)
    }

    #[track_caller]
    pub fn post(&self, method: &str, params: &Value) -> HttpResponse {
        self.build_request()
            .post(&json!({ "jsonrpc": "2.0", "id": 7, "method": method, "params": params }))
    }

    #[track_caller]
    pub fn call(&self, method: &str, params: &Value) -> Value {
        let reply = self.post(method, params).json();
        assert!(reply["id"] == 7 && reply.get("error").is_none(), "{reply:#}");
        reply["result"].clone()
    }

    /// Returns the JSON-RPC error code of a call that must fail.
    #[track_caller]
    pub fn expect_error_code(&self, method: &str, params: &Value) -> i64 {
        let reply = self.post(method, params).json();
        reply["error"]["code"].as_i64().unwrap_or_else(|| panic!("{reply:#}"))
    }

    #[track_caller]
    pub fn stream(&self, method: &str, params: &Value) -> impl Iterator<Item = Value> + use<> {
        self.post(method, params).into_events().map(|event| event["result"].clone())
    }

    /// Sends a prompt, and returns its task once the task has ended or is interrupted.
    #[track_caller]
    pub fn send_prompt(&self, text: &str) -> Value {
        self.call("SendMessage", &build_prompt(text))["task"].clone()
    }

    /// Sends a control request, and returns its task.
    #[track_caller]
    pub fn send_control_request(&self, request: &Value) -> Value {
        self.call("SendMessage", &build_message(&json!({ "data": request }), None))["task"].clone()
    }
}

/// Returns the first part of the first artifact of `task`.
pub fn get_artifact(task: &Value) -> &Value {
    &task["artifacts"][0]["parts"][0]
}

#[track_caller]
pub fn get_state(task: &Value) -> &str {
    task["status"]["state"]
        .as_str()
        .and_then(|state| state.strip_prefix("TASK_STATE_"))
        .unwrap_or_else(|| panic!("{task:#}"))
}

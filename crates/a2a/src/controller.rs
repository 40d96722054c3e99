//! The control API. Each of create, list and stop is one message with one data part.
//!
//! A response may contain a token, so no task is stored and `GetTask` always reports "not found".

use a2a::{
    A2AError, ListTasksResponse, Message, Part, Role, SendMessageResponse, Task, TaskState,
    TaskStatus,
};
use axum::Router;
use midwatch_api::ops::SessionOptions;
use midwatch_api::worker::{CreateWorker, CreatedWorker, StopWorker, StoppedWorker, WorkerList};
use midwatch_api::{Code, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::rpc::{self, CardSpec, RpcHandler, RpcRequest, RpcResponse, RpcResult};

/// Executes the requests of the control API.
pub trait Controller: Send + Sync + 'static {
    /// Creates a worker for a task.
    fn create_worker(
        &self,
        request: CreateWorker,
    ) -> impl Future<Output = Result<CreatedWorker>> + Send;
    /// Lists the workers of this home.
    fn list_workers(&self) -> impl Future<Output = Result<WorkerList>> + Send;
    /// Stops and removes a worker.
    fn stop_worker(
        &self,
        request: StopWorker,
    ) -> impl Future<Output = Result<StoppedWorker>> + Send;
}

#[derive(Deserialize)]
#[serde(tag = "operation", rename_all = "snake_case", deny_unknown_fields)]
enum ControlRequest {
    Create { create: CreateParams },
    List {},
    Stop { stop: StopWorker },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CreateParams {
    task: String,
    agent: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "operation", rename_all = "snake_case")]
enum ControlResponse {
    Create { create: CreatedWorker },
    List { list: WorkerList },
    Stop { stop: StoppedWorker },
}

/// Returns the route of the agent card, which needs no authentication.
pub fn build_card_route(url: &str) -> Router {
    let skills = [
        (
            "create",
            r#"Start a task's worker: {"operation": "create", "create": {"task": "…", "agent": "…"}}"#,
        ),
        ("list", r#"List the workers: {"operation": "list"}"#),
        ("stop", r#"Remove a worker: {"operation": "stop", "stop": {"worker_id": "…"}}"#),
    ];
    let description = "Creates, lists and stops workers. Each worker is a coding agent with an A2A URL of its own.";
    CardSpec {
        url,
        name: "Midwatch",
        description,
        supports_streaming: false,
        media_types: &["application/json"],
        skills: &skills,
    }
    .into_router()
}

/// Returns the JSON-RPC route. The caller must wrap it in an [`AuthGuard`](crate::AuthGuard).
pub fn build_rpc_route(controller: impl Controller) -> Router {
    rpc::build_routes(rpc::build_method_router(ControllerEndpoint(controller)))
}

struct ControllerEndpoint<C>(C);

impl<C: Controller> RpcHandler for ControllerEndpoint<C> {
    async fn handle_request(&self, call: RpcRequest) -> RpcResult<RpcResponse> {
        match call {
            RpcRequest::Send(request) => Ok(RpcResponse::from_result(SendMessageResponse::Task(
                self.execute_request(request.message).await?,
            ))),
            RpcRequest::Get(request) => Err(A2AError::task_not_found(&request.id)),
            RpcRequest::Cancel(request) => Err(A2AError::task_not_found(&request.id)),
            RpcRequest::List(request)
                if rpc::filter_non_empty(request.page_token.as_ref()).is_some() =>
            {
                Err(rpc::build_page_token_error())
            }
            RpcRequest::List(request) => {
                let (tasks, next_page_token) = Default::default();
                Ok(RpcResponse::from_result(ListTasksResponse {
                    tasks,
                    next_page_token,
                    page_size: request.page_size.unwrap_or(rpc::DEFAULT_PAGE_SIZE),
                    total_size: 0,
                }))
            }
            RpcRequest::SendStreaming(_) | RpcRequest::Subscribe(_) => Err(
                A2AError::unsupported_operation("the controller does not stream; use SendMessage"),
            ),
        }
    }
}

impl<C: Controller> ControllerEndpoint<C> {
    async fn execute_request(&self, message: Message) -> RpcResult<Task> {
        if let Some(id) = rpc::filter_non_empty(message.task_id.as_ref()) {
            return Err(A2AError::task_not_found(id));
        }
        let data = rpc::find_data_part(&message).filter(serde_json::Value::is_object).ok_or_else(
            || {
                A2AError::invalid_params(
                    "the first data part must be an object, with an `operation`",
                )
            },
        )?;
        let response = match rpc::parse_params(data)? {
            ControlRequest::Create { create: CreateParams { task, agent } } => {
                let options = SessionOptions { agent, ..SessionOptions::default() };
                let request = CreateWorker { task, options, ..CreateWorker::default() };
                self.0.create_worker(request).await.map(|create| ControlResponse::Create { create })
            }
            ControlRequest::List {} => {
                self.0.list_workers().await.map(|list| ControlResponse::List { list })
            }
            ControlRequest::Stop { stop } => {
                self.0.stop_worker(stop).await.map(|stop| ControlResponse::Stop { stop })
            }
        };
        let (state, reason, artifacts) = match response {
            Ok(response) => (
                TaskState::Completed,
                None,
                Some(vec![rpc::build_artifact("reply", Part::data(json!(response)))]),
            ),
            Err(error) if matches!(error.code, Code::Usage | Code::UnknownAgent) => {
                return Err(A2AError::invalid_params(rpc::format_error(&error)));
            }
            Err(error) => {
                let parts = vec![
                    Part::text(rpc::format_error(&error)),
                    Part::data(json!({ "error": error })),
                ];
                (TaskState::Failed, Some(Message::new(Role::Agent, parts)), None)
            }
        };
        Ok(Task {
            id: a2a::new_task_id(),
            context_id: rpc::filter_non_empty(message.context_id.as_ref())
                .map_or_else(a2a::new_context_id, Into::into),
            status: TaskStatus {
                state,
                message: reason,
                timestamp: Some(
                    (std::time::UNIX_EPOCH
                        + midwatch_api::clock::now().as_duration().unsigned_abs())
                    .into(),
                ),
            },
            artifacts,
            history: None,
            metadata: None,
        })
    }
}

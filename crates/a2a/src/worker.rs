//! A worker as an A2A agent. Its session is the A2A context, and each turn is an A2A task.
//!
//! The endpoint stores nothing beyond the log: it sends commands to the session, as the daemon does,
//! and each client reads the log independently.

mod answer;
mod message;
mod task_index;
mod view;

use std::path::PathBuf;

use a2a::{
    A2AError, ListTasksRequest, ListTasksResponse, SendMessageRequest, SendMessageResponse,
    StreamResponse, Task, TaskState,
};
use axum::Router;
use futures_util::{StreamExt, TryStreamExt, stream};
use midwatch_api::ops::TurnOptions;
use midwatch_api::session::SessionSpec;
use midwatch_api::{Code, Error, Result, Seq, SessionId};
use midwatch_session::Command;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::answer::AnswerHistory;
use self::message::{derive_idempotency_key, extract_prompt, require_not_ended};
use self::task_index::{TaskIndex, TurnReplay};
use self::view::TurnView;
use crate::AuthGuard;
use crate::rpc::{
    self, CardSpec, RpcHandler, RpcRequest, RpcResponse, RpcResult, filter_non_empty,
};

/// Executes a session's commands.
pub trait CommandExecutor: Send + Sync + 'static {
    /// Executes `command`. Its events are in the log when the future completes.
    fn execute_command(&self, command: Command) -> impl Future<Output = Result<()>> + Send;
}

/// Returns all routes of a worker. `seq_rx` publishes the last readable sequence number of `log`.
pub fn build_routes(
    spec: &SessionSpec,
    log_path: PathBuf,
    seq_rx: watch::Receiver<Seq>,
    session: impl CommandExecutor,
    guard: AuthGuard,
) -> Result<Router> {
    let card = CardSpec {
        url: &guard.url,
        name: &format!("{} in {}", spec.agent, spec.id),
        description: "A coding agent in a Midwatch worker. Each task is one turn of its conversation.",
        supports_streaming: true,
        media_types: &["text/plain", "application/json"],
        skills: &[(
            "prompt",
            "Works on a prompt in its working directory, and requests permission for actions that need approval.",
        )],
    };
    let (card, task_index) =
        (card.into_router(), Mutex::new(TaskIndex::open(spec.id, log_path, seq_rx)?));
    let answers = Mutex::default();
    let endpoint =
        rpc::build_method_router(WorkerEndpoint { id: spec.id, session, task_index, answers });
    Ok(guard.wrap_routes(card, rpc::build_routes(endpoint.clone()).route("/", endpoint)))
}

struct WorkerEndpoint<S> {
    id: SessionId,
    session: S,
    task_index: Mutex<TaskIndex>,
    answers: Mutex<AnswerHistory>,
}

impl<S: CommandExecutor> RpcHandler for WorkerEndpoint<S> {
    async fn handle_request(&self, call: RpcRequest) -> RpcResult<RpcResponse> {
        match call {
            RpcRequest::Send(request) => self
                .send_message(request)
                .await
                .map(|task| RpcResponse::from_result(SendMessageResponse::Task(task))),
            RpcRequest::SendStreaming(request) => {
                let replay = self.accept_message(&request).await?;
                let is_finished = replay.view.is_terminal_or_interrupted();
                Ok(stream_task(replay, is_finished))
            }
            RpcRequest::Get(request) => Ok(RpcResponse::from_result(
                self.replay_task(&request.id).await?.to_task(request.history_length),
            )),
            RpcRequest::List(request) => {
                self.list_tasks(&request).await.map(RpcResponse::from_result)
            }
            RpcRequest::Cancel(request) => {
                self.cancel_task(&request.id).await.map(RpcResponse::from_result)
            }
            RpcRequest::Subscribe(request) => {
                require_not_ended(&self.get_view(&request.id)?)?;
                let replay = self.replay_task(&request.id).await?;
                let is_finished = replay.view.state().is_terminal();
                Ok(stream_task(replay, is_finished))
            }
        }
    }
}

impl<S: CommandExecutor> WorkerEndpoint<S> {
    async fn send_message(&self, request: SendMessageRequest) -> RpcResult<Task> {
        let mut replay = self.accept_message(&request).await?;
        let configuration = request.configuration.as_ref();
        if configuration.and_then(|config| config.return_immediately) != Some(true) {
            while !replay.view.is_terminal_or_interrupted() {
                replay.next_updates().await?;
            }
        }
        Ok(replay.to_task(configuration.and_then(|config| config.history_length)))
    }

    /// Records a prompt or a permission answer, and returns a reader of its turn.
    async fn accept_message(
        &self,
        SendMessageRequest { message, .. }: &SendMessageRequest,
    ) -> RpcResult<TurnReplay> {
        if filter_non_empty(message.context_id.as_ref()).is_some_and(|id| id != self.id.to_string())
        {
            return Err(A2AError::invalid_params(format!(
                "this worker's only context is {}",
                self.id
            )));
        }
        if let Some(task) = filter_non_empty(message.task_id.as_ref()) {
            let view = self.get_view(task)?;
            require_not_ended(&view)?;
            let answer = self.answers.lock().decide_answer(
                message,
                &view.requests,
                view.last_closed_request,
            )?;
            if let Some(answer) = answer {
                self.session.execute_command(answer).await.map_err(to_a2a_error)?;
            }
            return self.replay_task(task).await;
        }
        let key = derive_idempotency_key(message)?;
        let is_duplicate = self.find_view(|view| view.key == key)?.is_some();
        let prompt = Command::Prompt {
            key,
            text: extract_prompt(message)?,
            options: TurnOptions::default(),
        };
        if !is_duplicate {
            self.session.execute_command(prompt).await.map_err(to_a2a_error)?;
        }
        let view = self
            .find_view(|view| view.key == key)?
            .ok_or_else(|| A2AError::internal("the turn is not in the log"))?;
        let replay = self.with_task_index(|task_index| task_index.replay_turn(&view))??;
        if is_duplicate { replay.catch_up().await } else { Ok(replay) }
    }

    async fn cancel_task(&self, id: &str) -> RpcResult<Task> {
        let mut replay = self.replay_task(id).await?;
        if !replay.view.state().is_terminal() {
            self.session
                .execute_command(Command::Cancel { turn: replay.view.turn })
                .await
                .map_err(to_a2a_error)?;
            while !replay.view.state().is_terminal() {
                replay.next_updates().await?;
            }
        }
        if replay.view.state() == TaskState::Canceled {
            Ok(replay.to_task(None))
        } else {
            Err(A2AError::task_not_cancelable(id))
        }
    }

    /// Lists tasks, most recently changed first. A page token is the [sort
    /// key](TurnView::get_sort_key) of the page's last task.
    async fn list_tasks(&self, request: &ListTasksRequest) -> RpcResult<ListTasksResponse> {
        let page_size = request.page_size.unwrap_or(rpc::DEFAULT_PAGE_SIZE);
        let token =
            filter_non_empty(request.page_token.as_ref()).map(serde_json::from_str::<(i128, u64)>);
        let before = token.transpose().map_err(|_| rpc::build_page_token_error())?;
        let context = filter_non_empty(request.context_id.as_ref());
        let requested_state =
            request.status.as_ref().filter(|state| **state != TaskState::Unspecified);
        let predicate = |view: &&TurnView| {
            context.is_none_or(|id| id == self.id.to_string())
                && requested_state.is_none_or(|state| *state == view.state())
                && view.to_task_status().timestamp >= request.status_timestamp_after
        };
        let mut matching: Vec<_> = self.with_task_index(|task_index| {
            task_index.views().iter().filter(predicate).cloned().collect()
        })?;
        matching.sort_by_key(|view| std::cmp::Reverse(view.get_sort_key()));
        let mut remaining =
            matching.iter().filter(|view| before.is_none_or(|key| view.get_sort_key() < key));
        let page: Vec<_> = remaining.by_ref().take(page_size.unsigned_abs() as usize).collect();
        let mut tasks = Vec::new();
        for view in &page {
            let mut task = self
                .replay_task(&view.task_id())
                .await?
                .to_task(request.history_length.or(Some(0)));
            let has_artifacts = request.include_artifacts == Some(true);
            task.artifacts = has_artifacts.then(|| task.artifacts.unwrap_or_default());
            tasks.push(task);
        }
        let last = remaining.next().and(page.last()).map(|view| view.get_sort_key());
        let next_page_token = last.map_or_default(|(time, seq)| format!("[{time},{seq}]"));
        Ok(ListTasksResponse {
            tasks,
            next_page_token,
            page_size,
            total_size: matching.len().try_into().unwrap_or(i32::MAX),
        })
    }

    /// Returns a reader of the task `id` that has caught up with the log.
    async fn replay_task(&self, id: &str) -> RpcResult<TurnReplay> {
        let view = self.get_view(id)?;
        self.with_task_index(|task_index| task_index.replay_turn(&view))??.catch_up().await
    }

    fn get_view(&self, id: &str) -> RpcResult<TurnView> {
        self.find_view(|view| view.task_id() == id)?.ok_or_else(|| A2AError::task_not_found(id))
    }

    fn find_view(&self, predicate: impl Fn(&TurnView) -> bool) -> RpcResult<Option<TurnView>> {
        self.with_task_index(|task_index| {
            task_index.views().iter().rfind(|view| predicate(view)).cloned()
        })
    }

    fn with_task_index<T>(&self, read: impl FnOnce(&TaskIndex) -> T) -> RpcResult<T> {
        let mut task_index = self.task_index.lock();
        task_index.catch_up().map(|()| read(&task_index))
    }
}

/// Streams the task, then its updates until it ends or needs input from the client.
fn stream_task(replay: TurnReplay, is_finished: bool) -> RpcResponse {
    let first = StreamResponse::Task(replay.to_task(None));
    let updates = stream::try_unfold((replay, is_finished), async |(mut replay, is_finished)| {
        if is_finished {
            return Ok(None);
        }
        let updates = replay.next_updates().await?;
        let is_finished = replay.view.is_terminal_or_interrupted()
            && matches!(updates.last(), Some(StreamResponse::StatusUpdate(_)));
        RpcResult::Ok(Some((stream::iter(updates).map(Ok), (replay, is_finished))))
    });
    RpcResponse::Stream(stream::iter([Ok(first)]).chain(updates.try_flatten()).boxed())
}

#[expect(clippy::needless_pass_by_value, reason = "passed to `map_err`")]
fn to_a2a_error(error: Error) -> A2AError {
    let message = rpc::format_error(&error);
    match error.code {
        Code::Usage | Code::AlreadyAnswered => A2AError::invalid_params(message),
        Code::SessionStopped | Code::QueueFull => A2AError::unsupported_operation(message),
        _ => A2AError::internal(message),
    }
}

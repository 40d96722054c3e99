//! The HTTP server, which runs on its own thread so that tests need no async runtime.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::dialect::{self, Dialect, Events, ToolCall};
use crate::{Conversation, Reply};

/// A running model server. Dropping it stops it.
pub struct Model {
    address: SocketAddr,
    state: Arc<ServerState>,
    _stop_on_drop: oneshot::Sender<!>,
}

impl Model {
    /// The input tokens that every reply reports.
    pub const INPUT_TOKENS: u64 = 100;
    /// The output tokens that every reply reports.
    pub const OUTPUT_TOKENS: u64 = 10;

    /// Serves `script` on a free loopback port. While the script blocks, so does the server.
    ///
    /// Requests that offer no tools, such as for a title, are answered without the script.
    pub fn serve(script: impl Fn(&Conversation) -> Reply + Send + Sync + 'static) -> Self {
        let state = Arc::new(ServerState {
            script: Box::new(script),
            requests: Mutex::default(),
            next_id: AtomicUsize::new(0),
        });
        let app = Router::new()
            .route("/{*path}", post(handle_request))
            .layer(DefaultBodyLimit::disable())
            .with_state(Arc::clone(&state));

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .expect("a runtime should start");
        let listener = runtime
            .block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
            .expect("loopback should have a free port");
        let address = listener.local_addr().expect("a bound socket has an address");

        // No graceful shutdown: it would wait for stalled streams indefinitely.
        let (stop, stopped) = oneshot::channel();
        runtime.spawn(axum::serve(listener, app).into_future());
        thread::spawn(move || runtime.block_on(stopped));
        Self { address, state, _stop_on_drop: stop }
    }

    /// The address, as `http://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Returns every conversation passed to the script so far, oldest first.
    pub fn requests(&self) -> Vec<Conversation> {
        self.state.lock_requests().clone()
    }
}

struct ServerState {
    script: Box<dyn Fn(&Conversation) -> Reply + Send + Sync>,
    requests: Mutex<Vec<Conversation>>,
    next_id: AtomicUsize,
}

impl ServerState {
    fn lock_requests(&self) -> MutexGuard<'_, Vec<Conversation>> {
        self.requests.lock()
    }

    fn run_script(&self, conversation: &Conversation) -> Reply {
        if conversation.tools.is_empty() {
            return Reply::Say("Scripted".into());
        }
        self.lock_requests().push(conversation.clone());
        (self.script)(conversation)
    }
}

async fn handle_request(
    State(state): State<Arc<ServerState>>,
    uri: Uri,
    Json(request): Json<Value>,
) -> Response {
    let Some(dialect) = dialect::find_by_path(uri.path()) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let reply = state.run_script(&dialect.parse_request(uri.path(), &request));
    // Agents merge or drop messages and calls that share an id.
    let id = format!("scripted_{}", state.next_id.fetch_add(1, Ordering::Relaxed));
    respond(dialect, &id, reply)
}

fn respond(dialect: &dyn Dialect, id: &str, reply: Reply) -> Response {
    let call = |call| stream_complete(dialect.encode_tool_call(id, &call));
    match reply {
        Reply::Say(text) => stream_complete(dialect.encode_text(id, &text)),
        Reply::Stall(text) => stream_stalled(&dialect.encode_text(id, &text)),
        Reply::Write { path, content } => call(dialect.build_write_call(&path, &content)),
        Reply::Run(command) => call(dialect.build_run_call(&command)),
        Reply::RunEscalated(command) => call(dialect.build_escalated_run_call(&command)),
        Reply::Call { tool, arguments } => call(ToolCall::new(&tool, arguments)),
        Reply::Fail { status } => {
            let status = StatusCode::from_u16(status).expect("the script should give a status");
            (status, Json(dialect.encode_error(status, "The scripted model failed")))
                .into_response()
        }
        Reply::Reject(error) => dialect.encode_provider_error(error),
        Reply::SafetyBlock => stream_complete(dialect.encode_safety_block(id)),
        Reply::UsageLimit { resets_in } => {
            (StatusCode::TOO_MANY_REQUESTS, dialect.encode_usage_limit(resets_in)).into_response()
        }
    }
}

fn stream_complete(Events { content, ending }: Events) -> Response {
    event_stream(content.iter().chain(&ending).map(format_sse_frame).collect::<String>().into())
}

fn stream_stalled(events: &Events) -> Response {
    let content = Ok::<String, !>(events.content.iter().map(format_sse_frame).collect());
    event_stream(Body::from_stream(stream::iter([content]).chain(stream::pending())))
}

fn event_stream(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "text/event-stream")], body).into_response()
}

/// Formats `event` as a server-sent event. If it has a `type`, that is also the event name.
fn format_sse_frame(event: &Value) -> String {
    match event["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {event}\n\n"),
        None => format!("data: {event}\n\n"),
    }
}

//! The operations, served over HTTP: on the home's socket, and on the TCP port if there is one.

mod events;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::IncomingStream;
use axum::{Extension, Json, Router};
use futures_util::TryStreamExt;
use midwatch_api::limits::REQUEST;
use midwatch_api::{Code, Context, Error, Result};
use midwatch_auth::Caller;
use midwatch_runtime::operation::EncodedReply;
use tokio::net::UnixListener;
use tokio::sync::OnceCell;

use crate::daemon::Daemon;
use crate::operation_registry::{RegisteredOperation, list_operations};

pub(crate) async fn serve(listener: UnixListener, daemon: Arc<Daemon>) -> Result<()> {
    let service = build_router(daemon).into_make_service_with_connect_info::<Peer>();
    axum::serve(listener, service).await.context("serve")
}

/// Builds a router that treats every caller as the operator. The caller must add authentication.
pub(crate) fn build_operator_router(daemon: Arc<Daemon>) -> Router {
    let operator = Peer { pid: None, caller: Arc::new(Caller::Operator.into()) };
    build_router(daemon).layer(Extension(ConnectInfo(operator)))
}

fn build_router(daemon: Arc<Daemon>) -> Router {
    let add_route = |router: Router<_>, operation: &'static RegisteredOperation| {
        let mut methods = post(move |State(daemon), ConnectInfo(peer), body| {
            serve_operation(operation, daemon, peer, body)
        });
        if operation.spec.is_streaming {
            methods =
                methods.get(move |State(daemon), ConnectInfo(peer), Query(query), headers| {
                    serve_event_stream(operation, daemon, peer, query, headers)
                });
        }
        router.route(&format!("/v1/{}", operation.spec.name), methods)
    };
    list_operations()
        .fold(Router::new(), add_route)
        .route("/openapi.json", get(async || Json(crate::generate_openapi())))
        .route("/metrics", get(serve_metrics))
        .fallback(async || {
            ErrorResponse(Code::Usage.with_message("this daemon has no such operation"))
        })
        .with_state(daemon)
}

/// The process at the other end of a connection.
#[derive(Clone)]
struct Peer {
    pid: Option<i32>,
    caller: Arc<OnceCell<Caller>>,
}

impl Peer {
    async fn identify_caller(&self, daemon: &Daemon) -> Caller {
        *self.caller.get_or_init(async || Caller::identify(&daemon.runtime.home, self.pid)).await
    }
}

impl Connected<IncomingStream<'_, UnixListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        let pid = stream.io().peer_cred().ok().and_then(|peer| peer.pid());
        Self { pid, caller: Arc::default() }
    }
}

async fn serve_operation(
    operation: &RegisteredOperation,
    daemon: Arc<Daemon>,
    peer: Peer,
    body: Body,
) -> Result<Response, ErrorResponse> {
    let caller = peer.identify_caller(&daemon).await;
    // The only other cause of a read error is a disconnect, in which case no client sees the
    // message.
    let too_long =
        |_| Code::Usage.with_message(format!("the request is over the limit of {REQUEST}"));
    let request = axum::body::to_bytes(body, REQUEST.max).await.map_err(too_long)?;
    let (content_type, body) = match operation.call(&daemon, caller, &request).await? {
        EncodedReply::Unary(json) => {
            ("application/json", String::from(Box::<str>::from(json)).into())
        }
        EncodedReply::Lines(lines) => ("application/x-ndjson", Body::from_stream(lines)),
    };
    Ok(([(header::CONTENT_TYPE, content_type)], body).into_response())
}

async fn serve_event_stream(
    operation: &RegisteredOperation,
    daemon: Arc<Daemon>,
    peer: Peer,
    query: Vec<(String, String)>,
    headers: HeaderMap,
) -> Result<Response, ErrorResponse> {
    let request = events::build_request(query, &headers);
    let EncodedReply::Lines(lines) =
        operation.call(&daemon, peer.identify_caller(&daemon).await, &request).await?
    else {
        return Ok(StatusCode::METHOD_NOT_ALLOWED.into_response());
    };
    let headers =
        [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-store")];
    Ok((headers, Body::from_stream(lines.map_ok(|lines| events::encode_events(&lines))))
        .into_response())
}

async fn serve_metrics(
    State(daemon): State<Arc<Daemon>>,
    ConnectInfo(peer): ConnectInfo<Peer>,
) -> Result<Response, ErrorResponse> {
    if peer.identify_caller(&daemon).await != Caller::Operator {
        return Err(Code::Forbidden.with_message("`/metrics` is for the user only").into());
    }
    let runtime = &daemon.runtime;
    let task_counts = runtime.store.read(midwatch_tasks::table::count_open)?;
    let inbox_size = runtime.store.read(|db| runtime.count_inbox_items(db))?;
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, content_type)], runtime.metrics.encode(&task_counts, inbox_size)?)
        .into_response())
}

struct ErrorResponse(Error);

impl From<Error> for ErrorResponse {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            Code::UnknownId => StatusCode::NOT_FOUND,
            Code::Forbidden => StatusCode::FORBIDDEN,
            code if code.is_usage_error() => StatusCode::BAD_REQUEST,
            Code::Io | Code::Storage | Code::DamagedDatabase | Code::WorkerUnreachable => {
                StatusCode::INTERNAL_SERVER_ERROR
            }
            _ => StatusCode::CONFLICT,
        };
        (status, Json(self.0)).into_response()
    }
}

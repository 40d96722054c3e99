//! The JSON-RPC binding of A2A, and the agent card that advertises it.

use std::sync::Arc;

use a2a::{
    A2AError, AgentCapabilities, AgentCard, AgentInterface, AgentSkill, CancelTaskRequest,
    GetTaskRequest, HttpAuthSecurityScheme, JsonRpcId, JsonRpcRequest, JsonRpcResponse,
    ListTasksRequest, Message, PartContent, Role, SecurityScheme, SendMessageRequest,
    StreamResponse, SubscribeToTaskRequest, methods,
};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use midwatch_api::limits::REQUEST;
use midwatch_api::{Error, VERSION};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const PATH: &str = "/a2a";

const PAGE_SIZES: std::ops::RangeInclusive<i32> = 1..=100;
pub(crate) const DEFAULT_PAGE_SIZE: i32 = 50;

pub(crate) type RpcResult<T> = Result<T, A2AError>;

/// A decoded request to the controller endpoint or a worker endpoint.
pub(crate) enum RpcRequest {
    Send(SendMessageRequest),
    SendStreaming(SendMessageRequest),
    Get(GetTaskRequest),
    List(ListTasksRequest),
    Cancel(CancelTaskRequest),
    Subscribe(SubscribeToTaskRequest),
}

impl RpcRequest {
    /// Rejects a request that deserializes but violates the specification or the agent card.
    fn validate(self) -> RpcResult<Self> {
        let require =
            |condition: bool, rule: &str| condition.ok_or_else(|| A2AError::invalid_params(rule));
        let history_length = match &self {
            Self::Send(request) | Self::SendStreaming(request) => {
                let (message, configuration) = (&request.message, request.configuration.as_ref());
                require(!message.message_id.is_empty(), "the message has no `messageId`")?;
                require(message.role == Role::User, "the message's `role` must be ROLE_USER")?;
                require(!message.parts.is_empty(), "the message has no `parts`")?;
                if configuration
                    .is_some_and(|config| config.task_push_notification_config.is_some())
                {
                    return Err(A2AError::push_notification_not_supported());
                }
                configuration.and_then(|config| config.history_length)
            }
            Self::List(request) => {
                let is_valid_size = request.page_size.is_none_or(|size| PAGE_SIZES.contains(&size));
                require(is_valid_size, "`pageSize` is from 1 to 100")?;
                request.history_length
            }
            Self::Get(request) => request.history_length,
            Self::Cancel(_) | Self::Subscribe(_) => None,
        };
        require(history_length.is_none_or(|length| length >= 0), "`historyLength` is negative")
            .map(|()| self)
    }
}

pub(crate) enum RpcResponse {
    Unary(Value),
    Stream(BoxStream<'static, RpcResult<StreamResponse>>),
}

impl RpcResponse {
    pub fn from_result(result: impl Serialize) -> Self {
        Self::Unary(json!(result))
    }
}

pub(crate) trait RpcHandler: Send + Sync + 'static {
    fn handle_request(
        &self,
        call: RpcRequest,
    ) -> impl Future<Output = RpcResult<RpcResponse>> + Send;
}

pub(crate) fn build_method_router<A: RpcHandler>(handler: A) -> MethodRouter {
    post(handle_http_request::<A>).with_state(Arc::new(handler))
}

/// Serves `endpoint` at [`PATH`], and with the trailing slash that some clients append.
pub(crate) fn build_routes(endpoint: MethodRouter) -> Router {
    Router::new().route(PATH, endpoint.clone()).route(&format!("{PATH}/"), endpoint)
}

async fn handle_http_request<A: RpcHandler>(
    State(handler): State<Arc<A>>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, REQUEST.max).await else {
        let message = format!("the request is over the limit of {REQUEST}");
        let response = build_response(JsonRpcId::Null, Err(A2AError::invalid_request(message)));
        return (StatusCode::PAYLOAD_TOO_LARGE, Json(response)).into_response();
    };
    let (id, call) = match serde_json::from_slice::<JsonRpcRequest>(&body) {
        Ok(request) => {
            let (id, version_check) = (request.id.clone(), check_version(&head, &request.method));
            (id, version_check.and_then(|()| decode_request(request)?.validate()))
        }
        Err(cause) => {
            let error =
                if cause.is_data() { A2AError::invalid_request } else { A2AError::parse_error };
            (JsonRpcId::Null, Err(error(format!("invalid JSON-RPC request: {cause}"))))
        }
    };
    // A separate task keeps the handler from being cancelled when the client disconnects.
    let joined = tokio::spawn(async move { handler.handle_request(call?).await }).await;
    match joined.unwrap_or_else(|cause| Err(A2AError::internal(cause.to_string()))) {
        Ok(RpcResponse::Stream(updates)) => {
            let events = updates.map(move |update| {
                Event::default()
                    .json_data(build_response(id.clone(), update.map(|response| json!(response))))
            });
            Sse::new(events).keep_alive(KeepAlive::default()).into_response()
        }
        Ok(RpcResponse::Unary(result)) => Json(build_response(id, Ok(result))).into_response(),
        Err(error) => Json(build_response(id, Err(error))).into_response(),
    }
}

fn build_response(id: JsonRpcId, outcome: RpcResult<Value>) -> JsonRpcResponse {
    match outcome {
        Ok(result) => JsonRpcResponse::success(id, result),
        Err(error) => JsonRpcResponse::error(id, error.to_jsonrpc_error()),
    }
}

/// Checks the requested protocol version. The specification treats a missing version as 0.3, which
/// is unsupported. It is accepted here unless `method` contains a slash, as those of 0.3 do.
fn check_version(head: &Parts, method: &str) -> RpcResult<()> {
    let header = head.headers.get(a2a::SVC_PARAM_VERSION).and_then(|value| value.to_str().ok());
    let mut query =
        head.uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
    let query_parameter = query.find(|(name, _)| name.eq_ignore_ascii_case(a2a::SVC_PARAM_VERSION));
    let requested_version = header
        .or(query_parameter.map(|(_, version)| version))
        .filter(|version| !version.is_empty());
    match requested_version.or(method.contains('/').then_some("0.3")) {
        Some(version) if !version.split('.').take(2).eq(a2a::VERSION.split('.')) => {
            Err(A2AError::version_not_supported(&format!("{version}; use {}", a2a::VERSION)))
        }
        _ => Ok(()),
    }
}

fn decode_request(
    JsonRpcRequest { jsonrpc, method, params, .. }: JsonRpcRequest,
) -> RpcResult<RpcRequest> {
    if jsonrpc != "2.0" {
        return Err(A2AError::invalid_request("`jsonrpc` must be \"2.0\""));
    }
    let params = params.unwrap_or_else(|| json!({}));
    match method.as_str() {
        methods::SEND_MESSAGE => parse_params(params).map(RpcRequest::Send),
        methods::SEND_STREAMING_MESSAGE => parse_params(params).map(RpcRequest::SendStreaming),
        methods::GET_TASK => parse_params(params).map(RpcRequest::Get),
        methods::LIST_TASKS => parse_params(params).map(RpcRequest::List),
        methods::CANCEL_TASK => parse_params(params).map(RpcRequest::Cancel),
        methods::SUBSCRIBE_TO_TASK => parse_params(params).map(RpcRequest::Subscribe),
        methods::GET_EXTENDED_AGENT_CARD => {
            Err(A2AError::unsupported_operation("there is no extended card"))
        }
        _ if methods::is_valid(&method) => Err(A2AError::push_notification_not_supported()),
        _ => Err(A2AError::method_not_found(&method)),
    }
}

pub(crate) fn parse_params<T: DeserializeOwned>(json: Value) -> RpcResult<T> {
    serde_json::from_value(json).map_err(|cause| A2AError::invalid_params(cause.to_string()))
}

/// Returns `field` unless it is empty, which is how Protocol Buffers encode an absent string.
pub(crate) fn filter_non_empty(field: Option<&String>) -> Option<&str> {
    field.map(String::as_str).filter(|text| !text.is_empty())
}

pub(crate) fn build_page_token_error() -> A2AError {
    A2AError::invalid_params("the `pageToken` is not from an earlier reply")
}

pub(crate) fn find_data_part(message: &Message) -> Option<Value> {
    message.parts.iter().find_map(|part| match &part.content {
        PartContent::Data(data) => Some(data.clone()),
        _ => None,
    })
}

/// Returns the message of `error`, followed by its hint.
pub(crate) fn format_error(error: &Error) -> String {
    error.hint.as_ref().map_or_else(|| error.to_string(), |hint| format!("{error}. {hint}"))
}

/// The fields of an agent card that differ between endpoints.
pub(crate) struct CardSpec<'a> {
    /// The base URL, without a path.
    pub url: &'a str,
    pub name: &'a str,
    pub description: &'a str,
    pub supports_streaming: bool,
    pub media_types: &'a [&'a str],
    /// The id and description of each skill.
    pub skills: &'a [(&'a str, &'a str)],
}

impl CardSpec<'_> {
    pub fn into_router(self) -> Router {
        let Self {
            url,
            name,
            description,
            supports_streaming: streams,
            media_types: modes,
            skills,
        } = self;
        let skill = |&(id, description): &(&str, &str)| AgentSkill {
            id: id.into(),
            name: id.into(),
            description: description.into(),
            tags: vec!["coding".into()],
            examples: None,
            input_modes: None,
            output_modes: None,
            security_requirements: None,
        };
        let bearer = HttpAuthSecurityScheme {
            scheme: "Bearer".into(),
            description: None,
            bearer_format: None,
        };
        let modes: Vec<_> = modes.iter().map(ToString::to_string).collect();
        let card = Json(AgentCard {
            name: name.into(),
            description: description.into(),
            version: VERSION.into(),
            supported_interfaces: vec![AgentInterface::new(
                format!("{url}{PATH}"),
                a2a::TRANSPORT_PROTOCOL_JSONRPC,
            )],
            capabilities: AgentCapabilities {
                streaming: Some(streams),
                push_notifications: Some(false),
                ..Default::default()
            },
            default_input_modes: modes.clone(),
            default_output_modes: modes,
            skills: skills.iter().map(skill).collect(),
            security_schemes: Some([("bearer".into(), SecurityScheme::HttpAuth(bearer))].into()),
            security_requirements: Some(vec![[("bearer".into(), Vec::new())].into()]),
            provider: None,
            documentation_url: None,
            icon_url: None,
            signatures: None,
        });
        // The cache lifetime is short, because another worker may reuse this port.
        let card = ([(header::CACHE_CONTROL, "max-age=60")], card);
        Router::new().route("/.well-known/agent-card.json", get(async || card))
    }
}

pub(crate) fn build_artifact(id: &str, part: a2a::Part) -> a2a::Artifact {
    let (artifact_id, name) = (id.to_owned(), Some(id.to_owned()));
    a2a::Artifact {
        artifact_id,
        name,
        description: None,
        parts: vec![part],
        metadata: None,
        extensions: None,
    }
}

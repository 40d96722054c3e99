//! The protocol between the daemon and a worker: one JSON value per line.
//!
//! The daemon connects, and sends its token and the [`LiveSettings`]. The worker then sends a
//! [`WorkerReport`] immediately, whenever its log grows, and in reply to each
//! [`DaemonMessage::Command`]. Events are not sent: the daemon reads them from the log.
//!
//! A worker starts no turn before it has received its first settings. So a worker that is not yet
//! listening has done no work, and a daemon that cannot connect to it may replace it.

use std::net::SocketAddr;

use midwatch_api::session::ProviderBackoff;
use midwatch_api::tool::{CallTool, Tool, ToolResult};
use midwatch_api::{IdempotencyKey, Result, Seq, SessionId};
use midwatch_auth::Token;
use midwatch_config::{LaunchConfig, Limits};
use midwatch_sandbox::SandboxPolicy;
use serde::{Deserialize, Serialize};

use crate::Command;

/// The first argument that makes the binary a worker.
pub const ROLE: &str = "__worker";

/// The maximum length of a message, in bytes.
pub const MAX_LINE_BYTES: usize = midwatch_api::limits::REQUEST.max;

/// Encodes a [`DaemonMessage`] or a [`WorkerReport`] as one newline-terminated line.
pub fn encode_message(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("the link's messages are plain data");
    line.push(b'\n');
    line
}

/// The startup configuration that a worker reads from its standard input. When it is listening, it
/// writes a [`StartupResult`] to its standard output.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerConfig {
    /// The session's id.
    pub session: SessionId,
    /// The digest of the daemon's token.
    pub token_digest: String,
    /// How to start the agent.
    pub launch: LaunchConfig,
    /// The limits from the config.
    pub limits: Limits,
    /// The tools that the worker offers to the agent over MCP.
    pub tools: Vec<Tool>,
    /// The sandbox policy, if the session is sandboxed.
    pub confinement: Option<SandboxPolicy>,
    /// The A2A endpoint to serve, if any.
    #[serde(rename = "face")]
    pub a2a_endpoint: Option<A2aEndpointConfig>,
    /// A command that prepares the working directory before the first turn.
    pub setup: Option<String>,
    /// Whether the agent's stored conversation is unavailable, because it was in a previous
    /// container.
    pub lacks_history: bool,
}

/// The configuration of a worker's A2A endpoint.
#[derive(Debug, Serialize, Deserialize)]
pub struct A2aEndpointConfig {
    /// The digest of the token that A2A callers must present.
    pub token_digest: String,
    /// The URL that is advertised to callers, if it differs from the worker's own address.
    pub public_url: Option<String>,
}

/// A worker's first message: the address of its A2A endpoint if it has one, or the startup error.
pub type StartupResult = Result<Option<SocketAddr>>;

/// The settings that can change while a worker runs.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveSettings {
    /// The provider's current backoff, if any.
    #[serde(rename = "hold")]
    pub backoff: Option<ProviderBackoff>,
    /// The last event of this session that `backoff` accounts for.
    pub as_of: Seq,
    /// The command patterns of the user's config.
    pub allow: Vec<String>,
    /// Whether a live viewer is attached, so that the agent's text should be logged with low
    /// latency.
    pub is_watched: bool,
}

/// A message from the daemon to a worker.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DaemonMessage {
    /// Authenticates the daemon. It is the first message of a connection.
    Token(Token),
    /// Replaces the worker's live settings.
    #[serde(rename = "terms")]
    Settings(LiveSettings),
    /// Applies a command. The worker replies in [`WorkerReport::reply`].
    Command(Command),
    /// The result of the [`WorkerReport::call`] with this key.
    #[serde(rename = "outcome")]
    ToolResult(IdempotencyKey, ToolResult),
}

/// A message from a worker to the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerReport {
    /// The sequence number of the last event that the daemon may publish.
    pub seq: Seq,
    /// The result of the command that this report replies to, if any.
    pub reply: Option<Result<()>>,
    /// A tool call from the agent. It is resent on each new connection until its result arrives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<CallTool>,
}

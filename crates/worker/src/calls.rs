//! Forwards the agent's calls of Midwatch's tools to the daemon, and returns their outcomes.
//!
//! A call stays pending until it has an outcome. It therefore waits while no daemon is connected,
//! and is sent again, with the same idempotency key, on each new connection.

mod connections;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use midwatch_acp::schema::{McpServer, McpServerStdio};
use midwatch_api::limits::PROMPT;
use midwatch_api::tool::{CallTool, MCP_SERVER_NAME, Tool, ToolResult};
use midwatch_api::{Code, Context, IdempotencyKey, Result, SessionId};
use midwatch_auth::Caller;
use midwatch_config::Home;
use midwatch_mcp::{ToolProvider, relay};
use midwatch_redact::get_redactor;
use midwatch_session::link::encode_message;
use tokio::net::UnixListener;
use tokio::sync::{oneshot, watch};

/// The maximum number of pending calls.
const MAX_PENDING_CALLS: usize = 64;

type PendingCalls = BTreeMap<u64, (CallTool, oneshot::Sender<ToolResult>)>;

#[derive(Clone, Default)]
pub(crate) struct ToolCallQueue {
    tools: Arc<[Tool]>,
    /// Keyed by call number, which increases from 1.
    pending: watch::Sender<PendingCalls>,
    call_count: Arc<AtomicU64>,
    /// The number of daemons that are connected to this worker.
    connection_count: watch::Sender<usize>,
}

impl ToolCallQueue {
    /// Serves MCP on the session's relay socket, unless `tools` is empty.
    pub fn listen(home: &Home, session: SessionId, tools: &[Tool]) -> Result<Self> {
        let calls = Self { tools: tools.into(), ..Self::default() };
        if tools.is_empty() {
            return Ok(calls);
        }
        let path = home.relay_socket(session);
        // This process holds the log's lock, so an existing socket belongs to a dead worker.
        let _ = std::fs::remove_file(&path);
        let listener =
            UnixListener::bind(&path).context(format_args!("listen on {}", path.display()))?;
        let (home, toolbox) = (home.clone(), calls.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let caller =
                    Caller::identify(&home, stream.peer_cred().ok().and_then(|peer| peer.pid()));
                // Another session's agent must not gain this session's permissions.
                if [Caller::Session(session), Caller::Operator].contains(&caller) {
                    tokio::spawn(midwatch_mcp::serve(toolbox.clone(), stream.into_split()));
                }
            }
        });
        Ok(calls)
    }

    /// Waits for the first pending call with a number above `last_sent`, and sets `last_sent` to
    /// that number. Cancel-safe.
    pub async fn next_unsent(&self, last_sent: &mut u64) -> Option<CallTool> {
        // A cancelled call must not take effect when a daemon reconnects.
        let find_unsent = |pending: &PendingCalls| {
            let mut unsent =
                pending.range(*last_sent + 1..).filter(|(_, (_, caller))| !caller.is_closed());
            unsent.next().map(|(&number, (call, _))| (number, call.clone()))
        };
        let (mut pending_rx, mut found) = (self.pending.subscribe(), None);
        let wait = pending_rx.wait_for(|pending_rx| {
            found = find_unsent(pending_rx);
            found.is_some()
        });
        wait.await.ok()?;
        let (number, call) = found?;
        *last_sent = number;
        Some(call)
    }

    /// Removes the pending call with `key`, and sends `outcome` to its caller.
    pub fn complete_call(&self, key: IdempotencyKey, outcome: ToolResult) {
        self.pending.send_if_modified(|pending| {
            if let Some((_, (_, caller))) =
                pending.extract_if(.., |_, (call, _)| call.key == key).next()
            {
                let _ = caller.send(outcome);
            }
            false
        });
    }
}

impl ToolProvider for ToolCallQueue {
    async fn list_tools(&self) -> Result<Vec<Tool>> {
        Ok(self.tools.to_vec())
    }

    async fn call_tool(&self, call: CallTool) -> ToolResult {
        // The arguments become tasks and prompts, which are stored as they are given.
        let call = get_redactor().redact_record(&call).context("redact the call")?.unwrap_or(call);
        PROMPT.check("the call", encode_message(&call).len())?;
        let (caller, outcome) = oneshot::channel();
        self.pending.send_if_modified(|pending| {
            pending.retain(|_, (_, caller)| !caller.is_closed());
            let number = self.call_count.fetch_add(1, Ordering::Relaxed) + 1;
            pending.len() < MAX_PENDING_CALLS && pending.insert(number, (call, caller)).is_none()
        });
        outcome.await.map_err(|_| {
            Code::QueueFull.with_message(format!("{MAX_PENDING_CALLS} calls are open"))
        })?
    }
}

/// Returns the MCP server entry with which the agent starts the relay to `socket`.
pub(crate) fn build_relay_server(socket: &Path) -> Result<McpServer> {
    let program = midwatch_process::find_own_executable().context("find this program")?;
    let arguments = vec![relay::ROLE.into(), socket.to_string_lossy().into_owned()];
    Ok(McpServer::Stdio(McpServerStdio::new(MCP_SERVER_NAME, program).args(arguments)))
}

//! The `mcp` command.

use std::sync::Arc;

use midwatch_api::ops::{Environment, Operation};
use midwatch_api::tool::{CallOrigin, CallTool, ListTools, Tool, ToolResult};
use midwatch_api::{Context, Result};
use midwatch_config::Home;
use midwatch_mcp::ToolProvider;
use parking_lot::Mutex;

use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;

pub fn serve_mcp() -> Result<Exit> {
    let directory = paths::get_current_directory()?;
    let origin = CallOrigin { directory, environment: Environment::from_process() };
    let daemon = DaemonToolbox { home: Home::locate()?, origin, idle_connections: Arc::default() };
    midwatch_mcp::serve_stdio(daemon).map(|()| Exit::Done)
}

struct DaemonToolbox {
    home: Home,
    origin: CallOrigin,
    /// A connection pool. Each call takes its own connection, so that a long wait blocks no other
    /// call.
    idle_connections: Arc<Mutex<Vec<Connection>>>,
}

impl DaemonToolbox {
    async fn call_daemon<O: Operation<Reply: Send>>(&self, request: O) -> Result<O::Reply> {
        let (home, idle) = (self.home.clone(), self.idle_connections.clone());
        let call = move || {
            let lock_pool = || idle.lock();
            let mut connection = lock_pool().pop().unwrap_or_else(|| Connection::new(home));
            let reply = connection.call(&request);
            lock_pool().push(connection);
            reply
        };
        tokio::task::spawn_blocking(call).await.context("call the daemon")?
    }
}

impl ToolProvider for DaemonToolbox {
    async fn list_tools(&self) -> Result<Vec<Tool>> {
        self.call_daemon(ListTools {}).await
    }

    async fn call_tool(&self, call: CallTool) -> ToolResult {
        self.call_daemon(CallTool { origin: Some(self.origin.clone()), ..call }).await
    }
}

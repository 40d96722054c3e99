//! Tracks whether a daemon is connected to receive the agent's tool calls.

use tokio::sync::watch;

use super::ToolCallQueue;

/// Counts as one daemon connection until it is dropped.
pub(crate) struct ConnectionGuard(watch::Sender<usize>);

impl ToolCallQueue {
    pub fn register_connection(&self) -> ConnectionGuard {
        self.connection_count.send_modify(|count| *count += 1);
        ConnectionGuard(self.connection_count.clone())
    }

    /// Whether a call is pending while no daemon is connected.
    pub fn is_waiting_for_daemon(&self) -> bool {
        *self.connection_count.borrow() == 0
            && self.pending.borrow().values().any(|(_, caller)| !caller.is_closed())
    }

    /// Returns when [`is_waiting_for_daemon`](Self::is_waiting_for_daemon) may have changed.
    pub async fn changed(&self) {
        let (mut pending, mut connection_count) =
            (self.pending.subscribe(), self.connection_count.subscribe());
        tokio::select! {
            _ = pending.changed() => {}
            _ = connection_count.changed() => {}
        }
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

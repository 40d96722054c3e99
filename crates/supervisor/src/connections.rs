//! The state of each supervisor's connection to its worker.

use std::collections::HashMap;

use jiff::Timestamp;
use midwatch_api::SessionId;
use parking_lot::Mutex;

use crate::SessionService;

/// The state of the daemon's connection to the worker of a live session.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkerConnection {
    /// The daemon has ensured that no worker is running, or is starting one.
    NoWorker,
    /// The daemon is connected to the worker.
    Connected,
    /// The connection is lost, and the worker may still be running.
    Lost {
        /// When the connection was lost.
        since: Timestamp,
    },
    /// The worker has exited, and the session's log does not record that yet.
    Exited,
}

/// The connection state of each session whose supervisor has tried to connect to its worker.
#[derive(Default)]
pub(crate) struct WorkerConnections(Mutex<HashMap<SessionId, WorkerConnection>>);

impl WorkerConnections {
    /// Stores `connection`, and returns whether that changes the state from or to lost.
    fn set(&self, session: SessionId, connection: Option<WorkerConnection>) -> bool {
        let mut connections = self.0.lock();
        let is_lost = |connection: Option<&WorkerConnection>| {
            matches!(connection, Some(WorkerConnection::Lost { .. } | WorkerConnection::Exited))
        };
        let (was_lost, is_lost) =
            (is_lost(connections.get(&session)), is_lost(connection.as_ref()));
        match connection {
            // Keep the `since` of the first loss.
            Some(WorkerConnection::Lost { .. }) if was_lost => {}
            Some(connection) => drop(connections.insert(session, connection)),
            None => drop(connections.remove(&session)),
        }
        was_lost != is_lost
    }
}

impl SessionService {
    /// Returns the state of the connection to the worker of `session`, or `None` if no supervisor
    /// has tried to connect.
    pub fn get_worker_connection(&self, session: SessionId) -> Option<WorkerConnection> {
        self.connections.0.lock().get(&session).copied()
    }

    /// Records `connection`, which is `None` once the supervisor exits. Notifies the observers if
    /// the connection was lost or regained.
    pub(crate) async fn set_worker_connection(
        &self,
        session: SessionId,
        connection: Option<WorkerConnection>,
    ) {
        if self.connections.set(session, connection) {
            for observer in self.observers.iter() {
                observer.on_connection_changed(session).await;
            }
        }
    }
}

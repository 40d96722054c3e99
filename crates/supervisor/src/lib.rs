//! Durable sessions, as the daemon runs them.
//!
//! Each session that has a worker or a caller has a supervisor task, which relays commands to the
//! worker and indexes the session's log. Reads come from that index. Other services hook into a
//! session's lifecycle through [`SessionObserver`].

mod connections;
mod gc;
mod handlers;
pub mod index;
mod intent;
mod last_message;
mod log_stream;
mod observer;
mod quotas;
mod registry;
mod restore;
mod sessions;
mod supervisor;
mod viewers;
mod worker_link;
mod workers;

use std::sync::Arc;

use midwatch_backends::Backends;
use midwatch_runtime::operation::Route;
use midwatch_runtime::{LateBound, Runtime};
use midwatch_store::KeyedMutex;

pub use crate::connections::WorkerConnection;
use crate::connections::WorkerConnections;
pub use crate::intent::SessionIntent;
pub use crate::last_message::LastMessage;
pub use crate::observer::{
    EndedTurn, IdleCost, IndexedBatch, NewSession, SessionObserver, ToolServer,
};
use crate::registry::Registry;
pub use crate::registry::SupervisorHandle;
pub use crate::sessions::{read_turn_records, unknown_session_error};
use crate::viewers::ViewerCounts;
pub use crate::workers::WorkerController;

/// The operations on sessions and workers.
pub const ROUTES: &[&[Route<SessionService>]] = &[handlers::ROUTES, quotas::ROUTES];

/// Opens, prompts, reads and stops sessions.
pub struct SessionService {
    runtime: Arc<Runtime>,
    backends: Backends,
    registry: Registry,
    viewers: ViewerCounts,
    connections: WorkerConnections,
    /// One lock for each A2A task name whose worker is being created or stopped.
    task_locks: KeyedMutex<String>,
    observers: LateBound<[Box<dyn SessionObserver>]>,
    tools: LateBound<dyn ToolServer>,
}

impl SessionService {
    /// Creates the service. Call [`register`](Self::register) before any other method.
    pub fn new(runtime: Arc<Runtime>) -> Arc<Self> {
        Arc::new(Self {
            backends: Backends::new(&runtime.home, &runtime.key),
            runtime,
            registry: Registry::default(),
            viewers: ViewerCounts::default(),
            connections: WorkerConnections::default(),
            task_locks: KeyedMutex::default(),
            observers: LateBound::default(),
            tools: LateBound::default(),
        })
    }

    /// Sets the observers, which are notified in order, and the server of the agents' tool calls.
    pub fn register(&self, observers: Box<[Box<dyn SessionObserver>]>, tools: Box<dyn ToolServer>) {
        self.observers.bind(observers);
        self.tools.bind(tools);
    }
}

impl AsRef<Runtime> for SessionService {
    fn as_ref(&self) -> &Runtime {
        &self.runtime
    }
}

//! The backends on which workers run, behind one trait.

mod container;
mod local;
mod records;

use std::sync::Arc;

use async_trait::async_trait;
use midwatch_api::ops::Environment;
use midwatch_api::session::SessionSpec;
use midwatch_api::{Code, Result, Seq, SessionId};
use midwatch_auth::DaemonKey;
use midwatch_config::{Config, Home};
pub use midwatch_engines::Connection;
use midwatch_session::link::WorkerConfig;

pub use crate::container::init;
pub use crate::records::WorkerRecords;

/// Creates, lists and stops workers. A backend reads a worker's metadata from the worker's labels,
/// so a new daemon discovers the workers of its predecessor.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Returns the records of the workers that may exist. Reading them needs no engine.
    fn records(&self) -> &WorkerRecords;

    /// The backend's name in the config and in `--backend`.
    fn name(&self) -> &'static str {
        self.records().backend
    }

    /// Whether the backend's workers are slow to start and are reached over a network.
    fn is_remote(&self) -> bool {
        false
    }

    /// Fails if it is known in advance that this backend cannot start a worker for `spec`.
    async fn validate_session(
        &self,
        spec: &SessionSpec,
        config: &Config,
        environment: &Environment,
    ) -> Result<()>;

    /// Starts a worker, and returns once it responds. A failure leaves no resources. After a
    /// cancellation, [`stop`](Self::stop) cleans up.
    async fn create(&self, params: CreateWorkerParams<'_>) -> Result<WorkerLabels>;

    /// Lists this home's workers, including unresponsive ones.
    async fn list(&self, config: &Config) -> Result<Vec<WorkerLabels>>;

    /// Opens the daemon's connection to a worker. `None` means that the worker does not exist, and
    /// an error means that its state is unknown.
    async fn connect(&self, worker: SessionId) -> Result<Option<Box<dyn Connection>>>;

    /// Durably copies a worker's log, and the files of each ended turn, to the daemon's machine.
    /// Does nothing for a worker that shares the daemon's file system.
    async fn pull_results(&self, _worker: SessionId, _scope: PullScope) -> Result<()> {
        Ok(())
    }

    /// Sends an idle worker the changes that others have made in its session's directory.
    async fn push_changes(&self, _worker: SessionId) -> Result<()> {
        Ok(())
    }

    /// Terminates a worker and all its processes, and verifies that they have exited. Idempotent.
    async fn stop(&self, worker: SessionId) -> Result<()>;
}

/// The parameters of [`Backend::create`].
pub struct CreateWorkerParams<'a> {
    /// The session that the worker runs.
    pub spec: &'a SessionSpec,
    /// The home's current configuration.
    pub config: &'a Config,
    /// The environment of the client that requested the work.
    pub environment: &'a Environment,
    /// The configuration for a local worker. A container backend adapts it.
    pub worker_config: WorkerConfig,
}

/// The metadata stored with a worker's process or container.
#[derive(Debug, Clone)]
pub struct WorkerLabels {
    /// The worker's session.
    pub id: SessionId,
    /// The task for which the worker was created, or else its session id.
    pub task: String,
    /// The URL of the worker's A2A endpoint, if it has one.
    pub url: Option<String>,
}

/// All the backends of a home.
pub struct Backends(Vec<Arc<dyn Backend>>);

impl Backends {
    /// Creates the local backend and one backend per engine of this build, without connecting to
    /// any.
    pub fn new(home: &Home, key: &DaemonKey) -> Self {
        let local: Arc<dyn Backend> = Arc::new(local::LocalBackend::new(home));
        let containers =
            midwatch_engines::ENGINES.iter().map(|&(name, open)| -> Arc<dyn Backend> {
                Arc::new(container::ContainerBackend::new(name, open, home, key))
            });
        Self([local].into_iter().chain(containers).collect())
    }

    /// Iterates over the backends, starting with the local one.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<dyn Backend>> {
        self.0.iter()
    }

    /// Returns the backend `name`, or a usage error that lists the valid names.
    pub fn get_by_name(&self, name: &str) -> Result<Arc<dyn Backend>> {
        self.iter().find(|backend| backend.name() == name).cloned().ok_or_else(|| {
            let names: Vec<_> = self.iter().map(|backend| backend.name()).collect();
            let error = Code::Usage.with_message(format!("there is no backend `{name}`"));
            error.hint(format!("The backends are: {}.", names.join(", ")))
        })
    }
}

/// How much of a worker's results to [pull](Backend::pull_results).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PullScope {
    /// The log, at least up to this sequence number.
    Until(Seq),
    /// The entire log.
    Log,
    /// The entire log, and also the files of an unfinished turn. For a worker that will not run
    /// again.
    Everything,
}

//! Docker and Kubernetes behind one trait, with the operations that a worker's container needs.
//!
//! This crate does not depend on sessions, and exposes no type of either engine. Each engine is a
//! cargo feature.

#[cfg(feature = "docker")]
mod docker;
#[cfg(feature = "kubernetes")]
mod kubernetes;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Map, Value};
use tokio::io::{AsyncRead, AsyncWrite};

/// The port on which a worker's container listens.
pub const PORT: u16 = 7411;

/// How long to wait for a container's removal.
#[cfg(any(feature = "docker", feature = "kubernetes"))]
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// The engines of this build, with their backend names.
pub const ENGINES: &[(&str, OpenEngineFn)] = &[
    #[cfg(feature = "docker")]
    ("docker", |settings| Box::pin(docker::open(settings))),
    #[cfg(feature = "kubernetes")]
    ("kubernetes", |settings| Box::pin(kubernetes::open(settings))),
];

/// Connects to an engine.
pub type OpenEngineFn =
    fn(Settings) -> Pin<Box<dyn Future<Output = Result<Box<dyn Engine>>> + Send>>;

/// The engine-specific keys of a backend's table in the config.
pub type Settings = Map<String, Value>;

/// The result of an engine operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an engine operation failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The engine's settings are invalid.
    #[error("{0}")]
    Settings(#[from] serde_json::Error),
    /// The engine could not be reached.
    #[error("{0}")]
    Unreachable(String),
    /// The engine responded with an error.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    /// Returns `Unreachable` with the root cause of `error`, because an HTTP client's own message
    /// is generic.
    pub fn unreachable(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |cause| cause.source());
        Self::Unreachable(causes.last().unwrap_or(error).to_string())
    }
}

/// A container engine.
#[async_trait]
pub trait Engine: Send + Sync {
    /// Returns settings that select this same engine even if the user's defaults change.
    fn resolved_settings(&self) -> Settings;

    /// Starts a container, and returns once it runs or has exited. After a failure the caller must
    /// remove the container, which may exist.
    async fn start(&self, spec: &ContainerSpec) -> Result<Container>;

    /// Lists the containers labelled with `home` and, if given, with `worker`.
    async fn list(&self, home: &str, worker: Option<&str>) -> Result<Vec<Container>>;

    /// Connects to the container's [`PORT`]. If nothing listens there, the only symptom may be EOF
    /// on the connection.
    async fn connect(&self, container: &Container) -> Result<Box<dyn Connection>>;

    /// Returns the last lines of the container's output.
    async fn read_output_tail(&self, container: &Container) -> Result<String>;

    /// Removes the container, and returns once it no longer exists. Idempotent.
    async fn remove(&self, container: &Container) -> Result<()>;
}

/// A bidirectional byte stream.
pub trait Connection: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Connection for T {}

/// The specification of a container. It must contain no secret, because any user of the engine can
/// read it.
#[derive(Debug)]
pub struct ContainerSpec {
    /// The container's name, which the engine requires to be unique.
    pub name: String,
    /// The value of [`Self::HOME_LABEL`].
    pub home: String,
    /// The value of [`Self::WORKER_LABEL`].
    pub worker: String,
    /// The value of [`Self::TASK_LABEL`].
    pub task: String,
    /// The image reference.
    pub image: String,
    /// The arguments of the image's entry point.
    pub arguments: Vec<String>,
    /// The numeric user id, which is also used as the group id.
    pub user: u32,
    /// The memory limit, in MiB.
    pub memory_mb: u32,
    /// The CPU limit, in cores.
    pub cpus: Option<f64>,
    /// Volumes by name, each with the path at which it is mounted.
    pub caches: BTreeMap<String, String>,
    /// How long to wait for a node with free capacity.
    pub schedule_timeout: Duration,
}

impl ContainerSpec {
    /// The label that identifies the home that owns a container.
    pub const HOME_LABEL: &str = "midwatch/home";
    /// The label that contains the worker's session id.
    pub const WORKER_LABEL: &str = "midwatch/worker";
    /// The label, or on Kubernetes the annotation, that contains the worker's task.
    pub const TASK_LABEL: &str = "midwatch/task";

    /// Returns the `label=value` selectors for [`Engine::list`].
    pub fn build_selectors(home: &str, worker: Option<&str>) -> Vec<String> {
        let worker = worker.map(|worker| format!("{}={worker}", Self::WORKER_LABEL));
        [format!("{}={home}", Self::HOME_LABEL)].into_iter().chain(worker).collect()
    }
}

/// A container as its engine reports it.
#[derive(Debug, Clone)]
pub struct Container {
    /// The engine's id, which differs for a later container of the same name.
    pub id: String,
    /// The container's name in the engine.
    pub name: String,
    /// The value of [`ContainerSpec::WORKER_LABEL`].
    pub worker: String,
    /// The value of [`ContainerSpec::TASK_LABEL`].
    pub task: String,
    /// The address at which clients reach the container's [`PORT`].
    pub address: Option<SocketAddr>,
    /// Whether the container's process has started and not exited.
    pub is_alive: bool,
}

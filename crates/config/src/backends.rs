//! The config's `[backends.NAME]` tables, for backends that run containers.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use midwatch_api::{Code, HumanDuration, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Config;

/// The settings of a backend that runs containers.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ContainerSettings {
    /// The container image in which workers run.
    pub image: String,
    /// The names of the caller's environment variables that are passed into the container.
    pub env: Vec<String>,
    /// Volumes by name, each with the path at which it is mounted.
    pub caches: BTreeMap<String, String>,
    /// The numeric user and group id in the container. It cannot be 0 (root).
    pub user: NonZeroU32,
    /// The container's memory limit, in MiB.
    pub memory_mb: NonZeroU32,
    /// The container's CPU limit, in cores. By default there is none.
    pub cpus: Option<f64>,
    /// Kubernetes only: the timeout for scheduling a pod onto a node.
    pub schedule: HumanDuration,
    /// The timeout for starting a container, including the image pull.
    pub start: HumanDuration,
    /// How long a container keeps running without a turn.
    pub idle: HumanDuration,
    /// Engine-specific keys. The engine rejects unknown keys.
    #[serde(flatten)]
    pub engine: Map<String, Value>,
}

impl Default for ContainerSettings {
    fn default() -> Self {
        Self {
            image: String::new(),
            env: Vec::new(),
            caches: BTreeMap::new(),
            user: const { NonZeroU32::new(1000).unwrap() },
            memory_mb: const { NonZeroU32::new(4096).unwrap() },
            cpus: None,
            schedule: HumanDuration::from_seconds(30),
            start: HumanDuration::from_minutes(10),
            idle: HumanDuration::from_minutes(60),
            engine: Map::new(),
        }
    }
}

impl Config {
    /// Returns the settings of `backend`. Fails if they are missing or name no image.
    pub fn get_container_settings(&self, backend: &str) -> Result<&ContainerSettings> {
        self.backends.get(backend).filter(|settings| !settings.image.is_empty()).ok_or_else(|| {
            Code::InvalidConfig
                .with_message(format!("the config names no `image` under [backends.{backend}]"))
                .hint("Build one with deploy/Dockerfile, as docs/workers.md describes.")
        })
    }
}

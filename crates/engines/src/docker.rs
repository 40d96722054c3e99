//! Docker, through the Engine API on a local socket.

use std::net::Ipv4Addr;

use async_trait::async_trait;
use bollard::errors::Error as ApiError;
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State};
use bollard::query_parameters::{
    CreateContainerOptions, CreateImageOptions, ListContainersOptions, LogsOptions,
    RemoveContainerOptions, WaitContainerOptions,
};
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::sync::RwLock;
use tokio::time::timeout;

use crate::{
    Connection, Container, ContainerSpec, Engine, Error, PORT, REMOVAL_TIMEOUT, Result, Settings,
};

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";

const BAD_REQUEST: u16 = 400;
const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// Defaults to `DOCKER_HOST`, then to the host of the current Docker context.
    host: Option<String>,
    network: Option<String>,
    pids: Option<u32>,
}

struct Docker {
    host: String,
    client: RwLock<bollard::Docker>,
    options: Options,
    resolved_settings: Settings,
}

pub(crate) async fn open(mut settings: Settings) -> Result<Box<dyn Engine>> {
    let options: Options = serde_json::from_value(settings.clone().into())?;
    let host =
        options.host.clone().map_or_else(|| bollard::context::resolve_host(DEFAULT_HOST), Ok)?;
    if !host.starts_with("unix://") {
        return Err(Error::Unreachable(format!(
            "{host} is not a Unix socket such as {DEFAULT_HOST}"
        )));
    }
    settings.insert("host".into(), host.clone().into());
    let client = RwLock::new(connect(&host).await?);
    Ok(Box::new(Docker { host, client, options, resolved_settings: settings }))
}

/// Returns a client for the newest API version that both sides support.
async fn connect(host: &str) -> Result<bollard::Docker> {
    Ok(bollard::Docker::connect_with_host(host)?.negotiate_version().await?)
}

impl Docker {
    async fn get_client(&self) -> bollard::Docker {
        self.client.read().await.clone()
    }

    fn build_create_body(&self, spec: &ContainerSpec) -> Value {
        let ContainerSpec { home, worker, task, image, arguments, user, memory_mb, cpus, .. } =
            spec;
        let (port, memory) = (format!("{PORT}/tcp"), u64::from(*memory_mb) << 20);
        let mount = |(name, path)| json!({ "Type": "volume", "Source": name, "Target": path });
        #[expect(clippy::cast_possible_truncation, reason = "sub-nano-CPU precision is irrelevant")]
        let nano_cpus = cpus.map(|cpus| (cpus * 1e9) as i64);
        json!({
            "Image": image,
            "Cmd": arguments,
            "User": format!("{user}:{user}"),
            "Labels": {
                ContainerSpec::HOME_LABEL: home,
                ContainerSpec::WORKER_LABEL: worker,
                ContainerSpec::TASK_LABEL: task,
            },
            "HostConfig": {
                "PortBindings": { &port: [{ "HostIp": Ipv4Addr::LOCALHOST }] },
                "NetworkMode": self.options.network,
                "CapDrop": ["ALL"],
                "SecurityOpt": ["no-new-privileges"],
                "Memory": memory,
                "MemorySwap": memory,
                "NanoCpus": nano_cpus,
                "PidsLimit": self.options.pids.unwrap_or(2048),
                "Mounts": spec.caches.iter().map(mount).collect::<Vec<_>>(),
            },
            "ExposedPorts": { port: {} },
        })
    }

    async fn pull_image(&self, image: &str) -> Result<()> {
        // Without a tag, the engine would pull all tags of the image.
        let has_tag = image.rsplit('/').next().is_some_and(|name| name.contains(':'));
        let (from_image, tag) = (Some(image.to_owned()), (!has_tag).then(|| "latest".to_owned()));
        let options = CreateImageOptions { from_image, tag, ..Default::default() };
        let progress = self.get_client().await.create_image(Some(options), None, None);
        progress.try_for_each(async |_| Ok(())).await.map_err(|cause| {
            let cause = Error::from(cause);
            Error::Refused(format!("the image {image} is missing, and cannot be pulled: {cause}"))
        })
    }
}

#[async_trait]
impl Engine for Docker {
    fn resolved_settings(&self) -> Settings {
        self.resolved_settings.clone()
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Container> {
        let create = async || {
            let name = Some(spec.name.clone());
            let options = CreateContainerOptions { name, ..Default::default() };
            let body = serde_json::from_value(self.build_create_body(spec))?;
            self.get_client().await.create_container(Some(options), body).await
        };
        let created = match create().await {
            Err(error) if get_status_code(&error) == Some(NOT_FOUND) => {
                self.pull_image(&spec.image).await?;
                create().await?
            }
            created => created?,
        };
        self.get_client().await.start_container(&created.id, None).await?;
        let started = self.list(&spec.home, Some(&spec.worker)).await?.pop();
        started.ok_or_else(|| Error::Refused("the container was removed as it started".into()))
    }

    async fn list(&self, home: &str, worker: Option<&str>) -> Result<Vec<Container>> {
        let filters =
            Some([("label".to_owned(), ContainerSpec::build_selectors(home, worker))].into());
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let summaries = match self.get_client().await.list_containers(Some(options.clone())).await {
            // An engine that was upgraded or downgraded may reject the negotiated API version.
            Err(error) if get_status_code(&error) == Some(BAD_REQUEST) => {
                let client = connect(&self.host).await?;
                *self.client.write().await = client.clone();
                client.list_containers(Some(options)).await?
            }
            listed => listed?,
        };
        Ok(summaries.into_iter().filter_map(parse_container).collect())
    }

    async fn connect(&self, container: &Container) -> Result<Box<dyn Connection>> {
        let address = container.address;
        let address = address
            .ok_or_else(|| Error::Refused("the container's port is not published".into()))?;
        let stream = TcpStream::connect(address).await;
        let stream = stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream));
        Ok(Box::new(stream.map_err(|cause| Error::unreachable(&cause))?))
    }

    async fn read_output_tail(&self, container: &Container) -> Result<String> {
        let options =
            LogsOptions { stdout: true, stderr: true, tail: "10".into(), ..Default::default() };
        let chunks = self.get_client().await.logs(&container.id, Some(options));
        Ok(chunks.map_ok(|chunk| chunk.to_string()).try_collect().await?)
    }

    async fn remove(&self, container: &Container) -> Result<()> {
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        let client = self.get_client().await;
        let mut removed = client.remove_container(&container.id, Some(options)).await;
        // Another client is removing the container, and its name is in use until that finishes.
        if removed.as_ref().is_err_and(|error| get_status_code(error) == Some(CONFLICT)) {
            let wait_options = WaitContainerOptions { condition: "removed".into() };
            let wait_stream = client.wait_container(&container.id, Some(wait_options));
            removed = timeout(REMOVAL_TIMEOUT, wait_stream.try_for_each(async |_| Ok(())))
                .await
                .unwrap_or(removed);
        }
        match removed {
            // The wait reports the exit code of the container as an error.
            Err(ApiError::DockerContainerWaitError { error, .. }) if error.is_empty() => Ok(()),
            Err(error) if get_status_code(&error) == Some(NOT_FOUND) => Ok(()),
            removed => Ok(removed?),
        }
    }
}

fn parse_container(summary: ContainerSummary) -> Option<Container> {
    let mut labels = summary.labels?;
    let published = summary.ports.into_iter().flatten().find(|port| port.private_port == PORT);
    Some(Container {
        id: summary.id?,
        // A container that is being removed may have no name.
        name: summary.names.unwrap_or_default().pop().unwrap_or_default(),
        worker: labels.remove(ContainerSpec::WORKER_LABEL)?,
        task: labels.remove(ContainerSpec::TASK_LABEL)?,
        address: published.and_then(|port| Some((Ipv4Addr::LOCALHOST, port.public_port?).into())),
        is_alive: matches!(summary.state, Some(State::RUNNING | State::PAUSED)),
    })
}

fn get_status_code(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        match error {
            ApiError::DockerResponseServerError { status_code, message } if message.is_empty() => {
                Self::Refused(format!("the engine responded with status {status_code}"))
            }
            ApiError::DockerResponseServerError { message, .. }
            | ApiError::DockerStreamError { error: message } => Self::Refused(message),
            other => Self::unreachable(&other),
        }
    }
}

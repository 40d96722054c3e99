//! A client of one engine, scoped to the containers of one home.

use std::time::Duration;

use midwatch_api::text::truncate_to_tail;
use midwatch_api::{Code, Error, Result, SessionId};
use midwatch_auth::DaemonKey;
use midwatch_engines::{self as engines, Container, ContainerSpec, Engine, OpenEngineFn, Settings};
use tokio::time::{Instant, sleep, timeout};

use super::protocol::{Channel, InitRequest};
use crate::WorkerLabels;

/// The timeout of one engine query.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long an init process may be unresponsive while the engine reports its container as running.
const INIT_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct EngineClient {
    name: &'static str,
    pub engine: Box<dyn Engine>,
    key: DaemonKey,
    /// The label value of this home's containers. It derives from the daemon key, which is unique
    /// to the home.
    pub home_label: String,
}

impl EngineClient {
    pub async fn open(
        name: &'static str,
        open_engine: OpenEngineFn,
        settings: &Settings,
        key: &DaemonKey,
    ) -> Result<Self> {
        let engine = query_engine(name, open_engine(settings.clone())).await?;
        Ok(Self {
            name,
            engine,
            key: key.clone(),
            home_label: key.derive_token("home").compute_digest()[..20].to_owned(),
        })
    }

    pub async fn list(&self, worker: Option<SessionId>) -> Result<Vec<Container>> {
        let worker = worker.map(|id| id.to_string());
        query_engine(self.name, self.engine.list(&self.home_label, worker.as_deref())).await
    }

    /// Starts a container, and returns once its init process responds.
    pub async fn start(
        &self,
        worker: SessionId,
        spec: &ContainerSpec,
    ) -> Result<(WorkerLabels, Channel)> {
        let started = self.engine.start(spec).await;
        let container = started.map_err(|error| convert_engine_error(self.name, &error))?;
        let problem = match (
            parse_labels(&container),
            self.open_channel(worker, Some(container.clone())).await,
        ) {
            (Some(labels), Ok(Some(channel))) => return Ok((labels, channel)),
            (_, Err(error)) => error.message,
            _ => "the container exited".to_owned(),
        };
        let output = query_engine(self.name, self.engine.read_output_tail(&container))
            .await
            .unwrap_or_default();
        let (image, output) = (&spec.image, truncate_to_tail(output.trim(), 2048));
        let message = format!("the container of {image} did not answer: {problem}\n{output}");
        let hint = "The image's entry point must be this version of `midwatch`.";
        Err(Code::EngineRefused.with_message(message.trim_end()).hint(hint))
    }

    /// Opens a channel to the worker's init process, or returns `None` if the container has exited.
    /// Retries, because an engine reports an exit late and does not report when the init process
    /// starts to listen.
    pub async fn open_channel(
        &self,
        worker: SessionId,
        mut known_container: Option<Container>,
    ) -> Result<Option<Channel>> {
        let start = Instant::now();
        loop {
            let container = match known_container.take() {
                Some(container) => Some(container),
                None => self.list(Some(worker)).await?.pop(),
            };
            let Some(container) = container.filter(|container| container.is_alive) else {
                return Ok(None);
            };
            let timeout_error =
                || Err(Code::WorkerUnreachable.with_message(format!("{worker} does not answer")));
            match timeout(INIT_TIMEOUT, self.connect_and_authenticate(worker, &container))
                .await
                .unwrap_or_else(|_| timeout_error())
            {
                Err(_) if start.elapsed() < INIT_TIMEOUT => sleep(start.elapsed() / 8).await,
                result => return result.map(Some),
            }
        }
    }

    async fn connect_and_authenticate(
        &self,
        worker: SessionId,
        container: &Container,
    ) -> Result<Channel> {
        let mut channel =
            Channel::new(query_engine(self.name, self.engine.connect(container)).await?);
        channel
            .send_request(&InitRequest::Authenticate(self.key.derive_token(worker)), &mut [])
            .await
            .map(|()| channel)
    }

    pub async fn remove(&self, worker: SessionId) -> Result<()> {
        for container in self.list(Some(worker)).await? {
            self.engine
                .remove(&container)
                .await
                .map_err(|error| convert_engine_error(self.name, &error))?;
        }
        Ok(())
    }
}

pub(super) fn parse_labels(container: &Container) -> Option<WorkerLabels> {
    // A worker whose task equals its session id was not created to serve A2A.
    let address = container.address.filter(|_| container.task != container.worker);
    let (id, task) = (container.worker.parse().ok()?, container.task.clone());
    Some(WorkerLabels { id, task, url: address.map(|address| format!("http://{address}")) })
}

async fn query_engine<T>(name: &str, query: impl Future<Output = engines::Result<T>>) -> Result<T> {
    let timeout_error = |_| Err(engines::Error::Unreachable("the request timed out".into()));
    timeout(ENGINE_TIMEOUT, query)
        .await
        .unwrap_or_else(timeout_error)
        .map_err(|error| convert_engine_error(name, &error))
}

fn convert_engine_error(name: &str, error: &engines::Error) -> Error {
    match error {
        engines::Error::Settings(_) => {
            Code::InvalidConfig.with_message(format!("the config's [backends.{name}]: {error}"))
        }
        engines::Error::Unreachable(_) => Code::EngineUnreachable
            .with_message(format!("cannot reach {name}: {error}"))
            .hint(format!(
                "Start the engine, or set its location under [backends.{name}]. The daemon reads \
                 DOCKER_HOST and KUBECONFIG when it starts: `midwatch daemon restart`."
            )),
        engines::Error::Refused(_) => Code::EngineRefused.with_message(format!("{name}: {error}")),
    }
}

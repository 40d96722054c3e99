//! Kubernetes: a bare pod, which the daemon reaches through the API server.

mod pod;

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{
    DeleteParams, ListParams, LogParams, PostParams, Preconditions, WatchEvent, WatchParams,
};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::Request;
use kube::{Api, Client, Config, ResourceExt};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use self::pod::PodStatus;
use crate::{
    Connection, Container, ContainerSpec, Engine, Error, PORT, REMOVAL_TIMEOUT, Result, Settings,
};

/// The delay before a watch that has ended is restarted.
const WATCH_RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// Defaults to the kubeconfig's current context, then to the cluster in which the daemon runs.
    context: Option<String>,
    namespace: Option<String>,
    /// Secrets whose keys become environment variables.
    secrets: Vec<String>,
    /// The pod's labels, beside those that identify its worker.
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    /// Fields of the pod's spec.
    pod: Settings,
}

struct Kubernetes {
    pods: Api<Pod>,
    options: Options,
    resolved_settings: Settings,
}

pub(crate) async fn open(mut settings: Settings) -> Result<Box<dyn Engine>> {
    let options: Options = serde_json::from_value(settings.clone().into())?;
    let context = options.context.clone().or_else(|| Kubeconfig::read().ok()?.current_context);
    settings.insert("context".into(), context.clone().into());
    let config = if context.is_some() {
        let config =
            Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() }).await;
        config.map_err(|cause| Error::Unreachable(cause.to_string()))?
    } else {
        let message =
            "there is no kubeconfig with a current context, and the daemon is not running in a pod";
        Config::incluster().map_err(|_| Error::Unreachable(message.into()))?
    };
    let namespace = options.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
    let pods = Api::namespaced(Client::try_from(config)?, &namespace);
    settings.insert("namespace".into(), namespace.into());
    Ok(Box::new(Kubernetes { pods, options, resolved_settings: settings }))
}

impl Kubernetes {
    /// Sends `manifest` as raw JSON for the server to validate. The typed API would drop a
    /// misspelled or newer field.
    async fn create_pod(&self, manifest: &Value) -> kube::Result<Pod> {
        let url = self.pods.resource_url();
        let request = Request::new(url).create(&PostParams::default(), manifest.to_string().into());
        let mut request = request.map_err(kube::Error::BuildRequest)?;
        let strict = format!("{url}?fieldValidation=Strict").parse();
        *request.uri_mut() = strict.map_err(|cause| kube::Error::Service(Box::new(cause)))?;
        self.pods.clone().into_client().request(request).await
    }

    /// Returns the pod `name` and the resource version from which to watch it. Uses `list`, so the
    /// `get` permission is not required.
    async fn find_pod(&self, name: &str) -> Result<(Option<Pod>, String)> {
        let mut found =
            self.pods.list(&ListParams::default().fields(&build_name_selector(name))).await?;
        Ok((found.items.pop(), found.metadata.resource_version.unwrap_or_default()))
    }

    /// Updates `pod` until `is_done` is true for it. Returns whether the pod still exists.
    async fn watch_until(&self, pod: &mut Pod, is_done: fn(&Pod) -> bool) -> Result<bool> {
        let params = WatchParams::default().fields(&build_name_selector(&pod.name_any()));
        let mut version = pod.resource_version().unwrap_or_default();
        while !is_done(pod) {
            if let Ok(events) = self.pods.watch(&params, &version).await {
                let mut events = pin!(events);
                while let Ok(Some(event)) = events.try_next().await {
                    match event {
                        WatchEvent::Modified(new) => *pod = new,
                        WatchEvent::Deleted(_) => return Ok(false),
                        WatchEvent::Bookmark(_) => {}
                        WatchEvent::Added(_) | WatchEvent::Error(_) => break,
                    }
                    if is_done(pod) {
                        return Ok(true);
                    }
                }
            }
            // The watch timed out, was disconnected, or had an expired version. A list recovers
            // from each case.
            sleep(WATCH_RETRY_DELAY).await;
            let (found, listed_version) = self.find_pod(&pod.name_any()).await?;
            let Some(found) = found.filter(|candidate| candidate.uid() == pod.uid()) else {
                return Ok(false);
            };
            (*pod, version) = (found, listed_version);
        }
        Ok(true)
    }

    /// Deletes the pod, and returns it if it is still terminating.
    async fn delete_pod(
        &self,
        container: &Container,
        grace_seconds: Option<u32>,
    ) -> Result<Option<Pod>> {
        let uid = Some(container.id.clone());
        let preconditions = Some(Preconditions { uid, resource_version: None });
        let params = DeleteParams {
            grace_period_seconds: grace_seconds,
            preconditions,
            ..Default::default()
        };
        match self.pods.delete(&container.name, &params).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => {
                Ok(None)
            }
            deleted => Ok(deleted?
                .left()
                .filter(|pod| pod.metadata.deletion_grace_period_seconds > Some(0))),
        }
    }
}

#[async_trait]
impl Engine for Kubernetes {
    fn resolved_settings(&self) -> Settings {
        self.resolved_settings.clone()
    }

    async fn start(&self, spec: &ContainerSpec) -> Result<Container> {
        let mut pod = match self.create_pod(&pod::build_manifest(spec, &self.options)).await {
            // The client retries a request that timed out, and the first attempt may have
            // succeeded.
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                let found = self.find_pod(&spec.name).await?.0;
                found
                    .filter(|existing| pod::matches_spec(existing, spec))
                    .ok_or(Error::Refused(status.message))?
            }
            created => created?,
        };
        // An autoscaler may add a node, so an unschedulable pod is not an immediate failure.
        let scheduled = self.watch_until(&mut pod, |pod| {
            !matches!(PodStatus::from_pod(pod), PodStatus::Unscheduled(_))
        });
        let exists = match timeout(spec.schedule_timeout, scheduled).await {
            Ok(exists) => {
                exists?
                    && self
                        .watch_until(&mut pod, |pod| {
                            PodStatus::from_pod(pod) != PodStatus::Starting
                        })
                        .await?
            }
            Err(_) => true,
        };
        match PodStatus::from_pod(&pod) {
            PodStatus::Unscheduled(reason) => Err(format!("the pod cannot be scheduled: {reason}")),
            PodStatus::Failed(reason) => {
                Err(format!("the pod of {} cannot start: {reason}", spec.image))
            }
            _ => pod::to_container(&pod)
                .filter(|_| exists)
                .ok_or("the pod was deleted as it started".into()),
        }
        .map_err(Error::Refused)
    }

    async fn list(&self, home: &str, worker: Option<&str>) -> Result<Vec<Container>> {
        let params =
            ListParams::default().labels(&ContainerSpec::build_selectors(home, worker).join(","));
        Ok(self.pods.list(&params).await?.iter().filter_map(pod::to_container).collect())
    }

    /// Port forwarding works from inside and outside the cluster, and is encrypted up to the node.
    async fn connect(&self, container: &Container) -> Result<Box<dyn Connection>> {
        let stream = self.pods.portforward(&container.name, &[PORT]).await?.take_stream(PORT);
        Ok(Box::new(
            stream.ok_or_else(|| Error::Refused("the pod's port is not forwarded".into()))?,
        ))
    }

    async fn read_output_tail(&self, container: &Container) -> Result<String> {
        let container_name = Some(pod::CONTAINER_NAME.into());
        let params =
            LogParams { container: container_name, tail_lines: Some(10), ..LogParams::default() };
        Ok(self.pods.logs(&container.name, &params).await?)
    }

    async fn remove(&self, container: &Container) -> Result<()> {
        let Some(mut pod) = self.delete_pod(container, None).await? else { return Ok(()) };
        match timeout(REMOVAL_TIMEOUT, self.watch_until(&mut pod, |_| false)).await {
            Ok(Ok(_)) => Ok(()),
            // The pod's node may be unreachable, so force the deletion.
            _ => self.delete_pod(container, Some(0)).await.map(drop),
        }
    }
}

fn build_name_selector(name: &str) -> String {
    format!("metadata.name={name}")
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status.message),
            other => Self::unreachable(&other),
        }
    }
}

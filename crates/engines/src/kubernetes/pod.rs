//! The manifest of a worker's pod, and the interpretation of its status.

use k8s_openapi::api::core::v1::{ContainerState, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::Options;
use crate::{Container, ContainerSpec, PORT};

/// The name of the worker's container. A cluster may inject sidecars.
pub(super) const CONTAINER_NAME: &str = "worker";

/// A worker's resource requests. They are low because an agent mostly waits for its model.
const REQUESTED_MEMORY_MB: u32 = 512;
const REQUESTED_CPUS: f64 = 0.1;

/// The waiting reasons of a container that is starting normally.
const NORMAL_WAITING_REASONS: [&str; 2] = ["ContainerCreating", "PodInitializing"];

pub(super) fn build_manifest(container_spec: &ContainerSpec, options: &Options) -> Value {
    let ContainerSpec { name, home, worker, task, image, arguments, user, memory_mb, cpus, .. } =
        container_spec;
    // A claim name may contain dots but a volume name may not, so volumes are numbered.
    let map_caches = |make: fn(String, (&String, &String)) -> Value| -> Vec<_> {
        container_spec
            .caches
            .iter()
            .enumerate()
            .map(|(index, cache)| make(format!("cache-{index}"), cache))
            .collect()
    };
    let secrets = options.secrets.iter().map(|name| json!({ "secretRef": { "name": name } }));
    let mut limits = json!({ "memory": format!("{memory_mb}Mi") });
    if let Some(cpus) = cpus {
        limits["cpu"] = cpus.to_string().into();
    }
    let mut spec = json!({
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": user,
            "runAsGroup": user,
            "fsGroup": user,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": { "type": "RuntimeDefault" },
        },
        "volumes": map_caches(|name, (claim, _)| json!({ "name": name, "persistentVolumeClaim": { "claimName": claim } })),
        "containers": [{
            "name": CONTAINER_NAME,
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "args": arguments,
            "envFrom": secrets.collect::<Vec<_>>(),
            "ports": [{ "containerPort": PORT }],
            "volumeMounts": map_caches(|name, (_, path)| json!({ "name": name, "mountPath": path })),
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "capabilities": { "drop": ["ALL"] },
            },
            "resources": {
                "limits": limits,
                "requests": {
                    "memory": format!("{}Mi", REQUESTED_MEMORY_MB.min(*memory_mb)),
                    "cpu": cpus.map_or(REQUESTED_CPUS, |cpus| cpus.min(REQUESTED_CPUS)).to_string(),
                },
            },
        }],
    });
    merge_json(&mut spec, options.pod.clone().into());
    let mut metadata = json!({ "labels": options.labels, "annotations": options.annotations });
    // These override the configured values, because the daemon finds its pods by them.
    let identity = json!({
        "name": name,
        "labels": { ContainerSpec::HOME_LABEL: home, ContainerSpec::WORKER_LABEL: worker },
        "annotations": { ContainerSpec::TASK_LABEL: task },
    });
    merge_json(&mut metadata, identity);
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec })
}

/// Merges objects and appends arrays, so an override of one `securityContext` field keeps the
/// others.
fn merge_json(base: &mut Value, overrides: Value) {
    match (base, overrides) {
        (Value::Object(base), Value::Object(overrides)) => {
            for (field, value) in overrides {
                merge_json(base.entry(field).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(overrides)) => base.extend(overrides),
        (base, overrides) => *base = overrides,
    }
}

pub(super) fn matches_spec(pod: &Pod, spec: &ContainerSpec) -> bool {
    let has_label = |label, value| pod.labels().get(label) == Some(value);
    has_label(ContainerSpec::HOME_LABEL, &spec.home)
        && has_label(ContainerSpec::WORKER_LABEL, &spec.worker)
        && pod.metadata.deletion_timestamp.is_none()
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum PodStatus {
    /// The pod has no node, for the given reason.
    Unscheduled(String),
    Starting,
    /// The pod cannot start, for the given reason.
    Failed(String),
    Running,
    Terminated,
}

impl PodStatus {
    pub fn from_pod(pod: &Pod) -> Self {
        let status = pod.status.clone().unwrap_or_default();
        if pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_none()) {
            let detail =
                status.conditions.into_iter().flatten().find_map(|condition| condition.message);
            return Self::Unscheduled(
                detail.unwrap_or_else(|| "no scheduler has processed the pod".into()),
            );
        }
        let failed = |reason: Option<String>, message| {
            Self::Failed([reason, message].into_iter().flatten().collect::<Vec<_>>().join(": "))
        };
        let worker_status = status
            .container_statuses
            .into_iter()
            .flatten()
            .find(|container| container.name == CONTAINER_NAME);
        match worker_status.and_then(|container| container.state) {
            Some(ContainerState { terminated: Some(terminated), .. })
                if terminated.message.is_some() =>
            {
                failed(terminated.reason, terminated.message)
            }
            Some(ContainerState { terminated: Some(_), .. }) => Self::Terminated,
            _ if status.phase.as_deref() == Some("Failed") => {
                failed(status.reason.or(status.phase), status.message)
            }
            Some(ContainerState { running: Some(_), .. }) if status.pod_ip.is_some() => {
                Self::Running
            }
            Some(ContainerState { waiting: Some(waiting), .. })
                if waiting
                    .reason
                    .as_deref()
                    .is_some_and(|reason| !NORMAL_WAITING_REASONS.contains(&reason)) =>
            {
                failed(waiting.reason, waiting.message)
            }
            _ => Self::Starting,
        }
    }
}

pub(super) fn to_container(pod: &Pod) -> Option<Container> {
    let ip = pod.status.as_ref().and_then(|status| status.pod_ip.as_ref()?.parse().ok());
    Some(Container {
        id: pod.uid()?,
        name: pod.name_any(),
        worker: pod.labels().get(ContainerSpec::WORKER_LABEL)?.clone(),
        task: pod.annotations().get(ContainerSpec::TASK_LABEL)?.clone(),
        address: ip.map(|ip| std::net::SocketAddr::new(ip, PORT)),
        is_alive: PodStatus::from_pod(pod) == PodStatus::Running,
    })
}

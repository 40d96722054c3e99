//! A worker in a container, on any [`Engine`](midwatch_engines::Engine).
//!
//! The container's first process is its init process ([`init`]). The daemon sends it the
//! session's log and files, and it starts a local worker on them. It outlives that worker, so the
//! daemon can fetch all results before it removes the container. No secret is passed to the engine.

mod checkout;
mod engine_client;
pub mod init;
mod protocol;
mod sync;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use midwatch_api::ops::Environment;
use midwatch_api::session::SessionSpec;
use midwatch_api::{Code, Result, SessionId};
use midwatch_auth::DaemonKey;
use midwatch_config::{Config, ContainerSettings, Home, write_private};
use midwatch_engines::{ContainerSpec, OpenEngineFn, Settings};
use midwatch_session::link::encode_message;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use self::checkout::Checkout;
use self::engine_client::EngineClient;
use self::protocol::{Channel, InitRequest};
use self::sync::SyncClient;
use crate::{Backend, Connection, CreateWorkerParams, PullScope, WorkerLabels, WorkerRecords};

/// A channel that has been idle for longer is discarded, because it may have been dropped silently.
const CHANNEL_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct ContainerBackend {
    home: Home,
    key: DaemonKey,
    open_engine: OpenEngineFn,
    records: WorkerRecords,
    /// A cache of engine connections. `channels` caches the connections to init processes.
    engine_clients: Mutex<HashMap<Settings, Arc<EngineClient>>>,
    channels: Mutex<HashMap<SessionId, (Channel, SystemTime)>>,
}

/// The location of a worker, which stays valid if the config changes.
#[derive(Serialize, Deserialize)]
struct ContainerRecord {
    engine: Settings,
    /// The checkout that the container has a copy of, if any.
    checkout: Option<Checkout>,
}

impl ContainerBackend {
    pub fn new(
        name: &'static str,
        open_engine: OpenEngineFn,
        home: &Home,
        key: &DaemonKey,
    ) -> Self {
        let (records, engine_clients, channels) =
            (WorkerRecords::new(home, name), Mutex::default(), Mutex::default());
        Self {
            home: home.clone(),
            key: key.clone(),
            open_engine,
            records,
            engine_clients,
            channels,
        }
    }

    async fn get_engine_client(&self, settings: &Settings) -> Result<Arc<EngineClient>> {
        if let Some(client) = self.engine_clients.lock().get(settings) {
            return Ok(client.clone());
        }
        let client =
            Arc::new(EngineClient::open(self.name(), self.open_engine, settings, &self.key).await?);
        let keys = [settings.clone(), client.engine.resolved_settings()];
        self.engine_clients.lock().extend(keys.map(|settings| (settings, client.clone())));
        Ok(client)
    }

    /// Opens a channel to the worker's init process. Returns `None` if the container does not
    /// exist.
    async fn open_channel(&self, worker: SessionId) -> Result<Option<Channel>> {
        let Some(ContainerRecord { engine, .. }) = self.records.read(worker) else {
            return Ok(None);
        };
        self.get_engine_client(&engine).await?.open_channel(worker, None).await
    }

    /// Synchronizes with the worker's container in `direction`. Does nothing if the container does
    /// not exist.
    async fn sync_container(&self, worker: SessionId, direction: SyncDirection) -> Result<()> {
        let Some(ContainerRecord { checkout, .. }) = self.records.read(worker) else {
            return Ok(());
        };
        let log = self.home.session_log_path(worker);
        let cached = self.channels.lock().remove(&worker);
        let is_fresh = |last_used: &SystemTime| {
            last_used.elapsed().is_ok_and(|age| age < CHANNEL_IDLE_TIMEOUT)
        };
        let mut cached = cached.and_then(|(channel, used)| is_fresh(&used).then_some(channel));
        // A broken channel does not imply that the container is gone, so retry with a new channel.
        for tries_left in (0..3).rev() {
            let channel = match cached.take() {
                Some(channel) => Some(channel),
                None => self.open_channel(worker).await?,
            };
            let Some(mut channel) = channel else { break };
            let mut sync_client = SyncClient {
                worker,
                log_path: &log,
                checkout: checkout.as_ref(),
                channel: &mut channel,
            };
            let result = match direction {
                SyncDirection::Pull(scope) => sync_client.pull_log(scope).await,
                SyncDirection::Push => sync_client.push_changes().await,
            };
            match result {
                Err(error) if error.code == Code::WorkerUnreachable && tries_left > 0 => {}
                result => return result.map(|()| self.cache_channel(worker, channel)),
            }
        }
        Ok(())
    }

    fn cache_channel(&self, worker: SessionId, channel: Channel) {
        self.channels.lock().insert(worker, (channel, SystemTime::now()));
    }

    fn build_container_spec(
        &self,
        client: &EngineClient,
        spec: &SessionSpec,
        settings: &ContainerSettings,
    ) -> ContainerSpec {
        let task = spec.get_worker_task();
        ContainerSpec {
            // The name derives from the task, so the engine rejects a second container for the same
            // task.
            name: format!(
                "midwatch-{}",
                &self.key.derive_token(format_args!("task {task}")).compute_digest()[..20]
            ),
            home: client.home_label.clone(),
            worker: spec.id.to_string(),
            task,
            image: settings.image.clone(),
            arguments: vec![init::ROLE.into(), self.key.derive_token(spec.id).compute_digest()],
            user: settings.user.get(),
            memory_mb: settings.memory_mb.get(),
            cpus: settings.cpus,
            caches: settings.caches.clone(),
            schedule_timeout: settings.schedule.as_duration(),
        }
    }

    async fn start_container(&self, params: CreateWorkerParams<'_>) -> Result<WorkerLabels> {
        let spec = params.spec;
        let settings = params.config.get_container_settings(self.name())?;
        let (client, checkout) = (
            self.get_engine_client(&settings.engine).await?,
            Checkout::from_spec(&self.home, spec)?,
        );
        // Check that the engine is reachable before writing the record. With a record, the daemon
        // would wait for the engine in case the container exists.
        client.list(Some(spec.id)).await?;
        let record = ContainerRecord {
            engine: client.engine.resolved_settings(),
            checkout: checkout.clone(),
        };
        write_private(&self.records.get_path(spec.id), &encode_message(&record))?;

        let container_spec = self.build_container_spec(&client, spec, settings);
        // `join!`, not `try_join!`: a cancelled start could create a container that is never
        // removed.
        let (started, initial_files) = tokio::join!(
            client.start(spec.id, &container_spec),
            sync::pack_initial_files(checkout.as_ref())
        );
        let ((labels, mut channel), initial_files) = (started?, initial_files?);
        let log = self.home.session_log_path(spec.id);
        let mut sync_client = SyncClient {
            worker: spec.id,
            log_path: &log,
            checkout: checkout.as_ref(),
            channel: &mut channel,
        };
        sync_client.start_worker(params, settings, labels.url.clone(), initial_files).await?;
        self.cache_channel(spec.id, channel);
        Ok(labels)
    }
}

#[derive(Clone, Copy)]
enum SyncDirection {
    Pull(PullScope),
    Push,
}

#[async_trait]
impl Backend for ContainerBackend {
    fn records(&self) -> &WorkerRecords {
        &self.records
    }

    fn is_remote(&self) -> bool {
        true
    }

    async fn validate_session(
        &self,
        spec: &SessionSpec,
        config: &Config,
        _: &Environment,
    ) -> Result<()> {
        if spec.sandbox {
            return Err(Code::Usage
                .with_message("--sandbox is for local workers; a container is already isolated"));
        }
        Checkout::from_spec(&self.home, spec)?;
        let client =
            self.get_engine_client(&config.get_container_settings(self.name())?.engine).await?;
        client.list(Some(spec.id)).await.map(drop)
    }

    async fn create(&self, params: CreateWorkerParams<'_>) -> Result<WorkerLabels> {
        let (worker, name) = (params.spec.id, self.name());
        let start_timeout = params.config.get_container_settings(name)?.start;
        let started = timeout(start_timeout.as_duration(), self.start_container(params))
            .await
            .unwrap_or_else(|_| {
                let error = Code::EngineRefused
                    .with_message(format!("{name} started no worker in {start_timeout}"));
                Err(error
                    .hint(format!("For a large image, raise `start` under [backends.{name}].")))
            });
        if started.is_err() && self.records.contains(worker) {
            // If `stop` fails too, the record remains and the daemon retries.
            let _ = self.stop(worker).await;
        }
        started
    }

    async fn list(&self, config: &Config) -> Result<Vec<WorkerLabels>> {
        let records = self.records.list_ids()?.into_iter().filter_map(|id| self.records.read(id));
        let configured =
            config.get_container_settings(self.name()).ok().map(|settings| settings.engine.clone());
        let (mut queried, mut workers) = (Vec::new(), Vec::<WorkerLabels>::new());
        for settings in records.map(|record: ContainerRecord| record.engine).chain(configured) {
            let client = self.get_engine_client(&settings).await?;
            if !queried.iter().any(|other| Arc::ptr_eq(other, &client)) {
                workers.extend(
                    client.list(None).await?.iter().filter_map(engine_client::parse_labels),
                );
                queried.push(client);
            }
        }
        // Two different settings may select the same engine.
        workers.sort_by_key(|labels| labels.id);
        workers.dedup_by_key(|labels| labels.id);
        Ok(workers)
    }

    async fn connect(&self, worker: SessionId) -> Result<Option<Box<dyn Connection>>> {
        let Some(mut channel) = self.open_channel(worker).await? else { return Ok(None) };
        let is_running: bool = channel.send_request(&InitRequest::Connect, &mut []).await?;
        Ok(is_running.then(|| channel.into_connection()))
    }

    async fn pull_results(&self, worker: SessionId, scope: PullScope) -> Result<()> {
        self.sync_container(worker, SyncDirection::Pull(scope)).await
    }

    async fn push_changes(&self, worker: SessionId) -> Result<()> {
        self.sync_container(worker, SyncDirection::Push).await
    }

    async fn stop(&self, worker: SessionId) -> Result<()> {
        self.channels.lock().remove(&worker);
        let configured = || -> Result<_> {
            let engine =
                Config::load(&self.home)?.get_container_settings(self.name())?.engine.clone();
            Ok(ContainerRecord { engine, checkout: None })
        };
        let ContainerRecord { engine, checkout } =
            self.records.read(worker).map_or_else(configured, Ok)?;
        self.get_engine_client(&engine).await?.remove(worker).await?;
        if let Some(checkout) = checkout {
            // The checkout's directory may no longer exist.
            let _ = checkout.delete_sync_refs(worker).await;
        }
        self.records.remove(worker)
    }
}

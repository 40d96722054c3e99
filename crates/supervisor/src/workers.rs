//! The controller, which creates, lists and stops workers independently of their backend.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use midwatch_a2a::controller::Controller;
use midwatch_api::ops::Environment;
use midwatch_api::session::SessionSpec;
use midwatch_api::worker::{
    CreateWorker, CreatedWorker, StopWorker, StoppedWorker, Worker, WorkerList, WorkerState,
    check_task,
};
use midwatch_api::{Code, Context, IdempotencyKey, Result, SessionId};
use midwatch_auth::Token;
use midwatch_backends::{Backend, CreateWorkerParams, WorkerLabels};
use midwatch_config::{Config, Provider, SessionRequest};
use midwatch_process::crash_point;
use midwatch_runtime::{Intent, run_blocking};
use midwatch_session::link::{A2aEndpointConfig, DaemonMessage, WorkerConfig, encode_message};
use midwatch_session::{Follower, Log};
use midwatch_store::Durability;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::{SessionIntent, SessionService, index};

/// A worker that takes longer to respond is reported as `unknown`.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_PROBES: usize = 32;

type FoundWorker = (Arc<dyn Backend>, WorkerLabels);

/// Implements the A2A [`Controller`] on top of the session service.
pub struct WorkerController(pub Arc<SessionService>);

impl Controller for WorkerController {
    async fn create_worker(&self, request: CreateWorker) -> Result<CreatedWorker> {
        let Self(service) = self;
        check_task(&request.task)?;
        // A request that arrives over A2A bypasses the validation in the operation registry.
        midwatch_runtime::request::encode_validated(&request)?;
        let config = service.runtime.load_valid_config()?;
        let _lock = service.task_locks.lock(request.task.clone()).await;
        // Query only backends that have worker records, so that an unavailable engine does not
        // block the others.
        let in_use = |backend: &dyn Backend| Ok(!backend.records().list_ids()?.is_empty());
        let mut found = service.find_workers(&config, in_use).await?.into_iter();
        let token = request
            .key
            .map_or_else(Token::random, |key| Ok(service.runtime.key.derive_token(key)))?;
        // Store a digest: with `request.key`, anyone who can read the home could derive the token.
        let key = IdempotencyKey::from_digest(&token.compute_digest())?;
        if let Some(found) = found.find(|(_, labels)| labels.task == request.task) {
            let reused =
                service.runtime.store.read(|db| index::find_by_key(db, key))? != Some(found.1.id);
            let token = if reused { String::new() } else { token.expose_secret() };
            return Ok(CreatedWorker { worker: service.probe_worker(found).await, token, reused });
        }
        let endpoint = A2aEndpointConfig { token_digest: token.compute_digest(), public_url: None };
        let worker = describe_worker(
            service.start_worker(&config, request, key, endpoint).await?,
            WorkerState::Running,
        );
        Ok(CreatedWorker { worker, token: token.expose_secret(), reused: false })
    }

    async fn list_workers(&self) -> Result<WorkerList> {
        let Self(service) = self;
        let found =
            service.find_workers(&service.runtime.load_valid_config()?, |_| Ok(true)).await?;
        let probes: Vec<_> = found.into_iter().map(|found| service.probe_worker(found)).collect();
        let mut workers: Vec<_> =
            stream::iter(probes).buffer_unordered(MAX_CONCURRENT_PROBES).collect().await;
        workers.sort_by(|left, right| left.task.cmp(&right.task));
        Ok(WorkerList { workers })
    }

    async fn stop_worker(&self, StopWorker { worker_id }: StopWorker) -> Result<StoppedWorker> {
        let Self(service) = self;
        let unknown_worker_error = || {
            let error = Code::UnknownId.with_message(format!("there is no worker `{worker_id}`"));
            error.hint("`midwatch worker ls` lists them.")
        };
        let id: SessionId = worker_id.parse().map_err(|_| unknown_worker_error())?;
        let is_recorded = service.backends.iter().any(|backend| backend.records().contains(id));
        let may_have_worker =
            |backend: &dyn Backend| Ok(!is_recorded || backend.records().contains(id));
        let mut found = service
            .find_workers(&service.runtime.load_config(), may_have_worker)
            .await?
            .into_iter();
        let (backend, labels) =
            found.find(|(_, labels)| labels.id == id).ok_or_else(unknown_worker_error)?;

        let _lock = service.task_locks.lock(labels.task.clone()).await;
        if service.runtime.home.session_log_path(id).exists() {
            service.adopt_session(id).await?;
            service.stop_session(id).await?;
        }
        // A worker whose record was deleted is known only by its labels.
        if !is_recorded {
            backend.stop(id).await?;
        }
        Ok(StoppedWorker { worker: describe_worker((backend, labels), WorkerState::Stopped) })
    }
}

impl SessionService {
    async fn find_workers(
        &self,
        config: &Config,
        should_query: impl Fn(&dyn Backend) -> Result<bool>,
    ) -> Result<Vec<FoundWorker>> {
        let mut found = Vec::new();
        for backend in self.backends.iter() {
            if should_query(&**backend)? {
                found.extend(
                    backend.list(config).await?.into_iter().map(|labels| (backend.clone(), labels)),
                );
            }
        }
        Ok(found)
    }

    /// Checks that the worker responds on its link. One thread serves both the link and the A2A
    /// URL, so this checks both.
    async fn probe_worker(&self, found: FoundWorker) -> Worker {
        let (backend, WorkerLabels { id, .. }) = &found;
        let response = async {
            let mut link = backend.connect(*id).await.ok()??;
            link.write_all(&encode_message(&DaemonMessage::Token(
                self.runtime.key.derive_token(id),
            )))
            .await
            .ok()?;
            link.read_u8().await.ok()
        };
        let is_responsive = matches!(timeout(PROBE_TIMEOUT, response).await, Ok(Some(_)));
        describe_worker(
            found,
            if is_responsive { WorkerState::Running } else { WorkerState::Unknown },
        )
    }

    async fn start_worker(
        self: &Arc<Self>,
        config: &Config,
        request: CreateWorker,
        key: IdempotencyKey,
        endpoint: A2aEndpointConfig,
    ) -> Result<FoundWorker> {
        let CreateWorker { task, directory, options, rules, environment, .. } = request;
        let environment = &environment.unwrap_or_else(Environment::from_process);
        let uses_default_directory = directory.is_none();
        let directory = &directory.unwrap_or_else(|| "/".into());
        let session_request =
            SessionRequest { directory, options: &options, rules: &rules, environment };
        let mut spec =
            SessionSpec { task: Some(task), ..self.resolve_session(config, session_request)?.spec };
        let id = spec.id;
        if uses_default_directory {
            spec.directory = self.runtime.home.default_working_directory(id);
            spec.workspace.clone_from(&spec.directory);
        }
        let backend = self.backends.get_by_name(&spec.backend)?;
        backend.validate_session(&spec, config, environment).await?;

        let started = async {
            let (home, log_spec) = (self.runtime.home.clone(), spec.clone());
            run_blocking(move || {
                home.create_session_directory(id)?;
                fs::create_dir_all(&log_spec.directory)
                    .context("create the worker's working directory")?;
                Log::create(&home.session_log_path(id), log_spec, Vec::new()).map(drop)
            })
            .await?;
            let mut params = self.build_worker_params(&spec, config, environment)?;
            params.worker_config.a2a_endpoint = Some(endpoint);
            let labels = backend.create(params).await?;
            crash_point("worker.created");
            let spec = spec.clone();
            let insert = move |db: &_| {
                // An earlier attempt at this request may have created a worker that has since died.
                index::release_key(db, key)?;
                SessionIntent { session: id }
                    .close(db)
                    .and_then(|()| index::insert_session(db, &spec, key))
            };
            self.runtime.store.write(Durability::Synced, insert).await.map(|()| labels)
        };
        let labels = SessionIntent { session: id }.run_with_rollback(self, started).await?;
        crash_point("worker.indexed");
        self.get_or_spawn_supervisor(id)?.reconcile(None).await.map(|_| (backend, labels))
    }

    /// Builds the parameters for the next worker of the session with `spec`.
    pub(crate) fn build_worker_params<'a>(
        &self,
        spec: &'a SessionSpec,
        config: &'a Config,
        environment: &'a Environment,
    ) -> Result<CreateWorkerParams<'a>> {
        let tools = self.tools.describe_tools(spec)?;
        let launch = Provider::from_spec(config, spec)?.build_launch_config(
            &self.runtime.home,
            spec,
            &tools,
            environment,
        )?;
        let worker_config = WorkerConfig {
            session: spec.id,
            token_digest: self.runtime.key.derive_token(spec.id).compute_digest(),
            confinement: config.build_session_sandbox_policy(
                &self.runtime.home,
                spec,
                &launch,
                environment,
            ),
            launch,
            limits: config.limits,
            tools,
            a2a_endpoint: None,
            setup: None,
            lacks_history: false,
        };
        Ok(CreateWorkerParams { spec, config, environment, worker_config })
    }

    /// Inserts the index row of session `id`, which has a worker, if it is missing. The write is
    /// not synced: after a crash, the worker's record causes it to be repeated.
    pub(crate) async fn adopt_session(&self, id: SessionId) -> Result<()> {
        if self.runtime.store.read(|db| index::has_session(db, id))? {
            return Ok(());
        }
        let spec = Follower::open(&self.runtime.home.session_log_path(id))?.state().spec.clone();
        let insert = move |db: &_| {
            if index::has_session(db, id)? {
                Ok(())
            } else {
                index::insert_session(db, &spec, IdempotencyKey::random())
            }
        };
        self.runtime.store.write(Durability::Derived, insert).await
    }
}

fn describe_worker(
    (backend, WorkerLabels { id, task, url }): FoundWorker,
    state: WorkerState,
) -> Worker {
    let (a2a_url, backend) = (url.unwrap_or_default(), backend.name().to_owned());
    Worker { worker_id: id, task, a2a_url, backend, state }
}

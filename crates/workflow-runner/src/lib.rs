//! Unattended workflow runs, as the daemon executes them.
//!
//! Each open run has a runner task. It starts drivers, assigns agent steps to sessions, adds
//! questions to the inbox, and publishes the run's snapshot. Each service method is idempotent.

mod backup;
mod budget;
mod driver_process;
mod gc;
mod handlers;
mod inbox_items;
mod intent;
mod prompt;
mod runner;
pub mod store;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;

use midwatch_api::ops::Environment;
use midwatch_api::workflow::{
    AdvanceOptions, Start, Started, StepResponse, WorkflowRunId, WorkflowSnapshot,
};
use midwatch_api::{Code, Error, IdempotencyKey, Result, Seq, SessionId, TaskId};
use midwatch_config::{AgentCatalog, SessionRequest, check_writable, find_workspace_root};
use midwatch_process::crash_point;
use midwatch_runtime::environments::{EnvironmentKey, env_or_login_shell};
use midwatch_runtime::operation::Route;
use midwatch_runtime::{Intent as _, LateBound, Runtime, run_blocking};
use midwatch_store::Durability;
use midwatch_supervisor::SessionService;
use midwatch_workflow::{CreateRunParams, DriverOptions, RunLogReader, WorkflowPaths};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

pub use crate::budget::{Reservation, TurnBudget};
pub use crate::intent::WorkflowIntent;
use crate::runner::RunnerMessage;
use crate::store::RunConfig;

/// The operations on workflow runs.
pub const ROUTES: &[&[Route<WorkflowService>]] = &[handlers::ROUTES];

/// Starts, advances and cancels unattended workflow runs.
pub struct WorkflowService {
    runtime: Arc<Runtime>,
    sessions: Arc<SessionService>,
    /// The runner of each open run.
    runners: Mutex<HashMap<WorkflowRunId, RunnerHandle>>,
    budget: LateBound<dyn TurnBudget>,
}

impl AsRef<Runtime> for WorkflowService {
    fn as_ref(&self) -> &Runtime {
        &self.runtime
    }
}

#[derive(Clone)]
struct RunnerHandle {
    message_tx: mpsc::Sender<RunnerMessage>,
    /// Signals each new snapshot, and closes after the last.
    snapshot_rx: watch::Receiver<()>,
}

impl WorkflowService {
    /// Creates the service. Call [`register`](Self::register) before any other method.
    pub fn new(runtime: Arc<Runtime>, sessions: Arc<SessionService>) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            sessions,
            runners: Mutex::default(),
            budget: LateBound::default(),
        })
    }

    /// Sets the budget of the runs that belong to tasks.
    pub fn register(&self, budget: Box<dyn TurnBudget>) {
        self.budget.bind(budget);
    }

    /// Fails if the disk that holds the log of `run`, which may be outside the home, is full.
    pub fn check_log_storage(&self, run: WorkflowRunId) -> Result<()> {
        let snapshot =
            self.get_snapshot(run).ok().filter(|snapshot| snapshot.runs_directory.exists());
        snapshot.map_or(Ok(()), |snapshot| check_writable(&snapshot.runs_directory))
    }

    /// Returns the stored snapshot of `run`.
    pub fn get_snapshot(&self, run: WorkflowRunId) -> Result<WorkflowSnapshot> {
        self.runtime
            .store
            .read(|db| store::get_snapshot(db, run))?
            .ok_or_else(|| unknown_run_error(run))
    }

    /// Returns the run that the request with `key` started, once any creation in progress has
    /// finished.
    pub async fn find_by_key(&self, key: IdempotencyKey) -> Result<Option<WorkflowRunId>> {
        self.runtime.find_by_key(key, store::find_by_key).await
    }

    /// Returns the sessions of the agent steps of `run`.
    pub fn list_sessions(&self, run: WorkflowRunId) -> Result<Vec<SessionId>> {
        self.runtime.store.read(|db| store::list_sessions(db, run))
    }

    /// Starts a run, for `task` if given, and returns once it is durable. If `request.key` has
    /// already started a run, returns that run.
    pub async fn start_run(
        self: &Arc<Self>,
        request: Start,
        task: Option<TaskId>,
    ) -> Result<Started> {
        self.runtime
            .create_once(request.key, Box::pin(self.clone().start_or_join(request, task)))
            .await
    }

    async fn start_or_join(
        self: Arc<Self>,
        request: Start,
        task: Option<TaskId>,
    ) -> Result<Started> {
        let (key, environment) = (request.key, request.environment.clone());
        let (run, warnings) = match self.runtime.store.read(|db| store::find_by_key(db, key))? {
            Some(run) => (run, Vec::new()),
            None => self.create_run(request, task).await?,
        };
        self.write_backup(run);
        let snapshot = self.get_snapshot(run)?;
        if !snapshot.progress.is_complete() {
            self.ensure_runner(run, environment);
        }
        Ok(Started { snapshot, warnings })
    }

    /// Validates `request`, and then creates the run's log and its row. Returns the id and any
    /// warnings.
    async fn create_run(
        self: &Arc<Self>,
        request: Start,
        task: Option<TaskId>,
    ) -> Result<(WorkflowRunId, Vec<String>)> {
        let Start {
            key,
            source,
            directory,
            runs_directory: runs,
            input,
            mut session,
            mut rules,
            ..
        } = request;
        let environment = env_or_login_shell(request.environment).await?;
        let mut fallback_warning = None;
        if task.is_none() {
            let (home, config) = (&self.runtime.home, &self.runtime.load_valid_config()?);
            let workspace = &find_workspace_root(&directory);
            let agents = Vec::from_iter(session.agent.clone());
            fallback_warning = AgentCatalog { home, config, workspace, environment: &environment }
                .pin_confinement(&mut session, &agents, None)?;
        }
        session.sandbox.then(|| self.runtime.home.require_no_symlinks(&directory)).transpose()?;
        // A sandboxed agent must not be able to modify the log, which records what is verified.
        let protected_runs =
            session.sandbox.then(|| self.runtime.home.task_workflow_runs_directory());
        let runs = runs.map(|runs| directory.join(runs)).or(protected_runs);
        let workflow_paths = WorkflowPaths::new(&directory.join(source), runs.as_deref())?;
        session.script = session.script.map(|script| directory.join(script));
        let session_request = SessionRequest {
            directory: &directory,
            options: &session,
            rules: &rules,
            environment: &environment,
        };
        let mut warnings = self.check_agent(session_request)?;
        warnings.extend(fallback_warning.filter(|warning| !warnings.contains(warning)));
        let verify = rules.verify.take().filter(|_| !rules.no_verify);
        let id = WorkflowRunId::random();
        let params = CreateRunParams {
            id: Some(id),
            working_directory: Some(directory),
            input,
            verify,
            unattended: true,
        };
        let intent = WorkflowIntent { workflow: workflow_paths.run_paths(id) };
        let create = async {
            if task.is_some() {
                self.runtime
                    .save_environment(EnvironmentKey::Workflow(id), environment.clone())
                    .await?;
            }
            let (paths, mut snapshot) = run_blocking(move || {
                let paths = midwatch_workflow::create_run(&workflow_paths, params, &environment)?;
                crash_point("workflow.logged");
                let snapshot = RunLogReader::open(&paths)?.state().snapshot(&paths, true, None);
                Ok((paths, snapshot))
            })
            .await?;
            snapshot.name = session.name.take();
            let config =
                RunConfig { paths, session, rules, program_timeout: request.program_timeout, task };
            let intent = intent.clone();
            let insert = move |db: &_| {
                intent.close(db).and_then(|()| store::insert_run(db, key, &config, &snapshot))
            };
            self.runtime.store.write(Durability::Synced, insert).await
        };
        Ok((intent.run_with_rollback(self, create).await?, warnings))
    }

    /// Validates the agent in `request`, if it names one: a workflow need not have an agent step.
    fn check_agent(&self, request: SessionRequest<'_>) -> Result<Vec<String>> {
        let config = self.runtime.load_valid_config()?;
        if request.options.agent.is_none() {
            return Ok(Vec::new());
        }
        Ok(self.sessions.resolve_session(&config, request)?.warnings)
    }

    /// Spawns a runner for each open run.
    pub fn recover(self: &Arc<Self>) -> Result<()> {
        self.runtime
            .store
            .read(store::list_open)?
            .into_iter()
            .for_each(|run| self.ensure_runner(run, None));
        Ok(())
    }

    fn ensure_runner(self: &Arc<Self>, run: WorkflowRunId, environment: Option<Environment>) {
        self.runners.lock().entry(run).or_insert_with(|| {
            let ((message_tx, message_rx), (snapshot_tx, snapshot_rx)) =
                (mpsc::channel(16), watch::channel(()));
            let channels =
                runner::RunnerChannels { message_tx: message_tx.clone(), message_rx, snapshot_tx };
            tokio::spawn(runner::run(self.clone(), run, environment, channels));
            RunnerHandle { message_tx, snapshot_rx }
        });
    }

    /// Waits until `run` has ended, or its snapshot is newer than `seq` or `revision`. Cancel safe.
    pub async fn wait_for_change(
        &self,
        run: WorkflowRunId,
        seq: Seq,
        revision: u64,
    ) -> Result<WorkflowSnapshot> {
        let mut handle = self.get_runner(run);
        loop {
            let snapshot = self.get_snapshot(run)?;
            let has_changed = snapshot.seq > seq || snapshot.revision > revision;
            match &mut handle {
                Some(runner) if !has_changed && !snapshot.progress.is_complete() => {
                    if runner.snapshot_rx.changed().await.is_err() {
                        handle = None;
                    }
                }
                _ => return Ok(snapshot),
            }
        }
    }

    /// Returns once `response` is durable, and whether it is a repeat. Without a `response`,
    /// retries what stopped `run`.
    pub(crate) async fn advance_run(
        &self,
        run: WorkflowRunId,
        response: Option<StepResponse>,
        overrides: AdvanceOptions,
        environment: Option<Environment>,
    ) -> Result<bool> {
        let (reply, reply_rx) = oneshot::channel();
        let options = DriverOptions { overrides, ..DriverOptions::default() };
        let advance =
            RunnerMessage::Advance { response: response.clone(), options, environment, reply };
        if self.send_to_runner(run, advance).await
            && let Ok(accepted) = reply_rx.await
        {
            return accepted;
        }
        if !self.get_snapshot(run)?.progress.is_complete() {
            let message =
                format!("the runner of {run} has exited; see the daemon's log for the cause");
            return Err(Code::DriverLost.with_message(message));
        }
        // The run has ended. `accept_response` reports whether `response` repeats a recorded
        // answer.
        let paths = self
            .runtime
            .store
            .read(|db| store::load_run(db, run))?
            .ok_or_else(|| unknown_run_error(run))?
            .0
            .paths;
        run_blocking(move || {
            midwatch_workflow::Run::lock(&paths, options)?.accept_response(response.as_ref())
        })
        .await
    }

    /// Makes the runner of `run` start a driver, which handles the timers that are due.
    pub async fn wake_run(&self, run: WorkflowRunId) -> Result<()> {
        let (reply, reply_rx) = oneshot::channel();
        if self.send_to_runner(run, RunnerMessage::Wake(reply)).await {
            return reply_rx.await.unwrap_or(Ok(false)).map(drop);
        }
        Ok(())
    }

    /// Cancels `run`, and returns once it has ended and its commands and agents have exited.
    pub async fn cancel_run(&self, run: WorkflowRunId) -> Result<WorkflowSnapshot> {
        let (reply, reply_rx) = oneshot::channel();
        if self.send_to_runner(run, RunnerMessage::Cancel(reply)).await {
            reply_rx.await.unwrap_or(Ok(false))?;
        }
        self.wait_for_change(run, Seq(u64::MAX), u64::MAX).await
    }

    fn get_runner(&self, run: WorkflowRunId) -> Option<RunnerHandle> {
        self.runners.lock().get(&run).cloned()
    }

    /// Sends `message` to the runner of `run`. Returns `false` if there is no runner.
    async fn send_to_runner(&self, run: WorkflowRunId, message: RunnerMessage) -> bool {
        match self.get_runner(run) {
            Some(handle) => handle.message_tx.send(message).await.is_ok(),
            None => false,
        }
    }
}

fn unknown_run_error(run: WorkflowRunId) -> Error {
    Code::UnknownId.with_message(format!("there is no unattended workflow run `{run}`"))
}

//! The task that executes one open run.

mod agents;
mod publishing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use midwatch_api::ops::Environment;
use midwatch_api::workflow::{StepResponse, WorkflowRunId, WorkflowSnapshot};
use midwatch_api::{Code, Context, Result, RunId, Sequence, session};
use midwatch_process::crash_point;
use midwatch_runtime::environments::RunEnvironment;
use midwatch_runtime::{RETRY_DELAY, run_blocking};
use midwatch_workflow::driver::{DriverAction, DriverRequest};
use midwatch_workflow::{DriverOptions, RunLogReader};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use self::agents::{ActiveStep, release_sessions};
use self::publishing::abort_run;
use crate::store::{self, RunConfig, RunnerState};
use crate::turns::StepError;
use crate::{WorkflowService, driver_process, unknown_run_error};

/// How often the log is read while a driver writes it. A driver started by an earlier daemon
/// reports its progress only through the log.
const LOG_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How many consecutive killed drivers are replaced.
pub(super) const MAX_LOST_DRIVERS: u32 = 3;

/// Carries whether the request was a repeat. It is sent once the snapshot reflects the request.
pub(super) type ReplySender = oneshot::Sender<Result<bool>>;

pub(super) enum RunnerMessage {
    Advance {
        response: Option<StepResponse>,
        options: DriverOptions,
        environment: Option<Environment>,
        reply: ReplySender,
    },
    Wake(ReplySender),
    Cancel(ReplySender),
    /// From a driver: its request has passed validation.
    DriverAccepted {
        is_repeat: bool,
        accepts_new_digest: bool,
        reply: Option<ReplySender>,
    },
    /// From an agent step: the latest snapshot of its turn.
    TurnProgress(Sequence, Box<session::SessionSnapshot>),
}

pub(super) struct RunnerChannels {
    pub message_tx: mpsc::Sender<RunnerMessage>,
    pub message_rx: mpsc::Receiver<RunnerMessage>,
    pub snapshot_tx: watch::Sender<()>,
}

/// Executes run `id` until it has ended.
pub(super) async fn run(
    service: Arc<WorkflowService>,
    id: WorkflowRunId,
    environment: Option<Environment>,
    mut channels: RunnerChannels,
) {
    loop {
        let served = async {
            Runner::new(service.clone(), id, environment.clone()).await?.serve(&mut channels).await
        };
        let error = match served.await {
            Err(error) if error.code == Code::DamagedLog => {
                abort_run(&service, id, error).await.err()
            }
            served => served.err(),
        };
        let Some(error) = error else { break };
        tracing::error!("{id}: {error}");
        // All runner state is in the log and the database, so a new runner can resume.
        let retry_at = Instant::now() + RETRY_DELAY;
        while let Ok(Some(message)) = timeout_at(retry_at, channels.message_rx.recv()).await {
            if let RunnerMessage::Advance { reply, .. }
            | RunnerMessage::Wake(reply)
            | RunnerMessage::Cancel(reply) = message
            {
                let _ = reply.send(Err(error.clone()));
            }
        }
    }
    service.runtime.set_busy(RunId::Workflow(id), false);
    service.runners.lock().remove(&id);
}

struct Runner {
    service: Arc<WorkflowService>,
    config: Arc<RunConfig>,
    reader: RunLogReader,
    saved_state: RunnerState,
    /// The values last written to the database.
    stored: (RunnerState, WorkflowSnapshot),
    /// The environment for drivers and agents.
    environment: RunEnvironment,
    /// Each returns its result and, if its request was not accepted, the pending reply.
    drivers: JoinSet<(Result<()>, Option<ReplySender>)>,
    /// The requests that wait until `is_idle = false` is stored.
    pending_requests: Vec<(DriverRequest, Option<ReplySender>)>,
    lost_driver_count: u32,
    agents: JoinSet<(Sequence, Result<(), StepError>)>,
    active_steps: BTreeMap<Sequence, ActiveStep>,
    replies: Vec<(ReplySender, Result<bool>)>,
}

impl Runner {
    async fn new(
        service: Arc<WorkflowService>,
        id: WorkflowRunId,
        environment: Option<Environment>,
    ) -> Result<Self> {
        let (config, saved_state) = service
            .runtime
            .store
            .read(|db| store::load_run(db, id))?
            .ok_or_else(|| unknown_run_error(id))?;
        require_log(&config)?;
        let paths = config.paths.clone();
        let mut runner = Self {
            reader: run_blocking(move || RunLogReader::open(&paths)).await?,
            environment: RunEnvironment::new(service.runtime.clone(), id, environment),
            config: Arc::new(config),
            stored: (saved_state.clone(), service.get_snapshot(id)?),
            service,
            saved_state,
            drivers: JoinSet::new(),
            pending_requests: Vec::new(),
            lost_driver_count: 0,
            agents: JoinSet::new(),
            active_steps: BTreeMap::new(),
            replies: Vec::new(),
        };
        runner.require_all_steps()?;
        runner.cancel_obsolete_turns().await?;
        // If the previous daemon's driver still runs, the new driver waits for its lock, and so
        // detects its exit.
        if !runner.saved_state.is_idle {
            runner.queue_driver_request(None, DriverOptions::default(), None);
        }
        Ok(runner)
    }

    /// Fails if the log lacks a step of the stored snapshot. A log truncated at a line boundary
    /// looks valid, and its lost steps would run again. A power loss cannot cause that, as the
    /// start of a step is synced.
    fn require_all_steps(&self) -> Result<()> {
        let WorkflowSnapshot { finished_step_count: steps, open_steps: open, .. } = &self.stored.1;
        let last = Sequence((steps + open.len()) as u64);
        if last == Sequence::default() || self.reader.state().get_step(last).is_some() {
            return Ok(());
        }
        Err(Code::DamagedLog
            .with_message(format!("the run's log is truncated: step {last} is missing")))
    }

    async fn serve(mut self, channels: &mut RunnerChannels) -> Result<()> {
        loop {
            require_log(&self.config)?;
            if self.reader.is_outdated()? {
                self.reader = RunLogReader::open(&self.config.paths)?;
                self.require_all_steps()?;
            }
            self.reader.catch_up()?;
            self.schedule_agent_steps(&channels.message_tx);
            self.continue_closing().await?;
            self.saved_state.is_idle =
                self.drivers.is_empty() && self.pending_requests.is_empty() && !self.is_closing();
            let has_ended = self.reader.state().ending.is_some()
                && self.saved_state.is_idle
                && self.active_steps.is_empty();
            if has_ended {
                release_sessions(&self.service, self.config.paths.id).await?;
            }
            self.service
                .runtime
                .set_busy(RunId::Workflow(self.config.paths.id), !self.saved_state.is_idle);
            if self.publish().await? {
                channels.snapshot_tx.send_replace(());
            }
            self.start_drivers(&channels.message_tx);
            self.replies.drain(..).for_each(|(reply, result)| drop(reply.send(result)));
            if has_ended {
                return Ok(());
            }
            tokio::select! {
                // Handle a driver's messages before its exit.
                biased;
                Some(message) = channels.message_rx.recv() => self.handle_message(message).await,
                Some(done) = self.drivers.join_next() => self.handle_driver_exit(done.context("join a driver task")?)?,
                Some(done) = self.agents.join_next() => self.handle_step_end(done.context("join an agent step")?).await?,
                () = sleep(LOG_POLL_INTERVAL), if !self.drivers.is_empty() => {}
            }
        }
    }

    async fn handle_message(&mut self, message: RunnerMessage) {
        match message {
            RunnerMessage::Advance { response, options, environment, reply } => {
                let (runtime, run) = (&self.service.runtime, self.config.paths.id);
                match environment {
                    // A task's run keeps the task's environment.
                    Some(caller) if self.config.task.is_some() => {
                        runtime.environment_store.offer_secrets(&caller);
                    }
                    Some(_) => {
                        self.environment = RunEnvironment::new(runtime.clone(), run, environment);
                    }
                    None => {}
                }
                if response.is_some() || options.overrides.accept_new_digest {
                    return self.queue_driver_request(response, options, Some(reply));
                }
                self.clear_errors();
                self.queue_driver_request(None, options, None);
                self.replies.push((reply, Ok(false)));
            }
            RunnerMessage::Wake(reply) => {
                if self.saved_state.driver_error.is_none() {
                    self.queue_driver_request(None, DriverOptions::default(), None);
                }
                self.replies.push((reply, Ok(false)));
            }
            RunnerMessage::Cancel(reply) => {
                let paths = self.config.paths.clone();
                let cancelled = run_blocking(move || midwatch_workflow::cancel_run(&paths)).await;
                self.replies.push((reply, cancelled.map(|()| false)));
            }
            RunnerMessage::DriverAccepted { is_repeat, accepts_new_digest, reply } => {
                // Clear errors only after the new source digest is accepted, or the retry fails
                // with `DigestMismatch`.
                if accepts_new_digest {
                    self.clear_errors();
                }
                self.replies.extend(reply.map(|reply_tx| (reply_tx, Ok(is_repeat))));
            }
            RunnerMessage::TurnProgress(step, latest) => {
                self.active_steps
                    .entry(step)
                    .and_modify(|turn| turn.latest_snapshot = Some(latest));
            }
        }
    }

    /// Clears all errors, so that the failed driver and steps are retried.
    fn clear_errors(&mut self) {
        (self.saved_state.driver_error, self.saved_state.failed_steps, self.lost_driver_count) =
            Default::default();
    }

    fn queue_driver_request(
        &mut self,
        response: Option<StepResponse>,
        mut options: DriverOptions,
        reply: Option<ReplySender>,
    ) {
        options.has_cancelled_turns = self.active_steps.values().any(ActiveStep::is_cancelled);
        options.overrides.program_timeout =
            options.overrides.program_timeout.or(self.config.program_timeout);
        let request = DriverRequest {
            paths: self.config.paths.clone(),
            action: DriverAction::Advance(response),
            options,
            sandbox_policy: None,
        };
        self.pending_requests.push((request, reply));
    }

    fn start_drivers(&mut self, message_tx: &mpsc::Sender<RunnerMessage>) {
        for (mut request, mut pending_reply) in std::mem::take(&mut self.pending_requests) {
            crash_point("workflow.ordered");
            let (home, environment, message_tx) =
                (self.service.runtime.home.clone(), self.environment.clone(), message_tx.clone());
            let (config, run) = (self.service.runtime.load_config(), self.config.clone());
            let directory = self.reader.state().working_directory(&run.paths).to_owned();
            self.drivers.spawn(async move {
                let execution = async {
                    let environment = environment.get().await?;
                    request.sandbox_policy = if run.session.confined {
                        Some(config.build_confined_policy(&home, &directory, environment))
                    } else {
                        (run.session.sandbox)
                            .then(|| config.build_sandbox_policy(&home, &directory, environment))
                    };
                    driver_process::run_driver(
                        &home,
                        &request,
                        environment,
                        &message_tx,
                        &mut pending_reply,
                    )
                    .await
                };
                (execution.await, pending_reply)
            });
        }
    }

    fn handle_driver_exit(
        &mut self,
        (result, pending_reply): (Result<()>, Option<ReplySender>),
    ) -> Result<()> {
        let is_lost = result.as_ref().is_err_and(|error| error.code == Code::DriverLost);
        if let Some(reply) = pending_reply {
            self.replies.push((reply, result.clone().map(|()| false)));
            // A rejected request does not change the run.
            if !is_lost {
                return Ok(());
            }
        }
        if let Err(error) = &result
            && (error.code == Code::DamagedLog
                || error.code == Code::Io && self.service.runtime.is_outage(error))
        {
            return result;
        }
        self.lost_driver_count = if is_lost { self.lost_driver_count + 1 } else { 0 };
        if is_lost && self.lost_driver_count <= MAX_LOST_DRIVERS {
            // For a closing run, `continue_closing` queues the next driver.
            if !self.is_closing() {
                self.queue_driver_request(None, DriverOptions::default(), None);
            }
        } else {
            self.saved_state.driver_error = result.err();
        }
        Ok(())
    }
}

fn require_log(config: &RunConfig) -> Result<()> {
    let exists = config.paths.log_path().try_exists().context("find the run's log")?;
    if exists { Ok(()) } else { Err(Code::DamagedLog.with_message("the run's log was removed")) }
}

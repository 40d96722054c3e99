//! The task that supervises one session. It keeps a worker running while there is work, relays
//! commands to the worker, and applies them to the log itself while there is no worker.

mod indexer;
mod log_repair;
mod mailbox;
mod worker_lifecycle;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use midwatch_api::event::Event;
use midwatch_api::ops::Environment;
use midwatch_api::{Code, Result, Seq, SessionId, clock};
use midwatch_backends::Backend;
use midwatch_config::Config;
use midwatch_process::{ProcessId, is_fault_enabled};
use midwatch_runtime::{RETRY_DELAY, inbox, run_blocking};
use midwatch_session::link::{DaemonMessage, LiveSettings};
use midwatch_session::{Command, LifecycleState, Log, State};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::indexer::Indexer;
use self::mailbox::{Mailbox, is_stop};
use crate::registry::{StateSender, SupervisorRequest};
use crate::worker_link::WorkerLink;
use crate::{SessionService, WorkerConnection};

/// How long a worker may take to respond, or to stop after its agent's grace period.
const WORKER_TIMEOUT: Duration = Duration::from_secs(10);
/// The number of consecutive failures after which a notice is added to the inbox.
const FAILURE_NOTICE_THRESHOLD: u32 = 3;
/// How long a remote worker with an open turn may send nothing before the supervisor reconnects. A
/// network connection can drop undetected, for example while a laptop sleeps.
const REMOTE_READ_TIMEOUT: Duration = Duration::from_mins(1);
/// How often to check whether the process that took over a session is still running.
const TAKEOVER_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Supervises session `id` until it is idle and no handle to it exists.
pub(crate) async fn run(
    service: Arc<SessionService>,
    id: SessionId,
    mailbox: mpsc::Receiver<SupervisorRequest>,
    state_tx: StateSender,
) {
    let (mut mailbox, mut environment) = (Mailbox::new(mailbox), None);
    let (mut failure_count, mut was_repaired) = (0, false);
    loop {
        let (started_at, was_stopping) = (Instant::now(), mailbox.has_command(is_stop));
        let served = async {
            let (service, state_tx) = (service.clone(), state_tx.clone());
            Supervisor::new(service, id, state_tx, &mut mailbox, &mut environment)?.serve().await
        };
        let Err(mut error) = served.await else { return };
        // Repair the log at most once, so that an ineffective repair does not loop.
        if error.code == Code::DamagedLog && !was_repaired {
            let published_seq = state_tx.borrow().seq;
            let Err(failure) = log_repair::repair_log(&service, id, published_seq, error).await
            else {
                was_repaired = true;
                continue;
            };
            error = failure;
        }
        tracing::error!("{id}: {error}");
        service
            .set_worker_connection(id, Some(WorkerConnection::Lost { since: clock::now() }))
            .await;
        failure_count =
            if started_at.elapsed() < REMOTE_READ_TIMEOUT { failure_count + 1 } else { 1 };
        // A storage outage has its own inbox item.
        if failure_count == FAILURE_NOTICE_THRESHOLD && !service.runtime.is_outage(&error) {
            let summary = format!("{id} is unreachable, and the daemon keeps trying: {error}");
            // Ignore the error: the database may be the cause of the failure.
            let _ = service.runtime.add_session_notice(id, summary).await;
        }
        // All supervisor state is in the log and the index, so a new supervisor can resume.
        let retry_at = Instant::now() + RETRY_DELAY;
        while let Ok(Some(request)) = tokio::time::timeout_at(retry_at, mailbox.recv()).await {
            // Retry at once for a stop that has not been tried yet, as it may resolve the failure.
            if !was_stopping && request.command.as_ref().is_some_and(is_stop) {
                mailbox.push_front(request);
                break;
            }
            let _ = request.reply.send(Err(error.clone()));
        }
    }
}

struct Supervisor<'a> {
    mailbox: &'a mut Mailbox,
    service: Arc<SessionService>,
    id: SessionId,
    backend: Arc<dyn Backend>,
    indexer: Indexer,
    link: Option<WorkerLink>,
    /// The environment of the last caller that submitted work. It is never persisted.
    environment: &'a mut Option<Environment>,
    /// The log's sequence number at the last launch, and the number of launches at that number.
    launches: (Seq, u32),
    /// When a worker that is stopping is stopped by force.
    stop_deadline: Option<Instant>,
}

impl<'a> Supervisor<'a> {
    fn new(
        service: Arc<SessionService>,
        id: SessionId,
        state_tx: StateSender,
        mailbox: &'a mut Mailbox,
        environment: &'a mut Option<Environment>,
    ) -> Result<Self> {
        let indexer = Indexer::new(service.clone(), id, state_tx)?;
        let backend = service.backends.get_by_name(&indexer.state().spec.backend)?;
        let (link, launches, stop_deadline) = (None, (Seq::default(), 0), None);
        Ok(Self {
            mailbox,
            service,
            id,
            backend,
            indexer,
            link,
            environment,
            launches,
            stop_deadline,
        })
    }

    fn state(&self) -> &State {
        self.indexer.state()
    }

    async fn serve(mut self) -> Result<()> {
        let mut settings_changed = self.service.runtime.watch_settings();
        match self.reconnect().await {
            Err(_) if self.mailbox.has_command(is_stop) => self.force_stop().await?,
            reconnected => reconnected?,
        }
        // Handle the request that spawned this task first, as it may carry the environment for a
        // worker.
        match self.mailbox.try_recv() {
            Some(request) => self.handle_request(request).await?,
            None => self.ensure_worker_running().await?,
        }
        loop {
            let takeover_owner = self.state().takeover_owner;
            let is_idle = self.link.is_none()
                && takeover_owner.is_none()
                && self.state().get_runnable_turn().is_none();
            if self.state().lifecycle == LifecycleState::Stopping && self.stop_deadline.is_none() {
                let grace = self.service.runtime.load_config().limits.cancel.as_duration();
                self.stop_deadline = Some(Instant::now() + grace + WORKER_TIMEOUT);
            }
            let stop_deadline = self.stop_deadline.filter(|_| self.link.is_some());
            let is_remote = self.link.is_some() && self.backend.is_remote();
            let read_timeout =
                (is_remote && self.state().current_turn().is_some()).then_some(REMOTE_READ_TIMEOUT);
            tokio::select! {
                Some(request) = self.mailbox.recv() => self.handle_request(request).await?,
                Some(report) = OptionFuture::from(self.link.as_mut().map(WorkerLink::recv)) => {
                    if let Some(report) = report {
                        self.catch_up(Some(report.seq)).await?;
                    } else {
                        self.reconnect().await?;
                        self.ensure_worker_running().await?;
                    }
                }
                Some(()) = OptionFuture::from(read_timeout.map(sleep)) => {
                    self.reconnect().await?;
                    self.ensure_worker_running().await?;
                }
                Ok(()) = settings_changed.changed() => self.send_to_worker(None).await?,
                Some(()) = OptionFuture::from(stop_deadline.map(sleep_until)) => {
                    self.force_stop().await?;
                    self.ensure_worker_running().await?;
                }
                Some(()) = OptionFuture::from(takeover_owner.map(wait_for_exit)) => {
                    self.apply_command(Command::Release).await?.ok();
                    self.ensure_worker_running().await?;
                }
                () = self.indexer.wait_until_unused(), if is_idle => {
                    if self.service.registry.remove_if_unused(self.id) {
                        self.service.set_worker_connection(self.id, None).await;
                        return Ok(());
                    }
                }
            }
        }
    }

    async fn handle_request(
        &mut self,
        SupervisorRequest { command, environment, reply }: SupervisorRequest,
    ) -> Result<()> {
        *self.environment =
            environment.filter(|variables| !variables.0.is_empty()).or(self.environment.take());
        if command.is_none() && self.link.is_some() && self.state().spec.serves_a2a() {
            self.catch_up(None).await?;
        }
        let applied = OptionFuture::from(command.map(|command| self.apply_command(command))).await;
        let mut handled = applied.unwrap_or(Ok(Ok(())));
        // A container can take minutes to start, so reply first: the caller can follow the queued
        // turn meanwhile.
        let launches_first =
            !self.backend.is_remote() || self.state().get_runnable_turn().is_none();
        if handled.is_ok() && launches_first {
            handled = self.ensure_worker_running().await.and(handled);
        }
        let _ = reply.send(handled.clone().flatten());
        if handled.is_ok() && !launches_first {
            self.ensure_worker_running().await
        } else {
            handled.map(drop)
        }
    }

    /// Applies `command`. The outer error is a supervisor failure; the inner one means that the
    /// command was rejected.
    async fn apply_command(&mut self, command: Command) -> Result<Result<()>> {
        let is_idle = self.link.is_some() && self.state().current_turn().is_none();
        if is_idle
            && matches!(command, Command::Prompt { .. } | Command::Wake { .. })
            && let Err(rejection) = self.backend.push_changes(self.id).await
        {
            return Ok(Err(rejection));
        }
        while self.link.is_some() {
            match timeout(WORKER_TIMEOUT, self.call_worker(command.clone())).await {
                Ok(Ok(Some((seq, reply)))) => {
                    self.catch_up(Some(seq)).await?;
                    if self.state().seq >= seq {
                        return Ok(reply);
                    }
                    // The container was removed before its log was copied.
                    self.reconnect().await?;
                }
                // The worker parked or died meanwhile. The log shows whether it got `command`.
                Ok(Ok(None)) => self.reconnect().await?,
                Ok(Err(failure)) => return Err(failure),
                Err(_) if matches!(command, Command::Stop) => self.force_stop().await?,
                Err(_) => {
                    self.set_connection(WorkerConnection::Lost { since: clock::now() }).await;
                    // Reconnect, so that a late reply is not mistaken for the next command's.
                    self.link = self.connect().await?;
                    let cause =
                        midwatch_config::check_writable(self.service.runtime.home.path()).err();
                    let cause = cause.map_or_default(|cause| format!(": {cause}"));
                    let error = Code::WorkerUnreachable
                        .with_message(format!("the worker of {} does not answer{cause}", self.id))
                        .hint(format!(
                            "It may still act on this. To end it: `midwatch stop {}`.",
                            self.id
                        ));
                    return Ok(Err(error));
                }
            }
        }
        match self.state().decide_command(command) {
            Ok(_) if is_fault_enabled("drop-commands") => {}
            Ok(events) => self.append_events(events).await?,
            Err(rejection) => return Ok(Err(rejection)),
        }
        self.append_events(self.state().finalize_after_exit()).await.map(Ok)
    }

    /// Sends `command`, and returns the worker's sequence number and reply, or `None` if the link
    /// is lost.
    async fn call_worker(&mut self, command: Command) -> Result<Option<(Seq, Result<()>)>> {
        self.send_to_worker(Some(command)).await?;
        while let Some(Some(report)) =
            OptionFuture::from(self.link.as_mut().map(WorkerLink::recv)).await
        {
            if let Some(reply) = report.reply {
                return Ok(Some((report.seq, reply)));
            }
        }
        Ok(None)
    }

    /// Sends the current settings, and then `command`, if any.
    async fn send_to_worker(&mut self, command: Option<Command>) -> Result<()> {
        if self.link.is_some() {
            let settings = DaemonMessage::Settings(
                self.build_live_settings(&self.service.runtime.load_config())?,
            );
            let messages: Vec<_> =
                [settings].into_iter().chain(command.map(DaemonMessage::Command)).collect();
            OptionFuture::from(self.link.as_mut().map(|link| link.send(&messages))).await;
        }
        Ok(())
    }

    fn build_live_settings(&self, config: &Config) -> Result<LiveSettings> {
        let State { spec, seq, .. } = self.state();
        Ok(LiveSettings {
            backoff: self
                .service
                .runtime
                .store
                .read(|db| inbox::find_backoff(db, &spec.provider))?,
            as_of: *seq,
            is_watched: self.service.viewers.is_watched(self.id),
            allow: config.list_allowed_commands(&spec.agent, &spec.workspace),
        })
    }

    fn set_connection(&self, connection: WorkerConnection) -> impl Future<Output = ()> {
        self.service.set_worker_connection(self.id, Some(connection))
    }

    /// Appends `events` to the log and indexes them. The session must have no worker.
    async fn append_events(&mut self, events: Vec<Event>) -> Result<()> {
        if events.is_empty() {
            return Ok(());
        }
        self.indexer.mark_for_recovery().await?;
        let (path, state) =
            (self.service.runtime.home.session_log_path(self.id), self.state().clone());
        let written = run_blocking(move || Log::resume(&path, state)?.append(events)).await?;
        self.indexer.catch_up(None).await?;
        self.indexer.check_read_up_to(written)
    }
}

/// Waits until `process` has exited. It polls, as there is no portable way to wait for a process
/// that is not a child.
async fn wait_for_exit(process: ProcessId) {
    while process.is_alive() {
        sleep(TAKEOVER_POLL_INTERVAL).await;
    }
}

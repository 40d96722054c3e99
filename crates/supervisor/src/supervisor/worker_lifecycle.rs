//! Launching, connecting to and removing the session's worker.

use futures_util::future::OptionFuture;
use midwatch_api::ops::Environment;
use midwatch_api::{Code, Result, Seq};
use midwatch_backends::PullScope;
use midwatch_process::crash_point;
use midwatch_runtime::environments::{EnvironmentKey, env_or_login_shell};
use midwatch_session::Command;
use tokio::time::timeout;

use super::mailbox::is_stop_or_cancel;
use super::{Supervisor, WORKER_TIMEOUT};
use crate::WorkerConnection;
use crate::worker_link::WorkerLink;

/// How many consecutive workers may die before they begin a turn.
const MAX_LAUNCHES: u32 = 3;

enum LaunchOutcome {
    Launched,
    /// A cancel or stop command arrived, which must not wait for an image pull.
    Cancelled,
}

impl Supervisor<'_> {
    /// Connects to the worker. Returns `None` if it is not running.
    pub(super) async fn connect(&self) -> Result<Option<WorkerLink>> {
        let open = |connection| WorkerLink::open(connection, self.service.clone(), self.id);
        Ok(OptionFuture::from(self.backend.connect(self.id).await?.map(open)).await)
    }

    /// Indexes the worker's log up to `limit`, or else to the end.
    pub(super) async fn catch_up(&mut self, limit: Option<Seq>) -> Result<()> {
        self.backend.pull_results(self.id, limit.map_or(PullScope::Log, PullScope::Until)).await?;
        self.indexer.catch_up(limit).await?;
        // A container can be removed before its log is copied, so only a local log must reach
        // `limit`.
        limit
            .filter(|_| !self.backend.is_remote())
            .map_or(Ok(()), |seq| self.indexer.check_read_up_to(seq))?;
        self.set_connection(WorkerConnection::Connected).await;
        Ok(())
    }

    /// Connects to the session's worker, or cleans up if it has exited.
    pub(super) async fn reconnect(&mut self) -> Result<()> {
        // A local worker that closed the link without any report would do so again. For a remote
        // worker, the cause may be the network.
        let closed_without_report = self.link.take().is_some_and(|lost| !lost.has_reported);
        if !closed_without_report || self.backend.is_remote() {
            self.link = self.connect().await?;
        }
        if closed_without_report && self.link.is_some() {
            return Err(Code::WorkerUnreachable.with_message("the link to the worker broke off"));
        }
        if self.link.is_none() {
            return self.clean_up_worker().await;
        }
        self.catch_up(None).await?;
        self.send_to_worker(None).await
    }

    /// Pulls the worker's remaining results, removes the worker, and records its exit in the log.
    async fn clean_up_worker(&mut self) -> Result<()> {
        self.backend.pull_results(self.id, PullScope::Everything).await?;
        self.remove_worker().await?;
        crash_point("worker.removed");
        let finalized = self.append_events(self.state().finalize_after_exit()).await;
        self.set_connection(if finalized.is_ok() {
            WorkerConnection::NoWorker
        } else {
            WorkerConnection::Exited
        })
        .await;
        finalized?;
        // The A2A callers' token is not stored, so no new worker can replace this one.
        if self.state().spec.serves_a2a() { self.record_stop().await } else { Ok(()) }
    }

    /// Stops an unresponsive worker, even if its results cannot be pulled.
    pub(super) async fn force_stop(&mut self) -> Result<()> {
        let _ = timeout(WORKER_TIMEOUT, self.backend.pull_results(self.id, PullScope::Everything))
            .await;
        self.remove_worker().await?;
        self.record_stop().await
    }

    async fn remove_worker(&mut self) -> Result<()> {
        self.link = None;
        if self.backend.records().contains(self.id) {
            self.backend.stop(self.id).await?;
        }
        self.indexer.catch_up(None).await
    }

    async fn record_stop(&mut self) -> Result<()> {
        self.append_events(self.state().decide_command(Command::Stop)?).await?;
        self.append_events(self.state().finalize_after_exit()).await
    }

    /// Launches a worker if a turn needs one. If the launch fails, the turn fails with that error.
    pub(super) async fn ensure_worker_running(&mut self) -> Result<()> {
        while self.link.is_none() && self.state().get_runnable_turn().is_some() {
            match self.launch_worker().await {
                Ok(LaunchOutcome::Launched) => self.connect_to_new_worker().await?,
                Ok(LaunchOutcome::Cancelled) => return self.clean_up_worker().await,
                Err(error) if self.is_retryable(&error) => return Err(error),
                Err(error) => {
                    self.clean_up_worker().await?;
                    self.append_events(self.state().finish_turn(Some(error), None)).await?;
                }
            }
        }
        if self.link.is_none() && self.state().takeover_owner.is_none() {
            self.indexer.clear_recovery_mark().await?;
        }
        Ok(())
    }

    /// Returns whether to retry the launch after `error` instead of failing the turn. During an
    /// outage, an attended turn fails so that its user sees the error.
    fn is_retryable(&self, error: &midwatch_api::Error) -> bool {
        let is_unattended = self.state().current_turn().is_some_and(|open| open.rules.unattended);
        error.code == Code::DamagedLog || (is_unattended && self.service.runtime.is_outage(error))
    }

    /// Returns the environment for a new worker. An unattended turn that is still queued when the daemon
    /// restarts gets the stored one, and never a login shell's in its place.
    async fn load_environment(&self) -> Result<Environment> {
        let (runtime, key) = (&self.service.runtime, EnvironmentKey::Session(self.id));
        let is_unattended = self.state().spec.rules.unattended;
        let environment = match self.environment.clone() {
            Some(provided) if is_unattended => {
                runtime.save_environment(key, provided.clone()).await?;
                Some(provided)
            }
            None if is_unattended => runtime.environment_store.require(&key).await?,
            provided => provided,
        };
        env_or_login_shell(environment).await
    }

    async fn launch_worker(&mut self) -> Result<LaunchOutcome> {
        let (home, seq) = (&self.service.runtime.home, self.state().seq);
        let previous_launches = if self.launches.0 == seq { self.launches.1 } else { 0 };
        self.launches = (seq, previous_launches + 1);
        if previous_launches >= MAX_LAUNCHES {
            let log = home.session_directory(self.id).join("worker.log");
            let error =
                Code::WorkerUnreachable.with_message("the worker died before it began the turn");
            return Err(error.hint(format!("See {}.", log.display())));
        }
        let environment = self.load_environment().await?;
        let (config, spec) = (self.service.runtime.load_valid_config()?, self.state().spec.clone());
        let params = self.service.build_worker_params(&spec, &config, &environment)?;
        self.indexer.mark_for_recovery().await?;
        tokio::select! {
            biased;
            () = self.mailbox.wait_for_command(is_stop_or_cancel), if self.backend.is_remote() => {
                self.launches.1 = previous_launches;
                Ok(LaunchOutcome::Cancelled)
            }
            created = self.backend.create(params) => created.map(|_| LaunchOutcome::Launched),
        }
    }

    async fn connect_to_new_worker(&mut self) -> Result<()> {
        self.reconnect().await?;
        // Wait for the first report, after which the worker continues without the daemon.
        let first_report = OptionFuture::from(self.link.as_mut().map(WorkerLink::recv));
        match timeout(WORKER_TIMEOUT, first_report).await {
            Ok(Some(Some(report))) => self.catch_up(Some(report.seq)).await,
            Ok(Some(None)) => self.reconnect().await,
            Ok(None) | Err(_) => Ok(()),
        }
    }
}

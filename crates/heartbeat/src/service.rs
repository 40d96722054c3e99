//! The heartbeat service: runs the wake scheduler, and signals it when a session may be due.

mod handlers;
mod health;
mod host;
mod indexing;
mod observers;
mod watcher;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use midwatch_api::heartbeat::Policy;
use midwatch_api::{HumanDuration, Result, SessionId, clock};
use midwatch_config::Config;
use midwatch_runtime::Runtime;
use midwatch_runtime::operation::Route;
use midwatch_runtime::timer::Timer;
use midwatch_runtime::tools::ToolAudience;
use midwatch_store::{Connection, Durability, KeyedMutex, rusqlite};
use midwatch_supervisor::SessionService;
use tokio::sync::Notify;
use tokio::time::timeout;

use self::host::DaemonHost;
pub use self::observers::HeartbeatObserver;
use self::watcher::Watcher;
use crate::tables::states;
use crate::{Content, InFlightSessions, WakeEngine, WakeNotification, resolve};

/// The delay before a failed cycle is retried.
const RETRY_DELAY: HumanDuration = HumanDuration::from_seconds(10);
/// The maximum time for which a slow cycle delays the wakes of other sessions.
const CONCURRENT_CYCLE_DELAY: Duration = Duration::from_secs(1);

/// The operations on heartbeats.
pub const ROUTES: &[&[Route<HeartbeatService>]] = &[handlers::ROUTES];

/// Schedules and sends the wakes of idle sessions.
pub struct HeartbeatService {
    runtime: Arc<Runtime>,
    sessions: Arc<SessionService>,
    /// Signals that a session may be due.
    due: Notify,

    locks: KeyedMutex<String>,
    watcher: Watcher,
}

async fn run_scheduler(service: &Arc<HeartbeatService>) -> Infallible {
    loop {
        let next = run_cycles(service).await;
        let set_timer = move |db: &Connection| next.map_or(Ok(()), |due| Timer::Wakes.set(db, due));
        if let Err(error) = service.runtime.store.write(Durability::Derived, set_timer).await {
            tracing::error!("cannot set the time of the next wakes: {error}");
            tokio::time::sleep(RETRY_DELAY.as_duration()).await;
            continue;
        }
        service.due.notified().await;
    }
}

/// Runs a cycle, and starts concurrent cycles while any is delayed, such as by a slow `wake_if`.
/// Returns the time when the next cycle is due.
async fn run_cycles(service: &Arc<HeartbeatService>) -> Option<Timestamp> {
    let in_flight = &InFlightSessions::default();
    let cycle = || async move {
        service
            .create_engine(service.runtime.load_config())
            .run_cycle(in_flight)
            .await
            .unwrap_or_else(|error| {
                tracing::error!("cannot run a cycle of wakes: {error}");
                Some(RETRY_DELAY.add_to(clock::now()))
            })
    };
    let mut cycles = FuturesUnordered::from_iter([cycle()]);
    loop {
        match timeout(CONCURRENT_CYCLE_DELAY, cycles.next()).await {
            Ok(next) if cycles.is_empty() => return next.flatten(),
            Ok(_) => {}
            Err(_) => cycles.push(cycle()),
        }
    }
}

impl HeartbeatService {
    /// Creates the service.
    pub fn new(runtime: Arc<Runtime>, sessions: Arc<SessionService>) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            sessions,
            due: Notify::new(),
            locks: KeyedMutex::default(),
            watcher: Watcher::default(),
        })
    }

    /// Watches the policies, and sends the wakes that are due.
    pub async fn run(self: &Arc<Self>) -> Infallible {
        tokio::select! {
            // Start the watcher first, so that no edit is missed between it and the first cycle.
            biased;
            never = watcher::watch_files(self) => never,
            never = run_scheduler(self) => never,
        }
    }

    /// Starts a cycle of the scheduler, because a session may be due.
    pub fn notify_due(&self) {
        self.due.notify_one();
    }

    fn create_engine(self: &Arc<Self>, config: Config) -> WakeEngine<'_, DaemonHost<'_>> {
        let host = DaemonHost { service: self, environment: None };
        WakeEngine {
            home: &self.runtime.home,
            store: &self.runtime.store,
            locks: &self.locks,
            config,
            host,
        }
    }

    /// Returns the policy that wakes `session`, if the session is wakeable and its agent has one.
    fn load_policy(&self, session: SessionId) -> Result<Option<Policy>> {
        let source = self
            .runtime
            .store
            .read(|db| states::get(db, session))?
            .map(|row| row.source(&self.runtime.home));
        let present = source
            .map(|source| (source.read(), source))
            .filter(|(content, _)| *content != Content::Absent);
        Ok(present.map(|(content, source)| {
            resolve(&source, &content, self.runtime.load_config().heartbeat)
        }))
    }

    /// Returns the names of the heartbeat tools of `session`, which has none without a policy.
    pub fn list_tools(&self, session: SessionId) -> Result<Vec<String>> {
        Ok(self
            .load_policy(session)?
            .map_or_default(|_| ToolAudience::HeartbeatSession.list_tool_names()))
    }

    /// Returns the notes for the user about the wakes that a new session will get.
    pub(crate) fn list_wake_notes(&self, session: SessionId) -> Result<Vec<String>> {
        let Some(policy) = self.load_policy(session)? else { return Ok(Vec::new()) };
        let (path, interval) = (policy.source_path.display(), policy.preferences.min_interval);
        let summary = match policy {
            Policy { valid: false, .. } => Some(format!("{path} has errors, so no wakes come")),
            Policy { active: true, empty: false, .. } => Some(format!(
                "{path} wakes this session every {interval}, until `midwatch stop {session}`"
            )),
            _ => None,
        };
        Ok(summary.into_iter().chain(policy.diagnostics.iter().map(ToString::to_string)).collect())
    }

    /// Delivers `notification` to `session`: as a wake if the session has a policy, else as a
    /// queued prompt. It is durable on return, and idempotent per key.
    pub async fn deliver_notification(
        self: &Arc<Self>,
        session: SessionId,
        notification: WakeNotification,
    ) -> Result<()> {
        if self
            .create_engine(self.runtime.load_config())
            .notify_session(session, notification)
            .await?
        {
            self.due.notify_one();
        }
        Ok(())
    }

    /// Runs `mark_dirty` in a transaction, and starts a cycle if it returns `true`.
    async fn reschedule_sessions(
        &self,
        mark_dirty: impl FnOnce(&Connection) -> rusqlite::Result<bool> + Send + 'static,
    ) -> Result<()> {
        if self.runtime.store.write(Durability::Derived, mark_dirty).await? {
            self.due.notify_one();
        }
        Ok(())
    }
}

//! Runs the real wake engine, files and database with a simulated clock and simulated sessions.

use std::fs;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use jiff::Timestamp;
use midwatch_api::heartbeat::{ListWakeEvents, WakeEvent, WakeSource};
use midwatch_api::session::ProviderBackoff;
use midwatch_api::{HumanDuration, IdempotencyKey, Result, SessionId, TurnNumber};
use midwatch_config::{AgentScope, Config, Home};
use midwatch_store::{Durability, KeyedMutex, Store};
use tempfile::TempDir;
use tokio::sync::Notify;

use super::parked_session_inputs;
use crate::tables::events;
use crate::tables::states::{self, NewWakeState};
use crate::{
    ConditionOutput, DeliveryReceipt, HealthInputs, Host, TargetSelector, WakeDelivery, WakeEngine,
    WakeNotification, WakeRequest,
};

/// The name of the simulated agent.
pub const AGENT: &str = "watch";

/// The state that survives a simulated daemon restart: the time, sent prompts and inbox notices.
#[derive(Default)]
pub struct ExternalState {
    pub now: Timestamp,
    pub prompts: Vec<(Timestamp, WakeDelivery)>,
    pub notices: Vec<String>,
    pub condition_run_count: u32,
    /// The point at which the daemon crashes in its next delivery.
    pub crash: Option<CrashPoint>,
}

/// A point in a delivery at which the simulated daemon can crash.
#[derive(Clone, Copy, PartialEq)]
pub enum CrashPoint {
    BeforePrompt,
    AfterPrompt,
}

/// A simulated daemon with a temporary home.
pub struct Simulation {
    pub state: Mutex<ExternalState>,
    crashed: Notify,
    home: Home,
    store: Store,
    locks: KeyedMutex<String>,
    _directory: TempDir,
}

impl Simulation {
    /// Creates a home with the given `config.toml` and `HEARTBEAT.md`, and sets the clock to
    /// `start`.
    pub fn new(start: Timestamp, config: &str, policy: &str) -> Self {
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        let home = Home::open(directory.path()).unwrap();
        let agent = home.agents_directory().join(AGENT);
        fs::create_dir_all(&agent).unwrap();
        fs::write(agent.join("AGENT.md"), "Watch.").unwrap();
        fs::write(agent.join("HEARTBEAT.md"), policy).unwrap();
        fs::write(home.config_path(), config).unwrap();
        let (store, state) = (
            Store::open(&home.database_path()).unwrap(),
            ExternalState { now: start, ..ExternalState::default() },
        );
        let (crashed, locks) = Default::default();
        Self { state: state.into(), crashed, home, store, locks, _directory: directory }
    }

    /// Locks and returns the external state.
    pub fn state(&self) -> MutexGuard<'_, ExternalState> {
        self.state.lock().unwrap()
    }

    /// Returns a wake engine with the current config.
    pub fn engine(&self) -> WakeEngine<'_, &Self> {
        let config = Config::load(&self.home).unwrap();
        WakeEngine { home: &self.home, store: &self.store, locks: &self.locks, config, host: self }
    }

    /// Registers a new session in `workspace` for scheduled wakes.
    pub async fn open_session(&self, workspace: String) -> SessionId {
        let (session, now) = (SessionId::random(), self.now());
        let register = move |db: &_| {
            let (workspace, scope) = (workspace.as_ref(), AgentScope::Home);
            states::register_session(
                db,
                &NewWakeState { session, agent: AGENT, workspace, provider: "p", scope },
                now,
            )
        };
        self.store.write(Durability::Derived, register).await.map(|_| session).unwrap()
    }

    /// Simulates a daemon start: reopens the database and marks all sessions dirty.
    pub async fn restart(&mut self) {
        (self.store, self.locks) =
            (Store::open(&self.home.database_path()).unwrap(), KeyedMutex::default());
        self.store.write(Durability::Derived, states::mark_all_dirty).await.unwrap();
    }

    /// Runs a cycle and returns the time of the next, or `None` if the daemon crashes during it.
    pub async fn run_cycle(&self) -> Option<Timestamp> {
        let (engine, in_flight) = (self.engine(), crate::InFlightSessions::default());
        tokio::select! {
            next = engine.run_cycle(&in_flight) => Some(next.unwrap().expect("the timer is set again")),
            () = self.crashed.notified() => None,
        }
    }

    /// Runs cycles and advances the clock until `end`.
    pub async fn run_until(&self, end: Timestamp) {
        while self.now() < end {
            let next = self.run_cycle().await.unwrap();
            let mut state = self.state();
            state.now = next.clamp(state.now, end);
        }
    }

    /// Requests a manual wake of `session`.
    pub async fn request_wake(&self, session: SessionId) -> WakeEvent {
        let (selector, key) = (TargetSelector::Named(Some(session)), IdempotencyKey::random());
        let request = WakeRequest {
            agent: AGENT.into(),
            workspace: "/".into(),
            selector,
            key,
            dry_run: false,
        };
        self.engine().request_wake(request).await.unwrap().event
    }

    /// Returns the wake events, oldest first.
    pub fn list_events(&self) -> Vec<WakeEvent> {
        let filter: ListWakeEvents = serde_json::from_str(r#"{"limit": 1000}"#).unwrap();
        self.store.read(|db| events::list(db, &filter)).unwrap().into_iter().rev().collect()
    }

    /// Returns the number of delivered prompts from `source`.
    pub fn count_prompts_from(&self, source: WakeSource) -> usize {
        self.state().prompts.iter().filter(|(_, prompt)| prompt.origin.source == source).count()
    }

    async fn crash_if_requested(&self, point: CrashPoint) {
        if self.state().crash.take_if(|crash| *crash == point).is_some() {
            self.crashed.notify_one();
            std::future::pending::<()>().await;
        }
    }

    fn now(&self) -> Timestamp {
        self.state().now
    }
}

fn build_receipt(prompt: &WakeDelivery) -> DeliveryReceipt {
    DeliveryReceipt { session: prompt.session.unwrap(), turn: TurnNumber(2), failure: None }
}

#[expect(clippy::unused_async_trait_impl, reason = "each call must take effect when it is awaited")]
impl Host for &Simulation {
    fn now(&self) -> Timestamp {
        Simulation::now(self)
    }

    fn load_health_inputs(&self, session: SessionId) -> Result<Option<HealthInputs>> {
        Ok(Some(parked_session_inputs(session)))
    }

    fn load_provider_backoff(&self, _: &str) -> Result<Option<ProviderBackoff>> {
        Ok(None)
    }

    fn watch_workspace(&self, _: &Path) {}

    async fn run_condition(
        &self,
        _: SessionId,
        command: &str,
        _: HumanDuration,
    ) -> Result<ConditionOutput> {
        self.state().condition_run_count += 1;
        Ok(ConditionOutput { exit_code: (command == "false").into(), output: String::new() })
    }

    async fn deliver_wake(&self, prompt: WakeDelivery) -> Result<DeliveryReceipt> {
        self.crash_if_requested(CrashPoint::BeforePrompt).await;
        let (delivered, now) = (build_receipt(&prompt), self.now());
        self.state().prompts.push((now, prompt));
        self.crash_if_requested(CrashPoint::AfterPrompt).await;
        Ok(delivered)
    }

    async fn find_delivery(
        &self,
        _: Option<SessionId>,
        key: IdempotencyKey,
    ) -> Result<Option<DeliveryReceipt>> {
        Ok(self
            .state()
            .prompts
            .iter()
            .rfind(|entry| entry.1.key == key)
            .map(|entry| build_receipt(&entry.1)))
    }

    async fn queue_notification(&self, _: SessionId, _: &WakeNotification) -> Result<()> {
        unreachable!("every simulated session has a policy")
    }

    async fn replace_notice(
        &self,
        _: &str,
        _: Option<SessionId>,
        notice: Option<String>,
    ) -> Result<()> {
        self.state().notices.extend(notice);
        Ok(())
    }
}

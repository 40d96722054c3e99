//! The infrastructure that all services share: the home, the store, the config, the clock, durable
//! timers, the inbox, hooks, and the contract of an operation's handler.
//!
//! This crate names no service. Where it has to notify one, it takes an observer or a callback.

mod clock;
mod config;
pub mod environments;
pub mod gc;
pub mod hooks;
pub mod inbox;
mod intent;
mod metrics;
mod observer;
pub mod operation;
mod outage;
mod reconciler;
pub mod request;
pub mod resolve;
pub mod restore;
mod sleep_inhibitor;
mod spawn;
pub mod timer;
pub mod tools;

use std::collections::HashSet;
use std::sync::Arc;

use midwatch_api::{IdempotencyKey, Result, RunId};
use midwatch_auth::DaemonKey;
use midwatch_config::{Config, Home, check_writable};
use midwatch_store::{KeyedMutex, Store};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::clock::Clock;
pub use crate::clock::ClockObserver;
use crate::environments::{EnvironmentOwner, EnvironmentStore, Environments};
pub use crate::intent::Intent;
pub use crate::metrics::Metrics;
pub use crate::observer::{LateBound, PostCommit};
use crate::outage::Outage;
pub use crate::outage::RETRY_DELAY;
pub use crate::reconciler::Reconciler;
pub use crate::spawn::{run_blocking, run_uncancellable};

/// The resources of one home's daemon.
pub struct Runtime {
    /// The directory that holds the daemon's files.
    pub home: Home,
    /// The database.
    pub store: Store,
    /// The secret from which tokens are derived.
    pub key: DaemonKey,
    /// The environments of tasks and schedules, which outlast the daemon.
    pub environment_store: EnvironmentStore,
    /// The environments of other callers, which are never stored.
    pub environments: Environments<EnvironmentOwner>,
    /// The counters and histograms that `/metrics` serves.
    pub metrics: Metrics,
    /// One lock for each idempotency key whose session or workflow run is being created.
    creation_locks: KeyedMutex<IdempotencyKey>,
    settings_changed: watch::Sender<()>,
    /// The runs that can make progress without a person.
    busy_runs: watch::Sender<HashSet<RunId>>,
    clock: Clock,
    outage: Outage,
    last_good_config: Mutex<Config>,
}

impl Runtime {
    /// Opens the database of `home`, and migrates it if needed.
    pub fn open(home: Home) -> Result<Arc<Self>> {
        let key = DaemonKey::load(&home)?;
        // SQLite's error does not say that the disk is full or read-only.
        let store = Store::open(&home.database_path())
            .map_err(|error| check_writable(home.path()).err().unwrap_or(error))?;
        Ok(Arc::new(Self {
            clock: Clock::new(&store)?,
            environment_store: EnvironmentStore::new(home.clone(), key.clone()),
            home,
            store,
            key,
            environments: Environments::default(),
            metrics: Metrics::default(),
            creation_locks: KeyedMutex::default(),
            settings_changed: watch::Sender::default(),
            busy_runs: watch::Sender::default(),
            outage: Outage::default(),
            last_good_config: Mutex::default(),
        }))
    }

    /// Signals that a provider's backoff, an allowed pattern or a session's viewers have changed.
    pub fn notify_settings_changed(&self) {
        self.settings_changed.send_replace(());
    }

    /// Returns a receiver of [`notify_settings_changed`](Self::notify_settings_changed).
    pub fn watch_settings(&self) -> watch::Receiver<()> {
        self.settings_changed.subscribe()
    }

    /// Records whether `run` can make progress without a person. While any run can, the machine is
    /// kept awake and the storage is monitored.
    pub fn set_busy(&self, run: RunId, is_busy: bool) {
        self.busy_runs
            .send_if_modified(|busy| if is_busy { busy.insert(run) } else { busy.remove(&run) });
    }
}

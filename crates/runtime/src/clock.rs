//! Handles jumps of the wall clock. Due times are wall-clock times, since they outlive the daemon.
//!
//! A suspend of the machine looks like a forward jump. After one, leases and session lifetimes are
//! extended by the jump, and every other timer that is due fires once. After a backward jump, all
//! due times move back by the same amount.

use std::sync::Arc;
use std::time::Instant;

use jiff::{SignedDuration, Timestamp};
use midwatch_api::{HumanDuration, Result};
use midwatch_store::{Abort, Connection, Durability, Store};
use tokio::sync::Mutex;

use crate::timer::{self, Timer};
use crate::{LateBound, PostCommit, Runtime, inbox, run_uncancellable};

/// The minimum drift between the wall clock and the monotonic clock that counts as a jump.
const MIN_JUMP: SignedDuration = SignedDuration::from_secs(1);
/// Provider backoffs are cleared if the clock is set back by more than this. The next turn detects
/// the provider's limit again.
const BACKOFF_JUMP_TOLERANCE: HumanDuration = HumanDuration::from_minutes(1);

/// The clock reading with which the stored due times are consistent, and the observers of jumps.
pub(crate) struct Clock {
    last_reading: Mutex<ClockReading>,
    observers: LateBound<[Box<dyn ClockObserver>]>,
}

/// A service that stores wall-clock times.
pub trait ClockObserver: Send + Sync {
    /// Adjusts the stored times after the wall clock moved by `jump`, which is negative if it was set
    /// back. All observers run in one transaction.
    fn on_clock_jump(&self, db: &Connection, jump: SignedDuration) -> Result<PostCommit, Abort>;
}

#[derive(Clone, Copy)]
struct ClockReading {
    /// Stops while the machine is suspended, and cannot be set.
    monotonic: Instant,
    wall: Timestamp,
}

impl ClockReading {
    fn now() -> Self {
        Self { monotonic: Instant::now(), wall: midwatch_api::clock::now() }
    }

    fn measure_jump_since(self, earlier: Self) -> Option<SignedDuration> {
        let elapsed = SignedDuration::try_from(self.monotonic - earlier.monotonic).ok()?;
        Some(self.wall.duration_since(earlier.wall) - elapsed).filter(|jump| jump.abs() >= MIN_JUMP)
    }
}

impl Clock {
    /// Takes the first reading. A timer that was set at a time that is now in the future means that
    /// the clock was set back while no daemon ran, so that time is used as the reading.
    pub fn new(store: &Store) -> Result<Self> {
        let now = ClockReading::now();
        let wall =
            store.read(timer::find_last_set_time)?.map_or(now.wall, |last| last.max(now.wall));
        Ok(Self {
            last_reading: Mutex::new(ClockReading { wall, ..now }),
            observers: LateBound::default(),
        })
    }

    fn shift_due_times(&self, db: &Connection, jump: SignedDuration) -> Result<PostCommit, Abort> {
        let now = midwatch_api::clock::now();
        if jump.is_negative() {
            timer::make_all_due(db, now)?;
            if HumanDuration::from(jump.unsigned_abs()) > BACKOFF_JUMP_TOLERANCE {
                inbox::close_all_backoffs(db, "the clock was set back")?;
            }
        }
        // Writing a timer also makes the timer loop read the clock again.
        Timer::Dispatch.set(db, now)?;
        self.observers.iter().map(|observer| observer.on_clock_jump(db, jump)).collect()
    }
}

impl Runtime {
    /// Registers the services that [`sync_clock`](Self::sync_clock) notifies of a jump.
    pub fn register_clock_observers(&self, observers: Box<[Box<dyn ClockObserver>]>) {
        self.clock.observers.bind(observers);
    }

    /// Adjusts the stored due times if the wall clock has jumped since the last reading.
    /// Cancel-safe.
    pub async fn sync_clock(self: &Arc<Self>) -> Result<()> {
        if self
            .clock
            .last_reading
            .try_lock()
            .is_ok_and(|last| ClockReading::now().measure_jump_since(*last).is_none())
        {
            return Ok(());
        }
        let runtime = self.clone();
        // A cancellation between the commit and the update of `last` would apply the jump twice.
        run_uncancellable(async move {
            let mut last = runtime.clock.last_reading.lock().await;
            let now = ClockReading::now();
            if let Some(jump) = now.measure_jump_since(*last) {
                tracing::info!("the clock has jumped by {jump:#}, or the machine has slept");
                let writer = runtime.clone();
                let shift = move |db: &Connection| writer.clock.shift_due_times(db, jump);
                runtime.store.transact(Durability::Synced, shift).await?.run();
                *last = now;
                runtime.notify_settings_changed();
            }
            Ok(())
        })
        .await
    }
}

//! Runs the real binary in a temporary home and workspace, isolated from the user's files,
//! environment and agents.
//!
//! Every wait has a timeout, and dropping a [`TestEnv`] kills all processes that it started.

#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod active_work;
mod command;
mod http;
mod test_env;

use std::thread;
use std::time::{Duration, Instant};

pub use active_work::ActiveWorkFixture;
pub use command::{FinishedCommand, RunningCommand};
pub use http::{HttpRequest, HttpResponse};
pub use test_env::TestEnv;

/// Far longer than any operation takes, so that only a hang reaches it.
const WAIT_TIMEOUT: Duration = Duration::from_mins(3);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Calls `poll` until it returns a value. Use it for a condition that no event signals, such as a
/// file that a child process writes. Panics with `description` after three minutes.
#[track_caller]
pub fn wait_until<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < WAIT_TIMEOUT, "timed out waiting for {description}");
        // A poll often starts a process, so a long wait must not poll at the initial rate.
        thread::sleep((start.elapsed() / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}

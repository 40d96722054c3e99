//! Fault injection for tests. It is disabled in release builds.
//!
//! A test enables a failpoint by creating a file of that name in `$MIDWATCH_HOME/traps`. The chaos
//! run finds the names by scanning the source, so each must be a string literal.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{Signal, getpid, kill_process};

/// Marks a point between an intent, its effect and its record. The first process to reach it after
/// the failpoint `name` was enabled removes the file, and kills itself.
///
/// If the failpoint is a directory, this creates the file `sprung` in it, and blocks the thread
/// until the test removes the directory.
#[inline]
pub fn crash_point(name: &'static str) {
    let Some(path) = get_failpoint_path(name) else { return };
    if fs::remove_file(&path).is_ok() {
        let _ = kill_process(getpid(), Signal::KILL);
    } else if fs::write(path.join("sprung"), "").is_ok() {
        while path.exists() {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Returns whether the fault `name` is enabled. The caller then violates an invariant on purpose,
/// to test that the checker detects it.
#[inline]
pub fn is_fault_enabled(name: &'static str) -> bool {
    get_failpoint_path(name).is_some_and(|path| path.exists())
}

/// Returns how far a test has moved the wall clock forward: the seconds in the file `clock-offset`.
#[inline]
pub fn read_clock_offset() -> Duration {
    let text = get_failpoint_path("clock-offset").and_then(|path| fs::read_to_string(path).ok());
    Duration::from_secs(text.and_then(|text| text.parse().ok()).unwrap_or(0))
}

#[inline]
fn get_failpoint_path(name: &str) -> Option<PathBuf> {
    let home = cfg!(debug_assertions).then(|| env::var_os("MIDWATCH_HOME"))??;
    Some(Path::new(&home).join("traps").join(name))
}

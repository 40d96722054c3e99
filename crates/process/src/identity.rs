//! Process identifiers that remain unique when a pid is reused.

use std::io;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::table;

/// A pid and the time at which its process started.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ProcessId {
    pub(crate) pid: u32,
    pub(crate) started: u64,
}

impl ProcessId {
    /// Returns the id of the current process. Fails if the process table is unreadable.
    pub fn current() -> io::Result<Self> {
        Self::from_pid(std::process::id())
            .ok_or_else(|| io::Error::other("cannot read the process table"))
    }

    /// Returns the id of the live process `pid`, or `None` if it has exited or is a zombie.
    pub fn from_pid(pid: u32) -> Option<Self> {
        table::read_entry(pid).map(|entry| entry.id)
    }

    /// Returns the pid, which another process may have reused.
    pub fn pid(self) -> u32 {
        self.pid
    }

    /// Returns whether the process is still running.
    pub fn is_alive(self) -> bool {
        Self::from_pid(self.pid) == Some(self)
    }

    /// Sends SIGTERM to the process, unless it has exited.
    pub fn terminate(self) {
        self.send_signal(Signal::TERM);
        // A stopped process handles the signal only once it runs.
        self.send_signal(Signal::CONT);
    }

    /// Sends SIGKILL to the process, unless it has exited.
    pub fn kill(self) {
        self.send_signal(Signal::KILL);
    }

    /// Blocks until the process exits, and returns whether it did so within `timeout`.
    pub fn wait_for_exit(self, timeout: Duration) -> bool {
        wait_until(timeout, || !self.is_alive())
    }

    fn send_signal(self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid.cast_signed()).filter(|_| self.is_alive()) {
            // It may have exited since; callers check for survivors.
            let _ = kill_process(pid, signal);
        }
    }
}

/// Polls `predicate` at increasing intervals, and returns whether it became true within `timeout`.
/// No portable system call waits for a process that is not a child.
pub(crate) fn wait_until(timeout: Duration, mut predicate: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !predicate() {
        if start.elapsed() >= timeout {
            return false;
        }
        let interval = start.elapsed() / 4;
        std::thread::sleep(interval.clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
    true
}

//! Starting, finding and terminating processes, including all platform-specific code for that.
//!
//! An agent or a user's command runs under a reaper, which adopts orphans, and inherits an
//! [`Owner`] tag in its environment. A [`ProcessTree`] uses both to find every process, so it still
//! works if one of them fails: a dead reaper, an OS without subreapers, or a cleared environment.

mod failpoints;
mod identity;
mod owner;
mod program;
pub mod reaper;
mod sleep_inhibitor;
mod supervised_child;
mod table;
mod tree;

use std::process::ExitStatus;

pub use failpoints::{crash_point, is_fault_enabled, read_clock_offset};
pub use identity::ProcessId;
pub use owner::Owner;
pub use program::{find_own_executable, record_executable_path};
pub use sleep_inhibitor::build_sleep_inhibitor;
pub use supervised_child::{CapturedStreams, OutputTail, SupervisedChild, TerminateOnDrop};
pub use tree::ProcessTree;

/// Returns the code that a shell would report for `status`: the exit code, or 128 plus the signal.
pub fn to_exit_code(status: ExitStatus) -> i32 {
    use std::os::unix::process::ExitStatusExt;
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default())
}

/// Returns whether `code` is a shell's exit code for a command that is missing or not executable.
pub fn is_exec_failure(code: i32) -> bool {
    matches!(code, 126 | 127)
}

/// Returns whether `code`, from [`to_exit_code`], indicates SIGKILL or SIGTERM.
pub fn was_killed(code: i32) -> bool {
    matches!(code, 137 | 143)
}

/// The maximum length of a Unix socket's path, in bytes.
pub const MAX_SOCKET_PATH: usize = if cfg!(target_os = "linux") { 107 } else { 103 };

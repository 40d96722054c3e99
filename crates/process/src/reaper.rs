//! The reaper: a minimal parent process that supervises one program.
//!
//! It is this same binary, run as `midwatch __keep POLICY PROGRAM ARGUMENTS…`, in a new process
//! session. The program inherits its standard streams, environment and working directory. SIGTERM
//! terminates both.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{WaitOptions, wait};
use signal_hook::consts::{SIGCHLD, SIGTERM};
use signal_hook::iterator::Signals;

use crate::{ProcessId, ProcessTree, find_own_executable, to_exit_code};

/// The hidden subcommand that runs the reaper.
pub const SUBCOMMAND: &str = "__keep";

/// The time between SIGTERM and SIGKILL for orphaned processes.
pub const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// A program is not restarted after this many consecutive crashes, each within
/// `QUICK_CRASH_THRESHOLD` of its start.
const MAX_QUICK_CRASHES: u32 = 5;
const QUICK_CRASH_THRESHOLD: Duration = Duration::from_secs(1);

/// What a reaper does when its program exits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExitPolicy {
    /// Terminate all remaining descendants, then exit with the program's exit code.
    KillDescendants,
    /// Restart the program if a signal killed it, and leave its descendants running.
    Restart,
}

impl ExitPolicy {
    fn as_str(self) -> &'static str {
        match self {
            Self::KillDescendants => "sweep",
            Self::Restart => "restart",
        }
    }

    /// Returns a command that runs `program` under a reaper with this policy.
    pub fn build_command(self, program: impl AsRef<OsStr>) -> io::Result<Command> {
        // A process that outlives this one must not inherit a pipe that this process's caller
        // reads.
        close_fds::set_fds_cloexec_threadsafe(3, &[]);
        let mut command = Command::new(find_own_executable()?);
        command.arg(SUBCOMMAND).arg(self.as_str()).arg(program);
        Ok(command)
    }
}

/// Runs the reaper, given the `arguments` after [`SUBCOMMAND`].
pub fn main(mut arguments: impl Iterator<Item = OsString>) -> io::Result<ExitCode> {
    let name = arguments.next().unwrap_or_default();
    let policy = [ExitPolicy::KillDescendants, ExitPolicy::Restart]
        .into_iter()
        .find(|policy| name == policy.as_str());
    let (Some(policy), Some(program)) = (policy, arguments.next()) else {
        return Err(io::Error::other("the reaper needs an exit policy and a program"));
    };
    let mut command = Command::new(program);
    command.args(arguments);

    // This fails only for a process group leader, which a terminal's signals do not reach anyway.
    let _ = rustix::process::setsid();
    let mut signals = Signals::new([SIGCHLD, SIGTERM])?;
    let code = match policy {
        ExitPolicy::KillDescendants => run_and_kill_descendants(&mut command, &mut signals)?,
        ExitPolicy::Restart => run_with_restarts(&mut command, &mut signals)?,
    };
    Ok(ExitCode::from(u8::try_from(code).unwrap_or(u8::MAX)))
}

fn run_and_kill_descendants(command: &mut Command, signals: &mut Signals) -> io::Result<i32> {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;

    let status = wait_for_program(command.spawn()?.id(), signals)?;
    // Orphans are reparented to this process, so if it has no child, no descendant remains.
    if !reap_children(|_, _| {})? && !crate::is_fault_enabled("spare-orphans") {
        ProcessTree::new([ProcessId::current()?], None).terminate(GRACE_PERIOD)?;
        reap_children(|_, _| {})?;
    }
    Ok(status.map_or(128 + SIGTERM, to_exit_code))
}

fn run_with_restarts(command: &mut Command, signals: &mut Signals) -> io::Result<i32> {
    let mut quick_crash_count = 0;
    loop {
        let started = Instant::now();
        let pid = command.spawn()?.id();
        let Some(status) = wait_for_program(pid, signals)? else {
            ProcessId::from_pid(pid).inspect(|program| program.terminate());
            return Ok(128 + SIGTERM);
        };
        quick_crash_count =
            if started.elapsed() < QUICK_CRASH_THRESHOLD { quick_crash_count + 1 } else { 0 };
        if status.signal().is_none() || quick_crash_count == MAX_QUICK_CRASHES {
            return Ok(to_exit_code(status));
        }
    }
}

/// Reaps children until the process `program_pid` exits. Returns `None` if SIGTERM arrives first.
fn wait_for_program(program_pid: u32, signals: &mut Signals) -> io::Result<Option<ExitStatus>> {
    let mut exit_status = None;
    while exit_status.is_none() {
        if signals.forever().next() == Some(SIGTERM) {
            break;
        }
        reap_children(|pid, status| {
            exit_status = exit_status.or((pid == program_pid).then_some(status));
        })?;
    }
    Ok(exit_status)
}

/// Reaps the children that have exited, calls `on_exit` for each, and returns whether none remains.
fn reap_children(mut on_exit: impl FnMut(u32, ExitStatus)) -> io::Result<bool> {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                on_exit(pid.as_raw_pid().cast_unsigned(), ExitStatus::from_raw(status.as_raw()));
            }
            Ok(None) => return Ok(false),
            Err(Errno::CHILD) => return Ok(true),
            Err(error) => return Err(error.into()),
        }
    }
}

//! Runs a command under a reaper, with a timeout and a bounded output buffer.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::{ProcessId, to_exit_code};

/// The default capacity of a pipe.
const READ_BUFFER_SIZE: usize = 64 * 1024;

/// The streams of a command that are captured. An uncaptured standard error is not redirected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CapturedStreams {
    /// Only standard output.
    Stdout,
    /// Standard output and standard error, interleaved.
    StdoutAndStderr,
}

/// The last bytes of a command's output.
#[derive(Debug, Default)]
pub struct OutputTail {
    /// The retained bytes, which may start inside a UTF-8 sequence.
    pub bytes: Vec<u8>,
    /// The number of bytes that were discarded before `bytes`.
    pub omitted: usize,
}

/// A running command. Its descendants are terminated when it exits, or when this is dropped.
#[derive(Debug)]
pub struct SupervisedChild {
    reaper: Child,
    output: pipe::Receiver,
    tail: VecDeque<u8>,
    capacity: usize,
    omitted: usize,
    terminator: TerminateOnDrop,
}

impl SupervisedChild {
    /// Spawns a `command` from
    /// `Sandbox::build_shell_command`, and retains the last
    /// `capacity` bytes of its output.
    pub fn spawn(
        command: impl Into<Command>,
        streams: CapturedStreams,
        capacity: usize,
    ) -> io::Result<Self> {
        let (mut command, (read_end, write_end)) = (command.into(), io::pipe()?);
        if streams == CapturedStreams::StdoutAndStderr {
            command.stderr(write_end.try_clone()?);
        }
        let reaper = command.stdout(write_end).spawn()?;
        let (terminator, output) =
            (TerminateOnDrop::new(&reaper), pipe::Receiver::from_owned_fd(read_end.into())?);
        Ok(Self { reaper, output, tail: VecDeque::new(), capacity, omitted: 0, terminator })
    }

    /// Writes `input` to standard input in the background, if that is a pipe. Write errors are
    /// ignored.
    pub fn write_stdin(&mut self, input: String) {
        if let Some(mut stdin) = self.reaper.stdin.take() {
            tokio::spawn(async move { stdin.write_all(input.as_bytes()).await });
        }
    }

    /// Returns the exit code, or `None` if the command does not exit within `time_limit`. It is
    /// cancel safe.
    pub async fn wait(&mut self, time_limit: Duration) -> Option<i32> {
        timeout(time_limit, self.read_to_exit()).await.ok()?.ok()
    }

    /// Terminates the command if it is still running, waits for its exit, and returns its output.
    pub async fn terminate(mut self) -> OutputTail {
        if self.reaper.id().is_some() {
            self.terminator = TerminateOnDrop(None);
            let _ = self.read_to_exit().await;
        }
        OutputTail { bytes: self.tail.into(), omitted: self.omitted }
    }

    /// Calls [`wait`](Self::wait), and then [`terminate`](Self::terminate).
    pub async fn wait_with_output(mut self, time_limit: Duration) -> (Option<i32>, OutputTail) {
        (self.wait(time_limit).await, self.terminate().await)
    }

    async fn read_to_exit(&mut self) -> io::Result<i32> {
        let (group, mut buffer) = (self.reaper.id(), vec![0; READ_BUFFER_SIZE]);
        let status = loop {
            tokio::select! {
                Ok(length @ 1..) = self.output.read(&mut buffer) => self.append_output(&buffer[..length]),
                status = self.reaper.wait() => break status?,
            }
        };
        // A reaper that was killed by a signal has not terminated its descendants.
        if let Some(group) =
            status.signal().and(group).and_then(|pid| Pid::from_raw(pid.cast_signed()))
        {
            // This fails only if the process group is already empty.
            let _ = kill_process_group(group, Signal::KILL);
        }
        // Drain the pipe without waiting for EOF, because an escaped process may keep it open.
        if let Ok(length) = rustix::io::read(&self.output, &mut buffer[..]) {
            self.append_output(&buffer[..length]);
        }
        Ok(to_exit_code(status))
    }

    fn append_output(&mut self, output: &[u8]) {
        self.tail.extend(output);
        let excess = self.tail.len().saturating_sub(self.capacity);
        self.tail.drain(..excess);
        self.omitted += excess;
    }
}

/// Sends SIGTERM to a child process when dropped, unless the child has exited.
#[derive(Debug)]
pub struct TerminateOnDrop(Option<ProcessId>);

impl TerminateOnDrop {
    /// Returns a guard for `child`.
    pub fn new(child: &Child) -> Self {
        Self(child.id().and_then(ProcessId::from_pid))
    }
}

impl Drop for TerminateOnDrop {
    fn drop(&mut self) {
        self.0.inspect(|process| process.terminate());
    }
}

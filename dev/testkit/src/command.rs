//! Handles for a running command and for the output of a finished one.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;

use midwatch_process::{ProcessId, to_exit_code};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use serde_json::Value;

use crate::WAIT_TIMEOUT;

const STDOUT: usize = 0;
const STDERR: usize = 1;

/// A child process whose output is collected in the background. Each wait panics if the process
/// prints nothing for one minute.
pub struct RunningCommand {
    child: Child,
    input: Option<Box<dyn Write>>,
    chunks: Receiver<(usize, Vec<u8>)>,
    output: [Vec<u8>; 2],
}

impl RunningCommand {
    /// Spawns `command` with pipes as its standard streams.
    pub fn spawn(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (sender, chunks) = mpsc::channel();
        forward_stream(child.stdout.take().unwrap(), STDOUT, sender.clone());
        forward_stream(child.stderr.take().unwrap(), STDERR, sender);
        let input = Box::new(child.stdin.take().unwrap());
        Self { child, input: Some(input), chunks, output: Default::default() }
    }

    /// Spawns `command` on a pseudoterminal. All of its output is recorded as standard output.
    pub fn spawn_on_terminal(mut command: Command) -> Self {
        let terminal = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap());
        grantpt(&terminal).and_then(|()| unlockpt(&terminal)).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let slave =
            rustix::fs::open(ptsname(&terminal, []).unwrap(), flags, Mode::empty()).unwrap();
        let stream = || slave.try_clone().unwrap();
        command.env("TERM", "xterm").stdin(stream()).stdout(stream()).stderr(stream());
        let (sender, chunks) = mpsc::channel();
        forward_stream(terminal.try_clone().unwrap(), STDOUT, sender);
        let child = command.spawn().unwrap();
        Self { child, input: Some(Box::new(terminal)), chunks, output: Default::default() }
    }

    /// Returns the identity of the child process, which must still be running.
    pub fn process_id(&self) -> ProcessId {
        ProcessId::from_pid(self.child.id()).unwrap()
    }

    /// Sends `SIGINT` to the child process, as Ctrl-C does.
    pub fn interrupt(&self) {
        kill_process(Pid::from_child(&self.child), Signal::INT).unwrap();
    }

    /// Writes `text` to the child's standard input.
    pub fn write_input(&mut self, text: &str) -> &mut Self {
        self.input.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
        self
    }

    /// Waits until the command has printed `text`, on either stream.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) -> &mut Self {
        while !self.decode_output().iter().any(|stream| stream.contains(text)) {
            assert!(
                self.receive_chunk(),
                "the command exited without printing {text:?}: {:#?}",
                self.decode_output()
            );
        }
        self
    }

    /// Closes the child's standard input, reads its remaining output, and waits for it to exit.
    #[track_caller]
    pub fn wait_for_exit(mut self) -> FinishedCommand {
        self.input = None;
        while self.receive_chunk() {}
        let [stdout, stderr] = self.decode_output();
        FinishedCommand { code: to_exit_code(self.child.wait().unwrap()), stdout, stderr }
    }

    fn decode_output(&self) -> [String; 2] {
        self.output.each_ref().map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    /// Appends the next chunk to `output`. Returns `false` once both streams are closed.
    #[track_caller]
    fn receive_chunk(&mut self) -> bool {
        match self.chunks.recv_timeout(WAIT_TIMEOUT) {
            Ok((stream, chunk)) => self.output[stream].extend(chunk),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => {
                panic!("timed out waiting for output after {:#?}", self.decode_output())
            }
        }
        true
    }
}

fn forward_stream(
    mut reader: impl Read + Send + 'static,
    stream: usize,
    sender: Sender<(usize, Vec<u8>)>,
) {
    thread::spawn(move || {
        let mut chunk = vec![0; 1 << 16];
        while let Ok(length @ 1..) = reader.read(&mut chunk)
            && sender.send((stream, chunk[..length].to_vec())).is_ok()
        {}
    });
}

/// The exit code and the output of a command that has exited.
#[derive(Debug)]
pub struct FinishedCommand {
    /// The exit code, or 128 plus the number of the signal that killed the command.
    pub code: i32,
    /// Standard output, decoded as lossy UTF-8.
    pub stdout: String,
    /// Standard error, decoded as lossy UTF-8.
    pub stderr: String,
}

#[expect(clippy::return_self_not_must_use, reason = "each is an assertion")]
impl FinishedCommand {
    /// Asserts that the command exited with `code`. A failure shows both streams.
    #[track_caller]
    pub fn assert_exit_code(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that standard output contains `text`.
    #[track_caller]
    pub fn assert_stdout_contains(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in the stdout of {self:#?}");
        self
    }

    /// Asserts that standard error contains `text`.
    #[track_caller]
    pub fn assert_stderr_contains(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in the stderr of {self:#?}");
        self
    }

    /// Parses standard output as one JSON value.
    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// Parses each line of standard output as a JSON value.
    pub fn parse_json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

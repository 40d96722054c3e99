//! Runs a command step or a check.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use futures_util::future::{maybe_done, try_join};
use midwatch_api::text::truncate_to_tail;
use midwatch_api::{Context, HumanDuration, Result};
use midwatch_process::{Owner, ProcessId, ProcessTree};
use midwatch_redact::{Release, StreamRedactor, get_redactor};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::Run;
use crate::protocol::{CommandPayload, CommandResult};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(10);
/// The time between SIGTERM and SIGKILL.
const KILL_GRACE_PERIOD: Duration = Duration::from_millis(200);
/// How long output is still read after the shell has exited, if a child keeps the pipes open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
/// The number of bytes that a result keeps from the start of a stream, and from its end.
const MAX_EXCERPT_BYTES: usize = 512 * 1024;

/// The environment variable with the run's id, set for the program and for its commands.
pub const RUN_VARIABLE: &str = "MIDWATCH_RUN";
/// The environment variable with the workflow's directory, so that a command can call a script in
/// it.
pub const SOURCE_VARIABLE: &str = "MIDWATCH_WORKFLOW";

/// A script prefix that blocks the shell until it reads a line, and exits on EOF. It has no
/// newline, so the script's line numbers are unchanged.
const START_BARRIER: &str = "read -r midwatch_gate || exit; exec </dev/null; ";

/// A command whose shell has started and blocks until [`run`](Self::run) is called. This overlaps
/// the shell's startup with the sync of the step's intent.
pub(crate) struct PreparedCommand {
    shell: Child,
    timeout: Duration,
    owner: Owner,
    streams: [StreamCapture; 2],
}

impl PreparedCommand {
    /// Starts the shell. `label` distinguishes the command from the run's other commands.
    pub fn new(run: &Run, label: &str, payload: &CommandPayload) -> Result<Self> {
        let (paths, state) = (&run.paths, run.state());
        let shell = run.sandbox.build_command("/bin/sh").context("confine a command")?;
        let mut shell = Command::from(shell);
        shell
            .arg("-c")
            .arg(START_BARRIER.to_owned() + &payload.command)
            .current_dir(state.working_directory(paths))
            .process_group(0);
        shell.env(RUN_VARIABLE, paths.id.to_string()).env(SOURCE_VARIABLE, &paths.workflow.source);
        shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let owner = paths.tag_process(label, shell.as_std_mut());
        let shell = shell.spawn().context("run a command")?;
        let seconds = payload.timeout_seconds.filter(|&seconds| seconds > 0.0);
        let time_limit = seconds.map_or(DEFAULT_TIMEOUT, |seconds| {
            Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
        });
        let streams = ["stdout", "stderr"]
            .map(|name| StreamCapture::new(paths.file_path(&format!("{label}.{name}"))));
        Ok(Self { shell, timeout: HumanDuration::from(time_limit).as_duration(), owner, streams })
    }

    /// Releases the shell and waits for its result. Secrets in the output are redacted.
    pub async fn run(self) -> Result<CommandResult> {
        self.release_and_wait().await.context("run a command")
    }

    async fn release_and_wait(mut self) -> io::Result<CommandResult> {
        let mut child = self.shell;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(mut stdin), Some(mut out), Some(mut err)) = pipes else {
            return Err(io::Error::other("the shell's standard streams are not piped"));
        };
        // The write fails if the shell has exited on a syntax error, which its result then reports.
        let _ = stdin.write_all(b"\n").await;
        let [stdout, stderr] = &mut self.streams;
        let (code, is_read) = {
            let mut reading =
                pin!(maybe_done(try_join(stdout.read_from(&mut out), stderr.read_from(&mut err))));
            let mut exit = pin!(wait_with_timeout(self.timeout, &mut child, self.owner));
            let code = tokio::select! {
                code = &mut exit => code?,
                () = &mut reading => exit.await?,
            };
            let _ = timeout(OUTPUT_DRAIN_TIMEOUT, &mut reading).await;
            (code, reading.take_output().transpose()?.is_some())
        };
        if !is_read {
            // Keep draining, so that a server left running for later steps does not get SIGPIPE.
            tokio::spawn(async move { tokio::io::copy(&mut out, &mut tokio::io::sink()).await });
            tokio::spawn(async move { tokio::io::copy(&mut err, &mut tokio::io::sink()).await });
        }
        let [stdout, stderr] = self.streams.map(StreamCapture::into_text);
        Ok(CommandResult {
            exit_code: code.unwrap_or(-1),
            stdout,
            stderr,
            timed_out: code.is_none(),
        })
    }
}

/// Returns the shell's exit code. After `time_limit`, kills its process tree and returns `None`.
async fn wait_with_timeout(
    time_limit: Duration,
    shell: &mut Child,
    owner: Owner,
) -> io::Result<Option<i32>> {
    if let Ok(status) = timeout(time_limit, shell.wait()).await {
        return Ok(Some(status?.code().unwrap_or(-1)));
    }
    let tree = ProcessTree::new(shell.id().and_then(ProcessId::from_pid), Some(owner));
    tokio::task::spawn_blocking(|| tree.terminate(KILL_GRACE_PERIOD)).await??;
    kill_group(shell);
    shell.wait().await.map(|_| None)
}

/// Kills the process group of `leader`, unless `leader` has been reaped.
pub(crate) fn kill_group(leader: &Child) {
    if let Some(group) = leader.id().and_then(|pid| Pid::from_raw(pid.cast_signed())) {
        // The call fails only if all processes of the group have exited.
        let _ = kill_process_group(group, Signal::KILL);
    }
}

/// Keeps the head and the tail of a stream. A longer stream is also written in full to a file. Secrets
/// are redacted first, so that neither the file has one nor a cut splits one.
struct StreamCapture {
    redactor: StreamRedactor,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    omitted_bytes: usize,
    path: PathBuf,
    spill_file: Option<File>,
}

impl StreamCapture {
    fn new(path: PathBuf) -> Self {
        Self {
            redactor: StreamRedactor::default(),
            head: Vec::new(),
            tail: VecDeque::new(),
            omitted_bytes: 0,
            path,
            spill_file: None,
        }
    }

    async fn read_from(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        let mut chunk = Vec::with_capacity(32 * 1024);
        while stream.read_buf(&mut chunk).await? > 0 {
            self.redactor.append(&chunk);
            self.release_output(Release::Settled);
            chunk.clear();
        }
        Ok(())
    }

    fn release_output(&mut self, release: Release) {
        let chunk = &self.redactor.release(&get_redactor(), release);
        let (head_bytes, tail_bytes) =
            chunk.split_at(chunk.len().min(MAX_EXCERPT_BYTES - self.head.len()));
        self.head.extend_from_slice(head_bytes);
        self.tail.extend(tail_bytes);
        let excess = self.tail.len().saturating_sub(MAX_EXCERPT_BYTES);
        // On a full disk the command continues, and its result has only the head and the tail.
        if self.spill(chunk, excess > 0 && self.omitted_bytes == 0).is_err() {
            self.spill_file = None;
            let _ = fs::remove_file(&self.path);
        }
        self.tail.drain(..excess);
        self.omitted_bytes += excess;
    }

    fn spill(&mut self, chunk: &[u8], is_first_excess: bool) -> io::Result<()> {
        if is_first_excess {
            let mut options = File::options();
            let file = options.write(true).create(true).truncate(true).mode(0o600).open(&self.path);
            let spill_file = self.spill_file.insert(file?);
            return spill_file
                .write_all(&self.head)
                .and(spill_file.write_all(self.tail.make_contiguous()));
        }
        self.spill_file.as_mut().map_or(Ok(()), |spill_file| spill_file.write_all(chunk))
    }

    fn into_text(mut self) -> String {
        self.release_output(Release::All);
        if self.omitted_bytes > 0 {
            let file_note =
                self.spill_file.map(|_| format!("; all of it is in {}", self.path.display()));
            let (omitted, file_note) = (self.omitted_bytes, file_note.unwrap_or_default());
            self.head.extend(format!("\n[{omitted} bytes left out{file_note}]\n").bytes());
        }
        self.head.extend(self.tail);
        let mut text = String::with_capacity(self.head.len());
        for chunk in self.head.utf8_chunks() {
            text.push_str(chunk.valid());
            text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
        }
        text
    }
}

impl CommandResult {
    /// Describes the exit status in a few words, such as "exit 1" or "timed out".
    pub fn describe_status(&self) -> String {
        match self.exit_code {
            _ if self.timed_out => "timed out".into(),
            -1 => "killed by a signal".into(),
            code => format!("exit {code}"),
        }
    }

    /// Returns the tail of stderr if the command failed and wrote to it, and otherwise of stdout.
    pub fn output_tail(&self) -> String {
        let use_stderr = self.exit_code != 0 && !self.stderr.trim().is_empty();
        truncate_to_tail(if use_stderr { &self.stderr } else { &self.stdout }.trim_end(), 2000)
    }
}

//! A native program's processes, and the calls that they make.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{env, fs, io};

use midwatch_api::{Code, Context, RawJson, Result};
use midwatch_process::{ProcessId, ProcessTree, find_own_executable};
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};

use super::output::OutputRelay;
use super::{ProgramCall, SOCKET_VARIABLE};
use crate::Run;
use crate::command::{RUN_VARIABLE, SOURCE_VARIABLE};
use crate::manifest::{Argv, NativeManifest};

const SDK: [(&str, &str); 3] = [
    ("midwatch.py", include_str!("../../../../sdk/python/midwatch.py")),
    ("midwatch.mjs", include_str!("../../../../sdk/javascript/midwatch.mjs")),
    ("resolve.mjs", include_str!("resolve.mjs")),
];

/// The maximum size of a call. Evidence may be a command's full result, with every byte escaped.
const MAX_CALL_BYTES: u64 = 8 * midwatch_api::limits::VALUE.max as u64;
/// How long a completed program has to exit before it is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long background processes have to request a step after the program has exited.
const BACKGROUND_CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The interval between checks of whether the program's process group still exists.
const GROUP_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) enum ProgramEvent {
    Call(ProgramCall, Caller),
    Exited(ExitStatus),
}

/// A connection that waits for the reply to its call.
pub(super) struct Caller {
    reply_sender: oneshot::Sender<String>,
    pub is_shell: bool,
}

impl Caller {
    /// Sends `value` as the reply to the call, or `null` for `None`.
    pub fn reply(self, value: Option<&RawJson>) {
        // Ignore the error if the caller has disconnected.
        let _ = self.reply_sender.send(format!("{}\n", value.map_or("null", RawJson::as_str)));
    }
}

/// A running native program. Dropping it kills the program's process group.
pub(super) struct Program {
    process: Child,
    group: Option<Pid>,
    call_server: CallServer,
    pub output: OutputRelay,
    _scratch: TempDir,
}

struct CallServer {
    listener: UnixListener,
    sender: mpsc::Sender<Result<ProgramEvent>>,
    calls: mpsc::Receiver<Result<ProgramEvent>>,
}

impl CallServer {
    /// Accepts connections and returns the next call. This method is cancel-safe.
    async fn next_call(&mut self) -> Result<ProgramEvent> {
        loop {
            tokio::select! {
                biased;
                Some(event) = self.calls.recv() => return event,
                accepted = self.listener.accept() => {
                    let (stream, _) = accepted.context("accept the program's connection")?;
                    tokio::spawn(serve_connection(stream, self.sender.clone()));
                }
            }
        }
    }
}

impl Program {
    /// Starts the program in its own process group, with the SDK and the call socket available.
    pub fn start(run: &Run, manifest: &NativeManifest) -> Result<Self> {
        let scratch = run.paths.create_scratch_directory().context("prepare the program")?;
        let socket = scratch.path().join("socket");
        let listener = UnixListener::bind(&socket).context("prepare the program")?;

        let Argv { program, arguments } = &manifest.run;
        let command = run.build_program_command(program, scratch.path());
        let mut command = Command::from(command.context("confine the program")?);
        command.args(arguments).current_dir(&run.workflow.directory).process_group(0);
        command.env(SOCKET_VARIABLE, socket).env(RUN_VARIABLE, run.paths.id.to_string());
        command.env(SOURCE_VARIABLE, &run.workflow.directory);
        command.env(super::WORKING_DIRECTORY_VARIABLE, run.state().working_directory(&run.paths));
        install_sdk(&mut command, &manifest.run, scratch.path()).context("prepare the program")?;
        let (output, [stdout, stderr]) = OutputRelay::new(run, scratch.path())?;
        command.stdin(Stdio::null()).stdout(stdout).stderr(stderr);
        run.paths.tag_process("program", command.as_std_mut());
        let process = command.spawn().map_err(|cause| {
            Code::ProgramFailed.with_message(format!("cannot run `{program}`: {cause}"))
        })?;
        let group = process.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
        let (sender, calls) = mpsc::channel(1);
        let call_server = CallServer { listener, sender, calls };
        Ok(Self { process, group, call_server, output, _scratch: scratch })
    }

    /// Returns the next call or the program's exit. This method is cancel-safe.
    pub async fn next_event(&mut self) -> Result<ProgramEvent> {
        tokio::select! {
            biased;
            event = self.call_server.next_call() => event,
            status = self.process.wait() => status.map(ProgramEvent::Exited).context("wait for the program"),
        }
    }

    /// Waits briefly for a call from a background process after the program has exited.
    pub async fn wait_for_background_call(&mut self) -> Result<Option<ProgramEvent>> {
        let group_exited = async {
            while self.group.is_some_and(|group| test_kill_process_group(group).is_ok()) {
                tokio::time::sleep(GROUP_POLL_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            event = self.call_server.next_call() => event.map(Some),
            _ = tokio::time::timeout(BACKGROUND_CALL_TIMEOUT, group_exited) => Ok(None),
        }
    }

    /// Whether none of the program's threads is currently runnable.
    pub fn is_idle(&self) -> bool {
        ProcessTree::new(self.process.id().and_then(ProcessId::from_pid), None).is_idle()
    }

    /// Replies to the program's final call, and gives it `EXIT_TIMEOUT` to clean up and exit.
    pub async fn reply_and_wait_for_exit(&mut self, caller: Caller) {
        caller.reply(None);
        let _ = tokio::time::timeout(EXIT_TIMEOUT, self.process.wait()).await;
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // Use SIGKILL so that no handler runs. The reaper kills processes that have left the group.
        let _ = self.group.map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// Installs `midwatch` in `directory`, and adds it to the search paths of a shell, Python and Node.
fn install_sdk(command: &mut Command, run: &Argv, directory: &Path) -> io::Result<()> {
    symlink(find_own_executable()?, directory.join("midwatch"))?;
    SDK.iter().try_for_each(|(name, text)| fs::write(directory.join(name), text))?;
    let prepend_to_variable = |variable: &str, first: &Path, separator: &str| {
        let mut value = OsString::from(first);
        if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
            value.extend([separator.into(), rest]);
        }
        (variable.to_owned(), value)
    };
    command.envs([
        prepend_to_variable("PATH", directory, ":"),
        prepend_to_variable("PYTHONPATH", directory, ":"),
    ]);
    // Buffered output would be lost when the program is killed.
    command.env("PYTHONUNBUFFERED", "1");
    let is_script = |word: &String| {
        Path::new(word).extension().is_some_and(|extension| {
            ["js", "mjs", "ts", "mts"].iter().any(|known| extension == *known)
        })
    };
    if run.words().any(is_script) {
        let option = format!("--import={}/resolve.mjs", directory.display());
        command.envs([prepend_to_variable("NODE_OPTIONS", Path::new(&option), " ")]);
    }
    Ok(())
}

/// Forwards one connection's calls to the engine, and writes the replies back.
async fn serve_connection(
    stream: UnixStream,
    calls: mpsc::Sender<Result<ProgramEvent>>,
) -> Option<()> {
    let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
    loop {
        line.clear();
        let length = (&mut stream).take(MAX_CALL_BYTES).read_until(b'\n', &mut line).await.ok()?;
        let call = match serde_json::from_slice(&line) {
            _ if length as u64 == MAX_CALL_BYTES => {
                Err("the call is over the limit of 16 MiB".into())
            }
            // The peer closed the connection.
            _ if !line.ends_with(b"\n") => return None,
            parsed => parsed.map_err(|cause| cause.to_string()),
        };
        let (reply, replied) = oneshot::channel();
        let event = call
            .map(|call| ProgramEvent::Call(call, Caller { reply_sender: reply, is_shell: false }));
        let malformed = |cause| {
            Code::InvalidProgramOutput
                .with_message(format!("the program made a malformed call: {cause}"))
        };
        calls.send(event.map_err(malformed)).await.ok()?;
        match replied.await {
            Ok(reply) => stream.write_all(reply.as_bytes()).await.ok()?,
            // Keep the connection open, or the program could react to the missing reply before it
            // is killed.
            Err(_) => std::future::pending().await,
        }
    }
}

//! Runs a skill's program repeatedly with low startup cost.
//!
//! A server starts each execution: `fork_server.py` for Python, and `exec_server.sh` for other
//! languages. Cargo and Go are configured to run their binary through the latter, so they build
//! once and set up its environment as usual. The server's standard input is a socket. For each line
//! that it reads there, it runs the program and replies with the exit code.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{env, ffi::OsString};

use midwatch_api::{Code, Context, Result, add_go_escapes};
use midwatch_process::to_exit_code;
use serde::Serialize;
use tempfile::{NamedTempFile, TempDir};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::CAUGHT_SUSPENSION;
use super::output::{self, SkillMessage, SkillOutput};
use crate::Run;
use crate::command::kill_group;
use crate::manifest::{Language, SkillManifest};

const FORK_SERVER: &str = include_str!("fork_server.py");
const EXEC_SERVER: &str = include_str!("exec_server.sh");

/// The maximum output of one execution that is parsed. Earlier output goes only to the transcript.
const MAX_STDOUT_BYTES: u64 = 16 << 20;

pub(super) struct Launcher {
    command: Command,
    server: Option<Server>,
    journal: NamedTempFile,
    /// The program's standard output: a file, since Node can lose what it writes to a pipe.
    stdout_file: File,
    transcript: File,
    _scratch: TempDir,
}

struct Server {
    process: Child,
    socket: BufReader<UnixStream>,
}

impl Drop for Server {
    fn drop(&mut self) {
        kill_group(&self.process);
    }
}

impl Launcher {
    /// Prepares the server's command and files. The server starts at the first execution.
    pub fn new(run: &Run, manifest: &SkillManifest) -> Result<Self> {
        let transcript = run.paths.open_output()?;
        let prepare = || {
            let scratch = run.paths.create_scratch_directory()?;
            let (exec_server, stdout) =
                (scratch.path().join("exec_server.sh"), scratch.path().join("printed"));
            fs::write(&exec_server, EXEC_SERVER)?;
            let journal = NamedTempFile::with_suffix_in(".json", &scratch)?;
            let server = build_server_command(manifest, &exec_server).into_std();
            let mut command =
                Command::from(run.build_program_command(server.get_program(), scratch.path())?);
            command.args(server.get_args());
            command.current_dir(&run.workflow.directory).process_group(0);
            command.env("YIELD_JOURNAL", journal.path());
            command.env("YIELD_SUPERVISOR_VERSION", &manifest.yield_version);
            command.stdout(File::options().append(true).create(true).open(&stdout)?);
            command.stderr(transcript.try_clone()?);
            let stdout = File::open(stdout)?;
            io::Result::Ok(Self {
                command,
                server: None,
                journal,
                stdout_file: stdout,
                transcript,
                _scratch: scratch,
            })
        };
        prepare().context("prepare the program")
    }

    /// Runs the program once with `journal`, and returns its message.
    pub async fn run_program(&mut self, journal: &impl Serialize) -> Result<SkillOutput> {
        self.write_journal(journal).context("write the journal")?;
        let result = self.request_execution().await.map_err(|cause| {
            let program = self.command.as_std().get_program().display();
            Code::ProgramFailed.with_message(format!("cannot run `{program}`: {cause}"))
        });
        let (code, has_suspended) = result?;
        let (output, rest) =
            output::parse_output(&self.read_new_stdout().context("read the program's output")?);
        self.transcript.write_all(&rest).context("keep the program's output")?;
        match output {
            Ok(SkillOutput { message: SkillMessage::Terminal(_), .. }) | Err(_)
                if has_suspended && code == 0 =>
            {
                Err(Code::InvalidProgramOutput
                    .with_message(format!("the program went past a new step: {CAUGHT_SUSPENSION}")))
            }
            _ if code != 0 => {
                Err(Code::ProgramFailed
                    .with_message(format!("the program exited with code {code}")))
            }
            output => output,
        }
    }

    fn write_journal(&self, journal: &impl Serialize) -> io::Result<()> {
        // Truncate after writing: truncating to zero first makes some file systems flush the file.
        let (text, file) =
            (add_go_escapes(serde_json::to_string(journal)?), self.journal.as_file());
        file.write_all_at(text.as_bytes(), 0)?;
        file.set_len(text.len() as u64)
    }

    /// Returns the program's exit code, and whether it is known to have reached a new step.
    async fn request_execution(&mut self) -> io::Result<(i32, bool)> {
        let mut server = self.server.take().map_or_else(|| self.spawn_server(), Ok)?;
        let mut reply = String::new();
        // If the write or the read fails, the server has exited, and its exit code is used instead.
        if server.socket.write_all(b"\n").await.is_ok() {
            let _ = server.socket.read_line(&mut reply).await;
        }
        let code = match reply.trim_start_matches('!').trim_end().parse() {
            Ok(code) => {
                self.server = Some(server);
                code
            }
            Err(_) => to_exit_code(server.process.wait().await?),
        };
        Ok((code, reply.starts_with('!')))
    }

    fn spawn_server(&mut self) -> io::Result<Server> {
        let (parent_socket, child_socket) = std::os::unix::net::UnixStream::pair()?;
        parent_socket.set_nonblocking(true)?;
        let spawned = self.command.stdin(OwnedFd::from(child_socket)).spawn();
        // Close this process's copy of `child_socket`, which would prevent EOF when the server
        // exits.
        self.command.stdin(std::process::Stdio::null());
        Ok(Server {
            process: spawned?,
            socket: BufReader::new(UnixStream::from_std(parent_socket)?),
        })
    }

    fn read_new_stdout(&mut self) -> io::Result<Vec<u8>> {
        let unread =
            self.stdout_file.metadata()?.len().saturating_sub(self.stdout_file.stream_position()?);
        io::copy(
            &mut (&self.stdout_file).take(unread.saturating_sub(MAX_STDOUT_BYTES)),
            &mut self.transcript,
        )?;
        let mut stdout = Vec::new();
        (&self.stdout_file).take(MAX_STDOUT_BYTES).read_to_end(&mut stdout).map(|_| stdout)
    }
}

/// Returns the command that starts a server for the skill's program.
fn build_server_command(manifest: &SkillManifest, exec_server: &Path) -> Command {
    let (program, arguments) = (manifest.run.program.as_str(), &manifest.run.arguments[..]);
    let is_python = manifest.language == Language::Python;
    let python_override = env::var_os("YIELD_PYTHON")
        .filter(|value| is_python && program == "python" && !value.is_empty());
    let executable = python_override.unwrap_or_else(|| OsString::from(program));
    let name = program.rsplit('/').next().unwrap_or(program);
    let mut command = Command::new(&executable);
    match (name, arguments) {
        (_, [script, ..])
            if name.starts_with("python")
                && Path::new(script).extension().is_some_and(|extension| extension == "py") =>
        {
            command.arg("-c").arg(FORK_SERVER).args(arguments)
        }
        ("cargo", [subcommand, rest @ ..]) if subcommand == "run" => {
            let runner = serde_json::json!(["/bin/sh", exec_server.to_string_lossy()]);
            command
                .arg(subcommand)
                .arg(format!("--config=target.'cfg(all())'.runner={runner}"))
                .args(rest)
        }
        ("go", [subcommand, rest @ ..]) if subcommand == "run" => command
            .arg(subcommand)
            .arg(format!("-exec=/bin/sh '{}'", exec_server.display()))
            .args(rest),
        _ => {
            command = Command::new("/bin/sh");
            command.arg(exec_server).arg(executable).args(arguments)
        }
    };
    command
}

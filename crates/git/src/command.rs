//! Running git.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use midwatch_api::ops::Environment;
use midwatch_api::text::truncate_to_tail;
use midwatch_api::{Code, Context, Error, InputContext, Result};
use midwatch_process::{Owner, TerminateOnDrop};
use midwatch_redact::get_redactor;
use midwatch_sandbox::Sandbox;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use crate::untrusted::UntrustedWorktree;

/// Long enough for a large checkout or push. It bounds the wait for an unresponsive remote.
const TIMEOUT: Duration = Duration::from_mins(15);
const MAX_ERROR_BYTES: usize = 2000;

/// Settings that would otherwise change a result, run a program or wait for input.
const FIXED_SETTINGS: &[&str] = &[
    "add.ignoreErrors=false",
    "commit.gpgSign=false",
    "core.fsmonitor=false",
    "core.fsync=committed,reference",
    "core.fsyncMethod=batch",
    "core.ignoreStat=false",
    "core.safecrlf=false",
    "core.splitIndex=false",
    "core.untrackedCache=false",
    "gc.auto=0",
    "i18n.commitEncoding=UTF-8",
    "maintenance.auto=false",
    "merge.default=text",
    "merge.directoryRenames=conflict",
    "merge.renames=true",
    "submodule.recurse=false",
];

/// A hook can be a file of the worktree, which an agent edits.
pub(crate) const NO_HOOKS: &str = "core.hooksPath=/dev/null";

/// Variables that bind git to one repository, as a git hook's environment does, or that change how
/// it reads its arguments.
const REPOSITORY_VARIABLES: &[&str] = &[
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIFF_OPTS",
    "GIT_DIR",
    "GIT_GLOB_PATHSPECS",
    "GIT_ICASE_PATHSPECS",
    "GIT_INDEX_FILE",
    "GIT_LITERAL_PATHSPECS",
    "GIT_NAMESPACE",
    "GIT_NOGLOB_PATHSPECS",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_REPLACE_REF_BASE",
    "GIT_WORK_TREE",
];

/// Removes the variables that would make git ignore its working directory.
pub fn remove_repository_variables(environment: &mut Environment) {
    environment.0.retain(|name, _| !REPOSITORY_VARIABLES.contains(&name.as_str()));
}

/// Runs git in one directory.
#[derive(Debug, Clone)]
pub struct Git {
    directory: PathBuf,
    environment: Arc<Environment>,
    owner: Option<Owner>,
    variables: Vec<(&'static str, OsString)>,
    /// The sandbox in which git itself runs. The default imposes no restrictions.
    pub(crate) sandbox: Sandbox,
    pub(crate) untrusted: Option<Arc<UntrustedWorktree>>,
}

impl Git {
    /// Returns a runner for `directory`, whose processes get `environment`.
    pub fn new(directory: &Path, environment: Arc<Environment>) -> Self {
        Self {
            directory: directory.to_owned(),
            environment,
            owner: None,
            variables: Vec::new(),
            sandbox: Sandbox::default(),
            untrusted: None,
        }
    }

    /// Returns the working directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Returns the environment that this runner was created with.
    pub fn environment(&self) -> &Arc<Environment> {
        &self.environment
    }

    /// Returns a runner for `directory`, which may be relative to this runner's directory.
    #[must_use]
    pub fn at(&self, directory: impl AsRef<Path>) -> Self {
        Self { directory: self.directory.join(directory).components().collect(), ..self.clone() }
    }

    /// Tags each process with `owner`.
    #[must_use]
    pub fn with_owner(self, owner: Owner) -> Self {
        Self { owner: Some(owner), ..self }
    }

    /// Sets a variable for each process, such as `GIT_DIR`.
    #[must_use]
    pub fn with_variable(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    /// Runs git itself inside `sandbox`.
    #[must_use]
    pub fn with_sandbox(self, sandbox: Sandbox) -> Self {
        Self { sandbox, untrusted: None, ..self }
    }

    /// Gives `command` this runner's directory, environment and owner.
    pub fn configure_process(&self, command: &mut std::process::Command) {
        self.environment.apply(command, &self.directory);
        self.owner.as_ref().inspect(|owner| owner.tag_command(command));
    }

    /// Returns a command that runs no hooks. The first of `arguments` is the subcommand.
    pub fn command<const N: usize>(&self, arguments: [&str; N]) -> GitCommand {
        self.command_with_settings(&[NO_HOOKS], &arguments)
    }

    /// Returns a command for the user's checkout. It runs their hooks unless `settings` disable them.
    ///
    /// Its processes get a separate owner tag, so that a restarted daemon does not terminate one
    /// that is updating the user's checkout.
    pub(crate) fn command_for_checkout(&self, settings: &[&str], arguments: &[&str]) -> GitCommand {
        let owner = self.owner.as_ref().map(|owner| Owner::new(owner.path().join("checkout")));
        Self { owner, ..self.clone() }.command_with_settings(settings, arguments)
    }

    /// Returns a command that runs no hooks, with one extra `setting`.
    pub(crate) fn command_with_setting(&self, setting: &str, arguments: &[&str]) -> GitCommand {
        self.command_with_settings(&[NO_HOOKS, setting], arguments)
    }

    fn command_with_settings(&self, settings: &[&str], arguments: &[&str]) -> GitCommand {
        let command =
            self.sandbox.build_command("git").context("confine git").map(|mut command| {
                self.configure_process(&mut command);
                for name in REPOSITORY_VARIABLES {
                    command.env_remove(name);
                }
                command.envs(self.variables.iter().cloned());
                // With replacement refs, a commit would have other content here than in a clone.
                command.env("GIT_NO_REPLACE_OBJECTS", "1");
                command.env("GIT_TERMINAL_PROMPT", "0").env("GIT_OPTIONAL_LOCKS", "0");
                self.untrusted
                    .as_ref()
                    .inspect(|worktree| worktree.harden(&mut command, &self.directory));
                command.args(
                    FIXED_SETTINGS.iter().chain(settings).flat_map(|setting| ["-c", setting]),
                );
                command.args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped());
                command
            });
        let subcommand = arguments.first().copied().unwrap_or_default().to_owned();
        GitCommand { command, subcommand, input: None }
    }
}

/// One invocation of git. Dropping the future that runs it terminates the process.
#[derive(Debug)]
#[must_use]
pub struct GitCommand {
    command: Result<std::process::Command>,
    subcommand: String,
    input: Option<Vec<u8>>,
}

impl GitCommand {
    /// Appends an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.configure(|command| command.arg(argument))
    }

    /// Appends arguments.
    pub fn args(self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.configure(|command| command.args(arguments))
    }

    pub(crate) fn variables<'a>(self, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        self.configure(|command| command.envs(pairs))
    }

    /// Sends `bytes` to standard input.
    pub(crate) fn input(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self {
            input: Some(bytes.into()),
            ..self.configure(|command| command.stdin(Stdio::piped()))
        }
    }

    pub(crate) fn input_file(self, file: File) -> Self {
        self.configure(|command| command.stdin(file))
    }

    pub(crate) fn output_file(self, file: File) -> Self {
        self.configure(|command| command.stdout(file))
    }

    fn configure(
        mut self,
        change: impl FnOnce(&mut std::process::Command) -> &mut std::process::Command,
    ) -> Self {
        if let Ok(command) = &mut self.command {
            change(command);
        }
        self
    }

    /// Fails unless git exits with 0.
    pub async fn run(self) -> Result<()> {
        self.read_bytes().await.map(drop)
    }

    /// Returns standard output without its last newline.
    pub async fn read_text(self) -> Result<String> {
        self.read_bytes().await.map(|bytes| decode_text(&bytes))
    }

    /// Returns standard output, or `None` if git exits with 1.
    pub async fn read_optional_text(self) -> Result<Option<String>> {
        let (is_success, bytes) = self.read_status_and_output().await?;
        Ok(is_success.then(|| decode_text(&bytes)))
    }

    /// Returns `true` for exit code 0, and `false` for 1.
    pub async fn test(self) -> Result<bool> {
        self.read_status_and_output().await.map(|(is_success, _)| is_success)
    }

    /// Parses standard output as one object id.
    pub async fn read_id<Id: FromStr<Err = Error>>(self) -> Result<Id> {
        self.read_text().await?.parse()
    }

    /// Parses each line of standard output as an object id.
    pub async fn read_ids<Id: FromStr<Err = Error>>(self) -> Result<Vec<Id>> {
        self.read_text().await?.lines().map(str::parse).collect()
    }

    /// Returns the NUL-terminated paths that a command with `-z` prints.
    pub async fn read_paths(self) -> Result<Vec<PathBuf>> {
        Ok(split_fields(&self.read_bytes().await?).map(decode_path).collect())
    }

    pub(crate) async fn read_bytes(self) -> Result<Vec<u8>> {
        let subcommand = self.subcommand.clone();
        require_success(&subcommand, self.collect_output().await?)
    }

    /// Returns whether git exited with 0 rather than 1, and its standard output.
    pub(crate) async fn read_status_and_output(self) -> Result<(bool, Vec<u8>)> {
        let subcommand = self.subcommand.clone();
        let output = self.collect_output().await?;
        if output.status.code() == Some(1) {
            return Ok((false, output.stdout));
        }
        require_success(&subcommand, output).map(|bytes| (true, bytes))
    }

    /// Returns at most `limit` bytes of standard output, and terminates git if it has more.
    pub(crate) async fn read_prefix(self, limit: usize) -> Result<Vec<u8>> {
        let (mut child, _terminator) = spawn(self.command?)?;
        let mut bytes = Vec::new();
        if let Some(stdout) = &mut child.stdout {
            stdout.take(limit as u64).read_to_end(&mut bytes).await.context("read from git")?;
        }
        if bytes.len() < limit {
            require_success(&self.subcommand, child.wait_with_output().await.context("run git")?)?;
        }
        Ok(bytes)
    }

    /// Passes standard output to `read`, which must consume it. Fails unless git exits with 0.
    pub(crate) async fn read_stream<T, F: Future<Output = Result<T>>>(
        self,
        read: impl FnOnce(BufReader<ChildStdout>) -> F,
    ) -> Result<T> {
        let (mut child, _terminator) = spawn(self.command?)?;
        let stdout = child.stdout.take().ok_or("it has no output").context("read from git")?;
        let (value, output) = tokio::join!(
            read(BufReader::new(stdout)),
            wait_for_output(child, self.input, &self.subcommand)
        );
        require_success(&self.subcommand, output?).and(value)
    }

    /// Like [`read_bytes`](Self::read_bytes), for a caller on a thread that may block.
    pub(crate) fn read_bytes_blocking(self) -> Result<Vec<u8>> {
        require_success(&self.subcommand, self.command?.output().input_context("run `git`")?)
    }

    async fn collect_output(self) -> Result<Output> {
        let (child, _terminator) = spawn(self.command?)?;
        Box::pin(wait_for_output(child, self.input, &self.subcommand)).await
    }
}

async fn wait_for_output(
    mut child: Child,
    input: Option<Vec<u8>>,
    subcommand: &str,
) -> Result<Output> {
    let stdin = child.stdin.take().zip(input);
    let write_input = async {
        if let Some((mut stdin, input)) = stdin {
            // The write fails only if git exits early, which its exit code reports.
            let _ = stdin.write_all(&input).await;
        }
    };
    let exchange = async { tokio::join!(write_input, child.wait_with_output()).1 };
    let output = tokio::time::timeout(TIMEOUT, exchange).await;
    output.map_err(Into::into).flatten().context(format_args!("run `git {subcommand}`"))
}

/// The [`TerminateOnDrop`] sends SIGTERM when dropped, which lets git remove its lock files.
fn spawn(command: std::process::Command) -> Result<(Child, TerminateOnDrop)> {
    let child = Command::from(command).spawn().input_context("run `git`")?;
    let terminator = TerminateOnDrop::new(&child);
    Ok((child, terminator))
}

fn require_success(subcommand: &str, output: Output) -> Result<Vec<u8>> {
    let Output { status, stdout, stderr } = output;
    if status.success() {
        return Ok(stdout);
    }
    let message = String::from_utf8_lossy(if stderr.is_empty() { &stdout } else { &stderr });
    let message = truncate_to_tail(get_redactor().redact(&message).trim(), MAX_ERROR_BYTES);
    Err(Code::Git.with_message(format!("`git {subcommand}` failed: {message}")))
}

fn decode_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(bytes)).into_owned()
}

pub(crate) fn decode_path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// Splits the output of a command with `-z`.
pub(crate) fn split_fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|&byte| byte == 0).filter(|field| !field.is_empty())
}

/// Joins paths into the input of a command with `-z`.
pub(crate) fn join_paths(paths: impl IntoIterator<Item: AsRef<Path>>) -> Vec<u8> {
    paths.into_iter().fold(Vec::new(), |mut bytes, path| {
        bytes.extend(path.as_ref().as_os_str().as_bytes());
        bytes.push(0);
        bytes
    })
}

/// The error for output that does not have the documented format of `subcommand`.
pub(crate) fn unexpected_output(subcommand: &str) -> Error {
    Code::Git.with_message(format!("the output of `git {subcommand}` has an unexpected format"))
}

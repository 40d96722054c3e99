//! The agent process and the line-delimited ACP messages on its stdio.

pub(crate) mod private_repository;

use std::collections::VecDeque;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use futures_util::StreamExt;
use midwatch_acp::schema::{self, RequestId};
use midwatch_acp::{Message, Payload};
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Code, Context, Error, Result};
use midwatch_config::LaunchConfig;
use midwatch_process::to_exit_code;
use midwatch_sandbox::Sandbox;
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

const MAX_MESSAGE_BYTES: usize = 32 << 20;
/// The number of consecutive non-ACP lines at which the agent fails with a protocol error.
const MAX_INVALID_LINES: u32 = 1000;
/// The maximum number of lines queued for an agent that does not read its stdin.
const MAX_QUEUED_LINES: usize = 1024;
/// How many trailing bytes of the agent's stderr are kept for error messages.
const STDERR_TAIL_BYTES: usize = 2048;
/// How long the agent has to exit after one of its pipes has closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) type AgentResponse = Result<Payload, schema::Error>;

/// A message or state change of the agent that the worker must handle.
pub(crate) enum AgentMessage {
    Request {
        id: RequestId,
        method: String,
        params: Payload,
    },
    Notification {
        method: String,
        params: Payload,
    },
    /// The first of a sequence of lines that are not ACP.
    InvalidLine(String),
    /// The pending request has received its response, or the agent has failed.
    StateChanged,
}

enum RequestState {
    None,
    Pending(RequestId),
    Answered(AgentResponse),
}

pub(crate) struct Agent {
    child: Child,
    input: mpsc::Sender<Vec<u8>>,
    output: FramedRead<ChildStdout, AnyDelimiterCodec>,
    stderr: watch::Receiver<VecDeque<u8>>,
    request_count: i64,
    request_state: RequestState,
    invalid_line_count: u32,
    /// Set once the agent has closed its stdout or exited: the deadline for its exit status and
    /// remaining stderr.
    exit_deadline: Option<tokio::time::Instant>,
    /// The error that made the agent unusable.
    pub failure: Option<Error>,
    /// The ACP session that is open in the agent.
    pub session: Option<schema::SessionId>,
    /// The configuration options of `session`.
    pub options: Vec<schema::SessionConfigOption>,
}

impl Agent {
    /// Starts the agent in `directory`, inside `sandbox`.
    pub fn spawn(launch: &LaunchConfig, directory: &Path, sandbox: &Sandbox) -> Result<Self> {
        let program = launch.program.find_executable()?;
        let mut command =
            Command::from(sandbox.build_command(&program).context("confine the agent")?);
        command.args(&launch.arguments).envs(&launch.environment.0);
        // A separate process group keeps the agent's `kill 0` from signalling the worker.
        command.current_dir(directory).env("PWD", directory).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|cause| {
            let (program, directory) = (program.display(), directory.display());
            Code::Io.with_message(format!("cannot start {program} in {directory}: {cause}"))
        })?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Code::Io.with_message("the agent has no stdio pipes"));
        };
        let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), vec![], MAX_MESSAGE_BYTES);
        Ok(Self {
            child,
            input: spawn_stdin_writer(stdin),
            output: FramedRead::new(stdout, codec),
            stderr: spawn_stderr_reader(stderr),
            request_count: 0,
            request_state: RequestState::None,
            invalid_line_count: 0,
            exit_deadline: None,
            failure: None,
            session: None,
            options: Vec::new(),
        })
    }

    /// Queues `line` for the agent's stdin. Marks the agent as failed if the queue is full.
    pub fn send(&mut self, line: Vec<u8>) {
        // A closed channel means that the agent exited, which `recv` reports with the exit code.
        if let Err(mpsc::error::TrySendError::Full(_)) = self.input.try_send(line) {
            self.mark_failed(
                Code::AgentUnresponsive.with_message("the agent has stopped reading its input"),
            );
        }
    }

    /// Sends a request. At most one request is pending at a time.
    pub fn send_request(&mut self, method: &str, params: &impl Serialize) {
        self.request_count += 1;
        let id = RequestId::Number(self.request_count);
        self.send(midwatch_acp::encode_request(id.clone(), method, params));
        self.request_state = RequestState::Pending(id);
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.request_state, RequestState::Pending(_))
    }

    pub fn take_response(&mut self) -> Option<AgentResponse> {
        match std::mem::replace(&mut self.request_state, RequestState::None) {
            RequestState::Answered(response) => Some(response),
            unanswered => {
                self.request_state = unanswered;
                None
            }
        }
    }

    /// Waits for the next message or state change. Never returns once the agent has failed.
    /// Cancel-safe.
    pub async fn recv(&mut self) -> AgentMessage {
        if self.failure.is_some() {
            return std::future::pending().await;
        }
        while self.exit_deadline.is_none() {
            // A child of the agent may keep its stdout open, so the exit must be awaited too.
            let line = tokio::select! {
                biased;
                line = self.output.next() => line,
                _ = self.child.wait() => None,
            };
            match line {
                Some(Ok(line)) => {
                    if let Some(message) = self.parse_line(&String::from_utf8_lossy(&line)) {
                        return message;
                    }
                }
                Some(Err(_)) => {
                    let limit = MAX_MESSAGE_BYTES >> 20;
                    let description =
                        format!("the agent sent a message over the limit of {limit} MiB");
                    return self.mark_failed(Code::AgentProtocol.with_message(description));
                }
                None => self.exit_deadline = Some(tokio::time::Instant::now() + EXIT_TIMEOUT),
            }
        }
        let error = self.build_exit_error().await;
        self.mark_failed(error)
    }

    fn parse_line(&mut self, line: &str) -> Option<AgentMessage> {
        let Some(message) = Message::parse(line) else {
            self.invalid_line_count += 1;
            let sample = truncate_first_line(line, 200);
            return match self.invalid_line_count {
                MAX_INVALID_LINES => Some(self.mark_failed(Code::AgentProtocol.with_message(format!(
                    "the agent does not speak ACP: it printed {MAX_INVALID_LINES} lines such as: {sample}"
                )))),
                1 if !sample.is_empty() => Some(AgentMessage::InvalidLine(sample)),
                _ => None,
            };
        };
        self.invalid_line_count = 0;
        match message {
            Message::Request { id, method, params } => {
                Some(AgentMessage::Request { id, method, params })
            }
            Message::Notification { method, params } => {
                Some(AgentMessage::Notification { method, params })
            }
            Message::Response { id, result } => {
                // An error response with a null id refers to a request that the agent could not
                // parse.
                let is_parse_error = id == RequestId::Null && result.is_err();
                matches!(&self.request_state, RequestState::Pending(pending_id) if *pending_id == id || is_parse_error)
                    .then(|| {
                        self.request_state = RequestState::Answered(result);
                        AgentMessage::StateChanged
                    })
            }
        }
    }

    fn mark_failed(&mut self, error: Error) -> AgentMessage {
        self.failure.get_or_insert(error);
        AgentMessage::StateChanged
    }

    async fn build_exit_error(&mut self) -> Error {
        if let Some(deadline) = self.exit_deadline {
            let exit_and_stderr_eof = async {
                let _ = self.child.wait().await;
                while self.stderr.changed().await.is_ok() {}
            };
            let _ = tokio::time::timeout_at(deadline, exit_and_stderr_eof).await;
        }
        let message = match self.child.try_wait() {
            Ok(Some(status)) => format!("the agent exited with code {}", to_exit_code(status)),
            _ => "the agent closed its output".to_owned(),
        };
        Code::AgentCrashed.with_message(self.with_stderr(message))
    }

    /// Returns `message` followed by the tail of the agent's stderr.
    pub fn with_stderr(&self, message: String) -> String {
        let tail = Vec::from(self.stderr.borrow().clone());
        match String::from_utf8_lossy(&tail).trim() {
            "" => message,
            stderr => format!("{message}; end of its stderr:\n{stderr}"),
        }
    }

    /// Closes the agent's stdin. An idle agent gets `EXIT_TIMEOUT` to save its state and exit.
    pub async fn close(self) {
        let is_idle = !self.is_busy() && self.failure.is_none();
        let Self { mut child, input, .. } = self;
        drop(input);
        if is_idle {
            let _ = timeout(EXIT_TIMEOUT, child.wait()).await;
        }
        tokio::spawn(async move { child.wait().await });
    }
}

/// Writes to `stdin` from a separate task, because an agent may not read while it is blocked on
/// writing.
fn spawn_stdin_writer(mut stdin: ChildStdin) -> mpsc::Sender<Vec<u8>> {
    let (sender, mut lines) = mpsc::channel::<Vec<u8>>(MAX_QUEUED_LINES);
    tokio::spawn(async move {
        while let Some(line) = lines.recv().await
            && stdin.write_all(&line).await.is_ok()
        {}
    });
    sender
}

fn spawn_stderr_reader(mut stderr: ChildStderr) -> watch::Receiver<VecDeque<u8>> {
    let (sender, receiver) = watch::channel(VecDeque::new());
    tokio::spawn(async move {
        let mut buffer = [0; STDERR_TAIL_BYTES];
        while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
            sender.send_modify(|tail| {
                tail.extend(&buffer[..length]);
                tail.drain(..tail.len().saturating_sub(STDERR_TAIL_BYTES));
            });
        }
    });
    receiver
}

//! Executes the steps of a scripted reply.

use std::path::{self, Path};
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use midwatch_acp::Message;
use midwatch_acp::PromptResponse;
use midwatch_acp::schema::{
    AGENT_METHOD_NAMES, CLIENT_METHOD_NAMES, ContentBlock, ContentChunk, Cost, Diff, Error,
    LoadSessionRequest, McpServer, PermissionOption, PermissionOptionKind, Plan, PromptRequest,
    RequestId, RequestPermissionOutcome, RequestPermissionRequest, RequestPermissionResponse,
    SessionId, SessionNotification, SessionUpdate, StopReason, ToolCall, ToolCallLocation,
    ToolCallStatus, ToolCallUpdate, ToolCallUpdateFields, ToolKind, Usage, UsageUpdate,
};
use serde_json::json;

use crate::ToolOutput;
use crate::script::{Script, Step};
use crate::stdio::{Input, StdioTransport};
use crate::tools::McpTools;

/// How often `wait_for` checks for its file.
const FILE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Why a reply stops before its last step.
enum Interruption {
    Cancelled,
    Failed(Error),
}

impl From<io::Error> for Interruption {
    fn from(error: io::Error) -> Self {
        Self::Failed(Error::into_internal_error(error))
    }
}

pub(crate) struct Interpreter {
    tools: McpTools,
    pub script: Script,
    pub transport: StdioTransport,
    pub mode: String,
    pub model: String,
    session: SessionId,
    call_count: i64,
    tokens: Option<u64>,
    total_cost_usd: f64,
}

impl Interpreter {
    pub fn new(script: Script, transport: StdioTransport) -> Self {
        let (mode, model, session) = ("stock".into(), "stock".into(), SessionId::new(""));
        let tools = McpTools::default();
        Self {
            tools,
            script,
            transport,
            mode,
            model,
            session,
            call_count: 0,
            tokens: None,
            total_cost_usd: 0.0,
        }
    }

    pub fn set_up_session(
        &mut self,
        directory: &Path,
        servers: Vec<McpServer>,
    ) -> Result<(), Error> {
        self.tools = McpTools::new(servers);
        std::env::set_current_dir(directory).map_err(Error::into_internal_error)
    }

    /// Handles `session/load`. Real agents replay the conversation; this agent has no history, and
    /// sends a notice instead.
    pub fn load_session(&mut self, request: &LoadSessionRequest) -> Result<(), Error> {
        self.session = request.session_id.clone();
        self.set_up_session(&request.cwd, request.mcp_servers.clone())?;
        self.send_text("(the scripted agent keeps no history)").map_err(Error::into_internal_error)
    }

    pub fn handle_prompt(&mut self, request: &PromptRequest) -> Result<PromptResponse, Error> {
        self.session = request.session_id.clone();
        let texts = request.prompt.iter().filter_map(|block| match block {
            ContentBlock::Text(content) => Some(content.text.as_str()),
            _ => None,
        });
        let prompt = texts.collect::<Vec<_>>().join("\n\n");
        let mut steps = self.script.take_steps(&prompt).into_iter();
        // `spend` stands for work, and a prompt that uses tokens without any output fails.
        if steps.as_slice().iter().any(|step| matches!(step, Step::Spend { .. })) {
            self.send_update(SessionUpdate::Plan(Plan::new(Vec::new())))
                .map_err(Error::into_internal_error)?;
        }
        let reason = match steps.try_for_each(|step| self.execute_step(step, &prompt)) {
            Ok(()) => StopReason::EndTurn,
            Err(Interruption::Cancelled) => StopReason::Cancelled,
            Err(Interruption::Failed(error)) => return Err(error),
        };
        let usage = self
            .tokens
            .take()
            .map(|tokens| Usage::new(tokens).input_tokens(0).output_tokens(tokens));
        Ok(PromptResponse { stop_reason: reason, usage })
    }

    fn execute_step(&mut self, step: Step, prompt: &str) -> Result<(), Interruption> {
        match step {
            Step::Say(text) => {
                let text = self.tools.expand_placeholders(&text);
                let text = text.replace("{mode}", &self.mode).replace("{model}", &self.model);
                self.send_text(&text.replace("{prompt}", prompt))?;
            }
            Step::Think(text) => {
                self.send_update(SessionUpdate::AgentThoughtChunk(ContentChunk::new(text.into())))?;
            }
            Step::Stream { chunks, text } => {
                (1..=chunks)
                    .try_for_each(|n| self.send_text(&text.replace("{n}", &n.to_string())))?;
            }
            Step::Read(path) => {
                self.run_file_tool(ToolKind::Read, &path, None, || fs::read_to_string(&path))?;
            }
            Step::Write { path, text } => {
                let text = text.replace("{prompt}", prompt);
                let diff = Diff::new(&path, &text).old_text(fs::read_to_string(&path).ok());
                self.run_file_tool(ToolKind::Edit, &path, Some(diff), || {
                    path.parent().map_or(Ok(()), fs::create_dir_all)?;
                    fs::write(&path, text).map(|()| String::new())
                })?;
            }
            Step::Run(command) => {
                let input = json!({ "command": command });
                let call = self.create_tool_call(&command, ToolKind::Execute).raw_input(input);
                self.run_tool(call, |interpreter| interpreter.run_shell_command(&command))?;
            }
            Step::Mcp { tool, with, keep } => {
                // No permission is requested, as with real agents that call Midwatch's tools.
                let call = self
                    .create_tool_call(&tool, ToolKind::Other)
                    .status(ToolCallStatus::InProgress);
                self.send_update(SessionUpdate::ToolCall(call.clone()))?;
                let output = self.run_in_thread(self.tools.prepare_call(tool, with.into()))?;
                if let (Some(name), Ok(reply)) = (keep, &output) {
                    self.tools.save_output(name, reply);
                }
                self.end_tool_call(call, output)?;
            }
            Step::Sleep(period) => self.sleep(period.as_duration())?,
            Step::WaitFor(path) => {
                while !path.exists() {
                    self.sleep(FILE_POLL_INTERVAL)?;
                }
            }
            Step::Spend { tokens, usd } => {
                self.tokens = Some(self.tokens.unwrap_or_default().saturating_add(tokens));
                self.total_cost_usd += usd;
                let update =
                    UsageUpdate::new(tokens, tokens).cost(Cost::new(self.total_cost_usd, "USD"));
                self.send_update(SessionUpdate::UsageUpdate(update))?;
            }
            Step::Fail(message) => {
                return Err(Interruption::Failed(Error::new(
                    Error::internal_error().code.into(),
                    message,
                )));
            }
            Step::Print(line) => self.transport.send(format!("{line}\n").as_bytes())?,
            Step::Exit(code) => {
                self.transport.flush()?;
                process::exit(code);
            }
            Step::Hang(period) => {
                self.transport.flush()?;
                thread::sleep(period.as_duration());
            }
        }
        Ok(())
    }

    fn send_text(&mut self, text: &str) -> io::Result<()> {
        self.send_update(SessionUpdate::AgentMessageChunk(ContentChunk::new(text.into())))
    }

    fn send_update(&mut self, update: SessionUpdate) -> io::Result<()> {
        let params = SessionNotification::new(self.session.clone(), update);
        self.transport
            .send(&midwatch_acp::encode_notification(CLIENT_METHOD_NAMES.session_update, &params))
    }

    fn create_tool_call(&mut self, title: &str, kind: ToolKind) -> ToolCall {
        self.call_count += 1;
        ToolCall::new(format!("call-{}", self.call_count), title).kind(kind)
    }

    fn run_file_tool(
        &mut self,
        kind: ToolKind,
        path: &Path,
        diff: Option<Diff>,
        operation: impl FnOnce() -> io::Result<String>,
    ) -> Result<(), Interruption> {
        let locations = vec![ToolCallLocation::new(path::absolute(path)?)];
        let call = self.create_tool_call(&path.to_string_lossy(), kind).locations(locations);
        let call = call.content(diff.into_iter().map(Into::into).collect());
        self.run_tool(call, |_| Ok(operation().map_err(|error| error.to_string())))
    }

    /// Reports `call`, requests permission, and runs `operation` only if it is granted.
    fn run_tool(
        &mut self,
        call: ToolCall,
        operation: impl FnOnce(&mut Self) -> Result<ToolOutput, Interruption>,
    ) -> Result<(), Interruption> {
        self.send_update(SessionUpdate::ToolCall(call.clone()))?;
        let output = if self.request_permission(call.clone())? {
            operation(self)?
        } else {
            Err("not allowed".into())
        };
        self.end_tool_call(call, output)
    }

    fn end_tool_call(&mut self, call: ToolCall, output: ToolOutput) -> Result<(), Interruption> {
        let (status, text) = match output {
            Ok(text) => (ToolCallStatus::Completed, text),
            Err(text) => (ToolCallStatus::Failed, text),
        };
        let fields = ToolCallUpdateFields::new().status(status).content(vec![text.into()]);
        let update = ToolCallUpdate::new(call.tool_call_id, fields);
        Ok(self.send_update(SessionUpdate::ToolCallUpdate(update))?)
    }

    fn request_permission(&mut self, call: ToolCall) -> Result<bool, Interruption> {
        let options = vec![
            PermissionOption::new("no", "Deny", PermissionOptionKind::RejectOnce),
            PermissionOption::new("yes", "Allow", PermissionOptionKind::AllowOnce),
        ];
        let params = RequestPermissionRequest::new(self.session.clone(), call.into(), options);
        let (request_id, method) =
            (RequestId::Number(self.call_count), CLIENT_METHOD_NAMES.session_request_permission);
        self.transport.send(&midwatch_acp::encode_request(request_id.clone(), method, &params))?;
        let reply = loop {
            if let Input::Message(Message::Response { id, result }) = self.wait_for_input(None)?
                && id == request_id
            {
                break result.map_err(Interruption::Failed)?;
            }
        };
        match reply.decode::<RequestPermissionResponse>().map_err(io::Error::from)?.outcome {
            RequestPermissionOutcome::Selected(choice) => Ok(&*choice.option_id.0 == "yes"),
            _ => Err(Interruption::Cancelled),
        }
    }

    fn run_shell_command(&mut self, command: &str) -> Result<ToolOutput, Interruption> {
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(command).stdin(Stdio::null());
        self.run_in_thread(move || {
            let output = shell.output()?;
            let text = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
            Ok(if output.status.success() { Ok(text) } else { Err(text) })
        })
    }

    /// Runs `tool` on another thread, and waits for its output or a cancellation.
    fn run_in_thread(
        &mut self,
        tool: impl FnOnce() -> io::Result<ToolOutput> + Send + 'static,
    ) -> Result<ToolOutput, Interruption> {
        let (sender, call) = (self.transport.sender.clone(), self.call_count);
        thread::spawn(move || drop(sender.send(Input::ToolEnded { call, output: tool() })));
        loop {
            match self.wait_for_input(None)? {
                Input::ToolEnded { call: ended_call, output } if ended_call == call => {
                    return Ok(output?);
                }
                _ => {}
            }
        }
    }

    fn sleep(&mut self, duration: Duration) -> Result<(), Interruption> {
        let start = Instant::now();
        while let Some(remaining) = duration.checked_sub(start.elapsed()) {
            self.wait_for_input(Some(remaining))?;
        }
        Ok(())
    }

    /// Waits up to `timeout` for the next input. Fails if the input cancels the prompt.
    fn wait_for_input(&mut self, timeout: Option<Duration>) -> Result<Input, Interruption> {
        match self.transport.recv(timeout)? {
            Input::Message(Message::Notification { method, .. })
                if method == AGENT_METHOD_NAMES.session_cancel =>
            {
                Err(Interruption::Cancelled)
            }
            Input::Message(Message::Request { id, .. }) => {
                let busy = Error::invalid_request().data("a prompt is in progress");
                self.transport.send(&midwatch_acp::encode_response::<()>(id, Err(busy)))?;
                Ok(Input::TimedOut)
            }
            Input::Closed => process::exit(0),
            input => Ok(input),
        }
    }
}

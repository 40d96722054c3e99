//! The input and output types of a script, independent of the agent's API.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;

/// One request from an agent.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    /// The name of the model that the agent asked for.
    pub model: String,
    /// The messages in the user's role, oldest first. Agents put context of their own into them
    /// and between them, so search for a marker rather than compare or count.
    pub user_messages: Vec<String>,
    /// The results of the tool calls made since the newest user message.
    pub tool_results: Vec<String>,
    /// Every message and tool result so far, from both sides, without the calls' arguments.
    pub text: String,
    /// The names of the tools that the agent offers to the model.
    pub tools: Vec<String>,
}

impl Conversation {
    /// The newest user message.
    pub fn prompt(&self) -> &str {
        self.user_messages.last().map_or("", String::as_str)
    }

    /// The offered tool whose name ends in `suffix`. Each agent prefixes MCP tools in its own way.
    pub fn find_tool(&self, suffix: &str) -> Option<&str> {
        self.tools.iter().map(String::as_str).find(|name| name.ends_with(suffix))
    }

    /// Returns a call of the Midwatch tool `tool`, or a text reply that reports it as unavailable.
    pub fn call_tool(&self, tool: &str, arguments: Value) -> Reply {
        let offered =
            self.tools.iter().find(|name| name.contains("midwatch") && name.ends_with(tool));
        match offered {
            Some(tool) => Reply::Call { tool: tool.clone(), arguments },
            None => Reply::Say(format!("`{tool}` is not among {:?}", self.tools)),
        }
    }

    /// Returns the first JSON object in the tool result at `index`, ignoring text that the agent
    /// adds.
    pub fn parse_json_result(&self, index: usize) -> Value {
        let result = self.tool_results.get(index).map_or("", String::as_str);
        let object = &result[result.find('{').unwrap_or_default()..];
        let mut values = serde_json::Deserializer::from_str(object).into_iter();
        values.next().and_then(Result::ok).unwrap_or_default()
    }

    pub(crate) fn push_user(&mut self, text: String) {
        // Some APIs carry tool results in a user message with no text, which is no new prompt.
        if !text.is_empty() {
            self.push_text(&text);
            self.user_messages.push(text);
            self.tool_results.clear();
        }
    }

    pub(crate) fn push_tool_result(&mut self, text: String) {
        self.push_text(&text);
        self.tool_results.push(text);
    }

    pub(crate) fn push_text(&mut self, text: &str) {
        self.text.push_str(text);
        self.text.push('\n');
    }
}

/// The model's response to a [`Conversation`].
#[derive(Clone, Debug)]
pub enum Reply {
    /// Sends this text and ends the turn.
    Say(String),
    /// Sends this text and keeps the stream open until the agent disconnects.
    Stall(String),
    /// Creates a file with the agent's own tool. Codex ends every line with a newline.
    Write {
        /// The path of the file to create.
        path: PathBuf,
        /// The text to write.
        content: String,
    },
    /// Runs a command with the agent's shell tool. Codex runs it in its sandbox, without a
    /// permission request.
    Run(String),
    /// Like [`Reply::Run`], but Codex requests permission to run the command outside its sandbox.
    RunEscalated(String),
    /// Calls one of [`Conversation::tools`].
    Call {
        /// The tool's name, as the agent lists it.
        tool: String,
        /// The tool's arguments, as a JSON object.
        arguments: Value,
    },
    /// Answers with this HTTP status. OpenCode retries a 429 or a 500 for about a minute.
    Fail {
        /// The HTTP status code.
        status: u16,
    },
    /// Answers with the status and the body that the agent's provider has for this error.
    Reject(ProviderError),
    /// Ends an empty response as the provider's safety filter does.
    SafetyBlock,
    /// Returns the provider's error for an exhausted subscription. Claude and Codex report the
    /// reset time, Gemini has none, and OpenCode waits without output and retries.
    UsageLimit {
        /// The time until the limit resets.
        resets_in: Duration,
    },
}

/// An error that each model API reports in its own way.
#[derive(Clone, Copy, Debug)]
pub enum ProviderError {
    /// The service has no capacity.
    Overloaded,
    /// The account cannot pay for the request.
    CreditSpent,
    /// The key or the token is not valid.
    LoginRejected,
    /// The request exceeds the model's context.
    ContextFull,
}

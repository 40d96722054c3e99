//! Classifies the agent's response to a prompt.

mod failure;
mod retry_time;
#[cfg(test)]
mod tests;

use midwatch_acp::PromptResponse;
use midwatch_acp::schema::{self, StopReason};
use midwatch_api::session::{Tokens, Usage};
use midwatch_api::{Code, Error};
use regex_lite::Regex;

pub(crate) use self::failure::{AgentFailure, format_rpc_error};
pub(crate) use self::retry_time::RetryInput;

/// How much of the agent's last message is kept. A longer message is not an error message.
const MAX_MESSAGE_BYTES: usize = 4096;

/// Information that the agent sent during a prompt, in addition to its response.
#[derive(Debug, Default, Clone)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub(crate) struct PromptHints {
    /// Whether a permission request was denied and the agent has streamed no message text since.
    pub was_denied: bool,
    /// The id of the message being streamed, if the agent sends message ids.
    pub message_id: Option<schema::MessageId>,
    /// Whether the agent has called a tool or sent a plan.
    pub has_acted: bool,
    /// The output of the last tool call that ended.
    pub last_tool_output: String,
    /// The start of the message that is being streamed. Empty after a tool call.
    last_message: String,
    /// Whether the agent has flagged a model error, which `last_message` then describes.
    has_model_error: bool,
    /// Whether the agent has announced a retry of the model's response, and sent nothing since.
    is_retrying: bool,
    has_replied: bool,
}

impl PromptHints {
    /// Records a chunk of the agent's reply, which belongs to the message `message_id`.
    pub fn record_text(&mut self, text: &str, message_id: Option<schema::MessageId>) {
        if self.message_id != message_id {
            self.last_message.clear();
        }
        let capacity = MAX_MESSAGE_BYTES.saturating_sub(self.last_message.len());
        self.last_message.push_str(&text[..text.ceil_char_boundary(capacity)]);
        self.has_replied |= !text.trim().is_empty();
        (self.message_id, self.was_denied, self.is_retrying) = (message_id, false, false);
    }

    pub fn record_tool_call(&mut self) {
        self.last_message.clear();
        (self.message_id, self.has_acted, self.is_retrying) = (None, true, false);
    }

    /// Records that Codex has flagged a model error. It streams the error's text next.
    pub fn record_model_error(&mut self) {
        if !std::mem::replace(&mut self.has_model_error, true) {
            self.last_message.clear();
        }
    }

    /// Records that Gemini has discarded the model's response, and requests it again.
    pub fn record_retry(&mut self) {
        self.is_retrying = true;
    }

    /// Returns the last message if it is an error message, and the agent is not quoting it from
    /// `prompt` or from a tool's output.
    fn find_error_reply(&self, prompt: &str) -> Option<&str> {
        let message = self.last_message.trim();
        let is_error = self.last_message.len() < MAX_MESSAGE_BYTES
            && failure::is_error_message(message)
            && !prompt.contains(message)
            && !self.last_tool_output.contains(message);
        is_error.then_some(message)
    }
}

/// The prompt that a response belongs to.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SentPrompt<'a> {
    pub text: &'a str,
    pub is_unattended: bool,
    /// Whether an empty reply is a valid answer.
    pub allows_empty_reply: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum PromptOutcome {
    Finished,
    /// The agent stopped early, but may have completed the work.
    StoppedEarly(Error),
    Failed(AgentFailure),
}

impl PromptOutcome {
    pub fn from_response(
        prompt: SentPrompt<'_>,
        result: &Result<PromptResponse, schema::Error>,
        hints: &PromptHints,
    ) -> Self {
        let last_message = hints.last_message.trim();
        let response = match result {
            Err(error) if hints.has_model_error && !last_message.is_empty() => {
                return Self::Failed(AgentFailure::from_described_rpc_error(error, last_message));
            }
            Err(error) => return Self::Failed(AgentFailure::from_rpc_error(error)),
            Ok(response) => response,
        };
        if hints.has_model_error {
            return Self::Failed(AgentFailure::from_text(last_message));
        }
        match hints.find_error_reply(prompt.text).map(AgentFailure::from_text) {
            // The error is inferred from a reply, so a user who is present decides whether to wait.
            Some(mut failure) if failure.code.is_provider_failure() && !prompt.is_unattended => {
                failure.code = Code::AgentError;
                Self::Failed(failure)
            }
            Some(failure) => Self::Failed(failure),
            None => Self::from_stop_reason(prompt, response, hints),
        }
    }

    fn from_stop_reason(
        prompt: SentPrompt<'_>,
        response: &PromptResponse,
        hints: &PromptHints,
    ) -> Self {
        let fail = |code, message| Self::Failed(AgentFailure::new(code, message));
        let stop_early =
            |message: &str| Self::StoppedEarly(Code::AgentGaveUp.with_message(message));
        let has_acted = hints.has_acted || hints.was_denied;
        // Token counts show that a model was asked. Another program may work without any output.
        let is_empty = response.usage.is_some()
            && !has_acted
            && !hints.has_replied
            && !prompt.allows_empty_reply;
        match response.stop_reason {
            // Gemini reports a blocked response as a normal end of turn.
            StopReason::EndTurn if is_empty || hints.is_retrying => {
                fail(Code::AgentRefused, "its reply is empty, as after a block by a safety filter")
            }
            StopReason::EndTurn => Self::Finished,
            // Codex treats a denied permission as a cancellation.
            StopReason::Cancelled if hints.was_denied => {
                stop_early("the agent stopped after a permission request was denied")
            }
            StopReason::Refusal if !has_acted => fail(Code::AgentRefused, "it refused the prompt"),
            StopReason::Refusal => {
                Self::StoppedEarly(Code::AgentRefused.with_message("the model refused to continue"))
            }
            // Gemini stops like this instead of sending a request that would overflow the context.
            StopReason::MaxTokens if hints.last_message.is_empty() => {
                fail(Code::ContextFull, "the agent has no tokens left for a reply")
            }
            StopReason::MaxTokens | StopReason::MaxTurnRequests => {
                stop_early("the agent reached its own limit on tokens or steps")
            }
            _ => stop_early("the agent aborted the turn"),
        }
    }
}

pub(crate) fn extract_usage(response: &PromptResponse) -> Option<Usage> {
    let usage = response.usage.as_ref()?;
    let tokens = Tokens {
        input: usage.input_tokens.unwrap_or_default(),
        output: usage.output_tokens.unwrap_or_default(),
        total: usage.total_tokens,
    };
    Some(Usage { tokens: Some(tokens), cost: None })
}

/// Compiles the case-insensitive pattern `source`.
fn compile_regex(source: &str) -> Regex {
    Regex::new(&format!("(?i){source}")).expect("the pattern is valid")
}

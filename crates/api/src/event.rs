//! The events of a session's log. They use no ACP type, so that the log is independent of the ACP
//! version.

use std::collections::BTreeMap;

use jiff::Timestamp;
use midwatch_process::ProcessId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::permission::{Action, PermissionRequest, Verdict};
use crate::quota::Quota;
use crate::schema::DateTime;
use crate::session::{ProviderBackoff, SessionSpec, TurnResult, TurnRules, Usage};
use crate::text::{describe_exit, truncate_first_line};
use crate::{IdempotencyKey, ItemId, Seq, TurnNumber};

/// The version of the log format, which is stored in the first event.
pub const FORMAT_VERSION: u32 = 1;

/// A line of any run's log, of which only the sequence number is decoded.
#[derive(Debug, Deserialize)]
pub struct RecordHeader {
    /// The event's sequence number in its log, starting at 1.
    pub seq: Seq,
}

/// One line of a session's log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    /// The event's sequence number in its log, starting at 1.
    pub seq: Seq,
    /// When the event was recorded.
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
    #[serde(flatten)]
    pub event: Event,
}

/// An event of a session's log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub enum Event {
    /// The first event of every log, with the format version and the session's settings.
    #[serde(rename = "session.opened")]
    SessionOpened { format: u32, spec: Box<SessionSpec> },
    /// The session parks as soon as it has no open turn.
    #[serde(rename = "session.parking")]
    SessionParking,
    /// The worker and all its descendant processes have exited.
    #[serde(rename = "session.parked")]
    SessionParked,
    /// A stop was requested.
    #[serde(rename = "session.stopping")]
    SessionStopping,
    /// The session is stopped, and all its processes have exited.
    #[serde(rename = "session.stopped")]
    SessionStopped,
    /// The process `holder` took over the session, which suspends its turns.
    #[serde(rename = "takeover.started")]
    TakeoverStarted {
        #[serde(rename = "holder")]
        owner: ProcessId,
    },
    /// The takeover ended, so queued turns can run.
    #[serde(rename = "takeover.ended")]
    TakeoverEnded,

    /// The agent has opened the conversation and selected the required mode.
    #[serde(rename = "agent.ready")]
    AgentReady { conversation: Conversation, reloaded: bool },
    /// The conversation cannot continue. A new one starts with a summary of it.
    #[serde(rename = "conversation.lost")]
    ConversationLost {
        #[serde(default)]
        cause: LossCause,
    },

    /// A prompt was queued as a new turn.
    #[serde(rename = "turn.queued")]
    TurnQueued { turn: TurnNumber, key: IdempotencyKey, prompt: String, rules: TurnRules },
    /// The worker started the turn.
    #[serde(rename = "turn.started")]
    TurnStarted { turn: TurnNumber },
    /// The turn waits for a provider backoff to end. `hit` is the provider's error message if this
    /// turn caused the backoff, and `null` if another turn did.
    #[serde(rename = "turn.held")]
    TurnBackedOff {
        #[serde(flatten)]
        backoff: ProviderBackoff,
        #[serde(rename = "hit")]
        provider_error: Option<String>,
    },
    /// The provider backoff ended, and the turn continues.
    #[serde(rename = "turn.resumed")]
    TurnResumed,
    /// Cancellation of the running turn was requested.
    #[serde(rename = "turn.cancelling")]
    TurnCancelling,
    /// The turn ended with this result.
    #[serde(rename = "turn.ended")]
    TurnEnded {
        turn: TurnNumber,
        #[serde(flatten)]
        result: Box<TurnResult>,
    },
    /// A prompt is sent to the agent: `text`, or the turn's own prompt if `text` is `null`.
    #[serde(rename = "prompt")]
    Prompt { attempt: u32, text: Option<String> },

    /// A chunk of the agent's reply.
    #[serde(rename = "text")]
    Text { text: String },
    /// A chunk of the agent's reasoning.
    #[serde(rename = "thought")]
    Thought { text: String },
    /// The agent started the tool call with the id `call`.
    #[serde(rename = "tool.started")]
    ToolStarted { call: String, action: Action },
    /// The tool call with the id `call` ended.
    #[serde(rename = "tool.ended")]
    ToolEnded { call: String, action: Action, ok: bool, output: String },
    /// Usage that the agent reported, which is added to the totals. Token counts come with the
    /// response that ends a prompt, and a cost may come at any time.
    #[serde(rename = "usage")]
    Usage(Usage),
    /// The agent reported the quota of its account.
    #[serde(rename = "quota")]
    Quota(Quota),
    /// A problem that did not end the turn.
    #[serde(rename = "warning")]
    Warning { message: String },

    /// The permission policy decided a request by the named `rule`.
    #[serde(rename = "permission.decided")]
    PermissionDecided { action: Action, verdict: Verdict, rule: String },
    /// An action waits for the user's approval.
    #[serde(rename = "permission.requested")]
    PermissionRequested(PermissionRequest),
    /// The user answered a request or, if `verdict` is `null`, the request was closed unanswered.
    #[serde(rename = "permission.answered")]
    PermissionAnswered { id: ItemId, verdict: Option<Verdict> },
    /// The request timed out and is denied, as are later requests of unattended turns.
    #[serde(rename = "permission.expired")]
    PermissionExpired { id: ItemId },

    /// The check started. `command` is `null` if the turn only protects files.
    #[serde(rename = "check.started")]
    CheckStarted { command: Option<String> },
    /// The check ended with this result.
    #[serde(rename = "check.ended")]
    CheckEnded(Check),
    /// The digests of the protected files at the start of a turn. The next turn uses them if this
    /// turn's worker crashes.
    #[serde(rename = "protect.began")]
    ProtectStarted(Baseline),
    /// The protected files that a turn left changed. The next turn must not use their new content
    /// as its baseline.
    #[serde(rename = "protect.breached")]
    ProtectViolated { files: Violations },

    /// A placeholder for an event that was lost through log corruption.
    #[serde(rename = "lost")]
    Lost,
    /// An event from a newer version.
    #[serde(other)]
    Unknown,
}

impl Event {
    /// Whether a snapshot may differ after this event. Such an event is synced to disk before it is
    /// published.
    pub fn is_lifecycle(&self) -> bool {
        !matches!(
            self,
            Self::Text { .. }
                | Self::Thought { .. }
                | Self::ToolStarted { .. }
                | Self::ToolEnded { .. }
                | Self::Usage(Usage { cost: None, .. })
                | Self::Warning { .. }
                | Self::PermissionDecided { .. }
                | Self::Lost
        )
    }
}

/// Returns all text that the agent produced in `turn`. `records` must begin before the turn's
/// start.
pub fn collect_reply(
    turn: TurnNumber,
    records: impl Iterator<Item = crate::Result<Record>>,
) -> crate::Result<String> {
    let (mut reply, mut has_started) = (String::new(), false);
    for record in records {
        let event = record?.event;
        let is_break = matches!(
            event,
            Event::ToolEnded { .. } | Event::CheckEnded(_) | Event::TurnEnded { .. }
        );
        if is_break && !reply.is_empty() && !reply.ends_with('\n') {
            reply.push('\n');
        }
        match event {
            Event::TurnStarted { turn: started } => has_started = started == turn,
            Event::Text { text } if has_started => reply.push_str(&text),
            Event::TurnEnded { turn: ended, .. } if ended == turn => break,
            _ => {}
        }
    }
    Ok(reply)
}

/// Returns the agent's final message in the last turn of `records`, without the text before its
/// last tool call or prompt.
pub fn extract_final_message(
    records: impl Iterator<Item = crate::Result<Record>>,
) -> crate::Result<String> {
    let (mut message, mut starts_new_message) = (String::new(), false);
    for record in records {
        match record?.event {
            Event::Text { text } if std::mem::take(&mut starts_new_message) => message = text,
            Event::Text { text } => message.push_str(&text),
            Event::ToolStarted { .. } | Event::Prompt { .. } => starts_new_message = true,
            Event::TurnStarted { .. } => message.clear(),
            _ => {}
        }
    }
    Ok(message)
}

/// The agent's own conversation for a session.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Conversation {
    /// The id that the agent assigned.
    pub id: String,
    /// Whether a new agent process can resume the conversation.
    pub reloadable: bool,
}

/// Why a conversation cannot continue.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LossCause {
    /// The container in which the agent had stored it was removed.
    #[default]
    ContainerRemoved,
    /// It has filled the model's context.
    ContextFull,
}

/// One execution of a turn's check.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    /// Whether the command, if any, succeeded and no protected file changed.
    pub passed: bool,
    /// The check command, or `null` if the turn only protects files.
    pub command: Option<String>,
    /// The exit code, or `null` if the command timed out or was not run.
    pub exit_code: Option<i32>,
    /// The tail of the command's standard output and standard error.
    pub output: String,
    /// The git tree of the files that the check ran on.
    pub tree: Option<crate::TreeId>,
    /// The protected files that had changed.
    #[serde(rename = "breached")]
    pub violated_paths: Vec<String>,
    /// The reasons why a pass may not show that the work is done.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<crate::evidence::Finding>,
}

impl Check {
    /// Returns a short description of the check's result.
    pub fn describe_result(&self) -> String {
        let files = truncate_first_line(&self.violated_paths.join(", "), 500);
        match (&self.command, self.exit_code) {
            _ if !self.violated_paths.is_empty() => {
                format!("protected files have changed: {files}")
            }
            (None, _) => "the protected files are unchanged".to_owned(),
            (Some(command), Some(0)) => format!("`{command}` passed"),
            (Some(command), code) => format!("`{command}` {}", describe_exit(code)),
        }
    }
}

/// The expected state of the protected files.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Baseline {
    /// The globs that select the protected files.
    pub globs: Vec<String>,
    /// The digest that each file must have, or `null` if the file must not exist.
    pub files: BTreeMap<String, Option<String>>,
}

/// Protected files that changed, by path.
pub type Violations = BTreeMap<String, Violation>;

/// The digests of a protected file before and after a change. `null` means that the file does not
/// exist.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Violation {
    /// The digest before the change.
    pub expected: Option<String>,
    /// The digest after the change.
    pub found: Option<String>,
}

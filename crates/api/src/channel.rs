//! Channels, on which the sessions that work on one run exchange messages. A message never changes
//! the run's state.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ops::operations;
use crate::schema::DateTime;
use crate::string_enum::string_enum;
use crate::task::TaskRunId;
use crate::{Code, Error, HumanDuration, IdempotencyKey, SessionId, TaskId};

operations! {
    "channel.list": ListChannels => Vec<Channel>, Granted;
    "channel.send": SendMessage => ChannelMessage, Granted;
    "channel.receive": Receive => Vec<ChannelMessage>, Granted;
}

/// The id of a run's channel: `#` followed by the run's id. The `#` is optional.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct ChannelId(pub TaskRunId);

impl fmt::Display for ChannelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}", self.0)
    }
}

impl FromStr for ChannelId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let run = text.strip_prefix('#').unwrap_or(text).parse();
        run.map(Self)
            .map_err(|_| Code::UnknownId.with_message(format!("`{text}` is not a channel")))
    }
}

impl TryFrom<String> for ChannelId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<ChannelId> for String {
    fn from(id: ChannelId) -> Self {
        id.to_string()
    }
}

string_enum! {
    /// The purpose of a channel message.
    pub enum MessageKind {
        Status,
        Request,
        Blocker,
        Handoff,
        Result,
        ReviewRequest,
    }
}

/// A message on a run's channel.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ChannelMessage {
    /// The channel's id.
    pub channel: ChannelId,
    /// The task of the channel's run.
    pub task: TaskId,
    /// The run's id.
    pub run: TaskRunId,
    /// The workflow that the run belongs to, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workflow: Option<String>,
    /// The purpose of the message.
    pub kind: MessageKind,
    /// The correlation id, which a message shares with its replies.
    pub correlation: String,
    /// The sender, or `null` if the user sent the message.
    pub from: Option<SessionId>,
    /// The recipient, or `null` for all members of the channel.
    pub to: Option<SessionId>,
    /// The body of the message.
    pub text: String,
    /// When the message was sent.
    #[schemars(with = "DateTime")]
    pub sent_at: Timestamp,
}

/// Lists the channels that you may use: those of your own runs, and of your child tasks' runs.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListChannels {}

/// A run's channel and its members.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Channel {
    /// The channel's id.
    pub channel: ChannelId,
    /// The title of the run's task.
    pub title: String,
    /// The sessions that may use the channel.
    pub members: Vec<SessionId>,
}

/// Sends a message to the other members of a run's channel, and wakes idle recipients. It does not
/// change the run: a `result` does not complete it, and a `handoff` does not transfer the lease.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SendMessage {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
    /// The channel. Required only if you are a member of several.
    pub channel: Option<ChannelId>,
    /// The purpose of the message.
    pub kind: MessageKind,
    /// The body of the message.
    pub text: String,
    /// The correlation id of the message that this one replies to. By default, a new id.
    pub correlation: Option<String>,
    /// The recipient, a member of the channel. By default, all members.
    pub to: Option<SessionId>,
}

/// Returns your undelivered messages, oldest first.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Receive {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
    /// The channel to read. By default, all your channels.
    pub channel: Option<ChannelId>,
    /// How long to wait if there is no message: 0s by default, and at most 50s.
    pub wait: Option<HumanDuration>,
}

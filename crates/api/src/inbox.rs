//! Inbox items: the requests and notices that need the user's attention.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::heartbeat::Proposal;
use crate::permission::Action;
use crate::schema::DateTime;
use crate::session::ProviderBackoff;
use crate::string_enum::string_enum;
use crate::workflow::WorkflowRunId;
use crate::{ItemId, Sequence, SessionId, clock};

/// An inbox item.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Item {
    /// The id of the inbox item.
    pub id: ItemId,
    #[serde(flatten)]
    pub subject: Subject,
    /// A human-readable description of the item.
    pub summary: String,
    /// The session that the item is about, if any.
    pub session: Option<SessionId>,
    /// When the item was added.
    #[schemars(with = "DateTime")]
    pub added_at: Timestamp,
}

/// The kind of an inbox item, with the data of that kind.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Subject {
    /// A turn waits until `action` is allowed or denied.
    Permission { action: Action },
    /// A provider is in backoff. Its work resumes automatically, or earlier with the answer
    /// `retry`.
    #[serde(rename = "hold")]
    #[strum(serialize = "hold")]
    ProviderBackoff {
        provider: String,
        #[serde(flatten)]
        backoff: ProviderBackoff,
    },
    /// A task is blocked, needs attention or has failed.
    Task {
        task: crate::TaskId,
        #[serde(rename = "need")]
        required_action: crate::task::RequiredAction,
    },
    /// A workflow run waits for an answer: one of `options`, or free text if `options` is empty.
    Question { run: WorkflowRunId, step: Sequence, options: Vec<String> },
    /// A workflow run cannot continue without the user.
    Stopped { run: WorkflowRunId },
    /// An agent proposes a change to a wake policy.
    PolicyChange { proposal: Box<Proposal> },
    /// An error report, or the reply of a woken agent.
    Notice,
}

impl Item {
    /// Creates an item with a random id and the current time.
    pub fn new(subject: Subject, summary: String, session: Option<SessionId>) -> Self {
        Self { id: ItemId::random(), subject, summary, session, added_at: clock::now() }
    }
}

string_enum! {
    /// An answer to any inbox item other than a workflow's question.
    #[derive(strum::IntoStaticStr)]
    pub enum Choice {
        Allow,
        Deny,
        Accept,
        Retry,
        Cancel,
        Start,
        Dismiss,
    }
}

impl Subject {
    /// Returns the valid answers to the item. An empty list means that any text is valid.
    pub fn list_answers(&self) -> Vec<&str> {
        let fixed: &[_] = match self {
            Self::Question { options, .. } => return options.iter().map(String::as_str).collect(),
            Self::Stopped { .. } => &[Choice::Retry, Choice::Cancel],
            Self::Permission { .. } | Self::PolicyChange { .. } => &[Choice::Allow, Choice::Deny],
            Self::ProviderBackoff { .. } => &[Choice::Retry],
            Self::Task { required_action: need, .. } => need.list_choices(),
            Self::Notice => &[Choice::Dismiss],
        };
        fixed.iter().map(Into::into).collect()
    }
}

impl Item {
    /// Returns the command line that answers the item.
    pub fn format_answer_command(&self) -> String {
        let answers =
            Some(self.subject.list_answers().join("|")).filter(|joined| !joined.is_empty());
        format!("midwatch answer {} {}", self.id, answers.as_deref().unwrap_or("TEXT"))
    }
}

/// Returns the element of `answers` that matches `input`, exactly or else ignoring case. If
/// `answers` is empty, returns the trimmed `input`.
pub fn match_answer(answers: &[impl AsRef<str>], input: &str) -> Option<String> {
    let (mut candidates, input) = (answers.iter().map(AsRef::as_ref), input.trim());
    let exact = candidates.clone().find(|answer| *answer == input);
    let find_ignoring_case =
        || candidates.find(|answer| answer.trim().to_lowercase() == input.to_lowercase());
    exact.or_else(find_ignoring_case).or(answers.is_empty().then_some(input)).map(str::to_owned)
}

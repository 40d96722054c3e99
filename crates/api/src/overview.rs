//! The dashboard's operations: the overview of all runs, change notifications and Markdown parsing.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::event::Record;
use crate::inbox::Item;
use crate::schema::DateTime;
use crate::session::CheckStatus;
use crate::status::Progress;
use crate::{RunId, Seq, SessionId};

crate::ops::operations! {
    "overview": GetOverview => Overview, Operator;
    "changes": WatchChanges => ChangeNotification, Operator;
    "session.events": ReadEvents => Vec<Record>, Anyone;
    "session.watch": WatchSession => Record, Operator;
    "dashboard.link": GetLink => Link, Operator;
    "dashboard.markdown": ParseMarkdown => Vec<Vec<Node>>, Operator;
}

/// Returns the open inbox items, the active runs and the most recently finished runs.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetOverview {
    /// The maximum length of each list, up to 1,000.
    pub limit: u32,
}

/// The open inbox items, the active runs and the most recently finished runs.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Overview {
    /// The open inbox items, oldest first.
    pub inbox: Vec<OpenItem>,
    /// The total number of open inbox items.
    pub inbox_count: usize,
    /// The active runs, newest first.
    pub running: Vec<RunSummary>,
    /// The finished runs, newest first.
    pub finished: Vec<RunSummary>,
}

/// An open inbox item, with its valid answers.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct OpenItem {
    #[serde(flatten)]
    pub item: Item,
    /// The valid answers. If the list is empty, any text is valid.
    pub answers: Vec<String>,
}

/// A one-line summary of a run of any kind.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RunSummary {
    /// The run's id.
    pub id: RunId,
    /// A one-line description of the run.
    pub title: String,
    /// The agent's name.
    pub agent: Option<String>,
    #[serde(flatten)]
    pub progress: Progress,
    /// The result of the last check.
    #[serde(rename = "proof")]
    pub check_status: CheckStatus,
    /// The check that passed, the reason for the failure, or what the run waits for.
    pub detail: Option<String>,
    /// When the run ended or, while it is active, when it started.
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
}

/// Streams one line immediately, and another whenever stored data has changed, so that a client can
/// reload.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct WatchChanges {}

/// A notification that stored data has changed.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ChangeNotification {
    /// Increases with each change, until the daemon restarts.
    pub version: u64,
}

/// Returns one page of a session's events, oldest first. By default, the last page.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReadEvents {
    /// The session's id.
    pub session: SessionId,
    /// Return only events whose sequence number is less than this.
    pub before: Option<Seq>,
    /// The maximum length of the page, up to 1,000.
    pub limit: u32,
}

/// Streams a session's events for a live viewer. While the stream is open, the agent's text is
/// logged in smaller chunks to reduce latency.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct WatchSession {
    /// The session's id.
    pub session: SessionId,
    /// Return only events whose sequence number is greater than this.
    #[serde(default)]
    pub after: Seq,
}

/// Creates a single-use link to the dashboard, valid for ten minutes. Opens a port on loopback if
/// the daemon has none.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct GetLink {}

/// A single-use link to the dashboard.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Link {
    /// The URL, which includes the single-use token.
    pub url: String,
}

/// Parses each text as Markdown, into nodes that are safe to render.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ParseMarkdown {
    /// The Markdown documents to parse.
    pub texts: Vec<String>,
}

/// Text, or an HTML element of a kind that can neither run nor load anything.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "MarkdownNode")]
pub enum Node {
    /// Plain text.
    Text(String),
    /// An element with its content.
    Element {
        tag: String,
        /// An http or https URL.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        href: Option<String>,
        /// The first number of a list.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        start: Option<u64>,
        children: Vec<Node>,
    },
}

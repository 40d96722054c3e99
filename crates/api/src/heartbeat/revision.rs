//! The history of a `HEARTBEAT.md`.

use std::path::PathBuf;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Digest;
use crate::schema::DateTime;
use crate::string_enum::string_enum;
use crate::{ItemId, RevisionId, SnapshotId};

/// The state of a policy file after one change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Revision {
    /// The revision's id.
    pub id: RevisionId,
    /// The type of the change.
    pub operation: RevisionKind,
    /// When the change was made.
    #[schemars(with = "DateTime")]
    pub at: Timestamp,
    /// The agent's name.
    pub agent: String,
    /// The path of the policy file.
    pub source_path: PathBuf,
    /// The policy snapshot after the change.
    pub snapshot_id: SnapshotId,
    /// The digest before the change, or `null` if there was no file.
    pub previous_digest: Option<Digest>,
    /// The new digest. It is `null`, as is `body`, if the change removed the file.
    pub digest: Option<Digest>,
    /// The digest of the heartbeat settings.
    pub config_digest: Digest,
    /// The content after the change.
    pub body: Option<String>,
    /// The author of the change.
    pub actor: Actor,
}

string_enum! {
    /// The operation that created a revision.
    pub enum RevisionKind {
        Write,
        Delete,
        Rollback,
    }
}

/// The author of a revision.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Actor {
    /// The author's id.
    pub id: String,
    /// The type of the author.
    pub kind: ActorKind,
}

string_enum! {
    /// The type of a revision's author.
    pub enum ActorKind {
        User,
        /// A session, with the user's approval.
        Agent,
        /// A client of `midwatch mcp`, with the user's approval.
        Extension,
        /// Midwatch, recording a change that it detected on disk.
        System,
    }
}

/// A complete description of a change to a policy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PolicyChange {
    /// The type of the change.
    pub operation: RevisionKind,
    /// The digest that the file must have. If `null`, the file must not exist.
    pub expect: Option<String>,
    /// The new content. If `null`, the file is removed.
    pub body: Option<String>,
    /// The author of the change.
    pub actor: Actor,
}

/// A policy change that waits for the user's approval.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Proposal {
    /// The agent's name.
    pub agent: String,
    /// The workspace's root directory.
    pub workspace: PathBuf,
    /// The change to apply after approval.
    pub change: PolicyChange,
}

/// The result of a request to change a policy.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum PolicyChangeResult {
    /// The change was applied as this revision.
    Applied(Box<Revision>),
    /// The change is applied only when the user approves this inbox `item`.
    Proposed { item: ItemId },
}

//! Delegation: sessions that have tools, and the child sessions that they start.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::coordinator::Scope;
use crate::ops::operations;
use crate::permission::Permissions;
use crate::schema::DateTime;
use crate::task::TaskRunId;
use crate::{HumanDuration, IdempotencyKey, SessionId};

operations! {
    "session.describe": Describe => SessionDescription, Granted;
    "session.spawn": Spawn => Spawned, Granted;
}

/// The role of a workspace's coordinator, which no child may have.
pub const COORDINATOR_ROLE: &str = "coordinator";

/// The role, parent, tools and spawn budget of a session that has tools.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Lineage {
    /// The session's role, such as `coordinator` or `worker`.
    pub role: String,
    /// The session that started this session, if any.
    pub parent: Option<SessionId>,
    /// When the session is stopped automatically.
    #[schemars(with = "Option<DateTime>")]
    pub expires_at: Option<Timestamp>,
    /// The names of the tools that the session may call.
    pub tools: Vec<String>,
    /// The limits on the session's children.
    pub budget: SpawnBudget,
}

impl Lineage {
    /// Whether the session is its workspace's coordinator.
    pub fn is_coordinator(&self) -> bool {
        self.role == COORDINATOR_ROLE
    }
}

/// The limits on a session's children. Child tasks and child sessions both count.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct SpawnBudget {
    /// The maximum depth of descendants.
    pub depth: u32,
    /// The maximum number of concurrent children.
    pub children: u32,
    /// The maximum lifetime of a child.
    pub ttl: HumanDuration,
    /// The maximum number of concurrent coordinators and children in the workspace.
    pub sessions: u32,
}

/// Returns your session id, role, tools and budget, and the runs that you have claimed.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Describe {}

/// The calling session's scope, role, tools and budget.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SessionDescription {
    /// The session's id.
    pub session: SessionId,
    #[serde(flatten)]
    pub scope: Scope,
    #[serde(flatten)]
    pub lineage: Lineage,
    /// The runs that the session has claimed.
    #[serde(rename = "holds")]
    pub claimed_runs: Vec<TaskRunId>,
    /// The number of live children that count against the budget.
    pub children: u32,
}

/// Starts a child agent on a prompt, for work that needs no branch of its own, such as a review or
/// research. Returns immediately. Whenever a turn of the child ends, you are prompted with its
/// reply.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Spawn {
    /// The idempotency key: a request that is repeated with the same key is applied once.
    pub key: IdempotencyKey,
    /// An agent file's name, or a provider such as `claude` or `codex`.
    pub agent: String,
    /// Everything that the child needs to know: it cannot see your conversation.
    pub prompt: String,
    /// The child's lifetime, such as `10m`. It counts against your budget until it is stopped.
    pub ttl: HumanDuration,
    /// The run in whose worktree the child works. Required only if you have claimed several runs.
    pub run: Option<TaskRunId>,
    /// A one-word name for the child's role. By default, `worker`.
    pub role: Option<String>,
    /// A command that must pass for the child's turn to be done. Your permissions must allow it.
    pub verify: Option<String>,
    /// The permission level. The default and the maximum are your own level.
    pub permissions: Option<Permissions>,
    /// A subset of your own tools, instead of a worker's default tools.
    pub tools: Option<Vec<String>>,
}

/// The child session that was started.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Spawned {
    /// The session's id.
    pub session: SessionId,
}

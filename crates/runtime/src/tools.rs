//! The operations that are exposed as MCP tools, and the audiences of each.

use midwatch_api::ops::{self, Operation};
use midwatch_api::task::ops as task;
use midwatch_api::tool::ToolEffect;
use midwatch_api::{Code, Error, Result, channel, coordinator, heartbeat, lineage, workflow};

use self::ToolAudience::{Child, Coordinator, HeartbeatSession, InboxAnswerer, Root, User};

/// All tools, in the order in which they are listed to agents. One line here exposes an operation.
pub const TOOLS: &[ToolSpec] = &[
    define_tool::<ops::Open>("session_start", &[User]),
    define_tool::<ops::SendPrompt>("session_send", &[User]),
    define_tool::<ops::List>("session_list", &[User]).read_only(),
    define_tool::<ops::ReadLog>("session_log", &[User]).read_only(),
    define_tool::<ops::Stop>("session_stop", &[User]),
    define_tool::<task::AddTask>("task_add", &[User]),
    define_tool::<task::ListTasks>("task_list", &[User]).read_only(),
    define_tool::<task::SendToTask>("task_send", &[User]),
    define_tool::<task::ReadTaskLog>("task_log", &[User]).read_only(),
    define_tool::<workflow::Start>("workflow_start", &[User]),
    define_tool::<workflow::List>("workflow_list", &[User]).read_only(),
    define_tool::<workflow::ReadLog>("workflow_log", &[User]).read_only(),
    define_tool::<workflow::Cancel>("workflow_cancel", &[User]),
    define_tool::<ops::AwaitRun>("run_await", &[User]).read_only(),
    define_tool::<ops::ListInbox>("inbox_list", &[User]).read_only(),
    define_tool::<ops::Answer>("inbox_answer", &[InboxAnswerer]),
    define_tool::<heartbeat::ShowPolicy>("heartbeat_show", &[User, HeartbeatSession]).read_only(),
    define_tool::<heartbeat::GetWakeStatus>("heartbeat_status", &[User, HeartbeatSession])
        .read_only(),
    define_tool::<heartbeat::ValidatePolicy>("heartbeat_validate", &[User]).read_only(),
    define_tool::<heartbeat::ListRevisions>("heartbeat_history", &[User]).read_only(),
    define_tool::<heartbeat::ListWakeEvents>("heartbeat_events", &[User]).read_only(),
    define_tool::<heartbeat::Wake>("heartbeat_wake", &[User, HeartbeatSession]),
    define_tool::<heartbeat::ProposePolicy>("heartbeat_propose", &[User, HeartbeatSession]),
    define_tool::<lineage::Describe>("session_describe", &[Coordinator, Root, Child]).read_only(),
    define_tool::<channel::ListChannels>("channel_list", &[Coordinator, Root, Child]).read_only(),
    define_tool::<channel::Receive>("channel_receive", &[Coordinator, Root, Child]),
    define_tool::<channel::SendMessage>("channel_send", &[Coordinator, Root, Child]),
    define_tool::<coordinator::Delegate>("task_create", &[Coordinator, Root]),
    define_tool::<coordinator::ShowTree>("task_show", &[User, Coordinator, Root, Child])
        .read_only(),
    define_tool::<coordinator::ClaimRun>("run_claim_next", &[Coordinator, Root]),
    define_tool::<coordinator::RenewOwnRun>("run_renew", &[Coordinator]).read_only(),
    define_tool::<coordinator::CompleteOwnRun>("run_complete", &[Coordinator]),
    define_tool::<coordinator::FailOwnRun>("run_fail", &[Coordinator]),
    define_tool::<coordinator::ReleaseOwnRun>("run_release", &[Coordinator]),
    define_tool::<lineage::Spawn>("spawn", &[Coordinator, Root]),
];

/// A class of callers that share a set of tools.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ToolAudience {
    /// The user's own agent or editor.
    User,
    /// The user's own agent or editor, if `mcp.answer_inbox` is set.
    InboxAnswerer,
    /// A workspace's coordinator. It has every tool that a root or a child session has.
    Coordinator,
    /// A session that the user opened with tools.
    Root,
    /// A session that another session spawned.
    Child,
    /// A session whose agent has a wake policy.
    HeartbeatSession,
}

/// The definition of one tool.
#[derive(Debug)]
pub struct ToolSpec {
    /// The name under which agents call the tool.
    pub name: &'static str,
    /// The name of the operation that the tool executes.
    pub operation: &'static str,
    audiences: &'static [ToolAudience],
    is_read_only: bool,
}

const fn define_tool<O: Operation>(
    name: &'static str,
    audiences: &'static [ToolAudience],
) -> ToolSpec {
    ToolSpec { name, operation: O::NAME, audiences, is_read_only: false }
}

impl ToolSpec {
    const fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// Returns whether `audience` has this tool.
    pub fn is_for(&self, audience: ToolAudience) -> bool {
        self.audiences.contains(&audience)
    }

    fn is_for_sessions(&self) -> bool {
        self.is_for(Coordinator) || self.is_for(HeartbeatSession)
    }

    /// Classifies the tool's side effects, for its MCP annotations.
    pub fn get_effect(&self) -> ToolEffect {
        match (self.is_read_only, self.is_for_sessions()) {
            (true, _) => ToolEffect::Reads,
            (false, true) => ToolEffect::Bounded,
            (false, false) => ToolEffect::Unbounded,
        }
    }

    /// Returns whether a session whose allowlist is `granted` may call this tool.
    pub fn is_granted(&self, granted: &[String]) -> bool {
        self.is_for_sessions() && granted.iter().any(|name| name == self.name)
    }
}

impl ToolAudience {
    /// Returns the names of this audience's tools.
    pub fn list_tool_names(self) -> Vec<String> {
        TOOLS.iter().filter(|spec| spec.is_for(self)).map(|spec| spec.name.into()).collect()
    }
}

/// Fails with [`Code::ToolNotAllowed`] unless one of the `granted` tools executes `operation`.
pub fn authorize_operation(granted: &[String], operation: &str) -> Result<()> {
    let is_granted =
        TOOLS.iter().any(|spec| spec.operation == operation && spec.is_granted(granted));
    if is_granted {
        Ok(())
    } else {
        Err(not_allowed_error(operation, |spec| spec.is_granted(granted)))
    }
}

/// Returns the error for a call of `name`. Its hint lists the tools that satisfy `is_allowed`.
pub fn not_allowed_error(name: &str, is_allowed: impl Fn(&ToolSpec) -> bool) -> Error {
    let names: Vec<_> =
        TOOLS.iter().filter(|spec| is_allowed(spec)).map(|spec| spec.name).collect();
    let hint = match &names[..] {
        [] => "This session has no tools.".to_owned(),
        names => format!("Allowed tools: {}.", names.join(", ")),
    };
    Code::ToolNotAllowed.with_message(format!("`{name}` is not one of your tools")).hint(hint)
}

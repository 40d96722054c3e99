//! The traits through which other services hook into a session's lifecycle.

use async_trait::async_trait;
use jiff::Timestamp;
use midwatch_api::ops::{Environment, Open};
use midwatch_api::session::{SessionSnapshot, SessionSpec};
use midwatch_api::tool::{CallTool, Tool, ToolResult};
use midwatch_api::{IdempotencyKey, Result, Seq, SessionId};
use midwatch_config::{AgentScope, Config, Hook};
use midwatch_runtime::PostCommit;
use midwatch_session::State;
use midwatch_store::{Abort, Connection};

use crate::LastMessage;

/// A session whose row is being inserted.
pub struct NewSession {
    /// The session's fixed settings.
    pub spec: SessionSpec,
    /// The idempotency key of the request that opens the session.
    pub key: IdempotencyKey,
    /// Where the session's agent is defined, if the session accepts wakes.
    pub wake_scope: Option<AgentScope>,
    /// The caller's environment.
    pub environment: Environment,
}

/// A turn whose end is being indexed.
pub struct EndedTurn {
    /// The session's snapshot for the turn.
    pub snapshot: SessionSnapshot,
    /// The agent's last message in the turn.
    pub last_message: LastMessage,
}

/// A cost that an agent reported while its session had no open turn.
pub struct IdleCost {
    /// The sequence number of the event with the cost.
    pub seq: Seq,
    /// When the agent reported the cost.
    pub reported_at: Timestamp,
    /// The amount in US dollars.
    pub amount: f64,
}

/// Consecutive events of one session's log, which are indexed in one transaction.
pub struct IndexedBatch<'a> {
    /// The session's state after the last event.
    pub state: &'a State,
    /// The user's hooks.
    pub hooks: &'a [Hook],
    /// Whether an event ends a turn or the session, or opens or closes an inbox item.
    pub has_effects: bool,
    /// Whether an event stops the session.
    pub has_stopped: bool,
}

/// A service that depends on sessions. A method that takes `db` runs in the transaction that records
/// its cause, and so takes effect exactly once.
#[async_trait]
pub trait SessionObserver: Send + Sync {
    /// Amends `spec` before the session's log is created.
    fn prepare_session(
        &self,
        _spec: &mut SessionSpec,
        _request: &Open,
        _config: &Config,
    ) -> Result<()> {
        Ok(())
    }

    /// Called after the session's row is inserted. An error prevents the session's creation.
    fn on_session_created(
        &self,
        _db: &Connection,
        _session: &NewSession,
    ) -> Result<PostCommit, Abort> {
        Ok(PostCommit::default())
    }

    /// Returns the notes to show to the user who has just opened the session.
    fn list_notes(&self, _session: SessionId) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Fails if the user may not send the session a prompt now.
    fn check_user_prompt(&self, _session: SessionId) -> Result<()> {
        Ok(())
    }

    /// Returns whether the `turn.ended` hook must be skipped for `turn`.
    fn suppresses_hook(&self, _turn: &EndedTurn) -> bool {
        false
    }

    /// Called after the end of `turn` is indexed.
    fn on_turn_ended(
        &self,
        _db: &Connection,
        _turn: &EndedTurn,
        _hooks: &[Hook],
    ) -> Result<(), Abort> {
        Ok(())
    }

    /// Called after `cost` of the session with `spec` is indexed.
    fn on_idle_cost(
        &self,
        _db: &Connection,
        _spec: &SessionSpec,
        _cost: &IdleCost,
    ) -> Result<PostCommit, Abort> {
        Ok(PostCommit::default())
    }

    /// Called after all events of `batch` are indexed.
    fn on_batch_indexed(
        &self,
        _db: &Connection,
        _batch: &IndexedBatch<'_>,
    ) -> Result<PostCommit, Abort> {
        Ok(PostCommit::default())
    }

    /// Called after a running turn of the session has reported a cost, sent a prompt or entered a
    /// provider backoff. It must not wait for the session.
    fn on_turn_progress(&self, _state: &State) {}

    /// Called after the connection to the session's worker was lost or regained.
    async fn on_connection_changed(&self, _session: SessionId) {}

    /// Called after the session was stopped because its log was damaged.
    async fn on_log_repaired(&self, _session: SessionId) -> Result<()> {
        Ok(())
    }

    /// Stops the session together with its descendants. Returns `false`, and does nothing, if this
    /// observer tracks no tree for the session.
    async fn stop_session_tree(&self, _session: SessionId) -> Result<bool> {
        Ok(false)
    }
}

/// Provides the MCP tools that agents call through their workers.
#[async_trait]
pub trait ToolServer: Send + Sync {
    /// Returns the tools of the session with this `spec`.
    fn describe_tools(&self, spec: &SessionSpec) -> Result<Vec<Tool>>;

    /// Executes `call` with the permissions of `session`.
    async fn call_tool(&self, session: SessionId, call: CallTool) -> ToolResult;
}

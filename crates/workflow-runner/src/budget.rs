//! The limits that a task puts on the agent steps of its workflow.

use async_trait::async_trait;
use jiff::Timestamp;
use midwatch_api::session::SessionSnapshot;
use midwatch_api::{IdempotencyKey, Result, SessionId, TaskId};

/// The limits granted to one turn.
pub struct Reservation {
    /// The number of attempts at the step's check, at least 1.
    pub attempts: u32,
    /// The task's stop time, after which no attempt starts.
    pub retry_until: Option<Timestamp>,
}

/// Reserves and charges the turns of a workflow that runs for a task.
#[async_trait]
pub trait TurnBudget: Send + Sync {
    /// Waits until the turn with `key` may have up to `requested` attempts. Cancel safe.
    async fn reserve_attempts(
        &self,
        task: TaskId,
        key: IdempotencyKey,
        requested: u32,
    ) -> Result<Reservation>;

    /// Stops the task if `turn` waits for its provider and has spent the rest of a cost budget.
    async fn enforce_cost_limit(&self, task: TaskId, turn: &SessionSnapshot) -> Result<()>;

    /// Charges the task with the usage of `session`, and releases the reservation with `key`.
    async fn charge_turn(
        &self,
        task: TaskId,
        key: IdempotencyKey,
        session: Option<SessionId>,
    ) -> Result<()>;
}

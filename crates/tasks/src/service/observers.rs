//! The task service's callbacks for sessions, workflow turns and clock jumps.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::SignedDuration;
use midwatch_api::session::{SessionSnapshot, SessionSpec};
use midwatch_api::{HumanDuration, IdempotencyKey, Result, SessionId, TaskId};
use midwatch_budget::ledger;
use midwatch_config::Hook;
use midwatch_runtime::{ClockObserver, PostCommit};
use midwatch_store::{Abort, Connection};
use midwatch_supervisor::{EndedTurn, IdleCost, IndexedBatch, SessionObserver};
use midwatch_workflow_runner::{Reservation, TurnBudget};

use super::{TaskService, schedules};
use crate::{Credential, table};

/// Implements the callbacks through which the runtime, sessions and workflows call the task
/// service.
pub struct TaskObserver(pub Arc<TaskService>);

impl SessionObserver for TaskObserver {
    fn check_user_prompt(&self, session: SessionId) -> Result<()> {
        self.0.require_no_claimed_run(session)
    }

    fn on_turn_ended(&self, db: &Connection, turn: &EndedTurn, _: &[Hook]) -> Result<(), Abort> {
        Ok(ledger::record_turn_usage(db, &turn.snapshot)?)
    }

    fn on_idle_cost(
        &self,
        db: &Connection,
        spec: &SessionSpec,
        cost: &IdleCost,
    ) -> Result<PostCommit, Abort> {
        ledger::record_idle_cost(db, spec, cost.seq, cost.reported_at, cost.amount)?;
        let task = ledger::find_charged_task(db, spec.id)?;
        let ((), post_commit) = self.0.with_queue(db, |queue| match task {
            // The ledger outlives a task that is deleted.
            Some(task) if table::find_status(db, task)?.is_some() => {
                queue.charge_session_usage(task, spec.id)
            }
            _ => Ok(()),
        })?;
        Ok(post_commit)
    }

    fn on_batch_indexed(
        &self,
        db: &Connection,
        batch: &IndexedBatch<'_>,
    ) -> Result<PostCommit, Abort> {
        if !batch.has_stopped {
            return Ok(PostCommit::default());
        }
        let lease_owner = Credential::Session(batch.state.spec.id);
        let ((), post_commit) = self.0.with_queue(db, |queue| queue.release_all(&lease_owner))?;
        Ok(post_commit)
    }
}

impl ClockObserver for TaskObserver {
    fn on_clock_jump(&self, db: &Connection, jump: SignedDuration) -> Result<PostCommit, Abort> {
        if jump.is_negative() {
            schedules::handle_backward_clock_jump(db, HumanDuration::from(jump.unsigned_abs()))?;
        }
        let ((), post_commit) = self.0.with_queue(db, |queue| queue.shift_due_times(jump))?;
        Ok(post_commit)
    }
}

#[async_trait]
impl TurnBudget for TaskObserver {
    async fn reserve_attempts(
        &self,
        task: TaskId,
        key: IdempotencyKey,
        requested: u32,
    ) -> Result<Reservation> {
        let attempts = self.0.reserve_attempts(task, key, requested).await?;
        Ok(Reservation { attempts, retry_until: self.0.load_task(task)?.task.spec.stop_at })
    }

    async fn enforce_cost_limit(&self, task: TaskId, turn: &SessionSnapshot) -> Result<()> {
        self.0.enforce_cost_limit(task, turn).await
    }

    async fn charge_turn(
        &self,
        task: TaskId,
        key: IdempotencyKey,
        session: Option<SessionId>,
    ) -> Result<()> {
        self.0.charge_turn(task, key, session).await
    }
}

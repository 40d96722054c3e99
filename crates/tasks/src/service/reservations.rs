//! Enforcing a task's limits on single turns. A workflow's steps may run concurrently, so each turn
//! reserves its attempts before it starts, as an agent's run does.

use std::sync::Arc;

use midwatch_api::{Code, IdempotencyKey, Result, SessionId, TaskId};

use super::TaskService;
use super::scheduling_inputs::SchedulingInputLoader;
use crate::scheduler::{self, Decision};
use crate::{Credential, TaskState};

impl TaskService {
    /// Waits until at least one of the `requested` attempts can be reserved for the turn with
    /// `key`, and returns the reserved count. If a limit blocks the task, this never returns; it is
    /// cancelled together with the workflow.
    pub(crate) async fn reserve_attempts(
        self: &Arc<Self>,
        id: TaskId,
        key: IdempotencyKey,
        requested: u32,
    ) -> Result<u32> {
        let mut changed = self.changed.subscribe();
        loop {
            let budget_guard = self.lock_budget().await;
            let state = self.load_task(id)?;
            if let Some(attempts) = state.get_reserved_attempts(key) {
                return Ok(attempts.max(1));
            }
            let input = SchedulingInputLoader::new(self)?.load_input(&state.task)?;
            let attempts = scheduler::count_remaining_turns(&state.task, &input).min(requested);
            match scheduler::check_limits(&state.task, &input) {
                _ if state.get_lease_owner() != Some(Credential::Daemon) => {}
                None if attempts > 0 => {
                    return self
                        .update_task(id, move |state| state.reserve_attempts(key, attempts))
                        .await
                        .map(|_| attempts);
                }
                Some(Decision::Defer(reason)) => {
                    return Err(Code::StepBudgetSpent.with_message(reason.to_string()));
                }
                // Block the task only after its running turns have finished.
                Some(Decision::Block(blocker)) if state.count_reserved_turns() == 0 => {
                    let block_and_release = move |state: &mut TaskState| {
                        state.add_blocker(blocker);
                        state.release();
                    };
                    self.update_task(id, block_and_release).await?;
                }
                _ => {}
            }
            drop(budget_guard);
            // `self` owns the sender, so `changed()` cannot fail.
            drop(changed.changed().await);
        }
    }

    /// Charges task `id` with the usage of `session`, and drops the reservation for `key`.
    pub(crate) async fn charge_turn(
        self: &Arc<Self>,
        id: TaskId,
        key: IdempotencyKey,
        session: Option<SessionId>,
    ) -> Result<()> {
        self.change_tasks(move |queue| {
            session.map_or(Ok(()), |session| queue.charge_session_usage(id, session))?;
            queue.update_task(id, |state| state.reserve_attempts(key, 0)).map(drop)
        })
        .await
    }
}

//! Ending a task's running turn when its reported cost reaches a limit.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use midwatch_api::session::SessionSnapshot;
use midwatch_api::{Result, SessionId, TaskId, TurnNumber};
use midwatch_budget::ledger;
use tokio::time::timeout;

use super::TaskService;
use super::claims::release_claimed_run;
use super::scheduling_inputs::SchedulingInputLoader;
use crate::scheduler;

/// How long a prompt may continue after its cost has reached a limit. Claude and OpenCode report
/// the cost just before their response, and that finished work must still be checked.
const GRACE_PERIOD: Duration = Duration::from_millis(250);

/// The turns that may have a cost which the ledger lacks, by session. After a restart, the code that
/// follows a turn registers it again.
#[derive(Default)]
pub(super) struct RunningTurns(Mutex<HashMap<SessionId, (TurnNumber, TaskId)>>);

impl RunningTurns {
    fn lock(&self) -> MutexGuard<'_, HashMap<SessionId, (TurnNumber, TaskId)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl TaskService {
    /// Releases the run of task `id` if a cost limit is reached while `turn` is prompting its agent
    /// or waiting to. Call it for each new snapshot of the turn.
    pub async fn enforce_cost_limit(
        self: &Arc<Self>,
        id: TaskId,
        turn: &SessionSnapshot,
    ) -> Result<()> {
        if turn.progress.is_complete() || !self.runtime.load_config().budget.has_cost_limit() {
            return Ok(());
        }
        self.running_turns.lock().insert(turn.id, (turn.turn.number, id));
        let task = self.load_task(id)?.task;
        let input = SchedulingInputLoader::new(self)?.load_input(&task)?;
        if !scheduler::reaches_cost_limit(&task, &input) {
            return Ok(());
        }
        if turn.backoff.is_none()
            && let Ok(result) = timeout(GRACE_PERIOD, self.sessions.wait_for_prompt_end(turn)).await
        {
            return result;
        }
        self.change_tasks(move |queue| release_claimed_run(queue, id)).await
    }

    /// Returns, by task, the cost that running turns have reported so far.
    pub(super) fn load_running_costs(&self) -> Result<HashMap<TaskId, f64>> {
        let (mut turns, mut costs) = (self.running_turns.lock(), HashMap::new());
        for (session, (number, task)) in turns.clone() {
            match self.sessions.get_snapshot(session, Some(number)) {
                Ok(turn) if !turn.progress.is_complete() => {
                    let recorded =
                        self.runtime.store.read(|db| ledger::get_session_usage(db, session))?;
                    let cost = turn.total_usage.get_cost_in_usd() - recorded.cost;
                    *costs.entry(task).or_default() += cost.max(0.0);
                }
                Err(error) if !error.code.is_usage_error() => return Err(error),
                _ => drop(turns.remove(&session)),
            }
        }
        Ok(costs)
    }
}

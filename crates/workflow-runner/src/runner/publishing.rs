//! Publishes a run's state: its snapshot, inbox items, timer and hook.

use std::sync::Arc;

use midwatch_api::inbox::{Item, Subject};
use midwatch_api::status::{Phase, Progress, RawStatus, Status};
use midwatch_api::workflow::{CompletionStatus, WorkflowRunId, WorkflowSnapshot};
use midwatch_api::{Error, Result, clock};
use midwatch_config::HookEvent;
use midwatch_runtime::timer::Timer;
use midwatch_runtime::{hooks, inbox};
use midwatch_store::{Connection, Durability};

use super::Runner;
use super::agents::{ActiveStep, release_sessions};
use crate::store::{self, RunnerState};
use crate::{WorkflowService, inbox_items};

impl Runner {
    fn build_snapshot(&self) -> Result<WorkflowSnapshot> {
        let (state, old) = (self.reader.state(), &self.stored.1);
        let fault = self.saved_state.driver_error.as_ref().or(self
            .saved_state
            .failed_steps
            .values()
            .next());
        let fault = fault.filter(|_| state.ending.is_none()).cloned();
        let is_working = |turn: &ActiveStep| {
            turn.latest_snapshot
                .as_ref()
                .is_none_or(|latest| latest.progress.status != Status::Waiting)
        };
        let is_driven = !self.saved_state.is_idle
            || self.active_steps.values().any(|turn| is_working(turn) || state.ending.is_some());
        let mut new = state.snapshot(&self.config.paths, is_driven, fault);
        new.name.clone_from(&old.name);
        new.requests = inbox_items::derive_items(state, &new, &old.requests);
        for step in &mut new.open_steps {
            let Some(turn) = self
                .active_steps
                .get(&step.sequence)
                .and_then(|active_step| active_step.latest_snapshot.as_ref())
            else {
                continue;
            };
            step.session = Some(turn.id);
            for request in &turn.requests {
                let found = self
                    .service
                    .runtime
                    .store
                    .read(|db| inbox::find_by_prefix(db, &request.id.to_string()))?;
                new.requests.extend(found.into_iter().map(|(item, _)| item));
            }
        }
        new.progress.pending_permission = !new.requests.is_empty();
        let is_revised = (new.progress, &new.requests, &new.open_steps)
            != (old.progress, &old.requests, &old.open_steps);
        new.revision = old.revision + u64::from(is_revised);
        Ok(new)
    }

    /// Stores the runner state and the snapshot, and returns whether either has changed.
    pub(super) async fn publish(&mut self) -> Result<bool> {
        let new = (self.saved_state.clone(), self.build_snapshot()?);
        if new == self.stored {
            return Ok(false);
        }
        store_changes(&self.service, self.stored.clone(), new.clone()).await?;
        self.stored = new;
        Ok(true)
    }
}

async fn store_changes(
    service: &WorkflowService,
    old: (RunnerState, WorkflowSnapshot),
    (saved_state, new): (RunnerState, WorkflowSnapshot),
) -> Result<()> {
    let needs_hooks = old.1.requests != new.requests || new.progress.is_complete();
    let hooks = if needs_hooks { service.runtime.load_config().hooks } else { Vec::new() };
    let due = new.open_steps.iter().filter_map(|step| step.due).min();
    let due = due.filter(|_| saved_state.is_idle && saved_state.driver_error.is_none());
    let durability = if saved_state == old.0 { Durability::Derived } else { Durability::Synced };
    let job = move |db: &Connection| {
        store::update_run(db, &saved_state, &new)?;
        inbox_items::sync_inbox(db, &hooks, &old.1.requests, &new.requests)?;
        due.map_or(Ok(()), |due| Timer::Workflow(new.id).set(db, due))?;
        if new.progress.is_complete() {
            hooks::enqueue_calls(db, &hooks, HookEvent::WorkflowEnded, &new)?;
        }
        Ok(())
    };
    service.runtime.store.write(durability, job).await
}

/// Ends a run whose log is damaged or missing, and adds a notice to the inbox.
pub(super) async fn abort_run(
    service: &Arc<WorkflowService>,
    id: WorkflowRunId,
    error: Error,
) -> Result<()> {
    release_sessions(service, id).await?;
    let (old, now) = (service.get_snapshot(id)?, clock::now());
    let summary = format!("{} ({id}) cannot continue: {error}", old.workflow);
    let notice = Item::new(Subject::Notice, summary, None);
    let ending = CompletionStatus::Blocked.with_reason(error.message);
    let phase = Some(Phase::Ended(ending.status.to_outcome()));
    let new = WorkflowSnapshot {
        progress: Progress::from_raw_status(RawStatus::Idle, phase, false),
        ended_at: Some(now),
        open_steps: Vec::new(),
        fault: None,
        requests: vec![notice],
        completion: Some(ending),
        revision: old.revision + 1,
        ..old.clone()
    };
    store_changes(service, (RunnerState::default(), old), (RunnerState::default(), new)).await
}

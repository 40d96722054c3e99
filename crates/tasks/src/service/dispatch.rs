//! The dispatcher, which assigns ready runs to executors. It re-evaluates the queue when a task or
//! the settings change, or when its timer fires.

use std::convert::Infallible;
use std::sync::Arc;

use jiff::Timestamp;
use midwatch_api::inbox::{Item, Subject};
use midwatch_api::task::Task;
use midwatch_api::{HumanDuration, Result, TaskId, clock};
use midwatch_runtime::inbox::{self, Topic};
use midwatch_runtime::timer::Timer;
use midwatch_store::{Connection, Durability};

use super::TaskService;
use super::scheduling_inputs::SchedulingInputLoader;
use crate::run::AttemptLimits;
use crate::scheduler::{Decision, WaitReason};
use crate::table;

/// The poll interval for inputs that have no change notification: free disk space, the date and the
/// config.
const POLL_INTERVAL: HumanDuration = HumanDuration::from_minutes(1);

/// Runs the dispatch loop.
pub(super) async fn run(service: &Arc<TaskService>) -> Infallible {
    let (mut tasks_changed, mut settings_changed) =
        (service.changed.subscribe(), service.runtime.watch_settings());
    // `None` equals no status, so the first status replaces what the previous daemon recorded.
    let mut last_status = None;
    loop {
        let status = dispatch_ready_tasks(service).await.unwrap_or_else(|error| {
            tracing::error!("cannot start tasks: {error}");
            DispatchStatus { next_poll_at: Some(get_next_poll_time()), blocked_reason: None }
        });
        if last_status.as_ref() != Some(&status) {
            let is_same_reason = last_status.is_some_and(|last_status: DispatchStatus| {
                last_status.blocked_reason == status.blocked_reason
            });
            let recorded = status.clone().persist(service, is_same_reason).await;
            last_status =
                recorded.map(|()| status).inspect_err(|error| tracing::error!("{error}")).ok();
        }
        tokio::select! {
            _ = tasks_changed.changed() => {}
            _ = settings_changed.changed() => {}
        }
    }
}

/// What the tasks that cannot start are waiting for.
#[derive(Default, Clone, PartialEq)]
struct DispatchStatus {
    /// When to evaluate the queue again, even if nothing has changed.
    next_poll_at: Option<Timestamp>,
    /// Why no task can start, if that needs an inbox item.
    blocked_reason: Option<String>,
}

/// Starts every run that can start, and returns what the other tasks wait for.
async fn dispatch_ready_tasks(service: &Arc<TaskService>) -> Result<DispatchStatus> {
    'changed: loop {
        let (next_ids, mut status) =
            (service.runtime.store.read(table::list_next_assigned)?, DispatchStatus::default());
        if next_ids.is_empty() {
            return Ok(status);
        }
        let _budget_guard = service.lock_budget().await;
        let loader = SchedulingInputLoader::new(service)?;
        for id in next_ids {
            let task = service.load_task(id)?.task;
            match loader.decide_run(&task)? {
                Decision::Defer(reason) => {
                    if let (WaitReason::Coordinator, Some(workspace)) =
                        (&reason, &task.spec.workspace)
                    {
                        service.delegation.request_coordinator(workspace);
                    }
                    status.add_wait_reason(&task, &reason);
                }
                decision => {
                    apply_decision(service, id, decision, loader.compute_attempt_limits(&task)?)
                        .await?;
                    continue 'changed;
                }
            }
        }
        return Ok(status);
    }
}

async fn apply_decision(
    service: &Arc<TaskService>,
    id: TaskId,
    decision: Decision,
    limits: AttemptLimits,
) -> Result<()> {
    let update = service.try_update_task(id, move |state| {
        match decision {
            // The task may have been paused or canceled since it was read.
            _ if !state.is_claimable() => {}
            Decision::Claim(claimant) => state.claim_with_limits(claimant, limits)?,
            Decision::Block(blocker) => state.add_blocker(blocker),
            Decision::Defer(_) => {}
        }
        Ok(())
    });
    update.await.map(drop)
}

impl DispatchStatus {
    fn add_wait_reason(&mut self, task: &Task, reason: &WaitReason) {
        let retry_at = match reason {
            WaitReason::ProviderBackoff { backoff, .. } => Some(backoff.until),
            WaitReason::LowDiskSpace { .. } | WaitReason::DailyBudgetExhausted => {
                self.blocked_reason = Some(format!("no task starts: {reason}"));
                Some(get_next_poll_time())
            }
            _ => None,
        };
        self.next_poll_at =
            [self.next_poll_at, retry_at, task.spec.stop_at].into_iter().flatten().min();
    }

    /// Sets the dispatch timer and, unless `is_same_reason`, replaces the queue's inbox item.
    async fn persist(self, service: &Arc<TaskService>, is_same_reason: bool) -> Result<()> {
        let hooks = service.runtime.load_config().hooks;
        let job = move |db: &Connection| {
            if !is_same_reason {
                inbox::close_topic(db, &Topic::Queue, "over")?;
                if let Some(blocked_reason) = self.blocked_reason {
                    inbox::add_item(
                        db,
                        &hooks,
                        &Topic::Queue,
                        &Item::new(Subject::Notice, blocked_reason, None),
                    )?;
                }
            }
            self.next_poll_at.map_or(Ok(()), |time| Timer::Dispatch.set(db, time))
        };
        service.runtime.store.write(Durability::Derived, job).await
    }
}

fn get_next_poll_time() -> Timestamp {
    POLL_INTERVAL.add_to(clock::now())
}

//! Reconciles a workspace: decides its pending triggers, and then supervises its coordinator.

use std::path::Path;
use std::sync::Arc;

use midwatch_api::coordinator::{CoordinatorDecision, DecisionReason, Scope, Trigger};
use midwatch_api::task::{Blocker, Task, TaskStatus};
use midwatch_api::{Result, SessionId, clock};
use midwatch_runtime::timer::Timer;
use midwatch_store::{Abort, Connection, Durability};
use midwatch_tasks::scheduler::{Decision, WaitReason};
use midwatch_tasks::{Credential, Queue, SchedulingInputLoader, TaskState};

use super::CoordinatorService;
use super::delegation::tool_sessions;
use super::store::{self, PendingTrigger};
use crate::bootstrap;

/// A trigger whose run requires a coordinator now.
#[derive(Clone)]
pub(super) struct ActionableTrigger {
    pub pending: PendingTrigger,
    pub scope: Scope,
    pub task: Task,
}

/// The result of one or more triggers.
#[derive(Clone)]
pub(super) struct TriggerOutcome {
    pub reason: DecisionReason,
    pub coordinator: Option<SessionId>,
    pub detail: Option<String>,
}

impl TriggerOutcome {
    pub fn new(reason: DecisionReason, coordinator: Option<SessionId>) -> Self {
        Self { reason, coordinator, detail: None }
    }

    /// Stores this outcome as the decision on one trigger.
    pub fn record_decision(
        &self,
        db: &Connection,
        pending: PendingTrigger,
        scope: Scope,
    ) -> Result<(), Abort> {
        let Self { reason, coordinator, detail } = self.clone();
        let decision = CoordinatorDecision {
            trigger: pending.trigger,
            reason,
            scope,
            coordinator,
            detail,
            at: clock::now(),
        };
        Ok(store::record_decision(db, pending.position, &decision)?)
    }

    /// Stores this outcome as the decision on each of `triggers`.
    pub fn record_decisions(
        &self,
        db: &Connection,
        triggers: Vec<ActionableTrigger>,
    ) -> Result<(), Abort> {
        triggers
            .into_iter()
            .try_for_each(|trigger| self.record_decision(db, trigger.pending, trigger.scope))
    }
}

impl CoordinatorService {
    pub(super) async fn reconcile_workspace(self: &Arc<Self>, workspace: &Path) -> Result<()> {
        let triggers = self.filter_triggers(workspace).await?;
        let Some(tool_session) =
            self.runtime.store.read(|db| tool_sessions::find_coordinator(db, workspace))?
        else {
            return self.reconcile_without_coordinator(workspace, triggers).await;
        };
        match tool_session.session {
            // The workspace is enqueued again when the coordinator has stopped.
            _ if !tool_session.is_active() => Ok(()),
            _ if tool_session.lineage.expires_at.is_some_and(|time| time <= clock::now()) => {
                self.expire_tool_session(tool_session.key).await
            }
            None => self.open_coordinator(tool_session, triggers).await,
            Some(session) => {
                if !triggers.is_empty() {
                    let outcome =
                        TriggerOutcome::new(DecisionReason::ExistingCoordinator, Some(session));
                    self.runtime
                        .store
                        .transact(Durability::Derived, move |db| {
                            outcome.record_decisions(db, triggers)
                        })
                        .await?;
                }
                self.handle_idle_coordinator(session, tool_session.key).await
            }
        }
    }

    /// Records the decisions that need no coordinator, and returns the triggers that need one now.
    /// A run that waits for something else keeps its trigger.
    async fn filter_triggers(self: &Arc<Self>, workspace: &Path) -> Result<Vec<ActionableTrigger>> {
        let (pending, mut triggers, mut declined) = (
            self.runtime.store.read(|db| store::list_pending_triggers(db, workspace))?,
            vec![],
            vec![],
        );
        if pending.is_empty() {
            return Ok(triggers);
        }
        let loader = SchedulingInputLoader::new(&self.tasks)?;
        for pending in pending {
            let state = self.tasks.load_task(pending.task)?;
            let decision = self.decide_bootstrap(&loader.config, &state.task, pending.run)?;
            if !decision.should_bootstrap() {
                declined.push((pending, decision));
            } else if matches!(state.get_lease_owner(), Some(Credential::Session(_)))
                || is_claimable_by_coordinator(&loader, &state)?
            {
                triggers.push(ActionableTrigger {
                    pending,
                    scope: decision.scope,
                    task: state.task,
                });
            }
        }
        if !declined.is_empty() {
            let record = |db: &Connection| {
                declined.into_iter().try_for_each(|(pending, decision)| {
                    TriggerOutcome::new(decision.reason, None).record_decision(
                        db,
                        pending,
                        decision.scope,
                    )
                })
            };
            self.runtime.store.transact(Durability::Derived, record).await?;
        }
        Ok(triggers)
    }

    async fn reconcile_without_coordinator(
        self: &Arc<Self>,
        workspace: &Path,
        triggers: Vec<ActionableTrigger>,
    ) -> Result<()> {
        let owned_workspace = workspace.to_owned();
        if triggers.is_empty() {
            // A run that was deferred, or queued before the config changed, has no trigger yet.
            let next = self.find_next_for_coordinator(workspace)?;
            if let Some(run) = next.and_then(|state| state.task.get_open_run().map(|run| run.id)) {
                let trigger = move |db: &_| {
                    store::insert_trigger(db, &owned_workspace, run, Trigger::TaskRunEnqueued)
                };
                self.runtime.store.write(Durability::Derived, trigger).await?;
                self.enqueue_workspace(workspace);
            }
            return Ok(());
        }
        let restart_state =
            self.runtime.store.read(|db| store::load_restart_state(db, workspace))?;
        match restart_state
            .get_next_start_time(&self.runtime.load_config().resolve_coordinator(workspace))
        {
            Some(time) if time <= clock::now() => self.start_coordinator(workspace, triggers).await,
            Some(time) => {
                self.runtime
                    .store
                    .write(Durability::Derived, move |db| {
                        Timer::ReconcileWorkspace(owned_workspace).set(db, time)
                    })
                    .await
            }
            None => {
                let (count, cause) =
                    (restart_state.failure_count, restart_state.last_cause.unwrap_or_default());
                let detail =
                    Some(format!("{count} coordinators in a row were lost, the last as {cause}"));
                self.block_ready_tasks(
                    workspace,
                    triggers,
                    TriggerOutcome { reason: DecisionReason::Failed, coordinator: None, detail },
                )
                .await
            }
        }
    }

    /// Blocks the ready tasks of `workspace`. The user can start them again from the inbox.
    pub(super) async fn block_ready_tasks(
        self: &Arc<Self>,
        workspace: &Path,
        triggers: Vec<ActionableTrigger>,
        outcome: TriggerOutcome,
    ) -> Result<()> {
        let blocker = if outcome.reason == DecisionReason::Denied {
            Blocker::CoordinatorDenied
        } else {
            Blocker::CoordinatorLost
        };
        let workspace = workspace.to_owned();
        self.tasks
            .change_tasks(move |queue: &mut Queue<'_>| {
                outcome.record_decisions(queue.db, triggers)?;
                store::reset_failures(queue.db, &workspace)?;
                for task in queue.list_active_assigned_tasks(Some(&workspace))? {
                    if bootstrap::is_eligible(&task) && task.status == TaskStatus::Ready {
                        queue.update_task(task.id, |state| state.add_blocker(blocker))?;
                    }
                }
                Ok(())
            })
            .await
    }

    /// Returns the task that the coordinator of `workspace` would get if it claimed one now.
    pub(super) fn find_next_for_coordinator(&self, workspace: &Path) -> Result<Option<TaskState>> {
        if !self.runtime.load_config().resolve_coordinator(workspace).enabled {
            return Ok(None);
        }
        let loader = SchedulingInputLoader::new(&self.tasks)?;
        for head in self.runtime.store.read(midwatch_tasks::table::list_next_assigned)? {
            let state = self.tasks.load_task(head)?;
            if state.task.spec.workspace.as_deref() == Some(workspace)
                && is_claimable_by_coordinator(&loader, &state)?
            {
                return Ok(Some(state));
            }
        }
        Ok(None)
    }
}

fn is_claimable_by_coordinator(
    loader: &SchedulingInputLoader<'_>,
    state: &TaskState,
) -> Result<bool> {
    Ok(state.is_claimable()
        && loader.decide_run(&state.task)? == Decision::Defer(WaitReason::Coordinator))
}

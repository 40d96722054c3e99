//! How coordinators and delegation react to sessions, tasks and the clock.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use jiff::SignedDuration;
use midwatch_api::ops::{Open, SessionOptions};
use midwatch_api::session::SessionSpec;
use midwatch_api::task::{Task, TaskRunId};
use midwatch_api::{Code, IdempotencyKey, Result, SessionId, TaskId, clock};
use midwatch_config::{Config, Hook};
use midwatch_runtime::{ClockObserver, PostCommit};
use midwatch_session::State;
use midwatch_store::{Abort, Connection, rusqlite};
use midwatch_supervisor::{EndedTurn, IndexedBatch, NewSession, SessionObserver};
use midwatch_tasks::scheduler::WaitReason;
use midwatch_tasks::{Delegation, Queue, Subtask};

use super::delegation::tool_sessions::{self, ToolSession};
use super::delegation::{self, child_tasks, task_event_handlers};
use super::{CoordinatorService, store};

/// Adapts [`CoordinatorService`] to the observer traits of the services that it depends on.
pub struct CoordinatorObserver(pub Arc<CoordinatorService>);

impl CoordinatorObserver {
    fn find_tool_session(&self, session: SessionId) -> Result<Option<ToolSession>> {
        self.0.runtime.store.read(|db| tool_sessions::find_by_session(db, session))
    }
}

#[async_trait]
impl SessionObserver for CoordinatorObserver {
    fn prepare_session(
        &self,
        spec: &mut SessionSpec,
        request: &Open,
        config: &Config,
    ) -> Result<()> {
        self.0.attach_lineage(spec, request, config)
    }

    fn on_session_created(
        &self,
        db: &Connection,
        session: &NewSession,
    ) -> Result<PostCommit, Abort> {
        if !tool_sessions::bind_session(db, &session.spec, session.key)? {
            return Err(Code::SessionStopped
                .with_message("its parent was stopped while it was being opened")
                .into());
        }
        Ok(PostCommit::default())
    }

    fn on_turn_ended(&self, db: &Connection, turn: &EndedTurn, _: &[Hook]) -> Result<(), Abort> {
        Ok(delegation::handle_turn_ended(db, &turn.snapshot)?)
    }

    fn on_batch_indexed(
        &self,
        _: &Connection,
        batch: &IndexedBatch<'_>,
    ) -> Result<PostCommit, Abort> {
        let SessionSpec { lineage, workspace, .. } = &batch.state.spec;
        let Some(lineage) = lineage.as_ref().filter(|_| batch.has_effects) else {
            return Ok(PostCommit::default());
        };
        let (service, workspace) =
            (self.0.clone(), lineage.is_coordinator().then(|| workspace.clone()));
        Ok(PostCommit::new(move || {
            service.notify_tool_sessions_due();
            workspace.inspect(|workspace| service.enqueue_workspace(workspace));
        }))
    }

    fn on_turn_progress(&self, state: &State) {
        let is_child = state.spec.lineage.as_ref().is_some_and(|lineage| lineage.parent.is_some());
        let Some(turn) = state.current_turn().filter(|_| is_child) else { return };
        let (service, snapshot) = (self.0.clone(), state.build_snapshot(turn.turn.clone()));
        tokio::spawn(async move {
            if let Err(error) = service.enforce_cost_limit(&snapshot).await {
                tracing::error!("cannot apply the cost limit to {}: {error}", snapshot.id);
            }
        });
    }

    async fn on_log_repaired(&self, session: SessionId) -> Result<()> {
        let Some(tool_session) = self.find_tool_session(session)? else { return Ok(()) };
        self.0.request_stop(tool_session.key, "its log was damaged".into()).await
    }

    async fn stop_session_tree(&self, session: SessionId) -> Result<bool> {
        let Some(tool_session) = self.find_tool_session(session)? else { return Ok(false) };
        self.0.stop_tree(tool_session.key).await.map(|()| true)
    }
}

impl ClockObserver for CoordinatorObserver {
    fn on_clock_jump(&self, db: &Connection, jump: SignedDuration) -> Result<PostCommit, Abort> {
        if jump.is_negative() {
            store::clamp_failure_times(db, clock::now())?;
        }
        tool_sessions::shift_lifetimes(db, jump)?;
        Ok(PostCommit::default())
    }
}

#[async_trait]
impl Delegation for CoordinatorObserver {
    fn apply_task_changes(&self, queue: &mut Queue<'_>) -> Result<PostCommit, Abort> {
        let (signals, service) = (task_event_handlers::apply_task_effects(queue)?, self.0.clone());
        Ok(PostCommit::new(move || signals.notify_reconcilers(&service)))
    }

    fn find_deferral(&self, config: &Config, task: &Task) -> Result<Option<WaitReason>> {
        if self.0.is_coordinated(config, task)? {
            return Ok(Some(WaitReason::Coordinator));
        }
        Ok(self.0.is_orphaned(task)?.then_some(WaitReason::Parent))
    }

    fn request_coordinator(&self, workspace: &Path) {
        self.0.enqueue_workspace(workspace);
    }

    fn list_subtasks(&self, db: &Connection, parent: TaskId) -> rusqlite::Result<Vec<Subtask>> {
        let children = child_tasks::list_subtasks(db, parent)?.into_iter();
        Ok(children.map(|child| Subtask { task: child.task, is_live: child.is_live }).collect())
    }

    fn list_child_sessions(&self, task: TaskId) -> Result<Vec<SessionId>> {
        let sessions =
            self.0.runtime.store.read(|db| tool_sessions::list_by_task(db, task))?.into_iter();
        let children = sessions.filter(|tool_session| {
            tool_session.is_active() && !tool_session.lineage.is_coordinator()
        });
        Ok(children.filter_map(|tool_session| tool_session.session).collect())
    }

    fn can_reuse_session(&self, session: SessionId, task: &Task) -> Result<bool> {
        self.0.can_reuse_session(session, task)
    }

    async fn register_runner(
        &self,
        run: TaskRunId,
        key: IdempotencyKey,
        options: &mut SessionOptions,
    ) -> Result<()> {
        self.0.register_runner(run, key, options).await
    }
}

//! The coordinator service: starts a workspace's coordinator when a run requires one, and
//! supervises it.
//!
//! A trigger is stored as a row until its decision is recorded. Each workspace is reconciled by one
//! task at a time, so concurrent triggers start one coordinator; a unique index enforces that too.

mod channels;
mod delegation;
mod handlers;
mod observers;
mod pending_work;
mod reconcile;
mod start;
mod store;
mod tree;

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use midwatch_api::coordinator::Trigger;
use midwatch_api::task::{Task, TaskRunId};
use midwatch_api::{Result, TaskId};
use midwatch_config::Config;
use midwatch_heartbeat::HeartbeatService;
use midwatch_runtime::operation::Route;
use midwatch_runtime::{Reconciler, Runtime};
use midwatch_store::{Abort, Durability};
use midwatch_supervisor::SessionService;
use midwatch_tasks::{Queue, TaskService};
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::delegation::tool_sessions::{self, ToolSession};
pub use self::observers::CoordinatorObserver;
use crate::bootstrap::{self, BootstrapDecision, BootstrapInput};

/// The operations on coordinators, delegation and channels.
pub const ROUTES: &[&[Route<CoordinatorService>]] =
    &[delegation::ROUTES, channels::ROUTES, handlers::ROUTES];

/// Runs coordinators, and the child sessions and child tasks of tool sessions.
pub struct CoordinatorService {
    runtime: Arc<Runtime>,
    sessions: Arc<SessionService>,
    tasks: Arc<TaskService>,
    heartbeats: Arc<HeartbeatService>,
    /// Signals that a tool session may have work due, although its row and its outbox are
    /// unchanged.
    tool_sessions_due: Notify,
    /// The workspaces to reconcile. An empty path stands for the global tasks.
    workspaces: Reconciler<PathBuf>,
    /// The tasks whose coordinators have not yet received the verdict on their submissions.
    awaited_verdicts: Mutex<HashSet<TaskId>>,
}

impl CoordinatorService {
    /// Creates the service.
    pub fn new(
        runtime: Arc<Runtime>,
        sessions: Arc<SessionService>,
        tasks: Arc<TaskService>,
        heartbeats: Arc<HeartbeatService>,
    ) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            sessions,
            tasks,
            heartbeats,
            tool_sessions_due: Notify::new(),
            workspaces: Reconciler::default(),
            awaited_verdicts: Mutex::default(),
        })
    }

    /// Starts and supervises coordinators, and delivers the notifications of tool sessions.
    pub async fn run(self: &Arc<Self>) -> Infallible {
        tokio::select! {
            never = delegation::reconcile_tool_sessions(self) => never,
            never = reconcile_workspaces(self) => never,
        }
    }

    /// Requests a reconciliation of the coordinator of `workspace`.
    pub fn enqueue_workspace(&self, workspace: &Path) {
        self.workspaces.mark_dirty(workspace.to_owned());
    }

    /// Requests a scan for tool sessions that have notifications due, or must be stopped.
    pub fn notify_tool_sessions_due(&self) {
        self.tool_sessions_due.notify_one();
    }

    /// Sets the expiry timers of the tool sessions, which a restored database lacks.
    pub async fn restore_expiry_timers(&self) -> Result<()> {
        let restore = |db: &_| tool_sessions::shift_lifetimes(db, jiff::SignedDuration::ZERO);
        self.runtime.store.write(Durability::Synced, restore).await
    }

    /// Whether the task's open run is for the coordinator, and not for the default agent.
    pub(crate) fn is_coordinated(&self, config: &Config, task: &Task) -> Result<bool> {
        let run = task.get_open_run().filter(|_| bootstrap::is_eligible(task));
        run.map_or(Ok(false), |run| {
            Ok(self.decide_bootstrap(config, task, run.id)?.should_bootstrap())
        })
    }

    fn decide_bootstrap(
        &self,
        config: &Config,
        task: &Task,
        run: TaskRunId,
    ) -> Result<BootstrapDecision> {
        let workspace = task.spec.workspace.clone().unwrap_or_default();
        let input = BootstrapInput {
            task,
            run,
            status: task
                .runs
                .iter()
                .find(|task_run| task_run.id == run)
                .map(|task_run| task_run.status),
            channel: self.runtime.store.read(|db| channels::store::find_by_run(db, run))?,
            workspace_exists: workspace.is_dir(),
        };
        Ok(bootstrap::decide_bootstrap(config.resolve_coordinator(&workspace).enabled, input))
    }
}

async fn reconcile_workspaces(service: &Arc<CoordinatorService>) -> Infallible {
    if let Err(error) = recover_workspaces(service).await {
        tracing::error!("cannot recover the coordinators' runs: {error}");
    }
    let reconcile = |workspace: PathBuf| {
        let service = service.clone();
        async move { service.reconcile_workspace(&workspace).await }
    };
    service.workspaces.run(reconcile).await
}

async fn recover_workspaces(service: &Arc<CoordinatorService>) -> Result<()> {
    let config = service.runtime.load_config();
    if config.has_coordinators() {
        let trigger = move |queue: &mut Queue<'_>| {
            let mut workspaces = store::list_busy_workspaces(queue.db)?;
            workspaces.retain(|workspace| config.resolve_coordinator(workspace).enabled);
            workspaces.iter().try_for_each(|workspace| {
                trigger_executable_runs(queue, workspace, Trigger::Recovery).map(drop)
            })
        };
        service.tasks.change_tasks(trigger).await?;
    }
    let workspaces = service.runtime.store.read(store::list_workspaces_to_reconcile)?;
    for workspace in &workspaces {
        service.enqueue_workspace(workspace);
    }
    Ok(())
}

/// Triggers the runs that a stopped coordinator leaves, and records a failure if there are any.
pub(crate) fn handle_coordinator_stopped(
    queue: &Queue<'_>,
    tool_session: &ToolSession,
) -> Result<(), Abort> {
    if trigger_executable_runs(queue, &tool_session.workspace, Trigger::CoordinatorStopped)? {
        store::record_failure(
            queue.db,
            &tool_session.workspace,
            tool_session.cause.as_deref().unwrap_or_default(),
        )?;
    }
    Ok(())
}

/// Inserts a trigger for each eligible, executable run of `workspace`. Returns whether there is
/// one.
fn trigger_executable_runs(
    queue: &Queue<'_>,
    workspace: &Path,
    trigger: Trigger,
) -> Result<bool, Abort> {
    let tasks = queue.list_active_assigned_tasks(Some(workspace))?;
    let runs = tasks
        .iter()
        .rev()
        .filter(|task| bootstrap::is_eligible(task))
        .filter_map(Task::get_open_run);
    let runs: Vec<_> = runs.filter(|run| run.status.is_executable()).collect();
    runs.iter().try_for_each(|run| store::insert_trigger(queue.db, workspace, run.id, trigger))?;
    Ok(!runs.is_empty())
}

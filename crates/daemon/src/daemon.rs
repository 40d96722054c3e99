//! Wiring: constructs the services, connects them, and runs their loops.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use midwatch_api::{Result, RunId};
use midwatch_config::Home;
use midwatch_coordinator::{CoordinatorObserver, CoordinatorService};
use midwatch_dashboard::LoginTokens;
use midwatch_heartbeat::{HeartbeatObserver, HeartbeatService};
use midwatch_runtime::timer::{self, Timer};
use midwatch_runtime::{Intent, Runtime, gc, hooks, inbox};
use midwatch_store::Durability;
use midwatch_supervisor::{SessionIntent, SessionService};
use midwatch_tasks::{CheckIntent, TaskObserver, TaskService};
use midwatch_workflow_runner::{WorkflowIntent, WorkflowService};
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;

use crate::listener::Listener;
use crate::rebuild;
use crate::tools::handlers::WorkerTools;

/// How long each step of recovery that depends on a worker or an engine may delay the start.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(3);

/// The services of one home, and the state of the daemon's own operations.
pub(crate) struct Daemon {
    pub runtime: Arc<Runtime>,
    pub sessions: Arc<SessionService>,
    pub workflows: Arc<WorkflowService>,
    pub tasks: Arc<TaskService>,
    pub heartbeats: Arc<HeartbeatService>,
    pub coordinator: Arc<CoordinatorService>,
    pub listener: Listener,
    pub login_tokens: LoginTokens,
    /// Held during garbage collection.
    pub gc_lock: Mutex<()>,
    pub shutdown: Notify,
}

impl Daemon {
    /// Constructs each service from those below it, and then registers the observers through which
    /// a lower service notifies a higher one.
    pub fn open(home: Home) -> Result<Arc<Self>> {
        let runtime = Runtime::open(home)?;
        let sessions = SessionService::new(runtime.clone());
        let workflows = WorkflowService::new(runtime.clone(), sessions.clone());
        let tasks = TaskService::new(runtime.clone(), sessions.clone(), workflows.clone());
        let heartbeats = HeartbeatService::new(runtime.clone(), sessions.clone());
        let coordinator = CoordinatorService::new(
            runtime.clone(),
            sessions.clone(),
            tasks.clone(),
            heartbeats.clone(),
        );
        let daemon = Arc::new(Self {
            runtime,
            sessions,
            workflows,
            tasks,
            heartbeats,
            coordinator,
            listener: Listener::default(),
            login_tokens: LoginTokens::default(),
            gc_lock: Mutex::default(),
            shutdown: Notify::new(),
        });
        daemon.register_observers();
        Ok(daemon)
    }

    fn register_observers(self: &Arc<Self>) {
        let tasks = || Box::new(TaskObserver(self.tasks.clone()));
        let heartbeats = || Box::new(HeartbeatObserver(self.heartbeats.clone()));
        let coordinator = || Box::new(CoordinatorObserver(self.coordinator.clone()));
        self.runtime.register_clock_observers(Box::new([heartbeats(), coordinator(), tasks()]));
        self.sessions.register(
            Box::new([tasks(), coordinator(), heartbeats()]),
            Box::new(WorkerTools(self.clone())),
        );
        self.workflows.register(tasks());
        self.tasks.register(coordinator());
    }

    /// Resumes what the previous daemon left unfinished.
    pub async fn recover(self: &Arc<Self>) -> Result<()> {
        // An unresponsive container engine must not block the daemon's startup.
        timeout(RECOVERY_TIMEOUT, self.roll_back_intents()).await.unwrap_or(Ok(()))?;
        rebuild::rebuild_if_needed(self).await?;
        self.tasks.terminate_orphaned_commands().await;
        self.workflows.recover()?;
        let _ = timeout(RECOVERY_TIMEOUT, self.sessions.recover().await?).await;
        self.tasks.recover_tasks()?;
        // These two steps write to the database. A full disk must not fail the startup, so errors
        // are only logged.
        for result in
            [self.tasks.recover_schedules().await, gc::schedule_first_run(&self.runtime).await]
        {
            result.unwrap_or_else(|error| tracing::error!("{error}"));
        }
        Ok(())
    }

    async fn roll_back_intents(&self) -> Result<()> {
        WorkflowIntent::roll_back_all(&self.workflows, |_| true).await?;
        SessionIntent::roll_back_all(&self.sessions, |_| true).await?;
        CheckIntent::roll_back_all(&self.tasks, |_| true).await
    }

    /// Runs the background loops of all services.
    pub async fn run_services(self: &Arc<Self>) -> Infallible {
        let check_run = |run: &RunId| match run {
            RunId::Workflow(run) => self.workflows.check_log_storage(*run),
            _ => Ok(()),
        };
        let on_recovery = || {
            self.tasks.notify_changed();
            self.coordinator.notify_tool_sessions_due();
        };
        tokio::select! {
            never = hooks::run_queue(&self.runtime) => never,
            never = timer::run_timers(&self.runtime, async |due_timer| self.fire_timer(due_timer).await) => never,
            never = self.coordinator.run() => never,
            never = self.tasks.run() => never,
            never = self.heartbeats.run() => never,
            never = self.runtime.inhibit_sleep() => never,
            never = self.runtime.monitor_storage(check_run, on_recovery) => never,
        }
    }

    /// Routes a due timer to the service that set it.
    async fn fire_timer(self: &Arc<Self>, timer: Timer) -> Result<()> {
        match timer {
            Timer::Workflow(run) => self.workflows.wake_run(run).await?,
            Timer::SessionExpiry(key) => self.coordinator.expire_tool_session(key).await?,
            Timer::ReconcileWorkspace(workspace) => self.coordinator.enqueue_workspace(&workspace),
            Timer::GarbageCollection => crate::gc::start_collection(self).await?,
            Timer::TasksDue => self.tasks.expire_leases_and_backoffs().await?,
            Timer::Schedule(id) => self.tasks.fire_schedule(id).await?,
            Timer::Dispatch => self.tasks.notify_changed(),
            Timer::Wakes => self.heartbeats.notify_due(),
            Timer::Health(session) => self.heartbeats.report_health(session).await?,
            Timer::BackoffExpired(provider) => {
                let close = move |db: &_| inbox::close_expired_backoff(db, provider);
                self.runtime.store.write(Durability::Derived, close).await?;
            }
        }
        Ok(())
    }
}

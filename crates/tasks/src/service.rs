//! [`TaskService`]: its state, its background loops, and the transaction that every task change
//! goes through. The submodules connect tasks to sessions, workflows, git, the inbox and timers.

mod claims;
mod cleanup;
mod cost_limit;
mod create;
mod delegation;
mod dispatch;
mod environment;
mod executor;
mod gc;
mod handlers;
mod inbox_items;
mod merge;
mod merge_subtasks;
mod observers;
mod protection;
mod publishing;
mod recovery;
mod relocation;
mod reservations;
mod restore;
mod results;
mod schedules;
mod scheduling_inputs;
mod secrets;
mod verification;
mod workdir;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use midwatch_api::ops::Environment;
use midwatch_api::{Result, ScheduleId, TaskId};
use midwatch_runtime::operation::Route;
use midwatch_runtime::timer::Timer;
use midwatch_runtime::{LateBound, PostCommit, Reconciler, Runtime, run_uncancellable};
use midwatch_store::{Abort, Connection, Durability, KeyedMutex};
use midwatch_supervisor::SessionService;
use midwatch_verify::CheckoutPool;
use midwatch_workflow_runner::WorkflowService;
use tokio::sync::{OwnedMutexGuard, watch};

pub use self::claims::release_claimed_run;
pub use self::create::{TaskResolver, add_resolved_tasks};
pub use self::delegation::{Delegation, Subtask};
pub use self::observers::TaskObserver;
pub use self::scheduling_inputs::SchedulingInputLoader;
pub use self::verification::CheckIntent;
use crate::{Queue, TaskState, table};

/// The operations on tasks and schedules.
pub const ROUTES: &[&[Route<TaskService>]] =
    &[handlers::ROUTES, results::ROUTES, schedules::ROUTES];

/// Adds, schedules, executes, merges and publishes tasks.
pub struct TaskService {
    runtime: Arc<Runtime>,
    sessions: Arc<SessionService>,
    workflows: Arc<WorkflowService>,
    delegation: LateBound<dyn Delegation>,
    /// Signals that some task has changed.
    changed: watch::Sender<()>,
    /// Held from reading a budget until the turns that it allows are reserved.
    budget_lock: tokio::sync::Mutex<()>,
    running_turns: cost_limit::RunningTurns,

    /// One mutex per kind of operation and directory.
    locks: KeyedMutex<(LockKind, PathBuf)>,
    /// Fires each schedule that is due.
    schedules: Reconciler<ScheduleId>,
    checkouts: CheckoutPool,
    /// Executes the effects of each task's run.
    executors: Reconciler<TaskId>,
    /// Publishes the result of each task whose pull request is due.
    publishers: Reconciler<TaskId>,
}

/// A kind of operation that is serialized per directory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum LockKind {
    /// Fetching into a repository. Two fetches would race for one ref.
    Fetch,
    /// Merging into a repository's checkouts.
    Merge,
    /// Preparing, committing or removing one task's worktree.
    Worktree,
    /// Publishing the result of the task that has this worktree.
    Publish,
}

/// The actions to run after a transaction that changed tasks has committed.
#[derive(Default)]
struct PostCommitActions {
    has_changes: bool,
    tasks_with_pending_effect: Vec<TaskId>,
    publishing_tasks: Vec<TaskId>,
}

impl AsRef<Runtime> for TaskService {
    fn as_ref(&self) -> &Runtime {
        &self.runtime
    }
}

impl TaskService {
    /// Creates the service. Call [`register`](Self::register) before any other method.
    pub fn new(
        runtime: Arc<Runtime>,
        sessions: Arc<SessionService>,
        workflows: Arc<WorkflowService>,
    ) -> Arc<Self> {
        Arc::new(Self {
            changed: watch::Sender::default(),
            budget_lock: tokio::sync::Mutex::default(),
            running_turns: cost_limit::RunningTurns::default(),

            locks: KeyedMutex::default(),
            schedules: Reconciler::default(),
            checkouts: CheckoutPool::new(runtime.home.checkouts_directory()),
            executors: Reconciler::default(),
            publishers: Reconciler::default(),
            delegation: LateBound::default(),
            runtime,
            sessions,
            workflows,
        })
    }

    /// Sets the service that coordinates tasks.
    pub fn register(&self, delegation: Box<dyn Delegation>) {
        self.delegation.bind(delegation);
    }

    /// Starts runs, executes their effects and publishes their results.
    pub async fn run(self: &Arc<Self>) -> Infallible {
        let Self { executors, publishers, .. } = &**self;
        tokio::select! {
            never = dispatch::run(self) => never,
            never = self.schedules.run(|id| schedules::reconcile(self.clone(), id)) => never,
            never = executors.run(|id| executor::reconcile(self.clone(), id)) => never,
            never = publishers.run(|id| publishing::reconcile(self.clone(), id)) => never,
        }
    }

    /// Makes the dispatcher and every waiter on a task read the tasks again.
    pub fn notify_changed(&self) {
        self.changed.send_replace(());
    }

    /// Excludes other reservations. Hold the guard from reading a budget until the reservation is stored.
    pub async fn lock_budget(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.budget_lock.lock().await
    }

    async fn acquire_lock(&self, kind: LockKind, directory: &Path) -> OwnedMutexGuard<()> {
        self.locks.lock((kind, directory.to_owned())).await
    }

    /// Reads the state of task `id` from the database. Fails if the task does not exist.
    pub fn load_task(&self, id: TaskId) -> Result<TaskState> {
        self.runtime.store.query(|db| table::get_task(db, id))
    }

    /// Runs `job` in one transaction, and returns once the commit is synced to disk. If `job`
    /// fails, nothing changes.
    pub async fn change_tasks<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&mut Queue<'_>) -> Result<T, Abort> + Send + 'static,
    ) -> Result<T> {
        self.runtime.sync_clock().await?;
        let (service, writer) = (self.clone(), self.clone());
        let job = move |db: &Connection| writer.with_queue(db, job);
        run_uncancellable(async move {
            let (value, post_commit) =
                service.runtime.store.transact(Durability::Synced, job).await?;
            post_commit.run();
            Ok(value)
        })
        .await
    }

    /// Applies `change` to task `id` in a synced transaction, and returns the new state.
    pub(crate) async fn try_update_task(
        self: &Arc<Self>,
        id: TaskId,
        change: impl FnOnce(&mut TaskState) -> Result<()> + Send + 'static,
    ) -> Result<TaskState> {
        self.change_tasks(move |queue| queue.try_update_task(id, change)).await
    }

    /// Like [`try_update_task`](Self::try_update_task), for a `change` that cannot fail.
    pub async fn update_task(
        self: &Arc<Self>,
        id: TaskId,
        change: impl FnOnce(&mut TaskState) + Send + 'static,
    ) -> Result<TaskState> {
        self.change_tasks(move |queue| queue.update_task(id, change)).await
    }

    /// Runs `job` on a queue over the open transaction `db`, and updates delegation state, inbox
    /// items and timers in the same transaction. The caller runs the returned actions after the
    /// commit.
    fn with_queue<T>(
        self: &Arc<Self>,
        db: &Connection,
        job: impl FnOnce(&mut Queue<'_>) -> Result<T, Abort>,
    ) -> Result<(T, PostCommit), Abort> {
        let (mut queue, mut actions) = (Queue::new(db), PostCommitActions::default());
        let value = job(&mut queue)?;
        let delegation_actions = self.delegation.apply_task_changes(&mut queue)?;
        for change in queue.into_changes() {
            let task = &change.state.task;
            actions.has_changes = true;
            inbox_items::update_inbox_item(self, db, &change)?;
            if let Some(due) = change.state.get_due_time() {
                Timer::TasksDue.set_no_later_than(db, due)?;
            }
            actions
                .tasks_with_pending_effect
                .extend(change.state.has_pending_effect().then_some(task.id));
            actions.publishing_tasks.extend(task.is_publishing.then_some(task.id));
        }
        let service = self.clone();
        let own_actions = PostCommit::new(move || service.run_post_commit_actions(&actions));
        Ok((value, [own_actions, delegation_actions].into_iter().collect()))
    }

    fn run_post_commit_actions(&self, actions: &PostCommitActions) {
        actions.tasks_with_pending_effect.iter().for_each(|&id| self.executors.mark_dirty(id));
        actions.publishing_tasks.iter().for_each(|&id| self.publishers.mark_dirty(id));

        if actions.has_changes {
            self.changed.send_replace(());
        }
    }

    /// Waits until `predicate` is true of task `id`, and returns that state. Cancel-safe.
    pub(crate) async fn wait_for_task(
        &self,
        id: TaskId,
        predicate: impl Fn(&TaskState) -> bool,
    ) -> Result<TaskState> {
        let mut changed = self.changed.subscribe();
        loop {
            let state = self.load_task(id)?;
            if predicate(&state) {
                return Ok(state);
            }
            // `self` owns the sender, so `changed()` cannot fail.
            drop(changed.changed().await);
        }
    }

    /// Expires the leases and backoffs that are due, and sets the timer for the next due time.
    pub async fn expire_leases_and_backoffs(self: &Arc<Self>) -> Result<()> {
        self.change_tasks(|queue| {
            queue.expire_leases_and_backoffs()?;
            let next = table::find_next_due_time(queue.db)?;
            Ok(next.map_or(Ok(()), |due| Timer::TasksDue.set(queue.db, due))?)
        })
        .await
    }
}

/// Returns `environment` without the variables that bind git to the caller's repository, so that it
/// can be used in other directories.
pub(crate) fn without_git_env(mut environment: Environment) -> Environment {
    midwatch_git::remove_repository_variables(&mut environment);
    environment
}

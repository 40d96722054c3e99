//! Mutates tasks within one transaction, and propagates each change to the affected tasks.

use std::collections::BTreeSet;
use std::path::Path;

use midwatch_api::task::ops::TaskAction;
use midwatch_api::task::{
    Assignee, Blocker, Claimant, RequiredAction, Task, TaskEvent, TaskRunId, TaskSpec, TaskStatus,
};
use midwatch_api::{Code, IdempotencyKey, TaskId, clock, limits};
use midwatch_config::Config;
use midwatch_store::{Abort, Connection};
use midwatch_verify::Failure;

use crate::table::{self, TaskFilter};
use crate::{Credential, Lease, TaskState};

type Result<T> = std::result::Result<T, Abort>;

/// After this many consecutive tasks fail with the same fingerprint, the workspace's other tasks
/// are blocked.
const MAX_CONSECUTIVE_FAILURES: u32 = 3;

/// Fails if `title` is empty or invalid, or if `title` or `description` exceeds its size limit.
pub fn validate_task_text(title: &str, description: &str) -> midwatch_api::Result<()> {
    let title = title.trim();
    if title.is_empty() {
        return Err(Code::Usage.with_message("the title is empty"));
    }
    let length = limits::TITLE.check("the title", title.chars().count());
    length.map_err(|error| error.hint("Put the rest in the description."))?;
    limits::check_argument("the title", title)?;
    limits::DESCRIPTION.check("the description", description.len())
}

/// One mutation of one task in a transaction.
#[derive(Debug)]
pub struct TaskChange {
    /// The task's state after the mutation.
    pub state: TaskState,
    /// The events that the mutation recorded.
    pub events: Vec<TaskEvent>,
    /// The user action that the task required before the mutation.
    pub previous_required_action: Option<RequiredAction>,
}

/// The task queue within one transaction. Collects every change that is made through it.
pub struct Queue<'a> {
    /// The connection of the open transaction.
    pub db: &'a Connection,
    changes: Vec<TaskChange>,
}

impl<'a> Queue<'a> {
    /// Creates a queue on the open transaction `db`.
    pub fn new(db: &'a Connection) -> Self {
        Self { db, changes: Vec::new() }
    }

    /// Returns the changes made so far, oldest first.
    pub fn changes(&self) -> &[TaskChange] {
        &self.changes
    }

    /// Returns all changes, oldest first.
    pub fn into_changes(self) -> Vec<TaskChange> {
        self.changes
    }

    /// Runs `job` in a savepoint that is rolled back, and returns its result.
    pub fn dry_run<T>(&self, job: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.db.execute_batch("SAVEPOINT dry_run")?;
        let result = job(&mut Self::new(self.db));
        self.db.execute_batch("ROLLBACK TO dry_run; RELEASE dry_run")?;
        result
    }

    /// Adds a task, unless one with `spec.key` exists. Returns the task and whether it is new.
    /// Dependencies must exist already, so they cannot form a cycle.
    pub fn add_task(
        &mut self,
        mut spec: TaskSpec,
        mut blockers: BTreeSet<Blocker>,
    ) -> Result<(Task, bool)> {
        if let Some(key) = &spec.key
            && let Some(existing) = table::find_by_key(self.db, spec.workspace.as_deref(), key)?
        {
            return Ok((existing.task, false));
        }
        let mut seen = BTreeSet::new();
        spec.after.retain(|&id| seen.insert(id));
        limits::DEPENDENCIES.check("`after`", spec.after.len())?;
        let (mut waiting_for, mut failed_dependencies) = (BTreeSet::new(), Vec::new());
        for &id in &spec.after {
            // Read only the status: loading every dependency's state takes quadratic time in a
            // dense graph.
            let status = match table::find_status(self.db, id)? {
                Some(status) => status,
                None => table::get_task(self.db, id)?.task.status,
            };
            waiting_for.extend((status != TaskStatus::Completed).then_some(id));
            failed_dependencies
                .extend(matches!(status, TaskStatus::Canceled | TaskStatus::Failed).then_some(id));
        }
        if let Some(parent) = spec.parent {
            blockers.extend(table::get_task(self.db, parent)?.task.blockers.get(&Blocker::Paused));
            let ancestors = table::list_path_to_root(self.db, parent)?;
            limits::TASK_DEPTH.check("the nesting of tasks", ancestors.len() + 1)?;
            if let Some(ancestor) = ancestors.iter().find(|id| waiting_for.contains(id)) {
                let message =
                    format!("dependency cycle: a subtask cannot depend on its ancestor {ancestor}");
                return Err(Code::Usage.with_message(message).into());
            }
        }
        let mut task_state = TaskState::new(spec, blockers, waiting_for, clock::now());
        for id in failed_dependencies {
            task_state.on_dependency_failed(id);
        }
        table::insert_task(self.db, &task_state.task)?;
        Ok((self.save_task(task_state, None)?.task.clone(), true))
    }

    /// Applies `change` to the task `id`, and updates its dependents. Returns the task's new state.
    pub fn try_update_task(
        &mut self,
        id: TaskId,
        change: impl FnOnce(&mut TaskState) -> midwatch_api::Result<()>,
    ) -> Result<TaskState> {
        let mut task_state = table::get_task(self.db, id)?;
        let (previous_status, previous_required_action) =
            (task_state.task.status, task_state.task.get_required_action());
        change(&mut task_state)?;
        let task_state = self.save_task(task_state, previous_required_action)?.clone();
        self.propagate_status_change(&task_state.task, previous_status).map(|()| task_state)
    }

    fn propagate_status_change(&mut self, task: &Task, previous_status: TaskStatus) -> Result<()> {
        if previous_status == task.status {
            return Ok(());
        }
        if task.status == TaskStatus::Canceled {
            self.mark_dependency_failed(task.id)?;
        } else if matches!(previous_status, TaskStatus::Canceled | TaskStatus::Failed) {
            self.notify_dependents(task.id, TaskState::on_dependency_retried)?;
        }
        match (previous_status, task.status) {
            (_, TaskStatus::Completed) => {
                self.notify_dependents(task.id, TaskState::on_dependency_completed)?;
                self.update_failure_streak(task)
            }
            (_, TaskStatus::Failed) => self.update_failure_streak(task),
            (TaskStatus::Completed, _) => self.mark_stale(task.id),
            _ => Ok(()),
        }
    }

    /// Notifies the dependents of the task `id` that it is not expected to complete.
    pub fn mark_dependency_failed(&mut self, id: TaskId) -> Result<()> {
        self.notify_dependents(id, TaskState::on_dependency_failed)
    }

    fn notify_dependents(&mut self, id: TaskId, notify: fn(&mut TaskState, TaskId)) -> Result<()> {
        for dependent in table::list_dependents(self.db, id)? {
            self.update_task(dependent, |task_state| notify(task_state, id))?;
        }
        Ok(())
    }

    /// Like [`try_update_task`](Self::try_update_task), for a `change` that cannot fail.
    pub fn update_task(
        &mut self,
        id: TaskId,
        change: impl FnOnce(&mut TaskState),
    ) -> Result<TaskState> {
        self.try_update_task(id, |task_state| {
            change(task_state);
            Ok(())
        })
    }

    /// Like [`try_update_task`](Self::try_update_task), for a `change` that may affect the task's key,
    /// name or priority, which have columns of their own.
    pub(crate) fn edit_task(
        &mut self,
        id: TaskId,
        change: impl FnOnce(&mut TaskState) -> midwatch_api::Result<()>,
    ) -> Result<TaskState> {
        let task_state = self.try_update_task(id, change)?;
        table::update_spec_columns(self.db, &task_state.task)?;
        Ok(task_state)
    }

    /// Applies `action` to the task `id` and, except for approve and retry, to its descendants.
    /// Returns the ids of those tasks, starting with `id`. A retry takes its defaults from `config`.
    pub fn apply_action(
        &mut self,
        id: TaskId,
        action: TaskAction,
        key: Option<IdempotencyKey>,
        config: &Config,
    ) -> Result<Vec<TaskId>> {
        let apply = |task_state: &mut TaskState| {
            match action {
                TaskAction::Start => task_state.start(),
                TaskAction::Pause => task_state.pause(),
                TaskAction::Cancel => task_state.cancel(),
                TaskAction::Approve => task_state.approve()?,
                TaskAction::Retry => {
                    task_state.refresh_defaults(config);
                    task_state.retry()?;
                }
            }
            Ok(())
        };
        let is_single_task = matches!(action, TaskAction::Approve | TaskAction::Retry);
        let affected_ids =
            if is_single_task { vec![id] } else { table::list_subtree(self.db, id)? };
        for &id in &affected_ids {
            self.try_update_task(id, |task_state| task_state.apply_once(key, apply))?;
        }
        Ok(affected_ids)
    }

    /// Claims the next unassigned task with `lease`. If `workspace` is given, only global tasks and
    /// tasks of that workspace are considered.
    pub fn claim_next(
        &mut self,
        workspace: Option<&Path>,
        lease: &Lease,
    ) -> Result<Option<TaskState>> {
        while let Some(id) = table::find_next_unassigned(self.db, workspace)? {
            let task = table::get_task(self.db, id)?.task;
            if table::find_directory_user(self.db, &task)?.is_some_and(|user| user.is_daemon) {
                return Ok(None);
            }
            let task_state = self.try_update_task(id, |task_state| {
                if task_state.task.spec.is_stopped_at(task_state.now) {
                    task_state.add_blocker(Blocker::StopTime);
                    return Ok(());
                }
                task_state.claim_run(Claimant::Token, Some(lease.clone())).map(drop)
            })?;
            if task_state.get_lease_owner().is_some() {
                return Ok(Some(task_state));
            }
        }
        Ok(None)
    }

    /// Applies `change` if `credential` owns `run`, unless a request with the idempotency key `key`
    /// has already been applied.
    pub fn update_as_owner(
        &mut self,
        run: TaskRunId,
        credential: &Credential,
        key: Option<IdempotencyKey>,
        change: impl FnOnce(&mut TaskState),
    ) -> Result<TaskState> {
        self.try_update_task(run.task, |task_state| {
            task_state.apply_once(key, |task_state| {
                task_state.authorize(run, credential).map(|()| change(task_state))
            })
        })
    }

    /// Blocks `task`, and the workspace's other waiting tasks whose preflight has the same inputs.
    pub fn block_on_preflight(&mut self, task: &Task, failure: &Failure) -> Result<()> {
        let get_inputs = |spec: &TaskSpec| {
            let isolation = (spec.options.backend.clone(), spec.options.sandbox);
            (spec.base.clone(), spec.rules.verify.clone(), isolation)
        };
        let mut affected = self.list_active_assigned_tasks(task.spec.workspace.as_deref())?;
        // A task with dependencies starts from another commit.
        affected.retain(|other| {
            other.id == task.id
                || other.spec.after == task.spec.after
                    && get_inputs(&other.spec) == get_inputs(&task.spec)
        });
        for other in affected {
            self.update_task(other.id, |task_state| {
                task_state.block_on_preflight(failure.clone());
            })?;
        }
        Ok(())
    }

    /// Requeues all runs that `owner` has claimed.
    pub fn release_all(&mut self, owner: &Credential) -> Result<()> {
        for id in table::list_claimed_by(self.db, owner)? {
            self.update_task(id, TaskState::release)?;
        }
        Ok(())
    }

    /// Expires one batch of the leases and retry backoffs that are due.
    pub fn expire_leases_and_backoffs(&mut self) -> Result<()> {
        for id in table::list_due_tasks(self.db, clock::now())? {
            self.update_task(id, TaskState::expire_if_due)?;
        }
        Ok(())
    }

    /// Adjusts all leases and retry backoffs after the wall clock jumped by `jump`.
    pub fn shift_due_times(&mut self, jump: jiff::SignedDuration) -> Result<()> {
        for id in table::list_with_due_time(self.db)? {
            self.update_task(id, |task_state| task_state.shift_due_times(jump))?;
        }
        Ok(())
    }

    /// Returns the tasks of `workspace` that have an assignee and are ready, blocked or in
    /// progress.
    pub fn list_active_assigned_tasks(&self, workspace: Option<&Path>) -> Result<Vec<Task>> {
        let (workspace_key, mut tasks) = (table::to_workspace_key(workspace), Vec::new());
        for status in [TaskStatus::Ready, TaskStatus::Blocked, TaskStatus::InProgress] {
            let filter = TaskFilter {
                workspace_key: Some(&workspace_key),
                status: Some(status),
                ..TaskFilter::default()
            };
            tasks.extend(
                table::list_tasks(self.db, filter, None)?
                    .into_iter()
                    .map(|task_state| task_state.task),
            );
        }
        tasks.retain(|task| task.spec.assignee != Assignee::Unassigned);
        Ok(tasks)
    }

    fn save_task(
        &mut self,
        mut task_state: TaskState,
        previous_required_action: Option<RequiredAction>,
    ) -> Result<&TaskState> {
        table::update_task(self.db, &task_state)?;
        let events = task_state.unsaved_events.drain(..).map(|record| record.event).collect();
        Ok(&self
            .changes
            .push_mut(TaskChange { state: task_state, events, previous_required_action })
            .state)
    }

    fn mark_stale(&mut self, reopened: TaskId) -> Result<()> {
        let (mut pending, mut seen) = (table::list_dependents(self.db, reopened)?, BTreeSet::new());
        while let Some(id) = pending.pop() {
            let mut is_stale = false;
            if seen.insert(id) {
                self.update_task(id, |task_state| {
                    is_stale = task_state.on_dependency_reopened(reopened);
                })?;
            }
            if is_stale {
                pending.extend(table::list_dependents(self.db, id)?);
            }
        }
        Ok(())
    }

    /// Updates the workspace's failure streak, and blocks its other tasks when the streak reaches a
    /// multiple of the limit. Identical failures likely share a cause, so more runs would waste
    /// budget.
    fn update_failure_streak(&mut self, task: &Task) -> Result<()> {
        if task.spec.assignee == Assignee::Unassigned {
            return Ok(());
        }
        let workspace = task.spec.workspace.as_deref();
        let sql = "INSERT INTO failure_streaks VALUES (?1, ?2, 1) ON CONFLICT DO UPDATE
                   SET length = iif(fingerprint = ?2, length + 1, 1), fingerprint = ?2
                   RETURNING length";
        let values = (table::to_workspace_key(workspace), compute_failure_fingerprint(task));
        let streak_length: u32 =
            self.db.prepare_cached(sql)?.query_row(values, |row| row.get(0))?;
        if task.status == TaskStatus::Failed
            && streak_length.is_multiple_of(MAX_CONSECUTIVE_FAILURES)
        {
            for other in self.list_active_assigned_tasks(workspace)? {
                self.update_task(other.id, |task_state| task_state.add_blocker(Blocker::Failures))?;
            }
        }
        Ok(())
    }
}

/// Returns the last run's error and output without the task id and digits, which differ between
/// otherwise identical failures.
fn compute_failure_fingerprint(task: &Task) -> String {
    let run = task.runs.last();
    let error = run.and_then(|run| run.error.as_ref()).map_or("", |error| &error.message);
    let output = run.and_then(|run| run.output.as_deref()).unwrap_or_default();
    let text = format!("{error}\n{output}").replace(&task.id.to_string(), "");
    text.replace(|character: char| character.is_ascii_digit(), "")
}

//! The environment of a task. It is the one that the task was added with, until the user changes it.

use std::sync::Arc;

use midwatch_api::ops::{Environment, EnvironmentId};
use midwatch_api::task::ops::TaskAction;
use midwatch_api::task::{Blocker, Task};
use midwatch_api::{IdempotencyKey, Result, TaskId};
use midwatch_runtime::environments::{
    EnvironmentKey, RestoredEnvironment, env_or_login_shell, list_changed_variables,
};
use midwatch_store::{Abort, Connection, Json, Select, rusqlite};

use super::{TaskService, without_git_env};
use crate::{Queue, TaskState, table};

/// Stands for the missing variables if the environment's file is gone, so that their names are unknown.
const ALL_VARIABLES: &str = "all variables";

/// What a request takes from the environment of its caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum EnvironmentUse {
    /// Nothing, because the request starts no work.
    Nothing,
    /// The variables that the task has lost.
    Missing,
    /// Like `Missing`. A task that already waits for variables then does without the others.
    MissingOrWaive,
    /// Like `Missing` if the task has lost any. Otherwise every variable that the caller has.
    Corrections,
}

impl From<TaskAction> for EnvironmentUse {
    fn from(action: TaskAction) -> Self {
        match action {
            TaskAction::Pause | TaskAction::Cancel => Self::Nothing,
            TaskAction::Approve => Self::Missing,
            TaskAction::Start => Self::MissingOrWaive,
            TaskAction::Retry => Self::Corrections,
        }
    }
}

/// Returns the environment that a task has after a request. `stored` is its current one, and
/// `is_waiting` is whether the user has been told of the variables that it lacks.
fn apply_caller_environment(
    mut stored: RestoredEnvironment,
    is_waiting: bool,
    environment_use: EnvironmentUse,
    caller: &Environment,
) -> RestoredEnvironment {
    let is_complete = stored.missing.is_empty() && !is_waiting;
    if stored.missing == [ALL_VARIABLES] && !caller.0.is_empty() {
        return RestoredEnvironment { available: caller.clone(), missing: Vec::new() };
    }
    stored.fill_from(caller);
    match environment_use {
        EnvironmentUse::MissingOrWaive if is_waiting => stored.missing.clear(),
        EnvironmentUse::Corrections if is_complete => stored.available.0.extend(caller.0.clone()),
        _ => {}
    }
    stored
}

impl TaskService {
    /// Returns the environment of task `id`, or a login shell's if it was added without one. Fails with
    /// the names of the variables that it has lost.
    pub async fn get_task_environment(&self, id: TaskId) -> Result<Arc<Environment>> {
        let stored = self.restore_environment(&self.load_task(id)?.task).await?;
        let environment = stored.map(RestoredEnvironment::require_complete).transpose()?;
        env_or_login_shell(environment).await.map(Arc::new)
    }

    /// Returns the variables of `task` that are known without running a login shell.
    pub(super) fn get_known_variables(&self, task: &Task) -> Environment {
        let key = task.spec.environment_id.clone().map(EnvironmentKey::Tasks);
        let stored = key.and_then(|key| self.runtime.environment_store.load(&key).ok()?);
        stored.unwrap_or_default().available
    }

    /// Returns the environment in which a request runs the check of `task`: the task's own, with the
    /// variables that it has lost taken from `caller`.
    pub(super) async fn get_check_environment(
        &self,
        task: &Task,
        caller: &Environment,
    ) -> Result<Environment> {
        let Some(stored) = self.restore_environment(task).await? else { return Ok(caller.clone()) };
        apply_caller_environment(stored, false, EnvironmentUse::Missing, caller).require_complete()
    }

    /// Returns the stored environment of `task`, or `None` if it was added without one.
    pub(super) async fn restore_environment(
        &self,
        task: &Task,
    ) -> Result<Option<RestoredEnvironment>> {
        let Some(id) = task.spec.environment_id.clone() else { return Ok(None) };
        let restored =
            match self.runtime.environment_store.restore(&EnvironmentKey::Tasks(id)).await {
                Err(error) if self.runtime.is_outage(&error) => return Err(error),
                restored => restored
                    .inspect_err(|error| tracing::warn!("{}: {error}", task.id))
                    .unwrap_or_default(),
            };
        let create_lost =
            || RestoredEnvironment { missing: vec![ALL_VARIABLES.into()], ..<_>::default() };
        Ok(Some(restored.unwrap_or_else(create_lost)))
    }

    /// Runs `job`, a request about task `id`, and in the same transaction applies what the request takes
    /// from the environment of its `caller`. If `job` fails, the environment stays as it was.
    ///
    /// A retry of a task that only waits for its variables supplies them, and does not run `job`.
    pub(super) async fn change_task_with_environment<T: Default + Send + 'static>(
        self: &Arc<Self>,
        id: TaskId,
        key: Option<IdempotencyKey>,
        (environment_use, caller): (EnvironmentUse, Environment),
        job: impl FnOnce(&mut Queue<'_>) -> Result<T, Abort> + Send + 'static,
    ) -> Result<T> {
        if environment_use == EnvironmentUse::Nothing {
            return self.change_tasks(job).await;
        }
        let (task, caller) = (self.load_task(id)?.task, without_git_env(caller));
        // A task that was added without an environment has none to keep.
        let stored = self.restore_environment(&task).await?;
        let (stored, service) = (stored.unwrap_or_default(), self.clone());
        let offered = caller.clone();
        let change = self.change_tasks(move |queue| {
            let state = table::get_task(queue.db, id)?;
            if state.has_applied_key(key) {
                return job(queue);
            }
            let is_waiting = state.is_waiting_for_environment();
            let next =
                apply_caller_environment(stored.clone(), is_waiting, environment_use, &caller);
            let value = if is_waiting && environment_use == EnvironmentUse::Corrections {
                let hint =
                    format!("Set them and retry, or run without them: `midwatch task start {id}`.");
                next.clone().require_complete().map_err(|error| error.hint(hint))?;
                queue.try_update_task(id, |state| state.apply_once(key, |_| Ok(())))?;
                T::default()
            } else {
                job(queue)?
            };
            if next.missing.is_empty() {
                service.replace_environment(queue, &state, &stored, &next.available)?;
            }
            Ok(value)
        });
        change.await.inspect(|_| self.runtime.environment_store.offer_secrets(&offered))
    }

    /// Gives the task in `state`, whose environment is `old`, the complete environment `new`.
    fn replace_environment(
        &self,
        queue: &mut Queue<'_>,
        state: &TaskState,
        old: &RestoredEnvironment,
        new: &Environment,
    ) -> Result<(), Abort> {
        let mut changed = list_changed_variables(&old.available, new);
        changed.extend(old.missing.iter().filter(|name| new.get(name).is_none()).cloned());
        if !changed.is_empty() || old.available != *new {
            let id = self.runtime.environment_store.save_for_tasks(new)?;
            queue.update_task(state.task.id, |state| state.set_environment(id, changed))?;
        }
        if state.is_waiting_for_environment() {
            queue.update_task(state.task.id, TaskState::resume_with_environment)?;
        }
        Ok(())
    }

    /// Unblocks each task whose environment is complete again: now, and whenever a caller has supplied a
    /// missing secret.
    pub(super) async fn resume_waiting_tasks(self: Arc<Self>) {
        let mut recovered = self.runtime.environment_store.watch_recoveries();
        loop {
            if let Err(error) = self.resume_complete_tasks().await {
                tracing::error!("cannot resume the tasks that wait for variables: {error}");
            }
            if recovered.changed().await.is_err() {
                return;
            }
        }
    }

    async fn resume_complete_tasks(self: &Arc<Self>) -> Result<()> {
        for id in self.runtime.store.read(list_waiting_tasks)? {
            let stored = self.restore_environment(&self.load_task(id)?.task).await?;
            if stored.is_none_or(|stored| stored.missing.is_empty()) {
                self.update_task(id, TaskState::resume_with_environment).await?;
            }
        }
        Ok(())
    }

    /// Removes the environments that only tasks without a history have. Call it in a transaction.
    pub(super) fn remove_unused_environments(&self, db: &Connection) -> Result<(), Abort> {
        let sql = "SELECT DISTINCT state ->> '$.task.environment_id' FROM tasks
                   WHERE NOT is_history_deleted AND state ->> '$.task.environment_id' NOT NULL";
        let used = db.select_column(sql, [])?.into_iter().map(EnvironmentId).collect();
        Ok(self.runtime.environment_store.retain_for_tasks(&used)?)
    }
}

fn list_waiting_tasks(db: &Connection) -> rusqlite::Result<Vec<TaskId>> {
    let sql = "SELECT tasks.id FROM tasks, json_each(state, '$.task.gates')
               WHERE status = 'blocked' AND value = ? ->> '$'";
    db.select_text_column(sql, [Json(Blocker::Environment)])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_environment(text: &str) -> Environment {
        let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
        Environment(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn request_takes_only_what_it_is_meant_to_from_its_caller() {
        use EnvironmentUse::{Corrections, Missing, MissingOrWaive};
        let caller = parse_environment("A=caller KEY=caller");
        for (environment_use, missing, is_waiting, expected, expected_missing) in [
            (Missing, &[][..], false, "A=own B=own", &[][..]),
            (MissingOrWaive, &[], false, "A=own B=own", &[]),
            (Corrections, &[], false, "A=caller B=own KEY=caller", &[]),
            (Corrections, &[], true, "A=own B=own", &[]),
            (Corrections, &["KEY"], false, "A=own B=own KEY=caller", &[]),
            (Missing, &["KEY", "TOKEN"], true, "A=own B=own KEY=caller", &["TOKEN"]),
            (MissingOrWaive, &["TOKEN"], false, "A=own B=own", &["TOKEN"]),
            (MissingOrWaive, &["TOKEN"], true, "A=own B=own", &[]),
            (Missing, &[ALL_VARIABLES], false, "A=caller KEY=caller", &[]),
        ] {
            let missing = missing.iter().map(|&name| name.to_owned()).collect();
            let stored =
                RestoredEnvironment { available: parse_environment("A=own B=own"), missing };
            let next = apply_caller_environment(stored, is_waiting, environment_use, &caller);
            assert_eq!(next.available.0, parse_environment(expected).0, "{environment_use:?}");
            assert_eq!(next.missing, expected_missing);
        }
    }
}

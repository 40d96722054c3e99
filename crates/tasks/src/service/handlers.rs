//! Handlers of the operations on tasks and their runs, and lookup of tasks by id prefix or name.

mod edit;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use futures_util::Stream;
use futures_util::stream::try_unfold;
use midwatch_api::ops::{Environment, check_prompt};
use midwatch_api::task::ops::{
    AddTask, AddedTask, Claim, ClaimNext, CompleteRun, ControlTask, EditTask, FailRun,
    GetTaskStatus, ImportTasks, ImportedTasks, LeaseRef, ListTasks, ReadTaskLog, ReleaseRun,
    RenewRun, SendToTask, ShowTask, TaskAction,
};
use midwatch_api::task::{Task, TaskSnapshot, TaskStatus};
use midwatch_api::usage::{GetUsage, Grouping, UsageRow};
use midwatch_api::{Code, Result, RunId, Seq, SessionId, clock};
use midwatch_auth::Caller;
use midwatch_budget::ledger;
use midwatch_config::find_workspace_root;
use midwatch_runtime::operation::{Handler, Route, StreamHandler};
use midwatch_runtime::resolve::RunMatches;
use midwatch_store::Connection;

use super::create::{self, TaskResolver};
use super::environment::EnvironmentUse;
use super::scheduling_inputs::SchedulingInputLoader;
use super::{TaskService, without_git_env};
use crate::plan::ImportedKeys;
use crate::table::{self, TaskFilter};
use crate::{Credential, Queue};

pub(super) const ROUTES: &[Route<TaskService>] = &[
    Route::unary::<AddTask>(),
    Route::unary::<ImportTasks>(),
    Route::unary::<ListTasks>(),
    Route::unary::<ShowTask>(),
    Route::unary::<GetTaskStatus>(),
    Route::streaming::<ReadTaskLog>(),
    Route::unary::<ControlTask>(),
    Route::unary::<EditTask>(),
    Route::unary::<SendToTask>(),
    Route::unary::<ClaimNext>(),
    Route::unary::<RenewRun>(),
    Route::unary::<CompleteRun>(),
    Route::unary::<FailRun>(),
    Route::unary::<ReleaseRun>(),
    Route::unary::<GetUsage>(),
];

const DEFAULT_USAGE_DAYS: u32 = 30;

impl TaskService {
    /// Returns the tasks whose id starts with `target` or whose name is `target`. A name is looked
    /// up first in the workspace of `directory`.
    pub fn find_matches(&self, target: &str, directory: Option<&Path>) -> Result<RunMatches> {
        let list_by_name = |scope: Option<&str>| {
            self.runtime.store.read(|db| table::list_by_name(db, target, scope))
        };
        let (mut found, mut ambiguous_ids) = (list_by_name(None)?, Vec::new());
        // Imported names, such as `issue-1`, are unique only within a workspace.
        if let [newer, older] = &found[..] {
            let scope = directory
                .map(|directory| table::to_workspace_key(Some(&find_workspace_root(directory))));
            let in_workspace =
                scope.map(|scope| list_by_name(Some(&scope))).transpose()?.unwrap_or_default();
            if in_workspace.is_empty() && newer.task.spec.workspace != older.task.spec.workspace {
                ambiguous_ids = vec![RunId::Task(newer.task.id), RunId::Task(older.task.id)];
            }
            found = if in_workspace.is_empty() { found } else { in_workspace };
        }
        let prefixed = self.runtime.store.read(|db| table::list_ids_with_prefix(db, target))?;
        Ok(RunMatches {
            by_prefix: prefixed.into_iter().map(RunId::Task).collect(),
            by_name: found
                .into_iter()
                .map(|state| (state.task.added_at, RunId::Task(state.task.id)))
                .collect(),
            ambiguous: ambiguous_ids,
        })
    }

    /// Fails with [`Code::SessionBusy`] if `session` is executing a task's run. A user's turn after
    /// the task's turn would edit files while the task's work is being committed.
    pub(crate) fn require_no_claimed_run(&self, session: SessionId) -> Result<()> {
        for id in self.runtime.store.read(|db| table::list_claimed_by(db, &Credential::Daemon))? {
            if self
                .load_task(id)?
                .task
                .get_open_run()
                .is_some_and(|run| run.session == Some(session))
            {
                let error =
                    Code::SessionBusy.with_message(format!("{session} is running the task {id}"));
                return Err(error.hint(format!("Tell the task: `midwatch send {id} TEXT`.")));
            }
        }
        Ok(())
    }
}

impl Handler<AddTask> for TaskService {
    async fn handle(self: Arc<Self>, request: AddTask, _: Caller) -> Result<AddedTask> {
        self.add_task(request.task, without_git_env(request.environment)).await
    }
}

impl Handler<ImportTasks> for TaskService {
    async fn handle(self: Arc<Self>, request: ImportTasks, _: Caller) -> Result<ImportedTasks> {
        let (environment, mut prepared) = (without_git_env(request.environment), Vec::new());
        let mut resolver = TaskResolver::new(&self, environment.clone());
        let keys = ImportedKeys::new(&request.tasks);
        for task in request.tasks {
            prepared.push(resolver.resolve_task(task).await?);
        }
        let (service, is_dry_run) = (self.clone(), request.dry_run);
        let add = move |queue: &mut Queue<'_>| {
            let no_environment = Environment::default();
            let import = |queue: &mut Queue<'_>, environment| {
                keys.update_existing_tasks(queue)?;
                create::add_resolved_tasks(&service, queue, prepared, environment)
            };
            if is_dry_run {
                queue.dry_run(|queue| import(queue, &no_environment))
            } else {
                import(queue, &environment)
            }
        };
        let mut tasks = self.change_tasks(add).await?;
        let warnings: BTreeSet<_> =
            tasks.iter_mut().flat_map(|added| added.warnings.drain(..)).collect();
        let new_tasks = tasks.iter().filter(|added| added.is_new).map(|added| &added.task);
        let warnings = warnings
            .into_iter()
            .chain(SchedulingInputLoader::new(&self)?.describe_budget_shortfall(new_tasks))
            .collect();
        Ok(ImportedTasks { tasks, warnings })
    }
}

impl Handler<ListTasks> for TaskService {
    async fn handle(self: Arc<Self>, request: ListTasks, _: Caller) -> Result<Vec<Task>> {
        let ListTasks { directory, status, parent, retains: retained_work, page } = request;
        let scope = directory
            .map(|directory| table::to_workspace_key(Some(&find_workspace_root(&directory))));
        let filter = TaskFilter { workspace_key: scope.as_deref(), status, parent, retained_work };
        let states = self.runtime.store.read(|db| table::list_tasks(db, filter, Some(page)))?;
        let mut tasks: Vec<_> = states.into_iter().map(|state| state.task).collect();
        self.explain_tasks(&mut tasks).map(|()| tasks)
    }
}

impl Handler<ShowTask> for TaskService {
    async fn handle(self: Arc<Self>, request: ShowTask, _: Caller) -> Result<Task> {
        self.explain_task(self.load_task(request.task)?.task)
    }
}

impl Handler<GetTaskStatus> for TaskService {
    async fn handle(
        self: Arc<Self>,
        request: GetTaskStatus,
        caller: Caller,
    ) -> Result<TaskSnapshot> {
        self.handle(ShowTask { task: request.task }, caller).await.map(Into::into)
    }
}

impl StreamHandler<ReadTaskLog> for TaskService {
    fn stream(
        self: Arc<Self>,
        request: ReadTaskLog,
        _: Caller,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + Send + 'static> {
        let ReadTaskLog { task, after, follow } = request;
        self.load_task(task)?;
        let next = move |(service, last_sent_seq): (Arc<TaskService>, Seq)| async move {
            if follow {
                service.wait_for_task(task, |state| state.task.seq > last_sent_seq).await?;
            }
            let events =
                service.runtime.store.read(|db| table::list_events(db, task, last_sent_seq))?;
            let lines = events.iter().flat_map(|(_, line)| [line.as_bytes(), b"\n"]).flatten();
            Ok(events.last().map(|&(last, _)| (lines.copied().collect(), (service, last))))
        };
        Ok(try_unfold((self, after), next))
    }
}

impl Handler<ControlTask> for TaskService {
    async fn handle(self: Arc<Self>, request: ControlTask, _: Caller) -> Result<Task> {
        let ControlTask { task, action, key, environment } = request;
        let ends_turns = matches!(action, TaskAction::Pause | TaskAction::Cancel);
        let config = self.runtime.load_config();
        let apply = move |queue: &mut Queue<'_>| queue.apply_action(task, action, key, &config);
        let affected_ids = self
            .change_task_with_environment(task, key, (action.into(), environment), apply)
            .await?;
        for id in affected_ids.into_iter().filter(|_| ends_turns) {
            self.wait_for_task(id, |state| {
                state.get_run_state().is_none() || state.get_lease_owner().is_some()
            })
            .await?;
        }
        self.explain_task(self.load_task(task)?.task)
    }
}

impl Handler<SendToTask> for TaskService {
    async fn handle(self: Arc<Self>, request: SendToTask, _: Caller) -> Result<Task> {
        let SendToTask { task, text, key, environment } = request;
        check_prompt(&text)?;
        let reopen = move |queue: &mut Queue<'_>| {
            let add = |state: &mut crate::TaskState| state.add_follow_up(text);
            queue.try_update_task(task, |state| state.apply_once(key, add)).map(drop)
        };
        self.change_task_with_environment(
            task,
            key,
            (EnvironmentUse::Missing, environment),
            reopen,
        )
        .await?;
        self.explain_task(self.load_task(task)?.task)
    }
}

impl Handler<ClaimNext> for TaskService {
    async fn handle(self: Arc<Self>, request: ClaimNext, _: Caller) -> Result<Option<Claim>> {
        self.claim_next(request.directory, request.lease, request.key).await
    }
}

impl Handler<RenewRun> for TaskService {
    async fn handle(self: Arc<Self>, request: RenewRun, _: Caller) -> Result<Task> {
        let (run, credential) =
            (request.lease_ref.run, Credential::from_token(&request.lease_ref.token));
        Ok(self
            .try_update_task(run.task, move |state| {
                state.renew_lease(run, &credential, request.lease)
            })
            .await?
            .task)
    }
}

impl Handler<CompleteRun> for TaskService {
    async fn handle(self: Arc<Self>, request: CompleteRun, _: Caller) -> Result<Task> {
        let LeaseRef { run, token, key } = request.lease_ref;
        let credential = Credential::from_token(&token);
        let mut state = self.submit_run(run, credential.clone(), key, request.summary).await?;
        if state.task.status != TaskStatus::Completed || state.task.is_publishing {
            state = self.wait_for_verification(run, &credential).await?;
        }
        self.explain_task(state.task)
    }
}

impl Handler<FailRun> for TaskService {
    async fn handle(self: Arc<Self>, request: FailRun, _: Caller) -> Result<Task> {
        let LeaseRef { run, token, key } = request.lease_ref;
        self.explain_task(
            self.fail_run(run, Credential::from_token(&token), key, &request.reason).await?.task,
        )
    }
}

impl Handler<ReleaseRun> for TaskService {
    async fn handle(self: Arc<Self>, request: ReleaseRun, _: Caller) -> Result<Task> {
        let LeaseRef { run, token, key } = request.lease_ref;
        self.explain_task(self.release_run(run, Credential::from_token(&token), key).await?.task)
    }
}

impl Handler<GetUsage> for TaskService {
    async fn handle(self: Arc<Self>, request: GetUsage, _: Caller) -> Result<Vec<UsageRow>> {
        let past_day_count = request.days.unwrap_or(DEFAULT_USAGE_DAYS).clamp(1, 36_500) - 1;
        let since = ledger::to_local_date(clock::now())
            .saturating_sub(jiff::Span::new().days(past_day_count));
        self.runtime.store.read(|db: &Connection| {
            let mut rows = ledger::build_usage_report(db, request.by, since)?;
            for row in rows.iter_mut().filter(|_| request.by == Grouping::Task) {
                row.title = table::find_title(db, &row.group)?;
            }
            Ok(rows)
        })
    }
}

//! The handlers of a session's operations on runs. The session's identity replaces the lease token.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use midwatch_api::coordinator::{
    ClaimRun, ClaimedRun, CompleteOwnRun, FailOwnRun, ReleaseOwnRun, RenewOwnRun, ShowTree,
    TaskSummary,
};
use midwatch_api::task::{Claimant, Task, TaskRunId};
use midwatch_api::{Code, Context, IdempotencyKey, Result, SessionId, TaskId};
use midwatch_auth::Caller;
use midwatch_runtime::operation::{Handler, Route};
use midwatch_store::{Abort, Durability};
use midwatch_tasks::{Credential, Queue, table};

use super::CoordinatorService;
use super::delegation::child_tasks;
use super::delegation::outbox::{self, Notification};
use super::delegation::tool_sessions::{self, ToolSession};
use crate::prompt;

pub(crate) const ROUTES: &[Route<CoordinatorService>] = &[
    Route::unary::<ClaimRun>(),
    Route::unary::<RenewOwnRun>(),
    Route::unary::<CompleteOwnRun>(),
    Route::unary::<FailOwnRun>(),
    Route::unary::<ReleaseOwnRun>(),
    Route::unary::<ShowTree>(),
];

/// How long a call waits for a check. Some MCP clients time out a call after a minute.
const CHECK_WAIT_TIMEOUT: Duration = Duration::from_secs(45);

impl Handler<ClaimRun> for CoordinatorService {
    async fn handle(
        self: Arc<Self>,
        request: ClaimRun,
        caller: Caller,
    ) -> Result<Option<ClaimedRun>> {
        let (session, tool_session) = self.require_tool_session(caller)?;
        let claimed = if tool_session.lineage.is_coordinator() {
            self.claim_for_coordinator(session, &tool_session, request.key).await?
        } else {
            self.claim_unassigned_task((session, tool_session), request.key).await?
        };
        let run = claimed
            .as_ref()
            .and_then(|state| state.task.runs.iter().rfind(|run| run.claimant.is_some()));
        let Some((state, run)) = claimed.as_ref().zip(run.map(|run| run.id)) else {
            return Ok(None);
        };
        let subtasks = self.runtime.store.read(|db| child_tasks::list_subtasks(db, run.task))?;
        let children = subtasks
            .iter()
            .map(|subtask| self.load_task_summary(subtask.task))
            .collect::<Result<_>>()?;
        Ok(Some(ClaimedRun {
            run,
            task: run.task,
            prompt: midwatch_tasks::prompt::render_prompt(state, false),
            children,
        }))
    }
}

impl Handler<RenewOwnRun> for CoordinatorService {
    async fn handle(self: Arc<Self>, request: RenewOwnRun, caller: Caller) -> Result<TaskSummary> {
        self.load_task_summary(
            self.resolve_claimed_run(self.require_tool_session(caller)?.0, Some(request.run))?.task,
        )
    }
}

impl Handler<CompleteOwnRun> for CoordinatorService {
    async fn handle(
        self: Arc<Self>,
        request: CompleteOwnRun,
        caller: Caller,
    ) -> Result<TaskSummary> {
        let (CompleteOwnRun { key, run, summary }, (session, tool_session)) =
            (request, self.require_tool_session(caller)?);

        let credential = Credential::Session(session);
        let is_first = self.awaited_verdicts.lock().insert(run.task);
        let awaited = AwaitedVerdict {
            service: self.clone(),
            task: is_first.then_some(run.task),
            workspace: tool_session.workspace,
        };
        self.tasks.submit_run(run, credential, Some(key), summary).await?;
        if is_first {
            let mut verdict = tokio::spawn(self.clone().await_verdict(session, run));
            if let Ok(verdict) = tokio::time::timeout(CHECK_WAIT_TIMEOUT, &mut verdict).await {
                return verdict
                    .context("finish the run")?
                    .and_then(|_| self.load_task_summary(run.task));
            }
            tokio::spawn(async move {
                let verdict = verdict.await.context("finish the run").flatten();
                awaited.service.report_check_result(session, run, verdict).await;
                drop(awaited);
            });
        }
        let reason =
            Some("its check is in progress; end your turn, and you will be told".to_owned());
        Ok(TaskSummary { reason, ..self.load_task_summary(run.task)? })
    }
}

/// While this exists, the coordinator is not reminded of `task`.
struct AwaitedVerdict {
    service: Arc<CoordinatorService>,
    /// `None` if an earlier call waits for the same verdict.
    task: Option<TaskId>,
    workspace: PathBuf,
}

impl Drop for AwaitedVerdict {
    fn drop(&mut self) {
        let service = &self.service;
        self.task.inspect(|task| _ = service.awaited_verdicts.lock().remove(task));
        service.enqueue_workspace(&self.workspace);
    }
}

impl Handler<FailOwnRun> for CoordinatorService {
    async fn handle(self: Arc<Self>, request: FailOwnRun, caller: Caller) -> Result<TaskSummary> {
        let (FailOwnRun { key, run, reason }, (session, _)) =
            (request, self.require_tool_session(caller)?);
        self.tasks.fail_run(run, Credential::Session(session), Some(key), &reason).await?;
        self.record_progress(session, run.task).await?;
        self.load_task_summary(run.task)
    }
}

impl Handler<ReleaseOwnRun> for CoordinatorService {
    async fn handle(
        self: Arc<Self>,
        request: ReleaseOwnRun,
        caller: Caller,
    ) -> Result<TaskSummary> {
        let (ReleaseOwnRun { key, run }, (session, _)) =
            (request, self.require_tool_session(caller)?);
        self.tasks.release_run(run, Credential::Session(session), Some(key)).await?;
        self.load_task_summary(run.task)
    }
}

impl CoordinatorService {
    pub(super) fn load_task_summary(&self, task: TaskId) -> Result<TaskSummary> {
        self.tasks.explain_task(self.tasks.load_task(task)?.task).map(Into::into)
    }

    async fn claim_for_coordinator(
        self: &Arc<Self>,
        session: SessionId,
        tool_session: &ToolSession,
        key: IdempotencyKey,
    ) -> Result<Option<midwatch_tasks::TaskState>> {
        let run = loop {
            let mut claimed_runs = self.list_claimed_runs(session)?.into_iter();
            if let Some(run) = claimed_runs.find(|run| {
                self.tasks.load_task(run.task).is_ok_and(|state| state.has_applied_key(Some(key)))
            }) {
                break run;
            }
            let Some(next) = self.find_next_for_coordinator(&tool_session.workspace)? else {
                return Ok(None);
            };
            self.tasks
                .change_tasks(move |queue| claim_task_run(queue, session, next.task.id, key))
                .await?;
        };
        self.tasks.wait_until_prepared(run, &Credential::Session(session)).await.map(Some)
    }

    async fn await_verdict(self: Arc<Self>, session: SessionId, run: TaskRunId) -> Result<Task> {
        let verdict = self.tasks.wait_for_verification(run, &Credential::Session(session)).await;
        // A rejection is not progress, or repeated submissions would reset the reminder count
        // forever.
        let has_progressed = verdict.is_ok();
        let record =
            move |db: &_| tool_sessions::set_current_task(db, session, run.task, has_progressed);
        self.runtime.store.write(Durability::Derived, record).await?;
        verdict.map(|state| state.task)
    }

    async fn report_check_result(&self, session: SessionId, run: TaskRunId, outcome: Result<Task>) {
        let notification = Notification::Text(prompt::render_check_ended(
            run,
            outcome.as_ref().map(|task| task.status),
        ));
        // If this write is lost, the coordinator is reminded of the run instead.
        let write = self.runtime.store.write(Durability::Derived, move |db| {
            outbox::enqueue_notification(db, session, &notification)
        });
        write.await.unwrap_or_else(|error| tracing::error!("{run}: {error}"));
    }

    async fn record_progress(&self, session: SessionId, task: TaskId) -> Result<()> {
        self.runtime
            .store
            .write(Durability::Derived, move |db| {
                tool_sessions::set_current_task(db, session, task, true)
            })
            .await
    }
}

/// Claims the run of `task` for `session`, unless it is no longer claimable. The task's live
/// subtasks are transferred too, so the coordinator must have capacity for them.
fn claim_task_run(
    queue: &mut Queue<'_>,
    session: SessionId,
    task: TaskId,
    key: IdempotencyKey,
) -> Result<(), Abort> {
    let tool_session =
        tool_sessions::find_by_session(queue.db, session)?.filter(ToolSession::is_active);
    let tool_session =
        tool_session.ok_or_else(|| Code::SessionStopped.with_message("you are being stopped"))?;
    let subtasks = child_tasks::list_subtasks(queue.db, task)?
        .iter()
        .map(|subtask| u32::from(subtask.is_live))
        .sum();
    let child_counts = tool_sessions::count_children(queue.db, session, &tool_session.workspace)?;
    if subtasks > 0 && child_counts.children > 0 {
        child_counts.check_capacity(tool_session.lineage.budget, subtasks)?;
    }
    if table::get_task(queue.db, task)?.is_claimable() {
        let claimant = Claimant::Session(session);
        queue.try_update_task(task, |state| {
            state.apply_once(Some(key), |state| state.claim_run(claimant, None).map(drop))
        })?;
        tool_sessions::set_current_task(queue.db, session, task, false)?;
    }
    Ok(())
}

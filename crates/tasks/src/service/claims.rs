//! Runs that are claimed by an external executor: a script with a token, or a coordinator's
//! session.

use std::path::PathBuf;
use std::sync::Arc;

use midwatch_api::task::ops::Claim;
use midwatch_api::task::{RunStatus, TaskRunId};
use midwatch_api::text::truncate_to_tail;
use midwatch_api::{Code, HumanDuration, IdempotencyKey, Result, TaskId};
use midwatch_config::find_workspace_root;
use midwatch_process::{crash_point, is_fault_enabled};
use midwatch_store::Abort;
use midwatch_verify::{Failure, MAX_OUTPUT_BYTES};

use super::TaskService;
use crate::run::{RunState, Stage};
use crate::{Credential, Lease, Queue, TaskState, Token, prompt, table};

impl TaskService {
    /// Claims the next unassigned task for a new token, and returns once the task's directory is
    /// ready. A repeated `key` returns the run that it has already claimed.
    pub(crate) async fn claim_next(
        self: &Arc<Self>,
        directory: Option<PathBuf>,
        lease: Option<HumanDuration>,
        key: Option<IdempotencyKey>,
    ) -> Result<Option<Claim>> {
        let token = Token::new(key);
        let (lease, credential) = (Lease::new(&token, lease)?, Credential::Token(token.digest()));
        let workspace =
            directory.map(|path| find_workspace_root(&path.canonicalize().unwrap_or(path)));
        let lease_owner = credential.clone();
        let claimed = self.change_tasks(move |queue| {
            if let Some(id) = table::list_claimed_by(queue.db, &lease_owner)?.pop() {
                return table::get_task(queue.db, id).map(Some);
            }
            queue.claim_next(workspace.as_deref(), &lease)
        });
        let Some(mut state) = claimed.await? else { return Ok(None) };
        let Some(run) = state.task.get_open_run().map(|run| run.id) else { return Ok(None) };
        crash_point("lease.granted");
        if state.has_pending_effect() {
            state = self.wait_until_prepared(run, &credential).await?;
        }
        if is_fault_enabled("forget-leases") {
            self.release_run(run, credential, None).await?;
        }
        let task = &state.task;
        Ok(Some(Claim {
            run_id: run,
            task_id: task.id,
            token: token.into_secret(),
            lease_until: task.get_open_run().and_then(|run| run.lease_until),
            directory: task.spec.workspace.as_ref().map(|_| self.get_task_directory(task)),
            title: task.spec.title.clone(),
            prompt: prompt::render_prompt(&state, false),
        }))
    }

    /// Waits until the directory of a claimed run is ready. Fails with the cause if the claim ends.
    pub async fn wait_until_prepared(
        &self,
        run: TaskRunId,
        credential: &Credential,
    ) -> Result<TaskState> {
        let state = self.wait_for_effects(run, credential).await?;
        let Err(authorization_error) = state.authorize(run, credential) else { return Ok(state) };
        let ended_run = state.task.runs.into_iter().find(|candidate| candidate.id == run);
        let failure =
            ended_run.and_then(|run| Some(Failure { error: run.error?, output: run.output }));
        Err(failure.map_or(authorization_error, Failure::into_error))
    }

    /// Starts the verification of the lease owner's work, unless a request with `key` has done so.
    pub async fn submit_run(
        self: &Arc<Self>,
        run: TaskRunId,
        credential: Credential,
        key: Option<IdempotencyKey>,
        summary: String,
    ) -> Result<TaskState> {
        self.register_task_secrets(run.task).await;
        let submit = move |state: &mut TaskState| state.submit(run, &credential, summary);
        let state =
            self.try_update_task(run.task, move |state| state.apply_once(key, submit)).await?;
        crash_point("lease.submitted");
        Ok(state)
    }

    /// Waits for the verification of submitted work. Fails if the work is rejected, in which case
    /// the lease owner keeps the run, or if the claim has ended meanwhile.
    pub async fn wait_for_verification(
        &self,
        run: TaskRunId,
        credential: &Credential,
    ) -> Result<TaskState> {
        let state = self.wait_for_effects(run, credential).await?;
        let status =
            state.task.runs.iter().find(|candidate| candidate.id == run).map(|run| run.status);
        if matches!(status, Some(RunStatus::Completed | RunStatus::NeedsAttention)) {
            return Ok(state);
        }
        state.authorize(run, credential)?;
        match state.get_run_state() {
            Some(RunState { stage: Stage::Working(Some(failure)), .. }) => {
                Err(failure.clone().into_error())
            }
            _ => {
                Err(Code::WrongStatus.with_message(format!("{run} was not ready for a submission")))
            }
        }
    }

    /// Waits until `run` has no pending effect or `credential` has lost the lease, and the task is
    /// not being published.
    async fn wait_for_effects(&self, run: TaskRunId, credential: &Credential) -> Result<TaskState> {
        let is_done = |state: &TaskState| {
            let is_busy = state.has_pending_effect() && state.authorize(run, credential).is_ok();
            !is_busy && !state.task.is_publishing
        };
        self.wait_for_task(run.task, is_done).await
    }

    /// Fails `run` with `reason`. `credential` must own the lease. Idempotent per `key`.
    pub async fn fail_run(
        self: &Arc<Self>,
        run: TaskRunId,
        credential: Credential,
        key: Option<IdempotencyKey>,
        reason: &str,
    ) -> Result<TaskState> {
        let reason = Some(reason.trim())
            .filter(|reason| !reason.is_empty())
            .unwrap_or("its claimant reported a failure");
        self.register_task_secrets(run.task).await;
        let error = Code::RunFailed.with_message(truncate_to_tail(reason, MAX_OUTPUT_BYTES));
        let backoff = self.runtime.load_config().tasks.backoff;
        let fail = move |state: &mut TaskState| state.fail_run(error.into(), backoff);
        self.change_tasks(move |queue| queue.update_as_owner(run, &credential, key, fail)).await
    }

    /// Returns `run` to the queue. `credential` must own the lease. Idempotent per `key`.
    pub async fn release_run(
        self: &Arc<Self>,
        run: TaskRunId,
        credential: Credential,
        key: Option<IdempotencyKey>,
    ) -> Result<TaskState> {
        self.change_tasks(move |queue| {
            queue.update_as_owner(run, &credential, key, TaskState::release)
        })
        .await
    }
}

/// Returns the open run of `task` to the queue, whoever owns its lease. Does nothing if the run is
/// not claimed.
pub fn release_claimed_run(queue: &mut Queue<'_>, task: TaskId) -> Result<(), Abort> {
    if table::get_task(queue.db, task)?.get_lease_owner().is_some() {
        queue.update_task(task, TaskState::release)?;
    }
    Ok(())
}

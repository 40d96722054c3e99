//! Executing the effects of a run's state machine, and feeding their results back as inputs.

mod agent;
mod review;
mod snapshot;
mod workflow;

use std::sync::Arc;
use std::time::Instant;

use midwatch_api::task::{Task, TaskRunId};
use midwatch_api::{Result, SessionId, TaskId};
use midwatch_git::Candidate;
use midwatch_process::crash_point;
use midwatch_runtime::Intent;
use midwatch_verify::{CheckResult, Project, Verified};
use tracing::Instrument;

use super::scheduling_inputs::SchedulingInputLoader;
use super::workdir::PreparationError;
use super::{CheckIntent, LockKind, TaskService};
use crate::run::{Effect, Executor, ExtraTurns, Input, RunState, StepId};
use crate::{Queue, TaskState, scheduler};

/// Executes the task's effects until its run has ended, or waits for an external executor.
pub(super) async fn reconcile(service: Arc<TaskService>, id: TaskId) -> Result<()> {
    loop {
        let task_state = service.load_task(id)?;
        let Some(state) = task_state.get_run_state() else { return Ok(()) };
        let Some(effect) = state.get_effect() else { return Ok(()) };
        let (step, is_clean_up) = (state.get_step(), effect == Effect::CleanUp);
        let executor = RunExecutor { service: &service, task_state: &task_state, run_state: state };
        if executor.block_on_missing_variables(&effect).await? {
            continue;
        }
        let is_superseded = |task_state: &TaskState| {
            task_state.get_run_state().map(RunState::get_step) != Some(step)
        };
        let result = tokio::select! {
            biased;
            superseded = service.wait_for_task(id, is_superseded) => {
                superseded?;
                continue;
            }
            result = Box::pin(executor.execute_measured(effect)) => result,
        };
        let input = match result {
            Err(error) if is_clean_up || service.runtime.is_outage(&error) => return Err(error),
            Err(error) => Input::Failed(error.into()),
            Ok(input) => input,
        };
        executor.finish_step(step, input).await?;
    }
}

/// Executes one effect of one run.
#[derive(Clone, Copy)]
struct RunExecutor<'a> {
    service: &'a Arc<TaskService>,
    /// The task's state when the step began.
    task_state: &'a TaskState,
    run_state: &'a RunState,
}

impl RunExecutor<'_> {
    fn get_task(&self) -> &Task {
        &self.task_state.task
    }

    fn get_run(&self) -> TaskRunId {
        self.run_state.run
    }

    async fn load_project(&self) -> Result<Project> {
        let environment = self.service.get_task_environment(self.get_task().id).await?;
        self.service.load_project(self.get_task(), environment)
    }

    /// Blocks the task if `effect` needs variables that the task has lost, and returns whether it did.
    async fn block_on_missing_variables(self, effect: &Effect) -> Result<bool> {
        // Releasing these runs would discard work: a workflow's steps, or a script's submission. Each
        // stops instead with an error that names the variables, and can be retried.
        let is_exempt = match (effect, self.run_state.executor) {
            (Effect::CleanUp | Effect::RunWorkflow, _) => true,
            (effect, Executor::Script) => *effect != Effect::Prepare,
            _ => false,
        };
        if is_exempt {
            return Ok(false);
        }
        let stored = self.service.restore_environment(self.get_task()).await?;
        let Some(stored) = stored.filter(|stored| !stored.missing.is_empty()) else {
            return Ok(false);
        };
        let step = self.run_state.get_step();
        let block = move |task_state: &mut TaskState| {
            if task_state.get_run_state().is_some_and(|state| state.get_step() == step) {
                task_state.wait_for_environment(stored.missing);
            }
        };
        self.service.update_task(self.get_task().id, block).await.map(|_| true)
    }

    /// Executes `effect` in a tracing span, and records the duration of its stage.
    async fn execute_measured(self, effect: Effect) -> Result<Input> {
        let (stage, start) = (self.run_state.stage.to_public_stage(), Instant::now());
        let span =
            tracing::info_span!("task_stage", run = %self.get_run(), stage = stage.map(display));
        let result = self.execute(effect).instrument(span).await;
        stage.inspect(|&stage| self.service.runtime.metrics.record_stage(stage, start.elapsed()));
        result
    }

    async fn execute(self, effect: Effect) -> Result<Input> {
        match effect {
            Effect::Prepare => self.prepare_run().await,
            Effect::RunPreflight => self.run_preflight().await,
            Effect::PromptAgent(feedback) => self.prompt_agent(feedback).await,
            Effect::RunWorkflow => self.run_workflow().await,
            Effect::StopProcesses => self.stop_processes().await.map(|()| Input::ProcessesStopped),
            Effect::Snapshot(submission) => self.create_snapshot(submission).await,
            Effect::Verify(candidate) => self.verify_work(candidate).await.map(Input::Checked),
            Effect::Compare(verified, summary) => self.compare_with_base(&verified, &summary).await,
            Effect::RequestReview(candidate) => self.request_review(&candidate).await,
            Effect::CleanUp => self.clean_up().await.map(|()| Input::CleanedUp),
        }
    }

    async fn finish_step(self, step: StepId, mut input: Input) -> Result<()> {
        let (task, backoff) =
            (self.get_task().clone(), self.service.runtime.load_config().tasks.backoff);
        let (_budget_guard, extra_turns) = match input {
            Input::Compared(..) | Input::Reviewed(_) => {
                (Some(self.service.lock_budget().await), self.find_extra_turns()?)
            }
            _ => (None, ExtraTurns::Forbidden),
        };
        let service = self.service.clone();
        let may_have_subtasks =
            matches!(self.run_state.executor, Executor::Coordinator | Executor::Verifier);
        let apply = move |queue: &mut Queue<'_>| {
            let may_complete = matches!(
                input,
                Input::Checked(CheckResult::Passed(_)) | Input::Compared(..) | Input::Reviewed(_)
            );
            // A subtask may have been reopened during the check.
            if may_have_subtasks
                && may_complete
                && let Err(error) = service.require_subtasks_merged(queue.db, task.id)?
            {
                input = Input::Failed(error.into());
            }
            let is_agent_step = |task_state: &TaskState| {
                let state = task_state.get_run_state();
                state.is_some_and(|state| {
                    state.get_step() == step && state.executor != Executor::Script
                })
            };
            if let Input::PreflightFailed(failure) = &input
                && is_agent_step(&crate::table::get_task(queue.db, task.id)?)
            {
                queue.block_on_preflight(&task, failure)?;
            }
            queue
                .update_task(task.id, |task_state| {
                    task_state.finish_step(step, input, backoff, extra_turns);
                })
                .map(drop)
        };
        self.service.change_tasks(apply).await
    }

    /// Returns which turns the task may still start. The caller must hold the budget lock until it has
    /// reserved one.
    fn find_extra_turns(self) -> Result<ExtraTurns> {
        let task = self.service.load_task(self.get_task().id)?.task;
        let input = SchedulingInputLoader::new(self.service)?.load_input(&task)?;
        Ok(if scheduler::check_limits(&task, &input).is_some() {
            ExtraTurns::Forbidden
        } else if scheduler::count_remaining_turns(&task, &input) == 0 {
            ExtraTurns::ReservedOnly
        } else {
            ExtraTurns::Available
        })
    }

    async fn prepare_run(self) -> Result<Input> {
        crash_point("task.claimed");
        match Box::pin(self.service.prepare_workdir(self.get_task().id)).await {
            Ok(()) => Ok(Input::Prepared),
            Err(PreparationError::Blocked(failure)) => {
                midwatch_config::check_writable(self.service.runtime.home.path())?;
                Ok(Input::PreflightFailed(failure))
            }
            Err(PreparationError::Other(error)) => Err(error),
        }
    }

    async fn run_preflight(self) -> Result<Input> {
        let (task, project) = (self.get_task(), self.load_project().await?);
        let Some(worktree) = &task.worktree else { return Ok(Input::PreflightPassed) };
        let failure = self.service.create_verifier(&project).run_preflight(&worktree.start).await?;
        Ok(failure.map_or(Input::PreflightPassed, Input::PreflightFailed))
    }

    /// Returns once no process that the executor started can affect a check.
    async fn stop_processes(self) -> Result<()> {
        let (service, id) = (self.service, self.get_task().id);
        let sessions = match self.run_state.executor {
            Executor::Agent => Vec::from_iter(self.end_turn().await?),
            Executor::Workflow => self.end_workflow().await?,
            _ => service.delegation.list_child_sessions(id)?,
        };
        // A container's processes can access neither the worktree nor the check's container.
        if self.get_task().spec.options.get_container_backend().is_none() {
            for session in sessions {
                self.end_session_processes(session).await?;
            }
        }
        Ok(())
    }

    /// Removes the task's worktree if its preparation was interrupted. Otherwise saves the stash
    /// entries that were lost during the run.
    async fn inspect_worktree(self) -> Result<()> {
        let (service, id) = (self.service, self.get_task().id);
        let path = service.get_worktree_path(id);
        let _guard = service.acquire_lock(LockKind::Worktree, &path).await;
        let task = service.load_task(id)?.task;
        if task.spec.base.is_none() || !path.exists() {
            return Ok(());
        }
        let project = self.load_project().await?;
        let Some(worktree) = service.open_worktree(&project, &task).await? else {
            return project.source.discard_worktree(&path).await;
        };
        for saved in worktree.git.save_lost_stash_entries(id).await? {
            service.update_task(id, |task_state| task_state.add_saved_work(saved)).await?;
        }
        Ok(())
    }

    /// Parks the session, or stops it if its agent cannot reload a conversation.
    async fn end_session_processes(self, session: SessionId) -> Result<()> {
        let service = self.service;
        if !service.sessions.get_or_spawn_supervisor(session)?.reconcile(None).await?.can_park() {
            return service.sessions.stop_session(session).await.map(drop);
        }
        service.sessions.park_session(session).await?;
        service.sessions.wait_until_parked(session).await
    }

    async fn verify_work(self, candidate: Option<Candidate>) -> Result<CheckResult> {
        let (service, task, project) = (self.service, self.get_task(), self.load_project().await?);
        let verifier = service.create_verifier(&project);
        let Some(candidate) = candidate else {
            let result = verifier.verify_directory(&service.get_task_directory(task)).await?;
            return service.check_protected_digests(task, true).await.map(|()| result);
        };
        let result = verifier.verify_candidate(&candidate).await?;
        if let CheckResult::Passed(_) = &result {
            let _guard =
                service.acquire_lock(LockKind::Worktree, &service.get_worktree_path(task.id)).await;
            let worktree = service.open_worktree(&project, task).await?;
            if let Some(worktree) = worktree.filter(|worktree| worktree.state.path.exists()) {
                worktree.adopt_commit(task, candidate.commit()).await?;
            }
        }
        crash_point("task.verified");
        Ok(result)
    }

    async fn compare_with_base(self, verified: &Verified, summary: &str) -> Result<Input> {
        let project = self.load_project().await?;
        let (comparison, mut evidence) =
            self.service.create_verifier(&project).collect_evidence(verified, summary).await?;
        evidence.findings.extend(self.service.list_subtask_findings(self.get_task().id)?);
        Ok(Input::Compared(comparison, evidence.into()))
    }

    /// Stops the checks, turns and workflow run that were started for the claim.
    async fn clean_up(self) -> Result<()> {
        let (service, id) = (self.service, self.get_task().id);
        CheckIntent::roll_back_all(service, |CheckIntent::Check(task, _)| *task == id).await?;
        if self.get_task().spec.reviewer.is_some() {
            self.end_review().await?;
        }
        match self.run_state.executor {
            Executor::Agent => {
                let session = self.end_turn().await?;
                if let Some(session) = session.or(self.find_task_session()?.map(|turn| turn.id)) {
                    service.sessions.park_session(session).await?;
                }
            }
            Executor::Workflow => drop(self.end_workflow().await?),
            Executor::Script | Executor::Coordinator | Executor::Verifier => {}
        }
        // A broken worktree must not keep the run from ending.
        let inspected = self.inspect_worktree().await;
        inspected
            .unwrap_or_else(|error| tracing::warn!("{id}: cannot inspect its worktree: {error}"));
        crash_point("task.cleaned_up");
        Ok(())
    }
}

//! Schedules a run's agent steps, and handles their failures.

use std::sync::Arc;

use midwatch_api::status::Outcome;
use midwatch_api::workflow::{StepKind, WorkflowRunId};
use midwatch_api::{Code, Error, Result, Sequence, limits, session};
use midwatch_budget::Account;
use midwatch_runtime::run_blocking;
use midwatch_workflow::DriverOptions;
use midwatch_workflow::protocol::StepPayload;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Runner, RunnerMessage};
use crate::WorkflowService;
use crate::turns::{AgentStep, StepError, StepExecutor};

/// An agent step that is being executed.
pub(super) struct ActiveStep {
    cancel_token: CancellationToken,
    conversation: Option<String>,
    pub latest_snapshot: Option<Box<session::SessionSnapshot>>,
}

impl ActiveStep {
    pub fn is_cancelled(&self) -> bool {
        self.cancel_token.is_cancelled()
    }
}

impl Runner {
    /// Starts an executor for each open agent step, and cancels those whose steps have closed.
    pub(super) fn schedule_agent_steps(&mut self, message_tx: &mpsc::Sender<RunnerMessage>) {
        let state = self.reader.state();
        let is_open = |sequence: &Sequence| state.is_open(*sequence);
        for (_, turn) in self.active_steps.iter().filter(|(step, _)| !is_open(step)) {
            turn.cancel_token.cancel();
        }
        self.saved_state.failed_steps.retain(|step, _| is_open(step));
        self.saved_state.failure_counts.retain(|step, _| is_open(step));
        while let Some((sequence, agent_step)) = self.find_next_step()
            && self.check_step_budget(sequence)
        {
            let (cancel_token, environment) = (CancellationToken::new(), self.environment.clone());
            let turn = ActiveStep {
                cancel_token: cancel_token.clone(),
                conversation: agent_step.shared_conversation.clone(),
                latest_snapshot: None,
            };
            self.active_steps.insert(sequence, turn);
            let (service, config, message_tx) =
                (self.service.clone(), self.config.clone(), message_tx.clone());
            let executor = StepExecutor {
                service,
                config,
                message_tx,
                environment,
                cancel_token,
                step: agent_step,
            };
            self.agents.spawn(async move { (sequence, executor.execute().await) });
        }
    }

    /// Cancels the turns that an earlier runner started for steps that have since closed.
    pub(super) async fn cancel_obsolete_turns(&self) -> Result<()> {
        let (state, stored) = (self.reader.state(), &self.stored.1);
        let closed = stored.open_steps.iter().filter(|step| !state.is_open(step.sequence));
        for session in closed.filter_map(|step| step.session) {
            let turn = self.service.sessions.get_snapshot(session, None)?.turn.number;
            self.service.sessions.cancel_and_park(session, turn).await?;
            self.service.sessions.wait_until_parked(session).await?;
        }
        Ok(())
    }

    /// Queues the driver that runs the closing check, once no agent or driver is running.
    pub(super) async fn continue_closing(&mut self) -> Result<()> {
        let is_idle = self.active_steps.is_empty()
            && self.drivers.is_empty()
            && self.pending_requests.is_empty();
        if self.is_closing() && is_idle {
            // A cancelled turn can leave commands running.
            release_sessions(&self.service, self.config.paths.id).await?;
            self.queue_driver_request(
                None,
                DriverOptions { are_agents_ended: true, ..DriverOptions::default() },
                None,
            );
        }
        Ok(())
    }

    pub(super) fn is_closing(&self) -> bool {
        self.reader.state().closing.is_some() && self.saved_state.driver_error.is_none()
    }

    /// Returns the oldest open agent step that is neither running nor failed, and whose
    /// conversation is not in use.
    fn find_next_step(&self) -> Option<(Sequence, AgentStep)> {
        let is_budget_spent =
            self.saved_state.failed_steps.values().any(|error| error.code == Code::StepBudgetSpent);
        if is_budget_spent || self.active_steps.len() >= limits::CONCURRENT_AGENT_STEPS.max {
            return None;
        }
        let state = self.reader.state();
        state.open_steps().find_map(|step| {
            let (StepPayload::Agent(payload), sequence) = (&step.payload, step.sequence) else {
                return None;
            };
            if self.active_steps.contains_key(&sequence)
                || self.saved_state.failed_steps.contains_key(&sequence)
            {
                return None;
            }
            let failure_count =
                self.saved_state.failure_counts.get(&sequence).copied().unwrap_or_default();
            let agent_step = AgentStep::new(&self.config, state, step, payload, failure_count);
            let is_taken = |turn: &ActiveStep| {
                agent_step.shared_conversation.is_some()
                    && turn.conversation == agent_step.shared_conversation
            };
            (!self.active_steps.values().any(is_taken)).then_some((sequence, agent_step))
        })
    }

    /// Returns whether step `sequence` is within the budget. If not, marks it as failed and resets
    /// the budget for a retry.
    fn check_step_budget(&mut self, sequence: Sequence) -> bool {
        let budget = self.service.runtime.load_config().budget;
        let earlier = (self.saved_state.budget_start.0..sequence.0).map(Sequence);
        let earlier = earlier.filter_map(|previous| self.reader.state().get_step(previous));
        let step_count = earlier.filter(|step| step.request.kind == StepKind::AgentTask).count();
        if !Account::for_workflow(&budget, step_count).is_exhausted() {
            return true;
        }
        let error = Code::StepBudgetSpent
            .with_message(format!("the run has taken {step_count} agent steps, and requests more"))
            .hint("A retry allows as many again. The setting is budget.agent_steps_per_workflow.");
        self.saved_state.failed_steps.insert(sequence, error);
        self.saved_state.budget_start = sequence;
        false
    }

    pub(super) async fn handle_step_end(
        &mut self,
        (sequence, result): (Sequence, Result<(), StepError>),
    ) -> Result<()> {
        let is_cancelled =
            self.active_steps.remove(&sequence).is_none_or(|turn| turn.is_cancelled());
        let id = self.reader.state().get_step(sequence).map_or("", |step| &step.request.id);
        let with_step_context =
            |error: Error| Error { message: format!("the step `{id}` failed: {error}"), ..error };
        match result.err().filter(|_| !is_cancelled) {
            Some(StepError::CheckFailed(error)) => {
                let (paths, reason) = (self.config.paths.clone(), with_step_context(error).message);
                run_blocking(move || midwatch_workflow::fail_run(&paths, &reason)).await?;
            }
            // Restart the runner, which then rejoins the same turn.
            Some(StepError::Agent(error) | StepError::Delivery(error))
                if self.service.runtime.is_outage(&error) =>
            {
                return Err(error);
            }
            Some(StepError::Agent(error)) => {
                *self.saved_state.failure_counts.entry(sequence).or_default() += 1;
                self.saved_state.failed_steps.insert(sequence, with_step_context(error));
            }
            Some(StepError::Delivery(error)) => {
                self.saved_state.failed_steps.insert(sequence, error);
            }
            None => {}
        }
        Ok(())
    }
}

/// Stops the sessions of run `id` whose turn is unfinished or killed, and parks the other live
/// ones, which can still be sent a prompt.
pub(super) async fn release_sessions(
    service: &Arc<WorkflowService>,
    id: WorkflowRunId,
) -> Result<()> {
    for session in service.list_sessions(id)? {
        match service.sessions.get_snapshot(session, None)? {
            newest
                if newest
                    .turn
                    .result
                    .as_ref()
                    .is_none_or(|result| result.outcome == Outcome::Killed) =>
            {
                service.sessions.stop_session(session).await?;
            }
            newest if newest.status == session::SessionStatus::Live => {
                drop(service.sessions.park_session(session).await?);
            }
            _ => {}
        }
    }
    Ok(())
}

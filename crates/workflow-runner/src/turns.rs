//! Executes an agent step as turns in a session.
//!
//! The key of each turn is derived from the run, the step, its failure count and the turn's index.
//! So after a restart the same calls find the earlier turns, and rejoin the one in progress.

use std::path::PathBuf;
use std::sync::Arc;

use midwatch_api::event::extract_final_message;
use midwatch_api::ops::{Environment, Open, Prompt, SessionOptions, TurnOptions};
use midwatch_api::session::SessionSnapshot;
use midwatch_api::workflow::{StepAnswer, StepResponse};
use midwatch_api::{Code, Context, Error, IdempotencyKey, RawJson, Result, Sequence};
use midwatch_config::SCRIPTED;
use midwatch_process::crash_point;
use midwatch_runtime::environments::RunEnvironment;
use midwatch_runtime::run_blocking;
use midwatch_store::Durability;
use midwatch_supervisor::read_turn_records;
use midwatch_workflow::protocol::{AgentPayload, digest};
use midwatch_workflow::{DriverOptions, State, Step};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::runner::RunnerMessage;
use crate::store::{self, RunConfig};
use crate::{WorkflowService, prompt};

/// How many times the agent is prompted again after a result that does not match the schema.
const MAX_SCHEMA_RETRIES: u32 = 3;

/// Why an agent step has no result.
pub(super) enum StepError {
    /// The agent ran out of attempts at the step's check.
    CheckFailed(Error),
    /// The agent failed. A retry needs a new turn.
    Agent(Error),
    /// The turn could not be joined, or its result was not accepted. A retry continues with that
    /// turn.
    Delivery(Error),
}

/// Executes one agent step.
pub(super) struct StepExecutor {
    pub service: Arc<WorkflowService>,
    pub config: Arc<RunConfig>,
    pub message_tx: mpsc::Sender<RunnerMessage>,
    pub environment: RunEnvironment,
    /// Cancelled once the step no longer needs a result.
    pub cancel_token: CancellationToken,
    pub step: AgentStep,
}

/// An agent step's parameters, taken from the run's log.
pub(super) struct AgentStep {
    sequence: Sequence,
    failure_count: u32,
    payload: AgentPayload,
    schema: Option<RawJson>,
    /// The run's input. Set only for a Yield skill, whose program never receives it.
    input: Option<RawJson>,
    directory: PathBuf,
    /// The session's name in listings.
    session_name: String,
    /// The name of the conversation, if other steps may share it.
    pub shared_conversation: Option<String>,
}

impl AgentStep {
    pub fn new(
        config: &RunConfig,
        state: &State,
        step: &Step,
        payload: &AgentPayload,
        failure_count: u32,
    ) -> Self {
        // A Yield skill is written for one agent, which sees all its steps.
        let session = payload.session.as_deref().or((!state.is_native()).then_some(""));
        let label = format!(
            "{}/{}",
            state.skill.name,
            payload.session.as_ref().unwrap_or(&step.request.id)
        );
        Self {
            sequence: step.sequence,
            failure_count,
            payload: payload.clone(),
            schema: step.request.output_schema.clone(),
            input: state.input().filter(|_| !state.is_native()).cloned(),
            directory: state.working_directory(&config.paths).to_owned(),
            session_name: label
                .chars()
                .filter(|character| !character.is_control())
                .take(100)
                .collect(),
            shared_conversation: session
                .map(|name| format!("{}/{name}", payload.agent.as_deref().unwrap_or_default())),
        }
    }
}

impl StepExecutor {
    /// Returns once the step has its result, or needs none.
    pub async fn execute(self) -> Result<(), StepError> {
        let AgentStep { payload, schema, input, .. } = &self.step;
        let mut text = prompt::build_initial_prompt(payload, schema.as_ref(), input.as_ref());
        let max_attempts = self
            .config
            .rules
            .attempts
            .unwrap_or(self.service.runtime.load_config().limits.attempts.get());
        let (mut remaining_attempts, mut schema_retries) = (max_attempts, 0);
        let environment = self.environment.get().await.map_err(StepError::Delivery)?;
        for turn_index in 0.. {
            let turn = self
                .run_turn(turn_index, text, remaining_attempts, environment)
                .await
                .map_err(StepError::Agent)?;
            let Some(turn) = turn else { break };
            match turn.turn.result.as_ref().and_then(|result| result.error.clone()) {
                Some(error) if matches!(error.code, Code::CheckFailed | Code::ProtectedChanged) => {
                    // A task's limits may have granted the turn fewer attempts than requested.
                    remaining_attempts =
                        remaining_attempts.saturating_sub(turn.turn.attempt.max(1));
                    if remaining_attempts == 0 || self.config.task.is_none() {
                        return Err(StepError::CheckFailed(error));
                    }
                    text = format!("The check failed {error}. Run it, and fix the cause.");
                    continue;
                }
                Some(error) => return Err(StepError::Agent(error)),
                None => {}
            }
            let reply = self.read_final_message(&turn).await.map_err(StepError::Delivery)?;
            crash_point("step.worked");
            match self.submit_result(prompt::extract_result(&reply, schema.as_ref())).await {
                Ok(_) => {
                    if self.step.shared_conversation.is_none() {
                        // Ignore a failure to park: `release_sessions` handles the session when the
                        // run ends.
                        let _ = self.service.sessions.park_session(turn.id).await;
                    }
                    break;
                }
                Err(error) if error.code != Code::SchemaInvalid => {
                    return Err(StepError::Delivery(error));
                }
                Err(error) if schema_retries == MAX_SCHEMA_RETRIES => {
                    return Err(StepError::Agent(error));
                }
                Err(error) => {
                    (text, remaining_attempts, schema_retries) = (
                        prompt::build_retry_prompt(&error.message),
                        max_attempts,
                        schema_retries + 1,
                    );
                }
            }
        }
        Ok(())
    }

    /// Runs one turn, and returns its final snapshot, or `None` if `cancel_token` is cancelled.
    async fn run_turn(
        &self,
        turn_index: u32,
        text: String,
        remaining_attempts: u32,
        environment: &Environment,
    ) -> Result<Option<SessionSnapshot>> {
        let (Self { service, config, .. }, AgentStep { sequence, failure_count, payload, .. }) =
            (self, &self.step);
        let key = IdempotencyKey::from_digest(&digest(format!(
            "{} {sequence} {failure_count} {turn_index}",
            config.paths.id
        )))?;
        let (verify, no_verify) = (payload.check.clone(), payload.check.is_none());
        let rules = TurnOptions { verify, no_verify, unattended: true, ..config.rules.clone() };
        let mut prompt = Prompt { key, text, rules, environment: environment.clone() };
        let Some(task) = config.task else { return self.submit_and_wait(prompt).await };

        let allowed = self
            .cancel_token
            .run_until_cancelled(service.budget.reserve_attempts(task, key, remaining_attempts))
            .await;
        let Some(reservation) = allowed.transpose()? else { return Ok(None) };
        prompt.rules.attempts = Some(reservation.attempts);
        prompt.rules.retry_until = reservation.retry_until;
        let ended = self.submit_and_wait(prompt).await;
        let session = ended.iter().flatten().next().map(|turn| turn.id);
        service.budget.charge_turn(task, key, session).await.and(ended)
    }

    async fn submit_and_wait(&self, prompt: Prompt) -> Result<Option<SessionSnapshot>> {
        let mut turn = self.submit_prompt(prompt).await?;
        while !turn.progress.is_complete() {
            let (session, number, seen_seq) = (turn.id, turn.turn.number, turn.seq);
            if let Some(task) = self.config.task {
                self.service.budget.enforce_cost_limit(task, &turn).await?;
            }
            let _ = self
                .message_tx
                .send(RunnerMessage::TurnProgress(self.step.sequence, Box::new(turn)))
                .await;
            turn = tokio::select! {
                changed = self.service.sessions.wait_for_turn_change(session, number, seen_seq) => changed?,
                () = self.cancel_token.cancelled() => {
                    self.service.sessions.cancel_and_park(session, number).await?;
                    return self.service.sessions.wait_until_parked(session).await.map(|()| None);
                }
            };
        }
        Ok(Some(turn))
    }

    async fn submit_prompt(&self, prompt: Prompt) -> Result<SessionSnapshot> {
        let AgentStep { sequence, failure_count, shared_conversation: shared, directory, .. } =
            &self.step;
        let (run, key) = (self.config.paths.id, prompt.key);
        // Keep the session across retries if files are protected: only it has their original
        // digests.
        let generation = if self.config.rules.protect.is_empty() { *failure_count } else { 0 };
        let name = shared.clone().unwrap_or_else(|| format!("step {sequence}.{generation}"));
        match self.service.runtime.store.read(|db| store::find_conversation(db, run, &name))? {
            Some((session, opening_key)) if opening_key != key => {
                return self.service.sessions.send_prompt(session, prompt).await;
            }
            Some(_) => {}
            None => {
                let begin = move |db: &_| store::upsert_conversation(db, run, &name, key);
                self.service.runtime.store.write(Durability::Synced, begin).await?;
                // Only a shared conversation needs a backup. The key of any other is derived from
                // its step.
                shared.as_ref().inspect(|_| self.service.write_backup(run));
            }
        }
        crash_point("step.assigned");
        let open =
            Open { directory: directory.clone(), options: self.build_session_options(), prompt };
        Ok(self.service.sessions.open_session(open).await?.snapshot)
    }

    fn build_session_options(&self) -> SessionOptions {
        let defaults = SessionOptions {
            name: Some(self.step.session_name.clone()),
            ..self.config.session.clone()
        };
        match &self.step.payload.agent {
            // A dry run with the scripted agent must cost nothing, whichever agents the steps name.
            Some(agent)
                if defaults.agent.as_ref().is_none_or(|name| name != SCRIPTED && name != agent) =>
            {
                SessionOptions { agent: Some(agent.clone()), model: None, script: None, ..defaults }
            }
            _ => defaults,
        }
    }

    async fn read_final_message(&self, turn: &SessionSnapshot) -> Result<String> {
        let records =
            read_turn_records(&self.service.runtime.home.session_log_path(turn.id), &turn.turn)?;
        run_blocking(move || extract_final_message(records)).await
    }

    async fn submit_result(&self, result: RawJson) -> Result<bool> {
        let response = Some(StepResponse::new(self.step.sequence, StepAnswer::Result(result)));
        let (reply, reply_rx) = oneshot::channel();
        let options = DriverOptions { is_checked: true, ..DriverOptions::default() };
        let _ = self
            .message_tx
            .send(RunnerMessage::Advance { response, options, environment: None, reply })
            .await;
        reply_rx.await.context("submit the step's result")?
    }
}

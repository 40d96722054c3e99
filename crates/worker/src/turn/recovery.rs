//! Recovering from failures that are not the work's: provider backoffs and a full context. None of
//! it consumes an attempt.

use std::pin::pin;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use midwatch_acp::PromptResponse;
use midwatch_acp::schema::{self, AGENT_METHOD_NAMES, PromptRequest};
use midwatch_api::event::{Event, LossCause};
use midwatch_api::session::ProviderBackoff;
use midwatch_api::status::Phase;
use midwatch_api::{Code, Error, Result, clock};
use midwatch_session::summarize_history;
use tokio::time::sleep;

use super::TurnContext;
use crate::conversation::decode_response;
use crate::prompt_outcome::{PromptHints, PromptOutcome, RetryInput};
use crate::run_blocking;
use crate::worker::Worker;

/// The maximum number of new conversations that a full context starts in one turn.
const MAX_CONVERSATION_RESTARTS: u32 = 10;

impl Worker {
    /// Sends the turn's prompt, or else `follow_up`, until the provider handles it. Returns the
    /// reason if the agent stopped early.
    pub(super) async fn prompt_with_recovery(
        &mut self,
        turn: &mut TurnContext,
        follow_up: Option<&str>,
    ) -> Result<Option<Error>> {
        let mut message = match follow_up {
            Some(follow_up) => follow_up.to_owned(),
            None => self.build_opening_message(turn, None).await?,
        };
        let mut last_error = None;
        loop {
            self.wait_for_backoff().await?;
            if let Some(error) = last_error.filter(|_| turn.is_past_retry_deadline()) {
                return Err(error);
            }
            self.translator.hints = PromptHints::default();
            let (error, resets_at) = match self.send_prompt(turn, &message).await {
                Ok(PromptOutcome::Finished) => return Ok(None),
                Ok(PromptOutcome::StoppedEarly(error)) => return Ok(Some(error)),
                Ok(PromptOutcome::Failed(failure)) => {
                    let resets_at = failure.resets_at;
                    (failure.into_error(self.launch.login_hint.as_deref()), resets_at)
                }
                Err(error) => (error, None),
            };
            last_error = Some(error.clone());
            match error.code {
                Code::ContextFull => {
                    self.discard_conversation(error, turn).await?;
                    message = self.build_opening_message(turn, follow_up).await?;
                }
                // The daemon has started that backoff.
                Code::QuotaReserved => {}
                _ => self.start_backoff(error, resets_at, turn).await?,
            }
        }
    }

    /// Returns the turn's prompt and `follow_up`. For a new conversation, they are preceded by the
    /// agent's instructions, and by a summary of the conversation that it replaces.
    async fn build_opening_message(
        &mut self,
        turn: &TurnContext,
        follow_up: Option<&str>,
    ) -> Result<String> {
        let state = self.state();
        let instructions = state.spec.instructions.clone().filter(|_| !state.has_replied);
        let summary = if state.has_lost_conversation && !state.has_replied {
            let log_path = self.home.session_log_path(state.spec.id);
            Some(
                self.run_cancellable(run_blocking(move || summarize_history(&log_path)))
                    .await???,
            )
        } else {
            None
        };
        let sections = [instructions.as_deref(), summary.as_deref(), Some(&turn.prompt), follow_up];
        Ok(sections.into_iter().flatten().collect::<Vec<_>>().join("\n\n---\n\n"))
    }

    /// Discards the conversation whose context is full, so that the next prompt opens a new one.
    /// Returns `error` if the previous replacement filled up before the agent did anything.
    async fn discard_conversation(&mut self, error: Error, turn: &mut TurnContext) -> Result<()> {
        let is_futile = turn.restart_count > 0 && !turn.has_acted_since_restart;
        if is_futile || turn.restart_count >= MAX_CONVERSATION_RESTARTS {
            return Err(error);
        }
        (turn.restart_count, turn.has_acted_since_restart) = (turn.restart_count + 1, false);
        self.terminate_agent().await?;
        self.recorder.record([Event::ConversationLost { cause: LossCause::ContextFull }])
    }

    /// Starts a provider backoff if the turn can wait for `error` to end. Otherwise returns `error`.
    async fn start_backoff(
        &mut self,
        error: Error,
        resets_at: Option<Timestamp>,
        turn: &mut TurnContext,
    ) -> Result<()> {
        let input = RetryInput {
            error: &error,
            resets_at,
            quota: &self.state().quota,
            base_delay: self.limits.backoff,
            backoff_count: turn.backoff_count,
        };
        let until = input.compute_retry_time(&clock::now().to_zoned_datetime(TimeZone::system()));
        let backoff = ProviderBackoff { until, cause: error.code };
        if !error.code.is_provider_failure()
            || !self.is_blocked_by(backoff, &turn.rules)
            || turn.backoff_count >= self.limits.max_backoffs
        {
            return Err(error);
        }
        turn.backoff_count += 1;
        let description = match &error.hint {
            Some(hint) => format!("{}. {hint}", error.message.trim_end_matches('.')),
            None => error.message.clone(),
        };
        self.recorder
            .record([Event::TurnBackedOff { backoff, provider_error: Some(description) }])?;
        (self.settings.backoff, self.last_backoff_seq) = (Some(backoff), self.state().seq);
        if turn.rules.is_advisory() {
            Err(error)
        } else if error.code.is_credential_failure() {
            // Only a new agent process picks up new credentials.
            self.terminate_agent().await
        } else {
            Ok(())
        }
    }

    async fn wait_for_backoff(&mut self) -> Result<()> {
        while let Some((backoff, delay)) = self.get_active_backoff() {
            self.check_cancelled()?;
            self.record_backoff(backoff)?;
            self.step(pin!(sleep(delay))).await?;
        }
        let was_backing_off =
            self.state().current_turn().is_some_and(|turn| turn.phase == Phase::BackingOff);
        self.recorder.record(was_backing_off.then_some(Event::TurnResumed))
    }

    /// Sends `request` and waits for its response. If the provider's quota reserve is reached
    /// meanwhile, cancels the prompt.
    pub(super) async fn call_prompt(&mut self, request: &PromptRequest) -> Result<PromptCall> {
        let (method, mut was_interrupted) = (AGENT_METHOD_NAMES.session_prompt, false);
        let keep_reserve = |worker: &mut Self| {
            let cause = worker.get_active_backoff().map(|(backoff, _)| backoff.cause);
            if !was_interrupted && cause == Some(Code::QuotaReserved) {
                was_interrupted = true;
                worker.cancel_prompt(request.session_id.clone())?;
            }
            Ok(())
        };
        let response =
            decode_response(method, self.call_agent(method, request, keep_reserve).await?)?;
        Ok(PromptCall { response, was_interrupted })
    }
}

/// The end of a `session/prompt` request.
pub(super) struct PromptCall {
    pub response: Result<PromptResponse, schema::Error>,
    /// Whether the worker has cancelled the prompt to keep the quota reserve.
    pub was_interrupted: bool,
}

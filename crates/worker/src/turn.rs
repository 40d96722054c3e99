//! One turn, from its prompt to its result.

mod recovery;

use std::pin::pin;

use midwatch_acp::PromptResponse;
use midwatch_acp::schema::{
    AGENT_METHOD_NAMES, CancelNotification, ErrorCode, PromptRequest, SessionId, StopReason,
};
use midwatch_api::event::{Check, Event, LossCause};
use midwatch_api::session::TurnRules;
use midwatch_api::text::format_count;
use midwatch_api::{Code, Error, Result, TreeId, clock};
use midwatch_config::Limits;
use midwatch_process::{crash_point, is_fault_enabled};
use midwatch_protect::ProtectionGuard;
use serde_json::{Map, json};
use tokio::time::sleep;

use self::recovery::PromptCall;
use crate::agent::Agent;
use crate::changes::ChangeTracker;
use crate::prompt_outcome::{self, PromptOutcome, SentPrompt};
use crate::turn_timer::TurnTimer;
use crate::worker::Worker;
use crate::{check, run_blocking};

/// The maximum number of continue prompts per turn, for an agent that stops after a denial.
const MAX_CONTINUE_PROMPTS: u32 = 3;
const CONTINUE_PROMPT: &str = "That request was denied, and nobody is here to allow it. Do not ask for it \
                     again: go on with the task without it, and say what you had to leave out.";

/// The state of a turn that persists across its attempts.
struct TurnContext {
    prompt: String,
    rules: TurnRules,
    guard: Option<ProtectionGuard>,
    /// The files before the turn's first prompt, if the turn has a check and is in a repository.
    initial_tree: Option<TreeId>,
    /// The files on which the check has failed in this turn.
    failed_trees: Vec<TreeId>,
    attempt: u32,
    backoff_count: u32,
    continue_prompt_count: u32,
    /// How often a full context has started a new conversation.
    restart_count: u32,
    has_acted_since_restart: bool,
}

impl TurnContext {
    /// Whether the turn's retry deadline has passed.
    fn is_past_retry_deadline(&self) -> bool {
        self.rules.retry_until.is_some_and(|time| time <= clock::now())
    }
}

impl Worker {
    /// Runs the current turn and records its end. Fails only if the log cannot be written.
    pub async fn run_turn(&mut self) -> Result<()> {
        if let Some(command) = self.pending_setup.take() {
            return self.run_setup(command).await;
        }
        let Some(open_turn) = self.state().current_turn() else { return Ok(()) };
        let (prompt, rules) = (open_turn.prompt.to_string(), open_turn.rules.clone());
        let mut turn = TurnContext {
            prompt,
            rules,
            guard: None,
            initial_tree: None,
            failed_trees: Vec::new(),
            attempt: 1,
            backoff_count: 0,
            continue_prompt_count: 0,
            restart_count: 0,
            has_acted_since_restart: false,
        };
        self.recorder.record([Event::TurnStarted { turn: open_turn.turn.number }])?;
        crash_point("turn.started");
        if std::mem::take(&mut self.lacks_history) {
            self.recorder
                .record([Event::ConversationLost { cause: LossCause::ContainerRemoved }])?;
        }
        self.turn_timer = TurnTimer::new(Limits { turn: turn.rules.timeout, ..self.limits });
        let change_tracker = ChangeTracker::start(&self.state().spec.directory);

        let mut error = self.run_attempts(&mut turn).await.err();
        if let Some(error) = &mut error {
            self.clean_up_failed_turn(error).await?;
        }
        if let Some(guard) = turn.guard {
            let files = run_blocking(move || guard.find_violations()).await?;
            self.recorder.record([Event::ProtectViolated { files }])?;
        }
        let mut changes = pin!(change_tracker.collect_changes());
        let changes = loop {
            if let Some(changes) = self.step(changes.as_mut()).await? {
                break changes;
            }
        };
        crash_point("turn.ending");
        self.commit_events(self.state().finish_turn(error, changes))
    }

    async fn run_attempts(&mut self, turn: &mut TurnContext) -> Result<()> {
        turn.guard = self.create_protect_guard(&turn.rules.protect).await?;
        if turn.rules.verify.is_some() {
            turn.initial_tree = self.record_tree().await?;
        }
        let mut follow_up = None;
        loop {
            let early_stop_error = self.prompt_with_recovery(turn, follow_up.as_deref()).await?;
            if turn.rules.unattended
                && self.translator.hints.was_denied
                && turn.continue_prompt_count < MAX_CONTINUE_PROMPTS
            {
                turn.continue_prompt_count += 1;
                follow_up = Some(CONTINUE_PROMPT.to_owned());
                continue;
            }
            // If there is a check command, it decides the result regardless of the agent's stop
            // reason.
            if let Some(error) = early_stop_error.filter(|_| turn.rules.get_check().is_none()) {
                return Err(error);
            }
            if turn.rules.verify.is_none() && turn.guard.is_none() {
                return Ok(());
            }
            let mut check = self.run_check(turn).await?;
            self.add_findings(turn, &mut check).await?;
            crash_point("turn.checked");
            self.recorder.record([Event::CheckEnded(check.clone())])?;
            if check.passed {
                return Ok(());
            } else if turn.attempt >= turn.rules.attempts || turn.is_past_retry_deadline() {
                return Err(build_out_of_attempts_error(&check, turn.attempt));
            }
            turn.attempt += 1;
            follow_up = Some(check::build_retry_prompt(&check, turn.attempt, turn.rules.attempts));
        }
    }

    /// Creates the guard of the files that match `protect_globs`, and records their baseline.
    async fn create_protect_guard(
        &mut self,
        protect_globs: &[String],
    ) -> Result<Option<ProtectionGuard>> {
        if protect_globs.is_empty() {
            return Ok(None);
        }
        let state = self.state();
        let (directory, globs, previous_violations) =
            (state.spec.directory.clone(), protect_globs.to_vec(), state.violations.clone());
        let mut guard = self
            .run_cancellable(run_blocking(move || {
                ProtectionGuard::new(directory, &globs, previous_violations)
            }))
            .await???;
        if guard.unmatched_globs.len() == protect_globs.len() {
            let (globs, directory) =
                (protect_globs.join(", "), self.state().spec.directory.display());
            return Err(Code::Usage
                .with_message(format!("--protect matches no file in {directory}: {globs}")));
        }
        let baseline = guard.establish_baseline(self.state().baseline.as_deref(), protect_globs);
        self.recorder.record([Event::ProtectStarted(baseline)])?;
        for glob in &guard.unmatched_globs {
            self.recorder.record_warning(format!("--protect `{glob}` matches no file yet"))?;
        }
        Ok(Some(guard))
    }

    async fn send_prompt(
        &mut self,
        turn: &mut TurnContext,
        message: &str,
    ) -> Result<PromptOutcome> {
        let session = self.ensure_conversation().await?;
        let text = (message != turn.prompt).then(|| message.to_owned());
        self.recorder.record([Event::Prompt { attempt: turn.attempt, text }])?;
        let origin =
            turn.rules.origin.as_ref().map(|origin| ("midwatch".to_owned(), json!(origin)));
        let request = PromptRequest::new(session, vec![message.into()])
            .meta(origin.map(|origin| Map::from_iter([origin])));
        let PromptCall { response, was_interrupted } = self.call_prompt(&request).await?;
        if response.as_ref().is_err_and(|error| error.code == ErrorCode::ResourceNotFound) {
            // The agent has lost the conversation, so the next prompt must reload it.
            self.get_live_agent()?.session = None;
        }
        self.close_prompt(response.as_ref().ok())?;
        self.check_cancelled()?;
        turn.has_acted_since_restart |= self.translator.hints.has_acted;
        if was_interrupted
            && response.as_ref().is_ok_and(|response| response.stop_reason == StopReason::Cancelled)
        {
            return Err(Code::QuotaReserved.with_message("the rest of the quota is reserved"));
        }
        let prompt = SentPrompt {
            text: message,
            is_unattended: turn.rules.unattended,
            // A wake may have nothing to report, and neither may a slash command.
            allows_empty_reply: turn.rules.origin.is_some()
                || message.starts_with('/')
                || message == CONTINUE_PROMPT,
        };
        Ok(PromptOutcome::from_response(prompt, &response, &self.translator.hints))
    }

    /// Asks the agent to end the running prompt of `session`, and closes its permission requests.
    fn cancel_prompt(&mut self, session: SessionId) -> Result<()> {
        let cancel = CancelNotification::new(session);
        let method = AGENT_METHOD_NAMES.session_cancel;
        self.send_to_agent(midwatch_acp::encode_notification(method, &cancel));
        self.commit_events(self.state().close_pending_requests())
    }

    /// Records the prompt's token usage, and closes its pending permission requests and tool calls.
    fn close_prompt(&mut self, response: Option<&PromptResponse>) -> Result<()> {
        let mut events = self.state().close_pending_requests();
        events.extend(self.translator.tool_calls.end_open_calls());
        events.extend(response.and_then(prompt_outcome::extract_usage).map(Event::Usage));
        self.commit_events(events)?;
        self.translator.record_pending_quota(&mut self.recorder)
    }

    async fn run_check(&mut self, turn: &mut TurnContext) -> Result<Check> {
        let command = turn.rules.verify.clone();
        self.recorder.record([Event::CheckStarted { command: command.clone() }])?;
        let directory = self.state().spec.directory.clone();
        let backup_directory = self
            .home
            .session_directory(self.state().spec.id)
            .join(format!("moved/{}", self.state().seq));
        let backup_path = backup_directory.display().to_string();
        for path in self
            .run_guard_operation(turn, move |guard| guard.move_to_backup(&backup_directory))
            .await?
        {
            self.recorder.record_warning(format!(
                "{path} may be written only by the check, and was moved to {backup_path}"
            ))?;
        }
        let paths = self.run_guard_operation(turn, ProtectionGuard::find_violated_paths).await?;
        let (passed, output) = (paths.is_empty(), String::new());
        let mut check = Check {
            passed,
            command,
            exit_code: None,
            output,
            tree: None,
            violated_paths: paths,
            findings: Vec::new(),
        };
        let Some(command) = check.command.as_ref().filter(|_| passed) else { return Ok(check) };

        check.tree = self.record_tree().await?;
        let mut child = check::spawn_command(command, &directory, &self.sandbox)?;
        let wait_result = self.run_cancellable(child.wait(self.limits.check.as_duration())).await;
        check.output = midwatch_redact::get_redactor().redact_output(&child.terminate().await);
        check.exit_code = if is_fault_enabled("pass-checks") { Some(0) } else { wait_result? };
        // The check command runs the agent's code, which can also modify protected files.
        check.violated_paths =
            self.run_guard_operation(turn, ProtectionGuard::find_paths_violated_by_check).await?;
        check.passed = check.exit_code == Some(0) && check.violated_paths.is_empty();
        Ok(check)
    }

    async fn record_tree(&mut self) -> Result<Option<TreeId>> {
        let (spec, sandbox) = (self.state().spec.clone(), self.sandbox.clone());
        self.run_cancellable(check::record_tree(&spec.directory, &spec.workspace, &sandbox)).await
    }

    /// Adds to a passed `check` the findings on the turn's changes.
    async fn add_findings(&mut self, turn: &mut TurnContext, check: &mut Check) -> Result<()> {
        let (Some(initial), Some(tree)) = (&turn.initial_tree, &check.tree) else { return Ok(()) };
        if !check.passed {
            turn.failed_trees.push(tree.clone());
            return Ok(());
        }
        let (spec, has_failed) = (self.state().spec.clone(), turn.failed_trees.contains(tree));
        match self.run_cancellable(check::list_findings(&spec, initial, check, has_failed)).await? {
            Ok(findings) => check.findings = findings,
            Err(error) => {
                self.recorder.record_warning(format!("cannot look for findings: {error}"))?;
            }
        }
        Ok(())
    }

    /// Runs `operation` on the turn's protect guard in a blocking task. Returns no paths if the
    /// turn has no guard.
    async fn run_guard_operation(
        &mut self,
        turn: &mut TurnContext,
        operation: impl FnOnce(&mut ProtectionGuard) -> Vec<String> + Send + 'static,
    ) -> Result<Vec<String>> {
        let Some(mut guard) = turn.guard.clone() else { return Ok(Vec::new()) };
        let task = run_blocking(move || (operation(&mut guard), guard));
        let (paths, guard) = self.run_cancellable(task).await??;
        turn.guard = Some(guard);
        Ok(paths)
    }

    /// Cleans up after a failed turn: cancels a pending prompt, and terminates the agent unless it
    /// is idle and usable.
    async fn clean_up_failed_turn(&mut self, error: &mut Error) -> Result<()> {
        let is_open = |agent: &Agent| agent.session.is_some() && agent.failure.is_none();
        if let Some(agent) = self.agent.as_ref().filter(|_| error.code == Code::AgentUnresponsive) {
            error.message = agent.with_stderr(std::mem::take(&mut error.message));
        }
        let busy_agent = self.agent.as_ref().filter(|agent| is_open(agent) && agent.is_busy());
        let mut response = None;
        if let Some(session) = busy_agent.and_then(|agent| agent.session.clone()) {
            self.cancel_prompt(session)?;
            self.commit_events(self.state().cancel_current_turn())?;
            response = self.wait_for_cancelled_prompt().await?;
        }
        self.close_prompt(response.as_ref())?;
        let is_usable = |agent: &Agent| is_open(agent) && !agent.is_busy();
        if !self.agent.as_ref().is_some_and(is_usable) || error.code.is_credential_failure() {
            self.terminate_agent().await?;
        }
        Ok(())
    }

    /// Waits up to `limits.cancel` for the response to a cancelled prompt.
    async fn wait_for_cancelled_prompt(&mut self) -> Result<Option<PromptResponse>> {
        let grace_period = self.limits.cancel;
        let mut deadline = pin!(sleep(grace_period.as_duration()));
        while self.get_live_agent().is_ok_and(|agent| agent.is_busy()) {
            if self.step(deadline.as_mut()).await?.is_some() {
                self.recorder.record_warning(format!(
                    "the agent ignored the cancel for {grace_period}; terminating the agent"
                ))?;
                break;
            }
        }
        Ok(self.agent.as_mut().and_then(|agent| agent.take_response()?.ok()?.decode().ok()))
    }
}

fn build_out_of_attempts_error(check: &Check, attempts: u32) -> Error {
    let attempts = format_count(attempts as usize, "attempt");
    let code =
        if check.violated_paths.is_empty() { Code::CheckFailed } else { Code::ProtectedChanged };
    code.with_message(format!("after {attempts}, {}", check.describe_result()))
}

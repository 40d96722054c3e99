//! One attempt of an agent: a turn in the task's session.

use midwatch_api::event::extract_final_message;
use midwatch_api::ops::{Environment, Open, Prompt, SessionOptions, TurnOptions};
use midwatch_api::permission::PermissionRequest;
use midwatch_api::session::SessionSpec;
use midwatch_api::session::{SessionSnapshot, SessionStatus, TurnResult};
use midwatch_api::task::{Blocker, Claimant};
use midwatch_api::{Code, Error, Result, SessionId, TurnNumber};
use midwatch_budget::ledger;
use midwatch_config::{Config, SessionRequest};
use midwatch_process::crash_point;
use midwatch_runtime::run_blocking;
use midwatch_session::policy::CommandPolicy;
use midwatch_supervisor::{index, read_turn_records};
use midwatch_verify::Failure;

use super::RunExecutor;

use crate::run::{Input, Submission};
use crate::service::scheduling_inputs::SchedulingInputLoader;
use crate::{Credential, prompt, scheduler};

const DAEMON: &Credential = &Credential::Daemon;

impl RunExecutor<'_> {
    /// Sends the attempt's prompt unless it was already sent, and waits for the turn to end.
    pub(super) async fn prompt_agent(self, feedback: Option<Failure>) -> Result<Input> {
        let (service, task, run) = (self.service, self.get_task(), self.get_run());
        let project = self.load_project().await?;
        let environment = service.create_agent_environment(&project, task).await?;
        let turn = match self.find_turn().await? {
            Some((session, turn)) => {
                service
                    .sessions
                    .get_or_spawn_supervisor(session)?
                    .reconcile(Some(environment))
                    .await?;
                service.sessions.get_snapshot(session, Some(turn))?
            }
            None if feedback.is_some() && self.has_reached_limit()? => return Ok(Input::Suspended),
            None => {
                let task_state = &service.localize_task(&project, self.task_state);
                RunExecutor { task_state, ..self }
                    .send_prompt(feedback.as_ref(), environment)
                    .await?
            }
        };
        crash_point("task.prompted");
        let session = Some(turn.id);
        service
            .try_update_task(run.task, move |task_state| {
                task_state.set_running(run, DAEMON, session)
            })
            .await?;

        let ended = self.follow_turn(turn).await?;
        let Some(TurnResult { error, changes, denied, .. }) = ended.turn.result else {
            return Ok(Input::Suspended);
        };
        match error {
            None => {
                let summary = self.read_final_message(ended.id, ended.turn.number).await?;
                Ok(Input::Submitted(Submission {
                    summary,
                    changes,
                    denied_actions: denied,
                    ..<_>::default()
                }))
            }
            Some(error) if error.code == Code::ProtectedChanged => {
                // The session's message counts the turn's attempts, always 1, not the run's; strip
                // that prefix.
                let message = error.message.trim_start_matches("after 1 attempt, ");
                Ok(Input::TurnRejected(error.code.with_message(message).into()))
            }
            // The turn has waited as often as it may. With no backoffs, a new turn would fail at once.
            Some(error)
                if error.code.is_provider_failure()
                    && service.runtime.load_config().limits.max_backoffs > 0 =>
            {
                Ok(Input::Suspended)
            }
            Some(error) => Err(Error { hint: None, ..error }),
        }
    }

    /// Returns the agent's last message in turn `number` of `session`, which has ended.
    pub(super) async fn read_final_message(
        self,
        session: SessionId,
        number: TurnNumber,
    ) -> Result<String> {
        let log = self.service.runtime.home.session_log_path(session);
        let turn = self.service.sessions.get_snapshot(session, Some(number))?.turn;
        run_blocking(move || extract_final_message(read_turn_records(&log, &turn)?)).await
    }

    /// Cancels the attempt's turn if its prompt was sent, charges the task with the turn's usage,
    /// and returns the turn's session.
    pub(super) async fn end_turn(self) -> Result<Option<SessionId>> {
        let (service, id) = (self.service, self.get_task().id);
        let Some((session, turn)) = self.find_turn().await? else { return Ok(None) };
        let result = service.sessions.cancel_turn(session, turn).await?.turn.result;
        if service.runtime.store.read(|db| ledger::has_uncharged_turns(db, session))?
            || self.get_task().session != Some(session)
            || !self.task_state.may_have_changed_files
        {
            service.record_added_protected_files(id, session).await?;
            let changes = result.and_then(|result| result.changes);
            let has_changed_files = changes.is_none_or(|changes| changes.count > 0);
            let record = service.change_tasks(move |queue| {
                queue.charge_session_usage(id, session)?;
                queue.update_task(id, |task_state| {
                    task_state.task.session = Some(session);
                    task_state.may_have_changed_files |= has_changed_files;
                })
            });
            record.await?;
        }
        Ok(Some(session))
    }

    /// Returns the task's session, or `None` if the task has none or it was removed.
    pub(super) fn find_task_session(self) -> Result<Option<SessionSnapshot>> {
        let session = self.service.load_task(self.get_task().id)?.task.session;
        Ok(session.and_then(|session| self.service.sessions.get_snapshot(session, None).ok()))
    }

    /// Returns the turn that the attempt's prompt started, or `None` if the prompt was not sent.
    async fn find_turn(self) -> Result<Option<(SessionId, TurnNumber)>> {
        let key = self.run_state.get_attempt_key();
        if let Some(session) = self.service.runtime.find_by_key(key, index::find_by_key).await? {
            return Ok(Some((session, TurnNumber(1))));
        }
        let Some(session) = self.find_task_session()? else { return Ok(None) };
        let state =
            self.service.sessions.get_or_spawn_supervisor(session.id)?.reconcile(None).await?;
        Ok(state.find_turn_by_key(key).map(|turn| (session.id, turn)))
    }

    fn has_reached_limit(self) -> Result<bool> {
        let input = SchedulingInputLoader::new(self.service)?.load_input(self.get_task())?;
        Ok(scheduler::check_limits(self.get_task(), &input).is_some())
    }

    /// Prompts the agent in the task's session if that session can be reused, otherwise in a new
    /// one.
    async fn send_prompt(
        self,
        feedback: Option<&Failure>,
        environment: Environment,
    ) -> Result<SessionSnapshot> {
        let (service, task, key) =
            (self.service, self.get_task(), self.run_state.get_attempt_key());
        let Some(Claimant::Agent(agent)) = task.get_open_run().and_then(|run| run.claimant.clone())
        else {
            return Err(
                Code::NotClaimed.with_message(format!("no agent has claimed {}", self.get_run()))
            );
        };
        let config = service.runtime.load_valid_config()?;
        let create_prompt = |spec: &SessionSpec, has_task_context| Prompt {
            key,
            text: self.format_prompt(&config, spec, feedback, has_task_context),
            rules: TurnOptions {
                verify: None,
                no_verify: true,
                task_check: task.spec.rules.verify.clone(),
                attempts: Some(1),
                retry_until: task.spec.stop_at,
                ..task.spec.rules.clone()
            },
            environment: environment.clone(),
        };
        let is_usable = |session: &SessionSnapshot| {
            session.agent == agent && session.status != SessionStatus::Stopped
        };
        if let Some(session) = self.find_task_session()?.filter(is_usable)
            && service.delegation.can_reuse_session(session.id, task)?
        {
            let state =
                service.sessions.get_or_spawn_supervisor(session.id)?.reconcile(None).await?;
            let error = session.turn.result.and_then(|result| result.error);
            if (state.can_park() || feedback.is_some())
                && error.is_none_or(|error| {
                    !matches!(error.code, Code::ReloadFailed | Code::ContextFull)
                })
            {
                return service
                    .sessions
                    .send_prompt(session.id, create_prompt(&state.spec, state.has_replied))
                    .await;
            }
        }
        let mut options = SessionOptions { agent: Some(agent), ..task.spec.options.clone() };
        service.delegation.register_runner(self.get_run(), key, &mut options).await?;
        let directory = service.get_task_directory(task);
        let request = SessionRequest {
            directory: &directory,
            options: &options,
            rules: &task.spec.rules,
            environment: &environment,
        };
        let prompt =
            create_prompt(&service.sessions.resolve_session(&config, request)?.spec, false);
        let request = Open { directory, options, prompt };
        Ok(service.sessions.open_session(request).await?.snapshot)
    }

    fn format_prompt(
        self,
        config: &Config,
        spec: &SessionSpec,
        feedback: Option<&Failure>,
        has_task_context: bool,
    ) -> String {
        let policy = CommandPolicy {
            permissions: spec.permissions,
            allow: &spec.allow,
            saved_patterns: &config.list_allowed_commands(&spec.agent, &spec.workspace),
            verify: self.get_task().spec.rules.verify.as_deref(),
            directory: &spec.directory,
        };
        prompt::render_agent_prompt(
            (self.task_state, self.run_state),
            feedback,
            has_task_context,
            &policy,
        )
    }

    /// Copies the turn's pending requests and provider backoff to the run until the turn ends.
    /// Returns early during a backoff if a fallback agent is available or the task's `stop_at`
    /// comes first.
    async fn follow_turn(self, mut turn: SessionSnapshot) -> Result<SessionSnapshot> {
        let (service, task, run) = (self.service, self.get_task(), self.get_run());
        let mut recorded =
            task.get_open_run().map_or_default(|run| (run.pending_requests.clone(), run.backoff));
        loop {
            let describe = |request: &PermissionRequest| {
                format!("{} asks to {} ({})", turn.agent, request.action, request.id)
            };
            let (requests, backoff) =
                (turn.requests.iter().map(describe).collect::<Vec<_>>(), turn.backoff);
            if (&requests, backoff) != (&recorded.0, recorded.1) {
                recorded = (requests.clone(), backoff);
                service
                    .try_update_task(run.task, move |task_state| {
                        task_state.set_waiting(run, DAEMON, requests, backoff)
                    })
                    .await?;
            }
            if let Some(backoff) = backoff {
                let backoffs =
                    SchedulingInputLoader::new(service)?.load_input(task)?.provider_backoffs;
                if scheduler::should_fall_back(
                    &task.spec.assignee,
                    &backoffs,
                    (&turn.agent, backoff),
                ) {
                    return Ok(turn);
                } else if task.spec.is_stopped_at(backoff.until) {
                    service
                        .update_task(run.task, |task_state| {
                            task_state.add_blocker(Blocker::StopTime);
                        })
                        .await?;
                    return Ok(turn);
                }
            }
            service.enforce_cost_limit(task.id, &turn).await?;
            if turn.progress.is_complete() {
                return Ok(turn);
            }
            turn =
                service.sessions.wait_for_turn_change(turn.id, turn.turn.number, turn.seq).await?;
        }
    }
}

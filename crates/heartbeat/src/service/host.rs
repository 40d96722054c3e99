//! The daemon's implementation of the [`Host`] trait.

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use midwatch_api::inbox::{Item, Subject};
use midwatch_api::ops::{Environment, Open, Prompt, SessionOptions, TurnOptions};
use midwatch_api::session::ProviderBackoff;
use midwatch_api::{Code, Context, HumanDuration, IdempotencyKey, Result, SessionId, clock};
use midwatch_config::Home;
use midwatch_process::{CapturedStreams, SupervisedChild};
use midwatch_redact::get_redactor;
use midwatch_runtime::environments::{EnvironmentOwner, env_or_login_shell};
use midwatch_runtime::inbox::{self, Topic};
use midwatch_sandbox::Sandbox;
use midwatch_session::Command;
use midwatch_store::{Connection, Durability};
use midwatch_supervisor::index;

use super::HeartbeatService;
use crate::{ConditionOutput, DeliveryReceipt, HealthInputs, Host, WakeDelivery, WakeNotification};

/// The number of trailing bytes of the `wake_if` output that are compared.
const MAX_OUTPUT_BYTES: usize = 4 << 20;

pub(super) struct DaemonHost<'a> {
    pub service: &'a Arc<HeartbeatService>,
    /// The caller's environment, if there is a caller.
    pub environment: Option<Environment>,
}

impl DaemonHost<'_> {
    fn get_cached_environment(&self, session: Option<SessionId>) -> Option<Environment> {
        self.environment
            .clone()
            .or_else(|| self.service.runtime.environments.get(EnvironmentOwner::Wakes(session?)))
    }

    async fn load_environment(&self, session: Option<SessionId>) -> Result<Environment> {
        env_or_login_shell(self.get_cached_environment(session)).await
    }

    /// Sends `command` to `session`, with the environment for a new worker. Returns the receipt of
    /// the turn with `key`, if there is one.
    async fn send_command(
        &self,
        session: SessionId,
        command: Option<Command>,
        key: IdempotencyKey,
    ) -> Result<Option<DeliveryReceipt>> {
        let environment = self.get_cached_environment(Some(session));
        let state = self
            .service
            .sessions
            .get_or_spawn_supervisor(session)?
            .send_request(command, environment)
            .await?;
        let Some(number) = state.find_turn_by_key(key) else { return Ok(None) };
        let turn = self.service.sessions.get_snapshot(session, Some(number))?.turn;
        let failure =
            turn.result.and_then(|result| result.error).filter(|_| turn.started_at.is_none());
        Ok(Some(DeliveryReceipt { session, turn: number, failure }))
    }
}

impl Host for DaemonHost<'_> {
    fn now(&self) -> Timestamp {
        clock::now()
    }

    fn clock_uncertainty(&self) -> Result<midwatch_api::HumanDuration> {
        self.service.runtime.store.read(midwatch_runtime::gc::estimate_clock_uncertainty)
    }

    fn load_health_inputs(&self, session: SessionId) -> Result<Option<HealthInputs>> {
        let snapshot =
            self.service.runtime.store.read(|db| index::get_snapshot(db, session, None))?;
        Ok(snapshot.map(|snapshot| HealthInputs {
            is_prompting: !snapshot.progress.is_complete(),
            connection: self.service.sessions.get_worker_connection(session),
            snapshot,
        }))
    }

    fn load_provider_backoff(&self, provider: &str) -> Result<Option<ProviderBackoff>> {
        self.service.runtime.store.read(|db| inbox::find_backoff(db, provider))
    }

    fn watch_workspace(&self, workspace: &Path) {
        self.service.watcher.watch_workspace(&self.service.runtime.home, workspace);
    }

    async fn run_condition(
        &self,
        session: SessionId,
        command: &str,
        timeout: HumanDuration,
    ) -> Result<ConditionOutput> {
        let directory = self.service.sessions.get_snapshot(session, None)?.directory;
        let environment = self.load_environment(Some(session)).await?;
        let spawn = || {
            let mut shell = Sandbox::default().build_shell_command(command)?;
            shell.current_dir(&directory).env_clear().envs(environment.0);
            shell.env("PWD", &directory).env(Home::VARIABLE, self.service.runtime.home.path());
            SupervisedChild::spawn(shell, CapturedStreams::Stdout, MAX_OUTPUT_BYTES)
        };
        let child = spawn().context(format_args!("run it in {}", directory.display()))?;
        let (code, output) = child.wait_with_output(timeout.as_duration()).await;
        let timeout_error =
            || Code::TimeLimit.with_message(format!("it took over {timeout} (`wake_if_timeout`)"));
        Ok(ConditionOutput {
            exit_code: code.ok_or_else(timeout_error)?,
            output: get_redactor().redact_output(&output),
        })
    }

    async fn deliver_wake(&self, delivery: WakeDelivery) -> Result<DeliveryReceipt> {
        let WakeDelivery { session, agent, workspace, key, text, max_permissions, origin } =
            delivery;
        // Fail if the config is invalid: the scheduler uses the last valid config, but a new worker
        // cannot.
        self.service.runtime.load_valid_config()?;
        let wake =
            Command::Wake { key, text: text.clone(), max_permissions, origin: origin.into() };
        let delivered = if let Some(session) = session {
            self.send_command(session, Some(wake), key).await?
        } else {
            let options =
                SessionOptions { agent: Some(agent), wakeable: true, ..Default::default() };
            let (rules, environment) = (TurnOptions::default(), self.load_environment(None).await?);
            let prompt = Prompt { key, text, rules, environment };
            let request = Open { directory: workspace, options, prompt };
            let (session, _) = self.service.sessions.create_session(&request, wake).await?;
            self.send_command(session, None, key).await?
        };
        delivered.ok_or_else(|| Code::WorkerUnreachable.with_message("the session lost the prompt"))
    }

    async fn find_delivery(
        &self,
        session: Option<SessionId>,
        key: IdempotencyKey,
    ) -> Result<Option<DeliveryReceipt>> {
        match session.or(self.service.runtime.store.read(|db| index::find_by_key(db, key))?) {
            Some(session) => self.send_command(session, None, key).await,
            None => Ok(None),
        }
    }

    async fn queue_notification(
        &self,
        session: SessionId,
        WakeNotification { key, text, .. }: &WakeNotification,
    ) -> Result<()> {
        self.service.sessions.queue_prompt(session, *key, text.clone()).await
    }

    async fn replace_notice(
        &self,
        topic: &str,
        session: Option<SessionId>,
        notice: Option<String>,
    ) -> Result<()> {
        let (topic, hooks) =
            (Topic::Heartbeat(topic.to_owned()), self.service.runtime.load_config().hooks);
        let item = notice.map(|summary| Item::new(Subject::Notice, summary, session));
        let job = move |db: &Connection| {
            inbox::close_topic(db, &topic, "superseded")?;
            item.map_or(Ok(()), |item| inbox::add_item(db, &hooks, &topic, &item))
        };
        self.service.runtime.store.write(Durability::Synced, job).await
    }
}

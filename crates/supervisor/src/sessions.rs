//! The session methods that handlers and other services call.
//!
//! Each call is idempotent: a prompt is applied once per [`IdempotencyKey`]. So a service that
//! stores its key first finds, after a crash, the turn that it had started.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use midwatch_api::event::{Event, Record, RecordHeader, collect_reply};
use midwatch_api::ops::{Accepted, Open, Prompt, TurnOptions};
use midwatch_api::session::{SessionSnapshot, SessionSpec, Turn};
use midwatch_api::text::truncate_to_tail;
use midwatch_api::{Code, Context, Error, IdempotencyKey, Result, Seq, SessionId, TurnNumber};
use midwatch_config::{AgentScope, Config, ResolvedSession, SessionRequest};
use midwatch_journal::Reader;
use midwatch_process::crash_point;
use midwatch_runtime::environments::{EnvironmentKey, EnvironmentOwner, env_or_login_shell};
use midwatch_runtime::{Intent, PostCommit, run_blocking};
use midwatch_session::{Command, Follower, LifecycleState, Log, OpenTurn, State};
use midwatch_store::{Connection, Durability};
use tokio::time::timeout;

use crate::{NewSession, SessionIntent, SessionService, index};

/// The maximum number of bytes of an agent's reply that are forwarded to another agent.
const MAX_REPLY_BYTES: usize = 8 * 1024;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

impl SessionService {
    /// Returns the snapshot of `session` for `turn`, or else for its [default
    /// turn](State::get_default_turn).
    pub fn get_snapshot(
        &self,
        session: SessionId,
        turn: Option<TurnNumber>,
    ) -> Result<SessionSnapshot> {
        match (self.runtime.store.read(|db| index::get_snapshot(db, session, turn))?, turn) {
            (Some(found), _) => Ok(found),
            (None, Some(turn)) => {
                Err(Code::UnknownId.with_message(format!("{session} has no turn {turn}")))
            }
            (None, None) if self.runtime.store.read(|db| index::has_session(db, session))? => {
                self.read_initial_snapshot(session)
            }
            (None, None) => Err(unknown_session_error(&session.to_string())),
        }
    }

    /// Builds the snapshot of a session that has no indexed turn from the indexed part of its log,
    /// as the index stores snapshots only per turn.
    fn read_initial_snapshot(&self, session: SessionId) -> Result<SessionSnapshot> {
        let (indexed, _) = self.runtime.store.read(|db| index::get_progress(db, session))?;
        let path = self.runtime.home.session_log_path(session);
        let mut log = Follower::open(&path)?;
        while log.state().seq < indexed && log.apply_next_record()?.is_some() {}
        if log.state().newest_turn() != TurnNumber::default() {
            return self.get_snapshot(session, Some(log.state().newest_turn()));
        }
        let first = Reader::open(&path).and_then(|mut log| log.next_record::<Record>());
        let opened_at = first.context("read the log")?.map_or_default(|record| record.at);
        Ok(log.state().build_initial_snapshot(opened_at))
    }

    /// Opens a session, and returns once it and its first turn are durable.
    pub async fn open_session(self: &Arc<Self>, request: Open) -> Result<Accepted> {
        self.runtime
            .create_once(request.prompt.key, Box::pin(self.clone().open_or_join(request)))
            .await
    }

    async fn open_or_join(self: Arc<Self>, mut request: Open) -> Result<Accepted> {
        request.prompt.environment = env_or_login_shell(Some(request.prompt.environment)).await?;
        let key = request.prompt.key;
        let (id, warnings) = match self.runtime.store.read(|db| index::find_by_key(db, key))? {
            Some(id) => (id, Vec::new()),
            None => self.create_session(&request, build_prompt_command(&request.prompt)).await?,
        };
        crash_point("session.opened");
        self.get_or_spawn_supervisor(id)?.reconcile(Some(request.prompt.environment)).await?;
        let notes = self
            .observers
            .iter()
            .map(|observer| observer.list_notes(id))
            .collect::<Result<Vec<_>>>()?
            .concat();
        Ok(Accepted { snapshot: self.get_snapshot(id, Some(TurnNumber(1)))?, warnings, notes })
    }

    /// Resolves `request` into a session spec. Fails if the spec names an unknown backend.
    pub fn resolve_session(
        &self,
        config: &Config,
        request: SessionRequest<'_>,
    ) -> Result<ResolvedSession> {
        let resolved = ResolvedSession::new(&self.runtime.home, config, request)?;
        self.backends.get_by_name(&resolved.spec.backend).map(|_| resolved)
    }

    /// Validates `request`, and then creates the session's log, starting with `first_command`, and
    /// its row. Returns the id and any warnings.
    pub async fn create_session(
        self: &Arc<Self>,
        request: &Open,
        first_command: Command,
    ) -> Result<(SessionId, Vec<String>)> {
        let (prompt, config) = (&request.prompt, self.runtime.load_valid_config()?);
        let ResolvedSession { mut spec, warnings } =
            self.resolve_session(&config, request.into())?;
        self.backends
            .get_by_name(&spec.backend)?
            .validate_session(&spec, &config, &prompt.environment)
            .await?;

        let initial_events = State::new(spec.clone()).decide_command(first_command)?;
        for observer in self.observers.iter() {
            observer.prepare_session(&mut spec, request, &config)?;
        }

        let scope = AgentScope::resolve(&self.runtime.home, &config, &spec.workspace, &spec.agent);
        let (id, scope) = (spec.id, scope.filter(|_| request.options.wakeable));
        SessionIntent { session: id }
            .run_with_rollback(self, self.store_session(spec, initial_events, prompt, scope))
            .await?;
        Ok((id, warnings))
    }

    async fn store_session(
        self: &Arc<Self>,
        spec: SessionSpec,
        initial_events: Vec<Event>,
        prompt: &Prompt,
        scope: Option<AgentScope>,
    ) -> Result<()> {
        let (id, key, home, log_spec) =
            (spec.id, prompt.key, self.runtime.home.clone(), spec.clone());
        run_blocking(move || {
            home.create_session_directory(id)?;
            Log::create(&home.session_log_path(id), log_spec, initial_events)?;
            crash_point("session.logged");
            Ok(())
        })
        .await?;
        if prompt.rules.unattended {
            self.runtime
                .save_environment(EnvironmentKey::Session(id), prompt.environment.clone())
                .await?;
        }
        let session =
            NewSession { spec, key, wake_scope: scope, environment: prompt.environment.clone() };
        let service = self.clone();
        let insert = move |db: &Connection| {
            SessionIntent { session: id }.close(db)?;
            index::insert_session(db, &session.spec, key)?;
            service
                .observers
                .iter()
                .map(|observer| observer.on_session_created(db, &session))
                .collect()
        };
        self.runtime.store.transact(Durability::Synced, insert).await.map(PostCommit::run)
    }

    /// Queues `prompt` in `session`, and returns once the turn is durable.
    pub async fn send_prompt(
        self: &Arc<Self>,
        session: SessionId,
        prompt: Prompt,
    ) -> Result<SessionSnapshot> {
        // Reject an invalid config now: if a worker had to be launched, it would fail the turn.
        self.runtime.load_valid_config()?;
        self.runtime
            .environments
            .replace_existing(EnvironmentOwner::Wakes(session), &prompt.environment);
        let command = Some(build_prompt_command(&prompt));
        let state = self
            .get_or_spawn_supervisor(session)?
            .send_request(command, Some(prompt.environment))
            .await?;
        crash_point("session.prompted");
        self.get_snapshot(session, state.find_turn_by_key(prompt.key))
    }

    /// Queues `text` as an unattended prompt without a check, once per `key`. Does nothing if
    /// `session` is stopped.
    pub async fn queue_prompt(
        self: &Arc<Self>,
        session: SessionId,
        key: IdempotencyKey,
        text: String,
    ) -> Result<()> {
        let options = TurnOptions { unattended: true, no_verify: true, ..TurnOptions::default() };
        let environment = self.runtime.environments.get(EnvironmentOwner::Delegation(session));
        match self
            .get_or_spawn_supervisor(session)?
            .send_request(Some(Command::Prompt { key, text, options }), environment)
            .await
        {
            Err(error) if error.code != Code::SessionStopped => Err(error),
            _ => Ok(()),
        }
    }

    /// Waits until `turn` has ended, or its snapshot is newer than `seen_seq`. Cancel safe.
    pub async fn wait_for_turn_change(
        self: &Arc<Self>,
        session: SessionId,
        turn: TurnNumber,
        seen_seq: Seq,
    ) -> Result<SessionSnapshot> {
        let mut handle = None;
        let mut published_seq = Seq::default();
        loop {
            let snapshot = self.get_snapshot(session, Some(turn))?;
            if snapshot.progress.is_complete() || snapshot.seq > seen_seq {
                return Ok(snapshot);
            }
            let handle = match &mut handle {
                Some(handle) => handle,
                None => handle.insert(self.get_or_spawn_supervisor(session)?),
            };
            published_seq = handle.wait_until(|state| state.seq > published_seq).await?.seq;
        }
    }

    /// Waits until `turn` has ended. Cancel safe.
    pub async fn wait_for_turn_end(
        self: &Arc<Self>,
        session: SessionId,
        turn: TurnNumber,
    ) -> Result<SessionSnapshot> {
        self.wait_for_turn_change(session, turn, Seq(u64::MAX)).await
    }

    /// Waits until the agent is not working on a prompt of the turn in `snapshot`. Cancel safe.
    pub async fn wait_for_prompt_end(self: &Arc<Self>, snapshot: &SessionSnapshot) -> Result<()> {
        let has_ended = |state: &State| {
            let turn = state.find_open_turn(snapshot.turn.number);
            state.seq >= snapshot.seq && !turn.is_some_and(OpenTurn::is_prompting)
        };
        self.get_or_spawn_supervisor(snapshot.id)?.wait_until(has_ended).await.map(drop)
    }

    /// Cancels `turn`, and returns once it has ended.
    pub async fn cancel_turn(
        self: &Arc<Self>,
        session: SessionId,
        turn: TurnNumber,
    ) -> Result<SessionSnapshot> {
        self.get_or_spawn_supervisor(session)?.send_command(Command::Cancel { turn }).await?;
        self.wait_for_turn_end(session, turn).await
    }

    /// Cancels `turn` and parks `session`, which terminates any processes that the turn left
    /// running.
    pub async fn cancel_and_park(
        self: &Arc<Self>,
        session: SessionId,
        turn: TurnNumber,
    ) -> Result<()> {
        self.cancel_turn(session, turn).await?;
        self.park_session(session).await.map(drop)
    }

    /// Waits until `session`, which was asked to park, has parked, cannot park, or has a new turn.
    pub async fn wait_until_parked(self: &Arc<Self>, session: SessionId) -> Result<()> {
        let mut handle = self.get_or_spawn_supervisor(session)?;
        handle.reconcile(None).await?;
        let has_ended = |state: &State| {
            state.lifecycle != LifecycleState::Parking
                || !state.can_park()
                || state.current_turn().is_some()
        };
        handle.wait_until(has_ended).await.map(drop)
    }

    /// Like [`get_snapshot`](Self::get_snapshot), but first indexes the log of an A2A worker, which
    /// accepts prompts without involving the daemon.
    pub async fn get_fresh_snapshot(&self, session: SessionId) -> Result<SessionSnapshot> {
        if let Some(worker) = self.registry.get_a2a_supervisor(session) {
            // On a timeout or an error, return the possibly stale snapshot.
            let _ = timeout(CATCH_UP_TIMEOUT, worker.reconcile(None)).await;
        }
        self.get_snapshot(session, None)
    }

    /// Parks `session` as soon as it has no turn, without waiting for its idle timeout.
    pub async fn park_session(self: &Arc<Self>, session: SessionId) -> Result<SessionSnapshot> {
        self.get_or_spawn_supervisor(session)?.send_command(Command::Park).await?;
        self.get_snapshot(session, None)
    }

    /// Stops `session` and its descendants, and returns once all their processes have exited.
    pub async fn stop_session(self: &Arc<Self>, session: SessionId) -> Result<SessionSnapshot> {
        for observer in self.observers.iter() {
            if observer.stop_session_tree(session).await? {
                return self.get_snapshot(session, None);
            }
        }
        self.stop_single_session(session).await?;
        self.get_snapshot(session, None)
    }

    /// Stops `session` but not its descendants, and returns once it has stopped.
    pub async fn stop_single_session(self: &Arc<Self>, session: SessionId) -> Result<()> {
        let mut handle = self.get_or_spawn_supervisor(session)?;
        handle.send_command(Command::Stop).await?;
        self.runtime.environments.remove(EnvironmentOwner::Wakes(session));
        handle.wait_until(|state| state.lifecycle == LifecycleState::Stopped).await.map(drop)
    }

    /// Returns the last 8 KiB of the agent's reply in `turn`, or `None` if the turn has not ended.
    pub async fn read_reply_tail(&self, turn: &SessionSnapshot) -> Result<Option<String>> {
        let Turn { number, ended_at: Some(_), .. } = turn.turn else { return Ok(None) };
        let records = read_turn_records(&self.runtime.home.session_log_path(turn.id), &turn.turn)?;
        run_blocking(move || {
            Ok(Some(truncate_to_tail(&collect_reply(number, records)?, MAX_REPLY_BYTES)))
        })
        .await
    }
}

/// Returns the records of `log` after `turn` was queued, up to and including the turn's end.
pub fn read_turn_records(
    log: &Path,
    turn: &Turn,
) -> Result<impl Iterator<Item = Result<Record>> + Send + use<>> {
    let Turn { number, first_seq, .. } = *turn;
    let mut log = Reader::open(log).context("read the log")?;
    log.skip_while(|line: &RecordHeader| line.seq <= first_seq).context("read the log")?;
    let mut has_ended = false;
    Ok(std::iter::from_fn(move || {
        let record =
            (!has_ended).then(|| log.next_record().context("read the log"))?.transpose()?;
        has_ended = matches!(record, Ok(Record { event: Event::TurnEnded { turn, .. }, .. }) if turn == number);
        Some(record)
    }))
}

/// Returns the error for a `target` that matches no session.
pub fn unknown_session_error(target: &str) -> Error {
    let message = format!("there is no session `{target}`");
    Code::UnknownId.with_message(message).hint("`midwatch ls` lists them.")
}

fn build_prompt_command(prompt: &Prompt) -> Command {
    Command::Prompt { key: prompt.key, text: prompt.text.clone(), options: prompt.rules.clone() }
}

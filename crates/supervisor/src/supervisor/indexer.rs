//! Applies the events of a session's log to the index, the inbox and the hook queue.

use std::sync::Arc;

use midwatch_api::event::{Event, Record};
use midwatch_api::inbox::{Item, Subject};
use midwatch_api::quota::ProviderQuota;
use midwatch_api::session::Turn;
use midwatch_api::usage::UsageTotals;
use midwatch_api::{Code, ItemId, Result, Seq, SessionId};
use midwatch_config::{Config, HookEvent};
use midwatch_process::crash_point;
use midwatch_runtime::inbox::{self, Topic};
use midwatch_runtime::{PostCommit, hooks};
use midwatch_session::{Follower, State};
use midwatch_store::{Abort, Connection, Durability};

use crate::registry::StateSender;
use crate::{
    EndedTurn, IdleCost, IndexedBatch, LastMessage, SessionObserver, SessionService, index, quotas,
};

/// The number of records that are read before yielding to other tasks.
const RECORDS_PER_YIELD: usize = 256;

pub(super) struct Indexer {
    service: Arc<SessionService>,
    follower: Follower,
    state_tx: StateSender,
    /// The last event whose effects are in the database.
    indexed_seq: Seq,
    needs_recovery: bool,
    last_message: LastMessage,
}

/// A database change that an event causes.
enum Effect {
    EndTurn(Box<EndedTurn>),
    OpenItem(Topic, Box<Item>),
    CloseItem(Topic, String),
    RecordQuota(ProviderQuota),
    RecordIdleCost(IdleCost),
    StopSession,
}

impl Indexer {
    pub fn new(service: Arc<SessionService>, id: SessionId, state_tx: StateSender) -> Result<Self> {
        let follower = Follower::open(&service.runtime.home.session_log_path(id))?;
        let spec = &follower.state().spec;
        let (indexed_seq, needs_recovery) =
            service.runtime.store.read(|db| index::get_progress(db, spec.id))?;
        Ok(Self {
            service,
            follower,
            state_tx,
            indexed_seq,
            needs_recovery,
            last_message: LastMessage::default(),
        })
    }

    pub fn state(&self) -> &State {
        self.follower.state()
    }

    /// Completes when no handle to the session is left.
    pub async fn wait_until_unused(&self) {
        self.state_tx.closed().await;
    }

    /// Indexes the log up to `limit`, or else to its end. The new state is published only after the
    /// commit, so a subscriber that sees an event also finds it in the next snapshot.
    pub async fn catch_up(&mut self, limit: Option<Seq>) -> Result<()> {
        let (mut effects, mut needs_commit, mut has_progressed) = (Vec::new(), false, false);
        for count in 1.. {
            let is_below_limit = limit.is_none_or(|limit| self.state().seq < limit);
            let next = if is_below_limit { self.follower.apply_next_record()? } else { None };
            let Some((record, ended)) = next else { break };
            self.last_message.apply_event(&record.event);
            if record.seq > self.indexed_seq && record.event.is_lifecycle() {
                needs_commit = true;
                has_progressed |= matches!(
                    record.event,
                    Event::Usage(_) | Event::Prompt { .. } | Event::TurnBackedOff { .. }
                );
                effects.extend(derive_effects(&record, ended, self.state(), &self.last_message));
            }
            if count % RECORDS_PER_YIELD == 0 {
                tokio::task::yield_now().await;
            }
        }
        if limit.is_none() && self.state().seq < self.indexed_seq {
            self.validate_shorter_log()?;
            needs_commit = true;
        }
        let state = Arc::new(self.state().clone());
        if needs_commit {
            crash_point("index.behind");
            self.commit(state.clone(), effects).await?;
        }
        if has_progressed && state.current_turn().is_some() {
            self.service.observers.iter().for_each(|observer| observer.on_turn_progress(&state));
        }
        let is_busy = state.get_runnable_turn().is_some() && state.requests.is_empty();
        self.service.runtime.set_busy(midwatch_api::RunId::Session(state.spec.id), is_busy);
        self.state_tx.send_replace(state);
        Ok(())
    }

    /// Fails unless the log has been read up to `written_seq`.
    pub fn check_read_up_to(&self, written_seq: Seq) -> Result<()> {
        if self.state().seq < written_seq {
            Err(self.truncated_log_error(written_seq))
        } else {
            Ok(())
        }
    }

    fn truncated_log_error(&self, expected_seq: Seq) -> midwatch_api::Error {
        let State { spec, seq, .. } = self.state();
        let reason = format!("its last seq is {seq}, expected {expected_seq}");
        midwatch_session::damaged_log_error(
            &self.service.runtime.home.session_log_path(spec.id),
            reason,
        )
    }

    /// Checks a log that is shorter than the index. A power loss can drop unsynced events, which is
    /// accepted. A log that lost a turn, or its start or end, is damaged: the turn would run again,
    /// or its result would be attributed to another turn.
    fn validate_shorter_log(&self) -> Result<()> {
        let state = self.state();
        let get_indexed_snapshot = |turn| {
            self.service.runtime.store.read(|db| index::get_snapshot(db, state.spec.id, turn))
        };
        let newest =
            self.service.runtime.store.read(|db| index::get_newest_turn(db, state.spec.id))?;
        let mut is_consistent = newest.is_none_or(|newest| newest == state.newest_turn());
        for open in state.open_turns() {
            let indexed_turn =
                get_indexed_snapshot(Some(open.number))?.map(|snapshot| snapshot.turn);
            is_consistent &= indexed_turn.is_none_or(|stored| {
                stored.result.is_none() && stored.started_at == open.started_at
            });
        }
        if is_consistent { Ok(()) } else { Err(self.truncated_log_error(self.indexed_seq)) }
    }

    async fn commit(&mut self, state: Arc<State>, effects: Vec<Effect>) -> Result<()> {
        let config = self.service.runtime.load_config();
        let may_change_backoff = effects.iter().any(|effect| {
            matches!(
                effect,
                Effect::OpenItem(Topic::ProviderBackoff(_), _) | Effect::RecordQuota(_)
            )
        });
        let has_effects = !effects.is_empty();
        let seq = state.seq;
        let ended_turns: Vec<_> = effects
            .iter()
            .filter_map(|effect| match effect {
                Effect::EndTurn(turn) => Some(UsageTotals::from_turn(&turn.snapshot.turn)),
                _ => None,
            })
            .collect();
        let service = self.service.clone();
        let job = move |db: &Connection| {
            index::update_session(db, &state)?;
            let has_stopped = effects.iter().any(|effect| matches!(effect, Effect::StopSession));
            let observers = &*service.observers;
            let batch =
                IndexedBatch { state: &state, hooks: &config.hooks, has_effects, has_stopped };
            effects
                .into_iter()
                .map(|effect| effect.apply(db, &state, &config, observers))
                .chain(observers.iter().map(|observer| observer.on_batch_indexed(db, &batch)))
                .collect()
        };
        self.service.runtime.store.transact(Durability::Derived, job).await.map(PostCommit::run)?;
        self.indexed_seq = seq;
        for usage in ended_turns {
            self.service.runtime.metrics.record_turn(&self.state().spec.agent, usage);
        }
        if may_change_backoff {
            self.service.runtime.notify_settings_changed();
        }
        Ok(())
    }

    /// Durably marks the session, so that a restarted daemon spawns its supervisor.
    pub async fn mark_for_recovery(&mut self) -> Result<()> {
        self.set_needs_recovery(true, Durability::Synced).await
    }

    pub async fn clear_recovery_mark(&mut self) -> Result<()> {
        self.set_needs_recovery(false, Durability::Derived).await
    }

    async fn set_needs_recovery(
        &mut self,
        needs_recovery: bool,
        durability: Durability,
    ) -> Result<()> {
        if self.needs_recovery != needs_recovery {
            let id = self.state().spec.id;
            self.service
                .runtime
                .store
                .write(durability, move |db| index::set_needs_recovery(db, id, needs_recovery))
                .await?;
            self.needs_recovery = needs_recovery;
        }
        Ok(())
    }
}

/// Returns the effects of `record`. `state` is the state after that record.
fn derive_effects(
    record: &Record,
    ended: Option<Turn>,
    state: &State,
    last_message: &LastMessage,
) -> Vec<Effect> {
    let (session, provider) = (state.spec.id, &state.spec.provider);
    let open = |topic, id, subject, summary| {
        Effect::OpenItem(
            topic,
            Box::new(Item { id, subject, summary, session: Some(session), added_at: record.at }),
        )
    };
    let end_turn = |turn| {
        Effect::EndTurn(Box::new(EndedTurn {
            snapshot: state.build_snapshot(turn),
            last_message: last_message.clone(),
        }))
    };
    let supersede_notices = || Effect::CloseItem(Topic::Notices(session), "superseded".into());
    let display_name = state.spec.name.as_ref().unwrap_or(&state.spec.agent);
    match (&record.event, ended) {
        (Event::PermissionRequested(request), _) => {
            let subject = Subject::Permission { action: request.action.clone() };
            let summary = format!("{display_name} asks to {}", request.action);
            vec![open(Topic::Request(request.id), request.id, subject, summary)]
        }
        (Event::PermissionAnswered { id, verdict }, _) => {
            let outcome = verdict.map_or("lapsed".into(), |verdict| verdict.to_string());
            vec![Effect::CloseItem(Topic::Request(*id), outcome)]
        }
        (Event::PermissionExpired { id }, _) => {
            vec![Effect::CloseItem(Topic::Request(*id), "denied, as nobody answered".into())]
        }
        (Event::TurnBackedOff { backoff, provider_error: Some(message) }, _) => {
            let subject =
                Subject::ProviderBackoff { provider: provider.clone(), backoff: *backoff };
            let summary = format!("turns of the provider {provider} are suspended: {message}");
            vec![open(Topic::ProviderBackoff(provider.clone()), ItemId::random(), subject, summary)]
        }
        (Event::Quota(quota), _) => vec![Effect::RecordQuota(ProviderQuota {
            provider: provider.clone(),
            reported_at: record.at,
            quota: quota.clone(),
        })],
        (Event::Usage(usage), _) if state.current_turn().is_none() => {
            let (seq, reported_at, amount) = (record.seq, record.at, usage.get_cost_in_usd());
            vec![Effect::RecordIdleCost(IdleCost { seq, reported_at, amount })]
        }
        (Event::TurnEnded { .. }, Some(ended)) if ended.origin.is_some() => vec![end_turn(ended)],
        (Event::TurnEnded { turn, result }, Some(ended)) => {
            // These errors occur long after a turn starts, or before it starts, when the user is
            // unlikely to be watching.
            let needs_notice = |code: Code| {
                matches!(code, Code::Interrupted | Code::Stalled)
                    || code.is_temporary_provider_failure()
                    || (ended.started_at.is_none() && code != Code::Cancelled)
            };
            let notice =
                result.error.as_ref().filter(|error| needs_notice(error.code)).map(|error| {
                    let summary = format!("{display_name}, turn {turn}: {error}");
                    open(Topic::Notices(session), ItemId::random(), Subject::Notice, summary)
                });
            [end_turn(ended)].into_iter().chain(notice).collect()
        }
        // Only a user's prompt supersedes the notices: a wake does not show that the user has seen
        // them.
        (Event::TurnQueued { rules, .. }, _) if rules.origin.is_none() => vec![supersede_notices()],
        (Event::SessionStopped, _) => vec![supersede_notices(), Effect::StopSession],
        _ => Vec::new(),
    }
}

impl Effect {
    fn apply(
        self,
        db: &Connection,
        state: &State,
        config: &Config,
        observers: &[Box<dyn SessionObserver>],
    ) -> Result<PostCommit, Abort> {
        let hooks = &config.hooks;
        match self {
            Self::EndTurn(turn) => {
                index::upsert_turn(db, &turn.snapshot)?;
                if !observers.iter().any(|observer| observer.suppresses_hook(&turn)) {
                    hooks::enqueue_calls(db, hooks, HookEvent::TurnEnded, &turn.snapshot)?;
                }
                observers
                    .iter()
                    .try_for_each(|observer| observer.on_turn_ended(db, &turn, hooks))?;
            }
            Self::OpenItem(topic, item) => inbox::add_item(db, hooks, &topic, &item)?,
            Self::CloseItem(topic, outcome) => inbox::close_topic(db, &topic, &outcome)?,
            Self::RecordQuota(report) => quotas::record_quota(db, &report, &config.budget, hooks)?,
            Self::RecordIdleCost(cost) => {
                let observers = observers.iter();
                return observers
                    .map(|observer| observer.on_idle_cost(db, &state.spec, &cost))
                    .collect();
            }
            Self::StopSession => {
                let snapshot = index::get_snapshot(db, state.spec.id, None)?;
                hooks::enqueue_calls(db, hooks, HookEvent::SessionStopped, &snapshot)?;
            }
        }
        Ok(PostCommit::default())
    }
}

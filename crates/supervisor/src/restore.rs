//! Restoring the index of sessions from their logs.

use std::path::Path;

use jiff::Timestamp;
use midwatch_api::event::{Event, Record};
use midwatch_api::session::SessionSnapshot;
use midwatch_api::{IdempotencyKey, Result, Seq, SessionId};
use midwatch_journal::Reader;
use midwatch_runtime::restore::{RestoreOutcome, list_ids_in_directory};
use midwatch_runtime::run_blocking;
use midwatch_session::{Follower, LifecycleState, State};
use midwatch_store::{Connection, Durability, rusqlite};

use crate::{SessionService, index};

type TurnRecorder = fn(&Connection, &SessionSnapshot) -> rusqlite::Result<()>;

impl SessionService {
    /// Indexes each session that has a log but no row. `record_turn` is called for each finished
    /// turn, in the transaction that indexes it.
    pub async fn restore_index(&self, record_turn: TurnRecorder) -> Result<RestoreOutcome> {
        let mut ids: Vec<SessionId> =
            list_ids_in_directory(&self.runtime.home.sessions_directory())?;
        ids.retain(|&id| self.runtime.store.read(|db| index::has_session(db, id)) != Ok(true));
        ids.sort_by_cached_key(|&id| read_open_time(&self.runtime.home.session_log_path(id)));
        let mut report = RestoreOutcome::default();
        for id in ids {
            let has_worker = self.backends.iter().any(|backend| backend.records().contains(id));
            let log = self.runtime.home.session_log_path(id);
            match run_blocking(move || RestoredSession::read(&log, has_worker)).await {
                Ok(restored) if restored.is_abandoned() => {}
                Ok(restored) => {
                    self.runtime
                        .store
                        .write(Durability::Derived, move |db| restored.store(db, record_turn))
                        .await?;
                    report.restored_count += 1;
                }
                Err(error) => report.errors.push(error.message),
            }
        }
        Ok(report)
    }
}

fn read_open_time(log: &Path) -> Option<Timestamp> {
    Reader::open(log).ok()?.next_record::<Record>().ok()?.map(|first| first.at)
}

/// The data to index for a session, read from its log. Restoring its ended turns runs no hooks.
struct RestoredSession {
    state: State,
    /// The key of the first prompt, which is the key of the request that opened the session.
    key: Option<IdempotencyKey>,
    ended_turns: Vec<SessionSnapshot>,
    /// Whether the session has a worker, or a log that needs repair.
    needs_recovery: bool,
}

impl RestoredSession {
    fn read(log: &Path, has_worker: bool) -> Result<Self> {
        let (mut follower, mut key, mut ended) = (Follower::open(log)?, None, Vec::new());
        let is_damaged = loop {
            match follower.apply_next_record() {
                Ok(Some((record, turn))) => {
                    if let Event::TurnQueued { key: prompt_key, .. } = record.event {
                        key.get_or_insert(prompt_key);
                    }
                    ended.extend(turn.map(|turn| follower.state().build_snapshot(turn)));
                }
                end => break end.is_err(),
            }
        };
        let state = follower.state().clone();
        Ok(Self { state, key, ended_turns: ended, needs_recovery: has_worker || is_damaged })
    }

    /// Returns whether a daemon crashed while opening the session. The caller then got no response
    /// and retried, so the session is not restored.
    fn is_abandoned(&self) -> bool {
        self.state.seq <= Seq(2) && !self.needs_recovery
    }

    fn store(mut self, db: &Connection, record_turn: TurnRecorder) -> rusqlite::Result<()> {
        let id = self.state.spec.id;
        let is_taken =
            |key: &IdempotencyKey| index::find_by_key(db, *key).is_ok_and(|other| other.is_some());
        let key = self.key.filter(|key| !is_taken(key)).unwrap_or_else(IdempotencyKey::random);
        index::insert_session(db, &self.state.spec, key)?;
        for turn in &self.ended_turns {
            index::upsert_turn(db, turn).and_then(|()| record_turn(db, turn))?;
        }
        let open_turn_seq = self.state.current_turn().map(|open| open.turn.first_seq);
        let is_idle =
            matches!(self.state.lifecycle, LifecycleState::Parked | LifecycleState::Stopped)
                && open_turn_seq.is_none()
                && self.state.takeover_owner.is_none();
        // The supervisor indexes the later events, which adds the pending requests to the inbox
        // again.
        self.state.seq = open_turn_seq.unwrap_or(self.state.seq);
        index::update_session(db, &self.state)?;
        index::set_needs_recovery(db, id, self.needs_recovery || !is_idle)
    }
}

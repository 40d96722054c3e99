//! How heartbeats react to sessions and the clock.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::SignedDuration;
use midwatch_api::session::SessionSpec;
use midwatch_api::{Result, SessionId, clock};
use midwatch_config::Hook;
use midwatch_runtime::environments::EnvironmentOwner;
use midwatch_runtime::{ClockObserver, PostCommit};
use midwatch_store::{Abort, Connection, Durability};
use midwatch_supervisor::{EndedTurn, IndexedBatch, NewSession, SessionObserver};

use super::indexing::{WakeEnded, handle_state_change};
use super::{HeartbeatService, health};
use crate::tables::states::{self, NewWakeState};
use crate::tables::{self};

/// Adapts [`HeartbeatService`] to the observer traits of the services that it depends on.
pub struct HeartbeatObserver(pub Arc<HeartbeatService>);

#[async_trait]
impl SessionObserver for HeartbeatObserver {
    /// Registers the new session as the target of its agent's policy, replacing any earlier
    /// session.
    fn on_session_created(
        &self,
        db: &Connection,
        session: &NewSession,
    ) -> Result<PostCommit, Abort> {
        let Some(scope) = session.wake_scope else { return Ok(PostCommit::default()) };
        let SessionSpec { id, agent, workspace, provider, .. } = &session.spec;
        let state = NewWakeState { session: *id, agent, workspace, provider, scope };
        let replaced = states::register_session(db, &state, clock::now())?;
        let (service, id, environment) = (self.0.clone(), *id, session.environment.clone());
        Ok(PostCommit::new(move || {
            let environments = &service.runtime.environments;
            replaced.inspect(|replaced| environments.remove(EnvironmentOwner::Wakes(*replaced)));
            environments.insert([EnvironmentOwner::Wakes(id)], &environment);
            service.notify_due();
        }))
    }

    fn list_notes(&self, session: SessionId) -> Result<Vec<String>> {
        self.0.list_wake_notes(session)
    }

    fn suppresses_hook(&self, turn: &EndedTurn) -> bool {
        WakeEnded::from_turn(turn).is_some_and(|wake| wake.is_quiet())
    }

    fn on_turn_ended(
        &self,
        db: &Connection,
        turn: &EndedTurn,
        hooks: &[Hook],
    ) -> Result<(), Abort> {
        Ok(WakeEnded::from_turn(turn)
            .map_or(Ok(()), |wake| wake.record_reply(db, turn.snapshot.id, hooks))?)
    }

    fn on_batch_indexed(
        &self,
        db: &Connection,
        batch: &IndexedBatch<'_>,
    ) -> Result<PostCommit, Abort> {
        let service = handle_state_change(db, batch.state, batch.hooks)?.then(|| self.0.clone());
        Ok(service.map_or_default(|service| PostCommit::new(move || service.notify_due())))
    }

    async fn on_connection_changed(&self, session: SessionId) {
        let hooks = self.0.runtime.load_config().hooks;
        let record = move |db: &Connection| health::schedule_report(db, &hooks, session);
        if let Err(error) = self.0.runtime.store.write(Durability::Derived, record).await {
            tracing::error!("cannot report the health of {session}: {error}");
        }
    }
}

impl ClockObserver for HeartbeatObserver {
    fn on_clock_jump(&self, db: &Connection, jump: SignedDuration) -> Result<PostCommit, Abort> {
        if jump.is_negative() {
            health::reset_report_times(db)?;
            tables::shift_timestamps(db, jump)?;
        }
        Ok(PostCommit::default())
    }
}

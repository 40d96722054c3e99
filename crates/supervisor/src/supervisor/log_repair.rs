//! Repair of a damaged session log: the session is stopped, and a notice is added to the inbox.

use std::sync::Arc;

use midwatch_api::inbox::{Item, Subject};
use midwatch_api::session::{SessionSnapshot, SessionSpec, TurnRules};
use midwatch_api::worker::LOCAL_BACKEND;
use midwatch_api::{Code, Error, HumanDuration, Result, Seq, SessionId};
use midwatch_runtime::{inbox, run_blocking};
use midwatch_session::{Follower, IndexedSession};
use midwatch_store::{Connection, Durability, Select, Text};

use crate::{SessionService, index};

impl SessionService {
    /// Returns the spec of session `id` from its log or, if that is damaged, a fallback from the
    /// index.
    pub(crate) fn load_spec(&self, id: SessionId) -> Result<SessionSpec> {
        match Follower::open(&self.runtime.home.session_log_path(id)) {
            Ok(log) => Ok(log.state().spec.clone()),
            Err(error) if error.code == Code::DamagedLog => {
                Ok(build_fallback_spec(self.get_snapshot(id, None)?))
            }
            Err(error) => Err(error),
        }
    }
}

/// Builds a spec that suffices for a session that will never run again.
fn build_fallback_spec(
    SessionSnapshot { id, name, agent, directory, permissions, .. }: SessionSnapshot,
) -> SessionSpec {
    let rules = TurnRules {
        verify: None,
        protect: Vec::new(),
        attempts: 1,
        timeout: HumanDuration::from_seconds(0),
        unattended: false,
        task_check: None,
        read_only: false,
        retry_until: None,
        max_permissions: None,
        origin: None,
    };
    SessionSpec {
        id,
        name,
        provider: agent.clone(),
        agent,
        model: None,
        instructions: None,
        script: None,
        backend: LOCAL_BACKEND.into(),
        sandbox: false,
        confined: false,
        checkout: None,
        task: None,
        workspace: directory.clone(),
        directory,
        permissions,
        allow: Vec::new(),
        rules,
        lineage: None,
    }
}

/// Stops the worker of session `id`, and repairs its log. `published_seq` is the last event that
/// subscribers may have received.
pub(super) async fn repair_log(
    service: &Arc<SessionService>,
    id: SessionId,
    published_seq: Seq,
    damage: Error,
) -> Result<()> {
    for backend in service.backends.iter().filter(|backend| backend.records().contains(id)) {
        backend.stop(id).await?;
    }
    let sql = "SELECT snapshot FROM turns WHERE session = ? ORDER BY number";
    let turns: Vec<SessionSnapshot> =
        service.runtime.store.read(|db| db.select_json_column(sql, [Text(id)]))?;
    let indexed = IndexedSession {
        spec: service.load_spec(id)?,
        seq: service.runtime.store.read(|db| index::get_progress(db, id))?.0.max(published_seq),
        turns: turns.into_iter().map(|snapshot| snapshot.turn).collect(),
    };
    service
        .runtime
        .store
        .write(Durability::Synced, move |db| index::set_needs_recovery(db, id, true))
        .await?;
    let (log, summary) =
        (service.runtime.home.session_log_path(id), format!("{id} was stopped: {damage}"));
    let backup_path =
        run_blocking(move || midwatch_session::repair_log(&log, &indexed, &damage)).await?;

    for observer in service.observers.iter() {
        observer.on_log_repaired(id).await?;
    }
    let backup_note =
        backup_path.map(|path| format!("\nThe damaged file is kept as {}.", path.display()));
    let item = Item::new(Subject::Notice, summary + &backup_note.unwrap_or_default(), Some(id));
    let hooks = service.runtime.load_config().hooks;
    // Add the item without a topic: the session's stop would close an item under `Topic::Notices`.
    let add = move |db: &Connection| inbox::add_standalone_item(db, &hooks, &item);
    service.runtime.store.write(Durability::Derived, add).await
}

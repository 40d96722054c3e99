//! The sessions that have a supervisor, and handles to them.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::join_all;
use midwatch_api::ops::Environment;
use midwatch_api::{Code, Error, Result, SessionId};
use midwatch_session::{Command, State};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use crate::{SessionService, index, supervisor};

/// A request to a supervisor. Once queued, it is executed even if the sender stops waiting.
pub(crate) struct SupervisorRequest {
    pub command: Option<Command>,
    /// The environment for the session's next worker.
    pub environment: Option<Environment>,
    pub reply: oneshot::Sender<Result<()>>,
}

/// Publishes a session's state once the index reflects it.
pub(crate) type StateSender = watch::Sender<Arc<State>>;

#[derive(Default)]
pub(crate) struct Registry {
    supervisors: Mutex<HashMap<SessionId, (mpsc::Sender<SupervisorRequest>, StateSender)>>,
    /// The sessions that are being deleted. Only one garbage collection runs at a time.
    pending_deletion: Mutex<Vec<SessionId>>,
}

/// Prevents the sessions in `ids` from getting a supervisor until it is dropped.
pub(crate) struct DeletionGuard<'a> {
    registry: &'a Registry,
    pub ids: Vec<SessionId>,
}

impl Drop for DeletionGuard<'_> {
    fn drop(&mut self) {
        self.registry.pending_deletion.lock().clear();
    }
}

impl Registry {
    /// Marks the sessions in `ids` for deletion, except those that have a supervisor.
    pub fn mark_for_deletion(&self, ids: impl Iterator<Item = SessionId>) -> DeletionGuard<'_> {
        let ids: Vec<_> = ids.filter(|id| !self.supervisors.lock().contains_key(id)).collect();
        self.pending_deletion.lock().clone_from(&ids);
        DeletionGuard { registry: self, ids }
    }

    /// Removes the supervisor of session `id` unless a handle to it exists. Returns whether it is
    /// removed.
    pub fn remove_if_unused(&self, id: SessionId) -> bool {
        let mut sessions = self.supervisors.lock();
        let is_unused = sessions.get(&id).is_none_or(|(_, state_tx)| state_tx.is_closed());
        if is_unused {
            sessions.remove(&id);
        }
        is_unused
    }

    /// Returns a handle to the supervisor of session `id`, if it has one and serves A2A callers.
    pub fn get_a2a_supervisor(&self, id: SessionId) -> Option<SupervisorHandle> {
        let sessions = self.supervisors.lock();
        let (request_tx, state_tx) = sessions.get(&id)?;
        let serves_a2a = state_tx.borrow().spec.serves_a2a();
        serves_a2a.then(|| SupervisorHandle {
            request_tx: request_tx.clone(),
            state: state_tx.subscribe(),
        })
    }
}

impl SessionService {
    /// Returns a handle to the supervisor of session `id`, and spawns one if there is none.
    pub fn get_or_spawn_supervisor(self: &Arc<Self>, id: SessionId) -> Result<SupervisorHandle> {
        let mut sessions = self.registry.supervisors.lock();
        if let Some((request_tx, state_tx)) = sessions.get(&id) {
            return Ok(SupervisorHandle {
                request_tx: request_tx.clone(),
                state: state_tx.subscribe(),
            });
        }
        if self.registry.pending_deletion.lock().contains(&id) {
            return Err(crate::sessions::unknown_session_error(&id.to_string()));
        }
        let mut initial_state = State::new(self.load_spec(id)?);
        initial_state.seq = midwatch_api::Seq(1);
        let (state_tx, state) = watch::channel(Arc::new(initial_state));
        let (request_tx, request_rx) = mpsc::channel(16);
        sessions.insert(id, (request_tx.clone(), state_tx.clone()));
        tokio::spawn(supervisor::run(self.clone(), id, request_rx, state_tx));
        Ok(SupervisorHandle { request_tx, state })
    }

    /// Spawns a supervisor for every session that may have a worker or unindexed events. The
    /// returned future completes once all of them are reconciled.
    pub async fn recover(
        self: &Arc<Self>,
    ) -> Result<impl Future<Output = impl Sized + use<>> + use<>> {
        let mut sessions = self.runtime.store.read(index::list_needing_recovery)?;
        for backend in self.backends.iter() {
            for id in backend.records().list_ids()? {
                match self.adopt_session(id).await {
                    Ok(()) => drop(sessions.insert(id)),
                    Err(error) => tracing::error!("cannot recover {id}: {error}"),
                }
            }
        }
        let handles = sessions.into_iter().filter_map(|id| {
            let spawned = self.get_or_spawn_supervisor(id);
            spawned.inspect_err(|error| tracing::error!("cannot recover {id}: {error}")).ok()
        });
        let handles: Vec<_> = handles.collect();
        Ok(join_all(handles.into_iter().map(async |handle| handle.reconcile(None).await)))
    }
}

/// A handle to a session's supervisor, which runs as long as a handle or a worker exists.
pub struct SupervisorHandle {
    request_tx: mpsc::Sender<SupervisorRequest>,
    state: watch::Receiver<Arc<State>>,
}

impl SupervisorHandle {
    /// Sends `command`, and returns once it is durable and indexed, and a worker runs if one is
    /// needed.
    pub async fn send_command(&self, command: Command) -> Result<Arc<State>> {
        self.send_request(Some(command), None).await
    }

    /// Returns once the index has caught up with the log, and a worker runs if one is needed. A new
    /// worker starts with `environment`.
    pub async fn reconcile(&self, environment: Option<Environment>) -> Result<Arc<State>> {
        self.send_request(None, environment).await
    }

    /// Sends the supervisor an optional `command` and an optional `environment` for the next
    /// worker. Returns the state after the request is handled.
    pub async fn send_request(
        &self,
        command: Option<Command>,
        environment: Option<Environment>,
    ) -> Result<Arc<State>> {
        let (reply, reply_rx) = oneshot::channel();
        self.request_tx
            .send(SupervisorRequest { command, environment, reply })
            .await
            .map_err(|_| supervisor_exited_error())?;
        reply_rx.await.map_err(|_| supervisor_exited_error())??;
        Ok(self.state.borrow().clone())
    }

    /// Waits until the session's state satisfies `predicate`, and returns that state.
    pub(crate) async fn wait_until(
        &mut self,
        predicate: impl Fn(&State) -> bool,
    ) -> Result<Arc<State>> {
        Ok(self
            .state
            .wait_for(|state| predicate(state))
            .await
            .map_err(|_| supervisor_exited_error())?
            .clone())
    }
}

fn supervisor_exited_error() -> Error {
    Code::WorkerUnreachable
        .with_message("the session's supervisor has exited; see the daemon's log for the cause")
}

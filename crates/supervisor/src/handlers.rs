//! Handlers of the unary operations on sessions and workers, and the routes of all of them.

use std::sync::Arc;

use jiff::Timestamp;
use midwatch_a2a::controller::Controller;
use midwatch_api::ops::{
    Accepted, Cancel, GetStatus, List, Open, Park, ReadLog, Release, SendPrompt, Stop, TakeOver,
    TakeoverInfo,
};
use midwatch_api::overview::{ReadEvents, WatchSession};
use midwatch_api::permission::Verdict;
use midwatch_api::session::SessionSnapshot;
use midwatch_api::worker::{
    CreateWorker, CreatedWorker, ListWorkers, StopWorker, StoppedWorker, WorkerList,
};
use midwatch_api::{ItemId, Result, RunId, SessionId, TurnNumber};
use midwatch_auth::Caller;
use midwatch_config::ConfigEditor;
use midwatch_runtime::operation::{Handler, Route};
use midwatch_runtime::resolve::RunMatches;
use midwatch_runtime::run_blocking;
use midwatch_session::{Command, LifecycleState, OpenTurn, State};

use crate::{SessionService, WorkerController, index};

pub(crate) const ROUTES: &[Route<SessionService>] = &[
    Route::unary::<Open>(),
    Route::unary::<SendPrompt>(),
    Route::unary::<List>(),
    Route::unary::<GetStatus>(),
    Route::streaming::<ReadLog>(),
    Route::streaming::<WatchSession>(),
    Route::unary::<ReadEvents>(),
    Route::unary::<Cancel>(),
    Route::unary::<Park>(),
    Route::unary::<Stop>(),
    Route::unary::<TakeOver>(),
    Route::unary::<Release>(),
    Route::unary::<CreateWorker>(),
    Route::unary::<ListWorkers>(),
    Route::unary::<StopWorker>(),
];

impl SessionService {
    /// Fails unless `session` exists and `caller` may see it.
    pub(crate) fn require_visible(&self, session: SessionId, caller: Caller) -> Result<SessionId> {
        let exists = self.runtime.store.read(|db| index::has_session(db, session))?;
        if exists && caller.may_see(session) {
            Ok(session)
        } else {
            Err(crate::sessions::unknown_session_error(&session.to_string()))
        }
    }

    /// Returns the sessions that `caller` may see, and whose id starts with `target` or whose name
    /// is `target`.
    pub fn find_matches(&self, target: &str, caller: Caller) -> Result<RunMatches> {
        let find = |query: fn(&_, &str) -> _| {
            let found: Vec<SessionId> = self.runtime.store.read(|db| query(db, target))?;
            Result::<_>::Ok(found.into_iter().filter(|id| caller.may_see(*id)))
        };
        let with_open_time = |id| {
            let first_turn =
                self.runtime.store.read(|db| index::get_snapshot(db, id, Some(TurnNumber(1))))?;
            Ok((
                first_turn.map_or(Timestamp::MAX, |snapshot| snapshot.turn.queued_at),
                RunId::Session(id),
            ))
        };
        Ok(RunMatches {
            by_prefix: find(index::find_by_id_prefix)?.map(RunId::Session).collect(),
            by_name: find(index::find_by_name)?.map(with_open_time).collect::<Result<_>>()?,
            ambiguous: Vec::new(),
        })
    }

    /// Answers the permission `request` of `session`. `pattern_to_save` is a command pattern to add
    /// to the workspace's allow list.
    pub async fn answer_permission(
        self: &Arc<Self>,
        session: SessionId,
        request: ItemId,
        verdict: Verdict,
        pattern_to_save: Option<String>,
    ) -> Result<()> {
        let session =
            self.get_or_spawn_supervisor(self.require_visible(session, Caller::Operator)?)?;
        // Save the pattern first, so that it reaches the worker before the answer and applies to
        // the next request.
        if let Some(pattern) = pattern_to_save {
            let home = self.runtime.home.clone();
            let workspace = session.reconcile(None).await?.spec.workspace.clone();
            run_blocking(move || {
                let mut config = ConfigEditor::open(&home)?;
                config.add_allowed_command(&workspace, &pattern)?;
                config.save()
            })
            .await?;
            self.runtime.notify_settings_changed();
        }
        session.send_command(Command::Answer { request, verdict }).await.map(drop)
    }
}

impl Handler<Open> for SessionService {
    async fn handle(self: Arc<Self>, request: Open, _: Caller) -> Result<Accepted> {
        self.open_session(request).await
    }
}

impl Handler<SendPrompt> for SessionService {
    async fn handle(self: Arc<Self>, request: SendPrompt, caller: Caller) -> Result<Accepted> {
        let session = self.require_visible(request.session, caller)?;
        self.observers.iter().try_for_each(|observer| observer.check_user_prompt(session))?;
        let snapshot = self.send_prompt(request.session, request.prompt).await?;
        Ok(Accepted { snapshot, warnings: Vec::new(), notes: Vec::new() })
    }
}

impl Handler<List> for SessionService {
    async fn handle(
        self: Arc<Self>,
        request: List,
        caller: Caller,
    ) -> Result<Vec<SessionSnapshot>> {
        self.runtime.store.read(|db| index::list_newest(db, caller.as_session(), request.page))
    }
}

impl Handler<GetStatus> for SessionService {
    async fn handle(
        self: Arc<Self>,
        request: GetStatus,
        caller: Caller,
    ) -> Result<SessionSnapshot> {
        match (self.require_visible(request.session, caller)?, request.turn) {
            (session, None) => self.get_fresh_snapshot(session).await,
            (session, turn) => self.get_snapshot(session, turn),
        }
    }
}

impl Handler<Cancel> for SessionService {
    async fn handle(self: Arc<Self>, request: Cancel, caller: Caller) -> Result<SessionSnapshot> {
        self.cancel_turn(self.require_visible(request.session, caller)?, request.turn).await
    }
}

impl Handler<Park> for SessionService {
    async fn handle(self: Arc<Self>, request: Park, caller: Caller) -> Result<SessionSnapshot> {
        self.park_session(self.require_visible(request.session, caller)?).await
    }
}

impl Handler<Stop> for SessionService {
    async fn handle(self: Arc<Self>, request: Stop, caller: Caller) -> Result<SessionSnapshot> {
        self.stop_session(self.require_visible(request.session, caller)?).await
    }
}

impl Handler<TakeOver> for SessionService {
    async fn handle(self: Arc<Self>, request: TakeOver, caller: Caller) -> Result<TakeoverInfo> {
        let mut session =
            self.get_or_spawn_supervisor(self.require_visible(request.session, caller)?)?;
        session.send_command(Command::TakeOver { owner: request.owner }).await?;
        // An agent that cannot reload its conversation keeps running, idle, so that the
        // conversation is not lost.
        let is_ready = |state: &State| {
            let is_idle = !state.current_turn().is_some_and(OpenTurn::has_started);
            let has_exited =
                matches!(state.lifecycle, LifecycleState::Parked | LifecycleState::Stopped);
            state.takeover_owner.is_none() || has_exited || (is_idle && !state.can_park())
        };
        let state = session.wait_until(is_ready).await?;
        let conversation =
            state.get_conversation_to_reload().filter(|conversation| conversation.reloadable);
        Ok(TakeoverInfo {
            directory: state.spec.directory.clone(),
            provider: state.spec.provider.clone(),
            // A container's conversation is not on this machine.
            conversation: conversation
                .filter(|_| state.spec.backend == midwatch_api::worker::LOCAL_BACKEND)
                .map(|conversation| conversation.id.clone()),
        })
    }
}

impl Handler<Release> for SessionService {
    async fn handle(self: Arc<Self>, request: Release, caller: Caller) -> Result<SessionSnapshot> {
        self.get_or_spawn_supervisor(self.require_visible(request.session, caller)?)?
            .send_request(Some(Command::Release), Some(request.environment))
            .await?;
        self.get_snapshot(request.session, None)
    }
}

impl Handler<CreateWorker> for SessionService {
    async fn handle(self: Arc<Self>, request: CreateWorker, _: Caller) -> Result<CreatedWorker> {
        WorkerController(self).create_worker(request).await
    }
}

impl Handler<ListWorkers> for SessionService {
    async fn handle(self: Arc<Self>, _: ListWorkers, _: Caller) -> Result<WorkerList> {
        WorkerController(self).list_workers().await
    }
}

impl Handler<StopWorker> for SessionService {
    async fn handle(self: Arc<Self>, request: StopWorker, _: Caller) -> Result<StoppedWorker> {
        WorkerController(self).stop_worker(request).await
    }
}

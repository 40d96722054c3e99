//! The handlers of the heartbeat operations, except those that change a policy.

mod authoring;

use std::path::PathBuf;
use std::sync::Arc;

use midwatch_api::heartbeat::{
    Activity, AgentSelector, DeletePolicy, GetWakeStatus, Health, HealthCondition,
    HeartbeatOverview, ListHealth, ListHeartbeats, ListRevisions, ListSnapshots, ListWakeEvents,
    ListWakeStates, Policy, PolicySnapshot, ProposePolicy, PutPolicy, Revision, RollBackPolicy,
    ShowPolicy, ValidatePolicy, Wake, WakeEvent, WakeResponse, WakeState, WakeStatus,
};
use midwatch_api::{Code, HumanDuration, IdempotencyKey, Result, SessionId};
use midwatch_auth::Caller;
use midwatch_config::{find_workspace_root, resolve_working_directory};
use midwatch_runtime::operation::{Handler, Route};
use midwatch_store::{Connection, PageQuery, Text, rusqlite};

use super::HeartbeatService;
use super::host::DaemonHost;
use crate::tables::{events, revisions, snapshots, states};
use crate::{Content, FILE_NAME, Source, TargetSelector, WakeEngine, WakeRequest, resolve};

pub(crate) const ROUTES: &[Route<HeartbeatService>] = &[
    Route::unary::<ValidatePolicy>(),
    Route::unary::<ShowPolicy>(),
    Route::unary::<GetWakeStatus>(),
    Route::unary::<ListHeartbeats>(),
    Route::unary::<PutPolicy>(),
    Route::unary::<DeletePolicy>(),
    Route::unary::<RollBackPolicy>(),
    Route::unary::<ProposePolicy>(),
    Route::unary::<ListRevisions>(),
    Route::unary::<Wake>(),
    Route::unary::<ListWakeEvents>(),
    Route::unary::<ListWakeStates>(),
    Route::unary::<ListSnapshots>(),
    Route::unary::<ListHealth>(),
];

/// The agents whose heartbeats a calling session may access.
#[derive(Clone, Copy, PartialEq)]
enum AccessScope {
    OwnAgent,
    Workspace,
}

impl HeartbeatService {
    /// Creates an engine with the current config. An invalid config is an error for the caller,
    /// with no fallback to the last valid one.
    fn load_engine(self: &Arc<Self>) -> Result<WakeEngine<'_, DaemonHost<'_>>> {
        Ok(self.create_engine(self.runtime.load_valid_config()?))
    }

    /// Returns the workspace and the agent that `caller` selects.
    fn resolve_agent(
        &self,
        caller: Caller,
        AgentSelector { agent, directory }: AgentSelector,
        access_scope: AccessScope,
    ) -> Result<(PathBuf, String)> {
        let Caller::Session(session) = caller else {
            let agent =
                agent.ok_or_else(|| Code::Usage.with_message("the request names no agent"))?;
            return Ok((self.resolve_workspace(directory)?, agent));
        };
        let own = self.sessions.get_snapshot(session, None)?;
        if access_scope == AccessScope::OwnAgent
            && agent.as_ref().is_some_and(|agent| *agent != own.agent)
        {
            let message =
                format!("this process works for `{}`, and sees no other policy", own.agent);
            return Err(Code::Forbidden.with_message(message));
        }
        Ok((find_workspace_root(&own.directory), agent.unwrap_or(own.agent)))
    }

    /// Returns the workspace of `directory`. For `None` it is the home, so only the home's agents
    /// are found.
    fn resolve_workspace(&self, directory: Option<PathBuf>) -> Result<PathBuf> {
        let Some(directory) = directory else { return Ok(self.runtime.home.path().to_owned()) };
        Ok(find_workspace_root(&resolve_working_directory(&directory)?))
    }

    fn resolve_target(&self, caller: Caller, session: Option<String>) -> Result<TargetSelector> {
        let Some(target) = session else {
            return Ok(TargetSelector::Scheduled { may_open: caller == Caller::Operator });
        };
        let target = target.trim();
        let matches = (!target.is_empty()).then(|| self.sessions.find_matches(target, caller));
        match matches.transpose()?.unwrap_or_default().select_run(target) {
            Ok(resolved) => Ok(TargetSelector::Named(resolved.id.as_session())),
            Err(error) if error.code == Code::UnknownId => Ok(TargetSelector::Named(None)),
            Err(error) => Err(error),
        }
    }
}

impl Handler<ValidatePolicy> for HeartbeatService {
    async fn handle(self: Arc<Self>, request: ValidatePolicy, _: Caller) -> Result<Policy> {
        let (source, content) =
            (Source::for_file(FILE_NAME.as_ref()), Content::from_reader(request.body.as_bytes()));
        Ok(resolve(&source, &content, self.runtime.load_valid_config()?.heartbeat))
    }
}

impl Handler<ShowPolicy> for HeartbeatService {
    async fn handle(
        self: Arc<Self>,
        request: ShowPolicy,
        caller: Caller,
    ) -> Result<PolicySnapshot> {
        let ((workspace, agent), engine) = (
            self.resolve_agent(caller, request.agent, AccessScope::OwnAgent)?,
            self.load_engine()?,
        );
        engine.get_or_create_snapshot(&engine.find_source(&workspace, &agent)?).await
    }
}

impl Handler<GetWakeStatus> for HeartbeatService {
    async fn handle(self: Arc<Self>, request: GetWakeStatus, caller: Caller) -> Result<WakeStatus> {
        let (workspace, agent) =
            self.resolve_agent(caller, request.agent, AccessScope::OwnAgent)?;
        let selector = match (self.resolve_target(caller, request.session.clone())?, caller) {
            (TargetSelector::Named(None), _) => {
                return Err(midwatch_supervisor::unknown_session_error(
                    &request.session.unwrap_or_default(),
                ));
            }
            (TargetSelector::Scheduled { .. }, Caller::Session(own)) => {
                TargetSelector::Named(Some(own))
            }
            (selector, _) => selector,
        };
        self.load_engine()?.load_status(workspace, &agent, selector)
    }
}

impl Handler<ListHeartbeats> for HeartbeatService {
    async fn handle(
        self: Arc<Self>,
        request: ListHeartbeats,
        _: Caller,
    ) -> Result<Vec<HeartbeatOverview>> {
        let span =
            HumanDuration::from_minutes(u32::from(request.days.unwrap_or(7).min(31)) * 24 * 60);
        self.load_engine()?.list_overviews(
            &self.resolve_workspace(request.directory)?,
            span,
            request.page,
        )
    }
}

impl Handler<ListRevisions> for HeartbeatService {
    async fn handle(
        self: Arc<Self>,
        request: ListRevisions,
        caller: Caller,
    ) -> Result<Vec<Revision>> {
        let (workspace, agent) =
            self.resolve_agent(caller, request.agent.clone(), AccessScope::OwnAgent)?;
        let source = self.load_engine()?.find_source(&workspace, &agent)?;
        self.runtime.store.read(|db| revisions::list(db, &source.path, &request))
    }
}

impl Handler<Wake> for HeartbeatService {
    async fn handle(self: Arc<Self>, request: Wake, caller: Caller) -> Result<WakeResponse> {
        let (workspace, agent) =
            self.resolve_agent(caller, request.agent, AccessScope::Workspace)?;
        let (selector, mut engine) =
            (self.resolve_target(caller, request.session)?, self.load_engine()?);
        // An environment can run commands, so only the user may supply one.
        engine.host.environment = request.environment.filter(|_| caller == Caller::Operator);
        let key = request.key.unwrap_or_else(IdempotencyKey::random);
        let response = engine
            .request_wake(WakeRequest { agent, workspace, selector, key, dry_run: request.dry_run })
            .await?;
        // A cycle schedules the garbage collection of the new event.
        self.due.notify_one();
        Ok(response)
    }
}

impl Handler<ListWakeEvents> for HeartbeatService {
    async fn handle(
        self: Arc<Self>,
        mut request: ListWakeEvents,
        caller: Caller,
    ) -> Result<Vec<WakeEvent>> {
        if let Caller::Session(own) = caller {
            request.session = Some(own);
        }
        self.runtime.store.read(|db| events::list(db, &request))
    }
}

impl Handler<ListWakeStates> for HeartbeatService {
    async fn handle(self: Arc<Self>, request: ListWakeStates, _: Caller) -> Result<Vec<WakeState>> {
        self.runtime.store.read(|db| states::list(db, &request))
    }
}

impl Handler<ListSnapshots> for HeartbeatService {
    async fn handle(
        self: Arc<Self>,
        request: ListSnapshots,
        _: Caller,
    ) -> Result<Vec<PolicySnapshot>> {
        self.runtime.store.read(|db| snapshots::list(db, &request))
    }
}

impl Handler<ListHealth> for HeartbeatService {
    async fn handle(self: Arc<Self>, mut request: ListHealth, _: Caller) -> Result<Vec<Health>> {
        let ListHealth { state, health, eligible, .. } = request;
        let matches_filter = |candidate: &Health| {
            state.is_none_or(|state| state == candidate.state)
                && health.is_none_or(|health| health == candidate.health)
                && eligible.is_none_or(|eligible| eligible == candidate.eligible)
        };
        let (engine, mut found, page_size) =
            (self.load_engine()?, Vec::new(), request.page.get_page_size() as usize);
        while found.len() < page_size {
            let ids = self.runtime.store.read(|db| list_candidates(db, &request))?;
            let Some(&last) = ids.last() else { break };
            for session in ids {
                found.extend(engine.load_health(session)?.filter(matches_filter));
            }
            request.page.before = Some(last);
            tokio::task::yield_now().await;
        }
        found.truncate(page_size);
        Ok(found)
    }
}

/// Returns the sessions that may match `filter`, newest first. The caller must check each one's
/// health.
fn list_candidates(db: &Connection, filter: &ListHealth) -> rusqlite::Result<Vec<SessionId>> {
    let (live, not_stopped) = ("status = 'live'", "status != 'stopped'");
    let by_state = filter.state.map(|state| match state {
        Activity::Idle => not_stopped,
        Activity::Prompting | Activity::Detached => "(ended_at IS NULL OR status = 'live')",
        Activity::Stopped => "status = 'stopped'",
    });
    let by_health = filter.health.map(|health| match health {
        HealthCondition::Healthy => not_stopped,
        HealthCondition::Stale | HealthCondition::Unknown => live,
        HealthCondition::Dead => "status != 'parked'",
        HealthCondition::Degraded => {
            "id IN (SELECT session FROM turns WHERE snapshot ->> '$.result.error.code' = 'stalled')"
        }
    });
    let may_be_eligible = format!("{not_stopped} AND id IN (SELECT session FROM wake_states)");
    PageQuery::new("sessions", "id", filter.page)
        .with_bound_condition("id = ?", filter.session)
        .with_bound_condition("agent = ?", filter.agent.as_ref())
        .with_condition(by_state)
        .with_condition(by_health)
        .with_condition((filter.eligible == Some(true)).then_some(&may_be_eligible))
        .select_rows(db, "SELECT id FROM sessions", |row| row.get(0).map(|Text(id)| id))
}

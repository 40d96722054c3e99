//! Tool sessions, which are the sessions that have tools: their children, notifications and
//! shutdown.
//!
//! All pending work of a tool session is stored before it is executed. One loop reconciles the tool
//! sessions that have work due, so a restart needs no separate recovery.

pub(crate) mod child_tasks;
mod delegate;
mod grant;
mod handlers;
mod notifier;
pub(crate) mod outbox;
mod runner;
mod shutdown;
pub(crate) mod task_event_handlers;
pub(crate) mod tool_sessions;
mod unassigned_tasks;

use std::convert::Infallible;
use std::sync::Arc;

use midwatch_api::coordinator::Scope;
use midwatch_api::lineage::Lineage;
use midwatch_api::ops::{Environment, Open};
use midwatch_api::session::{SessionSnapshot, SessionSpec};
use midwatch_api::{Code, IdempotencyKey, Result, SessionId};
use midwatch_config::Config;
use midwatch_runtime::Reconciler;
use midwatch_runtime::environments::{EnvironmentOwner, env_or_login_shell};
use midwatch_runtime::tools::ToolAudience;
use midwatch_store::{Connection, WatchedTable, rusqlite};

pub(crate) use self::handlers::ROUTES;
use self::outbox::Notification;
use self::tool_sessions::{ToolSession, ToolSessionStatus};
use super::CoordinatorService;
use crate::{bootstrap, prompt};

/// The role of a session that the user opened with tools.
const ROOT_ROLE: &str = "lead";

/// Reconciles each tool session that has work due.
pub(crate) async fn reconcile_tool_sessions(service: &Arc<CoordinatorService>) -> Infallible {
    let reconciler = Reconciler::default();
    tokio::select! {
        never = scan_tool_sessions(service, &reconciler) => never,
        never = reconciler.run(|key| reconcile_tool_session(service.clone(), key)) => never,
    }
}

/// Marks the tool sessions that have work due as dirty, whenever their rows or the outbox change.
async fn scan_tool_sessions(
    service: &Arc<CoordinatorService>,
    reconciler: &Reconciler<IdempotencyKey>,
) -> Infallible {
    let store = &service.runtime.store;
    let [mut outbox_writes, mut session_writes] =
        [WatchedTable::Outbox, WatchedTable::ToolSessions]
            .map(|table| store.subscribe_to_writes(table));
    loop {
        match service.offer_runs().await.and_then(|()| store.read(tool_sessions::list_due)) {
            Ok(due) => due.iter().for_each(|tool_session| reconciler.mark_dirty(tool_session.key)),
            Err(error) => {
                tracing::error!("cannot list the tool sessions that have work due: {error}");
            }
        }
        tokio::select! {
            () = outbox_writes.wait_for_write() => {}
            () = session_writes.wait_for_write() => {}
            () = service.tool_sessions_due.notified() => {}
        }
    }
}

/// Delivers the notifications of an active tool session, or stops one that is stopping.
async fn reconcile_tool_session(
    service: Arc<CoordinatorService>,
    key: IdempotencyKey,
) -> Result<()> {
    let Some(tool_session) =
        service.runtime.store.read(|db| tool_sessions::find_by_key(db, key))?
    else {
        return Ok(());
    };
    let result = match tool_session.status {
        ToolSessionStatus::Active => service.deliver_notifications(&tool_session).await,
        ToolSessionStatus::Ending => service.stop_tree(key).await,
        ToolSessionStatus::Ended => return Ok(()),
    };
    if tool_session.lineage.is_coordinator() {
        service.enqueue_workspace(&tool_session.workspace);
    }
    service.notify_tool_sessions_due();
    result
}

impl CoordinatorService {
    /// Sets the lineage of a session that is about to be opened, and prepends it to the
    /// instructions. The lineage is the one reserved under the request's key, else a root's if the
    /// user asks for tools.
    pub(crate) fn attach_lineage(
        &self,
        spec: &mut SessionSpec,
        request: &Open,
        config: &Config,
    ) -> Result<()> {
        let key = request.prompt.key;
        let tool_session =
            match self.runtime.store.read(|db| tool_sessions::find_by_key(db, key))? {
                Some(reserved) => reserved,
                None if request.options.tools => {
                    let (tools, budget) = (
                        ToolAudience::Root.list_tool_names(),
                        config.resolve_coordinator(&spec.workspace).budget,
                    );
                    let lineage = Lineage {
                        role: ROOT_ROLE.into(),
                        parent: None,
                        expires_at: None,
                        tools,
                        budget,
                    };
                    ToolSession::new(key, spec.workspace.clone(), lineage, None)
                }
                None => return Ok(()),
            };
        let built_in = tool_session
            .lineage
            .is_coordinator()
            .then(|| prompt::DEFAULT_INSTRUCTIONS.trim().to_owned());
        let preamble =
            prompt::render_preamble(&tool_session.lineage, &self.load_scope(&tool_session)?);
        let sections: Vec<_> =
            [preamble].into_iter().chain(spec.instructions.take().or(built_in)).collect();
        (spec.instructions, spec.lineage) =
            (Some(sections.join("\n\n")), Some(tool_session.lineage));
        self.runtime
            .environments
            .insert([EnvironmentOwner::Delegation(spec.id)], &request.prompt.environment);
        Ok(())
    }

    fn load_scope(&self, tool_session: &ToolSession) -> Result<Scope> {
        let task = tool_session.task.map(|task| self.tasks.load_task(task)).transpose()?;
        let scope = task.map_or_default(|state| bootstrap::build_scope(&state.task));
        Ok(Scope { workspace: Some(tool_session.workspace.clone()), ..scope })
    }

    /// Returns the environment that the children of `session` start with.
    async fn load_child_environment(&self, session: SessionId) -> Result<Environment> {
        env_or_login_shell(self.runtime.environments.get(EnvironmentOwner::Delegation(session)))
            .await
    }

    /// Applies the cost limits of its task to `turn`, if that is a turn of a spawned session.
    pub(crate) async fn enforce_cost_limit(self: &Arc<Self>, turn: &SessionSnapshot) -> Result<()> {
        let tool_session =
            self.runtime.store.read(|db| tool_sessions::find_by_session(db, turn.id))?;
        let spawned = tool_session.filter(|tool_session| {
            tool_session.is_active()
                && !tool_session.is_runner
                && tool_session.lineage.parent.is_some()
        });
        let Some(task) = spawned.and_then(|tool_session| tool_session.task) else { return Ok(()) };
        self.tasks.enforce_cost_limit(task, turn).await
    }
}

/// Notifies the parent of a turn's end, or stops a coordinator whose turn failed. It runs in the
/// transaction that indexes the turn.
pub(crate) fn handle_turn_ended(db: &Connection, ended: &SessionSnapshot) -> rusqlite::Result<()> {
    let tool_session =
        ended.role.as_ref().map(|_| tool_sessions::find_by_session(db, ended.id)).transpose()?;
    // A runner's result is reported by the notification about its task.
    let Some(tool_session) = tool_session.flatten().filter(|tool_session| !tool_session.is_runner)
    else {
        return Ok(());
    };
    let error = ended.turn.result.as_ref().and_then(|result| result.error.as_ref());
    match (tool_session.lineage.parent, error) {
        (Some(parent), _) => outbox::enqueue_notification(
            db,
            parent,
            &Notification::Turn { session: ended.id, turn: ended.turn.number },
        ),
        (None, Some(error))
            if tool_session.lineage.is_coordinator() && error.code != Code::Cancelled =>
        {
            tool_sessions::request_stop(db, tool_session.key, &error.message)
        }
        (None, _) => Ok(()),
    }
}

//! The handlers that describe the calling tool session and spawn a child, and the lookup of the
//! caller.

use std::sync::Arc;

use midwatch_api::coordinator::Delegate;
use midwatch_api::lineage::{Describe, SessionDescription, Spawn, Spawned};
use midwatch_api::ops::{Open, Prompt, check_prompt};
use midwatch_api::text::escape_agent_command;
use midwatch_api::{Code, Result, SessionId, clock};
use midwatch_auth::Caller;
use midwatch_runtime::operation::{Handler, Route};
use midwatch_runtime::tools::ToolAudience;
use midwatch_tasks::{Queue, SchedulingInputLoader, scheduler};

use super::grant::{self, RequestedOptions};
use super::tool_sessions::{self, ToolSession};
use crate::child::{self, ChildRequest};
use crate::service::CoordinatorService;

pub(crate) const ROUTES: &[Route<CoordinatorService>] =
    &[Route::unary::<Describe>(), Route::unary::<Spawn>(), Route::unary::<Delegate>()];

impl CoordinatorService {
    /// Returns the tool session of `caller`, or `None` for the user and for a session that has no
    /// tools.
    pub(crate) fn find_tool_session(
        &self,
        caller: Caller,
    ) -> Result<Option<(SessionId, ToolSession)>> {
        let Caller::Session(session) = caller else { return Ok(None) };
        let tool_session =
            self.runtime.store.read(|db| tool_sessions::find_by_session(db, session))?;
        Ok(tool_session.map(|tool_session| (session, tool_session)))
    }

    /// Returns the names of the tools that `session` has as an active tool session.
    pub fn list_tools(&self, session: SessionId) -> Result<Vec<String>> {
        let tool_session =
            self.runtime.store.read(|db| tool_sessions::find_by_session(db, session))?;
        Ok(tool_session
            .filter(ToolSession::is_active)
            .map_or_default(|tool_session| tool_session.lineage.tools))
    }

    pub(crate) fn require_tool_session(&self, caller: Caller) -> Result<(SessionId, ToolSession)> {
        self.find_tool_session(caller)?
            .ok_or_else(|| Code::Usage.with_message("only a session that has tools can ask this"))
    }
}

impl Handler<Describe> for CoordinatorService {
    async fn handle(self: Arc<Self>, _: Describe, caller: Caller) -> Result<SessionDescription> {
        let (session, tool_session) = self.require_tool_session(caller)?;
        let children = self
            .runtime
            .store
            .read(|db| tool_sessions::count_children(db, session, &tool_session.workspace))?
            .children;
        let (scope, claimed_runs) =
            (self.load_scope(&tool_session)?, self.list_claimed_runs(session)?);
        Ok(SessionDescription {
            session,
            scope,
            lineage: tool_session.lineage,
            claimed_runs,
            children,
        })
    }
}

impl Handler<Spawn> for CoordinatorService {
    async fn handle(self: Arc<Self>, request: Spawn, caller: Caller) -> Result<Spawned> {
        let Spawn { key, agent, prompt: text, ttl, run, role, verify, permissions, tools } =
            request;
        let (session, parent) = self.require_tool_session(caller)?;
        let child_request = ChildRequest {
            role,
            ttl,
            tools: tools.unwrap_or_else(|| ToolAudience::Child.list_tool_names()),
        };
        let lineage =
            child::derive_child_lineage((session, &parent.lineage), child_request, clock::now())?;
        check_prompt(&text)?;
        let grant = self.load_grant((session, &parent), run).await?;
        let (options, mut rules) = grant.resolve_child_options(
            &self.runtime.home,
            RequestedOptions { agent: Some(agent), permissions, verify },
        )?;

        if let Some((_, task)) = &grant.run {
            let loader = SchedulingInputLoader::new(&self.tasks)?;
            // A retried request returns the session that it opened, even if the budget is now
            // exhausted.
            let is_new =
                self.runtime.store.read(|db| tool_sessions::find_by_key(db, key))?.is_none();
            let limit_decision =
                scheduler::check_limits(task, &loader.load_input(task)?).filter(|_| is_new);
            if let Some(reason) = limit_decision.and_then(|decision| decision.describe_reason()) {
                return Err(Code::SpawnBudgetSpent.with_message(format!("{}: {reason}", task.id)));
            }
            (rules.attempts, rules.retry_until) =
                (Some(loader.compute_attempt_limits(task)?.granted.max(1)), task.spec.stop_at);
        }
        let run = grant.run.map(|(run, _)| run);
        let child = ToolSession::new(key, grant.workspace, lineage, run.map(|run| run.task));
        let reserve = move |queue: &mut Queue<'_>| {
            if tool_sessions::find_by_key(queue.db, key)?.is_none() {
                grant::authorize_child(queue, session, run)?;
            }
            Ok(tool_sessions::reserve_session(queue.db, &child)?)
        };
        self.tasks.change_tasks(reserve).await?;
        let text = escape_agent_command(text);
        let prompt = Prompt { key, text, rules, environment: (*grant.environment).clone() };
        match self.sessions.open_session(Open { directory: grant.directory, options, prompt }).await
        {
            Ok(opened) => Ok(Spawned { session: opened.snapshot.id }),
            Err(error) => self.request_stop(key, error.message.clone()).await.and(Err(error)),
        }
    }
}

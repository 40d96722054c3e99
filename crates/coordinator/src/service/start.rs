//! Starts a coordinator. Its row is written first, so a restarted daemon opens the same session.

use std::path::Path;
use std::sync::Arc;

use midwatch_api::coordinator::DecisionReason;
use midwatch_api::lineage::{COORDINATOR_ROLE, Lineage};
use midwatch_api::ops::{Open, Prompt, SessionOptions, TurnOptions};
use midwatch_api::permission::Permissions;
use midwatch_api::task::Task;
use midwatch_api::{IdempotencyKey, Result, SessionId, clock};
use midwatch_config::HookEvent;
use midwatch_process::crash_point;
use midwatch_runtime::hooks;
use midwatch_runtime::tools::ToolAudience;
use midwatch_store::{Connection, Durability};

use super::CoordinatorService;
use super::delegation::tool_sessions::{self, ToolSession};
use super::reconcile::{ActionableTrigger, TriggerOutcome};
use crate::prompt;
use crate::restart_policy::PendingWork;

impl CoordinatorService {
    pub(super) async fn start_coordinator(
        self: &Arc<Self>,
        workspace: &Path,
        triggers: Vec<ActionableTrigger>,
    ) -> Result<()> {
        let (config, Some(first)) = (self.runtime.load_config(), triggers.first()) else {
            return Ok(());
        };
        if !self.tasks.run_preflight(&first.task).await? {
            self.enqueue_workspace(workspace);
            return Ok(());
        }
        let vetoed = hooks::run_until_failure(
            &self.runtime.home,
            &config.hooks,
            HookEvent::CoordinatorPreSpawn,
            &first.scope,
        )
        .await;
        if vetoed.is_some() {
            let denial = TriggerOutcome {
                reason: DecisionReason::Denied,
                coordinator: None,
                detail: vetoed,
            };
            return self.block_ready_tasks(workspace, triggers, denial).await;
        }
        let budget = config.resolve_coordinator(workspace).budget;
        let lineage = Lineage {
            role: COORDINATOR_ROLE.into(),
            parent: None,
            expires_at: Some(budget.ttl.add_to(clock::now())),
            tools: ToolAudience::Coordinator.list_tool_names(),
            budget,
        };
        let tool_session = ToolSession::new(
            IdempotencyKey::random(),
            workspace.to_owned(),
            lineage,
            Some(first.task.id),
        );
        let reserved = tool_session.clone();
        self.runtime
            .store
            .write(Durability::Synced, move |db| tool_sessions::reserve_session(db, &reserved))
            .await?;
        crash_point("coordinator.reserved");
        self.open_coordinator(tool_session, triggers).await
    }

    /// Opens the session of a coordinator whose row is reserved. The first of `triggers` is its
    /// cause.
    pub(super) async fn open_coordinator(
        self: &Arc<Self>,
        tool_session: ToolSession,
        triggers: Vec<ActionableTrigger>,
    ) -> Result<()> {
        let Some(first) = triggers.first() else {
            return self
                .request_stop(tool_session.key, "its run was gone before it started".into())
                .await;
        };
        let opened = self.open_coordinator_session(&first.task, &tool_session).await;
        let record = move |db: &Connection| match opened {
            Ok(session) => triggers.into_iter().enumerate().try_for_each(|(index, trigger)| {
                let reason = if index == 0 {
                    DecisionReason::Bootstrap
                } else {
                    DecisionReason::ExistingCoordinator
                };
                TriggerOutcome::new(reason, Some(session)).record_decision(
                    db,
                    trigger.pending,
                    trigger.scope,
                )
            }),
            Err(error) => {
                tool_sessions::request_stop(db, tool_session.key, &error.message)?;
                let detail = Some(error.message);
                TriggerOutcome { reason: DecisionReason::Failed, coordinator: None, detail }
                    .record_decisions(db, triggers)
            }
        };
        self.runtime.store.transact(Durability::Synced, record).await?;
        Ok(())
    }

    async fn open_coordinator_session(
        self: &Arc<Self>,
        task: &Task,
        tool_session: &ToolSession,
    ) -> Result<SessionId> {
        let configured_agent =
            self.runtime.load_config().resolve_coordinator(&tool_session.workspace).agent;
        let options = SessionOptions {
            script: task.spec.options.script.clone().filter(|_| configured_agent.is_none()),
            agent: configured_agent.or_else(|| task.spec.assignee.list_agents().first().cloned()),
            permissions: Some(Permissions::ApproveReads),
            ..SessionOptions::default()
        };
        let prompt = Prompt {
            key: tool_session.key,
            text: prompt::render_reminders(&PendingWork {
                has_queued_run: true,
                ..PendingWork::default()
            })
            .concat(),
            rules: TurnOptions { no_verify: true, unattended: true, ..TurnOptions::default() },
            environment: (*self.tasks.get_task_environment(task.id).await?).clone(),
        };
        let request = Open { directory: tool_session.workspace.clone(), options, prompt };
        Ok(self.sessions.open_session(request).await?.snapshot.id)
    }
}

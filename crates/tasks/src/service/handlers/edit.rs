//! Editing a task, and replacing a session whose settings are out of date.

use std::sync::Arc;

use midwatch_api::Result;
use midwatch_api::ops::{Environment, SessionOptions};
use midwatch_api::task::TaskSpec;
use midwatch_api::task::ops::{EditTask, EditedTask};
use midwatch_auth::Caller;
use midwatch_config::{ResolvedSession, SessionRequest};
use midwatch_runtime::environments::env_or_login_shell;
use midwatch_runtime::operation::Handler;

use crate::service::{TaskService, without_git_env};
use crate::state::apply_edit;
use crate::{TaskState, task_text};

impl Handler<EditTask> for TaskService {
    async fn handle(self: Arc<Self>, request: EditTask, _: Caller) -> Result<EditedTask> {
        let EditTask { task: id, edit, environment } = request;
        let environment = env_or_login_shell(Some(without_git_env(environment))).await?;
        let spec = apply_edit(self.load_task(id)?.task.spec, edit.clone())?;
        let mut warnings = Vec::new();
        for agent in spec.assignee.list_agents().iter().chain(&spec.options.agent) {
            warnings.extend(self.resolve_task_session(&spec, agent, &environment)?.warnings);
        }
        let edited = self.change_tasks(move |queue| queue.edit_task(id, |state| state.edit(edit)));
        Ok(EditedTask { task: self.explain_task(edited.await?.task)?, warnings })
    }
}

impl TaskService {
    /// Makes the claimed run open a new session if the task was edited, or if the run is a retry and
    /// the config or the agent's file has changed. A session's settings are fixed when it is opened.
    pub(in crate::service) async fn forget_outdated_session(
        self: &Arc<Self>,
        task_state: &TaskState,
    ) -> Result<()> {
        if task_state.is_session_outdated || self.has_changed_settings(task_state).await? {
            self.update_task(task_state.task.id, TaskState::forget_session).await?;
        }
        Ok(())
    }

    async fn has_changed_settings(
        self: &Arc<Self>,
        TaskState { task, .. }: &TaskState,
    ) -> Result<bool> {
        let session = task.session.filter(|_| task_text::find_last_failed_run(task).is_some());
        // A session that was removed is replaced anyway.
        let Some(Ok(supervisor)) = session.map(|id| self.sessions.get_or_spawn_supervisor(id))
        else {
            return Ok(false);
        };
        let old = &supervisor.reconcile(None).await?.spec;
        let environment = self.get_task_environment(task.id).await?;
        // The open session still works if its agent's file has become invalid.
        let Ok(ResolvedSession { spec: new, .. }) =
            self.resolve_task_session(&task.spec, &old.agent, &environment)
        else {
            return Ok(false);
        };
        // The instructions of a session with tools have a preamble.
        let are_instructions_changed =
            old.lineage.is_none() && old.instructions != new.instructions;
        Ok(are_instructions_changed
            || (&old.provider, &old.model, old.permissions, old.rules.timeout)
                != (&new.provider, &new.model, new.permissions, new.rules.timeout))
    }

    /// Resolves the session in which `agent` would work on the task that has `spec`.
    fn resolve_task_session(
        &self,
        spec: &TaskSpec,
        agent: &str,
        environment: &Environment,
    ) -> Result<ResolvedSession> {
        let request = SessionRequest {
            directory: spec.workspace.as_deref().unwrap_or(self.runtime.home.path()),
            options: &SessionOptions { agent: Some(agent.to_owned()), ..spec.options.clone() },
            rules: &spec.rules,
            environment,
        };
        self.sessions.resolve_session(&self.runtime.load_valid_config()?, request)
    }
}

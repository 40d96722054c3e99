//! Connecting the verifier to a task, the config and the container backends.

use std::path::Path;
use std::sync::Arc;

use midwatch_api::event::Event;
use midwatch_api::ops::{Environment, Open, Prompt, SessionOptions, TurnOptions};
use midwatch_api::permission::Permissions;
use midwatch_api::task::{Task, TaskStatus};
use midwatch_api::{Code, IdempotencyKey, Result, TaskId};
use midwatch_config::{SCRIPTED, find_workspace_root};
use midwatch_runtime::Intent;
use midwatch_session::Follower;
use midwatch_supervisor::index;
use midwatch_verify::{CheckSpec, CommandOutput, ContainerRunner, Isolation, Project, Verifier};
use serde::{Deserialize, Serialize};

use super::TaskService;
use super::protection::list_relative_globs;
use super::relocation::require_workspace;
use crate::TaskState;

impl TaskService {
    /// Returns the task's project, whose commands get `environment`. Fails if its workspace is gone.
    pub fn load_project(&self, task: &Task, environment: Arc<Environment>) -> Result<Project> {
        require_workspace(task)?;
        let workspace =
            task.spec.workspace.clone().unwrap_or_else(|| self.get_worktree_path(task.id));
        // A linked worktree that the task was added in may have been removed since.
        let checkout =
            task.get_checkout().filter(|checkout| find_workspace_root(checkout) == workspace);
        let options = &task.spec.options;
        let isolation = match options.get_container_backend() {
            Some(backend) => Isolation::Container(backend.to_owned()),
            None if options.confined => Isolation::Confined,
            None if options.sandbox => Isolation::Sandbox,
            None => Isolation::None,
        };
        let source = self.create_git(checkout.unwrap_or(&workspace), environment);
        let spec = CheckSpec {
            task: task.id,
            command: task.spec.rules.verify.clone(),
            workspace,
            prefix: task.spec.base.as_ref().map_or_default(|base| base.prefix.clone()),
            protected_globs: list_relative_globs(task),
            isolation,
        };
        Ok(Project {
            spec,
            source,
            config: self.runtime.load_config(),
            home: self.runtime.home.clone(),
        })
    }

    pub(super) fn create_verifier<'a>(
        self: &'a Arc<Self>,
        project: &'a Project,
    ) -> Verifier<'a, SessionRunner<'a>> {
        let container_runner = SessionRunner { service: self, project };
        Verifier { project, store: &self.runtime.store, pool: &self.checkouts, container_runner }
    }

    /// Runs the preflight of a task that is not claimed yet, and blocks the task if the preflight
    /// fails. Returns `false` if the task is no longer ready afterwards.
    pub async fn run_preflight(self: &Arc<Self>, task: &Task) -> Result<bool> {
        let state = self.load_task(task.id)?;
        let is_due = state.task.status == TaskStatus::Ready && !state.is_preflight_waived;
        let Some(base) = state.get_base_commit().filter(|_| is_due) else {
            return Ok(true);
        };
        let project = self.load_project(task, self.get_task_environment(task.id).await?)?;
        let verifier = self.create_verifier(&project);
        let is_not_ready = |state: &TaskState| state.task.status != TaskStatus::Ready;
        let failure = tokio::select! {
            changed = self.wait_for_task(task.id, is_not_ready) => return changed.map(|_| false),
            failure = Box::pin(verifier.run_preflight(base)) => failure?,
        };
        let Some(failure) = failure else { return Ok(true) };
        let task = task.clone();
        self.change_tasks(move |queue| queue.block_on_preflight(&task, &failure)).await?;
        Ok(false)
    }
}

/// Runs a command in a container, as the check of a session whose agent does nothing.
pub(super) struct SessionRunner<'a> {
    pub(super) service: &'a Arc<TaskService>,
    pub(super) project: &'a Project,
}

impl ContainerRunner for SessionRunner<'_> {
    async fn run_in_container(&self, directory: &Path, command: &str) -> Result<CommandOutput> {
        let (service, spec, key) = (self.service, &self.project.spec, IdempotencyKey::random());
        let Isolation::Container(backend) = &spec.isolation else {
            return Err(Code::Usage.with_message(format!("{} has no container backend", spec.task)));
        };
        let options = SessionOptions {
            agent: Some(SCRIPTED.into()),
            name: Some(format!("check of {}", spec.task)),
            backend: Some(backend.clone()),
            permissions: Some(Permissions::DenyAll),
            ..SessionOptions::default()
        };
        let rules =
            TurnOptions { verify: Some(command.to_owned()), attempts: Some(1), ..<_>::default() };
        let environment = (**self.project.source.environment()).clone();
        let prompt = Prompt { key, text: command.to_owned(), rules, environment };
        let run_turn = async {
            let open = Open { directory: directory.to_owned(), options, prompt };
            let opened = service.sessions.open_session(open).await?.snapshot;
            service.sessions.wait_for_turn_end(opened.id, opened.turn.number).await
        };
        let intent = CheckIntent::Check(spec.task, key);
        let ended = intent.run_with_rollback(service, run_turn).await?;
        intent.roll_back(service).await;

        let mut log = Follower::open(&service.runtime.home.session_log_path(ended.id))?;
        while let Some((record, _)) = log.apply_next_record()? {
            if let Event::CheckEnded(check) = record.event {
                return Ok(CommandOutput::new(command, check.exit_code, &check.output));
            }
        }
        let error = ended.turn.result.and_then(|result| result.error);
        Err(error.unwrap_or_else(|| Code::Interrupted.with_message("the check did not run")))
    }
}

/// The write-ahead intent for a session that runs a check. The session is needed only while a
/// caller waits for its result.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckIntent {
    /// The task that is checked, and the key that opens the session.
    Check(TaskId, IdempotencyKey),
}

impl Intent for CheckIntent {
    type Service = TaskService;

    async fn undo(&self, service: &Arc<TaskService>) -> Result<()> {
        let Self::Check(_, key) = *self;
        if let Some(session) = service.runtime.find_by_key(key, index::find_by_key).await? {
            service.sessions.stop_single_session(session).await?;
        }
        Ok(())
    }
}

//! The rights that a tool session can grant to a child. A session that the user opened grants its
//! own rights. A coordinator has almost none, and grants those that the user gave the task.

use std::path::PathBuf;
use std::sync::Arc;

use midwatch_api::ops::{Environment, SessionOptions, TurnOptions};
use midwatch_api::permission::Permissions;
use midwatch_api::task::{Task, TaskRunId};
use midwatch_api::{Code, Result, SessionId};
use midwatch_config::{AgentCatalog, Config, Home, SCRIPTED};
use midwatch_session::policy::CommandPolicy;
use midwatch_store::Abort;
use midwatch_tasks::{Credential, Queue, table};

use super::tool_sessions::{self, ToolSession};
use crate::child;
use crate::service::CoordinatorService;

pub(super) struct Grant {
    pub workspace: PathBuf,
    pub directory: PathBuf,
    /// The environment of a child session, which works in `directory`.
    pub environment: Arc<Environment>,
    /// The environment of a child task: the user's own, which refers to no other task's worktree.
    task_environment: Arc<Environment>,
    /// The run that the child works for, with its task.
    pub run: Option<(TaskRunId, Task)>,
    /// The git checkout that a sandboxed tool session was started in.
    pub checkout: Option<PathBuf>,
    agent: String,
    options: SessionOptions,
    rules: TurnOptions,
    /// The tool session's default permissions. Its current turn may have fewer.
    default_permissions: Option<Permissions>,
}

/// The options that a tool session requests for a child.
pub(super) struct RequestedOptions {
    pub agent: Option<String>,
    pub permissions: Option<Permissions>,
    pub verify: Option<String>,
}

impl CoordinatorService {
    pub(super) async fn load_grant(
        self: &Arc<Self>,
        (session, tool_session): (SessionId, &ToolSession),
        run: Option<TaskRunId>,
    ) -> Result<Grant> {
        let workspace = tool_session.workspace.clone();
        if tool_session.lineage.is_coordinator() || run.is_some() {
            let run = self.resolve_claimed_run(session, run)?;
            let task = Box::pin(self.tasks.merge_completed_subtasks(run.task)).await?;
            let task_environment = self.tasks.get_task_environment(task.id).await?;
            let project = self.tasks.load_project(&task, task_environment.clone())?;
            return Ok(Grant {
                workspace,
                directory: self.tasks.get_task_directory(&task),
                environment: self.tasks.create_agent_environment(&project, &task).await?.into(),
                task_environment,
                agent: task.spec.assignee.list_agents().first().cloned().unwrap_or_default(),
                options: task.spec.options.clone(),
                rules: task.spec.rules.clone(),
                run: Some((run, task)),
                checkout: None,
                default_permissions: None,
            });
        }
        let state = self.sessions.get_or_spawn_supervisor(session)?.reconcile(None).await?;
        let spec = state.spec.clone();
        // Every field is listed, so that a new isolation option cannot be omitted here.
        let options = SessionOptions {
            agent: None,
            name: None,
            model: spec.model,
            script: spec.script,
            backend: Some(spec.backend),
            sandbox: spec.sandbox,
            confined: spec.confined,
            permissions: Some(state.get_effective_permissions()),
            allow: spec.allow,
            tools: false,
            wakeable: false,
        };
        let (verify, protect) = (spec.rules.verify, spec.rules.protect);
        let rules = TurnOptions { verify, protect, ..TurnOptions::default() };
        let environment = Arc::new(self.load_child_environment(session).await?);
        let task_environment = match tool_session.task {
            Some(task) => self.tasks.get_task_environment(task).await?,
            None => environment.clone(),
        };
        Ok(Grant {
            workspace,
            directory: spec.directory,
            environment,
            task_environment,
            run: None,
            checkout: spec.checkout,
            default_permissions: Some(spec.permissions),
            agent: spec.agent,
            options,
            rules,
        })
    }

    /// Returns the `requested` run, else the only run that `session` has claimed. Fails unless
    /// `session` is the run's lease owner.
    pub(crate) fn resolve_claimed_run(
        &self,
        session: SessionId,
        requested: Option<TaskRunId>,
    ) -> Result<TaskRunId> {
        match (requested, &self.list_claimed_runs(session)?[..]) {
            (Some(run), _) => self
                .tasks
                .load_task(run.task)?
                .authorize(run, &Credential::Session(session))
                .map(|()| run),
            (None, [only]) => Ok(*only),
            (None, []) => Err(Code::NotClaimed
                .with_message("this session has no claimed run")
                .hint("Call run_claim_next.")),
            (None, several) => {
                let runs: Vec<_> = several.iter().map(ToString::to_string).collect();
                Err(Code::Usage
                    .with_message(format!("say which `run` you mean: {}", runs.join(", "))))
            }
        }
    }

    pub(crate) fn list_claimed_runs(&self, session: SessionId) -> Result<Vec<TaskRunId>> {
        let tasks = self
            .runtime
            .store
            .read(|db| table::list_claimed_by(db, &Credential::Session(session)))?;
        let run = |task| {
            self.tasks
                .load_task(task)
                .map(|state| state.task.get_open_run().map(|run| run.id))
                .transpose()
        };
        tasks.into_iter().filter_map(run).collect()
    }
}

impl Grant {
    /// Converts this to the grant of a child task. A wake is read-only to protect the user's
    /// checkout, so a task in a worktree gets the default permissions instead.
    pub fn into_task_grant(mut self) -> Self {
        if let Some(default_permissions) =
            self.default_permissions.filter(|_| self.workspace.join(".git").exists())
        {
            self.options.permissions = Some(default_permissions);
        }
        self.environment = self.task_environment.clone();
        self
    }

    /// Returns the options of the child's session and turn. Fails if `requested` exceeds this
    /// grant.
    pub fn resolve_child_options(
        &self,
        home: &Home,
        requested: RequestedOptions,
    ) -> Result<(SessionOptions, TurnOptions)> {
        let Self { workspace, directory, environment, .. } = self;
        let config = Config::load(home)?;
        let config = &*config.apply_confinement(&self.options);
        let catalog = AgentCatalog { home, config, workspace, environment };
        let agent = catalog.find_agent(requested.agent.as_ref().unwrap_or(&self.agent))?;
        let granted = match self.options.permissions {
            Some(granted) => granted,
            None => catalog.find_agent(&self.agent)?.permissions,
        };
        // Only a child that inherits the confinement may be given any command as its check.
        let granted = if self.options.confined { granted } else { granted.to_unconfined() };
        let (allow, saved) =
            (&self.options.allow, &config.list_allowed_commands(&self.agent, workspace));
        let commands = CommandPolicy {
            permissions: granted,
            allow,
            saved_patterns: saved,
            verify: self.rules.verify.as_deref(),
            directory,
        };
        requested
            .verify
            .iter()
            .try_for_each(|check| child::authorize_check_command(&commands, check))?;
        child::authorize_command_patterns(
            &commands,
            &agent.name,
            &config.list_allowed_commands(&agent.name, workspace),
        )?;

        let is_same_agent = agent.name == self.agent;
        // An agent's file may restrict it on purpose, as a reviewer's does.
        let default_permissions =
            agent.file.filter(|_| !is_same_agent).map(|_| agent.permissions.min(granted));
        let options = SessionOptions {
            permissions: Some(child::resolve_permissions(
                granted,
                requested.permissions.or(default_permissions),
            )?),
            model: self.options.model.clone().filter(|_| is_same_agent),
            script: self.options.script.clone().filter(|_| agent.provider.name == SCRIPTED),
            agent: Some(agent.name),
            ..self.options.clone()
        };
        let (no_verify, verify) = (requested.verify.is_none(), requested.verify);
        Ok((options, TurnOptions { verify, no_verify, unattended: true, ..self.rules.clone() }))
    }
}

/// Fails unless `parent` may have one more child now. Call it in the transaction that adds the
/// child.
pub(super) fn authorize_child(
    queue: &Queue<'_>,
    parent: SessionId,
    run: Option<TaskRunId>,
) -> Result<(), Abort> {
    let tool_session =
        tool_sessions::find_by_session(queue.db, parent)?.filter(ToolSession::is_active);
    let tool_session =
        tool_session.ok_or_else(|| Code::SessionStopped.with_message("you are being stopped"))?;
    if let Some(run) = run {
        table::get_task(queue.db, run.task)?.authorize(run, &Credential::Session(parent))?;
        tool_sessions::set_current_task(queue.db, parent, run.task, true)?;
    }
    Ok(tool_sessions::count_children(queue.db, parent, &tool_session.workspace)?
        .check_capacity(tool_session.lineage.budget, 1)?)
}

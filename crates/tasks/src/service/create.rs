//! Validating and resolving new tasks, and adding them to the queue. Predictable failures are
//! reported in the response, while the user is still present.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use midwatch_api::ops::{Environment, SessionOptions};
use midwatch_api::task::ops::{AddedTask, NewTask};
use midwatch_api::task::{Assignee, Base, Blocker, TaskSpec};
use midwatch_api::worker::LOCAL_BACKEND;
use midwatch_api::{Code, Result, TaskId, limits};
use midwatch_config::{
    AgentCatalog, Config, Provider, SessionRequest, find_checkout_root, find_workspace_root,
    resolve_working_directory, validate_name, validate_verify_command,
};
use midwatch_git::{Git, REMOTE};
use midwatch_runtime::environments::env_or_login_shell;
use midwatch_store::Abort;

use super::TaskService;
use crate::{Queue, review, table};

const DEFAULT_MAX_ATTEMPTS: u32 = 3;

/// A validated task whose defaults are resolved, ready to be added to the queue.
pub struct ResolvedTask {
    /// The task's specification. Its `after` is filled in when the task is added.
    spec: TaskSpec,
    /// The blockers that the task starts with.
    blockers: BTreeSet<Blocker>,
    /// The dependencies: each is a task id, or the name of an earlier task of the same request.
    after: Vec<String>,
    warnings: Vec<String>,
}

/// Resolves the tasks of one request, and caches the config, environment and bases that they share.
pub struct TaskResolver<'a> {
    service: &'a TaskService,
    environment: Environment,
    config: Option<Config>,
    bases: HashMap<(PathBuf, Option<String>, bool), Base>,
    /// The workspace and base to use instead of deriving them from each task's directory.
    pub workspace_override: Option<(PathBuf, Option<Base>)>,
}

impl<'a> TaskResolver<'a> {
    /// Creates a resolver for a caller with `environment`. If it is empty, a login shell's is used.
    pub fn new(service: &'a TaskService, environment: Environment) -> Self {
        Self { service, environment, config: None, bases: HashMap::new(), workspace_override: None }
    }

    /// Validates `new_task`, and resolves its workspace, assignee, base commit and check. Pins the
    /// base commit, but does not add the task.
    pub async fn resolve_task(&mut self, mut new_task: NewTask) -> Result<ResolvedTask> {
        validate_new_task(&new_task)?;
        new_task.directory =
            new_task.directory.as_deref().map(resolve_working_directory).transpose()?;
        let (workspace, base) = self.workspace_override.clone().unzip();
        let workspace =
            workspace.or_else(|| new_task.directory.as_deref().map(find_workspace_root));
        if let Some(directory) = &new_task.directory {
            new_task.options.script = new_task.options.script.map(|script| directory.join(script));
            new_task.workflow = new_task.workflow.map(|workflow| directory.join(workflow));
        }
        if !new_task.unassigned && new_task.options.backend.is_none() {
            // Fix the backend now, so that a later config change cannot move the task's code to
            // another one.
            new_task.options.backend =
                Some(self.load_config()?.default_backend.clone().unwrap_or(LOCAL_BACKEND.into()));
        }
        let mut warnings = Vec::new();
        let assignee = self.resolve_assignee(&new_task, &mut warnings).await?;
        let base = match base {
            Some(base) => base,
            None => self.resolve_task_base(&new_task, &mut warnings).await?,
        };

        let reviewer = self
            .resolve_reviewer(
                &new_task,
                workspace.as_deref().filter(|_| base.is_some()),
                &mut warnings,
            )
            .await?;
        let fallback_warning = self.pin_confinement(
            &mut new_task.options,
            workspace.as_deref(),
            &assignee,
            reviewer.as_deref(),
        )?;
        warnings.extend(fallback_warning.filter(|warning| !warnings.contains(warning)));
        let mut rules = new_task.rules;
        let has_default_check = rules.verify.is_none() && !rules.no_verify;
        if let Some(workspace) = workspace.as_deref().filter(|_| has_default_check) {
            rules.verify = self.load_config()?.get_workspace_settings(workspace).verify;
        }
        // Fix the check now, so that a later config change cannot replace the one that the task
        // shows.
        (rules.no_verify, rules.unattended) = (rules.verify.is_none(), true);
        let agent = new_task.options.agent.take().filter(|_| new_task.workflow.is_some());
        let blockers =
            [(new_task.draft, Blocker::Draft), (new_task.needs_approval, Blocker::Approval)];
        let spec = TaskSpec {
            title: new_task.title.trim().to_owned(),
            description: new_task.description,
            name: new_task.options.name.take(),
            key: new_task.key,
            workspace,
            base,
            assignee,
            priority: new_task.priority,
            parent: new_task.parent,
            after: Vec::new(),
            max_attempts: new_task.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS),
            options: SessionOptions { agent, ..new_task.options },
            rules,
            has_default_check,
            reviewer,
            allow_empty: new_task.allow_empty,
            pr: new_task.pr,
            issue: new_task.issue,
            stop_at: new_task.stop_at,
            environment_id: None,
            metadata: new_task.metadata,
        };
        let blockers = blockers
            .into_iter()
            .filter_map(|(is_set, blocker)| is_set.then_some(blocker))
            .collect();
        Ok(ResolvedTask { spec, blockers, after: new_task.after, warnings })
    }

    async fn load_environment(&mut self) -> Result<Environment> {
        self.environment = env_or_login_shell(Some(std::mem::take(&mut self.environment))).await?;
        Ok(self.environment.clone())
    }

    fn load_config(&mut self) -> Result<&Config> {
        let config =
            self.config.take().map_or_else(|| self.service.runtime.load_valid_config(), Ok)?;
        Ok(self.config.insert(config))
    }

    /// Records in `options` whether the task is confined. Returns a warning if it cannot be.
    fn pin_confinement(
        &mut self,
        options: &mut SessionOptions,
        workspace: Option<&Path>,
        assignee: &Assignee,
        reviewer: Option<&str>,
    ) -> Result<Option<String>> {
        let (home, environment) = (&self.service.runtime.home, self.environment.clone());
        let agents = match assignee {
            Assignee::Workflow(_) => options.agent.as_slice().to_vec(),
            other => other.list_agents().to_vec(),
        };
        let (config, workspace) = (self.load_config()?, workspace.unwrap_or(home.path()));
        AgentCatalog { home, config, workspace, environment: &environment }
            .pin_confinement(options, &agents, reviewer)
    }

    async fn resolve_assignee(
        &mut self,
        new_task: &NewTask,
        warnings: &mut Vec<String>,
    ) -> Result<Assignee> {
        match (new_task.unassigned, &new_task.workflow, &new_task.options.agent) {
            (true, None, None) => Ok(Assignee::Unassigned),
            (false, Some(directory), agent) => {
                if let Some(agent) = agent {
                    self.resolve_agent(new_task, Some(agent), warnings).await?;
                }
                Ok(Assignee::Workflow(
                    midwatch_workflow::WorkflowPaths::new(directory, None)?.source,
                ))
            }
            (false, None, None) => {
                self.resolve_agent(new_task, None, warnings).await.map(Assignee::Default)
            }
            (false, None, Some(names)) => {
                let mut agents = Vec::new();
                for name in names.split(',') {
                    agents.push(self.resolve_agent(new_task, Some(name.trim()), warnings).await?);
                }
                Ok(Assignee::Agents(agents))
            }
            (true, ..) => {
                Err(Code::Usage.with_message("an unassigned task names no agent or workflow"))
            }
        }
    }

    /// Returns the reviewer of a task. `repository` is its workspace, if that is a git repository.
    async fn resolve_reviewer(
        &mut self,
        new_task: &NewTask,
        repository: Option<&Path>,
        warnings: &mut Vec<String>,
    ) -> Result<Option<String>> {
        let name = match (new_task.reviewer.clone(), repository) {
            (Some(_), None) => {
                return Err(Code::Usage.with_message("--reviewer needs a git repository"));
            }
            // A coordinator's subtask is reviewed as part of its parent.
            (None, Some(repository)) if self.workspace_override.is_none() => {
                self.load_config()?.get_workspace_settings(repository).reviewer
            }
            (name, _) => name,
        };
        let Some(name) = name else { return Ok(None) };
        let options = review::derive_session_options(&name, &new_task.options);
        self.resolve_agent(&NewTask { options, ..new_task.clone() }, Some(&name), warnings)
            .await
            .map(Some)
    }

    /// Resolves a session as a run would, and returns the name of its agent.
    async fn resolve_agent(
        &mut self,
        new_task: &NewTask,
        name: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<String> {
        let (service, environment) = (self.service, self.load_environment().await?);
        let request = SessionRequest {
            directory: new_task.directory.as_deref().unwrap_or(service.runtime.home.path()),
            options: &SessionOptions { agent: name.map(str::to_owned), ..new_task.options.clone() },
            rules: &new_task.rules,
            environment: &environment,
        };
        let config = self.load_config()?;
        let plan = service.sessions.resolve_session(config, request)?;
        warnings.extend(plan.warnings);
        let program = Provider::from_spec(config, &plan.spec)?
            .resolve_program(&service.runtime.home, &environment)?;
        if let Some(backend) = new_task.options.get_container_backend() {
            config.get_container_settings(backend)?;
        } else if let Err(error) = program.find_executable() {
            warnings.push(format!("{error}; its work will wait for that"));
        }
        Ok(plan.spec.agent)
    }

    async fn resolve_task_base(
        &mut self,
        new_task: &NewTask,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Base>> {
        let is_repository = |directory: &&Path| find_checkout_root(directory).join(".git").exists();
        let Some(directory) = new_task.directory.as_deref().filter(is_repository) else {
            let needs_repository = new_task.pr || new_task.base.is_some();
            let create_error = || Code::Usage.with_message("--pr and --base need a git repository");
            return if needs_repository { Err(create_error()) } else { Ok(None) };
        };
        let key = (directory.to_owned(), new_task.base.clone(), new_task.pr);
        if let Some(base) = self.bases.get(&key) {
            return Ok(Some(base.clone()));
        }
        let checkout = find_checkout_root(directory);
        let git = self.service.create_git(checkout, self.load_environment().await?.into());
        let prefix = directory.strip_prefix(checkout).unwrap_or(directory);
        if new_task.pr {
            warnings.extend(midwatch_forge::check_gh_available(&git).await?);
        }
        let mut revision = new_task.base.clone();
        if new_task.pr && revision.is_none() {
            let _guard = self
                .service
                .acquire_lock(super::LockKind::Fetch, &find_workspace_root(directory))
                .await;
            let branch = git.select_remote_branch(&[]).await?;
            git.fetch_branch(&branch).await?;
            revision = Some(format!("refs/remotes/{REMOTE}/{branch}"));
        }
        let base = self.service.resolve_base(&git, revision.as_deref(), prefix).await?;
        let settings = self.load_config()?.get_workspace_settings(&find_workspace_root(directory));
        let source = git.at(base.checkout.as_deref().unwrap_or(checkout));
        warnings.extend(midwatch_verify::check_copy_patterns(&source, &settings.copy).await?);
        self.bases.insert(key, base.clone());
        Ok(Some(base))
    }
}

fn validate_new_task(new_task: &NewTask) -> Result<()> {
    crate::validate_task_text(&new_task.title, &new_task.description)?;
    let metadata: usize =
        new_task.metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
    limits::METADATA.check("the metadata", metadata)?;
    let problem = if new_task.options.tools {
        "a task takes no --tools; to have it split up, enable the coordinator and name no agent"
    } else if new_task.max_attempts == Some(0) {
        "--max-attempts must be at least 1"
    } else if new_task.key.as_ref().is_some_and(|key| key.trim().is_empty()) {
        "--key is empty"
    } else {
        validate_verify_command(new_task.rules.verify.as_deref())?;
        return new_task.options.name.as_deref().map_or(Ok(()), validate_name);
    };
    Err(Code::Usage.with_message(problem))
}

/// Adds `tasks` to `queue` in order, and stores `environment` for them.
pub fn add_resolved_tasks(
    service: &TaskService,
    queue: &mut Queue<'_>,
    tasks: Vec<ResolvedTask>,
    environment: &Environment,
) -> Result<Vec<AddedTask>, Abort> {
    let (mut ids_by_name, mut added) = (HashMap::<String, TaskId>::new(), Vec::new());
    let environment_id = service.runtime.environment_store.save_for_tasks(environment)?;
    for ResolvedTask { mut spec, blockers, after, warnings } in tasks {
        spec.environment_id.clone_from(&environment_id);
        for name in after {
            spec.after.push(ids_by_name.get(&name).copied().map_or_else(|| name.parse(), Ok)?);
        }
        if let Some(parent) = spec.parent
            && table::get_task(queue.db, parent)?.task.spec.workspace != spec.workspace
        {
            return Err(Code::Usage
                .with_message(format!("{parent} belongs to another workspace"))
                .into());
        }
        let name = spec.name.clone();
        let (task, is_new) = queue.add_task(spec, blockers)?;
        ids_by_name.extend(name.map(|name| (name, task.id)));
        added.push(AddedTask { task, is_new, warnings });
    }
    Ok(added)
}

impl TaskService {
    /// Resolves `revision` in the checkout that `git` runs in, and keeps that commit reachable.
    pub async fn resolve_base(
        &self,
        git: &Git,
        revision: Option<&str>,
        prefix: &Path,
    ) -> Result<Base> {
        let mut base = git.resolve_base(revision, prefix).await?;
        git.pin_base(&base.commit).await?;
        // A task that is added in another task's worktree copies files from that task's checkout,
        // not from the worktree.
        let name = git
            .directory()
            .strip_prefix(self.runtime.home.worktrees_directory())
            .ok()
            .and_then(Path::to_str);
        if let Some(owner) = name.and_then(|name| name.parse().ok()) {
            base.checkout = self.load_task(owner)?.task.get_checkout().map(Path::to_owned);
        }
        Ok(base)
    }

    /// Resolves and adds `new_task`, and returns once it is synced to disk.
    pub(crate) async fn add_task(
        self: &Arc<Self>,
        new_task: NewTask,
        environment: Environment,
    ) -> Result<AddedTask> {
        let prepared = TaskResolver::new(self, environment.clone()).resolve_task(new_task).await?;
        let service = self.clone();
        let added = self.change_tasks(move |queue| {
            add_resolved_tasks(&service, queue, vec![prepared], &environment)
        });
        Ok(added.await?.swap_remove(0))
    }
}

//! The child tasks of a tool session: those that it creates, and the unassigned ones that it
//! claims.

use std::sync::Arc;

use midwatch_api::coordinator::{Delegate, TaskSummary};
use midwatch_api::task::ops::NewTask;
use midwatch_api::task::{Base, Claimant, TaskStatus};
use midwatch_api::{Code, IdempotencyKey, Result, SessionId, TaskId};
use midwatch_auth::Caller;
use midwatch_runtime::operation::Handler;
use midwatch_store::{Abort, Connection};
use midwatch_tasks::scheduler::{self, Decision};
use midwatch_tasks::{
    Queue, SchedulingInputLoader, TaskResolver, TaskState, add_resolved_tasks, table,
};

use super::child_tasks::{self, ChildTask};
use super::grant::{self, Grant, RequestedOptions};
use super::tool_sessions::ToolSession;
use crate::child;
use crate::service::CoordinatorService;

impl Handler<Delegate> for CoordinatorService {
    async fn handle(self: Arc<Self>, request: Delegate, caller: Caller) -> Result<TaskSummary> {
        let Delegate { key, title, description, run, after, verify, agent, permissions } = request;
        let (session, tool_session) = self.require_tool_session(caller)?;
        child::get_child_depth(tool_session.lineage.budget)?;
        let grant = self.load_grant((session, &tool_session), run).await?.into_task_grant();
        let (options, rules) = grant.resolve_child_options(
            &self.runtime.home,
            RequestedOptions { agent, permissions, verify },
        )?;
        let mut resolver = TaskResolver::new(&self.tasks, (*grant.environment).clone());
        if options.sandbox {
            let base = Box::pin(self.resolve_sandboxed_base(&grant)).await?;
            resolver.workspace_override = Some((grant.workspace.clone(), base));
        } else if grant.run.as_ref().is_some_and(|(_, parent)| parent.spec.base.is_none()) {
            // Even if a subtask has created a repository there, the parent task has no branch to
            // merge into.
            resolver.workspace_override = Some((grant.workspace.clone(), None));
        }
        let (run, parent) = grant.run.unzip();
        let new_task = NewTask {
            title,
            description,
            directory: Some(grant.directory),
            key: Some(key.to_string()),
            options,
            rules,
            parent: run.map(|run| run.task),
            after: after.iter().map(ToString::to_string).collect(),
            priority: parent.as_ref().map_or_default(|parent| parent.spec.priority),
            stop_at: parent.as_ref().and_then(|parent| parent.spec.stop_at),
            // Only the parent task is required to change something.
            allow_empty: parent.is_some(),
            ..NewTask::default()
        };
        let prepared = resolver.resolve_task(new_task).await?;
        let tasks = self.tasks.clone();
        let add = move |queue: &mut Queue<'_>| {
            let added = add_resolved_tasks(&tasks, queue, vec![prepared], &grant.environment)?
                .swap_remove(0);
            if added.is_new {
                after.iter().try_for_each(|&dependency| {
                    validate_dependency(queue.db, session, dependency)
                })?;
                grant::authorize_child(queue, session, run)?;
                let (task, parent) = (added.task.id, added.task.spec.parent);
                let child = ChildTask {
                    task,
                    parent,
                    owner: Some(session),
                    is_claimed_unassigned: false,
                    is_live: true,
                };
                child_tasks::insert_child_task(queue.db, child, &grant.workspace)?;
            }
            Ok(added.task)
        };
        Ok(self.tasks.change_tasks(add).await?.into())
    }
}

fn validate_dependency(db: &Connection, owner: SessionId, task: TaskId) -> Result<(), Abort> {
    if child_tasks::find_by_task(db, task)?.is_none_or(|child| child.owner != Some(owner)) {
        return Err(Code::ForeignRun
            .with_message(format!("{task} is not a child task of the session {owner}"))
            .into());
    }
    match table::find_status(db, task)? {
        Some(status @ (TaskStatus::Failed | TaskStatus::Canceled)) => Err(Code::WrongStatus
            .with_message(format!("invalid `after`: dependency {task} has status {status}"))
            .into()),
        _ => Ok(()),
    }
}

impl CoordinatorService {
    /// Returns the base of a sandboxed session's child task. It does not run git in
    /// `grant.directory`: an agent may have created a repository there, whose config git would
    /// apply.
    async fn resolve_sandboxed_base(&self, grant: &Grant) -> Result<Option<Base>> {
        let mut git = grant
            .checkout
            .as_ref()
            .map(|root| self.tasks.create_git(root, grant.environment.clone()));
        if let Some((_, parent)) = &grant.run {
            let project = self.tasks.load_project(parent, grant.environment.clone())?;
            git = self.tasks.open_worktree(&project, parent).await?.map(|worktree| worktree.git);
        }
        let Some(git) = git else { return Ok(None) };
        let prefix = grant.directory.strip_prefix(git.directory()).unwrap_or(&grant.directory);
        self.tasks.resolve_base(&git, None, prefix).await.map(Some)
    }

    /// Claims the next unassigned task as a child task of `session`, which starts the task.
    pub(crate) async fn claim_unassigned_task(
        self: &Arc<Self>,
        (session, tool_session): (SessionId, ToolSession),
        key: IdempotencyKey,
    ) -> Result<Option<TaskState>> {
        child::get_child_depth(tool_session.lineage.budget)?;
        let owner =
            self.sessions.get_or_spawn_supervisor(session)?.reconcile(None).await?.spec.clone();
        let _guard = self.tasks.lock_budget().await;
        loop {
            if let Some(task) =
                self.runtime.store.read(|db| super::unassigned_tasks::find_claimed_task(db, key))?
            {
                return self.tasks.load_task(task).map(Some);
            }
            self.block_exhausted_tasks(&tool_session).await?;
            let Some(next) = self.find_claimable_unassigned(&tool_session)? else {
                return Ok(None);
            };
            let (id, owner, workspace) =
                (next.task.id, owner.clone(), tool_session.workspace.clone());
            let turns =
                SchedulingInputLoader::new(&self.tasks)?.compute_attempt_limits(&next.task)?;
            let claim = move |queue: &mut Queue<'_>| {
                if let Some(existing) = child_tasks::list_by_owner(queue.db, session)?
                    .iter()
                    .find(|child| child.is_claimed_unassigned)
                {
                    let message = format!(
                        "this session has already claimed the run of {}, and may claim only one at a time",
                        existing.task
                    );
                    return Err(Code::SpawnBudgetSpent.with_message(message).into());
                } else if !table::get_task(queue.db, id)?.is_claimable() {
                    return Ok(None);
                }
                grant::authorize_child(queue, session, None)?;
                let child = ChildTask {
                    task: id,
                    parent: None,
                    owner: Some(session),
                    is_claimed_unassigned: true,
                    is_live: true,
                };
                child_tasks::insert_child_task(queue.db, child, &workspace)?;
                super::unassigned_tasks::record_claim(queue.db, key, id)?;
                let claim_task = |state: &mut TaskState| {
                    // The task inherits the owner's isolation, which also applies to its checks and
                    // its merge.
                    let options = &mut state.task.spec.options;
                    options.backend =
                        Some(options.get_container_backend().unwrap_or(&owner.backend).to_owned());
                    let is_local = options.get_container_backend().is_none();
                    options.sandbox = (options.sandbox || owner.sandbox) && is_local;
                    options.confined = (options.confined || owner.confined) && is_local;
                    state.claim_with_limits(Claimant::Agent(owner.agent), turns)
                };
                queue.try_update_task(id, claim_task).map(Some)
            };
            if let Some(claimed) = self.tasks.change_tasks(claim).await? {
                return Ok(Some(claimed));
            }
        }
    }

    /// Blocks each unassigned task at the head of the workspace's queue that has reached a limit,
    /// so that the tasks behind it can be claimed.
    pub(super) async fn block_exhausted_tasks(
        self: &Arc<Self>,
        tool_session: &ToolSession,
    ) -> Result<()> {
        while let Some(id) = self
            .runtime
            .store
            .read(|db| table::find_next_unassigned(db, Some(&tool_session.workspace)))?
        {
            let task = self.tasks.load_task(id)?.task;
            let Some(Decision::Block(blocker)) = scheduler::check_limits(
                &task,
                &SchedulingInputLoader::new(&self.tasks)?.load_input(&task)?,
            ) else {
                break;
            };
            self.tasks.update_task(id, move |state| state.add_blocker(blocker)).await?;
        }
        Ok(())
    }

    /// Returns the unassigned task that `tool_session` would claim next, if that task can start
    /// now.
    pub(super) fn find_claimable_unassigned(
        &self,
        tool_session: &ToolSession,
    ) -> Result<Option<TaskState>> {
        let next = self
            .runtime
            .store
            .read(|db| table::find_next_unassigned(db, Some(&tool_session.workspace)))?;
        let Some(state) = next.map(|id| self.tasks.load_task(id)).transpose()? else {
            return Ok(None);
        };
        let input = SchedulingInputLoader::new(&self.tasks)?.load_input(&state.task)?;
        let can_start = scheduler::count_remaining_turns(&state.task, &input) > 0
            && input.directory_user.is_none();
        Ok((can_start && scheduler::check_limits(&state.task, &input).is_none()).then_some(state))
    }
}

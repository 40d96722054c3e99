//! Updating the paths of tasks and schedules after their repository was moved or renamed.

use std::path::Path;
use std::sync::Arc;

use midwatch_api::ops::Environment;
use midwatch_api::task::results::RelocateTasks;
use midwatch_api::task::{RequiredAction, Task};
use midwatch_api::{Result, TaskId};
use midwatch_auth::Caller;
use midwatch_config::{find_checkout_root, find_workspace_root, resolve_working_directory};
use midwatch_git::Git;
use midwatch_runtime::environments::env_or_login_shell;
use midwatch_runtime::operation::Handler;

use super::inbox_items;
use super::{TaskService, without_git_env};
use crate::table::{self, TaskFilter};
use crate::{Queue, TaskState, schedule};

/// Fails if the task's workspace is not at its recorded path.
pub(super) fn require_workspace(task: &Task) -> Result<()> {
    let Some(Err(error)) = task.spec.workspace.as_deref().map(resolve_working_directory) else {
        return Ok(());
    };
    Err(match task.spec.base {
        Some(_) => error.hint("If the repository has moved, run `midwatch task relocate` in it."),
        None => error,
    })
}

impl Handler<RelocateTasks> for TaskService {
    async fn handle(self: Arc<Self>, request: RelocateTasks, _: Caller) -> Result<Vec<Task>> {
        let moved = self.relocate_tasks(&request.directory, request.environment).await?;
        moved.into_iter().map(|id| self.explain_task(self.load_task(id)?.task)).collect()
    }
}

impl TaskService {
    /// Reassigns to the repository that contains `directory` the tasks and schedules of each
    /// missing workspace that was this repository. Returns the ids of those tasks.
    pub(super) async fn relocate_tasks(
        self: &Arc<Self>,
        directory: &Path,
        environment: Environment,
    ) -> Result<Vec<TaskId>> {
        let directory = resolve_working_directory(directory)?;
        let (checkout, workspace) =
            (find_checkout_root(&directory), find_workspace_root(&directory));
        let git = self.create_git(
            checkout,
            env_or_login_shell(Some(without_git_env(environment))).await?.into(),
        );
        let mut relocated = Vec::new();
        for previous in self
            .runtime
            .store
            .read(table::list_workspaces)?
            .into_iter()
            .filter(|path| !path.exists())
        {
            let workspace_key = table::to_workspace_key(Some(&previous));
            let filter =
                TaskFilter { workspace_key: Some(&workspace_key), ..TaskFilter::default() };
            let states = self.runtime.store.read(|db| table::list_tasks(db, filter, None))?;
            if !has_refs_of_any(&git, &states).await? {
                continue;
            }
            let worktrees = states.iter().filter_map(|state| state.task.worktree.as_ref());
            for worktree in worktrees.filter(|worktree| worktree.path.exists()) {
                git.repair_worktree(&worktree.path).await?;
            }
            self.checkouts.remove_idle(&previous, &git).await?;
            let ids: Vec<_> = states.iter().map(|state| state.task.id).collect();
            relocated.extend(&ids);
            let (workspace, checkout) = (workspace.clone(), checkout.to_owned());
            let service = self.clone();
            let relocate = move |queue: &mut Queue<'_>| {
                for id in ids {
                    // The topic of a batch item names the workspace, so no later change would close this one.
                    let task = table::get_task(queue.db, id)?.task;
                    inbox_items::close_batch_item(queue.db, &task)?;
                    table::set_workspace(queue.db, id, &workspace)?;
                    let state =
                        queue.update_task(id, |state| state.relocate(&workspace, &checkout))?;
                    if let Some(RequiredAction::Batch(_)) = state.task.get_required_action() {
                        inbox_items::ensure_inbox_item(&service, queue.db, state)?;
                    }
                }
                Ok(schedule::relocate_all(queue.db, &previous, &workspace)?)
            };
            self.change_tasks(relocate).await?;
        }
        Ok(relocated)
    }
}

/// Returns whether any of `states` has its branch or pinned base in the repository of `git`. A
/// clone has neither.
async fn has_refs_of_any(git: &Git, states: &[TaskState]) -> Result<bool> {
    for state in states {
        if let Some(branch) = &state.branch
            && git.find_branch_tip(branch).await?.is_some()
        {
            return Ok(true);
        } else if let Some(base) = &state.task.spec.base
            && git.is_pinned_base(&base.commit).await?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

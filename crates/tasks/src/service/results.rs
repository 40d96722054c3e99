//! The routes of the operations on a task's result, and the handlers that diff, publish and clean
//! it.

use std::sync::Arc;

use midwatch_api::ops::Environment;
use midwatch_api::task::results::{
    CleanTask, DiffTask, MergeTask, PublishTask, RelocateTasks, TaskDiff,
};
use midwatch_api::task::{Task, TaskStatus};
use midwatch_api::{Code, CommitId, Result};
use midwatch_auth::Caller;
use midwatch_runtime::environments::env_or_login_shell;
use midwatch_runtime::operation::{Handler, Route};
use midwatch_verify::Project;

use super::{TaskService, without_git_env};

pub(super) const ROUTES: &[Route<TaskService>] = &[
    Route::unary::<DiffTask>(),
    Route::unary::<MergeTask>(),
    Route::unary::<PublishTask>(),
    Route::unary::<CleanTask>(),
    Route::unary::<RelocateTasks>(),
];

impl TaskService {
    /// Returns the project of `task`, with the caller's `environment`. Fails if `task` is not in a
    /// git repository.
    pub(super) async fn load_git_project(
        &self,
        task: &Task,
        environment: Environment,
    ) -> Result<Project> {
        if task.spec.base.is_none() {
            return Err(Code::Usage.with_message(format!("{} is not in a git repository", task.id)));
        }
        self.load_project(
            task,
            env_or_login_shell(Some(without_git_env(environment))).await?.into(),
        )
    }
}

/// Returns the commits at which a completed task's own work starts and ends.
pub(super) fn get_result_range(task: &Task) -> Result<(CommitId, CommitId)> {
    let work = task.result.clone().filter(|_| task.status == TaskStatus::Completed);
    work.and_then(|work| work.start.zip(work.commit)).ok_or_else(|| {
        Code::WrongStatus
            .with_message(format!("{} is {}, and has no completed work", task.id, task.status))
    })
}

impl Handler<DiffTask> for TaskService {
    async fn handle(self: Arc<Self>, request: DiffTask, _: Caller) -> Result<TaskDiff> {
        let task = self.load_task(request.task)?.task;
        let project = self.load_git_project(&task, request.environment).await?;
        if let Ok((start, commit)) = get_result_range(&task) {
            return project.source.diff(&start, &commit).await;
        }
        let worktree = self.open_worktree(&project, &task).await?;
        let Some(worktree) = worktree.filter(|worktree| worktree.state.path.exists()) else {
            return Ok(TaskDiff::default());
        };
        project.source.diff(&worktree.state.start, &worktree.create_snapshot().await?.tree).await
    }
}

impl Handler<PublishTask> for TaskService {
    async fn handle(self: Arc<Self>, request: PublishTask, _: Caller) -> Result<Task> {
        self.publish_result(request.task, request.environment).await?;
        self.explain_task(self.load_task(request.task)?.task)
    }
}

impl Handler<CleanTask> for TaskService {
    async fn handle(self: Arc<Self>, request: CleanTask, _: Caller) -> Result<Task> {
        Box::pin(self.clean_task(request.task, request.force, request.environment)).await?;
        self.explain_task(self.load_task(request.task)?.task)
    }
}

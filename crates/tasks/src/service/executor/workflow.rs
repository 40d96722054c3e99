//! Executing a run whose assignee is a workflow.

use std::path::Path;

use midwatch_api::ops::TurnOptions;
use midwatch_api::task::Assignee;
use midwatch_api::workflow::{CompletionStatus, Start, WorkflowCompletion, WorkflowSnapshot};
use midwatch_api::{Code, RawJson, Result, SessionId};
use serde_json::json;

use super::RunExecutor;
use crate::run::{Input, Submission};
use crate::{Credential, prompt};

const DAEMON: &Credential = &Credential::Daemon;

impl RunExecutor<'_> {
    /// Starts the task's workflow unless it was already started, and waits for it to complete.
    pub(super) async fn run_workflow(self) -> Result<Input> {
        let (service, task, run) = (self.service, self.get_task(), self.get_run());
        let Assignee::Workflow(source) = &task.spec.assignee else { return Ok(Input::Suspended) };
        let started = match service.workflows.find_by_key(self.run_state.get_attempt_key()).await? {
            Some(id) => service.workflows.get_snapshot(id)?,
            None => self.start_workflow(source).await?,
        };
        let id = started.id;
        service
            .try_update_task(run.task, move |task_state| task_state.set_workflow(run, DAEMON, id))
            .await?;

        let WorkflowCompletion { status, result, reason } = self.follow_workflow(started).await?;
        match status {
            CompletionStatus::Completed => {
                let summary = result.map_or_default(|result| result.to_display_text());
                Ok(Input::Submitted(Submission { summary, ..Submission::default() }))
            }
            CompletionStatus::Cancelled => {
                Err(Code::Cancelled.with_message("its workflow was cancelled"))
            }
            _ => Err(Code::RunFailed.with_message(format!(
                "its workflow ended as {status}: {}",
                reason.unwrap_or_default()
            ))),
        }
    }

    async fn start_workflow(self, source: &Path) -> Result<WorkflowSnapshot> {
        let (service, task) = (self.service, self.get_task());
        let project = self.load_project().await?;
        let input = json!({
            "task": task.id,
            "title": task.spec.title,
            "description": task.spec.description,
            "prompt": prompt::render_prompt(&service.localize_task(&project, self.task_state), false),
            "metadata": task.spec.metadata,
        });
        let start = Start {
            key: self.run_state.get_attempt_key(),
            source: source.to_owned(),
            directory: service.get_task_directory(task),
            // The default runs directory would be in the user's checkout.
            runs_directory: Some(service.runtime.home.task_workflow_runs_directory()),
            input: Some(RawJson::from_value(&input)),
            session: task.spec.options.clone(),
            rules: TurnOptions { verify: None, no_verify: true, ..task.spec.rules.clone() },
            program_timeout: None,
            environment: Some(service.create_agent_environment(&project, task).await?),
        };
        Ok(service.workflows.start_run(start, Some(task.id)).await?.snapshot)
    }

    /// Cancels the claim's workflow run if one was started, charges the task with the usage of the
    /// run's sessions, and returns those sessions.
    pub(super) async fn end_workflow(self) -> Result<Vec<SessionId>> {
        let (service, task) = (self.service, self.get_task().id);
        let Some(run) = service.workflows.find_by_key(self.run_state.get_attempt_key()).await?
        else {
            return Ok(Vec::new());
        };
        service.workflows.cancel_run(run).await?;
        let sessions = service.workflows.list_sessions(run)?;
        for &session in &sessions {
            service.record_added_protected_files(task, session).await?;
        }
        let charge_all = service.change_tasks(move |queue| {
            sessions
                .iter()
                .try_for_each(|&session| queue.charge_session_usage(task, session))
                .map(|()| sessions)
        });
        charge_all.await
    }

    async fn follow_workflow(self, mut snapshot: WorkflowSnapshot) -> Result<WorkflowCompletion> {
        let (service, run) = (self.service, self.get_run());
        let mut recorded =
            self.get_task().get_open_run().map_or_default(|run| run.pending_requests.clone());
        loop {
            // Until the run is complete, an agent that lost a race may still edit files.
            if let Some(completion) =
                snapshot.completion.filter(|_| snapshot.progress.is_complete())
            {
                return Ok(completion);
            }
            let requests = snapshot.requests.iter();
            let requests: Vec<_> =
                requests.map(|request| format!("{} ({})", request.summary, request.id)).collect();
            if requests != recorded {
                recorded.clone_from(&requests);
                service
                    .try_update_task(run.task, move |task_state| {
                        task_state.set_waiting(run, DAEMON, requests, None)
                    })
                    .await?;
            }
            snapshot = service
                .workflows
                .wait_for_change(snapshot.id, snapshot.seq, snapshot.revision)
                .await?;
        }
    }
}

//! One-line summaries of sessions, tasks and workflow runs, for the overview.

use std::cmp::Reverse;

use midwatch_api::overview::RunSummary;
use midwatch_api::page::PageRequest;
use midwatch_api::session::{CheckStatus, SessionSnapshot};
use midwatch_api::task::{BaseComparison, Task, TaskStatus};
use midwatch_api::text::format_count;
use midwatch_api::{RunId, SessionId, workflow};
use midwatch_store::Connection;
use midwatch_store::rusqlite::Result;
use midwatch_supervisor::index;
use midwatch_tasks::table::{self, TaskFilter};
use midwatch_workflow_runner::store;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunFilter {
    Running,
    Finished,
}

/// Returns up to `limit` runs that match `filter`, newest first. Omits the sessions that execute a
/// listed task or workflow run.
pub(crate) fn list_newest(
    db: &Connection,
    filter: RunFilter,
    limit: u32,
) -> Result<Vec<RunSummary>> {
    let in_progress = TaskFilter { status: Some(TaskStatus::InProgress), ..TaskFilter::default() };
    let tasks = match filter {
        RunFilter::Running => {
            table::list_tasks(db, in_progress, Some(PageRequest::with_limit(limit)))?
        }
        RunFilter::Finished => table::list_recently_ended(db, limit)?,
    };
    let workflows = store::list_by_state(db, filter == RunFilter::Running, limit)?;
    let runs = tasks.iter().flat_map(|state| &state.task.runs);
    let mut executor_sessions: Vec<SessionId> = runs.filter_map(|run| run.session).collect();
    for run in &workflows {
        executor_sessions.extend(store::list_sessions(db, run.id)?);
    }
    let executor_count = u32::try_from(executor_sessions.len()).unwrap_or(u32::MAX);
    let mut sessions = index::list_by_state(
        db,
        filter == RunFilter::Running,
        limit.saturating_add(executor_count),
    )?;
    sessions.retain(|session| !executor_sessions.contains(&session.id));

    let mut summaries: Vec<_> = (sessions.into_iter().map(summarize_session))
        .chain(tasks.into_iter().map(|state| summarize_task(state.task)))
        .chain(workflows.into_iter().map(summarize_workflow))
        .collect();
    summaries.sort_by_key(|summary| Reverse(summary.at));
    summaries.truncate(limit as usize);
    Ok(summaries)
}

fn summarize_session(
    SessionSnapshot { id, agent, progress, backoff, turn, .. }: SessionSnapshot,
) -> RunSummary {
    let finding = turn.result.as_ref().and_then(|result| result.findings.first());
    let finding = finding.map(|finding| format!("finding: {finding}"));
    let (check_status, error) =
        turn.result.map(|result| (result.check_status, result.error)).unzip();
    let check_status = check_status.filter(|_| finding.is_none()).unwrap_or_default();
    let detail = (error.flatten().map(|error| error.message))
        .or(finding)
        .or(backoff.map(|backoff| format!("waiting for {}", backoff.describe_cause())))
        .or(turn
            .verify
            .filter(|_| check_status == CheckStatus::Passed)
            .map(|check| format!("`{check}` passed")));
    let at = turn.ended_at.unwrap_or(turn.queued_at);
    let (id, title, agent) = (RunId::Session(id), turn.title, Some(agent));
    RunSummary { id, title, agent, progress, check_status, detail, at }
}

fn summarize_task(task: Task) -> RunSummary {
    let result = task.result.as_ref().filter(|_| task.status == TaskStatus::Completed);
    let verification = result
        .map(|result| result.verification)
        .filter(|&comparison| comparison != BaseComparison::Unchecked);
    let check = task.spec.rules.verify.as_ref();
    let check_detail =
        verification.zip(check).map(|(comparison, check)| format!("`{check}`: {comparison}"));
    let run = task.runs.last();
    RunSummary {
        id: RunId::Task(task.id),
        agent: run.and_then(|run| run.claimant.as_ref()).map(ToString::to_string),
        progress: task.get_progress(),
        check_status: if verification.is_some_and(BaseComparison::is_proven) {
            CheckStatus::Passed
        } else {
            CheckStatus::Unchecked
        },
        at: run.and_then(|run| run.ended_at.or(run.claimed_at)).unwrap_or(task.added_at),
        detail: check_detail.or(task.reason),
        title: task.spec.title,
    }
}

fn summarize_workflow(run: workflow::WorkflowSnapshot) -> RunSummary {
    let detail = (run.fault.map(|fault| fault.message))
        .or(run.completion.and_then(|completion| completion.reason))
        .or(run.open_steps.into_iter().next().map(|step| format!("{}: {}", step.id, step.title)))
        .unwrap_or_else(|| format_count(run.finished_step_count, "step"));
    RunSummary {
        id: RunId::Workflow(run.id),
        title: run.name.unwrap_or(run.workflow),
        agent: None,
        progress: run.progress,
        check_status: if run.is_verified { CheckStatus::Passed } else { CheckStatus::Unchecked },
        detail: Some(detail),
        at: run.ended_at.unwrap_or(run.started_at),
    }
}

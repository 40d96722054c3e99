//! Renders tasks as text.

use std::collections::BTreeMap;

use midwatch_api::Code;
use midwatch_api::task::{
    Assignee, BaseComparison, Blocker, RequiredAction, SavedWork, Task, TaskEvent, TaskRun,
    TaskStatus,
};
use midwatch_api::text::{format_count, truncate_first_line};
use midwatch_evidence::{Section, list_sections};

use super::{
    DIM, ERROR_STYLE, SUCCESS_STYLE, WARNING_STYLE, apply_style, escape_control_chars,
    escape_single_line, render_fields, summary,
};

const MAX_NAMED_FILES: usize = 10;

/// Describes the result of `task`, or why it is blocked. The text is not escaped.
pub fn describe_outcome(task: &Task) -> String {
    let mut facts = Vec::new();
    if let Some(work) = task.result.as_ref().filter(|_| task.status == TaskStatus::Completed) {
        facts.push(work.verification.to_string());
        facts.extend(work.commit.as_ref().map(|_| format_count(work.changes.count, "file")));
        facts.extend((!work.edited_tests.is_empty()).then(|| "edits tests".to_owned()));
        facts.extend((!work.denied.is_empty()).then(|| format_count(work.denied.len(), "denial")));
        facts.extend(work.is_unchanged.then(|| "the follow-up changed nothing".to_owned()));
        facts.extend(task.accepted.then(|| "accepted".to_owned()));
        facts.extend(task.stale.then(|| "stale".to_owned()));
        facts.extend(task.merged_into.as_ref().map(|branch| format!("merged into {branch}")));
        facts.extend(task.pull_request.as_ref().and_then(|request| request.url.clone()));
    }
    facts
        .extend(task.reason.clone().or_else(|| task.get_open_run().and_then(describe_lease_owner)));
    facts.join(" · ")
}

fn describe_lease_owner(run: &TaskRun) -> Option<String> {
    let claimant = run.claimant.as_ref().filter(|_| run.status.is_claimed())?;
    let until = run.lease_until.map(|time| format!(", until {}", summary::format_local_time(time)));
    let stage = run.stage.map_or_default(|stage| format!(": {}", stage.describe()));
    Some(format!("run {} is with {claimant}{}{stage}", run.id.number, until.unwrap_or_default()))
}

/// Renders the status and the outcome of `task`.
pub fn render_status(task: &Task) -> String {
    let status = match task.status {
        TaskStatus::Completed => apply_style(SUCCESS_STYLE, "✓ completed"),
        TaskStatus::Failed => apply_style(ERROR_STYLE, "✗ failed"),
        TaskStatus::Canceled => apply_style(WARNING_STYLE, "■ canceled"),
        other => other.to_string(),
    };
    match describe_outcome(task) {
        outcome if outcome.is_empty() => status,
        outcome => format!("{status} · {}", escape_single_line(&outcome)),
    }
}

pub fn render_status_line(task: &Task) -> String {
    format!("{} {}", task.id, render_status(task))
}

/// Returns `line`, followed by where the task's removed files were saved.
pub fn append_saved_work(line: String, task: &Task) -> String {
    let notes = task
        .saved
        .iter()
        .map(|saved| format!("  {}", escape_single_line(&describe_saved_work(saved))));
    [line].into_iter().chain(notes).collect::<Vec<_>>().join("\n")
}

fn describe_saved_work(SavedWork { location, changes }: &SavedWork) -> String {
    match changes.count {
        0 => format!("saved in {location}"),
        _ => format!("saved {} in {location}", changes.summarize(MAX_NAMED_FILES)),
    }
}

/// Renders the number of `tasks` in each status group.
pub fn render_status_counts(tasks: &[Task]) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for task in tasks {
        let proof = task.result.as_ref().map_or_default(|result| result.verification);
        let group = match task.status {
            TaskStatus::Completed if proof.is_proven() => (0, "proven"),
            TaskStatus::Completed if proof == BaseComparison::Flagged => (1, "flagged"),
            TaskStatus::Completed => (1, "unchecked"),
            TaskStatus::Failed => (2, "failed"),
            _ if task.get_progress().pending_permission => (3, "waiting for you"),
            TaskStatus::InProgress => (4, "in progress"),
            TaskStatus::Canceled => (6, "canceled"),
            _ => (5, "to do"),
        };
        *counts.entry(group).or_default() += 1;
    }
    let parts: Vec<_> =
        counts.iter().map(|((_, name), number)| format!("{number} {name}")).collect();
    parts.join(", ")
}

/// Renders the output of `task show`.
pub fn describe_task(task: &Task, tree: Option<&midwatch_api::coordinator::TaskTree>) -> String {
    let spec = &task.spec;
    let list = |items: Vec<String>| (!items.is_empty()).then(|| items.join(", "));
    let assignee = match &spec.assignee {
        Assignee::Unassigned => "whoever claims it".to_owned(),
        Assignee::Workflow(directory) => format!("the workflow {}", directory.display()),
        agents => agents.list_agents().join(", else "),
    };

    let setup = task.worktree.as_ref().map(|worktree| &worktree.setup);
    let head = render_fields([
        ("task", Some(format!("{}: {}", task.format_label(), spec.title))),
        ("for", Some(format!("{assignee}, {} priority", spec.priority))),
        ("in", spec.workspace.as_ref().map(|directory| directory.display().to_string())),
        ("issue", spec.issue.clone()),
        ("part of", spec.parent.map(Into::into)),
        ("after", list(spec.after.iter().map(ToString::to_string).collect())),
        ("check", spec.rules.verify.clone()),
        ("reviewer", spec.reviewer.clone()),
        ("stop at", spec.stop_at.map(summary::format_local_time)),
        ("branch", task.worktree.as_ref().map(|worktree| worktree.branch.clone())),
        ("worktree", task.worktree.as_ref().map(|worktree| worktree.path.display().to_string())),
        ("setup", setup.filter(|choices| !choices.is_empty()).map(|choices| choices.join("; "))),
        ("spent", (task.spent.turns > 0 && task.result.is_none()).then(|| task.spent.to_string())),
        ("meta", list(spec.metadata.iter().map(|(key, value)| format!("{key}={value}")).collect())),
    ]);
    let runs: Vec<_> = task.runs.iter().map(describe_run).collect();
    let output = task.runs.last().and_then(|run| run.output.as_deref());
    let parts = [
        head,
        indent_text(&spec.description),
        runs.join("\n"),
        output.map_or_default(indent_text),
        tree.map_or_default(super::tree::describe_tree),
        render_result(task),
        [vec![append_saved_work(render_status(task), task)], suggest_next_steps(task)]
            .concat()
            .join("\n"),
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

fn describe_run(run: &TaskRun) -> String {
    let worker = run.session.map(String::from).or(run.workflow.map(Into::into));
    let session = worker.map_or_default(|id| format!(" in {id}"));
    let error = run.error.as_ref().map(|error| {
        let hint = error.hint.as_ref().map_or_default(|hint| format!(". {hint}"));
        format!(": {}{}", truncate_first_line(&error.message, 500), truncate_first_line(&hint, 500))
    });
    escape_single_line(&format!(
        "run {} {}{session}{}",
        run.id.number,
        run.status,
        error.unwrap_or_default()
    ))
}

/// Renders the account and the evidence report of the result of `task`, if it has one.
pub fn render_result(task: &Task) -> String {
    let Some(work) = &task.result else { return String::new() };
    let render_section = |Section { label, headline, details }| {
        let details =
            details.into_iter().map(|line| format!("{:11}{}", "", escape_single_line(&line)));
        [render_fields([(label, Some(headline))])].into_iter().chain(details)
    };
    let report: Vec<_> = list_sections(task, work).into_iter().flat_map(render_section).collect();
    format!("{}\n\n{}", indent_text(task.get_account()), report.join("\n"))
        .trim_start_matches('\n')
        .to_owned()
}

/// Renders the pending requests of `task`, with the commands that answer them.
pub fn render_requests(task: &Task) -> Vec<String> {
    let pending_requests = task.get_open_run().into_iter().flat_map(|run| &run.pending_requests);
    let pending_requests = pending_requests.map(|request| {
        format!("{} {}", apply_style(WARNING_STYLE, "?"), escape_single_line(request))
    });
    let pending_requests = pending_requests
        .map(|request| format!("{request}\n{}", apply_style(DIM, "  next: midwatch inbox")));
    let need = task
        .get_required_action()
        .map(|_| [vec![render_status(task)], suggest_next_steps(task)].concat().join("\n"));
    pending_requests.chain(need).collect()
}

fn suggest_next_steps(task: &Task) -> Vec<String> {
    let id = task.id;
    let commands = match task.get_required_action() {
        Some(RequiredAction::PullRequest) => format!("task pr {id}"),
        Some(RequiredAction::Question) => format!("send {id} \"your answer\""),
        Some(RequiredAction::Findings) => {
            format!("task diff {id}, and then accept it: midwatch task approve {id}")
        }
        Some(RequiredAction::Approval) => format!("task approve {id}"),
        Some(RequiredAction::FailedDependency) => {
            let dependency = task.failed_dependencies.first().unwrap_or(&id);
            format!("task retry {dependency}, or midwatch task cancel {id}")
        }
        Some(RequiredAction::EmptyResult) => {
            format!("send {id} \"…\", or accept it: midwatch task approve {id}")
        }
        Some(RequiredAction::Batch(Blocker::Preflight | Blocker::Environment)) => {
            format!("task retry {id}, or start it anyway: midwatch task start {id}")
        }
        Some(RequiredAction::Attention) if is_inconclusive(task) => {
            format!("task retry {id}, which runs only the check again")
        }
        Some(RequiredAction::Attention | RequiredAction::Failed) => {
            format!("send {id} \"…\", or midwatch task retry {id}")
        }
        _ if !task.blockers.is_empty() => format!("task start {id}"),
        _ if task.stale && task.status == TaskStatus::Completed => format!("task retry {id}"),
        _ if task.is_unmerged() && task.pull_request.is_none() => {
            format!("task diff {id}, and then midwatch task merge {id}")
        }
        _ => return Vec::new(),
    };
    vec![apply_style(DIM, format_args!("  next: midwatch {commands}"))]
}

fn is_inconclusive(task: &Task) -> bool {
    let error = task.get_open_run().and_then(|run| run.error.as_ref());
    error.is_some_and(|error| error.code == Code::CheckInconclusive)
}

/// Describes `event`. The text is not escaped.
pub fn describe_event(event: &TaskEvent) -> String {
    match event {
        TaskEvent::Added => "added".into(),
        TaskEvent::BlockerAdded { blocker } => format!("blocked: {}", blocker.describe()),
        TaskEvent::BlockerCleared { blocker } => {
            format!("no longer blocked because {}", blocker.describe())
        }
        TaskEvent::DependencyCompleted { task } => {
            format!("{task}, which it comes after, is completed")
        }
        TaskEvent::DependencyAbandoned { task } => {
            format!("{task}, which it comes after, was given up")
        }
        TaskEvent::DependencyReopened { task } => {
            format!("{task}, which it builds on, was reopened")
        }
        TaskEvent::Reopened { instruction: Some(text) } => format!("sent: {text}"),
        TaskEvent::Reopened { instruction: None } => "retried".into(),
        TaskEvent::Edited { fields } => format!("edited: {}", fields.join(", ")),
        TaskEvent::UsageRecorded(amount) => format!("spent {amount}"),
        TaskEvent::Completed => "completed".into(),
        TaskEvent::Accepted => "accepted".into(),
        TaskEvent::Failed => "failed: no attempts are left".into(),
        TaskEvent::Canceled => "canceled".into(),
        TaskEvent::Worktree { start: Some(start) } => format!("its worktree builds on {start}"),
        TaskEvent::Worktree { start: None } => "its worktree was removed".into(),
        TaskEvent::Saved(saved) => describe_saved_work(saved),
        TaskEvent::EnvironmentChanged { variables } => {
            format!("its environment changed: {}", variables.join(", "))
        }
        TaskEvent::Relocated { workspace } => {
            format!("its repository is now at {}", workspace.display())
        }
        TaskEvent::Published(request) => match (&request.error, &request.url) {
            (Some(error), _) => format!("no pull request: {error}"),
            (None, url) => format!("pushed; {}", url.as_deref().unwrap_or("no pull request yet")),
        },
        TaskEvent::Merged { into, commit } => format!("merged into {into}, as {commit}"),
        TaskEvent::RunQueued { run } => format!("run {} is queued", run.number),
        TaskEvent::RunClaimed { run, by } => format!("run {} is claimed for {by}", run.number),
        TaskEvent::RunStarting { run } => format!("run {} is starting", run.number),
        TaskEvent::RunRunning { run, session } => {
            let log = session.map(|session| format!("; see `midwatch logs {session}`"));
            format!("run {} is running{}", run.number, log.unwrap_or_default())
        }
        TaskEvent::RunStage { run, stage } => format!("run {}: {}", run.number, stage.describe()),
        TaskEvent::RunRejected { run, error, .. } => {
            format!("run {}: its work was rejected: {error}", run.number)
        }
        TaskEvent::RunWaiting { run, pending_requests, backoff } => {
            match (pending_requests.first(), backoff) {
                (Some(question), _) => {
                    format!("run {} waits for an answer: {question}", run.number)
                }
                (None, Some(backoff)) => {
                    format!("run {} waits {backoff}", run.number)
                }
                (None, None) => format!("run {} continues", run.number),
            }
        }
        TaskEvent::RunRenewed { run } => format!("run {} has its lease renewed", run.number),
        TaskEvent::RunReleased { run } => format!("run {} is back in the queue", run.number),
        TaskEvent::RunExpired { run } => format!("run {} has lost its lease", run.number),
        TaskEvent::RunNeedsAttention { run, error } => {
            format!("run {} needs attention: {error}", run.number)
        }
        TaskEvent::RunCompleted { run, commit, check } => {
            let check = check.as_ref().map(|check| format!("; `{check}` passed"));
            let commit = commit.as_ref().map(|commit| format!(" at {commit}"));
            format!(
                "run {} is completed{}{}",
                run.number,
                check.unwrap_or_default(),
                commit.unwrap_or_default()
            )
        }
        TaskEvent::RunFailed { run, error } => format!("run {} failed: {error}", run.number),
        TaskEvent::RunCanceled { run } => format!("run {} is canceled", run.number),
    }
}

fn indent_text(text: &str) -> String {
    let lines: Vec<_> =
        escape_control_chars(text).lines().map(|line| format!("  {line}")).collect();
    lines.join("\n")
}

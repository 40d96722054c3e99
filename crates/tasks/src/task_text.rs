//! Explains to the user why a task is not progressing.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use midwatch_api::task::{Blocker, RunStatus, Task, TaskRun, TaskStatus};
use midwatch_api::text::{format_count, truncate_first_line};
use midwatch_api::{Code, TaskId};

/// Returns the latest run that has an error, searching back to the latest completed run.
pub(crate) fn find_last_failed_run(task: &Task) -> Option<&TaskRun> {
    let mut recent_runs =
        task.runs.iter().rev().take_while(|run| run.status != RunStatus::Completed);
    // An inconclusive check is not a failure of the submitted work.
    recent_runs
        .find(|run| run.error.as_ref().is_some_and(|error| error.code != Code::CheckInconclusive))
}

/// Returns why `task` is blocked, waiting or failed, as far as its own fields show. `get_status`
/// looks up the status of a dependency.
pub fn describe_status_reason(
    task: &Task,
    get_status: impl Fn(TaskId) -> Option<TaskStatus>,
) -> Option<String> {
    let run = task.runs.last();
    let error = || Some(truncate_first_line(&run?.error.as_ref()?.message, 500));
    match task.status {
        TaskStatus::Draft | TaskStatus::Blocked => {
            let blockers = task.blockers.iter().map(|&blocker| explain_blocker(task, blocker));
            let dependencies = task.waiting_for.iter().map(|&id| match get_status(id) {
                Some(status) => format!("it comes after {id} ({status})"),
                None => format!("it comes after {id}"),
            });
            Some(blockers.chain(dependencies).collect::<Vec<_>>().join("; "))
        }
        TaskStatus::Ready => {
            let (time, failure) = (run?.not_before?, find_last_failed_run(task)?.error.as_ref()?);
            Some(format!(
                "it is retried at {}: {}",
                format_local_time(time),
                truncate_first_line(&failure.message, 500)
            ))
        }
        TaskStatus::InProgress => match (run?.pending_requests.first(), run?.backoff) {
            (Some(request), _) => {
                Some(format!("it waits for your answer: {}", truncate_first_line(request, 500)))
            }
            (None, backoff) => backoff.map(|backoff| format!("it waits {backoff}")),
        },
        TaskStatus::NeedsAttention if run?.error.as_ref()?.code == Code::CheckInconclusive => Some(
            format!("its work is finished, but the check could not run: {}", describe_cause(run?)?),
        ),
        TaskStatus::NeedsAttention if run?.error.as_ref()?.code == Code::InputRequired => {
            Some(run?.error.as_ref()?.message.clone())
        }
        TaskStatus::NeedsAttention => error(),
        TaskStatus::Failed => {
            let output_line = format_last_output_line(run?);
            Some(format!(
                "{} failed; {}{output_line}",
                format_count(task.failure_count as usize, "run"),
                error()?
            ))
        }
        TaskStatus::Completed if task.is_publishing => Some("it waits for its pull request".into()),
        TaskStatus::Completed => {
            let publishing_error =
                task.pull_request.as_ref().and_then(|request| request.error.as_ref());
            publishing_error
                .map(|error| format!("no pull request: {error}"))
                .or_else(|| describe_findings(task))
        }
        TaskStatus::Canceled => None,
    }
}

/// Returns the first of the findings that wait for the user, and how many there are.
fn describe_findings(task: &Task) -> Option<String> {
    let findings = task.list_open_findings();
    let first = truncate_first_line(&findings.first()?.to_string(), 300);
    let lead = if findings.len() > 1 { ", such as" } else { ":" };
    Some(format!("it has {}{lead} {first}", format_count(findings.len(), "finding")))
}

/// Returns why `blocker` prevents `task` from starting.
pub fn explain_blocker(task: &Task, blocker: Blocker) -> String {
    if blocker == Blocker::Environment {
        let (names, id) = (task.missing_variables.join(", "), task.id);
        return format!(
            "its environment lacks {names}; set that, and run `midwatch task retry {id}`"
        );
    }
    match task.runs.last().filter(|_| blocker == Blocker::Preflight).and_then(describe_cause) {
        Some(cause) => format!("{}: {cause}", blocker.describe()),
        None => blocker.describe().to_owned(),
    }
}

/// Returns the run's error message, the most relevant line of its output and the error's hint.
fn describe_cause(run: &TaskRun) -> Option<String> {
    let error = run.error.as_ref()?;
    let hint_suffix =
        error.hint.as_deref().map(|hint| format!(". {}", truncate_first_line(hint, 500)));
    let (message, output) =
        (truncate_first_line(&error.message, 500), format_last_output_line(run));
    Some(format!("{message}{output}{}", hint_suffix.unwrap_or_default()))
}

/// Returns `": "` and the output line that most likely names the failure, or an empty string if the
/// run has no output.
fn format_last_output_line(run: &TaskRun) -> String {
    const SEARCHED_LINE_COUNT: usize = 10;
    let lines = || run.output.iter().flat_map(|output| output.lines().rev());
    let names_failure = |line: &&str| {
        let line = line.to_lowercase();
        ["fail", "error", "not found"].iter().any(|word| line.contains(word))
    };
    let line = lines().take(SEARCHED_LINE_COUNT).find(names_failure).or_else(|| lines().next());
    line.map_or_default(|line| format!(": {}", truncate_first_line(line, 200)))
}

/// Formats `time` as a weekday and a time of day in the system time zone.
pub(crate) fn format_local_time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%a %H:%M:%S").to_string()
}

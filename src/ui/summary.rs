//! Renders session snapshots as text.

use std::time::Duration;

use anstyle::Style;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use midwatch_api::permission::{Action, PermissionRequest};
use midwatch_api::session::{
    Changes, CheckStatus, SessionSnapshot, SessionStatus, Turn, TurnResult, Usage,
};
use midwatch_api::status::{Outcome, Phase};
use midwatch_api::text::{format_count, truncate_first_line};
use midwatch_api::{HumanDuration, clock};

use super::{
    DIM, ERROR_STYLE, SUCCESS_STYLE, WARNING_STYLE, apply_style, escape_control_chars,
    escape_single_line,
};

/// The maximum number of changed files that are listed by name.
const MAX_NAMED_FILES: usize = 3;

/// Formats `duration` with a precision that decreases as it grows.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        ..10 if duration.subsec_nanos() > 0 => format!("{:.1}s", duration.as_secs_f32()),
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn format_age(since: Timestamp) -> String {
    format_duration(Duration::from_secs(
        HumanDuration::between(since, clock::now()).as_duration().as_secs(),
    ))
}

pub fn format_local_time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%a %H:%M:%S").to_string()
}

/// Returns a short status for a table cell.
pub fn format_status(snapshot: &SessionSnapshot) -> String {
    match &snapshot.turn.result {
        _ if snapshot.progress.pending_permission => "needs you".into(),
        Some(TurnResult { error: Some(error), outcome, .. }) => {
            format!("{outcome} ({})", error.code)
        }
        Some(TurnResult { check_status: CheckStatus::Passed, .. }) => "done (proven)".into(),
        Some(_) => "done (unchecked)".into(),
        None => snapshot.progress.status.to_string(),
    }
}

/// Describes what an unfinished turn is doing or waiting for.
pub fn describe_activity(snapshot: &SessionSnapshot) -> String {
    let SessionSnapshot { turn, agent, .. } = snapshot;
    match (snapshot.progress.phase, snapshot.backoff, snapshot.queued_behind) {
        _ if snapshot.progress.is_complete() => "stopped before its first turn".into(),
        _ if snapshot.get_turn_number().is_none() => "it has had no turn yet".into(),
        _ if snapshot.progress.pending_permission => "waiting for your answer".into(),
        (Some(Phase::Cancelling), ..) => "cancelling".into(),
        _ if snapshot.status == SessionStatus::TakenOver => "waiting for a takeover to end".into(),
        (_, Some(backoff), _) => format!("waiting {backoff}"),
        (.., Some(first)) => format!("queued behind turn {first}"),
        (Some(Phase::Checking), ..) => format!("checking attempt {}", turn.attempt),
        (Some(Phase::Working), ..) if turn.attempt > 1 => {
            format!("working on attempt {}", turn.attempt)
        }
        (Some(Phase::Working), ..) => "working".into(),
        _ => format!("starting {agent}"),
    }
}

/// Renders a permission request in full, including its diff.
pub fn render_request(request: &PermissionRequest) -> String {
    let action = escape_control_chars(&request.action.to_string()).replace('\n', "\n    ");
    format!(
        "{} the agent asks to {action}{}",
        apply_style(WARNING_STYLE, "?"),
        render_action_diff(&request.action)
    )
}

/// Renders the diff of `action`, with a newline before each line.
pub fn render_action_diff(action: &Action) -> String {
    let diff = escape_control_chars(action.diff.as_deref().unwrap_or_default());
    diff.lines().flat_map(|line| ["\n    ".into(), apply_style(DIM, line)]).collect()
}

pub fn render_answer_hint(request: &PermissionRequest) -> String {
    apply_style(
        DIM,
        format_args!("  The turn waits for: midwatch answer {} allow|deny", request.id),
    )
}

/// Renders a turn's outcome, changes and cost, and its error if there is one.
pub fn render_turn_result(result: &TurnResult, elapsed: Option<Duration>) -> String {
    let (style, mark) = get_outcome_symbol(result.outcome);
    let elapsed = elapsed.map_or_default(|duration| format!(" in {}", format_duration(duration)));
    let check_status = match result.check_status {
        CheckStatus::Passed => Some("the check passed".to_owned()),
        CheckStatus::Unchecked if result.outcome == Outcome::Done => Some("unchecked".to_owned()),
        _ => None,
    };
    let facts = [check_status, result.changes.as_ref().map(describe_changes)].into_iter().flatten();
    let head = apply_style(style, format_args!("{mark} {}", result.outcome)) + &elapsed;
    let mut lines = vec![
        [head]
            .into_iter()
            .chain(facts)
            .chain(format_usage(&result.usage))
            .collect::<Vec<_>>()
            .join(" · "),
    ];
    if let Some(error) = &result.error {
        lines.push(format!(
            "  {} {}",
            escape_control_chars(&error.message),
            apply_style(DIM, format_args!("[{}]", error.code))
        ));
        lines.extend(error.hint.iter().map(|hint| format!("  {}", escape_control_chars(hint))));
    }
    lines.extend(result.findings.iter().map(|finding| {
        format!(
            "  {} {}",
            apply_style(WARNING_STYLE, "finding:"),
            escape_single_line(&finding.to_string())
        )
    }));
    lines.extend(
        result.denied.iter().map(|action| format!("  denied: {}", escape_single_line(action))),
    );
    lines.join("\n")
}

pub fn get_turn_duration(turn: &Turn) -> Option<Duration> {
    Some(HumanDuration::between(turn.started_at?, turn.ended_at?).as_duration())
}

/// Renders the command that the user is most likely to need after this turn.
pub fn suggest_next_command(snapshot: &SessionSnapshot, outcome: Outcome) -> String {
    let id = snapshot.id;
    let command = match outcome {
        Outcome::Done | Outcome::Killed if snapshot.status != SessionStatus::Stopped => {
            format!("midwatch send {id} \"…\"")
        }
        _ => format!("midwatch logs {id}"),
    };
    apply_style(DIM, format_args!("  next: {command}"))
}

pub fn get_outcome_symbol(outcome: Outcome) -> (Style, char) {
    match outcome {
        Outcome::Done => (SUCCESS_STYLE, '✓'),
        Outcome::Failed | Outcome::Timeout => (ERROR_STYLE, '✗'),
        Outcome::Killed => (WARNING_STYLE, '■'),
    }
}

fn describe_changes(changes: &Changes) -> String {
    match changes.count {
        0 => "nothing changed".into(),
        1..=MAX_NAMED_FILES => format!(
            "changed {}",
            escape_single_line(&truncate_first_line(&changes.files.join(", "), 200))
        ),
        file_count => format!("changed {}", format_count(file_count, "file")),
    }
}

pub fn format_usage(usage: &Usage) -> impl Iterator<Item = String> {
    let tokens = usage.tokens.map(|tokens| match tokens.total {
        total @ ..10_000 => format!("{total} tokens"),
        total => format!("{}k tokens", total / 1000),
    });
    let cost = usage.cost.as_ref().map(|cost| {
        let digits = if cost.amount < 0.1 { 4 } else { 2 };
        format!("{:.digits$} {}", cost.amount, escape_single_line(&cost.currency))
    });
    tokens.into_iter().chain(cost)
}

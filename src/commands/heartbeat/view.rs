//! Renders policies and wakes as text.

use std::time::Duration;

use jiff::Timestamp;
use midwatch_api::heartbeat::{
    Digest, Health, Policy, PolicyChangeResult, PolicySnapshot, Revision, Severity, WakeEvent,
    WakeReason, WakeResponse, WakeResult, WakeState, WakeStatus, Window,
};
use midwatch_api::text::{format_count, truncate_first_line};
use midwatch_api::{HumanDuration, clock};

use crate::ui::{
    self, DIM, SUCCESS_STYLE, WARNING_STYLE, apply_style, escape_control_chars, escape_single_line,
    summary,
};

pub fn render_validation_result(policy: &Policy) -> String {
    escape_single_line(&format!(
        "{}: {}",
        policy.source_path.display(),
        describe_policy_status(policy)
    ))
}

fn describe_policy_status(policy: &Policy) -> String {
    let error_count = policy
        .diagnostics
        .iter()
        .filter(|diagnostic| diagnostic.severity == Severity::Error)
        .count();
    match policy {
        Policy { present: false, .. } => "there is no such file, so no wakes come".into(),
        Policy { valid: false, .. } => {
            format!("invalid, with {}", format_count(error_count, "error"))
        }
        Policy { enabled: false, .. } => "valid, but the config turns all wakes off".into(),
        Policy { active: false, .. } => "valid, and disabled".into(),
        Policy { empty: true, .. } => "valid, and empty, so it costs no turn".into(),
        _ => format!("valid, and wakes every {}", policy.preferences.min_interval),
    }
}

fn build_policy_fields(policy: &Policy) -> [(&'static str, Option<String>); 4] {
    let windows = |windows: &[Window]| join_nonempty(windows.iter().map(Window::to_string));
    [
        ("file", Some(policy.source_path.display().to_string())),
        ("policy", Some(describe_policy_status(policy))),
        ("hours", windows(&policy.preferences.active_hours)),
        ("quiet", windows(&policy.preferences.quiet_windows)),
    ]
}

pub fn render_policy(PolicySnapshot { id, policy, .. }: &PolicySnapshot) -> String {
    let fields = ui::render_fields(build_policy_fields(policy).into_iter().chain([
        ("summary", policy.summary.clone()),
        ("include", join_nonempty(policy.include.iter().cloned())),
        ("digest", policy.digest.as_ref().map(Digest::to_string)),
        ("config", Some(policy.config_digest.to_string())),
        ("snapshot", Some(id.to_string())),
    ]));
    format!("{fields}\n\n{}", escape_control_chars(&policy.guidance)).trim_end().to_owned()
}

pub fn render_status(status: &WakeStatus) -> String {
    let (policy, state) = (&status.policy, status.wake_state.as_ref());
    let session = status.session_health.as_ref().map(|health| {
        format!("{} ({}, {}, {})", health.session_id, health.state, health.status, health.health)
    });
    let unsent_state = state.filter(|state| state.last_wake_at != state.last_decision_at);
    let daily_limit = policy.config.max_wakes_per_day;
    ui::render_fields(build_policy_fields(policy).into_iter().chain([
        ("session", session),
        ("next", Some(describe_next_wake(status) + &suggest_remedy(status).unwrap_or_default())),
        ("last", state.and_then(describe_last_decision)),
        ("woken", unsent_state.and_then(|state| state.last_wake_at).map(format_past_time)),
        ("spent", Some(format!("{} of {daily_limit} wakes in 24 hours", status.wakes_today))),
    ]))
}

fn describe_next_wake(status: &WakeStatus) -> String {
    match (status.next_wake_at, status.blocked_by) {
        (Some(time), _) => {
            let wait = HumanDuration::between(clock::now(), time).as_duration().as_secs();
            format!(
                "{} (in {})",
                summary::format_local_time(time),
                summary::format_duration(Duration::from_secs(wait))
            )
        }
        (None, Some(WakeReason::QuietWindow)) => "none: its windows leave no time at all".into(),
        (None, reason) => format!("none: {}", reason.map_or_default(WakeReason::describe)),
    }
}

fn suggest_remedy(status: &WakeStatus) -> Option<String> {
    let (agent, health) = (status.policy.agent.as_ref()?, status.session_health.as_ref());
    match status.blocked_by? {
        WakeReason::HeartbeatNoEligibleSession => {
            Some(format!("; `midwatch run PROMPT --agent {agent}` opens the one that is woken"))
        }
        WakeReason::SessionUnhealthy => {
            let (session, error) = (health?.session_id, health?.error.as_ref()?);
            Some(format!(" ({error}); wakes pause until `midwatch send {session} …` succeeds"))
        }
        _ => None,
    }
}

fn describe_last_decision(state: &WakeState) -> Option<String> {
    let reason = describe_reason(state.last_reason?, state.last_detail.as_deref());
    Some(format!("{}, {}: {reason}", format_past_time(state.last_decision_at?), state.last_result?))
}

fn describe_reason(reason: WakeReason, detail: Option<&str>) -> String {
    let detail = detail.map_or_default(|detail| format!("; {detail}"));
    format!("{}{detail} [{reason}]", reason.describe())
}

fn format_past_time(time: Timestamp) -> String {
    format!("{} ({} ago)", summary::format_local_time(time), summary::format_age(time))
}

pub fn render_status_table(statuses: &[WakeStatus]) -> String {
    let row = |status: &WakeStatus| {
        let state = status.wake_state.as_ref();
        [
            status.policy.agent.clone().unwrap_or_default(),
            format_optional(state.map(|state| state.session_id)),
            status.policy.preferences.min_interval.to_string(),
            describe_next_wake(status),
            format_optional(state.and_then(|state| state.last_reason)),
            status.workspace.display().to_string(),
        ]
    };
    ui::render_table(
        ["AGENT", "SESSION", "EVERY", "NEXT", "LAST", "WORKSPACE"],
        statuses.iter().map(row),
    )
}

pub fn render_wake_result(WakeResponse { event, dry_run, .. }: &WakeResponse) -> String {
    let style = if event.result == WakeResult::Sent { SUCCESS_STYLE } else { WARNING_STYLE };
    let result = apply_style(
        style,
        format_args!("{}{}:", if *dry_run { "would be " } else { "" }, event.result),
    );
    match (event.result, event.session_id, event.turn) {
        (WakeResult::Sent, Some(session), Some(turn)) => {
            let next =
                apply_style(DIM, format_args!("  next: midwatch await {session} --print-output"));
            format!("{result} turn {turn} of {session}\n{next}")
        }
        (WakeResult::Sent, session, _) => {
            format!("{result} to {}", session.map_or("a new session".into(), String::from))
        }
        _ => format!(
            "{result} {}",
            escape_single_line(&describe_reason(event.reason, event.detail.as_deref()))
        ),
    }
}

pub fn render_event_table(events: &[WakeEvent]) -> String {
    let row = |event: &WakeEvent| {
        let reply = event.reply.map(|reply| format!("reply: {reply}"));
        [
            event.id.to_string(),
            summary::format_local_time(event.at),
            event.agent.clone(),
            format_optional(event.session_id),
            event.source.to_string(),
            event.result.to_string(),
            event.reason.to_string(),
            truncate_first_line(&format_optional(event.detail.clone().or(reply)), 70),
        ]
    };
    let heading = ["EVENT", "TIME", "AGENT", "SESSION", "SOURCE", "RESULT", "REASON", "DETAIL"];
    ui::render_table(heading, events.iter().map(row))
}

pub fn render_health_table(sessions: &[Health]) -> String {
    let row = |health: &Health| {
        [
            health.session_id.to_string(),
            health.agent.clone(),
            health.state.to_string(),
            health.health.to_string(),
            health.ineligible_reason.map_or("yes".into(), |reason| format!("no: {reason}")),
            format!("{} ago", summary::format_age(health.last_activity_at)),
        ]
    };
    ui::render_table(
        ["SESSION", "AGENT", "STATE", "HEALTH", "ELIGIBLE", "ACTIVE"],
        sessions.iter().map(row),
    )
}

pub fn render_revision_table(revisions: &[Revision]) -> String {
    let row = |revision: &Revision| {
        [
            revision.id.to_string(),
            format!("{} ago", summary::format_age(revision.at)),
            revision.operation.to_string(),
            format!("{} ({})", revision.actor.id, revision.actor.kind),
            format_optional(revision.digest.as_ref().map(Digest::abbreviate)),
        ]
    };
    ui::render_table(["REVISION", "TIME", "CHANGE", "BY", "DIGEST"], revisions.iter().map(row))
}

pub fn render_change(changed: &PolicyChangeResult) -> String {
    match changed {
        PolicyChangeResult::Applied(revision) => ui::render_fields([
            ("file", Some(revision.source_path.display().to_string())),
            ("revision", Some(format!("{} ({})", revision.id, revision.operation))),
            ("digest", revision.digest.as_ref().map(Digest::to_string)),
        ]),
        PolicyChangeResult::Proposed { item } => {
            format!(
                "nothing has changed yet; the user decides with `midwatch answer {item} allow|deny`"
            )
        }
    }
}

fn join_nonempty(items: impl Iterator<Item = String>) -> Option<String> {
    Some(items.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty())
}

fn format_optional(value: Option<impl ToString>) -> String {
    value.map_or_default(|value| value.to_string())
}

//! Renders session events as text.

use jiff::Timestamp;
use midwatch_api::HumanDuration;
use midwatch_api::event::{Check, Event, LossCause, Record};
use midwatch_api::permission::{Action, Verdict};
use midwatch_api::text::truncate_first_line;

use super::{
    BOLD, DIM, ERROR_STYLE, SUCCESS_STYLE, Screen, WARNING_STYLE, apply_style,
    escape_control_chars, escape_single_line, summary,
};

/// How many trailing lines of a failed check's output are shown.
const CHECK_TAIL_LINES: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verbosity {
    /// Only the events within one turn. The caller prints the turn's prompt, requests and result.
    Progress,
    Full,
}

pub struct Transcript {
    pub screen: Screen,
    verbosity: Verbosity,
    turn_started: Option<Timestamp>,
    /// The agent's current activity, if it is known.
    pub activity: Option<String>,
}

impl Transcript {
    pub fn new(screen: Screen, verbosity: Verbosity) -> Self {
        Self { screen, verbosity, turn_started: None, activity: None }
    }

    pub fn print_record(&mut self, record: &Record) {
        self.activity = match &record.event {
            Event::ToolStarted { action, .. } => Some(summarize_action(action)),
            Event::CheckStarted { command: Some(command) } => Some(format!("check: {command}")),
            Event::Thought { .. } => Some("thinking".into()),
            Event::PermissionDecided { .. } | Event::Usage(_) => self.activity.take(),
            _ => None,
        };
        if let Event::Text { text } = &record.event {
            self.screen.write_agent_text(text);
        } else if let Some(line) =
            render_progress_event(&record.event).or_else(|| self.render_lifecycle_event(record))
        {
            self.screen.write_line(&line);
        }
    }

    /// Renders the events that only `Verbosity::Full` shows: session and turn boundaries, and
    /// permission requests.
    fn render_lifecycle_event(&mut self, Record { at, event, .. }: &Record) -> Option<String> {
        let timestamped = |text: &str| {
            apply_style(DIM, format_args!("{} {text}", summary::format_local_time(*at)))
        };
        Some(match event {
            _ if self.verbosity == Verbosity::Progress => return None,
            Event::SessionOpened { spec, .. } => {
                let (id, agent, directory) = (spec.id, &spec.agent, spec.directory.display());
                timestamped(&escape_single_line(&format!(
                    "{id} opened with {agent} in {directory}"
                )))
            }
            Event::TurnQueued { turn, prompt, .. } => {
                let prompt = apply_style(
                    BOLD,
                    escape_control_chars(prompt.trim_end()).replace('\n', "\n  "),
                );
                format!("\n{}\n> {prompt}", timestamped(&format!("turn {turn}")))
            }
            Event::TurnStarted { .. } => {
                self.turn_started = Some(*at);
                return None;
            }
            Event::TurnEnded { result, .. } => {
                let started = self.turn_started.take();
                summary::render_turn_result(
                    result,
                    started.map(|start| HumanDuration::between(start, *at).as_duration()),
                )
            }
            Event::PermissionRequested(request) => {
                format!("{} {}", summary::render_request(request), apply_style(DIM, request.id))
            }
            Event::PermissionAnswered { id, verdict: Some(verdict) } => {
                timestamped(&format!("{id}: {verdict}"))
            }
            Event::PermissionAnswered { id, verdict: None } => timestamped(&format!("{id} lapsed")),
            Event::TakeoverStarted { .. } => timestamped("taken over"),
            Event::TakeoverEnded => timestamped("handed back"),
            Event::SessionParked => timestamped("parked"),
            Event::SessionStopped => timestamped("stopped"),
            _ => return None,
        })
    }
}

fn render_progress_event(event: &Event) -> Option<String> {
    Some(match event {
        Event::ToolEnded { action, ok: true, .. } => {
            apply_style(DIM, format_args!("  • {}", summarize_action(action)))
        }
        Event::ToolEnded { action, ok: false, .. } => {
            apply_style(DIM, format_args!("  • {} (failed)", summarize_action(action)))
        }
        Event::PermissionDecided { action, verdict: Verdict::Deny, rule } => {
            format!(
                "  {} {} ({})",
                apply_style(WARNING_STYLE, "denied"),
                summarize_action(action),
                escape_single_line(rule)
            )
        }
        Event::CheckEnded(check) => render_check_result(check),
        Event::AgentReady { reloaded: true, .. } => apply_style(DIM, "  conversation reloaded"),
        Event::ConversationLost { cause } => {
            let cause = match cause {
                LossCause::ContainerRemoved => "went with the last container",
                LossCause::ContextFull => "has filled the model's context",
            };
            let label = apply_style(WARNING_STYLE, "warning:");
            format!("{label} the conversation {cause}; the agent gets a recap")
        }
        Event::TurnBackedOff { backoff, provider_error } => {
            let cause = provider_error
                .as_deref()
                .map_or_default(|text| format!(": {}", escape_single_line(text)));
            format!("{} {backoff}{cause}", apply_style(WARNING_STYLE, "waiting"))
        }
        Event::PermissionExpired { id } => {
            format!("  {} {id}, as nobody answered", apply_style(WARNING_STYLE, "denied"))
        }
        Event::Warning { message } => {
            format!("{} {}", apply_style(WARNING_STYLE, "warning:"), escape_single_line(message))
        }
        _ => return None,
    })
}

fn summarize_action(action: &Action) -> String {
    escape_single_line(&truncate_first_line(&action.to_string(), 120))
}

fn render_check_result(check: &Check) -> String {
    let description = escape_single_line(&check.describe_result());
    if check.passed {
        return format!("{} {description}", apply_style(SUCCESS_STYLE, "✓ check:"));
    }
    let output =
        escape_control_chars(&anstream::adapter::strip_str(&check.output).to_string()).into_owned();
    let tail: Vec<_> = output.trim_end().lines().rev().take(CHECK_TAIL_LINES).collect();
    let quoted = tail.iter().rev().map(|line| {
        apply_style(DIM, format_args!("  │ {}", &line[..line.floor_char_boundary(200)]))
    });
    let head = format!("{} {description}", apply_style(ERROR_STYLE, "✗ check:"));
    [head].into_iter().chain(quoted).collect::<Vec<_>>().join("\n")
}

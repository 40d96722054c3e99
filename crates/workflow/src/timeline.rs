//! Renders a run's events as human-readable entries.

use std::io;

use jiff::Timestamp;
use midwatch_api::event::RecordHeader;
use midwatch_api::text::{format_count, truncate_first_line};
use midwatch_api::workflow::WorkflowEvent;
use midwatch_api::{Context, RawJson, Result, Seq};
use serde::Deserialize;

use crate::RunPaths;
use crate::event::{ClosedBy, Event};
use crate::log::describe_read;
use crate::protocol::{CommandResult, Envelope, QuestionResult, StepPayload};

/// The maximum number of characters of a result in an entry.
const MAX_RESULT_CHARS: usize = 100;

/// A cursor over a log's events. It verifies no hash, so a damaged log can still be inspected.
#[derive(Debug)]
pub struct Timeline {
    paths: RunPaths,
    lines: midwatch_journal::Reader,
}

impl Timeline {
    /// Opens the run's log, positioned after the event with number `after`.
    pub fn open(paths: &RunPaths, after: Seq) -> Result<Self> {
        let mut lines =
            midwatch_journal::Reader::open(&paths.log_path()).context(describe_read(paths))?;
        if after > Seq::default() {
            lines
                .skip_while(|line: &RecordHeader| line.seq <= after)
                .context(describe_read(paths))?;
        }
        Ok(Self { paths: paths.clone(), lines })
    }
}

/// After `None`, the iterator yields further entries once the log has grown.
impl Iterator for Timeline {
    type Item = Result<WorkflowEvent>;

    fn next(&mut self) -> Option<Result<WorkflowEvent>> {
        let line = self.lines.next_line().transpose()?;
        Some(line.and_then(parse_entry).context(describe_read(&self.paths)))
    }
}

pub(crate) fn parse_entry(line: &[u8]) -> io::Result<WorkflowEvent> {
    #[derive(Deserialize)]
    struct Line {
        seq: Seq,
        #[serde(rename = "type")]
        kind: String,
        at: Timestamp,
        data: RawJson,
    }
    let Line { seq, kind, at, data } = serde_json::from_slice(line)?;
    let text = serde_json::from_slice(line).map_or_else(|_| kind.clone(), describe_event);
    Ok(WorkflowEvent { seq, kind, at, data, text })
}

fn describe_event(event: Event) -> String {
    match event {
        Event::Opened { run_id, .. } => format!("opened {run_id}"),
        Event::InitializationFailed { code } => format!("could not start: {code}"),
        Event::Started(binding) => {
            format!(
                "started {} at source {}",
                binding.skill.name,
                abbreviate_digest(&binding.skill.digest)
            )
        }
        Event::Requested(Envelope { sequence, request, .. }) => {
            let description = match request.parse_payload() {
                Ok(payload @ StepPayload::Command(_)) => format!("$ {}", payload.title()),
                Ok(payload @ StepPayload::Agent(_)) => format!("agent: {}", payload.title()),
                Ok(payload @ StepPayload::Question(_)) => format!("asks: {}", payload.title()),
                Ok(payload @ StepPayload::Sleep(_)) => format!("sleeps for {}", payload.title()),
                Err(error) => error.message,
            };
            format!("#{sequence} {}  {description}", request.id)
        }
        Event::Completed { sequence, request_id, result, .. } => {
            format!("#{sequence} {request_id}  → {}", describe_result(&result))
        }
        Event::Rejected { reason, detail } => format!("rejected ({reason}): {detail}"),
        Event::Migrated { to, .. } => {
            format!("went on with the edited source {}", abbreviate_digest(&to))
        }
        Event::Diverged(divergence) => format!("stopped: {}", divergence.to_error()),
        Event::Failed { code, detail } => format!("stopped: {}", code.to_error(&detail)),
        Event::Closing { .. } => {
            "the program is done; its agents are ended before the check".into()
        }
        Event::RequirementPassed(requirement) => format!("✓ {}", requirement.claim),
        Event::RequirementFailed(requirement) => format!("✗ {}", requirement.claim),
        Event::RunCompleted { requirements: 0, .. } => "completed".into(),
        Event::RunCompleted { requirements, .. } => {
            format!("completed, with {} met", format_count(requirements, "requirement"))
        }
        Event::Blocked { by: Some(ClosedBy::Cancel), .. } => "cancelled".into(),
        Event::Blocked { reason, .. } => format!("blocked: {reason}"),
        Event::Refused { reason } => format!("refused: {reason}"),
    }
}

fn describe_result(result: &RawJson) -> String {
    if let Ok(command) = result.decode::<CommandResult>() {
        let status = command.describe_status();
        match command.output_tail().lines().next_back() {
            Some(line) => format!("{status}: {}", truncate_first_line(line, MAX_RESULT_CHARS)),
            None => status,
        }
    } else if let Ok(QuestionResult { value }) = result.decode() {
        truncate_first_line(&value, MAX_RESULT_CHARS)
    } else if result.as_str() == "null" {
        "done".into()
    } else {
        truncate_first_line(&result.to_display_text(), MAX_RESULT_CHARS)
    }
}

fn abbreviate_digest(digest: &str) -> String {
    digest.trim_start_matches("sha256:").chars().take(12).collect()
}

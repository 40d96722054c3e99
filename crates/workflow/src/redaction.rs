//! Removes secrets from what a run records.

use std::borrow::Cow;

use midwatch_api::workflow::WorkflowCompletion;
use midwatch_api::{Context, RawJson, Result};
use midwatch_redact::{Fields, get_redactor};

use crate::State;
use crate::event::{Divergence, Event};
use crate::protocol::StepPayload;

/// Returns `event`, the next event of the run in `state`, without secrets.
pub(crate) fn redact_event(event: Event, state: &State) -> Result<Event> {
    let redact_result = |result: Option<RawJson>| result.map(redact_value).transpose();
    Ok(match event {
        Event::Completed { sequence, ref result, .. } => match state.get_step(sequence) {
            // The user's answer is an instruction to the program.
            Some(step) if !matches!(step.payload, StepPayload::Question(_)) => {
                let redacted = redact_value(result.clone())?;
                let is_unchanged = redacted.as_str() == result.as_str();
                if is_unchanged {
                    event
                } else {
                    Event::completed(sequence, &step.request, redacted)
                }
            }
            _ => event,
        },
        Event::Rejected { reason, detail } => {
            Event::Rejected { reason, detail: redact_text(&detail) }
        }
        Event::Diverged(divergence) => {
            Event::Diverged(Divergence { detail: redact_text(&divergence.detail), ..divergence })
        }
        Event::Failed { code, detail } => Event::Failed { code, detail: redact_text(&detail) },
        Event::Closing { result } => Event::Closing { result: redact_result(result)? },
        Event::RunCompleted { result, requirements } => {
            Event::RunCompleted { result: redact_result(result)?, requirements }
        }
        Event::Blocked { reason, cause, by } => {
            Event::Blocked { reason: redact_text(&reason), cause, by }
        }
        Event::Refused { reason } => Event::Refused { reason: redact_text(&reason) },
        // Steps are performed from these events, and a replay must match them.
        Event::Opened { .. }
        | Event::InitializationFailed { .. }
        | Event::Started(_)
        | Event::Requested(_)
        | Event::Migrated { .. }
        | Event::RequirementPassed(_)
        | Event::RequirementFailed(_) => event,
    })
}

/// Returns `ending` as the log would record it.
pub(crate) fn redact_ending(ending: WorkflowCompletion) -> Result<WorkflowCompletion> {
    let (result, reason) = (ending.result.map(redact_value).transpose()?, ending.reason);
    Ok(WorkflowCompletion { result, reason: reason.as_deref().map(redact_text), ..ending })
}

/// Returns `value` with all its strings redacted.
pub(crate) fn redact_value(value: RawJson) -> Result<RawJson> {
    match get_redactor().redact_json(value.as_str(), Fields::All) {
        Cow::Borrowed(_) => Ok(value),
        Cow::Owned(redacted) => redacted.parse().context("redact a result"),
    }
}

fn redact_text(text: &str) -> String {
    get_redactor().redact(text).into_owned()
}

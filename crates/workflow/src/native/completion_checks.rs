//! The preconditions for a program to complete its run. These checks do no I/O.
//!
//! `unrecorded` are the steps that the program has requested and that have not begun.

use midwatch_api::workflow::StepKind;
use midwatch_api::{Code, Result};

use crate::protocol::Request;
use crate::state::HistoryEntry;
use crate::{State, Step};

/// Checks a program that exited with code 0. A program also exits with 0 if it never ran its main
/// function, or never waited for a background step.
pub(super) fn check_clean_exit<'a>(
    state: &'a State,
    unrecorded: impl Iterator<Item = &'a Request>,
) -> Result<()> {
    let open = state.open_steps().map(|step| &step.request).chain(unrecorded).next();
    let message = match open {
        Some(step) => format!("the program exited without waiting for the step `{}`", step.id),
        None if state.steps.is_empty() && state.claims.is_empty() => NO_STEP_MESSAGE.into(),
        None => return Ok(()),
    };
    Err(Code::ProgramFailed.with_message(message))
}

const NO_STEP_MESSAGE: &str = "the program exited without taking a step; in Python it needs \
                       `@midwatch.workflow`, and a script with nothing to do ends with \
                       `midwatch step done null`";

/// Checks a program that reported completion. A question may stay open only if it lost a race, for
/// example against a sleep: another step has finished since it was asked.
pub(super) fn check_reported_completion<'a>(
    state: &'a State,
    unrecorded: impl Iterator<Item = &'a Request>,
) -> Result<()> {
    let lost_no_race = |step: &&Step| {
        let mut later_entries = state
            .history
            .iter()
            .rev()
            .take_while(|entry| **entry != HistoryEntry::Began(step.sequence));
        later_entries.all(|entry| matches!(entry, HistoryEntry::Began(_)))
    };
    let mut open =
        state.open_steps().filter(lost_no_race).map(|step| &step.request).chain(unrecorded);
    open.find(|step| step.kind == StepKind::AskUser).map_or(Ok(()), |step| {
        let message = format!("the program ended without waiting for the answer to `{}`", step.id);
        Err(Code::ProgramFailed.with_message(message))
    })
}

//! The inbox items of a run.

use midwatch_api::inbox::{Choice, Item, Subject};
use midwatch_api::workflow::{
    AdvanceOptions, StepAnswer, StepResponse, WorkflowRunId, WorkflowSnapshot,
};
use midwatch_api::{Code, Result};
use midwatch_config::Hook;
use midwatch_process::is_fault_enabled;
use midwatch_runtime::inbox;
use midwatch_store::{Connection, rusqlite};
use midwatch_workflow::State;
use midwatch_workflow::protocol::StepPayload;

use crate::WorkflowService;

/// Returns the items that `snapshot` requires. An equal item in `old` is reused, so its id stays.
pub(super) fn derive_items(state: &State, snapshot: &WorkflowSnapshot, old: &[Item]) -> Vec<Item> {
    let (run, display_name) = (snapshot.id, snapshot.name.as_ref().unwrap_or(&snapshot.workflow));
    let questions = state.open_steps().filter_map(|step| match &step.payload {
        StepPayload::Question(question) if !is_fault_enabled("hide-questions") => Some((
            Subject::Question { run, step: step.sequence, options: question.option_values() },
            format!("{display_name} asks: {}", question.question),
        )),
        _ => None,
    });
    let fault = snapshot.fault.iter().map(|error| {
        let remedy = match error.code {
            Code::DigestMismatch => {
                format!(
                    "\nTo continue with the edit: midwatch workflow continue {run} --accept-new-digest"
                )
            }
            _ => error.hint.as_ref().map_or_default(|hint| format!("\n{hint}")),
        };
        (Subject::Stopped { run }, format!("{display_name} has stopped: {error}{remedy}"))
    });
    let item = |(subject, summary)| {
        let existing = old.iter().find(|item| item.subject == subject && item.summary == summary);
        existing.cloned().unwrap_or_else(|| Item::new(subject, summary, None))
    };
    questions.chain(fault).map(item).collect()
}

/// Updates the inbox from a run's `old` items to its `new` ones. Items that belong to a session are
/// left to its supervisor.
pub(super) fn sync_inbox(
    db: &Connection,
    hooks: &[Hook],
    old: &[Item],
    new: &[Item],
) -> rusqlite::Result<()> {
    let is_run_item = |item: &&Item| item.session.is_none();
    for removed in old.iter().filter(is_run_item).filter(|item| !new.contains(item)) {
        let is_question = matches!(removed.subject, Subject::Question { .. });
        inbox::close_item(
            db,
            removed.id,
            if is_question {
                "answered, or its run has ended"
            } else {
                "tried again, or its run has ended"
            },
        )?;
    }
    let mut added = new.iter().filter(is_run_item).filter(|item| !old.contains(item));
    added.try_for_each(|item| inbox::add_standalone_item(db, hooks, item))
}

impl WorkflowService {
    /// Answers the question or the stop in `subject`. Returns `false` if `answer` is a repeat.
    pub async fn answer_item(
        &self,
        run: WorkflowRunId,
        subject: &Subject,
        answer: &str,
    ) -> Result<bool> {
        let (response, options) = match *subject {
            Subject::Question { step, .. } => (
                Some(StepResponse::new(step, StepAnswer::Value(answer.to_owned()))),
                AdvanceOptions::default(),
            ),
            _ if answer.parse() == Ok(Choice::Cancel) => {
                return self.cancel_run(run).await.map(|_| true);
            }
            _ => (None, AdvanceOptions { rerun: true, ..AdvanceOptions::default() }),
        };
        self.advance_run(run, response, options, None).await.map(|is_repeat| !is_repeat)
    }
}

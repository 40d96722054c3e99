//! Yield skills. The program is restarted for each step, reads the journal of the earlier steps,
//! and prints its next request or its ending.

mod launcher;
mod output;

use midwatch_api::workflow::{StepKind, WorkflowCompletion};
use midwatch_api::{Code, Error, RawJson, Result, Sequence};
use serde::Serialize;

use self::launcher::Launcher;
use self::output::{SkillMessage, SkillOutput};
use crate::command::PreparedCommand;
use crate::event::Divergence;
use crate::manifest::SkillManifest;
use crate::protocol::{Envelope, Request, ResponseEnvelope, ResponseStatus, StepPayload};
use crate::{Run, State, Step};

/// Runs the program. Returns the ending that it requests, or `None` once it waits.
pub(crate) async fn execute(
    run: &mut Run,
    manifest: &SkillManifest,
) -> Result<Option<WorkflowCompletion>> {
    let is_dry_run = run.log.is_dry_run();
    if run.state().pending_step().is_some() && !is_dry_run {
        return Ok(None);
    }
    let mut program = Program { launcher: Launcher::new(run, manifest)?, entries: Vec::new() };
    loop {
        run.check_source()?;
        let finished_count =
            run.state().steps.iter().take_while(|step| step.result.is_some()).count();
        let sequence = Sequence(finished_count as u64).next();
        let SkillOutput { message, requirements } = program.run_until_step(run, sequence).await?;
        let actual = match message {
            SkillMessage::Request(envelope) => {
                validate_next_request(run.state(), sequence, envelope)?
            }
            SkillMessage::Diverged(divergence) => {
                return Err(program.record_detailed_divergence(run, divergence).await);
            }
            SkillMessage::Terminal(ending) => {
                if let Some(open) = run.state().get_step(sequence) {
                    return Err(run.record_divergence(Divergence::between(
                        sequence,
                        Some(&open.request),
                        None,
                    )));
                }
                requirements
                    .into_iter()
                    .try_for_each(|requirement| run.record_requirement(requirement, None))?;
                return Ok(Some(ending));
            }
        };
        match run.state().get_step(sequence).map(|open| &open.request) {
            Some(open) if *open != actual => {
                return Err(run.record_divergence(Divergence::between(
                    sequence,
                    Some(open),
                    Some(&actual),
                )));
            }
            _ if is_dry_run => return Ok(None),
            Some(_) => {}
            None => run.begin_step(actual)?,
        }
        let Some(Step { payload: StepPayload::Command(payload), .. }) =
            run.state().get_step(sequence)
        else {
            return Ok(None);
        };
        let job = PreparedCommand::new(run, &sequence.to_string(), payload)?;
        run.log.sync()?;
        let result = job.run().await?;
        run.finish_step(sequence, RawJson::from_value(&result))?;
    }
}

fn validate_next_request(state: &State, sequence: Sequence, envelope: Envelope) -> Result<Request> {
    let invalid = |message: String| Err(Code::InvalidProgramOutput.with_message(message));
    if envelope.sequence > sequence {
        invalid(format!(
            "the program asks for step {}, and {sequence} is next: {CAUGHT_SUSPENSION}",
            envelope.sequence
        ))
    } else if envelope.sequence < sequence {
        invalid(format!(
            "the program asks for step {} again, and {sequence} is next",
            envelope.sequence
        ))
    } else if envelope.run_id != state.id {
        invalid(format!("the program asks for a step of {}", envelope.run_id))
    } else if envelope.request.kind == StepKind::Sleep {
        Err(envelope.request.invalid_step_error("only a native workflow can sleep"))
    } else {
        Ok(envelope.request)
    }
}

const CAUGHT_SUSPENSION: &str =
    "it swallowed its suspension, by catching the exception that ends it at a new step";

struct Program {
    launcher: Launcher,
    /// The finished steps, serialized as journal entries.
    entries: Vec<RawJson>,
}

impl Program {
    /// Runs the program with the results of the steps before `sequence`.
    async fn run_until_step(&mut self, run: &Run, sequence: Sequence) -> Result<SkillOutput> {
        #[derive(Serialize)]
        struct Journal<'a> {
            run_id: String,
            skill: &'a crate::protocol::Skill,
            entries: &'a [RawJson],
        }
        let state = run.state();
        let before = state.steps.partition_point(|step| step.sequence < sequence);
        self.entries.truncate(before);
        let new = &state.steps[self.entries.len()..before];
        self.entries.extend(new.iter().map(|step| build_journal_entry(state, step)));
        let journal =
            Journal { run_id: state.id.to_string(), skill: &state.skill, entries: &self.entries };
        let started =
            tokio::time::timeout(run.program_timeout(), self.launcher.run_program(&journal));
        started.await.map_err(|_| run.program_timeout_error())?
    }

    /// Records a divergence with details. An SDK reports only digests, so the program is rerun with
    /// the journal up to that step to obtain its request.
    async fn record_detailed_divergence(&mut self, run: &mut Run, reported: Divergence) -> Error {
        let sequence = reported.sequence;
        let Some(recorded) = run.state().get_step(sequence).map(|step| step.request.clone()) else {
            return run.record_divergence(reported);
        };
        let detail = match self.run_until_step(run, sequence).await.map(|output| output.message) {
            Ok(SkillMessage::Request(actual)) => {
                Divergence::between(sequence, Some(&recorded), Some(&actual.request)).detail
            }
            _ => reported.detail.clone(),
        };
        run.record_divergence(Divergence { detail, ..reported })
    }
}

fn build_journal_entry(state: &State, step: &Step) -> RawJson {
    #[derive(Serialize)]
    struct JournalEntry<'a> {
        request: &'a Request,
        response: ResponseEnvelope,
    }
    let response = ResponseEnvelope {
        run_id: state.id.to_string(),
        sequence: step.sequence,
        request_id: step.request.id.clone(),
        status: ResponseStatus::Completed,
        result: step.result.clone().unwrap_or_default(),
    };
    RawJson::from_value(&JournalEntry { request: &step.request, response })
}

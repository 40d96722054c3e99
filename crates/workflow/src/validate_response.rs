//! Validates a response to a step. Every response passes through [`validate_response`].

use midwatch_api::text::truncate_first_line;
use midwatch_api::workflow::{StepAnswer, StepResponse};
use midwatch_api::{Code, Error, RawJson, Result, Sequence, limits};

use crate::protocol::{QuestionResult, StepPayload};
use crate::redaction::redact_value;
use crate::{Schema, State, Step};

#[derive(Debug)]
pub(crate) enum Validation<'a> {
    Accept(&'a Step, RawJson),
    /// An identical answer is already recorded.
    Repeat,
}

/// Builds the response for an answer that names no step, by selecting the step that the sender can
/// have meant in `state`.
pub fn bind_answer(state: &State, answer: StepAnswer) -> StepResponse {
    let repeated =
        state.last_answered().filter(|last| last.result == answer_to_result(&answer).ok());
    let step = state.pending_step().or(repeated).or(state.open_steps().next());
    // Without a step, use sequence 0, which cannot match a question that opens before the answer
    // arrives.
    let sequence = step.map_or_default(|step| step.sequence);
    StepResponse { is_sequence_inferred: true, ..StepResponse::new(sequence, answer) }
}

pub(crate) fn validate_response<'a>(
    state: &'a State,
    response: &StepResponse,
) -> Result<Validation<'a>> {
    let StepResponse { sequence, answer, run_id, request_id, is_sequence_inferred: is_bare } =
        response;
    let (step, result) = (state.get_step(*sequence), answer_to_result(answer));
    if let Some(other) = run_id.as_ref().filter(|id| **id != state.id.to_string()) {
        return Err(Code::WrongRun
            .with_message(format!("the response is for {}", truncate_first_line(other, 100))));
    }
    let matches_request_id =
        |step: &Step| request_id.as_ref().is_none_or(|id| *id == step.request.id);
    if let (Some(step), Ok(result)) = (step, &result)
        && step.is_answerable()
        && matches_request_id(step)
        && step.result.as_ref() == Some(result)
    {
        return Ok(Validation::Repeat);
    }
    let step = find_open_step(state, response)?;
    let id = &step.request.id;
    if !matches_request_id(step) {
        return Err(Code::WrongRequest.with_message(format!("step {sequence} has the id `{id}`")));
    } else if !step.is_answerable() {
        let message =
            format!("`{id}` is a {} step, which only Midwatch performs", step.request.kind);
        return Err(Code::NotAnswerable.with_message(message));
    } else if matches!((answer, &step.payload), (StepAnswer::Value(_), StepPayload::Agent(_))) {
        let error =
            Code::WrongRequest.with_message(format!("`{id}` is an agent step, not a question"));
        return Err(error.hint("Give its result with --result-json."));
    }
    let result = result?;
    if let Some(last) =
        state.last_answered().filter(|last| *is_bare && last.result.as_ref() == Some(&result))
    {
        let message =
            format!("`{}` was just given this answer, and now `{id}` is open", last.request.id);
        let hint = format!("To give it to `{id}` too, add --at {sequence}.");
        return Err(Code::RepeatedAnswer.with_message(message).hint(hint));
    }
    validate_schema(step, &result).map_err(|cause| Code::SchemaInvalid.with_message(cause))?;
    Ok(Validation::Accept(step, result))
}

fn find_open_step<'a>(state: &'a State, response: &StepResponse) -> Result<&'a Step> {
    let sequence = response.sequence;
    let ending = state.ending.as_ref().or(state.closing.as_ref());
    let has_no_target = response.is_sequence_inferred && sequence == Sequence::default();
    match (state.get_step(sequence), ending, state.open_steps().next().filter(|_| !has_no_target)) {
        (Some(step @ Step { result: Some(result), .. }), None, _) => Err(Code::DuplicateResponse
            .with_message(format!(
                "step {sequence}, `{}`, has its result already: {}",
                step.request.id,
                truncate_first_line(&result.to_display_text(), 100)
            ))),
        (_, Some(ending), _) => {
            Err(Code::RunClosed.with_message(format!("the run is {}", ending.status)))
        }
        (Some(step), None, _) => Ok(step),
        (None, None, None) => Err(Code::NoPendingOperation
            .with_message("no step waits for an answer")
            .hint("`midwatch workflow continue` takes the run to its next step.")),
        (None, None, Some(open)) => Err(Code::StaleResponse.with_message(format!(
            "the response is for step {sequence}, and step {} is open",
            open.sequence
        ))),
    }
}

fn answer_to_result(answer: &StepAnswer) -> Result<RawJson, Error> {
    match answer {
        StepAnswer::Value(value) => {
            Ok(RawJson::from_value(&QuestionResult { value: value.clone() }))
        }
        // A repeated response must equal the recorded one.
        StepAnswer::Result(result) => redact_value(result.clone()),
        StepAnswer::Failed(report) => Err(Code::ResponseFailed.with_message(format!(
            "a failure is no answer, so the step stays open: {}",
            truncate_first_line(&report.to_display_text(), 500)
        ))),
    }
}

fn validate_schema(step: &Step, result: &RawJson) -> Result<(), String> {
    limits::check_value("the result", result).map_err(|error| error.message)?;
    let schema = step.request.output_schema.as_ref().map(Schema::compile).transpose()?;
    schema.map_or(Ok(()), |schema| schema.validate(result))
}

//! A locked run, and the logic that native workflows and skills share.

mod claims;
mod closing;

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use midwatch_api::workflow::{AdvanceOptions, StepResponse, WorkflowCompletion};
use midwatch_api::{Code, Context, Error, HumanDuration, RawJson, Result, Sequence, clock};
use midwatch_sandbox::Sandbox;
use serde::{Deserialize, Serialize};

pub(crate) use self::claims::Claim;
use crate::command::PreparedCommand;
use crate::event::{Divergence, Event, FailureCode, format_rejection_reason};
use crate::log::RunLogWriter;
use crate::manifest::Manifest;
use crate::protocol::{AgentPayload, CommandPayload, CommandResult, Request, StepPayload};
use crate::redaction::redact_ending;
use crate::snapshot::interrupted_step_error;
use crate::source::{self, SourceHasher};
use crate::validate_response::{self, Validation};
use crate::{RunPaths, State, Workflow, native, skill};

const DEFAULT_PROGRAM_TIMEOUT: HumanDuration = HumanDuration::from_minutes(5);
const CHECK_TIMEOUT_SECONDS: f64 = 3600.0;

/// The options that apply while a [`Run`] is locked.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub struct DriverOptions {
    /// The user's overrides for this call.
    #[serde(rename = "licence")]
    pub overrides: AdvanceOptions,
    /// Whether sleeps end immediately, as in a test.
    pub skip_sleeps: bool,
    /// Whether the step's check has already passed in the session that gave the response.
    pub is_checked: bool,
    /// Whether the agent of a finished step may still be running, for example because a user
    /// answered the step instead.
    #[serde(rename = "has_stragglers")]
    pub has_cancelled_turns: bool,
    /// Whether the daemon has ended the agents of a run that is closing.
    pub are_agents_ended: bool,
}

/// Holds a run's lock until it is dropped. Its methods block, so do not call them on an async
/// runtime.
///
/// Everything that a method recorded is durable when it returns, even on an error.
#[derive(Debug)]
pub struct Run {
    pub(crate) paths: RunPaths,
    pub(crate) workflow: Workflow,
    pub(crate) log: RunLogWriter,
    pub(crate) options: DriverOptions,
    /// The sandbox in which the run's commands execute.
    pub(crate) sandbox: Sandbox,
    source_hasher: SourceHasher,
    /// The number of times that the program has made each claim in its current execution.
    claim_counts: HashMap<Claim, usize>,
}

impl Run {
    /// Waits for the run's lock, and loads the log and the workflow's manifest.
    pub fn lock(paths: &RunPaths, options: DriverOptions) -> Result<Self> {
        Self::from_log(paths, RunLogWriter::lock(paths)?, options)
    }

    /// Like [`lock`](Self::lock), but returns `None` if another process holds the lock.
    pub(crate) fn try_lock(paths: &RunPaths, options: DriverOptions) -> Result<Option<Self>> {
        RunLogWriter::try_lock(paths)?.map(|log| Self::from_log(paths, log, options)).transpose()
    }

    fn from_log(paths: &RunPaths, log: RunLogWriter, options: DriverOptions) -> Result<Self> {
        let workflow = Workflow::load(&paths.workflow.source)?;
        if workflow.is_native() != log.state().is_native() {
            let message = format!("{} was started by another kind of workflow", paths.id);
            return Err(Code::InvalidWorkflow.with_message(message));
        }
        let (sandbox, source, claim_counts) =
            (Sandbox::default(), SourceHasher::default(), HashMap::new());
        Ok(Self {
            paths: paths.clone(),
            workflow,
            log,
            options,
            sandbox,
            source_hasher: source,
            claim_counts,
        })
    }

    /// Returns the state after all recorded events.
    pub fn state(&self) -> &State {
        self.log.state()
    }

    /// Checks that the run is bound to the current source, and records `response`, if there is one.
    /// Returns whether it was already recorded. A rejection is logged and changes no step.
    pub fn accept_response(&mut self, response: Option<&StepResponse>) -> Result<bool> {
        let accepted = self.bind_source().and_then(|()| {
            response.map_or(Ok(false), |response| {
                block_on(self.record_response(response, self.options.is_checked))
            })
        });
        self.finalize_response(accepted)
    }

    /// Like [`accept_response`](Self::accept_response), for a response that another process submits
    /// while the program runs.
    pub(crate) async fn accept_concurrent_response(
        &mut self,
        response: &StepResponse,
        is_checked: bool,
    ) -> Result<bool> {
        let accepted = async {
            self.check_source()?;
            self.record_response(response, is_checked).await
        }
        .await;
        self.finalize_response(accepted)
    }

    fn finalize_response(&mut self, accepted: Result<bool>) -> Result<bool> {
        let accepted = accepted.map_err(|error| self.record_rejection(error));
        self.log.sync().and(accepted)
    }

    /// Runs the program and its commands until the run ends or waits for an answer or a sleep.
    pub fn advance(&mut self) -> Result<()> {
        if self.state().ending.is_some() {
            return Ok(());
        }
        let advanced =
            self.check_source().and_then(|()| self.recover_interrupted_commands()).and_then(|()| {
                block_on(async {
                    if let Some(ending) = self.state().closing.clone() {
                        return if self.options.are_agents_ended {
                            self.close(ending).await
                        } else {
                            Ok(())
                        };
                    }
                    match self.execute().await? {
                        Some(ending) if self.must_end_agents(&ending) => {
                            self.log.record(Event::Closing { result: ending.result })
                        }
                        Some(ending) => self.close(ending).await,
                        None => Ok(()),
                    }
                })
            });
        let advanced = advanced.map_err(|error| self.record_stop_reason(error));
        self.log.sync().and(advanced)
    }

    /// Runs the current program against the entire log, without performing or recording any step.
    pub fn replay(&mut self) -> Result<()> {
        self.log.enable_dry_run();
        let outcome = block_on(self.execute())?.map(redact_ending).transpose()?;
        let state = self.state();
        match state.ending.as_ref().filter(|_| !state.is_ending_overridden) {
            Some(recorded)
                if outcome.as_ref().is_none_or(|ending| !is_same_ending(ending, recorded)) =>
            {
                let actual = outcome.map_or("another step".into(), |ending| {
                    RawJson::from_value(&ending).to_display_text()
                });
                Err(Code::Diverged.with_message(format!(
                    "the end differs from the record\n  the log has:     {}\n  the program has: {actual}",
                    RawJson::from_value(recorded).to_display_text()
                )))
            }
            _ => Ok(()),
        }
    }

    /// Runs the program. Returns the ending that it requests, or `None` once it waits.
    async fn execute(&mut self) -> Result<Option<WorkflowCompletion>> {
        self.claim_counts.clear();
        match self.workflow.manifest.clone() {
            Manifest::Native(manifest) => native::execute(self, &manifest).await,
            Manifest::Skill(manifest) => skill::execute(self, &manifest).await,
        }
    }

    fn bind_source(&mut self) -> Result<()> {
        let state = self.log.state();
        if state.ending.is_some() {
            return Ok(());
        } else if !self.options.overrides.accept_new_digest {
            return self.check_source();
        }
        let sources = source::list_source_files(&self.workflow, &self.paths.workflow.runs)?;
        let to =
            self.source_hasher.digest(&self.workflow, &state.digest_profile, &sources)?.to_owned();
        match state.skill.digest.clone() {
            from if from == to => Ok(()),
            from => self.log.record(Event::Migrated { from, to, sources }),
        }
    }

    pub(crate) fn check_source(&mut self) -> Result<()> {
        let state = self.log.state();
        let digest = self.source_hasher.digest(
            &self.workflow,
            &state.digest_profile,
            &state.settings.sources,
        )?;
        if digest == state.skill.digest || self.log.is_dry_run() {
            return Ok(());
        }
        let directory = self.workflow.directory.display();
        Err(Code::DigestMismatch
            .with_message(format!("the source in {directory} has changed during the run")))
    }

    async fn record_response(&mut self, response: &StepResponse, is_checked: bool) -> Result<bool> {
        let Validation::Accept(step, result) =
            validate_response::validate_response(self.log.state(), response)?
        else {
            return Ok(true);
        };
        if let StepPayload::Agent(AgentPayload { check: Some(check), .. }) = &step.payload
            && !is_checked
        {
            let check_result = self.run_check(check).await?;
            if check_result.exit_code != 0 {
                let hint = "Fix the cause, and respond again.";
                return Err(Code::CheckFailed
                    .with_message(describe_check_failure(check, &check_result))
                    .hint(hint));
            }
        }
        self.options.has_cancelled_turns |=
            !is_checked && matches!(step.payload, StepPayload::Agent(_));
        self.log.record(Event::completed(step.sequence, &step.request, result)).map(|()| false)
    }

    /// Handles the command steps that a killed driver left open. Fails unless all may be rerun.
    fn recover_interrupted_commands(&mut self) -> Result<()> {
        let commands = self.state().open_steps().filter_map(|step| match &step.payload {
            StepPayload::Command(payload) => {
                Some((payload.retry_safe || self.options.overrides.rerun, step))
            }
            _ => None,
        });
        let first = commands.min_by_key(|&(may_rerun, _)| may_rerun);
        let Some((may_rerun, step)) = first else { return Ok(()) };
        self.paths.remove_scratch_directories();
        let error = interrupted_step_error(step);
        if may_rerun { self.record_fault(&error) } else { Err(error) }
    }

    async fn run_check(&self, command: &str) -> Result<CommandResult> {
        let timeout_seconds = Some(CHECK_TIMEOUT_SECONDS);
        let payload = CommandPayload { command: command.into(), timeout_seconds, retry_safe: true };
        PreparedCommand::new(self, "check", &payload)?.run().await
    }

    /// Logs `error` as a rejected response. I/O and invalid-workflow errors are returned unlogged.
    fn record_rejection(&mut self, error: Error) -> Error {
        if matches!(error.code, Code::Io | Code::Unusable | Code::InvalidWorkflow) {
            return error;
        }
        let logged = self.log.record(Event::rejected(&error, self.workflow.is_native()));
        let message = format!("rejected ({}): {error}", format_rejection_reason(error.code));
        logged.err().unwrap_or(Error { message, ..error })
    }

    /// Logs the error that stopped the program. The run stays open.
    fn record_stop_reason(&mut self, error: Error) -> Error {
        match error.code {
            Code::DigestMismatch => self.record_rejection(error),
            Code::Diverged => error,
            _ => self.record_fault(&error).err().unwrap_or(error),
        }
    }

    fn record_fault(&mut self, error: &Error) -> Result<()> {
        if self.state().fault.as_ref() == Some(error) {
            return Ok(());
        }
        self.log.record(Event::Failed {
            code: FailureCode::from_code(error.code),
            detail: error.message.clone(),
        })
    }

    pub(crate) fn record_divergence(&mut self, divergence: Divergence) -> Error {
        let error = divergence.to_error();
        self.log.record(Event::Diverged(divergence)).err().unwrap_or(error)
    }

    /// Records the intent to perform a new step. Sync the log before performing it.
    pub(crate) fn begin_step(&mut self, request: Request) -> Result<()> {
        request.validate()?;
        let envelope = self.state().build_envelope(self.state().next_sequence(), request);
        self.log.record(Event::Requested(envelope))
    }

    /// Restarts each sleep whose start time is in the future because the clock was set back. It
    /// would otherwise be extended by the size of the clock jump.
    pub(crate) fn restart_future_dated_sleeps(&mut self) -> Result<()> {
        let (state, now) = (self.state(), clock::now());
        let future_sleeps =
            state.open_steps().filter(|step| step.due_at().is_some() && step.requested_at > now);
        let envelopes: Vec<_> = future_sleeps
            .map(|step| state.build_envelope(step.sequence, step.request.clone()))
            .collect();
        envelopes.into_iter().try_for_each(|envelope| self.log.record(Event::Requested(envelope)))
    }

    /// Ends the sleeps that are due by `time`, and returns whether there were any.
    pub(crate) fn end_sleeps(&mut self, time: Timestamp) -> Result<bool> {
        let due_sleeps = self.state().list_due_sleeps(time);
        due_sleeps.iter().try_for_each(|&sleep| self.finish_step(sleep, RawJson::default()))?;
        Ok(!due_sleeps.is_empty())
    }

    /// Records a step's result. It is synced along with the next intent.
    pub(crate) fn finish_step(&mut self, sequence: Sequence, result: RawJson) -> Result<()> {
        let step = self
            .state()
            .get_step(sequence)
            .ok_or("the step never began")
            .context("finish a step")?;
        self.log.record(Event::completed(sequence, &step.request, result))
    }

    pub(crate) fn program_timeout(&self) -> Duration {
        let manifest_timeout = match &self.workflow.manifest {
            Manifest::Native(manifest) => manifest.program_timeout,
            Manifest::Skill(_) => None,
        };
        self.options
            .overrides
            .program_timeout
            .or(manifest_timeout)
            .unwrap_or(DEFAULT_PROGRAM_TIMEOUT)
            .as_duration()
    }

    pub(crate) fn program_timeout_error(&self) -> Error {
        let limit = HumanDuration::from(self.program_timeout());
        Code::ProgramTimeout.with_message(format!("the program asked for no step within {limit}"))
    }
}

fn is_same_ending(left: &WorkflowCompletion, right: &WorkflowCompletion) -> bool {
    let reason = |ending: &WorkflowCompletion| ending.reason.clone().unwrap_or_default();
    (left.status, &left.result, reason(left)) == (right.status, &right.result, reason(right))
}

fn describe_check_failure(check: &str, result: &CommandResult) -> String {
    format!("the check `{check}` failed ({})\n{}", result.describe_status(), result.output_tail())
        .trim_end()
        .into()
}

fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.context("start a runtime")?.block_on(future)
}

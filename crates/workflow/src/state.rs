//! The state of a run, as a fold over the events of its log.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use midwatch_api::workflow::{CompletionStatus, WorkflowCompletion, WorkflowRunId};
use midwatch_api::{Error, RawJson, Seq, Sequence};

use crate::event::{BlockCause, ClosedBy, Event, RunBinding, RunSettings};
use crate::protocol::{Envelope, PROTOCOL, Request, Requirement, Skill, StepPayload};

/// The state of a run after the events up to `seq`.
#[derive(Debug, Clone)]
pub struct State {
    /// The run's id.
    pub id: WorkflowRunId,
    /// The source that the run is currently bound to.
    pub skill: Skill,
    /// The time of the `run.started` event.
    pub started_at: Timestamp,
    /// The number of the last applied event.
    pub seq: Seq,
    /// How the run ended, or `None` while it is open.
    pub ending: Option<WorkflowCompletion>,
    pub(crate) ended_at: Option<Timestamp>,
    /// The program's ending, while the run's check waits for its agents to end.
    pub closing: Option<WorkflowCompletion>,
    /// Whether the recorded ending overrides the program's, as after a cancel or a failed check.
    pub(crate) is_ending_overridden: bool,
    pub(crate) digest_profile: String,
    pub(crate) settings: RunSettings,
    /// The error that stopped the program, if neither its steps nor its source have changed since.
    pub(crate) fault: Option<Error>,
    /// The order in which steps began and finished, which a replay must follow.
    pub(crate) history: Vec<HistoryEntry>,
    /// The recorded occurrences of each claim, keyed by its text.
    pub(crate) claims: HashMap<String, Vec<Requirement>>,
    pub(crate) steps: Vec<Step>,
    open: BTreeSet<Sequence>,
    last_answered: Option<Sequence>,
}

/// A step that has begun.
#[derive(Debug, Clone)]
pub struct Step {
    /// The step's position in the run, starting at 1.
    pub sequence: Sequence,
    /// The request as it was recorded.
    pub request: Request,
    /// The parsed payload of `request`.
    pub payload: StepPayload,
    /// When the request was last recorded.
    pub requested_at: Timestamp,
    /// The step's result, or `None` if it has not finished.
    pub result: Option<RawJson>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum HistoryEntry {
    Began(Sequence),
    Finished(Sequence),
}

impl Step {
    /// Whether an agent or a user supplies the step's result, rather than the engine.
    pub fn is_answerable(&self) -> bool {
        matches!(self.payload, StepPayload::Agent(_) | StepPayload::Question(_))
    }

    /// Returns the time at which a sleep ends, or `None` for any other step.
    pub fn due_at(&self) -> Option<Timestamp> {
        match self.payload {
            StepPayload::Sleep(sleep) => Some(sleep.duration.add_to(self.requested_at)),
            _ => None,
        }
    }
}

impl State {
    pub(crate) fn new(seq: Seq, at: Timestamp, binding: RunBinding) -> Self {
        Self {
            id: binding.run_id,
            skill: binding.skill,
            started_at: at,
            seq,
            ending: None,
            ended_at: None,
            closing: None,
            is_ending_overridden: false,
            digest_profile: binding.source_digest_profile,
            settings: binding.settings,
            fault: None,
            history: Vec::new(),
            claims: HashMap::new(),
            steps: Vec::new(),
            open: BTreeSet::new(),
            last_answered: None,
        }
    }

    /// Applies the next event. The error describes why the event is invalid in this state.
    pub(crate) fn apply(&mut self, at: Timestamp, event: Event) -> Result<(), String> {
        self.seq = self.seq.next();
        match event {
            Event::Rejected { .. } => {}
            Event::Migrated { to, sources, .. } => {
                (self.skill.digest, self.settings.sources, self.fault) = (to, sources, None);
            }
            _ if self.ending.is_some() => return Err("the event follows the end of the run".into()),
            Event::Opened { .. } | Event::InitializationFailed { .. } | Event::Started(_) => {
                return Err("the run has started already".into());
            }
            Event::Requested(envelope) => self.begin_step(at, envelope)?,
            Event::Completed { sequence, result, .. } => self.finish_step(sequence, result)?,
            Event::Diverged(divergence) => self.fault = Some(divergence.to_error()),
            Event::Failed { code, detail } => self.fault = Some(code.to_error(&detail)),
            Event::RequirementPassed(requirement) | Event::RequirementFailed(requirement) => {
                self.claims.entry(requirement.claim.clone()).or_default().push(requirement);
            }
            Event::Closing { result } => {
                self.closing = Some(WorkflowCompletion {
                    status: CompletionStatus::Completed,
                    result,
                    reason: None,
                });
                self.open.clear();
            }
            Event::RunCompleted { result, .. } => {
                self.end_run(
                    at,
                    WorkflowCompletion {
                        status: CompletionStatus::Completed,
                        result,
                        reason: None,
                    },
                );
            }
            Event::Blocked { reason, cause, by } => {
                self.is_ending_overridden = by.is_some() || cause == BlockCause::CompletionUnproven;
                let status = match (by, cause) {
                    (Some(ClosedBy::Cancel), _) => CompletionStatus::Cancelled,
                    (_, BlockCause::RequirementFailed) => CompletionStatus::RequirementFailed,
                    (_, BlockCause::Blocked | BlockCause::CompletionUnproven) => {
                        CompletionStatus::Blocked
                    }
                };
                self.end_run(at, status.with_reason(reason));
            }
            Event::Refused { reason } => {
                self.end_run(at, CompletionStatus::Refused.with_reason(reason));
            }
        }
        Ok(())
    }

    fn begin_step(&mut self, at: Timestamp, envelope: Envelope) -> Result<(), String> {
        let Envelope { run_id, sequence, request, .. } = envelope;
        let payload = request.parse_payload().map_err(|error| error.message)?;
        let step = Step { sequence, request, payload, requested_at: at, result: None };
        if run_id != self.id {
            return Err(format!("the step belongs to {run_id}"));
        } else if sequence == self.next_sequence() {
            self.steps.push(step);
            self.open.insert(sequence);
            self.history.push(HistoryEntry::Began(sequence));
        } else {
            // Yield repeats the request of a step that it left open.
            *self.get_open_step_mut(sequence)? = step;
        }
        self.fault = None;
        Ok(())
    }

    fn finish_step(&mut self, sequence: Sequence, result: RawJson) -> Result<(), String> {
        let step = self.get_open_step_mut(sequence)?;
        step.result = Some(result);
        if step.is_answerable() {
            self.last_answered = Some(sequence);
        }
        self.open.remove(&sequence);
        self.history.push(HistoryEntry::Finished(sequence));
        self.fault = None;
        Ok(())
    }

    fn end_run(&mut self, at: Timestamp, ending: WorkflowCompletion) {
        (self.ending, self.ended_at, self.fault) = (Some(ending), Some(at), None);
        self.closing = None;
        self.open.clear();
    }

    fn get_open_step_mut(&mut self, sequence: Sequence) -> Result<&mut Step, String> {
        let step = sequence_to_index(sequence).and_then(|index| self.steps.get_mut(index));
        step.filter(|step| step.result.is_none())
            .ok_or_else(|| format!("step {sequence} is not open"))
    }

    /// Returns the step at `sequence`, if it has begun.
    pub fn get_step(&self, sequence: Sequence) -> Option<&Step> {
        self.steps.get(sequence_to_index(sequence)?)
    }

    /// The steps that have begun and not finished, oldest first.
    pub fn open_steps(&self) -> impl Iterator<Item = &Step> {
        self.open.iter().filter_map(|&sequence| self.get_step(sequence))
    }

    /// Whether the step at `sequence` has begun and still awaits its result.
    pub fn is_open(&self, sequence: Sequence) -> bool {
        self.open.contains(&sequence)
    }

    /// Returns the oldest open step that an agent or a user has to answer.
    pub fn pending_step(&self) -> Option<&Step> {
        self.open_steps().find(|step| step.is_answerable())
    }

    /// Returns the earliest time at which an open sleep ends.
    pub fn next_due_at(&self) -> Option<Timestamp> {
        self.open_steps().filter_map(Step::due_at).min()
    }

    /// Returns the open sleeps that are due at `now`, earliest first.
    pub(crate) fn list_due_sleeps(&self, now: Timestamp) -> Vec<Sequence> {
        let sleeps = self.open_steps().filter_map(|step| Some((step.due_at()?, step.sequence)));
        let due_sleeps: BTreeSet<_> = sleeps.filter(|&(due, _)| due <= now).collect();
        due_sleeps.into_iter().map(|(_, sequence)| sequence).collect()
    }

    /// Returns the JSON input that the run was started with.
    pub fn input(&self) -> Option<&RawJson> {
        self.settings.input.as_ref()
    }

    /// Whether the daemon performs the run's steps.
    pub fn is_unattended(&self) -> bool {
        self.settings.unattended
    }

    /// Whether the run is of a native workflow rather than a Yield skill.
    pub fn is_native(&self) -> bool {
        self.digest_profile == crate::source::NATIVE_PROFILE
    }

    /// Wraps `request` in an envelope for this run and its current source.
    pub fn build_envelope(&self, sequence: Sequence, request: Request) -> Envelope {
        let (run_id, skill) = (self.id, self.skill.clone());
        Envelope { protocol: PROTOCOL.into(), run_id, skill, sequence, request }
    }

    pub(crate) fn last_answered(&self) -> Option<&Step> {
        self.get_step(self.last_answered?)
    }

    pub(crate) fn next_sequence(&self) -> Sequence {
        Sequence(self.steps.len() as u64).next()
    }
}

fn sequence_to_index(sequence: Sequence) -> Option<usize> {
    usize::try_from(sequence.0).ok()?.checked_sub(1)
}

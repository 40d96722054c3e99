//! Converts a run's state to its API snapshot.

use std::path::Path;

use midwatch_api::session::RunKind;
use midwatch_api::status::{Outcome, Phase, Progress, RawStatus};
use midwatch_api::workflow::{OpenStep, WorkflowSnapshot};
use midwatch_api::{Code, Error};

use crate::protocol::StepPayload;
use crate::{RunPaths, State, Step};

impl State {
    /// Returns the working directory of the run's commands and agents.
    pub fn working_directory<'a>(&'a self, paths: &'a RunPaths) -> &'a Path {
        self.settings.working_directory.as_deref().unwrap_or(&paths.workflow.source)
    }

    /// Returns why an open run without a driver has stopped, or `None` if it only waits for a step.
    pub fn stop_reason(&self) -> Option<Error> {
        let command =
            self.open_steps().find(|step| matches!(step.payload, StepPayload::Command(_)));
        let is_between_steps = self.ending.is_none() && self.open_steps().next().is_none();
        let between = || Code::DriverLost.with_message("the run was interrupted between two steps");
        self.fault
            .clone()
            .or(command.map(interrupted_step_error))
            .or(is_between_steps.then(between))
    }

    /// Builds the run's snapshot. `fault` is the error that blocks the run, and `is_locked` is
    /// whether a driver is running.
    pub fn snapshot(
        &self,
        paths: &RunPaths,
        is_locked: bool,
        fault: Option<Error>,
    ) -> WorkflowSnapshot {
        let has_open_step = |predicate: fn(&StepPayload) -> bool| {
            self.open_steps().any(|step| predicate(&step.payload))
        };
        let has_agent_step = has_open_step(|payload| matches!(payload, StepPayload::Agent(_)));
        let needs_answer = has_open_step(|payload| matches!(payload, StepPayload::Question(_)))
            || (has_agent_step && !self.is_unattended());
        let (raw, phase) = match &self.ending {
            // The driver is still killing the run's remaining processes.
            Some(_) if is_locked => (RawStatus::Running, None),
            Some(ending) => (RawStatus::Idle, Some(Phase::Ended(ending.status.to_outcome()))),
            None if is_locked || (has_agent_step && self.is_unattended() && fault.is_none()) => {
                (RawStatus::Running, Some(Phase::Working))
            }
            None => (RawStatus::Waiting, None),
        };
        let describe = |step: &Step| OpenStep {
            sequence: step.sequence,
            id: step.request.id.clone(),
            kind: step.request.kind,
            title: step.payload.title(),
            due: step.due_at(),
            session: None,
        };
        WorkflowSnapshot {
            id: self.id,
            kind: RunKind::Workflow,
            progress: Progress::from_raw_status(raw, phase, needs_answer || fault.is_some()),
            name: None,
            workflow: self.skill.name.clone(),
            source: paths.workflow.source.clone(),
            runs_directory: paths.workflow.runs.clone(),
            directory: self.working_directory(paths).to_owned(),
            started_at: self.started_at,
            ended_at: self.ended_at,
            finished_step_count: self.history.len() - self.steps.len(),
            open_steps: self.open_steps().map(describe).collect(),
            fault,
            requests: Vec::new(),
            completion: self.ending.clone(),
            is_verified: self.settings.verify.is_some()
                && phase == Some(Phase::Ended(Outcome::Done)),
            seq: self.seq,
            revision: 0,
        }
    }
}

pub(crate) fn interrupted_step_error(step: &Step) -> Error {
    let (id, command) = (&step.request.id, step.payload.title());
    Code::Interrupted.with_message(format!(
        "the step `{id}` was interrupted, and may have done part of its work: {command}"
    ))
}

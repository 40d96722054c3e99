//! Closes a run with the ending that its program requests, subject to its claims and its check.

use midwatch_api::workflow::{CompletionStatus, WorkflowCompletion};
use midwatch_api::{RawJson, Result};
use midwatch_process::crash_point;

use super::{Run, describe_check_failure};
use crate::event::{BlockCause, ClosedBy, Event};
use crate::protocol::{Requirement, StepPayload, digest};

impl Run {
    /// Whether agents must be ended first: the run's check must not run while an agent, such as one
    /// that lost a race, may still edit files.
    pub(super) fn must_end_agents(&self, ending: &WorkflowCompletion) -> bool {
        let state = self.state();
        let is_checked =
            ending.status == CompletionStatus::Completed && state.settings.verify.is_some();
        let has_agents =
            state.open_steps().any(|step| matches!(step.payload, StepPayload::Agent(_)));
        is_checked
            && (has_agents || self.options.has_cancelled_turns)
            && state.is_unattended()
            && state.is_native()
    }

    pub(super) async fn close(&mut self, ending: WorkflowCompletion) -> Result<()> {
        let WorkflowCompletion { status, result, reason } = ending;
        let reason = reason.unwrap_or_default();
        let blocked = |reason, cause| Event::Blocked { reason, cause, by: None };
        let failed_claim = self
            .state()
            .claims
            .iter()
            .find(|(_, results)| results.iter().any(|result| !result.passed));
        let event = match (status, failed_claim) {
            (CompletionStatus::Completed, Some((claim, _))) => {
                let reason = format!("the program completed, but this requirement failed: {claim}");
                blocked(reason, BlockCause::CompletionUnproven)
            }
            (CompletionStatus::Completed, None) => self.verify_completion(result).await?,
            (CompletionStatus::RequirementFailed, _) => {
                blocked(reason, BlockCause::RequirementFailed)
            }
            (CompletionStatus::Blocked | CompletionStatus::Cancelled, _) => {
                blocked(reason, BlockCause::Blocked)
            }
            (CompletionStatus::Refused, _) => Event::Refused { reason },
        };
        // Kill orphans now, because no later driver starts for a run that has ended.
        self.paths.kill_orphans()?;
        self.log.record(event)
    }

    /// Runs the run's check, if it has one. Returns the completion event, or `Blocked` if the check
    /// fails.
    async fn verify_completion(&mut self, result: Option<RawJson>) -> Result<Event> {
        if let Some(command) = self.state().settings.verify.clone() {
            self.log.sync()?;
            let check_result = self.run_check(&command).await?;
            crash_point("workflow.checked");
            let (claim, passed) = (format!("`{command}` passes"), check_result.exit_code == 0);
            let evidence_digest = Some(digest(RawJson::from_value(&check_result).as_str()));
            self.record_requirement(Requirement { claim, passed, evidence_digest }, None)?;
            if !passed {
                let (reason, cause) = (
                    describe_check_failure(&command, &check_result),
                    BlockCause::RequirementFailed,
                );
                return Ok(Event::Blocked { reason, cause, by: Some(ClosedBy::Check) });
            }
        }
        let requirements = self.state().claims.values().map(Vec::len).sum();
        Ok(Event::RunCompleted { result, requirements })
    }
}

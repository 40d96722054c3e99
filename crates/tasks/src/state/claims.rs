//! Claims, leases and budget reservations of a task's open run.

use jiff::{SignedDuration, Timestamp};
use midwatch_api::session::ProviderBackoff;
use midwatch_api::task::{Claimant, RunStatus, TaskEvent, TaskRun, TaskRunId, TaskStatus};
use midwatch_api::workflow::WorkflowRunId;
use midwatch_api::{Code, HumanDuration, IdempotencyKey, Result, SessionId};

use super::TaskState;
use crate::run::{AttemptLimits, Executor, RunState, Stage};
use crate::{Credential, Lease};

impl TaskState {
    /// Returns whether the task has a queued run that can be claimed now.
    pub fn is_claimable(&self) -> bool {
        let is_due = |run: &TaskRun| run.not_before.is_none();
        self.task.status == TaskStatus::Ready
            && self.run_state.is_none()
            && self.task.get_open_run().is_some_and(is_due)
    }

    /// Returns the credential of the open run's lease owner, or `None` if the run is not claimed.
    pub fn get_lease_owner(&self) -> Option<Credential> {
        self.claims.get_owner(self.task.get_open_run()?)
    }

    /// Claims the run for an external executor. [`Claimant::Token`] requires a `lease`.
    pub fn claim_run(&mut self, claimant: Claimant, lease: Option<Lease>) -> Result<TaskRunId> {
        self.claim_open_run(claimant, lease, AttemptLimits::default())
    }

    /// Claims the run for the daemon, and reserves the attempts in `limits` if `claimant` is an
    /// agent.
    pub fn claim_with_limits(&mut self, claimant: Claimant, limits: AttemptLimits) -> Result<()> {
        let limits = if claimant == Claimant::Workflow { AttemptLimits::default() } else { limits };
        self.claim_open_run(claimant, None, limits).map(drop)
    }

    fn claim_open_run(
        &mut self,
        claimant: Claimant,
        lease: Option<Lease>,
        limits: AttemptLimits,
    ) -> Result<TaskRunId> {
        let Some(run) = self.task.get_open_run().filter(|_| self.is_claimable()).map(|run| run.id)
        else {
            return Err(
                Code::WrongStatus.with_message(format!("{} has no run to claim", self.task.id))
            );
        };
        self.claims.lease = lease;
        // Only an agent's turn reports the files that it changed, so assume that other executors
        // change files.
        self.may_have_changed_files |= !matches!(claimant, Claimant::Agent(_));
        self.delivered_count = self.task.instructions.len();
        self.schedule_rebase();
        let stage = self.get_run_rules().get_first_stage(Executor::from_claimant(&claimant));
        self.begin_claim(claimant, limits, stage);
        self.recompute_status();
        Ok(run)
    }

    /// Assigns the queued run to `claimant`, and starts the run's state machine in `stage`.
    pub(super) fn begin_claim(&mut self, claimant: Claimant, limits: AttemptLimits, stage: Stage) {
        let Some(run) = self.task.get_open_run().map(|run| run.id) else { return };
        let (executor, now) = (Executor::from_claimant(&claimant), self.now);
        let status = if executor.has_sessions() { RunStatus::Starting } else { RunStatus::Claimed };
        self.update_run(|run| {
            (run.status, run.claimant, run.claimed_at) =
                (status, Some(claimant.clone()), Some(now));
        });
        self.record_event(TaskEvent::RunClaimed { run, by: claimant });
        if status == RunStatus::Starting {
            self.record_event(TaskEvent::RunStarting { run });
        }
        self.enter_stage(RunState::new(run, executor, limits, self.revisions, stage));
    }

    /// Returns the number of turns that are reserved for the run and not yet charged to the task.
    pub fn count_reserved_turns(&self) -> u32 {
        let run_turns = self.run_state.as_ref().map_or(0, RunState::count_reserved_turns);
        self.attempt_reservations
            .iter()
            .map(|&(_, attempt_count)| attempt_count)
            .fold(run_turns, u32::saturating_add)
    }

    /// Returns the number of attempts reserved for the workflow turn `turn_key`, or `None` if that
    /// turn has no reservation.
    pub fn get_reserved_attempts(&self, turn_key: IdempotencyKey) -> Option<u32> {
        self.attempt_reservations
            .iter()
            .find_map(|&(key, attempt_count)| (key == turn_key).then_some(attempt_count))
    }

    /// Reserves `attempt_count` attempts for the workflow turn `turn_key`, replacing any earlier
    /// reservation for that turn.
    pub fn reserve_attempts(&mut self, turn_key: IdempotencyKey, attempt_count: u32) {
        self.attempt_reservations.retain(|&(key, _)| key != turn_key);
        self.attempt_reservations.push((turn_key, attempt_count));
    }

    /// Returns the instructions that were pending when the current run was claimed.
    pub fn delivered_instructions(&self) -> &[String] {
        self.task.instructions.get(..self.delivered_count).unwrap_or_default()
    }

    /// Fails unless `credential` currently owns the claim on `run`. Each cause has its own error
    /// code.
    pub fn authorize(&self, run: TaskRunId, credential: &Credential) -> Result<()> {
        let found = self.task.runs.iter().find(|candidate| candidate.id == run);
        let found =
            found.ok_or_else(|| Code::UnknownId.with_message(format!("there is no run {run}")))?;
        self.claims.authorize(found, credential, self.now)
    }

    /// Extends the lease to `duration` from now. `None` reuses the lease's previous duration.
    pub fn renew_lease(
        &mut self,
        run: TaskRunId,
        credential: &Credential,
        duration: Option<HumanDuration>,
    ) -> Result<()> {
        self.authorize(run, credential)?;
        let Some(lease) = &mut self.claims.lease else { return Ok(()) };
        lease.duration = Lease::validate_duration(duration.unwrap_or(lease.duration))?;
        let until = lease.duration.add_to(self.now);
        self.update_run(|run| run.lease_until = run.lease_until.and(Some(until)));
        self.record_event(TaskEvent::RunRenewed { run });
        Ok(())
    }

    /// Marks `run` as running. `session`, if given, becomes the task's session.
    pub fn set_running(
        &mut self,
        run: TaskRunId,
        credential: &Credential,
        session: Option<SessionId>,
    ) -> Result<()> {
        self.authorize(run, credential)?;
        let is_new = |run: &TaskRun| run.status != RunStatus::Running || run.session != session;
        if self.task.get_open_run().is_some_and(is_new) {
            self.update_run(|run| (run.status, run.session) = (RunStatus::Running, session));
            self.task.session = session.or(self.task.session);
            self.record_event(TaskEvent::RunRunning { run, session });
        }
        Ok(())
    }

    /// Marks `run` as running, executed by the workflow run `id`.
    pub fn set_workflow(
        &mut self,
        run: TaskRunId,
        credential: &Credential,
        id: WorkflowRunId,
    ) -> Result<()> {
        self.set_running(run, credential, None)?;
        self.update_run(|run| run.workflow = Some(id));
        Ok(())
    }

    /// Records what `run` waits for: answers to `pending_requests`, or the end of a provider
    /// `backoff`.
    pub fn set_waiting(
        &mut self,
        run: TaskRunId,
        credential: &Credential,
        pending_requests: Vec<String>,
        backoff: Option<ProviderBackoff>,
    ) -> Result<()> {
        self.authorize(run, credential)?;
        self.update_run(|run| {
            (run.pending_requests, run.backoff) = (pending_requests.clone(), backoff);
        });
        self.record_event(TaskEvent::RunWaiting { run, pending_requests, backoff });
        Ok(())
    }

    /// Returns when the open run's lease expires or its retry backoff ends.
    pub fn get_due_time(&self) -> Option<Timestamp> {
        self.task.get_open_run().and_then(|run| run.lease_until.or(run.not_before))
    }

    /// Adjusts the due times after the wall clock jumped by `jump`. A lease is shifted in both
    /// directions, because its owner was suspended with the machine. A retry backoff is shifted
    /// only backward, because suspended time counts toward the backoff.
    pub(crate) fn shift_due_times(&mut self, jump: SignedDuration) {
        let shift = |time: Timestamp| time.checked_add(jump).unwrap_or(time);
        self.update_run(|run| {
            run.lease_until = run.lease_until.map(shift);
            run.not_before = run.not_before.map(|time| time.min(shift(time)));
        });
    }

    /// Expires the lease, or ends the retry backoff, if its due time has passed.
    pub fn expire_if_due(&mut self) {
        let is_due = self.get_due_time().is_some_and(|due| due <= self.now);
        let Some(open_run) = self.task.get_open_run().filter(|_| is_due) else { return };
        let run = open_run.id;
        if open_run.status == RunStatus::Queued {
            return self.update_run(|run| run.not_before = None);
        }
        let error = Code::LeaseExpired.with_message("its claimant let the lease expire");
        self.claims.expire_lease();
        self.revoke_claim();
        self.record_event(TaskEvent::RunExpired { run });
        if self.task.failure_count + 1 >= self.task.spec.max_attempts {
            self.record_failure(run, error);
        } else {
            self.task.failure_count += 1;
            self.clear_claim(RunStatus::Queued);
            self.update_run(|run| run.error = Some(error));
        }
        self.recompute_status();
    }

    pub(super) fn finish_run(&mut self, status: RunStatus) -> Option<TaskRunId> {
        let (id, now) = (self.task.get_open_run()?.id, self.now);
        self.update_run(|run| (run.ended_at, run.not_before) = (Some(now), None));
        self.clear_claim(status);
        Some(id)
    }

    pub(super) fn clear_claim(&mut self, status: RunStatus) {
        self.claims.lease = None;
        self.update_run(|run| {
            (run.status, run.stage, run.lease_until, run.backoff) = (status, None, None, None);
            run.pending_requests.clear();
        });
    }

    pub(super) fn update_run(&mut self, change: impl FnOnce(&mut TaskRun)) {
        self.task.runs.last_mut().map(change);
    }
}

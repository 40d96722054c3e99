//! Native workflows. The program keeps running while its steps are performed, and requests each
//! with a [`ProgramCall`]. When all its threads wait for external input, it gets SIGKILL, which it
//! cannot catch.

mod call;
mod completion_checks;
mod output;
mod program;
mod replay;

use std::collections::HashSet;
use std::process::ExitStatus;
use std::time::Duration;

use jiff::Timestamp;
use midwatch_api::workflow::{CompletionStatus, StepKind, WorkflowCompletion};
use midwatch_api::{Code, Context, HumanDuration, RawJson, Result, Sequence, clock, limits};
use midwatch_process::{crash_point, is_fault_enabled, to_exit_code};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};

pub use self::call::{ProgramCall, SOCKET_VARIABLE, to_shell_exit_code};
use self::program::{Caller, Program, ProgramEvent};
use self::replay::{ProgramActivity, Replay};
use crate::command::PreparedCommand;
use crate::manifest::NativeManifest;
use crate::protocol::{CommandResult, Request, Requirement, StepPayload, check_ending, digest};
use crate::run::Claim;
use crate::{Run, answer_file};

/// The environment variable that gives the program the working directory of the run's commands.
pub const WORKING_DIRECTORY_VARIABLE: &str = "MIDWATCH_STEP_FOLDER";

/// The program keeps running through a sleep that ends this soon, to avoid a restart.
const SHORT_SLEEP: Duration = Duration::from_secs(1);
/// The minimum and maximum interval between two polls of whether the program is idle.
const IDLE_POLL_INTERVAL: (Duration, Duration) =
    (Duration::from_millis(4), Duration::from_millis(100));
/// The number of consecutive polls that must find the program idle, because one poll can miss a
/// process that is about to receive work.
const REQUIRED_IDLE_POLLS: u32 = 3;
/// How long an idle program has to request a recorded step before that counts as a divergence.
const DIVERGENCE_TIMEOUT: Duration = Duration::from_secs(2);

/// The interval between polls for new output and submitted answers. It must exceed
/// `IDLE_POLL_INTERVAL`, whose timer restarts after each of these polls.
const IO_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Runs the program. Returns the ending that it requests, or `None` once it waits.
pub(crate) async fn execute(
    run: &mut Run,
    manifest: &NativeManifest,
) -> Result<Option<WorkflowCompletion>> {
    if is_fault_enabled("repeat-steps")
        && let Some(StepPayload::Command(payload)) =
            run.state().get_step(Sequence(1)).map(|step| &step.payload)
    {
        PreparedCommand::new(run, "1", payload)?.run().await?;
    }
    let mut execution = Execution {
        program: Program::start(run, manifest)?,
        run,
        replay: Replay::default(),
        commands: JoinSet::new(),
        running_steps: HashSet::new(),
        claims_under_test: Vec::new(),
        ending: None,
        last_shell_step: None,
        last_activity_at: Instant::now(),
        idle_poll_count: 0,
    };
    let outcome = execution.run_event_loop().await;
    let Execution { run, mut program, mut commands, claims_under_test: testing, .. } = execution;
    if outcome.is_err() {
        program.output.keep_replayed_output();
    }
    drop(program);
    // Even if the program failed, each started command is awaited and its result recorded.
    while let Some(joined) = commands.join_next().await {
        let (sequence, result) = joined.context("run a command")?;
        run.finish_step(sequence, RawJson::from_value(&result?))?;
    }
    match (outcome?, testing.first()) {
        (Some(WorkflowCompletion { status: CompletionStatus::Completed, .. }), Some(claim)) => {
            Err(Code::ProgramFailed
                .with_message(format!("the program ended before it had tested: {}", claim.text)))
        }
        (outcome, _) => Ok(outcome),
    }
}

struct Execution<'a> {
    run: &'a mut Run,
    program: Program,
    replay: Replay<Caller>,
    commands: JoinSet<(Sequence, Result<CommandResult>)>,
    /// The command steps that are running.
    running_steps: HashSet<Sequence>,
    /// The claims whose tests the program is running.
    claims_under_test: Vec<Claim>,
    /// The ending that the program has requested, and the caller that requested it.
    ending: Option<(WorkflowCompletion, Caller)>,
    /// The step whose result was delivered last, if its caller was a shell that exits with its
    /// code.
    last_shell_step: Option<Sequence>,
    last_activity_at: Instant,
    idle_poll_count: u32,
}

impl Execution<'_> {
    async fn run_event_loop(&mut self) -> Result<Option<WorkflowCompletion>> {
        let mut io_poll = interval_at(Instant::now() + IO_POLL_INTERVAL, IO_POLL_INTERVAL);
        io_poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.deliver_results()?;
            let is_current = self.replay.is_caught_up(self.run.state());
            if is_current && let Some((ending, caller)) = self.ending.take() {
                if ending.status == CompletionStatus::Completed {
                    completion_checks::check_reported_completion(
                        self.run.state(),
                        self.replay.unrecorded_requests(),
                    )?;
                    self.program.reply_and_wait_for_exit(caller).await;
                }
                return Ok(Some(ending));
            } else if is_current && !self.run.log.is_dry_run() && self.perform_steps()? {
                continue;
            }
            let (is_busy, inactive_for) =
                (is_current && self.is_busy(), self.last_activity_at.elapsed());
            if self.is_idle() && is_current && !is_busy {
                return Ok(None);
            } else if self.is_idle() && !is_current && inactive_for >= DIVERGENCE_TIMEOUT {
                return Err(self
                    .run
                    .record_divergence(self.replay.describe_missing_step(self.run.state())));
            } else if !is_busy && inactive_for >= self.run.program_timeout() {
                return Err(self.run.program_timeout_error());
            }
            let should_poll_idle = (self.replay.has_callers() || self.ending.is_some())
                && (!is_busy
                    || self
                        .replay
                        .unrecorded_requests()
                        .any(|request| request.kind != StepKind::RunCommand));
            let delay = self.compute_poll_delay(should_poll_idle, is_busy);
            tokio::select! {
                biased;
                Some(joined) = self.commands.join_next() => self.handle_command_exit(joined.context("run a command")?)?,
                event = self.program.next_event() => match event? {
                    ProgramEvent::Call(call, caller) => self.handle_call(call, caller)?,
                    ProgramEvent::Exited(status) => return self.handle_program_exit(status).await.map(Some),
                },
                _ = io_poll.tick() => {
                    if self.run.log.is_dry_run() || !answer_file::process_submitted_answer(self.run).await? {
                        continue;
                    }
                }
                () = sleep(delay) => {
                    self.run.log.sync()?;
                    let is_idle = should_poll_idle && self.program.is_idle();
                    self.idle_poll_count = if is_idle { self.idle_poll_count + 1 } else { 0 };
                    continue;
                }
            }
            self.record_activity();
        }
    }

    /// Advances the replay and delivers the results that are due to the program.
    fn deliver_results(&mut self) -> Result<()> {
        let activity =
            if self.is_idle() { ProgramActivity::Idle } else { ProgramActivity::Running };
        let advanced = self.replay.advance(self.run.log.state(), activity);
        if self.replay.is_caught_up(self.run.state()) && !self.run.log.is_dry_run() {
            self.program.output.skip_replayed_output();
        }
        self.program.output.flush();
        for (sequence, caller) in
            advanced.map_err(|divergence| self.run.record_divergence(divergence))?
        {
            self.last_shell_step = caller.is_shell.then_some(sequence);
            caller.reply(self.run.state().get_step(sequence).and_then(|step| step.result.as_ref()));
            self.record_activity();
        }
        Ok(())
    }

    /// Records new steps, starts their commands and ends due sleeps. Returns whether it recorded
    /// anything.
    fn perform_steps(&mut self) -> Result<bool> {
        let free_slots = limits::CONCURRENT_COMMANDS.max.saturating_sub(self.commands.len());
        let (mut new, mut others): (Vec<_>, Vec<_>) = self
            .replay
            .unrecorded_requests()
            .cloned()
            .partition(|request| request.kind == StepKind::RunCommand);
        new.truncate(free_slots);
        // Other steps wait until the program is idle and are sorted by id, so that their order does
        // not depend on thread scheduling.
        if self.is_idle() {
            others.sort_by(|first, second| first.id.cmp(&second.id));
            new.append(&mut others);
        }
        let has_begun = !new.is_empty();
        new.into_iter().try_for_each(|request| self.run.begin_step(request))?;

        self.run.restart_future_dated_sleeps()?;
        let mut jobs = Vec::new();
        for step in self.run.state().open_steps() {
            if let StepPayload::Command(payload) = &step.payload
                && self.running_steps.insert(step.sequence)
            {
                let label = step.sequence.to_string();
                jobs.push((step.sequence, PreparedCommand::new(self.run, &label, payload)?));
            }
        }
        if has_begun || !jobs.is_empty() {
            self.run.log.sync()?;
        }
        for (sequence, job) in jobs {
            crash_point("step.begun");
            self.commands.spawn(async move { (sequence, job.run().await) });
        }
        let time = if self.run.options.skip_sleeps { Timestamp::MAX } else { clock::now() };
        Ok(self.run.end_sleeps(time)? || has_begun)
    }

    fn handle_command_exit(
        &mut self,
        (sequence, result): (Sequence, Result<CommandResult>),
    ) -> Result<()> {
        crash_point("step.ran");
        self.running_steps.remove(&sequence);
        self.run.finish_step(sequence, RawJson::from_value(&result?))?;
        // A shell reads its script incrementally, so an edit would affect the running program.
        self.run.check_source()
    }

    fn handle_call(&mut self, call: ProgramCall, mut caller: Caller) -> Result<()> {
        match call {
            ProgramCall::Input => caller.reply(self.run.state().input()),
            ProgramCall::Step(request) | ProgramCall::ShellStep(request)
                if self.replay.has_step(&request.id) =>
            {
                return Err(request.invalid_step_error("another step in progress has the same id"));
            }
            ProgramCall::Step(request) => self.replay.enqueue(normalize_request(request)?, caller),
            ProgramCall::ShellStep(request) => {
                caller.is_shell = true;
                self.replay.enqueue(normalize_request(request)?, caller);
            }
            ProgramCall::Require { claim, passed, evidence } => {
                let evidence_digest = evidence.map(|evidence| digest(evidence.as_str()));
                self.handle_requirement(
                    Requirement { claim, passed, evidence_digest },
                    None,
                    caller,
                )?;
            }
            ProgramCall::Test { claim, test, passed } => {
                let claim = Claim {
                    text: claim,
                    test_digest: Some(digest(RawJson::from_value(&test).as_str())),
                };
                if let Some(index) =
                    passed.and(self.claims_under_test.iter().position(|other| *other == claim))
                {
                    self.claims_under_test.remove(index);
                }
                let Some(passed) = passed.or(self.run.find_recorded_result(&claim)) else {
                    self.claims_under_test.push(claim);
                    caller.reply(None);
                    return Ok(());
                };
                let Claim { text: claim, test_digest: test } = claim;
                self.handle_requirement(
                    Requirement { claim, passed, evidence_digest: test.clone() },
                    test,
                    caller,
                )?;
            }
            ProgramCall::End(ending) => {
                check_ending(&ending)?;
                self.ending.get_or_insert((ending, caller));
            }
        }
        Ok(())
    }

    fn handle_requirement(
        &mut self,
        requirement: Requirement,
        test: Option<String>,
        caller: Caller,
    ) -> Result<()> {
        self.run.record_requirement(requirement.clone(), test)?;
        if requirement.passed {
            caller.reply(Some(&RawJson::from_value(&true)));
        } else {
            self.ending.get_or_insert((
                CompletionStatus::RequirementFailed.with_reason(requirement.claim),
                caller,
            ));
        }
        Ok(())
    }

    async fn handle_program_exit(&mut self, status: ExitStatus) -> Result<WorkflowCompletion> {
        if status.success()
            && !self.replay.has_callers()
            && let Some(ProgramEvent::Call(call, caller)) =
                self.program.wait_for_background_call().await?
        {
            self.handle_call(call, caller)?;
        }
        let advanced = self.replay.advance(self.run.log.state(), ProgramActivity::Exited);
        advanced.map_err(|divergence| self.run.record_divergence(divergence))?;
        let (state, code) = (self.run.state(), to_exit_code(status));
        // Under `set -e` a shell exits with its failed step's code. That blocks the run; it is not
        // a crash.
        let failed =
            self.last_shell_step.and_then(|sequence| state.get_step(sequence)).and_then(|step| {
                let result: CommandResult = step.result.as_ref()?.decode().ok()?;
                let reason =
                    format!("the step `{}` failed ({})", step.request.id, result.describe_status());
                (i32::from(to_shell_exit_code(&result)) == code).then_some(reason)
            });
        let ending = match failed {
            _ if code == 0 => WorkflowCompletion {
                status: CompletionStatus::Completed,
                result: None,
                reason: None,
            },
            Some(reason) => CompletionStatus::Blocked.with_reason(reason),
            None => {
                return Err(Code::ProgramFailed
                    .with_message(format!("the program exited with code {code}")));
            }
        };
        if !self.replay.is_caught_up(state) {
            return Err(self.run.record_divergence(self.replay.describe_missing_step(state)));
        }
        if code == 0 {
            completion_checks::check_clean_exit(state, self.replay.unrecorded_requests())?;
        }
        Ok(self.ending.take().map_or(ending, |(requested, _)| requested))
    }

    /// Whether a command is running or a short sleep is open, which the program may be waiting for.
    fn is_busy(&self) -> bool {
        !self.commands.is_empty()
            || self.time_until_next_due().is_some_and(|remaining| remaining <= SHORT_SLEEP)
    }

    fn time_until_next_due(&self) -> Option<Duration> {
        let due = self.run.state().next_due_at().filter(|_| !self.run.log.is_dry_run())?;
        Some(HumanDuration::between(clock::now(), due).as_duration())
    }

    /// Returns how long the event loop waits for an event before it polls again.
    fn compute_poll_delay(&self, should_poll_idle: bool, is_busy: bool) -> Duration {
        let inactive_for = self.last_activity_at.elapsed();
        if should_poll_idle || !self.run.log.is_synced() {
            return (inactive_for / 4).clamp(IDLE_POLL_INTERVAL.0, IDLE_POLL_INTERVAL.1);
        }
        let remaining = (!is_busy).then(|| self.run.program_timeout().saturating_sub(inactive_for));
        let due = self.time_until_next_due().filter(|_| self.replay.is_caught_up(self.run.state()));
        remaining.into_iter().chain(due).min().unwrap_or(Duration::MAX)
    }

    fn is_idle(&self) -> bool {
        self.idle_poll_count >= REQUIRED_IDLE_POLLS && self.claims_under_test.is_empty()
    }

    fn record_activity(&mut self) {
        (self.last_activity_at, self.idle_poll_count) = (Instant::now(), 0);
    }
}

fn normalize_request(request: Request) -> Result<Request> {
    let payload = request.parse_payload()?;
    Ok(Request::new(request.id, &payload, request.output_schema))
}

//! Runs the trials of `eval` as tasks of a temporary daemon.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use midwatch_api::evidence::Evidence;
use midwatch_api::ops::{Environment, SessionOptions};
use midwatch_api::permission::Permissions;
use midwatch_api::task::ops::{
    AddTask, ClaimNext, CompleteRun, LeaseRef, ListTasks, NewTask, ReadTaskLog, ShowTask,
    TaskAction,
};
use midwatch_api::task::results::CleanTask;
use midwatch_api::task::{Task, TaskStatus};
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Code, CommitId, Context, IdempotencyKey, Result, TaskId};
use midwatch_config::{Home, SCRIPTED};
use midwatch_eval::{Case, Score, Scratch, Trial};
use midwatch_git::Git;
use parking_lot::Mutex;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::runtime::Runtime;

use crate::commands::daemon::stop_daemon;
use crate::commands::task::build_action_request;
use crate::connection::Connection;
use crate::ui;

/// What one agent may spend on all its trials.
#[derive(Clone, Copy)]
pub struct Limits {
    pub turns: u32,
    pub cost: Option<f64>,
}

pub struct Evaluator {
    runtime: Runtime,
    user_home: Home,
    /// Runs in the user's working directory.
    source: Git,
    template: NewTask,
    interruption: Arc<Interruption>,
}

/// The state that the signal handler's thread shares.
#[derive(Default)]
struct Interruption {
    is_requested: AtomicBool,
    /// The home whose tasks a signal cancels.
    home: Mutex<Option<Home>>,
}

impl Evaluator {
    /// From now on, a signal cancels the current task and ends the evaluation.
    pub fn new(runtime: Runtime, user_home: Home, source: Git, template: NewTask) -> Result<Self> {
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP]).context("handle signals")?;
        let interruption = Arc::<Interruption>::default();
        let shared = interruption.clone();
        thread::spawn(move || {
            for _ in &mut signals {
                shared.is_requested.store(true, Ordering::SeqCst);
                // The lock keeps the home from being deleted meanwhile.
                if let Some(home) = &*shared.home.lock() {
                    cancel_tasks(home);
                }
            }
        });
        Ok(Self { runtime, user_home, source, template, interruption })
    }

    pub fn is_interrupted(&self) -> bool {
        self.interruption.is_requested.load(Ordering::SeqCst)
    }

    /// Applies each real commit, which shows whether the project's setup and check are sound.
    pub fn evaluate_reference(&self, cases: &[Case]) -> Result<Score> {
        let (mut daemon, mut score) = (self.start_daemon()?, Score::new("reference".into()));
        daemon.scratch.remove_reviewer();
        daemon.scratch.write_config(u32::MAX, None)?;
        for case in cases.iter().take_while(|_| !self.is_interrupted()) {
            let mut new_task = self.template.clone();
            new_task.rules.attempts = Some(1);
            new_task.options = SessionOptions {
                agent: Some(SCRIPTED.into()),
                script: Some(self.runtime.block_on(daemon.scratch.write_reference_script(case))?),
                permissions: Some(Permissions::ApproveAll),
                sandbox: false,
                ..new_task.options
            };
            let start = Instant::now();
            let mut trial = Trial::new(case, daemon.run_task(case, new_task)?, start.elapsed());
            (trial.solved, trial.spent) = (trial.proof.is_some(), <_>::default());
            record_trial(&mut score, trial, cases.len());
        }
        Ok(score)
    }

    /// Gives `agent` each case, and grades its results by the trial of the reference agent.
    pub fn evaluate_agent(
        &self,
        agent: &str,
        cases: &[(&Case, &Trial)],
        limits: Limits,
    ) -> Result<Score> {
        let (mut daemon, mut score) = (self.start_daemon()?, Score::new(agent.into()));
        for (case, reference) in cases.iter().take_while(|_| !self.is_interrupted()) {
            let turns = limits.turns.saturating_sub(score.spent.turns);
            let cost = limits.cost.map(|limit| limit - score.spent.cost);
            if turns == 0 || cost.is_some_and(|cost| cost <= 0.0) {
                score.stop_reason = Some("its budget is spent (--max-turns, --max-cost)".into());
                break;
            }
            daemon.scratch.write_config(turns, cost)?;
            self.runtime.block_on(daemon.scratch.import_commit(&case.parent))?;
            let (mut new_task, start) = (self.template.clone(), Instant::now());
            new_task.options.agent = Some(agent.into());
            let task = daemon.run_task(case, new_task)?;
            let error = task.runs.last().and_then(|run| run.error.clone());
            let mut trial = Trial::new(case, task.clone(), start.elapsed());
            if let Some(result) = task.result.filter(|_| trial.proof.is_some()) {
                let commit =
                    self.runtime.block_on(daemon.scratch.add_hidden_tests(case, &result))?;
                trial.solved =
                    daemon.check_commit(&commit, &self.template)?.is_some_and(|evidence| {
                        count_tests(&evidence) >= count_tests(&reference.evidence)
                    });
            }
            record_trial(&mut score, trial, cases.len());
            if let Some(error) = error.filter(|error| error.code.is_provider_failure()) {
                score.stop_reason = Some(error.message);
                break;
            }
        }
        Ok(score)
    }

    fn start_daemon(&self) -> Result<ScratchDaemon<'_>> {
        let scratch = self.runtime.block_on(Scratch::create(&self.user_home, &self.source))?;
        *self.interruption.home.lock() = Some(scratch.home.clone());
        let connection = Connection::new(scratch.home.clone());
        Ok(ScratchDaemon {
            scratch,
            connection,
            previous_task: None,
            interruption: &self.interruption,
        })
    }
}

fn count_tests(evidence: &Evidence) -> Option<u32> {
    Some(evidence.result.as_ref()?.report.as_ref()?.executed)
}

fn record_trial(score: &mut Score, trial: Trial, case_count: usize) {
    let facts = [
        Some(if trial.solved { "solved" } else { "not solved" }.to_owned()),
        trial.proof.map(|proof| proof.to_string()),
        trial.reason.as_deref().map(|reason| truncate_first_line(reason, 300)),
    ];
    let line = format!(
        "{} [{}/{case_count}] {} {}: {}",
        score.agent,
        score.trials.len() + 1,
        trial.commit.abbreviate(),
        truncate_first_line(&trial.title, 50),
        facts.into_iter().flatten().collect::<Vec<_>>().join(" · "),
    );
    ui::write_stderr(&(ui::escape_single_line(&line) + "\n"));
    score.add_trial(trial);
}

/// The daemon of a temporary home. Dropping it ends its work, and deletes the home.
struct ScratchDaemon<'a> {
    scratch: Scratch,
    connection: Connection,
    /// Its worktree stays until the next task has one. With the last worktree, the daemon would
    /// also remove the checkouts that have the build caches.
    previous_task: Option<TaskId>,
    interruption: &'a Interruption,
}

impl ScratchDaemon<'_> {
    /// Adds a task for `case`, and returns it once it has ended or needs a person.
    fn run_task(&mut self, case: &Case, template: NewTask) -> Result<Task> {
        let (title, description) = (case.title.clone(), case.description.clone());
        let id = self.add_task(&case.parent, NewTask { title, description, ..template })?;
        loop {
            let task = self.connection.call(&ShowTask { task: id })?;
            // Such as a lack of disk space, which nobody would be told about. A reason that was computed while
            // the task was being claimed is stale, and then the task has changed since.
            let is_deferred = task.status == TaskStatus::Ready
                && task.reason.is_some()
                && self.connection.call(&ShowTask { task: id })?.seq == task.seq;
            let is_interrupted = self.interruption.is_requested.load(Ordering::SeqCst);
            if task.status.has_ended()
                || task.get_required_action().is_some()
                || is_deferred
                || is_interrupted
            {
                return self.end_task(id).map(|()| task);
            }
            // Any event is a cue to look again, and so is a lost connection.
            self.connection
                .stream(&ReadTaskLog { task: id, after: task.seq, follow: true })?
                .next();
        }
    }

    /// Runs the check on `commit`, and returns the evidence if it passes.
    fn check_commit(&mut self, commit: &CommitId, template: &NewTask) -> Result<Option<Evidence>> {
        let SessionOptions { backend, sandbox, .. } = template.options.clone();
        let new_task = NewTask {
            title: "Run the hidden tests".into(),
            options: SessionOptions { backend, sandbox, ..SessionOptions::default() },
            unassigned: true,
            allow_empty: true,
            ..template.clone()
        };
        let id = self.add_task(commit, new_task)?;
        let create_key = || Some(IdempotencyKey::random());
        let claim = self.connection.call(&ClaimNext { key: create_key(), ..ClaimNext::default() });
        let completed = claim.and_then(|claim| {
            let claim = claim.ok_or("its task has ended").context("run the hidden tests")?;
            let lease_ref = LeaseRef { run: claim.run_id, token: claim.token, key: create_key() };
            self.connection.call(&CompleteRun { lease_ref, summary: String::new() })
        });
        self.end_task(id)?;
        let task = completed.inspect_err(|error| {
            if error.code != Code::CheckFailed {
                ui::print_warning(&format!("the hidden tests did not run: {error}"));
            }
        });
        Ok(task.ok().and_then(|task| task.result).map(|result| *result.evidence))
    }

    fn add_task(&mut self, base: &CommitId, template: NewTask) -> Result<TaskId> {
        let task = NewTask {
            directory: Some(self.scratch.directory.clone()),
            base: Some(base.to_string()),
            key: Some(IdempotencyKey::random().into()),
            ..template
        };
        Ok(self
            .connection
            .call(&AddTask { task, environment: Environment::from_process() })?
            .task
            .id)
    }

    fn end_task(&mut self, id: TaskId) -> Result<()> {
        self.connection.call(&build_action_request(id, TaskAction::Cancel))?;
        let Some(task) = self.previous_task.replace(id) else { return Ok(()) };
        self.connection
            .call(&CleanTask { task, force: true, environment: Environment::from_process() })
            .map(drop)
    }
}

impl Drop for ScratchDaemon<'_> {
    fn drop(&mut self) {
        let home = &self.scratch.home;
        *self.interruption.home.lock() = None;
        cancel_tasks(home);
        stop_daemon(home).map_or_else(|error| ui::print_warning(&error.message), drop);
    }
}

/// Cancels the open tasks of `home`, which stops their agents and checks.
fn cancel_tasks(home: &Home) {
    let mut daemon = Connection::new(home.clone());
    let cancelled = daemon.list_all(ListTasks::default()).and_then(|tasks| {
        let mut open_tasks = tasks.iter().filter(|task| !task.status.has_ended());
        open_tasks.try_for_each(|task| {
            daemon.call(&build_action_request(task.id, TaskAction::Cancel)).map(drop)
        })
    });
    cancelled.unwrap_or_else(|error| {
        ui::print_warning(&format!("cannot cancel the evaluation's tasks: {error}"));
    });
}

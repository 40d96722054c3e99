//! Creates a run, and closes a run from outside its program.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use midwatch_api::ops::Environment;
use midwatch_api::workflow::WorkflowRunId;
use midwatch_api::{Context, RawJson, Result, VERSION, limits};
use midwatch_config::resolve_working_directory;

use crate::event::{BlockCause, ClosedBy, Event, FORMAT, RunBinding, RunSettings};
use crate::log::RunLogWriter;
use crate::manifest::{Language, Manifest};
use crate::protocol::{Skill, digest};
use crate::source::{self, NATIVE_PROFILE, SKILL_PROFILE, SourceHasher};
use crate::{RunPaths, Workflow, WorkflowPaths};

/// The interval at which a cancel retries a lock that another process holds.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The parameters of a new run.
#[derive(Debug, Default)]
pub struct CreateRunParams {
    /// The run's id. The default is a random id.
    pub id: Option<WorkflowRunId>,
    /// The working directory of a native workflow's commands and agents. The default is the
    /// workflow's directory.
    pub working_directory: Option<PathBuf>,
    /// The JSON value that the program receives as its input.
    pub input: Option<RawJson>,
    /// A shell command that must pass for the run to complete.
    pub verify: Option<String>,
    /// Whether the daemon performs the steps.
    pub unattended: bool,
}

/// Creates a run that is bound to the workflow's current source, without running any step. The run
/// is durable on return. On an error, nothing is created.
pub fn create_run(
    workflow_paths: &WorkflowPaths,
    params: CreateRunParams,
    environment: &Environment,
) -> Result<RunPaths> {
    let CreateRunParams { id, working_directory, input, verify, unattended } = params;
    let workflow = Workflow::load(&workflow_paths.source)?;
    input.iter().try_for_each(|input| limits::check_value("the input", input))?;
    verify.iter().try_for_each(|command| limits::check_argument("--verify", command))?;
    midwatch_config::validate_verify_command(verify.as_deref())?;
    let (profile, skill) = match &workflow.manifest {
        Manifest::Native(_) => (NATIVE_PROFILE, None),
        Manifest::Skill(skill) => (SKILL_PROFILE, Some(skill)),
    };
    if skill.is_some_and(|skill| skill.language == Language::Rust) {
        lock_dependencies(&workflow, environment);
    }
    let working_directory = working_directory
        .filter(|_| skill.is_none())
        .as_deref()
        .map(resolve_working_directory)
        .transpose()?;
    let sources = source::list_source_files(&workflow, &workflow_paths.runs)?;
    let source_digest = SourceHasher::default().digest(&workflow, profile, &sources)?.to_owned();
    let yield_version = skill.map(|skill| skill.yield_version.clone());
    let paths = workflow_paths.run_paths(id.unwrap_or_else(WorkflowRunId::random));
    let binding = RunBinding {
        run_id: paths.id,
        skill: Skill {
            name: workflow.name.clone(),
            version: skill.and_then(|skill| skill.skill_version.clone()),
            digest: source_digest.clone(),
        },
        input_digest: digest(input.as_ref().map_or("", RawJson::as_str)),
        source_digest,
        source_digest_profile: profile.into(),
        supervisor_version: yield_version.clone().unwrap_or_else(|| VERSION.into()),
        required_yield_version: yield_version,
        experiment: None,
        settings: RunSettings {
            format: FORMAT,
            working_directory,
            input,
            verify,
            unattended,
            sources,
        },
    };
    RunLogWriter::create(&paths, binding).map(|()| paths)
}

/// `Cargo.lock` is in a skill's digest, so the first build must not be what creates it.
fn lock_dependencies(workflow: &Workflow, environment: &Environment) {
    if workflow.directory.join("Cargo.toml").exists()
        && !workflow.directory.join("Cargo.lock").exists()
    {
        let mut cargo = Command::new("cargo");
        cargo.args(["update", "--workspace", "--quiet"]).current_dir(&workflow.directory);
        // Ignore a failure: the build fails in the same way and reports it.
        let _ = cargo.env_clear().envs(&environment.0).stdin(Stdio::null()).output();
    }
}

/// Kills the run's driver and commands, and closes the run as cancelled unless it has ended. It is
/// durable on return.
pub fn cancel_run(paths: &RunPaths) -> Result<()> {
    close_run(paths, "cancelled", ClosedBy::Cancel)
}

/// Like [`cancel_run`], for a run in which an agent could not make its step's check pass.
pub fn fail_run(paths: &RunPaths, reason: &str) -> Result<()> {
    close_run(paths, reason, ClosedBy::Check)
}

fn close_run(paths: &RunPaths, reason: &str, closed_by: ClosedBy) -> Result<()> {
    let output_file = paths.open_output()?;
    output_file.lock().context(format_args!("lock {}", paths.id))?;
    let closed = close_locked(paths, reason, closed_by);
    // Unlock explicitly: a child between fork and exec shares the lock, so closing is not enough.
    output_file.unlock().context(format_args!("unlock {}", paths.id)).and(closed)
}

fn close_locked(paths: &RunPaths, reason: &str, closed_by: ClosedBy) -> Result<()> {
    // Other drivers may be queued for the lock, so kill each successive lock owner.
    let mut log = loop {
        match RunLogWriter::try_lock(paths)? {
            Some(log) => break log,
            None => RunLogWriter::read_lock_owner(paths).inspect(|driver| driver.kill()),
        };
        thread::sleep(LOCK_POLL_INTERVAL);
    };
    if log.state().ending.is_none() {
        paths.kill_orphans()?;
        paths.remove_scratch_directories();
        log.record(Event::Blocked {
            reason: reason.into(),
            cause: BlockCause::Blocked,
            by: Some(closed_by),
        })?;
    }
    log.sync()
}

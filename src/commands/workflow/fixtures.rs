//! `workflow test`: a run whose answers come from fixture files. Its commands are executed, not
//! mocked.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::Args;
use midwatch_api::ops::Environment;
use midwatch_api::workflow::{CompletionStatus, StepAnswer, StepResponse, WorkflowSnapshot};
use midwatch_api::{Code, Context, RawJson, Result, limits};
use midwatch_workflow::driver::{DriverAction, SOURCE_VARIABLE};
use midwatch_workflow::protocol::StepPayload;
use midwatch_workflow::{CreateRunParams, DriverOptions, RunLogReader, Workflow, WorkflowPaths};
use serde::Deserialize;

use super::attended::AttendedRunner;
use super::input::read_json_file;
use super::inspect;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format};

#[derive(Args)]
pub struct Test {
    /// The workflow's directory
    #[arg(id = "folder", value_name = "DIR")]
    directory: PathBuf,
    /// Keep the run's log with the workflow's other runs
    #[arg(long)]
    keep_run: bool,
}

/// `fixtures/test.json`. Each hook is a program and its arguments.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Hooks {
    #[serde(rename = "version")]
    _version: u32,
    setup: Commands,
    after_response: HashMap<String, Commands>,
    teardown: Commands,
    /// Whether a native workflow runs in an empty temporary directory, which `setup` may populate.
    #[serde(rename = "scratch")]
    use_temporary_directory: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a program and its arguments, or a list of those")]
enum Commands {
    Multiple(Vec<Vec<String>>),
    Single(Vec<String>),
}

impl Default for Commands {
    fn default() -> Self {
        Self::Multiple(Vec::new())
    }
}

struct FixtureRunner {
    workflow_paths: WorkflowPaths,
    /// The working directory of the run and the hooks.
    working_directory: PathBuf,
    hooks: Hooks,
    responses: HashMap<String, RawJson>,
}

impl Test {
    pub fn run(self, format: Format) -> Result<Exit> {
        let (runs, temporary_directory) =
            (create_temporary_directory()?, create_temporary_directory()?);
        let workflow_paths =
            WorkflowPaths::new(&self.directory, (!self.keep_run).then_some(runs.path()))?;
        let workflow = Workflow::load(&workflow_paths.source)?;
        let hooks: Hooks = load_fixture(&workflow_paths, "test.json")?.unwrap_or_default();
        let working_directory = match (workflow.is_native(), hooks.use_temporary_directory) {
            (false, _) => workflow_paths.source.clone(),
            (true, true) => temporary_directory.path().to_owned(),
            (true, false) => paths::get_current_directory()?,
        };
        let responses = load_fixture(&workflow_paths, "responses.json")?.unwrap_or_default();
        let fixture_runner = FixtureRunner { workflow_paths, working_directory, hooks, responses };

        let run_result = fixture_runner
            .run_hook(&fixture_runner.hooks.setup, "")
            .and_then(|()| fixture_runner.run_workflow(format));
        let teardown_result = fixture_runner.run_hook(&fixture_runner.hooks.teardown, "");
        let (run, ()) = (run_result?, teardown_result?);
        let Some(ending) = &run.completion else { return Ok(Exit::Error) };
        format.print_result(&run, |run| {
            let reason = ending
                .reason
                .as_ref()
                .map_or_default(|reason| format!(": {}", ui::escape_control_chars(reason)));
            format!("test: run {} reached {}{reason}", run.id, ending.status)
        })?;
        Ok(if ending.status == CompletionStatus::Completed { Exit::Done } else { Exit::Error })
    }
}

impl FixtureRunner {
    fn run_workflow(&self, format: Format) -> Result<WorkflowSnapshot> {
        let (working_directory, input) = (
            Some(self.working_directory.clone()),
            load_fixture(&self.workflow_paths, "input.json")?,
        );
        let intent = CreateRunParams { working_directory, input, ..CreateRunParams::default() };
        let run_paths = midwatch_workflow::create_run(
            &self.workflow_paths,
            intent,
            &Environment::from_process(),
        )?;
        let options = DriverOptions { skip_sleeps: true, ..DriverOptions::default() };
        let mut runner = AttendedRunner::new(RunLogReader::open(&run_paths)?, options, format)?;
        runner.run_driver(DriverAction::Advance(None))?;
        let mut answer_count = 0;
        loop {
            let Some(step) = runner.reader.state().pending_step() else {
                return inspect::load_snapshot(&run_paths);
            };
            answer_count += 1;
            let limit_check = limits::TEST_ANSWERS.check("the number of answers", answer_count);
            limit_check.map_err(|error| error.with_code(Code::InvalidWorkflow))?;
            let id = &step.request.id;
            let result = self.responses.get(id).ok_or_else(|| {
                Code::InvalidWorkflow.with_message(format!(
                    "fixtures/responses.json has no answer for the step `{id}`"
                ))
            })?;
            let answer = match (&step.payload, result.decode()) {
                (StepPayload::Question(_), Ok(value)) => StepAnswer::Value(value),
                _ => StepAnswer::Result(result.clone()),
            };
            self.hooks
                .after_response
                .get(id)
                .map_or(Ok(()), |hook| self.run_hook(hook, result.as_str()))?;
            runner.run_driver(DriverAction::Advance(Some(StepResponse::new(
                step.sequence,
                answer,
            ))))?;
        }
    }

    fn run_hook(&self, hook: &Commands, input: &str) -> Result<()> {
        let commands = match hook {
            Commands::Multiple(commands) => commands,
            Commands::Single(command) => std::slice::from_ref(command),
        };
        for (program, arguments) in commands.iter().filter_map(|argv| argv.split_first()) {
            let mut command = Command::new(program);
            command
                .args(arguments)
                .current_dir(&self.working_directory)
                .stdin(Stdio::piped())
                .stdout(io::stderr());
            command.env("YIELD_FIXTURE", "1").env(SOURCE_VARIABLE, &self.workflow_paths.source);
            let mut child = command.spawn().context(format_args!("run the hook `{program}`"))?;
            // A hook need not read its input.
            let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
            let status = child.wait().context(format_args!("run the hook `{program}`"))?;
            if !status.success() {
                return Err(Code::InvalidWorkflow
                    .with_message(format!("the hook `{program}` failed: {status}")));
            }
        }
        Ok(())
    }
}

fn create_temporary_directory() -> Result<tempfile::TempDir> {
    tempfile::tempdir().context("create a temporary directory")
}

fn load_fixture<T: for<'a> Deserialize<'a>>(
    workflow_paths: &WorkflowPaths,
    name: &str,
) -> Result<Option<T>> {
    let path = workflow_paths.source.join("fixtures").join(name);
    let read = |path: &Path| {
        read_json_file(path)?.decode().map_err(|cause| {
            Code::InvalidWorkflow.with_message(format!("{}: {cause}", path.display()))
        })
    };
    path.exists().then(|| read(&path)).transpose()
}

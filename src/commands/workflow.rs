//! The `workflow` command.

mod attended;
mod fixtures;
mod init;
pub mod input;
pub mod inspect;
mod progress;
mod register;
pub mod report;
pub mod run_registry;
mod unattended;

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args, Subcommand};
use midwatch_api::ops::{Environment, SessionOptions, TurnOptions};
use midwatch_api::workflow::{self, AdvanceOptions, GetStatus, StepAnswer, StepResponse};
use midwatch_api::{Code, HumanDuration, IdempotencyKey, Result, RunId, Sequence};
use midwatch_workflow::driver::DriverAction;
use midwatch_workflow::protocol::ResponseEnvelope;
use midwatch_workflow::{
    CreateRunParams, DriverOptions, RunLogReader, RunPaths, State, WorkflowPaths, bind_answer,
};

use self::attended::AttendedRunner;
use self::input::{parse_json_argument, read_json_file};
use super::run::{RuleArgs, SessionArgs};
use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::run_view::{self, RunLocation};
use crate::ui::{self, DIM, Format, apply_style};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Workflow {
    /// Create a workflow to start from
    Init(init::Init),
    /// Start a run, and take it to its end or to the first step that needs someone
    ///
    /// With --agent it runs unattended: agent steps become turns, and questions go to the inbox.
    Run(Box<Run>),
    /// Answer a run's open step, and continue
    Respond(Respond),
    /// Answer with a whole response envelope, and continue
    Resume {
        #[command(flatten)]
        advance: Advance,
        /// The envelope: run_id, sequence, request_id, status and result
        #[arg(long, value_name = "FILE")]
        #[expect(clippy::doc_markdown, reason = "it is shown as help")]
        response: PathBuf,
    },
    /// Continue a run that has stopped, or follow one that is in progress
    Continue(Advance),
    /// Print a run's open request, or how it ended
    Pending(Target),
    /// Check that the program, as it is now, retraces a run; nothing is performed
    Replay(Target),
    /// Print a run's timeline
    Inspect(Target),
    /// List a workflow's runs or, outside one, the latest of all workflows; oldest first
    #[command(alias = "list")]
    Ls(inspect::Ls),
    /// End a run and its commands
    Cancel(Target),
    /// Run a workflow with the answers in its fixtures
    Test(fixtures::Test),
    /// Let coding agents find and drive a workflow, as a skill
    Register(register::Register),
    /// Remove the logs of old runs that have ended
    Prune(inspect::Prune),
}

#[derive(Args)]
pub struct Run {
    /// The workflow's directory
    #[arg(id = "folder", value_name = "DIR")]
    directory: PathBuf,
    /// The run's input: a file of JSON, or - for standard input
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Print the run's id and return; the run continues
    #[arg(long, short)]
    detach: bool,
    #[command(flatten)]
    runs: RunsDirectoryArg,
    #[command(flatten)]
    timeout_arg: ProgramTimeoutArg,
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    rules: RuleArgs,
}

#[derive(Args)]
#[command(group(ArgGroup::new("answer").required(true)))]
pub struct Respond {
    #[command(flatten)]
    advance: Advance,
    /// The answer to a question
    #[arg(long, group = "answer", allow_hyphen_values = true)]
    value: Option<String>,
    /// The result of an agent step, or - to read it from standard input
    #[arg(long, group = "answer", value_name = "JSON", allow_hyphen_values = true)]
    result_json: Option<String>,
    /// The number of the step that this answers [default: the oldest open one]
    #[arg(long, value_name = "SEQ")]
    at: Option<u64>,
}

#[derive(Args)]
pub struct Advance {
    #[command(flatten)]
    target: Target,
    /// Continue although the workflow's source has changed
    #[arg(long)]
    accept_new_digest: bool,
    /// Run a command that was interrupted again
    #[arg(long)]
    rerun: bool,
    #[command(flatten)]
    timeout_arg: ProgramTimeoutArg,
}

#[derive(Args)]
pub struct Target {
    /// A run's id or a unique prefix of it, or an unattended run's name
    id: String,
    /// The workflow's directory; needed only for a run that was not started in this home
    #[arg(long, value_name = "DIR")]
    skill: Option<PathBuf>,
    #[command(flatten)]
    runs: RunsDirectoryArg,
}

#[derive(Args)]
struct RunsDirectoryArg {
    /// Where runs are kept [default: .yield/runs in the workflow's directory]
    #[arg(long, value_name = "DIR")]
    runs_dir: Option<PathBuf>,
}

#[derive(Args)]
struct ProgramTimeoutArg {
    /// How long the program may take to ask for its next step [default: 5m]
    #[arg(long, value_name = "DURATION")]
    program_timeout: Option<HumanDuration>,
}

impl Workflow {
    pub fn run(self, format: Format) -> Result<Exit> {
        match self {
            Self::Init(command) => command.run(format),
            Self::Run(command) => command.run(format),
            Self::Respond(command) => command.run(format),
            Self::Resume { advance, response } => {
                let envelope =
                    read_json_file(&response)?.decode::<ResponseEnvelope>().map_err(|cause| {
                        Code::Usage.with_message(format!(
                            "{} is not a response: {cause}",
                            response.display()
                        ))
                    })?;
                advance.run(format, |_| Some(envelope.into()))
            }
            Self::Continue(advance) => advance.run(format, |_| None),
            Self::Pending(target) => inspect::print_pending(&target.locate_run()?, format),
            Self::Replay(target) => attended::replay_run(&target.locate_run()?, format),
            Self::Inspect(target) => inspect::print_timeline(&target.locate_run()?, format),
            Self::Ls(command) => command.run(format),
            Self::Cancel(target) => inspect::cancel_run(&target.locate_run()?, format),
            Self::Test(command) => command.run(format),
            Self::Register(command) => command.run(format),
            Self::Prune(command) => command.run(format),
        }
    }
}

impl Run {
    fn run(self, format: Format) -> Result<Exit> {
        let workflow_paths = self.runs.resolve_paths(&self.directory)?;
        let working_directory = paths::get_current_directory()?;
        let input = self.input.as_deref().map(read_json_file).transpose()?;
        let (session, rules) =
            (SessionOptions::try_from(self.session)?, TurnOptions::from(self.rules));
        let (program_timeout, environment) =
            (self.timeout_arg.program_timeout, Environment::from_process());
        if session.agent.is_some() {
            let (key, source, runs, environment) = (
                IdempotencyKey::random(),
                workflow_paths.source,
                Some(workflow_paths.runs),
                Some(environment),
            );
            let start = workflow::Start {
                key,
                source,
                directory: working_directory,
                runs_directory: runs,
                input,
                session,
                rules,
                program_timeout,
                environment,
            };
            return unattended::start_run(&start, self.detach, format);
        }
        let is_default = |actual: serde_json::Value, default: serde_json::Value| actual == default;
        if !is_default(serde_json::json!(session), serde_json::json!(SessionOptions::default()))
            || rules
                != (TurnOptions {
                    verify: rules.verify.clone(),
                    no_verify: rules.no_verify,
                    ..TurnOptions::default()
                })
        {
            let error = Code::Usage.with_message("the options of sessions and turns need --agent");
            return Err(error.hint("Without it, you answer the agent steps yourself."));
        }
        let intent = CreateRunParams {
            working_directory: Some(working_directory),
            input,
            verify: rules.verify,
            ..CreateRunParams::default()
        };
        let run_paths = midwatch_workflow::create_run(&workflow_paths, intent, &environment)?;
        run_registry::register_run(&run_paths);
        let options = DriverOptions {
            overrides: AdvanceOptions { program_timeout, ..AdvanceOptions::default() },
            ..DriverOptions::default()
        };
        if self.detach {
            return attended::start_detached(&run_paths, options, format);
        }
        print_run_header(run_paths.id, &workflow_paths.source);
        AttendedRunner::new(RunLogReader::open(&run_paths)?, options, format)?
            .run_until_blocked(DriverAction::Advance(None))
    }
}

/// Prints the run's `id` before the run starts, so that the user has it even if this process is
/// killed.
fn print_run_header(id: workflow::WorkflowRunId, source: &Path) {
    let name = source.file_name().unwrap_or_default().to_string_lossy();
    ui::write_stderr(&format!(
        "{}\n",
        apply_style(DIM, format_args!("{id} · {}", ui::escape_single_line(&name)))
    ));
}

impl Respond {
    fn run(self, format: Format) -> Result<Exit> {
        let answer = match self.result_json {
            Some(text) => StepAnswer::Result(parse_json_argument("--result-json", &text)?),
            None => StepAnswer::Value(self.value.unwrap_or_default()),
        };
        self.advance.run(format, |state| {
            Some(match self.at {
                Some(sequence) => StepResponse::new(Sequence(sequence), answer),
                None => bind_answer(state, answer),
            })
        })
    }
}

impl Advance {
    /// `response` receives the run's state as read before the lock is acquired.
    fn run(
        self,
        format: Format,
        response: impl FnOnce(&State) -> Option<StepResponse>,
    ) -> Result<Exit> {
        let Self { target, accept_new_digest, rerun, timeout_arg } = self;
        let advance_options = AdvanceOptions {
            accept_new_digest,
            rerun,
            program_timeout: timeout_arg.program_timeout,
        };
        let reader = RunLogReader::open(&target.locate_run()?)?;
        let response = response(reader.state());
        if reader.state().is_unattended() {
            return unattended::advance_run(&reader, response, advance_options, format);
        }
        AttendedRunner::new(
            reader,
            DriverOptions { overrides: advance_options, ..DriverOptions::default() },
            format,
        )?
        .run_until_blocked(DriverAction::Advance(response))
    }
}

impl Target {
    fn locate_run(&self) -> Result<RunPaths> {
        let found = self
            .runs
            .resolve_paths(self.skill.as_deref().unwrap_or(Path::new(".")))?
            .find_run(self.id.trim());
        match found {
            Err(error) if error.code == Code::UnknownId && self.skill.is_none() => {
                self.find_in_home()?.ok_or(error)
            }
            found => found,
        }
    }

    /// Looks up `self.id` among the runs that are registered in the home.
    fn find_in_home(&self) -> Result<Option<RunPaths>> {
        let mut daemon = Connection::open()?;
        // Do not start the daemon if the home has no database and no matching registry entry.
        let has_runs = daemon.home.database_path().exists()
            || run_registry::find_by_prefix(&daemon.home, &self.id).next().is_some();
        match has_runs.then(|| run_view::find_run(&mut daemon, &self.id)) {
            Some(Ok(RunLocation::Attended(run_paths))) => Ok(Some(run_paths)),
            Some(Ok(RunLocation::Daemon(RunId::Workflow(run)))) => {
                let workflow::WorkflowSnapshot { source, runs_directory: runs, .. } =
                    daemon.call(&GetStatus { run })?;
                Ok(Some(WorkflowPaths { source, runs }.run_paths(run)))
            }
            Some(Err(error)) if error.code != Code::UnknownId => Err(error),
            _ => Ok(None),
        }
    }
}

impl RunsDirectoryArg {
    fn resolve_paths(&self, source: &Path) -> Result<WorkflowPaths> {
        WorkflowPaths::new(source, self.runs_dir.as_deref())
    }
}

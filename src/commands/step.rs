//! `step`: the SDK of shell workflows.

use std::env;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;

use clap::Subcommand;
use midwatch_api::workflow::{CompletionStatus, WorkflowCompletion};
use midwatch_api::{Context, HumanDuration, RawJson, Result};
use midwatch_process::is_exec_failure;
use midwatch_workflow::native::{ProgramCall, WORKING_DIRECTORY_VARIABLE, to_shell_exit_code};
use midwatch_workflow::protocol::{
    AgentPayload, Choice, CommandPayload, CommandResult, Question, QuestionResult, Request, Sleep,
    StepPayload,
};

use super::workflow::input::{parse_json_argument, read_json_file};
use crate::exit::Exit;
use crate::ui::{self, Format};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Step {
    /// Run a shell command once: print what it printed, and exit as it did
    Run {
        /// Names the step, which is how a replay finds it
        id: String,
        /// It runs in the directory where the run was started
        command: String,
        /// How long it may run [default: 10m]
        #[arg(long, value_name = "DURATION")]
        timeout: Option<HumanDuration>,
        /// It may run again unasked after an interruption
        #[arg(long)]
        retry_safe: bool,
    },
    /// Have an agent do something, and print its result
    Agent {
        /// Names the step, which is how a replay finds it
        id: String,
        /// What the agent is to do
        #[arg(allow_hyphen_values = true)]
        instruction: String,
        /// A JSON Schema that the result must fit
        #[arg(long, value_name = "FILE")]
        schema: Option<PathBuf>,
        /// JSON to show the agent, or - to read that from standard input
        #[arg(long, value_name = "JSON")]
        context: Option<String>,
        /// The agent to use in place of the run's
        #[arg(long)]
        agent: Option<String>,
        /// Steps that give the same name share a conversation
        #[arg(long, value_name = "NAME")]
        session: Option<String>,
        /// A shell command that must pass before the result counts
        #[arg(long, value_name = "CMD", alias = "verify")]
        check: Option<String>,
    },
    /// Ask a person, and print the answer
    Ask {
        /// Names the step, which is how a replay finds it
        id: String,
        /// What to ask
        #[arg(allow_hyphen_values = true)]
        question: String,
        /// An answer to choose; can be repeated
        #[arg(long = "option", value_name = "VALUE")]
        options: Vec<String>,
    },
    /// Record a claim as true if a test succeeds, or else end the run as failed
    Require {
        /// What the test shows, such as 'the tests are unchanged'
        claim: String,
        /// A program and its arguments, such as: test "$answer" = yes. It runs where commands do.
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        test: Vec<String>,
    },
    /// Wait for a length of time, across restarts
    Sleep {
        /// Names the step, which is how a replay finds it
        id: String,
        /// Such as 90s or 1h30m
        duration: HumanDuration,
    },
    /// Print the run's input, or one field of it; exit with 1 if that is absent
    Input {
        /// A field's name, or a JSON pointer such as /release/version
        field: Option<String>,
    },
    /// Complete the run with a result, as the program's last act
    Done {
        /// JSON, or - to read that from standard input
        result: String,
    },
    /// End the run, because it cannot continue
    Block {
        /// What stands in its way
        reason: String,
    },
    /// End the run, because it should not continue
    Refuse {
        /// Why it should not
        reason: String,
    },
}

impl Step {
    pub fn run(self, format: Format) -> Result<Exit> {
        let request_step =
            |id, work, schema| ProgramCall::Step(Request::new(id, &work, schema)).send();
        let end_run = |ending| ProgramCall::End(ending).send().map(drop);
        match self {
            Self::Run { id, command, timeout, retry_safe } => {
                let timeout_seconds = timeout.map(|timeout| timeout.as_duration().as_secs_f64());
                return run_command_step(
                    id,
                    CommandPayload { command, timeout_seconds, retry_safe },
                    format,
                );
            }
            Self::Agent { id, instruction, schema, context, agent, session, check } => {
                let context =
                    context.map(|text| parse_json_argument("--context", &text)).transpose()?;
                let schema = schema.as_deref().map(read_json_file).transpose()?;
                let work = StepPayload::Agent(AgentPayload {
                    instruction,
                    context,
                    agent,
                    session,
                    check,
                });
                print_value(&request_step(id, work, schema)?, format);
            }
            Self::Ask { id, question, options } => {
                let options =
                    options.into_iter().map(|value| Choice { value, label: None }).collect();
                let answer =
                    request_step(id, StepPayload::Question(Question { question, options }), None)?;
                print_value(
                    &RawJson::from_value(
                        &answer.decode::<QuestionResult>().context("read the answer")?.value,
                    ),
                    format,
                );
            }
            Self::Require { claim, test } => check_requirement(&claim, &test)?,
            Self::Sleep { id, duration } => {
                drop(request_step(id, StepPayload::Sleep(Sleep { duration }), None)?);
            }
            Self::Input { field } => {
                match select_field(ProgramCall::Input.send()?, field.as_deref()) {
                    Some(value) => print_value(&value, format),
                    None => return Ok(Exit::Error),
                }
            }
            Self::Done { result } => {
                let result = Some(parse_json_argument("the result", &result)?);
                end_run(WorkflowCompletion {
                    status: CompletionStatus::Completed,
                    result,
                    reason: None,
                })?;
            }
            Self::Block { reason } => end_run(CompletionStatus::Blocked.with_reason(reason))?,
            Self::Refuse { reason } => end_run(CompletionStatus::Refused.with_reason(reason))?,
        }
        Ok(Exit::Done)
    }
}

fn run_command_step(id: String, work: CommandPayload, format: Format) -> Result<Exit> {
    let json =
        ProgramCall::ShellStep(Request::new(id, &StepPayload::Command(work), None)).send()?;
    let result: CommandResult = json.decode().context("read the command's result")?;
    match format {
        Format::Json => print_value(&json, format),
        Format::Text => ui::write_stdout_plain(&result.stdout),
    }
    ui::write_stderr(&result.stderr);
    std::process::exit(to_shell_exit_code(&result).into())
}

/// Runs `test` only if the run log has no recorded result for it.
fn check_requirement(claim: &str, test: &[String]) -> Result<()> {
    let report_result =
        |passed| ProgramCall::Test { claim: claim.to_owned(), test: test.to_vec(), passed }.send();
    if let ("null", [program, arguments @ ..]) = (report_result(None)?.as_str(), test) {
        // Run through the shell, because `test` and `[` are shell builtins.
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#""$0" "$@""#, program]).args(arguments);
        env::var_os(WORKING_DIRECTORY_VARIABLE).map(|directory| shell.current_dir(directory));
        let stderr = std::io::stderr().as_fd().try_clone_to_owned().context("run the test")?;
        let code = shell.stdout(stderr).status().context("run the test")?.code();
        if code.is_some_and(is_exec_failure) {
            ui::print_warning("give the test's program and its arguments as separate words");
        }
        report_result(Some(code == Some(0)))?;
    }
    Ok(())
}

fn select_field(input: RawJson, field: Option<&str>) -> Option<RawJson> {
    let path: Vec<_> = match field.map(|field| (field, field.strip_prefix('/'))) {
        Some((_, Some(pointer))) => pointer
            .split('/')
            .map(|segment| segment.replace("~1", "/").replace("~0", "~"))
            .collect(),
        Some((name, None)) => vec![name.to_owned()],
        None => Vec::new(),
    };
    let get_child = |value: RawJson, name: String| match value.decode::<Vec<RawJson>>() {
        Ok(items) => items.into_iter().nth(name.parse().ok()?),
        Err(_) => value.decode::<std::collections::HashMap<String, RawJson>>().ok()?.remove(&name),
    };
    path.into_iter().try_fold(input, get_child).filter(|value| value.as_str() != "null")
}

/// Prints a JSON string without quotes, unless `format` is `Format::Json`.
fn print_value(value: &RawJson, format: Format) {
    let text = if format == Format::Json { value.to_string() } else { value.to_display_text() };
    ui::write_stdout_plain(&(text + "\n"));
}

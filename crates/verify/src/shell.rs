//! Running the user's shell commands: setup, checks and conditions.

use std::path::PathBuf;
use std::sync::Arc;

use anstream::adapter::strip_str;
use midwatch_api::evidence::TestReport;
use midwatch_api::ops::Environment;
use midwatch_api::text::{describe_exit, has_omission_note, truncate_to_tail};
use midwatch_api::{Code, Context, HumanDuration, Result};
use midwatch_evidence::{REPORT_VARIABLES, parse_report, remove_verbose_lines};
use midwatch_git::read_checkout_secrets;
use midwatch_process::{CapturedStreams, OutputTail, Owner, SupervisedChild};
use midwatch_redact::{get_redactor, read_file_secrets, register_environment, register_secrets};
use midwatch_sandbox::Sandbox;

use crate::{Failure, run_blocking};

/// How much of the end of a command's output is kept.
pub const MAX_OUTPUT_BYTES: usize = 8 * 1024;

/// How much of a check's output is searched for test reports.
const MAX_CAPTURED_BYTES: usize = 16 << 20;

/// Where and how shell commands run.
#[derive(Debug, Clone)]
pub struct Shell {
    /// The working directory.
    pub directory: PathBuf,
    /// The complete environment of each command.
    pub environment: Arc<Environment>,
    /// Marks the processes, which denies them the user's rights over the daemon and lets a new
    /// daemon terminate them.
    pub owner: Owner,
    /// The sandbox that confines each command, if it has a policy.
    pub sandbox: Sandbox,
    /// Files, such as a copied `.env`, whose secrets are redacted in the output.
    pub secret_files: Vec<PathBuf>,
    /// The time limit of each command.
    pub timeout: HumanDuration,
}

/// How a command ended.
#[derive(Debug, Clone)]
pub struct CommandOutput {
    /// The command line that was run.
    pub command: String,
    /// `None` if the command timed out.
    pub exit_code: Option<i32>,
    /// The end of its standard output and standard error, without secrets or color codes.
    pub output: String,
    /// What the test runners in the whole output of a check reported.
    pub report: Option<TestReport>,
}

impl Shell {
    /// Runs `command`. Every process that it starts ends with it, or when this future is dropped.
    pub async fn run(&self, command: &str) -> Result<CommandOutput> {
        let (exit_code, output) = self.capture_output(command, &[], MAX_OUTPUT_BYTES).await?;
        let output = to_plain_text(&get_redactor().decode_output(&output));
        Ok(CommandOutput { command: command.to_owned(), exit_code, output, report: None })
    }

    /// Like [`run`](Self::run), but asks test runners to list their tests, and reads their reports.
    pub async fn run_check(&self, command: &str) -> Result<CommandOutput> {
        let (exit_code, output) =
            self.capture_output(command, REPORT_VARIABLES, MAX_CAPTURED_BYTES).await?;
        let command = command.to_owned();
        run_blocking(move || {
            Ok(CommandOutput::new(&command, exit_code, &get_redactor().decode_output(&output)))
        })
        .await
    }

    /// Runs `command` with each of `flags` appended to its variable. Returns the exit code, and the
    /// last `capacity` bytes of the output. The secrets that it can print are registered on return.
    async fn capture_output(
        &self,
        command: &str,
        flags: &[(&str, &str)],
        capacity: usize,
    ) -> Result<(Option<i32>, OutputTail)> {
        let child = self.sandbox.build_shell_command(command).and_then(|mut shell| {
            self.environment.apply(&mut shell, &self.directory);
            for (name, flag) in flags {
                shell.env(
                    name,
                    format!("{} {flag}", self.environment.get(name).unwrap_or_default()).trim(),
                );
            }
            self.owner.tag_command(&mut shell);
            SupervisedChild::spawn(shell, CapturedStreams::StdoutAndStderr, capacity)
        });
        let child =
            child.context(format_args!("run `{command}` in {}", self.directory.display()))?;
        let (output, registered) = tokio::join!(
            child.wait_with_output(self.timeout.as_duration()),
            self.register_secrets()
        );
        registered.map(|()| output)
    }

    async fn register_secrets(&self) -> Result<()> {
        register_environment(&self.environment);
        let (directory, files) = (self.directory.clone(), self.secret_files.clone());
        let read =
            move || Ok([read_file_secrets(files), read_checkout_secrets(&directory)].concat());
        run_blocking(read).await.map(register_secrets)
    }
}

/// Returns `output` without color codes and secrets. A color code may split a secret, so it goes first.
fn to_plain_text(output: &str) -> String {
    get_redactor().redact(&strip_str(output).to_string()).into_owned()
}

impl CommandOutput {
    /// Reads the test reports in a check's `output`, and keeps only its end. An output whose start was
    /// omitted has no report, because its counts would be too low.
    pub fn new(command: &str, exit_code: Option<i32>, output: &str) -> Self {
        let output = to_plain_text(output);
        let report = if has_omission_note(&output) { None } else { parse_report(&output) };
        let output = truncate_to_tail(&remove_verbose_lines(&output), MAX_OUTPUT_BYTES);
        Self { command: command.to_owned(), exit_code, output, report }
    }

    /// Returns whether the command exited with 0.
    pub fn is_success(&self) -> bool {
        self.exit_code == Some(0)
    }

    /// Describes how the command ended, as an error with `code`.
    pub fn to_failure(&self, code: Code) -> Failure {
        let error =
            code.with_message(format!("`{}` {}", self.command, describe_exit(self.exit_code)));
        let output = Some(self.output.trim_end()).filter(|output| !output.is_empty());
        Failure { error, output: output.map(str::to_owned) }
    }
}

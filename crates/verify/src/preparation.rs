//! Making a new checkout ready to run the project: `copy`, then `setup`.

use std::path::PathBuf;

use midwatch_api::ops::Environment;
use midwatch_api::{Context, Result};
use midwatch_git::Git;
use midwatch_sandbox::Denial;
use midwatch_setup::{Checkout, SetupPlan};

use crate::{CommandOutput, Shell, copy, run_blocking};

/// How many denials are appended to the output of a command.
const MAX_LISTED_DENIALS: usize = 5;

/// How to prepare one checkout, which is an agent's worktree or that of a check.
#[derive(Debug)]
pub struct Preparation {
    /// The checkout to prepare, and the user's checkout that it derives from.
    pub checkout: Checkout,
    /// The git runner of this checkout.
    pub git: Git,
    /// The git runner of the user's checkout, with the user's unmodified environment.
    pub source: Git,
    /// Runs commands in the checkout. Its environment is replaced.
    pub shell: Shell,
    /// The config's `setup`.
    pub setup: Option<String>,
    /// The config's `copy`.
    pub copy: Vec<String>,
    /// Whether the project runs in a container, which runs `setup` itself.
    pub is_containerized: bool,
}

/// The result of preparing a checkout.
#[derive(Debug, Default)]
pub struct SetupReport {
    /// One line for the user per setup decision or warning.
    pub descriptions: Vec<String>,
    /// The files that the `copy` patterns selected, relative to the checkout's root.
    pub copied_files: Vec<PathBuf>,
    /// `false` if the project needs no setup, so that the checkout is as it was.
    pub has_written_files: bool,
    /// The command at which setup stopped, if one did not succeed.
    pub failed_command: Option<CommandOutput>,
}

impl Preparation {
    /// Copies the user's ignored files, and runs the configured or inferred setup.
    pub async fn run(&self) -> Result<SetupReport> {
        let selection = copy::select_files(&self.source, &self.copy).await?;
        let (checkout, files) = (self.checkout.clone(), selection.files.clone());
        let (environment, setup) = (self.source.environment().clone(), self.setup.clone());
        let is_containerized = self.is_containerized;
        let plan = run_blocking(move || {
            copy::create_directory_within(&checkout.root, &checkout.prefix)
                .context("create the task's directory")?;
            copy::copy_files(&checkout.source, &checkout.root, &files)?;
            if is_containerized {
                return Ok(SetupPlan::default());
            }
            checkout.prepare(&environment, setup.as_deref())
        });
        let SetupPlan { commands, mut descriptions } = plan.await?;
        let has_written_files =
            !(commands.is_empty() && descriptions.is_empty() && selection.files.is_empty());
        descriptions.extend(selection.warnings);

        let mut report = SetupReport {
            descriptions,
            copied_files: selection.files,
            has_written_files,
            failed_command: None,
        };
        if !commands.is_empty() {
            self.git.guard_stash(None).await?;
        }
        for command in commands {
            let shell = Shell { directory: command.directory, ..self.create_shell() };
            let (output, _) = append_denials(&shell, shell.run(&command.script).await?);
            if !output.is_success() {
                report.failed_command = Some(output);
                break;
            }
        }
        Ok(report)
    }

    /// Returns the user's environment, with every path into their checkout redirected to this one.
    pub fn redirect_environment(&self) -> Environment {
        if self.is_containerized {
            return (**self.source.environment()).clone();
        }
        let mut environment = self.checkout.redirect_environment(self.source.environment());
        midwatch_git::enable_stash_guards(&mut environment);
        environment
    }

    /// Returns `command` with every path into the user's checkout redirected to this one.
    pub fn redirect_command(&self, command: &str) -> String {
        if self.is_containerized {
            return command.to_owned();
        }
        self.checkout.redirect_command(command, self.source.environment())
    }

    pub(crate) fn create_shell(&self) -> Shell {
        Shell { environment: self.redirect_environment().into(), ..self.shell.clone() }
    }
}

/// Appends to `result`, of a command in `shell`, a line with what the sandbox denied. Also returns
/// those denials.
pub(crate) fn append_denials(
    shell: &Shell,
    mut result: CommandOutput,
) -> (CommandOutput, Vec<Denial>) {
    let mut denials = shell.sandbox.take_denials(&result.output);
    denials.truncate(MAX_LISTED_DENIALS);
    if !denials.is_empty() {
        let descriptions: Vec<_> = denials.iter().map(Denial::format_with_setting).collect();
        let note = format!("midwatch: the sandbox denied: {}", descriptions.join("; "));
        result.output = format!("{}\n{note}\n", result.output.trim_end());
    }
    (result, denials)
}

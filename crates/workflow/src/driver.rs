//! The driver: a process that advances one run under a reaper, even if its caller exits.
//!
//! It reads one [`DriverRequest`] on standard input, and writes one [`DriverResponse`] per line on
//! standard output.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use midwatch_api::workflow::StepResponse;
use midwatch_api::{Code, Context, Error, Result, clock};
use midwatch_process::reaper::ExitPolicy;
use midwatch_process::{crash_point, find_own_executable};
use midwatch_sandbox::{Sandbox, SandboxPolicy};
use serde::{Deserialize, Serialize};

use crate::answer_file::{self, SubmitResult};
pub use crate::command::{RUN_VARIABLE, SOURCE_VARIABLE};
use crate::{DriverOptions, Run, RunPaths};

/// The first argument that makes the binary a driver.
pub const ROLE: &str = "__drive";

/// The input of a driver process.
#[derive(Debug, Serialize, Deserialize)]
pub struct DriverRequest {
    /// The run to operate on.
    #[serde(rename = "place")]
    pub paths: RunPaths,
    /// What the driver does with the run.
    #[serde(rename = "errand")]
    pub action: DriverAction,
    /// The options that apply while the driver holds the run's lock.
    pub options: DriverOptions,
    /// The sandbox policy of the run's commands, if its agents are sandboxed.
    #[serde(rename = "confinement")]
    pub sandbox_policy: Option<SandboxPolicy>,
}

/// The operation that a driver performs.
#[derive(Debug, Serialize, Deserialize)]
pub enum DriverAction {
    /// Records the response, if there is one, and runs the program until it ends or waits.
    Advance(Option<StepResponse>),
    /// Runs the program against the log, without performing or recording any step.
    Replay,
}

/// A progress message from a driver to its caller.
#[derive(Debug, Serialize, Deserialize)]
pub enum DriverResponse {
    /// The response, if there was one, is durable. `is_repeat` is whether it was already recorded.
    #[serde(rename = "Admitted")]
    Accepted { is_repeat: bool },
    /// The driver has finished and released the run's lock.
    Finished(Result<()>),
}

/// Returns the command that starts a driver. When it exits, all processes of the run have ended.
pub fn build_command(paths: &RunPaths) -> Result<Command> {
    let reaper = find_own_executable()
        .and_then(|program| ExitPolicy::KillDescendants.build_command(program));
    let mut command = reaper.context("start a driver")?;
    command.arg(ROLE).arg(paths.id.to_string()).current_dir("/");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(paths.open_output()?);
    Ok(command)
}

impl Run {
    /// Returns a command that runs `program` as the run's own program, whose files are in `scratch`.
    /// It is confined if the run has a private network; `--sandbox` alone covers only its commands.
    pub(crate) fn build_program_command(
        &self,
        program: impl AsRef<OsStr>,
        scratch: &Path,
    ) -> io::Result<Command> {
        if self.sandbox.has_namespaces() {
            self.sandbox.clone().with_writable_path(scratch).build_command(program)
        } else {
            Ok(Command::new(program))
        }
    }
}

/// Returns the error for a driver that exited without sending [`DriverResponse::Finished`].
pub fn driver_lost_error() -> Error {
    Code::DriverLost.with_message("the run's driver was killed")
}

/// The entry point of a driver process. It fails only if the request cannot be read.
pub fn main() -> Result<()> {
    let request = io::read_to_string(io::stdin()).context("read the driver request")?;
    let request = serde_json::from_str(&request).context("read the driver request")?;
    send_response(&DriverResponse::Finished(handle_request(request)));
    Ok(())
}

fn handle_request(
    DriverRequest { paths, mut action, options, mut sandbox_policy }: DriverRequest,
) -> Result<()> {
    let mut run = lock_run(&paths, &mut action, options)?;
    if let Some(policy) = &mut sandbox_policy {
        // A program may build itself in its own directory.
        policy.add_disposable_directory(&run.workflow.directory);
    }
    run.sandbox = Sandbox::new(sandbox_policy).context("create a temporary directory")?;
    run.log.write_lock_owner().context("write the driver's process id to the run's lock file")?;
    run.log.wait_for_disk_space();
    paths.clean_up_after_crash()?;
    let result = run_action(&mut run, action);
    result.and(paths.kill_orphans())
}

fn run_action(run: &mut Run, action: DriverAction) -> Result<()> {
    match action {
        DriverAction::Replay => run.replay(),
        DriverAction::Advance(response) => {
            // A deadline that expired while no driver was running takes effect before the answer.
            if response.is_some() && !run.state().list_due_sleeps(clock::now()).is_empty() {
                run.accept_response(None).and_then(|_| run.advance())?;
            }
            let is_repeat = run.accept_response(response.as_ref())?;
            if response.is_some() {
                crash_point("step.answered");
            }
            send_response(&DriverResponse::Accepted { is_repeat });
            run.advance()
        }
    }
}

/// Waits for the run's lock. If a running driver accepts the response in the meantime, the response
/// is removed from `action`.
fn lock_run(paths: &RunPaths, action: &mut DriverAction, options: DriverOptions) -> Result<Run> {
    // A new source digest requires a restart of the program, so a running driver cannot accept it.
    if let DriverAction::Advance(Some(response)) = action
        && !options.overrides.accept_new_digest
    {
        match answer_file::submit_answer(paths, response, options)? {
            SubmitResult::Locked(run) => return Ok(*run),
            SubmitResult::Accepted { is_repeat } => {
                send_response(&DriverResponse::Accepted { is_repeat });
            }
        }
        *action = DriverAction::Advance(None);
    }
    Run::lock(paths, options)
}

fn send_response(response: &DriverResponse) {
    // The caller may have exited. Ignore the error, because the log has the result.
    let _ = serde_json::to_string(response).map(|line| writeln!(io::stdout(), "{line}"));
}

//! Preparing a fresh checkout with the workspace's setup command.

use std::pin::pin;

use midwatch_api::{Code, Result, text};
use midwatch_redact::get_redactor;

use crate::check;
use crate::worker::Worker;

const MAX_ERROR_OUTPUT_BYTES: usize = 2048;

impl Worker {
    /// Runs `command` before the current turn starts. If `command` fails, the turn fails.
    pub async fn run_setup(&mut self, command: String) -> Result<()> {
        let checkout_root = midwatch_config::find_checkout_root(&self.state().spec.directory);
        let mut child = check::spawn_command(&command, checkout_root, &self.sandbox)?;
        let mut exit_code = None;
        {
            let mut exit = pin!(child.wait(self.limits.check.as_duration()));
            while exit_code.is_none() && self.state().get_runnable_turn().is_some() {
                exit_code = self.step(exit.as_mut()).await?;
            }
        }
        let output = get_redactor().redact_output(&child.terminate().await);
        let output = text::truncate_to_tail(output.trim_end(), MAX_ERROR_OUTPUT_BYTES);
        let exit_description = match exit_code {
            Some(Some(0)) => return Ok(()),
            Some(code) => text::describe_exit(code),
            None => "was cancelled".to_owned(),
        };
        let error = Code::SetupFailed
            .with_message(format!("the setup `{command}` {exit_description}:\n{output}"));
        self.pending_setup = Some(command);
        self.commit_events(self.state().finish_turn(Some(error), None))
    }
}

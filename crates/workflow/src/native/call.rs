//! The protocol of a native program: a Unix socket on which each line of JSON gets one reply line.
//! Steps that run in parallel use a connection each.

use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use midwatch_api::workflow::WorkflowCompletion;
use midwatch_api::{Code, Context, RawJson, Result};
use serde::{Deserialize, Serialize};

use crate::protocol::{CommandResult, Request};

/// The environment variable with the path of the socket.
pub const SOCKET_VARIABLE: &str = "MIDWATCH_STEP_SOCKET";

/// A request from a native program to its driver.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ProgramCall {
    /// The reply is the run's input.
    Input,
    /// The reply is the step's result. A program that has to be suspended is killed without a
    /// reply.
    Step(Request),
    /// A command step whose caller will exit with the [`to_shell_exit_code`] of its result.
    ShellStep(Request),
    /// Records a requirement. The reply is `true` if it passed; otherwise the run ends without a
    /// reply.
    Require {
        /// The text of the requirement.
        claim: String,
        /// Whether the requirement is met.
        passed: bool,
        /// Supporting data, of which only the digest is recorded.
        evidence: Option<RawJson>,
    },
    /// A requirement whose test runs only once. If `passed` is `None` and the log has no result,
    /// the reply is `null`: the caller then runs the test and calls again with `passed`.
    Test {
        /// The text of the requirement.
        claim: String,
        /// The test's command line.
        test: Vec<String>,
        /// The test's result, or `None` to query the recorded result.
        passed: Option<bool>,
    },
    /// Ends the run. Only a completion gets a reply, which lets the program clean up and exit.
    End(WorkflowCompletion),
}

impl ProgramCall {
    /// Sends the call from a process of a workflow's program, and blocks until the reply arrives.
    pub fn send(&self) -> Result<RawJson> {
        let socket = env::var_os(SOCKET_VARIABLE).ok_or_else(|| {
            let hint = "Start the workflow with `midwatch workflow run`. A step cannot take steps.";
            Code::Usage.with_message("only a workflow's program can take a step").hint(hint)
        })?;
        let exchange = || {
            let (mut stream, mut reply) = (UnixStream::connect(socket)?, String::new());
            stream.write_all((serde_json::to_string(self)? + "\n").as_bytes())?;
            BufReader::new(stream).read_line(&mut reply)?;
            io::Result::Ok(reply.parse()?)
        };
        exchange().context("reach the run's driver")
    }
}

/// Maps a command's result to a shell exit code: 124 for a timeout, and 137 for a signal.
pub fn to_shell_exit_code(result: &CommandResult) -> u8 {
    u8::try_from(result.exit_code).unwrap_or(if result.timed_out { 124 } else { 137 })
}

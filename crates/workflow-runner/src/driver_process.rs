//! Runs a driver process, which keeps running if the daemon dies.

use midwatch_api::ops::Environment;
use midwatch_api::{Code, Context, Result};
use midwatch_config::Home;
use midwatch_workflow::driver::{self, DriverRequest, DriverResponse};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::sync::mpsc;

use crate::runner::{MAX_LOST_DRIVERS, ReplySender, RunnerMessage};

/// Runs a driver for `request`, and returns its result once all its processes have exited. If the
/// driver accepts the request, `reply` is taken and sent to the runner through `message_tx`.
pub(super) async fn run_driver(
    home: &Home,
    request: &DriverRequest,
    environment: &Environment,
    message_tx: &mpsc::Sender<RunnerMessage>,
    reply: &mut Option<ReplySender>,
) -> Result<()> {
    let mut lost_count = 0;
    loop {
        let result =
            run_driver_once(home, request, environment, message_tx, reply, lost_count == 0).await;
        let is_lost = result.as_ref().is_err_and(|error| error.code == Code::DriverLost);
        // Only a new driver can determine whether one that died without reporting accepted the
        // response.
        if !is_lost || reply.is_none() || lost_count == MAX_LOST_DRIVERS {
            return result;
        }
        lost_count += 1;
    }
}

async fn run_driver_once(
    home: &Home,
    request: &DriverRequest,
    environment: &Environment,
    message_tx: &mpsc::Sender<RunnerMessage>,
    reply: &mut Option<ReplySender>,
    is_first: bool,
) -> Result<()> {
    let mut command = driver::build_command(&request.paths)?;
    command.env_clear().envs(&environment.0).env(Home::VARIABLE, home.path());
    // A run's commands may be written by an agent, so they do not get the user's permissions on the
    // daemon.
    home.workflows_owner().tag_command(&mut command);
    let mut reaper = Command::from(command).spawn().context("start a driver")?;
    let (Some(mut input), Some(output)) = (reaper.stdin.take(), reaper.stdout.take()) else {
        return Err(driver::driver_lost_error());
    };
    // If the write fails, the driver has exited, which is detected below by its missing response.
    let _ =
        input.write_all(&serde_json::to_vec(request).context("encode the driver request")?).await;
    drop(input);
    let (mut lines, mut result) =
        (BufReader::new(output).lines(), Err(driver::driver_lost_error()));
    while let Ok(Some(line)) = lines.next_line().await {
        match serde_json::from_str(&line).context("read the driver's response")? {
            DriverResponse::Accepted { is_repeat } => {
                let is_repeat = is_repeat && is_first;
                let (reply, accepts_new_digest) =
                    (reply.take(), request.options.overrides.accept_new_digest);
                let _ = message_tx
                    .send(RunnerMessage::DriverAccepted { is_repeat, accepts_new_digest, reply })
                    .await;
            }
            DriverResponse::Finished(finished) => result = finished,
        }
    }
    reaper.wait().await.context("wait for the driver").and(result)
}

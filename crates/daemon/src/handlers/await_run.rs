//! Waiting for a run of any kind, for callers that cannot follow a stream.

use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use midwatch_api::ops::{AwaitRun, Awaited, GetStatus, Operation, ReadLog, Resolve};
use midwatch_api::status::Progress;
use midwatch_api::task::ops::{GetTaskStatus, ReadTaskLog};
use midwatch_api::wait::{Action, Input, State};
use midwatch_api::{Context, HumanDuration, Result, RunId, Seq};
use midwatch_auth::Caller;
use midwatch_runtime::operation::{Handler, StreamHandler};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::daemon::Daemon;

/// Some MCP clients time out a call after one minute.
const DEFAULT_WAIT_TIMEOUT: HumanDuration = HumanDuration::from_seconds(50);

/// The fields that the snapshots of all run kinds share.
#[derive(Deserialize)]
struct StatusHeader {
    #[serde(flatten)]
    progress: Progress,
    seq: Seq,
}

impl Handler<AwaitRun> for Daemon {
    async fn handle(self: Arc<Self>, request: AwaitRun, caller: Caller) -> Result<Awaited> {
        let deadline = Instant::now() + request.wait.unwrap_or(DEFAULT_WAIT_TIMEOUT).as_duration();
        match self
            .clone()
            .handle(Resolve { target: request.run, directory: None }, caller)
            .await?
            .id
        {
            RunId::Task(task) => {
                let log = |after| ReadTaskLog { task, after, follow: true };
                let status =
                    wait_for_run(&self.tasks, caller, deadline, || GetTaskStatus { task }, log)
                        .await?;
                let output = self.tasks.load_task(task)?.task.result.map(|result| result.summary);
                Ok(Awaited { status, output })
            }
            RunId::Workflow(run) => {
                let mut snapshot = self.workflows.get_snapshot(run)?;
                while State::default().apply_input(Input::Snapshot(snapshot.progress)).1
                    != Action::Exit
                {
                    let changed =
                        self.workflows.wait_for_change(run, snapshot.seq, snapshot.revision);
                    let Ok(newer) = timeout_at(deadline, changed).await else { break };
                    snapshot = newer?;
                }
                let output = snapshot
                    .completion
                    .as_ref()
                    .and_then(|completion| Some(completion.result.as_ref()?.to_display_text()));
                Ok(Awaited {
                    status: serde_json::to_value(snapshot).context("encode the status")?,
                    output,
                })
            }
            RunId::Session(session) => {
                let turn = self.sessions.get_fresh_snapshot(session).await?.get_turn_number();
                let log = |after| ReadLog { session, after, follow: true };
                wait_for_run(&self.sessions, caller, deadline, || GetStatus { session, turn }, log)
                    .await?;
                let turn =
                    self.sessions.get_snapshot(session, turn)?.get_overriding_turn().or(turn);
                let snapshot = self.sessions.get_snapshot(session, turn)?;
                let output = self.sessions.read_reply_tail(&snapshot).await?;
                Ok(Awaited {
                    status: serde_json::to_value(snapshot).context("encode the status")?,
                    output,
                })
            }
        }
    }
}

/// Returns the run's snapshot once the run has ended or needs a person, or at `deadline`.
async fn wait_for_run<S: Operation, L: Operation>(
    service: &Arc<impl Handler<S> + StreamHandler<L>>,
    caller: Caller,
    deadline: Instant,
    build_status_request: impl Fn() -> S,
    build_log_request: impl Fn(Seq) -> L,
) -> Result<Value> {
    let mut events = pin!(None);
    loop {
        let snapshot =
            serde_json::to_value(service.clone().handle(build_status_request(), caller).await?);
        let snapshot = snapshot.context("encode the status")?;
        let StatusHeader { progress, seq } =
            StatusHeader::deserialize(&snapshot).context("read a status")?;
        if State::default().apply_input(Input::Snapshot(progress)).1 == Action::Exit {
            return Ok(snapshot);
        }
        if events.is_none() {
            events.set(Some(service.clone().stream(build_log_request(seq), caller)?));
        }
        let Some(mut events) = events.as_mut().as_pin_mut() else { return Ok(snapshot) };
        match timeout_at(deadline, events.try_next()).await {
            Ok(chunk) if Instant::now() < deadline => drop(chunk?),
            _ => return Ok(snapshot),
        }
    }
}

//! The worker: one process that owns one session's agent, and survives daemon restarts.
//!
//! One task owns the agent and the log. A turn is sequential code (open the conversation, prompt,
//! check, retry). Each wait in it goes through `Worker::step`, which also handles the daemon's
//! requests and the agent's messages, so a cancel or an answer never queues behind a prompt.

mod a2a_endpoint;
mod agent;
mod calls;
mod changes;
mod check;
mod conversation;
mod diff;
mod link;
mod permissions;
mod prompt_outcome;
mod quota;
mod recorder;
mod setup;
mod tools;
mod turn;
mod turn_timer;
mod updates;
mod worker;

use std::io::{self, Write};
use std::net::SocketAddr;

use midwatch_api::{Context, Result};
use midwatch_config::Home;
use midwatch_process::crash_point;
use midwatch_session::Log;
use midwatch_session::link::WorkerConfig;
use tokio::sync::mpsc;

use crate::calls::ToolCallQueue;
use crate::recorder::Recorder;
use crate::worker::Worker;

/// Reads the worker's configuration from stdin, and runs until the session parks or stops.
pub fn main() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("start a runtime")?;
    let result = runtime.block_on(async {
        let worker = create_worker().await;
        let startup_report = serde_json::to_string(&worker.as_ref().map(|(_, address)| address))
            .context("encode the startup report")?;
        // If the daemon has exited, the next daemon discovers this worker.
        let _ = writeln!(io::stdout(), "{startup_report}");
        Box::pin(worker?.0.serve()).await
    });
    // Do not wait for a scan of a large directory that may still be running.
    runtime.shutdown_background();
    result
}

async fn create_worker() -> Result<(Worker, Option<SocketAddr>)> {
    let mut config: WorkerConfig =
        serde_json::from_reader(io::stdin().lock()).context("read the worker's configuration")?;
    crash_point("worker.assigned");
    let home = Home::locate()?;
    let log = Log::open(&home.session_log_path(config.session))?;
    let recorder = Recorder::new(log, &config.launch.environment);
    let calls = ToolCallQueue::listen(&home, config.session, &config.tools)?;
    let (message_tx, message_rx) = mpsc::channel(8);
    let address = match config.a2a_endpoint.take() {
        Some(endpoint) => {
            Some(a2a_endpoint::listen(&home, endpoint, &recorder, message_tx.clone()).await?)
        }
        None => None,
    };
    link::listen(&home, &config, recorder.subscribe(), calls.clone(), message_tx)?;
    Ok((Worker::new(home, config, recorder, calls, message_rx)?, address))
}

/// Runs `work` on the blocking thread pool. Dropping the future does not cancel `work`.
fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await.context("join a blocking task") }
}

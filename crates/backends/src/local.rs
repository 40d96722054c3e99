//! A worker as a detached process under a reaper. Its labels are in a file next to its socket.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;
use midwatch_api::ops::Environment;
use midwatch_api::session::SessionSpec;
use midwatch_api::worker::LOCAL_BACKEND;
use midwatch_api::{Code, Context, Result, SessionId};
use midwatch_config::{Config, Home, Provider};
use midwatch_process::reaper::{ExitPolicy, GRACE_PERIOD};
use midwatch_process::{ProcessId, ProcessTree, crash_point, find_own_executable};
use midwatch_sandbox::SandboxPolicy;
use midwatch_session::link::{self, StartupResult, WorkerConfig};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::{Backend, Connection, CreateWorkerParams, WorkerLabels, WorkerRecords};

/// How long a worker may take to read its log and listen.
const START_TIMEOUT: Duration = Duration::from_mins(1);

/// The maximum number of consecutive starts of a worker that exits before it is ready.
const MAX_START_ATTEMPTS: u32 = 5;

pub(crate) struct LocalBackend {
    home: Home,
    records: WorkerRecords,
}

#[derive(Serialize, Deserialize)]
struct LocalRecord {
    #[serde(rename = "keeper")]
    reaper: ProcessId,
    task: String,
    #[serde(rename = "port")]
    a2a_address: Option<SocketAddr>,
}

impl LocalBackend {
    pub fn new(home: &Home) -> Self {
        Self { home: home.clone(), records: WorkerRecords::new(home, LOCAL_BACKEND) }
    }

    /// Starts a worker, and returns the address of its A2A endpoint, if it has one.
    pub async fn launch(
        &self,
        spec: &SessionSpec,
        worker_config: &WorkerConfig,
        environment: &Environment,
    ) -> StartupResult {
        let mut attempt_count = 0;
        loop {
            attempt_count += 1;
            let started = self.try_start(spec, worker_config, environment).await;
            let has_died =
                started.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe);
            let started = started.context("start a worker").flatten();
            if started.is_err() {
                self.stop(spec.id).await?;
            }
            if !has_died || attempt_count == MAX_START_ATTEMPTS {
                return started;
            }
        }
    }

    fn spawn_reaper(&self, worker: SessionId, environment: &Environment) -> io::Result<Child> {
        let stderr_path = self.home.session_directory(worker).join("worker.log");
        let mut command = ExitPolicy::KillDescendants.build_command(find_own_executable()?)?;
        command.arg(link::ROLE).arg(worker.to_string()).current_dir("/");
        command.env_clear().envs(&environment.0).env(Home::VARIABLE, self.home.path());
        self.home.session_owner(worker).tag_command(&mut command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.stderr(File::options().create(true).append(true).open(stderr_path)?);
        Command::from(command).spawn()
    }

    /// Starts one worker process, and returns its startup report.
    async fn try_start(
        &self,
        spec: &SessionSpec,
        worker_config: &WorkerConfig,
        environment: &Environment,
    ) -> io::Result<StartupResult> {
        let mut reaper = self.spawn_reaper(spec.id, environment)?;
        crash_point("worker.spawned");
        let (id, input, output) = (reaper.id(), reaper.stdin.take(), reaper.stdout.take());
        tokio::spawn(async move { reaper.wait().await });
        let (Some(reaper), Some(mut input), Some(output)) =
            (id.and_then(ProcessId::from_pid), input, output)
        else {
            return Err(build_exited_error());
        };
        let write_record = |address| {
            let record = LocalRecord { reaper, task: spec.get_worker_task(), a2a_address: address };
            fs::write(self.records.get_path(spec.id), link::encode_message(&record))
        };
        // A worker does nothing until it receives its configuration, so the record exists before
        // any work starts.
        write_record(None)?;
        crash_point("worker.labelled");
        input.write_all(&serde_json::to_vec(worker_config)?).await?;
        drop(input);

        let mut lines = BufReader::new(output).lines();
        let line = tokio::time::timeout(START_TIMEOUT, lines.next_line()).await??;
        let ready = serde_json::from_str(&line.ok_or_else(build_exited_error)?)?;
        if let Ok(address @ Some(_)) = ready {
            write_record(address)?;
        }
        Ok(ready)
    }
}

/// Returns the error for a worker that exited. Its kind is that of a failed write to the worker's
/// stdin.
fn build_exited_error() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the worker process exited")
}

fn build_labels(id: SessionId, task: String, address: Option<SocketAddr>) -> WorkerLabels {
    WorkerLabels { id, task, url: address.map(|address| format!("http://{address}")) }
}

#[async_trait]
impl Backend for LocalBackend {
    fn records(&self) -> &WorkerRecords {
        &self.records
    }

    async fn validate_session(
        &self,
        spec: &SessionSpec,
        config: &Config,
        environment: &Environment,
    ) -> Result<()> {
        if spec.sandbox {
            SandboxPolicy::check_support().map_err(|cause| {
                let error =
                    Code::Usage.with_message(format!("this machine has no sandbox: {cause}"));
                error.hint("Use `--backend docker` instead.")
            })?;
        }
        // An unattended turn waits for a missing program instead, because no user would see the
        // error.
        if !spec.rules.unattended {
            Provider::from_spec(config, spec)?
                .resolve_program(&self.home, environment)?
                .find_executable()?;
        }
        Ok(())
    }

    async fn create(&self, params: CreateWorkerParams<'_>) -> Result<WorkerLabels> {
        let CreateWorkerParams { spec, environment, worker_config, .. } = params;
        let address = self.launch(spec, &worker_config, environment).await?;
        Ok(build_labels(spec.id, spec.get_worker_task(), address))
    }

    async fn list(&self, _: &Config) -> Result<Vec<WorkerLabels>> {
        let mut live = Vec::new();
        for id in self.records.list_ids()? {
            // A worker keeps running if its reaper is killed.
            if let Some(LocalRecord { reaper, task, a2a_address: address }) = self.records.read(id)
                && (reaper.is_alive() || matches!(self.connect(id).await, Ok(Some(_))))
            {
                live.push(build_labels(id, task, address));
            }
        }
        Ok(live)
    }

    async fn connect(&self, worker: SessionId) -> Result<Option<Box<dyn Connection>>> {
        use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotFound};
        match UnixStream::connect(self.home.worker_socket(worker)).await {
            Ok(stream) => Ok(Some(Box::new(stream))),
            // A reset means that the worker exited during the connection attempt.
            Err(cause)
                if matches!(cause.kind(), ConnectionRefused | ConnectionReset | NotFound) =>
            {
                Ok(None)
            }
            Err(cause) => {
                Err(Code::WorkerUnreachable.with_message(format!("cannot reach {worker}: {cause}")))
            }
        }
    }

    async fn stop(&self, worker: SessionId) -> Result<()> {
        if !self.records.contains(worker) {
            return Ok(());
        }
        let reaper = self.records.read(worker).map(|record: LocalRecord| record.reaper);
        let tree = ProcessTree::new(reaper, Some(self.home.session_owner(worker)));
        let ended = tokio::task::spawn_blocking(|| tree.terminate(GRACE_PERIOD))
            .await
            .map_err(io::Error::other);
        ended.flatten().context(format_args!("stop {worker}"))?;
        // A worker that never listened left no socket.
        let _ = fs::remove_file(self.home.worker_socket(worker));
        let _ = fs::remove_file(self.home.relay_socket(worker));
        self.records.remove(worker)
    }
}

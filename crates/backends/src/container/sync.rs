//! The daemon's side of the init protocol: sends the log and files to a container, and fetches them
//! back.

use std::cell::Cell;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use midwatch_api::event::{Check, Event, Record};
use midwatch_api::ops::Environment;
use midwatch_api::status::Outcome;
use midwatch_api::{Code, Context, Error, Result, Seq, SessionId, TreeId};
use midwatch_config::{ContainerSettings, Provider};
use midwatch_journal::{Journal, Reader};
use serde_json::value::{RawValue, to_raw_value};

use super::checkout::Checkout;
use super::protocol::{Channel, InitRequest, InitialFiles, PackedChanges, StartRequest};
use crate::{CreateWorkerParams, PullScope};

/// The maximum number of log bytes that are read from one response.
const MAX_LOG_BATCH_BYTES: u64 = 64 << 20;

pub(super) struct SyncClient<'a> {
    pub worker: SessionId,
    pub log_path: &'a Path,
    pub checkout: Option<&'a Checkout>,
    pub channel: &'a mut Channel,
}

/// Returns the description and the pack of the files for a new container.
pub(super) async fn pack_initial_files(
    checkout: Option<&Checkout>,
) -> Result<Option<(InitialFiles, File)>> {
    let Some(checkout) = checkout else { return Ok(None) };
    checkout.ensure_repository().await?;
    let snapshot = checkout.create_snapshot(None).await?;
    let pack = checkout.pack_shallow(&snapshot, None).await?;
    let (git_settings, working_directory) =
        (checkout.read_git_settings().await?, checkout.working_directory.clone());
    Ok(Some((InitialFiles { snapshot, git_settings, working_directory }, pack)))
}

impl SyncClient<'_> {
    /// Sends the start request, with the log and the files, to the init process.
    pub async fn start_worker(
        &mut self,
        params: CreateWorkerParams<'_>,
        settings: &ContainerSettings,
        public_url: Option<String>,
        initial_files: Option<(InitialFiles, File)>,
    ) -> Result<()> {
        let CreateWorkerParams { spec, config, environment, mut worker_config } = params;
        let workspace = config.get_workspace_settings(&spec.workspace);
        worker_config.limits.idle = settings.idle;
        worker_config.setup = workspace.setup;
        // The launch environment was computed for the host, and may contain variables that
        // `settings.env` does not allow.
        worker_config.launch.environment = Environment::default();
        if let Some(endpoint) = &mut worker_config.a2a_endpoint {
            endpoint.public_url = public_url;
        }
        let mut environment = environment.clone();
        environment.0.retain(|name, _| settings.env.contains(name));

        let (files, pack) = initial_files.unzip();
        // Record the shared snapshot first, so that any daemon that finds the worker knows the base
        // of its changes.
        if let Some((checkout, files)) = self.checkout.zip(files.as_ref()) {
            checkout.set_shared_snapshot(self.worker, &files.snapshot).await?;
        }
        let open = |path: &Path| File::open(path).context(format_args!("read {}", path.display()));
        let mut attachments = vec![open(self.log_path)?];
        attachments.extend(spec.script.as_deref().map(open).transpose()?);
        attachments.extend(pack);
        let mut copied_files = Vec::new();
        if let Some(checkout) = self.checkout {
            for file in checkout.find_copied_files(&workspace.copy).await? {
                attachments.push(open(&checkout.root.join(&file))?);
                copied_files.push(file);
            }
        }
        let has_script = spec.script.is_some();
        let request = StartRequest {
            worker_config,
            provider: Provider::from_spec(config, spec)?,
            environment,
            has_script,
            files,
            copied_files,
        };
        self.channel
            .send_request::<()>(&InitRequest::Start(Box::new(request)), &mut attachments)
            .await
    }

    /// Copies new log records. Files are fetched first, so a reader of `TurnEnded` finds the turn's
    /// changes.
    pub async fn pull_log(&mut self, scope: PullScope) -> Result<()> {
        let action = format!("write {}", self.log_path.display());
        let mut journal = Journal::open(self.log_path).context(&action)?;
        let mut last = read_last_seq(self.log_path).context(&action)?;
        while !matches!(scope, PullScope::Until(until) if until <= last) {
            let mut lines = self.fetch_log_lines(last).await?;
            let Some((newest, _)) = lines.last() else { break };
            last = newest.seq;
            for (record, _) in &lines {
                if let Event::CheckEnded(Check { passed: true, tree: Some(tree), .. }) =
                    &record.event
                {
                    propagate_connection_error(self.fetch_tree(tree).await)?;
                }
            }
            if lines.iter().any(|(record, _)| is_end_of_started_turn(record))
                && let Some(error) = propagate_connection_error(self.pull_changes().await)?
            {
                for (record, line) in
                    lines.iter_mut().filter(|(record, _)| is_end_of_started_turn(record))
                {
                    mark_turn_failed(record, error.clone());
                    *line = to_raw_value(record).context(&action)?;
                }
            }
            journal
                .append(&lines.iter().map(|(_, line)| line).collect::<Vec<_>>())
                .context(&action)?;
            if lines.iter().any(|(record, _)| record.event.is_lifecycle()) {
                journal.sync().context(&action)?;
            }
        }
        // A worker that died may have left changes that belong to no ended turn.
        if scope == PullScope::Everything
            && let Some(error) = propagate_connection_error(self.pull_changes().await)?
        {
            tracing::warn!("{}: {error}", self.worker);
        }
        Ok(())
    }

    async fn fetch_log_lines(&mut self, mut last: Seq) -> Result<Vec<LogLine>> {
        self.channel.send_request::<()>(&InitRequest::ReadLog(last), &mut []).await?;
        let lines =
            BufReader::new(self.channel.receive_file().await?.take(MAX_LOG_BATCH_BYTES)).lines();
        let parse_line = |line: std::io::Result<String>| {
            let line = RawValue::from_string(line.ok()?).ok()?;
            let record: Record = serde_json::from_str(line.get()).ok()?;
            last = last.next();
            (record.seq == last).then_some((record, line))
        };
        lines.map(parse_line).collect::<Option<_>>().ok_or_else(|| {
            let message = format!("the log in the container of {} is damaged", self.worker);
            Code::Storage
                .with_message(message)
                .hint(format!("Run `midwatch stop {}`.", self.worker))
        })
    }

    /// Stores the tree that a check ran on, as a local check does.
    async fn fetch_tree(&mut self, tree: &TreeId) -> Result<()> {
        let Some(checkout) = self.checkout else { return Ok(()) };
        let request =
            InitRequest::PackTree(tree.clone(), checkout.read_shared_snapshot(self.worker).await?);
        self.channel.send_request::<()>(&request, &mut []).await?;
        checkout.unpack(self.channel.receive_file().await?).await
    }

    async fn pull_changes(&mut self) -> Result<()> {
        let Some(checkout) = self.checkout else { return Ok(()) };
        let shared = checkout.read_shared_snapshot(self.worker).await?;
        let PackedChanges { snapshot, unmerged_commits } =
            self.channel.send_request(&InitRequest::Pack(shared.clone()), &mut []).await?;
        let pack = self.channel.receive_file().await?;
        if snapshot != shared || !unmerged_commits.is_empty() {
            checkout.unpack(pack).await?;
        }
        for commit in &unmerged_commits {
            checkout.save_unmerged_commit(self.worker, commit).await?;
        }
        let applied = async {
            if checkout.is_diverged(self.worker).await? {
                return Err(Code::Io.with_message("the previous turn's changes were not applied"));
            } else if snapshot == shared {
                return Ok(());
            }
            checkout.check_common_history(&shared, &snapshot).await?;
            checkout.check_no_overwrite(&shared, &snapshot).await?;
            checkout.apply_snapshot(Some(&shared), &snapshot).await
        };
        let applied = match applied.await {
            Ok(()) if snapshot == shared => return Ok(()),
            Err(cause) => {
                Err(checkout.save_diverged_snapshot(self.worker, &snapshot, &cause).await?)
            }
            Ok(()) => Ok(()),
        };
        checkout.set_shared_snapshot(self.worker, &snapshot).await.and(applied)
    }

    /// Sends the checkout's changes since the shared snapshot to the container.
    pub async fn push_changes(&mut self) -> Result<()> {
        let Some(checkout) = self.checkout else { return Ok(()) };
        let (shared, snapshot) = (
            checkout.read_shared_snapshot(self.worker).await?,
            checkout.create_snapshot(None).await?,
        );
        if snapshot != shared {
            let pack = checkout.pack_shallow(&snapshot, Some(&shared)).await?;
            self.channel
                .send_request::<()>(&InitRequest::Unpack(shared, snapshot.clone()), &mut [pack])
                .await?;
            checkout.set_shared_snapshot(self.worker, &snapshot).await?;
        }
        checkout.clear_diverged(self.worker).await
    }
}

/// A record and its original JSON, which may contain fields that this version does not know.
type LogLine = (Record, Box<RawValue>);

/// Propagates a connection error, which a retry may fix. Returns any other error as a value,
/// because it would recur.
fn propagate_connection_error(result: Result<()>) -> Result<Option<Error>> {
    match result {
        Err(error) if error.code == Code::WorkerUnreachable => Err(error),
        other => Ok(other.err()),
    }
}

/// Whether `record` ends a turn that has run. A turn that is cancelled in the queue has no
/// `changes`, and another turn may be modifying files at that time.
fn is_end_of_started_turn(record: &Record) -> bool {
    let Event::TurnEnded { result, .. } = &record.event else { return false };
    result.outcome != Outcome::Killed || result.changes.is_some()
}

/// Marks the turn that `record` ends as failed, because its changes did not reach the user's
/// checkout.
fn mark_turn_failed(record: &mut Record, cause: Error) {
    let Event::TurnEnded { result, .. } = &mut record.event else { return };
    let original_error = result.error.take().map_or_default(|error| format!("{error}; "));
    let message = format!("{original_error}the container's changes did not come back: {cause}");
    result.error = Some(Error { code: Code::NotReturned, message, hint: cause.hint });
    if result.outcome == Outcome::Done {
        result.outcome = Outcome::Failed;
    }
}

fn read_last_seq(log: &Path) -> std::io::Result<Seq> {
    let last = Cell::new(Seq::default());
    // A binary search to the end of the log reads only a few lines, including the last.
    Reader::open(log)?.skip_while(|record: &Record| {
        last.set(last.get().max(record.seq));
        true
    })?;
    Ok(last.get())
}

//! The writer thread, which commits jobs in batches.

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use midwatch_api::{Code, Context, Result};
use parking_lot::Mutex;
use rusqlite::{Connection, Transaction, TransactionBehavior};
use tokio::sync::{mpsc, oneshot, watch};

use crate::file::{self, OpenFiles};
use crate::journal::{self, RowJournal};
use crate::migrations::FORMAT;
use crate::signals::Signals;
use crate::{Abort, FailureMonitor, to_database_error};

/// The maximum number of queued jobs, and so of jobs in one transaction.
const QUEUE_CAPACITY: usize = 256;
/// The longest time that a commit waits for more jobs to share its sync. It does not wait if the
/// previous commit, without the time of its jobs, took less than this.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(2);

/// The kind of failure that a commit must survive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// Survives a crash of the daemon. For data that can be derived again from a synced log.
    Derived,
    /// Survives a power loss.
    Synced,
}

/// Runs in the batch's transaction, and returns a callback that reports the commit's result.
type Job = Box<dyn FnOnce(&mut Transaction<'_>) -> CommitCallback + Send>;
type CommitCallback = Box<dyn FnOnce(Result<()>)>;

#[derive(Debug)]
pub(crate) struct Writer {
    jobs: mpsc::Sender<(Durability, Job)>,
    pub commits: watch::Receiver<u64>,
    pub signals: Arc<Signals>,
    failures: FailureMonitor,
}

/// The state that the writer thread owns.
pub(crate) struct WriterState {
    connection: Connection,
    files: OpenFiles,
    journal: RowJournal,
    pub reader: Arc<Mutex<Connection>>,
    signals: Arc<Signals>,
}

impl WriterState {
    /// Opens the database at `path` and its journal, and makes the two consistent.
    pub fn open(path: &Path) -> Result<Self> {
        let (mut connection, journal) = journal::open_with_database(path)?;
        let signals = Arc::<Signals>::default();
        signals.install_update_hook(&mut connection).map_err(|cause| to_database_error(&cause))?;
        let reader = Arc::new(Mutex::new(file::open_reader(path)?));
        Ok(Self { connection, files: OpenFiles::from_path(path), journal, reader, signals })
    }

    /// Restores removed files, so that the next commit goes to files that a new daemon would open.
    fn ensure_files_exist(&mut self) -> Result<()> {
        if self.files.restore_if_removed(&self.connection)? {
            let path = self.files.path.clone();
            let (mut connection, reader) =
                (file::open_writer(&path, FORMAT)?, file::open_reader(&path)?);
            self.signals
                .install_update_hook(&mut connection)
                .map_err(|cause| to_database_error(&cause))?;
            self.journal.track_changes(&connection).map_err(|cause| to_database_error(&cause))?;
            // The old write connection closes last, because it is configured not to touch the
            // `-wal` and `-shm` files on close.
            *self.reader.lock() = reader;
            (self.connection, self.files) = (connection, OpenFiles::from_path(&path));
        }
        self.journal.ensure_writable(&self.connection).map_err(|Abort(error)| error)
    }
}

impl Writer {
    /// Spawns the writer thread, which exits when the returned handle is dropped.
    pub fn start(mut state: WriterState, failures: FailureMonitor) -> Result<Self> {
        let (jobs, mut queue) = mpsc::channel(QUEUE_CAPACITY);
        let (counter, commits) = watch::channel(0);
        let (signals, thread_failures) = (state.signals.clone(), failures.clone());
        let write = move || {
            let (mut batch, mut expected_job_count, mut last_duration) =
                (Vec::new(), 0, Duration::ZERO);
            while queue.blocking_recv_many(&mut batch, QUEUE_CAPACITY) > 0 {
                // Callers that just got a result often submit another job immediately. Without this
                // delay they would split into two alternating batches, each with its own sync.
                let deadline = Instant::now() + MAX_BATCH_DELAY;
                while last_duration > MAX_BATCH_DELAY
                    && batch.len() < expected_job_count
                    && Instant::now() < deadline
                {
                    match queue.try_recv() {
                        Ok(job) => batch.push(job),
                        Err(_) => thread::sleep(MAX_BATCH_DELAY / 40),
                    }
                }
                let size = batch.len();
                match state.ensure_files_exist().and_then(|()| commit_batch(&mut state, &mut batch))
                {
                    Ok(duration) => last_duration = duration,
                    Err(error) => {
                        thread_failures.record_error(&error);
                        batch.clear();
                    }
                }
                expected_job_count = QUEUE_CAPACITY.min(size + queue.len());
                counter.send_modify(|count| *count += 1);
                state.journal.compact_if_due(&state.connection);
            }
        };
        thread::Builder::new().name("store".into()).spawn(write).context("start a thread")?;
        Ok(Self { jobs, commits, signals, failures })
    }

    /// Queues `job`, and returns its result once its batch is committed.
    pub async fn run_job<T: Send + 'static>(
        &self,
        durability: Durability,
        job: impl FnOnce(&Connection) -> Result<T, Abort> + Send + 'static,
    ) -> Result<T> {
        let (result_sender, result_receiver) = oneshot::channel();
        let work: Job = Box::new(move |transaction| {
            let result = run_in_savepoint(transaction, job).map_err(|Abort(error)| error);
            Box::new(move |committed| {
                drop(result_sender.send(result.and_then(|value| committed.map(|()| value))));
            })
        });
        let lost_transaction_error =
            || Code::Storage.with_message("the database failed: the transaction was lost");
        self.jobs.send((durability, work)).await.map_err(|_| lost_transaction_error())?;
        result_receiver
            .await
            .map_err(|_| self.failures.get_last_error().unwrap_or_else(lost_transaction_error))?
    }
}

fn run_in_savepoint<T>(
    transaction: &mut Transaction<'_>,
    job: impl FnOnce(&Connection) -> Result<T, Abort>,
) -> Result<T, Abort> {
    let savepoint = transaction.savepoint()?;
    let value = job(&savepoint)?;
    savepoint.commit()?;
    Ok(value)
}

/// Runs and commits `batch`, and returns the duration of the commit. A job that is dropped has not
/// run, and its caller gets an error. If this function fails, no job has run.
fn commit_batch(state: &mut WriterState, batch: &mut Vec<(Durability, Job)>) -> Result<Duration> {
    let WriterState { connection, journal, signals, .. } = state;
    let durability = batch.iter().map(|job| job.0).max().unwrap_or(Durability::Derived);
    let synchronous = if durability == Durability::Synced { "FULL" } else { "NORMAL" };
    let begin_result = connection
        .pragma_update(None, "synchronous", synchronous)
        .and_then(|()| connection.transaction_with_behavior(TransactionBehavior::Immediate));
    let mut transaction = begin_result.map_err(|cause| to_database_error(&cause))?;
    let mut callbacks = Vec::new();
    for (_, work) in batch.drain(..) {
        // A full disk rolls back the whole transaction; later jobs must not run outside it.
        if !transaction.is_autocommit() {
            callbacks.push(work(&mut transaction));
        }
    }
    let started_at = Instant::now();
    let committed = journal.commit(transaction, durability).map_err(|Abort(error)| error);
    let duration = started_at.elapsed();
    if committed.is_ok() {
        signals.notify_subscribers();
    }
    for notify in callbacks {
        notify(committed.clone());
    }
    Ok(duration)
}

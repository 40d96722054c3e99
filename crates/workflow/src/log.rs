//! A run's log on disk. Each line that Midwatch writes ends with a hash of it and all earlier
//! lines.

mod chain;

use std::fmt::Display;
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use midwatch_api::workflow::WorkflowEvent;
use midwatch_api::{Code, Context, Error, InputContext, Result, Seq, clock};
use midwatch_git::read_checkout_secrets;
use midwatch_journal::Journal;
use midwatch_process::ProcessId;
use midwatch_redact::register_secrets;
use serde::Deserialize;

use self::chain::HashChain;
use crate::event::{Event, FORMAT, RunBinding};
use crate::redaction::redact_event;
use crate::{RunPaths, State, timeline};

/// Reads a growing log and maintains the resulting state. It holds no lock.
#[derive(Debug)]
pub struct RunLogReader {
    paths: RunPaths,
    lines: midwatch_journal::Reader,
    chain: HashChain,
    state: State,
}

impl RunLogReader {
    /// Opens the log and reads all of its events.
    pub fn open(paths: &RunPaths) -> Result<Self> {
        check_format_version(paths)?;
        // A last line that lacks only its newline is valid. Opening the log for writing adds the
        // newline.
        if lacks_newline(paths).unwrap_or(false) {
            drop(RunLogWriter::try_lock(paths)?);
        }
        Self::read(paths)
    }

    fn read(paths: &RunPaths) -> Result<Self> {
        let mut lines =
            midwatch_journal::Reader::open(&paths.log_path()).context(describe_read(paths))?;
        let (mut chain, mut seq) = (HashChain::default(), Seq::default());
        while let Some(line) = lines.next_line().context(describe_read(paths))? {
            seq = seq.next();
            match chain
                .decode_line(line, seq)
                .map_err(|cause| damaged_log_error(paths, seq, &cause))?
            {
                (_, Event::Opened { .. }) => {}
                (at, Event::Started(binding)) if binding.run_id == paths.id => {
                    let state = State::new(seq, at, *binding);
                    let mut reader = Self { paths: paths.clone(), lines, chain, state };
                    return reader.catch_up().map(|()| reader);
                }
                (_, Event::InitializationFailed { .. }) => break,
                _ => {
                    return Err(damaged_log_error(
                        paths,
                        seq,
                        "the event is not the start of this run",
                    ));
                }
            }
        }
        let error =
            Code::DamagedLog.with_message(format!("{} never started, and did nothing", paths.id));
        Err(error.hint("Start another run."))
    }

    /// Returns the paths of the run.
    pub fn paths(&self) -> &RunPaths {
        &self.paths
    }

    /// Returns the state after the events that have been read so far.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Whether the log was replaced or truncated since it was opened.
    pub fn is_outdated(&self) -> Result<bool> {
        self.lines.is_outdated(&self.paths.log_path()).context(describe_read(&self.paths))
    }

    /// Applies all events that were appended since the last read.
    pub fn catch_up(&mut self) -> Result<()> {
        while self.apply_next_event(|_| ())?.is_some() {}
        Ok(())
    }

    /// Applies the next event, if there is one, and returns its timeline entry.
    pub fn next_entry(&mut self) -> Result<Option<WorkflowEvent>> {
        self.apply_next_event(timeline::parse_entry)?
            .transpose()
            .context(describe_read(&self.paths))
    }

    fn apply_next_event<T>(&mut self, map_line: impl Fn(&[u8]) -> T) -> Result<Option<T>> {
        let Some(line) = self.lines.next_line().context(describe_read(&self.paths))? else {
            return Ok(None);
        };
        let seq = self.state.seq.next();
        let applied =
            self.chain.decode_line(line, seq).and_then(|(at, event)| self.state.apply(at, event));
        applied
            .map(|()| Some(map_line(line)))
            .map_err(|cause| damaged_log_error(&self.paths, seq, &cause))
    }
}

/// Exclusive append access to a run's log, with the state that the log folds to.
#[derive(Debug)]
pub(crate) struct RunLogWriter {
    journal: Journal,
    chain: HashChain,
    state: State,
    is_synced: bool,
    /// Set for a replay, which must not write to the log.
    is_dry_run: bool,
    // Dropped after `journal`, because the next owner takes the journal's lock without waiting.
    lock: RunLock,
}

/// The run's lock file, which Yield also locks.
#[derive(Debug)]
struct RunLock(File);

impl Drop for RunLock {
    fn drop(&mut self) {
        // Unlock explicitly: a child between fork and exec shares the lock, so closing is not
        // enough.
        let _ = self.0.set_len(0).and(self.0.unlock());
    }
}

impl RunLogWriter {
    /// Writes a new run's first lines. They are durable on return.
    pub fn create(paths: &RunPaths, binding: RunBinding) -> Result<()> {
        let opened = Event::Opened {
            run_id: binding.run_id,
            skill_name: binding.skill.name.clone(),
            input_digest: binding.input_digest.clone(),
            supervisor_version: binding.supervisor_version.clone(),
            experiment: None,
        };
        let write = || {
            let (mut chain, at) = (HashChain::default(), clock::now());
            let started = Event::Started(Box::new(binding));
            let lines =
                [chain.encode_line(Seq(1), at, &opened)?, chain.encode_line(Seq(2), at, &started)?];
            let mut journal = Journal::open(&paths.log_path())?;
            journal.append(&lines).and_then(|()| journal.sync())
        };
        paths.workflow.create_runs_directory()?;
        write().input_context(format_args!("write {}", paths.log_path().display()))
    }

    /// Waits for the run's lock, and reads the log.
    pub fn lock(paths: &RunPaths) -> Result<Self> {
        check_format_version(paths)?;
        let lock = paths.open_file("lock")?;
        lock.lock().context(format_args!("lock {}", paths.id))?;
        Self::read(paths, RunLock(lock))
    }

    /// Like [`lock`](Self::lock), but returns `None` if another process holds the lock.
    pub fn try_lock(paths: &RunPaths) -> Result<Option<Self>> {
        check_format_version(paths)?;
        let lock = paths.open_file("lock")?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked.context(format_args!("lock {}", paths.id))?,
        }
        Self::read(paths, RunLock(lock)).map(Some)
    }

    fn read(paths: &RunPaths, lock: RunLock) -> Result<Self> {
        // Check that the log exists: `Journal::open` would recreate the log of a pruned run.
        let journal = paths.log_path().metadata().and_then(|_| Journal::open(&paths.log_path()));
        let journal = journal.context(describe_read(paths))?;
        let RunLogReader { chain, state, .. } = RunLogReader::read(paths)?;
        register_secrets(read_checkout_secrets(state.working_directory(paths)));
        // A writer that was killed may have left lines unsynced.
        Ok(Self { journal, chain, state, is_synced: false, is_dry_run: false, lock })
    }

    /// Writes this process's id to the lock file, so that a cancel can kill it.
    pub fn write_lock_owner(&mut self) -> io::Result<()> {
        self.lock.0.set_len(0)?;
        self.lock.0.write_all(&serde_json::to_vec(&ProcessId::current()?)?)
    }

    /// Returns the process whose id is in the run's lock file.
    pub fn read_lock_owner(paths: &RunPaths) -> Option<ProcessId> {
        serde_json::from_slice(&std::fs::read(paths.file_path("lock")).ok()?).ok()
    }

    /// Returns the state after all recorded events.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Makes later writes wait while the disk is full, so that every finished step is recorded.
    pub fn wait_for_disk_space(&mut self) {
        self.journal.block_on_full_disk();
    }

    /// Makes [`record`](Self::record) discard all later events.
    pub fn enable_dry_run(&mut self) {
        self.is_dry_run = true;
    }

    /// Whether events are discarded instead of recorded.
    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }

    /// Whether all recorded events are known to be on disk.
    pub fn is_synced(&self) -> bool {
        self.is_synced
    }

    /// Appends and applies `event`, without its secrets. It survives a process crash on return, and a
    /// power loss after [`sync`](Self::sync).
    pub fn record(&mut self, event: Event) -> Result<()> {
        if self.is_dry_run {
            return Ok(());
        }
        let event = redact_event(event, &self.state)?;
        let (mut chain, at) = (self.chain.clone(), clock::now());
        let line =
            chain.encode_line(self.state.seq.next(), at, &event).context("encode an event")?;
        self.journal.append(&[line]).context("write the run's log")?;
        (self.chain, self.is_synced) = (chain, false);
        self.state.apply(at, event).context("record an event")
    }

    /// Flushes the recorded events to disk, unless they are already synced.
    pub fn sync(&mut self) -> Result<()> {
        if !self.is_synced {
            self.journal.sync().context("sync the run's log")?;
            self.is_synced = true;
        }
        Ok(())
    }
}

/// Fails if the log has a newer format. Only the version field is parsed, because a newer format
/// may change everything else. An unreadable log passes, and its reader reports the error.
fn check_format_version(paths: &RunPaths) -> Result<()> {
    #[derive(Deserialize)]
    struct Line {
        data: Data,
    }

    #[derive(Deserialize)]
    struct Data {
        midwatch: Versioned,
    }

    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let second_line = || {
        let mut lines = midwatch_journal::Reader::open(&paths.log_path()).ok()?;
        lines.next_line().ok()?;
        lines.next_record::<Line>().ok()?
    };
    match second_line().map(|line| line.data.midwatch.format) {
        Some(format) if format > FORMAT => {
            Err(Error::newer_format(&paths.log_path(), format, FORMAT))
        }
        _ => Ok(()),
    }
}

fn lacks_newline(paths: &RunPaths) -> io::Result<bool> {
    let (file, mut last) = (File::open(paths.log_path())?, [0]);
    file.read_exact_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    Ok(last != *b"\n")
}

pub(crate) fn describe_read(paths: &RunPaths) -> impl Display {
    std::fmt::from_fn(|f| write!(f, "read {}", paths.log_path().display()))
}

fn damaged_log_error(paths: &RunPaths, line: Seq, cause: &str) -> Error {
    let message = format!("{}:{line}: the log is damaged: {cause}", paths.log_path().display());
    Code::DamagedLog.with_message(message).hint("Undo the change to the log, or start another run.")
}

//! A session's log on disk.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use midwatch_api::event::{Event, FORMAT_VERSION, Record};
use midwatch_api::session::{SessionSpec, Turn};
use midwatch_api::{Code, Context, Error, Result, Seq, clock};
use midwatch_journal::{Journal, Reader};
use midwatch_redact::get_redactor;
use serde::Deserialize;

use crate::State;

/// Reads a log incrementally, and maintains the state that results from the records read so far.
#[derive(Debug)]
pub struct Follower {
    path: PathBuf,
    reader: Reader,
    state: State,
}

impl Follower {
    /// Reads the first record, which opens the session.
    pub fn open(path: &Path) -> Result<Self> {
        /// The field that the first line has in every format version.
        #[derive(Deserialize)]
        struct FormatHeader {
            format: u32,
        }
        let mut reader = Reader::open(path).map_err(|cause| convert_read_error(path, &cause))?;
        let line = reader
            .next_line()
            .map_err(|cause| convert_read_error(path, &cause))?
            .unwrap_or_default();
        let mut state = match serde_json::from_slice(line) {
            Ok(Record {
                seq: Seq(1),
                event: Event::SessionOpened { format: ..=FORMAT_VERSION, spec },
                ..
            }) => State::new(*spec),
            _ => {
                return Err(match serde_json::from_slice(line) {
                    Ok(FormatHeader { format }) if format > FORMAT_VERSION => {
                        Error::newer_format(path, format, FORMAT_VERSION)
                    }
                    _ => damaged_log_error(path, "its first line is not a `session.opened` event"),
                });
            }
        };
        state.seq = Seq(1);
        Ok(Self { path: path.to_owned(), reader, state })
    }

    /// Returns the state after the records read so far.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Applies and returns the next record, if there is one, with the turn that it ended, if any.
    pub fn apply_next_record(&mut self) -> Result<Option<(Record, Option<Turn>)>> {
        let next =
            self.reader.next_record().map_err(|cause| convert_read_error(&self.path, &cause))?;
        let (Some::<Record>(record), expected_seq) = (next, self.state.seq.next()) else {
            return Ok(None);
        };
        if record.seq != expected_seq {
            return Err(damaged_log_error(
                &self.path,
                format_args!("event {expected_seq} is missing"),
            ));
        }
        let ended = self.state.apply(&record);
        Ok(Some((record, ended)))
    }
}

/// Exclusive write access to a session's log, with the session's current state.
#[derive(Debug)]
pub struct Log {
    path: PathBuf,
    journal: Journal,
    state: State,
}

impl Log {
    /// Creates the log of a new session, with `initial_events` after `session.opened`. It is
    /// durable on return.
    pub fn create(path: &Path, spec: SessionSpec, initial_events: Vec<Event>) -> Result<Self> {
        let opened = Event::SessionOpened { format: FORMAT_VERSION, spec: Box::new(spec.clone()) };
        let mut log =
            Self { path: path.to_owned(), journal: lock_journal(path)?, state: State::new(spec) };
        log.append([opened].into_iter().chain(initial_events))?;
        Ok(log)
    }

    /// Locks the log for a worker, and reads it from the start. Appends block while the disk is
    /// full.
    pub fn open(path: &Path) -> Result<Self> {
        // Check the format first: locking repairs a torn tail, which must not happen to a log of a
        // newer format.
        Follower::open(path)?;
        let mut journal = lock_journal(path)?;
        journal.block_on_full_disk();
        Self::catch_up(journal, Follower::open(path)?)
    }

    /// Locks a log, and applies only the records after `state.seq` to `state`.
    pub fn resume(path: &Path, state: State) -> Result<Self> {
        let journal = lock_journal(path)?;
        let mut follower = Follower { state, ..Follower::open(path)? };
        let last_seq = follower.state.seq;
        let skipped = follower.reader.skip_while(|record: &Record| record.seq <= last_seq);
        if skipped
            .map_err(|cause| convert_read_error(path, &cause))?
            .map_or(Seq(1), |record| record.seq)
            != last_seq
        {
            return Err(damaged_log_error(path, format_args!("event {last_seq} is missing")));
        }
        Self::catch_up(journal, follower)
    }

    fn catch_up(journal: Journal, mut follower: Follower) -> Result<Self> {
        while follower.apply_next_record()?.is_some() {}
        Ok(Self { path: follower.path, journal, state: follower.state })
    }

    /// Returns the state after all appended events.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Appends `events` without their secrets, and returns the last sequence number.
    /// If one is a lifecycle event, the whole log is durable on return.
    pub fn append(&mut self, events: impl IntoIterator<Item = Event>) -> Result<Seq> {
        let (mut seq, at) = (self.state.seq, now_in_milliseconds());
        let to_record = |event| {
            seq = seq.next();
            Ok(Record { seq, at, event: redact_event(event)? })
        };
        let records = events.into_iter().map(to_record).collect::<Result<Vec<_>>>()?;
        let path = self.path.display();
        self.journal.append(&records).context(format_args!("write {path}"))?;
        for record in &records {
            self.state.apply(record);
        }
        if records.iter().any(|record| record.event.is_lifecycle()) {
            self.journal.sync().context(format_args!("sync {path}"))?;
        }
        Ok(self.state.seq)
    }
}

fn redact_event(event: Event) -> Result<Event> {
    match event {
        // The worker reads its instructions back from these events, so they stay as they were given.
        Event::SessionOpened { .. } | Event::TurnQueued { .. } | Event::ProtectStarted(_) => {
            Ok(event)
        }
        _ => Ok(get_redactor().redact_record(&event).context("redact an event")?.unwrap_or(event)),
    }
}

/// Returns the [`Code::DamagedLog`] error for the corrupt log at `log`, with `detail` as the cause.
pub fn damaged_log_error(log: &Path, detail: impl Display) -> Error {
    Code::DamagedLog.with_message(format!("{} is damaged: {detail}", log.display()))
}

fn convert_read_error(log: &Path, cause: &io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::InvalidData => damaged_log_error(log, cause),
        io::ErrorKind::NotFound => damaged_log_error(log, "the file was removed"),
        _ => Code::Io.with_message(format!("cannot read {}: {cause}", log.display())),
    }
}

fn lock_journal(path: &Path) -> Result<Journal> {
    Journal::open(path).context(format_args!("open {}", path.display()))
}

/// Returns the current time truncated to milliseconds, which keeps log lines short.
fn now_in_milliseconds() -> Timestamp {
    let now = clock::now();
    Timestamp::from_millisecond(now.as_millisecond()).unwrap_or(now)
}

//! Repair of a corrupt session log.
//!
//! The content of a lost event is unknown, so the session is stopped. A turn counts as done only if
//! the log or the index records that outcome.

use std::path::{Path, PathBuf};
use std::{fs, io};

use jiff::Timestamp;
use midwatch_api::event::{Event, FORMAT_VERSION, Record};
use midwatch_api::session::{SessionSpec, Turn};
use midwatch_api::{Context, Error, IdempotencyKey, Result, Seq, clock};
use midwatch_journal::{Journal, Reader, sync_parent_directory};

use crate::{Command, State};

/// The data about a session that is available without its log, from the daemon's index.
#[derive(Debug)]
pub struct IndexedSession {
    /// The session's immutable settings.
    pub spec: SessionSpec,
    /// The sequence number of the last event that was published.
    pub seq: Seq,
    /// The turns that the index records.
    pub turns: Vec<Turn>,
}

/// Replaces `log` with a log that has every readable event under its original sequence number, and
/// that ends with the session's stop. Returns the path of the backup of the corrupt file, or `None`
/// if `log` did not exist. The session must have no worker. The new log is durable on return.
pub fn repair_log(
    log: &Path,
    indexed: &IndexedSession,
    corruption: &Error,
) -> Result<Option<PathBuf>> {
    let repair = || {
        let temp_path = log.with_added_extension("mending");
        fs::write(&temp_path, "")?;
        let (journal, state) = (Journal::open(&temp_path)?, State::new(indexed.spec.clone()));
        let mut writer = RepairWriter { journal, state, indexed };
        let backup_path = log.with_added_extension(format!("damaged-{}", clock::now().as_second()));
        let backup_path = log.try_exists()?.then_some(backup_path);
        if let Some(backup_path) = &backup_path {
            writer.copy_valid_records(log)?;
            fs::copy(log, backup_path).and_then(|_| fs::File::open(backup_path)?.sync_all())?;
        }
        writer.stop_session(corruption)?;
        fs::rename(temp_path, log).and_then(|()| sync_parent_directory(log)).map(|()| backup_path)
    };
    repair().context(format_args!("repair {}", log.display()))
}

struct RepairWriter<'a> {
    journal: Journal,
    state: State,
    indexed: &'a IndexedSession,
}

impl RepairWriter<'_> {
    fn copy_valid_records(&mut self, log: &Path) -> io::Result<()> {
        // Every event takes more than 16 bytes, so a higher sequence number is itself corrupt.
        let max_seq = self.indexed.seq.max(Seq(log.metadata()?.len() / 16));
        let mut lines = Reader::open(log)?;
        while let Some(line) = lines.next_line()? {
            if let Ok(record) = serde_json::from_slice::<Record>(line)
                && (self.state.seq.next()..=max_seq).contains(&record.seq)
            {
                self.fill_gap_until(record.seq, record.at)?;
                self.append_event(record.at, record.event)?;
            }
        }
        Ok(())
    }

    /// Appends placeholders for the missing events before `seq`.
    fn fill_gap_until(&mut self, seq: Seq, at: Timestamp) -> io::Result<()> {
        let IndexedSession { spec, turns, .. } = self.indexed;
        while self.state.seq.next() < seq {
            let missing = self.state.seq.next();
            match turns.iter().find(|turn| turn.first_seq == missing) {
                _ if missing == Seq(1) => {
                    let spec = Box::new(spec.clone());
                    self.append_event(at, Event::SessionOpened { format: FORMAT_VERSION, spec })?;
                }
                Some(Turn { number, title, queued_at, .. }) => {
                    let (key, prompt, rules) =
                        (IdempotencyKey::random(), title.clone(), spec.rules.clone());
                    self.append_event(
                        *queued_at,
                        Event::TurnQueued { turn: *number, key, prompt, rules },
                    )?;
                }
                None => self.append_event(at, Event::Lost)?,
            }
        }
        Ok(())
    }

    fn stop_session(mut self, corruption: &Error) -> io::Result<()> {
        let now = clock::now();
        self.fill_gap_until(self.indexed.seq.max(Seq(1)).next(), now)?;
        self.append_event(now, Event::Warning { message: corruption.message.clone() })?;
        while let Some(turn) = self.state.current_turn().map(|open| open.turn.number) {
            match self.indexed.turns.iter().find(|indexed| indexed.number == turn) {
                Some(Turn { result: Some(result), ended_at: Some(at), .. }) => {
                    self.append_event(
                        *at,
                        Event::TurnEnded { turn, result: Box::new(result.clone()) },
                    )?;
                }
                _ => {
                    self.append_events(
                        now,
                        self.state.finish_turn(Some(corruption.clone()), None),
                    )?;
                }
            }
        }
        self.append_events(
            now,
            self.state.decide_command(Command::Stop).map_err(io::Error::other)?,
        )?;
        self.append_events(now, self.state.finalize_after_exit())?;
        self.journal.sync()
    }

    fn append_events(&mut self, at: Timestamp, events: Vec<Event>) -> io::Result<()> {
        events.into_iter().try_for_each(|event| self.append_event(at, event))
    }

    fn append_event(&mut self, at: Timestamp, event: Event) -> io::Result<()> {
        let record = Record { seq: self.state.seq.next(), at, event };
        self.state.apply(&record);
        self.journal.append(&[record])
    }
}

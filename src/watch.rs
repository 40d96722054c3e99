//! Following a run, across restarts of the daemon.

use midwatch_api::wait::{self, Action, Input};
use midwatch_api::{Code, Result, Seq};
use midwatch_auth::require_operator;

use crate::connection::Connection;
use crate::run_view::{RecordStream, RunView};

pub enum WatchUpdate<K: RunView> {
    Event(Box<K::Record>),
    /// A snapshot, with the resulting state of the await machine. It is yielded after all the
    /// events that it reflects.
    Snapshot(Box<K>, wait::State),
}

/// An iterator over the events after a log position and the snapshots of one unit of work, until
/// the work ends.
///
/// The subscription starts from a log position, so no change is lost between a snapshot and the
/// subscription.
pub struct RunWatcher<K: RunView> {
    daemon: Connection,
    events: Option<RecordStream<K::Record>>,
    last_seq: Seq,
    state: wait::State,
    latest_snapshot: K,
    is_snapshot_yielded: bool,
}

impl<K: RunView> RunWatcher<K> {
    pub fn new(daemon: Connection, snapshot: K, after: Seq) -> Self {
        let (state, home) = (wait::State::default(), daemon.home.clone());
        // Check the disk space only for the operator, because an agent may not have write access to
        // the home.
        crate::disk_space::warn_when_disk_full(move || {
            require_operator(&home, "write in the home").ok().map(|()| home.path().to_owned())
        });
        Self {
            daemon,
            events: None,
            last_seq: after,
            state,
            latest_snapshot: snapshot,
            is_snapshot_yielded: false,
        }
    }

    fn next_update(&mut self) -> Result<Option<WatchUpdate<K>>> {
        loop {
            if !self.is_snapshot_yielded && self.last_seq >= self.latest_snapshot.seq() {
                self.is_snapshot_yielded = true;
                (self.state, _) =
                    self.state.apply_input(Input::Snapshot(self.latest_snapshot.progress()));
                return Ok(Some(WatchUpdate::Snapshot(
                    Box::new(self.latest_snapshot.clone()),
                    self.state,
                )));
            } else if matches!(self.state, wait::State::Ended(_)) {
                return Ok(None);
            }
            let record = self.next_record()?;
            let input = match &record {
                None => Input::Lagged,
                Some(record)
                    if K::is_lifecycle(record)
                        && K::get_record_seq(record) > self.latest_snapshot.seq() =>
                {
                    Input::Lifecycle
                }
                Some(_) => Input::Output,
            };
            if self.state.apply_input(input).1 == Action::Resnapshot {
                (self.latest_snapshot, self.is_snapshot_yielded) =
                    (self.latest_snapshot.refresh(&mut self.daemon)?, false);
            }
            if let Some(record) = record {
                self.last_seq = K::get_record_seq(&record);
                return Ok(Some(WatchUpdate::Event(Box::new(record))));
            }
        }
    }

    /// Returns `None` if the connection was lost.
    fn next_record(&mut self) -> Result<Option<K::Record>> {
        let subscribe = || self.latest_snapshot.read_log(&mut self.daemon, self.last_seq, true);
        let mut events = self.events.take().map_or_else(subscribe, Ok)?;
        match events.next() {
            Some(Ok(record)) => {
                self.events = Some(events);
                Ok(Some(record))
            }
            Some(Err(error)) if error.code != Code::DaemonUnreachable => Err(error),
            _ => Ok(None),
        }
    }
}

impl<K: RunView> Iterator for RunWatcher<K> {
    type Item = Result<WatchUpdate<K>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_update().transpose()
    }
}

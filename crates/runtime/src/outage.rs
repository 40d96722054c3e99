//! Detects and reports storage outages: a full or read-only disk, or a damaged database.
//!
//! No inbox item can be stored during an outage, so the outage's item is kept in memory.

use std::convert::Infallible;
use std::time::Duration;

use midwatch_api::inbox::{Item, Subject};
use midwatch_api::page::PageRequest;
use midwatch_api::{Code, Error, ItemId, Result, RunId, SessionId};
use midwatch_config::{HookEvent, check_writable};
use midwatch_store::{Connection, rusqlite};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{Runtime, hooks, inbox};

/// A worker or a driver that is blocked on a full disk cannot report that. So the storage is polled
/// at this interval, but only while a run is busy or an outage is in progress.
const STORAGE_POLL_INTERVAL: Duration = Duration::from_secs(3);

/// The delay before the daemon's loops retry after a failure, such as a full disk.
pub const RETRY_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Outage(Mutex<Option<Item>>);

impl Runtime {
    /// Returns a page of the open inbox items of `session`, or of all sessions if it is `None`. In
    /// that case the first page starts with the item of the current outage, if any.
    pub fn list_inbox_items(
        &self,
        db: &Connection,
        session: Option<SessionId>,
        page: PageRequest<ItemId>,
    ) -> rusqlite::Result<Vec<Item>> {
        let outage = self.get_outage_item().filter(|_| session.is_none() && page.before.is_none());
        let items = outage.into_iter().chain(inbox::list_items(db, session, page)?);
        Ok(items.take(page.get_page_size() as usize).collect())
    }

    /// Returns whether `error` may be caused by the storage. If so, the caller retries the work
    /// instead of marking it as failed.
    pub fn is_outage(&self, error: &Error) -> bool {
        matches!(error.code, Code::Storage | Code::DamagedDatabase)
            || check_writable(self.home.path()).is_err()
    }

    /// Returns the number of open inbox items, including that of an outage.
    pub fn count_inbox_items(&self, db: &Connection) -> rusqlite::Result<u32> {
        Ok(inbox::count_open_items(db)? + u32::from(self.get_outage_item().is_some()))
    }

    /// Returns the inbox item of the current outage, if there is one.
    pub fn get_outage_item(&self) -> Option<Item> {
        self.outage.0.lock().clone()
    }

    fn check_storage(&self, check_run: impl Fn(&RunId) -> Result<()>) -> Result<()> {
        if let Some(damage) = self.store.get_damage_error() {
            return Err(damage);
        }
        check_writable(self.home.path())?;
        self.busy_runs.borrow().iter().try_for_each(check_run)
    }

    /// Reports outages in the inbox. `check_run` checks the storage that a busy run has outside the
    /// home, and `on_recovery` is called when an outage ends.
    pub async fn monitor_storage(
        &self,
        check_run: impl Fn(&RunId) -> Result<()>,
        on_recovery: impl Fn(),
    ) -> Infallible {
        // The runtime owns the senders, so none of these waits can fail.
        let (mut failures, mut busy) =
            (self.store.subscribe_to_failures(), self.busy_runs.subscribe());
        let mut has_failed = false;
        loop {
            if !has_failed {
                tokio::select! {
                    biased;
                    _ = failures.changed() => has_failed = true,
                    _ = busy.wait_for(|runs| !runs.is_empty()) => {}
                }
            }
            sleep(STORAGE_POLL_INTERVAL).await;
            if let Err(error) = self.check_storage(&check_run) {
                has_failed = true;
                self.report_outage(&error);
            } else if std::mem::take(&mut has_failed) {
                self.outage.0.lock().take();
                // A write that failed during the outage did not set its timer either.
                on_recovery();
            }
        }
    }

    fn report_outage(&self, error: &Error) {
        let hint = error.hint.as_deref().unwrap_or_default();
        let summary = format!("work is suspended: {error}\n{hint}");
        let mut outage = self.outage.0.lock();
        if outage.is_none() {
            let item = outage.insert(Item::new(Subject::Notice, summary, None)).clone();
            let (home, hooks) = (self.home.clone(), self.load_config().hooks);
            tokio::spawn(async move {
                hooks::run_unqueued(&home, &hooks, HookEvent::InboxAdded, &item).await;
            });
        }
    }
}

//! Notifies subscribers after a commit has written to a table, so that jobs need not do so.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rusqlite::Connection;
use rusqlite::hooks::Action;
use strum::{EnumCount, EnumString};
use tokio::sync::watch;

/// The tables that can be subscribed to. SQLite's update hook skips `WITHOUT ROWID` tables.
#[derive(Debug, Clone, Copy, EnumCount, EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum WatchedTable {
    /// `timers`: durable timers.
    Timers,
    /// `hook_calls`: pending hook invocations.
    HookCalls,
    /// `outbox`: pending notifications to sessions.
    Outbox,
    /// `tool_sessions`: the sessions that have tools.
    ToolSessions,
    /// `messages`: the messages in channels.
    Messages,
}

/// A subscription to commits that insert or update rows of one table. A commit between two waits is
/// not missed.
#[derive(Debug)]
pub struct WriteSubscription(watch::Receiver<()>);

impl WriteSubscription {
    /// Waits for a write since the last call. It is cancel safe, and never returns once the store
    /// is closed.
    pub async fn wait_for_write(&mut self) {
        if self.0.changed().await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Signals([Signal; WatchedTable::COUNT]);

#[derive(Debug, Default)]
struct Signal {
    is_pending: AtomicBool,
    sender: watch::Sender<()>,
}

impl Signals {
    /// Installs an update hook on `connection` that records which tables were written.
    pub fn install_update_hook(
        self: &Arc<Self>,
        connection: &mut Connection,
    ) -> rusqlite::Result<()> {
        let signals = self.clone();
        connection.update_hook(Some(move |action, _: &str, table: &str, _| {
            if action != Action::SQLITE_DELETE
                && let Ok(table) = table.parse::<WatchedTable>()
            {
                signals.0[table as usize].is_pending.store(true, Relaxed);
            }
        }))
    }

    /// Returns a subscription to future writes to `table`.
    pub fn subscribe(&self, table: WatchedTable) -> WriteSubscription {
        WriteSubscription(self.0[table as usize].sender.subscribe())
    }

    /// Notifies the subscribers of each table that was written. Call it after a commit.
    pub fn notify_subscribers(&self) {
        for signal in self.0.iter().filter(|signal| signal.is_pending.swap(false, Relaxed)) {
            signal.sender.send_replace(());
        }
    }
}

//! The daemon: one per home. It owns no agent's pipe, so agents survive its crash.
//!
//! This crate wires the services together, authorizes callers, and serves HTTP.

mod authorization;
mod daemon;
mod gc;
mod handlers;
mod http;
mod listener;
mod log_rotation;
mod openapi;
mod operation_registry;
mod rebuild;
mod run_summaries;
mod tools;

use std::fs::{self, File, TryLockError};
use std::path::Path;

use midwatch_api::listener::Listen;
use midwatch_api::{Code, Context, Result, VERSION};
use midwatch_auth::require_operator;
use midwatch_config::Home;
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::daemon::Daemon;
pub use crate::log_rotation::rotate_log;
pub use crate::openapi::generate_openapi;

/// Runs the daemon of `home` until a stop request or `SIGTERM`. Calls `on_ready` after recovery.
pub fn run_daemon(home: Home, listen: Option<Listen>, on_ready: impl FnOnce()) -> Result<()> {
    // A daemon under a worker would end with that session, and would have only its rights.
    require_operator(&home, "start the daemon")?;
    midwatch_store::require_known_format(&home.database_path())?;
    let _lock = acquire_daemon_lock(&home)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("start a runtime")?;
    let result = runtime.block_on(serve(home, listen, on_ready));
    runtime.shutdown_background();
    result
}

/// Replaces the database with a copy of all its readable rows, and returns the tables that may have
/// lost rows. The old files move to the new `backup_directory`. The next daemon restores runs from
/// their logs.
pub fn salvage_database(home: &Home, backup_directory: &Path) -> Result<Vec<String>> {
    let _lock = acquire_daemon_lock(home)?;
    midwatch_store::salvage_database(&home.database_path(), backup_directory)
}

fn acquire_daemon_lock(home: &Home) -> Result<File> {
    let path = home.runtime_directory().join("daemon.lock");
    let file = File::create(&path).context(format_args!("open {}", path.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(Code::DaemonRunning.with_message("this home has a daemon already"))
        }
        locked => locked.map(|()| file).context(format_args!("lock {}", path.display())),
    }
}

async fn serve(home: Home, listen: Option<Listen>, on_ready: impl FnOnce()) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate()).context("watch for signals")?;
    let socket = home.daemon_socket();
    let daemon = Daemon::open(home)?;
    // The daemon must start even if another process has bound the saved port.
    daemon.restore_listener().unwrap_or_else(|error| tracing::error!("{error}"));
    listen.map(|listen| daemon.listen(listen)).transpose()?;
    // This process holds the daemon lock, so an existing socket file is stale.
    let _ = fs::remove_file(&socket);
    let listener =
        UnixListener::bind(&socket).context(format_args!("listen on {}", socket.display()))?;
    tracing::info!("version {VERSION} listens on {}", socket.display());
    daemon.recover().await?;
    on_ready();
    tokio::select! {
        result = http::serve(listener, daemon.clone()) => result?,
        never = daemon.run_services() => match never {},
        () = daemon.shutdown.notified() => {}
        _ = terminate.recv() => {}
    }
    tracing::info!("stopping; workers continue");
    // An empty write makes the store recreate the database files if they were deleted.
    let _ = daemon.runtime.store.write(midwatch_store::Durability::Derived, |_| Ok(())).await;
    fs::remove_file(&socket).context(format_args!("remove {}", socket.display()))
}

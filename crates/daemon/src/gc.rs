//! Garbage collection. Tasks are collected first because they retain workflow runs, and both retain
//! sessions.

use std::sync::Arc;

use jiff::Timestamp;
use midwatch_api::Result;
use midwatch_runtime::gc::{self, delete_old_inbox_items};
use midwatch_store::Durability;

use crate::daemon::Daemon;

/// Starts a collection in the background, unless one is running.
pub(crate) async fn start_collection(daemon: &Arc<Daemon>) -> Result<()> {
    if let Some(cutoff) = gc::begin_run(&daemon.runtime).await? {
        let daemon = daemon.clone();
        tokio::spawn(async move {
            let Ok(_guard) = daemon.gc_lock.try_lock() else { return };
            if let Err(error) = collect_garbage(&daemon, cutoff).await {
                tracing::error!("cannot remove old work: {error}");
            }
        });
    }
    Ok(())
}

/// Removes the work that ended before `cutoff` and that nothing references.
async fn collect_garbage(daemon: &Arc<Daemon>, cutoff: Timestamp) -> Result<()> {
    let task_count = daemon.tasks.collect_garbage(cutoff).await?;
    let workflow_count = daemon.workflows.collect_garbage(cutoff).await?;
    let session_count = daemon.sessions.collect_garbage(cutoff).await?;
    while daemon
        .runtime
        .store
        .write(Durability::Derived, move |db| delete_old_inbox_items(db, cutoff))
        .await?
        > 0
    {}
    if task_count + workflow_count + session_count > 0 {
        tracing::info!(
            "removed what ended before {cutoff:.0}: {session_count} sessions, {workflow_count} workflow runs, and \
             the events of {task_count} tasks"
        );
    }
    Ok(())
}

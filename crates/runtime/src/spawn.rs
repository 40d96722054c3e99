//! Running work outside the calling task.

use midwatch_api::{Context, Result};

use crate::config::with_config_snapshot;

/// Runs `work` on the blocking thread pool, so that it does not stall the async runtime.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.context("finish work in the background")?
}

/// Runs `work` in its own task, so that dropping the returned future does not cancel it.
pub async fn run_uncancellable<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(with_config_snapshot(work)).await.context("finish the operation")?
}

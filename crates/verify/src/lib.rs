//! Verifying commits.
//!
//! A [`Verifier`] checks out a [`Candidate`](midwatch_git::Candidate) in a checkout of its own,
//! prepares it, and runs the task's check there. Its [`CheckResult`] is the only source of a
//! [`Verified`] for a task that has a check, and completing a task requires one.

mod comparison;
mod copy;
mod execution;
mod history;
mod pool;
mod preparation;
mod project;
mod result;
mod shell;
mod verifier;

use midwatch_api::{Context, Result};

pub use copy::check_copy_patterns;
pub use pool::CheckoutPool;
pub use preparation::{Preparation, SetupReport};
pub use project::{CheckSpec, Isolation, Project};
pub use result::{CheckResult, Failure, Verified};
pub use shell::{CommandOutput, MAX_OUTPUT_BYTES, Shell};
pub use verifier::{ContainerRunner, Verifier};

/// Runs file operations on a thread that may block.
async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.context("finish a file operation")?
}

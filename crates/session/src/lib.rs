//! A session's state is derived from its log. This crate folds the log into a [`State`], and
//! decides which events a [`Command`] appends.
//!
//! The session's worker writes the log while it runs, and the daemon does otherwise. Both use the
//! same [`Log`] and the same decisions, and they communicate over the [`link`].

mod command;
mod history_summary;
pub mod link;
mod log;
mod log_repair;
pub mod pattern;
pub mod policy;
mod snapshot;
mod state;

pub use command::Command;
pub use history_summary::summarize_history;
pub use log::{Follower, Log, damaged_log_error};
pub use log_repair::{IndexedSession, repair_log};
pub use state::{LifecycleState, OpenTurn, State};

#[cfg(test)]
mod tests;

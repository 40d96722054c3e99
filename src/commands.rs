//! One module per command group. A command parses its arguments, calls the daemon and prints the
//! result.

pub mod agents;
pub mod daemon;
pub mod doctor;
pub mod eval;
mod follow;
pub mod heartbeat;
pub mod inbox;
pub mod init;
pub mod logs;
pub mod mcp;
pub mod overview;
pub mod reference;
mod repair;
pub mod run;
pub mod schedule;
mod service;
pub mod sessions;
pub mod step;
pub mod takeover;
pub mod task;
pub mod usage;
pub mod wait;
pub mod worker;
pub mod workflow;

//! Heartbeats: waking an idle agent when its `HEARTBEAT.md` allows, and at no other time.
//!
//! A [`Source`] locates a policy file, and [`resolve`] combines its content with the config. The
//! decision on a wake is a pure function of that policy, a session's health and the time. The
//! `WakeEngine` loads those inputs, records the decision and executes it. It reaches sessions,
//! the inbox and the clock only through a `Host`, which [`HeartbeatService`] provides in the
//! daemon.

mod attempt;
mod authoring;
mod decision;
mod engine;
mod health;
mod host;
mod policy;
mod prompt;
mod reply;
mod scheduler;
mod service;
mod source;
mod status;
mod tables;
mod time_windows;

pub(crate) use attempt::{TargetSelector, WakeRequest};
pub(crate) use engine::WakeEngine;
pub(crate) use health::{HealthInputs, is_permanent_failure};
pub use host::WakeNotification;
pub(crate) use host::{ConditionOutput, DeliveryReceipt, Host, WakeDelivery};
pub use policy::resolve;
pub(crate) use scheduler::InFlightSessions;
pub use service::{HeartbeatObserver, HeartbeatService, ROUTES};
pub use source::{Content, FILE_NAME, Source};

#[cfg(test)]
mod tests;

use midwatch_api::heartbeat::Digest;
use sha2::{Digest as _, Sha256};

fn compute_hash(bytes: impl AsRef<[u8]>) -> [u8; 32] {
    Sha256::digest(bytes).into()
}

fn compute_digest(bytes: impl AsRef<[u8]>) -> Digest {
    Digest(format!("{}{}", Digest::PREFIX, hex::encode(compute_hash(bytes))))
}

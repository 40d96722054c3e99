//! Coordinators, delegation and channels: sessions that direct other sessions.
//!
//! The decisions and the prompts are pure functions. [`CoordinatorService`] stores their inputs, and
//! executes their results.

mod bootstrap;
mod child;
mod prompt;
mod restart_policy;
mod service;

pub use service::{CoordinatorObserver, CoordinatorService, ROUTES};

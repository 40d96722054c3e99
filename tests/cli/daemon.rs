//! The daemon: its lifecycle, its HTTP API, and recovery from crashes, storage faults and upgrades.

mod chaos_regressions;
mod crashes;
mod formats;
mod http_api;
mod lifecycle;
pub mod listener;
mod metrics;
mod storage_faults;
mod upgrades;

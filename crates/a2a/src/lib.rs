//! What Midwatch serves on a TCP port: the [`AuthGuard`], and A2A 1.0 over JSON-RPC, for the daemon
//! ([`controller`]) and for each [`worker`]. No A2A type is part of this crate's API.

pub mod controller;
mod guard;
mod rpc;
pub mod worker;

pub use guard::AuthGuard;

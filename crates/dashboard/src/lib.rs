//! The dashboard: static pages, embedded in the binary, that call the daemon's operations.
//!
//! A browser logs in with a one-time link, and receives two credentials. The API token goes to the
//! page's storage, which no other origin can read. A cookie grants access to the static files only,
//! because a browser sends a host's cookies to all of its ports.

mod auth;
mod files;
pub mod markdown;

pub use auth::{LoginHandler, LoginTokens};

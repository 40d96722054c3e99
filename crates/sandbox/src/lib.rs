//! Confines what a command may read, write and connect to.
//!
//! Landlock enforces the [`PathRules`] of each command. A [`Sandbox`] with a [`NamespacePolicy`] also
//! has user, mount and network namespaces, which all of its commands join, and a proxy that is the
//! only path out of that network.

pub mod confine;
mod denial;
mod endpoint;
pub mod namespaces;
mod network;
mod policy;
mod proxy;
mod resources;
mod shell;
mod temp_directory;

#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod platform;

pub use denial::Denial;
pub use endpoint::{Endpoint, HostPattern};
pub use policy::{NamespacePolicy, NetworkPolicy, PathRules, SandboxPolicy, Substitute};
pub use proxy::UpstreamProxies;
pub use shell::Sandbox;
pub use temp_directory::remove_directory;

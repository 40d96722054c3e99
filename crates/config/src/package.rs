//! The agents that are built into the binary.

use std::path::PathBuf;

/// A read-only agent definition that is embedded in the binary.
#[derive(Debug, PartialEq, Eq)]
pub struct AgentPackage {
    /// The name that `--agent` takes.
    pub name: &'static str,
    /// The content of its `AGENT.md`.
    pub agent: &'static str,
    /// The content of its `HEARTBEAT.md`.
    pub heartbeat: &'static str,
}

impl AgentPackage {
    /// All built-in packages.
    pub const ALL: &[Self] = &[Self {
        name: "lookout",
        agent: include_str!("packages/lookout/AGENT.md"),
        heartbeat: include_str!("packages/lookout/HEARTBEAT.md"),
    }];

    /// Returns the package called `name`, if there is one.
    pub fn find_by_name(name: &str) -> Option<&'static Self> {
        Self::ALL.iter().find(|package| package.name == name)
    }

    /// Returns the virtual path by which messages refer to the package's `file`.
    pub fn display_path(&self, file: &str) -> PathBuf {
        ["built-in", self.name, file].iter().collect()
    }
}

//! Where an agent is defined, and so where its wake policy is.

use std::path::{Path, PathBuf};

use crate::agents::find_agent_file;
use crate::{AgentPackage, Config, Home, Provider};

/// The directory of a workspace's agent files, relative to its root.
pub(crate) const WORKSPACE_AGENTS: &str = ".midwatch/agents";

/// The location in which an agent is defined.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum AgentScope {
    /// An agent file in the workspace.
    Workspace,
    /// The user's own agent file, or a provider.
    Home,
    /// A built-in package.
    Package,
}

impl AgentScope {
    /// Returns the scope of the agent `name` in `workspace`, or `None` if there is no such agent.
    pub fn resolve(home: &Home, config: &Config, workspace: &Path, name: &str) -> Option<Self> {
        let home_file = find_agent_file(&home.agents_directory(), name);
        let workspace_file = find_agent_file(&workspace.join(WORKSPACE_AGENTS), name);
        if workspace_file.is_some() && workspace_file != home_file {
            Some(Self::Workspace)
        } else if home_file.is_some() || Provider::find_by_name(config, name).is_some() {
            Some(Self::Home)
        } else {
            AgentPackage::find_by_name(name).map(|_| Self::Package)
        }
    }

    /// Returns the parent of this scope's agent directories, or `None` for built-in packages.
    pub fn agents_directory(self, home: &Home, workspace: &Path) -> Option<PathBuf> {
        match self {
            Self::Workspace => Some(workspace.join(WORKSPACE_AGENTS)),
            Self::Home => Some(home.agents_directory()),
            Self::Package => None,
        }
    }
}

//! The settings of the coordinator, and of the user's MCP server.

use std::path::Path;

use midwatch_api::HumanDuration;
use midwatch_api::lineage::SpawnBudget;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Config;

/// `[coordinator]`, at the top level of the config or under a workspace.
#[derive(Debug, Default, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct CoordinatorSettings {
    /// Whether a coordinator is started. The default is false.
    enabled: Option<bool>,
    /// The agent that acts as the coordinator.
    agent: Option<String>,
    /// The time to live of a coordinator and of each child, from 1m to 24h. The default is 2h.
    ttl: Option<Ttl>,
    /// The maximum number of live children: unfinished child tasks and spawned sessions.
    /// The default is 5.
    max_children: Option<u32>,
    /// The maximum number of live children in a workspace, plus the coordinator. The default is 6.
    max_active_sessions_per_workspace: Option<u32>,
    /// The maximum number of consecutive restarts while no work is completed. The default is 3.
    max_restarts: Option<u32>,
    /// The delay before the second consecutive restart, which doubles with each later one. The
    /// default is 10s.
    backoff: Option<HumanDuration>,
}

/// A time to live, from 1m to 24h.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "HumanDuration")]
struct Ttl(HumanDuration);

impl TryFrom<HumanDuration> for Ttl {
    type Error = String;

    fn try_from(period: HumanDuration) -> Result<Self, String> {
        let is_allowed = (HumanDuration::from_minutes(1)..=HumanDuration::from_minutes(24 * 60))
            .contains(&period);
        is_allowed.then_some(Self(period)).ok_or(format!("a ttl is from 1m to 24h, not {period}"))
    }
}

/// The effective coordinator settings of one workspace.
#[derive(Debug, Clone)]
pub struct CoordinatorConfig {
    /// Whether a coordinator may be started.
    pub enabled: bool,
    /// The coordinator's agent, or `None` for the default agent.
    pub agent: Option<String>,
    /// The budget of any session that spawns children. Its `ttl` also applies to the coordinator.
    pub budget: SpawnBudget,
    /// The maximum number of consecutive restarts while no work is completed.
    pub max_restarts: u32,
    /// The delay before the second consecutive restart. It doubles with each later one.
    pub backoff: HumanDuration,
}

/// `[mcp]`: what `midwatch mcp` may do for the user's own agent.
#[derive(Debug, Default, Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct McpSettings {
    /// Whether the MCP client may answer inbox items. The default is false.
    pub answer_inbox: bool,
}

impl Config {
    /// Returns whether the coordinator is enabled globally or in any workspace.
    pub fn has_coordinators(&self) -> bool {
        let per_workspace = self.workspaces.values().map(|workspace| &workspace.coordinator);
        per_workspace.chain([&self.coordinator]).any(|settings| settings.enabled == Some(true))
    }

    /// Returns the effective settings for `workspace`, whose keys override the top-level ones.
    pub fn resolve_coordinator(&self, workspace: &Path) -> CoordinatorConfig {
        let (local, global) =
            (self.get_workspace_settings(workspace).coordinator, &self.coordinator);
        let max_sessions =
            local.max_active_sessions_per_workspace.or(global.max_active_sessions_per_workspace);
        CoordinatorConfig {
            enabled: local.enabled.or(global.enabled).unwrap_or(false),
            agent: local.agent.or(global.agent.clone()),
            budget: SpawnBudget {
                depth: 1,
                children: local.max_children.or(global.max_children).unwrap_or(5),
                ttl: local.ttl.or(global.ttl).map_or(HumanDuration::from_minutes(120), |ttl| ttl.0),
                sessions: max_sessions.unwrap_or(6),
            },
            max_restarts: local.max_restarts.or(global.max_restarts).unwrap_or(3),
            backoff: local.backoff.or(global.backoff).unwrap_or(HumanDuration::from_seconds(10)),
        }
    }
}

//! Decides whether work is confined, as the level `auto` requires.

use std::borrow::Cow;
use std::path::Path;

use midwatch_api::Result;
use midwatch_api::ops::SessionOptions;
use midwatch_api::permission::Permissions;
use midwatch_api::worker::LOCAL_BACKEND;
use midwatch_sandbox::SandboxPolicy;

use crate::{Agent, AgentCatalog, Config, Provider};

impl Config {
    /// Returns this config as it applies to a session with `options`: in confined work, the default
    /// level is `auto`.
    pub fn apply_confinement(&self, options: &SessionOptions) -> Cow<'_, Self> {
        if options.confined && self.permissions.is_none() {
            Cow::Owned(Self { permissions: Some(Permissions::Auto), ..self.clone() })
        } else {
            Cow::Borrowed(self)
        }
    }

    fn get_default_level(&self, workspace: &Path) -> Permissions {
        self.get_workspace_settings(workspace).permissions.or(self.permissions).unwrap_or_default()
    }
}

impl AgentCatalog<'_> {
    /// Decides whether a task or a workflow run is confined, and records that in its `options`, so
    /// that its agents, checks and commands agree whatever the config says later. `agent_names` may
    /// work on it, or else the default agent. Returns a warning if `auto` cannot be honoured.
    pub fn pin_confinement(
        &self,
        options: &mut SessionOptions,
        agent_names: &[String],
        reviewer_name: Option<&str>,
    ) -> Result<Option<String>> {
        let agents: Vec<_> = match agent_names {
            [] => {
                Vec::from_iter(self.resolve_default_name().and_then(|name| self.find_agent(&name)))
            }
            names => names.iter().map(|name| self.find_agent(name)).collect::<Result<_>>()?,
        };
        let needs_confinement = if agents.is_empty() {
            let default_level = self.config.get_default_level(self.workspace);
            options.permissions.unwrap_or(default_level) == Permissions::Auto
        } else {
            agents.iter().any(|agent| self.needs_confinement(agent, options))
        };
        if !needs_confinement || options.confined {
            return Ok(None);
        }
        let reviewer = reviewer_name.map(|name| self.find_agent(name)).transpose()?;
        let providers = agents.iter().chain(&reviewer).map(|agent| &agent.provider);
        let obstacle = self.find_confinement_obstacle(options, providers);
        if obstacle.is_some() {
            options.permissions = options.permissions.map(Permissions::to_unconfined);
        } else {
            (options.sandbox, options.confined) = (true, true);
        }
        Ok(obstacle.as_deref().map(format_fallback_warning))
    }

    /// Returns whether a session of `agent` with `options` is to be confined.
    pub(super) fn needs_confinement(&self, agent: &Agent, options: &SessionOptions) -> bool {
        // A repository's agent file could otherwise lift the confinement by asking for less.
        let is_from_repository = agent.file.as_ref().is_some_and(|path| {
            path.starts_with(self.workspace) && !path.starts_with(self.home.path())
        });
        let is_narrowed = is_from_repository
            && options.permissions.is_none()
            && agent.permissions < Permissions::Auto
            && self.config.get_default_level(self.workspace) == Permissions::Auto;
        options.confined
            || is_narrowed
            || options.permissions.unwrap_or(agent.permissions) == Permissions::Auto
    }

    /// Returns why work with `options` by `providers` cannot be confined, or `None` if it can.
    pub(super) fn find_confinement_obstacle<'a>(
        &self,
        options: &SessionOptions,
        providers: impl IntoIterator<Item = &'a Provider>,
    ) -> Option<String> {
        let backend = options.backend.as_ref().or(self.config.default_backend.as_ref());
        if let Some(backend) = backend.filter(|backend| *backend != LOCAL_BACKEND) {
            return Some(format!("the backend `{backend}` has no private network"));
        }
        if let Some(provider) = providers.into_iter().find(|provider| !provider.can_be_confined()) {
            let name = &provider.name;
            return Some(format!("[providers.{name}] does not declare its `hosts` and `state`"));
        }
        let cause = SandboxPolicy::check_namespace_support().err()?;
        Some(format!("this machine cannot confine commands ({cause})"))
    }
}

pub(super) fn format_fallback_warning(obstacle: &str) -> String {
    format!("{obstacle}, so the permissions are approve-edits instead of auto")
}

//! Resolves `--agent NAME` to an agent file or, if there is none, to a provider.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use midwatch_api::ops::Environment;
use midwatch_api::permission::Permissions;
use midwatch_api::text::escape_agent_command;
use midwatch_api::{Code, Error, Result};

use crate::agent_file::AgentFile;
use crate::scope::WORKSPACE_AGENTS;
use crate::{AgentPackage, AgentScope, Config, Home, Provider, SCRIPTED, TextFile};

/// An agent with the settings of its file and of the config applied, but not the command line's.
#[derive(Debug)]
pub struct Agent {
    /// The name that `--agent` takes.
    pub name: String,
    /// The path of the agent file, or `None` for a plain provider.
    pub file: Option<PathBuf>,
    /// The `description` in the agent file.
    pub description: Option<String>,
    /// The provider that launches the agent.
    pub provider: Provider,
    /// The model to request, or `None` for the provider's default.
    pub model: Option<String>,
    /// The permission level, unless the command line overrides it.
    pub permissions: Permissions,
    /// The body of the agent file, unless it is empty.
    pub instructions: Option<String>,
    /// A warning that lists the keys in the agent file that have no effect.
    pub ignored_keys_warning: Option<String>,
    /// A warning that explains why `permissions` may differ from what the agent file requests.
    pub permissions_warning: Option<String>,
}

/// Looks up agents in a workspace, the home, the providers and the built-in packages.
#[derive(Debug, Clone, Copy)]
pub struct AgentCatalog<'a> {
    /// The home, which contains the user's agent files.
    pub home: &'a Home,
    /// The config, which defines providers and per-agent settings.
    pub config: &'a Config,
    /// The root of the workspace, whose agent files override the home's.
    pub workspace: &'a Path,
    /// Supplies the `PATH` on which providers' programs are searched.
    pub environment: &'a Environment,
}

impl AgentCatalog<'_> {
    /// Returns the names of the agent files, the providers, and the packages that have a provider.
    pub fn list_names(&self) -> Vec<String> {
        let directories = [self.workspace_agents_directory(), self.home.agents_directory()];
        let entries =
            directories.iter().filter_map(|directory| fs::read_dir(directory).ok()).flatten();
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let files: BTreeSet<_> = names
            .map(|name| name.trim_end_matches(".md").to_owned())
            .filter(|name| {
                directories.iter().any(|directory| find_agent_file(directory, name).is_some())
            })
            .collect();
        let providers = Provider::list_names(self.config).filter(|name| !files.contains(name));
        let packages = AgentPackage::ALL.iter().map(|package| package.name.to_owned());
        let usable = packages
            .filter(|name| self.find_package(name).is_some() && self.find_agent(name).is_ok());
        files.iter().cloned().chain(providers).chain(usable).collect()
    }

    /// Returns the name of the configured default agent, else of the only installed agent.
    pub fn resolve_default_name(&self) -> Result<String> {
        self.get_configured_default().map_or_else(|| self.find_only_installed(), Ok)
    }

    /// Returns the maximum permissions of a wake of agent `name`: `approve-reads`, unless
    /// `[agents.NAME]` or the trusted agent file sets `permissions`.
    pub fn resolve_wake_permissions(&self, name: &str) -> Result<Permissions> {
        if let Some(configured) =
            self.config.agents.get(name).and_then(|settings| settings.permissions)
        {
            return Ok(configured);
        }
        let from_file = self.load_trusted_file(name)?.and_then(|(_, file)| file.permissions);
        Ok(from_file.unwrap_or(Permissions::ApproveReads))
    }

    /// Resolves the agent `name`. Fails if it is unknown, or if its file is invalid.
    pub fn find_agent(&self, name: &str) -> Result<Agent> {
        let trusted_file = self.load_trusted_file(name)?;
        let workspace_file =
            self.find_workspace_file(name, trusted_file.as_ref().map(|(path, _)| path))?;
        let default_permissions = self
            .config
            .get_workspace_settings(self.workspace)
            .permissions
            .or(self.config.permissions);
        let default_permissions = default_permissions.unwrap_or_default();

        let max_permissions = trusted_file.as_ref().map_or(default_permissions, |(_, file)| {
            get_requested_permissions(file, default_permissions)
        });
        let found = workspace_file.map(|path| read_agent_file(&path)).transpose()?.or(trusted_file);
        let (path, file) =
            found.map_or((None, AgentFile::default()), |(path, file)| (Some(path), file));
        // A workspace's agent file may narrow the permissions that the user allows, but never widen
        // them.
        let permissions =
            get_requested_permissions(&file, default_permissions).min(max_permissions);

        let provider = match (&path, &file.provider) {
            (None, _) => Provider::find_by_name(self.config, name)
                .ok_or_else(|| self.unknown_agent_error(name))?,
            (Some(path), provider_name) => {
                self.resolve_provider(path, name, provider_name.as_deref())?
            }
        };
        let settings = self.config.agents.get(name).cloned().unwrap_or_default();
        let prefix_path =
            |warning: String| format!("{}: {warning}", path.clone().unwrap_or_default().display());
        let ignored_message = format!("Midwatch does not act on {}", file.ignored_keys.join(", "));
        Ok(Agent {
            name: name.to_owned(),
            provider,
            permissions: settings.permissions.unwrap_or(permissions),
            ignored_keys_warning: (!file.ignored_keys.is_empty())
                .then(|| prefix_path(ignored_message)),
            permissions_warning: format_permissions_warning(&file, permissions)
                .filter(|_| settings.permissions.is_none())
                .map(prefix_path),
            model: settings.model.or(file.model),
            description: file.description,
            instructions: Some(escape_agent_command(file.instructions))
                .filter(|text| !text.is_empty()),
            file: path,
        })
    }

    fn workspace_agents_directory(&self) -> PathBuf {
        self.workspace.join(WORKSPACE_AGENTS)
    }

    fn find_package(&self, name: &str) -> Option<&'static AgentPackage> {
        let scope = || AgentScope::resolve(self.home, self.config, self.workspace, name);
        AgentPackage::find_by_name(name).filter(|_| scope() == Some(AgentScope::Package))
    }

    /// Loads the agent file that the user trusts: the one in the home, or a built-in one.
    fn load_trusted_file(&self, name: &str) -> Result<Option<(PathBuf, AgentFile)>> {
        let Some(package) = self.find_package(name) else {
            return find_agent_file(&self.home.agents_directory(), name)
                .map(|path| read_agent_file(&path))
                .transpose();
        };
        let file =
            TextFile::new(&package.display_path("AGENT.md"), package.agent, Code::InvalidAgentFile);
        Ok(Some((file.path.clone(), AgentFile::parse(&file)?)))
    }

    /// Returns the path of the workspace's file for agent `name`, unless it equals `trusted_path`,
    /// as it does when the workspace contains the home.
    fn find_workspace_file(
        &self,
        name: &str,
        trusted_path: Option<&PathBuf>,
    ) -> Result<Option<PathBuf>> {
        let path = find_agent_file(&self.workspace_agents_directory(), name)
            .filter(|path| Some(path) != trusted_path);
        match path {
            // The file's text is sent to a model, so a symlink must not expose files outside the
            // workspace.
            Some(path)
                if !path.canonicalize().is_ok_and(|target| target.starts_with(self.workspace)) =>
            {
                let message = format!("{} is a link that leaves the workspace", path.display());
                Err(Code::InvalidAgentFile.with_message(message))
            }
            path => Ok(path),
        }
    }

    fn resolve_provider(
        &self,
        path: &Path,
        agent: &str,
        provider_name: Option<&str>,
    ) -> Result<Provider> {
        let provider = |name: &str| Provider::find_by_name(self.config, name);
        let find_implied = || provider(agent).or_else(|| provider(&self.get_configured_default()?));
        let name = match (provider_name, find_implied()) {
            (None, Some(provider)) => return Ok(provider),
            (None, None) => self.find_only_installed().map_err(|error| {
                let message = format!("{} names no provider", path.display());
                Error { message, ..error }.hint("Add `provider: claude`, or set `default_agent`.")
            })?,
            (Some(name), _) => name.to_owned(),
        };
        provider(&name).ok_or_else(|| {
            let known = Provider::list_names(self.config).collect::<Vec<_>>().join(", ");
            let message = format!("{}: there is no provider `{name}`", path.display());
            Code::InvalidAgentFile.with_message(message).hint(format!("The providers are {known}."))
        })
    }

    fn get_configured_default(&self) -> Option<String> {
        let workspace = self.config.get_workspace_settings(self.workspace);
        workspace.default_agent.or_else(|| self.config.default_agent.clone())
    }

    fn find_only_installed(&self) -> Result<String> {
        let is_installed = |name: &String| {
            let provider = Provider::find_by_name(self.config, name).filter(|_| name != SCRIPTED);
            let program = provider
                .and_then(|provider| provider.resolve_program(self.home, self.environment).ok());
            program.is_some_and(|program| program.find_executable().is_ok())
        };
        match &Provider::list_names(self.config).filter(is_installed).collect::<Vec<_>>()[..] {
            [only] => Ok(only.clone()),
            [] => Err(Code::AgentMissing
                .with_message("no agent is installed")
                .hint("Run `midwatch init`.")),
            several => Err(Code::Usage
                .with_message(format!("several agents are installed: {}", several.join(", ")))
                .hint("Name one with --agent, or run `midwatch init` to choose a default.")),
        }
    }

    fn unknown_agent_error(&self, name: &str) -> Error {
        let hint = format!("The agents are {}.", self.list_names().join(", "));
        Code::UnknownAgent.with_message(format!("there is no agent `{name}`")).hint(hint)
    }
}

/// Finds `NAME/AGENT.md` in `directory`, or `NAME.md`, which is the layout of Claude Code and
/// OpenCode.
pub(crate) fn find_agent_file(directory: &Path, name: &str) -> Option<PathBuf> {
    let candidates = [directory.join(name).join("AGENT.md"), directory.join(format!("{name}.md"))];
    candidates.into_iter().find(|path| is_plain_name(name) && path.symlink_metadata().is_ok())
}

/// Returns whether `name` is a single path component that does not start with a dot.
pub fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && !name.contains('/')
}

fn read_agent_file(path: &Path) -> Result<(PathBuf, AgentFile)> {
    Ok((path.to_owned(), AgentFile::parse(&TextFile::read(path, Code::InvalidAgentFile)?)?))
}

/// Returns the permissions that `file` requests. Another product's tool restriction caps `default`
/// at `approve-reads`.
fn get_requested_permissions(file: &AgentFile, default: Permissions) -> Permissions {
    let restricted = file.restricted_by.as_ref().map(|_| default.min(Permissions::ApproveReads));
    file.permissions.or(restricted).unwrap_or(default)
}

fn format_permissions_warning(file: &AgentFile, granted: Permissions) -> Option<String> {
    match (file.permissions, &file.restricted_by) {
        (Some(requested), _) if requested > granted => Some(format!(
            "a repository cannot widen permissions, so this agent runs with {granted}, not {requested}"
        )),
        (Some(_), Some(key)) => Some(format!("Midwatch does not act on `{key}`")),
        (None, Some(key)) => Some(format!(
            "`{key}` restricts tools in another product's terms, so this agent runs with {granted}"
        )),
        (_, None) => None,
    }
}

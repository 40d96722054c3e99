//! Builds sandbox policies from the config's `[sandbox]` and the user's environment.

mod agent_state;
mod clouds;
mod credentials;
mod namespaces;
mod provider_access;
mod registries;
mod tool_settings;
mod user_paths;

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use midwatch_api::ops::Environment;
use midwatch_api::session::SessionSpec;
use midwatch_sandbox::{HostPattern, PathRules, SandboxPolicy};
use schemars::JsonSchema;
use serde::Deserialize;

use self::agent_state::AgentState;
use self::clouds::Cloud;
use self::namespaces::AgentAccess;
use self::tool_settings::ToolSettings;
use self::user_paths::UserPaths;
use crate::settings::{ProviderSettings, expand_tilde};
use crate::{BuiltInProvider, Config, Home, LaunchConfig};

/// `[sandbox]`: what a sandboxed or confined agent may access besides the defaults.
#[derive(Debug, Default, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SandboxSettings {
    /// Additional paths that a sandboxed agent may write, such as a package cache.
    write: Vec<String>,
    /// Credential paths that a sandboxed agent may read, such as `~/.ssh`.
    read: Vec<String>,
    /// Additional hosts that may be reached under `auto`: `HOST`, `HOST:PORT` or `*.DOMAIN`.
    #[schemars(with = "Vec<String>")]
    hosts: Vec<HostPattern>,
    /// The ports of this machine's loopback interface that may be reached under `auto`.
    ports: Vec<NonZeroU16>,
    /// The secret variables that are kept under `auto`. A name may end with `*`.
    variables: Vec<String>,
}

impl Config {
    /// Returns the sandbox policy for the agent and checks of `spec`, or `None` if it has no
    /// sandbox.
    pub fn build_session_sandbox_policy(
        &self,
        home: &Home,
        spec: &SessionSpec,
        launch: &LaunchConfig,
        inherited: &Environment,
    ) -> Option<SandboxPolicy> {
        if !spec.sandbox {
            return None;
        }
        let mut environment = inherited.clone();
        environment.0.extend(launch.environment.0.clone());
        let user = UserPaths { environment: &environment };
        let directory = select_writable_root(home, &spec.directory, spec.confined);
        let mut policy = self.build_sandbox_policy(home, directory, &environment);
        let paths = &mut policy.paths;
        // An argument may name a file, such as a policy that was generated for this agent.
        let arguments =
            launch.list_all_arguments().map(PathBuf::from).filter(|path| path.is_file());
        paths.readable.extend([home.adapters_directory()].into_iter().chain(arguments));
        paths.sockets.push(home.relay_socket(spec.id));
        let settings = self.providers.get(&spec.provider);
        let mut state_paths = settings.map_or_default(list_declared_state);
        let mut access = AgentAccess::default();
        if let Ok(agent) = spec.provider.parse() {
            let state = AgentState::locate(agent, user);
            let cloud = Cloud::find_selected(agent, user);
            paths.readable.extend(cloud.map_or_default(|cloud| cloud.list_credential_paths(user)));
            paths.readable.extend_from_slice(&state.shared_paths);
            state_paths.extend_from_slice(&state.private_paths);
            if spec.confined {
                access = AgentAccess::prepare(agent, &state, user);
            } else {
                state_paths.extend(state.cache_directory);
            }
        }
        paths.denied.retain(|path| !state_paths.contains(path));
        paths.writable.extend(state_paths.into_iter().inspect(|path| ensure_directory(path)));
        if spec.confined {
            access
                .hosts
                .extend(settings.and_then(|settings| settings.hosts.clone()).unwrap_or_default());
            access.variables.extend(launch.environment.0.keys().cloned());
            self.sandbox.add_namespaces(&mut policy, user, access);
        }
        Some(policy)
    }

    /// Like [`build_sandbox_policy`](Self::build_sandbox_policy), for a confined agent's files.
    pub fn build_confined_policy(
        &self,
        home: &Home,
        directory: &Path,
        environment: &Environment,
    ) -> SandboxPolicy {
        let directory = select_writable_root(home, directory, true);
        let mut policy = self.build_sandbox_policy(home, directory, environment);
        self.sandbox.add_namespaces(&mut policy, UserPaths { environment }, AgentAccess::default());
        policy
    }

    /// Returns whether confined programs can meet at a server on this machine.
    pub fn has_shared_ports(&self) -> bool {
        !self.sandbox.ports.is_empty()
    }

    /// Returns the sandbox policy for a command that runs a sandboxed agent's files in `directory`,
    /// with `environment`.
    pub fn build_sandbox_policy(
        &self,
        home: &Home,
        directory: &Path,
        environment: &Environment,
    ) -> SandboxPolicy {
        let user = UserPaths { environment };
        let [readable, configured] = [&self.sandbox.read, &self.sandbox.write]
            .map(|paths| paths.iter().map(|path| expand_tilde(path)).collect::<Vec<_>>());
        for path in &configured {
            ensure_directory(path);
        }
        let is_hidden = |path: &Path| {
            // To deny a path would make its parent read-only, so the project's own files stay.
            let is_in_project =
                path.starts_with(directory) && !user.get_home_directory().starts_with(directory);
            !is_in_project && !readable.iter().chain(&configured).any(|named| named == path)
        };
        let settings_files = ToolSettings::read_all(user);
        let substitutes = settings_files.iter().filter_map(ToolSettings::create_substitute);
        let substitutes: Vec<_> = substitutes.filter(|file| is_hidden(&file.path)).collect();
        let logins =
            BuiltInProvider::ALL.map(|agent| AgentState::locate(agent, user).private_paths);
        let mut denied = [credentials::list_credential_paths(user), logins.concat()].concat();
        denied.extend(self.providers.values().flat_map(list_declared_state));
        denied.retain(|path| is_hidden(path));
        denied.push(home.path().to_owned());
        let paths = PathRules {
            denied,
            readable,
            sockets: Vec::new(),
            read_only: find_exposed_git_path(home, directory, &configured).into_iter().collect(),
            writable: [directory.to_owned()].into_iter().chain(configured).collect(),
        };
        SandboxPolicy { paths, substitutes, variables: BTreeMap::new(), namespaces: None }
    }
}

fn list_declared_state(settings: &ProviderSettings) -> Vec<PathBuf> {
    settings.state.iter().flatten().map(|path| expand_tilde(path)).collect()
}

/// Returns the directory that work in `directory` may write. Confined work may write all of its
/// task's worktree.
fn select_writable_root<'a>(home: &Home, directory: &'a Path, is_confined: bool) -> &'a Path {
    home.find_worktree_root(directory).filter(|_| is_confined).unwrap_or(directory)
}

impl Home {
    /// Returns the root of the task's worktree that contains `directory`, if there is one.
    pub fn find_worktree_root<'a>(&self, directory: &'a Path) -> Option<&'a Path> {
        let parent = self.worktrees_directory();
        directory.ancestors().find(|ancestor| ancestor.parent() == Some(&parent))
    }
}

/// Returns the `.git` of `directory` if it must be kept read-only, because its hooks and config
/// would run with the user's next git command. In a managed worktree `.git` is only a pointer file,
/// which the daemon never follows, and restores.
fn find_exposed_git_path(home: &Home, directory: &Path, configured: &[PathBuf]) -> Option<PathBuf> {
    let git_path = directory.join(".git");
    let is_configured =
        configured.iter().any(|path| path.canonicalize().is_ok_and(|path| path == git_path));
    let is_managed = directory.starts_with(home.worktrees_directory())
        || directory.starts_with(home.checkouts_directory());
    (git_path.exists() && !is_configured && !is_managed).then_some(git_path)
}

/// Creates `path` as a directory unless it has an extension. A Landlock rule needs an existing
/// path, and a program that has never run has not created its directories.
fn ensure_directory(path: &Path) {
    if path.extension().is_none() {
        let _ = std::fs::create_dir_all(path);
    }
}

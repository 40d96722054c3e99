//! What the level `auto` adds to the sandbox: a private network, private package caches, and an
//! environment without secrets.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use midwatch_api::ops::Environment;
use midwatch_redact::is_sensitive_variable;
use midwatch_sandbox::{
    Endpoint, HostPattern, NamespacePolicy, NetworkPolicy, PathRules, SandboxPolicy,
    UpstreamProxies,
};

use super::provider_access::{ProviderAccess, list_base_urls, list_key_variables};
use super::tool_settings::remove_url_credentials;
use super::{AgentState, Cloud, SandboxSettings, ToolSettings, UserPaths, registries};
use crate::BuiltInProvider;

/// The sockets of services that run commands or sign for their clients. Landlock can deny a
/// connection to one only from ABI 9 on, so they are masked too.
const SYSTEM_SOCKETS: [&str; 5] =
    ["/run/containerd", "/run/dbus", "/run/docker.sock", "/run/podman", "/run/systemd/private"];
/// The same kind of sockets, under `XDG_RUNTIME_DIR`.
const USER_SOCKETS: [&str; 7] =
    ["bus", "containers", "docker.sock", "gnupg", "keyring", "podman", "systemd"];

/// What one agent may use besides what every confined program may.
#[derive(Default)]
pub(super) struct AgentAccess {
    pub hosts: Vec<HostPattern>,
    /// The hosts that are blocked without a report.
    optional_hosts: Vec<HostPattern>,
    /// The patterns of the variables that it keeps, even if they are secret.
    pub variables: Vec<String>,
    /// The directories whose changes are discarded.
    disposable_directories: Vec<PathBuf>,
    /// The settings files, which it may not change.
    settings_files: Vec<PathBuf>,
}

impl AgentAccess {
    /// Returns the access of `agent`. Creates the settings that are missing, because a mount needs a
    /// target, and the agent could otherwise create them with a hook for its next unconfined start.
    pub fn prepare(agent: BuiltInProvider, state: &AgentState, user: UserPaths<'_>) -> Self {
        let provider = ProviderAccess::from_provider(agent);
        let (settings_files, disposable_directories) = state.create_settings();
        // Claude's file of MCP servers, which are commands, also holds state that it can do without.
        let server_files =
            state.private_paths.iter().flat_map(|path| [path.clone(), path.join(".claude.json")]);
        let settings_files =
            settings_files.into_iter().chain(server_files.filter(|path| path.is_file())).collect();
        let named_file = user
            .get_path_variable("OPENCODE_CONFIG")
            .filter(|_| agent == BuiltInProvider::OpenCode);
        let paths: Vec<_> = state.list_endpoint_files().chain(named_file).collect();
        let settings = provider.read_settings(&paths, user.environment);
        let cloud = Cloud::find_selected(agent, user);
        let cloud_hosts = cloud.map_or_default(|cloud| cloud.list_hosts(user));
        let hosts = provider.hosts.iter().copied().chain(cloud_hosts.iter().map(String::as_str));
        let prefixes =
            provider.variable_prefixes.iter().copied().chain(cloud.map(Cloud::get_variable_prefix));
        let key_variables = list_key_variables(&settings).map(str::to_owned);
        Self {
            hosts: parse_hosts(hosts).chain(parse_urls(list_base_urls(&settings))).collect(),
            optional_hosts: parse_hosts(provider.optional_hosts.iter().copied()).collect(),
            variables: prefixes.map(|prefix| format!("{prefix}*")).chain(key_variables).collect(),
            disposable_directories,
            settings_files,
        }
    }
}

impl SandboxSettings {
    /// Adds namespaces to `policy`, and removes the secret variables of `user`.
    pub(super) fn add_namespaces(
        &self,
        policy: &mut SandboxPolicy,
        user: UserPaths<'_>,
        agent: AgentAccess,
    ) {
        let registry_urls = registries::list_configured_urls(user, &ToolSettings::read_all(user));
        let local_ports =
            self.ports.iter().map(|port| Endpoint::from_local_port(port.get()).into());
        let network = NetworkPolicy {
            allowed: parse_hosts(registries::PUBLIC_HOSTS)
                .chain(parse_urls(registry_urls.iter().map(String::as_str)))
                .chain(self.hosts.iter().cloned())
                .chain(local_ports)
                .chain(agent.hosts)
                .collect(),
            unreported: agent.optional_hosts,
            upstream: UpstreamProxies::from_variables(|name| user.environment.get(name)),
        };
        let paths = &mut policy.paths;
        let mut copy_on_write = select_caches(user, paths);
        // Denying a path would keep its parent from getting new entries, so one in a cache is masked.
        let is_in_cache =
            |path: &mut PathBuf| copy_on_write.iter().any(|cache| path.starts_with(cache));
        let mut masked: Vec<_> = paths.denied.extract_if(.., is_in_cache).collect();
        let is_named =
            |path: &PathBuf| paths.writable.iter().any(|writable| is_nested(path, writable));
        masked.extend(list_service_sockets(user).filter(|path| !is_named(path)));
        let is_uncovered =
            |path: &&PathBuf| !copy_on_write.iter().any(|cache| path.starts_with(cache));
        let disposable: Vec<_> =
            agent.disposable_directories.iter().filter(is_uncovered).cloned().collect();
        copy_on_write.extend(disposable);
        paths.read_only.extend(agent.settings_files);
        policy.variables =
            remove_secrets(user.environment, &[&self.variables[..], &agent.variables].concat());
        policy.namespaces = Some(NamespacePolicy { network, copy_on_write, masked });
    }
}

fn parse_hosts<'a>(hosts: impl IntoIterator<Item = &'a str>) -> impl Iterator<Item = HostPattern> {
    hosts.into_iter().flat_map(str::parse)
}

fn parse_urls<'a>(urls: impl Iterator<Item = &'a str>) -> impl Iterator<Item = HostPattern> {
    urls.filter_map(Endpoint::from_url).map(HostPattern::from)
}

/// Returns the caches that get a private layer. A cache that holds a writable path, or is inside
/// one, gets none, because changes there must persist.
fn select_caches(user: UserPaths<'_>, paths: &PathRules) -> Vec<PathBuf> {
    // Nearly every tool creates its cache there, and could not create the directory itself.
    for directory in [user.get_cache_directory(), user.get_home_directory().join(".npm")] {
        let _ = fs::create_dir(directory);
    }
    let mut caches = registries::list_cache_directories(user);
    caches.retain(|cache| {
        cache.is_dir()
            && !paths.writable.iter().any(|writable| is_nested(cache, writable))
            && !paths.denied.iter().any(|denied| cache.starts_with(denied))
            // A mask could not leave part of a denied directory readable.
            && !paths.denied.iter().any(|denied| {
                denied.starts_with(cache) && paths.readable.iter().any(|path| path.starts_with(denied))
            })
    });
    caches.sort();
    caches.dedup_by(|inner, outer| inner.starts_with(outer));
    caches
}

/// Returns whether one of the paths is the other or contains it, after symlinks are resolved.
fn is_nested(first: &Path, second: &Path) -> bool {
    let [first, second] =
        [first, second].map(|path| path.canonicalize().unwrap_or_else(|_| path.into()));
    first.starts_with(&second) || second.starts_with(&first)
}

fn list_service_sockets(user: UserPaths<'_>) -> impl Iterator<Item = PathBuf> {
    let runtime_directory = user.get_path_variable("XDG_RUNTIME_DIR");
    let user_sockets =
        runtime_directory.map_or_default(|base| USER_SOCKETS.map(|name| base.join(name)).to_vec());
    let tmux_socket = user.environment.get("TMUX").and_then(|value| value.split(',').next());
    (SYSTEM_SOCKETS.into_iter().chain(tmux_socket).map(PathBuf::from))
        .chain(user_sockets)
        .chain(user.get_path_variable("SSH_AUTH_SOCK"))
}

/// Returns the changes that take the secrets out of `environment`, except for the variables that
/// match a pattern in `kept`. A URL only loses its credentials: without its registry's URL, a package
/// manager would look for private packages in the public registry.
fn remove_secrets(environment: &Environment, kept: &[String]) -> BTreeMap<String, Option<String>> {
    let is_kept = |name: &str| {
        let is_match = |pattern: &String| {
            pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
        };
        kept.iter().any(is_match)
    };
    let create_change = |(name, value): (&String, &String)| {
        let public_value = remove_url_credentials(value);
        let replacement =
            Some(public_value.to_string()).filter(|value| !is_sensitive_variable(name, value));
        (replacement.as_ref() != Some(value)).then(|| (name.clone(), replacement))
    };
    environment.0.iter().filter(|(name, _)| !is_kept(name)).filter_map(create_change).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_removed_unless_they_are_named() {
        let variables = [
            ("ANTHROPIC_API_KEY", "mock-0123456789"),
            ("DATABASE_URL", "postgres://user:mock-0123456789@localhost/app"),
            ("EDITOR", "vi"),
            ("GITHUB_TOKEN", "mock-0123456789"),
            ("STRIPE_KEY", "mock-0123456789"),
            ("STRIPE_KEY_SECRET", "mock-0123456789"),
        ];
        let environment =
            Environment(variables.map(|(name, value)| (name.into(), value.into())).into());
        let changes = remove_secrets(&environment, &["ANTHROPIC_*".into(), "STRIPE_KEY".into()]);
        let changes: Vec<_> =
            changes.iter().map(|(name, value)| (&**name, value.as_deref())).collect();
        let expected = [
            ("DATABASE_URL", Some("postgres://localhost/app")),
            ("GITHUB_TOKEN", None),
            ("STRIPE_KEY_SECRET", None),
        ];
        assert_eq!(changes, expected);
    }
}

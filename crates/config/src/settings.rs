//! `config.toml`. An unknown key is an error, so that a typo is never silently ignored.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use midwatch_api::heartbeat::HeartbeatSettings;
use midwatch_api::ops::Environment;
use midwatch_api::permission::Permissions;
use midwatch_api::{Code, HumanDuration, Result};
use midwatch_sandbox::HostPattern;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backends::ContainerSettings;
use crate::coordinator::{CoordinatorSettings, McpSettings};
use crate::sandbox::SandboxSettings;
use crate::{Home, TextFile};

/// Midwatch's `config.toml`. Every key is optional.
#[derive(Debug, Default, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The agent to use when `--agent` is not given.
    pub default_agent: Option<String>,
    /// The default permission level of agents.
    pub permissions: Option<Permissions>,
    /// Patterns of commands that agents may run without approval, such as `git diff *`.
    pub allow: Vec<String>,
    /// Whether to prevent idle sleep of the machine while work is in progress.
    pub keep_awake: Option<bool>,
    /// How long finished work is kept.
    pub retention: crate::Retention,
    /// The timeouts and retry limits of sessions.
    pub limits: Limits,
    /// The settings of the task queue.
    pub tasks: crate::TaskSettings,
    /// The limits on turns and cost.
    pub budget: crate::Budget,
    /// Shell commands that run on events.
    pub hooks: Vec<Hook>,
    /// The backend to use when `--backend` is not given.
    pub default_backend: Option<String>,
    /// The settings of container backends, by name.
    pub backends: BTreeMap<String, ContainerSettings>,
    /// What a sandboxed or confined agent may access besides the defaults.
    pub(crate) sandbox: SandboxSettings,
    /// What the client of `midwatch mcp` may do.
    pub mcp: McpSettings,
    /// The settings of the coordinator.
    pub(crate) coordinator: CoordinatorSettings,
    /// The settings of heartbeats.
    pub heartbeat: HeartbeatSettings,
    /// Custom providers, and overrides of built-in ones, by name.
    pub(crate) providers: BTreeMap<String, ProviderSettings>,
    /// Overrides for agents, by name.
    pub(crate) agents: BTreeMap<String, AgentSettings>,
    /// Overrides for workspaces, by path.
    pub(crate) workspaces: BTreeMap<WorkspacePath, Workspace>,
}

/// The timeouts and retry limits of a session.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The maximum number of attempts to pass the check.
    pub attempts: NonZeroU32,
    /// The timeout of a turn.
    pub turn: HumanDuration,
    /// The longest time that an agent may produce no output.
    pub stall: HumanDuration,
    /// The longest time that an agent may produce no output during a tool call.
    pub tool: HumanDuration,
    /// The timeout of one run of the check, or of a setup command.
    pub check: HumanDuration,
    /// The timeout for starting an agent, or for reloading its conversation.
    pub start: HumanDuration,
    /// The time between canceling a turn and killing the agent.
    pub cancel: HumanDuration,
    /// How long unattended work waits for an answer.
    pub answer: HumanDuration,
    /// The idle timeout: how long a session is idle before it is parked.
    pub idle: HumanDuration,
    /// The first delay after a usage limit that gives no reset time. Later delays are longer.
    pub backoff: HumanDuration,
    /// The maximum number of delays for usage limits in one turn.
    #[serde(rename = "holds")]
    pub max_backoffs: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            attempts: const { NonZeroU32::new(3).unwrap() },
            turn: HumanDuration::from_minutes(4 * 60),
            stall: HumanDuration::from_minutes(15),
            tool: HumanDuration::from_minutes(60),
            check: HumanDuration::from_minutes(60),
            start: HumanDuration::from_minutes(1),
            cancel: HumanDuration::from_seconds(5),
            answer: HumanDuration::from_minutes(5),
            idle: HumanDuration::from_minutes(5),
            backoff: HumanDuration::from_minutes(1),
            max_backoffs: 20,
        }
    }
}

/// A shell command that runs on an event.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    /// The event that triggers the hook.
    pub on: HookEvent,
    /// The shell command. It receives the event's details as JSON on standard input.
    pub run: String,
}

/// An event that can trigger a hook.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum HookEvent {
    /// An item was added to the inbox.
    #[serde(rename = "inbox.added")]
    InboxAdded,
    /// A turn ended.
    #[serde(rename = "turn.ended")]
    TurnEnded,
    /// A session stopped.
    #[serde(rename = "session.stopped")]
    SessionStopped,
    /// An unattended workflow run ended.
    #[serde(rename = "workflow.ended")]
    WorkflowEnded,
    /// The health of a session changed.
    #[serde(rename = "session.health")]
    SessionHealth,
    /// A coordinator is about to start. It starts only if the hook succeeds.
    #[serde(rename = "coordinator.pre_spawn")]
    CoordinatorPreSpawn,
}

/// How to launch an ACP program, or overrides for a built-in provider.
#[derive(Debug, Default, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ProviderSettings {
    /// The ACP program and its arguments.
    pub command: Option<Argv>,
    /// Environment variables to set for the program.
    pub env: Environment,
    /// The ACP mode to set whenever a conversation is opened.
    pub mode: Option<String>,
    /// The interactive command that resumes a conversation. `{id}` is replaced by the
    /// conversation's id.
    pub resume: Option<Argv>,
    /// The hosts that the program connects to. A custom provider needs this and `state` for `auto`.
    #[schemars(with = "Option<Vec<String>>")]
    pub hosts: Option<Vec<HostPattern>>,
    /// The paths in which the program stores its login and conversations. It may write them in a
    /// sandbox, and no other agent may read them.
    pub state: Option<Vec<String>>,
}

/// Settings for one agent. They override its agent file.
#[derive(Debug, Default, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AgentSettings {
    /// The agent's permission level.
    pub permissions: Option<Permissions>,
    /// Additional patterns of commands that the agent may run without approval.
    pub allow: Vec<String>,
    /// The model that the agent uses.
    pub model: Option<String>,
    /// A shell command that must report pending work before the agent gets a scheduled wake.
    pub wake_if: Option<String>,
}

/// Overrides for one workspace.
#[derive(Debug, Default, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Workspace {
    /// Overrides of the top-level `[coordinator]`.
    pub(crate) coordinator: CoordinatorSettings,
    /// The agent to use in this workspace when `--agent` is not given.
    pub default_agent: Option<String>,
    /// The shell command that prepares a task's worktree and each checkout of its check.
    pub setup: Option<String>,
    /// Ignored files that are copied into each worktree and each checkout of a check: paths,
    /// directories or globs.
    pub copy: Vec<String>,
    /// Directories of build caches that are kept from one check to the next.
    pub cache: Vec<PathBuf>,
    /// Whether the checks of this workspace's tasks may run concurrently. By default, only those
    /// that each have a private network do.
    pub parallel_checks: Option<bool>,
    /// The default check: a shell command that must succeed for work to be accepted.
    pub verify: Option<String>,
    /// The agent that reviews each task's verified commit when `--reviewer` is not given.
    pub reviewer: Option<String>,
    /// The checkout from which ignored files and installed dependencies are taken. By default, the one
    /// in which the task was added.
    pub prepare_from: Option<PathBuf>,
    /// The default permission level of agents in this workspace.
    pub permissions: Option<Permissions>,
    /// Additional patterns of commands that agents may run without approval in this workspace.
    pub allow: Vec<String>,
}

/// A program and its arguments.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<String>")]
pub(crate) struct Argv(pub Vec<String>);

impl TryFrom<Vec<String>> for Argv {
    type Error = &'static str;

    fn try_from(argv: Vec<String>) -> Result<Self, Self::Error> {
        match argv.first() {
            Some(program) if !program.is_empty() => Ok(Self(argv)),
            _ => Err("a command starts with the name of a program"),
        }
    }
}

/// The key of a workspace's table: an absolute path, or one under `~`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub(crate) struct WorkspacePath {
    resolved: PathBuf,
    written: String,
}

impl TryFrom<String> for WorkspacePath {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let path = expand_tilde(&written);
        if path.is_relative() {
            return Err(format!("the workspace `{written}` must be an absolute path"));
        }
        Ok(Self { resolved: path.canonicalize().unwrap_or(path), written })
    }
}

/// Returns whether the config key `path` refers to `workspace`. A bare repository has no checkout
/// of its own, so the root of any of its worktrees also refers to it.
fn refers_to_workspace(path: &Path, workspace: &Path) -> bool {
    path == workspace
        || crate::workspace::is_bare_repository(workspace)
            && crate::find_checkout_root(path) == path
            && crate::find_workspace_root(path) == workspace
}

pub(crate) fn expand_tilde(path: &str) -> PathBuf {
    let under_home = Path::new(path).strip_prefix("~").ok();
    under_home
        .and_then(|rest| Some(std::env::home_dir()?.join(rest)))
        .unwrap_or_else(|| path.into())
}

impl Config {
    /// Reads and parses the config. A missing file yields the defaults.
    pub fn load(home: &Home) -> Result<Self> {
        Self::read_file(home)?.parse_toml()
    }

    /// Returns the config's JSON Schema in draft 7, which TOML editors support.
    pub fn generate_schema() -> schemars::Schema {
        schemars::generate::SchemaSettings::draft07()
            .into_generator()
            .into_root_schema_for::<Self>()
    }

    /// Reads the config without parsing it. A missing file is empty.
    pub fn read_file(home: &Home) -> Result<TextFile> {
        let path = home.config_path();
        if path.symlink_metadata().is_ok() {
            TextFile::read(&path, Code::InvalidConfig)
        } else {
            Ok(TextFile::new(&path, "", Code::InvalidConfig))
        }
    }

    /// Returns the settings of the workspace at `root`, or the defaults. A blank command is `None`.
    pub fn get_workspace_settings(&self, root: &Path) -> Workspace {
        let found = self.find_workspace(root).map_or_default(|(_, settings)| settings.clone());
        let filter_blank = |command: Option<String>| command.filter(|text| !text.trim().is_empty());
        Workspace {
            verify: filter_blank(found.verify),
            setup: filter_blank(found.setup),
            prepare_from: found.prepare_from.map(|path| expand_tilde(&path.to_string_lossy())),
            ..found
        }
    }

    /// Returns the key of the table for the workspace at `root`: the existing key, else `root`.
    pub fn get_workspace_key(&self, root: &Path) -> String {
        let written = self.find_workspace(root).map(|(path, _)| path.written.clone());
        written.unwrap_or_else(|| root.to_string_lossy().into_owned())
    }

    /// Returns an error for each `[workspaces."PATH"]` that matches no workspace, so that its
    /// settings, including its check, have no effect.
    pub fn find_unmatched_workspaces(&self) -> impl Iterator<Item = midwatch_api::Error> {
        self.workspaces.keys().filter_map(|WorkspacePath { resolved, written }| {
            let cause = match crate::find_workspace_root(resolved) {
                _ if !resolved.is_dir() => "there is no such directory".to_owned(),
                root if refers_to_workspace(resolved, &root) => return None,
                root => format!("that directory belongs to the workspace {}", root.display()),
            };
            let message = format!("[workspaces.\"{written}\"] has no effect: {cause}");
            Some(Code::InvalidConfig.with_message(message))
        })
    }

    fn find_workspace(&self, root: &Path) -> Option<(&WorkspacePath, &Workspace)> {
        let exact = self.workspaces.iter().find(|(path, _)| path.resolved == root);
        exact.or_else(|| {
            self.workspaces.iter().find(|(path, _)| refers_to_workspace(&path.resolved, root))
        })
    }

    /// Returns the variables that the config sets for each provider.
    pub fn list_provider_environments(&self) -> impl Iterator<Item = &Environment> {
        self.providers.values().map(|provider| &provider.env)
    }

    /// Returns the command that must report pending work before `agent` gets a scheduled wake.
    pub fn get_wake_condition(&self, agent: &str) -> Option<&str> {
        self.agents.get(agent)?.wake_if.as_deref().filter(|command| !command.trim().is_empty())
    }

    /// Returns the command patterns that `agent` may run without approval in `workspace`.
    pub fn list_allowed_commands(&self, agent: &str, workspace: &Path) -> Vec<String> {
        let agent = self.agents.get(agent).map(|settings| settings.allow.clone());
        [
            self.allow.clone(),
            self.get_workspace_settings(workspace).allow,
            agent.unwrap_or_default(),
        ]
        .concat()
    }
}

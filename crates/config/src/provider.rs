//! Providers: how to launch an ACP program.

mod built_in;

use std::env;
use std::path::PathBuf;
use std::process::Command;

use midwatch_api::ops::Environment;
use midwatch_api::permission::Permissions;
use midwatch_api::session::SessionSpec;
use midwatch_api::tool::Tool;
use midwatch_api::{Code, Context, Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::built_in::BuiltInProvider;
use crate::settings::{ProviderSettings, expand_tilde};
use crate::{Config, Home};

/// The name of the provider that runs a script instead of a model.
pub const SCRIPTED: &str = "scripted";
/// The subcommand that makes this binary the scripted agent.
pub const SCRIPTED_ROLE: &str = "scripted-agent";

/// The placeholder for the conversation id in a resume command.
const CONVERSATION_PLACEHOLDER: &str = "{id}";

/// A built-in provider with the user's overrides, or a user-defined provider.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Provider {
    /// The provider's name, as in `[providers.NAME]`.
    pub name: String,
    /// The built-in provider of that name, if there is one.
    pub built_in: Option<BuiltInProvider>,
    settings: ProviderSettings,
}

/// The configuration with which a worker starts an agent, so that it requests permission to act.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LaunchConfig {
    /// The ACP program.
    pub program: ProgramLookup,
    /// The program's arguments.
    pub arguments: Vec<String>,
    /// Variables that are added to the worker's environment.
    pub environment: Environment,
    /// The mode to set whenever a conversation is opened.
    pub mode: Option<String>,
    /// The `_meta` of a request that opens a conversation.
    pub session_meta: Option<Map<String, Value>>,
    /// The directory in which the agent writes a plan before it asks for the plan's approval.
    pub plan_directory: Option<PathBuf>,
    /// The hint to show when authentication fails.
    pub login_hint: Option<String>,
    /// The permission level that this configuration enforces.
    #[serde(rename = "made_for")]
    permission_level: Permissions,
    /// The configurations for turns with lower permission levels, if the provider has any.
    alternatives: Vec<Self>,
}

impl LaunchConfig {
    /// Returns the program's arguments at every permission level.
    pub(crate) fn list_all_arguments(&self) -> impl Iterator<Item = &String> {
        self.alternatives.iter().chain([self]).flat_map(|launch| &launch.arguments)
    }

    /// Switches to the configuration for a turn with `permissions`. Returns whether it changed, in
    /// which case a running agent must be restarted to send the right permission requests.
    pub fn switch_permissions(&mut self, permissions: Permissions) -> bool {
        let has_level = |launch: &Self| launch.permission_level == to_launch_level(permissions);
        let Some(index) = self.alternatives.iter().position(has_level) else { return false };
        let mut alternatives = std::mem::take(&mut self.alternatives);
        std::mem::swap(self, &mut alternatives[index]);
        self.alternatives = alternatives;
        true
    }
}

/// Maps `approve-edits` to `approve-reads`. The agent sends the same requests at both levels, and
/// only the worker's responses differ.
fn to_launch_level(permissions: Permissions) -> Permissions {
    match permissions {
        Permissions::ApproveEdits => Permissions::ApproveReads,
        other => other,
    }
}

/// A program name and its search path. The lookup is deferred, because the program may be installed
/// while a turn waits.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProgramLookup {
    name: PathBuf,
    #[serde(rename = "folders")]
    directories: Vec<PathBuf>,
    #[serde(rename = "missing")]
    not_found_error: Error,
}

impl ProgramLookup {
    /// Returns the path of the executable, or an error with an installation hint.
    pub fn find_executable(&self) -> Result<PathBuf> {
        let directories = env::join_paths(&self.directories).ok();
        which::which_in(&self.name, directories, "/").map_err(|_| self.not_found_error.clone())
    }
}

impl Provider {
    /// Returns the names of the built-in providers, the user-defined ones, and [`SCRIPTED`].
    pub fn list_names(config: &Config) -> impl Iterator<Item = String> {
        let user_defined = config.providers.keys().filter(|name| !is_reserved(name)).cloned();
        BuiltInProvider::ALL
            .iter()
            .map(BuiltInProvider::to_string)
            .chain(user_defined)
            .chain([SCRIPTED.to_owned()])
    }

    /// Returns the provider called `name`, if it is built in or defined in `config`.
    pub fn find_by_name(config: &Config, name: &str) -> Option<Self> {
        let settings = config.providers.get(name).cloned();
        let settings = settings.or_else(|| is_reserved(name).then(ProviderSettings::default))?;
        Some(Self { name: name.to_owned(), built_in: name.parse().ok(), settings })
    }

    /// Returns the provider of an existing session. Fails if `config` no longer defines it.
    pub fn from_spec(config: &Config, spec: &SessionSpec) -> Result<Self> {
        Self::find_by_name(config, &spec.provider).ok_or_else(|| {
            Code::InvalidConfig
                .with_message(format!("the config has no provider `{}`", spec.provider))
        })
    }

    /// Returns whether all that the program needs inside a sandbox with a private network is known.
    pub(crate) fn can_be_confined(&self) -> bool {
        is_reserved(&self.name) || self.settings.hosts.is_some() && self.settings.state.is_some()
    }

    fn resolve_command(&self) -> Result<Vec<String>> {
        match (&self.settings.command, self.built_in) {
            (Some(command), _) => Ok(command.0.clone()),
            (None, Some(built_in)) => Ok(split_command(built_in.command())),
            (None, None) if self.name == SCRIPTED => {
                let program =
                    midwatch_process::find_own_executable().context("find this program")?;
                Ok(vec![program.to_string_lossy().into_owned(), SCRIPTED_ROLE.into()])
            }
            (None, None) => {
                let message = format!("the config's [providers.{}] has no `command`", self.name);
                Err(Code::InvalidConfig.with_message(message))
            }
        }
    }

    /// Returns the lookup of the provider's ACP program on the `PATH` of `environment`.
    pub fn resolve_program(&self, home: &Home, environment: &Environment) -> Result<ProgramLookup> {
        Ok(self.create_lookup(&self.resolve_command()?.swap_remove(0), home, environment))
    }

    /// Builds the launch configuration for the session `spec`, whose agent inherits `inherited`.
    pub fn build_launch_config(
        &self,
        home: &Home,
        spec: &SessionSpec,
        tools: &[Tool],
        inherited: &Environment,
    ) -> Result<LaunchConfig> {
        // The daemon authorizes each call of these tools, so they need no permission request.
        let tools: Vec<_> = tools.iter().map(|tool| tool.name.clone()).collect();
        let build_config = |permissions| {
            self.build_single_config(
                home,
                &SessionSpec { permissions, ..spec.clone() },
                &tools,
                inherited,
            )
        };
        // A turn may have fewer permissions than its session, and never more.
        let narrower = [Permissions::DenyAll, Permissions::ApproveReads]
            .into_iter()
            .filter(|&level| self.built_in.is_some() && level < to_launch_level(spec.permissions));
        let alternatives = narrower.map(build_config).collect::<Result<_>>()?;
        Ok(LaunchConfig { alternatives, ..build_config(spec.permissions)? })
    }

    fn build_single_config(
        &self,
        home: &Home,
        spec: &SessionSpec,
        tools: &[String],
        inherited: &Environment,
    ) -> Result<LaunchConfig> {
        let script = spec.script.iter().map(|path| path.to_string_lossy().into_owned());
        let mut launch = LaunchConfig {
            program: self.resolve_program(home, inherited)?,
            arguments: self.resolve_command()?.into_iter().skip(1).chain(script).collect(),
            environment: self.settings.env.clone(),
            mode: None,
            session_meta: None,
            plan_directory: None,
            login_hint: self.built_in.map(|built_in| built_in.login_hint().to_owned()),
            permission_level: to_launch_level(spec.permissions),
            alternatives: Vec::new(),
        };
        if let Some(built_in) = self.built_in {
            built_in.configure_permission_requests(&mut launch, home, spec, tools, inherited)?;
        }
        launch.mode = self.settings.mode.clone().or(launch.mode);
        Ok(launch)
    }

    /// Returns the agent's own interactive command that resumes `conversation`, if it is installed.
    pub fn build_resume_command(&self, home: &Home, conversation: &str) -> Option<Command> {
        // The agent chose this id, so it must not be able to inject a command-line option.
        if conversation.starts_with('-') {
            return None;
        }
        let configured = self.settings.resume.iter().map(|command| command.0.clone());
        let defaults = self.built_in.map_or_default(BuiltInProvider::resume_commands);
        configured.chain(defaults.iter().copied().map(split_command)).find_map(|argv| {
            let (program, arguments) = argv.split_first()?;
            let mut command = Command::new(
                self.create_lookup(program, home, &Environment::from_process())
                    .find_executable()
                    .ok()?,
            );
            command.args(
                arguments.iter().map(|word| word.replace(CONVERSATION_PLACEHOLDER, conversation)),
            );
            command.envs(&self.settings.env.0);
            Some(command)
        })
    }

    /// Returns a lookup of `name` on `PATH`, and then among the adapters that `init` installed.
    fn create_lookup(&self, name: &str, home: &Home, environment: &Environment) -> ProgramLookup {
        let path = self.settings.env.get("PATH").or(environment.get("PATH")).unwrap_or_default();
        // A relative entry would resolve to programs in the current repository, which is untrusted.
        let directories = env::split_paths(path).filter(|directory| directory.is_absolute());
        let directories = directories.chain([home.adapters_directory().join("node_modules/.bin")]);
        let hint = match self.built_in.filter(|_| self.settings.command.is_none()) {
            Some(built_in) => built_in.install_hint(),
            None => format!("Install it, or change [providers.{}] in the config.", self.name),
        };
        let message = format!("the agent `{}` needs `{name}`, which is not on PATH", self.name);
        let missing = Code::AgentMissing.with_message(message).hint(hint);
        ProgramLookup {
            name: expand_tilde(name),
            directories: directories.collect(),
            not_found_error: missing,
        }
    }
}

fn is_reserved(name: &str) -> bool {
    name == SCRIPTED || name.parse::<BuiltInProvider>().is_ok()
}

fn split_command(command: &str) -> Vec<String> {
    command.split(' ').map(str::to_owned).collect()
}

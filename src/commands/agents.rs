//! The `agents` command, and the agent discovery that `init` and `doctor` share.

mod new;

use std::path::PathBuf;

use midwatch_api::ops::{Environment, Open, Prompt, SessionOptions, Stop, TurnOptions};
use midwatch_api::permission::Permissions;
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Context, Error, HumanDuration, IdempotencyKey, Result};
use midwatch_config::{AgentCatalog, Config, Home, find_workspace_root};
use serde::Serialize;

use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format};
use crate::watch::RunWatcher;

#[derive(clap::Subcommand)]
pub enum Agents {
    /// Write an AGENT.md and a HEARTBEAT.md to start from
    New(new::New),
}

/// An agent name that `--agent` accepts, with its installation state.
#[derive(Default, Serialize)]
pub struct AgentListing {
    pub name: String,
    pub provider: Option<String>,
    pub file: Option<PathBuf>,
    pub description: Option<String>,
    pub permissions: Option<Permissions>,
    /// The path of the agent's ACP program, if it is installed.
    pub program: Option<PathBuf>,
    pub default: bool,
    pub warnings: Vec<String>,
    /// Why the agent cannot be used.
    pub error: Option<Error>,
}

pub fn find_current_workspace() -> Result<PathBuf> {
    Ok(find_workspace_root(&paths::get_current_directory()?))
}

/// Returns all agents that are available in the current directory.
pub fn discover_agents(home: &Home, config: &Config) -> Result<Vec<AgentListing>> {
    let (workspace, environment) = (find_current_workspace()?, Environment::from_process());
    let catalog = AgentCatalog { home, config, workspace: &workspace, environment: &environment };
    let default = catalog.resolve_default_name().ok();
    let build_listing = |name: String| {
        let partial_listing = AgentListing {
            default: default.as_ref() == Some(&name),
            name,
            ..AgentListing::default()
        };
        let agent = match catalog.find_agent(&partial_listing.name) {
            Ok(agent) => agent,
            Err(error) => return AgentListing { error: Some(error), ..partial_listing },
        };
        let program = agent
            .provider
            .resolve_program(home, &environment)
            .and_then(|program| program.find_executable());
        AgentListing {
            provider: Some(agent.provider.name),
            file: agent.file,
            description: agent.description,
            permissions: Some(agent.permissions),
            program: program.clone().ok(),
            warnings: agent
                .ignored_keys_warning
                .into_iter()
                .chain(agent.permissions_warning)
                .collect(),
            error: program.err(),
            ..partial_listing
        }
    };
    // List `default` even if no agent has that name, so that its error is shown.
    let mut names = catalog.list_names();
    names.extend(default.clone().filter(|name| !names.contains(name)));
    Ok(names.into_iter().map(build_listing).collect())
}

/// Sends `agent` a prompt of a few tokens, because some agents report a login failure only when
/// prompted.
pub fn check_login(home: &Home, agent: &str, backend: &str) -> Result<()> {
    let directory = tempfile::tempdir().context("create a temporary directory")?;
    let options = SessionOptions {
        agent: Some(agent.to_owned()),
        name: Some("login-check".into()),
        backend: Some(backend.to_owned()),
        permissions: Some(Permissions::DenyAll),
        ..SessionOptions::default()
    };
    let prompt = Prompt {
        key: IdempotencyKey::random(),
        text: "Reply with the word OK, and use no tool.".into(),
        rules: TurnOptions {
            timeout: Some(HumanDuration::from_minutes(4)),
            ..TurnOptions::default()
        },
        environment: Environment::from_process(),
    };
    let mut daemon = Connection::new(home.clone());
    let opened =
        daemon.call(&Open { directory: directory.path().into(), options, prompt })?.snapshot;
    let (session, seq) = (opened.id, opened.seq);
    // An agent that reaches a usage limit is logged in.
    let mut is_rate_limited = false;
    for update in RunWatcher::new(Connection::new(home.clone()), opened, seq) {
        is_rate_limited = matches!(update?, crate::watch::WatchUpdate::Snapshot(snapshot, _) if snapshot.backoff.is_some());
        if is_rate_limited {
            break;
        }
    }
    let result = daemon.call(&Stop { session })?.turn.result;
    result.and_then(|result| result.error).filter(|_| !is_rate_limited).map_or(Ok(()), Err)
}

pub fn list_agents(format: Format) -> Result<Exit> {
    let home = Home::locate()?;
    let agents = discover_agents(&home, &Config::load(&home)?)?;
    format.print_result(&agents, |agents| {
        ui::render_table(
            ["NAME", "PROVIDER", "PERMISSIONS", "STATE", "ABOUT"],
            agents.iter().map(render_row),
        )
    })?;
    for agent in agents.iter().filter(|agent| agent.file.is_some() || agent.provider.is_none()) {
        let errors = agent.error.iter().map(|error| &error.message);
        errors.chain(&agent.warnings).for_each(|warning| ui::print_warning(warning));
    }
    Ok(Exit::Done)
}

fn render_row(agent: &AgentListing) -> [String; 5] {
    let state = match (&agent.program, &agent.provider) {
        (Some(_), _) if agent.default => "ready, default",
        (Some(_), _) => "ready",
        (None, Some(_)) => "not installed",
        (None, None) => "broken",
    };
    let path =
        agent.file.as_ref().or(agent.program.as_ref()).map(|path| path.display().to_string());
    [
        agent.name.clone(),
        agent.provider.clone().unwrap_or_default(),
        agent.permissions.map_or_default(|level| level.to_string()),
        state.to_owned(),
        agent
            .description
            .as_ref()
            .map(|text| truncate_first_line(text, 60))
            .or(path)
            .unwrap_or_default(),
    ]
}

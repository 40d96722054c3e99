//! The `doctor` command.

use std::process::Command;

use clap::Args;
use midwatch_api::worker::LOCAL_BACKEND;
use midwatch_api::{Code, Error, Result, VERSION};
use midwatch_config::{BuiltInProvider, Config, Home, SCRIPTED};
use serde::Serialize;

use super::agents::{self, AgentListing};
use super::daemon;
use crate::exit::Exit;
use crate::ui::{
    DIM, ERROR_STYLE, Format, SUCCESS_STYLE, WARNING_STYLE, apply_style, escape_control_chars,
    escape_single_line,
};

/// The minimum supported major version of Node.js.
const MIN_NODE_VERSION: u32 = 26;

#[derive(Args)]
pub struct Doctor {
    /// Also try each installed agent's login, with a prompt of a few tokens
    #[arg(long)]
    login: bool,
    /// Also start a worker on this backend, and try the agent's login there
    #[arg(long)]
    backend: Option<String>,
    /// The agent to try there [default: the default agent]
    #[arg(long, short, requires = "backend")]
    agent: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    /// An optional dependency is missing.
    Warning,
    Error,
}

#[derive(Serialize)]
pub struct Finding {
    pub subject: String,
    pub level: Severity,
    message: String,
    remedy: Option<String>,
}

impl Finding {
    /// `level` is the severity to report if `result` is an error.
    pub fn new(subject: &str, level: Severity, result: Result<String>) -> Self {
        let (level, message, remedy) = match result {
            Ok(message) => (Severity::Ok, message, None),
            Err(Error { message, hint, .. }) => (level, message, hint),
        };
        Self { subject: subject.to_owned(), level, message, remedy }
    }

    pub fn describe(&self) -> String {
        let mark = match self.level {
            Severity::Ok => apply_style(SUCCESS_STYLE, '✓'),
            Severity::Warning => apply_style(WARNING_STYLE, '!'),
            Severity::Error => apply_style(ERROR_STYLE, '✗'),
        };
        let remedy = self
            .remedy
            .as_ref()
            .map(|remedy| format!("\n{:13}{}", "", apply_style(DIM, escape_control_chars(remedy))));
        let (subject, message) =
            (escape_single_line(&self.subject), escape_control_chars(&self.message));
        format!("{mark} {subject:10} {message}{}", remedy.unwrap_or_default())
    }
}

#[derive(Serialize)]
struct DoctorReport {
    ok: bool,
    findings: Vec<Finding>,
}

impl Doctor {
    pub fn run(self, format: Format) -> Result<Exit> {
        let mut findings = Vec::new();
        if let Err(error) = self.run_checks(&mut findings) {
            let subject = if error.code == Code::InvalidConfig { "config" } else { "home" };
            findings.push(Finding::new(subject, Severity::Error, Err(error)));
        }
        let ok = findings.iter().all(|finding| finding.level != Severity::Error);
        format.print_result(&DoctorReport { ok, findings }, |report| {
            report.findings.iter().map(Finding::describe).collect::<Vec<_>>().join("\n")
        })?;
        Ok(if ok { Exit::Done } else { Exit::Error })
    }

    fn run_checks(&self, findings: &mut Vec<Finding>) -> Result<()> {
        findings.push(Finding::new("git", Severity::Warning, check_git()));
        let home = Home::locate()?;
        findings.push(Finding::new("home", Severity::Error, check_home_writable(&home)));
        let database =
            midwatch_store::check_integrity(&home.database_path()).map(|()| "no damage".into());
        findings.push(Finding::new("database", Severity::Error, database));
        findings.push(Finding::new("daemon", Severity::Warning, check_daemon(&home)));
        let config = Config::load(&home)?;
        let state =
            if home.config_path().exists() { "is valid" } else { "is absent; defaults apply" };
        findings.push(Finding::new("config", Severity::Error, Ok(format!("config.toml {state}"))));

        let workspace_errors = config.find_unmatched_workspaces();
        findings.extend(workspace_errors.map(|workspace_error| {
            Finding::new("config", Severity::Warning, Err(workspace_error))
        }));

        let agents = agents::discover_agents(&home, &config)?;
        let needs_node = |agent: &AgentListing| {
            let built_in = agent.name.parse::<BuiltInProvider>();
            agent.program.is_some()
                && built_in.is_ok_and(|provider| provider != BuiltInProvider::OpenCode)
        };
        if agents.iter().any(needs_node) {
            findings.push(Finding::new("node", Severity::Warning, check_node()));
        }
        for agent in agents.iter().filter(|agent| agent.name != SCRIPTED) {
            findings.push(check_agent(&home, agent, self.login));
            let warning = |text: &String| Err(Code::InvalidAgentFile.with_message(text));
            let warnings = agent.warnings.iter().map(warning);
            findings.extend(
                warnings.map(|result| Finding::new(&agent.name, Severity::Warning, result)),
            );
        }
        if let Some(backend) = &self.backend {
            let default = agents.iter().find(|agent| agent.default).map(|agent| &agent.name);
            let login_result = match self.agent.as_ref().or(default) {
                Some(agent) => agents::check_login(&home, agent, backend)
                    .map(|()| format!("{agent} is logged in there")),
                None => Err(Code::UnknownAgent
                    .with_message("there is no default agent")
                    .hint("Give --agent.")),
            };
            findings.push(Finding::new(backend, Severity::Error, login_result));
        }
        Ok(())
    }
}

/// Checks one agent. A built-in agent that is not installed is only a warning, unless it is the
/// default or has an agent file.
pub fn check_agent(home: &Home, agent: &AgentListing, should_check_login: bool) -> Finding {
    let location =
        agent.file.as_ref().or(agent.program.as_ref()).map(|path| path.display().to_string());
    let (name, location) = (&agent.name, location.unwrap_or_default());
    match &agent.error {
        Some(error) => {
            let is_optional =
                !agent.default && name.parse::<BuiltInProvider>().is_ok() && agent.file.is_none();
            Finding::new(
                name,
                if is_optional { Severity::Warning } else { Severity::Error },
                Err(error.clone()),
            )
        }
        None if should_check_login && agent.file.is_none() => {
            let login_result = agents::check_login(home, name, LOCAL_BACKEND)
                .map(|()| format!("{location}, logged in"));
            Finding::new(name, Severity::Error, login_result)
        }
        None => Finding::new(name, Severity::Error, Ok(location)),
    }
}

fn check_home_writable(home: &Home) -> Result<String> {
    midwatch_config::check_writable(home.path()).map(|()| home.path().display().to_string())
}

fn get_program_version(program: &str) -> Option<String> {
    let output = Command::new(program).arg("--version").output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn check_git() -> Result<String> {
    get_program_version("git").ok_or_else(|| {
        let message = "git is not on PATH, so a check cannot record the tree that it ran on";
        Code::Io.with_message(message).hint("Install it with your system's package manager.")
    })
}

pub fn check_node() -> Result<String> {
    let version = get_program_version("node");
    let major = version
        .as_ref()
        .and_then(|version| version.trim_start_matches('v').split('.').next()?.parse().ok());
    let problem = match version {
        Some(version) if major >= Some(MIN_NODE_VERSION) => return Ok(version),
        Some(version) => format!("this is {version}"),
        None => "it is not on PATH".to_owned(),
    };
    let message =
        format!("Midwatch runs ACP programs on Node.js {MIN_NODE_VERSION} or newer, and {problem}");
    Err(Code::AgentMissing.with_message(message).hint("Get it from https://nodejs.org."))
}

fn check_daemon(home: &Home) -> Result<String> {
    match daemon::get_status(home) {
        None => Ok("not running; it starts when it is needed".into()),
        Some(daemon) if daemon.version == VERSION => Ok(format!("pid {}", daemon.process.pid())),
        Some(daemon) => Err(Code::DaemonRunning
            .with_message(format!(
                "the daemon is version {}, and the CLI is {VERSION}",
                daemon.version
            ))
            .hint("Run `midwatch daemon restart`; turns continue.")),
    }
}

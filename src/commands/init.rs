//! The `init` command.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use clap::Args;
use midwatch_api::ops::Environment;
use midwatch_api::{Code, Context, Result};
use midwatch_auth::require_operator;
use midwatch_config::{AgentCatalog, BuiltInProvider, Config, ConfigEditor, Home, SCRIPTED};
use serde::Serialize;

use super::agents;
use super::doctor::{self, Finding, Severity};
use crate::exit::Exit;
use crate::ui::{self, Format};

/// For each project type: its marker file, its default setup command and its default check command.
const PROJECT_TYPES: [(&str, &str, &str); 6] = [
    ("Cargo.toml", "", "cargo test"),
    ("package-lock.json", "npm ci", "npm test"),
    ("pnpm-lock.yaml", "pnpm install", "pnpm test"),
    ("go.mod", "", "go test ./..."),
    ("uv.lock", "uv sync", "uv run pytest"),
    ("pyproject.toml", "", "pytest"),
];

/// A hook that shows an inbox item's summary on the desktop.
const NOTIFY_COMMAND: &str = if cfg!(target_os = "macos") {
    r#"osascript -e 'on run argv' -e 'display notification (item 2 of argv) with title "Midwatch"' -e end . "$MIDWATCH_SUMMARY""#
} else {
    r#"notify-send -- Midwatch "$MIDWATCH_SUMMARY""#
};

#[derive(Args)]
pub struct Init {
    /// Ask nothing, and do only what the other options say; implied without a terminal
    #[arg(long, short)]
    yes: bool,
    /// Install this agent's adapter under the home, with npm: claude or codex; can be repeated
    #[arg(long, value_name = "AGENT")]
    install: Vec<BuiltInProvider>,
    /// The agent to use when none is named
    #[arg(long)]
    agent: Option<String>,
    /// The command that prepares a fresh checkout of this workspace
    #[arg(long, value_name = "CMD")]
    setup: Option<String>,
    /// The check of every turn in this workspace
    #[arg(long, value_name = "CMD")]
    verify: Option<String>,
    /// Show a desktop notification when something needs you
    #[arg(long)]
    notify: bool,
    /// Do not try the agents' logins, which costs each a prompt of a few tokens
    #[arg(long)]
    no_login: bool,
}

#[derive(Serialize)]
struct InitResult {
    config: PathBuf,
    workspace: PathBuf,
    agents: Vec<Finding>,
    default_agent: Option<String>,
    setup: Option<String>,
    verify: Option<String>,
    notify: bool,
}

impl Init {
    pub fn run(mut self, format: Format) -> Result<Exit> {
        self.yes |= format == Format::Json || !ui::is_interactive();
        let (home, workspace) = (Home::locate()?, agents::find_current_workspace()?);
        require_operator(&home, "change the config")?;
        let config = Config::load(&home)?;
        let agents = self.find_agents(&home, &config)?;

        let usable = agents.iter().find(|finding| finding.level == Severity::Ok);
        let suggested_agent =
            config.default_agent.as_ref().or(usable.map(|finding| &finding.subject));
        let default_agent = match self.agent.clone() {
            None if self.yes => suggested_agent.cloned(),
            argument => self.resolve_setting(
                argument,
                "Default agent",
                suggested_agent.map(String::as_str),
            )?,
        };
        let environment = Environment::from_process();
        let catalog = AgentCatalog {
            home: &home,
            config: &config,
            workspace: &workspace,
            environment: &environment,
        };
        default_agent.as_deref().map(|name| catalog.find_agent(name)).transpose()?;

        let workspace_config = config.get_workspace_settings(&workspace);
        let project = PROJECT_TYPES.iter().find(|(marker, ..)| workspace.join(marker).exists());
        let (setup, verify) = project.map(|&(_, setup, verify)| (setup, verify)).unzip();
        let (setup, verify) = (
            workspace_config.setup.as_deref().or(setup),
            workspace_config.verify.as_deref().or(verify),
        );
        let outcome = InitResult {
            setup: self.resolve_setting(
                self.setup.clone(),
                "Command that prepares a fresh checkout",
                setup,
            )?,
            verify: self.resolve_setting(
                self.verify.clone(),
                "Check that every turn here must pass",
                verify,
            )?,
            notify: self.notify
                || self.confirm("Notify you on the desktop when something needs you?")?,
            config: home.config_path(),
            workspace,
            agents,
            default_agent,
        };
        outcome.save(&home)?;
        format.print_result(&outcome, InitResult::describe).map(|()| Exit::Done)
    }

    /// Installs the requested adapters, and checks each provider.
    fn find_agents(&self, home: &Home, config: &Config) -> Result<Vec<Finding>> {
        let mut requested = self.install.clone();
        for agent in
            agents::discover_agents(home, config)?.iter().filter(|agent| agent.program.is_none())
        {
            if let Ok(built_in) = agent.name.parse::<BuiltInProvider>()
                && !requested.contains(&built_in)
                && built_in.needs_adapter()
                && which::which(&agent.name).is_ok()
                && self
                    .confirm(&format!("{built_in} needs {}. Install it?", built_in.npm_package()))?
            {
                requested.push(built_in);
            }
        }
        requested
            .into_iter()
            .try_for_each(|agent| install_adapter(agent, &home.adapters_directory()))?;

        let mut providers = agents::discover_agents(home, config)?;
        providers.retain(|agent| agent.file.is_none() && agent.name != SCRIPTED);
        if !self.no_login && providers.iter().any(|agent| agent.program.is_some()) {
            ui::print_note("trying each agent's login, with a prompt of a few tokens");
        }
        let check_provider = |agent| {
            let finding = doctor::check_agent(home, agent, !self.no_login);
            ui::write_stderr(&format!("{}\n", finding.describe()));
            finding
        };
        Ok(providers.iter().map(check_provider).collect())
    }

    /// Returns `argument` if it is set, and otherwise prompts with `question`. `None` leaves the
    /// setting unchanged.
    fn resolve_setting(
        &self,
        argument: Option<String>,
        question: &str,
        default: Option<&str>,
    ) -> Result<Option<String>> {
        if argument.is_some() || self.yes {
            return Ok(argument);
        }
        let default = default.filter(|default| !default.is_empty());
        let default_hint =
            default.map(|default| format!(" [{}; - to skip]", ui::escape_single_line(default)));
        Ok(
            match prompt_required_line(&format!("{question}{}:", default_hint.unwrap_or_default()))?
                .as_str()
            {
                "" => default.map(str::to_owned),
                "-" => None,
                input => Some(input.to_owned()),
            },
        )
    }

    fn confirm(&self, question: &str) -> Result<bool> {
        Ok(!self.yes
            && matches!(
                prompt_required_line(&format!("{question} [Y/n]"))?.to_lowercase().as_str(),
                "" | "y" | "yes"
            ))
    }
}

impl InitResult {
    fn save(&self, home: &Home) -> Result<()> {
        let mut config = ConfigEditor::open(home)?;
        self.default_agent.iter().for_each(|agent| config.set_default_agent(agent));
        self.setup.iter().try_for_each(|command| config.set_setup(&self.workspace, command))?;
        self.verify.iter().try_for_each(|command| config.set_verify(&self.workspace, command))?;
        if self.notify {
            config.add_inbox_hook(NOTIFY_COMMAND);
        }
        config.save()
    }

    fn describe(&self) -> String {
        let next = match self.default_agent {
            Some(_) => "midwatch run \"…\"",
            None => "install an agent as shown above, and run `midwatch init` again",
        };
        format!(
            "Saved {}.\nnext: {next}",
            ui::escape_single_line(&self.config.display().to_string())
        )
    }
}

fn prompt_required_line(question: &str) -> Result<String> {
    ui::prompt_line(question)?
        .ok_or_else(|| Code::Usage.with_message("the input ended, so nothing was saved"))
}

fn install_adapter(agent: BuiltInProvider, directory: &Path) -> Result<()> {
    let package = agent.npm_package();
    if !agent.needs_adapter() {
        let hint = format!("Install {agent} itself: `npm install -g {package}`.");
        return Err(Code::Usage.with_message(format!("{agent} needs no adapter")).hint(hint));
    }
    doctor::check_node()?;
    ui::print_note(&format!("installing {package} in {}", directory.display()));
    let mut npm = Command::new("npm");
    npm.args([
        "install",
        "--save-exact",
        "--ignore-scripts",
        "--no-audit",
        "--no-fund",
        "--prefix",
    ]);
    let status = npm.arg(directory).arg(package).stdin(Stdio::null()).stdout(io::stderr()).status();
    if status.context("run npm")?.success() {
        Ok(())
    } else {
        Err(Code::AgentMissing.with_message(format!("npm could not install {package}")))
    }
}

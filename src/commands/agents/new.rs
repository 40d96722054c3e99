//! `agents new`: writes an `AGENT.md` and a `HEARTBEAT.md` from templates.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::Args;
use jiff::tz::TimeZone;
use midwatch_api::{Code, Context, Result};
use midwatch_auth::require_operator;
use midwatch_config::{AgentPackage, AgentScope, Config, Home, Provider};
use midwatch_heartbeat::{Content, Source};
use serde::Serialize;

use crate::exit::Exit;
use crate::ui::{self, DIM, Format, apply_style};

const AGENT_TEMPLATE: &str = include_str!("starter/AGENT.md");
/// The template contains only comments, so that no tokens are spent until the user edits the
/// policy.
const HEARTBEAT_TEMPLATE: &str = include_str!("starter/HEARTBEAT.md");

#[derive(Args)]
pub struct New {
    /// Letters, digits, - and _. A built-in agent's name gives a copy of that
    name: String,
    /// The ACP program that it runs on [default: that of the default agent]
    #[arg(long)]
    provider: Option<String>,
    /// Put it in the home, for all workspaces, instead of in this one
    #[arg(long)]
    global: bool,
}

#[derive(Serialize)]
struct CreatedAgent {
    name: String,
    agent: PathBuf,
    heartbeat: PathBuf,
}

impl New {
    pub fn run(self, format: Format) -> Result<Exit> {
        let (home, workspace) = (Home::locate()?, super::find_current_workspace()?);
        require_operator(&home, "add an agent")?;
        let scope = if self.global { AgentScope::Home } else { AgentScope::Workspace };
        self.validate_arguments(&Config::load(&home)?)?;
        let source = Source::for_agent(&home, scope, &workspace, &self.name);
        let (directory, agent) =
            (source.path.with_file_name(""), source.path.with_file_name("AGENT.md"));
        if let Content::Unreadable(_, cause) = source.read() {
            return Err(
                Code::PathEscape.with_message(format!("{}: {cause}", source.path.display()))
            );
        }
        let reserved_paths =
            [&agent, &source.path, &directory.with_extension("md")].map(PathBuf::clone);
        if let Some(path) = reserved_paths.iter().find(|path| path.symlink_metadata().is_ok()) {
            return Err(Code::Conflict.with_message(format!("{} exists already", path.display())));
        }
        let (instructions, policy) = self.render_templates();
        fs::create_dir_all(&directory).context(format_args!("create {}", directory.display()))?;
        create_file(&agent, &instructions).and_then(|()| create_file(&source.path, &policy))?;

        format.print_result(
            &CreatedAgent { name: self.name, agent, heartbeat: source.path },
            |created| {
                let files = [("agent", &created.agent), ("policy", &created.heartbeat)];
                let next = format!(
                    "Edit both. Wakes begin after: midwatch run \"…\" --agent {}",
                    created.name
                );
                let files = ui::render_fields(
                    files.map(|(label, path)| (label, Some(path.display().to_string()))),
                );
                format!("{files}\n{}", apply_style(DIM, next))
            },
        )?;
        Ok(Exit::Done)
    }

    fn validate_arguments(&self, config: &Config) -> Result<()> {
        let is_allowed = |character: char| character.is_alphanumeric() || "-_".contains(character);
        if !self.name.starts_with(char::is_alphanumeric) || !self.name.chars().all(is_allowed) {
            return Err(Code::Usage.with_message("an agent's name is letters, digits, - and _"));
        } else if Provider::find_by_name(config, &self.name).is_some() {
            let name = &self.name;
            let message = format!("`{name}` is a provider, which an agent of that name would hide");
            let hint = format!("Choose another name, and add `--provider {name}`.");
            return Err(Code::Usage.with_message(message).hint(hint));
        }
        match self.provider.as_ref().filter(|name| Provider::find_by_name(config, name).is_none()) {
            Some(unknown) => {
                let known = Provider::list_names(config).collect::<Vec<_>>().join(", ");
                let error =
                    Code::UnknownAgent.with_message(format!("there is no provider `{unknown}`"));
                Err(error.hint(format!("The providers are {known}.")))
            }
            None => Ok(()),
        }
    }

    fn render_templates(&self) -> (String, String) {
        let package = AgentPackage::find_by_name(&self.name);
        let (agent, policy) = package.map_or((AGENT_TEMPLATE, HEARTBEAT_TEMPLATE), |package| {
            (package.agent, package.heartbeat)
        });
        let provider =
            self.provider.as_ref().map(|name| format!("provider: {}\n", serde_json::json!(name)));
        let front_matter_start = format!("---\n{}", provider.unwrap_or_default());
        let zone = TimeZone::system();
        (
            agent.replacen("---\n", &front_matter_start, 1),
            policy.replace("ZONE", zone.iana_name().unwrap_or("UTC")),
        )
    }
}

fn create_file(path: &Path, text: &str) -> Result<()> {
    let result = File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    result.context(format_args!("write {}", path.display()))
}

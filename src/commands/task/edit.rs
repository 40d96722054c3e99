//! `task edit`.

use std::path::PathBuf;

use clap::Args;
use midwatch_api::ops::Environment;
use midwatch_api::permission::Permissions;
use midwatch_api::task::ops::{EditTask, EditedTask, TaskEdit};
use midwatch_api::task::{Priority, TaskStatus};
use midwatch_api::{Code, HumanDuration, Result};
use midwatch_scripted::Script;

use crate::commands::run::read_prompt;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format, task as task_text};

#[derive(Args)]
pub struct Edit {
    /// A task's id, a unique prefix of it, or its name
    id: String,
    /// What is to be done
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    title: Option<String>,
    /// More about it, or - to read that from standard input
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    description: Option<String>,
    /// A shell command that must pass for the task to be done
    #[arg(long, value_name = "CMD")]
    verify: Option<String>,
    /// Remove the check
    #[arg(long, conflicts_with = "verify")]
    no_verify: bool,
    /// An agent, or several with commas; another agent resets the model
    #[arg(long, short)]
    agent: Option<String>,
    /// The model, as the agent names it
    #[arg(long)]
    model: Option<String>,
    /// The script that `--agent scripted` plays
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
    /// What needs no asking
    #[arg(long, value_name = "LEVEL")]
    permissions: Option<Permissions>,
    /// Commands that need no asking, in place of the task's; can be repeated
    #[arg(long, value_name = "PATTERN")]
    allow: Option<Vec<String>>,
    /// How often the agent may try to pass the check
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
    /// How many runs may fail
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// How long a turn may run, such as 90s or 1h30m
    #[arg(long, value_name = "DURATION")]
    timeout: Option<HumanDuration>,
    /// Runs start by priority, and then by age
    #[arg(long, value_parser = ui::enum_value_parser::<Priority>())]
    priority: Option<Priority>,
}

impl Edit {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        self.script.as_deref().map(Script::load).transpose()?;
        let read_argument = |text: String| if text == "-" { read_prompt() } else { Ok(text) };
        let edit = TaskEdit {
            title: self.title,
            description: self.description.map(read_argument).transpose()?,
            agent: self.agent,
            model: self.model,
            script: self.script.map(paths::make_absolute).transpose()?,
            permissions: self.permissions,
            allow: self.allow,
            verify: self.verify,
            no_verify: self.no_verify,
            attempts: self.attempts,
            timeout: self.timeout,
            priority: self.priority,
            max_attempts: self.max_attempts,
        };
        if edit == TaskEdit::default() {
            let error = Code::Usage.with_message("no option says what to change");
            return Err(error.hint("`midwatch task edit --help` lists the options."));
        }
        let task = daemon.resolve_task(&self.id)?;
        let EditedTask { task, warnings } =
            daemon.call(&EditTask { task, edit, environment: Environment::from_process() })?;
        for warning in &warnings {
            ui::print_warning(warning);
        }
        format.print_result(&task, task_text::render_status_line)?;
        if matches!(task.status, TaskStatus::Failed | TaskStatus::NeedsAttention) {
            ui::print_note(&format!(
                "`midwatch task retry {}` runs it with these settings",
                task.id
            ));
        }
        Ok(Exit::Done)
    }
}

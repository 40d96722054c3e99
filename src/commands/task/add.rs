//! `task add`, and the options that all commands that add tasks share.

use std::path::PathBuf;

use clap::Args;
use jiff::tz::TimeZone;
use midwatch_api::ops::{Environment, SessionOptions};
use midwatch_api::schedule::StopAt;
use midwatch_api::task::Priority;
use midwatch_api::task::ops::{AddTask, NewTask};
use midwatch_api::{IdempotencyKey, Result, clock};

use crate::commands::run::{RuleArgs, SessionArgs, read_prompt};
use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format};

#[derive(Args)]
pub struct Add {
    #[command(flatten)]
    text: TaskText,
    /// If this workspace has a task with this key, print that and add none
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    options: TaskArgs,
}

#[derive(Args)]
pub struct TaskText {
    /// What is to be done; with -, the first line of standard input, and the rest describes it
    title: String,
    /// More about it, or - to read that from standard input
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    description: Option<String>,
}

#[derive(Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct TaskArgs {
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    rules: RuleArgs,
    /// Have this workflow do it, in place of an agent
    #[arg(long, value_name = "DIR")]
    workflow: Option<PathBuf>,
    /// Leave it for whoever claims it with `task next`
    #[arg(long, conflicts_with_all = ["agent", "workflow"])]
    unassigned: bool,
    /// A task whose result it needs; can be repeated
    #[arg(long, value_name = "ID")]
    after: Vec<String>,
    /// Runs start by priority, and then by age
    #[arg(long, default_value_t, value_parser = ui::enum_value_parser::<Priority>())]
    priority: Priority,
    /// The task that it is part of
    #[arg(long, value_name = "ID")]
    parent: Option<String>,
    /// How many runs may fail, each with its own --attempts at the check [default: 3]
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// Block it until `task start`
    #[arg(long)]
    draft: bool,
    /// Block it until `task approve`
    #[arg(long)]
    needs_approval: bool,
    /// It belongs to no workspace
    #[arg(long, conflicts_with_all = ["base", "pr"])]
    global: bool,
    /// The commit to build on [default: HEAD; with --pr, the remote's default branch]
    #[arg(long, value_name = "REVISION")]
    base: Option<String>,
    /// Have this agent review the verified commit, in a new read-only session
    #[arg(long, value_name = "AGENT")]
    reviewer: Option<String>,
    /// Count it as completed even if it changes nothing
    #[arg(long)]
    allow_empty: bool,
    /// Once it is completed, push its branch and open a draft pull request
    #[arg(long)]
    pr: bool,
    /// Start no turn after this: a time of day such as 06:00, or a length of time such as 8h
    #[arg(long, value_name = "TIME")]
    pub stop_at: Option<StopAt>,
    /// Something to keep with it; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    meta: Vec<(String, String)>,
}

impl Add {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        // Always send an idempotency key, so that a request that is retried after a crash adds only
        // one task.
        let (has_explicit_key, key) =
            (self.key.is_some(), self.key.unwrap_or_else(|| IdempotencyKey::random().into()));
        let task =
            NewTask { key: Some(key), ..self.text.into_task(self.options.into_template(daemon)?)? };
        let added = daemon.call(&AddTask { task, environment: Environment::from_process() })?;
        added.warnings.iter().for_each(|warning| ui::print_warning(warning));
        if has_explicit_key && !added.is_new {
            ui::print_note("there is a task with this key already");
        }
        format.print_result(&added.task, |task| task.id.to_string())?;
        Ok(Exit::Done)
    }
}

impl TaskText {
    pub fn into_task(self, template: NewTask) -> Result<NewTask> {
        let read_argument = |text: String| if text == "-" { read_prompt() } else { Ok(text) };
        let (title_text, extra_description) =
            (read_argument(self.title)?, self.description.map(read_argument).transpose()?);
        let (title, rest) = title_text.trim().split_once('\n').unwrap_or((&title_text, ""));
        let description =
            format!("{}\n\n{}", rest, extra_description.unwrap_or_default()).trim().to_owned();
        Ok(NewTask { title: title.to_owned(), description, ..template })
    }
}

impl TaskArgs {
    /// Returns a task with these options and an empty title.
    pub fn into_template(self, daemon: &mut Connection) -> Result<NewTask> {
        let options = SessionOptions::try_from(self.session)?;
        Ok(NewTask {
            directory: (!self.global).then(paths::get_current_directory).transpose()?,
            options,
            rules: self.rules.into(),
            workflow: self.workflow.map(paths::make_absolute).transpose()?,
            unassigned: self.unassigned,
            priority: self.priority,
            parent: self.parent.map(|id| daemon.resolve_task(&id)).transpose()?,
            after: daemon.resolve_tasks(&self.after)?.into_iter().map(Into::into).collect(),
            max_attempts: self.max_attempts,
            draft: self.draft,
            needs_approval: self.needs_approval,
            base: self.base,
            reviewer: self.reviewer,
            allow_empty: self.allow_empty,
            pr: self.pr,
            stop_at: self.stop_at.map(|time| time.resolve_time(clock::now(), &TimeZone::system())),
            metadata: self.meta.into_iter().collect(),
            ..NewTask::default()
        })
    }
}

fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

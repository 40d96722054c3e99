//! `run` and `send`.

use std::io;
use std::path::PathBuf;

use clap::Args;
use midwatch_api::ops::{
    Accepted, Environment, Open, Operation, Prompt, SendPrompt, SessionOptions, TurnOptions,
    check_prompt,
};
use midwatch_api::permission::Permissions;
use midwatch_api::{Code, HumanDuration, IdempotencyKey, Result, limits};
use midwatch_config::TextFile;
use midwatch_scripted::Script;

use super::follow::follow_turn;
use crate::connection::Connection;
use crate::console::Console;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    turn: TurnArgs,
    #[command(flatten)]
    session: SessionArgs,
}

#[derive(Args)]
pub struct Send {
    /// A session's or a task's id, a unique prefix of it, or its name
    id: String,
    #[command(flatten)]
    turn: TurnArgs,
}

#[derive(Args)]
struct TurnArgs {
    /// What the agent is to do, or - to read that from standard input
    prompt: String,
    /// Print the session's id and return; the turn continues
    #[arg(long, short)]
    detach: bool,
    /// Nobody will be there: deny a request after 5 minutes, and wait for a failed login
    #[arg(long)]
    unattended: bool,
    #[command(flatten)]
    rules: RuleArgs,
}

// The options of every command that starts an agent.
#[derive(Args)]
pub struct SessionArgs {
    /// An agent file's name, or a provider: claude, codex, gemini, opencode, scripted
    #[arg(long, short)]
    agent: Option<String>,
    /// A name to use in place of the id
    #[arg(long)]
    name: Option<String>,
    /// The model, as the agent names it
    #[arg(long)]
    model: Option<String>,
    /// What needs no asking: deny-all, approve-reads, approve-edits (default), auto or approve-all
    #[arg(long, value_name = "LEVEL")]
    permissions: Option<Permissions>,
    /// Commands that need no asking, such as 'cargo test *'; can be repeated
    #[arg(long, value_name = "PATTERN")]
    allow: Vec<String>,
    /// Give the agent Midwatch's tools, with which it can start, claim and direct other work
    #[arg(long)]
    tools: bool,
    /// Where the session's worker runs: local (default), docker or kubernetes
    #[arg(long)]
    backend: Option<String>,
    /// Let the agent and its checks write only to their directory (Linux)
    #[arg(long)]
    sandbox: bool,
    /// The script that `--agent scripted` plays
    #[arg(long, value_name = "FILE")]
    script: Option<PathBuf>,
}

// The options of a turn. Those passed to `run` also apply to the session's later turns.
#[derive(Args)]
pub struct RuleArgs {
    /// A shell command that must pass for the turn to be done
    #[arg(long, value_name = "CMD")]
    verify: Option<String>,
    /// Leave out the session's or the workspace's check
    #[arg(long, conflicts_with = "verify")]
    no_verify: bool,
    /// How often the agent may try to pass the check [default: 3]
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
    /// Files that must not change, such as 'tests/**'; can be repeated
    #[arg(long, value_name = "GLOB")]
    protect: Vec<String>,
    /// How long the turn may run, such as 90s or 1h30m [default: 4h]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<HumanDuration>,
}

impl TryFrom<SessionArgs> for SessionOptions {
    type Error = midwatch_api::Error;

    fn try_from(arguments: SessionArgs) -> Result<Self> {
        let SessionArgs { agent, name, model, permissions, allow, tools, backend, sandbox, script } =
            arguments;
        script.as_deref().map(Script::load).transpose()?;
        Ok(Self {
            agent,
            name,
            model,
            script: script.map(paths::make_absolute).transpose()?,
            backend,
            sandbox,
            permissions,
            allow,
            tools,
            ..Self::default()
        })
    }
}

impl From<RuleArgs> for TurnOptions {
    fn from(RuleArgs { verify, no_verify, attempts, protect, timeout }: RuleArgs) -> Self {
        Self { verify, no_verify, protect, attempts, timeout, ..Self::default() }
    }
}

impl Run {
    pub fn run(self, format: Format) -> Result<Exit> {
        let directory = paths::get_current_directory()?;
        let options = SessionOptions { wakeable: true, ..self.session.try_into()? };
        self.turn.submit(Connection::open()?, format, |prompt| Open { directory, options, prompt })
    }
}

impl Send {
    pub fn run(self, format: Format) -> Result<Exit> {
        let mut daemon = Connection::open()?;
        let id = daemon.resolve_run(&self.id)?;
        if let midwatch_api::RunId::Task(task) = id {
            let TurnArgs { prompt, detach, rules, .. } = self.turn;
            if TurnOptions::from(rules) != TurnOptions::default() {
                return Err(Code::Usage
                    .with_message("a task keeps the check and the limits that it was added with"));
            }
            let text = if prompt == "-" { read_prompt()? } else { prompt };
            return super::task::send_to_task(&mut daemon, task, text, detach, format);
        }
        let session = daemon.resolve_session(&id.to_string())?;
        self.turn.submit(daemon, format, |prompt| SendPrompt { session, prompt })
    }
}

impl TurnArgs {
    fn submit<O: Operation<Reply = Accepted>>(
        self,
        mut daemon: Connection,
        format: Format,
        request: impl FnOnce(Prompt) -> O,
    ) -> Result<Exit> {
        let text = if self.prompt == "-" { read_prompt()? } else { self.prompt };
        let rules = TurnOptions { unattended: self.unattended, ..self.rules.into() };
        let (key, environment) = (IdempotencyKey::random(), Environment::from_process());
        // Install the SIGINT handler first, so that Ctrl-C cancels a turn that is still being
        // queued.
        let console = (!self.detach).then(Console::new).transpose()?;
        let accepted = daemon.call(&request(Prompt { key, text, rules, environment }))?;
        accepted.warnings.iter().for_each(|warning| ui::print_warning(warning));
        accepted.notes.iter().for_each(|note| ui::print_note(note));
        match console {
            Some(console) => {
                follow_turn(console, daemon, accepted.snapshot, self.unattended, format)
            }
            None => format
                .print_result(&accepted.snapshot, |snapshot| snapshot.id.to_string())
                .map(|()| Exit::Done),
        }
    }
}

pub fn read_prompt() -> Result<String> {
    let name = "standard input".as_ref();
    let text = TextFile::read_from(name, Ok(io::stdin()), limits::PROMPT, Code::Usage)?.text;
    check_prompt(&text).map(|()| text)
}

//! The top-level command line. Each command's arguments are defined in that command's module.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use midwatch_api::Result;
use midwatch_config::SCRIPTED_ROLE;

use crate::commands::{agents, daemon, doctor, inbox, init, logs, run, sessions, takeover, wait};
use crate::commands::{reference, worker};
use crate::exit::Exit;
use crate::ui::Format;

const EXIT_CODES: &str = "\
Exit codes: 0 done, 10 failed, 11 timed out, 12 cancelled, 20 needs a person,
124 the wait's own timeout passed, 2 bad usage or unknown id, 1 any other error.";

/// Keeps coding agents working while nobody watches. With no command, it prints an overview.
#[derive(Parser)]
#[command(version, after_help = EXIT_CODES)]
pub struct Cli {
    /// Print JSON: an object, an array for a list, or one object a line for a stream
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Open a session in this directory, and follow its first turn
    Run(run::Run),
    /// Add a turn to a session, or give a task more to do, and follow it
    Send(run::Send),
    /// Wait until runs end or need a person
    Await(wait::Await),
    /// List sessions, newest first
    #[command(alias = "list")]
    Ls(sessions::LimitArgs),
    /// Show where a session, task or workflow run stands
    Status(sessions::RunTarget),
    /// Print the log of a session, task or workflow run
    Logs(logs::Logs),
    /// End a session's running turn, a task or a workflow run
    Cancel(sessions::RunTarget),
    /// End a session and every process that its agent started
    Stop(sessions::RunTarget),
    /// Continue a session yourself, in the agent's own program or a shell
    Takeover(takeover::Takeover),
    /// List all that needs a person
    Inbox(inbox::Inbox),
    /// Answer an item of the inbox
    Answer(inbox::Answer),
    /// Open the dashboard in a browser
    Ui(crate::commands::overview::Ui),
    /// Queue work, and review what came of it
    #[command(subcommand)]
    Task(crate::commands::task::Task),
    /// Rehearse agents on this repository's own history, graded by the tests of the real commits
    Eval(Box<crate::commands::eval::Eval>),
    /// Add tasks at set times
    #[command(subcommand)]
    Schedule(crate::commands::schedule::Schedule),
    /// Add up the turns, tokens and money that were spent
    Usage(crate::commands::usage::Usage),
    /// Write and run workflows: programs whose steps are commands, agent turns and questions
    #[command(subcommand)]
    Workflow(crate::commands::workflow::Workflow),
    /// Take a step, inside a shell workflow
    #[command(subcommand)]
    Step(crate::commands::step::Step),
    /// Find your agents, and set up this workspace
    Init(init::Init),
    /// List the agents that --agent takes, or add one
    Agents {
        #[command(subcommand)]
        command: Option<agents::Agents>,
    },
    /// Have idle agents woken, as their HEARTBEAT.md says
    #[command(subcommand)]
    Heartbeat(crate::commands::heartbeat::Heartbeat),
    /// Check the installation, and say how to get what is missing
    Doctor(doctor::Doctor),
    /// Serve tools to your own agent or editor: MCP, on standard input and output
    Mcp,
    /// Create, list and stop workers, each an A2A agent of its own
    #[command(subcommand)]
    Worker(worker::Worker),
    /// Control the daemon, which otherwise starts by itself
    #[command(subcommand)]
    Daemon(daemon::Daemon),
    /// Print the script with which a shell completes these commands
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory
    Man {
        /// Such as ~/.local/share/man/man1; it is created if it does not exist
        #[arg(id = "folder", value_name = "DIR")]
        directory: PathBuf,
    },
    /// Print a description of one of Midwatch's formats, in JSON
    Schema {
        /// The JSON Schema of config.toml, or the description of the HTTP API
        #[arg(id = "which", value_name = "WHICH")]
        schema: reference::Schema,
    },
    /// Be the scripted ACP agent, on standard input and output
    #[command(name = SCRIPTED_ROLE, hide = true)]
    ScriptedAgent { script: Option<PathBuf> },
}

impl Command {
    pub fn run(self, format: Format) -> Result<Exit> {
        match self {
            Self::Run(command) => command.run(format),
            Self::Send(command) => command.run(format),
            Self::Await(command) => command.run(format),
            Self::Ls(limit) => sessions::list_sessions(limit, format),
            Self::Status(target) => sessions::print_status(&target, format),
            Self::Logs(command) => command.run(format),
            Self::Cancel(target) => sessions::cancel_run(&target, format),
            Self::Stop(target) => sessions::stop_session(&target, format),
            Self::Takeover(command) => command.run(format),
            Self::Inbox(command) => command.run(format),
            Self::Answer(command) => command.run(format),
            Self::Ui(command) => command.run(format),
            Self::Task(command) => command.run(format),
            Self::Eval(command) => command.run(format),
            Self::Schedule(command) => command.run(format),
            Self::Usage(command) => command.run(format),
            Self::Workflow(command) => command.run(format),
            Self::Step(command) => command.run(format),
            Self::Init(command) => command.run(format),
            Self::Agents { command: None } => agents::list_agents(format),
            Self::Agents { command: Some(agents::Agents::New(command)) } => command.run(format),
            Self::Heartbeat(command) => command.run(format),
            Self::Doctor(command) => command.run(format),
            Self::Mcp => crate::commands::mcp::serve_mcp(),
            Self::Worker(command) => command.run(format),
            Self::Daemon(command) => command.run(format),
            Self::Completions { shell } => Ok(reference::print_completions(shell)),
            Self::Man { directory } => reference::write_man_pages(&directory),
            Self::Schema { schema } => reference::print_schema(schema),
            Self::ScriptedAgent { script } => {
                midwatch_scripted::main(script.as_deref()).map(|()| Exit::Done)
            }
        }
    }
}

//! The `midwatch` binary: the CLI, and the internal subprocess roles.

mod cli;
mod commands;
mod connection;
mod console;
mod disk_space;
mod exit;
mod help;
mod paths;
mod run_view;
mod ui;
mod watch;

use std::env;
use std::process::ExitCode;

use clap::Parser;
use midwatch_api::{Context, Result};
use midwatch_backends::init;
use midwatch_process::reaper;
use midwatch_sandbox::{confine, namespaces};

use crate::cli::Cli;
use crate::exit::Exit;
use crate::ui::Format;

fn main() -> ExitCode {
    midwatch_process::record_executable_path();
    // These roles are numerous and long-lived, so they bypass clap to save memory.
    let mut arguments = env::args_os().skip(1);
    let (format, result): (_, Result<ExitCode>) = match arguments
        .next()
        .unwrap_or_default()
        .to_str()
    {
        Some(reaper::SUBCOMMAND) => {
            (Format::Text, reaper::main(arguments).context("supervise a process"))
        }
        Some(midwatch_session::link::ROLE) => {
            (Format::Text, midwatch_worker::main().map(|()| ExitCode::SUCCESS))
        }
        Some(midwatch_workflow::driver::ROLE) => {
            (Format::Text, midwatch_workflow::driver::main().map(|()| ExitCode::SUCCESS))
        }
        Some(midwatch_mcp::relay::ROLE) => {
            let relayed = midwatch_mcp::relay::main(arguments.next().unwrap_or_default().as_ref());
            (Format::Text, relayed.map(|()| ExitCode::SUCCESS))
        }
        Some(confine::SUBCOMMAND) => {
            let Err(cause) = confine::main(arguments);
            (Format::Text, Err(cause).context("start in the sandbox"))
        }
        Some(namespaces::SUBCOMMAND) => {
            let created = namespaces::main(arguments).context("create namespaces");
            (Format::Text, created.map(|()| ExitCode::SUCCESS))
        }
        Some(init::ROLE) => (Format::Text, init::main(arguments).map(|()| ExitCode::SUCCESS)),
        _ => {
            let cli =
                Cli::try_parse().unwrap_or_else(|error| help::enrich_parse_error(error).exit());
            let format = if cli.json { Format::Json } else { Format::Text };
            let overview = || commands::overview::print_overview(format);
            (
                format,
                cli.command.map_or_else(overview, |command| command.run(format)).map(Into::into),
            )
        }
    };
    result.unwrap_or_else(|error| {
        ui::print_error(&error, format);
        Exit::from_error(&error).into()
    })
}

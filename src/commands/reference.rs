//! `completions`, `man` and `schema`: descriptions of Midwatch, for other programs to read.

use std::fs;
use std::path::Path;

use clap::{Command, ValueEnum};
use clap_complete::Shell;
use midwatch_api::{Context, Result};

use crate::exit::Exit;
use crate::{help, ui};

#[derive(Clone, Copy, ValueEnum)]
pub enum Schema {
    /// The JSON Schema of config.toml
    Config,
    /// The OpenAPI document of the HTTP API
    Openapi,
}

pub fn print_completions(shell: Shell) -> Exit {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut help::build_command(), "midwatch", &mut script);
    ui::write_stdout_plain(&String::from_utf8_lossy(&script));
    Exit::Done
}

pub fn write_man_pages(directory: &Path) -> Result<Exit> {
    let command = hide_help_subcommands(help::build_command());
    let result =
        fs::create_dir_all(directory).and_then(|()| clap_mangen::generate_to(command, directory));
    result.context(format_args!("write to {}", directory.display())).map(|()| Exit::Done)
}

/// Hides the `help` subcommands, which would otherwise get man pages: `help task`, `task help add`
/// and so on.
fn hide_help_subcommands(command: Command) -> Command {
    let is_help = command.get_name() == "help";
    if is_help { command.hide(true) } else { command.mut_subcommands(hide_help_subcommands) }
}

pub fn print_schema(schema: Schema) -> Result<Exit> {
    match schema {
        Schema::Config => ui::print_json(&midwatch_config::Config::generate_schema())?,
        Schema::Openapi => ui::print_json(&midwatch_daemon::generate_openapi())?,
    }
    Ok(Exit::Done)
}

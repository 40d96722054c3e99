//! The `takeover` command.

use std::env;
use std::process::Command;
use std::sync::Arc;

use clap::Args;
use midwatch_api::ops::{Environment, Release, TakeOver, TakeoverInfo};
use midwatch_api::{Context, Result};
use midwatch_config::{Config, Home, Provider};
use midwatch_process::ProcessId;
use signal_hook::consts::{SIGINT, SIGQUIT};

use super::sessions::RunTarget;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::ui::{self, Format};

#[derive(Args)]
pub struct Takeover {
    #[command(flatten)]
    target: RunTarget,
    /// Open a shell, even if the agent has a program for going on with its conversation
    #[arg(long)]
    shell: bool,
}

impl Takeover {
    pub fn run(self, format: Format) -> Result<Exit> {
        let mut daemon = Connection::open()?;
        let config = Config::load(&daemon.home)?;
        let snapshot = daemon.get_session_snapshot(&self.target.id)?;
        let (session, owner) =
            (snapshot.id, ProcessId::current().context("identify this process")?);
        if !snapshot.progress.is_complete() {
            ui::print_note("cancelling the running turn; queued turns wait until you are finished");
        }
        let handover = daemon.call(&TakeOver { session, owner })?;

        let mut command = self.build_command(&daemon.home, &config, &handover);
        let program = command.get_program().to_string_lossy().into_owned();
        ui::print_note(&format!("{session} is taken over; exit {program} to release it"));
        // Ignore these signals: they are meant for the child, and this process must release the
        // session after the child exits.
        for signal in [SIGINT, SIGQUIT] {
            signal_hook::flag::register(signal, Arc::default()).context("ignore a signal")?;
        }
        let exit_status =
            command.current_dir(&handover.directory).env("PWD", &handover.directory).status();

        let released =
            daemon.call(&Release { session, environment: Environment::from_process() })?;
        exit_status.context(format_args!("run {program}"))?;
        format
            .print_result(&released, |_| format!("{session} is Midwatch's again"))
            .map(|()| Exit::Done)
    }

    fn build_command(&self, home: &Home, config: &Config, handover: &TakeoverInfo) -> Command {
        let provider = Provider::find_by_name(config, &handover.provider).filter(|_| !self.shell);
        let resume = provider.and_then(|provider| {
            provider.build_resume_command(home, handover.conversation.as_ref()?)
        });
        resume.unwrap_or_else(|| {
            Command::new(env::var_os("SHELL").unwrap_or_else(|| "/bin/sh".into()))
        })
    }
}

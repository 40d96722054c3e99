//! The `worker` command.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use midwatch_api::Result;
use midwatch_api::ops::{Environment, SessionOptions};
use midwatch_api::text::truncate_first_line;
use midwatch_api::worker::{
    self, CreateWorker, CreatedWorker, ListWorkers, StopWorker, WorkerList,
};

use super::run::{RuleArgs, SessionArgs};
use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format};

#[derive(Subcommand)]
#[command(defer = true)]
pub enum Worker {
    /// Start a worker that A2A callers can talk to, unless the task has one
    Create(Box<Create>),
    /// List the workers on every backend
    #[command(alias = "list")]
    Ls,
    /// End a worker and its session
    Stop {
        /// The worker's whole id
        id: String,
    },
}

#[derive(Args)]
pub struct Create {
    /// Free text that names the work; it is no prompt
    task: String,
    /// Where the agent works [default: an empty directory of the worker's own]
    #[arg(id = "folder", long = "folder", value_name = "DIR")]
    directory: Option<PathBuf>,
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    rules: RuleArgs,
}

impl Worker {
    pub fn run(self, format: Format) -> Result<Exit> {
        let mut daemon = Connection::open()?;
        match self {
            Self::Create(create) => {
                format.print_result(&daemon.call(&create.into_request()?)?, describe_created_worker)
            }
            Self::Ls => format.print_result(&daemon.call(&ListWorkers {})?, render_worker_table),
            Self::Stop { id } => {
                let stopped = daemon.call(&StopWorker { worker_id: id })?;
                format.print_result(&stopped, |stopped| {
                    format!("{} is stopped", stopped.worker.worker_id)
                })
            }
        }
        .map(|()| Exit::Done)
    }
}

impl Create {
    fn into_request(self) -> Result<CreateWorker> {
        let options: SessionOptions = self.session.try_into()?;
        let (directory, environment) = (
            self.directory.map(paths::make_absolute).transpose()?,
            Some(Environment::from_process()),
        );
        let key = Some(midwatch_api::IdempotencyKey::random());
        Ok(CreateWorker {
            key,
            task: self.task,
            directory,
            options,
            rules: self.rules.into(),
            environment,
        })
    }
}

fn describe_created_worker(CreatedWorker { worker, token, reused }: &CreatedWorker) -> String {
    ui::print_note(if *reused {
        "the task has this worker already; if its token is lost, stop it and create another"
    } else {
        "the token is shown only this once"
    });
    ui::render_fields([
        ("worker", Some(worker.worker_id.to_string())),
        ("backend", Some(worker.backend.clone())),
        ("state", Some(worker.state.to_string())),
        ("url", Some(worker.a2a_url.clone())),
        ("token", (!reused).then(|| token.clone())),
    ])
}

fn render_worker_table(WorkerList { workers }: &WorkerList) -> String {
    if workers.is_empty() {
        ui::print_note("there are no workers; start one with `midwatch worker create`");
        return String::new();
    }
    let row = |worker::Worker { worker_id, task, a2a_url, backend, state }: &worker::Worker| {
        let url = if a2a_url.is_empty() { "-" } else { a2a_url };
        [
            worker_id.to_string(),
            backend.clone(),
            state.to_string(),
            url.to_owned(),
            truncate_first_line(task, 50),
        ]
    };
    ui::render_table(["ID", "BACKEND", "STATE", "URL", "TASK"], workers.iter().map(row))
}

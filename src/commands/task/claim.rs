//! The commands with which a script claims tasks: `next`, `renew`, `complete`, `fail` and
//! `release`.

use clap::Args;
use midwatch_api::task::ops::{
    Claim, ClaimNext, CompleteRun, FailRun, LeaseRef, ReleaseRun, RenewRun,
};
use midwatch_api::task::{Task, TaskRunId, TaskStatus};
use midwatch_api::{Code, HumanDuration, IdempotencyKey, Result};

use midwatch_redact::get_redactor;

use crate::connection::Connection;
use crate::exit::Exit;
use crate::paths;
use crate::ui::{self, Format, escape_control_chars, summary, task as task_text};

#[derive(Args)]
pub struct Next {
    /// How long the claim lasts unless it is renewed, up to 24h [default: 5m]
    #[arg(long, value_name = "DURATION")]
    lease: Option<HumanDuration>,
    /// Take a task of any workspace, and not only this one's or a global one
    #[arg(long)]
    anywhere: bool,
}

#[derive(Args)]
pub struct LeaseArgs {
    /// The `run_id` that `task next` gave
    run: TaskRunId,
    /// The `token` that `task next` gave
    #[arg(long)]
    token: String,
}

#[derive(Args)]
pub struct Renew {
    #[command(flatten)]
    lease_ref: LeaseArgs,
    /// How long from now [default: as long as before]
    #[arg(long, value_name = "DURATION")]
    lease: Option<HumanDuration>,
}

#[derive(Args)]
pub struct Complete {
    #[command(flatten)]
    lease_ref: LeaseArgs,
    /// What was done
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    summary: String,
}

#[derive(Args)]
pub struct Fail {
    #[command(flatten)]
    lease_ref: LeaseArgs,
    /// What went wrong; the next attempt is told
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    reason: String,
}

impl Next {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        let directory = (!self.anywhere).then(paths::get_current_directory).transpose()?;
        let claim = daemon.call(&ClaimNext {
            directory,
            lease: self.lease,
            key: Some(IdempotencyKey::random()),
        })?;
        let Some(claim) = claim else {
            ui::print_note("no unassigned task is ready");
            return Ok(Exit::NothingToClaim);
        };
        format.print_result(&claim, describe_claim).map(|()| Exit::Done)
    }
}

fn describe_claim(claim: &Claim) -> String {
    let fields = ui::render_fields([
        ("run", Some(claim.run_id.to_string())),
        ("token", Some(claim.token.clone())),
        ("until", claim.lease_until.map(summary::format_local_time)),
        ("folder", claim.directory.as_ref().map(|directory| directory.display().to_string())),
    ]);
    format!("{fields}\n\n{}", escape_control_chars(&claim.prompt))
}

impl From<LeaseArgs> for LeaseRef {
    fn from(LeaseArgs { run, token }: LeaseArgs) -> Self {
        Self { run, token, key: Some(IdempotencyKey::random()) }
    }
}

impl LeaseArgs {
    pub fn release_run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        print_task_status(&daemon.call(&ReleaseRun { lease_ref: self.into() })?, format)
    }
}

impl Renew {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        print_task_status(
            &daemon.call(&RenewRun { lease_ref: self.lease_ref.into(), lease: self.lease })?,
            format,
        )
    }
}

impl Complete {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        // The daemon does not know the secrets of this process.
        let summary = get_redactor().redact(&self.summary).into_owned();
        match daemon.call(&CompleteRun { lease_ref: self.lease_ref.into(), summary }) {
            Ok(task) if task.status == TaskStatus::NeedsAttention => {
                print_task_status(&task, format).map(|_| Exit::NeedsPerson)
            }
            Err(error) if matches!(error.code, Code::CheckFailed | Code::ProtectedChanged) => {
                ui::print_error(&error, format);
                ui::print_note("the run is still yours");
                Ok(Exit::Failed)
            }
            completed => print_task_status(&completed?, format),
        }
    }
}

impl Fail {
    pub fn run(self, daemon: &mut Connection, format: Format) -> Result<Exit> {
        print_task_status(
            &daemon.call(&FailRun {
                lease_ref: self.lease_ref.into(),
                reason: get_redactor().redact(&self.reason).into_owned(),
            })?,
            format,
        )
    }
}

fn print_task_status(task: &Task, format: Format) -> Result<Exit> {
    format.print_result(task, task_text::render_status_line).map(|()| Exit::Done)
}

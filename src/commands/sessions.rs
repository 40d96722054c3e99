//! `ls`, `status`, `cancel` and `stop`.

use clap::Args;
use midwatch_api::Result;
use midwatch_api::ops::{List, Stop};
use midwatch_api::session::SessionSnapshot;
use midwatch_api::text::truncate_first_line;

use crate::connection::Connection;
use crate::exit::Exit;
use crate::run_view::{RunView, with_run};
use crate::ui::{self, Format, summary, tree};

#[derive(Args)]
pub struct RunTarget {
    /// An id, a unique prefix of one, or a name
    pub id: String,
}

#[derive(Args, Clone, Copy)]
pub struct LimitArgs {
    /// How many to list at most
    #[arg(long, short = 'n', default_value_t = 50)]
    pub limit: u32,
}

pub fn list_sessions(LimitArgs { limit }: LimitArgs, format: Format) -> Result<Exit> {
    let sessions = Connection::open()?.list(List::default(), limit)?;
    format.print_list(
        &sessions,
        "there are no sessions; open one with `midwatch run`",
        |sessions| {
            let heading = ["ID", "NAME", "AGENT", "STATUS", "SESSION", "AGE", "SPENT", "PROMPT"];
            ui::render_table(
                heading,
                tree::flatten_tree(sessions, |session| session.id, |session| session.parent)
                    .into_iter()
                    .map(render_row),
            )
        },
    )?;
    Ok(Exit::Done)
}

fn render_row((tree_prefix, snapshot): (String, &SessionSnapshot)) -> [String; 8] {
    let usage_parts: Vec<_> = summary::format_usage(&snapshot.total_usage).collect();
    [
        format!("{tree_prefix}{}", snapshot.id),
        snapshot.name.clone().or(snapshot.role.clone()).unwrap_or_else(|| "-".into()),
        snapshot.agent.clone(),
        summary::format_status(snapshot),
        snapshot.status.to_string(),
        summary::format_age(snapshot.turn.queued_at),
        if usage_parts.is_empty() { "-".into() } else { usage_parts.join(", ") },
        truncate_first_line(&snapshot.turn.title, 40),
    ]
}

pub fn print_status(target: &RunTarget, format: Format) -> Result<Exit> {
    let mut daemon = Connection::open()?;
    with_run!(daemon, &target.id, |run| format.print_result(&run, RunView::describe)?);
    Ok(Exit::Done)
}

pub fn cancel_run(target: &RunTarget, format: Format) -> Result<Exit> {
    let mut daemon = Connection::open()?;
    with_run!(daemon, &target.id, |run| {
        let (after, line) = run.cancel(&mut daemon)?;
        format.print_result(&after, |_| line)?;
    });
    Ok(Exit::Done)
}

pub fn stop_session(target: &RunTarget, format: Format) -> Result<Exit> {
    let mut daemon = Connection::open()?;
    let session = daemon.resolve_session(&target.id)?;
    let stopped = daemon.call(&Stop { session })?;
    format
        .print_result(&stopped, |_| format!("{session} is stopped, and its processes are gone"))?;
    Ok(Exit::Done)
}

//! The overview that `midwatch` prints without a command, and the `ui` command.

use std::env;
use std::process::{Command, Stdio};

use clap::Args;
use midwatch_api::overview::{GetLink, GetOverview, Overview, RunSummary};
use midwatch_api::session::CheckStatus;
use midwatch_api::status::{Outcome, Status};
use midwatch_api::text::truncate_first_line;
use midwatch_api::{Result, RunId};

use super::inbox;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::ui::{self, BOLD, DIM, Format, WARNING_STYLE, apply_style, summary};

const MAX_ROWS: u32 = 10;
const WELCOME: &str = "Nothing has run yet.

  midwatch init                                       find your agents
  midwatch run \"fix the build\" --verify \"make test\"   have one work until the check passes
  midwatch --help                                     all the commands";

pub fn print_overview(format: Format) -> Result<Exit> {
    let overview = Connection::open()?.call(&GetOverview { limit: MAX_ROWS })?;
    format.print_result(&overview, describe_overview).map(|()| Exit::Done)
}

fn describe_overview(Overview { inbox, inbox_count, running, finished }: &Overview) -> String {
    if inbox.is_empty() && running.is_empty() && finished.is_empty() {
        return WELCOME.into();
    }
    let inbox_section = if inbox.is_empty() {
        "Nothing needs you.".into()
    } else {
        let heading = apply_style(WARNING_STYLE, format_args!("Needs you ({inbox_count})"));
        format!("{heading}\n{}", inbox::describe_items(inbox.iter().map(|open| &open.item)))
    };
    let run_sections = [("Running", running), ("Finished last", finished)].into_iter();
    let run_sections = run_sections.filter(|(_, runs)| !runs.is_empty()).map(|(heading, runs)| {
        let table =
            ui::render_table(["ID", "STATUS", "AGE", "AGENT", "WORK"], runs.iter().map(render_row));
        format!("{}\n{table}", apply_style(BOLD, heading))
    });
    let footer =
        apply_style(DIM, "`midwatch ui` shows more, and `midwatch --help` lists the commands.");
    [inbox_section].into_iter().chain(run_sections).chain([footer]).collect::<Vec<_>>().join("\n\n")
}

fn render_row(run: &RunSummary) -> [String; 5] {
    let status = match (run.progress.status, run.check_status) {
        _ if run.progress.pending_permission => "needs you".into(),
        (Status::Ended(Outcome::Done), CheckStatus::Passed) => "done (proven)".into(),
        (Status::Ended(Outcome::Done), _) if !matches!(run.id, RunId::Workflow(_)) => {
            "done (unchecked)".into()
        }
        (status, _) => status.to_string(),
    };
    let detail = run.detail.as_ref().map(|text| format!(" · {}", truncate_first_line(text, 50)));
    let work = truncate_first_line(&run.title, 40) + &detail.unwrap_or_default();
    let agent = run.agent.clone().unwrap_or_default();
    [run.id.to_string(), status, summary::format_age(run.at), agent, work]
}

#[derive(Args)]
pub struct Ui {
    /// Print the link, and open no browser
    #[arg(long)]
    no_open: bool,
}

impl Ui {
    pub fn run(self, format: Format) -> Result<Exit> {
        let link = Connection::open()?.call(&GetLink {})?;
        format.print_result(&link, |link| link.url.clone())?;
        if !self.no_open && format == Format::Text && !open_browser(&link.url) {
            ui::print_note("open this link in a browser; it works once, within ten minutes");
        }
        Ok(Exit::Done)
    }
}

fn open_browser(url: &str) -> bool {
    let default_opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let has_desktop = cfg!(target_os = "macos")
        || ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| env::var_os(name).is_some());
    // Without a desktop, `xdg-open` would consume the single-use link in a text browser.
    let program = env::var_os("BROWSER").or(has_desktop.then(|| default_opener.into()));
    program.is_some_and(|program| {
        let mut browser = Command::new(program);
        browser.arg(url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        browser.spawn().is_ok()
    })
}

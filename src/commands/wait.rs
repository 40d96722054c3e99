//! The `await` command.

use std::collections::HashSet;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use midwatch_api::status::Status;
use midwatch_api::wait::{Input, State};
use midwatch_api::{Context, HumanDuration, Result};
use midwatch_config::Home;

use crate::connection::Connection;
use crate::exit::Exit;
use crate::run_view::{RunView, StatusLine, with_run};
use crate::ui::{self, Format};
use crate::watch::{RunWatcher, WatchUpdate};

/// The minimum time to wait for each run's first snapshot, even if `--timeout` is shorter.
const FIRST_SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Await {
    /// Each is an id, a unique prefix of one, or a name
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// Whether needing a person ends the wait
    #[arg(long, value_enum, default_value_t)]
    until: Until,
    /// Return when the first run ends, and not when all have
    #[arg(long)]
    any: bool,
    /// Time out after this duration, with exit code 124; the runs continue
    #[arg(long, value_name = "DURATION")]
    timeout: Option<HumanDuration>,
    /// Print the agent's reply on standard output
    #[arg(long)]
    print_output: bool,
}

#[derive(Default, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Until {
    /// Exit with code 20 when a person is needed
    #[default]
    Attention,
    /// Report that, and wait on
    Done,
}

/// The printable content of a snapshot, independent of the run's type.
struct StatusUpdate {
    id: String,
    status: Status,
    state: State,
    summary: String,
    requests: Vec<String>,
    output: Option<String>,
    json: serde_json::Value,
}

type StatusUpdates = Box<dyn Iterator<Item = Result<StatusUpdate>> + Send>;

/// What has already been printed for one run.
#[derive(Default, Clone)]
struct LastReported {
    summary: Option<String>,
    requests: HashSet<String>,
    exit: Option<Exit>,
}

impl Await {
    /// Returns a command that waits until run `id` ends or needs a person, and prints its output.
    pub fn for_output(id: String) -> Self {
        Self {
            ids: vec![id],
            until: Until::Attention,
            any: false,
            timeout: None,
            print_output: true,
        }
    }

    pub fn run(self, format: Format) -> Result<Exit> {
        let (home, start) = (Home::locate()?, Instant::now());
        let (sender, status_updates) = mpsc::sync_channel(16);
        let ids = self.ids.clone();
        thread::spawn(move || {
            watch_runs(&home, &ids, self.print_output, &sender)
                .map_err(|error| sender.send(Err(error)).is_ok())
        });

        let mut runs = vec![LastReported::default(); self.ids.len()];
        loop {
            let timeout = self.timeout.map_or(Duration::MAX, HumanDuration::as_duration);
            let has_all_snapshots = runs.iter().all(|reported| reported.summary.is_some());
            let timeout =
                if has_all_snapshots { timeout } else { timeout.max(FIRST_SNAPSHOT_TIMEOUT) };
            let Ok(status_update) =
                status_updates.recv_timeout(timeout.saturating_sub(start.elapsed()))
            else {
                ui::print_note("the wait timed out; the work continues");
                return Ok(Exit::WaitTimedOut);
            };
            let (index, status_update) = status_update?;
            let state = status_update.state;
            runs[index].print_update(status_update, format)?;
            match state {
                State::PendingPermission if self.until == Until::Attention => {
                    return Ok(Exit::NeedsPerson);
                }
                State::Ended(outcome) if self.any => return Ok(outcome.into()),
                State::Ended(outcome) => runs[index].exit = Some(outcome.into()),
                State::Active | State::PendingPermission => {}
            }
            if let Some(exits) =
                runs.iter().map(|reported| reported.exit).collect::<Option<Vec<_>>>()
            {
                return Ok(exits
                    .into_iter()
                    .find(|exit| *exit != Exit::Done)
                    .unwrap_or(Exit::Done));
            }
        }
    }
}

impl LastReported {
    /// Prints `status_update` if the run has ended, its summary has changed or it has new requests.
    fn print_update(&mut self, status_update: StatusUpdate, format: Format) -> Result<()> {
        let StatusUpdate { id, status, state, summary, mut requests, output, json } = status_update;
        let has_changed = self.summary.replace(summary.clone()).as_ref() != Some(&summary);
        requests.retain(|request| self.requests.insert(request.clone()));
        match (format, state, output) {
            (Format::Text, State::Ended(_), Some(output)) => {
                ui::write_stdout_plain(&ui::escape_control_chars(&output));
                ui::write_stderr(&format!("{id} {summary}\n"));
            }
            (Format::Text, State::Ended(_), None) => ui::write_stdout(&format!("{id} {summary}\n")),
            (Format::Json, State::Ended(_), _) => ui::print_json(&json)?,
            _ if !has_changed && requests.is_empty() => {}
            (Format::Json, ..) => ui::print_json(&json)?,
            _ if requests.is_empty() => ui::write_stderr(&format!("{id} {status}: {summary}\n")),
            _ => requests.iter().for_each(|request| ui::write_stderr(&format!("{id} {request}\n"))),
        }
        Ok(())
    }
}

/// Resolves each of `ids` to the run's current work, and watches each run on its own thread. Sends
/// each update with the run's index in `ids`.
fn watch_runs(
    home: &Home,
    ids: &[String],
    include_output: bool,
    sender: &SyncSender<Result<(usize, StatusUpdate)>>,
) -> Result<()> {
    let mut daemon = Connection::new(home.clone());
    let start_watch =
        |id: &String| Ok(with_run!(daemon, id, |run| watch_run(home, run, include_output)));
    let watches = ids.iter().map(start_watch).collect::<Result<Vec<_>>>()?;
    for (index, mut status_updates) in watches.into_iter().enumerate() {
        let sender = sender.clone();
        thread::spawn(move || {
            status_updates.all(|result| sender.send(result.map(|update| (index, update))).is_ok())
        });
    }
    Ok(())
}

fn watch_run<K: RunView>(home: &Home, run: K, include_output: bool) -> StatusUpdates {
    let (seq, mut daemon) = (run.seq(), Connection::new(home.clone()));
    let mut convert_update = move |update: Result<WatchUpdate<K>>| {
        let WatchUpdate::Snapshot(mut run, mut state) = update? else { return Ok(None) };
        if let Some(overriding_run) = run.fetch_overriding_work(&mut daemon)? {
            (state, _) = State::default().apply_input(Input::Snapshot(overriding_run.progress()));
            *run = overriding_run;
        }
        let has_output = include_output && run.progress().is_complete();
        let output = has_output.then(|| run.read_output(&mut daemon)).transpose()?;
        let line = StatusLine { snapshot: &*run, output: output.as_deref() };
        Ok(Some(StatusUpdate {
            id: run.id().to_string(),
            status: run.progress().status,
            state,
            summary: run.render_summary(),
            requests: run.render_requests(),
            json: serde_json::to_value(line).context("print JSON")?,
            output,
        }))
    };
    let updates = RunWatcher::new(Connection::new(home.clone()), run, seq);
    Box::new(updates.filter_map(move |update| convert_update(update).transpose()))
}

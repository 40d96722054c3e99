//! Inspecting and removing runs: `pending`, `inspect`, `ls`, `cancel` and `prune`.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use clap::Args;
use midwatch_api::text::{format_count, truncate_first_line};
use midwatch_api::workflow::{Cancel, List, WorkflowSnapshot};
use midwatch_api::{HumanDuration, Result, Seq, clock};
use midwatch_workflow::{RunLogReader, RunPaths, Timeline, Workflow, WorkflowPaths};

use super::{RunsDirectoryArg, report, run_registry};
use crate::commands::sessions::LimitArgs;
use crate::connection::Connection;
use crate::exit::Exit;
use crate::run_view::RunView;
use crate::run_view::workflow::{describe_activity, format_status};
use crate::ui::{self, Format, summary};

#[derive(Args)]
pub struct Ls {
    /// The workflow's directory [default: this one]
    #[arg(id = "folder", value_name = "DIR", conflicts_with = "skill")]
    directory: Option<PathBuf>,
    /// The same as the argument DIR
    #[arg(long, value_name = "DIR")]
    skill: Option<PathBuf>,
    #[command(flatten)]
    list_limit: LimitArgs,
    #[command(flatten)]
    runs: RunsDirectoryArg,
}

#[derive(Args)]
pub struct Prune {
    /// The workflow's directory
    #[arg(id = "folder", value_name = "DIR")]
    directory: PathBuf,
    /// How long ago a run must have ended, such as 30d
    #[arg(long, value_name = "DURATION")]
    older_than: HumanDuration,
    /// How many of the runs that ended last are kept in any case
    #[arg(long, value_name = "N", default_value_t = 0)]
    keep_last: usize,
    /// List the runs, and remove nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    runs: RunsDirectoryArg,
}

/// Builds the run's snapshot from its log.
pub fn load_snapshot(run_paths: &RunPaths) -> Result<WorkflowSnapshot> {
    load_run(run_paths).map(|(run, _)| run)
}

/// Checks for a driver both before and after reading the log, so that the command of a driver that
/// starts or exits in between is not reported as interrupted.
pub fn load_run(run_paths: &RunPaths) -> Result<(WorkflowSnapshot, RunLogReader)> {
    let (was_driven, log) = (run_paths.is_locked(), RunLogReader::open(run_paths)?);
    let state = log.state();
    let is_driven = (was_driven || run_paths.is_locked()) && state.ending.is_none();
    Ok((state.snapshot(run_paths, is_driven, state.stop_reason().filter(|_| !is_driven)), log))
}

pub fn print_pending(run_paths: &RunPaths, format: Format) -> Result<Exit> {
    let (run, log) = load_run(run_paths)?;
    report::print_attended_status(&log, run.fault, format)
}

pub fn print_timeline(run_paths: &RunPaths, format: Format) -> Result<Exit> {
    let mut print_text = WorkflowSnapshot::create_printer(false);
    for entry in Timeline::open(run_paths, Seq::default())? {
        match format {
            Format::Json => ui::print_json(&entry?)?,
            Format::Text => print_text(&entry?)?,
        }
    }
    // Loading the snapshot also verifies the log's hashes.
    let run = load_snapshot(run_paths)?;
    if format == Format::Text {
        ui::write_stdout(&format!("\n{} {}\n", run.id, run.render_summary()));
    }
    Ok(Exit::Done)
}

pub fn cancel_run(run_paths: &RunPaths, format: Format) -> Result<Exit> {
    let run = if RunLogReader::open(run_paths)?.state().is_unattended() {
        Connection::open()?.call(&Cancel { run: run_paths.id })?
    } else {
        midwatch_workflow::cancel_run(run_paths).and_then(|()| load_snapshot(run_paths))?
    };
    format
        .print_result(&run, |run| format!("{} {}", run.id, run.render_summary()))
        .map(|()| Exit::Done)
}

/// Returns the readable runs among the newest `limit`, oldest first.
fn load_snapshots(workflow_paths: &WorkflowPaths, limit: u32) -> Result<Vec<WorkflowSnapshot>> {
    let mut runs = workflow_paths.list_runs()?;
    runs.sort_by_key(|run_paths| Reverse(run_paths.id));
    ui::truncate_to_limit(&mut runs, limit);
    if runs.is_empty() {
        Workflow::load(&workflow_paths.source)?;
    }
    Ok(sort_oldest_first(runs.iter().filter_map(load_snapshot_or_warn)))
}

/// Returns the newest runs of this home, oldest first.
fn list_recent_runs(limit: u32) -> Result<Vec<WorkflowSnapshot>> {
    let mut daemon = Connection::open()?;
    let attended = run_registry::find_by_prefix(&daemon.home, "").take(limit as usize);
    let unattended = daemon.list(List::default(), limit)?;
    Ok(sort_oldest_first(
        attended.filter_map(|run_paths| load_snapshot_or_warn(&run_paths)).chain(unattended),
    ))
}

fn load_snapshot_or_warn(run_paths: &RunPaths) -> Option<WorkflowSnapshot> {
    load_snapshot(run_paths).inspect_err(|error| ui::print_warning(&error.message)).ok()
}

fn sort_oldest_first(runs: impl Iterator<Item = WorkflowSnapshot>) -> Vec<WorkflowSnapshot> {
    let mut runs: Vec<_> = runs.collect();
    runs.sort_by_key(|run| run.started_at);
    runs
}

impl Ls {
    pub fn run(self, format: Format) -> Result<Exit> {
        let explicit_directory = self.directory.or(self.skill);
        let workflow_paths =
            self.runs.resolve_paths(explicit_directory.as_deref().unwrap_or(Path::new(".")))?;
        let runs = match load_snapshots(&workflow_paths, self.list_limit.limit) {
            Err(_) if explicit_directory.is_none() => list_recent_runs(self.list_limit.limit)?,
            runs => runs?,
        };
        format.print_list(
            &runs,
            "there are no runs; start one with `midwatch workflow run`",
            |runs| {
                ui::render_table(
                    ["ID", "WORKFLOW", "STATUS", "STEPS", "AGE", "NOW"],
                    runs.iter().map(render_row),
                )
            },
        )?;
        Ok(Exit::Done)
    }
}

fn render_row(run: &WorkflowSnapshot) -> [String; 6] {
    let detail = run
        .completion
        .as_ref()
        .map_or_else(|| describe_activity(run), |ending| ending.reason.clone().unwrap_or_default());
    [
        run.id.to_string(),
        run.name.clone().unwrap_or_else(|| run.workflow.clone()),
        format_status(run),
        run.finished_step_count.to_string(),
        summary::format_age(run.started_at),
        truncate_first_line(&detail, 60),
    ]
}

impl Prune {
    pub fn run(self, format: Format) -> Result<Exit> {
        let workflow_paths = self.runs.resolve_paths(&self.directory)?;
        let runs = load_snapshots(&workflow_paths, u32::MAX)?;
        let mut ended: Vec<_> =
            runs.iter().filter_map(|run| Some((run.ended_at?, run.id))).collect();
        ended.sort();
        ended.truncate(ended.len().saturating_sub(self.keep_last));
        let is_old = |at| self.older_than.add_to(at) <= clock::now();
        let ids: Vec<_> =
            ended.into_iter().filter(|&(at, _)| is_old(at)).map(|(_, id)| id).collect();
        if !self.dry_run {
            workflow_paths.remove_runs(&ids)?;
            run_registry::unregister_runs(&ids);
        }
        format.print_result(&ids, |ids| {
            ids.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n")
        })?;
        let verb = if self.dry_run { "would remove" } else { "removed" };
        ui::print_note(&format!("{verb} {} of {}", ids.len(), format_count(runs.len(), "run")));
        Ok(Exit::Done)
    }
}

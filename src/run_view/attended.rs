//! A workflow run that was started without `--agent`. The daemon does not track it, so its state is
//! read from its log.

use std::fmt::Display;
use std::time::Duration;
use std::{iter, thread};

use jiff::SignedDuration;
use midwatch_api::status::{Progress, Status};
use midwatch_api::workflow::{WorkflowEvent, WorkflowSnapshot};
use midwatch_api::{Result, Seq, clock};
use midwatch_workflow::{RunPaths, Timeline};
use serde::Serialize;

use super::workflow::describe_cancellation;
use super::{RecordStream, RunView};
use crate::commands::workflow::{inspect, report};
use crate::connection::Connection;

/// How often a follower polls the log and its lock, because no process sends change notifications.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long after a sleep's due time it is assumed that no process is waiting for it.
const OVERDUE_THRESHOLD: SignedDuration = SignedDuration::from_secs(10);

#[derive(Clone, Serialize)]
#[serde(transparent)]
pub struct AttendedRun {
    run: WorkflowSnapshot,
    #[serde(skip)]
    run_paths: RunPaths,
    #[serde(skip)]
    requests: Vec<String>,
}

impl AttendedRun {
    pub fn load(run_paths: RunPaths) -> Result<Self> {
        let (mut run, log) = inspect::load_run(&run_paths)?;
        run.progress.pending_permission |= has_overdue_sleep(&run);
        let requests = report::describe_requests(&run, &log);
        Ok(Self { run, run_paths, requests })
    }
}

/// Whether a sleep is overdue, so that the run needs `workflow continue`.
fn has_overdue_sleep(run: &WorkflowSnapshot) -> bool {
    let is_overdue = |due| clock::now().duration_since(due) > OVERDUE_THRESHOLD;
    run.progress.status == Status::Waiting
        && run.open_steps.iter().filter_map(|step| step.due).any(is_overdue)
}

impl RunView for AttendedRun {
    type Record = WorkflowEvent;

    fn id(&self) -> impl Display {
        self.run.id
    }

    fn progress(&self) -> Progress {
        self.run.progress
    }

    fn seq(&self) -> Seq {
        self.run.seq
    }

    fn get_record_seq(entry: &WorkflowEvent) -> Seq {
        entry.seq
    }

    fn refresh(&self, _: &mut Connection) -> Result<Self> {
        Self::load(self.run_paths.clone())
    }

    /// With `follow`, the stream ends when the snapshot becomes stale without an event: a driver
    /// starts or exits, or a sleep becomes overdue.
    fn read_log(
        &self,
        _: &mut Connection,
        after: Seq,
        follow: bool,
    ) -> Result<RecordStream<WorkflowEvent>> {
        let (mut timeline, Self { run, run_paths, .. }) =
            (Timeline::open(&self.run_paths, after)?, self.clone());
        let is_current = move || {
            run_paths.is_locked() == (run.progress.status == Status::Running)
                && (run.progress.pending_permission || !has_overdue_sleep(&run))
        };
        Ok(Box::new(iter::from_fn(move || {
            loop {
                match timeline.next() {
                    None if follow && is_current() => thread::sleep(POLL_INTERVAL),
                    entry => return entry,
                }
            }
        })))
    }

    fn create_printer(follow: bool) -> impl FnMut(&WorkflowEvent) -> Result<()> {
        WorkflowSnapshot::create_printer(follow)
    }

    fn describe(&self) -> String {
        [vec![self.run.describe()], self.render_requests()].concat().join("\n")
    }

    fn render_summary(&self) -> String {
        self.run.render_summary()
    }

    fn render_requests(&self) -> Vec<String> {
        self.requests.clone()
    }

    fn read_output(&self, daemon: &mut Connection) -> Result<String> {
        self.run.read_output(daemon)
    }

    fn cancel(&self, daemon: &mut Connection) -> Result<(Self, String)> {
        midwatch_workflow::cancel_run(&self.run_paths)?;
        let after = self.refresh(daemon)?;
        let line = describe_cancellation(&self.run, &after.run);
        Ok((after, line))
    }
}

//! The run types. `await`, `status`, `logs` and `cancel` are generic over [`RunView`].

mod attended;
mod session;
mod task;
pub mod workflow;

use std::fmt::Display;

use midwatch_api::status::Progress;
use midwatch_api::{Code, Result, RunId, Seq};
use midwatch_workflow::RunPaths;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::attended::AttendedRun;
use crate::commands::workflow::run_registry;
use crate::connection::Connection;

/// Where a run's state is read from: the daemon, or the log of an attended run.
pub enum RunLocation {
    Daemon(RunId),
    Attended(RunPaths),
}

/// Resolves `target` to a run. The full id of an attended run is resolved without starting the
/// daemon.
pub fn find_run(daemon: &mut Connection, target: &str) -> Result<RunLocation> {
    let target = target.trim();
    let attended =
        target.starts_with("run_").then(|| run_registry::find_by_prefix(&daemon.home, target));
    let mut attended = attended.into_iter().flatten();
    let is_unknown = |error: midwatch_api::Error| error.code == Code::UnknownId;
    match (attended.next(), attended.next()) {
        (None, _) => daemon.resolve_run(target).map(RunLocation::Daemon),
        (Some(run_paths), None)
            if run_paths.id.to_string() == target
                || daemon.resolve_run(target).is_err_and(is_unknown) =>
        {
            Ok(RunLocation::Attended(run_paths))
        }
        _ => Err(Code::AmbiguousId
            .with_message(format!("`{target}` is the start of several runs' ids"))
            .hint("Give more of the id.")),
    }
}

/// Evaluates `$body` with `$snapshot` bound to the current snapshot of the run that `$target`
/// resolves to. The snapshot's type depends on the run type, and implements [`RunView`].
macro_rules! with_run {
    ($daemon:expr, $target:expr, |$snapshot:ident| $body:expr) => {
        match $crate::run_view::find_run(&mut $daemon, $target)? {
            $crate::run_view::RunLocation::Attended(run_paths) => {
                let $snapshot = $crate::run_view::AttendedRun::load(run_paths)?;
                $body
            }
            $crate::run_view::RunLocation::Daemon(midwatch_api::RunId::Task(task)) => {
                let $snapshot = $daemon.call(&midwatch_api::task::ops::GetTaskStatus { task })?;
                $body
            }
            $crate::run_view::RunLocation::Daemon(midwatch_api::RunId::Workflow(run)) => {
                let $snapshot = $daemon.call(&midwatch_api::workflow::GetStatus { run })?;
                $body
            }
            $crate::run_view::RunLocation::Daemon(midwatch_api::RunId::Session(session)) => {
                let $snapshot =
                    $daemon.call(&midwatch_api::ops::GetStatus { session, turn: None })?;
                $body
            }
        }
    };
}
pub(crate) use with_run;

pub type RecordStream<R> = Box<dyn Iterator<Item = Result<R>> + Send>;

/// The snapshot of one type of run. Returned text is styled and escaped, unless a method says
/// otherwise.
pub trait RunView: Serialize + Clone + Send + 'static {
    /// One event of the run's log.
    type Record: Serialize + DeserializeOwned + Send;

    fn id(&self) -> impl Display;

    fn progress(&self) -> Progress;

    /// The last event that this snapshot reflects.
    fn seq(&self) -> Seq;

    fn get_record_seq(record: &Self::Record) -> Seq;

    /// Whether a snapshot may differ after this event.
    fn is_lifecycle(_: &Self::Record) -> bool {
        true
    }

    /// Returns a current snapshot of the same work.
    fn refresh(&self, daemon: &mut Connection) -> Result<Self>;

    /// Like [`refresh`](Self::refresh), but returns the latest work if the run can have more, such
    /// as a session's later turn.
    fn fetch_latest(&self, daemon: &mut Connection) -> Result<Self> {
        self.refresh(daemon)
    }

    /// Returns the snapshot of other work whose outcome overrides this work's outcome in a wait, if
    /// there is any.
    fn fetch_overriding_work(&self, _: &mut Connection) -> Result<Option<Self>> {
        Ok(None)
    }

    fn read_log(
        &self,
        daemon: &mut Connection,
        after: Seq,
        follow: bool,
    ) -> Result<RecordStream<Self::Record>>;

    /// Returns a closure that prints events as text, as `logs` does.
    fn create_printer(follow: bool) -> impl FnMut(&Self::Record) -> Result<()>;

    /// Renders the output of `status`.
    fn describe(&self) -> String;

    /// Describes how the run ended or, until then, what it is doing or waiting for.
    fn render_summary(&self) -> String;

    /// Renders the pending requests, each with the command that answers it.
    fn render_requests(&self) -> Vec<String>;

    /// Returns what `await --print-output` prints after the run has ended. The text is not escaped.
    fn read_output(&self, daemon: &mut Connection) -> Result<String>;

    /// Cancels the work, and returns the resulting snapshot and a confirmation line.
    fn cancel(&self, daemon: &mut Connection) -> Result<(Self, String)>;
}

/// A snapshot as a line of a JSON stream, where each line has a `type`.
#[derive(Serialize)]
#[serde(tag = "type", rename = "status")]
pub struct StatusLine<'a, K> {
    #[serde(flatten)]
    pub snapshot: &'a K,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<&'a str>,
}

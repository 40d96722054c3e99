//! Handlers of the operations on workflow runs.

use std::sync::Arc;

use futures_util::Stream;
use futures_util::stream::try_unfold;
use midwatch_api::workflow::{
    self, Advance, Advanced, Cancel, GetStatus, List, ReadLog, ReadTimeline, Start, Started,
    WorkflowRunId, WorkflowSnapshot,
};
use midwatch_api::{Context, Result, RunId, Seq};
use midwatch_auth::Caller;
use midwatch_runtime::operation::{Handler, Route, StreamHandler};
use midwatch_runtime::resolve::RunMatches;
use midwatch_workflow::{Timeline, WorkflowPaths};

use crate::{WorkflowService, store};

pub(crate) const ROUTES: &[Route<WorkflowService>] = &[
    Route::unary::<Start>(),
    Route::unary::<List>(),
    Route::unary::<GetStatus>(),
    Route::unary::<ReadTimeline>(),
    Route::streaming::<ReadLog>(),
    Route::unary::<Advance>(),
    Route::unary::<Cancel>(),
];

/// A page of events ends once it has about this many bytes.
const PAGE_BYTES: usize = 256 * 1024;

impl WorkflowService {
    /// Returns the runs whose id starts with `target` or whose name is `target`.
    pub fn find_matches(&self, target: &str) -> Result<RunMatches> {
        self.runtime.store.read(|db| {
            let named = store::find_by_name(db, target)?.into_iter();
            Ok(RunMatches {
                ambiguous: Vec::new(),
                by_prefix: store::find_by_id_prefix(db, target)?
                    .into_iter()
                    .map(RunId::Workflow)
                    .collect(),
                by_name: named.map(|run| (run.started_at, RunId::Workflow(run.id))).collect(),
            })
        })
    }
}

impl Handler<Start> for WorkflowService {
    async fn handle(self: Arc<Self>, request: Start, _: Caller) -> Result<Started> {
        self.start_run(request, None).await
    }
}

impl Handler<List> for WorkflowService {
    async fn handle(self: Arc<Self>, request: List, _: Caller) -> Result<Vec<WorkflowSnapshot>> {
        self.runtime.store.read(|db| store::list_newest(db, request.page))
    }
}

impl Handler<GetStatus> for WorkflowService {
    async fn handle(self: Arc<Self>, request: GetStatus, _: Caller) -> Result<WorkflowSnapshot> {
        self.get_snapshot(request.run)
    }
}

impl Handler<Advance> for WorkflowService {
    async fn handle(self: Arc<Self>, request: Advance, _: Caller) -> Result<Advanced> {
        let Advance { run, response, options, environment } = request;
        let is_repeat = self.advance_run(run, response, options, environment).await?;
        Ok(Advanced { snapshot: self.get_snapshot(run)?, is_repeat })
    }
}

impl Handler<Cancel> for WorkflowService {
    async fn handle(self: Arc<Self>, request: Cancel, _: Caller) -> Result<WorkflowSnapshot> {
        self.cancel_run(request.run).await
    }
}

impl Handler<ReadTimeline> for WorkflowService {
    async fn handle(
        self: Arc<Self>,
        request: ReadTimeline,
        _: Caller,
    ) -> Result<Vec<workflow::WorkflowEvent>> {
        read_page(&mut open_timeline(&self, request.run, request.after)?, request.limit.into())
    }
}

impl StreamHandler<ReadLog> for WorkflowService {
    fn stream(
        self: Arc<Self>,
        request: ReadLog,
        _: Caller,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + Send + 'static> {
        let ReadLog { run, after, follow } = request;
        let start = (open_timeline(&self, run, after)?, after, self);
        Ok(try_unfold(start, move |(mut timeline, sent, service)| async move {
            // When following, send only events that the stored snapshot already reflects.
            let last = match follow {
                Some(revision) => service.wait_for_change(run, sent, revision).await?.seq,
                None => Seq(u64::MAX),
            };
            let events = read_page(&mut timeline, last.0.saturating_sub(sent.0))?;
            let mut lines = Vec::new();
            for event in &events {
                serde_json::to_writer(&mut lines, event).context("encode an event")?;
                lines.push(b'\n');
            }
            Ok(events.last().map(|last| (lines, (timeline, last.seq, service))))
        }))
    }
}

fn open_timeline(service: &WorkflowService, run: WorkflowRunId, after: Seq) -> Result<Timeline> {
    let WorkflowSnapshot { source, runs_directory: runs, .. } = service.get_snapshot(run)?;
    Timeline::open(&WorkflowPaths { source, runs }.run_paths(run), after)
}

fn read_page(timeline: &mut Timeline, limit: u64) -> Result<Vec<workflow::WorkflowEvent>> {
    let (mut events, mut size) = (Vec::new(), 0);
    while size < PAGE_BYTES
        && (events.len() as u64) < limit
        && let Some(event) = timeline.next().transpose()?
    {
        size += event.data.as_str().len();
        events.push(event);
    }
    Ok(events)
}

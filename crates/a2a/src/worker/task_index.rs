//! Reads A2A tasks from the session log.

use std::path::PathBuf;

use a2a::{
    A2AError, Message, Part, Role, StreamResponse, Task, TaskArtifactUpdateEvent,
    TaskStatusUpdateEvent,
};
use midwatch_api::event::{Event, Record};
use midwatch_api::{Context, Result, Seq, SessionId};
use midwatch_journal::Reader;
use tokio::sync::watch;

use super::view::{TurnChange, TurnView};
use crate::rpc::{RpcResult, build_artifact};

/// The id of the artifact that contains the agent's reply text.
const REPLY_ARTIFACT_ID: &str = "reply";

/// A read position in the log. It never passes the sequence number that the worker has published.
struct LogCursor {
    reader: Reader,
    last_read: Seq,
    seq_rx: watch::Receiver<Seq>,
}

impl LogCursor {
    fn next_record(&mut self) -> RpcResult<Option<Record>> {
        if self.last_read >= *self.seq_rx.borrow() {
            return Ok(None);
        }
        self.last_read = self.last_read.next();
        self.reader.next_record().map_err(to_read_error)
    }
}

/// The status of each turn, without its text.
pub(super) struct TaskIndex {
    session: SessionId,
    log_path: PathBuf,
    cursor: LogCursor,
    views: Vec<TurnView>,
    /// The index of the first turn in `views` that has not ended.
    first_open_index: usize,
}

impl TaskIndex {
    pub fn open(
        session: SessionId,
        log_path: PathBuf,
        seq_rx: watch::Receiver<Seq>,
    ) -> Result<Self> {
        let cursor = LogCursor {
            reader: Reader::open(&log_path).context("read the log")?,
            last_read: Seq::default(),
            seq_rx,
        };
        Ok(Self { session, log_path, cursor, views: Vec::new(), first_open_index: 0 })
    }

    pub fn views(&self) -> &[TurnView] {
        &self.views
    }

    /// Applies the records that were published since the last call.
    pub fn catch_up(&mut self) -> RpcResult<()> {
        while let Some(record) = self.cursor.next_record()? {
            for view in &mut self.views[self.first_open_index..] {
                view.apply(&record);
            }
            self.views.extend(TurnView::from_queued_record(self.session, &record));
            let open_views = &self.views[self.first_open_index..];
            self.first_open_index +=
                open_views.iter().take_while(|view| view.state().is_terminal()).count();
        }
        Ok(())
    }

    /// Returns a reader of the turn of `view`, positioned after its `TurnQueued` record.
    pub fn replay_turn(&self, view: &TurnView) -> RpcResult<TurnReplay> {
        let mut reader = Reader::open(&self.log_path).map_err(to_read_error)?;
        reader.skip_while(|record: &Record| record.seq < view.first_seq).map_err(to_read_error)?;
        let first = reader.next_record().map_err(to_read_error)?;
        let view =
            first.as_ref().and_then(|record| TurnView::from_queued_record(self.session, record));
        let (Some(view), Some(Record { seq, event: Event::TurnQueued { prompt, .. }, .. })) =
            (view, first)
        else {
            return Err(A2AError::internal("the turn is not in the log"));
        };
        let cursor = LogCursor { reader, last_read: seq, seq_rx: self.cursor.seq_rx.clone() };
        Ok(TurnReplay { view, prompt, reply: String::new(), cursor })
    }
}

/// Follows one turn through the log, and accumulates its text.
pub(super) struct TurnReplay {
    pub view: TurnView,
    prompt: String,
    reply: String,
    cursor: LogCursor,
}

impl TurnReplay {
    /// Reads the published records, up to the end of the turn.
    pub async fn catch_up(mut self) -> RpcResult<Self> {
        let published_seq = *self.cursor.seq_rx.borrow();
        while self.cursor.last_read < published_seq && !self.view.state().is_terminal() {
            self.next_updates().await?;
        }
        Ok(self)
    }

    /// Waits for the next record, and returns the resulting updates of this turn.
    pub async fn next_updates(&mut self) -> RpcResult<Vec<StreamResponse>> {
        let last_read = self.cursor.last_read;
        // `wait_for` also yields to the runtime periodically, so a long replay does not block the
        // agent.
        let wait_result =
            self.cursor.seq_rx.wait_for(|published| *published > last_read).await.map(drop);
        wait_result.map_err(|_| A2AError::internal("the worker has stopped"))?;
        let record =
            self.cursor.next_record()?.ok_or_else(|| A2AError::internal("the log ends early"))?;
        Ok(match self.view.apply(&record) {
            None => Vec::new(),
            Some(TurnChange::Text(text)) => {
                let update = self.build_artifact_update(text, false);
                self.reply.push_str(text);
                vec![update]
            }
            Some(TurnChange::Status) => {
                let is_last = self.view.state().is_terminal() && !self.reply.is_empty();
                let status = StreamResponse::StatusUpdate(TaskStatusUpdateEvent {
                    task_id: self.view.task_id(),
                    context_id: self.view.session.to_string(),
                    status: self.view.to_task_status(),
                    metadata: None,
                });
                is_last
                    .then(|| self.build_artifact_update("", true))
                    .into_iter()
                    .chain([status])
                    .collect()
            }
        })
    }

    fn build_artifact_update(&self, text: &str, is_last: bool) -> StreamResponse {
        StreamResponse::ArtifactUpdate(TaskArtifactUpdateEvent {
            task_id: self.view.task_id(),
            context_id: self.view.session.to_string(),
            artifact: build_artifact(REPLY_ARTIFACT_ID, Part::text(text)),
            append: Some(!self.reply.is_empty()),
            last_chunk: Some(is_last),
            metadata: None,
        })
    }

    pub fn to_task(&self, history_length: Option<i32>) -> Task {
        let prompt = || Message {
            message_id: self.view.key.to_string(),
            ..self.view.build_message(Role::User, vec![Part::text(&self.prompt)])
        };
        Task {
            id: self.view.task_id(),
            context_id: self.view.session.to_string(),
            status: self.view.to_task_status(),
            artifacts: (!self.reply.is_empty())
                .then(|| vec![build_artifact(REPLY_ARTIFACT_ID, Part::text(&self.reply))]),
            history: (history_length != Some(0)).then(|| vec![prompt()]),
            metadata: None,
        }
    }
}

#[expect(clippy::needless_pass_by_value, reason = "passed to `map_err`")]
fn to_read_error(cause: std::io::Error) -> A2AError {
    A2AError::internal(format!("cannot read the log: {cause}"))
}

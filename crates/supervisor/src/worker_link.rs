//! The daemon's end of the link to a worker.

use std::sync::Arc;

use futures_util::StreamExt;
use midwatch_api::SessionId;
use midwatch_api::tool::CallTool;
use midwatch_backends::Connection;
use midwatch_process::crash_point;
use midwatch_session::link::{DaemonMessage, MAX_LINE_BYTES, WorkerReport, encode_message};
use tokio::io::{AsyncWriteExt, ReadHalf};
use tokio::sync::mpsc;
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::SessionService;

/// A connection to a worker. Dropping it closes the connection once the pending tool calls have
/// their results.
pub(crate) struct WorkerLink {
    lines: FramedRead<ReadHalf<Box<dyn Connection>>, LinesCodec>,
    output: mpsc::Sender<Vec<u8>>,
    /// The session with whose permissions the tool calls are executed.
    session: SessionId,
    service: Arc<SessionService>,
    /// Whether the worker has sent any report on this link.
    pub has_reported: bool,
}

impl WorkerLink {
    pub async fn open(
        connection: Box<dyn Connection>,
        service: Arc<SessionService>,
        id: SessionId,
    ) -> Self {
        let (input, mut writer) = tokio::io::split(connection);
        let (output, mut queued) = mpsc::channel::<Vec<u8>>(16);
        tokio::spawn(async move {
            while let Some(lines) = queued.recv().await
                && writer.write_all(&lines).await.is_ok()
            {}
        });
        let lines = FramedRead::new(input, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
        let token = service.runtime.key.derive_token(id);
        let mut link = Self { lines, output, session: id, service, has_reported: false };
        link.send(&[DaemonMessage::Token(token)]).await;
        link
    }

    /// Queues `messages`. After a write error, [`recv`](Self::recv) returns `None`.
    pub async fn send(&mut self, messages: &[DaemonMessage]) {
        let _ = self.output.send(messages.iter().flat_map(encode_message).collect()).await;
    }

    /// Returns the next report, or `None` once the link is lost. Cancel safe.
    pub async fn recv(&mut self) -> Option<WorkerReport> {
        let mut report: WorkerReport =
            serde_json::from_str(&self.lines.next().await?.ok()?).ok()?;
        self.has_reported = true;
        if let Some(call) = report.call.take() {
            self.spawn_tool_call(call);
        }
        Some(report)
    }

    fn spawn_tool_call(&self, call: CallTool) {
        let (service, session, output) = (self.service.clone(), self.session, self.output.clone());
        tokio::spawn(async move {
            let outcome =
                DaemonMessage::ToolResult(call.key, service.tools.call_tool(session, call).await);
            crash_point("tool.applied");
            // If the link is lost, the worker repeats the call over the next link.
            let _ = output.send(encode_message(&outcome)).await;
        });
    }
}

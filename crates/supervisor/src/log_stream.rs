//! Handlers that read and stream a session's log. Each client has its own file reader, so a slow
//! client needs no buffer, misses no event and does not block the agent.

use std::io;
use std::sync::Arc;

use futures_util::stream::try_unfold;
use futures_util::{Stream, StreamExt};
use midwatch_api::event::{Record, RecordHeader};
use midwatch_api::ops::{ReadLog, clamp_page_size};
use midwatch_api::overview::{ReadEvents, WatchSession};
use midwatch_api::{Context, Result, Seq};
use midwatch_auth::Caller;
use midwatch_journal::Reader;
use midwatch_runtime::operation::{Handler, StreamHandler};

use crate::SessionService;
use crate::registry::SupervisorHandle;
use crate::viewers::ViewerGuard;

/// Lines are sent in chunks of about this many bytes.
const CHUNK_BYTES: usize = 64 * 1024;

struct LogStream {
    reader: Reader,
    last_sent: Seq,
    /// Set to follow the log. The stream then sends only events that are already indexed.
    supervisor: Option<SupervisorHandle>,
}

impl StreamHandler<ReadLog> for SessionService {
    fn stream(
        self: Arc<Self>,
        request: ReadLog,
        caller: Caller,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + Send + 'static> {
        let ReadLog { session, after, follow } = request;
        self.require_visible(session, caller)?;
        let mut reader =
            Reader::open(&self.runtime.home.session_log_path(session)).context("read the log")?;
        reader.skip_while(|line: &RecordHeader| line.seq <= after).context("read the log")?;
        let session = follow.then(|| self.get_or_spawn_supervisor(session)).transpose()?;
        Ok(try_unfold(
            LogStream { reader, last_sent: after, supervisor: session },
            async |mut log_stream| {
                let chunk = log_stream.read_next_chunk().await?;
                Ok((!chunk.is_empty()).then_some((chunk, log_stream)))
            },
        ))
    }
}

impl StreamHandler<WatchSession> for SessionService {
    fn stream(
        self: Arc<Self>,
        request: WatchSession,
        caller: Caller,
    ) -> Result<impl Stream<Item = Result<Vec<u8>>> + Send + 'static> {
        let WatchSession { session, after } = request;
        let viewer_guard = ViewerGuard::acquire(self.clone(), session);
        let lines = self.stream(ReadLog { session, after, follow: true }, caller)?;
        Ok(lines.inspect(move |_| _ = &viewer_guard))
    }
}

impl Handler<ReadEvents> for SessionService {
    async fn handle(self: Arc<Self>, request: ReadEvents, caller: Caller) -> Result<Vec<Record>> {
        let path =
            self.runtime.home.session_log_path(self.require_visible(request.session, caller)?);
        let read = || {
            let mut reader = Reader::open(&path)?;
            let before = request.before.unwrap_or(Seq(u64::MAX));
            let last = reader.skip_while(|line: &RecordHeader| line.seq < before)?;
            let last = last.map_or(0, |line| line.seq.0);
            let after = last.saturating_sub(clamp_page_size(request.limit).into());
            let mut reader = Reader::open(&path)?;
            reader.skip_while(|line: &RecordHeader| line.seq.0 <= after)?;
            (after..last).map_while(|_| reader.next_record().transpose()).collect::<io::Result<_>>()
        };
        read().context("read the log")
    }
}

impl LogStream {
    async fn read_next_chunk(&mut self) -> Result<Vec<u8>> {
        let sent = self.last_sent;
        let last = match &mut self.supervisor {
            Some(session) => session.wait_until(|state| state.seq > sent).await?.seq,
            None => Seq(u64::MAX),
        };
        let mut chunk = Vec::new();
        while self.last_sent < last
            && chunk.len() < CHUNK_BYTES
            && let Some(line) = self.reader.next_line().context("read the log")?
        {
            chunk.extend_from_slice(line);
            self.last_sent = self.last_sent.next();
        }
        Ok(chunk)
    }
}

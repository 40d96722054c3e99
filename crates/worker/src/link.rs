//! The worker's side of the connection to the daemon.

use futures_util::StreamExt;
use midwatch_api::{Context, Result, Seq};
use midwatch_auth::Caller;
use midwatch_config::Home;
use midwatch_session::Command;
use midwatch_session::link::{
    DaemonMessage, LiveSettings, MAX_LINE_BYTES, WorkerConfig, WorkerReport, encode_message,
};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::calls::ToolCallQueue;

/// A request from an authenticated daemon or A2A client.
pub(crate) enum ControlMessage {
    Settings(LiveSettings),
    Command(Command, oneshot::Sender<Result<()>>),
}

/// Serves each daemon connection in a separate task, so that a slow daemon never blocks the agent.
pub(crate) fn listen(
    home: &Home,
    config: &WorkerConfig,
    seq_rx: watch::Receiver<Seq>,
    calls: ToolCallQueue,
    message_tx: mpsc::Sender<ControlMessage>,
) -> Result<()> {
    let path = home.worker_socket(config.session);
    // This process holds the log's lock, so an existing socket belongs to a dead worker.
    let _ = std::fs::remove_file(&path);
    let listener =
        UnixListener::bind(&path).context(format_args!("listen on {}", path.display()))?;

    let connection =
        DaemonConnection { token_digest: config.token_digest.clone(), message_tx, seq_rx, calls };
    let home = home.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let pid = stream.peer_cred().ok().and_then(|peer| peer.pid());
            // An agent can read the daemon's key, so a valid token is not sufficient.
            if Caller::identify(&home, pid) == Caller::Operator {
                tokio::spawn(connection.clone().serve(stream));
            }
        }
    });
    Ok(())
}

#[derive(Clone)]
struct DaemonConnection {
    token_digest: String,
    message_tx: mpsc::Sender<ControlMessage>,
    seq_rx: watch::Receiver<Seq>,
    calls: ToolCallQueue,
}

impl DaemonConnection {
    /// Serves one connection. Returns, which closes `stream`, on the first invalid message or I/O
    /// error.
    async fn serve(mut self, mut stream: UnixStream) -> Option<()> {
        let (input, mut output) = stream.split();
        let lines = FramedRead::new(input, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
        let mut requests =
            lines.map(|line| serde_json::from_str::<DaemonMessage>(&line.ok()?).ok());
        match requests.next().await?? {
            DaemonMessage::Token(token) if token.has_digest(&self.token_digest) => {
                self.seq_rx.mark_changed();
            }
            _ => return None,
        }
        let (mut last_sent, _connection_guard) = (0, self.calls.register_connection());
        loop {
            let (reply, call) = tokio::select! {
                changed = self.seq_rx.changed() => changed.ok().map(|()| (None, None))?,
                request = requests.next() => match request?? {
                    DaemonMessage::ToolResult(key, outcome) => {
                        self.calls.complete_call(key, outcome);
                        continue;
                    }
                    request => (self.forward_request(request).await?, None),
                },
                call = self.calls.next_unsent(&mut last_sent) => (None, call),
            };
            let report = WorkerReport { seq: *self.seq_rx.borrow_and_update(), reply, call };
            output.write_all(&encode_message(&report)).await.ok()?;
        }
    }

    async fn forward_request(&self, request: DaemonMessage) -> Option<Option<Result<()>>> {
        match request {
            DaemonMessage::Token(_) | DaemonMessage::ToolResult(..) => None,
            DaemonMessage::Settings(settings) => {
                self.message_tx.send(ControlMessage::Settings(settings)).await.ok().map(|()| None)
            }
            DaemonMessage::Command(command) => {
                let (reply, reply_rx) = oneshot::channel();
                self.message_tx.send(ControlMessage::Command(command, reply)).await.ok()?;
                reply_rx.await.ok().map(Some)
            }
        }
    }
}

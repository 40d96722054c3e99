//! The worker's A2A endpoint.

use std::net::{Ipv4Addr, SocketAddr};

use axum::serve::ListenerExt;
use midwatch_a2a::{AuthGuard, worker};
use midwatch_api::{Code, Context, Result};
use midwatch_config::Home;
use midwatch_session::Command;
use midwatch_session::link::A2aEndpointConfig;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use crate::link::ControlMessage;
use crate::recorder::Recorder;

/// Serves A2A on an ephemeral loopback port, and returns its address.
pub(crate) async fn listen(
    home: &Home,
    A2aEndpointConfig { token_digest, public_url }: A2aEndpointConfig,
    recorder: &Recorder,
    message_tx: mpsc::Sender<ControlMessage>,
) -> Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("open a port")?;
    let address = listener.local_addr().context("open a port")?;
    let url = public_url.unwrap_or_else(|| format!("http://{address}"));
    let (spec, guard) =
        (&recorder.state().spec, AuthGuard { token_digests: vec![token_digest], url });
    let log = home.session_log_path(spec.id);
    let routes =
        worker::build_routes(spec, log, recorder.subscribe(), CommandSender(message_tx), guard)?;
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(address)
}

struct CommandSender(mpsc::Sender<ControlMessage>);

impl worker::CommandExecutor for CommandSender {
    async fn execute_command(&self, command: Command) -> Result<()> {
        let (reply_tx, reply_rx) = oneshot::channel();
        // If the worker is exiting, `reply_tx` is dropped whether or not the send succeeds.
        let _ = self.0.send(ControlMessage::Command(command, reply_tx)).await;
        reply_rx.await.map_err(|_| Code::SessionStopped.with_message("the worker is stopping"))?
    }
}

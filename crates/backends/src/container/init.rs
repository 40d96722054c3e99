//! The init process of a worker's container: `midwatch __porter TOKEN_DIGEST`.
//!
//! It listens on one port. A connection whose first byte is `{` is the daemon's, and carries the
//! init protocol. Any other is an A2A client's, and is proxied to the worker.

mod workspace;

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use midwatch_api::{Code, Context, Result};
use midwatch_engines::PORT;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use self::workspace::ContainerWorkspace;
use super::protocol::{Channel, InitRequest};

/// The first argument that makes the binary run as a container's init process.
pub const ROLE: &str = "__porter";

/// How long a client has to send its first byte, and then to authenticate.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

struct ContainerInit {
    /// The digest of the daemon's token.
    token_digest: String,
    workspace: OnceLock<ContainerWorkspace>,
}

/// Serves until the container is stopped. `arguments` are those after [`ROLE`].
pub fn main(mut arguments: impl Iterator<Item = OsString>) -> Result<()> {
    let token_digest = arguments.next().unwrap_or_default().to_string_lossy().into_owned();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.context("start a runtime")?.block_on(async {
        // PID 1 ignores SIGTERM unless it installs a handler.
        let mut terminate = signal(SignalKind::terminate()).context("watch for signals")?;
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).await;
        let listener = listener.context(format_args!("listen on port {PORT}"))?;
        let init = Arc::new(ContainerInit { token_digest, workspace: OnceLock::new() });
        loop {
            tokio::select! {
                _ = terminate.recv() => return Ok(()),
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(tokio::spawn(init.clone().serve(stream))),
                    // The most likely cause is file descriptor exhaustion.
                    Err(_) => sleep(Duration::from_secs(1)).await,
                },
            }
        }
    })
}

impl ContainerInit {
    /// Serves one connection. Returns, which closes `stream`, on the first invalid message or I/O
    /// error.
    async fn serve(self: Arc<Self>, mut stream: TcpStream) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let mut first_byte = [0];
        timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut first_byte)).await.ok()?.ok()?;
        if first_byte != *b"{" {
            let mut endpoint = TcpStream::connect(self.workspace.get()?.a2a_address?).await.ok()?;
            endpoint.set_nodelay(true).ok()?;
            return copy_bidirectional(&mut stream, &mut endpoint).await.ok().map(drop);
        }
        let mut channel = Channel::new(Box::new(stream));
        match timeout(HANDSHAKE_TIMEOUT, channel.receive()).await.ok()?.ok()? {
            InitRequest::Authenticate(token) if token.has_digest(&self.token_digest) => {
                channel.reply(Ok(())).await.ok()?;
            }
            _ => return None,
        }
        loop {
            match channel.receive().await {
                Ok(InitRequest::Connect) => return self.proxy_to_worker(channel).await,
                Ok(request) => self.handle_request(request, &mut channel).await.ok()?,
                Err(error) => return channel.reply::<()>(Err(error)).await.ok(),
            }
        }
    }

    async fn proxy_to_worker(&self, mut channel: Channel) -> Option<()> {
        let worker = match self.workspace.get() {
            Some(workspace) => workspace.connect().await,
            None => Ok(None),
        };
        channel.reply(worker.as_ref().map(Option::is_some).map_err(Clone::clone)).await.ok()?;
        let (mut daemon, mut worker) = (channel.into_connection(), worker.ok()??);
        copy_bidirectional(&mut daemon, &mut worker).await.ok().map(drop)
    }

    /// Executes `request`, and sends the response. Fails only if `channel` fails.
    async fn handle_request(&self, request: InitRequest, channel: &mut Channel) -> Result<()> {
        let invalid_state_error =
            || Code::EngineRefused.with_message("the container has no worker, or has one already");
        match (request, self.workspace.get()) {
            (InitRequest::Start(start_request), None) => {
                let files = channel.receive_files(start_request.count_attachments()).await?;
                let workspace = ContainerWorkspace::prepare(*start_request, files).await;
                let outcome = workspace.and_then(|prepared| {
                    self.workspace.set(prepared).map_err(|_| invalid_state_error())
                });
                channel.reply(outcome).await
            }
            (InitRequest::ReadLog(after), workspace) => {
                channel
                    .reply_with_file(
                        workspace::read_log_lines(workspace, after).map(|file| ((), file)),
                    )
                    .await
            }
            (InitRequest::Pack(shared), Some(_)) => {
                channel.reply_with_file(workspace::pack_changes(&shared).await).await
            }
            (InitRequest::PackTree(tree, shared), Some(_)) => {
                let pack = workspace::get_checkout().pack_tree(&tree, &shared).await;
                channel.reply_with_file(pack.map(|pack| ((), pack))).await
            }
            (InitRequest::Unpack(shared, snapshot), Some(_)) => {
                let pack = channel.receive_file().await?;
                channel.reply(workspace::apply_changes(pack, &shared, &snapshot).await).await
            }
            _ => channel.reply::<()>(Err(invalid_state_error())).await,
        }
    }
}

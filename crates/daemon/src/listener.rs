//! The TCP listener. It is opened on request, and reopened after a daemon restart.

#[cfg(feature = "tls")]
mod tls;

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use axum::Router;
use axum::http::Uri;
use axum::serve::ListenerExt;
use midwatch_a2a::{AuthGuard, controller};
use midwatch_api::listener::{Listen, Listening, Port, TOKEN_VARIABLE};
use midwatch_api::{Code, Context, IdempotencyKey, InputContext, Result};
use midwatch_auth::{Caller, Token};
use midwatch_config::write_private;
use midwatch_dashboard::LoginHandler;
use midwatch_runtime::operation::{Handler, Route};
use midwatch_supervisor::WorkerController;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::daemon::Daemon;
use crate::http;

pub(crate) const ROUTES: &[Route<Daemon>] = &[Route::unary::<Listen>()];

#[derive(Default)]
pub(crate) struct Listener(Mutex<Option<ActiveListener>>);

struct ActiveListener {
    settings: ListenerSettings,
    socket: TcpListener,
    /// Dropping this sender shuts down the server and its connections.
    _shutdown_sender: oneshot::Sender<()>,
}

/// What the next daemon needs to open the same port for the same tokens. It contains no secret.
#[derive(Clone, Serialize, Deserialize)]
struct ListenerSettings {
    port: Port,
    /// The generated token is derived from this salt and the daemon's key.
    salt: IdempotencyKey,
    /// The digest of the token that the user supplied, if any.
    #[serde(rename = "chosen_digest")]
    user_token_digest: Option<String>,
}

impl Listener {
    pub fn get_url(&self) -> Option<String> {
        self.0.lock().as_ref().map(|active| format_url(&active.settings.port))
    }
}

impl Handler<Listen> for Daemon {
    async fn handle(self: Arc<Self>, request: Listen, _: Caller) -> Result<Listening> {
        self.listen(request)
    }
}

impl Daemon {
    /// Opens `port`, or returns the current listener if `port` is `None`. If this fails, the
    /// current listener stays open.
    pub fn listen(self: &Arc<Self>, Listen { port, token }: Listen) -> Result<Listening> {
        let current = self.listener.0.lock().as_ref().map(|active| active.settings.clone());
        let settings = match (port, current) {
            (None, Some(current)) => current,
            (port, current) => self.open_port(ListenerSettings {
                port: port.map_or_else(|| Ok(ephemeral_loopback_port()), validate_port)?,
                salt: current.map_or_else(IdempotencyKey::random, |current| current.salt),
                user_token_digest: token.map(hash_user_token).transpose()?,
            })?,
        };
        Ok(Listening {
            url: format_url(&settings.port),
            token: self.runtime.key.derive_token(settings.salt).expose_secret(),
        })
    }

    /// Opens the port that the previous daemon listened on, if any.
    pub fn restore_listener(self: &Arc<Self>) -> Result<()> {
        let Ok(json) = fs::read(self.runtime.home.listener_path()) else { return Ok(()) };
        self.open_port(serde_json::from_slice(&json).context("read the port's settings")?).map(drop)
    }

    fn open_port(self: &Arc<Self>, mut settings: ListenerSettings) -> Result<ListenerSettings> {
        let mut current = self.listener.0.lock();
        let action = format!("listen on {}", settings.port.address);
        let socket = match &*current {
            Some(active) if active.settings.port.address == settings.port.address => {
                active.socket.try_clone()
            }
            _ => TcpListener::bind(settings.port.address),
        };
        let socket = socket.input_context(&action)?;
        settings.port.address = socket.local_addr().context(&action)?;
        let listener = socket.set_nonblocking(true).and_then(|()| socket.try_clone());
        let listener = listener.and_then(tokio::net::TcpListener::from_std).context(&action)?;
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));

        let router = self.build_router(&settings);
        let shutdown_sender = match &settings.port.tls {
            None => spawn_server(listener, router),
            #[cfg(feature = "tls")]
            Some(files) => spawn_server(tls::TlsListener::new(listener, files)?, router),
            #[cfg_attr(feature = "tls", expect(unreachable_patterns, reason = "kept type-checked"))]
            Some(_) => return Err(Code::Usage.with_message("this midwatch was built without TLS")),
        };
        write_private(
            &self.runtime.home.listener_path(),
            &serde_json::to_vec(&settings).context(&action)?,
        )?;
        tracing::info!("listens on {}", format_url(&settings.port));
        *current = Some(ActiveListener {
            settings: settings.clone(),
            socket,
            _shutdown_sender: shutdown_sender,
        });
        Ok(settings)
    }

    fn build_router(self: &Arc<Self>, settings: &ListenerSettings) -> Router {
        let generated = self.runtime.key.derive_token(settings.salt).compute_digest();
        let digests: Vec<_> =
            [generated].into_iter().chain(settings.user_token_digest.clone()).collect();
        let dashboard = LoginHandler {
            login_tokens: self.login_tokens.clone(),
            token_digests: digests.clone(),
            api_token: self.runtime.key.derive_token(settings.salt).expose_secret(),
            cookie_value: self
                .runtime
                .key
                .derive_token(format_args!("pages {}", settings.salt))
                .expose_secret(),
            port: settings.port.address.port(),
        };
        let guard = AuthGuard { token_digests: digests, url: format_url(&settings.port) };
        let public_routes = dashboard.into_router().merge(controller::build_card_route(&guard.url));
        let a2a = controller::build_rpc_route(WorkerController(self.sessions.clone()));
        guard.wrap_routes(public_routes, http::build_operator_router(self.clone()).merge(a2a))
    }
}

fn spawn_server(
    listener: impl axum::serve::Listener<Addr = SocketAddr>,
    router: Router,
) -> oneshot::Sender<()> {
    let (shutdown_sender, shutdown_receiver) = oneshot::channel();
    let server = axum::serve(listener, router)
        .with_graceful_shutdown(async { drop(shutdown_receiver.await) });
    tokio::spawn(server.into_future());
    shutdown_sender
}

fn ephemeral_loopback_port() -> Port {
    let address = (Ipv4Addr::LOCALHOST, 0).into();
    Port { address, public_url: None, tls: None, behind_proxy: false }
}

fn format_url(port: &Port) -> String {
    match (&port.public_url, &port.tls) {
        (Some(url), _) => url.trim_end_matches('/').to_owned(),
        (None, Some(_)) => format!("https://{}", port.address),
        (None, None) => format!("http://{}", port.address),
    }
}

fn validate_port(port: Port) -> Result<Port> {
    let Port { address, public_url, tls, behind_proxy } = &port;
    let is_url = |url: &str| {
        url.parse::<Uri>().is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
    };
    if !address.ip().is_loopback() && tls.is_none() && !behind_proxy {
        let message =
            format!("{address} is beyond loopback, so the token would travel in the clear");
        let hint = "Give --tls-cert and --tls-key, or --behind-proxy if a proxy provides TLS.";
        return Err(Code::Usage.with_message(message).hint(hint));
    }
    match public_url {
        Some(url) if !is_url(url) => {
            Err(Code::Usage.with_message(format!("`{url}` is not an http or https URL")))
        }
        None if address.ip().is_unspecified() => Err(Code::Usage
            .with_message(format!("{address} is no address that a caller could be told"))
            .hint("Give --public-url.")),
        _ => Ok(port),
    }
}

fn hash_user_token(token: String) -> Result<String> {
    if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        let message = format!("{TOKEN_VARIABLE} must be printable ASCII, without spaces");
        return Err(Code::Usage.with_message(message));
    }
    Ok(Token::from(token).compute_digest())
}

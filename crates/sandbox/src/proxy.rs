//! The egress proxy: the only path out of a private network.
//!
//! It runs on threads of the process that owns the sandbox, and accepts connections on sockets that
//! were created inside the sandbox's network namespace.

mod request;
mod upstream;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use self::request::{ProxyRequest, RequestKind};
pub use self::upstream::UpstreamProxies;
use crate::{Denial, Endpoint, HostPattern, NetworkPolicy};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a client may take to send the head of its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The delay after a failed `accept`, as when no file descriptor is free.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const RELAY_BUFFER_BYTES: usize = 256 * 1024;
/// The maximum number of open connections on one listener. Further ones are closed at once.
const MAX_CONNECTIONS: usize = 256;
const MAX_BLOCKED_ENDPOINTS: usize = 100;

/// An HTTP status line without its version, and the text that explains it.
type Refusal = (&'static str, String);

/// The state that the connections of one sandbox share.
#[derive(Debug)]
pub(crate) struct Proxy {
    policy: NetworkPolicy,
    /// The endpoints that were refused since the last call of `take_blocked_endpoints`.
    blocked: Mutex<Vec<Endpoint>>,
}

impl Proxy {
    pub fn new(policy: NetworkPolicy) -> Self {
        Self { policy, blocked: Mutex::default() }
    }

    pub fn take_blocked_endpoints(&self) -> Vec<Endpoint> {
        std::mem::take(&mut self.blocked.lock())
    }

    /// Serves one client of the HTTP proxy.
    pub fn serve_client(&self, mut client: &TcpStream) -> io::Result<()> {
        client.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        let mut input = BufReader::with_capacity(RELAY_BUFFER_BYTES, client);
        let request = ProxyRequest::read(&mut input)?;
        client.set_read_timeout(None)?;
        let malformed = || ("400 Bad Request", "expected CONNECT or an http:// URL".to_owned());
        match request.ok_or_else(malformed).and_then(|request| self.open_route(&request)) {
            Ok(Route { server, client_greeting, server_greeting, body_limit }) => {
                client.write_all(client_greeting)?;
                (&server).write_all(&server_greeting)?;
                relay_streams(input, client, &server, body_limit)
            }
            Err((status, reason)) => {
                let body = format!("midwatch: {reason}\n");
                let head = format!("Connection: close\r\nContent-Length: {}", body.len());
                client.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes())
            }
        }
    }

    fn open_route(&self, request: &ProxyRequest) -> Result<Route, Refusal> {
        let endpoint = &request.endpoint;
        let allows_local_addresses = self.authorize_endpoint(endpoint)?;
        let to_refusal =
            |cause| ("502 Bad Gateway", format!("cannot connect to {endpoint}: {cause}"));
        let is_tunnel = matches!(request.kind, RequestKind::Tunnel);
        let upstream =
            self.policy.upstream.select_proxy(endpoint, is_tunnel).map_err(to_refusal)?;
        let body_limit = match (&request.kind, &upstream) {
            // The upstream proxy would take bytes after the body as a request for any other host.
            (RequestKind::Forward { body_length, .. }, Some(_)) => {
                Some(body_length.ok_or_else(|| {
                    ("411 Length Required", "a request for another proxy needs a length".to_owned())
                })?)
            }
            _ => None,
        };
        let mut server = match &upstream {
            Some(upstream) => connect_endpoint(&upstream.endpoint, true),
            None => connect_endpoint(endpoint, allows_local_addresses),
        }
        .map_err(to_refusal)?;
        let head = request.encode_head(upstream.as_ref());
        if !is_tunnel {
            return Ok(Route { server, client_greeting: b"", server_greeting: head, body_limit });
        }
        if upstream.is_some() {
            upstream::open_tunnel(&mut server, &head).map_err(to_refusal)?;
        }
        let client_greeting = b"HTTP/1.1 200 Connection established\r\n\r\n";
        Ok(Route { server, client_greeting, server_greeting: Vec::new(), body_limit })
    }

    /// Fails unless `endpoint` is allowed. Returns whether it may resolve to a local address, which
    /// a name under a wildcard may not, because anyone might control it.
    fn authorize_endpoint(&self, endpoint: &Endpoint) -> Result<bool, Refusal> {
        let is_match = |pattern: &&HostPattern| pattern.matches_endpoint(endpoint);
        let allowed = self.policy.allowed.iter().filter(is_match);
        if let Some(is_named) = allowed.map(|pattern| !pattern.is_wildcard()).max() {
            return Ok(is_named);
        }
        let mut blocked = self.blocked.lock();
        if !self.policy.unreported.iter().any(|pattern| is_match(&pattern))
            && !blocked.contains(endpoint)
            && blocked.len() < MAX_BLOCKED_ENDPOINTS
        {
            blocked.push(endpoint.clone());
        }
        let setting = Denial::Connect(endpoint.clone()).format_setting();
        Err(("403 Forbidden", format!("{endpoint} is blocked; {setting} would allow it")))
    }
}

/// An open connection for a request, and what to send before the streams are relayed.
struct Route {
    server: TcpStream,
    client_greeting: &'static [u8],
    server_greeting: Vec<u8>,
    /// How many bytes the client may send, if that is limited.
    body_limit: Option<u64>,
}

/// Connects `client` to `endpoint` outside the sandbox.
pub(crate) fn forward_connection(client: &TcpStream, endpoint: &Endpoint) -> io::Result<()> {
    let input = BufReader::with_capacity(RELAY_BUFFER_BYTES, client);
    relay_streams(input, client, &connect_endpoint(endpoint, true)?, None)
}

/// Calls `serve` on a new thread for each connection, until `listener` is shut down.
pub(crate) fn spawn_server(
    listener: TcpListener,
    serve: impl Fn(&TcpStream) -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<()> {
    let serve = Arc::new(serve);
    let accept_all = move || {
        for accepted in listener.incoming() {
            match accepted {
                // Each connection's thread holds one reference.
                Ok(client) if Arc::strong_count(&serve) <= MAX_CONNECTIONS => {
                    let serve = serve.clone();
                    // After any error the client sees its connection close.
                    let _ = thread::Builder::new().spawn(move || serve(&client));
                }
                Ok(_) => {}
                Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => break,
                Err(_) => thread::sleep(ACCEPT_RETRY_DELAY),
            }
        }
    };
    thread::Builder::new().spawn(accept_all).map(drop)
}

fn connect_endpoint(endpoint: &Endpoint, allows_local_addresses: bool) -> io::Result<TcpStream> {
    let is_allowed = |address: &SocketAddr| allows_local_addresses || !is_local(address.ip());
    let mut result = Err(io::Error::other("it has no address that is allowed"));
    for address in endpoint.to_string().to_socket_addrs()?.filter(is_allowed) {
        result = result.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    result
}

/// Returns whether `address` belongs to this machine or its link, as a metadata service's does.
fn is_local(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback()
        || address.is_unspecified()
        || match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
}

/// Copies `input`, which reads from `client`, to `server`, and `server` to `client`, until both
/// streams have ended.
fn relay_streams(
    input: impl BufRead + Send,
    client: &TcpStream,
    server: &TcpStream,
    input_limit: Option<u64>,
) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let close_after = |copied: io::Result<()>, target: &TcpStream| {
        // A failure must also end the copy in the other direction, which reads from `target`.
        let _ = target.shutdown(if copied.is_ok() { Shutdown::Write } else { Shutdown::Both });
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            let mut input = input;
            let copied = copy_stream((&mut input).take(input_limit.unwrap_or(u64::MAX)), server);
            close_after(copied.and_then(|()| copy_stream(input, io::sink())), server);
        })?;
        close_after(
            copy_stream(BufReader::with_capacity(RELAY_BUFFER_BYTES, server), client),
            client,
        );
        Ok(())
    })
}

/// Unlike `io::copy`, this uses the whole buffer of `source` for each system call.
fn copy_stream(mut source: impl BufRead, mut target: impl Write) -> io::Result<()> {
    loop {
        let length = match source.fill_buf() {
            Ok([]) => return Ok(()),
            Ok(chunk) => target.write_all(chunk).map(|()| chunk.len())?,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => 0,
            Err(cause) => return Err(cause),
        };
        source.consume(length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoint_is_allowed_or_recorded_once() {
        let parse_all =
            |patterns: &[&str]| patterns.iter().map(|text| text.parse().unwrap()).collect();
        let proxy = Proxy::new(NetworkPolicy {
            allowed: parse_all(&["a.test", "*.b.test"]),
            unreported: parse_all(&["telemetry.test"]),
            upstream: UpstreamProxies::default(),
        });
        let decisions = ["a.test", "a.b.test", "c.test", "c.test", "telemetry.test"].map(|host| {
            proxy
                .authorize_endpoint(&Endpoint::from_authority(&format!("{host}:443")).unwrap())
                .ok()
        });
        assert_eq!(decisions, [Some(true), Some(false), None, None, None]);
        assert_eq!(proxy.take_blocked_endpoints(), [Endpoint::from_url("https://c.test").unwrap()]);
    }

    #[test]
    fn loopback_and_link_local_addresses_are_local() {
        for address in ["127.0.0.2", "0.0.0.0", "169.254.1.1", "::1", "::ffff:127.0.0.1", "fe80::1"]
        {
            assert!(is_local(address.parse().unwrap()), "{address}");
        }
        assert!(!is_local("10.0.0.1".parse().unwrap()));
    }
}

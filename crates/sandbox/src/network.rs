//! The private network of a sandbox: its proxy, its forwarded ports, and the record of what it blocked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fs, io};

use rustix::net::{RecvFlags, Shutdown, recv, shutdown};

use crate::namespaces::{NamespaceRequest, Namespaces};
use crate::proxy::{Proxy, forward_connection, spawn_server};
use crate::{Endpoint, HostPattern, NetworkPolicy};

/// The variables from which programs take their proxy.
const PROXY_VARIABLES: [&str; 9] = [
    "CARGO_HTTP_PROXY",
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "YARN_HTTPS_PROXY",
    "YARN_HTTP_PROXY",
    "http_proxy",
    "https_proxy",
    "npm_config_https_proxy",
    "npm_config_proxy",
];

/// The hosts that programs must reach directly, on the sandbox's own loopback interface.
const DIRECT_HOSTS: &str = "localhost,127.0.0.1,::1,0.0.0.0";

/// The state of a listening socket in `/proc/net/tcp`.
const LISTEN_STATE: &str = "0A";

/// Namespaces whose sockets are being served. Dropping it stops accepting connections.
#[derive(Debug)]
pub(crate) struct PrivateNetwork {
    pub namespaces: Namespaces,
    proxy: Arc<Proxy>,
}

impl PrivateNetwork {
    /// Creates the namespaces of `request`, and serves their network according to `policy`.
    pub fn create(mut request: NamespaceRequest, policy: &NetworkPolicy) -> io::Result<Self> {
        let forwarded: BTreeMap<_, _> =
            (policy.allowed.iter().flat_map(HostPattern::list_endpoints))
                .filter_map(|endpoint| Some((endpoint.get_loopback_address()?, endpoint)))
                .collect();
        request.forwarded_addresses = forwarded.keys().copied().collect();
        let proxy = Arc::new(Proxy::new(policy.clone()));
        let network = Self { namespaces: Namespaces::create(&request)?, proxy: proxy.clone() };
        let Namespaces { proxy_listener, forwarded_listeners, .. } = &network.namespaces;
        spawn_server(proxy_listener.try_clone()?, move |client| proxy.serve_client(client))?;
        for (listener, endpoint) in forwarded_listeners.iter().zip(forwarded.into_values()) {
            spawn_server(listener.try_clone()?, move |client| {
                forward_connection(client, &endpoint)
            })?;
        }
        Ok(network)
    }

    /// Returns the variables that make programs use the proxy. `None` removes a variable.
    pub fn list_variables(&self) -> io::Result<impl Iterator<Item = (String, Option<String>)>> {
        let url = format!("http://{}", self.namespaces.proxy_listener.local_addr()?);
        let others = [
            ("ALL_PROXY", None),
            ("all_proxy", None),
            ("NO_PROXY", Some(DIRECT_HOSTS)),
            ("no_proxy", Some(DIRECT_HOSTS)),
            ("NODE_USE_ENV_PROXY", Some("1")),
        ];
        let others = others.map(|(name, value)| (name.to_owned(), value.map(str::to_owned)));
        Ok(PROXY_VARIABLES
            .map(|name| (name.to_owned(), Some(url.clone())))
            .into_iter()
            .chain(others))
    }

    /// Returns the endpoints that were blocked since the last call. A local port counts if a program
    /// found it closed in the sandbox while a server listens on it outside.
    pub fn take_blocked_endpoints(&self) -> Vec<Endpoint> {
        let mut ports: Vec<_> = std::iter::from_fn(|| self.receive_refused_port()).collect();
        if !ports.is_empty() {
            let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
            let tables: String = tables.into_iter().flatten().collect();
            let listening: Vec<_> = tables.lines().filter_map(parse_listening_port).collect();
            ports.retain(|port| listening.contains(port));
        }
        let local = ports.into_iter().map(Endpoint::from_local_port);
        self.proxy.take_blocked_endpoints().into_iter().chain(local).collect()
    }

    /// Returns the source port of the next queued reset segment, without blocking.
    fn receive_refused_port(&self) -> Option<u16> {
        // The kernel's reset has an IPv4 header without options. The source port follows it.
        let mut packet = [0; 22];
        recv(&self.namespaces.refusal_monitor, &mut packet, RecvFlags::DONTWAIT).ok()?;
        packet.last_chunk().copied().map(u16::from_be_bytes)
    }
}

impl Drop for PrivateNetwork {
    fn drop(&mut self) {
        let Namespaces { proxy_listener, forwarded_listeners, .. } = &self.namespaces;
        for listener in forwarded_listeners.iter().chain([proxy_listener]) {
            // This makes a blocked `accept` fail. It cannot fail for a listening socket.
            let _ = shutdown(listener, Shutdown::Both);
        }
    }
}

/// Returns the local port in a row of `/proc/net/tcp`, if its socket is listening.
fn parse_listening_port(row: &str) -> Option<u16> {
    let [_, local_address, _, LISTEN_STATE, ..] = row.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return None;
    };
    u16::from_str_radix(local_address.rsplit_once(':')?.1, 16).ok()
}

//! The user's own proxy, through which allowed connections leave the machine.

use std::fmt;
use std::io::{self, BufReader, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

use super::REQUEST_TIMEOUT;
use super::request::read_head;
use crate::Endpoint;

/// The user's proxy variables. Their URLs may hold credentials.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct UpstreamProxies {
    http_url: Option<String>,
    https_url: Option<String>,
    /// The comma-separated domains that are reached directly.
    exceptions: Option<String>,
}

/// A proxy that has been selected for a connection.
pub(super) struct UpstreamProxy {
    pub endpoint: Endpoint,
    /// The `Proxy-Authorization` line, or nothing.
    pub authorization_header: String,
}

impl UpstreamProxies {
    /// Reads the standard variables, in either case, through `get_variable`.
    pub fn from_variables<'a>(get_variable: impl Fn(&str) -> Option<&'a str>) -> Self {
        let get_value = |name: &str| {
            let values = [get_variable(name), get_variable(&name.to_uppercase())];
            values.into_iter().flatten().find(|value| !value.is_empty()).map(str::to_owned)
        };
        Self {
            http_url: get_value("http_proxy").or_else(|| get_value("all_proxy")),
            https_url: get_value("https_proxy").or_else(|| get_value("all_proxy")),
            exceptions: get_value("no_proxy"),
        }
    }

    /// Returns the proxy for `endpoint`, or `None` if it is reached directly. Fails if that proxy is
    /// not supported, because a direct connection would bypass it.
    pub(super) fn select_proxy(
        &self,
        endpoint: &Endpoint,
        is_tunnel: bool,
    ) -> io::Result<Option<UpstreamProxy>> {
        let url = if is_tunnel { &self.https_url } else { &self.http_url };
        let url = url.as_deref().filter(|_| !self.is_exception(endpoint));
        let create_error = || io::Error::other("the URL of your proxy must start with http://");
        url.map(|url| UpstreamProxy::parse(url).ok_or_else(create_error)).transpose()
    }

    fn is_exception(&self, endpoint: &Endpoint) -> bool {
        let names = [format!(".{}", endpoint.host()), format!(".{endpoint}")];
        let is_match = |entry: &str| {
            let suffix = format!(".{}", entry.trim_start_matches(['*', '.']).to_lowercase());
            entry == "*" || names.iter().any(|name| name.ends_with(&suffix))
        };
        let mut entries = self.exceptions.iter().flat_map(|list| list.split(',')).map(str::trim);
        endpoint.get_loopback_address().is_some() || entries.any(is_match)
    }
}

impl fmt::Debug for UpstreamProxies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UpstreamProxies").finish_non_exhaustive()
    }
}

impl UpstreamProxy {
    fn parse(url: &str) -> Option<Self> {
        let scheme = if url.contains("://") { "" } else { "http://" };
        let url =
            Url::parse(&format!("{scheme}{url}")).ok().filter(|url| url.scheme() == "http")?;
        let authorization_header = if url.username().is_empty() {
            String::new()
        } else {
            let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let credentials: Vec<_> = percent_decode_str(&credentials).collect();
            format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(credentials))
        };
        Some(Self { endpoint: Endpoint::from_url(url.as_str())?, authorization_header })
    }
}

/// Sends the `CONNECT` request `head` to `proxy`, and fails unless the proxy opens the tunnel.
pub(super) fn open_tunnel(proxy: &mut TcpStream, head: &[u8]) -> io::Result<()> {
    proxy.write_all(head)?;
    proxy.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    // A larger buffer could consume the first bytes of the tunnel.
    let response = read_head(&mut BufReader::with_capacity(1, &*proxy))?;
    match String::from_utf8_lossy(&response).split_whitespace().nth(1) {
        Some(status) if status.starts_with('2') => proxy.set_read_timeout(None),
        status => Err(io::Error::other(format!(
            "your proxy answered with {}",
            status.unwrap_or("no status")
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proxy_depends_on_the_scheme_and_the_exceptions() {
        let proxies = UpstreamProxies::from_variables(|name| match name {
            "HTTPS_PROXY" => Some("user:p%40ss@proxy.test:3128"),
            "all_proxy" => Some("socks5://proxy.test"),
            "NO_PROXY" => Some(".a.test, b.test:8443,"),
            _ => None,
        });
        let select_proxy = |authority, is_tunnel| {
            proxies.select_proxy(&Endpoint::from_authority(authority).unwrap(), is_tunnel)
        };
        for authority in ["a.test:443", "c.a.test:443", "b.test:8443", "localhost:1"] {
            assert!(select_proxy(authority, true).unwrap().is_none(), "{authority}");
        }
        for authority in ["ca.test:443", "b.test:443"] {
            let proxy = select_proxy(authority, true).unwrap().unwrap();
            assert_eq!(proxy.endpoint.to_string(), "proxy.test:3128");
            assert_eq!(proxy.authorization_header, "Proxy-Authorization: Basic dXNlcjpwQHNz\r\n");
        }
        assert!(select_proxy("b.test:80", false).is_err());
    }
}

//! Network destinations, and the patterns that allow them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use url::{Host, Url};

/// The ports that a pattern without a port allows.
const WEB_PORTS: [u16; 2] = [80, 443];

const LOCALHOST: &str = "localhost";

/// A host and a TCP port.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    /// The host in its canonical form. An IPv6 address is in brackets.
    host: String,
    port: u16,
}

impl Endpoint {
    /// Returns `port` on the loopback interface.
    pub fn from_local_port(port: u16) -> Self {
        Self { host: LOCALHOST.to_owned(), port }
    }

    /// Returns the server of the HTTP or HTTPS URL `url`.
    pub fn from_url(url: &str) -> Option<Self> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
        Some(Self { host: parse_host(url.host_str()?)?, port: url.port_or_known_default()? })
    }

    /// Parses `HOST:PORT`.
    pub(crate) fn from_authority(authority: &str) -> Option<Self> {
        let (host, port) = authority.rsplit_once(':')?;
        Some(Self { host: parse_host(host)?, port: port.parse().ok()? })
    }

    pub(crate) fn host(&self) -> &str {
        &self.host
    }

    /// Returns the socket address, if the host is on the loopback interface.
    pub(crate) fn get_loopback_address(&self) -> Option<SocketAddr> {
        let address = match self.host.as_str() {
            LOCALHOST | "0.0.0.0" => Ipv4Addr::LOCALHOST.into(),
            host => host.trim_matches(['[', ']']).parse().ok().filter(IpAddr::is_loopback)?,
        };
        Some(SocketAddr::new(address, self.port))
    }

    /// Returns the shortest pattern that allows this endpoint.
    pub(crate) fn to_short_pattern(&self) -> HostPattern {
        let port = Some(self.port).filter(|port| !WEB_PORTS.contains(port));
        HostPattern { port, ..self.clone().into() }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// `HOST` or `*.DOMAIN`, optionally followed by `:PORT`. Without a port, it matches 80 and 443.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPattern {
    host: String,
    is_wildcard: bool,
    port: Option<u16>,
}

impl HostPattern {
    pub(crate) fn matches_endpoint(&self, endpoint: &Endpoint) -> bool {
        let matches_host = if self.is_wildcard {
            endpoint.host.strip_suffix(&self.host).is_some_and(|prefix| prefix.ends_with('.'))
        } else {
            endpoint.host == self.host
        };
        matches_host && self.list_ports().any(|port| port == endpoint.port)
    }

    pub(crate) fn is_wildcard(&self) -> bool {
        self.is_wildcard
    }

    /// Returns the endpoints that this pattern names, which are none for a wildcard.
    pub(crate) fn list_endpoints(&self) -> impl Iterator<Item = Endpoint> {
        let ports = self.list_ports().filter(|_| !self.is_wildcard);
        ports.map(|port| Endpoint { host: self.host.clone(), port })
    }

    fn list_ports(&self) -> impl Iterator<Item = u16> {
        self.port.into_iter().chain(WEB_PORTS.into_iter().filter(|_| self.port.is_none()))
    }
}

impl From<Endpoint> for HostPattern {
    fn from(Endpoint { host, port }: Endpoint) -> Self {
        Self { host, is_wildcard: false, port: Some(port) }
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let authority = text.strip_prefix("*.").unwrap_or(text);
        let (host, port) = Endpoint::from_authority(authority)
            .map(|Endpoint { host, port }| (host, Some(port)))
            .or_else(|| Some((parse_host(authority)?, None)))
            .ok_or_else(|| format!("`{text}` is not of the form HOST, HOST:PORT or *.DOMAIN"))?;
        Ok(Self { host, is_wildcard: authority != text, port })
    }
}

impl TryFrom<String> for HostPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<HostPattern> for String {
    fn from(pattern: HostPattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_wildcard { "*." } else { "" }, self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// Returns the canonical form of `host`, so that no other spelling of it needs a rule.
fn parse_host(host: &str) -> Option<String> {
    let is_name_character =
        |character: char| character.is_ascii_alphanumeric() || "-._".contains(character);
    match Host::parse(host.strip_suffix('.').unwrap_or(host)).ok()? {
        Host::Domain(name) => name.chars().all(is_name_character).then_some(name),
        address => Some(address.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pattern_matches_only_its_hosts_and_ports() {
        for (pattern, authority, expected) in [
            ("a.test", "a.test:443", true),
            ("a.test", "A.Test.:80", true),
            ("a.test", "a.test:22", false),
            ("a.test", "b.a.test:443", false),
            ("a.test", "a.test.b.test:443", false),
            ("a.test:22", "a.test:22", true),
            ("a.test:22", "a.test:443", false),
            ("*.a.test", "c.b.a.test:443", true),
            ("*.a.test", "a.test:443", false),
            ("*.a.test", "ba.test:443", false),
            ("10.0.0.1", "0xa000001:80", true),
            ("[fd00::1]", "[fd00:0::1]:80", true),
        ] {
            let endpoint = Endpoint::from_authority(authority).unwrap();
            let parsed: HostPattern = pattern.parse().unwrap();
            assert_eq!(parsed.matches_endpoint(&endpoint), expected, "{pattern} on {authority}");
            assert_eq!(parsed.to_string(), pattern);
        }
    }

    #[test]
    fn malformed_pattern_is_rejected() {
        for text in
            ["", "*", "*.", "a.*.test", "https://a.test", "a.test/b", "a.test:b", "a@b.test"]
        {
            assert!(text.parse::<HostPattern>().is_err(), "{text}");
        }
    }
}

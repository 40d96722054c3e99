//! The daemon's TCP port.

use std::net::SocketAddr;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The environment variable that sets the port's token. Agents do not inherit it.
pub const TOKEN_VARIABLE: &str = "MIDWATCH_TOKEN";

crate::ops::operations! {
    "daemon.listen": Listen => Listening, Operator;
}

/// Serves the operations and A2A on a TCP port, to callers with a bearer token, until `midwatch
/// daemon stop`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Listen {
    /// By default, the port that is already open, or else a free port on loopback.
    pub port: Option<Port>,
    /// A user-chosen token for `port`. The daemon stores only its digest.
    pub token: Option<String>,
}

/// The listen address, public URL and TLS settings of a TCP port.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Port {
    /// The IP address and port to listen on.
    pub address: SocketAddr,
    /// The URL that is advertised to callers, if it differs from `address`.
    pub public_url: Option<String>,
    /// The certificate and the key, if the daemon terminates TLS.
    pub tls: Option<Tls>,
    /// Whether the user asserts that a reverse proxy terminates TLS.
    #[serde(default)]
    pub behind_proxy: bool,
}

/// The paths of a TLS certificate and its private key, in PEM format.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Tls {
    /// The path of the certificate.
    pub certificate: PathBuf,
    /// The path of the private key.
    pub key: PathBuf,
}

/// The URL and the token of the open port.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Listening {
    /// The base URL of the port.
    pub url: String,
    /// The token that the daemon generated for the port. A user-chosen token is also accepted.
    pub token: String,
}

//! TLS on the daemon's port.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use midwatch_api::listener::Tls;
use midwatch_api::{Code, Context, Result};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Performs handshakes concurrently, so that a stalled client does not block other connections.
pub(super) struct TlsListener<L: axum::serve::Listener> {
    inner: L,
    acceptor: TlsAcceptor,
    handshakes: JoinSet<Option<Accepted<L>>>,
}

type Accepted<L> =
    (TlsStream<<L as axum::serve::Listener>::Io>, <L as axum::serve::Listener>::Addr);

impl<L: axum::serve::Listener> TlsListener<L> {
    pub fn new(inner: L, Tls { certificate, key }: &Tls) -> Result<Self> {
        let configure = || -> Result<_, Box<dyn Error>> {
            let chain = CertificateDer::pem_file_iter(certificate)?.collect::<Result<_, _>>()?;
            let key = PrivateKeyDer::from_pem_file(key)?;
            #[expect(deprecated, reason = "the one other provider needs more than a C compiler")]
            let builder = ServerConfig::builder_with_provider(ring::default_provider().into());
            Ok(builder
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, key)?)
        };
        let action = format!("serve TLS with {} and {}", certificate.display(), key.display());
        let config =
            configure().context(action).map_err(|error| error.with_code(Code::Unusable))?;
        let acceptor = Arc::new(config).into();
        Ok(Self { inner, acceptor, handshakes: JoinSet::new() })
    }
}

impl<L: axum::serve::Listener> axum::serve::Listener for TlsListener<L> {
    type Io = TlsStream<L::Io>;
    type Addr = L::Addr;

    async fn accept(&mut self) -> Accepted<L> {
        loop {
            tokio::select! {
                (stream, peer) = self.inner.accept() => {
                    let handshake = timeout(HANDSHAKE_TIMEOUT, self.acceptor.accept(stream));
                    self.handshakes.spawn(async { Some((handshake.await.ok()?.ok()?, peer)) });
                }
                Some(result) = self.handshakes.join_next() => {
                    if let Ok(Some(accepted)) = result {
                        return accepted;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.inner.local_addr()
    }
}

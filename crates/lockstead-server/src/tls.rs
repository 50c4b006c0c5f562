//! How connections are protected.

use std::sync::Arc;

use lockstead::{Error, Result};
use rustls_pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs},
};

/// A certificate chain with its key, from [`Tls::from_pem`].
#[derive(Clone)]
pub struct Certificate(pub(crate) TlsAcceptor);

impl std::fmt::Debug for Certificate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Certificate").finish_non_exhaustive()
    }
}

/// How connections are protected.
#[derive(Clone, Debug)]
pub enum Tls {
    /// They are not, which is allowed only on loopback.
    None,
    /// A proxy in front of the server does that.
    ByProxy,
    /// The server does, with this.
    Own(Certificate),
}

impl Tls {
    /// TLS with a certificate chain and its private key.
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain)
            .collect::<Result<_, _>>()
            .map_err(|_| Error::invalid("the certificate is not valid PEM"))?;
        // The parser's message could quote the key.
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| Error::invalid("the key is not a private key in PEM"))?;
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(|e| Error::invalid(format!("the certificate and key cannot be used: {e}")))?;
        Ok(Self::Own(Certificate(Arc::new(config).into())))
    }
}

//! Trusting what the SDK trusts when the URL names no `ca`: the public authorities, and Capella's.
//!
//! The SDK does not export Capella's root certificate. So it is taken from the cluster, which lists
//! its authorities to anybody, and is trusted only if it has the fingerprint of the one in the SDK.

use reqwest::{Certificate, Client, ClientBuilder, redirect::Policy};
use rustls_pki_types::{CertificateDer, pem::PemObject};
use sha2::{Digest, Sha256};

use crate::connect::CONNECT_TIMEOUT;

/// The SHA-256 of Capella's root certificate: `O=Couchbase, OU=Cloud`, valid until December 2029.
pub(crate) const CAPELLA_ROOT: &str =
    "d0937e9c934b2dab94ed7a4b91c548e79eecca992b27ab6d2620807e68657c0e";

/// A list of authorities is read up to this size.
const MAX_LIST_BYTES: usize = 1 << 20;

fn builder() -> ClientBuilder {
    Client::builder().no_proxy().redirect(Policy::none()).connect_timeout(CONNECT_TIMEOUT)
}

/// The authorities that the SDK carries for public certificates.
pub(crate) fn public_authorities() -> Vec<CertificateDer<'static>> {
    webpki_root_certs::TLS_SERVER_ROOT_CERTS.to_vec()
}

/// A client that trusts some authorities and, if asked, the system's too.
pub(crate) fn client(trusted: &[CertificateDer<'_>], with_system: bool) -> reqwest::Result<Client> {
    let trusted: Vec<_> =
        trusted.iter().map(|der| Certificate::from_der(der)).collect::<Result<_, _>>()?;
    if with_system { builder().tls_certs_merge(trusted) } else { builder().tls_certs_only(trusted) }
        .build()
}

/// The authority with a fingerprint, if a node lists it. No credentials are sent, and nothing else
/// in the answer is believed, so the connection need not be verified.
pub(crate) async fn listed_authority(
    node: &str,
    fingerprint: &str,
) -> Option<CertificateDer<'static>> {
    let client =
        builder().tls_danger_accept_invalid_certs(true).timeout(CONNECT_TIMEOUT).build().ok()?;
    for path in ["certificate", "trustedCAs"] {
        let mut reply =
            client.get(format!("https://{node}/pools/default/{path}")).send().await.ok()?;
        let mut text = Vec::new();
        while text.len() < MAX_LIST_BYTES
            && let Some(chunk) = reply.chunk().await.ok()?
        {
            text.extend(chunk);
        }
        if let Some(found) = find(&String::from_utf8_lossy(&text), fingerprint) {
            return Some(found);
        }
    }
    None
}

/// Searches PEM text, or JSON with PEM text in its strings.
fn find(text: &str, fingerprint: &str) -> Option<CertificateDer<'static>> {
    let pem = text.replace("\\n", "\n").replace("\\/", "/").replace('"', "\n");
    let is_wanted = |der: &CertificateDer<'_>| hex::encode(Sha256::digest(der)) == fingerprint;
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().find(is_wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_certificate_with_the_fingerprint_is_taken_from_a_list() {
        let pem = |base64: &str| {
            format!("-----BEGIN CERTIFICATE-----\n{base64}\n-----END CERTIFICATE-----\n")
        };
        let fingerprint = hex::encode(Sha256::digest(b"abc"));
        let list =
            serde_json::json!([{ "id": 0, "pem": pem("eHl6") }, { "id": 1, "pem": pem("YWJj") }]);
        for text in [list.to_string(), pem("eHl6") + &pem("YWJj")] {
            assert_eq!(find(&text, &fingerprint).as_deref(), Some(&b"abc"[..]));
            assert_eq!(find(&text, CAPELLA_ROOT), None);
        }
    }
}

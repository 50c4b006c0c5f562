//! What a store's URL says. No message here repeats any part of it.

use std::time::Duration;

use lockstead_core::{Error, Result, seam::Password};
use percent_encoding::percent_decode_str;
use rustls_pki_types::{CertificateDer, pem::PemObject};

/// How long the first answer of anything may take.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

const FORM: &str = "write couchbase://user:password@host, and percent-encode any of @ : / ? # % in the user name and password";

#[derive(Debug)]
pub(crate) struct Address {
    pub is_secure: bool,
    pub user: String,
    pub password: Password,
    /// The scheme and the hosts, with their key-value ports, as the SDK takes them.
    pub connection_string: String,
    pub management_port: u16,
    /// Which of the nodes' addresses to use, unless that is left to be found out.
    pub network: Option<String>,
    /// A PEM file with the authorities to trust instead of the usual ones.
    ca: Option<String>,
}

fn invalid(fault: &str) -> Error {
    Error::invalid(format!("the Couchbase URL is not valid: {fault}"))
}

fn decoded(text: &str) -> Result<String> {
    percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| invalid(FORM))
}

impl Address {
    pub(crate) fn parse(url: &str) -> Result<Self> {
        let (scheme, rest) = url.split_once("://").ok_or_else(|| invalid(FORM))?;
        let (login, rest) = rest.rsplit_once('@').ok_or_else(|| invalid(FORM))?;
        let (user, password) = login.split_once(':').ok_or_else(|| invalid(FORM))?;
        let (hosts, options) = rest.split_once('?').unwrap_or((rest, ""));
        let hosts = hosts.trim_end_matches('/');
        if login.contains(['/', '?', '@']) || hosts.is_empty() {
            return Err(invalid(FORM));
        }
        if hosts.contains('/') {
            return Err(invalid("it names no bucket, since each service has its own"));
        }
        let is_secure = scheme == "couchbases";
        let mut address = Self {
            is_secure,
            user: decoded(user)?,
            password: Password::new(decoded(password)?),
            connection_string: format!("{scheme}://{hosts}"),
            management_port: if is_secure { 18091 } else { 8091 },
            network: None,
            ca: None,
        };
        for option in options.split('&').filter(|option| !option.is_empty()) {
            match option.split_once('=') {
                Some(("management_port", port)) => {
                    address.management_port =
                        port.parse().map_err(|_| invalid("`management_port` is a port number"))?;
                }
                Some(("network", "auto")) => {}
                Some(("network", name))
                    if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric()) =>
                {
                    address.network = Some(name.to_owned());
                }
                Some(("ca", path)) if is_secure => address.ca = Some(decoded(path)?),
                _ => {
                    return Err(invalid(
                        "its options are `management_port`, `network` and, with couchbases://, `ca`",
                    ));
                }
            }
        }
        Ok(address)
    }

    /// The hosts to ask first, from DNS SRV records if the one host has any.
    pub(crate) async fn seeds(&self) -> Result<Vec<String>> {
        let fault = |_| {
            invalid(
                "give hosts with their key-value ports, if any; another management port goes in `?management_port=`",
            )
        };
        let spec = couchbase_connstr::parse(&self.connection_string).map_err(fault)?;
        let resolved =
            tokio::time::timeout(2 * CONNECT_TIMEOUT, couchbase_connstr::resolve(spec, None)).await;
        let resolved = resolved
            .map_err(|_| Error::unavailable("the DNS lookup for the Couchbase URL timed out"))?;
        Ok(resolved.map_err(fault)?.memd_hosts.into_iter().map(|address| address.host).collect())
    }

    /// The certificates of `ca`, or none without it.
    pub(crate) async fn authorities(&self) -> Result<Vec<CertificateDer<'static>>> {
        let Some(path) = &self.ca else { return Ok(Vec::new()) };
        let pem = tokio::fs::read(path)
            .await
            .map_err(|e| invalid(&format!("cannot read its `ca` file: {e}")))?;
        let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem).collect();
        certificates
            .ok()
            .filter(|all| !all.is_empty())
            .ok_or_else(|| invalid("its `ca` file holds no PEM certificate"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_login_is_decoded_and_kept_from_the_sdk() {
        let address = Address::parse("couchbases://a%40b:p%2F:q@h1,h2:11207/?ca=/x.pem").unwrap();
        assert_eq!((&*address.user, address.password.expose()), ("a@b", "p/:q"));
        assert_eq!(
            (&*address.connection_string, address.management_port),
            ("couchbases://h1,h2:11207", 18091)
        );
    }

    #[test]
    fn a_bad_url_is_refused_without_its_password() {
        for tail in [
            "h",
            "u:hunter2",
            "u:hunter2@",
            "u:hunter2/x@h",
            "u:p@hunter2@h",
            "u:p@h/b",
            "u:p@h?password=hunter2",
            "u:p@h?ca=x",
        ] {
            let message = Address::parse(&format!("couchbase://{tail}")).unwrap_err().to_string();
            assert!(!message.contains("hunter2"), "{message}");
        }
    }
}

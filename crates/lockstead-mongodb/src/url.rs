//! From a URL as other tools write it to the driver's options. No message here repeats a value
//! that could be a secret.

use std::time::Duration;

use lockstead_core::{Error, Result};
use mongodb::{
    error::ErrorKind,
    options::{ClientOptions, ConnectionString},
};

const DNS_TIMEOUT: Duration = Duration::from_secs(5);

const ESCAPE_ADVICE: &str = "percent-encode any of @ : / ? # % [ ] in the user name and password";

/// Options that have no effect here, in lower case.
const IGNORED: &[&str] = &[
    // Lockstead sets these itself, to keep its promises.
    "fsync",
    "j",
    "journal",
    "maxstalenessseconds",
    "readconcernlevel",
    "readpreference",
    "readpreferencetags",
    "retryreads",
    "retrywrites",
    "safe",
    "w",
    // Every call has a deadline of its own.
    "serverselectiontryonce",
    "sockettimeoutms",
    "timeoutms",
    "waitqueuemultiple",
    "waitqueuetimeoutms",
    "wtimeout",
    "wtimeoutms",
    // These say how another driver presents values, or when it connects.
    "connect",
    "datetime_conversion",
    "tz_aware",
    "unicode_decode_error_handler",
    "uuidrepresentation",
    // These ask for fewer checks of a certificate. The driver checks its name, and not revocation.
    ANY_HOSTNAME,
    "tlsdisablecertificaterevocationcheck",
    "tlsdisableocspendpointcheck",
];

const ANY_HOSTNAME: &str = "tlsallowinvalidhostnames";

/// Options that guard the connection, and that the driver does not have, with what to do instead.
const REFUSED: &[(&str, &str)] = &[
    ("ssl_ca_certs", "use tlsCAFile"),
    ("ssl_cert_reqs", "use tlsAllowInvalidCertificates"),
    ("ssl_certfile", "use tlsCertificateKeyFile"),
    ("ssl_keyfile", "put the key and the certificate in one file, and use tlsCertificateKeyFile"),
    ("ssl_match_hostname", "connect by a name that the certificate has"),
    ("ssl_pem_passphrase", "use tlsCertificateKeyFilePassword"),
    ("tlscrlfile", "revocation lists are not checked"),
    ("tlsusesystemca", "name the system's bundle of certificates with tlsCAFile"),
];

const COMPRESSORS: [&str; 3] = ["snappy", "zlib", "zstd"];

/// A URL with only the options that the driver should see.
#[derive(Debug)]
pub(crate) struct Url {
    /// All that comes before the options.
    base: String,
    options: Vec<(String, String)>,
    /// Whether it asked for a certificate's name to go unchecked, which the driver cannot do.
    pub allows_any_hostname: bool,
}

fn invalid(fault: &str) -> Error {
    Error::invalid(format!("the MongoDB URL is not valid: {fault}"))
}

impl Url {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let (base, query) = text.split_once('?').unwrap_or((text, ""));
        let rest = base.split_once("://").map_or(base, |(_, rest)| rest);
        let (credentials, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        // Part of such a password would be taken for a host or an option, and named in a message.
        if credentials.contains(['/', '@']) || query.contains('@') && !address.contains('/') {
            return Err(invalid(ESCAPE_ADVICE));
        }
        let mut url =
            Self { base: base.to_owned(), options: Vec::new(), allows_any_hostname: false };
        let mut implies_tls = false;
        let separator = if query.contains('&') { '&' } else { ';' };
        for option in query.split(separator).filter(|option| !option.is_empty()) {
            let Some((name, value)) = option.split_once('=').filter(|(name, _)| is_name(name))
            else {
                return Err(invalid(&format!(
                    "write each option as name=value, and {ESCAPE_ADVICE}"
                )));
            };
            implies_tls |= name.to_ascii_lowercase().starts_with("tls");
            url.add(name, value)?;
        }
        // An option that is left out must not take the encryption with it.
        if implies_tls && !url.has("tls") && !url.has("ssl") {
            url.options.push(("tls".into(), "true".into()));
        }
        Ok(url)
    }

    fn has(&self, name: &str) -> bool {
        self.options.iter().any(|(own, _)| own.eq_ignore_ascii_case(name))
    }

    fn add(&mut self, name: &str, value: &str) -> Result<()> {
        let key = name.to_ascii_lowercase();
        if let Some((_, advice)) = REFUSED.iter().find(|(refused, _)| *refused == key) {
            return Err(invalid(&format!("the option `{name}` is not supported; {advice}")));
        }
        if key == ANY_HOSTNAME {
            self.allows_any_hostname = value == "true";
        }
        // The last mention counts, as in other drivers.
        self.options.retain(|(earlier, _)| !earlier.eq_ignore_ascii_case(name));
        let value = match (key.as_str(), value) {
            ("authmechanism", "DEFAULT") | ("maxpoolsize", "0") => return Ok(()),
            ("authmechanism", "MONGODB-AWS") if !cfg!(feature = "aws") => {
                let fault = "`authMechanism=MONGODB-AWS` needs the `mongodb-aws` feature";
                return Err(invalid(&format!("{fault} of the lockstead crate")));
            }
            // A list of preferences, of which the server picks one or none.
            ("compressors", names) => {
                let known = |name: &&str| COMPRESSORS.contains(name);
                names.replace("%2C", ",").split(',').filter(known).collect::<Vec<_>>().join(",")
            }
            // As Python prints a boolean and a number.
            ("directconnection" | "ssl" | "tls", _) => value.to_ascii_lowercase(),
            (key, _) if key.ends_with("ms") => value.trim_end_matches(".0").to_owned(),
            _ => value.to_owned(),
        };
        // Studio 3T keeps its own settings in the URL.
        let is_ignored = IGNORED.contains(&key.as_str()) || key.starts_with("3t.");
        if !is_ignored && !value.is_empty() {
            self.options.push((name.to_owned(), value));
        }
        Ok(())
    }

    /// The URL with its first `count` options.
    fn text(&self, count: usize) -> String {
        let options = self.options.iter().take(count);
        let options: Vec<_> = options.map(|(name, value)| format!("{name}={value}")).collect();
        format!("{}?{}", self.base, options.join("&"))
    }

    /// The driver's options. A `mongodb+srv` URL takes a DNS lookup.
    pub(crate) async fn resolve(&self) -> Result<ClientOptions> {
        let options = tokio::time::timeout(DNS_TIMEOUT, ClientOptions::parse(self.checked()?));
        let timed_out = |_| Error::unavailable("the DNS lookup for the MongoDB URL timed out");
        options.await.map_err(timed_out)?.map_err(|error| match *error.kind {
            ErrorKind::DnsResolve { message, .. } => {
                Error::unavailable(format!("the DNS lookup for the MongoDB URL failed: {message}"))
            }
            // These are about options that contradict each other, and repeat no value.
            other => invalid(&other.to_string()),
        })
    }

    /// The driver's reading of it, or an error that names the option at fault.
    fn checked(&self) -> Result<ConnectionString> {
        let parse =
            |count| ConnectionString::parse(self.text(count)).map_err(|e| e.kind.to_string());
        let fault = match parse(self.options.len()) {
            Ok(parsed) => return Ok(parsed),
            Err(fault) => fault,
        };
        let has_fault = |count: &usize| parse(*count).is_err_and(|own| own == fault);
        let count = (0..=self.options.len()).find(has_fault).unwrap_or(0);
        // A forgotten `@host` leaves the password as the port, so the driver's words are not shown.
        let Some((name, _)) = self.options[..count].last() else {
            let form = "mongodb://user:password@host:port/?option=value";
            return Err(invalid(&format!("write {form}, and {ESCAPE_ADVICE}")));
        };
        let key = name.to_ascii_lowercase();
        let holds_secret = key.contains("pas") || key == "authmechanismproperties";
        let detail = if holds_secret { String::new() } else { format!(" ({fault})") };
        Err(invalid(&format!("the option `{name}` is unknown or cannot be honoured{detail}")))
    }
}

fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(options: &str) -> Result<String> {
        let url = Url::parse(&format!("mongodb://u:hunter2@h/?{options}"))?;
        url.checked()?;
        Ok(url.text(usize::MAX).split_once('?').unwrap().1.to_owned())
    }

    #[test]
    fn options_of_other_tools_are_kept_or_left_out() {
        for (given, kept) in [
            ("socketTimeoutMS=30000&timeoutMS=5000&w=0&journal=true", ""),
            ("authMechanism=DEFAULT&uuidRepresentation=standard&3t.uriVersion=3&", ""),
            ("readPreferenceTags=dc:a&readPreferenceTags=&maxPoolSize=0&authSource=", ""),
            ("appName=@acct@", "appName=@acct@"),
            ("appName=a;appname=b;replicaSet=rs", "appname=b&replicaSet=rs"),
            ("compressors=lz4,zlib,zstd", "compressors=zlib,zstd"),
            ("compressors=disabled", ""),
            ("ssl=True&connectTimeoutMS=5000.0", "ssl=true&connectTimeoutMS=5000"),
            ("tlsAllowInvalidHostnames=true", "tls=true"),
            ("ssl=true&tlsDisableOCSPEndpointCheck=true", "ssl=true"),
        ] {
            assert_eq!(check(given).unwrap(), kept);
        }
    }

    #[test]
    fn an_option_that_cannot_be_honoured_is_named_without_any_secret() {
        for (given, phrase) in [
            ("ssl=true&ssl_ca_certs=ca.pem", "`ssl_ca_certs` is not supported; use tlsCAFile"),
            ("appName=a&tsl=true&replicaSet=rs", "`tsl`"),
            ("replicaSet=rs&connectTimeoutMS=soon", "`connectTimeoutMS`"),
            ("authMechanism=GSSAPI", "`authMechanism`"),
            ("tlsCertificateKeyFilePasword=hunter2", "`tlsCertificateKeyFilePasword`"),
            ("authMechanismProperties=hunter2", "`authMechanismProperties`"),
            ("hunter2", "name=value"),
        ] {
            let message = check(given).unwrap_err().to_string();
            assert!(message.contains(phrase) && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn no_part_of_an_unescaped_password_is_taken_for_an_option_or_a_host() {
        for password in ["1?hunter2=a", "a@hunter2?b=c", "1/?hunter2", "a/hunter2", "a@hunter2"] {
            let refusal = Url::parse(&format!("mongodb://u:{password}@h")).unwrap_err().to_string();
            assert!(refusal.contains("percent-encode") && !refusal.contains("hunter2"));
        }
    }
}

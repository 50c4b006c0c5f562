//! The HTTP side of a cluster: where its nodes are, and calls to the management API.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::select_ok;
use lockstead_core::{
    Error, ErrorKind, Result,
    seam::{Password, Throttle},
};
use parking_lot::Mutex;
use reqwest::{Certificate, Client, Method, RequestBuilder, redirect::Policy};
use rustls_pki_types::CertificateDer;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::connect::{Address, CONNECT_TIMEOUT};

/// Shorter than a call's default deadline above the seam, so that the cause can be named.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(25);

const NODES: &str = "/pools/default/nodeServices";

pub(crate) struct Rest {
    client: Client,
    scheme: &'static str,
    pub user: String,
    password: Password,
    nodes: Mutex<Nodes>,
    /// Counts query requests, to spread them over the nodes.
    turn: AtomicUsize,
    is_closed: AtomicBool,
    /// What management calls and statements about indexes pass.
    pub throttle: Throttle,
    /// Whether a collection exists, which every call that opens or suspects it asks.
    pub existence: lockstead_core::seam::SingleFlight<crate::place::Place, bool>,
}

/// Each as `host:port`.
#[derive(Clone, Debug, Default, PartialEq)]
struct Nodes {
    management: Vec<String>,
    query: Vec<String>,
}

pub(crate) struct RestResponse {
    pub status: u16,
    pub text: String,
}

impl RestResponse {
    pub(crate) fn parsed<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.text)
            .map_err(|e| Error::incompatible(format!("Couchbase: a reply cannot be read: {e}")))
    }

    pub(crate) fn says(&self, phrase: &str) -> bool {
        self.text.to_ascii_lowercase().contains(phrase)
    }

    /// The reply itself, if it reports success.
    pub(crate) fn accepted(self) -> Result<Self> {
        let (kind, text) = (
            match self.status {
                200..300 => return Ok(self),
                401 => return Err(login_refused()),
                403 => return Err(denied(&self.text)),
                404 => ErrorKind::NotFound,
                // A bucket's limit on collections shares its status with a limit on calls.
                429 if self.says("maximum number") => ErrorKind::Invalid,
                409 | 429 | 500.. => ErrorKind::Unavailable,
                400 => ErrorKind::Invalid,
                _ => ErrorKind::Internal,
            },
            self.text.trim(),
        );
        Err(Error::new(kind, format!("Couchbase: {text:.300} (status {})", self.status)))
    }
}

pub(crate) fn login_refused() -> Error {
    Error::new(
        ErrorKind::Denied,
        "Couchbase: the login was refused; check the user name and the password",
    )
}

pub(crate) fn denied(cause: &str) -> Error {
    let advice = "put a user with the rights to do this in the URL";
    Error::new(ErrorKind::Denied, format!("Couchbase: {:.300}; {advice}", cause.trim()))
}

/// A request that got no answer.
pub(crate) struct Silence {
    pub was_sent: bool,
    pub error: Error,
}

impl From<reqwest::Error> for Silence {
    fn from(error: reqwest::Error) -> Self {
        // The outer errors only say that the request failed.
        let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
        let cause = chain.last().map(ToString::to_string).unwrap_or_default();
        Self {
            was_sent: !error.is_connect(),
            error: Error::unavailable(format!("Couchbase: {cause}")).with_source(error),
        }
    }
}

impl Rest {
    pub(crate) async fn connect(
        address: &Address,
        authorities: &[CertificateDer<'static>],
    ) -> Result<Self> {
        let unusable = |e| {
            Error::invalid(format!(
                "TLS for Couchbase cannot be set up: {}",
                Silence::from(e).error
            ))
        };
        let mut builder =
            Client::builder().no_proxy().redirect(Policy::none()).connect_timeout(CONNECT_TIMEOUT);
        // Without TLS, this saves reading the system's certificates.
        if !address.is_secure || !authorities.is_empty() {
            let trusted = authorities.iter().map(|der| Certificate::from_der(der));
            builder =
                builder.tls_certs_only(trusted.collect::<Result<Vec<_>, _>>().map_err(unusable)?);
        }
        let client = tokio::task::spawn_blocking(move || builder.build()).await;
        let seeds = address.seeds().await?;
        let management = seeds.iter().map(|host| endpoint(host, address.management_port.into()));
        let rest = Self {
            client: client.map_err(|e| Error::unavailable(e.to_string()))?.map_err(unusable)?,
            scheme: if address.is_secure { "https" } else { "http" },
            user: address.user.clone(),
            password: address.password.clone(),
            nodes: Mutex::new(Nodes { management: management.collect(), query: Vec::new() }),
            turn: AtomicUsize::new(rand::random::<u16>().into()),
            is_closed: AtomicBool::new(false),
            throttle: Throttle::default(),
            existence: Default::default(),
        };
        rest.find_nodes().await.map(|()| rest)
    }

    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Asks the known nodes which nodes there are now.
    pub(crate) async fn find_nodes(&self) -> Result<()> {
        let known = self.nodes.lock().management.clone();
        let ask = async |place: usize, node: &String| {
            // The later nodes are asked only if the earlier ones are slow to answer.
            tokio::time::sleep(Duration::from_millis(250) * place.min(8) as u32).await;
            let request = self.request(Method::GET, node, NODES)?.timeout(CONNECT_TIMEOUT);
            let reply = send(request).await.map_err(|Silence { error, .. }| {
                Error::unavailable(format!(
                    "no Couchbase node answered at {} ({error}); check the address, `management_port` and, with TLS, `ca`",
                    known.join(", ")
                ))
            })?;
            Ok::<_, Error>((node.clone(), reply))
        };
        if known.is_empty() {
            return Err(Error::unavailable("the Couchbase URL leads to no node"));
        }
        let ((asked, reply), _) =
            select_ok(known.iter().enumerate().map(|(place, node)| Box::pin(ask(place, node))))
                .await?;
        let nodes = match reply.accepted() {
            // A busy management API is no reason not to start: the first query asks again.
            Err(error) if error.is_transient() => return Ok(()),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Error::invalid(
                    "this Couchbase node is not part of a cluster yet; run `couchbase-cli cluster-init`",
                ));
            }
            reply => nodes(&reply?.parsed()?, &asked, self.scheme == "https"),
        };
        *self.nodes.lock() = nodes;
        Ok(())
    }

    /// The next query node, in turn.
    pub(crate) async fn query_node(&self) -> Result<String> {
        let pick = || {
            let nodes = &self.nodes.lock().query;
            nodes.get(self.turn.fetch_add(1, Relaxed).checked_rem(nodes.len())?).cloned()
        };
        if let Some(node) = pick() {
            return Ok(node);
        }
        self.find_nodes().await?;
        pick().ok_or_else(|| {
            Error::unavailable(
                "Couchbase: no node is known to run the query service, which Lockstead needs",
            )
        })
    }

    pub(crate) fn request(&self, method: Method, node: &str, path: &str) -> Result<RequestBuilder> {
        if self.is_closed.load(Relaxed) {
            return Err(Error::invalid("the store is closed"));
        }
        let request = self.client.request(method, format!("{}://{node}{path}", self.scheme));
        Ok(request.basic_auth(&self.user, Some(self.password.expose())).timeout(CALL_TIMEOUT))
    }

    /// A management call, to the first node that takes the connection. Each can be repeated.
    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        form: &[(&str, &str)],
    ) -> Result<RestResponse> {
        let mut failure = Error::unavailable("Couchbase: no node is known");
        let nodes = self.nodes.lock().management.clone();
        for node in nodes {
            self.throttle.admit().await;
            let request = self.request(method.clone(), &node, path)?;
            match send(if form.is_empty() { request } else { request.form(form) }).await {
                Ok(reply) => return Ok(reply),
                Err(Silence { was_sent, error }) => {
                    // The next call starts with another node.
                    self.nodes.lock().management.sort_by_key(|known| *known == node);
                    failure = error;
                    if was_sent {
                        break;
                    }
                }
            }
        }
        Err(failure)
    }

    /// A resource of the management API, or `None` if there is none.
    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        match self.call(Method::GET, path, &[]).await? {
            RestResponse { status: 404, .. } => Ok(None),
            reply => reply.accepted()?.parsed().map(Some),
        }
    }
}

pub(crate) async fn send(request: RequestBuilder) -> Result<RestResponse, Silence> {
    let response = request.send().await?;
    Ok(RestResponse { status: response.status().as_u16(), text: response.text().await? })
}

fn endpoint(host: &str, port: u64) -> String {
    if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

/// The nodes of a cluster map, by their external addresses if that is how `asked` was reached.
fn nodes(map: &Value, asked: &str, is_secure: bool) -> Nodes {
    let asked_host = asked.rsplit_once(':').map_or(asked, |(host, _)| host);
    let all = map["nodesExt"].as_array().map_or(&[][..], Vec::as_slice);
    let is_external = all.iter().all(|node| node["hostname"] != asked_host)
        && all.iter().any(|node| node["alternateAddresses"]["external"]["hostname"] == asked_host);
    let serving = |service: &str| -> Vec<String> {
        let service = if is_secure { format!("{service}SSL") } else { service.to_owned() };
        let address = |node: &Value| {
            let external =
                if is_external { &node["alternateAddresses"]["external"] } else { &Value::Null };
            let host =
                external["hostname"].as_str().or(node["hostname"].as_str()).unwrap_or(asked_host);
            let port =
                external["ports"][&service].as_u64().or(node["services"][&service].as_u64())?;
            Some(endpoint(host, port))
        };
        all.iter().filter_map(address).collect()
    };
    let others = serving("mgmt").into_iter().filter(|node| node != asked);
    Nodes {
        management: [asked.to_owned()].into_iter().chain(others).collect(),
        query: serving("n1ql"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nodes_are_addressed_on_the_network_that_reached_the_first() {
        let map = json!({"nodesExt": [{
            "hostname": "inner", "services": {"mgmt": 8091, "n1ql": 8093, "n1qlSSL": 18093},
            "alternateAddresses": {"external": {"hostname": "outer", "ports": {"n1ql": 9093}}},
        }]});
        assert_eq!(nodes(&map, "inner:8091", false).query, ["inner:8093"]);
        assert_eq!(nodes(&map, "outer:8091", false).query, ["outer:9093"]);
        assert_eq!(nodes(&map, "outer:18091", true).query, ["outer:18093"]);
        let lone = json!({"nodesExt": [{"services": {"n1ql": 8093}}]});
        assert_eq!(nodes(&lone, "[::1]:8091", false).query, ["[::1]:8093"]);
    }
}

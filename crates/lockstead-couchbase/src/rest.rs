//! The HTTP side of a cluster: which nodes are in it, and calls to the management API.
//!
//! A node that was rebalanced out keeps listening. It takes any password, and says of everything
//! that it does not exist. So the cluster's uuid is pinned, and a node must show it to be believed.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::select_ok;
use lockstead_core::{
    Error, ErrorKind, Result,
    seam::{Password, Throttle},
};
use parking_lot::Mutex;
use reqwest::{Client, Method, RequestBuilder};
use rustls_pki_types::CertificateDer;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    connect::{Address, CONNECT_TIMEOUT},
    denial::{self, login_refused},
    nodes::{Map, Nodes, endpoint},
    tls,
};

/// Shorter than a call's default deadline above the seam, so that the cause can be named.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(25);

const ABOUT: &str = "/pools";
const NODES: &str = "/pools/default/nodeServices";

/// How long a list of nodes is used, so that new ones are known before the old ones have all gone.
const NODES_LIFETIME: Duration = Duration::from_secs(60);

pub(crate) struct Rest {
    client: Client,
    scheme: &'static str,
    pub user: String,
    password: Password,
    /// The endpoints that the URL gave. A name among them may lead to a node that is not known yet.
    seeds: Vec<String>,
    identity: OnceLock<Identity>,
    network: OnceLock<String>,
    nodes: Mutex<Nodes>,
    nodes_sought_at: Mutex<Instant>,
    /// Counts query requests, to spread them over the nodes.
    turn: AtomicUsize,
    is_closed: AtomicBool,
    /// What management calls and statements about indexes pass.
    pub throttle: Throttle,
    /// Whether a collection exists, which every call that opens or suspects it asks.
    pub existence: lockstead_core::seam::SingleFlight<crate::place::Place, bool>,
}

/// What the first node that answered said of its cluster.
struct Identity {
    uuid: String,
    is_enterprise: bool,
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
                403 => ErrorKind::Denied,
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
        let port = address.management_port.into();
        let seeds: Vec<_> =
            address.seeds().await?.iter().map(|host| endpoint(host, port)).collect();
        let trusts_defaults = address.is_secure && authorities.is_empty();
        let trusted =
            if trusts_defaults { tls::public_authorities() } else { authorities.to_vec() };
        let refusal = match Self::connect_trusting(address, &seeds, &trusted, trusts_defaults).await
        {
            Err(error) if trusts_defaults && error.to_string().contains("certificate") => error,
            connected => return connected,
        };
        for seed in &seeds {
            if let Some(capella) = tls::listed_authority(seed, tls::CAPELLA_ROOT).await {
                return Self::connect_trusting(address, &seeds, &[capella], false).await;
            }
        }
        Err(refusal)
    }

    async fn connect_trusting(
        address: &Address,
        seeds: &[String],
        trusted: &[CertificateDer<'static>],
        with_system: bool,
    ) -> Result<Self> {
        let trusted = trusted.to_vec();
        let client = tokio::task::spawn_blocking(move || tls::client(&trusted, with_system)).await;
        let client = client.map_err(|e| Error::unavailable(e.to_string()))?.map_err(|e| {
            Error::invalid(format!(
                "TLS for Couchbase cannot be set up: {}",
                Silence::from(e).error
            ))
        })?;
        let rest = Self {
            client,
            scheme: if address.is_secure { "https" } else { "http" },
            user: address.user.clone(),
            password: address.password.clone(),
            seeds: seeds.to_vec(),
            identity: OnceLock::new(),
            network: address.network.clone().map_or_else(OnceLock::new, OnceLock::from),
            nodes: Mutex::new(Nodes { management: seeds.to_vec(), ..Nodes::default() }),
            nodes_sought_at: Instant::now().into(),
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

    /// Community Edition has no index replicas, and no roles narrower than a bucket.
    pub(crate) fn is_enterprise(&self) -> bool {
        self.identity.get().is_none_or(|identity| identity.is_enterprise)
    }

    /// One quick request, which the budget does not hold up.
    async fn ask(&self, node: &str, path: &str) -> Result<RestResponse> {
        let request = self.request(Method::GET, node, path)?.timeout(CONNECT_TIMEOUT);
        send(request).await.map_err(|Silence { error, .. }| {
            let advice = "check the address, `management_port` and, with TLS, `ca`";
            Error::unavailable(format!("no Couchbase node answered at {node} ({error}); {advice}"))
        })
    }

    /// Whether the node that gave a reply to [`ABOUT`] is in the cluster.
    fn is_member(&self, about: RestResponse) -> Result<bool> {
        let about: Value = about.accepted()?.parsed()?;
        let Some(uuid) = about["uuid"].as_str().filter(|uuid| !uuid.is_empty()) else {
            return Ok(false);
        };
        let first =
            || Identity { uuid: uuid.to_owned(), is_enterprise: about["isEnterprise"] != false };
        Ok(self.identity.get_or_init(first).uuid == uuid)
    }

    /// The nodes as one node knows them, or `None` if it is too busy to say.
    async fn nodes_known_to(&self, node: &str) -> Result<Option<Nodes>> {
        let map = self.ask(node, NODES).await?;
        // Afterwards, since it may be leaving at this moment.
        let about = self.ask(node, ABOUT).await?;
        let json = match self.is_member(about) {
            Ok(true) => map.accepted().and_then(|map| map.parsed()),
            Ok(false) if self.identity.get().is_some() => {
                return Err(Error::unavailable(format!(
                    "Couchbase: {node} has left the cluster, and no other node answered"
                )));
            }
            Ok(false) => {
                return Err(Error::invalid(format!(
                    "the Couchbase node {node} is not part of a cluster; name one that is, or run `couchbase-cli cluster-init`"
                )));
            }
            Err(error) => Err(error),
        };
        let json = match json {
            Err(error) if error.is_transient() => return Ok(None),
            json => json?,
        };
        let map = Map { json: &json, asked: node, is_secure: self.scheme == "https" };
        let network = self.network.get_or_init(|| map.network());
        if !map.has_network(network) {
            return Err(Error::invalid(format!(
                "no Couchbase node has an address on the network `{network}`; correct `network` in the URL"
            )));
        }
        Ok(Some(map.nodes(network)))
    }

    /// Asks the known nodes which nodes there are now.
    pub(crate) async fn find_nodes(&self) -> Result<()> {
        *self.nodes_sought_at.lock() = Instant::now();
        let mut known = self.nodes.lock().management.clone();
        known.extend(
            self.seeds.iter().filter(|seed| !known.contains(seed)).cloned().collect::<Vec<_>>(),
        );
        if known.is_empty() {
            return Err(Error::unavailable("the Couchbase URL leads to no node"));
        }
        let ask = async |place: usize, node: &String| {
            // The later nodes are asked only if the earlier ones are slow to answer.
            tokio::time::sleep(Duration::from_millis(250) * place.min(8) as u32).await;
            match self.nodes_known_to(node).await {
                // No other node would take the password either.
                Err(error) if error.kind() == ErrorKind::Denied => Ok(Err(error)),
                nodes => nodes.map(Ok),
            }
        };
        let (nodes, _) =
            select_ok(known.iter().enumerate().map(|(place, node)| Box::pin(ask(place, node))))
                .await?;
        // A busy management API is no reason not to start: the first query asks again.
        if let Some(nodes) = nodes? {
            *self.nodes.lock() = nodes;
        }
        Ok(())
    }

    /// Looks for nodes again if the list is old. If that fails, the list is still worth trying.
    async fn refresh_nodes(&self) {
        if self.nodes_sought_at.lock().elapsed() > NODES_LIFETIME {
            let _ = self.find_nodes().await;
        }
    }

    /// The data nodes, as last seen.
    pub(crate) fn data_nodes(&self) -> Vec<String> {
        self.nodes.lock().data.clone()
    }

    /// Whether one of some data nodes has left the cluster. Many stalled calls may ask at once.
    pub(crate) async fn has_lost_one_of(&self, earlier: &[String]) -> bool {
        if self.nodes_sought_at.lock().elapsed() > Duration::from_secs(1) {
            let _ = self.find_nodes().await;
        }
        let now = self.data_nodes();
        earlier.iter().any(|node| !now.contains(node))
    }

    /// Keeps requests from a query node that does not answer, until the list is next read.
    pub(crate) fn avoid_query_node(&self, node: &str) {
        self.nodes.lock().query.retain(|known| known != node);
    }

    /// The next query node, in turn.
    pub(crate) async fn query_node(&self) -> Result<String> {
        self.refresh_nodes().await;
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

    /// A management call, to the first node of the cluster that takes it. Each can be repeated.
    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        form: &[(&str, &str)],
    ) -> Result<RestResponse> {
        self.refresh_nodes().await;
        let mut failure = Error::unavailable("Couchbase: no node is known");
        let mut tried = Vec::new();
        let untried = |tried: &[String]| {
            self.nodes.lock().management.iter().find(|node| !tried.contains(node)).cloned()
        };
        while let Some(node) = untried(&tried) {
            self.throttle.admit().await;
            let request = self.request(method.clone(), &node, path)?;
            match send(if form.is_empty() { request } else { request.form(form) }).await {
                Ok(reply) if reply.status == 403 => {
                    return Err(denial::of_management(&self.user, path, form, &reply.text));
                }
                Ok(reply) if self.can_believe(&node, path, &reply).await? => return Ok(reply),
                Ok(_) => {
                    failure = Error::unavailable(format!("Couchbase: {node} has left the cluster"));
                    self.nodes.lock().management.retain(|known| *known != node);
                    self.find_nodes().await?;
                }
                Err(Silence { was_sent, error }) => {
                    // The next call starts with another node.
                    self.nodes.lock().management.sort_by_key(|known| *known == node);
                    failure = error;
                    if was_sent {
                        break;
                    }
                }
            }
            tried.push(node);
        }
        Err(failure)
    }

    /// A node outside any cluster has no buckets, so an answer from inside one needs no check.
    async fn can_believe(&self, node: &str, path: &str, reply: &RestResponse) -> Result<bool> {
        let is_of_bucket = path.starts_with("/pools/default/buckets/") && reply.status != 404;
        if is_of_bucket || reply.status == 401 || reply.status >= 429 {
            return Ok(true);
        }
        self.throttle.admit().await;
        self.is_member(self.ask(node, ABOUT).await?)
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

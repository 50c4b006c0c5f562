//! A simulated Couchbase cluster that unmodified SDKs connect to: on loopback, in memory, with
//! nodes that can be lost.
//!
//! It has only what the adapter uses, and is strict about it: an unknown request fails, roles are
//! enforced, a query needs an eligible index, and indexes lag until a query asks them to catch up.
//! It is a model of the server's documented behaviour, and no evidence of its speed.

mod dump;
mod faults;
mod indexes;
mod kv;
mod management;
mod maps;
mod neighbours;
mod net;
mod nodes;
mod outages;
mod permissions;
mod query;
mod roles;
mod scram;
mod state;

use std::{
    net::Ipv4Addr,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

pub use faults::{Build, Calls, CommitFault, Faults, Version};
use net::{Reservations, Server};
use nodes::{Membership, Node, Ports};
use serde_json::Value;
use state::Cluster;
use tempfile::NamedTempFile;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

/// The `user:password` of the full administrator.
pub const ADMINISTRATOR: &str = "Administrator:password";

/// What every connection shares.
struct Shared {
    cluster: Mutex<Cluster>,
    tls: TlsAcceptor,
    /// How many commits are stopped between staging and writing.
    held: watch::Sender<usize>,
    released: watch::Sender<()>,
}

impl Shared {
    fn cluster(&self) -> MutexGuard<'_, Cluster> {
        self.cluster.lock().unwrap()
    }
}

/// A running cluster. It stops when this is dropped.
pub struct Simulator {
    shared: Arc<Shared>,
    authority: NamedTempFile,
    /// The hosts that its URLs name.
    seeds: Vec<String>,
    /// By node. A stopped node has none.
    servers: Mutex<Vec<Option<Server>>>,
    _ports: Reservations,
}

fn node(host: Ipv4Addr, ports: [Ports; 2], has_data: bool) -> Node {
    let membership = Membership::Active;
    Node { host, internal_host: host, ports, has_data, is_running: true, membership }
}

impl Simulator {
    /// Starts an initialised cluster with no buckets. Node 0 runs every service, and node 1 only
    /// the query service.
    pub fn start() -> Self {
        Self::with_two_nodes(Ipv4Addr::LOCALHOST, "127.0.0.1")
    }

    /// As [`start`](Self::start), but as a client outside Kubernetes sees it: only the nodes'
    /// `external` addresses work, and the URL names a host that the map does not.
    pub fn behind_alternate_addresses() -> Self {
        Self::with_two_nodes(Ipv4Addr::new(127, 0, 0, 254), "localhost")
    }

    /// Starts a cluster whose nodes each run every service. Node 0 is at 127.0.0.1, node 1 at
    /// 127.0.0.2 and so on, all with the same port numbers, and the URL names them all.
    pub fn with_data_nodes(count: usize) -> Self {
        assert!((1..254).contains(&count), "a cluster has 1 to 253 nodes");
        let hosts = Vec::from_iter((1..=count as u8).map(|last| Ipv4Addr::new(127, 0, 0, last)));
        let mut reservations = Reservations::default();
        let ports = reservations.ports(&hosts);
        let nodes = hosts.iter().map(|host| node(*host, ports, true)).collect();
        Self::launch(nodes, hosts.iter().map(Ipv4Addr::to_string).collect(), reservations)
    }

    fn with_two_nodes(internal_host: Ipv4Addr, seed: &str) -> Self {
        let host = Ipv4Addr::LOCALHOST;
        let mut reservations = Reservations::default();
        let nodes = [true, false].map(|has_data| Node {
            internal_host,
            ..node(host, reservations.ports(&[host]), has_data)
        });
        Self::launch(nodes.into(), vec![seed.to_owned()], reservations)
    }

    fn launch(nodes: Vec<Node>, seeds: Vec<String>, ports: Reservations) -> Self {
        let count = nodes.len();
        let (tls, pem) = net::certify(&nodes);
        let authority = NamedTempFile::new().unwrap();
        std::fs::write(&authority, &pem).unwrap();
        let shared = Arc::new(Shared {
            cluster: Mutex::new(Cluster::new(nodes, pem)),
            tls,
            held: watch::Sender::default(),
            released: watch::Sender::default(),
        });
        let servers = (0..count).map(|node| Some(Server::start(&shared, node))).collect();
        Self { shared, authority, seeds, servers: Mutex::new(servers), _ports: ports }
    }

    /// The store's URL, for the administrator.
    pub fn url(&self) -> String {
        self.url_as(ADMINISTRATOR)
    }

    /// The store's URL, for a `user:password`.
    pub fn url_as(&self, login: &str) -> String {
        format!("couchbase://{login}@{}", self.address(false))
    }

    /// The store's URL with TLS, for the administrator. Its last option names the authority to trust.
    pub fn secure_url(&self) -> String {
        let ca = self.authority.path().display();
        format!("couchbases://{ADMINISTRATOR}@{}&ca={ca}", self.address(true))
    }

    /// A URL's seeds and its management port.
    fn address(&self, is_secure: bool) -> String {
        let ports = self.shared.cluster().nodes[0].ports[usize::from(is_secure)];
        let seeds = Vec::from_iter(self.seeds.iter().map(|host| format!("{host}:{}", ports.kv)));
        format!("{}?management_port={}", seeds.join(","), ports.management)
    }

    /// Where the first node's management API and query service listen, as `http://host:port`.
    pub fn endpoints(&self) -> [String; 2] {
        self.endpoints_of(0)
    }

    /// Where a node's management API and query service listen, as `http://host:port`.
    pub fn endpoints_of(&self, node: usize) -> [String; 2] {
        let Node { host, ports: [ports, _], .. } = self.shared.cluster().nodes[node];
        [ports.management, ports.query].map(|port| format!("http://{host}:{port}"))
    }

    /// Changes how the cluster misbehaves.
    pub fn inject(&self, change: impl FnOnce(&mut Faults)) {
        change(&mut self.shared.cluster().faults);
    }

    /// What has been asked of the cluster so far.
    pub fn calls(&self) -> Calls {
        self.shared.cluster().calls.clone()
    }

    /// Each distinct statement since [`forget_calls`](Self::forget_calls), with an object of the
    /// parameters of its first use: `$name` for a named one, and `args` for positional ones.
    ///
    /// If `LOCKSTEAD_STATEMENT_LOG` names a file, each is also appended to that as a line of JSON,
    /// with the statements that created its collection's indexes.
    pub fn statements(&self) -> Vec<(String, Value)> {
        self.shared.cluster().statements.entries.clone()
    }

    /// Starts counting afresh.
    pub fn forget_calls(&self) {
        let mut cluster = self.shared.cluster();
        cluster.calls = Calls::default();
        cluster.statements = Default::default();
    }

    /// Lets every slow, stuck, queued, paused or erring build complete.
    pub fn finish_builds(&self) {
        let mut cluster = self.shared.cluster();
        let indexes =
            cluster.collections.values_mut().flat_map(|collection| &mut collection.indexes);
        indexes.for_each(|index| index.build = Build::Takes(Duration::ZERO));
    }

    /// Resolves once a commit is [held](CommitFault::Hold).
    pub async fn commit_is_held(&self) {
        self.shared.held.subscribe().wait_for(|held| *held > 0).await.unwrap();
    }

    /// Takes held commits past their commit point, with their documents still staged.
    pub fn pass_commit_point(&self) {
        let mut cluster = self.shared.cluster();
        let staged =
            cluster.collections.values_mut().flat_map(|collection| collection.staged.values_mut());
        staged.for_each(|staged| staged.is_abandoned = true);
    }

    /// Lets held commits go on.
    pub fn release_commits(&self) {
        self.shared.released.send_replace(());
    }
}

/// The cluster for a test that any cluster should pass: the real one whose URL is in
/// `LOCKSTEAD_TEST_COUCHBASE`, or else a simulator of the test's own.
pub enum TestCluster {
    /// A real cluster's URL.
    Real(String),
    /// A simulator.
    Simulated(Simulator),
}

impl TestCluster {
    /// Finds or starts the cluster.
    pub fn start() -> Self {
        let url = std::env::var("LOCKSTEAD_TEST_COUCHBASE").ok().filter(|url| !url.is_empty());
        url.map_or_else(|| Self::Simulated(Simulator::start()), Self::Real)
    }

    /// The store's URL.
    pub fn url(&self) -> String {
        match self {
            Self::Real(url) => url.clone(),
            Self::Simulated(simulator) => simulator.url(),
        }
    }
}

//! A simulated Couchbase cluster that unmodified SDKs connect to: one data node and two query
//! nodes, on loopback, in memory.
//!
//! It has only what the adapter uses, and is strict about it: an unknown request fails, roles are
//! enforced, a query needs an eligible index, and indexes lag until a query asks them to catch up.
//! It is a model of the server's documented behaviour, and no evidence of its speed.

mod dump;
mod faults;
mod indexes;
mod kv;
mod management;
mod net;
mod query;
mod roles;
mod scram;
mod state;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

pub use faults::{Build, Calls, CommitFault, Faults};
use state::Cluster;
use tempfile::NamedTempFile;
use tokio::sync::{oneshot, watch};

/// The `user:password` of the full administrator.
pub const ADMINISTRATOR: &str = "Administrator:password";

/// What every connection shares.
struct Shared {
    cluster: Mutex<Cluster>,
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
    _stop: oneshot::Sender<()>,
}

impl Simulator {
    /// Starts an initialised cluster with no buckets, on a thread of its own.
    pub fn start() -> Self {
        let listeners = net::Listeners::bind();
        let authority = NamedTempFile::new().unwrap();
        std::fs::write(&authority, &listeners.authority).unwrap();
        let cluster = Mutex::new(Cluster::new(listeners.ports()));
        let shared = Arc::new(Shared {
            cluster,
            held: watch::Sender::default(),
            released: watch::Sender::default(),
        });
        let (stop, stopped) = oneshot::channel();
        let served = Arc::clone(&shared);
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                listeners.serve(&served);
                let _ = stopped.await;
            });
        });
        Self { shared, authority, _stop: stop }
    }

    /// The store's URL, for the administrator.
    pub fn url(&self) -> String {
        self.url_as(ADMINISTRATOR)
    }

    /// The store's URL, for a `user:password`.
    pub fn url_as(&self, login: &str) -> String {
        let ports = self.shared.cluster().ports[0];
        format!(
            "couchbase://{login}@127.0.0.1:{}?management_port={}",
            ports.kv, ports.management[0]
        )
    }

    /// The store's URL with TLS, for the administrator. Its last option names the authority to trust.
    pub fn secure_url(&self) -> String {
        let ports = self.shared.cluster().ports[1];
        let ca = self.authority.path().display();
        format!(
            "couchbases://{ADMINISTRATOR}@127.0.0.1:{}?management_port={}&ca={ca}",
            ports.kv, ports.management[0]
        )
    }

    /// Where the management API and the first query service listen, as `http://host:port`.
    pub fn endpoints(&self) -> [String; 2] {
        let ports = self.shared.cluster().ports[0];
        [ports.management[0], ports.query[0]].map(|port| format!("http://127.0.0.1:{port}"))
    }

    /// Changes how the cluster misbehaves.
    pub fn inject(&self, change: impl FnOnce(&mut Faults)) {
        change(&mut self.shared.cluster().faults);
    }

    /// What has been asked of the cluster so far.
    pub fn calls(&self) -> Calls {
        self.shared.cluster().calls.clone()
    }

    /// Starts counting afresh.
    pub fn forget_calls(&self) {
        self.shared.cluster().calls = Calls::default();
    }

    /// Lets every slow, stuck, queued or paused build complete.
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

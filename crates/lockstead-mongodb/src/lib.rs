//! Lockstead's MongoDB back end, on the official driver. It needs a replica set, 6.0 or later.
//!
//! Whatever the URL says, reads go to the primary and writes wait for a journalled majority.
//! Users' documents get no extra fields: a revision is a hash of the content.

mod admin;
mod commit;
mod connect;
mod convert;
mod documents;
mod error;
mod filter;
mod index;
mod load;
mod observe;
mod register;
mod scan;
mod side_index;
mod stalled;
mod update;
mod user;

use bson::RawDocumentBuf;
use lockstead_core::{
    Environment, Namespace, Result,
    seam::{Backend, FenceTurns, SharedLooks, Throttle},
};
use mongodb::{Client, Collection, Database, options::WriteConcern};

/// A MongoDB replica set.
pub struct MongoBackend {
    client: Client,
    fence_turns: FenceTurns,
    probes: SharedLooks<String, side_index::Probe>,
    idle_transactions: SharedLooks<(), Vec<bson::Document>>,
    throttle: Throttle,
    is_closed: tokio::sync::watch::Sender<bool>,
}

impl MongoBackend {
    /// Connects to a `mongodb://` or `mongodb+srv://` URL, and checks within seconds that the
    /// server is there, accepts the credentials and is a replica set.
    pub async fn connect(url: &str) -> Result<Self> {
        let client = connect::connect(url).await?;
        Ok(Self {
            client,
            fence_turns: Default::default(),
            probes: Default::default(),
            idle_transactions: Default::default(),
            throttle: Throttle::default(),
            is_closed: Default::default(),
        })
    }

    fn database(&self, namespace: &Namespace) -> Database {
        self.client.database(&format!("{}{}", namespace.service, suffix(&namespace.environment)))
    }

    fn collection(&self, namespace: &Namespace, name: &str) -> Collection<RawDocumentBuf> {
        self.database(namespace).collection(name)
    }
}

#[async_trait::async_trait]
impl Backend for MongoBackend {
    async fn close(&self) {
        // The driver waits until no request is in flight, which two change streams never allow.
        self.is_closed.send_replace(true);
        // Without `immediate`, the driver would wait for every stream that a caller still holds.
        self.client.clone().shutdown().immediate(true).await;
    }
}

/// What an environment adds to its service's name. No service's name has a tilde.
fn suffix(environment: &Environment) -> String {
    environment.tag().map(|tag| format!("~{tag}")).unwrap_or_default()
}

fn durable() -> WriteConcern {
    let mut concern = WriteConcern::majority();
    concern.journal = Some(true);
    concern
}

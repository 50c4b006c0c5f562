//! Lockstead's MongoDB back end, on the official driver. It needs a replica set, 6.0 or later.
//!
//! Whatever the URL says, reads go to the primary and writes wait for a journalled majority.
//! Users' documents get no extra fields: a revision is a hash of the content.

#![warn(missing_debug_implementations, unnameable_types)]

mod admin;
mod bulk;
mod commit;
mod connect;
mod convert;
mod documents;
mod driver_fence;
mod error;
mod filter;
mod group;
mod index;
mod link;
mod load;
mod lookup;
mod observe;
mod record_batch;
mod register;
mod scan;
mod side_index;
mod stalled;
mod statement;
mod transaction;
mod url;
mod user;

use bson::RawDocumentBuf;
use lockstead_core::{
    Environment, Namespace, Result,
    seam::{Backend, DriverFence, FenceTurns, SingleFlight, Throttle},
};
/// The driver.
pub use mongodb;
use mongodb::{Collection, Database};
use parking_lot::Mutex;

pub use crate::driver_fence::fence_transaction;
use crate::link::Link;

/// A collection, which serves here only to name one.
type Target = Collection<RawDocumentBuf>;

/// A MongoDB replica set.
pub struct MongoBackend {
    link: Link,
    fence_turns: FenceTurns,
    probes: scan::Probes,
    idle_transactions: SingleFlight<(), Vec<bson::Document>>,
    /// The collection that was last found fit for a bulk load.
    loadable: Mutex<Option<mongodb::Namespace>>,
    throttle: Throttle,
}

impl std::fmt::Debug for MongoBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MongoBackend").finish_non_exhaustive()
    }
}

impl MongoBackend {
    /// Connects to a `mongodb://` or `mongodb+srv://` URL, and checks that the server is there,
    /// accepts the credentials and is a replica set. That takes seconds, or the rest of an election.
    pub async fn connect(url: &str) -> Result<Self> {
        Ok(Self {
            link: connect::connect(url).await?,
            fence_turns: Default::default(),
            probes: Default::default(),
            idle_transactions: Default::default(),
            loadable: Default::default(),
            throttle: Throttle::default(),
        })
    }

    fn database(&self, namespace: &Namespace) -> Database {
        let name = format!("{}{}", namespace.service, suffix(&namespace.environment));
        self.link.client().database(&name)
    }

    fn collection(&self, namespace: &Namespace, name: &str) -> Target {
        self.database(namespace).collection(name)
    }
}

#[async_trait::async_trait]
impl Backend for MongoBackend {
    async fn driver_fence(
        &self,
        namespace: &Namespace,
        key: &str,
        session: bson::Uuid,
    ) -> Result<DriverFence> {
        self.admit_session(namespace, key, session).await
    }

    async fn close(&self) {
        self.link.close().await;
    }
}

/// What an environment adds to its service's name. No service's name has a tilde.
fn suffix(environment: &Environment) -> String {
    environment.tag().map(|tag| format!("~{tag}")).unwrap_or_default()
}

fn database_of(target: &Target) -> Database {
    target.client().database(&target.namespace().db)
}

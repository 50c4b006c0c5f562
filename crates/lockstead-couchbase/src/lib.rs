//! Lockstead's Couchbase back end, for Server 7.0 or later. It is tested against a simulator, and
//! has not yet met a real server.
//!
//! Documents and records go through the official SDK. Management calls and SQL++ go through a small
//! REST client, because the SDK can neither keep a transaction on one query node nor report a
//! query's error code or an index's progress.

#![warn(missing_debug_implementations, unnameable_types)]

mod admin;
mod commit;
mod connect;
mod create;
mod denial;
mod documents;
mod keys;
mod kv;
mod layout;
mod load;
mod nodes;
mod notices;
mod place;
mod query;
mod register;
mod rest;
mod scan;
mod sdk;
mod spelling;
mod tls;
mod transaction;

use std::sync::Arc;

use lockstead_core::{
    Result,
    seam::{Backend, Capabilities},
};

/// A Couchbase cluster. Clones share its connections.
#[derive(Clone)]
pub struct CouchbaseBackend {
    rest: Arc<rest::Rest>,
    sdk: Arc<sdk::Sdk>,
    layout: Arc<layout::Layout>,
    fence_turns: Arc<lockstead_core::seam::FenceTurns>,
    last_cluster: Arc<tokio::sync::Mutex<Option<(std::time::Instant, admin::Cluster)>>>,
    /// Keeps the first locks of a process from all creating their namespace at once.
    provisioning: Arc<tokio::sync::Mutex<()>>,
}

impl std::fmt::Debug for CouchbaseBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CouchbaseBackend").finish_non_exhaustive()
    }
}

impl CouchbaseBackend {
    /// Connects to a `couchbase://` or `couchbases://` URL, and checks within seconds that the
    /// cluster is there and accepts the credentials.
    pub async fn connect(url: &str) -> Result<Self> {
        let address = connect::Address::parse(url)?;
        let authorities = address.authorities().await?;
        let rest = Arc::new(rest::Rest::connect(&address, &authorities).await?);
        let sdk = Arc::new(sdk::Sdk::new(address, authorities));
        Ok(Self {
            rest,
            sdk,
            layout: Arc::default(),
            fence_turns: Arc::default(),
            last_cluster: Arc::default(),
            provisioning: Arc::default(),
        })
    }
}

#[async_trait::async_trait]
impl Backend for CouchbaseBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            has_bson_types: false,
            has_management_api: true,
            has_round_trips: true,
            narrows_indexes: true,
            needs_namespaces: true,
        }
    }

    async fn close(&self) {
        self.rest.close();
        self.sdk.close().await;
    }
}

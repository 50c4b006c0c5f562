//! The SDK's connections, and the collections that have answered over them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use couchbase::{
    authenticator::PasswordAuthenticator,
    bucket::Bucket,
    cluster::Cluster,
    collection::Collection,
    options::cluster_options::{ClusterOptions, OrphanReporterOptions, TlsOptions},
    retry::{
        BestEffortRetryStrategy, ExponentialBackoffCalculator, RetryAction, RetryReason,
        RetryRequest, RetryStrategy,
    },
};
use lockstead_core::{Error, Result};
use parking_lot::Mutex;
use rustls_pki_types::CertificateDer;
use tokio::time::timeout;

use crate::{
    CouchbaseBackend,
    connect::{Address, CONNECT_TIMEOUT},
    kv::{Kv, Opened, of_read},
    place::Place,
    rest::Rest,
};

/// The SDK's connections, made on first use.
pub(crate) struct Sdk {
    address: Address,
    authorities: Vec<CertificateDer<'static>>,
    link: tokio::sync::Mutex<Link>,
    /// The collections that have answered.
    open: Mutex<HashMap<Place, Kv>>,
}

/// The SDK's view of a cluster.
pub(crate) struct Connected {
    cluster: Cluster,
    /// The data nodes that there were when it was made.
    pub data_nodes: Vec<String>,
}

enum Link {
    Unused,
    Up(Arc<Connected>, HashMap<String, Bucket>),
    Closed,
}

/// The SDK would retry until a lock is released, which stalls a read and leaves a write in doubt.
#[derive(Debug, Default)]
struct RetryUnlessLocked(BestEffortRetryStrategy<ExponentialBackoffCalculator>);

impl RetryStrategy for RetryUnlessLocked {
    fn retry_after(&self, request: &RetryRequest, reason: &RetryReason) -> Option<RetryAction> {
        match reason {
            RetryReason::KvLocked => None,
            _ => self.0.retry_after(request, reason),
        }
    }
}

impl Sdk {
    pub(crate) fn new(address: Address, authorities: Vec<CertificateDer<'static>>) -> Self {
        Self { address, authorities, link: Link::Unused.into(), open: Mutex::default() }
    }

    pub(crate) async fn close(&self) {
        *self.link.lock().await = Link::Closed;
        self.open.lock().clear();
    }

    /// Makes the next use of a scope look first whether its collection exists.
    pub(crate) fn forget_scope_of(&self, place: &Place) {
        self.open
            .lock()
            .retain(|open, _| (&open.bucket, &open.scope) != (&place.bucket, &place.scope));
    }

    /// Gives up some connections, so that the next call makes new ones. Calls under way keep the old.
    pub(crate) async fn abandon(&self, connected: &Arc<Connected>) {
        let mut link = self.link.lock().await;
        if matches!(&*link, Link::Up(current, _) if Arc::ptr_eq(current, connected)) {
            *link = Link::Unused;
        }
        self.open.lock().retain(|_, kv| !kv.uses(connected));
    }

    async fn collection(&self, rest: &Rest, place: &Place) -> Result<(Arc<Connected>, Collection)> {
        let mut link = self.link.lock().await;
        if matches!(*link, Link::Unused) {
            let Address { user, password, connection_string, network, .. } = &self.address;
            let network =
                network.as_ref().map(|name| format!("?network={name}")).unwrap_or_default();
            let connection_string = format!("{connection_string}{network}");
            let mut options =
                ClusterOptions::new(PasswordAuthenticator::new(user, password.expose()).into())
                    .default_retry_strategy(Arc::new(RetryUnlessLocked::default()))
                    .orphan_reporter_options(OrphanReporterOptions::new().enabled(false));
            if !self.authorities.is_empty() {
                options = options
                    .tls_options(TlsOptions::new().add_ca_certificates(self.authorities.clone()));
            }
            let data_nodes = rest.data_nodes();
            let cluster = timeout(
                2 * CONNECT_TIMEOUT,
                Box::pin(Cluster::connect(&connection_string, options)),
            )
            .await;
            let cluster = cluster.map_err(|_| {
                Error::unavailable(
                    "Couchbase: no node answered on its key-value port; check the port in the URL",
                )
            })?;
            let cluster = cluster.map_err(|e| of_read(&e))?;
            *link = Link::Up(Connected { cluster, data_nodes }.into(), HashMap::new());
        }
        let Link::Up(connected, buckets) = &mut *link else {
            return Err(Error::invalid("the store is closed"));
        };
        let bucket = buckets
            .entry(place.bucket.clone())
            .or_insert_with(|| connected.cluster.bucket(&place.bucket));
        Ok((Arc::clone(connected), bucket.scope(&place.scope).collection(&place.collection)))
    }

    /// Waits for a collection to answer a read, so that a write that never left is not reported as of
    /// unknown outcome.
    ///
    /// In the SDK, the first call on a collection looks up its id for all others, and if that call is
    /// dropped they wait for ever. So these reads run to their end on tasks of their own.
    async fn probe(self: Arc<Self>, rest: Arc<Rest>, place: Place) -> Result<Kv> {
        let (connected, collection) = self.collection(&rest, &place).await?;
        let sdk = Arc::downgrade(&self);
        let kv = Kv::new(Opened {
            connected: Arc::clone(&connected),
            collection,
            place: place.clone(),
            rest,
            sdk,
        });
        // Repeated, because the SDK's first call on a bucket can miss its wake-up.
        for limit in [1, 2, 4, 8].map(Duration::from_secs) {
            let reader = kv.clone();
            let read = tokio::spawn(async move { reader.read("lockstead%probe").await });
            if let Ok(Ok(read)) = timeout(limit, read).await {
                read?;
                if !matches!(*self.link.lock().await, Link::Closed) {
                    self.open.lock().insert(place, kv.clone());
                }
                return Ok(kv);
            }
        }
        // Any call looks the id up again once the collection has been made anew, and may have been
        // dropped then. Only new connections mend that.
        self.abandon(&connected).await;
        Err(Error::unavailable(format!("Couchbase: the data service does not answer for {place}")))
    }
}

impl CouchbaseBackend {
    /// A collection that answers, or `None` if it or its bucket does not exist.
    pub(crate) async fn open(&self, place: &Place) -> Result<Option<Kv>> {
        if let Some(kv) = self.sdk.open.lock().get(place) {
            return Ok(Some(kv.clone()));
        }
        if !self.rest.has(place).await? {
            return Ok(None);
        }
        let probe = Arc::clone(&self.sdk).probe(Arc::clone(&self.rest), place.clone());
        tokio::spawn(probe).await.map_err(|e| Error::unavailable(e.to_string()))?.map(Some)
    }
}

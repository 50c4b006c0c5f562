//! Key-value operations through the SDK, which retries for ever where it should give up. Here each
//! one ends, and names its cause.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use couchbase::{
    authenticator::PasswordAuthenticator,
    bucket::Bucket,
    cluster::Cluster,
    collection::Collection,
    durability_level::DurabilityLevel,
    error::{Error as SdkError, ErrorKind as Cause},
    options::{
        cluster_options::{ClusterOptions, OrphanReporterOptions, TlsOptions},
        kv_options::{InsertOptions, RemoveOptions, ReplaceOptions, UpsertOptions},
    },
    subdoc::lookup_in_specs::{ExistsSpecOptions, LookupInSpec},
};
use lockstead_core::{Error, ErrorKind, Result, Revision, seam::driven};
use rustls_pki_types::CertificateDer;
use tokio::time::timeout;

use crate::{
    CouchbaseBackend,
    connect::{Address, CONNECT_TIMEOUT},
    locked,
    place::Place,
    rest::{self, CALL_TIMEOUT, Rest},
};

/// What every SDK, Spring's included, marks JSON with.
pub(crate) const JSON_FLAGS: u32 = 0x0200_0000;

/// A majority alone is only memory, so the lone node of a small cluster could lose it in a crash.
const DURABLE: DurabilityLevel = DurabilityLevel::MAJORITY_AND_PERSIST_ACTIVE;

/// The extended attribute in which a transaction stages a document's next state.
const STAGING: &str = "txn";

/// How long an operation runs before we ask whether its collection is still there.
const SUSPICION: Duration = Duration::from_secs(2);

/// The SDK's connections, made on first use.
pub(crate) struct Sdk {
    address: Address,
    authorities: Vec<CertificateDer<'static>>,
    link: tokio::sync::Mutex<Link>,
    /// The collections that have answered.
    open: Mutex<HashMap<Place, Kv>>,
}

enum Link {
    Unused,
    Up(Cluster, HashMap<String, Bucket>),
    Closed,
}

impl Sdk {
    pub(crate) fn new(address: Address, authorities: Vec<CertificateDer<'static>>) -> Self {
        Self { address, authorities, link: Link::Unused.into(), open: Mutex::default() }
    }

    pub(crate) async fn close(&self) {
        *self.link.lock().await = Link::Closed;
        locked(&self.open).clear();
    }

    /// Makes the next use of a scope look first whether its collection exists.
    pub(crate) fn forget_scope_of(&self, place: &Place) {
        locked(&self.open)
            .retain(|open, _| (&open.bucket, &open.scope) != (&place.bucket, &place.scope));
    }

    async fn collection(&self, place: &Place) -> Result<Collection> {
        let mut link = self.link.lock().await;
        if matches!(*link, Link::Unused) {
            let Address { user, password, connection_string, .. } = &self.address;
            let mut options =
                ClusterOptions::new(PasswordAuthenticator::new(user, password.expose()).into())
                    .orphan_reporter_options(OrphanReporterOptions::new().enabled(false));
            if !self.authorities.is_empty() {
                options = options
                    .tls_options(TlsOptions::new().add_ca_certificates(self.authorities.clone()));
            }
            let cluster = timeout(
                2 * CONNECT_TIMEOUT,
                Box::pin(Cluster::connect(connection_string, options)),
            )
            .await;
            let cluster = cluster.map_err(|_| {
                Error::unavailable(
                    "Couchbase: no node answered on its key-value port; check the port in the URL",
                )
            })?;
            *link = Link::Up(cluster.map_err(|e| of_read(&e))?, HashMap::new());
        }
        let Link::Up(cluster, buckets) = &mut *link else {
            return Err(Error::invalid("the store is closed"));
        };
        let bucket =
            buckets.entry(place.bucket.clone()).or_insert_with(|| cluster.bucket(&place.bucket));
        Ok(bucket.scope(&place.scope).collection(&place.collection))
    }
}

impl CouchbaseBackend {
    /// A collection that answers, or `None` if it or its bucket does not exist.
    pub(crate) async fn open(&self, place: &Place) -> Result<Option<Kv>> {
        if let Some(kv) = locked(&self.sdk.open).get(place) {
            return Ok(Some(kv.clone()));
        }
        if !self.rest.has_now(place).await? {
            return Ok(None);
        }
        let (sdk, wanted) = (Arc::clone(&self.sdk), place.clone());
        let collection = driven(async move { sdk.collection(&wanted).await }).await?;
        let kv = Kv(Arc::new(Opened {
            collection,
            place: place.clone(),
            rest: Arc::clone(&self.rest),
            sdk: Arc::downgrade(&self.sdk),
        }));
        // A read first, so that a write that never left is not reported as of unknown outcome. It
        // is repeated because the SDK's first call on a bucket can miss its wake-up.
        for patience in [1, 2, 4, 8].map(Duration::from_secs) {
            if let Ok(read) = timeout(patience, kv.read("lockstead%probe")).await {
                read?;
                locked(&self.sdk.open).insert(place.clone(), kv.clone());
                return Ok(Some(kv));
            }
        }
        Err(Error::unavailable(format!("Couchbase: the data service does not answer for {place}")))
    }
}

/// A document as the data service has it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stored {
    pub cas: u64,
    pub bytes: Vec<u8>,
    /// Whether a transaction is about to overwrite it, whatever is written meanwhile.
    pub is_staged: bool,
}

impl Stored {
    /// A staged document has one CAS before and after its transaction's commit point, so its
    /// revision has a hash of the body as well.
    pub(crate) fn revision(&self) -> Revision {
        let mut upper = [0; 8];
        if self.is_staged {
            upper.copy_from_slice(&blake3::hash(&self.bytes).as_bytes()[..8]);
        }
        Revision((u128::from(u64::from_le_bytes(upper)) << 64) | u128::from(self.cas))
    }
}

/// One collection.
#[derive(Clone)]
pub(crate) struct Kv(Arc<Opened>);

struct Opened {
    collection: Collection,
    place: Place,
    rest: Arc<Rest>,
    sdk: std::sync::Weak<Sdk>,
}

/// Why an operation has no result.
pub(crate) enum Miss {
    /// The document is absent, present or changed, against expectation.
    Lost,
    /// The collection is gone.
    Dropped,
    Failed(Error),
}

impl Kv {
    pub(crate) fn place(&self) -> &Place {
        &self.0.place
    }

    pub(crate) fn sdk(&self) -> &Collection {
        &self.0.collection
    }

    /// Runs an operation under a deadline. A failure is reported as a write's if `writes`.
    pub(crate) async fn run<T>(
        &self,
        writes: bool,
        operation: impl Future<Output = Result<T, SdkError>>,
    ) -> Result<T, Miss> {
        let Opened { place, rest, sdk, .. } = &*self.0;
        let is_dropped = async || {
            let is_dropped = rest.has_now(place).await == Ok(false);
            sdk.upgrade().filter(|_| is_dropped).inspect(|sdk| sdk.forget_scope_of(place));
            is_dropped
        };
        let dropped = async {
            tokio::time::sleep(SUSPICION).await;
            while !Box::pin(is_dropped()).await {
                tokio::time::sleep(SUSPICION).await;
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = timeout(CALL_TIMEOUT, operation) => outcome,
            () = dropped => return Err(Miss::Dropped),
        };
        let error = match outcome {
            Ok(Ok(result)) => return Ok(result),
            Ok(Err(error)) => match error.kind() {
                Cause::DocumentNotFound | Cause::DocumentExists | Cause::CasMismatch => {
                    return Err(Miss::Lost);
                }
                // That is all that the SDK says of a bucket that is gone.
                Cause::OtherFailure(_) if Box::pin(is_dropped()).await => {
                    return Err(Miss::Dropped);
                }
                _ => of_read(&error),
            },
            Err(_) => Error::unavailable(format!(
                "Couchbase: the data service did not answer for {place}"
            )),
        };
        Err(Miss::Failed(if writes && error.is_transient() {
            Error::outcome_unknown(error)
        } else {
            error
        }))
    }

    pub(crate) async fn read(&self, id: &str) -> Result<Option<Stored>> {
        let specs = [
            LookupInSpec::exists(STAGING, ExistsSpecOptions::new().xattr(true)),
            LookupInSpec::get("", None),
        ];
        let found = match self.run(false, Box::pin(self.sdk().lookup_in(id, &specs, None))).await {
            Ok(found) => found,
            Err(Miss::Lost | Miss::Dropped) => return Ok(None),
            Err(Miss::Failed(error)) => return Err(error),
        };
        Ok(Some(Stored {
            cas: found.cas(),
            bytes: found.content_as_raw(1).map_err(|e| of_read(&e))?.into(),
            is_staged: found.exists(0).map_err(|e| of_read(&e))?,
        }))
    }

    async fn write<T>(
        &self,
        operation: impl Future<Output = Result<T, SdkError>>,
    ) -> Result<Option<T>> {
        match self.run(true, operation).await {
            Ok(result) => Ok(Some(result)),
            Err(Miss::Lost) => Ok(None),
            Err(Miss::Dropped) => Err(self.place().missing()),
            Err(Miss::Failed(error)) => Err(error),
        }
    }

    /// Durably creates a document, or replaces the one with the given CAS. Returns the new CAS, or
    /// `None` if the document was not as expected.
    pub(crate) async fn put(&self, id: &str, over: Option<u64>, json: &str) -> Result<Option<u64>> {
        let written = match over {
            // To the server, zero means any CAS.
            Some(0) => None,
            Some(cas) => {
                let options =
                    ReplaceOptions::new().cas(cas).preserve_expiry(true).durability_level(DURABLE);
                self.write(Box::pin(self.sdk().replace_raw(
                    id,
                    json.as_bytes(),
                    JSON_FLAGS,
                    options,
                )))
                .await?
            }
            None => {
                let options = InsertOptions::new().durability_level(DURABLE);
                self.write(Box::pin(self.sdk().insert_raw(
                    id,
                    json.as_bytes(),
                    JSON_FLAGS,
                    options,
                )))
                .await?
            }
        };
        Ok(written.map(|written| written.cas()))
    }

    /// Durably writes a document that no transaction ever touches.
    pub(crate) async fn overwrite(&self, id: &str, json: &str) -> Result<()> {
        let options = UpsertOptions::new().durability_level(DURABLE);
        self.write(Box::pin(self.sdk().upsert_raw(id, json.as_bytes(), JSON_FLAGS, options)))
            .await
            .map(drop)
    }

    /// Durably deletes the document with the given CAS, and says whether that was there.
    pub(crate) async fn remove(&self, id: &str, cas: u64) -> Result<bool> {
        let options = RemoveOptions::new().cas(cas).durability_level(DURABLE);
        Ok(self.write(Box::pin(self.sdk().remove(id, options))).await?.is_some())
    }
}

fn of_read(error: &SdkError) -> Error {
    let (kind, message) = match error.kind() {
        Cause::AuthenticationFailure => return rest::denied("the data service refused access"),
        Cause::DurabilityImpossible => (
            ErrorKind::Invalid,
            "the bucket has too few nodes for its replicas, so no write is durable; add nodes, or give it 0 replicas".to_owned(),
        ),
        Cause::DurabilityLevelNotAvailable => (ErrorKind::Invalid, "the bucket cannot persist writes; use one of type `couchbase`".to_owned()),
        Cause::DurabilityAmbiguous => (ErrorKind::Unavailable, "a majority did not confirm the write".to_owned()),
        cause @ (Cause::ValueTooLarge | Cause::InvalidArgument(_) | Cause::ClusterDropped) => (ErrorKind::Invalid, cause.to_string()),
        cause => (ErrorKind::Unavailable, cause.to_string()),
    };
    Error::new(kind, format!("Couchbase: {message}"))
}

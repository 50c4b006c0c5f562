//! Key-value operations through the SDK, which retries for ever where it should give up. Here each
//! one ends, and names its cause.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use couchbase::{
    cluster::Cluster,
    collection::Collection,
    durability_level::DurabilityLevel,
    error::{Error as SdkError, ErrorKind as Cause},
    options::kv_options::{InsertOptions, RemoveOptions, ReplaceOptions, UpsertOptions},
    subdoc::lookup_in_specs::{ExistsSpecOptions, LookupInSpec},
};
use lockstead_core::{Error, ErrorKind, Result, Revision, seam::driven};
use tokio::time::timeout;

use crate::{
    place::Place,
    rest::{self, CALL_TIMEOUT, Rest},
    sdk::Sdk,
};

/// What every SDK, Spring's included, marks JSON with.
pub(crate) const JSON_FLAGS: u32 = 0x0200_0000;

/// A majority alone is only memory, so the lone node of a small cluster could lose it in a crash.
const DURABLE: DurabilityLevel = DurabilityLevel::MAJORITY_AND_PERSIST_ACTIVE;

/// The extended attribute in which a transaction stages a document's next state.
const STAGING: &str = "txn";

/// How long an operation runs before we ask whether its collection is still there.
const SUSPICION: Duration = Duration::from_secs(2);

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

pub(crate) struct Opened {
    /// Keeps its connections open.
    pub _cluster: Arc<Cluster>,
    pub collection: Collection,
    pub place: Place,
    pub rest: Arc<Rest>,
    pub sdk: Weak<Sdk>,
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
    pub(crate) fn new(opened: Opened) -> Self {
        Self(Arc::new(opened))
    }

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
            let is_dropped = rest.has(place).await == Ok(false);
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
            Err(_) => {
                sdk.upgrade().inspect(|sdk| sdk.forget(place));
                Error::unavailable(format!(
                    "Couchbase: the data service did not answer for {place}"
                ))
            }
        };
        Err(Miss::Failed(if writes && error.is_transient() {
            Error::outcome_unknown(error)
        } else {
            error
        }))
    }

    /// On a task of its own: a read that is left unpolled could keep the SDK's turn at a socket.
    pub(crate) async fn read(&self, id: &str) -> Result<Option<Stored>> {
        let kv = self.clone();
        let id = id.to_owned();
        driven(async move { kv.look_up(&id).await }).await
    }

    async fn look_up(&self, id: &str) -> Result<Option<Stored>> {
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

pub(crate) fn of_read(error: &SdkError) -> Error {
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
    Error::new(kind, format!("Couchbase: {message}")).with_source(error.clone())
}

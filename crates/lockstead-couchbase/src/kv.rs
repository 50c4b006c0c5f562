//! Key-value operations through the SDK, which retries for ever where it should give up. Here each
//! one ends, and names its cause.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use couchbase::{
    collection::Collection,
    durability_level::DurabilityLevel,
    error::{Error as SdkError, ErrorKind as Cause},
    options::kv_options::{
        InsertOptions, LookupInOptions, RemoveOptions, ReplaceOptions, UpsertOptions,
    },
    subdoc::lookup_in_specs::{ExistsSpecOptions, LookupInSpec},
};
use lockstead_core::{Error, ErrorKind, Result, Revision, seam::driven};
use tokio::time::timeout;

use crate::{
    denial,
    place::Place,
    rest::{CALL_TIMEOUT, Rest},
    sdk::{Connected, Sdk},
};

/// What every SDK, Spring's included, marks JSON with.
pub(crate) const JSON_FLAGS: u32 = 0x0200_0000;

/// A majority alone is only memory, so the lone node of a small cluster could lose it in a crash.
const DURABLE: DurabilityLevel = DurabilityLevel::MAJORITY_AND_PERSIST_ACTIVE;

/// The extended attribute in which a transaction stages a document's next state.
const STAGING: &str = "txn";

/// What a locked document gives as its CAS.
const HIDDEN_CAS: u64 = u64::MAX;

/// How long an operation runs before we ask whether its collection and the nodes are still there.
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
    /// Whether another program holds it with `getAndLock`.
    pub(crate) fn is_locked(&self) -> bool {
        self.cas == HIDDEN_CAS
    }

    /// The CAS. A locked document hides that, and a staged one has one CAS before and after its
    /// transaction's commit point, so their revisions have a hash of the body as well.
    pub(crate) fn revision(&self) -> Revision {
        if self.is_staged || self.is_locked() {
            self.hashed(self.cas)
        } else {
            Revision(self.cas.into())
        }
    }

    /// Whether it is unchanged since a revision was read. One that was read under a lock holds for
    /// as long as the body is the same.
    pub(crate) fn is_at(&self, revision: Revision) -> bool {
        revision == self.revision() || revision == self.hashed(HIDDEN_CAS)
    }

    fn hashed(&self, cas: u64) -> Revision {
        let mut upper = [0; 8];
        upper.copy_from_slice(&blake3::hash(&self.bytes).as_bytes()[..8]);
        Revision((u128::from(u64::from_le_bytes(upper)) << 64) | u128::from(cas))
    }
}

/// One collection.
#[derive(Clone)]
pub(crate) struct Kv(Arc<Opened>);

pub(crate) struct Opened {
    pub connected: Arc<Connected>,
    pub collection: Collection,
    pub place: Place,
    pub rest: Arc<Rest>,
    pub sdk: Weak<Sdk>,
}

/// Why an operation has no result.
pub(crate) enum Miss {
    /// The document is absent, present or changed, against expectation.
    Lost,
    /// Another program holds the document with `getAndLock`.
    Locked,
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

    pub(crate) fn uses(&self, connected: &Arc<Connected>) -> bool {
        Arc::ptr_eq(&self.0.connected, connected)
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
        let Opened { connected, place, rest, sdk, .. } = &*self.0;
        let is_dropped = async || {
            let is_dropped = rest.has(place).await == Ok(false);
            sdk.upgrade().filter(|_| is_dropped).inspect(|sdk| sdk.forget_scope_of(place));
            is_dropped
        };
        let dropped = once_stalled_and(is_dropped);
        // The SDK can wait for ever to ask a dead node for the new map.
        let node_lost = once_stalled_and(|| rest.has_lost_one_of(&connected.data_nodes));
        let outcome = tokio::select! {
            biased;
            outcome = timeout(CALL_TIMEOUT, operation) => outcome.ok(),
            () = node_lost => None,
            () = dropped => return Err(Miss::Dropped),
        };
        let error = match outcome {
            Some(Ok(result)) => return Ok(result),
            Some(Err(error)) => match error.kind() {
                Cause::DocumentNotFound | Cause::DocumentExists | Cause::CasMismatch => {
                    return Err(Miss::Lost);
                }
                Cause::DocumentLocked => return Err(Miss::Locked),
                // That is all that the SDK says of a bucket that is gone.
                Cause::OtherFailure(_) if Box::pin(is_dropped()).await => {
                    return Err(Miss::Dropped);
                }
                Cause::AuthenticationFailure => {
                    let role = if writes { "data_writer" } else { "data_reader" };
                    denial::lacks_role(&rest.user, role, &place.to_string())
                }
                // The server has refused it outright, so its outcome is known.
                Cause::DurabilityImpossible => return Err(Miss::Failed(not_durable())),
                _ => of_read(&error),
            },
            None => {
                if let Some(sdk) = sdk.upgrade() {
                    Box::pin(sdk.abandon(connected)).await;
                }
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
            Err(Miss::Locked) => return self.get_locked(id).await,
            Err(Miss::Lost | Miss::Dropped) => return Ok(None),
            Err(Miss::Failed(error)) => return Err(error),
        };
        Ok(Some(Stored {
            cas: found.cas(),
            bytes: found.content_as_raw(1).map_err(|e| of_read(&e))?.into(),
            is_staged: found.exists(0).map_err(|e| of_read(&e))?,
        }))
    }

    /// A locked document refuses a lookup, but not a get. It counts as locked even if it has been
    /// unlocked since, because a get does not tell whether it is staged.
    async fn get_locked(&self, id: &str) -> Result<Option<Stored>> {
        match self.run(false, Box::pin(self.sdk().get(id, None))).await {
            Ok(found) => Ok(Some(Stored {
                cas: HIDDEN_CAS,
                bytes: found.content_as_raw().0.into(),
                is_staged: false,
            })),
            Err(Miss::Lost | Miss::Dropped) => Ok(None),
            Err(Miss::Locked) => Err(locked()),
            Err(Miss::Failed(error)) => Err(error),
        }
    }

    /// Whether any program's transaction has staged a document that does not exist yet.
    pub(crate) async fn is_being_created(&self, id: &str) -> Result<bool> {
        let kv = self.clone();
        let id = id.to_owned();
        let look = async move {
            let specs = [
                LookupInSpec::exists(STAGING, ExistsSpecOptions::new().xattr(true)),
                LookupInSpec::get("", None),
            ];
            let options = LookupInOptions::new().access_deleted(true);
            match kv.run(false, Box::pin(kv.sdk().lookup_in(&id, &specs, options))).await {
                Ok(found) => found.exists(0).map_err(|e| of_read(&e)),
                Err(Miss::Lost | Miss::Locked | Miss::Dropped) => Ok(false),
                Err(Miss::Failed(error)) => Err(error),
            }
        };
        driven(look).await
    }

    async fn write<T>(
        &self,
        operation: impl Future<Output = Result<T, SdkError>>,
    ) -> Result<Option<T>> {
        match self.run(true, operation).await {
            Ok(result) => Ok(Some(result)),
            Err(Miss::Lost | Miss::Locked) => Ok(None),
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

    /// A [put](Self::put) of a document that expires.
    pub(crate) async fn put_expiring(
        &self,
        id: &str,
        over: Option<u64>,
        json: &str,
        lifetime: Duration,
    ) -> Result<Option<u64>> {
        let bytes = json.as_bytes();
        let written = match over {
            Some(cas) => {
                let options =
                    ReplaceOptions::new().cas(cas).expiry(lifetime).durability_level(DURABLE);
                self.write(Box::pin(self.sdk().replace_raw(id, bytes, JSON_FLAGS, options))).await?
            }
            None => {
                let options = InsertOptions::new().expiry(lifetime).durability_level(DURABLE);
                self.write(Box::pin(self.sdk().insert_raw(id, bytes, JSON_FLAGS, options))).await?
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

/// Resolves when a check passes. It is made each time that an operation has stalled for [`SUSPICION`].
async fn once_stalled_and<F: Future<Output = bool>>(check: impl Fn() -> F) {
    loop {
        tokio::time::sleep(SUSPICION).await;
        if Box::pin(check()).await {
            return;
        }
    }
}

pub(crate) fn locked() -> Error {
    Error::unavailable("Couchbase: another program holds the document with getAndLock")
}

pub(crate) fn not_durable() -> Error {
    Error::unavailable(
        "Couchbase: too few nodes hold the bucket for a write to be durable, so nothing was written; \
        rebalance after a lost node, add nodes or, on one node, give it 0 replicas",
    )
}

pub(crate) fn of_read(error: &SdkError) -> Error {
    let (kind, message) = match error.kind() {
        Cause::AuthenticationFailure => return denial::login_refused(),
        Cause::DurabilityLevelNotAvailable => (
            ErrorKind::Invalid,
            "the bucket cannot persist writes; use one of type `couchbase`".to_owned(),
        ),
        Cause::DurabilityAmbiguous => {
            (ErrorKind::Unavailable, "a majority did not confirm the write".to_owned())
        }
        cause @ (Cause::ValueTooLarge | Cause::InvalidArgument(_) | Cause::ClusterDropped) => {
            (ErrorKind::Invalid, cause.to_string())
        }
        cause => (ErrorKind::Unavailable, cause.to_string()),
    };
    Error::new(kind, format!("Couchbase: {message}")).with_source(error.clone())
}

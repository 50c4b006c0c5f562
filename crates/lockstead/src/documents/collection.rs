//! Reading and writing single documents.

use std::{fmt, sync::Arc};

use lockstead_core::{Body, CollectionName, Document, Error, Key, Result, Revision, seam::Expect};
use serde::Serialize;

use super::Batch;
use crate::{
    context::{Batcher, Get},
    lease::Fence,
    storage::{CollectionSpec, KnownCollection, Storage},
};

/// JSON documents by key. Clones are cheap.
///
/// A write takes anything that serialises to a JSON object, Extended JSON included, and is durable
/// when it returns.
#[derive(Clone)]
pub struct Collection {
    pub(crate) storage: Arc<Storage>,
    pub(crate) known: Arc<KnownCollection>,
    pub(crate) fences: Vec<Fence>,
}

impl fmt::Debug for Collection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Collection({} in {})", self.name(), self.storage.namespace())
    }
}

impl Collection {
    pub(crate) fn new(storage: Arc<Storage>, known: Arc<KnownCollection>) -> Self {
        Self { storage, known, fences: Vec::new() }
    }

    /// A physical collection, whatever is declared about it.
    pub(crate) fn physical(storage: &Arc<Storage>, name: &CollectionName) -> Self {
        Self::new(Arc::clone(storage), KnownCollection::undeclared(name.clone()))
    }

    /// Refuses to take part in another service's commit.
    pub(super) fn check_in(&self, storage: &Arc<Storage>) -> Result<()> {
        if Arc::ptr_eq(&self.storage, storage) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a commit stays within one service of one store, and `{}` is not in `{}`",
            self.name(),
            storage.name
        )))
    }

    /// The collection's name.
    pub fn name(&self) -> &CollectionName {
        &self.known.spec.name
    }

    pub(crate) fn spec(&self) -> &CollectionSpec {
        &self.known.spec
    }

    /// The same collection, whose writes the store refuses with
    /// [`LockLost`](crate::ErrorKind::LockLost) once the lock behind `fence` has passed on.
    #[must_use]
    pub fn fenced(&self, fence: impl AsRef<Fence>) -> Self {
        let mut fenced = self.clone();
        fenced.fences.push(fence.as_ref().clone());
        fenced
    }

    /// The document with this key.
    #[tracing::instrument(level = "debug", skip_all, fields(collection = %self.name()))]
    pub async fn get(&self, key: impl Into<Key>) -> Result<Option<Document>> {
        match self.get_any_type(&key.into()).await? {
            Some(document) if !self.spec().owns(&document.body)? => Ok(None),
            found => Ok(found),
        }
    }

    /// The document with this key in the physical collection, whichever type it belongs to.
    pub(crate) async fn get_any_type(&self, key: &Key) -> Result<Option<Document>> {
        let reads = self.known.reads.get_or_init(|| Batcher::new(&self.storage.context));
        reads.call(Get(self.spec().source.clone(), key.clone())).await
    }

    /// Stores a new document. Fails with [`Conflict`](crate::ErrorKind::Conflict) if the key is taken.
    pub async fn insert(&self, key: impl Into<Key>, document: impl Serialize) -> Result<Revision> {
        self.put(Batch::new(&self.storage).insert(self, key, document)).await
    }

    /// Stores a document, whether or not the key is taken.
    pub async fn upsert(&self, key: impl Into<Key>, document: impl Serialize) -> Result<Revision> {
        self.put(Batch::new(&self.storage).upsert(self, key, document)).await
    }

    /// Overwrites a document if it is still at `revision`, and fails with
    /// [`Conflict`](crate::ErrorKind::Conflict) if it is not.
    pub async fn replace(
        &self,
        key: impl Into<Key>,
        document: impl Serialize,
        revision: Revision,
    ) -> Result<Revision> {
        self.put(Batch::new(&self.storage).replace(self, key, document, revision)).await
    }

    /// Overwrites a document at whatever revision, and fails with
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is none.
    pub async fn replace_existing(
        &self,
        key: impl Into<Key>,
        document: impl Serialize,
    ) -> Result<Revision> {
        self.put(Batch::new(&self.storage).put(self, key.into(), Expect::Present, document)).await
    }

    /// Deletes a document, and says whether there was one.
    pub async fn delete(&self, key: impl Into<Key>) -> Result<bool> {
        match Batch::new(&self.storage).push(self, key.into(), Expect::Present, None).commit().await
        {
            Err(error) if error.kind() == lockstead_core::ErrorKind::NotFound => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Deletes a document if it is still at `revision`, and fails with
    /// [`Conflict`](crate::ErrorKind::Conflict) if it is not.
    pub async fn delete_at(&self, key: impl Into<Key>, revision: Revision) -> Result<()> {
        Batch::new(&self.storage).delete_at(self, key, revision).commit().await.map(drop)
    }

    /// Stores a body that is ready, and returns the document as it now is.
    pub(crate) async fn write(&self, key: Key, expect: Expect, body: Body) -> Result<Document> {
        let revision = self
            .put(Batch::new(&self.storage).push(self, key.clone(), expect, Some(body.clone())))
            .await?;
        Ok(Document { key, revision, body })
    }

    async fn put(&self, batch: Batch) -> Result<Revision> {
        let revision = batch.commit().await?.pop().flatten();
        revision.ok_or_else(|| Error::incompatible("the back end returned no revision for a write"))
    }
}

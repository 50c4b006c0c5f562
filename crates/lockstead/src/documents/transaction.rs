//! Document locks, and transactions built on them.

use std::{collections::BTreeMap, fmt, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{Body, CollectionName, Document, Error, ErrorKind, Key, Result, seam::Expect};
use serde::Serialize;

use super::{Batch, Collection};
use crate::{
    lease::LeaseId,
    lock::{Guard, Guards, Lock},
    storage::Storage,
};

/// A document that other writers wait for until this is released or dropped.
#[derive(Debug)]
#[must_use = "dropping it releases the document's lock"]
pub struct LockedDocument {
    collection: Collection,
    document: Document,
    guard: Guard,
}

impl Collection {
    /// Waits for a document's lock and reads it, or returns `None` if it does not exist. The
    /// collection must be declared lockable.
    pub async fn get_and_lock(&self, key: impl Into<Key>) -> Result<Option<LockedDocument>> {
        let key = key.into();
        let (collection, guard) = self.lock_document(&key).await?;
        match collection.get(key).await? {
            Some(document) => Ok(Some(LockedDocument { collection, document, guard })),
            None => guard.release().await.map(|()| None),
        }
    }

    /// Waits for a document's lock and reads it, storing `initial` first if it does not exist.
    /// Nobody else can lock or write it in between.
    pub async fn get_or_create_and_lock(
        &self,
        key: impl Into<Key>,
        initial: impl Serialize,
    ) -> Result<LockedDocument> {
        let key = key.into();
        let body = self.body_of(&key, initial)?;
        self.lock_or_create(key, body).await
    }

    pub(crate) async fn lock_or_create(&self, key: Key, body: Body) -> Result<LockedDocument> {
        let (collection, guard) = self.lock_document(&key).await?;
        let document = match collection.get(&key).await? {
            Some(document) => document,
            None => collection.write(key, Expect::Absent, body).await?,
        };
        Ok(LockedDocument { collection, document, guard })
    }

    /// The lock of a document, which need not exist, for asking in any of a lock's ways. Writes under
    /// its fence pass, and all others wait. The collection must be declared lockable.
    pub async fn document_lock(&self, key: impl Into<Key>) -> Result<Lock> {
        let key = key.into();
        key.check_writable()?;
        if !self.prepare().await? {
            let name = self.name();
            return Err(Error::invalid(format!(
                "`{name}` is not declared lockable, so its writers would not wait; declare it with `lockable = true`"
            )));
        }
        Ok(self.storage.locks.lock(LeaseId::document(&self.spec().source, &key)))
    }

    /// The lock, and this collection under its fence.
    async fn lock_document(&self, key: &Key) -> Result<(Self, Guard)> {
        let guard = self.document_lock(key).await?.acquire().await?;
        Ok((self.fenced(&guard), guard))
    }
}

impl LockedDocument {
    /// The document, as read or last written here.
    pub fn document(&self) -> &Document {
        &self.document
    }

    /// The lock, to fence other writes with or to watch for its loss.
    pub fn guard(&self) -> &Guard {
        &self.guard
    }

    /// Overwrites the document under its fence, and keeps the lock.
    pub async fn replace(&mut self, document: impl Serialize) -> Result<()> {
        let body = self.collection.body_of(&self.document.key, document)?;
        self.write(body).await
    }

    pub(crate) fn collection(&self) -> &Collection {
        &self.collection
    }

    pub(crate) async fn write(&mut self, body: Body) -> Result<()> {
        let Document { key, revision, .. } = &self.document;
        self.document =
            self.collection.write(key.clone(), Expect::Revision(*revision), body).await?;
        Ok(())
    }

    /// Deletes the document under its fence, which ends the lock.
    pub async fn delete(self) -> Result<()> {
        self.collection.delete_at(&self.document.key, self.document.revision).await?;
        // The deletion stands; a lock that is not released expires.
        let _ = self.guard.release().await;
        Ok(())
    }

    /// Lets other writers in; see [`Guard::release`].
    pub async fn release(self) -> Result<()> {
        self.guard.release().await
    }
}

/// The locked documents of a [transaction](crate::Service::transaction), and the writes to come.
pub struct Transaction {
    storage: Arc<Storage>,
    documents: BTreeMap<(CollectionName, Key), Staged>,
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transaction").field(&self.documents.keys()).finish()
    }
}

struct Staged {
    collection: Collection,
    read: Option<Document>,
    /// The new body, where the inner `None` deletes.
    write: Option<Option<Body>>,
}

impl Transaction {
    /// See [`Service::transaction`](crate::Service::transaction).
    #[tracing::instrument(name = "transaction", level = "debug", skip_all, fields(service = %storage.name))]
    pub(crate) async fn run<T, E: From<Error>>(
        storage: &Arc<Storage>,
        named: Vec<(Collection, Key)>,
        work: impl AsyncFnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let _dependent = storage.dependent();
        let (mut transaction, guards) = Self::begin(storage, named).await?;
        let result = tokio::select! {
            biased;
            () = guards.lost() => Err(lock_lost().into()),
            result = work(&mut transaction) => result,
        };
        let committed = if result.is_ok() { transaction.commit(&guards).await } else { Ok(()) };
        // The commit's outcome is what matters; a lock that is not released expires.
        let _ = guards.release().await;
        committed?;
        result
    }

    async fn begin(
        storage: &Arc<Storage>,
        named: Vec<(Collection, Key)>,
    ) -> Result<(Transaction, Guards)> {
        const READS_AT_ONCE: usize = 16;
        if named.len() > Batch::MAX_WRITES {
            return Err(Error::invalid(format!(
                "a transaction has at most {} documents",
                Batch::MAX_WRITES
            )));
        }
        for (collection, key) in &named {
            key.check_writable()?;
            collection.check_in(storage)?;
        }
        let locks =
            named.iter().map(|(collection, key)| LeaseId::document(&collection.spec().source, key));
        let guards = Guards::of_documents(&storage.locks, locks.collect()).await?;
        let reads = stream::iter(named).map(read).buffer_unordered(READS_AT_ONCE);
        Ok((Self { storage: Arc::clone(storage), documents: reads.try_collect().await? }, guards))
    }
}

async fn read((collection, key): (Collection, Key)) -> Result<((CollectionName, Key), Staged)> {
    let read = collection.get(&key).await?;
    Ok(((collection.name().clone(), key), Staged { collection, read, write: None }))
}

fn lock_lost() -> Error {
    Error::new(ErrorKind::LockLost, "the transaction lost a document's lock; nothing was written")
}

impl Transaction {
    /// A document's body as this transaction sees it, its own writes included.
    pub fn get(&mut self, collection: &Collection, key: impl Into<Key>) -> Result<Option<Body>> {
        let staged = self.staged(collection, key.into())?;
        Ok(staged
            .write
            .clone()
            .unwrap_or_else(|| staged.read.as_ref().map(|document| document.body.clone())))
    }

    /// Stores a document when the transaction commits.
    pub fn put(
        &mut self,
        collection: &Collection,
        key: impl Into<Key>,
        document: impl Serialize,
    ) -> Result<()> {
        let key = key.into();
        let body = collection.body_of(&key, document)?;
        self.put_body(collection, key, body)
    }

    pub(crate) fn put_body(&mut self, collection: &Collection, key: Key, body: Body) -> Result<()> {
        self.stage(collection, key, Some(body))
    }

    /// Deletes a document when the transaction commits.
    pub fn delete(&mut self, collection: &Collection, key: impl Into<Key>) -> Result<()> {
        self.stage(collection, key.into(), None)
    }

    fn stage(&mut self, collection: &Collection, key: Key, body: Option<Body>) -> Result<()> {
        let staged = self.staged(collection, key)?;
        staged.collection.fences.extend(collection.fences.iter().cloned());
        staged.write = Some(body);
        Ok(())
    }

    fn staged(&mut self, collection: &Collection, key: Key) -> Result<&mut Staged> {
        collection.check_in(&self.storage)?;
        let place = (collection.name().clone(), key);
        self.documents.get_mut(&place).ok_or_else(|| {
            Error::invalid(format!(
                "document {} in `{}` is not one that the transaction named at its start",
                place.1, place.0
            ))
        })
    }

    async fn commit(self, guards: &Guards) -> Result<()> {
        let mut batch = guards.iter().fold(Batch::new(&self.storage), Batch::fenced);
        let mut is_empty = true;
        for ((_, key), Staged { collection, read, write }) in self.documents {
            if let Some(body) = write.filter(|body| body.is_some() || read.is_some()) {
                let expect =
                    read.map_or(Expect::Absent, |document| Expect::Revision(document.revision));
                batch = batch.push(&collection, key, expect, body);
                is_empty = false;
            }
        }
        // Durable grants vouch for the reads by themselves. Others take a commit, if only an empty one.
        if is_empty && !guards.iter().any(|guard| guard.fence().is_provisional()) {
            guards.iter().try_for_each(Guard::check)
        } else {
            batch.commit().await.map(drop)
        }
    }
}

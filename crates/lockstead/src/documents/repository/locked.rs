//! Typed documents under their document locks.

use std::{
    borrow::Borrow,
    ops::{Deref, DerefMut},
};

use lockstead_core::Result;
use serde::Serialize;

use super::{Document, Repository, codec};
use crate::{documents::LockedDocument, lock::Guard};

/// A value whose document other writers wait for until this is released or dropped.
#[derive(Debug)]
#[must_use = "dropping it releases the document's lock"]
pub struct Locked<T> {
    value: T,
    held: LockedDocument,
}

impl<T: Document> Repository<T> {
    /// Waits for a document's lock and reads it, or returns `None` if it does not exist. The type
    /// must be declared `lockable`.
    pub async fn get_and_lock<K: Serialize + ?Sized>(&self, key: &K) -> Result<Option<Locked<T>>>
    where
        T::Key: Borrow<K>,
    {
        self.collection.get_and_lock(codec::key(key)?).await?.map(Locked::read).transpose()
    }

    /// Waits for the lock of the document with `initial`'s key and reads it, storing `initial` first
    /// if it does not exist.
    pub async fn get_or_create_and_lock(&self, initial: &T) -> Result<Locked<T>> {
        let (key, body) = codec::fresh(&self.collection, initial)?;
        Locked::read(self.collection.lock_or_create(key, body).await?)
    }
}

impl<T: Document> Locked<T> {
    fn read(held: LockedDocument) -> Result<Self> {
        Ok(Self { value: codec::decode(&held.document().key, &held.document().body)?, held })
    }

    /// The lock, to fence other writes with or to watch for its loss.
    pub fn guard(&self) -> &Guard {
        self.held.guard()
    }

    /// Writes the changes under the lock's fence, and keeps the lock.
    pub async fn save(&mut self) -> Result<()> {
        let lockstead_core::Document { key, body, .. } = self.held.document();
        let body = codec::merged(self.held.collection(), key, body, &self.value)?;
        self.held.write(body).await
    }

    /// Deletes the document under its fence, which ends the lock.
    pub async fn delete(self) -> Result<()> {
        self.held.delete().await
    }

    /// Lets other writers in. Changes that were not saved are lost.
    pub async fn release(self) -> Result<()> {
        self.held.release().await
    }
}

impl<T> Deref for Locked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Locked<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

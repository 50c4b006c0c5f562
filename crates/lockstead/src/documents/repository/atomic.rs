//! Typed writes in a batch or a transaction.

use std::borrow::Borrow;

use lockstead_core::{Body, ErrorKind, Key, Result, Revision, seam::Expect};
use serde::Serialize;

use super::{Document, Repository, Stored, codec};
use crate::documents::{Batch, Collection, Transaction};

impl Batch {
    /// Adds an [insert](Repository::insert).
    pub fn insert_typed<T: Document>(self, repository: &Repository<T>, value: &T) -> Self {
        let write = codec::fresh(&repository.collection, value);
        self.typed(repository, Expect::Absent, write.map(|(key, body)| (key, Some(body))))
    }

    /// Adds an [overwrite](Repository::overwrite).
    pub fn overwrite_typed<T: Document>(self, repository: &Repository<T>, value: &T) -> Self {
        let write = codec::fresh(&repository.collection, value);
        self.typed(repository, Expect::Anything, write.map(|(key, body)| (key, Some(body))))
    }

    /// Adds a [save](Repository::save). Read the document again before saving it once more.
    pub fn save_typed<T: Document>(self, repository: &Repository<T>, stored: &Stored<T>) -> Self {
        let lockstead_core::Document { key, revision, body } = &stored.document;
        let body = codec::merged(&repository.collection, key, body, &stored.value);
        let write = body.map(|body| (key.clone(), Some(body)));
        self.typed(repository, Expect::Revision(*revision), write)
    }

    /// Adds the deletion of a document, if it exists.
    pub fn delete_typed<T, K>(self, repository: &Repository<T>, key: &K) -> Self
    where
        T: Document<Key: Borrow<K>>,
        K: Serialize + ?Sized,
    {
        self.typed(repository, Expect::Anything, codec::key(key).map(|key| (key, None)))
    }

    /// Adds a [conditional deletion](Repository::delete_at).
    pub fn delete_typed_at<T, K>(self, repository: &Repository<T>, key: &K, at: Revision) -> Self
    where
        T: Document<Key: Borrow<K>>,
        K: Serialize + ?Sized,
    {
        self.typed(repository, Expect::Revision(at), codec::key(key).map(|key| (key, None)))
    }

    fn typed<T>(
        self,
        repository: &Repository<T>,
        expect: Expect,
        write: Result<(Key, Option<Body>)>,
    ) -> Self {
        match write {
            Ok((key, body)) => self.push(&repository.collection, key, expect, body),
            Err(error) => self.fail(error),
        }
    }
}

impl<T: Document> Repository<T> {
    /// Names a document for [`Service::transaction`](crate::Service::transaction) to lock.
    pub fn entry<K: Serialize + ?Sized>(&self, key: &K) -> Result<(&Collection, Key)>
    where
        T::Key: Borrow<K>,
    {
        Ok((&self.collection, codec::key(key)?))
    }
}

impl Transaction {
    /// A document as this transaction sees it, its own writes included.
    pub fn get_typed<T, K>(&mut self, repository: &Repository<T>, key: &K) -> Result<Option<T>>
    where
        T: Document<Key: Borrow<K>>,
        K: Serialize + ?Sized,
    {
        let key = codec::key(key)?;
        self.get(&repository.collection, &key)?.map(|body| codec::decode(&key, &body)).transpose()
    }

    /// Stores a new document when the transaction commits. Fails with
    /// [`Conflict`](ErrorKind::Conflict) if the key is taken.
    pub fn insert_typed<T: Document>(
        &mut self,
        repository: &Repository<T>,
        value: &T,
    ) -> Result<()> {
        let (key, body) = codec::fresh(&repository.collection, value)?;
        match self.get(&repository.collection, &key)? {
            Some(_) => Err(repository.refusal(ErrorKind::Conflict, &key, "already exists")),
            None => self.put_body(&repository.collection, key, body),
        }
    }

    /// [Upserts](Repository::upsert) a document when the transaction commits.
    pub fn put_typed<T: Document>(&mut self, repository: &Repository<T>, value: &T) -> Result<()> {
        let collection = &repository.collection;
        let key = codec::key(value.key())?;
        let body = match self.get(collection, &key)? {
            Some(current) => codec::merged(collection, &key, &current, value)?,
            None => codec::fresh(collection, value)?.1,
        };
        self.put_body(collection, key, body)
    }

    /// Changes a document when the transaction commits, and returns what `change` does. Fails with
    /// [`NotFound`](ErrorKind::NotFound) if there is none.
    pub fn update_typed<T, K, R>(
        &mut self,
        repository: &Repository<T>,
        key: &K,
        change: impl FnOnce(&mut T) -> R,
    ) -> Result<R>
    where
        T: Document<Key: Borrow<K>>,
        K: Serialize + ?Sized,
    {
        let collection = &repository.collection;
        let key = codec::key(key)?;
        let absent = || repository.refusal(ErrorKind::NotFound, &key, "does not exist");
        let current = self.get(collection, &key)?.ok_or_else(absent)?;
        let mut value = codec::decode(&key, &current)?;
        let result = change(&mut value);
        let body = codec::merged(collection, &key, &current, &value)?;
        self.put_body(collection, key, body).map(|()| result)
    }

    /// Deletes a document when the transaction commits.
    pub fn delete_typed<T, K>(&mut self, repository: &Repository<T>, key: &K) -> Result<()>
    where
        T: Document<Key: Borrow<K>>,
        K: Serialize + ?Sized,
    {
        self.delete(&repository.collection, codec::key(key)?)
    }
}

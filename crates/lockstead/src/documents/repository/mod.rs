//! Typed documents: a struct that derives [`Document`](macro@crate::Document), and a trait of
//! queries under [`#[repository]`](macro@crate::repository).
//!
//! Start at [`Service::repository`](crate::Service::repository). The manual is `docs/repositories.md`.

mod atomic;
mod codec;
#[doc(hidden)]
pub mod generated;
mod locked;
mod matches;
mod merge;
mod names;
mod projected;
mod public;
mod shape;
mod stored;
mod types;

use std::{borrow::Borrow, fmt, marker::PhantomData};

use lockstead_core::{
    Error, ErrorKind, Key, Result, Revision,
    query::{Expr, Mutation, Query, Statement},
    seam::Expect,
};
use serde::{Serialize, de::DeserializeOwned};

pub use self::{
    locked::Locked,
    matches::{Matches, Row, Rows},
    projected::Projected,
    shape::Fields,
    stored::Stored,
};
use crate::{
    documents::{Collection, attempts::Attempts, query::Mutator},
    lease::Fence,
    storage::CollectionSpec,
};

/// A struct that is stored as a document. [Derive](macro@crate::Document) it.
pub trait Document: Fields + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The type of its key.
    type Key: Serialize;

    /// The name of its collection.
    const COLLECTION: &'static str;

    /// The name that serde gives to the key's field, which is left out of the stored body.
    const KEY_FIELD: &'static str;

    /// Its key.
    fn key(&self) -> &Self::Key;

    /// The storage that it needs.
    fn spec() -> Result<CollectionSpec>;
}

/// The documents of one type. Clones are cheap.
///
/// A key is passed borrowed, as to a map: `"weather"`, `&7`, `&object_id`. Every write over an
/// existing document, [`overwrite`](Self::overwrite) apart, keeps what `T` does not know.
pub struct Repository<T> {
    collection: Collection,
    documents: PhantomData<fn() -> T>,
}

impl<T> Clone for Repository<T> {
    fn clone(&self) -> Self {
        Self { collection: self.collection.clone(), documents: PhantomData }
    }
}

impl<T> fmt::Debug for Repository<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Repository").field(&self.collection).finish()
    }
}

impl<T: Document> Repository<T> {
    /// How often [`update`](Self::update) and [`upsert`](Self::upsert) try before they give up.
    pub const MAX_ATTEMPTS: u32 = 32;

    pub(crate) fn new(collection: Collection) -> Self {
        Self { collection, documents: PhantomData }
    }

    /// The same documents, untyped.
    pub fn collection(&self) -> &Collection {
        &self.collection
    }

    /// The same repository, whose writes the store refuses with
    /// [`LockLost`](ErrorKind::LockLost) once the lock behind `fence` has passed on.
    #[must_use]
    pub fn fenced(&self, fence: impl AsRef<Fence>) -> Self {
        Self { collection: self.collection.fenced(fence), documents: PhantomData }
    }

    /// The document with this key.
    pub async fn get<K: Serialize + ?Sized>(&self, key: &K) -> Result<Option<Stored<T>>>
    where
        T::Key: Borrow<K>,
    {
        self.read(codec::key(key)?).await
    }

    /// Stores a new document. Fails with [`Conflict`](ErrorKind::Conflict) if the key is taken.
    pub async fn insert(&self, value: &T) -> Result<Revision> {
        let (key, body) = codec::fresh(&self.collection, value)?;
        Ok(self.collection.write(key, Expect::Absent, body).await?.revision)
    }

    /// Inserts a document or, if the key is taken, saves over whatever is there.
    pub async fn upsert(&self, value: &T) -> Result<Revision> {
        let key = codec::key(value.key())?;
        let mut attempts = Attempts::up_to(Self::MAX_ATTEMPTS);
        loop {
            let written = match self.collection.get_any_type(&key).await? {
                None => self.insert(value).await,
                Some(current) if self.collection.spec().owns(&current.body)? => {
                    self.write_over(&current, value).await.map(|document| document.revision)
                }
                Some(_) => {
                    let source = &self.collection.spec().source;
                    let fault = format!("document {key} in `{source}` is of another type");
                    return Err(Error::new(ErrorKind::Conflict, fault));
                }
            };
            match written {
                Ok(revision) => return Ok(revision),
                Err(error) => attempts.pause_after(error).await?,
            }
        }
    }

    /// Stores exactly this value without reading first, and so drops any field that `T` lacks.
    pub async fn overwrite(&self, value: &T) -> Result<Revision> {
        let (key, body) = codec::fresh(&self.collection, value)?;
        Ok(self.collection.write(key, Expect::Anything, body).await?.revision)
    }

    /// Writes the changes made to a document, which can then be changed and saved again. Fails
    /// with [`Conflict`](ErrorKind::Conflict) if somebody else has written it since it was read.
    pub async fn save(&self, stored: &mut Stored<T>) -> Result<()> {
        stored.document = self.write_over(&stored.document, &stored.value).await?;
        Ok(())
    }

    /// As [`save`](Self::save), for a value and a revision that travelled apart, as in HTTP.
    pub async fn replace(&self, value: &T, revision: Revision) -> Result<Revision> {
        let key = codec::key(value.key())?;
        match self.collection.get(&key).await? {
            // Only the store can tell whether a revision still holds, and the write asks it.
            Some(current) => Ok(self
                .write_over(&lockstead_core::Document { revision, ..current }, value)
                .await?
                .revision),
            None => Err(self.refusal(ErrorKind::Conflict, &key, "has changed since it was read")),
        }
    }

    /// Reads a document, changes it and saves it, and starts again if another writer came between.
    ///
    /// Fails with [`NotFound`](ErrorKind::NotFound) if there is none, and with
    /// [`Conflict`](ErrorKind::Conflict) after [`MAX_ATTEMPTS`](Self::MAX_ATTEMPTS). A write whose
    /// outcome is unknown is not tried again.
    pub async fn update<K: Serialize + ?Sized>(
        &self,
        key: &K,
        mut change: impl FnMut(&mut T),
    ) -> Result<Stored<T>>
    where
        T::Key: Borrow<K>,
    {
        let infallible = |value: &mut T| {
            change(value);
            Ok(())
        };
        self.try_update(key, infallible).await
    }

    /// As [`update`](Self::update), except that `change` may refuse, and then nothing is written.
    pub async fn try_update<K: Serialize + ?Sized, E: From<Error>>(
        &self,
        key: &K,
        mut change: impl FnMut(&mut T) -> Result<(), E>,
    ) -> Result<Stored<T>, E>
    where
        T::Key: Borrow<K>,
    {
        let key = codec::key(key)?;
        let mut attempts = Attempts::up_to(Self::MAX_ATTEMPTS);
        loop {
            let absent = || self.refusal(ErrorKind::NotFound, &key, "does not exist");
            let mut stored = self.read(key.clone()).await?.ok_or_else(absent)?;
            change(&mut stored)?;
            match self.save(&mut stored).await {
                Ok(()) => return Ok(stored),
                Err(error) => attempts.pause_after(error).await?,
            }
        }
    }

    /// Deletes a document, and says whether there was one.
    pub async fn delete<K: Serialize + ?Sized>(&self, key: &K) -> Result<bool>
    where
        T::Key: Borrow<K>,
    {
        self.collection.delete(codec::key(key)?).await
    }

    /// Deletes a document if it is still at `revision`, and fails with
    /// [`Conflict`](ErrorKind::Conflict) if it is not.
    pub async fn delete_at<K: Serialize + ?Sized>(&self, key: &K, revision: Revision) -> Result<()>
    where
        T::Key: Borrow<K>,
    {
        self.collection.delete_at(codec::key(key)?, revision).await
    }

    /// A query for every document, to be narrowed and passed to [`select`](Self::select).
    pub fn query(&self) -> Query {
        self.collection.query()
    }

    /// The documents that meet a condition, in key order.
    pub fn find(&self, condition: Expr) -> Result<Matches<T>> {
        self.select(self.query().filter(condition))
    }

    /// The documents of a query, which selects them whole. It names fields as they are stored or as
    /// Rust does, and the key's field stands for the key. A field that `T` lacks is an error.
    pub fn select(&self, query: Query) -> Result<Matches<T>> {
        let tag = self.collection.spec().tag.as_ref().map(|tag| tag.field.as_str());
        self.collection
            .select(names::typed::<T>(query, names::Unknown::Refuse { tag })?)
            .map(Matches::new)
    }

    /// The rows of any query over these documents, such as a projection or an aggregate, each read
    /// into an `R`. It names fields as for [`select`](Self::select).
    pub fn project<R: DeserializeOwned>(&self, query: Query) -> Result<Projected<R>> {
        let mut statement = Statement::Query(query);
        self.name_fields(&mut statement)?;
        self.collection.select(statement.try_into()?).map(Projected::new)
    }

    /// An `UPDATE` or a `DELETE` of these documents. It names fields as for [`select`](Self::select).
    pub fn mutate(&self, mutation: Mutation) -> Result<Mutator> {
        let mut statement = Statement::Mutation(mutation);
        self.name_fields(&mut statement)?;
        self.collection.mutate(statement.try_into()?)
    }

    fn name_fields(&self, statement: &mut Statement) -> Result<()> {
        let tag = self.collection.spec().tag.as_ref().map(|tag| tag.field.as_str());
        names::resolve::<T>(statement, names::Unknown::Refuse { tag })
    }

    async fn read(&self, key: Key) -> Result<Option<Stored<T>>> {
        self.collection.get(key).await?.map(Stored::read).transpose()
    }

    async fn write_over(
        &self,
        current: &lockstead_core::Document,
        value: &T,
    ) -> Result<lockstead_core::Document> {
        let body = codec::merged(&self.collection, &current.key, &current.body, value)?;
        self.collection.write(current.key.clone(), Expect::Revision(current.revision), body).await
    }

    fn refusal(&self, kind: ErrorKind, key: &Key, fault: &str) -> Error {
        let name = self.collection.name();
        Error::new(kind, format!("document {key} in `{name}` {fault}"))
    }
}

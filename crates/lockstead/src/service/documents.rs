//! A service's collections, and what spans several of them.

use std::sync::Arc;

use lockstead_core::{
    Error, Key, Result,
    query::{Mutation, Parameters, Query},
};

use super::Service;
use crate::{
    documents::{
        Batch, Collection, Transaction,
        query::{Mutator, PublicView, Selection},
        repository::{Document, Repository},
    },
    storage::{CollectionSpec, KnownCollection},
};

impl Service {
    /// A collection. Its storage is created on the first write; until then it reads as empty.
    pub fn collection(&self, name: &str) -> Result<Collection> {
        Ok(self.handle(self.storage().collection(name.parse()?)?))
    }

    /// Declares a collection from code, and returns once its storage is ready. Declarations of one
    /// collection merge, and it is an error if they disagree.
    pub async fn declare(&self, spec: CollectionSpec) -> Result<Collection> {
        let collection = self.handle(self.storage().declare(spec)?);
        collection.await_storage().await?;
        Ok(collection)
    }

    /// Declares the storage of `T`, and returns once it is ready.
    pub async fn repository<T: Document>(&self) -> Result<Repository<T>> {
        self.declare(T::spec()?).await.map(Repository::new)
    }

    /// Declares a collection for every process that [adopts](Self::adopt) it, without waiting for its
    /// storage. It adds to an earlier such declaration, and may change only its public fields. It may
    /// not disagree with the manifest.
    pub async fn declare_for_all(&self, spec: CollectionSpec) -> Result<Collection> {
        Ok(self.handle(self.storage().declare_for_all(spec).await?))
    }

    /// A collection, with whatever has been [declared for all](Self::declare_for_all) about it.
    pub async fn adopt(&self, name: &str) -> Result<Collection> {
        Ok(self.handle(self.storage().adopt(name.parse()?).await?))
    }

    /// [Adopts](Self::adopt) every collection that has been declared for all.
    pub async fn adopt_all(&self) -> Result<()> {
        self.storage().adopt_all().await
    }

    /// Withdraws a [declaration for all](Self::declare_for_all), and says whether there was one. Its
    /// storage stays until it is [pruned](Self::prune).
    pub async fn withdraw_declaration(&self, name: &str) -> Result<bool> {
        self.storage().withdraw_declaration(&name.parse()?).await
    }

    /// An empty batch.
    pub fn batch(&self) -> Batch {
        Batch::new(self.storage())
    }

    /// Locks some documents, which need not exist, and runs `work` on them. If that returns `Ok`,
    /// its writes are committed together under the locks' fences; otherwise none is.
    ///
    /// Transactions that share a document wait for each other, and cannot deadlock. Plain writers
    /// wait too if the collection is lockable. If it is not, one that changes a document which the
    /// transaction writes makes that fail with [`Conflict`](crate::ErrorKind::Conflict).
    pub async fn transaction<'a, K: Into<Key>, T, E: From<Error>>(
        &self,
        documents: impl IntoIterator<Item = (&'a Collection, K)>,
        work: impl AsyncFnOnce(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let named = documents
            .into_iter()
            .map(|(collection, key)| (collection.clone(), key.into()))
            .collect();
        Transaction::run(self.storage(), named, work).await
    }

    /// Parses a `SELECT` statement and fills in its parameters.
    pub fn query(&self, statement: &str, parameters: &Parameters) -> Result<Selection> {
        self.select(statement.parse::<Query>()?.bind(parameters)?)
    }

    /// Checks a query against the collection that it names, if it names one.
    pub fn select(&self, query: Query) -> Result<Selection> {
        match &query.collection {
            Some(name) => self.collection(name.as_str())?.select(query),
            None => Selection::new(self.storage(), None, query),
        }
    }

    /// Parses an `UPDATE` or a `DELETE` statement and fills in its parameters.
    pub fn mutate(&self, statement: &str, parameters: &Parameters) -> Result<Mutator> {
        let mutation = statement.parse::<Mutation>()?.bind(parameters)?;
        self.collection(mutation.query.require_collection()?.as_str())?.mutate(mutation)
    }

    /// The read-only view that other services get.
    pub fn public_view(&self) -> PublicView {
        PublicView::new(Arc::clone(self.storage()))
    }

    fn handle(&self, known: Arc<KnownCollection>) -> Collection {
        Collection::new(Arc::clone(self.storage()), known)
    }
}

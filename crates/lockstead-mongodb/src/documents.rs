//! The documents side of the seam.

use lockstead_core::{
    Body, CollectionName, Document, Key, Namespace, Result, Revision,
    seam::{Commit, Documents, Explanation, Filter, Loaded, OnExisting, Rows, Scan},
};
use mongodb::options::{Collation, ReadConcern};

use crate::{MongoBackend, commit, convert, error, filter, load, stalled::unblocked};

#[async_trait::async_trait]
impl Documents for MongoBackend {
    async fn get(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        key: &Key,
    ) -> Result<Option<Document>> {
        let collection = self.collection(namespace, collection.as_str());
        let found = collection.find_one(commit::selector(key)?).await.map_err(error::of_read)?;
        found.as_deref().map(convert::to_document).transpose()
    }

    async fn commit(&self, namespace: &Namespace, commit: Commit) -> Result<Vec<Option<Revision>>> {
        unblocked(self, self.apply_commit(namespace, &commit)).await?;
        Ok(commit
            .changes
            .iter()
            .map(|change| change.body.as_ref().map(convert::revision))
            .collect())
    }

    async fn load(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded> {
        let changes = on_existing.changes(collection, documents).collect();
        let target = self.collection(namespace, collection.as_str());
        match on_existing {
            OnExisting::Stop => unblocked(self, load::insert(&target, changes)).await,
            OnExisting::Replace => {
                unblocked(self, load::replace(&self.database(namespace), &target, &changes)).await
            }
        }
    }

    async fn scan(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Rows> {
        self.run_scan(&self.collection(namespace, collection.as_str()), &scan).await
    }

    async fn count(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        filter: &Filter,
    ) -> Result<Option<u64>> {
        if !filter::is_exact(filter) {
            return Ok(None);
        }
        let collection = self.collection(namespace, collection.as_str());
        let count = collection.count_documents(filter::any_of(filter::arms(filter)?));
        let count = count
            .collation(Collation::builder().locale("simple").build())
            .read_concern(ReadConcern::snapshot());
        count.await.map(Some).map_err(error::of_read)
    }

    async fn explain(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Explanation> {
        self.explain_scan(&self.collection(namespace, collection.as_str()), &scan).await
    }
}

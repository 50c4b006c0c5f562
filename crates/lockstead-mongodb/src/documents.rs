//! The documents side of the seam.

use std::sync::Arc;

use lockstead_core::{
    Body, CollectionName, Document, FieldPath, Key, Namespace, Result, Revision,
    seam::{
        Change, Commit, Documents, Explanation, GroupOutcome, Loaded, Lookup, OnExisting, Scan,
        ScanResult, Tallies,
    },
};

use crate::{
    MongoBackend, convert, error, filter,
    link::{Level, first_batch},
    load,
    stalled::unblocked,
    statement,
};

#[async_trait::async_trait]
impl Documents for MongoBackend {
    async fn get(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        key: &Key,
    ) -> Result<Option<Document>> {
        let target = self.collection(namespace, collection.as_str());
        let find = statement::find(target.name(), key)?;
        let reply =
            self.link.read(&target, Level::Majority, find).await?.map_err(error::of_read)?;
        first_batch(&reply)?.pop().map(convert::to_document).transpose()
    }

    async fn commit(&self, namespace: &Namespace, commit: Commit) -> Result<Vec<Option<Revision>>> {
        let commit = Arc::new(commit);
        unblocked(self, self.apply_commit(namespace, Arc::clone(&commit))).await?;
        Ok(commit.changes.iter().map(new_revision).collect())
    }

    async fn get_each(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        keys: &[Key],
    ) -> Result<Vec<Lookup>> {
        self.look_up(&self.collection(namespace, collection.as_str()), keys).await
    }

    async fn commit_together(
        &self,
        namespace: &Namespace,
        commits: &[Arc<Commit>],
    ) -> Result<GroupOutcome> {
        let changes = commits.iter().flat_map(|commit| &commit.changes);
        Ok(match self.apply_group(namespace, commits).await? {
            Ok(()) => GroupOutcome::Applied(changes.map(new_revision).collect()),
            Err(at_fault) => GroupOutcome::Declined(at_fault),
        })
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
        self.check_loadable(&target).await?;
        match on_existing {
            OnExisting::Stop => unblocked(self, load::insert(&self.link, &target, changes)).await,
            OnExisting::Replace => {
                unblocked(self, load::replace(&self.link, &target, &changes)).await
            }
        }
    }

    async fn scan(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<ScanResult> {
        self.run_scan(&self.collection(namespace, collection.as_str()), &scan).await
    }

    async fn count(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        Scan { filter, .. }: &Scan,
    ) -> Result<Option<u64>> {
        if !filter::is_exact(filter) {
            return Ok(None);
        }
        self.run_count(&self.collection(namespace, collection.as_str()), filter).await.map(Some)
    }

    async fn tally(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: &Scan,
        fields: &[FieldPath],
    ) -> Result<Option<Tallies>> {
        if !filter::is_exact(&scan.filter) {
            return Ok(None);
        }
        self.run_tally(&self.collection(namespace, collection.as_str()), &scan.filter, fields)
            .await
            .map(Some)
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

fn new_revision(change: &Change) -> Option<Revision> {
    change.body.as_ref().map(convert::revision)
}

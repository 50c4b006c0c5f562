//! Users' documents, as the seam asks for them.

use std::sync::Arc;

use lockstead_core::{
    Body, CollectionName, Document, Error, FieldPath, Key, Namespace, Result, Revision,
    seam::{
        Commit, Documents, Explanation, GroupOutcome, Loaded, OnExisting, Scan, ScanResult,
        Skipped, Tallies,
    },
    value,
};
use serde_json::Value;

use crate::{CouchbaseBackend, keys, kv::Stored};

#[async_trait::async_trait]
impl Documents for CouchbaseBackend {
    async fn get(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        key: &Key,
    ) -> Result<Option<Document>> {
        let place = self.layout.place(namespace, collection);
        let id = keys::id(&place, key);
        let Some(kv) = self.open(&place).await? else { return Ok(None) };
        let Some(stored) = self.read_committed(&kv, &id).await? else { return Ok(None) };
        let document = document(self.key_of(&place, &id).await?, &stored);
        let fault = || {
            Error::incompatible(format!("document {key} in `{collection}` is not a JSON object"))
        };
        document.ok_or_else(fault).map(Some)
    }

    async fn commit(&self, namespace: &Namespace, commit: Commit) -> Result<Vec<Option<Revision>>> {
        self.commit_changes(namespace, &commit).await
    }

    async fn commit_together(
        &self,
        namespace: &Namespace,
        commits: &[Arc<Commit>],
    ) -> Result<GroupOutcome> {
        self.commit_group(namespace, commits).await
    }

    async fn load(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded> {
        self.load_in_chunks(namespace, collection, documents, on_existing).await
    }

    async fn scan(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<ScanResult> {
        self.rows(self.layout.place(namespace, collection), scan).await
    }

    async fn count(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: &Scan,
    ) -> Result<Option<u64>> {
        self.count_matches(&self.layout.place(namespace, collection), scan).await
    }

    async fn tally(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: &Scan,
        fields: &[FieldPath],
    ) -> Result<Option<Tallies>> {
        self.tally_matches(&self.layout.place(namespace, collection), scan, fields).await
    }

    async fn skip(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: &Scan,
        rows: u64,
    ) -> Result<Option<Skipped>> {
        self.skip_matches(&self.layout.place(namespace, collection), scan, rows).await
    }

    async fn explain(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Explanation> {
        self.explanation(&self.layout.place(namespace, collection), &scan).await
    }
}

/// A stored value as a document, unless it is something else, such as a counter.
pub(crate) fn document(key: Key, stored: &Stored) -> Option<Document> {
    let mut json = serde_json::from_slice::<Value>(&stored.bytes).ok().filter(Value::is_object)?;
    // What another program wrote may have no normal form, and is then passed on as it is.
    if stored.bytes.contains(&b'$') {
        let mut normal = json.clone();
        if value::normalize(&mut normal).is_ok() && normal.is_object() {
            json = normal;
        }
    }
    Some(Document { key, revision: stored.revision(), body: Body::stored(json.to_string()) })
}

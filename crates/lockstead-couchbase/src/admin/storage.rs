//! Creating and dropping buckets, scopes and collections.

use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use lockstead_core::{
    Error, ErrorKind, Result,
    seam::{IndexState, NamespaceSettings, Scan},
};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::limits::{self, Cluster, DEFAULT_RAM_MB};
use crate::{
    CouchbaseBackend,
    commit::each,
    keys,
    place::{DEFAULT, Manifest, Place},
};

const BUCKETS: &str = "/pools/default/buckets";

const CLUSTER_LIFETIME: Duration = Duration::from_secs(5);

const WARM_UP_POLL: Duration = Duration::from_millis(250);
const WARM_UP_POLLS: usize = 80;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Bucket {
    pub name: String,
    pub bucket_type: String,
    pub replica_number: u8,
    #[serde(rename = "maxTTL")]
    pub max_ttl: u64,
    pub quota: Value,
    pub nodes: Vec<Value>,
}

impl Bucket {
    /// A node that is down does not count: waiting would not bring it back, and others may serve.
    pub(super) fn is_warm(&self) -> bool {
        !self.nodes.is_empty() && self.nodes.iter().all(|node| node["status"] != "warmup")
    }
}

impl CouchbaseBackend {
    pub(super) async fn buckets(&self) -> Result<Vec<Bucket>> {
        Ok(self.rest.get(BUCKETS).await?.unwrap_or_default())
    }

    /// The cluster's nodes and limits, as they were at most a few seconds ago.
    pub(super) async fn cluster(&self) -> Result<Cluster> {
        let mut last = self.last_cluster.lock().await;
        if let Some((_, cluster)) =
            last.as_ref().filter(|(read, _)| read.elapsed() < CLUSTER_LIFETIME)
        {
            return Ok(cluster.clone());
        }
        let cluster: Cluster = self.rest.get("/pools/default").await?.unwrap_or_default();
        *last = Some((Instant::now(), cluster.clone()));
        Ok(cluster)
    }

    /// What a bucket holds, or `None` if it is gone or this user may not list its collections.
    pub(super) async fn visible_manifest(&self, bucket: &str) -> Result<Option<Manifest>> {
        match self.rest.manifest(bucket).await {
            Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
            manifest => manifest,
        }
    }

    /// Creates something, and returns the reply unless somebody else has.
    async fn create(&self, path: &str, form: &[(&str, &str)]) -> Result<Option<Value>> {
        match self.rest.call(Method::POST, path, form).await? {
            reply if reply.status == 400 && reply.says("already exists") => Ok(None),
            reply if reply.status == 400 && reply.says("rebalance") => {
                Err(Error::unavailable("Couchbase is rebalancing"))
            }
            reply => Ok(Some(reply.accepted()?.parsed().unwrap_or_default())),
        }
    }

    /// Creates what is missing of the bucket, the scope, the collection of records and its index.
    pub(crate) async fn create_namespace(
        &self,
        records: &Place,
        settings: NamespaceSettings,
    ) -> Result<()> {
        let bucket = self.warm_bucket(records, settings).await?;
        let manifest = self.rest.manifest(&records.bucket).await?.unwrap_or_default();
        if manifest.has_scope(DEFAULT) {
            limits::check_default(&records.bucket, &manifest)?;
        }
        if !manifest.has_scope(&records.scope) {
            self.create(&format!("{}/scopes", records.bucket_path()), &[("name", &records.scope)])
                .await?;
        }
        // A bucket's expiry would otherwise take locks, and the floor under their tokens, with it.
        let never_expires = [("maxTTL", "-1")];
        self.create_collection(records, if bucket.max_ttl > 0 { &never_expires } else { &[] })
            .await?;
        self.index_records(records).await
    }

    async fn warm_bucket(&self, place: &Place, settings: NamespaceSettings) -> Result<Bucket> {
        let mut is_ordered = false;
        for _ in 0..WARM_UP_POLLS {
            match self.rest.get::<Bucket>(&place.bucket_path()).await? {
                Some(bucket) if bucket.is_warm() => return Ok(bucket),
                None if !is_ordered => {
                    let replicas =
                        settings.replicas.unwrap_or(self.cluster().await?.default_replicas());
                    let form = [
                        ("name", &*place.bucket),
                        ("bucketType", "couchbase"),
                        // The other engine needs ten times the memory.
                        ("storageBackend", "couchstore"),
                        ("ramQuotaMB", &settings.ram_mb.unwrap_or(DEFAULT_RAM_MB).to_string()),
                        ("replicaNumber", &replicas.to_string()),
                    ];
                    self.create(BUCKETS, &form).await?;
                    is_ordered = true;
                }
                _ => tokio::time::sleep(WARM_UP_POLL).await,
            }
        }
        Err(Error::unavailable(format!(
            "Couchbase: the bucket `{}` is still warming up",
            place.bucket
        )))
    }

    /// Creates a collection if it is missing, and waits until the data nodes know it.
    pub(super) async fn create_collection(
        &self,
        place: &Place,
        options: &[(&str, &str)],
    ) -> Result<()> {
        // Looking first lets a user who may only manage indexes complete a collection.
        if self.rest.has(place).await? {
            return Ok(());
        }
        if place.collection == DEFAULT {
            return Err(Error::invalid(format!(
                "{place} was dropped, and Couchbase cannot create it again; use another `source`"
            )));
        }
        let form = [&[("name", &*place.collection)], options].concat();
        let created = self.create(&format!("{}/collections", place.scope_path()), &form).await?;
        if let Some(uid) = created.as_ref().and_then(|reply| reply["uid"].as_str()) {
            // An older server has no such call. Every use of a collection also rides out the lag.
            let path = format!("{}/scopes/@ensureManifest/{uid}", place.bucket_path());
            let reply = self.rest.call(Method::POST, &path, &[]).await?;
            if reply.status >= 500 {
                reply.accepted()?;
            }
        }
        Ok(())
    }

    /// Deletes the resource at `path`, which is `place` or holds it.
    async fn remove(&self, place: &Place, path: &str) -> Result<()> {
        let reply = self.rest.call(Method::DELETE, path, &[]).await?;
        self.sdk.forget_scope_of(place);
        if reply.status == 404 { Ok(()) } else { reply.accepted().map(drop) }
    }

    /// `_default._default` is only emptied. Without a primary index it was never Lockstead's, and stays as it is.
    pub(super) async fn drop_collection(&self, place: &Place) -> Result<()> {
        if !place.is_default() {
            return self.remove(place, &place.collection_path()).await;
        }
        let mut indexes = self.indexes_of(place).await?;
        let is_listable = indexes
            .iter()
            .any(|listed| listed.is_primary && listed.index.state == IndexState::Ready);
        let Some(kv) = self.open(place).await?.filter(|_| is_listable) else { return Ok(()) };
        for mut run in self.rows(place.clone(), Scan::default()).await?.runs {
            while let Some(documents) = run.batches.try_next().await? {
                let ids: Vec<_> = documents.iter().map(|one| keys::id(place, &one.key)).collect();
                // To the server, a CAS of zero means any.
                each(ids.iter().map(|id| kv.remove(id, 0)).collect()).await?;
            }
        }
        // The primary one last, so that a drop that is cut short can be repeated.
        indexes.sort_by_key(|listed| listed.is_primary);
        for listed in indexes {
            self.drop_index(place, &listed.index.name).await?;
        }
        Ok(())
    }

    /// The default scope cannot be dropped, so it is emptied, or its bucket goes if it is alone there.
    pub(super) async fn drop_namespace(&self, records: &Place) -> Result<()> {
        if records.scope != DEFAULT {
            return self.remove(records, &records.scope_path()).await;
        }
        let Some(manifest) = self.rest.manifest(&records.bucket).await? else { return Ok(()) };
        // The server's own scopes start with an underscore.
        if manifest.scopes.iter().all(|scope| scope.name.starts_with('_')) {
            return self.remove(records, &records.bucket_path()).await;
        }
        for collection in manifest.collections(DEFAULT) {
            self.drop_collection(&records.beside(collection)).await?;
        }
        Ok(())
    }
}

//! What Couchbase cannot do or hold, found out before anything is created.

use std::collections::{BTreeMap, BTreeSet};

use lockstead_core::{
    Error, IndexField, Namespace, Result,
    seam::{NamespaceSettings, Step},
};
use serde::Deserialize;
use serde_json::Value;

use super::storage::Bucket;
use crate::{
    CouchbaseBackend,
    layout::Layout,
    place::{DEFAULT, Manifest, Place},
};

pub(super) const DEFAULT_RAM_MB: u32 = 128;
const MIN_RAM_MB: u32 = 100;

/// With more, no write can be durable.
const MAX_REPLICAS: u8 = 2;

/// The cluster's own limits, where it reports them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Cluster {
    nodes: Vec<Value>,
    /// In MiB, for all buckets on one node.
    memory_quota: Option<u64>,
    max_bucket_count: Option<usize>,
    max_scope_count: Option<usize>,
    max_collection_count: Option<usize>,
}

impl Cluster {
    fn members<'a>(&'a self, service: &'a str) -> impl Iterator<Item = &'a Value> {
        self.nodes.iter().filter(move |node| {
            let is_active =
                node["clusterMembership"].as_str().is_none_or(|state| state == "active");
            is_active
                && node["services"].as_array().is_some_and(|all| all.contains(&service.into()))
        })
    }

    pub(super) fn healthy_nodes(&self, service: &str) -> usize {
        self.members(service).filter(|node| node["status"] != "unhealthy").count()
    }

    /// A majority of two or three copies takes two nodes.
    fn can_replicate(&self) -> bool {
        self.members("kv").count() >= 2
    }

    /// With one replica, a lost node stops durable writes until a rebalance. With two it does not.
    pub(super) fn default_replicas(&self) -> u8 {
        self.members("kv").skip(1).take(MAX_REPLICAS.into()).map(|_| 1).sum()
    }
}

/// Refuses a bucket that has lost `_default._default`.
pub(super) fn check_default(bucket: &str, manifest: &Manifest) -> Result<()> {
    if manifest.collections(DEFAULT).contains(&DEFAULT) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the bucket `{bucket}` has no `_default`.`_default`, which Couchbase's transactions need and which cannot be created again; copy the data to another bucket"
    )))
}

fn has_unquotable_name(field: &IndexField) -> bool {
    let (path, inner) = match field {
        IndexField::Value(path) => (path, None),
        IndexField::Elements(array, inner) => (array, inner.as_ref()),
    };
    [path]
        .into_iter()
        .chain(inner)
        .flat_map(|path| path.names())
        .any(|name| name.contains(['`', '\\']))
}

/// Refuses a step that no cluster could take.
pub(super) fn check_step(namespace: &Namespace, step: &Step) -> Result<()> {
    let fault = match step {
        Step::CreateIndex(collection, spec) if spec.shape.unique => format!(
            "Couchbase has no unique indexes, so it cannot enforce `{}` of `{collection}`; drop `unique`, and make that value the document's key or check it under a lock",
            spec.name
        ),
        // The server keeps an index's keys as text, and does not escape these.
        Step::CreateIndex(collection, spec)
            if spec.shape.fields.iter().any(has_unquotable_name) =>
        {
            format!(
                "Couchbase cannot index a field with a backtick or a backslash in its name, as `{}` of `{collection}` would; rename the field",
                spec.name
            )
        }
        Step::CreateCollection(name)
            if name.as_str() != DEFAULT
                && (name.as_str().contains('.') || name.as_str().starts_with('_')) =>
        {
            format!(
                "Couchbase allows no `.` and no leading `_` in the name of the collection `{name}`; rename it, or set its `source` to a name without them"
            )
        }
        Step::CreateNamespace(NamespaceSettings { ram_mb: Some(..MIN_RAM_MB), .. }) => {
            format!("a Couchbase bucket needs at least {MIN_RAM_MB} MiB; raise `ram_mb`")
        }
        Step::CreateNamespace(NamespaceSettings { replicas: Some(replicas), .. })
            if *replicas > MAX_REPLICAS =>
        {
            format!(
                "Couchbase has no durable writes with more than {MAX_REPLICAS} replicas; lower `replicas`"
            )
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(fault).context(&namespace.service))
}

/// The collections that steps create, each with the settings for its bucket.
fn additions(layout: &Layout, steps: &[(Namespace, Step)]) -> Vec<(Place, NamespaceSettings)> {
    let addition = |(namespace, step): &(Namespace, Step)| match step {
        Step::CreateNamespace(settings) => Some((layout.records(namespace), *settings)),
        Step::CreateCollection(name) => {
            Some((layout.place(namespace, name), NamespaceSettings::default()))
        }
        _ => None,
    };
    steps.iter().filter_map(addition).collect()
}

/// Refuses additions that this cluster has no room for, or could not write durably to.
fn check_room(
    cluster: &Cluster,
    buckets: &[(Bucket, Manifest)],
    additions: &[(Place, NamespaceSettings)],
) -> Result<()> {
    let mut new_buckets = BTreeMap::new();
    for (place, settings) in additions {
        let name = &place.bucket;
        let existing = buckets.iter().find(|(bucket, _)| bucket.name == place.bucket);
        let replicas = match existing {
            Some((bucket, _)) if !["membase", "couchbase"].contains(&&*bucket.bucket_type) => {
                return Err(Error::invalid(format!(
                    "the bucket `{name}` does not persist writes; set `bucket` to one of type `couchbase`"
                )));
            }
            Some((bucket, manifest)) => {
                // A confined user sees only its own scopes.
                if manifest.has_scope(DEFAULT) {
                    check_default(name, manifest)?;
                }
                bucket.replica_number
            }
            None => new_buckets.entry(name).or_insert(*settings).replicas.unwrap_or(0),
        };
        if replicas > MAX_REPLICAS || replicas > 0 && !cluster.can_replicate() {
            return Err(Error::invalid(format!(
                "with {replicas} as the number of replicas of `{name}`, no write on this cluster is durable; use 0 replicas on one data node, and at most {MAX_REPLICAS} on more"
            )));
        }
    }

    let mut scopes = BTreeSet::new();
    let mut collections = BTreeSet::new();
    for (bucket, manifest) in buckets {
        for scope in &manifest.scopes {
            scopes.insert((&bucket.name, &scope.name));
            collections.extend(
                scope
                    .collections
                    .iter()
                    .map(|collection| (&bucket.name, &scope.name, &collection.name)),
            );
        }
    }
    // Those that the server makes for itself do not count.
    let counted = |scopes: &BTreeSet<(&String, &String)>,
                   collections: &BTreeSet<(&String, &String, &String)>| {
        (
            scopes.iter().filter(|(_, name)| !name.starts_with('_')).count(),
            collections.iter().filter(|(.., name)| !name.starts_with('_')).count(),
        )
    };
    let before = counted(&scopes, &collections);
    for (Place { bucket, scope, collection }, _) in additions {
        scopes.insert((bucket, scope));
        collections.insert((bucket, scope, collection));
    }
    let after = counted(&scopes, &collections);
    let used_mb =
        buckets.iter().filter_map(|(bucket, _)| bucket.quota["rawRAM"].as_u64()).sum::<u64>() >> 20;
    let wanted_mb: u64 = new_buckets
        .values()
        .map(|settings| u64::from(settings.ram_mb.unwrap_or(DEFAULT_RAM_MB)))
        .sum();

    let count = |n: usize| n as u64;
    let fewer = "drop environments that are no longer used, or let types share a collection with `source` and `type`";
    for (what, used, wanted, limit, remedy) in [
        (
            "buckets",
            count(buckets.len()),
            count(new_buckets.len()),
            count(cluster.max_bucket_count.unwrap_or(30)),
            "merge services, or put some on another cluster",
        ),
        (
            "MiB of bucket memory",
            used_mb,
            wanted_mb,
            cluster.memory_quota.unwrap_or(u64::MAX),
            "lower `ram_mb`, or raise the data service's memory quota",
        ),
        (
            "scopes",
            count(before.0),
            count(after.0 - before.0),
            count(cluster.max_scope_count.unwrap_or(1000)),
            "drop environments that are no longer used",
        ),
        (
            "collections",
            count(before.1),
            count(after.1 - before.1),
            count(cluster.max_collection_count.unwrap_or(1000)),
            fewer,
        ),
    ] {
        if wanted > 0 && used + wanted > limit {
            return Err(Error::invalid(format!(
                "this Couchbase cluster holds at most {limit} {what}; it has {used}, and {wanted} more would be needed; {remedy}"
            )));
        }
    }
    Ok(())
}

impl CouchbaseBackend {
    pub(super) async fn check_room(&self, steps: &[(Namespace, Step)]) -> Result<()> {
        let additions = additions(&self.layout, steps);
        if additions.is_empty() {
            return Ok(());
        }
        let mut buckets = Vec::new();
        for bucket in self.buckets().await? {
            let manifest = self.visible_manifest(&bucket.name).await?.unwrap_or_default();
            buckets.push((bucket, manifest));
        }
        check_room(&self.cluster().await?, &buckets, &additions)
    }
}

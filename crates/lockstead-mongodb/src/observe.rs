//! Finding out which databases, collections and indexes exist, and how far builds have come.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use lockstead_core::{
    CollectionName, ErrorKind, Namespace, Result, ServiceName,
    seam::{BuildProgress, IndexState, Observed, ObservedCollection, ObservedIndex, ReadOnlyKind},
};
use mongodb::{Database, error as driver};

use crate::{
    MongoBackend, Target, admin::is_the_servers, database_of, error, index, register, side_index,
};

impl MongoBackend {
    /// What a database holds, or `only` some of its collections.
    pub(crate) async fn look(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed> {
        let database = self.database(namespace);
        let mut observed = Observed::default();
        let filter = match only {
            None => doc! {},
            Some([]) => return Ok(observed),
            Some(names) => {
                doc! { "name": { "$in": Vec::from_iter(names.iter().map(CollectionName::as_str)) } }
            }
        };
        self.throttle.admit().await;
        for listed in self.list_collections(&database, filter).await? {
            let name = name_of(&listed).unwrap_or_default();
            let target = database.collection(name);
            match name.parse() {
                Ok(name) => {
                    _ = observed.collections.insert(name, self.look_at(&target, &listed).await?)
                }
                Err(_) if name == register::COLLECTION => self.report_expiry(&target).await?,
                Err(_) if name.starts_with("system.") => {}
                Err(_) => observed.unnameable.push(name.to_owned()),
            }
        }
        observed.unnameable.sort();
        Ok(observed)
    }

    async fn look_at(&self, target: &Target, listed: &Document) -> Result<ObservedCollection> {
        self.throttle.admit().await;
        let indexes = self.list_indexes(target).await?.unwrap_or_default();
        let mut indexes: Vec<_> = indexes.iter().filter_map(describe).collect();
        for index in indexes.iter_mut().filter(|index| index.state != IndexState::Ready) {
            index.state = IndexState::Building(self.progress(target, &index.name).await);
        }
        Ok(ObservedCollection {
            read_only: read_only_kind(listed),
            differences: differences(listed),
            ..ObservedCollection::keyed(indexes)
        })
    }

    pub(crate) async fn read_only_kind(&self, target: &Target) -> Result<Option<ReadOnlyKind>> {
        self.throttle.admit().await;
        let filter = doc! { "name": target.name() };
        let listed = self.list_collections(&database_of(target), filter).await?;
        Ok(listed.first().and_then(read_only_kind))
    }

    /// How far a build has come, if this user may see it.
    async fn progress(&self, target: &Target, index: &str) -> Option<BuildProgress> {
        let pipeline = |all_users| {
            vec![
                doc! { "$currentOp": { "idleConnections": true, "allUsers": all_users } },
                doc! { "$match": {
                    "ns": target.namespace().to_string(),
                    "command.indexes.name": index,
                    "progress": { "$exists": true },
                } },
                doc! { "$project": { "done": { "$toLong": "$progress.done" }, "total": { "$toLong": "$progress.total" } } },
            ]
        };
        // A confined user may see only its own operations.
        for all_users in [true, false] {
            self.throttle.admit().await;
            if let Ok(builds) = current_operations(&self.link, pipeline(all_users)).await {
                let count = |name| builds.first()?.get_i64(name).ok().map(i64::unsigned_abs);
                return Some(BuildProgress { done: count("done")?, total: count("total")? });
            }
        }
        None
    }

    /// Warns of a TTL index on our records. They hold no dates, so it deletes none, but whoever made
    /// it expects leases to expire that way.
    async fn report_expiry(&self, records: &Target) -> Result<()> {
        self.throttle.admit().await;
        for listed in self.list_indexes(records).await?.unwrap_or_default() {
            if spec_of(&listed).contains_key("expireAfterSeconds") {
                tracing::warn!(
                    "{} has the TTL index {:?}; Lockstead expires its own records, so drop it",
                    records.namespace(),
                    name_of(&listed).unwrap_or_default(),
                );
            }
        }
        Ok(())
    }

    /// Every database that this user may use.
    pub(crate) async fn database_names(&self) -> Result<Vec<String>> {
        let request = || {
            let client = self.link.client().clone();
            async move { client.list_database_names().authorized_databases(true).await }
        };
        // A fresh answer takes a read of some database, and the user may not have this one.
        let fresh = async |database: &str| {
            let records = self.link.client().database(database).collection(register::COLLECTION);
            self.link.list(&records, request).await?.map_err(error::of_read)
        };
        self.throttle.admit().await;
        match fresh(ServiceName::control().as_str()).await {
            Err(error) if error.kind() == ErrorKind::Denied => {}
            names => return names,
        }
        let names = self.link.repeat(request).await?.map_err(error::of_read)?;
        for name in names.iter().filter(|name| !is_the_servers(name)) {
            self.throttle.admit().await;
            match fresh(name).await {
                Err(error) if error.kind() == ErrorKind::Denied => {}
                names => return names,
            }
        }
        Ok(names)
    }

    pub(crate) async fn list_collections(
        &self,
        database: &Database,
        filter: Document,
    ) -> Result<Vec<Document>> {
        let command = doc! { "listCollections": 1, "filter": filter };
        let records = database.collection(register::COLLECTION);
        let listed = self.link.list(&records, || rows(database.clone(), command.clone()));
        listed.await?.map_err(error::of_read)
    }

    /// A collection's indexes as the server lists them, or `None` if it does not exist.
    pub(crate) async fn list_indexes(&self, target: &Target) -> Result<Option<Vec<Document>>> {
        // Without the build ids, an unfinished index looks ready.
        let command = doc! { "listIndexes": target.name(), "includeBuildUUIDs": true };
        let records = database_of(target).collection(register::COLLECTION);
        match self.link.list(&records, || rows(database_of(target), command.clone())).await? {
            Err(e) if error::code(&e) == Some(error::NAMESPACE_NOT_FOUND) => Ok(None),
            Err(e) if error::code(&e) == Some(error::NOT_SUPPORTED_ON_VIEW) => Ok(Some(Vec::new())),
            listed => listed.map(Some).map_err(error::of_read),
        }
    }
}

async fn rows(database: Database, command: Document) -> driver::Result<Vec<Document>> {
    database.run_cursor_command(command).await?.try_collect().await
}

/// The output of a pipeline that starts with `$currentOp`.
pub(crate) async fn current_operations(
    link: &crate::link::Link,
    pipeline: Vec<Document>,
) -> Result<Vec<Document>> {
    let command = doc! { "aggregate": 1, "pipeline": pipeline, "cursor": {} };
    let listed = link.repeat(|| rows(link.client().database("admin"), command.clone()));
    listed.await?.map_err(error::of_read)
}

fn read_only_kind(collection: &Document) -> Option<ReadOnlyKind> {
    let options = collection.get_document("options").ok()?;
    if options.contains_key("timeseries") {
        Some(ReadOnlyKind::TimeSeries)
    } else if options.contains_key("viewOn") {
        Some(ReadOnlyKind::View)
    } else {
        options.get_bool("capped").unwrap_or(false).then_some(ReadOnlyKind::Capped)
    }
}

/// A collection's options in words, apart from those that only make it its kind.
fn differences(collection: &Document) -> Vec<String> {
    let options = collection.get_document("options").into_iter().flat_map(Document::keys);
    let describe = |option: &String| match option.as_str() {
        "capped" | "max" | "size" | "timeseries" | "viewOn" | "pipeline" => None,
        "validationAction" | "validationLevel" => None,
        "validator" => Some("has a validator".to_owned()),
        "collation" => Some("compares its keys by a collation".to_owned()),
        "clusteredIndex" => Some("is clustered by its keys".to_owned()),
        "expireAfterSeconds" => Some("lets documents expire".to_owned()),
        other => Some(format!("has the option {other}")),
    };
    options.filter_map(describe).collect()
}

fn spec_of(listed: &Document) -> &Document {
    listed.get_document("spec").unwrap_or(listed)
}

/// The name of a listed index or collection.
pub(crate) fn name_of(listed: &Document) -> Option<&str> {
    spec_of(listed).get_str("name").ok()
}

pub(crate) fn describe(listed: &Document) -> Option<ObservedIndex> {
    let spec = spec_of(listed);
    let is_of_keys = |name: &str| name == index::OF_KEYS || spec.contains_key("clustered");
    let name = name_of(listed)
        .filter(|name| !is_of_keys(name) && !name.starts_with(side_index::PREFIX))?;
    let state = if listed.contains_key("buildUUID") {
        IndexState::Building(None)
    } else {
        IndexState::Ready
    };
    Some(ObservedIndex {
        descends_arrays: true,
        differences: index::differences(spec),
        ..ObservedIndex::new(name.to_owned(), index::shape(spec), state)
    })
}

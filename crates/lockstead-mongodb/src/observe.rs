//! Finding out which collections and indexes exist, and how far builds have come.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use lockstead_core::{
    CollectionName, Namespace, Result,
    seam::{IndexState, Observed, ObservedCollection, ObservedIndex, Progress},
};
use mongodb::{Database, options::ReadConcern};

use crate::{MongoBackend, error, index, register, side_index};

impl MongoBackend {
    /// What a database holds, or `only` some of its collections.
    pub(crate) async fn look(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed> {
        let database = self.database(namespace);
        let mut observed = Observed::default();
        let names = match only {
            Some(few @ ([] | [_])) => few.to_vec(),
            _ => {
                self.throttle.admit().await;
                let names = match only {
                    Some(_) => database.list_collection_names().await,
                    None => survey(&database, &mut observed).await,
                };
                let names = names.map_err(error::of_read)?;
                if only.is_none() && names.iter().any(|name| name == register::COLLECTION) {
                    self.throttle.admit().await;
                    report_expiry_of_records(&database).await;
                }
                let names = names.iter().filter_map(|name| name.parse().ok());
                names.filter(|name| only.is_none_or(|only| only.contains(name))).collect()
            }
        };
        for name in names {
            self.throttle.admit().await;
            let Some(listed) = list_raw(&database, name.as_str()).await? else { continue };
            let expiring =
                listed.iter().filter(|one| spec_of(one).contains_key("expireAfterSeconds"));
            let expiry = |index| format!("the expiry of the index {index} of `{name}`");
            observed.unmanaged.extend(expiring.filter_map(name_of).map(expiry));
            let mut indexes: Vec<_> = listed.iter().filter_map(describe).collect();
            for index in indexes.iter_mut().filter(|index| index.state != IndexState::Ready) {
                index.state =
                    IndexState::Building(self.progress(&database, &name, &index.name).await);
            }
            observed.collections.insert(name, ObservedCollection::keyed(indexes));
        }
        Ok(observed)
    }

    /// How far a build has come, if this user may see it.
    async fn progress(
        &self,
        database: &Database,
        collection: &CollectionName,
        index: &str,
    ) -> Option<Progress> {
        let operation = |all_users| self.build_operation(database, collection, index, all_users);
        let build = match operation(true).await {
            // A confined user may see only its own operations.
            Err(_) => operation(false).await.ok()??,
            Ok(build) => build?,
        };
        let count = |name| build.get_i64(name).ok().map(i64::unsigned_abs);
        Some(Progress { done: count("done")?, total: count("total")? })
    }

    async fn build_operation(
        &self,
        database: &Database,
        collection: &CollectionName,
        index: &str,
        all_users: bool,
    ) -> mongodb::error::Result<Option<Document>> {
        let pipeline = [
            doc! { "$currentOp": { "idleConnections": true, "allUsers": all_users } },
            doc! { "$match": {
                "ns": format!("{}.{collection}", database.name()),
                "command.indexes.name": index,
                "progress": { "$exists": true },
            } },
            doc! { "$project": { "done": { "$toLong": "$progress.done" }, "total": { "$toLong": "$progress.total" } } },
        ];
        self.throttle.admit().await;
        let admin = self.client.database("admin");
        admin.aggregate(pipeline).read_concern(ReadConcern::local()).await?.try_next().await
    }
}

/// The names of all collections, noting what Lockstead has no words for.
async fn survey(
    database: &Database,
    observed: &mut Observed,
) -> mongodb::error::Result<Vec<String>> {
    let mut listed = database.run_cursor_command(doc! { "listCollections": 1 }).await?;
    let mut names = Vec::new();
    while let Some(collection) = listed.try_next().await? {
        let name = collection.get_str("name").unwrap_or_default();
        if name.parse::<CollectionName>().is_ok() {
            let options = collection.get_document("options").into_iter().flat_map(Document::keys);
            observed
                .unmanaged
                .extend(options.map(|option| format!("the option {option} of `{name}`")));
        } else if name != register::COLLECTION && !name.starts_with("system.") {
            observed.unnameable.push(name.to_owned());
        }
        names.push(name.to_owned());
    }
    Ok(names)
}

/// Warns of a TTL index on our records. They hold no dates, so it deletes none, but whoever made it
/// expects leases to expire that way.
async fn report_expiry_of_records(database: &Database) {
    let Ok(mut indexes) =
        database.collection::<Document>(register::COLLECTION).list_indexes().await
    else {
        return;
    };
    while let Ok(Some(index)) = indexes.try_next().await {
        if let Some(options) = index.options.filter(|options| options.expire_after.is_some()) {
            let (name, database) = (options.name.unwrap_or_default(), database.name());
            tracing::warn!(
                "{database}.{} has the TTL index {name:?}; Lockstead expires its own records, so drop it",
                register::COLLECTION
            );
        }
    }
}

/// A collection's indexes, or `None` if it does not exist.
pub(crate) async fn list_indexes(
    database: &Database,
    collection: &str,
) -> Result<Option<Vec<ObservedIndex>>> {
    Ok(list_raw(database, collection)
        .await?
        .map(|listed| listed.iter().filter_map(describe).collect()))
}

pub(crate) async fn list_raw(
    database: &Database,
    collection: &str,
) -> Result<Option<Vec<Document>>> {
    // Without the build ids, an unfinished index looks ready.
    let command = doc! { "listIndexes": collection, "includeBuildUUIDs": true };
    match database.run_cursor_command(command).await {
        Err(e) if error::code(&e) == Some(error::NAMESPACE_NOT_FOUND) => Ok(None),
        Err(e) if error::code(&e) == Some(error::NOT_SUPPORTED_ON_VIEW) => Ok(Some(Vec::new())),
        cursor => {
            cursor.map_err(error::of_read)?.try_collect().await.map(Some).map_err(error::of_read)
        }
    }
}

fn spec_of(listed: &Document) -> &Document {
    listed.get_document("spec").unwrap_or(listed)
}

pub(crate) fn name_of(listed: &Document) -> Option<&str> {
    spec_of(listed).get_str("name").ok()
}

pub(crate) fn describe(listed: &Document) -> Option<ObservedIndex> {
    let name =
        name_of(listed).filter(|name| *name != "_id_" && !name.starts_with(side_index::PREFIX))?;
    let state = if listed.contains_key("buildUUID") {
        IndexState::Building(None)
    } else {
        IndexState::Ready
    };
    Some(ObservedIndex {
        name: name.to_owned(),
        shape: index::shape(spec_of(listed)),
        descends_arrays: true,
        state,
    })
}

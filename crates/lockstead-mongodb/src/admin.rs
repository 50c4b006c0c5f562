//! Observing, creating and dropping collections and indexes.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use lockstead_core::{
    CollectionName, Environment, Namespace, Result, ServiceName,
    seam::{
        Admin, IndexState, Observed, ObservedCollection, ObservedIndex, Password, Progress, Step,
        UserState,
    },
};
use mongodb::{Database, options::ReadConcern};

use crate::{
    MongoBackend,
    error::{self, Duplicate},
    index, register, side_index, suffix,
};

#[async_trait::async_trait]
impl Admin for MongoBackend {
    async fn services(&self, environment: &Environment) -> Result<Vec<ServiceName>> {
        let names = self
            .client
            .list_database_names()
            .authorized_databases(true)
            .await
            .map_err(error::of_read)?;
        let suffix = suffix(environment);
        Ok(names.iter().filter_map(|name| name.strip_suffix(&suffix)?.parse().ok()).collect())
    }

    async fn observe(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed> {
        let database = self.database(namespace);
        let names = match only {
            Some(names) => names.to_vec(),
            None => {
                report_expiry_of_records(&database).await;
                let names = database.list_collection_names().await.map_err(error::of_read)?;
                names.iter().filter_map(|name| name.parse().ok()).collect()
            }
        };
        let mut observed = Observed::default();
        for name in names {
            let Some(mut indexes) = list_indexes(&database, name.as_str()).await? else { continue };
            for index in indexes.iter_mut().filter(|index| index.state != IndexState::Ready) {
                index.state =
                    IndexState::Building(self.progress(&database, &name, &index.name).await);
            }
            observed.collections.insert(name, ObservedCollection::keyed(indexes));
        }
        Ok(observed)
    }

    async fn apply(&self, namespace: &Namespace, step: &Step) -> Result<()> {
        let (collection, mut command) = match step {
            Step::CreateCollection(name) => (name, doc! { "create": name.as_str() }),
            // No `maxTimeMS`: when that expires, the server aborts the build.
            Step::CreateIndex(name, spec) => {
                (name, doc! { "createIndexes": name.as_str(), "indexes": index::definitions(spec) })
            }
            // A database comes with its first collection, and the server builds unaided.
            Step::CreateNamespace(_) | Step::BuildIndexes(..) => return Ok(()),
            Step::DropIndex(name, index) => return self.drop_index(namespace, name, index).await,
            Step::DropCollection(name) => {
                return self
                    .collection(namespace, name.as_str())
                    .drop()
                    .await
                    .map_err(error::of_read);
            }
            Step::DropNamespace => {
                return self.database(namespace).drop().await.map_err(error::of_read);
            }
        };
        command.insert("writeConcern", doc! { "w": "majority", "j": true });
        let Err(failure) = self.database(namespace).run_command(command).await else {
            return Ok(());
        };
        match (error::code(&failure), error::duplicate(&failure, collection)) {
            (
                Some(
                    error::NAMESPACE_EXISTS
                    | error::INDEX_OPTIONS_CONFLICT
                    | error::INDEX_KEY_SPECS_CONFLICT,
                ),
                _,
            ) => Ok(()),
            (_, Some(Duplicate::Indexed(duplicate))) => Err(duplicate),
            // A step can be taken again, so an unknown outcome is only a reason to retry.
            _ => Err(error::of_read(failure)),
        }
    }

    async fn observe_user(&self, namespace: &Namespace) -> Result<UserState> {
        self.user_state(namespace).await
    }

    async fn grant_user(&self, namespace: &Namespace, password: &Password) -> Result<()> {
        self.create_or_extend_user(namespace, password).await
    }
}

impl MongoBackend {
    /// Drops an index, and the twin and side indexes that no other index needs.
    async fn drop_index(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        name: &str,
    ) -> Result<()> {
        let listed = list_indexes(&self.database(namespace), collection.as_str()).await?;
        let (doomed, kept): (Vec<_>, Vec<_>) =
            listed.into_iter().flatten().partition(|index| index.name == name);
        let helpers = |indexes: &[ObservedIndex]| -> Vec<String> {
            indexes
                .iter()
                .filter_map(|index| index.shape.as_ref())
                .flat_map(index::helper_names)
                .collect()
        };
        let needed = helpers(&kept);
        let unneeded = helpers(&doomed).into_iter().filter(|helper| !needed.contains(helper));
        for name in doomed.into_iter().map(|index| index.name).chain(unneeded) {
            match self.collection(namespace, collection.as_str()).drop_index(name).await {
                Err(e)
                    if !matches!(
                        error::code(&e),
                        Some(error::INDEX_NOT_FOUND | error::NAMESPACE_NOT_FOUND)
                    ) =>
                {
                    return Err(error::of_read(e));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// How far a build has come, if this user may see it.
    async fn progress(
        &self,
        database: &Database,
        collection: &CollectionName,
        index: &str,
    ) -> Option<Progress> {
        let pipeline = [
            doc! { "$currentOp": { "idleConnections": true } },
            doc! { "$match": {
                "ns": format!("{}.{collection}", database.name()),
                "command.indexes.name": index,
                "progress": { "$exists": true },
            } },
            doc! { "$project": { "done": { "$toLong": "$progress.done" }, "total": { "$toLong": "$progress.total" } } },
        ];
        let admin = self.client.database("admin");
        let build = admin
            .aggregate(pipeline)
            .read_concern(ReadConcern::local())
            .await
            .ok()?
            .try_next()
            .await
            .ok()??;
        let count = |name| build.get_i64(name).ok().map(i64::unsigned_abs);
        Some(Progress { done: count("done")?, total: count("total")? })
    }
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
    // Without the build ids, an unfinished index looks ready.
    let command = doc! { "listIndexes": collection, "includeBuildUUIDs": true };
    let listed: Vec<Document> = match database.run_cursor_command(command).await {
        Err(e) if error::code(&e) == Some(error::NAMESPACE_NOT_FOUND) => return Ok(None),
        Err(e) if error::code(&e) == Some(error::NOT_SUPPORTED_ON_VIEW) => Vec::new(),
        cursor => cursor.map_err(error::of_read)?.try_collect().await.map_err(error::of_read)?,
    };
    let describe = |listed: &Document| {
        let spec = listed.get_document("spec").unwrap_or(listed);
        let name = spec
            .get_str("name")
            .ok()
            .filter(|name| *name != "_id_" && !name.starts_with(side_index::PREFIX))?;
        let state = if listed.contains_key("buildUUID") {
            IndexState::Building(None)
        } else {
            IndexState::Ready
        };
        Some(ObservedIndex {
            name: name.to_owned(),
            shape: index::shape(spec),
            descends_arrays: true,
            state,
        })
    };
    Ok(Some(listed.iter().filter_map(describe).collect()))
}

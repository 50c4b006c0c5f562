//! Observing, creating and dropping collections and indexes.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use lockstead_core::{
    CollectionName, Environment, IndexSpec, Namespace, Result, ServiceName,
    seam::{
        Admin, IndexState, Observed, ObservedCollection, ObservedIndex, Password, Progress, Step,
        Throttle, UserState,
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
        self.throttle.admit().await;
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

    async fn apply(&self, namespace: &Namespace, step: &Step) -> Result<()> {
        let dropped = match step {
            Step::CreateCollection(name) => return self.create(namespace, name, &[]).await,
            Step::CreateIndex(name, spec) => return self.create(namespace, name, &[spec]).await,
            // A database comes with its first collection, and the server builds unaided.
            Step::CreateNamespace(_) | Step::BuildIndexes(..) => return Ok(()),
            Step::DropIndex(name, index) => return self.drop_index(namespace, name, index).await,
            Step::DropCollection(name) => {
                self.throttle.admit().await;
                self.collection(namespace, name.as_str()).drop().await
            }
            Step::DropNamespace => {
                self.throttle.admit().await;
                self.database(namespace).drop().await
            }
        };
        dropped.map_err(error::of_read)
    }

    async fn apply_together(&self, namespace: &Namespace, steps: &[Step]) -> Result<()> {
        let (mut created, mut specs) = (None, Vec::new());
        for step in steps {
            match step {
                Step::CreateCollection(name) => created = Some(name),
                Step::CreateIndex(name, spec) => {
                    created = Some(name);
                    specs.push(spec);
                }
                other => self.apply(namespace, other).await?,
            }
        }
        match created {
            Some(collection) => self.create(namespace, collection, &specs).await,
            None => Ok(()),
        }
    }

    fn throttle(&self) -> Option<&Throttle> {
        Some(&self.throttle)
    }

    async fn observe_user(&self, namespace: &Namespace) -> Result<UserState> {
        self.user_state(namespace).await
    }

    async fn grant_user(&self, namespace: &Namespace, password: &Password) -> Result<()> {
        self.create_or_extend_user(namespace, password).await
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

impl MongoBackend {
    /// Drops an index, and the twin and side indexes that no other index needs.
    async fn drop_index(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        name: &str,
    ) -> Result<()> {
        self.throttle.admit().await;
        let raw =
            list_raw(&self.database(namespace), collection.as_str()).await?.unwrap_or_default();
        let build = raw
            .iter()
            .find(|listed| name_of(listed) == Some(name))
            .and_then(|listed| listed.get("buildUUID"));
        if let Some(build) = build {
            // The server aborts a build only when asked to drop all that it is building.
            let together = raw.iter().filter(|listed| listed.get("buildUUID") == Some(build));
            return self
                .drop_indexes(namespace, collection, together.filter_map(name_of).collect())
                .await;
        }
        let (doomed, kept): (Vec<_>, Vec<_>) =
            raw.iter().filter_map(describe).partition(|index| index.name == name);
        let helpers = |indexes: &[ObservedIndex]| -> Vec<String> {
            indexes
                .iter()
                .filter_map(|index| index.shape.as_ref())
                .flat_map(index::helper_names)
                .collect()
        };
        let needed = helpers(&kept);
        let unneeded = helpers(&doomed).into_iter().filter(|helper| !needed.contains(helper));
        let names: Vec<_> = doomed.into_iter().map(|index| index.name).chain(unneeded).collect();
        let present =
            raw.iter().filter_map(name_of).filter(|name| names.iter().any(|own| own == name));
        self.drop_indexes(namespace, collection, present.collect()).await
    }

    async fn drop_indexes(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        names: Vec<&str>,
    ) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        self.throttle.admit().await;
        let command = doc! { "dropIndexes": collection.as_str(), "index": names, "writeConcern": { "w": "majority" } };
        match self.database(namespace).run_command(command).await {
            Err(e)
                if !matches!(
                    error::code(&e),
                    Some(error::INDEX_NOT_FOUND | error::NAMESPACE_NOT_FOUND)
                ) =>
            {
                Err(error::of_read(e))
            }
            _ => Ok(()),
        }
    }

    /// Creates a collection with some indexes, or adds them to it, in one request.
    async fn create(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        specs: &[&IndexSpec],
    ) -> Result<()> {
        let mut indexes: Vec<Document> = Vec::new();
        for definition in specs.iter().flat_map(|spec| index::definitions(spec)) {
            // Two indexes on one field have one side index.
            indexes.extend((!indexes.contains(&definition)).then_some(definition));
        }
        // No `maxTimeMS`: when that expires, the server aborts the build.
        let mut command = match indexes.is_empty() {
            true => doc! { "create": collection.as_str() },
            false => doc! { "createIndexes": collection.as_str(), "indexes": indexes },
        };
        command.insert("writeConcern", doc! { "w": "majority", "j": true });
        self.throttle.admit().await;
        let Err(failure) = self.database(namespace).run_command(command).await else {
            return Ok(());
        };
        match (error::code(&failure), error::duplicate(&failure, collection)) {
            (Some(error::NAMESPACE_EXISTS), _) => Ok(()),
            // One clash stops them all, so it is an error that makes the caller try each alone.
            (Some(error::INDEX_OPTIONS_CONFLICT | error::INDEX_KEY_SPECS_CONFLICT), _)
                if specs.len() == 1 =>
            {
                Ok(())
            }
            (_, Some(Duplicate::Indexed(duplicate))) => Err(duplicate),
            // A step can be taken again, so an unknown outcome is only a reason to retry.
            _ => Err(error::of_read(failure)),
        }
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

async fn list_raw(database: &Database, collection: &str) -> Result<Option<Vec<Document>>> {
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

fn name_of(listed: &Document) -> Option<&str> {
    spec_of(listed).get_str("name").ok()
}

fn describe(listed: &Document) -> Option<ObservedIndex> {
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

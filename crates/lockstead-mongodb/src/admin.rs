//! Creating and dropping collections and indexes.

use bson::{Document, doc};
use lockstead_core::{
    CollectionName, Environment, IndexSpec, Namespace, Result, ServiceName,
    seam::{Admin, Observed, ObservedIndex, Password, Step, Throttle, UserState},
};

use crate::{
    MongoBackend,
    error::{self, Duplicate},
    index,
    observe::{describe, list_raw, name_of},
    suffix,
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
        self.look(namespace, only).await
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
}

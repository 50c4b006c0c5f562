//! Creating and dropping collections and indexes.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Document, doc};
use lockstead_core::{
    CollectionName, Environment, Error, IndexSpec, Namespace, Result, ServiceName,
    seam::{Admin, Observed, ObservedIndex, Password, Step, Throttle, UserState},
};
use mongodb::{Database, error as driver};

use crate::{
    MongoBackend,
    error::{self, Duplicate},
    index,
    link::{Needs, Sent},
    observe::{describe, name_of},
    register, side_index, suffix,
};

/// How long a collection's writers may be kept waiting while its open transactions end. It is less
/// than the time after which a step counts as a build in flight.
const TRANSACTION_WAIT_MS: i32 = 400;

#[async_trait::async_trait]
impl Admin for MongoBackend {
    async fn services(&self, environment: &Environment) -> Result<Vec<ServiceName>> {
        let suffix = suffix(environment);
        let names = self.database_names().await?;
        Ok(names.iter().filter_map(|name| name.strip_suffix(&suffix)?.parse().ok()).collect())
    }

    async fn unnameable_databases(&self, environment: &Environment) -> Result<Vec<String>> {
        // Other programs' databases count as `main`.
        if environment.tag().is_some() {
            return Ok(Vec::new());
        }
        let mut names = self.database_names().await?;
        names.retain(|name| !is_the_servers(name) && !is_nameable(name));
        Ok(names)
    }

    async fn observe(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed> {
        self.look(namespace, only).await
    }

    async fn check(&self, steps: &[(Namespace, Step)]) -> Result<()> {
        let mut additions: BTreeMap<_, BTreeSet<String>> = BTreeMap::new();
        for (namespace, step) in steps {
            if let Step::CreateIndex(collection, spec) = step {
                let names = additions.entry((namespace, collection)).or_default();
                names.insert(spec.name.to_string());
                names.extend(index::helper_names(&spec.shape));
            }
        }
        for ((namespace, collection), mut names) in additions {
            let creation = (namespace.clone(), Step::CreateCollection(collection.clone()));
            if !steps.contains(&creation) {
                self.throttle.admit().await;
                let target = self.collection(namespace, collection.as_str());
                let existing = self.list_indexes(&target).await?.unwrap_or_default();
                names.extend(existing.iter().filter_map(name_of).map(str::to_owned));
            }
            names.insert(index::OF_KEYS.to_owned());
            index::check_room(collection, &names)?;
        }
        Ok(())
    }

    async fn apply(&self, namespace: &Namespace, step: &Step) -> Result<()> {
        match step {
            Step::CreateCollection(name) => self.create(namespace, name, &[]).await,
            Step::CreateIndex(name, spec) => self.add_indexes(namespace, name, &[spec]).await,
            // A database comes with its first collection, and the server builds unaided.
            Step::CreateNamespace(_) | Step::BuildIndexes(..) => Ok(()),
            Step::DropIndex(name, index) => self.drop_index(namespace, name, index).await,
            Step::DropCollection(name) => {
                self.remove(&self.database(namespace), doc! { "drop": name.as_str() }).await
            }
            Step::DropNamespace => self.drop_database(namespace).await,
        }
    }

    async fn apply_together(&self, namespace: &Namespace, steps: &[Step]) -> Result<()> {
        let mut created = None;
        let mut indexed = None;
        let mut specs = Vec::new();
        for step in steps {
            match step {
                Step::CreateCollection(name) => created = Some(name),
                Step::CreateIndex(name, spec) => {
                    indexed = Some(name);
                    specs.push(spec);
                }
                other => self.apply(namespace, other).await?,
            }
        }
        match (created, indexed) {
            (Some(collection), _) => self.create(namespace, collection, &specs).await,
            (None, Some(collection)) => self.add_indexes(namespace, collection, &specs).await,
            (None, None) => Ok(()),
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

pub(crate) fn is_the_servers(database: &str) -> bool {
    ["admin", "config", "local"].contains(&database)
}

/// Whether a database can be one environment of a service.
fn is_nameable(database: &str) -> bool {
    let service = match database.split_once('~') {
        Some((service, tag)) if Environment::is_tag(tag) => service,
        _ => database,
    };
    service.parse::<ServiceName>().is_ok()
}

fn durable(mut command: Document) -> Document {
    command.insert("writeConcern", doc! { "w": "majority", "j": true });
    command
}

impl MongoBackend {
    /// Makes one management call, within the budget. The inner result is the server's answer. Any
    /// step can be taken again, so an unknown outcome is only a reason to retry.
    pub(crate) async fn manage(
        &self,
        database: &Database,
        command: Document,
    ) -> Result<driver::Result<Document>> {
        self.throttle.admit().await;
        let database = database.clone();
        let request = async move { database.run_command(command).await };
        match self.link.send(Needs::Majority, request).await? {
            Sent::Done { output: Ok(reply), .. } if reply.contains_key("writeConcernError") => {
                Err(Error::unavailable("MongoDB: a majority did not confirm the change"))
            }
            Sent::Done { output, .. } => Ok(output),
            Sent::Abandoned(cause) => Err(cause),
        }
    }

    /// Runs a command that drops something, which may have gone already.
    async fn remove(&self, database: &Database, command: Document) -> Result<()> {
        let is_gone = |code| matches!(code, error::INDEX_NOT_FOUND | error::NAMESPACE_NOT_FOUND);
        match self.manage(database, durable(command)).await? {
            Err(e) if !error::code(&e).is_some_and(is_gone) => Err(error::of_read(e)),
            _ => {
                self.link.await_old_read_leases(None).await;
                Ok(())
            }
        }
    }

    /// `readWrite` may drop each collection but not the database, which goes with the last one.
    async fn drop_database(&self, namespace: &Namespace) -> Result<()> {
        let database = self.database(namespace);
        match self.remove(&database, doc! { "dropDatabase": 1 }).await {
            Err(error) if error.kind() == lockstead_core::ErrorKind::Denied => {}
            dropped => return dropped,
        }
        self.throttle.admit().await;
        let listed = self.list_collections(&database, doc! {}).await?;
        let mut names: Vec<_> = listed.iter().filter_map(name_of).collect();
        names.retain(|name| !name.starts_with("system."));
        // The records go last, so that an interrupted drop leaves an environment that is listed.
        names.sort_by_key(|name| *name == register::COLLECTION);
        for name in names {
            self.remove(&database, doc! { "drop": name }).await?;
        }
        Ok(())
    }

    /// Drops an index, and the twin and side indexes that no other index needs.
    async fn drop_index(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        name: &str,
    ) -> Result<()> {
        self.throttle.admit().await;
        let target = self.collection(namespace, collection.as_str());
        let raw = self.list_indexes(&target).await?.unwrap_or_default();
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
        self.check_no_long_transaction(namespace, collection).await?;
        let command = doc! { "dropIndexes": collection.as_str(), "index": names };
        self.remove(&self.database(namespace), command).await
    }

    async fn add_indexes(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        specs: &[&IndexSpec],
    ) -> Result<()> {
        self.check_no_long_transaction(namespace, collection).await?;
        self.create(namespace, collection, specs).await
    }

    /// A change to a collection's indexes waits for its open transactions, and every write then
    /// waits behind that change. A build can have no time limit, so this tries the same wait with
    /// one: it drops an index that cannot exist.
    async fn check_no_long_transaction(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
    ) -> Result<()> {
        let command = doc! {
            "dropIndexes": collection.as_str(),
            "index": side_index::PREFIX,
            "maxTimeMS": TRANSACTION_WAIT_MS,
        };
        match self.manage(&self.database(namespace), command).await? {
            Err(e) if error::code(&e) == Some(error::TIME_LIMIT_EXPIRED) => {
                Err(Error::unavailable(format!(
                    "MongoDB: the indexes of {collection} can change once its open transactions have ended"
                )))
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
            if !indexes.contains(&definition) {
                indexes.push(definition);
            }
        }
        // No `maxTimeMS`: when that expires, the server aborts the build.
        let command = match indexes.is_empty() {
            true => doc! { "create": collection.as_str() },
            // By default a build waits for every member, and so for ever while one is down.
            false => {
                doc! { "createIndexes": collection.as_str(), "indexes": indexes, "commitQuorum": "majority" }
            }
        };
        let Err(failure) = self.manage(&self.database(namespace), durable(command)).await? else {
            return Ok(());
        };
        match error::refusal(&failure) {
            Some((error::NAMESPACE_EXISTS, _)) => Ok(()),
            // One clash stops them all, so it is an error that makes the caller try each alone.
            Some((error::INDEX_OPTIONS_CONFLICT | error::INDEX_KEY_SPECS_CONFLICT, _))
                if specs.len() == 1 =>
            {
                Ok(())
            }
            Some((code, message))
                if let Some(Duplicate::Indexed(duplicate)) =
                    error::duplicate(code, message, collection) =>
            {
                Err(duplicate)
            }
            _ => Err(error::of_read(failure)),
        }
    }
}

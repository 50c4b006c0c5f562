//! Observing storage, and dispatching the steps that change it.

mod definition;
mod indexes;
mod limits;
mod storage;
mod user;

use lockstead_core::{
    CollectionName, Environment, Namespace, Result, ServiceName,
    seam::{
        Admin, IndexState, Location, NamespaceState, Observed, ObservedCollection, Password, Step,
        Throttle, UserState,
    },
};

pub(crate) use self::limits::Cluster;
use self::{
    indexes::{Listed, RECORDS_INDEX},
    storage::Bucket,
};
use crate::{
    CouchbaseBackend, denial,
    layout::{is_branch_scope, name_for, scope_name},
    place::{DEFAULT, Place, RECORDS, collection_name},
};

impl CouchbaseBackend {
    /// The collections of a scope. A user who may not list them sees those that have an index which
    /// it may see, and those that it asks about. Asking for all is then denied, or they would look missing.
    async fn collections(
        &self,
        records: &Place,
        asked: Option<Vec<Place>>,
    ) -> Result<(Vec<String>, Vec<Listed>)> {
        let denied = || {
            let scope = format!("the scope `{}` of the bucket `{}`", records.scope, records.bucket);
            denial::lacks_role(&self.rest.user, "query_manage_index", &scope)
        };
        if let Some(manifest) = self.visible_manifest(&records.bucket).await? {
            if !manifest.has_scope(&records.scope) && self.rest.has(records).await? {
                // It is hidden, unless it has just been created.
                let is_new = self
                    .visible_manifest(&records.bucket)
                    .await?
                    .is_some_and(|now| now.has_scope(&records.scope));
                return if is_new { Ok(Default::default()) } else { Err(denied()) };
            }
            let names: Vec<_> =
                manifest.collections(&records.scope).into_iter().map(str::to_owned).collect();
            let indexes = if names.is_empty() { Vec::new() } else { self.indexes(records).await? };
            return Ok((names, indexes));
        }
        let asked = asked.ok_or_else(denied)?;
        let indexes = self.indexes(records).await?;
        let mut names: Vec<_> = indexes.iter().map(|listed| listed.collection.clone()).collect();
        for place in asked {
            if !names.contains(&place.collection) && self.rest.has(&place).await? {
                names.push(place.collection);
            }
        }
        names.sort();
        names.dedup();
        Ok((names, indexes))
    }
}

#[async_trait::async_trait]
impl Admin for CouchbaseBackend {
    fn locate(&self, service: &ServiceName, location: &Location) {
        self.layout.locate(service, location);
    }

    async fn services(&self, environment: &Environment) -> Result<Vec<ServiceName>> {
        let scope = scope_name(None, environment);
        let mut services = Vec::new();
        for Bucket { name, .. } in self.buckets().await? {
            let Ok(service) = name.parse() else { continue };
            let manifest = self.visible_manifest(&name).await?;
            if manifest
                .map_or(scope == DEFAULT, |manifest| !manifest.collections(&scope).is_empty())
            {
                services.push(service);
            }
        }
        Ok(services)
    }

    async fn name_other_locations(&self) -> Result<Vec<(ServiceName, Location)>> {
        let buckets = self.buckets().await?;
        let mut named = Vec::new();
        for Bucket { name: bucket, .. } in &buckets {
            for scope in self.visible_manifest(bucket).await?.unwrap_or_default().scopes {
                let is_default = scope.name == DEFAULT;
                // The server's own scopes start with an underscore.
                let is_known = if is_default {
                    bucket.parse::<ServiceName>().is_ok()
                } else {
                    scope.name.starts_with('_') || is_branch_scope(&scope.name)
                };
                let location =
                    Location { bucket: bucket.clone(), scope: (!is_default).then_some(scope.name) };
                let is_taken = |name: &str| {
                    buckets.iter().any(|other| other.name == name)
                        || self.layout.is_taken(name, &location)
                };
                if let Some(service) = name_for(&location, is_taken).filter(|_| !is_known) {
                    self.layout.locate(&service, &location);
                    named.push((service, location));
                }
            }
        }
        Ok(named)
    }

    async fn observe(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed> {
        let records = self.layout.records(namespace);
        let mut observed = Observed { namespace: NamespaceState::Absent, ..Observed::default() };
        let Some(bucket) = self.rest.get::<Bucket>(&records.bucket_path()).await? else {
            return Ok(observed);
        };
        if !bucket.is_warm() {
            observed.namespace = NamespaceState::Starting;
        }
        let asked =
            only.map(|names| names.iter().map(|name| self.layout.place(namespace, name)).collect());
        let (stored, indexes) = self.collections(&records, asked).await?;

        let lists_records = indexes.iter().any(|listed| {
            (&*listed.collection, &*listed.index.name) == (RECORDS, RECORDS_INDEX)
                && !matches!(listed.index.state, IndexState::Failed(_))
        });
        if bucket.is_warm() && stored.contains(&records.collection) && lists_records {
            observed.namespace = NamespaceState::Ready;
        }
        for stored in stored {
            let Some(name) =
                collection_name(&stored).filter(|name| only.is_none_or(|only| only.contains(name)))
            else {
                observed.unnameable.extend((only.is_none() && stored != RECORDS).then_some(stored));
                continue;
            };
            let own = || indexes.iter().filter(|listed| listed.collection == stored);
            let collection = ObservedCollection {
                key_index: indexes::best_primary(own()).map(|listed| listed.index.state.clone()),
                indexes: own()
                    .filter(|listed| !listed.is_primary)
                    .map(|listed| listed.index.clone())
                    .collect(),
                is_permanent: records.beside(&stored).is_default(),
                ..ObservedCollection::default()
            };
            observed.collections.insert(name, collection);
        }
        Ok(observed)
    }

    async fn check(&self, steps: &[(Namespace, Step)]) -> Result<()> {
        steps.iter().try_for_each(|(namespace, step)| limits::check_step(namespace, step))?;
        self.check_room(steps).await
    }

    async fn apply(&self, namespace: &Namespace, step: &Step) -> Result<()> {
        limits::check_step(namespace, step)?;
        let place = |name| self.layout.place(namespace, name);
        match step {
            Step::CreateNamespace(settings) => {
                self.create_namespace(&self.layout.records(namespace), *settings).await
            }
            Step::CreateCollection(name) => {
                self.create_collection(&place(name), &[]).await?;
                self.define_primary(&place(name)).await
            }
            Step::CreateIndex(name, spec) => self.define_index(&place(name), spec).await,
            Step::BuildIndexes(name, indexes) => self.build(&place(name), indexes).await,
            Step::DropIndex(name, index) => self.drop_index(&place(name), index).await,
            Step::DropCollection(name) => self.drop_collection(&place(name)).await,
            Step::DropNamespace => self.drop_namespace(&self.layout.records(namespace)).await,
        }
    }

    fn throttle(&self) -> Option<&Throttle> {
        Some(&self.rest.throttle)
    }

    async fn observe_user(&self, namespace: &Namespace) -> Result<UserState> {
        self.user_state(&namespace.service, &self.layout.records(namespace)).await
    }

    async fn grant_user(&self, namespace: &Namespace, password: &Password) -> Result<()> {
        self.create_or_extend_user(&namespace.service, &self.layout.records(namespace), password)
            .await
    }
}

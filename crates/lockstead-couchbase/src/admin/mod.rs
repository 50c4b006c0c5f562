//! Observing storage, and dispatching the steps that change it.

mod definition;
mod indexes;
mod limits;
mod storage;
mod user;

use lockstead_core::{
    CollectionName, Environment, Namespace, Result, ServiceName,
    seam::{
        Admin, IndexState, NamespaceState, Observed, ObservedCollection, Password, Step, Throttle,
        UserState,
    },
};

use self::{indexes::RECORDS_INDEX, storage::Bucket};
use crate::{
    CouchbaseBackend,
    place::{Place, RECORDS, collection_name, scope_name},
};

#[async_trait::async_trait]
impl Admin for CouchbaseBackend {
    async fn services(&self, environment: &Environment) -> Result<Vec<ServiceName>> {
        let scope = scope_name(environment);
        let mut services = Vec::new();
        for Bucket { name, .. } in self.buckets().await? {
            if let Ok(service) = name.parse()
                && self
                    .rest
                    .manifest(&name)
                    .await?
                    .is_some_and(|manifest| !manifest.collections(&scope).is_empty())
            {
                services.push(service);
            }
        }
        Ok(services)
    }

    async fn observe(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed> {
        let records = Place::records(namespace);
        let mut observed = Observed { namespace: NamespaceState::Absent, ..Observed::default() };
        let Some(bucket) = self.rest.get::<Bucket>(&records.bucket_path()).await? else {
            return Ok(observed);
        };
        if !bucket.is_warm() {
            observed.namespace = NamespaceState::Starting;
        }
        let manifest = self.rest.manifest(&records.bucket).await?.unwrap_or_default();
        let stored = manifest.collections(&records.scope);
        let indexes = if stored.is_empty() { Vec::new() } else { self.indexes(&records).await? };

        let lists_records = indexes.iter().any(|listed| {
            (&*listed.collection, &*listed.index.name) == (RECORDS, RECORDS_INDEX)
                && !matches!(listed.index.state, IndexState::Failed(_))
        });
        if bucket.is_warm() && manifest.has(&records) && lists_records {
            observed.namespace = NamespaceState::Ready;
        }
        for stored in stored {
            let Some(name) =
                collection_name(stored).filter(|name| only.is_none_or(|only| only.contains(name)))
            else {
                continue;
            };
            let own = || indexes.iter().filter(|listed| listed.collection == stored);
            let collection = ObservedCollection {
                key_index: indexes::best_primary(own()).map(|listed| listed.index.state.clone()),
                indexes: own()
                    .filter(|listed| !listed.is_primary)
                    .map(|listed| listed.index.clone())
                    .collect(),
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
        let place = |name| Place::of(namespace, name);
        match step {
            Step::CreateNamespace(settings) => {
                self.create_namespace(&Place::records(namespace), *settings).await
            }
            Step::CreateCollection(name) => {
                self.create_collection(&place(name), &[]).await?;
                self.define_primary(&place(name)).await
            }
            Step::CreateIndex(name, spec) => self.define_index(&place(name), spec).await,
            Step::BuildIndexes(name, indexes) => self.build(&place(name), indexes).await,
            Step::DropIndex(name, index) => self.drop_index(&place(name), index).await,
            Step::DropCollection(name) => {
                self.remove(&place(name), &place(name).collection_path()).await
            }
            Step::DropNamespace => self.drop_namespace(&Place::records(namespace)).await,
        }
    }

    fn throttle(&self) -> Option<&Throttle> {
        Some(&self.rest.throttle)
    }

    async fn observe_user(&self, namespace: &Namespace) -> Result<UserState> {
        self.user_state(&Place::records(namespace)).await
    }

    async fn grant_user(&self, namespace: &Namespace, password: &Password) -> Result<()> {
        self.create_or_extend_user(&Place::records(namespace), password).await
    }
}

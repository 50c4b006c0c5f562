//! One service's storage: what is declared, what exists, and the reconciler that makes the two agree.

mod budget;
mod cluster;
mod collections;
mod draft;
mod environment;
mod inventory;
mod ledger;
mod manifest;
mod placement;
mod plan;
mod reconciler;
mod report;
mod shared;
mod spec;

use std::{collections::BTreeMap, sync::Arc};

use lockstead_core::{Environment, Error, Namespace, Result, ServiceName, seam::Commit};

pub use self::{
    budget::{Budget, BudgetScope},
    environment::{EnvironmentStatus, OnInUse},
    ledger::Readiness,
    manifest::Manifest,
    plan::{Item, Resource, State},
    reconciler::ApplyEvent,
    report::{ResourceStatus, StorageReport},
    spec::{CollectionSpec, TypeTag},
};
pub(crate) use self::{
    cluster::Cluster,
    collections::KnownCollection,
    draft::{location_table, unnameable_database_comment},
    inventory::StoredCollection,
    plan::{PublishedView, lockable_key, view_key},
    spec::{Declarers, Wanted},
};
use self::{
    collections::Collections, environment::EnvironmentHeartbeat, placement::Placement,
    reconciler::Reconciler,
};
use crate::{
    context::{Batcher, Connection, Context, Dependent, Records},
    definition::schedule::Schedule,
    lock::LockTable,
};

/// What a service's handle is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Work, which keeps its environment from being pruned.
    Use,
    /// Only looking.
    Look,
    /// Only looking, at an environment that may have another manifest. Ours says no more than where it is.
    LookElsewhere,
}

/// One service's part of a store. Every handle of the service but a lock's holds this, and its
/// background work ends when it is dropped.
pub(crate) struct Storage {
    pub name: ServiceName,
    /// Its writes check the placement first.
    pub context: Context,
    pub locks: Arc<LockTable>,
    /// Apart from the others, which need not wait for a fence record.
    pub fenced_commits: Arc<Batcher<Arc<Commit>>>,
    pub plain_commits: Arc<Batcher<Arc<Commit>>>,
    pub cluster: Arc<Cluster>,
    pub collections: Collections,
    /// The schedules that the manifest declares, if it has the service.
    pub schedules: Option<Arc<BTreeMap<String, Schedule>>>,
    pub placement: Arc<Placement>,
    pub reconciler: Arc<Reconciler>,
    heartbeat: Arc<EnvironmentHeartbeat>,
}

impl Storage {
    /// `home` is the store that was opened, and `cluster` is where the manifest puts the service.
    pub(crate) fn new(
        name: ServiceName,
        environment: &Environment,
        manifest: Option<&Manifest>,
        home: &Cluster,
        cluster: &Arc<Cluster>,
        purpose: Purpose,
    ) -> Arc<Self> {
        let spec = manifest.and_then(|manifest| manifest.services.get(&name));
        let placement = Placement::new(&name, spec, environment, home);
        let backend = cluster.backend.behind(placement.clone());
        let context = Context::new(backend, placement.namespace.clone(), cluster.timer.clone());
        let locks = LockTable::new(&context, &cluster.locks);
        let heartbeat = EnvironmentHeartbeat::start(&context, &locks, manifest, purpose);
        let manifest = manifest.filter(|_| purpose != Purpose::LookElsewhere);
        let spec = spec.filter(|_| manifest.is_some());
        let provision = spec.map(|spec| spec.provision.clone()).unwrap_or_default();
        Arc::new(Self {
            collections: Collections::new(&name, manifest),
            schedules: spec.map(|spec| Arc::clone(&spec.schedules)),
            reconciler: Reconciler::new(&name, &context, cluster, provision, &heartbeat),
            fenced_commits: Batcher::new(&context),
            plain_commits: Batcher::new(&context),
            cluster: Arc::clone(cluster),
            name,
            context,
            locks,
            placement,
            heartbeat,
        })
    }

    /// Whether the manifest says what it should have.
    pub(crate) fn is_in_manifest(&self) -> bool {
        self.schedules.is_some()
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        &self.context.namespace
    }

    pub(crate) fn backend(&self) -> &Connection {
        &self.context.backend
    }

    pub(crate) fn records(&self) -> Records<'_> {
        self.context.records()
    }

    /// The wall clock, in milliseconds since 1970.
    pub(crate) fn wall_millis(&self) -> i64 {
        self.context.timer.wall().as_millis().try_into().unwrap_or(i64::MAX)
    }

    /// Fails unless the start of a `bucket.scope.collection` name means this service.
    pub(crate) fn check_qualifier(&self, [bucket, scope]: &[String; 2]) -> Result<()> {
        let Namespace { service, environment } = self.namespace();
        let (own_bucket, own_scope) = match &self.placement.location {
            Some(location) => {
                (location.bucket.as_str(), location.scope.as_deref().unwrap_or("_default"))
            }
            None => (service.as_str(), "_default"),
        };
        let is_own_bucket = [self.name.as_str(), own_bucket].contains(&bucket.as_str());
        if is_own_bucket && (scope == own_scope || environment.tag().as_ref() == Some(scope)) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "query: `{bucket:.100}`.`{scope:.100}` is not this service; a bucket.scope.collection name starts with `{own_bucket}`.`{own_scope}`"
        )))
    }

    pub(crate) fn dependent(&self) -> Dependent {
        self.context.dependent()
    }

    /// Whether nothing would be lost by dropping it: it has no other handle, lock or declaration,
    /// and keeps no environment in use.
    pub(crate) fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1
            && Arc::strong_count(&self.locks) == 1
            && !self.collections.has_declaration()
            && !self.heartbeat.is_needed()
    }

    /// Stops the service's background work, and releases its locks.
    pub(crate) async fn close(&self) -> Result<()> {
        self.context.closed.cancel();
        let (released, ()) = tokio::join!(self.locks.shutdown(), self.heartbeat.leave());
        released
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.context.closed.cancel();
    }
}

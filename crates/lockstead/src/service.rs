//! One service's part of a store.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock},
};

use lockstead_core::{CollectionName, Error, Namespace, Result, ServiceName, suggestion};

use crate::{
    Collection, Dependent,
    deadlines::Deadlines,
    environment::Presence,
    lock::LockTable,
    locked,
    manager::{Cluster, Keeper, Manager, Wanted},
    placement::Placement,
    schema::{CollectionSpec, Declarers, Manifest},
    store::undeclared_service,
    workflow::Engine,
};

/// The owner of some documents and locks, which no other service shares. Clones are cheap.
#[derive(Clone)]
pub struct Service(Arc<Shared>);

struct Shared {
    name: ServiceName,
    cluster: Arc<Cluster>,
    placement: Arc<Placement>,
    /// The cluster's back end, with writes that check the placement first.
    backend: Deadlines,
    table: Arc<LockTable>,
    keeper: Arc<Keeper>,
    engine: OnceLock<Arc<Engine>>,
    presence: Arc<Presence>,
    undeclared: Undeclared,
    in_manifest: Vec<CollectionSpec>,
    collections: Mutex<BTreeMap<CollectionName, Arc<Known>>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.keeper.stop();
        self.presence.stop();
    }
}

/// What to do about a collection that nothing declares.
enum Undeclared {
    Allow,
    RefuseCollection,
    RefuseService(String),
}

/// A collection that this process has declared or used.
pub(crate) struct Known {
    pub spec: CollectionSpec,
    pub declarers: Declarers,
    /// Set once its storage is known to exist: whether writers take document locks.
    pub lockable: OnceLock<bool>,
}

impl Known {
    pub(crate) fn wanted(&self) -> Wanted {
        Wanted { spec: self.spec.clone(), declarers: self.declarers }
    }

    pub(crate) fn new(spec: CollectionSpec, declarers: Declarers) -> Arc<Self> {
        Arc::new(Self { spec, declarers, lockable: OnceLock::new() })
    }
}

impl Service {
    pub(crate) fn new(
        name: ServiceName,
        placement: Arc<Placement>,
        cluster: Arc<Cluster>,
        manager: &Manager,
        manifest: Option<&Manifest>,
    ) -> Self {
        let spec = manifest.and_then(|manifest| manifest.services.get(&name));
        let undeclared = match (manifest, spec) {
            (None, _) => Undeclared::Allow,
            (Some(_), Some(_)) => Undeclared::RefuseCollection,
            (Some(manifest), None) => {
                Undeclared::RefuseService(undeclared_service(&name, manifest))
            }
        };
        let in_manifest = spec.map(|spec| spec.collections.clone()).unwrap_or_default();
        let collections = in_manifest
            .iter()
            .map(|spec| (spec.name.clone(), Known::new(spec.clone(), Declarers::MANIFEST)));
        let collections = Mutex::new(collections.collect());
        let namespace = placement.namespace.clone();
        let backend = cluster.backend.placed(Arc::clone(&placement));
        let table = LockTable::new(namespace.clone(), &backend, cluster.locks.clone());
        let presence =
            Presence::start(namespace, Arc::clone(&cluster), Arc::clone(&table), manager);
        let provision = spec.map(|spec| spec.provision.clone()).unwrap_or_default();
        let keeper = Keeper::new(
            name.clone(),
            provision,
            Arc::clone(&cluster),
            Arc::clone(&presence),
            manager.clone(),
        );
        let engine = OnceLock::new();
        Self(Arc::new(Shared {
            name,
            cluster,
            placement,
            backend,
            table,
            keeper,
            engine,
            presence,
            undeclared,
            in_manifest,
            collections,
        }))
    }

    /// The service's name.
    pub fn name(&self) -> &ServiceName {
        &self.0.name
    }

    /// A collection. Its storage is created on the first write; until then it reads as empty.
    pub fn collection(&self, name: &str) -> Result<Collection> {
        let name: CollectionName = name.parse()?;
        let mut collections = locked(&self.0.collections);
        let known = match (collections.get(&name), &self.0.undeclared) {
            (Some(known), _) => Arc::clone(known),
            (None, Undeclared::Allow) => Arc::clone(
                collections
                    .entry(name.clone())
                    .or_insert(Known::new(CollectionSpec::new(name), Declarers::NONE)),
            ),
            (None, Undeclared::RefuseService(message)) => return Err(Error::invalid(message)),
            (None, Undeclared::RefuseCollection) => {
                let nearest =
                    suggestion(name.as_str(), collections.keys().map(CollectionName::as_str));
                let service = self.name();
                return Err(Error::invalid(format!(
                    "the manifest declares no collection `{name}` in `{service}`{nearest}"
                )));
            }
        };
        Ok(Collection::new(self.clone(), known))
    }

    /// A physical collection, whatever is declared about it.
    pub(crate) fn physical(&self, name: &CollectionName) -> Collection {
        Collection::new(
            self.clone(),
            Known::new(CollectionSpec::new(name.clone()), Declarers::NONE),
        )
    }

    /// Declares a collection from code, and returns once its storage is ready. Declarations of one
    /// collection merge, and it is an error if they disagree.
    pub async fn declare(&self, spec: CollectionSpec) -> Result<Collection> {
        spec.check()?;
        let known = {
            let mut collections = locked(&self.0.collections);
            let earlier =
                collections.get(&spec.name).filter(|known| known.declarers.any()).cloned();
            let merged =
                earlier.as_ref().map_or(Ok(spec.clone()), |known| known.spec.merged(&spec))?;
            let declarers = earlier
                .as_ref()
                .map_or(Declarers::NONE, |known| known.declarers)
                .and(Declarers::CODE);
            let known = earlier
                .filter(|known| known.spec == merged && known.declarers == declarers)
                .unwrap_or_else(|| Known::new(merged, declarers));
            collections.insert(spec.name, Arc::clone(&known));
            known
        };
        let collection = Collection::new(self.clone(), known);
        collection.await_storage().await?;
        Ok(collection)
    }

    /// A declaration together with the manifest's.
    pub(crate) fn over_manifest(&self, spec: &CollectionSpec) -> Result<CollectionSpec> {
        let fixed = self.0.in_manifest.iter().find(|fixed| fixed.name == spec.name);
        fixed.map_or(Ok(spec.clone()), |fixed| fixed.extended(spec))
    }

    /// Makes a shared declaration the one in force, and sets the manager to work on it.
    pub(crate) fn redeclare(&self, spec: CollectionSpec) -> Collection {
        let known = {
            let mut collections = locked(&self.0.collections);
            let earlier = collections.get(&spec.name);
            let manifest = self.0.in_manifest.iter().any(|fixed| fixed.name == spec.name);
            let declarers = Declarers { manifest, ..Declarers::SHARED };
            let same = earlier.filter(|known| known.declarers == declarers && known.spec == spec);
            let known = same.cloned().unwrap_or_else(|| Known::new(spec, declarers));
            collections.insert(known.spec.name.clone(), Arc::clone(&known));
            known
        };
        self.keeper().want(&[known.wanted()]);
        Collection::new(self.clone(), known)
    }

    /// Every declared collection.
    pub(crate) fn declared(&self) -> Vec<Wanted> {
        locked(&self.0.collections)
            .values()
            .filter(|known| known.declarers.any())
            .map(|known| known.wanted())
            .collect()
    }

    /// Stops the service's background work, and releases its locks.
    pub(crate) async fn close(&self) -> Result<()> {
        self.0.keeper.stop();
        let released = tokio::join!(self.0.table.shutdown(), self.0.presence.leave()).0;
        self.0.engine.get().inspect(|engine| engine.stop());
        released
    }

    pub(crate) fn dependent(&self) -> Dependent {
        self.backend().lifecycle().dependent()
    }

    pub(crate) fn keeper(&self) -> &Arc<Keeper> {
        &self.0.keeper
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        self.0.engine.get_or_init(|| Engine::new(Arc::clone(&self.0.table)))
    }

    pub(crate) fn cluster(&self) -> &Arc<Cluster> {
        &self.0.cluster
    }

    pub(crate) fn placement(&self) -> &Placement {
        &self.0.placement
    }

    pub(crate) fn namespace(&self) -> &Namespace {
        self.0.presence.namespace()
    }

    pub(crate) fn backend(&self) -> &Deadlines {
        &self.0.backend
    }

    pub(crate) fn table(&self) -> &Arc<LockTable> {
        &self.0.table
    }
}

//! The collections of one service that this process has declared or used.

use std::sync::{Arc, OnceLock};

use lockstead_core::{CollectionName, Error, Result, ServiceName, suggestion};
use parking_lot::Mutex;

use super::{CollectionSpec, Declarers, Manifest, Storage, Wanted};
use crate::context::HandleMap;
use crate::context::{Batcher, Get};

/// One collection, as this process knows it.
pub(crate) struct KnownCollection {
    pub spec: CollectionSpec,
    pub declarers: Declarers,
    /// Set once its storage is known to exist: whether writers take document locks.
    pub lockable: OnceLock<bool>,
    /// Its reads by key, which share requests.
    pub reads: OnceLock<Arc<Batcher<Get>>>,
}

impl KnownCollection {
    pub(crate) fn new(spec: CollectionSpec, declarers: Declarers) -> Arc<Self> {
        Arc::new(Self { spec, declarers, lockable: OnceLock::new(), reads: OnceLock::new() })
    }

    /// A physical collection, whatever is declared about it.
    pub(crate) fn undeclared(name: CollectionName) -> Arc<Self> {
        Self::new(CollectionSpec::new(name), Declarers::NONE)
    }

    pub(crate) fn wanted(&self) -> Wanted {
        Wanted { spec: self.spec.clone(), declarers: self.declarers }
    }
}

/// What to do about a collection that nothing declares.
enum OnUndeclared {
    Allow,
    RefuseCollection,
    /// The manifest lacks the whole service, as this message says.
    RefuseService(String),
}

type KnownByName = HandleMap<CollectionName, Arc<KnownCollection>>;

pub(crate) struct Collections {
    on_undeclared: OnUndeclared,
    in_manifest: Vec<CollectionSpec>,
    known: Mutex<KnownByName>,
}

impl Collections {
    pub(super) fn new(service: &ServiceName, manifest: Option<&Manifest>) -> Self {
        let spec = manifest.and_then(|manifest| manifest.services.get(service));
        let on_undeclared = match (manifest, spec) {
            (None, _) => OnUndeclared::Allow,
            (Some(_), Some(_)) => OnUndeclared::RefuseCollection,
            (Some(manifest), None) => {
                let declared = manifest.services.keys().map(ServiceName::as_str);
                let nearest = suggestion(service.as_str(), declared);
                OnUndeclared::RefuseService(format!(
                    "the manifest declares no service `{service}`{nearest}"
                ))
            }
        };
        let in_manifest = spec.map(|spec| spec.collections.clone()).unwrap_or_default();
        let known = in_manifest.iter().map(|spec| {
            (spec.name.clone(), KnownCollection::new(spec.clone(), Declarers::MANIFEST))
        });
        Self { on_undeclared, known: Mutex::new(known.collect()), in_manifest }
    }

    /// Every declared collection.
    pub(crate) fn declared(&self) -> Vec<Wanted> {
        let known = self.known.lock();
        known.values().filter(|one| one.declarers.any()).map(|one| one.wanted()).collect()
    }

    pub(super) fn has_declaration(&self) -> bool {
        self.known.lock().values().any(|one| one.declarers.any())
    }

    /// A declaration together with the manifest's.
    pub(super) fn over_manifest(&self, spec: &CollectionSpec) -> Result<CollectionSpec> {
        let fixed = self.in_manifest.iter().find(|fixed| fixed.name == spec.name);
        fixed.map_or(Ok(spec.clone()), |fixed| fixed.extended(spec))
    }
}

impl Storage {
    /// The collection of this name, unless a manifest rules it out.
    pub(crate) fn collection(&self, name: CollectionName) -> Result<Arc<KnownCollection>> {
        let mut known = self.collections.known.lock();
        match (known.get(&name), &self.collections.on_undeclared) {
            (Some(collection), _) => Ok(Arc::clone(collection)),
            (None, OnUndeclared::Allow) => {
                self.remember(&mut known, CollectionSpec::new(name), Declarers::NONE)
            }
            (None, OnUndeclared::RefuseService(message)) => Err(Error::invalid(message)),
            (None, OnUndeclared::RefuseCollection) => {
                let nearest = suggestion(name.as_str(), known.keys().map(CollectionName::as_str));
                Err(Error::invalid(format!(
                    "the manifest declares no collection `{name}` in `{}`{nearest}",
                    self.name
                )))
            }
        }
    }

    /// Merges a declaration from code with any earlier one.
    pub(crate) fn declare(&self, spec: CollectionSpec) -> Result<Arc<KnownCollection>> {
        spec.check()?;
        let mut known = self.collections.known.lock();
        let (spec, declarers) = match known.get(&spec.name).filter(|one| one.declarers.any()) {
            Some(earlier) => (earlier.spec.merged(&spec)?, earlier.declarers.and(Declarers::CODE)),
            None => (spec, Declarers::CODE),
        };
        self.remember(&mut known, spec, declarers)
    }

    /// Puts a shared declaration in force, and sets the reconciler to work on it.
    pub(super) fn redeclare(&self, shared: &CollectionSpec) -> Result<Arc<KnownCollection>> {
        let spec = self.collections.over_manifest(shared)?;
        let manifest = self.collections.in_manifest.iter().any(|fixed| fixed.name == spec.name);
        let declarers = Declarers { manifest, ..Declarers::SHARED };
        let collection = self.remember(&mut self.collections.known.lock(), spec, declarers)?;
        self.reconciler.want(&[collection.wanted()]);
        Ok(collection)
    }

    /// Keeps the entry that there is if it is the same, since that knows whether its storage is ready.
    fn remember(
        &self,
        known: &mut KnownByName,
        spec: CollectionSpec,
        declarers: Declarers,
    ) -> Result<Arc<KnownCollection>> {
        let earlier = known.get(&spec.name);
        if let Some(same) = earlier.filter(|one| one.spec == spec && one.declarers == declarers) {
            return Ok(Arc::clone(same));
        }
        let collection = KnownCollection::new(spec, declarers);
        let is_idle =
            |one: &Arc<KnownCollection>| !one.declarers.any() && Arc::strong_count(one) == 1;
        let forgotten =
            known.insert(collection.spec.name.clone(), Arc::clone(&collection), is_idle)?;
        self.reconciler.forget(&forgotten);
        Ok(collection)
    }
}

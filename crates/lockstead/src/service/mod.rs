//! One service's part of a store: the handle from which users reach every feature.

mod coordination;
mod documents;
mod storage;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use lockstead_core::{Environment, ServiceName};

use crate::{storage::Storage, workflow::Engine};

/// The owner of some documents and locks, which no other service shares. Clones are cheap.
#[derive(Clone)]
pub struct Service(Arc<Shared>);

struct Shared {
    storage: Arc<Storage>,
    engine: OnceLock<Arc<Engine>>,
}

impl Service {
    pub(crate) fn new(storage: Arc<Storage>) -> Self {
        Self(Arc::new(Shared { storage, engine: OnceLock::new() }))
    }

    /// The service's name.
    pub fn name(&self) -> &ServiceName {
        &self.0.storage.name
    }

    /// Which copy of its data this is.
    pub fn environment(&self) -> &Environment {
        &self.0.storage.namespace().environment
    }

    pub(crate) fn storage(&self) -> &Arc<Storage> {
        &self.0.storage
    }

    /// Whether a new handle would be as good as this one.
    pub(crate) fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
            && self.0.storage.is_idle()
            && self.0.engine.get().is_none_or(|engine| Arc::strong_count(engine) == 1)
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Service({})", self.0.storage.namespace())
    }
}

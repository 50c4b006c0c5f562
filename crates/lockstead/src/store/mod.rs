//! The handle that users start from, and closing it.

mod builder;
mod listing;

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::future::join_all;
use lockstead_core::{
    Environment, Error, Remedy, Result, ServiceName, seam::Capabilities, time::Clock,
};
use parking_lot::Mutex;

pub use self::builder::StoreBuilder;
use crate::{
    context::{Connection, Dependent, HandleMap},
    service::Service,
    storage::{Cluster, Manifest, Purpose, Storage},
};

/// See [`Store::counters`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Requests to servers' management interfaces.
    pub management_calls: u64,
    /// Holders that it has removed from locks because their leases ran out.
    pub deposed_holders: u64,
}

/// A connection to one store. Clones share it.
///
/// Its renewals and other background tasks run on the Tokio runtime that it was opened on. That
/// runtime needs its timer and its I/O driver, and must keep running while the store is in use. Any
/// other runtime may make calls. Once the runtime has shut down or a task has panicked, calls fail
/// with [`Closed`](crate::ErrorKind::Closed).
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    /// Where a service lives unless the manifest names one of `clusters`.
    home: Arc<Cluster>,
    clusters: BTreeMap<String, Arc<Cluster>>,
    location: String,
    settings: StoreBuilder,
    services: Mutex<HandleMap<ServiceName, Service>>,
}

impl fmt::Debug for Store {
    /// Leaves out the URL, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store")
            .field("environment", &self.0.settings.environment)
            .finish_non_exhaustive()
    }
}

impl Store {
    /// Opens a store with the default settings; see [`StoreBuilder::open`].
    pub async fn open(url: &str) -> Result<Self> {
        Self::builder().open(url).await
    }

    /// One service's documents and locks.
    pub fn service(&self, name: &str) -> Result<Service> {
        let name: ServiceName = name.parse()?;
        let mut services = self.0.services.lock();
        if let Some(service) = services.get(&name) {
            return Ok(service.clone());
        }
        let service = self.new_service(&name, self.environment(), self.0.settings.purpose);
        services.insert(name, service.clone(), Service::is_idle)?;
        Ok(service)
    }

    /// A handle for looking at a service in any environment, which stays idle meanwhile. Another
    /// environment may have another manifest, so there this store's declarations do not count.
    pub fn inspect(&self, name: &ServiceName, environment: &Environment) -> Service {
        let is_own = environment == self.environment();
        self.new_service(
            name,
            environment,
            if is_own { Purpose::Look } else { Purpose::LookElsewhere },
        )
    }

    fn new_service(
        &self,
        name: &ServiceName,
        environment: &Environment,
        purpose: Purpose,
    ) -> Service {
        let manifest = self.manifest();
        let spec = manifest.and_then(|manifest| manifest.services.get(name));
        let home = &self.0.home;
        let cluster =
            spec.and_then(|spec| self.0.clusters.get(spec.cluster.as_ref()?)).unwrap_or(home);
        Service::new(Storage::new(name.clone(), environment, manifest, home, cluster, purpose))
    }

    /// The services that the manifest declares. Without a manifest that is an error.
    pub fn declared_services(&self) -> Result<Vec<Service>> {
        let manifest = self.0.settings.manifest.as_ref().ok_or_else(|| {
            Error::invalid("there is no manifest").with_remedy(Remedy::NameManifest)
        })?;
        manifest.services.keys().map(|name| self.service(name.as_str())).collect()
    }

    /// Refuses a manifest whose services the store cannot hold together, or that asks for what the
    /// store cannot do. It creates nothing.
    pub async fn check(&self) -> Result<()> {
        self.check_services(&self.declared_services()?).await
    }

    /// The same for some of its services.
    pub async fn check_services(&self, services: &[Service]) -> Result<()> {
        for cluster in self.clusters() {
            let mut steps = Vec::new();
            for service in
                services.iter().filter(|service| Arc::ptr_eq(&service.storage().cluster, cluster))
            {
                // Elsewhere there is no limit that several services could pass together.
                if cluster.backend.capabilities().await?.needs_namespaces {
                    steps
                        .extend(service.storage().reconciler.steps(service.status().await?.iter()));
                }
            }
            if !steps.is_empty() {
                cluster.backend.manage(|b| b.check(&steps)).await?;
            }
        }
        Ok(())
    }

    /// The back end that was opened, as opposed to a manifest's other clusters.
    pub(crate) fn home_backend(&self) -> &Connection {
        &self.0.home.backend
    }

    /// What its back end differs in from others.
    pub fn capabilities(&self) -> Capabilities {
        self.home_backend().known_capabilities()
    }

    /// What this store has done since it was opened, for monitoring.
    pub fn counters(&self) -> Counters {
        let throttles =
            self.clusters().filter_map(|cluster| cluster.backend.if_connected()?.throttle());
        Counters {
            management_calls: throttles.map(|throttle| throttle.total()).sum(),
            deposed_holders: self.0.home.locks.deposed.load(Ordering::Relaxed),
        }
    }

    /// Its file, or its kind and hosts, for people to read. It has no credentials.
    pub fn location(&self) -> &str {
        &self.0.location
    }

    /// The environment that it was opened on.
    pub fn environment(&self) -> &Environment {
        &self.0.settings.environment
    }

    /// The manifest that it was opened with.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.0.settings.manifest.as_ref()
    }

    /// The clock that its leases run on.
    pub fn clock(&self) -> Arc<dyn Clock> {
        Arc::clone(&self.0.settings.timer.clock)
    }

    fn clusters(&self) -> impl Iterator<Item = &Arc<Cluster>> {
        [&self.0.home].into_iter().chain(self.0.clusters.values())
    }

    /// Something for a task to hold, so that a shutdown tells it and waits for it.
    pub fn dependent(&self) -> Dependent {
        self.home_backend().tasks().dependent()
    }

    /// [Shuts down](Self::shutdown_within), giving work one call timeout to finish.
    pub async fn shutdown(&self) -> Result<()> {
        self.shutdown_within(self.0.settings.call_timeout).await
    }

    /// Tells every [`Dependent`] and waits up to `deadline` for them, pending storage and writes
    /// among them. Then it releases every lock, withdraws every waiter, and closes the connections.
    /// The error says if work was cut short, or a lock is left to expire.
    pub async fn shutdown_within(&self, deadline: Duration) -> Result<()> {
        let finished = tokio::time::timeout(deadline, self.home_backend().tasks().stop()).await;
        let services: Vec<_> = self.0.services.lock().values().cloned().collect();
        let mut released = join_all(services.iter().map(|service| service.storage().close())).await;
        let controls: Vec<_> =
            self.clusters().flat_map(|cluster| cluster.control_tables()).collect();
        released.extend(join_all(controls.iter().map(|table| table.shutdown())).await);
        join_all(self.clusters().map(|cluster| cluster.backend.close())).await;
        let shown = humantime::format_duration(deadline);
        finished.map_err(|_| {
            Error::unavailable(format!(
                "work was still under way after {shown}, and the store was closed under it"
            ))
        })?;
        released.into_iter().collect()
    }
}

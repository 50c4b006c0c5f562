//! Opening and closing a store.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use lockstead_core::{
    Environment, Error, Namespace, Result, ServiceName,
    seam::Backend,
    suggestion,
    time::{Clock, SystemClock},
};

use crate::{
    Service, deadlines::Deadlines, location, lock::LockSettings, locked, schema::Manifest,
};

/// How to open a [`Store`].
#[derive(Clone)]
#[must_use]
pub struct StoreBuilder {
    manifest: Option<Manifest>,
    environment: Environment,
    call_timeout: Duration,
    locks: LockSettings,
}

impl StoreBuilder {
    /// Declares storage. With a manifest, a collection that nothing declares is an error.
    pub fn manifest(mut self, manifest: Manifest) -> Self {
        self.manifest = Some(manifest);
        self
    }

    /// Which copy of each service's data to use. The default is `main`.
    pub fn environment(mut self, environment: Environment) -> Self {
        self.environment = environment;
        self
    }

    /// How long one call may take. The default, 30 s, outlasts a MongoDB failover.
    pub fn call_timeout(mut self, timeout: Duration) -> Self {
        self.call_timeout = timeout;
        self
    }

    /// How often a waiter looks at its lock in case a notification was lost: 1 s by default, and
    /// between 1 ms and an hour.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.locks.poll = interval.clamp(Duration::from_millis(1), Duration::from_secs(3600));
        self
    }

    /// The clock that leases run on, so that a test can control time.
    pub fn clock(mut self, clock: Arc<dyn Clock>) -> Self {
        self.locks.clock = clock;
        self
    }

    /// Opens a path, `file:PATH`, `memory:`, `mongodb://…`, `mongodb+srv://…`, `couchbase://…` or
    /// `couchbases://…`. Opening creates nothing.
    pub async fn open(self, url: &str) -> Result<Store> {
        Ok(self.on(location::connect(url).await?))
    }

    /// Opens a store on a back end of your own.
    pub fn on(self, backend: Arc<dyn Backend>) -> Store {
        let backend = Deadlines::new(backend, self.call_timeout);
        Store(Arc::new(Shared { backend, settings: self, services: Mutex::default() }))
    }
}

/// A connection to one store. Clones share it.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    backend: Deadlines,
    settings: StoreBuilder,
    services: Mutex<BTreeMap<ServiceName, Service>>,
}

impl Store {
    /// Opens a store with the default settings; see [`StoreBuilder::open`].
    pub async fn open(url: &str) -> Result<Self> {
        Self::builder().open(url).await
    }

    /// The default settings, to be changed.
    pub fn builder() -> StoreBuilder {
        StoreBuilder {
            manifest: None,
            environment: Environment::default(),
            call_timeout: Duration::from_secs(30),
            locks: LockSettings { clock: Arc::new(SystemClock), poll: Duration::from_secs(1) },
        }
    }

    /// One service's documents and locks.
    pub fn service(&self, name: &str) -> Result<Service> {
        let name: ServiceName = name.parse()?;
        let StoreBuilder { manifest, environment, locks, .. } = &self.0.settings;
        let mut services = locked(&self.0.services);
        let service = services.entry(name.clone()).or_insert_with(|| {
            let spec = manifest.as_ref().and_then(|manifest| manifest.services.get(&name));
            let database =
                spec.and_then(|spec| spec.bucket.clone()).unwrap_or_else(|| name.clone());
            let namespace = Namespace { service: database, environment: environment.clone() };
            Service::new(name, namespace, self.0.backend.clone(), locks.clone(), manifest.as_ref())
        });
        Ok(service.clone())
    }

    /// The services that the manifest declares. Without a manifest that is an error.
    pub fn declared_services(&self) -> Result<Vec<Service>> {
        let manifest = self.0.settings.manifest.as_ref().ok_or_else(|| {
            Error::invalid("there is no manifest: declare storage in lockstead.toml, or name another file with --manifest")
        })?;
        manifest.services.keys().map(|name| self.service(name.as_str())).collect()
    }

    /// Refuses a manifest whose services the store cannot hold together, or that asks for what the
    /// store cannot do. It creates nothing.
    pub async fn check(&self) -> Result<()> {
        let mut steps = Vec::new();
        for service in self.declared_services()? {
            steps.extend(service.steps(&service.survey().await?));
        }
        self.0.backend.read(|b| b.check(&steps)).await
    }

    /// The services that are declared or have anything stored, by name.
    pub async fn services(&self) -> Result<Vec<Service>> {
        let mut services = self.declared_services().unwrap_or_default();
        for name in self.0.backend.read(|b| b.services(&self.0.settings.environment)).await? {
            if !services
                .iter()
                .any(|service| service.namespace().service == name || *service.name() == name)
            {
                services.push(self.service(name.as_str())?);
            }
        }
        services.sort_by(|a, b| a.name().cmp(b.name()));
        Ok(services)
    }

    /// Releases every lock, withdraws every waiter, and closes the connections. A lock that cannot
    /// be released is left to expire, and the error says so.
    pub async fn shutdown(&self) -> Result<()> {
        let services: Vec<_> = locked(&self.0.services).values().cloned().collect();
        let released = join_all(services.iter().map(|service| service.table().shutdown())).await;
        let backend = &self.0.backend;
        let _ = tokio::time::timeout(backend.limit(), backend.unbounded().close()).await;
        released.into_iter().collect()
    }
}

/// What to tell somebody who names a service that the manifest lacks.
pub(crate) fn undeclared_service(name: &ServiceName, manifest: &Manifest) -> String {
    let nearest = suggestion(name.as_str(), manifest.services.keys().map(ServiceName::as_str));
    format!("the manifest declares no service `{name}`{nearest}")
}

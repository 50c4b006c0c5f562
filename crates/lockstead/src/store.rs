//! Opening and closing a store.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::future::join_all;
use lockstead_core::{
    Environment, Error, ErrorKind, Remedy, Result, ServiceName,
    seam::{Backend, Capabilities},
    time::{Clock, SystemClock},
};
use parking_lot::Mutex;

use crate::{
    context::{
        Connection, Dependent, HandleMap, Opened, Setup, Source, Tasks, Timer, connect, describe,
    },
    grants,
    lock::LockSettings,
    service::Service,
    storage::{
        Budget, Cluster, Manifest, Purpose, Storage, location_table, unnameable_database_comment,
    },
};

/// How to open a [`Store`].
#[derive(Clone)]
#[must_use]
pub struct StoreBuilder {
    manifest: Option<Manifest>,
    environment: Environment,
    call_timeout: Duration,
    timer: Timer,
    budget: Budget,
    purpose: Purpose,
}

impl fmt::Debug for StoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder")
            .field("environment", &self.environment)
            .field("call_timeout", &self.call_timeout)
            .field("budget", &self.budget)
            .finish_non_exhaustive()
    }
}

/// A duration that can be added to a time, and that no loop spins on. `Duration::MAX` is a year.
fn practical(duration: Duration) -> Duration {
    duration.clamp(Duration::from_millis(1), Duration::from_secs(365 * 24 * 60 * 60))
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

    /// Opens it only to look, so that its environment stays idle and can be pruned.
    pub fn only_looking(mut self) -> Self {
        self.purpose = Purpose::Look;
        self
    }

    /// How gently storage is looked after. What a manifest's `[budget]` says takes precedence.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.budget = Budget {
            builds: budget.builds.max(1),
            stuck_after: practical(budget.stuck_after),
            check_every: practical(budget.check_every),
            ..budget
        };
        self
    }

    /// How long one call may take. The default, 30 s, outlasts a MongoDB failover.
    pub fn call_timeout(mut self, timeout: Duration) -> Self {
        self.call_timeout = practical(timeout);
        self
    }

    /// How often a waiter looks at its lock in case a notification was lost: 1 s by default, and
    /// between 1 ms and an hour.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.timer.poll = interval.clamp(Duration::from_millis(1), Duration::from_secs(3600));
        self
    }

    /// The clock that leases run on, so that a test can control time.
    pub fn clock(mut self, clock: Arc<dyn Clock>) -> Self {
        self.timer.clock = clock;
        self
    }

    /// Opens a path, `file:PATH`, `memory:`, `mongodb://…`, `mongodb+srv://…`, `couchbase://…` or
    /// `couchbases://…`. Opening creates nothing.
    ///
    /// The store's background tasks run on the Tokio runtime that this is called on; see [`Store`].
    pub async fn open(self, url: &str) -> Result<Store> {
        let store = self.start(connect(url).await?, describe(url));
        if let Err(error) = store.check_environment().await {
            let _ = store.shutdown().await;
            return Err(error);
        }
        Ok(store)
    }

    /// Opens a store on a back end of your own. Call it within a Tokio runtime, as for [`open`](Self::open).
    pub fn on(self, backend: Arc<dyn Backend>) -> Store {
        self.start(Opened::new(backend), "a custom back end".into())
    }

    fn start(self, backend: Opened, location: String) -> Store {
        let manifest = self.manifest.clone().unwrap_or_default();
        let budget = manifest.budget.over(self.budget.clone());
        let tasks = Tasks::on_current_runtime();
        #[cfg(feature = "embedded")]
        backend.journal.iter().for_each(|journal| journal.use_clock(Arc::clone(&self.timer.clock)));
        let locks = LockSettings { decode_grants: grants::decode, deposed: Arc::default() };
        let cluster = |name, source| {
            let setup = Setup {
                calls_per_second: budget.calls_per_second,
                locations: manifest.locations(name),
            };
            let backend = Connection::new(source, self.call_timeout, setup, tasks.clone());
            Cluster::new(backend, budget.clone(), locks.clone(), self.timer.clone())
        };
        let home = cluster(None, Source::Open(backend));
        let clusters = manifest
            .clusters
            .iter()
            .map(|(name, url_env)| {
                (name.clone(), cluster(Some(name.as_str()), Source::UrlIn(url_env.clone())))
            })
            .collect();
        Store(Arc::new(Shared {
            home,
            clusters,
            location,
            settings: self,
            services: Mutex::default(),
        }))
    }
}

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

    /// The default settings, to be changed.
    pub fn builder() -> StoreBuilder {
        StoreBuilder {
            manifest: None,
            environment: Environment::default(),
            budget: Budget::default(),
            purpose: Purpose::Use,
            call_timeout: Duration::from_secs(30),
            timer: Timer { clock: Arc::new(SystemClock), poll: Duration::from_secs(1) },
        }
    }

    /// Refuses a misspelling of `main`, unless it is an environment that has data already.
    async fn check_environment(&self) -> Result<()> {
        let environment = &self.0.settings.environment;
        let name = environment.as_str();
        if name == "main" || !name.trim().eq_ignore_ascii_case("main") {
            return Ok(());
        }
        for cluster in self.clusters() {
            if !cluster.backend.manage(|b| b.services(environment)).await?.is_empty() {
                return Ok(());
            }
        }
        Err(Error::invalid(format!(
            "{name:?} would be a second environment beside `main`; write `main`, or choose another name"
        )))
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

    /// The services that are declared or have anything stored, by name.
    pub async fn services(&self) -> Result<Vec<Service>> {
        let names = self.services_in(self.environment()).await?;
        names.iter().map(|name| self.service(name.as_str())).collect()
    }

    /// The names of those [services](Self::services), for any environment.
    pub async fn services_in(&self, environment: &Environment) -> Result<Vec<ServiceName>> {
        let mut names = self.undeclared_services(environment).await?;
        names.extend(self.manifest().iter().flat_map(|manifest| manifest.services.keys().cloned()));
        names.sort();
        Ok(names)
    }

    /// The services that have anything stored in an environment, and that the manifest lacks.
    pub(crate) async fn undeclared_services(
        &self,
        environment: &Environment,
    ) -> Result<Vec<ServiceName>> {
        let mut names = self.0.home.backend.manage(|b| b.services(environment)).await?;
        let is_declared = |name: &ServiceName| {
            let mut declared = self.manifest().into_iter().flat_map(|manifest| &manifest.services);
            declared.any(|(own, spec)| own == name || spec.database(own) == *name)
        };
        names.retain(|name| {
            *name != self.0.home.budget.control
                && *name != ServiceName::control()
                && !is_declared(name)
        });
        Ok(names)
    }

    /// The services that the manifest lacks and that have nothing in `main`, only other
    /// environments. That is how a branch's new service looks until it is merged.
    pub async fn branch_only_services(&self) -> Result<Vec<ServiceName>> {
        let main = Environment::default();
        let mut found = Vec::new();
        for name in self.undeclared_services(&main).await? {
            let service = self.inspect(&name, &main);
            let is_branch_only = async {
                Ok::<_, Error>(
                    !service.environments().await?.is_empty()
                        && service.storage().is_bare().await?,
                )
            };
            match is_branch_only.await {
                Err(error) if error.kind() == ErrorKind::Denied => {}
                is_branch_only => found.extend(is_branch_only?.then_some(name)),
            }
        }
        Ok(found)
    }

    /// The databases that [`services`](Self::services) leaves out, because no service can have
    /// their names.
    pub async fn unnameable_databases(&self) -> Result<Vec<String>> {
        self.0.home.backend.manage(|b| b.unnameable_databases(&self.0.settings.environment)).await
    }

    /// A manifest that declares every collection and index in the store, so that applying it changes
    /// nothing. Whatever cannot be declared is named in a comment, which has a line of its own.
    pub async fn draft_manifest(&self) -> Result<String> {
        let databases = self.unnameable_databases().await?;
        let mut text: String =
            databases.iter().map(|name| unnameable_database_comment(name)).collect();
        for service in self.services().await? {
            service.storage().draft(&mut text).await?;
        }
        for (name, location) in self.0.home.backend.manage(|b| b.name_other_locations()).await? {
            text += &location_table(&name, &location);
            self.service(name.as_str())?.storage().draft(&mut text).await?;
        }
        Ok(text.trim_start().to_owned())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extreme_settings_become_ones_that_work() {
        let stuck_after = Duration::MAX;
        let check_every = Duration::ZERO;
        let budget = Budget { builds: 0, stuck_after, check_every, ..Budget::default() };
        let builder = Store::builder().budget(budget).call_timeout(Duration::MAX);
        assert!(builder.call_timeout.checked_add(builder.budget.stuck_after).is_some());
        assert!(builder.budget.builds > 0 && !builder.budget.check_every.is_zero());
    }
}

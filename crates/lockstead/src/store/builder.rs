//! Opening a store.

use std::{fmt, sync::Arc, time::Duration};

use lockstead_core::{
    Environment, Error, Result,
    seam::Backend,
    time::{Clock, SystemClock},
};
use parking_lot::Mutex;

use super::{Shared, Store};
use crate::{
    context::{Connection, Opened, Setup, Source, Tasks, Timer, connect, describe},
    grants,
    lock::LockSettings,
    storage::{Budget, Cluster, Manifest, Purpose},
};

/// How to open a [`Store`].
#[derive(Clone)]
#[must_use]
pub struct StoreBuilder {
    pub(super) manifest: Option<Manifest>,
    pub(super) environment: Environment,
    pub(super) call_timeout: Duration,
    pub(super) timer: Timer,
    budget: Budget,
    pub(super) purpose: Purpose,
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

impl Store {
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

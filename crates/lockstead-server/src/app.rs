//! What all requests share.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::http::StatusCode;
use lockstead::{
    Collection, Error, MemoryPool, Service, ServiceName, Store,
    monitor::{Coverage, Monitor},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};

use crate::{
    Tokens, memory,
    metrics::Metrics,
    observers::Observers,
    problem::{ApiResult, Problem},
};

/// How long an instance goes without looking for a declaration that another has taken.
const DECLARATIONS_FRESH_FOR: Duration = Duration::from_secs(5);
const MAX_DECLARATIONS: usize = 10_000;

/// What a server puts up with.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// The most bytes in a request's body; 20 MiB by default.
    pub body_bytes: usize,
    /// The most memory that the process takes; 1 GiB by default.
    pub memory_bytes: usize,
    /// The most requests that wait at once; 4,096 by default.
    pub waiters: usize,
    /// The most open connections; 8,192 by default.
    pub connections: usize,
    /// The longest that a request waits or a query runs, whatever it asks for; 5 minutes by default.
    pub max_wait: Duration,
    /// How long a client may take over its handshake, its headers, its body or reading a reply, and
    /// may stay idle; 30 s by default.
    pub client_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body_bytes: 20 << 20,
            memory_bytes: 1 << 30,
            waiters: 4096,
            connections: 8192,
            max_wait: Duration::from_secs(300),
            client_timeout: Duration::from_secs(30),
        }
    }
}

pub(crate) type App = Arc<Shared>;

pub(crate) struct Shared {
    pub store: Store,
    pub tokens: Tokens,
    pub limits: Limits,
    pub memory: MemoryPool,
    pub metrics: Metrics,
    pub monitor: Monitor,
    pub observers: Observers,
    pub is_draining: watch::Sender<bool>,
    waiters: Semaphore,
    adopted: Mutex<HashMap<(ServiceName, String), Instant>>,
}

/// Without an operator it is a sidecar. There may be hundreds, so each keeps to its own services.
fn coverage(tokens: &Tokens) -> Coverage {
    if tokens.has_operator() {
        return Coverage::default();
    }
    let services = Some(tokens.services().cloned().collect());
    Coverage { services, own_environment_only: true, trusts_storage_manager: true }
}

impl Shared {
    pub(crate) fn new(store: Store, tokens: Tokens, limits: Limits) -> App {
        let (metrics, observers, is_draining, adopted) = Default::default();
        let waiters = Semaphore::new(limits.waiters.min(Semaphore::MAX_PERMITS));
        Arc::new(Self {
            monitor: Monitor::new(&store, coverage(&tokens)),
            store,
            tokens,
            limits,
            memory: memory::pool_within(limits.memory_bytes),
            metrics,
            observers,
            is_draining,
            waiters,
            adopted,
        })
    }

    /// A collection as the manifest and any instance's clients have declared it.
    pub(crate) async fn collection(&self, service: &Service, name: &str) -> ApiResult<Collection> {
        let key = (service.name().clone(), name.to_owned());
        if self.adopted.lock().get(&key).is_some_and(|at| at.elapsed() < DECLARATIONS_FRESH_FOR) {
            return Ok(service.collection(name)?);
        }
        let collection = service.adopt(name).await?;
        let mut adopted = self.adopted.lock();
        if adopted.len() >= MAX_DECLARATIONS {
            adopted.clear();
        }
        adopted.insert(key, Instant::now());
        Ok(collection)
    }

    /// The services whose storage this instance looks after: those with tokens, or else all declared.
    pub(crate) fn served(&self) -> Vec<Service> {
        let with_tokens =
            self.tokens.services().filter_map(|name| self.store.service(name.as_str()).ok());
        let with_tokens: Vec<_> = with_tokens.collect();
        if with_tokens.is_empty() {
            self.store.declared_services().unwrap_or_default()
        } else {
            with_tokens
        }
    }

    /// How long a request that asks for `millis` may wait.
    pub(crate) fn wait(&self, millis: u64) -> Duration {
        Duration::from_millis(millis).min(self.limits.max_wait)
    }

    /// Runs a request that may wait for `wait`. It counts against the limit, and a drain ends it.
    pub(crate) async fn long_poll<T>(
        &self,
        wait: Duration,
        poll: impl Future<Output = T>,
    ) -> ApiResult<T> {
        let full = |_| {
            let detail =
                format!("{} requests are waiting already; retry later", self.limits.waiters);
            Problem::new(StatusCode::TOO_MANY_REQUESTS, "too-many-waiters", detail)
        };
        let _place =
            (!wait.is_zero()).then(|| self.waiters.try_acquire().map_err(full)).transpose()?;
        let mut is_draining = self.is_draining.subscribe();
        tokio::select! {
            biased;
            output = poll => Ok(output),
            _ = is_draining.wait_for(|is_draining| *is_draining) => {
                Err(Error::unavailable("this server is stopping; repeat the request").into())
            }
        }
    }

    /// A long poll that gives `None` when its time is up.
    pub(crate) async fn up_to<T>(
        &self,
        wait: Duration,
        poll: impl Future<Output = T>,
    ) -> ApiResult<Option<T>> {
        self.long_poll(wait, tokio::time::timeout(wait, poll)).await.map(Result::ok)
    }

    pub(crate) fn waiting(&self) -> usize {
        self.limits.waiters.saturating_sub(self.waiters.available_permits())
    }
}

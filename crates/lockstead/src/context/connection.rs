//! The back end as every feature sees it: each call ends, and a read gets a second chance.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::BoxFuture, stream, stream::BoxStream};
use lockstead_core::{
    Error, Namespace, Result, ServiceName,
    seam::{Backend, Capabilities, Location, Notice, ScanResult},
};
use tokio::sync::OnceCell;

use super::{Opened, Tasks, connect};

/// How often a read is tried. A failover breaks the connection once, and the driver then waits.
const READ_ATTEMPTS: usize = 3;

/// A look at many collections is many requests, which the budget spaces out.
const MANAGEMENT_LIMIT: Duration = Duration::from_secs(300);

/// A back end with a deadline on every call. Clones share the back end.
#[derive(Clone)]
pub(crate) struct Connection {
    link: Arc<Link>,
    limit: Duration,
    gate: Option<Arc<dyn WriteGate>>,
}

struct Link {
    opened: OnceCell<Opened>,
    /// The variable with the URL of a cluster, which is connected to when it is first used.
    url_env: String,
    setup: Setup,
    tasks: Tasks,
}

/// What a back end is told before its first use.
pub(crate) struct Setup {
    pub calls_per_second: usize,
    pub locations: Vec<(ServiceName, Location)>,
}

/// A check that must pass once, before the first write.
pub(crate) trait WriteGate: Send + Sync {
    fn has_passed(&self) -> bool;
    fn pass(&self) -> BoxFuture<'_, Result<()>>;
}

impl Connection {
    pub(crate) fn new(source: Source, limit: Duration, setup: Setup, tasks: Tasks) -> Self {
        let (opened, url_env) = match source {
            Source::Open(opened) => (Some(setup.apply(opened)), String::new()),
            Source::UrlIn(variable) => (None, variable),
        };
        let link = Link { opened: OnceCell::new_with(opened), url_env, setup, tasks };
        Self { link: Arc::new(link), limit, gate: None }
    }

    pub(crate) fn limit(&self) -> Duration {
        self.limit
    }

    pub(crate) fn tasks(&self) -> &Tasks {
        &self.link.tasks
    }

    /// The same back end, with calls that take at most `limit`.
    pub(crate) fn at_most(&self, limit: Duration) -> Self {
        Self { limit: self.limit.min(limit), ..self.clone() }
    }

    /// The same back end, whose writes wait for a gate.
    pub(crate) fn behind(&self, gate: Arc<dyn WriteGate>) -> Self {
        Self { gate: Some(gate), ..self.clone() }
    }

    /// Resolves if the back end closes by itself, or a background task dies.
    pub(crate) async fn failure(&self) -> Error {
        let closed = async {
            match self.connected().await {
                Ok(backend) => backend.failure().await,
                Err(_) => std::future::pending().await,
            }
        };
        self.tasks().wait_for(closed).await.unwrap_or_else(|died| died)
    }

    /// The back end itself, for calls that the caller bounds.
    pub(crate) async fn connected(&self) -> Result<&dyn Backend> {
        let Link { opened, url_env, setup, tasks } = &*self.link;
        tasks.check()?;
        if let Some(connected) = self.if_connected() {
            return Ok(connected);
        }
        let open = async || {
            let url = std::env::var(url_env).map_err(|_| {
                Error::invalid(format!("set {url_env} to the URL of the service's cluster"))
            })?;
            // A driver keeps its own tasks on the runtime that it connects on.
            let opened = tasks.spawn_owned(async move { connect(&url).await })?.await;
            let opened = opened.unwrap_or_else(|e| Err(Error::unavailable(e.to_string())));
            Ok::<_, Error>(setup.apply(opened.map_err(|e| e.context(url_env))?))
        };
        let opening = Box::pin(tokio::time::timeout(self.limit, opened.get_or_try_init(open)));
        Ok(&*opening.await.map_err(|_| unanswered_read(self.limit))??.backend)
    }

    pub(crate) fn if_connected(&self) -> Option<&dyn Backend> {
        self.link.opened.get().map(|opened| &*opened.backend)
    }

    pub(crate) async fn capabilities(&self) -> Result<Capabilities> {
        Ok(self.connected().await?.capabilities())
    }

    /// The same, for a caller who knows that the connection has been made.
    pub(crate) fn known_capabilities(&self) -> Capabilities {
        self.if_connected().map(Backend::capabilities).unwrap_or_default()
    }

    /// The journal, if this is an embedded store that has been opened.
    #[cfg(feature = "embedded")]
    pub(crate) fn journal(&self) -> Option<&lockstead_sqlite::journal::Journal> {
        self.link.opened.get()?.journal.as_ref()
    }

    pub(crate) async fn close(&self) {
        if let Some(backend) = self.if_connected() {
            let _ = tokio::time::timeout(self.limit, backend.close()).await;
        }
    }

    /// A watch is only a hint, so on a cluster that has never answered there is none.
    pub(crate) fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice> {
        self.if_connected()
            .map_or_else(|| stream::pending().boxed(), |backend| backend.watch(namespace, topic))
    }

    /// A call to the management interface. It is not repeated here, since each try costs budget.
    pub(crate) async fn manage<'a, T, F>(
        &'a self,
        call: impl FnOnce(&'a dyn Backend) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let backend = self.connected().await?;
        let mut call = std::pin::pin!(call(backend));
        for _ in 0..=MANAGEMENT_LIMIT.div_duration_f64(self.limit) as u64 {
            match tokio::time::timeout(self.limit, &mut call).await {
                Ok(result) => return result,
                Err(_)
                    if backend
                        .throttle()
                        .is_some_and(|throttle| throttle.was_active_within(self.limit)) => {}
                Err(_) => break,
            }
        }
        Err(unanswered_read(self.limit))
    }

    pub(crate) async fn read<'a, T, F>(&'a self, call: impl Fn(&'a dyn Backend) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let backend = self.connected().await?;
        let mut last_failure = None;
        let attempts = async {
            for _ in 1..READ_ATTEMPTS {
                match call(backend).await {
                    Err(error) if error.is_transient() => last_failure = Some(error),
                    result => return result,
                }
            }
            call(backend).await
        };
        let answer = tokio::time::timeout(self.limit, attempts).await;
        // An earlier attempt's failure says more than the deadline does.
        answer.unwrap_or_else(|_| Err(last_failure.unwrap_or_else(|| unanswered_read(self.limit))))
    }

    pub(crate) async fn write<'a, T, F>(
        &'a self,
        call: impl FnOnce(&'a dyn Backend) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let backend = self.connected().await?;
        if let Some(gate) = self.gate.as_ref().filter(|gate| !gate.has_passed()) {
            let passed = tokio::time::timeout(self.limit, gate.pass()).await;
            passed.map_err(|_| unanswered_read(self.limit))??;
        }
        let result = tokio::time::timeout(self.limit, call(backend)).await;
        result.unwrap_or_else(|_| Err(Error::outcome_unknown(unanswered(self.limit))))
    }

    /// Gives each batch of a scan a deadline of its own.
    pub(crate) fn each_batch(&self, mut rows: ScanResult) -> ScanResult {
        for run in &mut rows.runs {
            run.batches =
                self.each_item(std::mem::replace(&mut run.batches, stream::empty().boxed()));
        }
        rows
    }

    /// Gives each item of a stream from the back end a deadline of its own.
    pub(crate) fn each_item<T: Send + 'static>(
        &self,
        items: BoxStream<'static, Result<T>>,
    ) -> BoxStream<'static, Result<T>> {
        let limit = self.limit;
        let timed = stream::try_unfold(items, move |mut items| async move {
            let next = tokio::time::timeout(limit, items.next())
                .await
                .map_err(|_| unanswered_read(limit))?;
            Ok(next.transpose()?.map(|item| (item, items)))
        });
        timed.boxed()
    }
}

/// Where a back end comes from.
pub(crate) enum Source {
    Open(Opened),
    UrlIn(String),
}

impl Setup {
    fn apply(&self, opened: Opened) -> Opened {
        if let Some(throttle) = opened.backend.throttle() {
            throttle.limit_to(self.calls_per_second);
        }
        for (service, location) in &self.locations {
            opened.backend.locate(service, location);
        }
        opened
    }
}

fn unanswered(limit: Duration) -> String {
    format!("the store did not answer within {}", humantime::format_duration(limit))
}

fn unanswered_read(limit: Duration) -> Error {
    Error::unavailable(format!("{}; it is safe to retry", unanswered(limit)))
}

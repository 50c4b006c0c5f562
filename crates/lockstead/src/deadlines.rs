//! The back end as every feature sees it: each call ends, and a read gets a second chance.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Error, Namespace, Result,
    seam::{Backend, Notice, Rows},
};
use tokio::sync::OnceCell;

use crate::{lifecycle::Lifecycle, location, placement::Placement};

/// How often a read is tried. A failover breaks the connection once, and the driver then waits.
const READ_ATTEMPTS: usize = 3;

/// A look at many collections is many requests, which the budget spaces out.
const MANAGEMENT_LIMIT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Deadlines {
    link: Arc<Link>,
    limit: Duration,
    placement: Option<Arc<Placement>>,
}

struct Link {
    backend: OnceCell<Arc<dyn Backend>>,
    /// The variable with the URL of a cluster, which is connected to when it is first used.
    url_env: String,
    calls_per_second: usize,
    lifecycle: Lifecycle,
}

impl Deadlines {
    pub(crate) fn new(
        source: Source,
        limit: Duration,
        calls_per_second: usize,
        lifecycle: Lifecycle,
    ) -> Self {
        let (backend, url_env) = match source {
            Source::Open(backend) => (Some(throttled(backend, calls_per_second)), String::new()),
            Source::UrlIn(variable) => (None, variable),
        };
        Self {
            link: Arc::new(Link {
                backend: OnceCell::new_with(backend),
                url_env,
                calls_per_second,
                lifecycle,
            }),
            limit,
            placement: None,
        }
    }

    pub(crate) fn limit(&self) -> Duration {
        self.limit
    }

    pub(crate) fn lifecycle(&self) -> &Lifecycle {
        &self.link.lifecycle
    }

    /// The same back end, with calls that take at most `limit`.
    pub(crate) fn at_most(&self, limit: Duration) -> Self {
        Self { limit: self.limit.min(limit), ..self.clone() }
    }

    /// The same back end for one service, whose first write waits for [`Placement::confirm`].
    pub(crate) fn placed(&self, placement: Arc<Placement>) -> Self {
        Self { placement: Some(placement), ..self.clone() }
    }

    /// Resolves if the back end closes by itself; see [`Backend::failure`].
    pub(crate) async fn failure(&self) -> Error {
        match self.connected().await {
            Ok(backend) => backend.failure().await,
            Err(_) => std::future::pending().await,
        }
    }

    /// The back end itself, for calls that the caller bounds.
    pub(crate) async fn connected(&self) -> Result<&dyn Backend> {
        let Link { backend, url_env, calls_per_second, .. } = &*self.link;
        if let Some(connected) = self.if_connected() {
            return Ok(connected);
        }
        let connect = || {
            Box::pin(async {
                let url = std::env::var(url_env).map_err(|_| {
                    Error::invalid(format!("set {url_env} to the URL of the service's cluster"))
                })?;
                Ok::<_, Error>(throttled(
                    location::connect(&url).await.map_err(|e| e.context(url_env))?,
                    *calls_per_second,
                ))
            })
        };
        let connected = tokio::time::timeout(self.limit, backend.get_or_try_init(connect)).await;
        Ok(&**connected.map_err(|_| unanswered_read(self.limit))??)
    }

    pub(crate) fn if_connected(&self) -> Option<&dyn Backend> {
        self.link.backend.get().map(|backend| &**backend)
    }

    /// Asked about a document that was read, so the connection has been made.
    pub(crate) fn has_bson_types(&self) -> bool {
        self.if_connected().is_none_or(|backend| backend.has_bson_types())
    }

    pub(crate) async fn close(&self) {
        if let Some(backend) = self.link.backend.get() {
            let _ = tokio::time::timeout(self.limit, backend.close()).await;
        }
    }

    /// A watch is only a hint, so on a cluster that has never answered there is none.
    pub(crate) fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice> {
        self.link
            .backend
            .get()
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
        if let Some(placement) = self.placement.as_ref().filter(|own| !own.is_confirmed()) {
            let confirmed = tokio::time::timeout(self.limit, placement.confirm()).await;
            confirmed.map_err(|_| unanswered_read(self.limit))??;
        }
        let result = tokio::time::timeout(self.limit, call(backend)).await;
        result.unwrap_or_else(|_| Err(Error::outcome_unknown(unanswered(self.limit))))
    }

    /// Gives each batch of a scan a deadline of its own.
    pub(crate) fn each_batch(&self, mut rows: Rows) -> Rows {
        let limit = self.limit;
        for run in &mut rows.runs {
            let batches = std::mem::replace(&mut run.batches, stream::empty().boxed());
            let timed = stream::try_unfold(batches, move |mut batches| async move {
                let next = tokio::time::timeout(limit, batches.next())
                    .await
                    .map_err(|_| unanswered_read(limit))?;
                Ok(next.transpose()?.map(|batch| (batch, batches)))
            });
            run.batches = timed.boxed();
        }
        rows
    }
}

/// Where a back end comes from.
pub(crate) enum Source {
    Open(Arc<dyn Backend>),
    UrlIn(String),
}

fn throttled(backend: Arc<dyn Backend>, calls_per_second: usize) -> Arc<dyn Backend> {
    backend.throttle().inspect(|throttle| throttle.limit_to(calls_per_second));
    backend
}

fn unanswered(limit: Duration) -> String {
    format!("the store did not answer within {}", humantime::format_duration(limit))
}

fn unanswered_read(limit: Duration) -> Error {
    Error::unavailable(format!("{}; it is safe to retry", unanswered(limit)))
}

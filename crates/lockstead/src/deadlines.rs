//! The back end as every feature sees it: each call ends, and a read gets a second chance.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use lockstead_core::{
    Error, ErrorKind, Result,
    seam::{Backend, Rows},
};

/// How often a read is tried. A failover breaks the connection once, and the driver then waits.
const READ_ATTEMPTS: usize = 3;

#[derive(Clone)]
pub(crate) struct Deadlines {
    backend: Arc<dyn Backend>,
    limit: Duration,
}

impl Deadlines {
    pub(crate) fn new(backend: Arc<dyn Backend>, limit: Duration) -> Self {
        Self { backend, limit }
    }

    pub(crate) fn limit(&self) -> Duration {
        self.limit
    }

    /// The same back end, with calls that take at most `limit`.
    pub(crate) fn at_most(&self, limit: Duration) -> Self {
        Self::new(Arc::clone(&self.backend), self.limit.min(limit))
    }

    /// For calls that the caller bounds itself.
    pub(crate) fn unbounded(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) async fn read<'a, T, F>(&'a self, call: impl Fn(&'a dyn Backend) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let attempts = async {
            for _ in 1..READ_ATTEMPTS {
                match call(&*self.backend).await {
                    Err(error) if error.kind() == ErrorKind::Unavailable => {}
                    result => return result,
                }
            }
            call(&*self.backend).await
        };
        tokio::time::timeout(self.limit, attempts)
            .await
            .unwrap_or_else(|_| Err(unanswered_read(self.limit)))
    }

    pub(crate) async fn write<'a, T, F>(
        &'a self,
        call: impl FnOnce(&'a dyn Backend) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let result = tokio::time::timeout(self.limit, call(&*self.backend)).await;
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

fn unanswered(limit: Duration) -> String {
    format!("the store did not answer within {}", humantime::format_duration(limit))
}

fn unanswered_read(limit: Duration) -> Error {
    Error::unavailable(format!("{}; it is safe to retry", unanswered(limit)))
}

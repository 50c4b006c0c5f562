//! What every feature works with: a back end whose calls end, the clock, background tasks, and
//! Lockstead's own records.

mod batcher;
mod connection;
mod document_calls;
mod format;
mod handles;
mod location;
mod record_calls;
mod records;
mod retry;
mod tasks;
mod timer;

use std::{sync::LazyLock, time::Duration};

use lockstead_core::{Error, Namespace, Result};
use tokio_util::sync::CancellationToken;

pub use self::tasks::Dependent;
pub(crate) use self::{
    batcher::Batcher,
    connection::{Connection, Setup, Source, WriteGate},
    document_calls::{Get, is_heavy},
    format::{Format, decode, encode, id_from, is_default, micros, millis, random_id},
    handles::HandleMap,
    location::{Opened, connect, describe},
    record_calls::BatchedRecords,
    records::{Edit, Freshness, Records, durable_write},
    retry::Backoff,
    tasks::Tasks,
    timer::Timer,
};

/// A lease's call that hangs for longer is tried again, so that one bad connection does not cost the lease.
const LEASE_CALL_LIMIT: Duration = Duration::from_secs(5);

/// This machine's name.
pub(crate) static HOST: LazyLock<String> =
    LazyLock::new(|| gethostname::gethostname().to_string_lossy().into_owned());

/// How this process names itself unless it is told otherwise.
pub(crate) fn process_name() -> String {
    format!("{}-{}", *HOST, std::process::id())
}

/// One namespace on one back end, as this process uses it.
#[derive(Clone)]
pub(crate) struct Context {
    pub backend: Connection,
    pub namespace: Namespace,
    pub timer: Timer,
    /// How long a caller waits for a store that fails. It may cover several calls.
    pub timeout: Duration,
    /// Cancelled once the namespace is no longer in use here.
    pub closed: CancellationToken,
}

impl Context {
    pub(crate) fn new(backend: Connection, namespace: Namespace, timer: Timer) -> Self {
        let timeout = backend.limit();
        Self { backend, namespace, timer, timeout, closed: CancellationToken::new() }
    }

    /// The same context, with calls that are short enough to be repeated within a lease.
    pub(crate) fn for_leases(&self) -> Self {
        Self { backend: self.backend.at_most(LEASE_CALL_LIMIT), ..self.clone() }
    }

    pub(crate) fn records(&self) -> Records<'_> {
        self.backend.records(&self.namespace)
    }

    pub(crate) fn tasks(&self) -> &Tasks {
        self.backend.tasks()
    }

    pub(crate) fn dependent(&self) -> Dependent {
        self.tasks().dependent()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    /// Fails once the context is closed, or a background task has died.
    pub(crate) fn check_open(&self) -> Result<()> {
        self.tasks().check()?;
        if self.is_closed() { Err(Error::shut_down()) } else { Ok(()) }
    }

    /// Runs a background task, and drops it when the context is closed.
    pub(crate) fn spawn_until_closed(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        self.tasks().spawn_until(self.closed.clone(), name, task);
    }

    /// Repeats a call while the store fails, up to the timeout. The call is told whether it is a retry.
    pub(crate) async fn retry<T, F>(&self, call: impl Fn(bool) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let give_up_at = self.timer.after(self.timeout);
        let mut backoff = Backoff::after_failure();
        let mut in_doubt = None;
        let mut is_retry = false;
        loop {
            match call(is_retry).await {
                Err(error) if error.is_transient() && !self.is_closed() => {
                    // Once a write may have landed, no later failure makes the outcome known.
                    let error = in_doubt.take().unwrap_or(error);
                    if self.timer.now() >= give_up_at {
                        return Err(error);
                    }
                    in_doubt = error.is_in_doubt().then_some(error);
                }
                result => return result,
            }
            self.timer.sleep(backoff.next_pause()).await;
            is_retry = true;
        }
    }
}

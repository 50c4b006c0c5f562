//! Locks that wait in order, renew themselves, and fence writes.
//!
//! ```
//! # #[tokio::main] async fn main() -> lockstead::Result<()> {
//! # let service = lockstead::Store::open("memory:").await?.service("billing")?;
//! let invoices = service.collection("invoices")?;
//! let guard = service.lock("invoice-run").acquire().await?;
//! invoices.fenced(&guard).upsert("march", lockstead::json!({ "total": 12 })).await?;
//! guard.release().await?;
//! # Ok(()) }
//! ```
//!
//! A holder can always be paused past its lease without knowing it. Writes through
//! [`fenced`](crate::Collection::fenced) are safe even then, because the store refuses them. For
//! other systems, pass on the guard's [token](Guard::token) and have them refuse lower ones.

mod detached;
mod driver;
mod floor;
mod floor_record;
mod guard;
mod inspect;
mod listener;
mod minimum_hold;
mod owner;
mod record;
mod state;
mod sweep;
mod table;
mod waker;

use std::{fmt, sync::Arc, time::Duration};

pub use lockstead_core::seam::DriverFence;
use lockstead_core::{Error, ErrorKind, Result};

pub use self::{
    detached::Detached,
    guard::{Guard, Guards},
    inspect::{LockStatus, Participant},
    owner::Owner,
    record::Mode,
};
pub(crate) use self::{
    floor_record::FLOOR_KEY,
    record::{LockRecord, without_entries},
    state::Intent,
    table::{LockSettings, LockTable},
};
use self::{guard::Hold, state::LockRequest};
pub use crate::lease::{DEFAULT_LEASE, Fence, MAX_LEASE, MAX_NAME_BYTES, MIN_LEASE};
use crate::{context::Dependent, lease::LeaseId};

/// The most holders and waiters of one lock.
pub const MAX_QUEUE: usize = 2048;

/// A named lock, and how to ask for it. Making one does no I/O.
#[derive(Clone)]
#[must_use = "a lock is not held until it is acquired"]
pub struct Lock {
    table: Arc<LockTable>,
    id: LeaseId,
    request: LockRequest,
    owner: Option<Owner>,
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lock({} in {})", self.id, self.table.context.namespace)
    }
}

impl LockTable {
    pub(crate) fn lock(self: &Arc<Self>, id: LeaseId) -> Lock {
        Lock { table: Arc::clone(self), id, request: LockRequest::default(), owner: None }
    }
}

impl Lock {
    /// How long others wait for this holder once it stops renewing; see [`DEFAULT_LEASE`].
    pub fn lease(mut self, lease: Duration) -> Self {
        self.request.lease = lease;
        self
    }

    /// Stops renewing after this long, so that a holder that hangs loses the lock.
    pub fn max_hold(mut self, limit: Duration) -> Self {
        self.request.max_hold = Some(limit);
        self
    }

    /// Keeps others out for this long after the grant, even if the holder releases, exits or dies
    /// sooner. That time is counted by wall clocks, and the fence still ends with the release.
    pub fn min_hold(mut self, minimum: Duration) -> Self {
        self.request.min_hold = Some(minimum).filter(|minimum| !minimum.is_zero());
        self
    }

    /// Holds the lock together with other shared holders, and apart from exclusive ones.
    pub fn shared(mut self) -> Self {
        self.request.mode = Mode::Shared;
        self
    }

    /// Takes one of `permits` places. All who use the lock at one time must name the same number.
    pub fn permits(mut self, permits: u32) -> Self {
        self.request.mode = Mode::Permits(permits);
        self
    }

    /// Makes the lock reentrant for `owner`: while that holds it, acquiring again succeeds at once,
    /// and the lock is released with the last guard.
    pub fn owner(mut self, owner: &Owner) -> Self {
        self.owner = Some(owner.clone());
        self
    }

    fn provisional(mut self) -> Self {
        self.request.is_provisional = true;
        self
    }

    pub(crate) fn dependent(&self) -> Dependent {
        self.table.context.dependent()
    }

    /// What [`status`](Self::status) calls this holder.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.request.label = Some(label.into());
        self
    }

    /// Waits for its turn, however long that takes. Dropping the future leaves the queue.
    pub async fn acquire(&self) -> Result<Guard> {
        self.acquire_as(Intent::Wait).await
    }

    /// Takes the lock if that needs no waiting, and fails with [`Busy`](ErrorKind::Busy) otherwise.
    ///
    /// If the holder looks dead, this watches it for one lease to make sure, and then takes over.
    pub async fn try_acquire(&self) -> Result<Guard> {
        self.acquire_as(Intent::Try).await
    }

    /// Waits for `timeout`, and then fails with [`Busy`](ErrorKind::Busy). Zero only
    /// [tries](Self::try_acquire).
    ///
    /// If by then all who are in the way look dead, it watches them to the end of their lease, as a
    /// try does. Otherwise callers whose timeout is shorter than the lease could never take over.
    /// A store that is not answering gets five seconds more, and then the error is
    /// [`Unavailable`](ErrorKind::Unavailable).
    pub async fn acquire_within(&self, timeout: Duration) -> Result<Guard> {
        if timeout.is_zero() {
            return self.try_acquire().await;
        }
        self.acquire_with(LockRequest { timeout, ..self.request.clone() }).await
    }

    /// Acquires the lock, runs `work`, and releases. If the lock is lost first, `work` is dropped
    /// and the error is [`LockLost`](ErrorKind::LockLost).
    ///
    /// The result is the lock's, and holds whatever `work` returns. Work that can fail gives a
    /// nested result, which takes `.await??`.
    pub async fn run<F: Future>(&self, work: impl FnOnce(Fence) -> F) -> Result<F::Output> {
        let guard = self.acquire().await?;
        let _dependent = self.dependent();
        let output = guard.protect(work(guard.fence().clone())).await?;
        // The work finished under the lock; if the release fails, the lease only has to run out.
        let _ = guard.release().await;
        Ok(output)
    }

    pub(crate) async fn acquire_as(&self, intent: Intent) -> Result<Guard> {
        self.acquire_with(LockRequest { intent, ..self.request.clone() }).await
    }

    async fn acquire_with(&self, request: LockRequest) -> Result<Guard> {
        self.id.check()?;
        request.check()?;
        let acquire = Hold::acquire(
            &self.table,
            &self.id,
            &request,
            self.table.context.timer.after(request.timeout),
        );
        let hold = match &self.owner {
            Some(owner) => owner.enter(&self.table, &self.id, &request, acquire).await?,
            None => acquire.await?,
        };
        Ok(Guard::new(hold))
    }
}

fn busy(id: &LeaseId, detail: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Busy, format!("{id} is busy: {detail}"))
}

fn timed_out(id: &LeaseId, timeout: Duration) -> Error {
    busy(id, format_args!("gave up after {}", humantime::format_duration(timeout)))
}

fn lost(id: &LeaseId) -> Error {
    let causes = "its lease or maximum hold ran out, or somebody broke it";
    Error::new(ErrorKind::LockLost, format!("{id} is no longer held: {causes}"))
}

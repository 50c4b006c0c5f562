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

mod contender;
mod detached;
mod driver;
mod fence;
mod guard;
mod id;
mod inspect;
mod owner;
mod record;
mod sweep;
mod table;

use std::{sync::Arc, time::Duration};

use lockstead_core::{Error, ErrorKind, Result};

use self::{contender::Request, guard::Hold};
pub(crate) use self::{
    contender::{Intent, check_lease, grace},
    fence::delete as delete_fence,
    id::LockId,
    record::token_after,
    sweep::{FLOOR_KEY, carry_floor, delete_fences_of, has_any_record},
    table::{LockSettings, LockTable},
};
pub use self::{
    detached::Detached,
    fence::Fence,
    guard::{Guard, Guards},
    inspect::{Claimant, LockStatus},
    owner::Owner,
    record::Mode,
};
use crate::Service;

/// How long a holder that has stopped renewing keeps a lock, unless told otherwise. A holder
/// rides out a store that is away for 7/12 of its lease. Here that is 26 s, and the election of a new
/// MongoDB primary can take 20.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(45);

/// The shortest lease. A shorter one leaves a renewal no time to reach the store and return.
pub const MIN_LEASE: Duration = Duration::from_millis(500);

/// The longest lease.
pub const MAX_LEASE: Duration = Duration::from_secs(24 * 60 * 60);

/// The most bytes in a lock's name, which may be any text.
pub const MAX_NAME_BYTES: usize = 1024;

/// The most holders and waiters of one lock.
pub const MAX_QUEUE: usize = 2048;

/// A named lock, and how to ask for it. Making one does no I/O.
#[derive(Clone)]
#[must_use = "a lock is not held until it is acquired"]
pub struct Lock {
    table: Arc<LockTable>,
    id: LockId,
    request: Request,
    owner: Option<Owner>,
}

impl Service {
    /// The lock of this name. It needs no declaration.
    pub fn lock(&self, name: impl Into<String>) -> Lock {
        self.lock_on(LockId::Named(name.into()))
    }

    pub(crate) fn lock_on(&self, id: LockId) -> Lock {
        Lock::on(Arc::clone(self.table()), id)
    }
}

impl Lock {
    pub(crate) fn on(table: Arc<LockTable>, id: LockId) -> Self {
        Self { table, id, request: Request::default(), owner: None }
    }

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

    pub(crate) fn dependent(&self) -> crate::Dependent {
        self.table.backend.lifecycle().dependent()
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
        self.acquire_with(Request { timeout, ..self.request.clone() }).await
    }

    /// Acquires the lock, runs `work`, and releases. If the lock is lost first, `work` is dropped
    /// and the error is [`LockLost`](ErrorKind::LockLost).
    pub async fn run<F: Future>(&self, work: impl FnOnce(Fence) -> F) -> Result<F::Output> {
        let guard = self.acquire().await?;
        let _dependent = self.dependent();
        let output = guard.protect(work(guard.fence().clone())).await?;
        // The work finished under the lock; if the release fails, the lease only has to run out.
        let _ = guard.release().await;
        Ok(output)
    }

    pub(crate) async fn acquire_as(&self, intent: Intent) -> Result<Guard> {
        self.acquire_with(Request { intent, ..self.request.clone() }).await
    }

    async fn acquire_with(&self, request: Request) -> Result<Guard> {
        self.id.check()?;
        request.check()?;
        let acquire =
            Hold::acquire(&self.table, &self.id, &request, self.table.after(request.timeout));
        let hold = match &self.owner {
            Some(owner) => owner.enter(&self.table, &self.id, &request, acquire).await?,
            None => acquire.await?,
        };
        Ok(Guard::new(hold))
    }
}

/// A record without holders, waiters or fences, or `None` if nothing of it is left.
pub(crate) fn without_grants(key: &str, value: &str) -> Option<String> {
    let lock = key.starts_with(id::LOCK_KEYS[0]).then(|| serde_json::from_str(value).ok());
    match lock.flatten() {
        _ if key.starts_with(fence::FENCE_KEYS[0]) => None,
        Some(lock @ record::LockRecord { .. }) => Some(crate::stored::encode(&lock.emptied())),
        None => Some(value.to_owned()),
    }
}

/// How this process names itself unless it is told otherwise.
pub(crate) fn process_name() -> String {
    format!("{}-{}", gethostname::gethostname().to_string_lossy(), std::process::id())
}

fn busy(id: &LockId, detail: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Busy, format!("{id} is busy: {detail}"))
}

fn timed_out(id: &LockId, timeout: Duration) -> Error {
    busy(id, format_args!("gave up after {}", humantime::format_duration(timeout)))
}

fn lost(id: &LockId) -> Error {
    let causes = "its lease or maximum hold ran out, or somebody broke it";
    Error::new(ErrorKind::LockLost, format!("{id} is no longer held: {causes}"))
}

//! Holding a lock.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::{join_all, select_all};
use lockstead_core::{Error, Result, time::Deadline};

use super::{
    DEFAULT_LEASE, Fence, Lock, LockTable, Mode, lost,
    state::{Granted, LockRequest, TRY_TIMEOUT},
    table::TicketHandle,
    timed_out,
};
use crate::lease::{Lease, LeaseId, grace};

/// How often a caller whose time is up looks whether its place in the queue is known yet.
const RECHECK: Duration = Duration::from_millis(10);

/// One grant. Guards of one owner share it.
pub(super) struct Hold {
    table: Arc<LockTable>,
    handle: TicketHandle,
    pub fence: Fence,
    lease: Duration,
    pub mode: Mode,
    pub deadline: Arc<Deadline>,
}

impl Hold {
    #[tracing::instrument(level = "debug", skip_all, fields(namespace = %table.context.namespace, lock = id.key()))]
    pub(super) async fn acquire(
        table: &Arc<LockTable>,
        id: &LeaseId,
        request: &LockRequest,
        mut give_up_at: Duration,
    ) -> Result<Arc<Self>> {
        let timer = &table.context.timer;
        loop {
            let (handle, mut grant) = table.request(id, request.clone())?;
            let unheard_at = give_up_at.max(timer.now()).saturating_add(TRY_TIMEOUT);
            let mut is_watching = false;
            let Granted { fence, deadline } = loop {
                let answer = table.context.tasks().wait_for(&mut grant);
                if let Some(answer) = timer.until(give_up_at, answer).await {
                    break answer?.map_err(|_| Error::shut_down())??;
                }
                // A takeover has moments when the place is unknown, which must not end it.
                match handle.is_behind_only_expired().or(is_watching.then_some(true)) {
                    Some(true) => {
                        is_watching = true;
                        give_up_at = timer.after(timer.poll);
                    }
                    Some(false) => return Err(timed_out(id, request.timeout)),
                    // The lock may be free, and a short wait must do no worse than a try.
                    None if give_up_at < unheard_at => give_up_at = timer.after(RECHECK),
                    None => {
                        let fault = format!("{id} was not acquired: the store did not answer");
                        return Err(Error::unavailable(fault));
                    }
                }
            };
            // This task may have been paused since the grant, and then it queues again.
            if !deadline.remaining().is_zero() {
                tracing::debug!(token = fence.token(), "a lock was granted");
                let LockRequest { lease, mode, .. } = *request;
                let table = Arc::clone(table);
                return Ok(Arc::new(Self { table, handle, fence, lease, mode, deadline }));
            }
        }
    }
}

/// A held lock. It renews itself, and is released by [`release`](Self::release) or, in the
/// background, by dropping it on any thread.
#[must_use = "dropping a guard releases its lock"]
pub struct Guard(Arc<Hold>);

impl Guard {
    pub(super) fn new(hold: Arc<Hold>) -> Self {
        Self(hold)
    }

    /// A number that is higher than that of every earlier grant of this lock.
    pub fn token(&self) -> u64 {
        self.0.fence.token()
    }

    /// What makes the store refuse writes once the lock has passed on. It can go to another process.
    pub fn fence(&self) -> &Fence {
        &self.0.fence
    }

    /// Whether the lock is still held. Once false, it stays false.
    pub fn is_held(&self) -> bool {
        !self.remaining().is_zero()
    }

    /// How long the lock is sure to be held even if no renewal succeeds.
    pub fn remaining(&self) -> Duration {
        self.0.deadline.remaining()
    }

    /// How long work has to stop after the lock is [lost](Self::lost), before another may get it.
    pub fn grace(&self) -> Duration {
        grace(self.0.lease)
    }

    /// Resolves when the lock is lost, which is before anybody else is granted it.
    pub async fn lost(&self) {
        self.0.deadline.passed().await;
    }

    /// Runs `work` for as long as the lock is held. If that is lost first, `work` is dropped and the
    /// error is [`LockLost`](crate::ErrorKind::LockLost).
    pub async fn protect<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.lost() => Err(lost(self.0.fence.lease())),
            output = work => Ok(output),
        }
    }

    /// Releases the lock, unless its [owner](super::Owner) has another guard for it. Fails with
    /// [`LockLost`](crate::ErrorKind::LockLost) if it was no longer held; a later holder is never
    /// affected.
    #[tracing::instrument(level = "debug", skip_all, fields(namespace = %self.0.fence.namespace(), lock = self.0.fence.lease().key()))]
    pub async fn release(self) -> Result<()> {
        let was_held = self.check();
        let released = match Arc::into_inner(self.0) {
            Some(hold) => hold.handle.withdraw(&hold.table).await,
            None => Ok(()),
        };
        was_held.and(released)
    }

    /// Fails if the lock is no longer held.
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_held() { Ok(()) } else { Err(lost(self.0.fence.lease())) }
    }

    pub(crate) fn deadline(&self) -> &Deadline {
        &self.0.deadline
    }

    /// Starts to release the lock, whoever else has a guard for it.
    pub(crate) fn abandon(&self) {
        self.0.handle.abandon();
    }

    /// Releases the lock, whoever else has a guard for it.
    pub(crate) async fn withdraw(&self) -> Result<()> {
        self.0.handle.withdraw(&self.0.table).await
    }
}

impl Lease for Guard {
    fn token(&self) -> u64 {
        self.token()
    }

    fn fence(&self) -> Option<&Fence> {
        Some(self.fence())
    }

    fn remaining(&self) -> Duration {
        self.remaining()
    }

    fn grace(&self) -> Duration {
        self.grace()
    }

    async fn lost(&self) {
        self.lost().await;
    }
}

impl AsRef<Fence> for Guard {
    fn as_ref(&self) -> &Fence {
        self.fence()
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Guard({}, token {})", self.0.fence.lease(), self.token())
    }
}

/// Several locks, held together.
#[derive(Debug)]
#[must_use = "dropping guards releases their locks"]
pub struct Guards(Vec<Guard>);

impl Guards {
    /// Waits for every lock. All callers take locks in one order, whatever order they name them in,
    /// so they cannot deadlock. Dropping the future releases those taken so far.
    pub async fn acquire(locks: impl IntoIterator<Item = Lock>) -> Result<Self> {
        let mut locks: Vec<_> = locks.into_iter().collect();
        locks.sort_by(|a, b| {
            (&a.table.context.namespace, &a.id).cmp(&(&b.table.context.namespace, &b.id))
        });
        let is_twice = |pair: &&[Lock]| {
            pair[0].table.context.namespace == pair[1].table.context.namespace
                && pair[0].id == pair[1].id
        };
        if let Some(pair) = locks.windows(2).find(is_twice) {
            return Err(Error::invalid(format!(
                "{} is named twice, and would wait for itself",
                pair[0].id
            )));
        }
        loop {
            let mut guards = Vec::with_capacity(locks.len());
            for lock in &locks {
                guards.push(lock.acquire().await?);
            }
            // An early one may have been broken during the wait for a later one.
            if guards.iter().all(Guard::is_held) {
                return Ok(Self(guards));
            }
        }
    }

    /// The locks on some documents, waiting for as long as a call may take after a dead holder's
    /// lease has run out. The grants are provisional: only a commit under them shows that they stood.
    pub(crate) async fn of_documents(
        table: &Arc<LockTable>,
        mut ids: Vec<LeaseId>,
    ) -> Result<Self> {
        ids.sort();
        ids.dedup();
        let Some(first) = ids.first() else { return Ok(Self(Vec::new())) };
        let locks: Vec<_> = ids.iter().map(|id| table.lock(id.clone()).provisional()).collect();
        let limit = table.context.timeout.saturating_add(DEFAULT_LEASE);
        let timer = &table.context.timer;
        let waited = timer.until(timer.after(limit), Self::acquire(locks)).await;
        waited.unwrap_or_else(|| Err(timed_out(first, limit))).map_err(|error| {
            if ids.len() > 1 {
                error.context(format_args!("locking {} documents", ids.len()))
            } else {
                error
            }
        })
    }

    /// The guards, in the order in which they were taken.
    pub fn iter(&self) -> impl Iterator<Item = &Guard> {
        self.0.iter()
    }

    /// Resolves when any of the locks is lost.
    pub async fn lost(&self) {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        select_all(self.iter().map(|guard| Box::pin(guard.lost()))).await;
    }

    /// Releases every lock; see [`Guard::release`].
    pub async fn release(self) -> Result<()> {
        join_all(self.0.into_iter().map(Guard::release)).await.into_iter().collect()
    }
}

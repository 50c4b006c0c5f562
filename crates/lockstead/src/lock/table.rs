//! The locks that one process is using in one service, and the tasks that they share.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::BoxStream};
use lockstead_core::{Error, Namespace, Result, seam::Notice, time::Clock};
use tokio::{
    sync::{Notify, oneshot},
    task::AbortHandle,
};

use super::{
    LockId,
    contender::{Contender, Grant, Request},
    driver::{MAX_BACKOFF, MIN_BACKOFF, drive},
    record::topic,
    sweep,
};
use crate::{deadlines::Deadlines, locked};

/// A call that hangs for longer is tried again, so that one bad connection does not cost a lease.
const CALL_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct LockSettings {
    pub clock: Arc<dyn Clock>,
    pub poll: Duration,
    /// Counts the holders that this store has removed for letting their leases run out.
    pub deposed: Arc<AtomicU64>,
}

/// This process, as lock records name it.
pub(super) struct Client {
    pub id: u64,
    pub host: String,
    pub clock: Arc<dyn Clock>,
    pub poll: Duration,
    pub deposed: Arc<AtomicU64>,
}

/// One lock in use.
pub(super) struct Slot {
    pub key: String,
    pub contender: Mutex<Contender>,
    pub changed: Notify,
}

impl Slot {
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Contender) -> T) -> T {
        let result = change(&mut locked(&self.contender));
        self.changed.notify_one();
        result
    }

    fn withdraw(&self, ticket: u64, may_have_fence: bool) -> oneshot::Receiver<Error> {
        let (done, failure) = oneshot::channel();
        self.update(|contender| contender.leave(ticket, may_have_fence, Some(done)));
        failure
    }
}

/// A ticket that is withdrawn when this is dropped, however far it has come.
pub(super) struct Claim {
    slot: Arc<Slot>,
    ticket: u64,
    has_shown_fence: AtomicBool,
}

impl Claim {
    /// Notes that the grant's fence is out of Lockstead's hands, and may guard a write at any time.
    pub(super) fn show_fence(&self) {
        self.has_shown_fence.store(true, Ordering::SeqCst);
    }

    fn has_shown_fence(&self) -> bool {
        self.has_shown_fence.load(Ordering::SeqCst)
    }

    pub(super) fn is_behind_only_the_dead(&self) -> Option<bool> {
        locked(&self.slot.contender).is_behind_only_the_dead(self.ticket)
    }

    pub(super) fn abandon(&self) {
        self.slot.update(|contender| contender.leave(self.ticket, self.has_shown_fence(), None));
    }

    /// Withdraws the ticket and waits until the store has it so.
    pub(super) async fn withdraw(&self, table: &LockTable) -> Result<()> {
        table
            .await_withdrawal(
                self.slot.withdraw(self.ticket, self.has_shown_fence()),
                table.patience,
            )
            .await
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.abandon();
    }
}

pub(crate) struct LockTable {
    pub(crate) namespace: Namespace,
    pub(crate) backend: Deadlines,
    pub(super) client: Arc<Client>,
    /// How long a waiter or a release puts up with a failing store.
    pub(super) patience: Duration,
    /// Held while idle records are being deleted.
    pub(super) sweeping: tokio::sync::Mutex<()>,
    slots: Mutex<HashMap<String, Arc<Slot>>>,
    listener: OnceLock<AbortHandle>,
    sweeper: OnceLock<AbortHandle>,
    is_closed: AtomicBool,
}

impl LockTable {
    pub(crate) fn new(
        namespace: Namespace,
        backend: &Deadlines,
        LockSettings { clock, poll, deposed }: LockSettings,
    ) -> Arc<Self> {
        static HOST: OnceLock<String> = OnceLock::new();
        let host =
            HOST.get_or_init(|| gethostname::gethostname().to_string_lossy().into_owned()).clone();
        Arc::new(Self {
            namespace,
            backend: backend.at_most(CALL_LIMIT),
            client: Arc::new(Client { id: crate::stored::random_id(), host, clock, poll, deposed }),
            patience: backend.limit(),
            sweeping: tokio::sync::Mutex::default(),
            slots: Mutex::default(),
            listener: OnceLock::new(),
            sweeper: OnceLock::new(),
            is_closed: AtomicBool::new(false),
        })
    }

    /// Asks for a lock. The receiver is dropped unanswered if the ticket ends without a grant.
    pub(super) fn claim(
        self: &Arc<Self>,
        id: &LockId,
        request: Request,
    ) -> Result<(Claim, oneshot::Receiver<Result<Grant>>)> {
        let (reply, grant) = oneshot::channel();
        let claim = self.with_slot(id, |slot| {
            let ticket = slot.update(|contender| contender.join(request, reply))?;
            Ok::<_, Error>(Claim { slot: Arc::clone(slot), ticket, has_shown_fence: false.into() })
        })??;
        self.start_sweeping();
        Ok((claim, grant))
    }

    /// Lends a lock's slot, which can neither retire nor be shut down meanwhile.
    pub(super) fn with_slot<T>(
        self: &Arc<Self>,
        id: &LockId,
        change: impl FnOnce(&Arc<Slot>) -> T,
    ) -> Result<T> {
        let mut slots = locked(&self.slots);
        if self.is_closed() {
            return Err(Error::shut_down());
        }
        Ok(change(slots.entry(id.key()).or_insert_with_key(|key| {
            let contender = Mutex::new(Contender::new(id.clone(), Arc::clone(&self.client)));
            let slot = Arc::new(Slot { key: key.clone(), contender, changed: Notify::new() });
            tokio::spawn(drive(Arc::clone(self), Arc::clone(&slot)));
            slot
        })))
    }

    /// Whoever stores records also helps to remove them.
    pub(crate) fn start_sweeping(self: &Arc<Self>) {
        self.sweeper.get_or_init(|| {
            let sweep = sweep::keep_swept(Arc::downgrade(self));
            let watch = end_holds_on_failure(Arc::downgrade(self), self.backend.clone());
            tokio::spawn(futures_util::future::join(sweep, watch)).abort_handle()
        });
    }

    pub(crate) fn clock(&self) -> &Arc<dyn Clock> {
        &self.client.clock
    }

    /// Repeats a call while the store fails, for as long as a caller should put up with that. The
    /// call is told whether it is a repetition.
    pub(crate) async fn persist<T, F>(&self, call: impl Fn(bool) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (give_up_at, mut pause) = (self.after(self.patience), MIN_BACKOFF);
        let mut doubt = None;
        loop {
            match call(pause > MIN_BACKOFF).await {
                Err(error) if error.is_transient() && !self.is_closed() => {
                    // Once a write may have landed, no later failure makes the outcome known.
                    let error = doubt.take().unwrap_or(error);
                    if self.clock().now() >= give_up_at {
                        return Err(error);
                    }
                    doubt = error.is_in_doubt().then_some(error);
                }
                result => return result,
            }
            self.sleep(pause).await;
            pause = MAX_BACKOFF.min(pause * 2);
        }
    }

    /// Forgets a lock, unless somebody has just asked for it again.
    pub(super) fn retire(&self, slot: &Slot) -> bool {
        let mut slots = locked(&self.slots);
        locked(&slot.contender).is_idle() && slots.remove(&slot.key).is_some()
    }

    /// Starts the one watch that serves all of this table's locks, if it is not running.
    pub(super) fn listen(self: &Arc<Self>) {
        if !self.is_closed() {
            self.listener.get_or_init(|| {
                let notices = self.watch(&topic(self.client.id));
                tokio::spawn(deliver(Arc::downgrade(self), notices)).abort_handle()
            });
        }
    }

    pub(crate) fn watch(&self, topic: &str) -> BoxStream<'static, Notice> {
        self.backend.watch(&self.namespace, topic)
    }

    /// Resolves after one poll interval.
    pub(crate) async fn next_poll(&self) {
        self.sleep(self.client.poll).await;
    }

    pub(crate) async fn sleep(&self, duration: Duration) {
        self.client.clock.sleep_until(self.after(duration)).await;
    }

    /// The time on the lease clock that lies `duration` ahead.
    pub(crate) fn after(&self, duration: Duration) -> Duration {
        self.client.clock.now().saturating_add(duration)
    }

    /// Waits for something until a time on the lease clock.
    pub(crate) async fn until<T>(
        &self,
        deadline: Duration,
        wait: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            output = wait => Some(output),
            () = self.client.clock.sleep_until(deadline) => None,
        }
    }

    async fn await_withdrawal(
        &self,
        failure: oneshot::Receiver<Error>,
        limit: Duration,
    ) -> Result<()> {
        let error = match tokio::time::timeout(limit, failure).await {
            Ok(Err(_dropped_when_done)) => return Ok(()),
            Ok(Ok(error)) => error,
            Err(_) => Error::unavailable("the store did not answer"),
        };
        Err(error.context("a lock could not be released, and is left to expire"))
    }

    pub(crate) async fn shutdown(&self) -> Result<()> {
        let slots: Vec<_> = {
            let slots = locked(&self.slots);
            self.is_closed.store(true, Ordering::Relaxed);
            slots.values().cloned().collect()
        };
        let mut withdrawals = Vec::new();
        for slot in &slots {
            let tickets = locked(&slot.contender).tickets();
            withdrawals.extend(tickets.into_iter().map(|ticket| {
                self.await_withdrawal(slot.withdraw(ticket, true), self.backend.limit())
            }));
        }
        let released = join_all(withdrawals).await.into_iter().collect();
        // Where every process is short-lived, this is the only time that sweeps get.
        let _ = tokio::time::timeout(sweep::SHUTDOWN_SHARE, self.sweeping.lock()).await;
        self.stop_tasks();
        released
    }

    pub(crate) fn has_been_used(&self) -> bool {
        self.sweeper.get().is_some()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    fn stop_tasks(&self) {
        [&self.listener, &self.sweeper]
            .into_iter()
            .filter_map(OnceLock::get)
            .for_each(AbortHandle::abort);
    }
}

impl Drop for LockTable {
    fn drop(&mut self) {
        self.stop_tasks();
    }
}

/// A holder would otherwise go on until its next renewal, while a new store grants its lock again.
async fn end_holds_on_failure(table: Weak<LockTable>, backend: Deadlines) {
    let error = backend.failure().await;
    let Some(table) = table.upgrade() else { return };
    for slot in locked(&table.slots).values() {
        slot.update(|contender| contender.on_failure(&error, table.patience));
    }
}

async fn deliver(table: Weak<LockTable>, mut notices: BoxStream<'static, Notice>) {
    while let Some(notice) = notices.next().await {
        let Some(table) = table.upgrade() else { return };
        let slots = locked(&table.slots);
        match &notice {
            Notice::Written(record) => {
                slots
                    .get(&record.key)
                    .inspect(|slot| slot.update(|contender| contender.on_notice(Some(record))));
            }
            Notice::Missed => {
                slots.values().for_each(|slot| slot.update(|contender| contender.on_notice(None)))
            }
        }
    }
}

//! The locks that one process is using in one service, and the tasks that they share.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Once, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use lockstead_core::{Error, Namespace, Result, time::Clock};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    driver::drive,
    floor::KnownFloor,
    listener::Listener,
    state::{Granted, LockRequest, LockState},
    sweep,
};
use crate::{
    context::{BatchedRecords, Connection, Context, HOST, random_id},
    lease::{CurrentFence, DecodeGrants, FenceRecords, LeaseId},
};

/// What all of a store's lock tables share.
#[derive(Clone)]
pub(crate) struct LockSettings {
    pub decode_grants: DecodeGrants,
    /// Counts the holders that this store has removed for letting their leases run out.
    pub deposed: Arc<AtomicU64>,
}

/// This process, as lock records name it.
pub(super) struct Client {
    pub id: u64,
    pub host: String,
    pub namespace: Namespace,
    pub clock: Arc<dyn Clock>,
    pub poll: Duration,
    pub deposed: Arc<AtomicU64>,
    pub has_round_trips: bool,
    /// Whether a release may return before its write. On one thread, a caller who went on to compute
    /// would hold that write up.
    pub may_keep: bool,
    /// How quickly the lock passed on that was last waited for.
    pub last_step: Mutex<Option<Duration>>,
    pub floor: Mutex<KnownFloor>,
    pub shared_fence: Arc<CurrentFence>,
}

/// One lock in use.
pub(super) struct LockSlot {
    pub key: String,
    pub state: Mutex<LockState>,
    pub changed: Notify,
    /// Whether a [thread](super::waker) wakes its driver after a release.
    pub has_waker: AtomicBool,
}

impl LockSlot {
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut LockState) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let is_left_to_waker = self.has_waker.load(Ordering::Relaxed) && !state.is_awaited();
        drop(state);
        if !is_left_to_waker {
            self.changed.notify_one();
        }
        result
    }

    fn withdraw(&self, caller: u64) -> oneshot::Receiver<Error> {
        let (done, failure) = oneshot::channel();
        self.update(|state| state.leave(caller, Some(done)));
        failure
    }
}

/// A ticket that is withdrawn when this is dropped, however far it has come.
pub(super) struct TicketHandle {
    slot: Arc<LockSlot>,
    caller: u64,
}

impl TicketHandle {
    pub(super) fn is_behind_only_expired(&self) -> Option<bool> {
        self.slot.state.lock().is_behind_only_expired(self.caller)
    }

    pub(super) fn abandon(&self) {
        if self.slot.state.lock().is_in_use_by(self.caller) {
            self.slot.update(|state| state.leave(self.caller, None));
        }
    }

    /// Withdraws the ticket and waits until the store has it so.
    pub(super) async fn withdraw(&self, table: &LockTable) -> Result<()> {
        table.await_withdrawal(self.slot.withdraw(self.caller), table.context.timeout).await
    }
}

impl Drop for TicketHandle {
    fn drop(&mut self) {
        self.abandon();
    }
}

pub(crate) struct LockTable {
    pub(super) context: Context,
    pub(super) records: BatchedRecords,
    pub(crate) fences: FenceRecords,
    pub(super) client: Arc<Client>,
    /// Held while idle records are being deleted.
    pub(super) sweeping: tokio::sync::Mutex<()>,
    /// Held while the floor is being read.
    pub(super) reading_floor: tokio::sync::Mutex<()>,
    pub(super) is_prefetching_floor: AtomicBool,
    /// Sorted, so that a seeded simulation always wakes the locks in the same order.
    pub(super) slots: Mutex<BTreeMap<String, Arc<LockSlot>>>,
    pub(super) listener: Mutex<Listener>,
    sweeper: Once,
    first_use: CancellationToken,
    /// Cancelled once no lock can be held here. A guard may outlive its service, and so its context.
    ended: CancellationToken,
    is_closed: AtomicBool,
}

impl LockTable {
    pub(crate) fn new(context: &Context, settings: &LockSettings) -> Arc<Self> {
        let context = context.for_leases();
        let records = BatchedRecords::new(&context);
        let fences = FenceRecords::new(context.clone(), records.clone(), settings.decode_grants);
        let client = Client {
            id: random_id(),
            host: HOST.clone(),
            namespace: context.namespace.clone(),
            clock: Arc::clone(&context.timer.clock),
            poll: context.timer.poll,
            deposed: Arc::clone(&settings.deposed),
            has_round_trips: context.backend.known_capabilities().has_round_trips,
            may_keep: context.tasks().has_several_threads() || !context.timer.clock.is_real_time(),
            last_step: Mutex::default(),
            floor: KnownFloor::new(context.timer.wall()).into(),
            shared_fence: Arc::clone(&fences.current),
        };
        Arc::new(Self {
            records,
            fences,
            context,
            client: Arc::new(client),
            sweeping: tokio::sync::Mutex::default(),
            reading_floor: tokio::sync::Mutex::default(),
            is_prefetching_floor: AtomicBool::new(false),
            slots: Mutex::default(),
            listener: Mutex::new(Listener::Stopped),
            sweeper: Once::new(),
            first_use: CancellationToken::new(),
            ended: CancellationToken::new(),
            is_closed: AtomicBool::new(false),
        })
    }

    /// Asks for a lock. The receiver is dropped unanswered if the ticket ends without a grant.
    pub(super) fn request(
        self: &Arc<Self>,
        id: &LeaseId,
        request: LockRequest,
    ) -> Result<(TicketHandle, oneshot::Receiver<Result<Granted>>)> {
        let (reply, grant) = oneshot::channel();
        let handle = self.with_slot(id, |slot| {
            let caller = slot.update(|state| state.join(request, reply))?;
            Ok::<_, Error>(TicketHandle { slot: Arc::clone(slot), caller })
        })??;
        self.prefetch_floor();
        self.start_sweeping();
        Ok((handle, grant))
    }

    /// Lends a lock's slot, which can neither retire nor be shut down meanwhile.
    pub(super) fn with_slot<T>(
        self: &Arc<Self>,
        id: &LeaseId,
        change: impl FnOnce(&Arc<LockSlot>) -> T,
    ) -> Result<T> {
        let mut slots = self.slots.lock();
        if self.is_closed() {
            return Err(Error::shut_down());
        }
        Ok(change(slots.entry(id.key()).or_insert_with_key(|key| {
            let state = Mutex::new(LockState::new(id.clone(), Arc::clone(&self.client)));
            let slot = Arc::new(LockSlot {
                key: key.clone(),
                state,
                changed: Notify::new(),
                has_waker: false.into(),
            });
            self.context.tasks().spawn("lock", drive(Arc::clone(self), Arc::clone(&slot)));
            slot
        })))
    }

    /// Whoever stores records also helps to remove them.
    pub(crate) fn start_sweeping(self: &Arc<Self>) {
        self.sweeper.call_once(|| {
            self.first_use.cancel();
            let backend = self.context.backend.clone();
            self.spawn("lock sweep", sweep::keep_swept(Arc::downgrade(self)));
            self.spawn("failure watch", end_holds_on_failure(Arc::downgrade(self), backend));
        });
    }

    pub(super) fn spawn(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        self.context.tasks().spawn_until(self.ended.clone(), name, task);
    }

    /// Forgets a lock, unless somebody has just asked for it again.
    pub(super) fn retire(&self, slot: &LockSlot) -> bool {
        let mut slots = self.slots.lock();
        slot.state.lock().is_idle() && slots.remove(&slot.key).is_some()
    }

    async fn await_withdrawal(
        &self,
        failure: oneshot::Receiver<Error>,
        limit: Duration,
    ) -> Result<()> {
        let answer = self.context.tasks().wait_for(failure);
        let error = match tokio::time::timeout(limit, answer).await {
            Ok(Ok(Err(_dropped_when_done))) => return Ok(()),
            Ok(Ok(Ok(error)) | Err(error)) => error,
            Err(_) => Error::unavailable("the store did not answer"),
        };
        Err(error.context("a lock could not be released, and is left to expire"))
    }

    pub(crate) async fn shutdown(&self) -> Result<()> {
        let slots: Vec<_> = {
            let slots = self.slots.lock();
            self.is_closed.store(true, Ordering::Relaxed);
            slots.values().cloned().collect()
        };
        let mut withdrawals = Vec::new();
        for slot in &slots {
            slot.update(LockState::stop_keeping);
            let callers = slot.state.lock().callers();
            withdrawals.extend(callers.into_iter().map(|caller| {
                self.await_withdrawal(slot.withdraw(caller), self.context.backend.limit())
            }));
        }
        let released: Result<()> = join_all(withdrawals).await.into_iter().collect();
        // Whatever this leaves is for a sweep, and is in nobody's way.
        let tidy = async { tokio::join!(self.fences.delete_shared(), self.give_up_range()) };
        let _ = tokio::time::timeout(sweep::SHUTDOWN_SHARE, tidy).await;
        // Where every process is short-lived, this is the only time that sweeps get.
        let _ = tokio::time::timeout(sweep::SHUTDOWN_SHARE, self.sweeping.lock()).await;
        self.ended.cancel();
        released
    }

    pub(crate) fn ended(&self) -> &CancellationToken {
        &self.ended
    }

    pub(crate) fn has_been_used(&self) -> bool {
        self.first_use.is_cancelled()
    }

    /// Resolves once it has been.
    pub(crate) fn first_use(&self) -> impl Future<Output = ()> + Send + use<> {
        self.first_use.clone().cancelled_owned()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }
}

impl Drop for LockTable {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}

/// A holder would otherwise go on until its next renewal, while a new store grants its lock again.
async fn end_holds_on_failure(table: Weak<LockTable>, backend: Connection) {
    let error = backend.failure().await;
    let Some(table) = table.upgrade() else { return };
    for slot in table.slots.lock().values() {
        slot.update(|state| state.on_failure(&error, table.context.timeout));
    }
}

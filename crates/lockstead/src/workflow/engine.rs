//! One service's workflows in one process: the cache, and the requests that wait to be written.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use lockstead_core::{Error, Result, seam::Record};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, broadcast, oneshot, watch};

use super::{
    Schedule,
    cache::{CachedState, QueuedRequest, RunCache, RunReply},
    driver,
    follow::Following,
    records::{RunPlan, RunRecord, parse_state_key},
    transition::RunRequest,
};
use crate::{
    context::{BatchedRecords, Context, Freshness, decode},
    lease::FenceRecords,
    storage::Storage,
};

pub(crate) struct Engine {
    pub(super) context: Context,
    /// For the writes that every run makes, which share requests.
    pub(super) batched: BatchedRecords,
    pub(super) fences: FenceRecords,
    cache: Mutex<RunCache>,
    /// Wakes claimants.
    pub(super) offered: Notify,
    /// The ids of runs that have changed, for observers of events.
    pub(super) changed: broadcast::Sender<String>,
    /// Who waits for the end of which run.
    pub(super) waiters: Mutex<HashMap<String, watch::Sender<()>>>,
    pub(super) following: Following,
    /// The schedules of the manifest.
    pub(super) schedules: Arc<BTreeMap<String, Schedule>>,
}

impl Engine {
    pub(crate) fn new(storage: &Storage) -> Arc<Self> {
        let context = storage.context.for_leases();
        Arc::new(Self {
            batched: BatchedRecords::new(&context),
            context,
            fences: storage.locks.fences.clone(),
            cache: Mutex::default(),
            offered: Notify::new(),
            changed: broadcast::Sender::new(1024),
            waiters: Mutex::default(),
            following: Following::default(),
            schedules: storage.schedules.clone().unwrap_or_default(),
        })
    }

    pub(super) fn cache(&self) -> MutexGuard<'_, RunCache> {
        self.cache.lock()
    }

    pub(super) fn now(&self) -> Duration {
        self.context.timer.now()
    }

    pub(super) fn wall(&self) -> Duration {
        self.context.timer.wall()
    }

    /// Reads a record as of every acknowledged write. If `is_certain`, no failover can take it back.
    pub(super) async fn read(&self, key: &str, is_certain: bool) -> Result<Option<Record>> {
        let freshness = if is_certain { Freshness::Linearizable } else { Freshness::Latest };
        self.context.records().fetch(key, freshness).await
    }

    /// Queues requests for one write to a run, and returns where their replies will come.
    pub(super) fn ask<const N: usize>(
        self: &Arc<Self>,
        live: u64,
        requests: [RunRequest; N],
    ) -> [impl Future<Output = Result<RunReply>> + use<N>; N] {
        let mut cache = self.cache();
        cache.run(live).asked = self.now();
        let replies = requests.map(|request| {
            let (reply, answer) = oneshot::channel();
            cache.run(live).queue.push(QueuedRequest { request, reply: Some(reply) });
            let tasks = self.context.tasks().clone();
            async move { tasks.wait_for(answer).await?.unwrap_or_else(|_| Err(Error::shut_down())) }
        });
        self.drive(&mut cache, live);
        replies
    }

    /// Queues a request whose reply nobody waits for.
    pub(super) fn tell(self: &Arc<Self>, live: u64, request: RunRequest) {
        let mut cache = self.cache();
        let queue = &mut cache.run(live).queue;
        // Whatever is queued tends the run as well.
        if queue.is_empty() || !matches!(request, RunRequest::Tick) {
            queue.push(QueuedRequest { request, reply: None });
        }
        self.drive(&mut cache, live);
    }

    fn drive(self: &Arc<Self>, cache: &mut RunCache, live: u64) {
        if !std::mem::replace(&mut cache.run(live).is_driven, true) {
            let driver = driver::drive(Arc::clone(self), live, self.context.dependent());
            self.context.tasks().spawn("workflow", driver);
        }
    }

    /// Takes in a sight of a live record; see [`RunCache::observe`].
    pub(super) fn observe(&self, live: u64, view: CachedState, is_current: bool) {
        let state = Arc::clone(&view.live);
        if self.cache().observe(live, view, is_current, self.now()) {
            self.offer(live);
            self.announce(&state.id, false);
        }
    }

    /// Takes in a run that this process has just started.
    pub(super) fn on_submitted(&self, plan: RunPlan, view: CachedState) {
        let live = plan.definition.live;
        self.cache().keep_plan(live, plan);
        self.observe(live, view, false);
        // Even if its notification came first and a driver is looking: the submitter may claim next.
        self.reoffer(&mut self.cache(), live);
    }

    /// Lists a run's ready tasks, and wakes claimants if it has any.
    pub(super) fn reoffer(&self, cache: &mut RunCache, live: u64) {
        if cache.reoffer(live, self.wall()) {
            self.offered.notify_waiters();
        }
    }

    /// The same, unless its driver is about to: that would offer what it is claiming.
    pub(super) fn offer(&self, live: u64) {
        let mut cache = self.cache();
        if !cache.run(live).is_driven {
            self.reoffer(&mut cache, live);
        }
    }

    /// Notes that a live record has gone.
    pub(super) fn forget(&self, live: u64) {
        let id = self.cache().clear(live);
        id.inspect(|id| self.announce(id, true));
    }

    pub(super) fn announce(&self, id: &str, has_ended: bool) {
        if self.changed.receiver_count() > 0 {
            let _ = self.changed.send(id.to_owned());
        }
        if has_ended {
            self.waiters.lock().remove(id);
        }
    }

    /// Closes when a run may have ended.
    pub(super) fn ending_of(&self, id: &str) -> watch::Receiver<()> {
        let mut waiters = self.waiters.lock();
        // Clearing out only when the map is full keeps the cost constant on average.
        if waiters.len() == waiters.capacity() {
            waiters.retain(|_, waiter| !waiter.is_closed());
            let in_use = waiters.len();
            waiters.reserve(in_use);
        }
        waiters.entry(id.to_owned()).or_default().subscribe()
    }

    /// Takes in a live record that a scan, a notification or a look at its status has brought.
    pub(super) fn observe_record(&self, record: &Record) {
        let Some(live) = parse_state_key(&record.key) else { return };
        let known =
            self.cache().runs.get(&live).and_then(|cached| Some(cached.view.as_ref()?.version));
        if known != Some(record.version) {
            match decode::<RunRecord>(record) {
                Ok(state) => {
                    let view =
                        CachedState { version: record.version, live: state.into(), is_own: false };
                    self.observe(live, view, false);
                }
                Err(error) => self.set_aside(live, &error),
            }
        }
    }

    /// Leaves a damaged run alone until the next scan, and says so once.
    pub(super) fn set_aside(&self, live: u64, error: &Error) {
        let mut cache = self.cache();
        let cached = cache.run(live);
        let id = cached.view.take().map(|view| format!(" {:?}", view.live.id)).unwrap_or_default();
        if !std::mem::replace(&mut cached.was_reported, true) {
            tracing::warn!("the run{id} is damaged, and is left alone: {error}");
        }
        cache.reoffer(live, Duration::ZERO);
    }

    /// Has the runs tended that need it.
    pub(super) fn tick(self: &Arc<Self>, only: Option<u64>) {
        let due = {
            let mut cache = self.cache();
            let now = self.now();
            let wall = self.wall();
            if let Some(cached) = only.and_then(|live| cache.runs.get_mut(&live)) {
                cached.asked = now;
            }
            let mut due =
                only.map_or_else(|| cache.runs.keys().copied().collect(), |one| vec![one]);
            due.retain(|live| {
                cache.runs.get(live).is_some_and(|cached| cached.needs_tick(now, wall))
            });
            due
        };
        due.into_iter().for_each(|live| self.tell(live, RunRequest::Tick));
    }
}

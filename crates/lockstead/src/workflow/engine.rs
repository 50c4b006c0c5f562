//! One service's workflows in one process: the cache, and the tasks that keep it up to date.

use std::{
    collections::HashMap,
    sync::{Arc, Once, Weak},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use lockstead_core::{
    Error, Result,
    seam::{Notice, Record},
};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, OnceCell, broadcast, oneshot, watch};

use super::{
    cache::{CachedState, QueuedRequest, RunCache, RunReply},
    driver,
    records::{RUN_KEYS, RunPlan, RunRecord, TOPIC, parse_state_key},
    transition::RunRequest,
};
use crate::{
    context::{Context, Freshness, decode},
    lease::{FenceRecords, RUN_STATE_KEYS},
    storage::Storage,
};

/// A long backlog is scanned less often: one poll later for each so many runs, up to a limit.
const RUNS_A_POLL: usize = 250;
const MAX_POLLS_SKIPPED: usize = 30;

/// How often a process with workers removes expired runs.
const CLEAN_EVERY: Duration = Duration::from_secs(600);

const PAGE: usize = 128;

pub(crate) struct Engine {
    pub(super) context: Context,
    pub(super) fences: FenceRecords,
    cache: Mutex<RunCache>,
    /// Wakes claimants.
    pub(super) offered: Notify,
    /// The ids of runs that have changed, for observers of events.
    pub(super) changed: broadcast::Sender<String>,
    /// Who waits for the end of which run.
    waiters: Mutex<HashMap<String, watch::Sender<()>>>,
    rescan: Arc<Notify>,
    listener: Once,
    scanner: OnceCell<()>,
}

impl Engine {
    pub(crate) fn new(storage: &Storage) -> Arc<Self> {
        Arc::new(Self {
            context: storage.context.for_leases(),
            fences: storage.locks.fences.clone(),
            cache: Mutex::default(),
            offered: Notify::new(),
            changed: broadcast::Sender::new(1024),
            waiters: Mutex::default(),
            rescan: Arc::default(),
            listener: Once::new(),
            scanner: OnceCell::new(),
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
    fn offer(&self, live: u64) {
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

    fn announce(&self, id: &str, has_ended: bool) {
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

    /// Starts the one watch that serves all of this process's workers and waiters.
    pub(super) fn listen(self: &Arc<Self>) {
        self.listener.call_once(|| {
            let notices = self.context.backend.watch(&self.context.namespace, TOPIC);
            self.context
                .spawn_until_closed("workflow notification", listen(Arc::downgrade(self), notices));
        });
    }

    /// From when this returns, the cache has every live run, and the process helps to recover them.
    pub(super) async fn cache_all_runs(self: &Arc<Self>) -> Result<()> {
        let start = async || {
            self.cache().caches_all_runs = true;
            self.scan().await?;
            self.listen();
            self.context.spawn_until_closed("workflow scan", keep_scanning(Arc::downgrade(self)));
            Ok::<_, Error>(())
        };
        self.scanner.get_or_try_init(start).await.map(drop)
    }

    async fn scan(self: &Arc<Self>) -> Result<()> {
        let scan = {
            let mut cache = self.cache();
            cache.scans += 1;
            cache.scans
        };
        let mut pages = self.context.records().pages(RUN_STATE_KEYS, PAGE, Freshness::Peek);
        while let Some(page) = pages.try_next().await? {
            for record in page {
                self.observe_record(&record);
                let Some(live) = parse_state_key(&record.key) else { continue };
                self.cache().run(live).is_dormant = false;
                // This also moves tasks whose delay is over to their place in the order.
                self.offer(live);
            }
        }
        let unseen = self.cache().unseen_since(scan);
        // A list may be stale, so the driver makes sure.
        unseen.into_iter().for_each(|live| self.tell(live, RunRequest::Tick));
        Ok(())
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
            let cache = self.cache();
            let now = self.now();
            let mut due =
                only.map_or_else(|| cache.runs.keys().copied().collect(), |one| vec![one]);
            due.retain(|live| cache.runs.get(live).is_some_and(|cached| cached.needs_tick(now)));
            due
        };
        due.into_iter().for_each(|live| self.tell(live, RunRequest::Tick));
    }

    fn on_definition(self: &Arc<Self>, id: &str, record: &Record) {
        let Ok(plan) = RunPlan::decode(record) else { return };
        let live = plan.definition.live;
        if plan.definition.outcome.is_some() {
            self.forget(live);
            return self.announce(id, true);
        }
        let mut cache = self.cache();
        if cache.caches_all_runs
            && cache.runs.get(&live).is_none_or(|cached| cached.view.is_none() || cached.is_dormant)
        {
            cache.keep_plan(live, plan);
            drop(cache);
            self.tell(live, RunRequest::Tick);
        }
    }
}

async fn listen(engine: Weak<Engine>, mut notices: BoxStream<'static, Notice>) {
    while let Some(notice) = notices.next().await {
        let Some(engine) = engine.upgrade() else { return };
        let Notice::Written(record) = notice else {
            engine.rescan.notify_one();
            engine.waiters.lock().clear();
            continue;
        };
        if let Some(id) = record.key.strip_prefix(RUN_KEYS[0]) {
            engine.on_definition(id, &record);
        } else if engine.cache().caches_all_runs {
            engine.observe_record(&record);
        }
    }
}

/// Makes up for lost notifications, and finds the claims that have stopped being renewed.
async fn keep_scanning(engine: Weak<Engine>) {
    let Some((timer, rescan)) =
        engine.upgrade().map(|e| (e.context.timer.clone(), Arc::clone(&e.rescan)))
    else {
        return;
    };
    let mut skips = 0_usize;
    let mut next_clean = Duration::ZERO;
    loop {
        tokio::select! {
            () = timer.next_poll() => {}
            () = rescan.notified() => skips = 0,
        }
        let Some(engine) = engine.upgrade() else { return };
        let began = engine.now();
        match skips.checked_sub(1) {
            Some(left) => skips = left,
            None => match engine.scan().await {
                Ok(()) => skips = MAX_POLLS_SKIPPED.min(engine.cache().runs.len() / RUNS_A_POLL),
                Err(error) => tracing::debug!(%error, "a scan of runs failed"),
            },
        }
        engine.tick(None);
        if began >= next_clean {
            next_clean = began + CLEAN_EVERY;
            engine.context.clone().spawn_until_closed("workflow clean-up", async move {
                if let Err(error) = engine.clean().await {
                    tracing::debug!(%error, "runs were not cleaned up");
                }
            });
        }
    }
}

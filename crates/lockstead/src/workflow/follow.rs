//! Keeping the cache up to date with the runs that a process has an [interest](super::interest) in.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use lockstead_core::{
    Result,
    seam::{Notice, Record},
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    TaskType,
    engine::Engine,
    interest::{tag, topic},
    records::{RUN_KEYS, RunPlan, TOPIC, parse_state_key},
    schedule,
    transition::RunRequest,
};
use crate::lease::RUN_STATE_KEYS;

/// A long backlog is scanned less often: one poll later for each so many runs, up to a limit.
const RUNS_A_POLL: usize = 250;
const MAX_POLLS_SKIPPED: usize = 30;

/// How often a process with workers removes expired runs.
const CLEAN_EVERY: Duration = Duration::from_secs(600);

const PAGE: usize = 128;

/// Each watch may take a connection. A process with more types than this watches all runs instead.
const MAX_WATCHES: usize = 16;

/// A process with more types than this, such as a busy server, follows all runs.
const MAX_TYPES: usize = 256;

#[derive(Default)]
pub(super) struct Following {
    rescan: Arc<Notify>,
    /// The types whose runs are in the cache. `None` stands for all runs.
    scanned: Mutex<HashSet<Option<TaskType>>>,
    /// Taken while another is added.
    turn: tokio::sync::Mutex<()>,
    /// Ends the watches of single types, once there is one of all runs.
    watches_all: CancellationToken,
    watch_turn: Mutex<()>,
}

impl Engine {
    /// Starts the watch of all runs, which serves all of this process's waiters and workers.
    pub(super) fn listen(self: &Arc<Self>) {
        let _turn = self.following.watch_turn.lock();
        if !self.following.watches_all.is_cancelled() {
            self.following.watches_all.cancel();
            self.watch(TOPIC, CancellationToken::new());
        }
    }

    fn watch(self: &Arc<Self>, topic: &str, end: CancellationToken) {
        let notices = self.context.backend.watch(&self.context.namespace, topic);
        let notices = notices.take_until(end.cancelled_owned()).boxed();
        self.context
            .spawn_until_closed("workflow notification", listen(Arc::downgrade(self), notices));
    }

    /// From when this returns, the cache has the live runs with tasks of a type, or all live runs. The
    /// process then helps to recover runs and, as a worker, to start scheduled ones.
    pub(super) async fn follow(self: &Arc<Self>, kind: Option<&TaskType>) -> Result<()> {
        let Following { scanned, turn, watches_all, .. } = &self.following;
        let kind = kind.cloned();
        let is_known = || {
            let scanned = scanned.lock();
            scanned.contains(&kind) || scanned.len() > MAX_TYPES
        };
        if is_known() {
            return Ok(());
        }
        let _turn = turn.lock().await;
        if is_known() {
            return Ok(());
        }
        let known = scanned.lock().len();
        let own_tag = kind.as_ref().map(|TaskType(kind, version)| tag(kind, version));
        match kind.clone().zip(own_tag.clone()).filter(|_| known < MAX_TYPES) {
            Some((kind, tag)) => _ = self.cache().interest.types.insert(kind, tag),
            None => self.cache().interest.covers_all = true,
        }
        self.scan().await?;
        match own_tag.filter(|_| known < MAX_WATCHES && !watches_all.is_cancelled()) {
            Some(tag) => self.watch(&topic(&tag), watches_all.clone()),
            None => self.listen(),
        }
        if known == 0 {
            self.context.spawn_until_closed("workflow scan", keep_scanning(Arc::downgrade(self)));
        }
        let mut scanned = scanned.lock();
        if kind.is_some() && scanned.iter().all(Option::is_none) {
            self.context
                .spawn_until_closed("schedules", schedule::keep_ticking(Arc::downgrade(self)));
        }
        scanned.insert(kind);
        Ok(())
    }

    async fn scan(self: &Arc<Self>) -> Result<()> {
        let wall = self.wall();
        let (scan, filter) = {
            let mut cache = self.cache();
            cache.scans += 1;
            (cache.scans, cache.interest.filter(wall))
        };
        let mut records = self.context.records().search(RUN_STATE_KEYS, &filter, PAGE);
        while let Some(record) = records.try_next().await? {
            self.observe_record(&record);
            let Some(live) = parse_state_key(&record.key) else { continue };
            self.cache().run(live).is_dormant = false;
            // This also moves tasks whose delay is over to their place in the order.
            self.offer(live);
        }
        let missed = self.cache().missed_by(scan, self.now(), wall);
        // A list may be stale, so the driver makes sure.
        missed.into_iter().for_each(|live| self.tell(live, RunRequest::Tick));
        Ok(())
    }

    fn on_definition(self: &Arc<Self>, id: &str, record: &Record) {
        let Ok(plan) = RunPlan::decode(record) else { return };
        let live = plan.definition.live;
        if plan.definition.outcome.is_some() {
            self.forget(live);
            return self.announce(id, true);
        }
        let mut cache = self.cache();
        if cache.interest.may_cover(&plan)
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
            engine.following.rescan.notify_one();
            engine.waiters.lock().clear();
            continue;
        };
        if let Some(id) = record.key.strip_prefix(RUN_KEYS[0]) {
            engine.on_definition(id, &record);
        } else if engine.cache().interest.is_following() {
            engine.observe_record(&record);
        }
    }
}

/// Makes up for lost notifications, and finds the claims that have stopped being renewed.
async fn keep_scanning(engine: Weak<Engine>) {
    let Some((timer, rescan)) =
        engine.upgrade().map(|e| (e.context.timer.clone(), Arc::clone(&e.following.rescan)))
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
                if let Err(error) = engine.clean(super::clean::Cleaning::Routine).await {
                    tracing::debug!(%error, "runs were not cleaned up");
                }
            });
        }
    }
}

//! One service's workflows in one process: the board, and the tasks that keep it up to date.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, OnceLock, Weak},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use lockstead_core::{
    Error, Result,
    seam::{Notice, Record},
};
use tokio::{
    sync::{Notify, OnceCell, broadcast, oneshot, watch},
    task::AbortHandle,
};

use super::{
    board::{Board, Pending, Reply, View},
    driver,
    records::{LIVE_KEYS, Live, Plan, RUN_KEYS, TOPIC, parse_live_key},
    transition::Request,
};
use crate::{lock::LockTable, locked, stored};

/// A long backlog is scanned less often: one poll later for each so many runs, up to a limit.
const RUNS_A_POLL: usize = 250;
const MAX_POLLS_SKIPPED: usize = 30;

/// How often a process with workers removes expired runs.
const CLEAN_EVERY: Duration = Duration::from_secs(600);

const PAGE: usize = 128;

pub(crate) struct Engine {
    pub(super) table: Arc<LockTable>,
    board: Mutex<Board>,
    /// Wakes claimants.
    pub(super) offered: Notify,
    /// The ids of runs that have changed, for observers of events.
    pub(super) changed: broadcast::Sender<String>,
    /// Who waits for the end of which run.
    waiters: Mutex<HashMap<String, watch::Sender<()>>>,
    rescan: Arc<Notify>,
    listener: OnceLock<AbortHandle>,
    scanner: OnceCell<AbortHandle>,
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Engine {
    pub(crate) fn new(table: Arc<LockTable>) -> Arc<Self> {
        let (board, offered, waiters, rescan, listener, scanner) = Default::default();
        let changed = broadcast::Sender::new(1024);
        Arc::new(Self { table, board, offered, changed, waiters, rescan, listener, scanner })
    }

    pub(crate) fn stop(&self) {
        self.listener.get().into_iter().chain(self.scanner.get()).for_each(AbortHandle::abort);
        self.offered.notify_waiters();
    }

    pub(super) fn board(&self) -> MutexGuard<'_, Board> {
        locked(&self.board)
    }

    pub(super) fn now(&self) -> Duration {
        self.table.clock().now()
    }

    pub(super) fn wall(&self) -> Duration {
        self.table.clock().wall()
    }

    /// Reads a record as of every acknowledged write. If `is_certain`, no failover can take it back.
    pub(super) async fn read(&self, key: &str, is_certain: bool) -> Result<Option<Record>> {
        let LockTable { backend, namespace, .. } = &*self.table;
        match is_certain {
            true => backend.read(|b| b.get_record(namespace, key)).await,
            false => stored::fetch(backend, namespace, key).await,
        }
    }

    /// Reads a record that may be stale, as the basis of a conditional write.
    pub(super) async fn peek(&self, key: &str) -> Result<Option<Record>> {
        let LockTable { backend, namespace, .. } = &*self.table;
        backend.read(|b| b.peek_record(namespace, key)).await
    }

    pub(super) async fn delete(&self, key: &str) -> Result<()> {
        let LockTable { backend, namespace, .. } = &*self.table;
        backend.write(|b| b.delete_record(namespace, key, None)).await.map(drop)
    }

    pub(super) fn records<'a>(
        &'a self,
        range: [&'a str; 2],
        page: usize,
    ) -> BoxStream<'a, Result<Record>> {
        let pages = stored::pages(&self.table.backend, &self.table.namespace, range, page);
        pages.map_ok(|page| futures_util::stream::iter(page).map(Ok)).try_flatten().boxed()
    }

    /// Queues requests for one write to a run, and returns where their replies will come.
    pub(super) fn ask<const N: usize>(
        self: &Arc<Self>,
        live: u64,
        requests: [Request; N],
    ) -> [impl Future<Output = Result<Reply>> + use<N>; N] {
        let mut board = self.board();
        let replies = requests.map(|request| {
            let (reply, answer) = oneshot::channel();
            board.cell(live).queue.push(Pending { request, reply: Some(reply) });
            async { answer.await.unwrap_or_else(|_| Err(Error::shut_down())) }
        });
        self.drive(&mut board, live);
        replies
    }

    /// Queues a request whose reply nobody waits for.
    pub(super) fn tell(self: &Arc<Self>, live: u64, request: Request) {
        let mut board = self.board();
        let queue = &mut board.cell(live).queue;
        // Whatever is queued tends the run as well.
        if queue.is_empty() || !matches!(request, Request::Tend) {
            queue.push(Pending { request, reply: None });
        }
        self.drive(&mut board, live);
    }

    fn drive(self: &Arc<Self>, board: &mut Board, live: u64) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !std::mem::replace(&mut board.cell(live).is_driven, true)
        {
            let dependent = self.table.backend.lifecycle().dependent();
            runtime.spawn(driver::drive(Arc::clone(self), live, dependent));
        }
    }

    /// Takes in a sight of a live record; see [`Board::observe`].
    pub(super) fn observe(&self, live: u64, view: View, is_current: bool) {
        let state = Arc::clone(&view.live);
        if self.board().observe(live, view, is_current, self.now()) {
            self.offer(live);
            self.announce(&state.id, false);
        }
    }

    /// Takes in a run that this process has just started.
    pub(super) fn welcome(&self, plan: Plan, view: View) {
        let live = plan.definition.live;
        self.board().keep_plan(live, plan);
        self.observe(live, view, false);
        // Even if its notification came first and a driver is looking: the submitter may claim next.
        self.reoffer(&mut self.board(), live);
    }

    /// Lists a run's ready tasks, and wakes claimants if it has any.
    pub(super) fn reoffer(&self, board: &mut Board, live: u64) {
        if board.reoffer(live, self.wall()) {
            self.offered.notify_waiters();
        }
    }

    /// The same, unless its driver is about to: that would offer what it is claiming.
    fn offer(&self, live: u64) {
        let mut board = self.board();
        if !board.cell(live).is_driven {
            self.reoffer(&mut board, live);
        }
    }

    /// Notes that a live record has gone.
    pub(super) fn forget(&self, live: u64) {
        let id = self.board().clear(live);
        id.inspect(|id| self.announce(id, true));
    }

    fn announce(&self, id: &str, has_ended: bool) {
        if self.changed.receiver_count() > 0 {
            let _ = self.changed.send(id.to_owned());
        }
        if has_ended {
            locked(&self.waiters).remove(id);
        }
    }

    /// Closes when a run may have ended.
    pub(super) fn ending_of(&self, id: &str) -> watch::Receiver<()> {
        let mut waiters = locked(&self.waiters);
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
        if !self.table.is_closed() {
            let listen = || tokio::spawn(listen(Arc::downgrade(self), self.table.watch(TOPIC)));
            self.listener.get_or_init(|| listen().abort_handle());
        }
    }

    /// From when this returns, the board has every live run, and the process helps to recover them.
    pub(super) async fn mirror(self: &Arc<Self>) -> Result<()> {
        let start = async || {
            self.board().is_mirror = true;
            self.scan().await?;
            self.listen();
            Ok::<_, Error>(tokio::spawn(keep_scanning(Arc::downgrade(self))).abort_handle())
        };
        self.scanner.get_or_try_init(start).await.map(drop)
    }

    async fn scan(self: &Arc<Self>) -> Result<()> {
        let scan = {
            let mut board = self.board();
            board.scans += 1;
            board.scans
        };
        let LockTable { backend, namespace, .. } = &*self.table;
        let mut pages = stored::peeked_pages(backend, namespace, LIVE_KEYS, PAGE);
        while let Some(page) = pages.try_next().await? {
            for record in page {
                self.take_in(&record);
                let Some(live) = parse_live_key(&record.key) else { continue };
                self.board().cell(live).is_dormant = false;
                // This also moves tasks whose delay is over to their place in the order.
                self.offer(live);
            }
        }
        let unseen = self.board().unseen_since(scan);
        // A list may be stale, so the driver makes sure.
        unseen.into_iter().for_each(|live| self.tell(live, Request::Tend));
        Ok(())
    }

    /// Takes in a live record that a scan, a notification or a look at its status has brought.
    pub(super) fn take_in(&self, record: &Record) {
        let Some(live) = parse_live_key(&record.key) else { return };
        let known =
            self.board().cells.get(&live).and_then(|cell| Some(cell.view.as_ref()?.version));
        if known != Some(record.version) {
            match stored::decode::<Live>(record) {
                Ok(state) => {
                    let view = View { version: record.version, live: state.into(), is_own: false };
                    self.observe(live, view, false);
                }
                Err(error) => self.set_aside(live, &error),
            }
        }
    }

    /// Leaves a damaged run alone until the next scan, and says so once.
    pub(super) fn set_aside(&self, live: u64, error: &Error) {
        let mut board = self.board();
        let cell = board.cell(live);
        let id = cell.view.take().map(|view| format!(" {:?}", view.live.id)).unwrap_or_default();
        if !std::mem::replace(&mut cell.was_reported, true) {
            tracing::warn!("the run{id} is damaged, and is left alone: {error}");
        }
        board.reoffer(live, Duration::ZERO);
    }

    /// Has the runs tended that need it.
    pub(super) fn tend(self: &Arc<Self>, only: Option<u64>) {
        let due = {
            let (board, now) = (self.board(), self.now());
            let mut due =
                only.map_or_else(|| board.cells.keys().copied().collect(), |one| vec![one]);
            due.retain(|live| board.cells.get(live).is_some_and(|cell| cell.needs_tending(now)));
            due
        };
        due.into_iter().for_each(|live| self.tell(live, Request::Tend));
    }

    fn on_definition(self: &Arc<Self>, id: &str, record: &Record) {
        let Ok(plan) = Plan::decode(record) else { return };
        let live = plan.definition.live;
        if plan.definition.outcome.is_some() {
            self.forget(live);
            return self.announce(id, true);
        }
        let mut board = self.board();
        if board.is_mirror
            && board.cells.get(&live).is_none_or(|cell| cell.view.is_none() || cell.is_dormant)
        {
            board.keep_plan(live, plan);
            drop(board);
            self.tell(live, Request::Tend);
        }
    }
}

async fn listen(engine: Weak<Engine>, mut notices: BoxStream<'static, Notice>) {
    while let Some(notice) = notices.next().await {
        let Some(engine) = engine.upgrade() else { return };
        let Notice::Written(record) = notice else {
            engine.rescan.notify_one();
            locked(&engine.waiters).clear();
            continue;
        };
        if let Some(id) = record.key.strip_prefix(RUN_KEYS[0]) {
            engine.on_definition(id, &record);
        } else if engine.board().is_mirror {
            engine.take_in(&record);
        }
    }
}

/// Makes up for lost notifications, and finds the claims that have stopped being renewed.
async fn keep_scanning(engine: Weak<Engine>) {
    let Some((table, rescan)) =
        engine.upgrade().map(|e| (Arc::clone(&e.table), Arc::clone(&e.rescan)))
    else {
        return;
    };
    let (mut skips, mut next_clean) = (0_usize, Duration::ZERO);
    loop {
        tokio::select! {
            () = table.next_poll() => {}
            () = rescan.notified() => skips = 0,
        }
        let Some(engine) = engine.upgrade().filter(|_| !table.is_closed()) else { return };
        let began = engine.now();
        match skips.checked_sub(1) {
            Some(left) => skips = left,
            None => match engine.scan().await {
                Ok(()) => skips = MAX_POLLS_SKIPPED.min(engine.board().cells.len() / RUNS_A_POLL),
                Err(error) => tracing::debug!(%error, "a scan of runs failed"),
            },
        }
        engine.tend(None);
        if began >= next_clean {
            next_clean = began + CLEAN_EVERY;
            tokio::spawn(async move {
                let cleaned = engine.clean().await;
                drop(
                    cleaned
                        .inspect_err(|error| tracing::debug!(%error, "runs were not cleaned up")),
                );
            });
        }
    }
}

//! One client process: it uses everything at once, and takes no care but what Lockstead asks for.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use lockstead::{
    Backend, Batch, Clock, ErrorKind, Result, Service, Store, SystemClock, json,
    lock::Fence,
    schema::CollectionSpec,
    workflow::{ClaimOptions, Graph, Task},
};
use lockstead_testkit::faults::{Activity, Faulty};
use tokio::time::sleep;

use crate::{
    Sabotage,
    history::{Event, Grant, Log, now},
};

pub const SERVICE: &str = "bank";
pub const ACCOUNTS: i64 = 5;
pub const OPENING_BALANCE: i64 = 1000;

/// Short, so that a fault of a few seconds outlasts it.
pub const SHORT_LEASE: Duration = Duration::from_millis(1500);

/// The task that must never be started twice.
pub const ONCE: &str = "once";

pub struct Client {
    pub name: String,
    pub epoch: u64,
    pub log: Log,
    pub lease: Duration,
    pub service: Service,
    /// The same service through another instance, which only reads.
    pub reader: Service,
    /// What reads in its place under [`Sabotage::Reads`].
    pub bare_driver: Option<mongodb::Client>,
    pub serial: AtomicU64,
}

pub async fn connect(url: &str, sabotage: Option<Sabotage>) -> Result<Store> {
    let Some(sabotage) = sabotage else { return Store::open(url).await };
    let backend: Arc<dyn Backend> = match url.split(':').next() {
        Some("mongodb") => Arc::new(lockstead_mongodb::MongoBackend::connect(url).await?),
        Some("couchbase") => Arc::new(lockstead_couchbase::CouchbaseBackend::connect(url).await?),
        _ => Arc::new(lockstead_sqlite::SqliteBackend::open(url).await?),
    };
    let faulty = Faulty::new(backend, Activity::default());
    match sabotage {
        Sabotage::Fences => faulty.ignore_fences(),
        Sabotage::Writes => faulty.swallow_next_fenced_commit(),
        Sabotage::Reads => {}
    }
    Ok(Store::builder().on(faulty))
}

pub async fn pause(most_millis: u64) {
    sleep(Duration::from_millis(rand::random_range(0..=most_millis))).await;
}

/// Repeats some work for good. Faults make it fail, and it is the checker that judges them.
async fn repeat<F: Future<Output = Result<()>>>(rest_millis: u64, work: impl Fn() -> F) {
    loop {
        if let Err(error) = work().await {
            eprintln!("{:?}: {error}", error.kind());
            pause(200).await;
        }
        pause(rest_millis).await;
    }
}

impl Client {
    pub async fn run(&self) {
        let mut loops = vec![
            repeat(20, || self.transfer()).boxed_local(),
            repeat(0, || self.lead()).boxed_local(),
            repeat(200, || self.hold_detached()).boxed_local(),
            repeat(1000, || self.submit()).boxed_local(),
            repeat(0, || self.work()).boxed_local(),
            repeat(15_000, || self.apply()).boxed_local(),
            repeat(2000, || self.note_clock()).boxed_local(),
            repeat(0, || self.hold_for_good()).boxed_local(),
            repeat(50, || self.raise_tally()).boxed_local(),
        ];
        // Several, so that one that waits does not keep the others from the moments that matter.
        loops.extend((0..2).map(|_| repeat(200, || self.read_tallies()).boxed_local()));
        loops.extend((0..3).map(|_| repeat(20, || self.hold_unfenced()).boxed_local()));
        loops.extend([
            repeat(1500, || self.take_over_and_over()).boxed_local(),
            repeat(1000, || self.write_many_objects()).boxed_local(),
            repeat(300, || self.share()).boxed_local(),
            repeat(300, || self.transact()).boxed_local(),
        ]);
        join_all(loops).await;
    }

    pub async fn finish_runs(&self) {
        repeat(0, || self.work()).await;
    }

    pub fn fresh_id(&self) -> String {
        format!("{}-{}", self.name, self.serial.fetch_add(1, Ordering::Relaxed))
    }

    pub fn grant(&self, lock: &str, token: u64) -> Grant {
        Grant { lock: lock.into(), token, epoch: self.epoch, room: 1 }
    }

    /// The time is read first, so a pause in between claims too little and never too much.
    fn note(&self, grant: &Grant, remaining: impl Fn() -> Duration) {
        let at = now();
        let remaining = remaining();
        if !remaining.is_zero() {
            self.log.record(&Event::Holds {
                grant: grant.clone(),
                at,
                until: at + remaining.as_micros() as u64,
            });
        }
    }

    /// Notes the end when it is dropped, which is before the guard that was made before it.
    pub fn holding(&self, grant: &Grant, remaining: impl Fn() -> Duration) -> impl Drop {
        struct Holding<'a>(&'a Log, Grant);
        impl Drop for Holding<'_> {
            fn drop(&mut self) {
                self.0.record(&Event::LetsGo { grant: self.1.clone(), at: now() });
            }
        }
        self.note(grant, remaining);
        Holding(&self.log, grant.clone())
    }

    /// [Sends](Self::send) a commit under an exclusive grant, with what shows its place among the lock's.
    pub async fn commit(&self, mut batch: Batch, grant: &Grant, fence: &Fence) -> Result<bool> {
        // Blind writes show the order of commits in the store, however stale this read is.
        let marks = self.service.collection("marks")?;
        let latest = self.service.collection("latest")?;
        let mark = |token| format!("{} {token}", grant.lock);
        let earlier = self.read_rising("latest", &grant.lock, "token").await?["token"].as_u64();
        let erased = earlier.filter(|token| *token < grant.token).map(mark);
        batch = batch.upsert(&marks, mark(grant.token), json!({ "is_set": true }));
        batch = batch.upsert(&latest, &grant.lock, json!({ "token": grant.token }));
        if let Some(mark) = &erased {
            batch = batch.upsert(&marks, mark, json!({ "is_set": false }));
        }
        let is_committed = self.send(batch, grant, fence).await?;
        if is_committed {
            self.note_written(format!("latest/{}", grant.lock), grant.token);
            erased.into_iter().for_each(|mark| self.log.record(&Event::Erased { mark }));
        }
        Ok(is_committed)
    }

    /// Commits under a fence, without a look at whether the lock is still held. Says whether it was.
    pub async fn send(&self, batch: Batch, grant: &Grant, fence: &Fence) -> Result<bool> {
        let id = self.fresh_id();
        let batch = batch.insert(&self.service.collection("writes")?, &id, json!({})).fenced(fence);
        self.log.record(&Event::Sends { id: id.clone(), grant: grant.clone(), at: now() });
        match batch.commit().await {
            Ok(_) => {
                self.log.record(&Event::Acknowledged { id, at: now() });
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::LockLost => {
                self.log.record(&Event::Refused { id });
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    /// The writes are unconditional, so nothing but the lock and its fence keeps the sum.
    async fn transfer(&self) -> Result<()> {
        let accounts = self.service.collection("accounts")?;
        let guard =
            self.service.lock("accounts").lease(self.lease).label(&self.name).acquire().await?;
        let grant = self.grant("accounts", guard.token());
        let _holding = self.holding(&grant, || guard.remaining());
        // A fence as text asks the lock at its first use, and only later leaves it all to the store.
        let fence =
            if rand::random() { guard.fence().to_string().parse()? } else { guard.fence().clone() };
        self.commit(self.service.batch(), &grant, &fence).await?;
        let from = rand::random_range(0..ACCOUNTS);
        let amount = rand::random_range(1..100);
        let mut batch = self.service.batch();
        let to = (from + rand::random_range(1..ACCOUNTS)) % ACCOUNTS;
        for (account, change) in [(from, -amount), (to, amount)] {
            let key = account.to_string();
            let balance = self.read_rising("accounts", &key, "token").await?["balance"].as_i64();
            let balance = balance.unwrap_or_default() + change;
            batch =
                batch.upsert(&accounts, key, json!({ "balance": balance, "token": grant.token }));
        }
        pause(200).await;
        self.note(&grant, || guard.remaining());
        if self.commit(batch, &grant, &fence).await? {
            for account in [from, to] {
                self.note_written(format!("accounts/{account}"), grant.token);
            }
        }
        Ok(())
    }

    /// Holds a lock of its own, which only a fault can take away.
    async fn hold_for_good(&self) -> Result<()> {
        let name = format!("own-{}", self.name);
        let guard = self.service.lock(&name).lease(self.lease).acquire().await?;
        guard.lost().await;
        self.log.record(&Event::Lost { grant: self.grant(&name, guard.token()) });
        Ok(())
    }

    async fn lead(&self) -> Result<()> {
        let leadership = self.service.election("leader").lease(self.lease).campaign().await?;
        let grant = self.grant("leader", leadership.leader().term);
        let _holding = self.holding(&grant, || leadership.remaining());
        for fence in leadership.fence().into_iter().cycle().take(8) {
            pause(400).await;
            self.note(&grant, || leadership.remaining());
            self.commit(self.service.batch(), &grant, fence).await?;
        }
        Ok(())
    }

    /// Several tasks that relay the lock among themselves.
    async fn hold_unfenced(&self) -> Result<()> {
        let guard = self.service.lock("mixed").lease(self.lease).acquire().await?;
        let grant = self.grant("mixed", guard.token());
        let _holding = self.holding(&grant, || guard.remaining());
        pause(40).await;
        Ok(())
    }

    /// As a client of the HTTP API does, on the same lock.
    async fn hold_detached(&self) -> Result<()> {
        let lock = self.service.lock("mixed").lease(self.lease);
        let sent = SystemClock.now();
        let held = lock.acquire_detached(&self.fresh_id(), Duration::MAX).await?;
        let grant = self.grant("mixed", held.fence.token());
        let holding =
            self.holding(&grant, || (sent + held.valid_for).saturating_sub(SystemClock.now()));
        pause(40).await;
        let sent = SystemClock.now();
        let valid_for = lock.renew_detached(grant.token).await?;
        self.note(&grant, || (sent + valid_for).saturating_sub(SystemClock.now()));
        self.commit(self.service.batch(), &grant, &held.fence).await?;
        drop(holding);
        lock.release_detached(grant.token).await
    }

    async fn submit(&self) -> Result<()> {
        let task = |id| {
            Task::new(id, "t").with(|task| (task.retries, task.backoff) = (1000, Duration::ZERO))
        };
        let once = task(ONCE).after(["a"]).with(|task| task.idempotent = false);
        let graph = Graph::new([task("a"), task("b"), task("c").after(["a", "b"]), once]);
        let run = self.fresh_id();
        let started = self.service.workflows().submit_as(&run, &graph).await?;
        self.log.record(&Event::Submitted { run });
        // Otherwise a slow machine builds a backlog that outlasts the campaign.
        let _ = tokio::time::timeout(10 * SHORT_LEASE, started.wait()).await;
        Ok(())
    }

    async fn work(&self) -> Result<()> {
        let workflows = self.service.workflows();
        let claimant =
            ClaimOptions { kind: "t".into(), name: self.name.clone(), lease: self.lease };
        let Some(attempt) = workflows.claim(&claimant, Duration::MAX).await? else { return Ok(()) };
        let run = attempt.run.clone();
        let task = attempt.id.clone();
        let result = json!(self.fresh_id());
        self.log.record(&Event::Starts {
            run: run.clone(),
            task: task.clone(),
            saw: json!(attempt.results),
        });
        pause(50).await;
        workflows.complete(attempt.fence(), Ok(result.clone())).await?;
        self.log.record(&Event::Completed { run: run.clone(), task: task.clone(), result });

        let register = format!("run {run} {task}");
        self.note_written(register.clone(), 1);
        let began = now();
        let seen = self.reader.workflows().run(run).result(&task).await?;
        self.note_read("run state", register, seen.is_some().into(), began);
        Ok(())
    }

    async fn apply(&self) -> Result<()> {
        let collection = format!("made-{}", self.fresh_id().replace('.', "-"));
        self.service
            .declare(CollectionSpec::new(collection.parse()?).index("by_n", &["n"])?)
            .await?;
        self.service.apply(Duration::from_secs(30), |_| {}).await?;
        self.log.record(&Event::Applied { collection });
        Ok(())
    }

    async fn note_clock(&self) -> Result<()> {
        let [wall, monotonic] =
            [SystemClock.wall(), SystemClock.now()].map(|time| time.as_secs().cast_signed());
        self.log.record(&Event::Clock { offset: wall - monotonic });
        Ok(())
    }
}

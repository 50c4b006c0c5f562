//! The one place where tests make a store misbehave: a wrapper around any back end.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream::BoxStream};
use lockstead_core::{
    Body, CollectionName, Document, Environment, Error, FieldPath, Key, Namespace, Result,
    Revision, ServiceName,
    seam::{
        Admin, Backend, Capabilities, Commit, Documents, Explanation, GroupOutcome, Loaded,
        Location, Lookup, Notice, Observed, OnExisting, Password, Record, RecordWrite, Register,
        Scan, ScanResult, Skipped, Step, Tallies, UserState, ValueFilter, Version, WriteOutcome,
    },
};
use tokio::sync::watch;

/// The kinds of call at the seam.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    /// A read of the record with this key, or of a range that starts there.
    ReadRecord(String),
    /// A put or delete of the record with this key.
    WriteRecord(String),
    /// A get, scan or count of documents.
    ReadDocuments,
    /// A commit or bulk load.
    WriteDocuments,
    /// A look at what storage exists.
    Observe,
    /// A change to what storage exists.
    Apply,
}

impl Call {
    /// Whether it changes anything.
    pub fn is_write(&self) -> bool {
        matches!(self, Self::WriteRecord(_) | Self::WriteDocuments | Self::Apply)
    }

    /// Whether it writes the record of a lock.
    pub fn writes_lock(&self) -> bool {
        matches!(self, Self::WriteRecord(key) if key.starts_with("lock/"))
    }
}

/// What happens to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It fails without reaching the store.
    Refuse,
    /// It takes effect, and the caller is told that the outcome is unknown.
    LoseReply,
    /// It does not reach the store until [`Faulty::heal`].
    Hang,
    /// It takes effect, and the caller does not hear until [`Faulty::heal`].
    HangReply,
    /// The caller is told that the outcome is unknown, and it reaches the store at [`Faulty::heal`].
    LandLate,
    /// It takes this long on tokio's clock to get there, even if the caller has gone by then, and
    /// this long to return.
    Travel(Duration, Duration),
}

type Rule = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;

/// Counts the calls that are at work in a store, so that a test can wait until there are none.
#[derive(Clone, Default)]
pub struct Activity(watch::Sender<usize>);

impl Activity {
    /// Resolves once no call is at work and no task on this single-threaded runtime is about to make one.
    pub async fn settle(&self) {
        /// More than the longest chain of tasks that wake each other without a call.
        const QUIET_TURNS: usize = 32;
        let mut calls = self.0.subscribe();
        loop {
            calls.wait_for(|calls| *calls == 0).await.unwrap();
            for _ in 0..QUIET_TURNS {
                tokio::task::yield_now().await;
            }
            if !calls.has_changed().unwrap() {
                return;
            }
        }
    }

    pub(crate) async fn track<T>(self, call: impl Future<Output = T>) -> T {
        struct Running(Activity);
        impl Drop for Running {
            fn drop(&mut self) {
                self.0.0.send_modify(|calls| *calls -= 1);
            }
        }
        self.0.send_modify(|calls| *calls += 1);
        let _running = Running(self);
        call.await
    }
}

/// A back end that misbehaves as told.
pub struct Faulty {
    inner: Arc<dyn Backend>,
    activity: Activity,
    rule: Mutex<Option<Rule>>,
    healed: watch::Sender<()>,
    drops_notices: Arc<AtomicBool>,
    ignores_fences: AtomicBool,
    swallows_commit: AtomicBool,
    shared_requests: AtomicUsize,
    record_bytes: Arc<AtomicUsize>,
}

impl Faulty {
    /// A wrapper that passes everything through until it is given a rule.
    pub fn new(inner: Arc<dyn Backend>, activity: Activity) -> Arc<Self> {
        let (rule, healed, drops_notices, ignores_fences, swallows_commit) = Default::default();
        Arc::new(Self {
            inner,
            activity,
            rule,
            healed,
            drops_notices,
            ignores_fences,
            swallows_commit,
            shared_requests: AtomicUsize::new(0),
            record_bytes: Arc::default(),
        })
    }

    /// Asks `rule` about every call from now on.
    pub fn set(&self, rule: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        *self.rule.lock().unwrap() = Some(Box::new(rule));
    }

    /// Hits the next call that `is_target` picks, and no other.
    pub fn once(&self, is_target: fn(&Call) -> bool, fault: Fault) {
        let mut fault = Some(fault);
        self.set(move |call| fault.take_if(|_| is_target(call)));
    }

    /// Refuses every call and drops every notification.
    pub fn cut_off(&self) {
        self.set(|_| Some(Fault::Refuse));
        self.drop_notices(true);
    }

    /// Ends every fault, and lets held calls go on.
    pub fn heal(&self) {
        *self.rule.lock().unwrap() = None;
        self.drop_notices(false);
        self.healed.send_replace(());
    }

    /// Whether watches report nothing.
    pub fn drop_notices(&self, drops: bool) {
        self.drops_notices.store(drops, Ordering::Relaxed);
    }

    /// Removes the fence check from commits, to show that a checker notices.
    pub fn ignore_fences(&self) {
        self.ignores_fences.store(true, Ordering::Relaxed);
    }

    /// Acknowledges the next fenced commit without sending it, to show that a checker notices.
    pub fn swallow_next_fenced_commit(&self) {
        self.swallows_commit.store(true, Ordering::Relaxed);
    }

    fn sabotaged(&self, commit: Commit) -> Commit {
        if self.ignores_fences.load(Ordering::Relaxed) {
            Commit::unfenced(commit.changes)
        } else {
            commit
        }
    }

    /// How many requests have carried several calls.
    pub fn shared_requests(&self) -> usize {
        self.shared_requests.load(Ordering::Relaxed)
    }

    /// The size of the workflows' records that reads, lists and notifications have brought.
    pub fn record_bytes_read(&self) -> usize {
        self.record_bytes.load(Ordering::Relaxed)
    }

    fn counted<T>(&self, read: Result<T>) -> Result<T>
    where
        for<'a> &'a T: IntoIterator<Item = &'a Record>,
    {
        read.iter().flatten().for_each(|record| count_bytes(&self.record_bytes, record));
        read
    }

    /// Makes a request that carries `calls`. It meets the first fault that any of them does.
    async fn pass<T: Send + 'static, F>(
        &self,
        calls: Vec<Call>,
        work: impl FnOnce(Arc<dyn Backend>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let fault = self.rule.lock().unwrap().as_mut().and_then(|rule| calls.iter().find_map(rule));
        self.shared_requests.fetch_add(usize::from(calls.len() > 1), Ordering::Relaxed);
        let work = self.activity.clone().track(work(Arc::clone(&self.inner)));
        let mut healing = self.healed.subscribe();
        let healed = async move { drop(healing.changed().await) };
        let refused = || Error::unavailable("injected fault");
        let unanswered = || {
            if calls.iter().any(Call::is_write) {
                Error::outcome_unknown("injected fault")
            } else {
                refused()
            }
        };
        match fault {
            None => work.await,
            Some(Fault::Refuse) => Err(refused()),
            Some(Fault::LoseReply) => {
                let _ = work.await;
                Err(unanswered())
            }
            Some(Fault::Hang) => {
                healed.await;
                work.await
            }
            Some(Fault::HangReply) => {
                let result = work.await;
                healed.await;
                result
            }
            Some(Fault::LandLate) => {
                tokio::spawn(async {
                    healed.await;
                    work.await
                });
                Err(unanswered())
            }
            Some(Fault::Travel(there, back)) => {
                let arrival = tokio::spawn(async move {
                    tokio::time::sleep(there).await;
                    work.await
                });
                let result = arrival.await.unwrap();
                tokio::time::sleep(back).await;
                result
            }
        }
    }
}

fn count_bytes(total: &AtomicUsize, record: &Record) {
    if record.key.starts_with("workflow/") {
        total.fetch_add(record.value.len(), Ordering::Relaxed);
    }
}

/// Forwards a call with owned copies of the arguments before `;`, since it may outlive its caller.
macro_rules! pass {
    ($faulty:ident, $call:expr, $method:ident($($borrowed:ident),* $(; $($owned:ident),*)?)) => {{
        let calls = Vec::from_iter($call);
        $(let $borrowed = $borrowed.to_owned();)*
        $faulty.pass(calls, |inner| async move { inner.$method($(&$borrowed,)* $($($owned),*)?).await }).await
    }};
}

#[async_trait::async_trait]
impl Register for Faulty {
    async fn get_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        self.counted(pass!(self, [Call::ReadRecord(key.into())], get_record(namespace, key)))
    }

    async fn read_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        self.counted(pass!(self, [Call::ReadRecord(key.into())], read_record(namespace, key)))
    }

    async fn peek_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        self.counted(pass!(self, [Call::ReadRecord(key.into())], peek_record(namespace, key)))
    }

    async fn put_record(
        &self,
        namespace: &Namespace,
        write: RecordWrite,
    ) -> Result<WriteOutcome<Version>> {
        pass!(self, [Call::WriteRecord(write.key.clone())], put_record(namespace; write))
    }

    async fn delete_record(
        &self,
        namespace: &Namespace,
        key: &str,
        expect: Option<Version>,
    ) -> Result<WriteOutcome<()>> {
        pass!(self, [Call::WriteRecord(key.into())], delete_record(namespace, key; expect))
    }

    async fn list_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.counted(pass!(self, [Call::ReadRecord(after.into())], list_records(namespace, after, before; limit)))
    }

    async fn peek_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.counted(pass!(self, [Call::ReadRecord(after.into())], peek_records(namespace, after, before; limit)))
    }

    async fn peek_each(
        &self,
        namespace: &Namespace,
        keys: &[String],
    ) -> Result<Vec<Option<Record>>> {
        pass!(self, keys.iter().cloned().map(Call::ReadRecord), peek_each(namespace, keys))
    }

    async fn put_each(
        &self,
        namespace: &Namespace,
        writes: Vec<RecordWrite>,
    ) -> Vec<Result<WriteOutcome<Version>>> {
        let calls: Vec<_> =
            writes.iter().map(|write| Call::WriteRecord(write.key.clone())).collect();
        let namespace = namespace.clone();
        let count = calls.len();
        let put =
            self.pass(calls, |inner| async move { Ok(inner.put_each(&namespace, writes).await) });
        put.await.unwrap_or_else(|error| vec![Err(error); count])
    }

    async fn delete_together(&self, namespace: &Namespace, keys: &[String]) -> Result<bool> {
        pass!(self, keys.iter().cloned().map(Call::WriteRecord), delete_together(namespace, keys))
    }

    async fn discard_each(
        &self,
        namespace: &Namespace,
        records: &[(String, Version)],
    ) -> Vec<Result<WriteOutcome<()>>> {
        let calls = records.iter().map(|(key, _)| Call::WriteRecord(key.clone())).collect();
        let owned = (namespace.clone(), records.to_vec());
        let discard = self
            .pass(calls, |inner| async move { Ok(inner.discard_each(&owned.0, &owned.1).await) });
        discard.await.unwrap_or_else(|error| vec![Err(error); records.len()])
    }

    fn log_epoch(&self) -> Option<u64> {
        self.inner.log_epoch()
    }

    async fn search_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        filter: &ValueFilter,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.counted(pass!(self, [Call::ReadRecord(after.into())], search_records(namespace, after, before, filter; limit)))
    }

    fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice> {
        let drops = Arc::clone(&self.drops_notices);
        let bytes = Arc::clone(&self.record_bytes);
        self.inner
            .watch(namespace, topic)
            .filter(move |_| std::future::ready(!drops.load(Ordering::Relaxed)))
            .inspect(move |notice| {
                if let Notice::Written(record) = notice {
                    count_bytes(&bytes, record);
                }
            })
            .boxed()
    }
}

#[async_trait::async_trait]
impl Documents for Faulty {
    async fn get(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        key: &Key,
    ) -> Result<Option<Document>> {
        pass!(self, [Call::ReadDocuments], get(namespace, collection, key))
    }

    async fn get_each(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        keys: &[Key],
    ) -> Result<Vec<Lookup>> {
        pass!(self, vec![Call::ReadDocuments; keys.len()], get_each(namespace, collection, keys))
    }

    async fn commit(&self, namespace: &Namespace, commit: Commit) -> Result<Vec<Option<Revision>>> {
        if !commit.fences.is_empty() && self.swallows_commit.swap(false, Ordering::Relaxed) {
            return Ok(vec![Some(Revision(0)); commit.changes.len()]);
        }
        let commit = self.sabotaged(commit);
        pass!(self, [Call::WriteDocuments], commit(namespace; commit))
    }

    async fn commit_together(
        &self,
        namespace: &Namespace,
        commits: &[Arc<Commit>],
    ) -> Result<GroupOutcome> {
        let commits: Vec<_> =
            commits.iter().map(|commit| Arc::new(self.sabotaged(Commit::clone(commit)))).collect();
        pass!(self, vec![Call::WriteDocuments; commits.len()], commit_together(namespace, commits))
    }

    async fn load(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded> {
        pass!(self, [Call::WriteDocuments], load(namespace, collection; documents, on_existing))
    }

    async fn scan(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<ScanResult> {
        pass!(self, [Call::ReadDocuments], scan(namespace, collection; scan))
    }

    async fn count(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: &Scan,
    ) -> Result<Option<u64>> {
        pass!(self, [Call::ReadDocuments], count(namespace, collection, scan))
    }

    async fn skip(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: &Scan,
        rows: u64,
    ) -> Result<Option<Skipped>> {
        pass!(self, [Call::ReadDocuments], skip(namespace, collection, scan; rows))
    }

    async fn tally(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: &Scan,
        fields: &[FieldPath],
    ) -> Result<Option<Tallies>> {
        pass!(self, [Call::ReadDocuments], tally(namespace, collection, scan, fields))
    }

    async fn explain(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<Explanation> {
        pass!(self, [Call::ReadDocuments], explain(namespace, collection; scan))
    }
}

#[async_trait::async_trait]
impl Admin for Faulty {
    fn locate(&self, service: &ServiceName, location: &Location) {
        self.inner.locate(service, location);
    }

    async fn name_other_locations(&self) -> Result<Vec<(ServiceName, Location)>> {
        pass!(self, [Call::Observe], name_other_locations())
    }

    async fn services(&self, environment: &Environment) -> Result<Vec<ServiceName>> {
        pass!(self, [Call::Observe], services(environment))
    }

    async fn unnameable_databases(&self, environment: &Environment) -> Result<Vec<String>> {
        pass!(self, [Call::Observe], unnameable_databases(environment))
    }

    async fn observe(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed> {
        let namespace = namespace.clone();
        let only = only.map(<[_]>::to_vec);
        self.pass(vec![Call::Observe], |inner| async move {
            inner.observe(&namespace, only.as_deref()).await
        })
        .await
    }

    async fn apply(&self, namespace: &Namespace, step: &Step) -> Result<()> {
        pass!(self, [Call::Apply], apply(namespace, step))
    }

    async fn apply_together(&self, namespace: &Namespace, steps: &[Step]) -> Result<()> {
        pass!(self, [Call::Apply], apply_together(namespace, steps))
    }

    fn throttle(&self) -> Option<&lockstead_core::seam::Throttle> {
        self.inner.throttle()
    }

    async fn check(&self, steps: &[(Namespace, Step)]) -> Result<()> {
        pass!(self, [Call::Observe], check(steps))
    }

    async fn observe_user(&self, namespace: &Namespace) -> Result<UserState> {
        pass!(self, [Call::Observe], observe_user(namespace))
    }

    async fn grant_user(&self, namespace: &Namespace, password: &Password) -> Result<()> {
        pass!(self, [Call::Apply], grant_user(namespace, password))
    }
}

#[async_trait::async_trait]
impl Backend for Faulty {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    async fn driver_fence(
        &self,
        namespace: &Namespace,
        key: &str,
        session: bson::Uuid,
    ) -> Result<lockstead_core::seam::DriverFence> {
        self.inner.driver_fence(namespace, key, session).await
    }

    async fn close(&self) {
        self.inner.close().await;
    }
}

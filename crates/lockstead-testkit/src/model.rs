//! The simplest back end that keeps the seam's contract: maps in memory, with no threads and no
//! indexes. Simulations run on it, and its query results are the reference evaluator's.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures_util::{StreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Body, CollectionName, Document, Environment, Error, IndexSpec, Key, Namespace, Result,
    Revision, ServiceName,
    seam::{
        Admin, Backend, Change, Commit, Documents, Durability, Explanation, IndexState, Loaded,
        Notice, Observed, ObservedCollection, ObservedIndex, OnExisting, Record, RecordWrite,
        Register, Scan, ScanResult, Sorted, SortedRun, Step, Version, WriteOutcome,
    },
    value,
};
use serde_json::Value;
use tokio::sync::broadcast;

/// A write that took effect, for a checker to judge.
#[derive(Clone, Debug)]
pub enum Event {
    /// A record was written, or with `None` deleted.
    Record(String, Option<String>),
    /// A document was written.
    Document(Change),
}

type Place = (Namespace, String);

#[derive(Clone, Default)]
struct Collection {
    documents: BTreeMap<Key, Document>,
    indexes: Vec<IndexSpec>,
}

#[derive(Default)]
struct State {
    writes: u64,
    failovers: u64,
    document_writes: usize,
    records: BTreeMap<Place, Record>,
    collections: BTreeMap<(Namespace, CollectionName), Collection>,
    history: Vec<Event>,
    /// What each relaxed write since the last durable one replaced.
    undo: Vec<(Place, Option<Record>)>,
}

/// A store in memory.
pub struct Model {
    state: Arc<Mutex<State>>,
    notices: broadcast::Sender<(Place, Record)>,
    flush_delay: Duration,
}

impl Default for Model {
    fn default() -> Self {
        Self::flushing_after(Duration::ZERO)
    }
}

impl Model {
    /// A store that takes this long, on tokio's clock, to make a relaxed write durable and notify.
    pub fn flushing_after(flush_delay: Duration) -> Self {
        Self { state: Arc::default(), notices: broadcast::Sender::new(1024), flush_delay }
    }

    /// Takes back the relaxed writes that no durable one has followed, as a failover may.
    pub fn fail_over(&self) {
        let mut state = self.state();
        state.failovers += 1;
        while let Some((place, earlier)) = state.undo.pop() {
            state.history.pop();
            match earlier {
                Some(record) => state.records.insert(place, record),
                None => state.records.remove(&place),
            };
        }
    }

    /// Every write that stands, in order.
    pub fn history(&self) -> Vec<Event> {
        self.state().history.clone()
    }

    /// How many documents have been written.
    pub fn document_writes(&self) -> usize {
        self.state().document_writes
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The state, for a call after which nothing earlier may be taken back.
    fn durable_state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        state.undo.clear();
        state
    }
}

#[async_trait::async_trait]
impl Register for Model {
    async fn get_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        Ok(self.durable_state().records.get(&(namespace.clone(), key.into())).cloned())
    }

    async fn peek_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        Ok(self.state().records.get(&(namespace.clone(), key.into())).cloned())
    }

    async fn put_record(
        &self,
        namespace: &Namespace,
        write: RecordWrite,
    ) -> Result<WriteOutcome<Version>> {
        let mut state = self.state();
        let place = (namespace.clone(), write.key.clone());
        if !write.accepts(state.records.get(&place)) {
            return Ok(WriteOutcome::Conflict);
        }
        let RecordWrite { key, value, durability, notify, .. } = write;
        state.writes += 1;
        state.history.push(Event::Record(key.clone(), Some(value.clone())));
        let record = Record { key, version: Version(state.writes), value };
        let earlier = state.records.insert(place.clone(), record.clone());
        match durability {
            Durability::Durable | Durability::Ordered => state.undo.clear(),
            Durability::Relaxed => state.undo.push((place, earlier)),
        }
        let version = record.version;
        let topics: Vec<_> = notify.into_iter().map(|topic| (namespace.clone(), topic)).collect();
        let has_topics = !topics.is_empty();
        let notices = self.notices.clone();
        let tell =
            move || topics.into_iter().for_each(|to| drop(notices.send((to, record.clone()))));
        if durability != Durability::Relaxed {
            tell();
        } else if has_topics {
            let failovers = state.failovers;
            let state = Arc::clone(&self.state);
            let delay = self.flush_delay;
            tokio::spawn(async move {
                if !delay.is_zero() {
                    tokio::time::sleep(delay).await;
                }
                let mut state = state.lock().unwrap();
                if state.failovers == failovers {
                    state.undo.clear();
                    tell();
                }
            });
        }
        Ok(WriteOutcome::Applied(version))
    }

    async fn discard_each(
        &self,
        namespace: &Namespace,
        records: &[(String, Version)],
    ) -> Vec<Result<WriteOutcome<()>>> {
        let mut state = self.state();
        let discard = |(key, version): &(String, Version)| {
            let place = (namespace.clone(), key.clone());
            if state.records.get(&place).is_none_or(|record| record.version != *version) {
                return Ok(WriteOutcome::Conflict);
            }
            let earlier = state.records.remove(&place);
            state.undo.push((place, earlier));
            state.history.push(Event::Record(key.clone(), None));
            Ok(WriteOutcome::Applied(()))
        };
        records.iter().map(discard).collect()
    }

    fn log_epoch(&self) -> Option<u64> {
        Some(self.state().failovers)
    }

    async fn delete_record(
        &self,
        namespace: &Namespace,
        key: &str,
        expect: Option<Version>,
    ) -> Result<WriteOutcome<()>> {
        let mut state = self.durable_state();
        let place = (namespace.clone(), key.to_owned());
        if expect.is_some() && state.records.get(&place).map(|record| record.version) != expect {
            return Ok(WriteOutcome::Conflict);
        }
        state.records.remove(&place);
        state.history.push(Event::Record(place.1, None));
        Ok(WriteOutcome::Applied(()))
    }

    async fn list_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let state = self.state();
        let range = state
            .records
            .range((namespace.clone(), format!("{after}\0"))..(namespace.clone(), before.into()));
        Ok(range.take(limit).map(|(_, record)| record.clone()).collect())
    }

    fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice> {
        let state = (self.notices.subscribe(), (namespace.clone(), topic.to_owned()));
        let written = stream::unfold(state, async |(mut notices, wanted)| {
            loop {
                match notices.recv().await {
                    Ok((place, record)) if place == wanted => {
                        return Some((Notice::Written(record), (notices, wanted)));
                    }
                    Ok(_) => {}
                    Err(broadcast::error::RecvError::Lagged(_)) => {
                        return Some((Notice::Missed, (notices, wanted)));
                    }
                    Err(broadcast::error::RecvError::Closed) => return None,
                }
            }
        });
        stream::iter([Notice::Missed]).chain(written).boxed()
    }
}

impl Collection {
    fn check_unique(&self, name: &CollectionName, key: &Key, body: &Body) -> Result<()> {
        for IndexSpec { name: index, shape } in
            self.indexes.iter().filter(|index| index.shape.unique)
        {
            let values = |body: &Body| -> Option<Value> {
                shape.unique_values(body.json().unwrap())?;
                shape
                    .unique_fields()
                    .iter()
                    .flat_map(|field| field.values(body.json().unwrap()))
                    .map(Option::<&Value>::cloned)
                    .collect()
            };
            let Some(own) = values(body) else { continue };
            let mut others = self
                .documents
                .values()
                .filter(|other| other.key != *key)
                .filter_map(|other| values(&other.body));
            if others.any(|other| value::compare(&own, &other).is_eq()) {
                return Err(Error::duplicate(
                    name,
                    index.as_str(),
                    &shape.unique_values(body.json()?).unwrap(),
                ));
            }
        }
        Ok(())
    }

    fn apply(&mut self, change: &Change, revision: Revision) -> Result<Option<Revision>> {
        change.check(self.documents.get(&change.key).map(|document| document.revision))?;
        let Some(body) = change.body.clone() else {
            self.documents.remove(&change.key);
            return Ok(None);
        };
        self.check_unique(&change.collection, &change.key, &body)?;
        self.documents
            .insert(change.key.clone(), Document { key: change.key.clone(), revision, body });
        Ok(Some(revision))
    }
}

#[async_trait::async_trait]
impl Documents for Model {
    async fn get(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        key: &Key,
    ) -> Result<Option<Document>> {
        Ok(self
            .state()
            .collections
            .get(&(namespace.clone(), collection.clone()))
            .and_then(|c| c.documents.get(key).cloned()))
    }

    async fn commit(&self, namespace: &Namespace, commit: Commit) -> Result<Vec<Option<Revision>>> {
        let mut state = self.durable_state();
        if commit.log_epoch.is_some_and(|epoch| epoch != state.failovers)
            || !commit
                .fences
                .iter()
                .all(|fence| state.records.contains_key(&(namespace.clone(), fence.clone())))
        {
            return Err(Commit::fence_refused());
        }
        state.writes += 1;
        let revision = Revision(state.writes.into());
        let before = (commit.changes.len() > 1).then(|| state.collections.clone());
        let revisions = commit.changes.iter().map(|change| {
            let collection =
                state.collections.get_mut(&(namespace.clone(), change.collection.clone()));
            collection
                .expect("a collection is created before it is written")
                .apply(change, revision)
        });
        let revisions: Result<_> = revisions.collect();
        match (&revisions, before) {
            (Ok(_), _) => {
                state.document_writes += commit.changes.len();
                state.history.extend(commit.changes.into_iter().map(Event::Document));
            }
            (Err(_), Some(before)) => state.collections = before,
            (Err(_), None) => {}
        }
        revisions
    }

    async fn load(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        documents: Vec<(Key, Body)>,
        on_existing: OnExisting,
    ) -> Result<Loaded> {
        let total = documents.len();
        for (stored, change) in on_existing.changes(collection, documents).enumerate() {
            let changes = vec![change];
            if let Err(error) = self.commit(namespace, Commit::unfenced(changes)).await {
                return Ok(Loaded { stored, refusal: Some(error) });
            }
        }
        Ok(Loaded { stored: total, refusal: None })
    }

    async fn scan(
        &self,
        namespace: &Namespace,
        collection: &CollectionName,
        scan: Scan,
    ) -> Result<ScanResult> {
        let state = self.state();
        let found = state.collections.get(&(namespace.clone(), collection.clone()));
        let mut all: Vec<_> =
            found.iter().flat_map(|collection| collection.documents.values().cloned()).collect();
        if scan.descending_keys {
            all.reverse();
        }
        Ok(ScanResult {
            runs: vec![SortedRun {
                batches: stream::iter([Ok(all)]).boxed(),
                sorted: sorted(&scan),
            }],
            exact: false,
        })
    }

    async fn count(&self, _: &Namespace, _: &CollectionName, _: &Scan) -> Result<Option<u64>> {
        Ok(None)
    }

    async fn explain(&self, _: &Namespace, _: &CollectionName, scan: Scan) -> Result<Explanation> {
        Ok(Explanation {
            index: None,
            native: "every document".into(),
            exact: false,
            sorted: sorted(&scan),
        })
    }
}

fn sorted(scan: &Scan) -> Sorted {
    if scan.order.as_ref().is_some_and(Vec::is_empty) { Sorted::Fully } else { Sorted::Leading(0) }
}

#[async_trait::async_trait]
impl Admin for Model {
    async fn services(&self, environment: &Environment) -> Result<Vec<ServiceName>> {
        let state = self.state();
        let all = state
            .collections
            .keys()
            .map(|(namespace, _)| namespace)
            .chain(state.records.keys().map(|(namespace, _)| namespace));
        Ok(all
            .filter(|namespace| namespace.environment == *environment)
            .map(|namespace| namespace.service.clone())
            .collect())
    }

    async fn observe(
        &self,
        namespace: &Namespace,
        only: Option<&[CollectionName]>,
    ) -> Result<Observed> {
        let describe = |IndexSpec { name, shape }: &IndexSpec| {
            ObservedIndex::new(name.to_string(), Some(shape.clone()), IndexState::Ready)
        };
        let state = self.state();
        let wanted = state.collections.iter().filter(|((at, name), _)| {
            at == namespace && only.is_none_or(|only| only.contains(name))
        });
        let collections = wanted.map(|((_, name), collection)| {
            (
                name.clone(),
                ObservedCollection::keyed(collection.indexes.iter().map(describe).collect()),
            )
        });
        Ok(Observed { collections: collections.collect(), ..Observed::default() })
    }

    async fn apply(&self, namespace: &Namespace, step: &Step) -> Result<()> {
        let mut state = self.state();
        let place = |name: &CollectionName| (namespace.clone(), name.clone());
        match step {
            Step::CreateNamespace(_) | Step::BuildIndexes(..) => {}
            Step::CreateCollection(name) => drop(state.collections.entry(place(name)).or_default()),
            Step::CreateIndex(name, spec) => {
                let collection = state.collections.entry(place(name)).or_default();
                if collection.indexes.iter().all(|index| index.name != spec.name) {
                    collection.indexes.push(spec.clone());
                    let built = collection
                        .documents
                        .values()
                        .try_for_each(|d| collection.check_unique(name, &d.key, &d.body));
                    built.inspect_err(|_| drop(collection.indexes.pop()))?;
                }
            }
            Step::DropIndex(name, doomed) => {
                if let Some(collection) = state.collections.get_mut(&place(name)) {
                    collection.indexes.retain(|index| index.name.as_str() != doomed);
                }
            }
            Step::DropCollection(name) => drop(state.collections.remove(&place(name))),
            Step::DropNamespace => {
                state.collections.retain(|(at, _), _| at != namespace);
                state.records.retain(|(at, _), _| at != namespace);
            }
        }
        Ok(())
    }
}

#[async_trait::async_trait]
impl Backend for Model {
    async fn close(&self) {}
}

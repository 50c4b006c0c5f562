//! Copying a service to another store, and proving that the copy is whole.
//!
//! It keeps no notes: what the target already has is compared and left, so it resumes after any
//! interruption. The source is read twice, and must read the same both times.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Body, CollectionName, Document, Error, ErrorKind, Key, OnExistingData, Remedy, Result,
    seam::{Durability, Loaded, OnExisting, ReadOnlyKind, RecordWrite, WriteOutcome},
};
use serde::Serialize;
use serde_json::json;

use super::tally::{Tally, digest, digest_of};
use crate::{
    context::{Format, Freshness},
    documents::Collection,
    grants,
    service::Service,
    storage::{Declarers, Storage, StoredCollection, Wanted},
};

/// The ranges of records that are part of a service's data: its runs and schedules, and what is
/// declared. The ledger, between the last two, is each store's own.
const RECORDS: [[&str; 2]; 3] =
    [["workflow/", "workflow0"], ["schema/", "schema/ledger"], ["schema/ledger", "schema0"]];

const BATCH_DOCUMENTS: usize = 1000;
const BATCH_BYTES: usize = 4 << 20;

/// How far a copy has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CopyProgress<'a> {
    /// `checking`, `copying` or `verifying`.
    pub phase: &'static str,
    /// The collection that it is at.
    pub collection: &'a CollectionName,
    /// How many of its documents this phase has dealt with.
    pub documents: u64,
}

/// A verified copy of one service.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Copied {
    /// Each physical collection.
    pub collections: Vec<CopiedCollection>,
    /// What the copy lacks or does differently, such as a text index or a validator, a sentence each.
    pub left_out: Vec<String>,
    /// How many records of runs and public views there are.
    pub records: u64,
    /// Whether the source changed meanwhile, which only [seeding](Service::seed) allows.
    pub has_source_changed: bool,
}

/// A verified copy of one collection.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CopiedCollection {
    /// Its name.
    pub name: CollectionName,
    /// How many documents it has, on both sides.
    pub documents: u64,
    /// How many of them had to be written. The rest were there from an earlier attempt.
    pub written: u64,
    /// How many indexes it has.
    pub indexes: usize,
    /// The checksum of its keys and bodies, on both sides.
    pub checksum: String,
}

impl Service {
    /// Copies this service's collections, indexes, public views, runs and token floor to `target`,
    /// and verifies the counts and checksums. No grant is copied. It fails if this service changes
    /// meanwhile, so stop its writers first.
    ///
    /// The target may hold part of an earlier copy. Any other document in those collections is a
    /// [`Conflict`](ErrorKind::Conflict) before anything is written, unless
    /// `on_existing` lets it be replaced. The same goes for runs. Other collections and their views stay.
    ///
    /// A service that has nothing stored is [`NotFound`](ErrorKind::NotFound).
    pub async fn copy_to(
        &self,
        target: &Self,
        on_existing: OnExistingData,
        progress: impl FnMut(CopyProgress<'_>) + Send,
    ) -> Result<Copied> {
        self.copy(target, Goal::Move, on_existing, progress).await
    }

    /// Gives `target`, usually a branch's environment, this service's collections, indexes and public
    /// views. Runs and schedules stay behind, or the branch would do their work a second time.
    ///
    /// This service may be in use. The target then has each document as it was at some time during
    /// the call. Otherwise it is as [`copy_to`](Self::copy_to).
    pub async fn seed(
        &self,
        target: &Self,
        on_existing: OnExistingData,
        progress: impl FnMut(CopyProgress<'_>) + Send,
    ) -> Result<Copied> {
        self.copy(target, Goal::Seed, on_existing, progress).await
    }

    async fn copy(
        &self,
        target: &Self,
        goal: Goal,
        on_existing: OnExistingData,
        progress: impl FnMut(CopyProgress<'_>) + Send,
    ) -> Result<Copied> {
        let _dependents = [self.storage().dependent(), target.storage().dependent()];
        let copy = Copy {
            source: self.storage(),
            target: target.storage(),
            goal,
            on_existing,
            is_distinct: false,
            spared: HashSet::new(),
            progress,
        }
        .run()
        .await;
        copy.map_err(|error| error.context(format_args!("copying `{}`", self.name())))
    }
}

/// What a copy is for.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    /// To take the source's place.
    Move,
    /// To try things on, while the source goes on.
    Seed,
}

impl Goal {
    /// The keys and values of the records that it takes.
    fn records(self, storage: &Storage) -> BoxStream<'_, Result<(String, String)>> {
        let ranges = if self == Self::Seed { &RECORDS[1..] } else { &RECORDS[..] };
        let records = stream::iter(ranges).flat_map(|range| storage.records().between(*range, 32));
        records.map_ok(|record| (record.key, record.value)).boxed()
    }
}

struct Copy<'a, P> {
    source: &'a Arc<Storage>,
    target: &'a Arc<Storage>,
    goal: Goal,
    on_existing: OnExistingData,
    is_distinct: bool,
    /// The target's records about collections that the source does not have.
    spared: HashSet<String>,
    progress: P,
}

impl<P: FnMut(CopyProgress<'_>) + Send> Copy<'_, P> {
    async fn run(mut self) -> Result<Copied> {
        let inventory = self.source.inventory().await?;
        if !inventory.unnameable.is_empty() {
            return Err(Error::invalid(format!(
                "nothing of it was copied, since Lockstead cannot use the names of its collections {:?}; rename them",
                inventory.unnameable
            )));
        }
        let names: Vec<_> = inventory.collections.iter().map(|one| one.spec.name.clone()).collect();
        if names.is_empty() {
            self.check_source_is_meant().await?;
        }
        #[cfg(feature = "embedded")]
        self.restrict_target().await?;
        let mut copied = Copied::default();
        let wanted = to_create(inventory.collections, &mut copied.left_out);
        let mut resumed = Vec::new();
        for Wanted { spec, .. } in &wanted {
            resumed.push(self.clear_the_way(&spec.name).await?);
        }
        self.clear_records(&names).await?;
        self.target.reconciler.ready(&wanted, false).await?;
        self.check_distinct().await?;

        let mut tallies = Vec::new();
        for (Wanted { spec, .. }, is_resumed) in wanted.iter().zip(resumed) {
            let (tally, written) = self.transfer(&spec.name, is_resumed).await?;
            copied.collections.push(CopiedCollection {
                name: spec.name.clone(),
                documents: tally.count,
                written,
                indexes: spec.indexes.len(),
                checksum: format!("{:032x}", tally.contents),
            });
            tallies.push(tally);
        }
        let records = self.transfer_records().await?;
        copied.records = records.count;

        for (Wanted { spec, .. }, tally) in wanted.iter().zip(tallies) {
            let source = self.source;
            let target = self.target;
            let now = self.tally(source, &spec.name).await?;
            let copy = self.tally(target, &spec.name).await?;
            if self.goal == Goal::Seed && now != tally {
                copied.has_source_changed = true;
                continue;
            }
            verify(&format!("`{}`", spec.name), tally, now, copy)?;
        }
        let now = self.tally_records(self.source).await?;
        let copy = self.tally_records(self.target).await?;
        verify("its runs and views", records, now, copy)?;
        let observed =
            self.source.backend().manage(|b| b.observe(self.source.namespace(), None)).await?;
        copied.has_source_changed |= !observed.collections.keys().eq(&names);
        if copied.has_source_changed && self.goal == Goal::Move {
            return Err(changed("its collections"));
        }
        self.source.locks.carry_floor_to(&self.target.locks).await?;
        self.target.register_environment().await;
        Ok(copied)
    }

    /// A mistyped store or environment reads as a service without collections and runs. It may have
    /// had a lock taken in it by the same mistake, so that is no reason to remove anything.
    async fn check_source_is_meant(&mut self) -> Result<()> {
        let source = self.source;
        let namespace = self.source.namespace();
        if Goal::Move.records(source).try_next().await?.is_some() {
            return Ok(());
        }
        let is_used = source.locks.has_any_record().await?;
        if is_used && Goal::Move.records(self.target).try_next().await?.is_none() {
            return Ok(());
        }
        let fault =
            format!("the source has no collections or runs in {namespace}, so nothing was copied");
        Err(Error::new(
            ErrorKind::NotFound,
            format!("{fault}; check the store and the environment"),
        ))
    }

    #[cfg(feature = "embedded")]
    async fn restrict_target(&self) -> Result<()> {
        let Some(target) = self.target.backend().journal() else { return Ok(()) };
        let source = self.source.backend().journal();
        target.restrict_to(source.map(|source| source.path().to_owned())).await
    }

    /// Two URLs can name one store, and whoever believes in that copy deletes the only one.
    async fn check_distinct(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.is_distinct, true) {
            return Ok(());
        }
        let source = self.source;
        let target = self.target;
        let key = format!("copy/{:x}", rand::random::<u64>());
        let mark = json!({ "format": Format::<1> });
        let _ = target.records().create(&key, &mark).await?;
        let is_shared = source.records().exists(&key).await;
        target.records().delete(&key).await?;
        if is_shared? { Err(Error::invalid("the target is the source itself")) } else { Ok(()) }
    }

    /// A source that is in use differs even from itself, so nothing goes before that is ruled out.
    async fn permit_removal(&mut self, obstacle: &str) -> Result<()> {
        self.check_distinct().await?;
        if self.on_existing == OnExistingData::Replace { Ok(()) } else { Err(in_the_way(obstacle)) }
    }

    /// Makes sure that the target has no document that the source lacks. Says whether it has any.
    async fn clear_the_way(&mut self, name: &CollectionName) -> Result<bool> {
        let source = Collection::physical(self.source, name);
        let target = Collection::physical(self.target, name);
        let mut batches = batches(&target).await?;
        let mut documents = 0;
        while let Some(batch) = batches.try_next().await? {
            let originals = digests(&source, &batch).await?;
            for extra in batch.iter().filter(|own| originals.get(&own.key) != Some(&digest_of(own)))
            {
                self.permit_removal(&format!("document {} in `{name}`", extra.key)).await?;
                target.delete(&extra.key).await?;
            }
            documents += batch.len() as u64;
            (self.progress)(CopyProgress { phase: "checking", collection: name, documents });
        }
        Ok(documents > 0)
    }

    async fn clear_records(&mut self, collections: &[CollectionName]) -> Result<()> {
        let source = self.source;
        let target = self.target;
        let mut records = self.goal.records(target);
        while let Some((key, value)) = records.try_next().await? {
            let original = source.records().fetch(&key, Freshness::Latest).await?;
            let is_of_another = collection_of(&key)
                .is_some_and(|name| collections.iter().all(|copied| copied.as_str() != name));
            if original.is_none() && is_of_another {
                self.spared.insert(key);
            } else if original.and_then(|record| grants::dropped(&key, &record.value))
                != Some(value)
            {
                self.permit_removal(&format!("the record {key:?}")).await?;
                target.records().delete(&key).await?;
            }
        }
        Ok(())
    }

    async fn transfer(&mut self, name: &CollectionName, is_resumed: bool) -> Result<(Tally, u64)> {
        let target = Collection::physical(self.target, name);
        let mut batches = batches(&Collection::physical(self.source, name)).await?;
        let mut tally = Tally::default();
        let mut written = 0;
        while let Some(mut batch) = batches.try_next().await? {
            batch.iter().for_each(|document| tally.add(digest_of(document), document.revision.0));
            if is_resumed {
                let present = digests(&target, &batch).await?;
                batch.retain(|document| !present.contains_key(&document.key));
            }
            written += batch.len() as u64;
            load(&target, batch.into_iter().map(|one| (one.key, one.body)).collect()).await?;
            let documents = tally.count;
            (self.progress)(CopyProgress { phase: "copying", collection: name, documents });
        }
        Ok((tally, written))
    }

    async fn transfer_records(&self) -> Result<Tally> {
        let mut records = self.goal.records(self.source);
        let mut tally = Tally::default();
        let target = self.target;
        while let Some((key, value)) = records.try_next().await? {
            let Some(value) = grants::dropped(&key, &value) else { continue };
            tally.add(digest([key.as_bytes(), value.as_bytes()]), 0);
            let durability = Durability::Durable;
            let notify = Vec::new();
            let write =
                RecordWrite { key, expect: None, or_within: None, value, durability, notify };
            // One that is there already has been compared, and will be again.
            let (WriteOutcome::Applied(_) | WriteOutcome::Conflict) =
                target.records().write(write).await?;
        }
        Ok(tally)
    }

    async fn tally_records(&mut self, storage: &Arc<Storage>) -> Result<Tally> {
        let mut records = self.goal.records(storage);
        let mut tally = Tally::default();
        while let Some((key, value)) = records.try_next().await? {
            if let Some(value) =
                grants::dropped(&key, &value).filter(|_| !self.spared.contains(&key))
            {
                tally.add(digest([key.as_bytes(), value.as_bytes()]), 0);
            }
        }
        Ok(tally)
    }

    async fn tally(&mut self, storage: &Arc<Storage>, name: &CollectionName) -> Result<Tally> {
        let mut batches = batches(&Collection::physical(storage, name)).await?;
        let mut tally = Tally::default();
        while let Some(batch) = batches.try_next().await? {
            batch.iter().for_each(|document| tally.add(digest_of(document), document.revision.0));
            let documents = tally.count;
            (self.progress)(CopyProgress { phase: "verifying", collection: name, documents });
        }
        Ok(tally)
    }
}

/// The collections and indexes to create for those of the source.
fn to_create(collections: Vec<StoredCollection>, left_out: &mut Vec<String>) -> Vec<Wanted> {
    let mut wanted = Vec::new();
    for StoredCollection { mut spec, read_only, differences, undeclarable, .. } in collections {
        if read_only == Some(ReadOnlyKind::View) {
            left_out.push(format!("`{}` is a view, and is not copied", spec.name));
            continue;
        }
        left_out
            .extend(differences.iter().map(|one| format!("{one}; the copy does not keep that")));
        for index in undeclarable {
            let fate = "is of a kind that Lockstead cannot declare, and is not copied";
            left_out.push(format!("the index {index:?} of `{}` {fate}", spec.name));
        }
        // Only some stores narrow an ordinary index to one type.
        for index in spec.indexes.iter_mut().filter(|index| !index.shape.unique) {
            index.shape.unique_among.clear();
        }
        wanted.push(Wanted { spec, declarers: Declarers::NONE });
    }
    wanted
}

/// The collection that a record such as `schema/view/beers` is about.
fn collection_of(key: &str) -> Option<&str> {
    Some(key.strip_prefix("schema/")?.split_once('/')?.1)
}

fn verify(what: &str, copied: Tally, source: Tally, target: Tally) -> Result<()> {
    if source != copied {
        Err(changed(what))
    } else if target.matches(source) {
        Ok(())
    } else {
        Err(Error::new(
            ErrorKind::Conflict,
            format!(
                "the copy of {what} does not match: {} with checksum {:x} against the source's {} with {:x}; is something writing to the target?",
                target.count, target.contents, source.count, source.contents
            ),
        ))
    }
}

fn changed(what: &str) -> Error {
    let fault =
        format!("the source changed meanwhile, in {what}; stop its writers, and copy again");
    Error::new(ErrorKind::Conflict, fault).with_remedy(Remedy::Replace)
}

fn in_the_way(what: &str) -> Error {
    let fault = format!("the target has {what}, which the source does not have like that");
    Error::new(ErrorKind::Conflict, fault).with_remedy(Remedy::Replace)
}

/// Every document, in batches that are bounded in count and in size.
async fn batches(collection: &Collection) -> Result<BoxStream<'static, Result<Vec<Document>>>> {
    let documents = collection.select(collection.query())?.documents().await?.fuse();
    let batches = stream::try_unfold(documents, async |mut documents| {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while batch.len() < BATCH_DOCUMENTS
            && bytes < BATCH_BYTES
            && let Some(document) = documents.try_next().await?
        {
            bytes += document.body.as_str().len();
            batch.push(document);
        }
        Ok((!batch.is_empty()).then_some((batch, documents)))
    });
    Ok(batches.boxed())
}

/// The digests of those documents of a collection that have the keys of `others`.
async fn digests(collection: &Collection, others: &[Document]) -> Result<HashMap<Key, u128>> {
    collection.digests(others.iter().map(|document| &document.key), digest_of).await
}

async fn load(collection: &Collection, mut documents: Vec<(Key, Body)>) -> Result<()> {
    let storage = &collection.storage;
    let name = collection.name();
    while !documents.is_empty() {
        let some = documents.clone();
        let load =
            storage.backend().write(|b| b.load(storage.namespace(), name, some, OnExisting::Stop));
        let Loaded { stored, refusal } = load.await?;
        refusal.map_or(Ok(()), Err)?;
        documents.drain(..stored);
    }
    Ok(())
}

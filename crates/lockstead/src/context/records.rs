//! Reading and writing Lockstead's own records, as typed values.

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Error, ErrorKind, Namespace, Result,
    seam::{Durability, Record, RecordWrite, ValueFilter, Version, WriteOutcome},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use super::{Connection, decode, encode};

/// How much a read must know. Each costs more than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Freshness {
    /// It may be stale, and suits only a poll or the basis of a conditional write.
    Peek,
    /// It misses no acknowledged write.
    Latest,
    /// It misses no acknowledged write, and no failover can take it back.
    Linearizable,
}

/// What an [update](Records::update) does to its record.
pub(crate) enum Edit<T> {
    Keep,
    Put(T),
    PutAndNotify(T, Vec<String>),
}

/// A durable write of a value over the version that was read, which notifies nobody.
pub(crate) fn durable_write(
    key: &str,
    expect: Option<Version>,
    value: &impl Serialize,
) -> RecordWrite {
    RecordWrite {
        key: key.to_owned(),
        expect,
        or_within: None,
        value: encode(value),
        durability: Durability::Durable,
        notify: Vec::new(),
    }
}

/// The records of one namespace.
#[derive(Clone, Copy)]
pub(crate) struct Records<'a> {
    backend: &'a Connection,
    namespace: &'a Namespace,
}

impl Connection {
    pub(crate) fn records<'a>(&'a self, namespace: &'a Namespace) -> Records<'a> {
        Records { backend: self, namespace }
    }
}

impl<'a> Records<'a> {
    /// A record as it is stored.
    pub(crate) async fn fetch(self, key: &str, freshness: Freshness) -> Result<Option<Record>> {
        let read = self.backend.read(|b| match freshness {
            Freshness::Peek => b.peek_record(self.namespace, key),
            Freshness::Latest => b.read_record(self.namespace, key),
            Freshness::Linearizable => b.get_record(self.namespace, key),
        });
        read.await
    }

    pub(crate) async fn exists(self, key: &str) -> Result<bool> {
        Ok(self.fetch(key, Freshness::Latest).await?.is_some())
    }

    /// A record's value.
    pub(crate) async fn get<T: DeserializeOwned>(
        self,
        key: &str,
        freshness: Freshness,
    ) -> Result<Option<T>> {
        self.fetch(key, freshness).await?.as_ref().map(decode).transpose()
    }

    /// A record's latest version and value, or the default value if there is none.
    pub(crate) async fn versioned<T: DeserializeOwned + Default>(
        self,
        key: &str,
    ) -> Result<(Option<Version>, T)> {
        match self.fetch(key, Freshness::Latest).await? {
            Some(record) => Ok((Some(record.version), decode(&record)?)),
            None => Ok((None, T::default())),
        }
    }

    pub(crate) async fn write(self, write: RecordWrite) -> Result<WriteOutcome<Version>> {
        self.backend.write(|b| b.put_record(self.namespace, write)).await
    }

    /// Durably creates a record, unless there is one.
    pub(crate) async fn create(
        self,
        key: &str,
        value: &(impl Serialize + Sync),
    ) -> Result<WriteOutcome<Version>> {
        self.write(durable_write(key, None, value)).await
    }

    /// Reads a record, changes it and durably writes it, and starts again if another writer came between.
    pub(crate) async fn update<T: Serialize + DeserializeOwned>(
        self,
        key: &str,
        freshness: Freshness,
        mut change: impl FnMut(Option<T>) -> Result<Edit<T>>,
    ) -> Result<()> {
        let began = Instant::now();
        loop {
            let record = self.fetch(key, freshness).await?;
            let version = record.as_ref().map(|record| record.version);
            let write = match change(record.as_ref().map(decode).transpose()?)? {
                Edit::Keep => return Ok(()),
                Edit::Put(value) => durable_write(key, version, &value),
                Edit::PutAndNotify(value, notify) => {
                    RecordWrite { notify, ..durable_write(key, version, &value) }
                }
            };
            if self.write(write).await? != WriteOutcome::Conflict {
                return Ok(());
            }
            if began.elapsed() >= self.backend.limit() {
                let fault = format!("others keep changing the record {key:?}; try again");
                return Err(Error::new(ErrorKind::Conflict, fault));
            }
        }
    }

    /// Durably deletes a record, if there is one.
    pub(crate) async fn delete(self, key: &str) -> Result<()> {
        self.backend.write(|b| b.delete_record(self.namespace, key, None)).await.map(drop)
    }

    /// Durably deletes a record, unless it has changed. Says whether it did.
    pub(crate) async fn delete_at(self, key: &str, version: Version) -> Result<bool> {
        let delete = self.backend.write(|b| b.delete_record(self.namespace, key, Some(version)));
        Ok(delete.await? != WriteOutcome::Conflict)
    }

    /// The records whose keys lie between two bounds, read `page` at a time.
    pub(crate) fn between(self, range: [&'a str; 2], page: usize) -> BoxStream<'a, Result<Record>> {
        let pages = self.pages(range, page, Freshness::Latest);
        pages.map_ok(|page| stream::iter(page).map(Ok)).try_flatten().boxed()
    }

    /// The same records, in pages. No list is more than [`Freshness::Latest`].
    pub(crate) fn pages(
        self,
        [after, before]: [&'a str; 2],
        size: usize,
        freshness: Freshness,
    ) -> BoxStream<'a, Result<Vec<Record>>> {
        self.filtered_pages([after, before], size, freshness, None)
    }

    /// Peeks at those of the records that a filter takes.
    pub(crate) fn search(
        self,
        range: [&'a str; 2],
        filter: &'a ValueFilter,
        page: usize,
    ) -> BoxStream<'a, Result<Record>> {
        let pages = self.filtered_pages(range, page, Freshness::Peek, Some(filter));
        pages.map_ok(|page| stream::iter(page).map(Ok)).try_flatten().boxed()
    }

    fn filtered_pages(
        self,
        [after, before]: [&'a str; 2],
        size: usize,
        freshness: Freshness,
        filter: Option<&'a ValueFilter>,
    ) -> BoxStream<'a, Result<Vec<Record>>> {
        let pages = stream::try_unfold(Some(after.to_owned()), move |after| async move {
            let Some(after) = after else { return Ok(None) };
            let list = self.backend.read(|b| match (filter, freshness) {
                (Some(filter), _) => b.search_records(self.namespace, &after, before, filter, size),
                (None, Freshness::Peek) => b.peek_records(self.namespace, &after, before, size),
                _ => b.list_records(self.namespace, &after, before, size),
            });
            let page = list.await?;
            let next = page.last().filter(|_| page.len() == size).map(|last| last.key.clone());
            Ok(Some((page, next)))
        });
        pages.boxed()
    }
}

//! Lockstead's own coordination records.

use std::ops::Range;

use futures_util::{
    future::{join_all, try_join_all},
    stream::BoxStream,
};

use crate::{Namespace, Result};

/// Identifies one write of one record. It never recurs, even if the record is deleted and created
/// again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version(pub u64);

/// A small named value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Its name within the namespace.
    pub key: String,
    /// The write that produced it.
    pub version: Version,
    /// Text that only the feature above the seam understands.
    pub value: String,
}

/// When a write may return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Once it survives a crash or a failover.
    Durable,
    /// Once a later write can rely on it: if that one survives, so does this. A file's log keeps
    /// that order for free. A cluster makes it durable, as the next may go to another primary.
    Ordered,
    /// Once others can see it. A crash or a failover may undo it, unless a durable write to the
    /// same record has built on it.
    Relaxed,
}

/// A conditional put.
#[derive(Clone, Debug)]
pub struct RecordWrite {
    /// The record's name.
    pub key: String,
    /// The version to replace, or `None` if the record must not exist.
    pub expect: Option<Version>,
    /// Where no version is expected, a record counts as absent if its value lies in this range of
    /// bytes. That lets a caller replace a record that it has not read.
    pub or_within: Option<Range<String>>,
    /// The new value.
    pub value: String,
    /// When the write may return.
    pub durability: Durability,
    /// The [topics](Register::watch) to tell.
    pub notify: Vec<String>,
}

impl RecordWrite {
    /// Whether the write may go ahead, given the current record.
    pub fn accepts(&self, current: Option<&Record>) -> bool {
        match (current, self.expect) {
            (Some(record), None) => {
                self.or_within.as_ref().is_some_and(|range| range.contains(&record.value))
            }
            (current, expect) => current.map(|record| record.version) == expect,
        }
    }
}

/// How a conditional write ended. The third ending is an
/// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum WriteOutcome<T> {
    /// It was written.
    Applied(T),
    /// The record was not as expected, and nothing was written.
    Conflict,
}

impl<T> WriteOutcome<T> {
    /// The same outcome, with another value if it was applied.
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> WriteOutcome<U> {
        match self {
            Self::Applied(value) => WriteOutcome::Applied(change(value)),
            Self::Conflict => WriteOutcome::Conflict,
        }
    }
}

/// What a watch reports.
#[derive(Clone, Debug)]
pub enum Notice {
    /// A write named the topic, and no failover can take it back. It may be stale by the time it
    /// arrives.
    Written(Record),
    /// The watch has just started or recovered; writes before now may have gone unreported.
    Missed,
}

/// Chooses records by the text of their values, so that the others need not leave the store.
#[derive(Clone, Debug, Default)]
pub struct ValueFilter {
    /// It takes a value whose bytes sort before this.
    pub below: String,
    /// It also takes one that contains any of these, which are ASCII letters and digits.
    pub words: Vec<String>,
}

impl ValueFilter {
    /// Whether it takes a value.
    pub fn takes(&self, value: &str) -> bool {
        value < self.below.as_str() || self.words.iter().any(|word| value.contains(word))
    }
}

/// Linearizable records with conditional writes.
///
/// The calls on several records are not atomic. A back end
/// overrides them if one request for all costs its server less than one for each.
#[async_trait::async_trait]
pub trait Register: Send + Sync {
    /// The current record, which no failover can take back.
    async fn get_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>>;

    /// The record as of every write acknowledged before the call. Unlike
    /// [`get_record`](Self::get_record), it may show a write that is not yet durable.
    async fn read_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        self.get_record(namespace, key).await
    }

    /// The latest record that the store has, cheaply. It may be stale or not yet durable, so use
    /// it only as the basis of a conditional write.
    async fn peek_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>>;

    /// Writes a record if it is as expected.
    async fn put_record(
        &self,
        namespace: &Namespace,
        write: RecordWrite,
    ) -> Result<WriteOutcome<Version>>;

    /// Durably deletes a record: the given version of it, or with `None` whichever is there.
    ///
    /// No [commit](super::Commit::fences) that names the record succeeds after this returns, and
    /// a stalled one does not hold it up.
    async fn delete_record(
        &self,
        namespace: &Namespace,
        key: &str,
        expect: Option<Version>,
    ) -> Result<WriteOutcome<()>>;

    /// [Peeks](Self::peek_record) at several records.
    async fn peek_each(
        &self,
        namespace: &Namespace,
        keys: &[String],
    ) -> Result<Vec<Option<Record>>> {
        try_join_all(keys.iter().map(|key| self.peek_record(namespace, key))).await
    }

    /// [Writes](Self::put_record) several records, with different keys.
    async fn put_each(
        &self,
        namespace: &Namespace,
        writes: Vec<RecordWrite>,
    ) -> Vec<Result<WriteOutcome<Version>>> {
        join_all(writes.into_iter().map(|write| self.put_record(namespace, write))).await
    }

    /// Tries to [delete](Self::delete_record) several records, whichever versions are there, and waits
    /// for no commit. Says whether all are gone.
    async fn delete_together(&self, _namespace: &Namespace, _keys: &[String]) -> Result<bool> {
        Ok(false)
    }

    /// Deletes the given versions of records that no commit names. It may be as
    /// [relaxed](Durability::Relaxed) as a write.
    async fn discard_each(
        &self,
        namespace: &Namespace,
        records: &[(String, Version)],
    ) -> Vec<Result<WriteOutcome<()>>> {
        let discards =
            records.iter().map(|(key, version)| self.delete_record(namespace, key, Some(*version)));
        join_all(discards).await
    }

    /// A number that changes whenever relaxed writes may have been lost, if the back end can tell.
    /// A caller reads it before such a write, and makes a [commit](super::Commit::log_epoch) depend
    /// on it.
    fn log_epoch(&self) -> Option<u64> {
        None
    }

    /// Up to `limit` records whose keys lie strictly between `after` and `before`, in byte order
    /// of their keys, each as fresh as a [read](Self::read_record).
    async fn list_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>>;

    /// The same records, each only as fresh as a peek. It suits a poll, which comes again.
    async fn peek_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.list_records(namespace, after, before, limit).await
    }

    /// [Peeks](Self::peek_records) at up to `limit` of those records that a filter takes.
    async fn search_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        filter: &ValueFilter,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let all = self.peek_records(namespace, after, before, usize::MAX).await?;
        Ok(all.into_iter().filter(|record| filter.takes(&record.value)).take(limit).collect())
    }

    /// Reports writes that notify `topic`, until dropped. It is only a hint: it starts with
    /// [`Notice::Missed`] and rides out failures by itself.
    fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice>;
}

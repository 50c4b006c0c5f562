//! Lockstead's own coordination records.

use futures_util::stream::BoxStream;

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
    /// The new value.
    pub value: String,
    /// When the write may return.
    pub durability: Durability,
    /// The [topics](Register::watch) to tell. Only a durable write may have any.
    pub notify: Vec<String>,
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

/// What a watch reports.
#[derive(Clone, Debug)]
pub enum Notice {
    /// A durable write named the topic. It may be stale by the time it arrives.
    Written(Record),
    /// The watch has just started or recovered; writes before now may have gone unreported.
    Missed,
}

/// Linearizable records with conditional writes.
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

    /// Reports writes that notify `topic`, until dropped. It is only a hint: it starts with
    /// [`Notice::Missed`] and rides out failures by itself.
    fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice>;
}

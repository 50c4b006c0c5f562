//! The calls on records that locks and runs make in great numbers, and that therefore share requests.

use std::{collections::HashSet, sync::Arc};

use lockstead_core::{
    Error, Result,
    seam::{Durability, Record, RecordWrite, Version, WriteOutcome},
};

use super::{
    Context, Freshness,
    batcher::{Answer, Batcher, Call, ITEM_WEIGHT},
};

/// The records of one namespace, through batches. A write may rarely end in doubt on a healthy
/// store, so its caller must be able to look again.
#[derive(Clone)]
pub(crate) struct BatchedRecords {
    peeks: Arc<Batcher<Peek>>,
    durable_puts: Arc<Batcher<RecordWrite>>,
    relaxed_puts: Arc<Batcher<RecordWrite>>,
    deletions: Arc<Batcher<Delete>>,
    discards: Arc<Batcher<Discard>>,
}

impl BatchedRecords {
    pub(crate) fn new(context: &Context) -> Self {
        Self {
            peeks: Batcher::new(context),
            durable_puts: Batcher::new(context),
            relaxed_puts: Batcher::new(context),
            deletions: Batcher::new(context),
            discards: Batcher::new(context),
        }
    }

    pub(crate) async fn peek(&self, key: String) -> Result<Option<Record>> {
        self.peeks.call(Peek(key)).await
    }

    pub(crate) async fn write(&self, write: RecordWrite) -> Result<WriteOutcome<Version>> {
        match write.durability {
            Durability::Relaxed => self.relaxed_puts.call(write).await,
            _ => self.durable_puts.call(write).await,
        }
    }

    /// Durably deletes a record, if there is one.
    pub(crate) async fn delete(&self, key: String) -> Result<()> {
        self.deletions.call(Delete(key)).await
    }

    /// Deletes a record unless it has changed. A crash or a failover may undo that.
    pub(crate) async fn discard(&self, key: String, version: Version) -> Result<WriteOutcome<()>> {
        self.discards.call(Discard(key, version)).await
    }
}

/// The answers of a request that either has one for each call, or has failed for all.
pub(super) fn answers<T>(count: usize, results: Result<Vec<Result<T>>>) -> Vec<Answer<T>> {
    match results {
        Ok(results) => results.into_iter().map(Some).collect(),
        Err(error) => (0..count).map(|_| Some(Err(error.clone()))).collect(),
    }
}

#[derive(Clone)]
struct Peek(String);

impl Call for Peek {
    type Output = Option<Record>;

    async fn send(self, context: &Context) -> Result<Self::Output> {
        context.records().fetch(&self.0, Freshness::Peek).await
    }

    async fn send_together(calls: Vec<Self>, context: &Context) -> Vec<Answer<Self::Output>> {
        let keys: Vec<_> = calls.into_iter().map(|Self(key)| key).collect();
        match context.backend.read(|b| b.peek_each(&context.namespace, &keys)).await {
            // One record may be the cause.
            Err(error) if !error.is_transient() => keys.iter().map(|_| None).collect(),
            found => answers(keys.len(), found.map(|found| found.into_iter().map(Ok).collect())),
        }
    }
}

impl Call for RecordWrite {
    type Output = WriteOutcome<Version>;

    fn weight(&self) -> usize {
        ITEM_WEIGHT + self.value.len()
    }

    async fn send(self, context: &Context) -> Result<Self::Output> {
        context.records().write(self).await
    }

    async fn send_together(calls: Vec<Self>, context: &Context) -> Vec<Answer<Self::Output>> {
        let mut keys = HashSet::new();
        let is_first: Vec<_> = calls.iter().map(|write| keys.insert(write.key.as_str())).collect();
        let count = keys.len();
        let writes = calls.into_iter().zip(&is_first).filter(|(_, is_first)| **is_first);
        let writes = writes.map(|(write, _)| write).collect();
        let put =
            context.backend.write(|b| async { Ok(b.put_each(&context.namespace, writes).await) });
        let mut answers = answers(count, put.await).into_iter();
        is_first.into_iter().map(|is_first| is_first.then(|| answers.next()).flatten()?).collect()
    }
}

#[derive(Clone)]
struct Delete(String);

impl Call for Delete {
    type Output = ();

    async fn send(self, context: &Context) -> Result<()> {
        context.records().delete(&self.0).await
    }

    async fn send_together(calls: Vec<Self>, context: &Context) -> Vec<Answer<()>> {
        let keys: Vec<_> = calls.into_iter().map(|Self(key)| key).collect();
        let delete = context.backend.write(|b| b.delete_together(&context.namespace, &keys));
        let are_gone = delete.await.unwrap_or(false);
        keys.iter().map(|_| are_gone.then_some(Ok(()))).collect()
    }
}

#[derive(Clone)]
struct Discard(String, Version);

impl Call for Discard {
    type Output = WriteOutcome<()>;

    async fn send(self, context: &Context) -> Result<Self::Output> {
        let answer = Self::send_together(vec![self], context).await.pop().flatten();
        answer.unwrap_or_else(|| Err(Error::internal("the back end gave no answer for a record")))
    }

    async fn send_together(calls: Vec<Self>, context: &Context) -> Vec<Answer<Self::Output>> {
        let records: Vec<_> = calls.into_iter().map(|Self(key, version)| (key, version)).collect();
        let discard = context
            .backend
            .write(|b| async { Ok(b.discard_each(&context.namespace, &records).await) });
        answers(records.len(), discard.await)
    }
}

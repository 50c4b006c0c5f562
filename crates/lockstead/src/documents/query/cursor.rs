//! Reading a scan's documents one at a time, and keeping those that belong in the result.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Document, MemoryAccount, Reservation, Result,
    query::{Expr, Meter, Query, Row},
};

use super::{
    evaluator::{Evaluation, Evaluator},
    execute::Window,
    sort::SortKey,
};

pub(super) type Batches = BoxStream<'static, Result<Vec<Document>>>;

/// What a scanned document must pass.
#[derive(Default)]
pub(super) struct RowFilter {
    pub condition: Option<Expr>,
    /// The place to start after, with the query that defines places.
    pub start: Option<(Vec<u8>, Arc<Query>)>,
}

impl RowFilter {
    pub(super) fn keeps_all(&self) -> bool {
        self.condition.is_none() && self.start.is_none()
    }

    pub(super) fn passes(&self, document: &Document, meter: &Meter) -> Result<bool> {
        if let Some((start, query)) = &self.start
            && SortKey::of_document(query, document, meter)?.bytes <= *start
        {
            return Ok(false);
        }
        let satisfies = |condition| Row::new(document)?.metered(meter).satisfies(condition);
        self.condition.as_ref().map_or(Ok(true), satisfies)
    }
}

/// The documents of some batches that pass a filter and lie in a window.
pub(super) struct Cursor {
    batches: Batches,
    batch: std::vec::IntoIter<Document>,
    batch_memory: Reservation,
    row_filter: Arc<RowFilter>,
    skip: u64,
    left: u64,
    evaluator: Evaluator,
}

impl Cursor {
    pub(super) fn new(
        batches: Batches,
        row_filter: Arc<RowFilter>,
        (offset, limit): Window,
        memory: &MemoryAccount,
    ) -> Self {
        Self {
            batches,
            batch: Default::default(),
            batch_memory: memory.empty(),
            row_filter,
            skip: offset,
            left: limit.unwrap_or(u64::MAX),
            evaluator: Evaluator::new(memory),
        }
    }

    pub(super) async fn next(&mut self) -> Result<Option<Document>> {
        while self.left > 0 {
            let Some(document) = self.batch.next() else {
                self.next_batch().await?;
                continue;
            };
            if !self.row_filter.keeps_all()
                && !self.evaluator.run(&self.row_filter, &document, RowFilter::passes).await?
            {
                continue;
            }
            if self.skip > 0 {
                self.skip -= 1;
                continue;
            }
            self.left -= 1;
            return Ok(Some(document));
        }
        Ok(None)
    }

    async fn next_batch(&mut self) -> Result<()> {
        // A sorted result is always ready, and must not keep other tasks from running.
        tokio::task::coop::consume_budget().await;
        match self.batches.try_next().await? {
            Some(batch) => {
                // The back end has had a copy, and has buffers of its own.
                let bytes: usize = batch.iter().map(|document| document.body.as_str().len()).sum();
                self.batch_memory.resize(3 * bytes)?;
                self.batch = batch.into_iter();
            }
            None => self.left = 0,
        }
        Ok(())
    }

    /// Works something out from a document that it has given.
    pub(super) async fn evaluate<C: Send + Sync + 'static, T: Send + 'static>(
        &mut self,
        context: &Arc<C>,
        document: &Document,
        evaluation: Evaluation<C, T>,
    ) -> Result<T> {
        self.evaluator.run(context, document, evaluation).await
    }

    /// Streams the documents.
    pub(super) fn documents(self) -> BoxStream<'static, Result<Document>> {
        let next =
            async |mut cursor: Box<Self>| Ok(cursor.next().await?.map(|next| (next, cursor)));
        stream::try_unfold(Box::new(self), next).boxed()
    }

    /// Streams what an evaluation makes of each document.
    pub(super) fn map<C: Send + Sync + 'static, T: Send + 'static>(
        self,
        context: Arc<C>,
        evaluation: Evaluation<C, T>,
    ) -> BoxStream<'static, Result<T>> {
        let rows = stream::try_unfold(Box::new((self, context)), move |mut state| async move {
            let (cursor, context) = &mut *state;
            let Some(document) = cursor.next().await? else { return Ok(None) };
            let row = cursor.evaluate(context, &document, evaluation).await?;
            Ok(Some((row, state)))
        });
        rows.boxed()
    }
}

//! Finding a query's documents: ask the back end to narrow and sort what it can, and do the rest.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{
    Document, Result,
    query::{Expr, Pushdown},
    seam::{Position, Scan, ScanResult, Skipped, SortField, Sorted, SortedRun},
};

use super::{
    Selection,
    cursor::{Cursor, RowFilter},
    reduce::Resume,
    sort::{Sort, SortKey},
};

/// Fewer rows are read sooner than they are skipped.
const MIN_NATIVE_OFFSET: u64 = 20;

/// How many rows to skip, and the most to return.
pub(super) type Window = (u64, Option<u64>);

impl Selection {
    /// The scan for a window of the result, and what is left to check if the scan is exact.
    pub(super) fn scan(
        &self,
        (offset, limit): Window,
        after: Option<Position>,
    ) -> (Scan, Option<Expr>) {
        let Pushdown { filter, residual } =
            self.query.filter.as_ref().map(Pushdown::of).unwrap_or_default();
        let terms = self.query.order.iter().filter(|term| term.expr != Expr::Key);
        let order = terms.map(|term| {
            Some(SortField { path: term.expr.as_path()?, descending: term.descending })
        });
        let scan = Scan {
            filter,
            order: order.collect(),
            descending_keys: self.query.descending_keys(),
            after,
            wanted: limit
                .map(|limit| usize::try_from(limit.saturating_add(offset)).unwrap_or(usize::MAX)),
            keeps_all: residual.is_none(),
            type_tag: self
                .collection
                .as_ref()
                .and_then(|own| own.spec().tag.as_ref()?.field.parse().ok()),
        };
        (scan, residual)
    }

    /// Starts a scan, and returns it with the condition that its documents must still meet.
    pub(super) async fn start(
        &self,
        scan: &Scan,
        residual: Option<Expr>,
    ) -> Result<(Vec<SortedRun>, Option<Expr>)> {
        let storage = &self.storage;
        let source = &self.collection()?.spec().source;
        let scan = storage.backend().read(|b| b.scan(storage.namespace(), source, scan.clone()));
        let place = (storage.name.clone(), self.collection()?.name().clone());
        let rows = self.memory.read_in_turn(&place, scan).await?;
        let ScanResult { mut runs, exact } = storage.backend().each_batch(rows);
        for run in &mut runs {
            let memory = self.memory.clone();
            let place = place.clone();
            let note = move |batch: &Vec<Document>| {
                let largest = batch.iter().map(|document| document.body.as_str().len()).max();
                memory.note_size(&place, largest.unwrap_or(0));
            };
            let batches = std::mem::replace(&mut run.batches, stream::empty().boxed());
            run.batches = batches.inspect_ok(note).boxed();
        }
        Ok((runs, if exact { residual } else { self.query.filter.clone() }))
    }

    /// How many documents meet the condition, whatever `LIMIT` and `OFFSET` say. With `GROUP BY`,
    /// `DISTINCT` or `UNNEST`, it is how many rows there are.
    #[tracing::instrument(level = "debug", skip_all, fields(collection = self.traced_name()))]
    pub async fn count(&self) -> Result<u64> {
        let this = self.started()?;
        match &this.reduction {
            Some(plan)
                if !plan.has_one_group()
                    || !this.query.unnests.is_empty()
                    || this.collection.is_none() =>
            {
                let rows = Box::pin(this.reduced(plan, (0, None), Resume::default())).await?;
                rows.into_json().try_fold(0, async |count, _| Ok(count + 1)).await
            }
            _ => this.count_documents().await,
        }
    }

    fn traced_name(&self) -> Option<&str> {
        self.query.collection.as_ref().map(|name| name.as_str())
    }

    pub(super) async fn count_documents(&self) -> Result<u64> {
        let (scan, residual) = self.scan((0, None), None);
        if let Some(count) = self.count_natively(&scan, residual.is_none()).await? {
            return Ok(count);
        }
        let (runs, condition) = self.start(&Scan { order: None, ..scan }, residual).await?;
        let batches = stream::iter(runs).flat_map(|run| run.batches).boxed();
        let row_filter = Arc::new(RowFilter { condition, start: None });
        let mut cursor = Cursor::new(batches, row_filter, (0, None), &self.memory);
        let mut count = 0;
        while cursor.next().await?.is_some() {
            count += 1;
        }
        Ok(count)
    }

    /// The count, if the back end can give it. With a filter that matches too much it still can, if
    /// one that matches too little gives the same.
    async fn count_natively(&self, scan: &Scan, is_exact: bool) -> Result<Option<u64>> {
        let storage = &self.storage;
        let source = &self.collection()?.spec().source;
        let count = async |scan: &Scan| {
            storage.backend().read(|b| b.count(storage.namespace(), source, scan)).await
        };
        if is_exact {
            return count(scan).await;
        }
        let Some(subset) = self.query.filter.as_ref().and_then(Pushdown::subset) else {
            return Ok(None);
        };
        let subset = Scan { filter: subset, ..scan.clone() };
        let (at_most, at_least) = tokio::try_join!(count(scan), count(&subset))?;
        Ok(at_most.filter(|_| at_most == at_least))
    }

    /// The same window as one that starts after a position, if the back end can find that.
    async fn skip_natively(&self, (offset, limit): Window) -> Result<(Window, Option<Position>)> {
        let storage = &self.storage;
        let source = &self.collection()?.spec().source;
        let (scan, _) = self.scan((offset, limit), None);
        let skipped = match scan.keeps_all {
            true => {
                storage
                    .backend()
                    .read(|b| b.skip(storage.namespace(), source, &scan, offset))
                    .await?
            }
            false => None,
        };
        Ok(match skipped {
            Some(Skipped::Through(position)) => ((0, limit), Some(position)),
            Some(Skipped::All) => ((0, Some(0)), None),
            None => ((offset, limit), None),
        })
    }

    /// The documents of a window of the result, in order, from just after a position.
    #[tracing::instrument(name = "query", level = "debug", skip_all, fields(collection = self.traced_name()))]
    pub(super) async fn matches(&self, window: Window, after: Option<Position>) -> Result<Cursor> {
        let (window, after) = match after.is_none() && window.0 >= MIN_NATIVE_OFFSET {
            true => Box::pin(self.skip_natively(window)).await?,
            false => (window, after),
        };
        let cursor = |batches, row_filter| Cursor::new(batches, row_filter, window, &self.memory);
        if window.1 == Some(0) {
            return Ok(cursor(stream::empty().boxed(), Arc::default()));
        }
        let start = after
            .as_ref()
            .map(|after| (SortKey::of(&self.query, after).bytes, Arc::clone(&self.query)));
        let (scan, residual) = self.scan(window, after);
        let (mut runs, condition) = self.start(&scan, residual).await?;
        let row_filter = Arc::new(RowFilter { condition, start });
        let is_in_order = matches!(runs.as_slice(), [SortedRun { sorted: Sorted::Fully, .. }]);
        if let Some(run) = runs.pop_if(|_| is_in_order) {
            return Ok(cursor(run.batches, row_filter));
        }
        let mut sort = Sort::new(scan.wanted.unwrap_or(usize::MAX), &self.memory);
        for run in runs {
            sort.add(run, &self.query, &row_filter).await?;
        }
        Ok(cursor(sort.into_batches(), Arc::default()))
    }
}

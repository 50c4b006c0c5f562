//! Finding a query's documents: ask the back end to narrow and sort what it can, and do the rest.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Document, Error, Result,
    query::{Expr, Pushdown, Query, Row},
    seam::{Position, Rows, Run, Scan, SortField, Sorted},
    value,
};

use super::Selection;

/// The most that a sort may hold in memory, of documents and the values that they are sorted by.
const MAX_SORT_BYTES: usize = 2 << 30;

type Batches = BoxStream<'static, Result<Vec<Document>>>;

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
            order: if self.query.is_count() { None } else { order.collect() },
            descending_keys: self.query.descending_keys(),
            after,
            wanted: limit
                .map(|limit| usize::try_from(limit.saturating_add(offset)).unwrap_or(usize::MAX)),
            keeps_all: residual.is_none(),
            type_tag: self.collection.spec().tag.as_ref().and_then(|tag| tag.field.parse().ok()),
        };
        (scan, residual)
    }

    /// Starts a scan, and returns it with the condition that its documents must still meet.
    async fn start(&self, scan: &Scan, residual: Option<Expr>) -> Result<(Vec<Run>, Option<Expr>)> {
        let (service, source) = (&self.collection.service, &self.collection.spec().source);
        let rows =
            service.backend().read(|b| b.scan(service.namespace(), source, scan.clone())).await?;
        let Rows { runs, exact } = service.backend().each_batch(rows);
        Ok((runs, if exact { residual } else { self.query.filter.clone() }))
    }

    /// How many documents meet the condition, whatever `LIMIT` and `OFFSET` say.
    pub async fn count(&self) -> Result<u64> {
        let (service, source) = (&self.collection.service, &self.collection.spec().source);
        let (scan, residual) = self.scan((0, None), None);
        if residual.is_none()
            && let Some(count) = service
                .backend()
                .read(|b| b.count(service.namespace(), source, &scan.filter))
                .await?
        {
            return Ok(count);
        }
        let (runs, condition) = self.start(&Scan { order: None, ..scan }, residual).await?;
        let mut count = 0;
        for mut run in runs {
            while let Some(batch) = run.batches.try_next().await? {
                for document in &batch {
                    count += u64::from(keeps(condition.as_ref(), document)?);
                }
            }
        }
        Ok(count)
    }

    /// The documents of a window of the result, in order, from just after a position.
    pub(super) async fn matches(&self, window: Window, after: Option<Position>) -> Result<Batches> {
        if window.1 == Some(0) {
            return Ok(stream::empty().boxed());
        }
        let start = after.as_ref().map(|after| Place::of(&self.query, after).bytes);
        let (scan, residual) = self.scan(window, after);
        let (mut runs, condition) = self.start(&scan, residual).await?;
        let sieve = Sieve { query: start.is_some().then(|| self.query.clone()), condition, start };
        let is_in_order = matches!(runs.as_slice(), [Run { sorted: Sorted::Fully, .. }]);
        Ok(match runs.pop_if(|_| is_in_order) {
            Some(run) => windowed(run.batches, sieve, window),
            None => {
                let wanted = scan.wanted.unwrap_or(usize::MAX);
                let sorted = sort(&self.query, runs, &sieve, wanted, MAX_SORT_BYTES).await?;
                let batches = stream::iter(sorted.into_values()).ready_chunks(256).map(Ok);
                windowed(batches.boxed(), Sieve::default(), window)
            }
        })
    }
}

pub(super) fn keeps(condition: Option<&Expr>, document: &Document) -> Result<bool> {
    condition.map_or(Ok(true), |condition| Row::new(document)?.satisfies(condition))
}

/// What a scanned document must pass.
#[derive(Default)]
struct Sieve {
    condition: Option<Expr>,
    /// The place to start after, with the query that defines places.
    start: Option<Vec<u8>>,
    query: Option<Query>,
}

impl Sieve {
    fn passes(&self, document: &Document) -> Result<bool> {
        if let (Some(start), Some(query)) = (&self.start, &self.query)
            && Place::of(query, &position(query, document)?).bytes <= *start
        {
            return Ok(false);
        }
        keeps(self.condition.as_ref(), document)
    }
}

/// Sieves documents that are in order, and stops reading at the window's end.
fn windowed(batches: Batches, sieve: Sieve, (offset, limit): Window) -> Batches {
    let state = (batches, sieve, offset, limit.unwrap_or(u64::MAX));
    let batches = stream::try_unfold(state, async |(mut batches, sieve, mut skip, mut left)| {
        let Some(batch) = (if left > 0 { batches.try_next().await? } else { None }) else {
            return Ok(None);
        };
        let mut kept = Vec::with_capacity(batch.len());
        for document in batch {
            if left > 0 && sieve.passes(&document)? {
                if skip > 0 {
                    skip -= 1;
                } else {
                    left -= 1;
                    kept.push(document);
                }
            }
        }
        // A sorted result is always ready, and must not keep other tasks from running.
        tokio::task::coop::consume_budget().await;
        Ok(Some((kept, (batches, sieve, skip, left))))
    });
    batches.boxed()
}

/// The first `wanted` documents of all runs, by place. A run is read only while it can still add one.
async fn sort(
    query: &Query,
    runs: Vec<Run>,
    sieve: &Sieve,
    wanted: usize,
    room: usize,
) -> Result<BTreeMap<Vec<u8>, Document>> {
    let (mut best, mut bytes) = (BTreeMap::<Vec<u8>, Document>::new(), 0);
    'runs: for Run { mut batches, sorted } in runs {
        let mut taken = 0;
        while let Some(batch) = batches.try_next().await? {
            for document in batch {
                let place = Place::of(query, &position(query, &document)?);
                if best.len() == wanted
                    && best
                        .last_key_value()
                        .is_some_and(|(last, _)| place.leading(sorted) > last.as_slice())
                {
                    continue 'runs;
                }
                if !sieve.passes(&document)? {
                    continue;
                }
                let body = document.body.unparsed();
                bytes += place.bytes.len() + body.as_str().len();
                best.insert(place.bytes, Document { body, ..document });
                if best.len() > wanted
                    && let Some((place, dropped)) = best.pop_last()
                {
                    bytes -= place.len() + dropped.body.as_str().len();
                }
                if bytes > room {
                    let limit = room >> 30;
                    return Err(Error::invalid(format!(
                        "the sort would hold over {limit} GiB; add a LIMIT, or read it a page at a time"
                    )));
                }
                taken += 1;
                if sorted == Sorted::Fully && taken == wanted {
                    continue 'runs;
                }
            }
        }
    }
    Ok(best)
}

pub(super) fn position(query: &Query, document: &Document) -> Result<Position> {
    let terms = query
        .order
        .split_last()
        .filter(|(last, _)| last.expr == Expr::Key)
        .map_or(&*query.order, |(_, rest)| rest);
    let values =
        if terms.is_empty() { Vec::new() } else { Row::new(document)?.sort_values(terms)? };
    Ok(Position { values, key: document.key.clone() })
}

/// A position as bytes that sort in the query's order.
struct Place {
    bytes: Vec<u8>,
    term_ends: Vec<usize>,
}

impl Place {
    fn of(query: &Query, position: &Position) -> Self {
        let (mut bytes, mut term_ends) = (Vec::with_capacity(64), vec![0]);
        let mut finish = |bytes: &mut Vec<u8>, descending: bool| {
            let start = term_ends.last().copied().unwrap_or(0);
            // No value's bytes are a prefix of another's, so inverting them reverses their order.
            bytes.iter_mut().skip(start).filter(|_| descending).for_each(|byte| *byte = !*byte);
            term_ends.push(bytes.len());
        };
        for (term, value) in query.order.iter().zip(&position.values) {
            value::append_sort_bytes(value.as_ref(), &mut bytes);
            finish(&mut bytes, term.descending);
        }
        bytes.extend(position.key.as_bytes());
        finish(&mut bytes, query.descending_keys());
        Self { bytes, term_ends }
    }

    /// The part that a run is sorted by. No later document of the run has a lesser one.
    fn leading(&self, sorted: Sorted) -> &[u8] {
        match sorted {
            Sorted::Fully => &self.bytes,
            Sorted::Leading(terms) => {
                &self.bytes[..self.term_ends.get(terms).copied().unwrap_or(0)]
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use lockstead_core::{Body, Key, Revision};

    use super::*;

    #[test]
    fn the_values_that_a_sort_goes_by_count_towards_its_limit() {
        let statement = format!("SELECT a FROM items ORDER BY LOWER('{}')", "x".repeat(1000));
        let query: Query = statement.parse().unwrap();
        let held = |wanted| {
            let documents = (0..10).map(|key| Document {
                key: Key::new(key.into()).unwrap(),
                revision: Revision(1),
                body: Body::stored("{}".into()),
            });
            let batches = stream::iter([Ok(documents.collect())]).boxed();
            let runs = vec![Run { batches, sorted: Sorted::Leading(0) }];
            sort(&query, runs, &Sieve::default(), wanted, 5000).now_or_never().unwrap()
        };
        assert_eq!(held(3).unwrap().len(), 3);
        assert!(held(10).unwrap_err().to_string().contains("add a LIMIT"));
    }
}

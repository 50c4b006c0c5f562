//! Sorting what the back end has not.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{StreamExt, stream};
use lockstead_core::{
    Document, Error, MemoryAccount, Reservation, Result,
    query::{Expr, Meter, Query, Row},
    seam::{Position, Sorted, SortedRun},
    value,
};

use super::cursor::{Batches, Cursor, RowFilter};

/// The most that a sort may hold in memory, of documents and the values that they are sorted by.
const MAX_SORT_BYTES: usize = 2 << 30;

/// What a held document takes besides its text, its key and its place.
const ENTRY_BYTES: usize = 400;

/// The first few documents of some runs, by place.
pub(super) struct Sort {
    best: BTreeMap<Vec<u8>, Document>,
    wanted: usize,
    room: usize,
    memory: MemoryAccount,
    held: Reservation,
}

impl Sort {
    pub(super) fn new(wanted: usize, memory: &MemoryAccount) -> Self {
        let held = memory.empty();
        let memory = memory.clone();
        Self { best: BTreeMap::new(), wanted, room: MAX_SORT_BYTES, memory, held }
    }

    /// Reads a run for as long as it can still add a document.
    pub(super) async fn add(
        &mut self,
        run: SortedRun,
        query: &Arc<Query>,
        row_filter: &Arc<RowFilter>,
    ) -> Result<()> {
        let mut cursor = Cursor::new(run.batches, Arc::default(), (0, None), &self.memory);
        let mut taken = 0;
        while let Some(document) = cursor.next().await? {
            let place = cursor.evaluate(query, &document, SortKey::of_document).await?;
            let last = self.best.last_key_value().filter(|_| self.best.len() == self.wanted);
            if last.is_some_and(|(last, _)| place.leading(run.sorted) > last.as_slice()) {
                break;
            }
            if !row_filter.keeps_all()
                && !cursor.evaluate(row_filter, &document, RowFilter::passes).await?
            {
                continue;
            }
            self.insert(place.bytes, document)?;
            taken += 1;
            if run.sorted == Sorted::Fully && taken == self.wanted {
                break;
            }
        }
        Ok(())
    }

    fn insert(&mut self, mut place: Vec<u8>, document: Document) -> Result<()> {
        let size = |place: &[u8], document: &Document| {
            ENTRY_BYTES
                + place.len()
                + 2 * document.key.as_bytes().len()
                + document.body.as_str().len()
        };
        self.held.grow(size(&place, &document))?;
        place.shrink_to_fit();
        self.best.insert(place, Document { body: document.body.unparsed(), ..document });
        if self.best.len() > self.wanted
            && let Some((place, dropped)) = self.best.pop_last()
        {
            self.held.shrink(size(&place, &dropped));
        }
        if self.held.bytes() > self.room {
            let limit = self.room >> 30;
            return Err(Error::invalid(format!(
                "the sort would hold over {limit} GiB; add a LIMIT, or read it a page at a time"
            )));
        }
        Ok(())
    }

    /// The documents in order. Their memory stays reserved until the stream is dropped.
    pub(super) fn into_batches(self) -> Batches {
        let Self { best, held, .. } = self;
        // One at a time, since whoever reads them reserves for each batch again.
        let batches = best.into_values().map(move |document| {
            let _reserved = &held;
            Ok(vec![document])
        });
        stream::iter(batches).boxed()
    }
}

pub(super) fn position(query: &Query, document: &Document, meter: &Meter) -> Result<Position> {
    let terms = query
        .order
        .split_last()
        .filter(|(last, _)| last.expr == Expr::Key)
        .map_or(&*query.order, |(_, rest)| rest);
    let values = if terms.is_empty() {
        Vec::new()
    } else {
        Row::new(document)?.metered(meter).sort_values(terms)?
    };
    Ok(Position { values, key: document.key.clone() })
}

/// A position as bytes that sort in the query's order.
pub(super) struct SortKey {
    pub bytes: Vec<u8>,
    term_ends: Vec<usize>,
}

impl SortKey {
    pub(super) fn of_document(query: &Query, document: &Document, meter: &Meter) -> Result<Self> {
        let position = position(query, document, meter)?;
        // The bytes grow by doubling.
        meter.reserve(2 * position.values.iter().flatten().map(value::size).sum::<usize>())?;
        Ok(Self::of(query, &position))
    }

    pub(super) fn of(query: &Query, position: &Position) -> Self {
        let mut bytes = Vec::with_capacity(64);
        let mut term_ends = vec![0];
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
    use lockstead_core::{Body, Key, Revision};

    use super::*;

    #[tokio::test]
    async fn the_values_that_a_sort_goes_by_count_towards_its_limit() {
        let statement = format!("SELECT a FROM items ORDER BY LOWER('{}')", "x".repeat(1000));
        let query: Arc<Query> = Arc::new(statement.parse().unwrap());
        let held = async |wanted| {
            let documents = (0..10).map(|key| Document {
                key: Key::new(key.into()).unwrap(),
                revision: Revision(1),
                body: Body::stored("{}".into()),
            });
            let batches = stream::iter([Ok(documents.collect())]).boxed();
            let mut sort = Sort { room: 5000, ..Sort::new(wanted, &MemoryAccount::default()) };
            let run = SortedRun { batches, sorted: Sorted::Leading(0) };
            sort.add(run, &query, &Arc::default()).await.map(|()| sort.best.len())
        };
        assert_eq!(held(3).await.unwrap(), 3);
        assert!(held(10).await.unwrap_err().to_string().contains("add a LIMIT"));
    }
}

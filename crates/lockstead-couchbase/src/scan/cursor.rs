//! One walk under way: pages of ids from the query service, and their documents from the data service.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use lockstead_core::{Document, Result, seam::Scan};
use parking_lot::Mutex;

use super::{
    condition,
    select::{Mark, Walk},
};
use crate::{
    CouchbaseBackend,
    commit::{IN_FLIGHT, each},
    documents::document,
    keys,
    kv::Kv,
};

/// A first page has as many ids as are wanted, or else this many. Each further one is larger,
/// because the server may have to sort all the matches again for it.
pub(super) const FIRST_PAGE: usize = 2000;
const MAX_PAGE: usize = 128_000;
const GROWTH: usize = 4;

/// The ids that the walks of one scan have given. A write can move a document in a field's order.
pub(super) type Seen = Arc<Mutex<HashSet<String>>>;

pub(super) struct Cursor {
    backend: CouchbaseBackend,
    kv: Kv,
    scan: Arc<Scan>,
    walk: Walk,
    seen: Option<Seen>,
    /// The rows that are found and not yet fetched.
    rows: VecDeque<Mark>,
    /// Where the next page starts.
    reached: Option<Mark>,
    has_all_rows: bool,
    /// Whether the ids are all that the filter asks for. Checking each against the list would be quadratic.
    asks_only_for_ids: bool,
    /// Documents, each with its rank, that a later row's may still have to go before.
    held: Vec<(Vec<u8>, Document)>,
    /// The rank up to which documents have been given out.
    given_through: Vec<u8>,
    page_rows: usize,
    batch_rows: usize,
}

impl Cursor {
    pub(super) fn new(
        backend: &CouchbaseBackend,
        kv: &Kv,
        scan: &Arc<Scan>,
        walk: Walk,
        seen: Option<Seen>,
    ) -> Self {
        Self {
            backend: backend.clone(),
            kv: kv.clone(),
            scan: Arc::clone(scan),
            walk,
            seen,
            rows: VecDeque::new(),
            reached: None,
            has_all_rows: false,
            asks_only_for_ids: false,
            held: Vec::new(),
            given_through: Vec::new(),
            page_rows: scan.wanted.unwrap_or(FIRST_PAGE).clamp(1, MAX_PAGE),
            batch_rows: scan.wanted.unwrap_or(IN_FLIGHT).clamp(1, IN_FLIGHT),
        }
    }

    /// Takes the ids that the scan names, in place of any query.
    pub(super) fn of_ids(mut self, mut ids: Vec<String>) -> Self {
        ids.sort_unstable();
        ids.dedup();
        if self.scan.descending_keys {
            ids.reverse();
        }
        self.rows = ids.into_iter().map(|id| Mark { values: Vec::new(), id }).collect();
        self.has_all_rows = true;
        self.asks_only_for_ids = self.scan.filter.conjuncts().len() == 1;
        self
    }

    /// Reads the first page, from just after a mark.
    pub(super) async fn start_after(mut self, mark: Option<Mark>) -> Result<Self> {
        self.reached = mark;
        self.next_page().await.map(|()| self)
    }

    async fn next_page(&mut self) -> Result<()> {
        let place = self.kv.place();
        let statement = self.walk.page(place, &self.scan, self.reached.as_ref(), self.page_rows);
        let rows = self.backend.select_indexed(place, &statement).await?;
        self.has_all_rows = rows.len() < self.page_rows;
        self.page_rows = MAX_PAGE.min(self.page_rows * GROWTH);
        self.rows =
            rows.iter().filter_map(|row| Mark::of_row(row, self.walk.terms.len())).collect();
        self.reached = self.rows.back().cloned();
        Ok(())
    }

    /// The document with its rank as it is now, if it is still there and really matches.
    async fn fetch(&self, id: &str) -> Result<Option<(Vec<u8>, Document)>> {
        let Some(stored) = self.backend.read_committed(&self.kv, id).await? else {
            return Ok(None);
        };
        let key = self.backend.key_of(self.kv.place(), id).await?;
        let Some(document) = document(key, &stored) else { return Ok(None) };
        let filter = &self.scan.filter;
        let needs_check = !self.asks_only_for_ids && !filter.conjuncts().is_empty();
        if needs_check && !condition::matches(filter, &document.key, document.body.json()?) {
            return Ok(None);
        }
        let mut values = Vec::new();
        for term in &self.walk.terms {
            values.push(term.path.find(document.body.json()?).cloned());
        }
        let rank =
            Mark { values, id: id.to_owned() }.rank(&self.walk.terms, self.scan.descending_keys);
        let is_new = rank >= self.given_through
            && self.seen.as_ref().is_none_or(|seen| seen.lock().insert(id.to_owned()));
        Ok(is_new.then_some((rank, document)))
    }

    pub(super) async fn next_batch(mut self) -> Result<Option<(Vec<Document>, Self)>> {
        if self.rows.is_empty() && !self.has_all_rows {
            self.next_page().await?;
        }
        if self.rows.is_empty() && self.held.is_empty() {
            return Ok(None);
        }
        let rows: Vec<_> = self.rows.drain(..self.batch_rows.min(self.rows.len())).collect();
        self.batch_rows = IN_FLIGHT.min(self.batch_rows * 2);
        let fetched = each(rows.iter().map(|row| self.fetch(&row.id)).collect()).await?;
        self.held.extend(fetched.into_iter().flatten());
        let descending = self.scan.descending_keys;
        self.held.sort_by(|(a_rank, a), (b_rank, b)| {
            a_rank
                .cmp(b_rank)
                .then_with(|| if descending { b.key.cmp(&a.key) } else { a.key.cmp(&b.key) })
        });
        let ready = match rows.last().filter(|_| !self.rows.is_empty() || !self.has_all_rows) {
            Some(last) => {
                self.given_through = last.rank(&self.walk.terms, descending);
                let has_no_tie = keys::is_ordered(&last.id);
                self.held.partition_point(|(rank, _)| {
                    *rank < self.given_through || has_no_tie && *rank == self.given_through
                })
            }
            None => self.held.len(),
        };
        let documents = self.held.drain(..ready).map(|(_, document)| document).collect();
        Ok(Some((documents, self)))
    }
}

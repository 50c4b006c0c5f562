//! Scans. A query finds the ids, and the data service supplies the documents, because it returns
//! their text unchanged and knows whether a transaction has staged them.

pub(crate) mod condition;

use std::{collections::VecDeque, sync::Arc};

use futures_util::{StreamExt, stream};
use lockstead_core::{
    Document, Error, ErrorKind, Key, Result,
    seam::{Explanation, Scan, ScanResult, Sorted, SortedRun, Span, Subject},
};
use serde_json::Value;

use self::condition::Compiler;
use crate::{
    CouchbaseBackend,
    commit::{IN_FLIGHT, each},
    documents::document,
    keys,
    kv::Kv,
    place::Place,
    query::{QueryError, Statement},
};

/// How many ids one query takes from the primary index.
const PAGE: usize = 2000;

/// The most ids that a condition on fields may match. They are held in memory, to be sorted.
const MAX_IDS: usize = 2_000_000;

/// How a scan finds its ids.
enum Source {
    Named(Vec<String>),
    /// A secondary index is not in the order of ids, so it is read in one go.
    Query(Statement),
    /// One page of the primary index.
    Page(Statement),
}

fn is_by_key(scan: &Scan) -> bool {
    scan.order.as_ref().is_some_and(Vec::is_empty)
}

fn sorted(scan: &Scan) -> Sorted {
    if is_by_key(scan) { Sorted::Fully } else { Sorted::Leading(0) }
}

/// `reached` is the id that earlier pages have come to.
fn source(place: &Place, scan: &Scan, reached: Option<&str>) -> Source {
    let named = |span: &Span| match span {
        Span::Point(key) => Some(keys::id(&Key::stored(key.clone()))),
        _ => None,
    };
    if let Some(ids) =
        scan.spans_of(&Subject::Key).and_then(|spans| spans.iter().map(named).collect())
    {
        return Source::Named(ids);
    }
    let mut statement = Statement::default();
    let mut compiler = Compiler {
        statement: &mut statement,
        type_tag: scan.type_tag.as_ref(),
        reads_fields: false,
    };
    let mut tests = Vec::from_iter(compiler.compile(&scan.filter));
    let reads_fields = compiler.reads_fields;
    let (past, direction) = if scan.descending_keys { ("<", " DESC") } else { (">", "") };
    if let Some(id) = reached.filter(|_| !reads_fields) {
        tests.push(format!("META(d).id {past} {}", statement.bind(id)));
    }
    let filter =
        if tests.is_empty() { String::new() } else { format!(" WHERE {}", tests.join(" AND ")) };
    let select = format!("SELECT META(d).id FROM {place} AS d{filter}");
    if reads_fields {
        statement.text = format!("{select} LIMIT {}", MAX_IDS + 1);
        Source::Query(statement.consistent())
    } else {
        statement.text = format!("{select} ORDER BY META(d).id{direction} LIMIT {PAGE}");
        Source::Page(statement.consistent())
    }
}

/// A scan under way.
struct Cursor {
    backend: CouchbaseBackend,
    kv: Kv,
    scan: Arc<Scan>,
    /// Ids that are found and not yet fetched, in the scan's direction.
    ids: VecDeque<String>,
    reached: Option<String>,
    has_all_ids: bool,
    /// Whether the ids are all that the filter asks for. Checking each against the list would be quadratic.
    asks_only_for_ids: bool,
    /// Starts at what the caller wants, and grows if that was not enough.
    batch: usize,
}

impl Cursor {
    async fn find_ids(&mut self) -> Result<()> {
        let place = self.kv.place();
        let (mut ids, is_page) = match source(place, &self.scan, self.reached.as_deref()) {
            Source::Named(ids) => {
                self.asks_only_for_ids = self.scan.filter.conjuncts().len() == 1;
                (ids, false)
            }
            Source::Query(statement) => (self.backend.ids(place, &statement).await?, false),
            Source::Page(statement) => (self.backend.ids(place, &statement).await?, true),
        };
        if ids.len() > MAX_IDS {
            return Err(Error::invalid(format!(
                "on Couchbase a condition may match at most {MAX_IDS} documents; narrow it"
            )));
        }
        self.has_all_ids = !is_page || ids.len() < PAGE;
        ids.sort_unstable();
        ids.dedup();
        if self.scan.descending_keys {
            ids.reverse();
        }
        if let Some(reached) = &self.reached {
            ids.retain(|id| id != reached && (id < reached) == self.scan.descending_keys);
        }
        self.reached = ids.last().cloned();
        self.ids.extend(ids);
        Ok(())
    }

    /// The next few ids, with all that tie with the last, so that sorting a batch orders them.
    async fn next_ids(&mut self) -> Result<Vec<String>> {
        let mut ids = Vec::<String>::new();
        loop {
            while let Some(id) = self.ids.pop_front_if(|id| {
                ids.len() < self.batch || ids.last().is_some_and(|last| keys::are_tied(last, id))
            }) {
                ids.push(id);
            }
            if self.has_all_ids
                || !self.ids.is_empty()
                || ids.last().is_some_and(|last| keys::is_ordered(last))
            {
                self.batch = (self.batch * 2).min(IN_FLIGHT);
                return Ok(ids);
            }
            self.find_ids().await?;
        }
    }

    /// The document, if it is still there and really matches.
    async fn fetch(&self, id: &str) -> Result<Option<Document>> {
        let Some(stored) = self.backend.read_committed(&self.kv, id).await? else {
            return Ok(None);
        };
        let Some(document) = document(self.backend.key_of(self.kv.place(), id).await?, &stored)
        else {
            return Ok(None);
        };
        let filter = &self.scan.filter;
        let is_kept = self.asks_only_for_ids
            || filter.conjuncts().is_empty()
            || condition::matches(filter, &document.key, document.body.json()?);
        Ok(is_kept.then_some(document))
    }

    async fn next_batch(mut self) -> Result<Option<(Vec<Document>, Self)>> {
        let ids = self.next_ids().await?;
        if ids.is_empty() {
            return Ok(None);
        }
        let fetched = each(ids.iter().map(|id| self.fetch(id)).collect()).await?;
        let mut documents: Vec<_> = fetched.into_iter().flatten().collect();
        documents.sort_by(|a, b| {
            if self.scan.descending_keys { b.key.cmp(&a.key) } else { a.key.cmp(&b.key) }
        });
        Ok(Some((documents, self)))
    }
}

impl CouchbaseBackend {
    pub(crate) async fn rows(&self, place: Place, scan: Scan) -> Result<ScanResult> {
        let sorted = sorted(&scan);
        let Some(kv) = self.open(&place).await? else {
            return Ok(ScanResult {
                runs: vec![SortedRun { batches: stream::empty().boxed(), sorted }],
                exact: true,
            });
        };
        let after = scan.after.as_ref().filter(|_| is_by_key(&scan));
        let mut cursor = Cursor {
            backend: self.clone(),
            kv,
            ids: VecDeque::new(),
            reached: after.map(|after| keys::id(&after.key)).filter(|id| keys::is_ordered(id)),
            has_all_ids: false,
            asks_only_for_ids: false,
            batch: scan
                .wanted
                .filter(|_| is_by_key(&scan))
                .unwrap_or(IN_FLIGHT)
                .clamp(1, IN_FLIGHT),
            scan: Arc::new(scan),
        };
        // Now rather than on the first poll, because this call is the one that gets a retry.
        cursor.find_ids().await?;
        let batches = stream::try_unfold(cursor, Cursor::next_batch).boxed();
        Ok(ScanResult { runs: vec![SortedRun { batches, sorted }], exact: true })
    }

    /// The rows of a query on one collection, which has none if it has been dropped.
    pub(crate) async fn select(
        &self,
        place: &Place,
        statement: &Statement,
    ) -> Result<Vec<Value>, QueryError> {
        match self.rest.query_anywhere(statement).await {
            Err(failure) if failure.lacks_keyspace() && self.rest.has(place).await == Ok(false) => {
                self.sdk.forget_scope_of(place);
                Ok(Vec::new())
            }
            Err(failure) if failure.lacks_keyspace() || failure.lacks_index() => {
                self.rest.query(statement).await
            }
            answer => Ok(answer?.1.results),
        }
    }

    async fn ids(&self, place: &Place, statement: &Statement) -> Result<Vec<String>> {
        let rows =
            self.select(place, statement).await.map_err(|failure| unplanned(place, failure))?;
        Ok(rows.iter().filter_map(|row| row["id"].as_str()).map(str::to_owned).collect())
    }

    pub(crate) async fn explanation(&self, place: &Place, scan: &Scan) -> Result<Explanation> {
        let (native, index) = match source(place, scan, None) {
            Source::Named(ids) => (format!("key-value reads of {} ids", ids.len()), None),
            Source::Query(statement) | Source::Page(statement) => {
                let explain =
                    Statement { text: format!("EXPLAIN {}", statement.text), ..statement.clone() };
                let plan = self
                    .select(place, &explain)
                    .await
                    .map_err(|failure| unplanned(place, failure))?;
                let index = match plan.iter().find_map(scanned_index) {
                    Some(name) => Some(self.describe_index(place, name).await),
                    None => None,
                };
                (format!("{} {}", statement.text, Value::from(statement.fields)), index)
            }
        };
        Ok(Explanation { index, native, exact: true, sorted: sorted(scan) })
    }
}

fn unplanned(place: &Place, failure: QueryError) -> Error {
    if !failure.lacks_index() {
        return failure.into();
    }
    Error::new(
        ErrorKind::NotFound,
        format!(
            "Couchbase has no index of {place} that can answer this query; declare the collection, and `lockstead apply` builds its primary index"
        ),
    )
}

/// The first secondary index in a query plan.
fn scanned_index(plan: &Value) -> Option<&str> {
    match plan {
        _ if plan["#operator"].as_str().is_some_and(|name| name.starts_with("IndexScan")) => {
            plan["index"].as_str().filter(|name| *name != lockstead_core::seam::KEY_INDEX)
        }
        Value::Object(fields) => fields.values().find_map(scanned_index),
        Value::Array(items) => items.iter().find_map(scanned_index),
        _ => None,
    }
}

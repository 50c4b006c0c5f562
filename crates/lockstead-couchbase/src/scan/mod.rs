//! Scans. A query finds the ids, and the data service supplies the documents, because it returns
//! their text unchanged and knows whether a transaction has staged them.

pub(crate) mod condition;
mod count;
mod cursor;
mod select;

use std::sync::Arc;

use futures_util::{StreamExt, future::try_join_all, stream};
use lockstead_core::{
    Error, ErrorKind, Key, Result,
    seam::{Explanation, Filter, Scan, ScanResult, Sorted, SortedRun, Span, Subject},
};
use serde_json::Value;

use self::{
    cursor::{Cursor, Seen},
    select::{Mark, Walk},
};
use crate::{
    CouchbaseBackend, keys,
    place::Place,
    query::{QueryError, Statement},
};

/// Each side is a query of its own, so a longer `OR` stays whole.
const MAX_SIDES: usize = 8;

/// The ids, if the scan names its documents.
fn named_ids(place: &Place, scan: &Scan) -> Option<Vec<String>> {
    let named = |span: &Span| match span {
        Span::Point(key) => Some(keys::id(place, &Key::stored(key.clone()))),
        _ => None,
    };
    scan.spans_of(&Subject::Key)?.iter().map(named).collect()
}

/// How much of a scan's order a walk by id follows.
fn sorted_by_id(scan: &Scan) -> Sorted {
    if scan.order.is_some() && scan.deciding_terms().is_empty() {
        Sorted::Fully
    } else {
        Sorted::Leading(0)
    }
}

/// A scan for each side of an `OR`, for which the planner would read one index from end to end.
fn sides(scan: &Scan) -> Vec<Scan> {
    let mut conjuncts = scan.filter.conjuncts().to_vec();
    let is_short_or = |filter: &Filter| matches!(filter, Filter::Any(sides) if (2..=MAX_SIDES).contains(&sides.len()));
    let Some(Filter::Any(sides)) =
        conjuncts.iter().position(is_short_or).map(|or| conjuncts.remove(or))
    else {
        return vec![scan.clone()];
    };
    let with = |side: &Filter| Filter::All([side.conjuncts(), &conjuncts].concat());
    sides.iter().map(|side| Scan { filter: with(side), ..scan.clone() }).collect()
}

/// One statement's part of a scan.
struct Part {
    scan: Arc<Scan>,
    walk: Walk,
    sorted: Sorted,
    start: Option<Mark>,
}

fn parts(place: &Place, whole: &Scan) -> Vec<Part> {
    let of_side = |side: Scan| {
        let scan = Arc::new(side);
        let part =
            move |(walk, sorted, start)| Part { scan: Arc::clone(&scan), walk, sorted, start };
        walks(place, whole).into_iter().map(part)
    };
    sides(whole).into_iter().flat_map(of_side).collect()
}

/// The walks that make up a scan, each with how much of the order it follows and where it starts.
/// The server sorts only where that lets it stop early.
fn walks(place: &Place, scan: &Scan) -> Vec<(Walk, Sorted, Option<Mark>)> {
    let (places, terms): (Vec<_>, Vec<_>) =
        scan.deciding_terms().into_iter().map(|(at, term)| (at, term.clone())).unzip();
    let start = scan.after.as_ref().and_then(|after| Mark::of_position(place, after, &places));
    if terms.is_empty() || scan.wanted.is_none() {
        let sorted = sorted_by_id(scan);
        return vec![(Walk::default(), sorted, start.filter(|_| sorted == Sorted::Fully))];
    }
    vec![
        (Walk { terms: terms.clone(), ..Walk::default() }, Sorted::Fully, start),
        (Walk { irregular_in: terms, ..Walk::default() }, Sorted::Leading(0), None),
    ]
}

impl CouchbaseBackend {
    pub(crate) async fn rows(&self, place: Place, scan: Scan) -> Result<ScanResult> {
        let Some(kv) = self.open(&place).await? else {
            let nothing = SortedRun { batches: stream::empty().boxed(), sorted: Sorted::Fully };
            return Ok(ScanResult { runs: vec![nothing], exact: true });
        };
        let scan = Arc::new(scan);
        let run = |cursor, sorted| SortedRun {
            batches: stream::try_unfold(cursor, Cursor::next_batch).boxed(),
            sorted,
        };
        if let Some(ids) = named_ids(&place, &scan) {
            let cursor = Cursor::new(self, &kv, &scan, Walk::default(), None).of_ids(ids);
            return Ok(ScanResult { runs: vec![run(cursor, sorted_by_id(&scan))], exact: true });
        }
        let parts = parts(&place, &scan);
        let seen = (parts.len() > 1).then(Seen::default);
        // Now rather than on the first poll, because this call is the one that gets a retry.
        let starts = parts.into_iter().map(|Part { scan, walk, sorted, start }| {
            let cursor = Cursor::new(self, &kv, &scan, walk, seen.clone());
            async move { Ok::<_, Error>(run(cursor.start_after(start).await?, sorted)) }
        });
        Ok(ScanResult { runs: try_join_all(starts.collect::<Vec<_>>()).await?, exact: true })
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

    /// A [select](Self::select) that needs an index.
    async fn select_indexed(&self, place: &Place, statement: &Statement) -> Result<Vec<Value>> {
        self.select(place, statement).await.map_err(|failure| unplanned(place, failure))
    }

    pub(crate) async fn explanation(&self, place: &Place, scan: &Scan) -> Result<Explanation> {
        if let Some(ids) = named_ids(place, scan) {
            let native = format!("key-value reads of {} ids", ids.len());
            return Ok(Explanation {
                index: None,
                native,
                exact: true,
                sorted: sorted_by_id(scan),
            });
        }
        let parts = parts(place, scan);
        let mut native = Vec::new();
        let mut index = None;
        for Part { scan, walk, .. } in &parts {
            let statement = walk.page(place, scan, None, scan.wanted.unwrap_or(cursor::FIRST_PAGE));
            let explain =
                Statement { text: format!("EXPLAIN {}", statement.text), ..statement.clone() };
            if native.is_empty()
                && let Some(name) =
                    self.select_indexed(place, &explain).await?.iter().find_map(scanned_index)
            {
                index = Some(self.describe_index(place, name).await);
            }
            native.push(format!("{} {}", statement.text, Value::from(statement.fields)));
        }
        let sorted = parts.first().map_or(Sorted::Fully, |part| part.sorted);
        Ok(Explanation { index, native: native.join("\n"), exact: true, sorted })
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

//! Running a scan: one snapshot, read at once if only a few documents are wanted, and otherwise on
//! a thread that hands over a batch at a time.

use std::sync::Arc;

use futures_util::{StreamExt, stream, stream::BoxStream};
use lockstead_core::{
    CollectionName, Document, Error, FieldPath, Namespace, Result,
    seam::{Explanation, Scan, ScanResult, Sorted, SortedRun, Tallies},
};
use rusqlite::{Connection, Row, params};
use tokio::sync::{mpsc, oneshot};

use crate::{
    access::{self, Access, Route},
    catalog::{Collection, Index},
    documents::document,
    error::SqlResult,
    monitor::LogLength,
    pager::{BATCH_BYTES, BATCH_ROWS, PageRequest, Pager, ScanBatch},
    pool::Purpose,
    readers::Readers,
    spool::Paged,
    tally::Counter,
};

type Target = (Namespace, CollectionName, Scan);

pub(crate) async fn start(
    readers: &Arc<Readers>,
    namespace: Namespace,
    name: CollectionName,
    scan: Scan,
) -> Result<ScanResult> {
    let few = scan.wanted.filter(|wanted| scan.keeps_all && *wanted <= BATCH_ROWS);
    let target = Arc::new((namespace, name, scan));
    if let Some(wanted) = few
        && let target = Arc::clone(&target)
        && let Some(documents) =
            readers.read(move |connection| read_few(connection, &target, wanted)).await?
    {
        let batches = stream::iter([Ok(documents)]).boxed();
        return Ok(ScanResult {
            runs: vec![SortedRun { batches, sorted: Sorted::Fully }],
            exact: true,
        });
    }
    let produce =
        |connection: &Connection, collection, access: &Access<'_>, pager: &mut Pager<_>| {
            read(connection, collection, access, |row| Ok(pager.push(document(row)?)?))
        };
    let Streamed { batches, exact, sorted } = stream_all(readers, target, produce).await?;
    Ok(ScanResult { runs: vec![SortedRun { batches, sorted }], exact })
}

/// The tallies of a scan, unless it would find documents that do not match.
pub(crate) async fn tally(
    readers: &Readers,
    target: Target,
    fields: &[FieldPath],
) -> Result<Option<Tallies>> {
    let fields: Arc<[FieldPath]> = fields.into();
    let produce =
        move |connection: &Connection, collection, access: &Access<'_>, pager: &mut Pager<_>| {
            let mut counter = Counter::new(&fields);
            if access.exact {
                read(connection, collection, access, |row| counter.count(row, pager))?;
            }
            counter.hand_over(pager).map(drop)
        };
    let Streamed { batches, exact, .. } = stream_all(readers, target.into(), produce).await?;
    Ok(exact.then(|| Tallies(batches)))
}

/// Reads what an access finds in a collection into a pager.
trait Produce<T>:
    Fn(&Connection, i64, &Access<'_>, &mut Pager<T>) -> SqlResult<()> + Clone + Send + 'static
{
}

impl<T, F> Produce<T> for F where
    F: Fn(&Connection, i64, &Access<'_>, &mut Pager<T>) -> SqlResult<()> + Clone + Send + 'static
{
}

struct Streamed<T> {
    batches: BoxStream<'static, Result<Vec<T>>>,
    exact: bool,
    sorted: Sorted,
}

/// The whole answer, if it is simply the first few documents of a walk.
fn read_few(
    connection: &Connection,
    target: &Target,
    wanted: usize,
) -> SqlResult<Option<Vec<Document>>> {
    at_snapshot(connection, target, |collection, access| {
        if !access.exact
            || access.sorted != Sorted::Fully
            || matches!(access.route, Route::Gather(_))
        {
            return Ok(None);
        }
        let mut documents = Vec::with_capacity(wanted);
        let mut bytes = 0;
        read(connection, collection, access, |row| {
            let document = document(row)?;
            bytes += document.body.as_str().len();
            documents.push(document);
            Ok(documents.len() < wanted && bytes < BATCH_BYTES)
        })?;
        Ok((bytes < BATCH_BYTES).then_some(documents))
    })
}

/// Plans a scan and runs `read` on the same snapshot. A missing collection gives the default.
fn at_snapshot<T: Default>(
    connection: &Connection,
    (namespace, name, scan): &Target,
    read: impl FnOnce(i64, &Access<'_>) -> SqlResult<T>,
) -> SqlResult<T> {
    connection.prepare_cached("BEGIN")?.execute([])?;
    let value = match Collection::find(connection, namespace, name)? {
        Some(collection) => read(collection.id, &access::choose(&collection.indexes, scan))?,
        None => T::default(),
    };
    connection.prepare_cached("COMMIT")?.execute([])?;
    Ok(value)
}

async fn stream_all<T: Paged>(
    readers: &Readers,
    target: Arc<Target>,
    produce: impl Produce<T>,
) -> Result<Streamed<T>> {
    let mut may_wait = true;
    let (ScanBatch { items, exact, sorted, is_last }, requests) = loop {
        if let (Some(first), requests) =
            spawn(readers, Arc::clone(&target), may_wait, produce.clone()).await?
        {
            break (first, requests);
        }
        let mut status = readers.pool.status.subscribe();
        let _ = status.wait_for(|now| now.log != LogLength::Draining || now.closed.is_some()).await;
        may_wait = false;
    };
    let rest = stream::try_unfold((!is_last).then_some(requests), async |requests| {
        let Some(requests) = requests else { return Ok(None) };
        let (request, page) = oneshot::channel();
        let _ = requests.send(request).await;
        let page = page.await.unwrap_or(Ok(None))?.ok_or_else(Error::shut_down)?;
        Ok(Some((page.items, (!page.is_last).then_some(requests))))
    });
    let batches = stream::iter([Ok(items)]).chain(rest).boxed();
    Ok(Streamed { batches, exact, sorted })
}

/// Starts a scan's thread. Returns its first answer, and where to ask for more.
async fn spawn<T: Paged>(
    readers: &Readers,
    target: Arc<Target>,
    may_wait: bool,
    produce: impl Produce<T>,
) -> Result<(Option<ScanBatch<T>>, mpsc::Sender<PageRequest<T>>)> {
    let (request, first) = oneshot::channel();
    let (requests, inbox) = mpsc::channel(1);
    let pool = Arc::clone(&readers.pool);
    let rows = target.2.wanted.unwrap_or(BATCH_ROWS).clamp(1, BATCH_ROWS);
    let mut pager = Pager::new(Arc::clone(&pool), request, inbox, rows, may_wait);
    let scan = move || {
        let scanned = pool.read(Purpose::Scan, |connection| {
            at_snapshot(connection, &target, |collection, access| {
                pager.exact = access.exact;
                pager.sorted = access.sorted;
                produce(connection, collection, access, &mut pager)
            })
        });
        pager.finish(scanned);
    };
    readers.spawn_scan(scan).await?;
    Ok((first.await.map_err(|_| Error::shut_down())??, requests))
}

pub(crate) fn explain(indexes: &[Index], scan: &Scan) -> Explanation {
    let access = access::choose(indexes, scan);
    let index = match access.route {
        Route::Keys => None,
        Route::Walk(index) | Route::Gather(index) => Some(index.spec.to_string()),
    };
    let ranges = access.ranges.len();
    let native =
        format!("{} -- {ranges} range{}", statement(&access), if ranges == 1 { "" } else { "s" });
    Explanation { index, native, exact: access.exact, sorted: access.sorted }
}

fn statement(access: &Access<'_>) -> String {
    let select = match access.route {
        Route::Keys => {
            "SELECT key_json, revision, body FROM documents \
             WHERE collection = ? AND key >= ? AND key < ? ORDER BY key"
        }
        Route::Walk(_) => {
            "SELECT key_json, revision, body FROM entries CROSS JOIN documents ON id = document \
             WHERE idx = ? AND entry >= ? AND entry < ? ORDER BY entry"
        }
        // Only ids are sorted, and SQLite spills them to disk if there are many.
        Route::Gather(_) => {
            "SELECT id FROM documents WHERE id IN (SELECT document FROM json_each(?2) AS range \
             CROSS JOIN entries ON idx = ?1 AND entry >= unhex(range.value ->> 0) \
             AND entry < unhex(range.value ->> 1)) ORDER BY key"
        }
    };
    [select, if access.backwards { " DESC" } else { "" }].concat()
}

/// Gives the row of each [`document`] to `wants_more` until it says no.
fn read(
    connection: &Connection,
    collection: i64,
    access: &Access<'_>,
    mut wants_more: impl FnMut(&Row<'_>) -> SqlResult<bool>,
) -> SqlResult<()> {
    let mut select = connection.prepare_cached(&statement(access))?;
    let owner = match access.route {
        Route::Keys => collection,
        Route::Walk(index) => index.id,
        Route::Gather(index) => {
            let ranges =
                access.ranges.iter().map(|(low, high)| vec![hex::encode(low), hex::encode(high)]);
            let mut ids = select
                .query(params![index.id, serde_json::Value::from_iter(ranges).to_string()])?;
            let mut fetch = connection
                .prepare_cached("SELECT key_json, revision, body FROM documents WHERE id = ?")?;
            while let Some(id) = ids.next()? {
                if !fetch.query_row([id.get::<_, i64>(0)?], |row| Ok(wants_more(row)))?? {
                    break;
                }
            }
            return Ok(());
        }
    };
    let mut ranges: Vec<_> = access.ranges.iter().collect();
    if access.backwards {
        ranges.reverse();
    }
    for (low, high) in ranges {
        let mut rows = select.query(params![owner, low, high])?;
        while let Some(row) = rows.next()? {
            if !wants_more(row)? {
                return Ok(());
            }
        }
    }
    Ok(())
}

//! Making a `SELECT`'s rows from documents, with lockstead-core's evaluator.

use std::sync::Arc;

use lockstead_core::{
    Document, MemoryAccount, Result,
    query::{Meter, Query, Reducer, Reduction, Row},
    value,
};
use serde_json::Value;

use super::{Refusal, values};

/// Filters, groups, sorts, cuts and projects some [views](values::view).
pub(super) fn evaluate<'a>(
    mut query: Query,
    documents: impl DoubleEndedIterator<Item = &'a Document>,
) -> Result<Vec<Value>, Refusal> {
    query.expressions().for_each(values::read_from_view);
    let (offset, limit) = query.window().map_err(Refusal::syntax)?;
    let window = (offset as usize, limit.map_or(usize::MAX, |limit| limit as usize));
    // Without an order, the server promises none.
    let documents = documents.rev();
    let rows = match Reduction::of(&mut query).map_err(Refusal::syntax)? {
        Some(reduction) => reduced(&query, reduction, documents, window),
        None => projected(&query, documents, window),
    };
    let rows = rows.map_err(|error| Refusal::new(5010, error.to_string()))?;
    Ok(rows.into_iter().map(values::result).collect())
}

fn projected<'a>(
    query: &Query,
    documents: impl Iterator<Item = &'a Document>,
    (offset, limit): (usize, usize),
) -> Result<Vec<Value>> {
    let mut kept = Vec::new();
    for document in documents {
        let row = Row::new(document)?;
        if query.filter.as_ref().map_or(Ok(true), |filter| row.satisfies(filter))? {
            kept.push((place(query, row)?, row));
        }
    }
    kept.sort_by(|(a, _), (b, _)| a.cmp(b));
    kept.iter().skip(offset).take(limit).map(|(_, row)| row.project(&query.projection)).collect()
}

/// Bytes that sort in the query's order.
fn place(query: &Query, row: Row<'_>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (term, found) in query.order.iter().zip(row.sort_values(&query.order)?) {
        let start = bytes.len();
        value::append_sort_bytes(found.as_ref(), &mut bytes);
        bytes[start..].iter_mut().filter(|_| term.descending).for_each(|byte| *byte = !*byte);
    }
    Ok(bytes)
}

fn reduced<'a>(
    query: &Query,
    reduction: Reduction,
    documents: impl Iterator<Item = &'a Document>,
    (offset, limit): (usize, usize),
) -> Result<Vec<Value>> {
    let filter = reduction.document_filter.clone();
    let memory = MemoryAccount::default().empty();
    let mut reducer = Reducer::new(Arc::new(reduction), None, usize::MAX, memory);
    for document in documents {
        if filter.as_ref().map_or(Ok(true), |filter| Row::new(document)?.satisfies(filter))? {
            reducer.add(document, 1, &Meter::default())?;
        }
    }
    reducer.finish(Meter::default)?;
    let mut rows = Vec::from_iter(std::iter::from_fn(|| reducer.pop()));
    if query.order.is_empty() {
        rows.reverse();
    }
    let window = rows.iter().skip(offset).take(limit);
    Ok(window.map(|row| serde_json::from_str(&row.json).unwrap()).collect())
}

//! `SELECT` and `EXPLAIN`.

use std::sync::Arc;

use lockstead_core::{
    Document,
    query::{Query, Row},
    value,
};
use regex::Captures;
use serde_json::{Value, json};

use super::{Answer, Refusal, Request, syntax, values};
use crate::couchbase_sim::state::{Cluster, Item};

fn query(request: &Request<'_>, parts: &Captures<'_>, what: &str) -> Result<Query, Refusal> {
    let tail = parts.name("tail").map_or("", |tail| tail.as_str());
    values::parsed(request, &format!("SELECT {what} FROM c AS {}{tail}", &parts["alias"]))
}

/// Filters, sorts, cuts and projects. Each row comes with its document's CAS.
fn evaluate<'a>(
    query: &Query,
    documents: impl Iterator<Item = (&'a Document, u64)>,
) -> Result<Vec<(Value, u64)>, Refusal> {
    let row = |document| Row::new(document).unwrap();
    let mut kept: Vec<_> = documents
        .filter(|(document, _)| {
            query.filter.as_ref().is_none_or(|filter| row(*document).satisfies(filter).unwrap())
        })
        .collect();
    if lockstead_core::query::Reduction::of(&mut query.clone()).map_err(syntax)?.is_some() {
        return Err(syntax("the simulator does not count"));
    }
    // Without an order, the server promises none.
    kept.reverse();
    kept.sort_by_cached_key(|(document, _)| {
        let mut bytes = Vec::new();
        for (term, found) in
            query.order.iter().zip(row(*document).sort_values(&query.order).unwrap())
        {
            let start = bytes.len();
            value::append_sort_bytes(found.as_ref(), &mut bytes);
            bytes[start..].iter_mut().filter(|_| term.descending).for_each(|byte| *byte = !*byte);
        }
        bytes
    });
    let (offset, limit) = query.window().map_err(syntax)?;
    let window = kept
        .into_iter()
        .skip(offset as usize)
        .take(limit.map_or(usize::MAX, |limit| limit as usize));
    Ok(window
        .map(|(document, cas)| {
            (values::result(row(document).project(&query.projection).unwrap()), cas)
        })
        .collect())
}

pub(super) fn catalog(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let rows = cluster.index_catalog(request.user);
    let documents: Vec<_> =
        rows.iter().rev().map(|row| values::view("", row.to_string().as_bytes())).collect();
    let rows = evaluate(
        &query(request, parts, &parts["what"])?,
        documents.iter().map(|document| (document, 0)),
    )?;
    Ok(rows.into_iter().map(|(row, _)| row).collect::<Vec<_>>().into())
}

pub(super) fn select(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let path = cluster.keyspace(request, &parts["keyspace"], &["query_select"])?;
    // The evaluator knows no CAS, so it may only be the first result.
    let after_cas = parts["what"].strip_prefix(&format!("META({}).cas, ", &parts["alias"]));
    let query = query(request, parts, after_cas.unwrap_or(&parts["what"]))?;

    let mut items: Vec<(String, Arc<Item>)> = Vec::new();
    if parts.name("keys").is_some() {
        for id in request.keys(parts)? {
            items.extend(cluster.fetch(request, &path, &id)?.map(|item| (id, item)));
        }
    } else if request.text("txid").is_some() {
        return Err(syntax("the simulator does not scan within a transaction"));
    } else {
        let collection = cluster.collections.get_mut(&path).unwrap();
        let filter = query.filter.as_ref();
        let eligible = collection.indexes.iter().filter(|index| index.is_eligible(filter));
        let index =
            eligible.max_by_key(|index| (index.usefulness(filter), usize::MAX - index.keys.len()));
        let index = index.ok_or_else(|| {
            (4000, format!("No index available on keyspace {}", &parts["keyspace"]))
        })?;
        if parts.name("explain").is_some() {
            let scan = json!({"#operator": if index.keys.is_empty() { "PrimaryScan3" } else { "IndexScan3" }, "index": index.name});
            return Ok(vec![json!({"plan": {"#operator": "Sequence", "~children": [scan]}})].into());
        }
        // The indexes are always one query behind, unless it waits for them.
        let mut believed = std::mem::take(&mut collection.unindexed);
        match request.text("scan_consistency") {
            Some("request_plus") => believed.clear(),
            None | Some("not_bounded") => {}
            Some(other) => return Err((1065, format!("unrecognised scan consistency {other}"))),
        }
        let current = collection.items.iter().filter(|(id, _)| !believed.contains_key(*id));
        items.extend(current.map(|(id, item)| (id.clone(), Arc::clone(item))));
        items.extend(believed.into_iter().filter_map(|(id, item)| Some((id, item?))));
    }
    let documents = items
        .iter()
        .map(|(id, item)| (item.view.get_or_init(|| values::view(id, &item.bytes)), item.cas));
    let with_cas = |(mut row, cas): (Value, u64)| {
        if after_cas.is_some() {
            row["cas"] = cas.into();
        }
        row
    };
    Ok(evaluate(&query, documents)?.into_iter().map(with_cas).collect::<Vec<_>>().into())
}

//! `SELECT` and `EXPLAIN`: finding the documents that a statement reads.

use std::sync::Arc;

use lockstead_core::query::{Expr, Query};
use regex::Captures;
use serde_json::{Value, json};

use super::{Answer, Refusal, Request, evaluate::evaluate, keyspace, values};
use crate::couchbase_sim::{
    Version,
    indexes::Index,
    nodes::VBUCKETS,
    state::{Cluster, Item, Path},
};

/// The statement as lockstead-core reads it. Without an alias, the keyspace's last name is one.
fn query(request: &Request<'_>, parts: &Captures<'_>, last_name: &str) -> Result<Query, Refusal> {
    let alias = parts.name("alias").map_or(last_name, |alias| alias.as_str().trim_matches('`'));
    let tail = parts.name("tail").map_or("", |tail| tail.as_str());
    values::parsed(request, &format!("SELECT {} FROM c AS `{alias}`{tail}", &parts["what"]))
}

pub(super) fn catalog(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let rows = cluster.index_catalog(request.user);
    let documents: Vec<_> =
        rows.iter().rev().map(|row| values::view("", row.to_string().as_bytes(), 0)).collect();
    evaluate(query(request, parts, "indexes")?, documents.iter()).map(Answer::from)
}

pub(super) fn select(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let path = cluster.keyspace(request, &parts["keyspace"], &["query_select"])?;
    let query = query(request, parts, keyspace::names(&parts["keyspace"]).last().unwrap())?;
    let is_explain = parts.name("explain").is_some();
    let explained = |scan: Value| {
        Ok(vec![json!({"plan": {"#operator": "Sequence", "~children": [scan]}})].into())
    };

    let mut items: Vec<(String, Arc<Item>)> = Vec::new();
    if parts.name("keys").is_some() {
        if is_explain {
            return explained(json!({"#operator": "KeyScan"}));
        }
        for id in request.keys(parts)? {
            items.extend(cluster.fetch(request, &path, &id)?.map(|item| (id, item)));
        }
    } else if request.text("txid").is_some() {
        return Err(Refusal::syntax("the simulator does not scan within a transaction"));
    } else {
        let index = cluster.plan(request, &path, query.filter.as_ref())?;
        if is_explain {
            let is_primary = index.is_none_or(|index| index.keys.is_empty());
            return explained(json!({
                "#operator": if is_primary { "PrimaryScan3" } else { "IndexScan3" },
                "index": index.map_or("#sequentialscan", |index| &index.name),
                "using": if index.is_some() { "gsi" } else { "sequentialscan" },
            }));
        }
        let is_reachable = |node: &usize| cluster.nodes[*node].is_running;
        if index.is_some_and(|index| !index.nodes.iter().any(is_reachable)) {
            return Err(Refusal::new(5000, "no node that has the index can be reached"));
        }
        let is_sequential = index.is_none();
        items = cluster.scan(request, &path, is_sequential)?;
    }
    // The service reads with plain gets, which hide a locked document's CAS.
    let collection = &cluster.collections[&path];
    for (id, item) in items.iter_mut().filter(|(id, _)| collection.lock_on(id).is_some()) {
        *item = Arc::new(item.with_cas(collection.shown_cas(id, item)));
    }
    let documents = items
        .iter()
        .map(|(id, item)| item.view.get_or_init(|| values::view(id, &item.bytes, item.cas)));
    let rows = evaluate(query, documents)?;
    cluster.calls.rows_returned += rows.len();
    Ok(rows.into())
}

impl Cluster {
    /// The index that a query uses, or `None` for a sequential scan.
    fn plan(
        &self,
        request: &Request<'_>,
        path: &Path,
        filter: Option<&Expr>,
    ) -> Result<Option<&Index>, Refusal> {
        let indexes = &self.collections[path].indexes;
        let eligible = indexes.iter().filter(|index| index.is_eligible(filter));
        let best =
            eligible.max_by_key(|index| (index.usefulness(filter), usize::MAX - index.keys.len()));
        if best.is_some() {
            return Ok(best);
        }
        if self.faults.version == Version::V7_6 {
            return self.require(request, "query_use_sequential_scans", path).map(|()| None);
        }
        let message = match indexes.iter().find(|index| index.keys.is_empty()) {
            Some(primary) => format!("Primary index {} not online.", primary.name),
            None => format!(
                "No index available on keyspace `default`:`{}` that matches your query.",
                path.join("`.`")
            ),
        };
        Err(Refusal::new(4000, message))
    }

    /// Every document of a collection, as a scan finds it.
    fn scan(
        &mut self,
        request: &Request<'_>,
        path: &Path,
        is_sequential: bool,
    ) -> Result<Vec<(String, Arc<Item>)>, Refusal> {
        let waits = match request.text("scan_consistency") {
            Some("request_plus") => true,
            None | Some("not_bounded") => false,
            Some(other) => {
                return Err(Refusal::new(1065, format!("unrecognised scan consistency {other}")));
            }
        };
        if !(0..VBUCKETS).all(|vbucket| self.is_available(&path[0], vbucket)) {
            return Err(Refusal::unreachable_data());
        }
        if is_sequential {
            self.calls.note("sequential scan".into());
        }
        // The indexes are always one query behind, unless it waits for them.
        let collection = self.collections.get_mut(path).unwrap();
        let mut believed = std::mem::take(&mut collection.unindexed);
        if waits || is_sequential {
            believed.clear();
        }
        let current = collection.items.iter().filter(|(id, _)| !believed.contains_key(*id));
        let mut items = Vec::from_iter(current.map(|(id, item)| (id.clone(), Arc::clone(item))));
        items.extend(believed.into_iter().filter_map(|(id, item)| Some((id, item?))));
        Ok(items)
    }
}

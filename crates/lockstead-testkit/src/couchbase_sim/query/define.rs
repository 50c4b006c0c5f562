//! `CREATE INDEX`, `BUILD INDEX` and `DROP INDEX`.

use std::{collections::VecDeque, time::Instant};

use lockstead_core::query::Expr;
use regex::Captures;
use serde::Deserialize;

use super::{Answer, Refusal, Request, values};
use crate::couchbase_sim::{
    Build,
    indexes::{BEHIND, Index, Phase},
    state::Cluster,
};

const ROLES: &[&str] = &["query_manage_index"];

/// An index's `WITH` clause.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    defer_build: bool,
    num_replica: usize,
}

/// The indexer's errors all reach the client as text under one code.
fn indexer_error(operation: &str, cause: impl std::fmt::Display) -> Refusal {
    Refusal::new(5000, format!("GSI {operation} - cause: {cause}"))
}

fn not_found(name: &str) -> Refusal {
    Refusal::new(12016, format!("Index Not Found - cause: GSI index {name} not found."))
}

/// The nodes for a new index.
fn place(cluster: &Cluster, replicas: usize) -> Result<Vec<usize>, String> {
    if replicas > 0 && !cluster.faults.is_enterprise {
        return Err("Index Replica not supported in non-Enterprise Edition".to_owned());
    }
    cluster.index_nodes().get(..=replicas).map(Vec::from).ok_or_else(|| {
        format!("Fails to create index.  Cannot find enough indexer node for replica.  numReplica={replicas}.")
    })
}

fn expression(request: &Request<'_>, text: &str) -> Result<Expr, Refusal> {
    let text = text.replace("self.`", "`");
    let query =
        values::parsed(request, &format!("SELECT 1 FROM c AS `the document` WHERE {text}"))?;
    query.filter.ok_or_else(|| Refusal::syntax("an expression is missing"))
}

fn key(request: &Request<'_>, text: &str) -> Result<Expr, Refusal> {
    let array = text
        .strip_prefix("DISTINCT ARRAY ")
        .and_then(|rest| rest.strip_suffix(" END")?.split_once(" FOR "));
    match array {
        Some((element, binding)) => {
            expression(request, &format!("ANY {binding} SATISFIES {element} END"))
        }
        None => expression(request, text),
    }
}

/// Starts a build of the named indexes, or puts them behind the collection's running one.
fn start(indexes: &mut [Index], names: &[&str], operation: &str) -> Result<Answer, Refusal> {
    let is_busy = indexes.iter().any(Index::is_building);
    for index in indexes
        .iter_mut()
        .filter(|index| names.contains(&&*index.name) && index.phase == Phase::Deferred)
    {
        index.phase = if is_busy { Phase::Behind } else { Phase::Building(Instant::now()) };
    }
    if is_busy { Err(indexer_error(operation, BEHIND)) } else { Ok(Answer::default()) }
}

pub(super) fn create(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let path = cluster.keyspace(request, &parts["keyspace"], ROLES)?;
    let part = |name| parts.name(name).map(|found| found.as_str());
    let fields = part("fields").unwrap_or_default();
    let ends_with_id = fields.ends_with(", META().id");
    let includes_missing = fields.contains(" INCLUDE MISSING");
    let fields = fields.trim_end_matches(", META().id").replace(" INCLUDE MISSING", "");
    let keys = fields.split_terminator(", ").map(|text| key(request, text));
    let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
    if keys.is_empty() != part("name").is_none()
        || keys.iter().filter(|key| matches!(key, Expr::Loop(_))).count() > 1
    {
        return Err(Refusal::syntax(
            "only a secondary index has keys, and at most one is an array",
        ));
    }
    let name = part("name").unwrap_or("#primary");
    let condition = part("condition").map(|text| expression(request, text)).transpose()?;
    if cluster.collections[&path].indexes.iter().any(|index| index.name == name) {
        return Err(Refusal::new(4300, format!("The index {name} already exists.")));
    }
    let operation = if keys.is_empty() { "CreatePrimaryIndex()" } else { "CreateIndex()" };
    let options: Options = serde_json::from_str(part("with").unwrap_or("{}"))
        .map_err(|e| indexer_error(operation, format!("Invalid parameters in with-clause: {e}")))?;
    let nodes = place(cluster, options.num_replica).map_err(|e| indexer_error(operation, e))?;
    let reply = cluster.faults.index_replies.pop_front();
    if let Some((message, false)) = reply {
        return Err(Refusal::new(5000, message));
    }
    let build = cluster
        .faults
        .builds
        .get_mut(name)
        .and_then(VecDeque::pop_front)
        .unwrap_or_else(|| cluster.faults.usual_build.clone());
    let is_scheduled = build == Build::Queued;
    let indexes = &mut cluster.collections.get_mut(&path).unwrap().indexes;
    indexes.push(Index {
        name: name.to_owned(),
        statement: parts[0].to_owned(),
        keys,
        includes_missing,
        ends_with_id,
        condition,
        build,
        phase: Phase::Deferred,
        replicas: options.num_replica,
        nodes,
    });
    let started = if options.defer_build {
        Ok(Answer::default())
    } else {
        start(indexes, &[name], operation)
    };
    match reply {
        Some((message, _)) => Err(Refusal::new(5000, message)),
        // An acceptance, in the form of an error.
        None if is_scheduled => {
            Err(indexer_error(operation, "The index is scheduled for background creation."))
        }
        None => started,
    }
}

pub(super) fn build(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let path = cluster.keyspace(request, &parts["keyspace"], ROLES)?;
    let indexes = &mut cluster.collections.get_mut(&path).unwrap().indexes;
    let names = Vec::from_iter(parts["names"].split("`, `"));
    if let Some(name) = names.iter().find(|name| {
        !indexes.iter().any(|index| index.name == **name && index.build != Build::Queued)
    }) {
        return Err(not_found(name));
    }
    start(indexes, &names, "BuildIndexes")
}

pub(super) fn drop(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let path = cluster.keyspace(request, &parts["keyspace"], ROLES)?;
    let indexes = &mut cluster.collections.get_mut(&path).unwrap().indexes;
    let name = &parts["name"];
    let place =
        indexes.iter().position(|index| index.name == name).ok_or_else(|| not_found(name))?;
    indexes.remove(place);
    Ok(Answer::default())
}

//! `CREATE INDEX`, `BUILD INDEX` and `DROP INDEX`.

use std::{collections::VecDeque, time::Instant};

use lockstead_core::query::Expr;
use regex::Captures;

use super::{Answer, Refusal, Request, syntax, values};
use crate::couchbase_sim::{
    Build,
    indexes::{Index, Phase},
    state::Cluster,
};

const ROLES: &[&str] = &["query_manage_index"];

fn expression(request: &Request<'_>, text: &str) -> Result<Expr, Refusal> {
    let query =
        values::parsed(request, &format!("SELECT 1 FROM c AS `the document` WHERE {text}"))?;
    query.filter.ok_or_else(|| syntax("an expression is missing"))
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
fn start(indexes: &mut [Index], names: &[&str]) -> Result<Answer, Refusal> {
    let is_busy = indexes.iter().any(Index::is_building);
    for index in indexes
        .iter_mut()
        .filter(|index| names.contains(&&*index.name) && index.phase == Phase::Deferred)
    {
        index.phase = if is_busy { Phase::Behind } else { Phase::Building(Instant::now()) };
    }
    if is_busy {
        Err((5000, "Build Already In Progress; it will retry in the background".into()))
    } else {
        Ok(Answer::default())
    }
}

pub(super) fn create(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let path = cluster.keyspace(request, &parts["keyspace"], ROLES)?;
    let part = |name| parts.name(name).map(|found| found.as_str());
    let keys = part("fields")
        .into_iter()
        .flat_map(|fields| fields.split(", "))
        .map(|text| key(request, text));
    let keys: Vec<_> = keys.collect::<Result<_, _>>()?;
    if keys.is_empty() != part("name").is_none()
        || keys.iter().filter(|key| matches!(key, Expr::Loop(_))).count() > 1
    {
        return Err(syntax("only a secondary index has keys, and at most one is an array"));
    }
    let name = part("name").unwrap_or("#primary");
    let condition = part("condition").map(|text| expression(request, text)).transpose()?;
    let indexes = &mut cluster.collections.get_mut(&path).unwrap().indexes;
    if indexes.iter().any(|index| index.name == name) {
        return Err((4300, format!("the index {name} already exists")));
    }
    let build = cluster
        .faults
        .builds
        .get_mut(name)
        .and_then(VecDeque::pop_front)
        .unwrap_or_else(|| cluster.faults.usual_build.clone());
    indexes.push(Index {
        name: name.to_owned(),
        statement: parts[0].to_owned(),
        keys,
        condition,
        build,
        phase: Phase::Deferred,
    });
    if part("defer").is_some() { Ok(Answer::default()) } else { start(indexes, &[name]) }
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
        return Err((12016, format!("index not found: {name}")));
    }
    start(indexes, &names)
}

pub(super) fn drop(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let path = cluster.keyspace(request, &parts["keyspace"], ROLES)?;
    let indexes = &mut cluster.collections.get_mut(&path).unwrap().indexes;
    let name = &parts["name"];
    let place = indexes
        .iter()
        .position(|index| index.name == name)
        .ok_or_else(|| (12016, format!("index not found: {name}")))?;
    indexes.remove(place);
    Ok(Answer::default())
}

//! Gets, lookups and native locks.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Request, Response, codes::*, number, value};
use crate::couchbase_sim::{
    Version,
    nodes::vbucket_of,
    state::{Cluster, Collection, Item, Lock, Path},
};

const DEFAULT_LOCK_SECONDS: u64 = 15;
const MAX_LOCK_SECONDS: u64 = 30;

/// A lookup's flag that lets it see a tombstone.
const ACCESS_DELETED: u8 = 4;

/// A path's flag that makes it an extended attribute's.
const ATTRIBUTE: u8 = 4;

fn document(item: &Item, cas: u64) -> Response {
    Response { cas, extras: item.flags.to_be_bytes().into(), ..value(&*item.bytes) }
}

pub(super) fn get(collection: &Collection, id: &str) -> Result<Response, u16> {
    let item = collection.get(id).ok_or(NOT_FOUND)?;
    Ok(document(item, collection.shown_cas(id, item)))
}

/// Replicas know nothing of locks, so this shows a locked document's own CAS.
pub(super) fn get_replica(cluster: &Cluster, path: &Path, id: &str) -> Result<Response, u16> {
    let item = match &cluster.buckets[&path[0]].vbuckets[vbucket_of(id)].unreplicated {
        Some(undo) if undo.path == *path && undo.id == id => undo.earlier.as_ref(),
        _ => cluster.collections[path].get(id).map(|item| &**item),
    };
    item.map(|item| document(item, item.cas)).ok_or(NOT_FOUND)
}

/// What the SDKs' `exists` sends.
pub(super) fn get_meta(collection: &Collection, id: &str) -> Result<Response, u16> {
    let item = collection.get(id);
    let cas = item.map(|item| collection.shown_cas(id, item)).or(collection.tombstone(id));
    // Whether it is deleted, its flags, and then its expiry, sequence number and datatype.
    let head = [u32::from(item.is_none()), item.map_or(0, |item| item.flags)].map(u32::to_be_bytes);
    let extras = [head.as_flattened(), &[0; 13]].concat();
    Ok(Response { cas: cas.ok_or(NOT_FOUND)?, extras, ..Response::default() })
}

pub(super) fn get_locked(
    cluster: &mut Cluster,
    path: &Path,
    id: &str,
    request: &Request<'_>,
) -> Result<Response, u16> {
    let cas = cluster.next_cas();
    let collection = cluster.collections.get_mut(path).unwrap();
    let response = document(collection.get(id).ok_or(NOT_FOUND)?, cas);
    if collection.lock_on(id).is_some() {
        return Err(LOCKED);
    }
    let seconds = match number(request.extras) {
        asked @ 1..=MAX_LOCK_SECONDS => asked,
        _ => DEFAULT_LOCK_SECONDS,
    };
    let until = Some(Instant::now() + Duration::from_secs(seconds));
    collection.locks.insert(id.to_owned(), Lock { cas, until });
    Ok(response)
}

pub(super) fn unlock(
    cluster: &mut Cluster,
    path: &Path,
    id: &str,
    request: &Request<'_>,
) -> Result<Response, u16> {
    let collection = cluster.collections.get_mut(path).unwrap();
    collection.get(id).ok_or(NOT_FOUND)?;
    match collection.lock_on(id) {
        None if cluster.faults.version == Version::V7_2 => Err(TRY_AGAIN),
        None => Err(NOT_LOCKED),
        Some(cas) if cas != request.cas => Err(LOCKED),
        Some(_) => {
            collection.locks.remove(id);
            Ok(Response::default())
        }
    }
}

pub(super) fn lookup(
    collection: &Collection,
    id: &str,
    request: &Request<'_>,
) -> Result<Response, u16> {
    // Unlike a get, a lookup cannot read a locked document.
    if collection.lock_on(id).is_some() {
        return Err(LOCKED);
    }
    let item = collection.get(id);
    let sees_deleted = matches!(request.extras, [flags] if flags & ACCESS_DELETED != 0);
    let tombstone = || collection.tombstone(id).filter(|_| sees_deleted);
    let cas = item.map(|item| item.cas).or_else(tombstone).ok_or(NOT_FOUND)?;
    let body = item.map_or(&[][..], |item| &item.bytes);
    let mut attributes = json!({"$document": {
        "CAS": format!("{cas:#018x}"),
        "flags": item.map_or(0, |item| item.flags),
        "exptime": item.map_or(0, |item| item.expiry_date()),
        "value_bytes": body.len(),
        "deleted": item.is_none(),
    }});
    if collection.staged.contains_key(id) {
        attributes["txn"] = json!({});
    }

    let mut results = Vec::new();
    let mut specs = request.value;
    let mut has_read_body = false;
    let mut has_failed = false;
    while let Some(([opcode, flags, size @ ..], rest)) = specs.split_first_chunk::<4>() {
        let (path, rest) = rest.split_at_checked(number(size) as usize).ok_or(INVALID)?;
        let path = str::from_utf8(path).map_err(|_| INVALID)?;
        let found = match (*opcode, *flags) {
            (GET, 0) if path.is_empty() => Ok(body.to_vec()),
            // Attributes must come before the body.
            (_, ATTRIBUTE) if has_read_body => return Err(INVALID),
            (GET_PATH | PATH_EXISTS, ATTRIBUTE) => field(&attributes, path),
            (GET_PATH | PATH_EXISTS, 0) => serde_json::from_slice(body)
                .map_err(|_| NOT_JSON)
                .and_then(|json| field(&json, path)),
            _ => return Err(NOT_SUPPORTED),
        };
        let (status, found) = match found {
            Ok(found) if *opcode != PATH_EXISTS => (0, found),
            other => (other.err().unwrap_or(0), Vec::new()),
        };
        results.extend(status.to_be_bytes());
        results.extend((found.len() as u32).to_be_bytes());
        results.extend(found);
        specs = rest;
        has_read_body = *flags != ATTRIBUTE;
        has_failed |= status != 0;
    }
    let status = match (item.is_some(), has_failed) {
        (true, false) => 0,
        (true, true) => SOME_PATHS_FAILED,
        (false, false) => SUCCESS_DELETED,
        (false, true) => SOME_PATHS_FAILED_DELETED,
    };
    Ok(Response { status, cas, ..value(results) })
}

/// The JSON at a path of names and dots.
fn field(json: &Value, path: &str) -> Result<Vec<u8>, u16> {
    let found = path.split('.').try_fold(json, |parent, name| parent.get(name.trim_matches('`')));
    Ok(found.ok_or(NO_SUCH_PATH)?.to_string().into_bytes())
}

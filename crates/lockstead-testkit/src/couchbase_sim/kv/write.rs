//! Writes of whole documents.

use std::time::{Duration, Instant};

use super::{MAX_VALUE_BYTES, Request, Response, codes::*, number};
use crate::couchbase_sim::{
    nodes::Durability,
    state::{Cluster, Item, Path},
};

const DURABILITY_FRAME: u8 = 1;
const KEEP_EXPIRY_FRAME: u8 = 5;

/// A longer expiry would be a date.
const MAX_EXPIRY: u64 = 30 * 24 * 3600;

pub(super) fn write(
    cluster: &mut Cluster,
    path: &Path,
    id: &str,
    request: &Request<'_>,
) -> Result<Response, u16> {
    if request.frames.iter().any(|frame| ![DURABILITY_FRAME, KEEP_EXPIRY_FRAME].contains(frame)) {
        return Err(NOT_SUPPORTED);
    }
    let is_durable = request.frames.contains(&DURABILITY_FRAME);
    let durability = cluster.durability(&path[0], id);
    if is_durable {
        cluster.calls.note("durable write".into());
        if durability == Durability::Impossible {
            return Err(DURABILITY_IMPOSSIBLE);
        }
    }
    let cas = cluster.next_cas();
    let bucket_ttl = cluster.buckets[&path[0]].max_ttl;
    let collection = &cluster.collections[path];
    let current = collection.get(id);
    let lock = collection.lock_on(id);
    match (request.opcode, current) {
        _ if request.value.len() > MAX_VALUE_BYTES => return Err(TOO_BIG),
        (ADD, Some(_)) => return Err(EXISTS),
        (APPEND, None) => return Err(NOT_STORED),
        (REPLACE | DELETE, None) => return Err(NOT_FOUND),
        (SET, None) if request.cas != 0 => return Err(NOT_FOUND),
        // Only the lock's own CAS gets past a lock.
        _ if lock.is_some_and(|cas| cas != request.cas) => return Err(LOCKED),
        (_, Some(item)) if lock.is_none() && ![0, item.cas].contains(&request.cas) => {
            return Err(EXISTS);
        }
        _ => {}
    }
    let item = match (request.opcode, current) {
        (DELETE, _) => None,
        (APPEND, Some(item)) => Some(Item {
            bytes: [&item.bytes, request.value].concat(),
            cas,
            flags: item.flags,
            expires: item.expires,
            ..Item::default()
        }),
        _ => {
            let (flags, expiry) = request
                .extras
                .split_at_checked(4)
                .filter(|(_, expiry)| number(expiry) <= MAX_EXPIRY)
                .ok_or(INVALID)?;
            let ceiling = if collection.max_ttl == 0 {
                bucket_ttl
            } else {
                collection.max_ttl.try_into().unwrap_or(0)
            };
            let seconds =
                [number(expiry), ceiling].into_iter().filter(|seconds| *seconds > 0).min();
            let expires = match current.filter(|_| request.frames.contains(&KEEP_EXPIRY_FRAME)) {
                Some(item) => item.expires,
                None => seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds)),
            };
            Some(Item {
                bytes: request.value.into(),
                flags: number(flags) as u32,
                cas,
                expires,
                ..Item::default()
            })
        }
    };
    if !is_durable {
        cluster.store_on_active_node(path, id, item);
        return Ok(Response { cas, ..Response::default() });
    }
    if durability == Durability::TimesOut {
        return Err(AMBIGUOUS);
    }
    let ambiguity = cluster.faults.ambiguous_writes.pop_front();
    if ambiguity != Some(false) {
        cluster.store(path, id, item);
    }
    if ambiguity.is_some() { Err(AMBIGUOUS) } else { Ok(Response { cas, ..Response::default() }) }
}

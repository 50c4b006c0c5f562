//! `COMMIT`. It stages each write with a CAS check, and then applies them all without one, so a
//! plain write in between is lost, as on the server.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    Answer, Refusal, Request, keyspace,
    transaction::{Transaction, Write},
};
use crate::couchbase_sim::{
    CommitFault, Shared,
    nodes::{Durability, vbucket_of},
    state::{Cluster, DEFAULT, Item, JSON_FLAGS, Path, Staged},
};

/// A document may be 32 levels deep, and a staged body lies three levels down in an attribute.
const MAX_STAGED_DEPTH: usize = 29;

const FAILED: &str = "Commit Transaction statement error";

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// The data service's error about one document, as the transaction library reports it.
pub(super) fn data_error(message: &str, [bucket, scope, collection]: &Path, id: &str) -> Value {
    json!({
        "msg": message, "bucket": bucket, "scope": scope, "collection": collection,
        "document_key": id,
    })
}

impl Cluster {
    /// Fails as staging one write would.
    fn check_write(
        &self,
        transaction: &Transaction,
        path: &Path,
        id: &str,
        write: &Write,
    ) -> Result<(), Refusal> {
        let failed = |retry, cause| {
            Err(Refusal::new(17007, FAILED).with_verdict(retry, data_error(cause, path, id)))
        };
        // The service finds a bucket through its default collection.
        let default = [path[0].clone(), DEFAULT.into(), DEFAULT.into()];
        let log = transaction.log.as_ref().unwrap_or(&default);
        if ![path, log, &default].iter().all(|path| self.collections.contains_key(*path)) {
            return failed(false, "collection not found");
        }
        if ![path, log].iter().all(|path| self.allows(&transaction.user, "data_writer", *path)) {
            return failed(false, "authentication failure");
        }
        match self.durability(&path[0], id) {
            Durability::Impossible => return failed(false, "durability impossible"),
            Durability::TimesOut => return failed(true, "durability ambiguous"),
            Durability::Met => {}
        }
        let collection = &self.collections[path];
        if !self.is_available(&path[0], vbucket_of(id)) {
            return failed(true, "unambiguous timeout");
        }
        if collection.staged.get(id).is_some_and(|staged| !staged.is_abandoned) {
            return failed(true, "write write conflict");
        }
        if write.body.as_ref().is_some_and(|body| depth(body) > MAX_STAGED_DEPTH) {
            return failed(false, "value too deep");
        }
        let about = |fault| {
            let keyspace = keyspace::full_name(path);
            Refusal::new(17007, format!("{FAILED}: {fault} for '{keyspace}': {id}"))
        };
        match (write.over, collection.get(id)) {
            // This conflict alone comes with no verdict.
            (None, Some(_)) => Err(about("Duplicate Key")),
            (Some(_), None) => Err(about("Key not found")
                .with_verdict(true, "document not found during staging".into())),
            // The library waits for the lock, until its time is up.
            _ if collection.lock_on(id).is_some() => failed(true, "ambiguous timeout"),
            (Some(over), Some(item)) if over != item.cas => failed(true, "cas mismatch"),
            _ => Ok(()),
        }
    }

    fn stage(&mut self, transaction: &Transaction, is_abandoned: bool) -> Result<(), Refusal> {
        for ((path, id), write) in &transaction.writes {
            self.check_write(transaction, path, id, write)?;
        }
        for ((path, id), write) in &transaction.writes {
            let cas = self.next_cas();
            self.replicate(&path[0], id);
            let collection = self.collections.get_mut(path).unwrap();
            match collection.get(id) {
                Some(item) => _ = collection.items.insert(id.clone(), Arc::new(item.with_cas(cas))),
                None => _ = collection.tombstones.insert(id.clone(), cas),
            }
            let staged = Staged { bytes: write.bytes(), node: transaction.node, is_abandoned };
            collection.staged.insert(id.clone(), staged);
        }
        Ok(())
    }
}

/// Counts a commit as held for as long as it lives, which ends early if its node stops.
struct Hold<'a>(&'a Shared);

impl<'a> Hold<'a> {
    fn new(shared: &'a Shared) -> Self {
        shared.held.send_modify(|held| *held += 1);
        Self(shared)
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.held.send_modify(|held| *held -= 1);
    }
}

pub(super) async fn commit(shared: &Shared, request: &Request<'_>) -> Result<Answer, Refusal> {
    let mut released = shared.released.subscribe();
    let (transaction, fault) = {
        let mut cluster = shared.cluster();
        cluster.calls.note("COMMIT".into());
        let transaction = cluster.end(request)?;
        let fault = cluster.faults.commits.pop_front();
        cluster.stage(&transaction, fault == Some(CommitFault::Abandon))?;
        if matches!(fault, None | Some(CommitFault::Ambiguous)) {
            // Under the same lock, so that no other node's request comes in between.
            return finish(&mut cluster, transaction, fault);
        }
        (transaction, fault)
    };
    if fault == Some(CommitFault::Abandon) {
        return Err(Refusal::new(17018, "Failed post commit"));
    }
    let _hold = Hold::new(shared);
    let _ = released.changed().await;
    finish(&mut shared.cluster(), transaction, fault)
}

fn finish(
    cluster: &mut Cluster,
    transaction: Transaction,
    fault: Option<CommitFault>,
) -> Result<Answer, Refusal> {
    for ((path, id), write) in transaction.writes {
        let cas = cluster.next_cas();
        if cluster.collections.contains_key(&path) {
            let item = |bytes| Item { bytes, flags: JSON_FLAGS, cas, ..Item::default() };
            cluster.store(&path, &id, write.bytes().map(item));
        }
    }
    match fault {
        Some(CommitFault::Ambiguous) => Err(Refusal::new(17019, "Commit was ambiguous")),
        _ => Ok(Answer::default()),
    }
}

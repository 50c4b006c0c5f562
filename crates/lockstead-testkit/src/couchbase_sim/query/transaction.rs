//! Transactions. Statements gather writes on one query node. `COMMIT` stages each with a CAS check,
//! and then applies them all without one, so a plain write in between is lost, as on the server.

use std::{collections::BTreeMap, sync::Arc};

use regex::Captures;
use serde_json::{Value, json};

use super::{Answer, Refusal, Request, syntax, values};
use crate::couchbase_sim::{
    CommitFault, Shared,
    state::{Cluster, DEFAULT, Item, JSON_FLAGS, MAX_KEY_BYTES, Path, Staged},
};

const MAX_STAGED_BYTES: usize = 10 << 20;

pub(in crate::couchbase_sim) struct Transaction {
    node: usize,
    user: String,
    /// Where the server would keep its own record of the transaction.
    log: Option<Path>,
    writes: BTreeMap<(Path, String), Write>,
}

struct Write {
    /// The CAS that the document had when the transaction first wrote it.
    over: Option<u64>,
    bytes: Option<Vec<u8>>,
}

impl Cluster {
    fn transaction(&mut self, request: &Request<'_>) -> Result<&mut Transaction, Refusal> {
        let id = request
            .text("txid")
            .ok_or_else(|| syntax("the simulator writes only within a transaction"))?;
        let found = self
            .transactions
            .get_mut(id)
            .filter(|own| own.node == request.node && own.user == request.user);
        found.ok_or_else(|| (17004, format!("transaction {id} is not present")))
    }

    fn end(&mut self, request: &Request<'_>) -> Result<Transaction, Refusal> {
        self.transaction(request)?;
        Ok(self.transactions.remove(request.text("txid").unwrap()).unwrap())
    }

    /// A document as a statement sees it. Each statement reads afresh.
    pub(super) fn fetch(
        &mut self,
        request: &Request<'_>,
        path: &Path,
        id: &str,
    ) -> Result<Option<Arc<Item>>, Refusal> {
        let collection = &self.collections[path];
        let stored = collection.get(id).cloned();
        if request.text("txid").is_none() {
            return Ok(stored);
        }
        let committed = collection
            .staged
            .get(id)
            .filter(|staged| staged.is_abandoned)
            .map(|staged| staged.bytes.clone());
        let own = self
            .transaction(request)?
            .writes
            .get(&(path.clone(), id.to_owned()))
            .map(|write| write.bytes.clone());
        let cas = stored.as_ref().map_or(0, |item| item.cas);
        Ok(own
            .or(committed)
            .map_or(stored, |bytes| Some(Arc::new(Item { bytes: bytes?, cas, ..Item::default() }))))
    }

    fn buffer(
        &mut self,
        request: &Request<'_>,
        path: &Path,
        id: &str,
        body: Option<Value>,
    ) -> Result<(), Refusal> {
        let bytes = body.map(|body| values::remarshalled(body).to_string().into_bytes());
        if !(1..=MAX_KEY_BYTES).contains(&id.len())
            || bytes.as_ref().is_some_and(|bytes| bytes.len() > MAX_STAGED_BYTES)
        {
            return Err((12009, "the key or the value is too large".into()));
        }
        let over = self.collections[path].get(id).map(|item| item.cas);
        let writes = &mut self.transaction(request)?.writes;
        writes.entry((path.clone(), id.to_owned())).or_insert(Write { over, bytes: None }).bytes =
            bytes;
        Ok(())
    }

    fn stage(&mut self, transaction: &Transaction, is_abandoned: bool) -> Result<(), Refusal> {
        let failed =
            |cause: &str| Err((17007, format!("the commit failed and was rolled back: {cause}")));
        for ((path, id), write) in &transaction.writes {
            let log = transaction
                .log
                .clone()
                .unwrap_or_else(|| [path[0].clone(), DEFAULT.into(), DEFAULT.into()]);
            let Some(collection) =
                self.collections.get(path).filter(|_| self.collections.contains_key(&log))
            else {
                return failed("a collection is gone");
            };
            if ![path, &log].iter().all(|path| self.allows(&transaction.user, "data_writer", *path))
            {
                return Err((
                    13014,
                    "the user may not write the documents or the transaction's record".into(),
                ));
            } else if !self.can_be_durable(&path[0]) {
                return failed("durability is impossible");
            } else if collection.staged.get(id).is_some_and(|staged| !staged.is_abandoned) {
                return failed("write-write conflict");
            } else if collection.get(id).map(|item| item.cas) != write.over {
                return failed("CAS mismatch");
            }
        }
        for ((path, id), write) in &transaction.writes {
            let cas = self.next_cas();
            let collection = self.collections.get_mut(path).unwrap();
            if let Some(item) = collection.items.get_mut(id) {
                Arc::make_mut(item).cas = cas;
            }
            collection
                .staged
                .insert(id.clone(), Staged { bytes: write.bytes.clone(), is_abandoned });
        }
        Ok(())
    }
}

pub(super) fn begin(
    cluster: &mut Cluster,
    request: &Request<'_>,
    _: &Captures<'_>,
) -> Result<Answer, Refusal> {
    if !cluster.faults.is_enterprise {
        return Err((17097, "this edition has no transactions".into()));
    }
    let log = request
        .text("atrcollection")
        .map(|keyspace| cluster.keyspace(request, keyspace, &[]))
        .transpose()?;
    let id = cluster.next_cas().to_string();
    cluster.transactions.insert(
        id.clone(),
        Transaction {
            node: request.node,
            user: request.user.to_owned(),
            log,
            writes: BTreeMap::new(),
        },
    );
    Ok(vec![json!({"txid": id})].into())
}

pub(super) fn roll_back(
    cluster: &mut Cluster,
    request: &Request<'_>,
    _: &Captures<'_>,
) -> Result<Answer, Refusal> {
    cluster.end(request).map(|_| Answer::default())
}

pub(super) fn upsert(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let path = cluster.keyspace(request, &parts["keyspace"], &["query_insert", "query_update"])?;
    let mut answer = Answer::default();
    for row in parts["rows"].split("), VALUES (") {
        let (key, body) =
            row.split_once(", ").ok_or_else(|| syntax("a row is a key and a value"))?;
        let id = request.parameter(key)?.as_str().ok_or_else(|| syntax("a key is a string"))?;
        cluster.buffer(request, &path, id, Some(request.parameter(body)?.clone()))?;
        answer.mutations += 1;
    }
    Ok(answer)
}

/// Writes what `change` makes of each named document that exists.
fn change_each(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
    role: &str,
    change: impl Fn(Value) -> Option<Value>,
) -> Result<Answer, Refusal> {
    let path = cluster.keyspace(request, &parts["keyspace"], &[role])?;
    let mut answer = Answer::default();
    for id in request.keys(parts)? {
        if let Some(item) = cluster.fetch(request, &path, &id)? {
            cluster.buffer(
                request,
                &path,
                &id,
                change(serde_json::from_slice(&item.bytes).unwrap_or_default()),
            )?;
            answer.mutations += 1;
        }
    }
    Ok(answer)
}

pub(super) fn delete(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    change_each(cluster, request, parts, "query_delete", |_| None)
}

pub(super) fn update(
    cluster: &mut Cluster,
    request: &Request<'_>,
    parts: &Captures<'_>,
) -> Result<Answer, Refusal> {
    let value = request.parameter(&parts["value"])?;
    change_each(cluster, request, parts, "query_update", |mut body| {
        body.as_object_mut().map(|fields| fields.insert(parts["field"].to_owned(), value.clone()));
        Some(body)
    })
}

pub(super) async fn commit(shared: &Shared, request: &Request<'_>) -> Result<Answer, Refusal> {
    let mut released = shared.released.subscribe();
    let (transaction, fault) = {
        let mut cluster = shared.cluster();
        cluster.calls.note("COMMIT".into());
        let transaction = cluster.end(request)?;
        let fault = cluster.faults.commits.pop_front();
        cluster.stage(&transaction, fault == Some(CommitFault::Abandon))?;
        (transaction, fault)
    };
    match fault {
        Some(CommitFault::Abandon) => {
            return Err((17018, "the transaction failed after its commit".into()));
        }
        Some(CommitFault::Hold) => {
            shared.held.send_modify(|held| *held += 1);
            let _ = released.changed().await;
            shared.held.send_modify(|held| *held -= 1);
        }
        _ => {}
    }
    let mut cluster = shared.cluster();
    for ((path, id), Write { bytes, .. }) in transaction.writes {
        let cas = cluster.next_cas();
        if let Some(collection) = cluster.collections.get_mut(&path) {
            collection.set(
                &id,
                bytes.map(|bytes| Item { bytes, flags: JSON_FLAGS, cas, ..Item::default() }),
            );
        }
    }
    match fault {
        Some(CommitFault::Ambiguous) => Err((17019, "the commit is ambiguous".into())),
        _ => Ok(Answer::default()),
    }
}

//! Transactions. Their statements gather writes on one query node, until `COMMIT`.

use std::{collections::BTreeMap, sync::Arc};

use regex::Captures;
use serde_json::{Value, json};

use super::{Answer, Refusal, Request, commit::data_error, values};
use crate::couchbase_sim::{
    nodes::vbucket_of,
    state::{Cluster, Item, Path, is_legal_id},
};

const MAX_STAGED_BYTES: usize = 10 << 20;

pub(in crate::couchbase_sim) struct Transaction {
    pub node: usize,
    pub(super) user: String,
    /// Where the server would keep its own record of the transaction.
    pub(super) log: Option<Path>,
    pub(super) writes: BTreeMap<(Path, String), Write>,
}

pub(super) struct Write {
    /// The CAS that the document had when the transaction first wrote it.
    pub over: Option<u64>,
    /// None, for a deletion.
    pub body: Option<Value>,
}

impl Write {
    pub(super) fn bytes(&self) -> Option<Vec<u8>> {
        self.body.as_ref().map(|body| body.to_string().into_bytes())
    }
}

impl Cluster {
    fn transaction(&mut self, request: &Request<'_>) -> Result<&mut Transaction, Refusal> {
        let id = request
            .text("txid")
            .ok_or_else(|| Refusal::syntax("the simulator writes only within a transaction"))?;
        let found = self
            .transactions
            .get_mut(id)
            .filter(|own| own.node == request.node && own.user == request.user);
        found.ok_or_else(|| Refusal::new(17004, format!("transaction {id} is not present")))
    }

    pub(super) fn end(&mut self, request: &Request<'_>) -> Result<Transaction, Refusal> {
        self.transaction(request)?;
        Ok(self.transactions.remove(request.text("txid").unwrap()).unwrap())
    }

    /// A transaction reads with lookups, which wait for a native lock until their time is up.
    fn check_readable(&self, request: &Request<'_>, path: &Path, id: &str) -> Result<(), Refusal> {
        let is_available = self.is_available(&path[0], vbucket_of(id));
        if request.text("txid").is_none() {
            return if is_available { Ok(()) } else { Err(Refusal::unreachable_data()) };
        }
        if is_available && self.collections[path].lock_on(id).is_none() {
            return Ok(());
        }
        let cause = data_error("unambiguous timeout", path, id);
        Err(Refusal::new(17017, "Transaction fetch error").with_verdict(true, cause))
    }

    /// A document as a statement sees it. Each statement reads afresh.
    pub(super) fn fetch(
        &mut self,
        request: &Request<'_>,
        path: &Path,
        id: &str,
    ) -> Result<Option<Arc<Item>>, Refusal> {
        self.check_readable(request, path, id)?;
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
        let own =
            self.transaction(request)?.writes.get(&(path.clone(), id.to_owned())).map(Write::bytes);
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
        let over = self.collections[path].get(id).map(|item| item.cas);
        let write = Write { over, body: body.map(values::remarshalled) };
        if !is_legal_id(path, id)
            || write.bytes().is_some_and(|bytes| bytes.len() > MAX_STAGED_BYTES)
        {
            return Err(Refusal::new(12009, "the key or the value is too large"));
        }
        self.check_readable(request, path, id)?;
        let writes = &mut self.transaction(request)?.writes;
        writes.entry((path.clone(), id.to_owned())).or_insert(Write { over, body: None }).body =
            write.body;
        Ok(())
    }
}

pub(super) fn begin(
    cluster: &mut Cluster,
    request: &Request<'_>,
    _: &Captures<'_>,
) -> Result<Answer, Refusal> {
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
            row.split_once(", ").ok_or_else(|| Refusal::syntax("a row is a key and a value"))?;
        let id =
            request.parameter(key)?.as_str().ok_or_else(|| Refusal::syntax("a key is a string"))?;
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

//! Coordination records: one document each, with its CAS as the version.
//!
//! Every write is durable, and no reader sees a durable write before it is. So a plain read is
//! linearizable. Couchbase's own locks are of no use here: they last 30 s at most, cannot be
//! renewed, and are lost in a failover.

use futures_util::stream::BoxStream;
use lockstead_core::{
    Error, ErrorKind, Namespace, Result,
    seam::{
        NamespaceSettings, Notice, Record, RecordWrite, Register, ValueFilter, Version,
        WriteOutcome,
    },
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    CouchbaseBackend,
    commit::{Attempts, Write, lost_race},
    keys,
    kv::{Kv, Stored},
    notices,
    query::Statement,
};

/// A record's document. The key is in it because an id may be cut short.
#[derive(Deserialize)]
struct Content {
    key: String,
    value: String,
    /// Only in a query's row.
    #[serde(default)]
    cas: u64,
}

fn damaged(cause: serde_json::Error) -> Error {
    Error::incompatible(format!("one of Lockstead's records on Couchbase cannot be read: {cause}"))
}

#[async_trait::async_trait]
impl Register for CouchbaseBackend {
    async fn get_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        let Some(kv) = self.open(&self.layout.records(namespace)).await? else { return Ok(None) };
        let Some(stored) = self.read_committed(&kv, &keys::fitted(key)).await? else {
            return Ok(None);
        };
        let Content { key, value, .. } = serde_json::from_slice(&stored.bytes).map_err(damaged)?;
        Ok(Some(Record { key, version: Version(stored.cas), value }))
    }

    async fn peek_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        self.get_record(namespace, key).await
    }

    async fn put_record(
        &self,
        namespace: &Namespace,
        write: RecordWrite,
    ) -> Result<WriteOutcome<Version>> {
        let mut expect = write.expect;
        if write.or_within.is_some() {
            let current = self.get_record(namespace, &write.key).await?;
            if !write.accepts(current.as_ref()) {
                return Ok(WriteOutcome::Conflict);
            }
            expect = current.map(|record| record.version);
        }
        let RecordWrite { key, value, notify, .. } = write;
        let kv = match self.open(&self.layout.records(namespace)).await? {
            Some(kv) => kv,
            None if expect.is_some() => return Ok(WriteOutcome::Conflict),
            None => self.provision(namespace).await?,
        };
        let json = json!({ "key": key, "value": value }).to_string();
        let cas = match kv.put(&keys::fitted(&key), expect.map(|version| version.0), &json).await {
            // The collection was dropped, with the record. The caller looks again and starts afresh.
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            written => written?,
        };
        let Some(cas) = cas else { return Ok(WriteOutcome::Conflict) };
        notices::post(&kv, &notify, &key).await;
        Ok(WriteOutcome::Applied(Version(cas)))
    }

    async fn delete_record(
        &self,
        namespace: &Namespace,
        key: &str,
        expect: Option<Version>,
    ) -> Result<WriteOutcome<()>> {
        let place = self.layout.records(namespace);
        let id = keys::fitted(key);
        let absent =
            if expect.is_some() { WriteOutcome::Conflict } else { WriteOutcome::Applied(()) };
        let Some(kv) = self.open(&place).await? else { return Ok(absent) };
        let mut attempts = Attempts::new();
        loop {
            let Some(stored) = self.read_committed(&kv, &id).await? else {
                return Ok(absent);
            };
            let &Stored { cas, is_staged, .. } = &stored;
            let found = Some(stored.revision());
            if expect.is_some_and(|version| version.0 != cas) {
                return Ok(WriteOutcome::Conflict);
            }
            // A commit that has staged its fence would bring it back after a plain delete.
            let deleted = if is_staged {
                self.transact(
                    &place,
                    &[],
                    &[Write { kv: kv.clone(), id: id.clone(), found, body: None }],
                )
                .await
            } else if kv.remove(&id, cas).await? {
                Ok(())
            } else {
                Err(lost_race())
            };
            match deleted {
                Ok(()) => return Ok(WriteOutcome::Applied(())),
                Err(setback) => attempts.after(setback).await?,
            }
        }
    }

    async fn list_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.list(namespace, after, before, None, limit).await
    }

    async fn search_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        filter: &ValueFilter,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.list(namespace, after, before, Some(filter), limit).await
    }

    fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice> {
        notices::watch(self.clone(), namespace.clone(), topic)
    }
}

impl CouchbaseBackend {
    /// Creates the namespace for its first record, since locks need no declaration.
    async fn provision(&self, namespace: &Namespace) -> Result<Kv> {
        let place = self.layout.records(namespace);
        let _turn = self.provisioning.lock().await;
        if let Some(kv) = self.open(&place).await? {
            return Ok(kv);
        }
        self.create_namespace(&place, NamespaceSettings::default()).await?;
        self.open(&place).await?.ok_or_else(|| {
            Error::unavailable(format!("Couchbase has not finished creating {place}"))
        })
    }
}

impl CouchbaseBackend {
    async fn list(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        filter: Option<&ValueFilter>,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let place = self.layout.records(namespace);
        if self.open(&place).await?.is_none() {
            return Ok(Vec::new());
        }
        let mut select = Statement::default()
            .with("$after", after)
            .with("$before", before)
            .with("$limit", limit);
        let mut taken = String::new();
        if let Some(ValueFilter { below, words }) = filter {
            select = select.with("$below", below.as_str()).with("$words", words.clone());
            taken +=
                " AND (d.`value` < $below OR ANY w IN $words SATISFIES CONTAINS(d.`value`, w) END)";
        }
        select.text = format!(
            "SELECT META(d).cas, d.`key`, d.`value` FROM {place} AS d WHERE d.`key` > $after AND d.`key` < $before{taken} ORDER BY d.`key` LIMIT $limit"
        );
        let select = select.consistent();
        let rows = match self.select(&place, &select).await {
            // Whoever created the collection stopped before its index.
            Err(failure) if failure.lacks_index() => {
                self.index_records(&place).await?;
                self.select(&place, &select).await?
            }
            rows => rows?,
        };
        let record = |row| {
            let Content { key, value, cas } = serde_json::from_value(row).map_err(damaged)?;
            Ok(Record { key, version: Version(cas), value })
        };
        rows.into_iter().map(record).collect()
    }
}

//! Coordination records.

use futures_util::{future::join_all, stream::BoxStream};
use lockstead_core::{
    Namespace, Result,
    seam::{self, Durability, Notice, Record, RecordWrite, Register, ValueFilter, Version},
};
use rusqlite::{OptionalExtension, Row, params};

use crate::{
    SqliteBackend,
    catalog::namespace_key,
    error::SqlResult,
    journal::Operation,
    writer::{Needs, Transaction},
};

#[async_trait::async_trait]
impl Register for SqliteBackend {
    async fn get_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        let place = [namespace_key(namespace), key.to_owned()];
        let read = self.readers.read(move |connection| {
            let mut select = connection.prepare_cached(
                "SELECT key, version, value FROM records WHERE namespace = ? AND key = ?",
            )?;
            Ok(select.query_row(place, record).optional()?)
        });
        read.await
    }

    async fn peek_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        self.get_record(namespace, key).await
    }

    async fn put_record(
        &self,
        namespace: &Namespace,
        write: RecordWrite,
    ) -> Result<seam::WriteOutcome<Version>> {
        let RecordWrite { key, expect, or_within, value, durability, notify } = write;
        let write = self.writer.write(namespace, Needs { durability, undo: false }, move |transaction| {
            let namespace = namespace_key(transaction.namespace);
            let revision = transaction.revision;
            let (low, high) = or_within.map(|range| (range.start, range.end)).unzip();
            let changed = match expect {
                None => transaction
                    .connection
                    .prepare_cached(
                        "INSERT INTO records VALUES (?1, ?2, ?3, ?4)
                         ON CONFLICT DO UPDATE SET version = ?3, value = ?4 WHERE value >= ?5 AND value < ?6",
                    )?
                    .execute(params![namespace, key, revision, value, low, high])?,
                Some(Version(expected)) => transaction
                    .connection
                    .prepare_cached(
                        "UPDATE records SET version = ?, value = ? WHERE namespace = ? AND key = ? AND version = ?",
                    )?
                    .execute(params![revision, value, namespace, key, expected.cast_signed()])?,
            };
            if changed == 0 {
                return Ok(seam::WriteOutcome::Conflict);
            }
            transaction.record(|| Operation::PutRecord { key, value, notify });
            Ok(seam::WriteOutcome::Applied(version(revision)))
        });
        write.await
    }

    async fn delete_record(
        &self,
        namespace: &Namespace,
        key: &str,
        expect: Option<Version>,
    ) -> Result<seam::WriteOutcome<()>> {
        self.remove_record(namespace, key.to_owned(), expect, Durability::Durable).await
    }

    async fn discard_each(
        &self,
        namespace: &Namespace,
        records: &[(String, Version)],
    ) -> Vec<Result<seam::WriteOutcome<()>>> {
        let discards = records.iter().map(|(key, version)| {
            self.remove_record(namespace, key.clone(), Some(*version), Durability::Relaxed)
        });
        join_all(discards).await
    }

    /// Only a power cut loses a relaxed write, and no process outlives that.
    fn log_epoch(&self) -> Option<u64> {
        Some(0)
    }

    async fn list_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let bounds = (namespace_key(namespace), after.to_owned(), before.to_owned(), limit as i64);
        let read = self.readers.read(move |connection| {
            let mut select = connection.prepare_cached(
                "SELECT key, version, value FROM records
                 WHERE namespace = ? AND key > ? AND key < ? ORDER BY key LIMIT ?",
            )?;
            Ok(select.query_map(bounds, record)?.collect::<rusqlite::Result<_>>()?)
        });
        read.await
    }

    async fn search_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        filter: &ValueFilter,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let words = serde_json::json!(filter.words).to_string();
        let bounds = (
            namespace_key(namespace),
            after.to_owned(),
            before.to_owned(),
            filter.below.clone(),
            words,
            limit as i64,
        );
        let read = self.readers.read(move |connection| {
            let mut select = connection.prepare_cached(
                "SELECT key, version, value FROM records
                 WHERE namespace = ? AND key > ? AND key < ?
                   AND (value < ? OR EXISTS (SELECT 1 FROM json_each(?) AS word WHERE instr(records.value, word.value)))
                 ORDER BY key LIMIT ?",
            )?;
            Ok(select.query_map(bounds, record)?.collect::<rusqlite::Result<_>>()?)
        });
        read.await
    }

    fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice> {
        self.watches.start(namespace.clone(), topic.to_owned())
    }
}

impl SqliteBackend {
    async fn remove_record(
        &self,
        namespace: &Namespace,
        key: String,
        expect: Option<Version>,
        durability: Durability,
    ) -> Result<seam::WriteOutcome<()>> {
        let write =
            self.writer.write(namespace, Needs { durability, undo: false }, move |transaction| {
                let current = transaction.record_version(&key)?;
                if expect.is_some() && expect != current {
                    return Ok(seam::WriteOutcome::Conflict);
                }
                if current.is_some() {
                    transaction.remove_record(&key)?;
                    transaction.record(|| Operation::DeleteRecord { key });
                }
                Ok(seam::WriteOutcome::Applied(()))
            });
        write.await
    }
}

fn record(row: &Row<'_>) -> rusqlite::Result<Record> {
    Ok(Record { key: row.get(0)?, version: version(row.get(1)?), value: row.get(2)? })
}

pub(crate) fn version(stored: i64) -> Version {
    Version(stored.cast_unsigned())
}

impl Transaction<'_> {
    pub(crate) fn overwrite_record(&self, key: &str, value: &str) -> SqlResult<()> {
        let mut upsert = self.connection.prepare_cached(
            "INSERT INTO records VALUES (?, ?, ?, ?)
             ON CONFLICT DO UPDATE SET version = excluded.version, value = excluded.value",
        )?;
        upsert.execute(params![namespace_key(self.namespace), key, self.revision, value])?;
        Ok(())
    }

    pub(crate) fn remove_record(&self, key: &str) -> SqlResult<()> {
        let mut delete = self
            .connection
            .prepare_cached("DELETE FROM records WHERE namespace = ? AND key = ?")?;
        Ok(delete.execute([&namespace_key(self.namespace), key]).map(drop)?)
    }

    pub(crate) fn record_version(&self, key: &str) -> SqlResult<Option<Version>> {
        let mut select = self
            .connection
            .prepare_cached("SELECT version FROM records WHERE namespace = ? AND key = ?")?;
        let stored = select.query_row([&namespace_key(self.namespace), key], |row| row.get(0));
        Ok(stored.optional()?.map(version))
    }
}

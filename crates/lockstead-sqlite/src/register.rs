//! Coordination records, and a watch that follows the journal.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream, stream::BoxStream};
use lockstead_core::{
    Namespace, Result,
    seam::{self, Durability, Notice, Record, RecordWrite, Register, Version},
};
use rusqlite::{Connection, OptionalExtension, Row, params};

use crate::{
    SqliteBackend,
    catalog::namespace_key,
    error::SqlResult,
    journal::{Operation, log, standing::Local},
    writer::{Needs, Transaction},
};

/// SQLite cannot signal another process, so a watch looks at the journal's end this often.
const WATCH_INTERVAL: Duration = Duration::from_millis(5);

/// A watch that is further behind than this reports a miss instead of catching up.
const WATCH_BACKLOG: u64 = 1024;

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
        let RecordWrite { key, expect, value, durability, notify } = write;
        let write = self.writer.write(namespace, Needs { durability, undo: false }, move |transaction| {
            let namespace = namespace_key(transaction.namespace);
            let revision = transaction.revision;
            let changed = match expect {
                None => transaction
                    .connection
                    .prepare_cached("INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?)")?
                    .execute(params![namespace, key, revision, value])?,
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
        let key = key.to_owned();
        let needs = Needs { durability: Durability::Durable, undo: false };
        let write = self.writer.write(namespace, needs, move |transaction| {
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

    fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice> {
        let readers = Arc::clone(&self.readers);
        let interest = Arc::new((namespace.clone(), topic.to_owned()));
        let polls =
            stream::unfold((None, self.writer.notified.clone()), move |(seen, mut notified)| {
                let readers = Arc::clone(&readers);
                let interest = Arc::clone(&interest);
                async move {
                    if seen.is_some() {
                        // The writer's end is the store's, and so the watch's.
                        tokio::time::timeout(WATCH_INTERVAL, notified.changed())
                            .await
                            .unwrap_or(Ok(()))
                            .ok()?;
                    }
                    let poll =
                        readers.read(move |connection| notices_since(connection, seen, &interest));
                    let (position, mut notices) =
                        poll.await.unwrap_or((seen.unwrap_or(0), Vec::new()));
                    if seen.is_none() {
                        notices.push(Notice::Missed);
                    }
                    Some((stream::iter(notices), (Some(position), notified)))
                }
            });
        polls.flatten().boxed()
    }
}

/// The journal's last position, and what was written for a topic after `seen`.
fn notices_since(
    connection: &Connection,
    seen: Option<u64>,
    (namespace, topic): &(Namespace, String),
) -> SqlResult<(u64, Vec<Notice>)> {
    let last = log::last_position(connection)?;
    let mut notices = Vec::new();
    match seen.filter(|seen| *seen != last) {
        None => {}
        Some(seen) if last.wrapping_sub(seen) > WATCH_BACKLOG => notices.push(Notice::Missed),
        Some(seen) => {
            let entries = log::notifying(connection, seen, last)?;
            let local = Local::read(connection)?;
            for (position, entry) in entries {
                for operation in entry.operations {
                    if let Operation::PutRecord { key, value, notify } = operation
                        && entry.namespace == *namespace
                        && notify.contains(topic)
                    {
                        notices.push(Notice::Written(Record {
                            key,
                            version: version(local.revision_at(position)),
                            value,
                        }));
                    }
                }
            }
        }
    }
    Ok((last, notices))
}

fn record(row: &Row<'_>) -> rusqlite::Result<Record> {
    Ok(Record { key: row.get(0)?, version: version(row.get(1)?), value: row.get(2)? })
}

fn version(stored: i64) -> Version {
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

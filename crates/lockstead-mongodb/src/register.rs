//! Coordination records, in one collection of each service's database.

use std::time::Duration;

use bson::{RawArrayBuf, RawDocument, RawDocumentBuf, doc, raw::cstr, rawdoc};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use lockstead_core::{
    Error, Namespace, Result,
    seam::{Notice, Record, RecordWrite, Register, ValueFilter, Version, WriteOutcome},
};
use mongodb::change_stream::ChangeStream;
use serde::Deserialize;

use crate::{
    MongoBackend, Target, convert, error,
    link::{Level, Link, Needs, Sent, first_batch},
    stalled::unblocked,
};

pub(crate) const COLLECTION: &str = "_lockstead";
const FORMAT: i32 = 1;

const WATCH_RETRY: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Stored {
    #[serde(rename = "_id")]
    key: String,
    format: i32,
    /// Random, because any counter could repeat after a delete or a rollback.
    #[serde(default)]
    version: i64,
    #[serde(default)]
    value: String,
}

/// The document that a write stores.
pub(crate) fn encode(write: &RecordWrite, version: Version) -> RawDocumentBuf {
    let mut document = rawdoc! {
        "_id": &*write.key, "format": FORMAT, "version": version.0.cast_signed(), "value": &*write.value,
    };
    if !write.notify.is_empty() {
        let topics = RawArrayBuf::from_iter(write.notify.iter().map(String::as_str));
        document.append(cstr!("notify"), topics);
    }
    document
}

impl Stored {
    fn into_record(self) -> Result<Record> {
        if self.format != FORMAT {
            return Err(Error::incompatible(format!(
                "`{COLLECTION}` has a record of format {}, and this version of Lockstead reads {FORMAT}; upgrade Lockstead",
                self.format
            )));
        }
        Ok(Record {
            key: self.key,
            version: Version(self.version.cast_unsigned()),
            value: self.value,
        })
    }
}

fn decode(row: &RawDocument) -> Result<Record> {
    bson::deserialize_from_slice::<Stored>(row.as_bytes())
        .map_err(convert::unreadable)?
        .into_record()
}

fn decode_first(reply: &RawDocument) -> Result<Option<Record>> {
    first_batch(reply)?.pop().map(decode).transpose()
}

pub(crate) fn find(key: &str) -> RawDocumentBuf {
    rawdoc! { "find": COLLECTION, "filter": { "_id": key }, "limit": 1, "singleBatch": true }
}

/// The update by which a commit changes its fence record.
pub(crate) fn count_commit() -> RawDocumentBuf {
    rawdoc! { "$inc": { "commits": 1_i64 } }
}

fn between(after: &str, before: &str) -> RawDocumentBuf {
    rawdoc! { "_id": { "$gt": after, "$lt": before } }
}

impl MongoBackend {
    pub(crate) fn records(&self, namespace: &Namespace) -> Target {
        self.collection(namespace, COLLECTION)
    }

    async fn list(
        &self,
        namespace: &Namespace,
        level: Level,
        filter: RawDocumentBuf,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let rows = u32::try_from(limit).unwrap_or(u32::MAX);
        let find = rawdoc! {
            "find": COLLECTION, "filter": filter,
            "sort": { "_id": 1 }, "limit": i64::from(rows), "batchSize": i64::from(rows) + 1,
        };
        let first = self.link.query(&self.records(namespace), level, find, rows).await?;
        let mut next = Some(first.map_err(error::of_read)?);
        let mut records = Vec::new();
        while let Some((batch, rest)) = next {
            for row in convert::rows(batch.doc_slices().map_err(error::of_read)?)? {
                records.push(decode(row)?);
            }
            next = rest.next().await?;
        }
        Ok(records)
    }

    async fn read(&self, namespace: &Namespace, level: Level, key: &str) -> Result<Option<Record>> {
        let reply = self.link.read(&self.records(namespace), level, find(key)).await?;
        decode_first(&reply.map_err(error::of_read)?)
    }
}

#[async_trait::async_trait]
impl Register for MongoBackend {
    async fn get_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        let (reply, _) = self.link.read_linearizably(&self.database(namespace), find(key)).await?;
        decode_first(&reply)
    }

    async fn read_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        self.read(namespace, Level::Latest, key).await
    }

    async fn peek_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        self.read(namespace, Level::Peek, key).await
    }

    async fn put_record(
        &self,
        namespace: &Namespace,
        write: RecordWrite,
    ) -> Result<WriteOutcome<Version>> {
        let outcome = self.put_in_batches(namespace, vec![write]).await.pop();
        outcome.unwrap_or_else(|| Err(Error::internal("MongoDB: a write got no answer")))
    }

    async fn peek_each(
        &self,
        namespace: &Namespace,
        keys: &[String],
    ) -> Result<Vec<Option<Record>>> {
        let filter =
            rawdoc! { "_id": { "$in": RawArrayBuf::from_iter(keys.iter().map(String::as_str)) } };
        let found = self.list(namespace, Level::Peek, filter, keys.len()).await?;
        Ok(keys.iter().map(|key| found.iter().find(|record| record.key == *key).cloned()).collect())
    }

    async fn put_each(
        &self,
        namespace: &Namespace,
        writes: Vec<RecordWrite>,
    ) -> Vec<Result<WriteOutcome<Version>>> {
        self.put_in_batches(namespace, writes).await
    }

    async fn delete_together(&self, namespace: &Namespace, keys: &[String]) -> Result<bool> {
        self.delete_in_one_batch(namespace, keys).await
    }

    async fn discard_each(
        &self,
        namespace: &Namespace,
        records: &[(String, Version)],
    ) -> Vec<Result<WriteOutcome<()>>> {
        self.discard_in_one_batch(namespace, records).await
    }

    fn log_epoch(&self) -> Option<u64> {
        self.link.log_epoch(None)
    }

    async fn delete_record(
        &self,
        namespace: &Namespace,
        key: &str,
        expect: Option<Version>,
    ) -> Result<WriteOutcome<()>> {
        let selector = match expect {
            Some(Version(version)) => rawdoc! { "_id": key, "version": version.cast_signed() },
            None => rawdoc! { "_id": key },
        };
        let command = rawdoc! { "delete": COLLECTION, "deletes": [{ "q": selector, "limit": 1 }] };
        let records = self.records(namespace);
        let delete = unblocked(self, self.link.write(&records, key, command));
        let deleted = self.past_fenced_transactions(&records, key, delete).await?.counted()?;
        Ok(if deleted == 1 || expect.is_none() {
            WriteOutcome::Applied(())
        } else {
            WriteOutcome::Conflict
        })
    }

    async fn list_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.list(namespace, Level::Latest, between(after, before), limit).await
    }

    async fn peek_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.list(namespace, Level::Peek, between(after, before), limit).await
    }

    async fn search_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        filter: &ValueFilter,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let mut tests = bson::RawArrayBuf::new();
        tests.push(rawdoc! { "value": { "$lt": filter.below.as_str() } });
        if !filter.words.is_empty() {
            tests.push(rawdoc! { "value": { "$regex": filter.words.join("|") } });
        }
        let filter = rawdoc! { "_id": { "$gt": after, "$lt": before }, "$or": tests };
        self.list(namespace, Level::Peek, filter, limit).await
    }

    fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice> {
        let watched = (self.link.clone(), self.records(namespace), topic.to_owned());
        let attempts = stream::iter(0_u64..).then(move |attempt| {
            let (link, records, topic) = watched.clone();
            async move {
                if attempt > 0 {
                    tokio::time::sleep(WATCH_RETRY).await;
                }
                follow(link, records, topic).await.unwrap_or_else(|error| {
                    tracing::debug!("cannot watch, so waiters poll: {error}");
                    stream::empty().boxed()
                })
            }
        });
        let notices = attempts.flatten().take_until(self.link.closed()).boxed();
        // Unfolded, so that the change stream is dropped as it ends.
        stream::unfold(notices, async |mut notices| Some((notices.next().await?, notices)))
            .fuse()
            .boxed()
    }
}

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "fullDocument")]
    stored: Stored,
}

/// One change stream, until it fails. The server passes on only what names the topic, which spares
/// every other client a round trip for each write.
async fn follow(link: Link, records: Target, topic: String) -> Result<BoxStream<'static, Notice>> {
    let open = || {
        let records = records.clone();
        let pipeline = [doc! { "$match": { "fullDocument.notify": &topic } }];
        async move { records.watch().pipeline(pipeline).await }
    };
    let events = link.repeat(open).await?.map_err(error::of_read)?.with_type::<Event>();
    let written = stream::unfold(events, move |events| next_notice(link.clone(), events));
    Ok(stream::iter([Notice::Missed]).chain(written).boxed())
}

async fn next_notice(
    link: Link,
    mut events: ChangeStream<Event>,
) -> Option<(Notice, ChangeStream<Event>)> {
    while events.is_alive() {
        // The server answers within a second, with or without an event.
        let request = async move { (events.next_if_any().await, events) };
        let Ok(Sent::Done { output: (event, rest), .. }) = link.send(Needs::Primary, request).await
        else {
            break;
        };
        events = rest;
        if let Some(event) = event.ok()? {
            return Some((Notice::Written(event.stored.into_record().ok()?), events));
        }
    }
    None
}

//! Coordination records, in one collection of each service's database.

use std::time::Duration;

use bson::{Document, doc, rawdoc};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use lockstead_core::{
    Error, ErrorKind, Namespace, Result,
    seam::{Durability, Notice, Outcome, Record, RecordWrite, Register, Version},
};
use mongodb::{Collection, Database, options::ReadConcern};
use serde::{Deserialize, Serialize};

use crate::{
    MongoBackend, convert, error,
    stalled::unblocked,
    update::{self, Updated},
};

pub(crate) const COLLECTION: &str = "_lockstead";
const FORMAT: i32 = 1;

/// A linearizable read on a deposed primary would otherwise wait on the server for ever.
const READ_LIMIT: Duration = Duration::from_secs(20);
const WATCH_RETRY: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(rename = "_id")]
    key: String,
    format: i32,
    /// Random, because any counter could repeat after a delete or a rollback.
    #[serde(default)]
    version: i64,
    #[serde(default)]
    value: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    notify: Vec<String>,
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

impl MongoBackend {
    fn records(&self, namespace: &Namespace) -> Collection<Stored> {
        self.database(namespace).collection(COLLECTION)
    }
}

fn selector(key: &str, expect: Option<Version>) -> Document {
    match expect {
        Some(Version(version)) => doc! { "_id": key, "version": version.cast_signed() },
        None => doc! { "_id": key },
    }
}

/// A linearizable read waits for a write of the server's own to reach the journal, which an idle
/// server flushes only every 100 ms. A durable write that matches nothing makes it flush now.
async fn hasten_journal<T>(database: &Database) -> T {
    for pause in [1, 4, 16] {
        tokio::time::sleep(Duration::from_millis(pause)).await;
        let (database, nothing) = (database.clone(), rawdoc! { "q": { "_id": false }, "u": {} });
        // On a task of its own, since the driver closes the connection of a request that is dropped.
        let flush = async move {
            update::run(&database, COLLECTION, [nothing].into_iter().collect(), true).await
        };
        let _ = tokio::spawn(tokio::time::timeout(READ_LIMIT, flush)).await;
    }
    std::future::pending().await
}

#[async_trait::async_trait]
impl Register for MongoBackend {
    async fn get_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        let records = self.records(namespace);
        let find = records.find_one(selector(key, None)).read_concern(ReadConcern::linearizable());
        let database = self.database(namespace);
        let found = tokio::select! {
            biased;
            found = find.max_time(READ_LIMIT).into_future() => found,
            never = hasten_journal(&database) => never,
        };
        found.map_err(error::of_read)?.map(Stored::into_record).transpose()
    }

    async fn peek_record(&self, namespace: &Namespace, key: &str) -> Result<Option<Record>> {
        let records = self.records(namespace);
        let find = records.find_one(selector(key, None)).read_concern(ReadConcern::local());
        find.await.map_err(error::of_read)?.map(Stored::into_record).transpose()
    }

    async fn put_record(
        &self,
        namespace: &Namespace,
        write: RecordWrite,
    ) -> Result<Outcome<Version>> {
        let RecordWrite { key, expect, value, durability, notify } = write;
        let version = rand::random();
        let stored = Stored { key, format: FORMAT, version, value, notify };
        let replacement =
            bson::serialize_to_raw_document_buf(&stored).map_err(convert::unreadable)?;
        let statement = match expect {
            Some(Version(current)) => {
                rawdoc! { "q": { "_id": stored.key, "version": current.cast_signed() }, "u": replacement }
            }
            // No record matches, so this inserts, and fails if the key is taken.
            None => {
                rawdoc! { "q": { "_id": stored.key, "format": { "$exists": false } }, "u": replacement, "upsert": true }
            }
        };
        let (database, is_durable) = (self.database(namespace), durability == Durability::Durable);
        let applied =
            match update::run(&database, COLLECTION, [statement].into_iter().collect(), is_durable)
                .await?
            {
                Updated { refused: Some((_, error)), .. }
                    if error.kind() == ErrorKind::Conflict =>
                {
                    false
                }
                Updated { refused: Some((_, error)), .. } => return Err(error),
                Updated { matched, .. } => matched == 1,
            };
        Ok(if applied {
            Outcome::Applied(Version(version.cast_unsigned()))
        } else {
            Outcome::Conflict
        })
    }

    async fn delete_record(
        &self,
        namespace: &Namespace,
        key: &str,
        expect: Option<Version>,
    ) -> Result<Outcome<()>> {
        let records = self.records(namespace);
        let delete = records.delete_one(selector(key, expect)).into_future();
        let deleted = unblocked(self, delete).await.map_err(error::of_write)?.deleted_count;
        Ok(if deleted == 1 || expect.is_none() { Outcome::Applied(()) } else { Outcome::Conflict })
    }

    async fn list_records(
        &self,
        namespace: &Namespace,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let records = self.records(namespace);
        let find =
            records.find(doc! { "_id": { "$gt": after, "$lt": before } }).sort(doc! { "_id": 1 });
        let cursor = find.limit(limit as i64).read_concern(ReadConcern::local()).await;
        let stored: Vec<_> =
            cursor.map_err(error::of_read)?.try_collect().await.map_err(error::of_read)?;
        stored.into_iter().map(Stored::into_record).collect()
    }

    fn watch(&self, namespace: &Namespace, topic: &str) -> BoxStream<'static, Notice> {
        let (records, topic) = (self.records(namespace), topic.to_owned());
        let attempts = stream::iter(0_u64..).then(move |attempt| {
            let (records, topic) = (records.clone(), topic.clone());
            async move {
                if attempt > 0 {
                    tokio::time::sleep(WATCH_RETRY).await;
                }
                follow(&records, topic).await.unwrap_or_else(|e| {
                    tracing::debug!("cannot watch, so waiters poll: {}", error::of_read(e));
                    stream::empty().boxed()
                })
            }
        });
        let mut is_closed = self.is_closed.subscribe();
        let closed = async move { drop(is_closed.wait_for(|is_closed| *is_closed).await) };
        let notices = attempts.flatten().take_until(closed).boxed();
        // Unfolded, so that the change stream is dropped as it ends.
        stream::unfold(notices, async |mut notices| Some((notices.next().await?, notices)))
            .fuse()
            .boxed()
    }
}

/// One change stream, until it fails. The server passes on only what names the topic, which spares
/// every other client a round trip for each write.
async fn follow(
    records: &Collection<Stored>,
    topic: String,
) -> mongodb::error::Result<BoxStream<'static, Notice>> {
    #[derive(Deserialize)]
    struct Event {
        #[serde(rename = "fullDocument")]
        stored: Stored,
    }
    let pipeline = [doc! { "$match": { "fullDocument.notify": topic } }];
    let events = records.watch().pipeline(pipeline).await?.with_type::<Event>();
    let written = stream::unfold(events, async |mut events| {
        let record = events.next().await?.ok()?.stored.into_record().ok()?;
        Some((Notice::Written(record), events))
    });
    Ok(stream::iter([Notice::Missed]).chain(written).boxed())
}

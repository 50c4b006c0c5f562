//! Watches. The SDK has no change feed, so each topic that somebody watches has a mailbox: a
//! document that writers append record keys to, and that watchers poll.
//!
//! A mailbox is made by its watchers and expires by itself. Its first line is random, so that a
//! watcher can tell a new mailbox, and thus a gap, from the one that it was reading.

use std::time::Duration;

use couchbase::options::kv_options::{InsertOptions, ReplaceOptions};
use futures_util::{StreamExt, future::join_all, stream, stream::BoxStream};
use lockstead_core::{
    Namespace,
    seam::{Notice, Register, driven},
};

use crate::{
    CouchbaseBackend, keys,
    kv::{Kv, Miss},
};

const BINARY_FLAGS: u32 = 0x0300_0000;

const LIFETIME: Duration = Duration::from_secs(300);

/// A watcher empties a mailbox that has grown past this.
const MAX_BYTES: usize = 8 << 10;

/// Polls slow down from the first to the second while nothing happens.
const FAST_POLL: Duration = Duration::from_millis(5);
const SLOW_POLL: Duration = Duration::from_millis(100);

/// The pause after a failure, or while the namespace does not exist.
const RECOVERY: Duration = Duration::from_secs(2);

/// A notice is only a hint, and must not hold up the write that it is about.
const POST_TIMEOUT: Duration = Duration::from_secs(1);

fn mailbox(topic: &str) -> String {
    keys::fitted(&format!("%notices/{topic}"))
}

/// Tells the watchers of each topic, if it has any, that a record was written.
pub(crate) async fn post(kv: &Kv, topics: &[String], key: &str) {
    let line = format!("{}\n", serde_json::Value::from(key));
    let binary = kv.sdk().binary();
    let appends =
        topics.iter().map(|topic| Box::pin(binary.append(mailbox(topic), line.as_bytes(), None)));
    let _ = tokio::time::timeout(POST_TIMEOUT, join_all(appends)).await;
}

struct Watcher {
    backend: CouchbaseBackend,
    namespace: Namespace,
    id: String,
    /// What the mailbox held at the last look.
    seen: Vec<u8>,
    /// How long to wait before the next look, or `None` before the first.
    pause: Option<Duration>,
}

pub(crate) fn watch(
    backend: CouchbaseBackend,
    namespace: Namespace,
    topic: &str,
) -> BoxStream<'static, Notice> {
    let watcher = Watcher { backend, namespace, id: mailbox(topic), seen: Vec::new(), pause: None };
    stream::unfold(watcher, |watcher| driven(watcher.poll())).flat_map(stream::iter).boxed()
}

impl Watcher {
    async fn poll(mut self) -> Option<(Vec<Notice>, Self)> {
        if let Some(pause) = self.pause {
            tokio::time::sleep(pause).await;
        }
        let (notices, pause) = match self.look().await {
            Some(notices) if notices.is_empty() => {
                (notices, SLOW_POLL.min(self.pause.unwrap_or(FAST_POLL) * 2))
            }
            Some(notices) => (notices, FAST_POLL),
            None => {
                self.seen.clear();
                (Vec::from_iter(self.pause.is_none().then_some(Notice::Missed)), RECOVERY)
            }
        };
        self.pause = Some(pause);
        Some((notices, self))
    }

    /// What is new, or `None` if that cannot be told.
    async fn look(&mut self) -> Option<Vec<Notice>> {
        let kv = self.backend.open(&self.backend.layout.records(&self.namespace)).await.ok()??;
        let stored = kv.read(&self.id).await.ok()?;
        let stored = match stored {
            Some(stored) if stored.bytes.len() <= MAX_BYTES => stored,
            full => {
                self.renew(&kv, full.map(|full| full.cas)).await?;
                kv.read(&self.id).await.ok()??
            }
        };
        let earlier = std::mem::replace(&mut self.seen, stored.bytes);
        let Some(news) = self.seen.strip_prefix(&*earlier).filter(|_| !earlier.is_empty()) else {
            return Some(vec![Notice::Missed]);
        };
        let mut written: Vec<String> = news
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice(line).ok())
            .collect();
        written.dedup();
        let mut notices = Vec::new();
        for key in written {
            let record = self.backend.get_record(&self.namespace, &key).await.ok()?;
            notices.push(record.map_or(Notice::Missed, Notice::Written));
        }
        Some(notices)
    }

    /// Starts a new mailbox, unless another watcher just has.
    async fn renew(&self, kv: &Kv, over: Option<u64>) -> Option<()> {
        let first = format!("mailbox {:x}\n", rand::random::<u64>());
        let sdk = kv.sdk();
        let first = first.as_bytes();
        let written = match over {
            Some(cas) => {
                let options = ReplaceOptions::new().cas(cas).expiry(LIFETIME);
                kv.run(true, Box::pin(sdk.replace_raw(&self.id, first, BINARY_FLAGS, options)))
                    .await
            }
            None => {
                let options = InsertOptions::new().expiry(LIFETIME);
                kv.run(true, Box::pin(sdk.insert_raw(&self.id, first, BINARY_FLAGS, options))).await
            }
        };
        matches!(written, Ok(_) | Err(Miss::Lost)).then_some(())
    }
}

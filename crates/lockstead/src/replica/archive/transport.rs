//! An archive as a follower's source. It stands for the store as its last timeline has it.

use std::{path::Path, time::Duration};

use futures_util::TryStreamExt;
use lockstead_core::{Error, ErrorKind, Result};
use tokio::time::Instant;

use super::{
    Archive,
    view::{Search, View},
};
use crate::replica::{Entry, Feed, Standing, Transport};

/// How often a fetch that waits looks for a new record.
const POLL: Duration = Duration::from_millis(500);

/// One fetch reads no more records once its entries take this much memory.
const FEED_BYTES: usize = 4 << 20;

/// What one fetch leaves for the next.
#[derive(Default)]
pub(super) struct Cursor {
    view: Option<View>,
    next: Option<Next>,
}

/// The record in which the commits after a position start.
#[derive(Clone, Copy)]
struct Next {
    timeline: u32,
    after: u64,
    record: u64,
}

impl Archive {
    async fn feed(&self, after: u64) -> Result<Feed> {
        let mut cursor = self.cursor.lock().await;
        let Cursor { view, next } = &mut *cursor;
        let end = self.bucket.find_end(Search::Quick).await?;
        let view =
            match view.take().filter(|known| Some(known.end) == end && known.damage.is_none()) {
                Some(unchanged) => view.insert(unchanged),
                None => view.insert(self.bucket.view(Search::Quick).await?),
            };
        let timeline = match (&view.damage, view.catalog.timelines.last()) {
            (Some(damage), _) => return Err(damage.clone().into()),
            (None, timeline) => {
                timeline.ok_or_else(|| Error::incompatible("the archive has no timeline"))?
            }
        };

        let mut standing = view.tip.standing.clone();
        let mut snapshots = view.catalog.snapshots_of(timeline);
        // A new replica starts sooner from a snapshot than from the first commit.
        let starts_at_snapshot = after == 0 || timeline.opened < view.catalog.floor;
        standing.reaches_back_to = match snapshots.next() {
            Some(first) if starts_at_snapshot => first.position,
            _ => timeline.after,
        };
        let mut entries = Vec::new();
        if (standing.reaches_back_to..standing.position).contains(&after) {
            let first = match next
                .filter(|next| (next.timeline, next.after) == (timeline.number, after))
            {
                Some(next) => next.record.max(view.catalog.floor),
                None => {
                    self.bucket.first_record(view, timeline, |tip| tip.position() > after).await?
                }
            };
            let mut records = self.bucket.records(standing.history, first..=view.tip.sequence);
            let mut bytes = 0;
            while bytes < FEED_BYTES
                && let Some(record) = records.try_next().await?
            {
                bytes += record.entries.iter().map(Entry::footprint).sum::<usize>();
                entries.extend(record.entries.into_iter().filter(|entry| entry.position() > after));
                *next = Some(Next {
                    timeline: timeline.number,
                    after: record.tip.position(),
                    record: record.tip.sequence + 1,
                });
            }
        }
        Ok(Feed { standing, entries })
    }
}

/// A follower goes on trying, since a later snapshot may get it past a damaged object.
fn as_outage(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Incompatible | ErrorKind::NotFound => Error::unavailable(error.to_string()),
        _ => error,
    }
}

#[async_trait::async_trait]
impl Transport for Archive {
    async fn fetch(&self, after: u64, wait: Duration) -> Result<Feed> {
        let began = Instant::now();
        loop {
            let feed = self.feed(after).await.map_err(as_outage)?;
            if feed.standing.position != after || began.elapsed() >= wait {
                return Ok(feed);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn snapshot(&self, to: &Path) -> Result<()> {
        self.rebuild(None, to.to_owned()).await.map(drop).map_err(as_outage)
    }

    async fn demote(&self, _successor: u64) -> Result<Standing> {
        Err(Error::invalid("this replica follows an archive, and so cannot demote the primary"))
    }

    fn source(&self) -> Option<String> {
        Some(self.name().to_owned())
    }
}

//! Reads that see every write acknowledged before them.

use bson::{Document, RawDocument, RawDocumentBuf, Timestamp, raw::cstr, rawdoc};
use futures_util::StreamExt;
use lockstead_core::Result;
use mongodb::{
    ClientSession, Database, error as driver,
    raw_batch_cursor::{RawBatch, SessionRawBatchCursor},
};

use super::{Link, Needs, Sent, TIME_LIMIT, with_time_limit};
use crate::{Target, convert, database_of, error};

/// What a read sees.
#[derive(Clone, Copy)]
pub(crate) enum Level {
    /// Whatever the server has that passes for the primary. It may be a deposed one.
    Peek,
    /// Every acknowledged write, and perhaps some that are not yet durable.
    Latest,
    /// Every acknowledged durable write, and none that a failover could take back.
    Majority,
    /// The same, as of one moment.
    Snapshot,
    /// The moment of an earlier read.
    SnapshotAt(Timestamp),
}

impl Level {
    fn add_to(self, mut command: RawDocumentBuf, after: Option<Timestamp>) -> RawDocumentBuf {
        let mut concern = match (self, after) {
            (Self::Peek | Self::Latest, None) => rawdoc! { "level": "local" },
            // A deposed primary can reach any time locally. The confirmation has made every
            // earlier write durable, so nothing is missed.
            (Self::Peek | Self::Latest | Self::Majority, _) => rawdoc! { "level": "majority" },
            (Self::Snapshot, _) => rawdoc! { "level": "snapshot" },
            (Self::SnapshotAt(time), _) => rawdoc! { "level": "snapshot", "atClusterTime": time },
        };
        if let Some(time) = after {
            concern.append(cstr!("afterClusterTime"), time);
        }
        command.append(cstr!("readConcern"), concern);
        command
    }
}

/// The rest of a query's rows.
pub(crate) struct Cursor {
    link: Link,
    open: Option<(SessionRawBatchCursor, ClientSession)>,
}

pub(super) async fn run(
    database: Database,
    command: RawDocumentBuf,
) -> driver::Result<RawDocumentBuf> {
    database.run_raw_command(command).as_raw().await
}

/// The rows in the reply to a `find` or an `aggregate`.
pub(crate) fn first_batch(reply: &RawDocument) -> Result<Vec<&RawDocument>> {
    let cursor = reply.get_document("cursor").map_err(convert::unreadable)?;
    convert::rows(cursor.get_array("firstBatch").map_err(convert::unreadable)?)
}

impl Link {
    /// Runs a request until its answer is as fresh as `level` asks. The request is given the cluster
    /// time to wait for, if any.
    async fn read_at<T, F>(
        &self,
        target: &Target,
        level: Level,
        send: impl Fn(Option<Timestamp>) -> F,
    ) -> Result<driver::Result<T>>
    where
        F: Future<Output = Result<Sent<driver::Result<T>>>>,
    {
        if let Level::Peek | Level::SnapshotAt(_) = level {
            return Ok(self.repeat_sending(|| send(None)).await?.0);
        }
        let mut freshness = self.freshness(target);
        freshness.renew_in_time();
        loop {
            freshness.prove().await?;
            let (answer, server) = self.repeat_sending(|| send(freshness.after())).await?;
            // An error without a server never got as far as one.
            if server.is_none() && answer.is_err() || freshness.accepts(server.as_ref()) {
                return Ok(answer);
            }
        }
    }

    /// Runs a quick command with one reply.
    pub(crate) async fn read(
        &self,
        target: &Target,
        level: Level,
        command: RawDocumentBuf,
    ) -> Result<driver::Result<RawDocumentBuf>> {
        let command = with_time_limit(command, TIME_LIMIT);
        let send = |after| {
            let request = run(database_of(target), level.add_to(command.clone(), after));
            self.send(Needs::Primary, request)
        };
        self.read_at(target, level, send).await
    }

    /// Runs a request that lists what exists in the database of `target`, which takes no read concern.
    pub(crate) async fn list<T, F>(
        &self,
        target: &Target,
        request: impl Fn() -> F,
    ) -> Result<driver::Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = driver::Result<T>> + Send + 'static,
    {
        self.read_at(target, Level::Latest, |_| self.send(Needs::Primary, request())).await
    }

    /// Starts a query, and returns its first rows and the rest.
    ///
    /// It has no time limit, which the server would count over all of its batches. Instead the
    /// server is told to stop when the caller leaves.
    pub(crate) async fn query(
        &self,
        target: &Target,
        level: Level,
        command: RawDocumentBuf,
        batch_rows: u32,
    ) -> Result<driver::Result<(RawBatch, Cursor)>> {
        let send = |after| {
            let command = level.add_to(command.clone(), after);
            self.open_cursor(database_of(target), command, batch_rows)
        };
        self.read_at(target, level, send).await
    }

    async fn open_cursor(
        &self,
        database: Database,
        command: RawDocumentBuf,
        batch_rows: u32,
    ) -> Result<Sent<driver::Result<(RawBatch, Cursor)>>> {
        let mut session = self.start_session().await?;
        let id: Document = session.id().clone();
        let request = async move {
            let opened = database.run_raw_cursor_command(command).batch_size(batch_rows);
            (opened.session(&mut session).batch().await, session)
        };
        Ok(match self.send_in_session(Needs::Primary, Some(id), request).await? {
            Sent::Done { output: (Ok(mut cursor), mut session), server } => {
                // The first batch came with the reply.
                let first = cursor.stream(&mut session).next().await;
                let first = first.ok_or_else(|| convert::unreadable("a query has no rows"))?;
                let rest = Cursor { link: self.clone(), open: Some((cursor, session)) };
                let output = first.map(|first| {
                    let rest = rest.after(&first);
                    (first, rest)
                });
                Sent::Done { output, server }
            }
            Sent::Done { output: (Err(error), _), server } => {
                Sent::Done { output: Err(error), server }
            }
            Sent::Abandoned(cause) => Sent::Abandoned(cause),
        })
    }

    /// A session that adds no read concern of its own. Starting one sends nothing.
    pub(super) async fn start_session(&self) -> Result<ClientSession> {
        self.client().start_session().causal_consistency(false).await.map_err(error::of_read)
    }
}

impl Cursor {
    /// Closes it if `batch` was its last.
    fn after(mut self, batch: &RawBatch) -> Self {
        let id = batch.as_raw_document().get_document("cursor").and_then(|one| one.get_i64("id"));
        self.open.take_if(|_| id.is_ok_and(|id| id == 0));
        self
    }

    /// The next rows, and the rest.
    pub(crate) async fn next(mut self) -> Result<Option<(RawBatch, Self)>> {
        let Some((mut cursor, mut session)) = self.open.take() else { return Ok(None) };
        let id = session.id().clone();
        let request = async move {
            let batch = cursor.stream(&mut session).next().await;
            (batch, (cursor, session))
        };
        let (batch, open) =
            match self.link.send_in_session(Needs::Primary, Some(id), request).await? {
                Sent::Done { output, .. } => output,
                Sent::Abandoned(cause) => return Err(cause),
            };
        let Some(batch) = batch.transpose().map_err(error::of_read)? else { return Ok(None) };
        self.open = Some(open);
        let rest = self.after(&batch);
        Ok(Some((batch, rest)))
    }
}

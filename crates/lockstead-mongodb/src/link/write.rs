//! Write commands outside a transaction.
//!
//! They are sent as they are. The driver's helpers take no time limit, and hide the primary's term.
//! Without the helpers, a write is made retryable here: the server applies each number of a session
//! once, and answers a repetition from its record, also after a failover.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use bson::{RawDocumentBuf, Timestamp, oid::ObjectId, raw::cstr, rawdoc};
use lockstead_core::{Error, Result, seam::Durability};
use mongodb::{ClientSession, Database, action::Action, error as driver, options::ServerAddress};
use parking_lot::Mutex;
use serde::Deserialize;

use super::{Link, Needs, Sent, TIME_LIMIT, now};
use crate::{Target, convert, database_of, error};

/// A write that waits for another program's transaction gets this long, and then twice as long each
/// time. So one whose caller has left ends soon.
const FIRST_TIME_LIMIT: Duration = Duration::from_secs(1);

/// Above any number that the driver has used in a session before it became ours.
const FIRST_NUMBER: i64 = 1 << 48;

/// The reply to a write command.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Written {
    /// How many documents it inserted, deleted or matched.
    #[serde(rename = "n")]
    pub count: usize,
    /// Only an update has this.
    pub n_modified: Option<usize>,
    #[serde(default)]
    pub upserted: Vec<serde::de::IgnoredAny>,
    /// The term of the primary. A router leaves it out.
    pub election_id: Option<ObjectId>,
    #[serde(default)]
    pub write_errors: Vec<Refusal>,
    pub write_concern_error: Option<Refusal>,
}

/// Why a statement failed, or a majority did not confirm it.
#[derive(Deserialize)]
pub(crate) struct Refusal {
    /// The statement's place. In an ordered command, those before it were applied, and none after.
    #[serde(default)]
    pub index: usize,
    pub code: i32,
    #[serde(rename = "errmsg", default)]
    pub message: String,
}

impl Written {
    pub(crate) fn parse(reply: &RawDocumentBuf) -> Result<Self> {
        bson::deserialize_from_slice(reply.as_bytes()).map_err(convert::unreadable)
    }

    pub(crate) fn refusal(&self) -> Option<&Refusal> {
        self.write_errors.first()
    }

    /// How many documents a command of one statement matched, unless that was refused.
    pub(crate) fn counted(&self) -> Result<usize> {
        match self.refusal() {
            Some(refusal) => Err(error::of_code(refusal.code, &refusal.message)),
            None => Ok(self.count),
        }
    }

    pub(crate) fn has_changed(&self) -> bool {
        self.changed() > 0
    }

    /// How many documents it changed.
    pub(crate) fn changed(&self) -> usize {
        self.n_modified.unwrap_or(self.count) + self.upserted.len()
    }
}

/// Adds the write concern of everything that is acknowledged as durable.
pub(crate) fn durable(mut command: RawDocumentBuf) -> RawDocumentBuf {
    command.append(cstr!("writeConcern"), rawdoc! { "w": "majority", "j": true });
    command
}

pub(crate) fn with_time_limit(mut command: RawDocumentBuf, limit: Duration) -> RawDocumentBuf {
    command.append(cstr!("maxTimeMS"), i32::try_from(limit.as_millis()).unwrap_or(i32::MAX));
    command
}

/// A session for retryable writes, and the last number that was used in it.
pub(super) struct WriteSession(ClientSession, i64);

/// Puts its session back when it is dropped. The driver must not get one back, since its own
/// numbers would be too low for it.
struct Borrowed {
    /// Taken only by the drop.
    session: Option<WriteSession>,
    pool: Arc<Mutex<Vec<WriteSession>>>,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.pool.lock().extend(self.session.take());
    }
}

impl Borrowed {
    async fn run(
        mut self,
        database: Database,
        mut command: RawDocumentBuf,
    ) -> (driver::Result<RawDocumentBuf>, Self) {
        let session = self.session.as_mut().map(|WriteSession(session, number)| {
            command.append(cstr!("txnNumber"), *number);
            session
        });
        let request = database.run_raw_command(command);
        let reply = request.optional(session, |request, own| request.session(own)).as_raw().await;
        (reply, self)
    }
}

/// An attempt that did not settle the write.
struct Setback {
    error: Error,
    /// The server's code, if it gave one.
    code: Option<i32>,
    is_failover: bool,
}

impl Setback {
    fn of_code(code: i32, error: Error) -> Self {
        Self { error, code: Some(code), is_failover: error::is_failover_code(code) }
    }
}

/// Tells a reply that settles a write, as applied or as refused for good, from one that does not.
fn judge(
    reply: driver::Result<RawDocumentBuf>,
    server: Option<&ServerAddress>,
) -> Result<Written, Setback> {
    let reply = reply.map_err(|failure| Setback {
        code: error::code(&failure),
        is_failover: error::is_failover(&failure),
        error: if server.is_some() { error::of_write(failure) } else { error::of_read(failure) },
    })?;
    let written = Written::parse(&reply).map_err(|error| Setback {
        error: error::in_doubt(&error),
        code: None,
        is_failover: false,
    })?;
    if let Some(Refusal { code, message, .. }) = &written.write_concern_error {
        let cause = format!("MongoDB: a majority did not confirm the write ({message:.200})");
        return Err(Setback::of_code(*code, Error::outcome_unknown(cause)));
    }
    let is_transient = |one: &&Refusal| error::of_code(one.code, &one.message).is_transient();
    if let Some(Refusal { code, message, index }) = written.write_errors.iter().find(is_transient) {
        let error = match index + written.count {
            0 => error::of_write_code(*code, message),
            _ => error::in_doubt(&error::of_code(*code, message)),
        };
        return Err(Setback::of_code(*code, error));
    }
    Ok(written)
}

impl Link {
    /// Sends a write once, for a caller that copes with a lost reply and looks again after a refusal.
    /// That spares the server the record of a retryable write.
    pub(crate) async fn write_once(
        &self,
        target: &Target,
        command: RawDocumentBuf,
        durability: Durability,
    ) -> Result<Written> {
        self.write_once_within(target, command, durability, TIME_LIMIT).await
    }

    /// The same, with a time limit of the caller's.
    pub(crate) async fn write_once_within(
        &self,
        target: &Target,
        mut command: RawDocumentBuf,
        durability: Durability,
        time_limit: Duration,
    ) -> Result<Written> {
        let needs = match durability {
            Durability::Durable | Durability::Ordered => {
                self.0.owes_flush.store(false, Ordering::Relaxed);
                command = durable(command);
                Needs::Majority
            }
            Durability::Relaxed => {
                command.append(cstr!("writeConcern"), rawdoc! { "w": 1, "j": false });
                Needs::Primary
            }
        };
        let sent = now();
        let request = super::read::run(database_of(target), with_time_limit(command, time_limit));
        let (reply, server) = match self.send(needs, request).await? {
            Sent::Done { output, server } => (output, server),
            Sent::Abandoned(cause) => return Err(error::in_doubt(&cause)),
        };
        let written = judge(reply, server.as_ref()).map_err(|setback| setback.error)?;
        if written.has_changed() {
            if needs == Needs::Majority {
                self.note_confirmed(server.as_ref(), sent);
            }
            self.await_old_read_leases(written.election_id).await;
        }
        Ok(written)
    }

    /// Applies a write durably and once, through any failover. `subject` names what it writes to.
    pub(crate) async fn write(
        &self,
        target: &Target,
        subject: impl std::fmt::Display,
        command: RawDocumentBuf,
    ) -> Result<Written> {
        let command = durable(command);
        let mut freshness = self.freshness(target);
        loop {
            let (written, server) =
                self.write_retrying(target, &subject, &command, freshness.after()).await?;
            if written.has_changed() || freshness.accepts(server.as_ref()) {
                self.await_old_read_leases(written.election_id).await;
                return Ok(written);
            }
            // It changed nothing, perhaps only because that server's data is old.
            freshness.prove().await?;
        }
    }

    async fn write_retrying(
        &self,
        target: &Target,
        subject: &impl std::fmt::Display,
        command: &RawDocumentBuf,
        after: Option<Timestamp>,
    ) -> Result<(Written, Option<ServerAddress>)> {
        let mut session = self.borrow_session().await?;
        let mut retry = self.retry();
        let mut time_limit = FIRST_TIME_LIMIT;
        let mut is_first = true;
        let mut is_in_doubt = false;
        let mut _turn = Vec::new();
        let failure = loop {
            let mut attempt = with_time_limit(command.clone(), time_limit);
            if let Some(time) = after {
                attempt.append(cstr!("readConcern"), rawdoc! { "afterClusterTime": time });
            }
            let sent = now();
            let request = session.run(database_of(target), attempt);
            let (reply, server) = match self.send(Needs::Majority, request).await {
                Ok(Sent::Done { output: (reply, returned), server }) => {
                    session = returned;
                    (reply, server)
                }
                Ok(Sent::Abandoned(cause)) => return Err(error::in_doubt(&cause)),
                Err(unsent) => break unsent,
            };
            let setback = match judge(reply, server.as_ref()) {
                Ok(written) => {
                    // A repetition may be answered from the record, which confirms nothing anew.
                    if is_first && written.has_changed() {
                        self.note_confirmed(server.as_ref(), sent);
                    }
                    return Ok((written, server));
                }
                Err(setback) => setback,
            };
            is_first = false;
            is_in_doubt |= setback.error.is_in_doubt();
            if setback.code == Some(error::TIME_LIMIT_EXPIRED) {
                // However many callers wait for one document, they then take one connection.
                if time_limit == FIRST_TIME_LIMIT {
                    let place = format!("{} {subject}", target.namespace());
                    _turn = self.0.blocked_writes.take(&[place]).await;
                }
                time_limit = TIME_LIMIT.min(time_limit * 2);
                // The caller's own deadline ends this wait. A fail point answers at once.
                self.retry().after(setback.error).await?;
            } else if !setback.is_failover {
                break setback.error;
            } else if let Err(error) = retry.after(setback.error).await {
                break error;
            }
        };
        // Once an attempt may have been applied, no later failure makes the outcome known.
        Err(if is_in_doubt && !failure.is_in_doubt() { error::in_doubt(&failure) } else { failure })
    }

    async fn borrow_session(&self) -> Result<Borrowed> {
        let pool = Arc::clone(&self.0.write_sessions);
        let idle = pool.lock().pop();
        let session = match idle {
            Some(WriteSession(session, number)) => WriteSession(session, number + 1),
            None => WriteSession(self.start_session().await?, FIRST_NUMBER),
        };
        Ok(Borrowed { session: Some(session), pool })
    }
}

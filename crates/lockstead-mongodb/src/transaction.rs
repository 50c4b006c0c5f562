//! The statements of one transaction, up to its commit.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering},
};

use bson::{RawArrayBuf, RawDocumentBuf, Timestamp, oid::ObjectId, rawdoc};
use lockstead_core::{
    Error, ErrorKind, Result, Revision,
    seam::{Change, Commit, Expect},
};
use mongodb::{
    ClientSession, Database,
    error::{self as driver, TRANSIENT_TRANSACTION_ERROR},
    options::{ReadConcern, WriteConcern},
};

use crate::{
    bulk, convert, error,
    link::{Link, TIME_LIMIT, Written, first_batch, with_time_limit},
    register,
    statement::{self, KeySource},
};

/// Why a transaction has not committed.
pub(crate) enum TransactionError {
    /// Another would end the same way.
    Refused(Error),
    /// Another writer was in its way.
    Conflict,
    /// Its server has gone.
    Failover(Error),
    /// It takes the longer way: a command for each write, with the [stored key](statement::needs_stored_key).
    NeedsLongerWay,
    /// The commits at these places of a group must go by themselves.
    Declined(Vec<usize>),
}

impl From<Error> for TransactionError {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<driver::Error> for TransactionError {
    fn from(error: driver::Error) -> Self {
        if error::is_failover(&error) || error::code(&error) == Some(error::TIME_LIMIT_EXPIRED) {
            Self::Failover(error::of_read(error))
        } else if error.contains_label(TRANSIENT_TRANSACTION_ERROR) {
            Self::Conflict
        } else {
            Self::Refused(error::of_read(error))
        }
    }
}

/// Whether a refusal says something about the stored data, which a deposed primary can get wrong.
pub(crate) fn depends_on_data(error: &Error) -> bool {
    use ErrorKind::{Conflict, Duplicate, LockLost, NotFound};
    matches!(error.kind(), Conflict | Duplicate | LockLost | NotFound)
}

/// A transaction that only has to be committed.
pub(crate) struct Staged {
    pub session: ClientSession,
    /// See [`hold`]. It is to be aborted once the commit has ended.
    pub holder: Option<ClientSession>,
    /// The term of the primary that has it.
    pub term: Option<ObjectId>,
    pub has_changed: bool,
}

/// Checks a commit's fences and revisions, and writes its changes.
pub(crate) async fn stage(
    link: Link,
    database: Database,
    commit: Arc<Commit>,
    key_source: KeySource,
    after: Option<Timestamp>,
) -> Result<Staged, TransactionError> {
    let mut main = Transaction::begin(&database, after).await?;
    let holder = async {
        if let ([fence], [change], KeySource::Change) =
            (&*commit.fences, &*commit.changes, key_source)
            && main.suits_bulk_write(&link, change).await?
        {
            return main.apply_fenced(&link, &commit, fence, change).await.map(|()| None);
        }
        if !main.touch_fences(&commit.fences).await? || !main.is_in_epoch(&link, &commit) {
            return Err(Commit::fence_refused().into());
        }
        let mut unchanged = Vec::new();
        let mut changed = 0;
        for change in &commit.changes {
            if main.apply(change, key_source).await? {
                changed += 1;
            } else if let Some(body) = &change.body {
                unchanged.push((change, convert::revision(body)));
            }
        }
        match changed > 0 && !unchanged.is_empty() {
            true => hold(&database, &unchanged).await.map(Some),
            false => Ok(None),
        }
    };
    let holder = holder.await;
    main.into_staged(holder).await
}

/// Keeps others from changing the documents that a commit leaves as they are, until it has ended.
///
/// Only a write does that, and change streams would show one that was committed. So a second
/// transaction deletes them, and is never committed. It begins after the first has made its writes:
/// of two commits that each depend on what the other changes, at least one then meets a conflict.
async fn hold(
    database: &Database,
    documents: &[(&Change, Revision)],
) -> Result<ClientSession, TransactionError> {
    let mut holder = Transaction::begin(database, None).await?;
    let held = async {
        for (change, revision) in documents {
            let selector = statement::selector(&change.key)?;
            let collection = change.collection.as_str();
            let remove = rawdoc! { "findAndModify": collection, "query": selector, "remove": true };
            let reply = holder.run(remove).await?;
            let found = reply.get_document("value").ok().map(convert::to_document).transpose()?;
            if found.is_none_or(|found| found.revision != *revision) {
                return Err(TransactionError::Conflict);
            }
        }
        Ok(())
    };
    match held.await {
        Ok(()) => Ok(holder.session),
        Err(failure) => {
            abort(holder.session).await;
            Err(failure)
        }
    }
}

pub(crate) async fn abort(mut session: ClientSession) {
    // If the abort is lost, the transaction is cleared as a stalled one.
    let _ = session.abort_transaction().await;
}

fn check(
    change: &Change,
    written: &Written,
    key_source: KeySource,
) -> Result<(), TransactionError> {
    if statement::needs_stored_key(written, key_source) {
        return Err(TransactionError::NeedsLongerWay);
    }
    Ok(statement::check(change, written)?)
}

pub(crate) struct Transaction<'a> {
    database: &'a Database,
    session: ClientSession,
    term: Option<ObjectId>,
    has_changed: bool,
}

impl<'a> Transaction<'a> {
    pub(crate) async fn begin(
        database: &'a Database,
        after: Option<Timestamp>,
    ) -> driver::Result<Self> {
        let mut session = database.client().start_session().await?;
        if let Some(time) = after {
            session.advance_operation_time(time);
        }
        let mut durable = WriteConcern::majority();
        durable.journal = Some(true);
        // `local` reads one snapshot too, the primary's latest. With `snapshot` a router would
        // choose the time, and may not have heard of a write through another router.
        let begin = session.start_transaction().read_concern(ReadConcern::local());
        begin.write_concern(durable).max_commit_time(TIME_LIMIT).await?;
        Ok(Self { database, session, term: None, has_changed: false })
    }

    /// Ends the staging, and aborts the transaction if that failed.
    pub(crate) async fn into_staged(
        self,
        holder: Result<Option<ClientSession>, TransactionError>,
    ) -> Result<Staged, TransactionError> {
        let Self { session, term, has_changed, .. } = self;
        match holder {
            Ok(holder) => Ok(Staged { session, holder, term, has_changed }),
            Err(failure) => {
                abort(session).await;
                Err(failure)
            }
        }
    }

    pub(crate) async fn run(&mut self, command: RawDocumentBuf) -> driver::Result<RawDocumentBuf> {
        let request = self.database.run_raw_command(with_time_limit(command, TIME_LIMIT));
        request.session(&mut self.session).as_raw().await
    }

    pub(crate) async fn write(
        &mut self,
        command: RawDocumentBuf,
    ) -> Result<Written, TransactionError> {
        let written = Written::parse(&self.run(command).await?)?;
        self.term = written.election_id;
        self.has_changed |= written.has_changed();
        Ok(written)
    }

    /// Says whether all of the fence records exist. Reading them is not enough: only a change
    /// conflicts with the delete that revokes a fence.
    pub(crate) async fn touch_fences(
        &mut self,
        fences: &[String],
    ) -> Result<bool, TransactionError> {
        let keys: BTreeSet<_> = fences.iter().map(String::as_str).collect();
        let selector = match keys.first() {
            None => return Ok(true),
            Some(only) if keys.len() == 1 => rawdoc! { "_id": *only },
            Some(_) => rawdoc! { "_id": { "$in": RawArrayBuf::from_iter(keys.iter().copied()) } },
        };
        let touch =
            rawdoc! { "q": selector, "u": register::count_commit(), "multi": keys.len() > 1 };
        let command = rawdoc! { "update": register::COLLECTION, "updates": [touch] };
        Ok(self.write(command).await?.counted()? == keys.len())
    }

    /// Whether the relaxed writes that a commit rests on are in the log of this transaction's
    /// primary. That is known once it has written.
    pub(crate) fn is_in_epoch(&self, link: &Link, commit: &Commit) -> bool {
        commit.log_epoch.is_none()
            || self.term.is_some() && link.log_epoch(self.term) == commit.log_epoch
    }

    /// Carries out one change, and says whether that changed anything.
    async fn apply(
        &mut self,
        change: &Change,
        key_source: KeySource,
    ) -> Result<bool, TransactionError> {
        if let Expect::Revision(expected) = change.expect {
            change.check(self.revision_of(change).await?)?;
            if change.body.as_ref().map(convert::revision) == Some(expected) {
                return Ok(false);
            }
        }
        let written = self.write(statement::command(change, key_source)?).await?;
        check(change, &written, key_source)?;
        Ok(written.has_changed())
    }

    /// Whether only the write itself is left to do for a change, and the server can take it with
    /// its fence.
    async fn suits_bulk_write(
        &mut self,
        link: &Link,
        change: &Change,
    ) -> Result<bool, TransactionError> {
        Ok(match change.expect {
            _ if link.lacks_bulk_write().load(Ordering::Relaxed) => false,
            Expect::Revision(expected) => {
                change.body.as_ref().map(convert::revision) != Some(expected)
                    && self.revision_of(change).await? == Some(expected)
            }
            _ => true,
        })
    }

    /// Touches a fence record and carries out a change, with one command.
    async fn apply_fenced(
        &mut self,
        link: &Link,
        commit: &Commit,
        fence: &str,
        change: &Change,
    ) -> Result<(), TransactionError> {
        let command = bulk::command(self.database.name(), fence, change)?;
        let admin = self.database.client().database("admin");
        let request = admin.run_raw_command(with_time_limit(command, TIME_LIMIT));
        let reply = match request.session(&mut self.session).as_raw().await {
            Ok(reply) => reply,
            Err(failure) if error::is_unknown_command(&failure) => {
                link.lacks_bulk_write().store(true, Ordering::Relaxed);
                return Err(TransactionError::NeedsLongerWay);
            }
            // The longer way gives a refusal its usual words.
            Err(failure) => {
                return Err(match failure.into() {
                    TransactionError::Refused(_) => TransactionError::NeedsLongerWay,
                    other => other,
                });
            }
        };
        let [touched, written] = &*bulk::replies(&reply)? else {
            return Err(TransactionError::NeedsLongerWay);
        };
        self.term = touched.election_id;
        self.has_changed = true;
        if touched.counted()? == 0 || !self.is_in_epoch(link, commit) {
            return Err(Commit::fence_refused().into());
        }
        check(change, written, KeySource::Change)
    }

    async fn revision_of(&mut self, change: &Change) -> Result<Option<Revision>, TransactionError> {
        let reply = self.run(statement::find(change.collection.as_str(), &change.key)?).await?;
        let found = first_batch(&reply)?.pop().map(convert::to_document).transpose()?;
        Ok(found.map(|document| document.revision))
    }
}

//! Commits: one plain write where that is enough, else a transaction.

use std::time::Duration;

use bson::{Document, RawDocumentBuf, doc};
use lockstead_core::{
    Body, Error, KEY_FIELD, Key, Namespace, Result,
    seam::{Change, Commit, Expect},
    value,
};
use mongodb::{
    ClientSession, Collection,
    action::Action,
    error::{self as driver, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT},
    options::ReadConcern,
};

use crate::{
    MongoBackend, convert, durable,
    error::{self, Duplicate},
    register,
};

const MAX_BACKOFF: Duration = Duration::from_millis(50);

/// Why a write stopped.
pub(crate) enum Failure {
    Refused(Error),
    Driver(driver::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<driver::Error> for Failure {
    fn from(error: driver::Error) -> Self {
        Self::Driver(error)
    }
}

impl Failure {
    /// The error for a write outside a transaction.
    pub(crate) fn of_write(self) -> Error {
        match self {
            Self::Refused(error) => error,
            Self::Driver(error) => error::of_write(error),
        }
    }

    /// Names the document or the unique index, if that is what `error` is about.
    pub(crate) fn of_change(error: driver::Error, change: &Change) -> Self {
        match error::duplicate(&error, &change.collection) {
            Some(Duplicate::Key) => change.already_exists().into(),
            Some(Duplicate::Indexed(duplicate)) => duplicate.into(),
            None => error.into(),
        }
    }
}

pub(crate) fn selector(key: &Key) -> Result<Document> {
    // `$eq`, so that a key that looks like an operator or a regex stays a value.
    Ok(doc! { KEY_FIELD: { "$eq": value::to_bson(key.value())? } })
}

impl MongoBackend {
    pub(crate) async fn apply_commit(&self, namespace: &Namespace, commit: &Commit) -> Result<()> {
        if let ([], [change]) = (&*commit.fences, &*commit.changes)
            && !matches!(change.expect, Expect::Revision(_))
        {
            let collection = self.collection(namespace, change.collection.as_str());
            return write(&collection, change, None).await.map_err(Failure::of_write);
        }

        let _turns = self.fence_turns.take(&commit.fences).await;
        let mut session = self.client.start_session().await.map_err(error::of_read)?;
        let mut backoff = Duration::from_millis(1);
        loop {
            let failure = match self.stage(namespace, commit, &mut session).await {
                Ok(()) => match finish(&mut session).await {
                    Ok(()) => return Ok(()),
                    Err(e) if e.contains_label(TRANSIENT_TRANSACTION_ERROR) => Failure::Driver(e),
                    Err(e) => return Err(error::of_write(e)),
                },
                Err(failure) => {
                    // If the abort is lost, the transaction is cleared as a stalled one.
                    let _ = session.abort_transaction().await;
                    failure
                }
            };
            match failure {
                Failure::Refused(error) => return Err(error),
                Failure::Driver(e) if error::is_worth_another_transaction(&e) => {}
                Failure::Driver(e) => return Err(error::of_read(e)),
            }
            tokio::time::sleep(backoff.mul_f64(rand::random())).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
        }
    }

    async fn stage(
        &self,
        namespace: &Namespace,
        commit: &Commit,
        session: &mut ClientSession,
    ) -> Result<(), Failure> {
        session
            .start_transaction()
            .read_concern(ReadConcern::snapshot())
            .write_concern(durable())
            .await?;
        let records = self.collection(namespace, register::COLLECTION);
        for fence in &commit.fences {
            // Reading is not enough: only a change conflicts with the delete that revokes a fence.
            let touch =
                records.update_one(doc! { "_id": fence }, doc! { "$inc": { "commits": 1_i64 } });
            if touch.session(&mut *session).await?.matched_count == 0 {
                return Err(Commit::fence_refused().into());
            }
        }
        for change in &commit.changes {
            let collection = self.collection(namespace, change.collection.as_str());
            if let Expect::Revision(expected) = change.expect {
                let current =
                    collection.find_one(selector(&change.key)?).session(&mut *session).await?;
                let current = current.as_deref().map(convert::to_document).transpose()?;
                change.check(current.map(|document| document.revision))?;
                // Rewriting the same content would be skipped, and so would not hold the document
                // still while the other changes commit.
                if commit.changes.len() > 1
                    && change.body.as_ref().map(convert::revision) == Some(expected)
                {
                    collection.delete_one(selector(&change.key)?).session(&mut *session).await?;
                }
            }
            write(&collection, change, Some(session)).await?;
        }
        Ok(())
    }
}

/// Commits, asking again for as long as the answer is in doubt.
async fn finish(session: &mut ClientSession) -> driver::Result<()> {
    loop {
        match session.commit_transaction().await {
            Err(e) if e.contains_label(UNKNOWN_TRANSACTION_COMMIT_RESULT) => {
                tokio::time::sleep(MAX_BACKOFF).await
            }
            result => return result,
        }
    }
}

/// Applies one change. An expected revision has been checked already.
pub(crate) async fn write(
    collection: &Collection<RawDocumentBuf>,
    change: &Change,
    session: Option<&mut ClientSession>,
) -> Result<(), Failure> {
    let (selector, upsert) = (selector(&change.key)?, change.expect != Expect::Present);
    let found = match (&change.body, change.expect) {
        (None, _) => {
            let delete = collection.delete_one(selector).optional(session, |d, s| d.session(s));
            delete.await.map(|deleted| deleted.deleted_count)
        }
        (Some(body), Expect::Absent) => {
            let insert = collection.insert_one(convert::to_raw(Some(&change.key), body)?);
            insert.optional(session, |i, s| i.session(s)).await.map(|_| 0)
        }
        // A replacement may not have a name such as `$schema` at its top, but a literal may.
        (Some(body), _) if has_dollar_field(body)? => {
            let literal =
                Document::try_from(convert::to_raw(None, body)?).map_err(convert::unreadable)?;
            let whole = doc! { "$mergeObjects": [{ KEY_FIELD: "$_id" }, { "$literal": literal }] };
            let update = collection.update_one(selector, vec![doc! { "$replaceWith": whole }]);
            update
                .upsert(upsert)
                .optional(session, |u, s| u.session(s))
                .await
                .map(|u| u.matched_count)
        }
        (Some(body), _) => {
            let replace = collection.replace_one(selector, convert::to_raw(None, body)?);
            replace
                .upsert(upsert)
                .optional(session, |r, s| r.session(s))
                .await
                .map(|r| r.matched_count)
        }
    };
    match found.map_err(|error| Failure::of_change(error, change))? {
        0 if change.expect == Expect::Present => Ok(change.check(None)?),
        _ => Ok(()),
    }
}

pub(crate) fn has_dollar_field(body: &Body) -> Result<bool> {
    let is_dollar = |name: &String| name.starts_with('$');
    Ok(body.as_str().contains("\"$")
        && body.json()?.as_object().is_some_and(|fields| fields.keys().any(is_dollar)))
}

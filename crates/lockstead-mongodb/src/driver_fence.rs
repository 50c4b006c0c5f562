//! Fencing a transaction that an application runs through a MongoDB driver of its own.
//!
//! Its first statement changes a fence record, as a commit of Lockstead's does. The record also lists
//! the sessions that may do so, so that whoever deletes it can abort the transaction in its way.

use bson::{Bson, Document, Uuid, doc, rawdoc};
use lockstead_core::{
    Error, Namespace, Result,
    seam::{Commit, DriverFence, Durability},
    value,
};
use mongodb::{ClientSession, error as driver};
use serde_json::json;

use crate::{
    MongoBackend, Target, convert, error,
    link::{Level, first_batch},
    register::{self, COLLECTION},
    stalled::{self, STALL_TIMEOUT},
};

/// `ConversionFailure`, which is how the statement fails.
const REFUSAL_CODE: i32 = 241;

/// A record forgets the oldest session past this many.
const MAX_SESSIONS: i32 = 256;

/// A record can be held up for a moment by other causes, which deserve no warning.
const ROUNDS_BEFORE_WARNING: u32 = 5;

/// How one attempt to abort a fenced transaction ended.
enum AbortOutcome {
    Done,
    NoSessions,
    NoneSeen,
}

/// The statement. A missing record makes it fail, where a plain update would leave it to the
/// application to look at a count. The server's message quotes the text that is no number.
fn statement(database: &str, key: &str) -> DriverFence {
    let refusal = "Lockstead: the lock is no longer held";
    let step = json!({ "$toLong": { "$cond": ["$format", "1", refusal] } });
    let commits = json!({ "$add": [{ "$ifNull": ["$commits", 0] }, step] });
    let command = json!({
        "findAndModify": COLLECTION, "query": { "_id": key }, "upsert": true,
        "update": [{ "$set": { "commits": commits } }], "fields": { "_id": 1 },
    });
    DriverFence { database: database.to_owned(), command, refusal_code: REFUSAL_CODE }
}

impl MongoBackend {
    /// Lists a session in a fence record, and returns the statement for its next transaction.
    pub(crate) async fn admit_session(
        &self,
        namespace: &Namespace,
        key: &str,
        session: Uuid,
    ) -> Result<DriverFence> {
        let session = bson::Binary::from(session);
        let known = rawdoc! { "$ifNull": ["$sessions", []] };
        let is_other = rawdoc! { "$ne": ["$$this", session.clone()] };
        let others = rawdoc! { "$filter": { "input": known, "cond": is_other } };
        // For the latest session this changes nothing, and so does not wait for its transaction.
        let sessions =
            rawdoc! { "$slice": [{ "$concatArrays": [[session], others] }, MAX_SESSIONS] };
        let update = rawdoc! { "q": { "_id": key }, "u": [{ "$set": { "sessions": sessions } }] };
        let command = rawdoc! { "update": COLLECTION, "updates": [update] };
        let records = self.records(namespace);
        // A failover that loses this also aborts the session's transaction.
        let written = self.link.write_once(&records, command, Durability::Relaxed).await?;
        if written.counted()? == 0 {
            return Err(Commit::fence_refused());
        }
        Ok(statement(&records.namespace().db, key))
    }

    /// Runs the deletion of a record, and aborts any fenced transaction that holds it up.
    pub(crate) async fn past_fenced_transactions<T>(
        &self,
        records: &Target,
        key: &str,
        delete: impl Future<Output = T>,
    ) -> T {
        let clear = async {
            let mut rounds_in_vain = 0;
            loop {
                tokio::time::sleep(STALL_TIMEOUT).await;
                // Boxed, so that the rare path does not make every deletion's future large.
                match Box::pin(self.abort_latest(records, key)).await {
                    Ok(AbortOutcome::Done | AbortOutcome::NoSessions) => {}
                    Ok(AbortOutcome::NoneSeen) | Err(_) => rounds_in_vain += 1,
                }
                if rounds_in_vain == ROUNDS_BEFORE_WARNING {
                    rounds_in_vain += 1;
                    tracing::warn!(
                        "a lock cannot pass on, probably because its holder has a MongoDB transaction open; to abort that, this user needs the privileges `inprog` and `killAnySession`"
                    );
                }
            }
        };
        tokio::select! {
            biased;
            output = delete => output,
            never = clear => never,
        }
    }

    /// The server does not say which transaction has a record. An earlier session may be back in its
    /// pool and at other work, so only the latest that has a transaction open is aborted.
    async fn abort_latest(&self, records: &Target, key: &str) -> Result<AbortOutcome> {
        let sessions = self.sessions_in(records, key).await?;
        if sessions.is_empty() {
            return Ok(AbortOutcome::NoSessions);
        }
        let listed = doc! { "lsid.id": { "$in": &sessions } };
        let open = stalled::open_transactions(self.link.clone(), listed).await?;
        let is_of = |transaction: &Document, session: &Bson| {
            transaction.get_document("lsid").is_ok_and(|id| id.get("id") == Some(session))
        };
        let mut in_order = sessions.iter().filter_map(|id| open.iter().find(|one| is_of(one, id)));
        let Some(latest) = in_order.next() else { return Ok(AbortOutcome::NoneSeen) };
        tracing::info!("aborting a transaction whose lock is no longer held");
        stalled::abort(&self.link, &[latest]).await.map(|()| AbortOutcome::Done)
    }

    /// The ids of the sessions that a record lists, the latest first.
    async fn sessions_in(&self, records: &Target, key: &str) -> Result<Vec<Bson>> {
        #[derive(serde::Deserialize)]
        struct Listed {
            #[serde(default)]
            sessions: Vec<Bson>,
        }
        let reply = self.link.read(records, Level::Peek, register::find(key)).await?;
        let reply = reply.map_err(error::of_read)?;
        let Some(record) = first_batch(&reply)?.pop() else { return Ok(Vec::new()) };
        let Listed { sessions } =
            bson::deserialize_from_slice(record.as_bytes()).map_err(convert::unreadable)?;
        Ok(sessions)
    }
}

/// Runs the statement that `prepare` gives for a session's id, in that session's transaction.
///
/// The driver's errors come as they are, since their labels say whether to try again. Lockstead's
/// own come as [custom](driver::Error::get_custom) ones.
pub async fn fence_transaction<F: Future<Output = Result<DriverFence>>>(
    session: &mut ClientSession,
    prepare: impl FnOnce(Uuid) -> F,
) -> driver::Result<()> {
    // The driver has no other way to say whether a transaction is open. Neither call sends anything.
    if session.start_transaction().await.is_ok() {
        session.abort_transaction().await?;
        let fault = "the session has no transaction to fence; start one first";
        return Err(driver::Error::custom(Error::invalid(fault)));
    }
    let id = session.id().get("id").cloned().unwrap_or_default();
    let fence = prepare(bson::deserialize_from_bson(id)?).await.map_err(driver::Error::custom)?;
    let command = value::to_bson(&fence.command).map_err(driver::Error::custom)?;
    let database = session.client().database(&fence.database);
    let statement = database.run_command(bson::deserialize_from_bson(command)?);
    match statement.session(session).await {
        Err(failure) if error::code(&failure) == Some(fence.refusal_code) => {
            Err(driver::Error::custom(Commit::fence_refused()))
        }
        reply => reply.map(drop),
    }
}

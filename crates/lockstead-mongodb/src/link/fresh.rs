//! Carrying out the rules of [`trust`](super::trust), and the slower way through routers.
//!
//! A router hides which primary answered. So there each read is preceded by a confirmation of its
//! own, and then waits for that confirmation's cluster time, which no deposed primary reaches.

use std::{sync::atomic::Ordering, time::Duration};

use bson::{RawDocumentBuf, Timestamp, raw::cstr, rawdoc};
use lockstead_core::{Error, ErrorKind, Result};
use mongodb::{Database, options::ServerAddress};

use super::{
    Link, Needs, Sent, TIME_LIMIT, now,
    trust::{Proof, Term},
    with_time_limit,
    write::durable,
};
use crate::{Target, convert, database_of, error, register};

/// One call's evidence that its answer is not stale. A write that changes nothing needs it as much
/// as a read does, since no majority confirms such a write.
pub(crate) struct FreshnessCheck<'a> {
    link: &'a Link,
    target: &'a Target,
    began: Duration,
    proof: Option<Proof>,
}

impl FreshnessCheck<'_> {
    /// Makes sure that there is a proof for the next request.
    pub(crate) async fn prove(&mut self) -> Result<()> {
        if self.proof.is_none() {
            self.proof = Some(Box::pin(self.link.prove(self.target, self.began)).await?);
        }
        Ok(())
    }

    /// The cluster time that the next request must wait for, if any.
    pub(crate) fn after(&self) -> Option<Timestamp> {
        match self.proof {
            Some(Proof::After(time)) => Some(time),
            _ => None,
        }
    }

    /// Whether the answer of this server is fresh. If not, the request needs a new proof.
    pub(crate) fn accepts(&mut self, server: Option<&ServerAddress>) -> bool {
        if let Some(Proof::Server(trusted)) = &self.proof
            && server != Some(trusted)
        {
            self.link.0.trust.lock().distrust(trusted);
            self.proof = None;
        }
        self.proof.is_some()
    }

    /// Starts the next lease in the background, if this one is nearly over.
    pub(super) fn renew_in_time(&self) {
        let link = self.link;
        if matches!(self.proof, Some(Proof::Server(_)))
            && link.0.trust.lock().is_due_for_renewal(self.began)
            && !link.0.is_renewing_trust.swap(true, Ordering::Relaxed)
        {
            let link = link.clone();
            let target = self.target.clone();
            tokio::spawn(async move {
                // After a failure, the next read asks for itself and gets the error.
                let _ = link.confirm(&target).await;
                link.0.is_renewing_trust.store(false, Ordering::Relaxed);
            });
        }
    }
}

impl Link {
    /// Begins a call on `target`, with the proof that is at hand, if any.
    pub(crate) fn freshness<'a>(&'a self, target: &'a Target) -> FreshnessCheck<'a> {
        let began = now();
        FreshnessCheck { link: self, target, began, proof: self.proof(began) }
    }

    fn is_routed(&self) -> bool {
        self.0.topology.borrow().is_routed()
    }

    /// Callers that need a proof at the same moment share one confirmation. They share its error
    /// too, such as a denial, so they must be after the same collection.
    async fn prove(&self, target: &Target, began: Duration) -> Result<Proof> {
        let key = || target.namespace().to_string();
        if self.is_routed() {
            let confirm = self.clone().confirm_through_router(target.clone());
            let shared = self.0.routed_confirmations.share(key(), confirm);
            return shared.await.map(Proof::After);
        }
        loop {
            if let Some(proof) = self.proof(began) {
                return Ok(proof);
            }
            let link = self.clone();
            let target = target.clone();
            let confirm = async move {
                // The confirmation that this one has waited for may be enough.
                if link.proof(began).is_none() { link.confirm(&target).await } else { Ok(()) }
            };
            self.0.confirmations.share(key(), confirm).await?;
        }
    }

    fn proof(&self, began: Duration) -> Option<Proof> {
        self.0.trust.lock().proof(began)
    }

    /// Has a majority confirm the primary, which a linearizable read does even for a user who
    /// cannot write.
    async fn confirm(&self, target: &Target) -> Result<()> {
        let sent = now();
        let database = database_of(target);
        let read_nothing = |collection: &str| {
            let find = rawdoc! { "find": collection, "filter": { "_id": false } };
            self.read_linearizably(&database, find)
        };
        // The target may be a costly view, so it serves only a user who may read nothing else.
        let (_, server) = match read_nothing(register::COLLECTION).await {
            Err(error) if error.kind() == ErrorKind::Denied => read_nothing(target.name()).await?,
            reply => reply?,
        };
        let server =
            server.ok_or_else(|| Error::internal("MongoDB: the driver named no server"))?;
        self.0.trust.lock().confirm(server, sent);
        Ok(())
    }

    /// The same for the primaries of a collection's shards. Returns the time that they confirmed.
    async fn confirm_through_router(self, target: Target) -> Result<Timestamp> {
        let any = rawdoc! {
            "find": target.name(), "projection": { "_id": 1 }, "limit": 1, "singleBatch": true,
        };
        let (reply, _) = self.read_linearizably(&database_of(&target), any).await?;
        reply.get_timestamp("operationTime").map_err(convert::unreadable)
    }

    /// Runs a `find` for one document, and returns the reply and the server that gave it.
    pub(crate) async fn read_linearizably(
        &self,
        database: &Database,
        mut find: RawDocumentBuf,
    ) -> Result<(RawDocumentBuf, Option<ServerAddress>)> {
        find.append(cstr!("readConcern"), rawdoc! { "level": "linearizable" });
        let find = with_time_limit(find, TIME_LIMIT);
        let attempt = || async {
            let request = super::read::run(database.clone(), find.clone());
            tokio::select! {
                biased;
                sent = self.send(Needs::Majority, request) => sent,
                never = self.prompt_journal_flush(database) => never,
            }
        };
        let (reply, server) = self.repeat_sending(attempt).await?;
        Ok((reply.map_err(error::of_read)?, server))
    }

    /// A linearizable read waits for a write of the server's own to reach the journal, which an
    /// idle server flushes only every 100 ms. A durable write that matches nothing makes it flush.
    async fn prompt_journal_flush<T>(&self, database: &Database) -> T {
        for pause in [1, 4, 16] {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            self.flush_journal(database).await;
        }
        std::future::pending().await
    }

    async fn flush_journal(&self, database: &Database) {
        if self.0.topology.borrow().has_primary() != Ok(true) {
            return;
        }
        let nothing = rawdoc! { "q": { "_id": false }, "u": {} };
        let flush = durable(rawdoc! { "update": register::COLLECTION, "updates": [nothing] });
        let flush = super::read::run(database.clone(), with_time_limit(flush, TIME_LIMIT));
        let _: Result<Sent<_>> = self.send(Needs::Majority, flush).await;
    }

    /// Has the journal flushed in a moment, unless another request has done that by then. A change
    /// stream shows a relaxed write only after a flush.
    pub(crate) fn flush_journal_soon(&self, database: Database) {
        if self.0.owes_flush.swap(true, Ordering::Relaxed) {
            return;
        }
        let link = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(2)).await;
            if link.0.owes_flush.swap(false, Ordering::Relaxed) {
                link.flush_journal(&database).await;
            }
        });
    }

    /// See [`Register::log_epoch`](lockstead_core::seam::Register::log_epoch). One primary keeps one
    /// log for its whole term. `term` is that of a reply that has just come, if any.
    pub(crate) fn log_epoch(&self, term: Option<Term>) -> Option<u64> {
        if self.is_routed() {
            return None;
        }
        let mut trust = self.0.trust.lock();
        if let Some(term) = term {
            trust.meet(term, now());
        }
        Some(trust.epoch)
    }

    /// Takes in that a majority has confirmed a change that was sent to `server` at `sent`.
    pub(crate) fn note_confirmed(&self, server: Option<&ServerAddress>, sent: Duration) {
        if let Some(server) = server.filter(|_| !self.is_routed()) {
            self.0.trust.lock().confirm(server.clone(), sent);
        }
    }

    /// Waits until a write may be acknowledged that a primary has just answered, in `term` if known.
    pub(crate) async fn await_old_read_leases(&self, term: Option<Term>) {
        if self.is_routed() {
            return;
        }
        let safe_at = self.0.trust.lock().acknowledge_at(term, now());
        if let Some(wait) = safe_at.checked_sub(now()) {
            tokio::time::sleep(wait).await;
        }
    }
}

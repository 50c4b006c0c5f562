//! Looking at locks, and breaking one, as an operator.

use std::time::Duration;

use futures_util::TryStreamExt;
use lockstead_core::{Error, ErrorKind, Result};

use super::{
    Lock, LockTable, Mode,
    record::{LockEntry, LockRecord, topic},
    sweep::PAGE,
};
use crate::{
    context::{Edit, Freshness, decode, millis},
    lease::{LOCK_KEYS, LeaseId},
};

/// A lock that somebody holds or waits for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LockStatus {
    /// `named`, `document`, `election`, or `seat` for the fence of an election held elsewhere.
    pub kind: &'static str,
    /// Its name; for a document, the collection and the key.
    pub name: String,
    /// Who has it.
    pub holders: Vec<Participant>,
    /// Who waits, in order.
    pub waiters: Vec<Participant>,
}

/// A holder or a waiter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Participant {
    /// Its own name, if it gave one, as a candidate does; else an id for this one request.
    pub identity: String,
    /// The machine that it runs on.
    pub host: String,
    /// Its process there.
    pub pid: u32,
    /// With whom it shares.
    pub mode: Mode,
    /// Its token, if it is a holder.
    pub token: Option<u64>,
    /// How long it has held or waited, by wall clocks.
    pub age: Duration,
    /// Whether it has been deposed, and is only being given time to stop.
    pub is_revoked: bool,
    /// Whether, by wall clocks, it has not renewed for a whole lease.
    pub looks_dead: bool,
}

fn describe(entry: &LockEntry, wall: Duration) -> Participant {
    Participant {
        identity: entry.label.clone().unwrap_or_else(|| format!("{:014x}", entry.ticket)),
        host: entry.host.clone(),
        pid: entry.pid,
        mode: entry.mode,
        token: entry.token,
        age: Duration::from_millis(millis(wall).saturating_sub(entry.since)),
        is_revoked: entry.revoked,
        looks_dead: !entry.looks_fresh(wall),
    }
}

fn status(id: &LeaseId, record: &LockRecord, wall: Duration) -> LockStatus {
    let (holders, waiters) =
        record.entries.iter().map(|entry| describe(entry, wall)).partition(|c| c.token.is_some());
    let (kind, name) = id.parts();
    LockStatus { kind, name: name.to_owned(), holders, waiters }
}

impl LockTable {
    /// Every lock that somebody holds or waits for.
    pub(crate) async fn list(&self) -> Result<Vec<LockStatus>> {
        let mut records = self.context.records().between(LOCK_KEYS, PAGE);
        let mut locks = Vec::new();
        while let Some(record) = records.try_next().await? {
            let lock: LockRecord = decode(&record)?;
            if let Some(id) = LeaseId::from_key(&record.key).filter(|_| !lock.entries.is_empty()) {
                locks.push(status(&id, &lock, self.context.timer.wall()));
            }
        }
        Ok(locks)
    }
}

impl Lock {
    /// Who holds the lock and who waits for it.
    pub async fn status(&self) -> Result<LockStatus> {
        self.id.check()?;
        let context = &self.table.context;
        let record = context.records().get(&self.id.key(), Freshness::Latest).await?;
        Ok(status(&self.id, &record.unwrap_or_default(), context.timer.wall()))
    }

    /// Deposes the holder with `token`, or every holder, and returns them.
    ///
    /// Their fenced writes are refused from when this returns. The lock passes on only once they
    /// have acknowledged, which a live holder does at once, or their leases have run out.
    pub async fn revoke(&self, token: Option<u64>) -> Result<Vec<Participant>> {
        self.id.check()?;
        let context = &self.table.context;
        let mut targets: Vec<LockEntry> = Vec::new();
        let mut fences = Vec::new();
        let revoke = |record: Option<LockRecord>| {
            let mut record = record.unwrap_or_default();
            // Chosen only once, so that a retry cannot hit a successor.
            if targets.is_empty() {
                targets = holders_with(&record, token);
            }
            if targets.is_empty() {
                let which = token.map(|token| format!(" with token {token}")).unwrap_or_default();
                let fault = format!("{} has no holder{which}", self.id);
                return Err(Error::new(ErrorKind::NotFound, fault));
            }
            let mut notify = Vec::new();
            fences.clear();
            for entry in record.entries.iter_mut().filter(|entry| {
                targets.iter().any(|target| target.token_or_reserved() == entry.token_or_reserved())
            }) {
                entry.revoked = true;
                fences.extend(entry.fence);
                notify.push(topic(entry.client));
            }
            // One of these may be the holder by now. It loses the lock, and the rest keep their places.
            if token.is_none() {
                for entry in record.entries.iter_mut().filter(|entry| !entry.revoked) {
                    if entry.reserved.take().is_some() {
                        notify.push(topic(entry.client));
                    }
                }
                notify.dedup();
            }
            record.writes += 1;
            Ok(Edit::PutAndNotify(record, notify))
        };
        context.records().update(&self.id.key(), Freshness::Latest, revoke).await?;
        for id in fences {
            self.table.fences.delete(id).await?;
        }
        Ok(targets.iter().map(|entry| describe(entry, context.timer.wall())).collect())
    }
}

/// The holder with a token, or every holder.
fn holders_with(record: &LockRecord, token: Option<u64>) -> Vec<LockEntry> {
    let is_meant = |entry: &&LockEntry| match token {
        Some(_) => entry.token_or_reserved() == token,
        // A waiter with a fence has been relayed the lock, and the record has yet to say so.
        None => entry.token.is_some() || entry.fence.is_some(),
    };
    record.entries.iter().filter(is_meant).cloned().collect()
}

//! Looking at locks, and breaking one, as an operator.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use lockstead_core::{Error, ErrorKind, Result, seam::ValueFilter};

use super::{
    Lock, LockTable, Mode,
    record::{KEPT_PATIENCE, LockEntry, LockRecord, kept_pause, topic},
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

impl LockStatus {
    fn is_in_use(&self) -> bool {
        !self.holders.is_empty() || !self.waiters.is_empty()
    }

    /// The holders that have stopped renewing, unless somebody has already deposed them.
    pub fn dead_holders(&self) -> impl Iterator<Item = &Participant> {
        self.holders.iter().filter(|holder| holder.looks_dead && !holder.is_revoked)
    }
}

/// A holder or a waiter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Participant {
    /// Its own name, if it gave one, as a candidate does; else an id for this one request.
    pub identity: String,
    /// Whether it gave a name.
    pub is_named: bool,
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
    /// How long ago it last renewed, by wall clocks.
    pub silence: Duration,
    /// Whether it has been deposed, and is only being given time to stop.
    pub is_revoked: bool,
    /// Whether, by wall clocks, it has not renewed for a whole lease.
    pub looks_dead: bool,
    /// If it has gone, how long it still keeps others out for its [minimum hold](Lock::min_hold).
    pub min_hold_left: Option<Duration>,
}

fn describe(entry: &LockEntry, wall: Duration) -> Participant {
    Participant {
        identity: entry.label.clone().unwrap_or_else(|| format!("{:014x}", entry.ticket)),
        is_named: entry.label.is_some(),
        host: entry.host.clone(),
        pid: entry.pid,
        mode: entry.mode,
        token: entry.token,
        age: Duration::from_millis(millis(wall).saturating_sub(entry.since)),
        silence: Duration::from_millis(millis(wall).saturating_sub(entry.renewed)),
        is_revoked: entry.revoked && !entry.is_placeholder,
        looks_dead: !entry.looks_fresh(wall) && !entry.is_placeholder,
        min_hold_left: entry.placeholder_left(wall),
    }
}

fn status(id: &LeaseId, record: &LockRecord, wall: Duration) -> LockStatus {
    let all = record.entries.iter().map(|entry| describe(entry, wall));
    let present = all.filter(|one| one.min_hold_left != Some(Duration::ZERO));
    let (holders, waiters) = present.partition(|one| one.token.is_some());
    let (kind, name) = id.parts();
    LockStatus { kind, name: name.to_owned(), holders, waiters }
}

impl LockTable {
    /// Every lock that somebody holds or waits for.
    pub(crate) async fn list(&self) -> Result<Vec<LockStatus>> {
        let mut records = self.context.records().between(LOCK_KEYS, PAGE);
        let mut in_use = Vec::new();
        while let Some(record) = records.try_next().await? {
            let lock: LockRecord = decode(&record)?;
            in_use.extend(
                LeaseId::from_key(&record.key)
                    .filter(|_| !lock.entries.is_empty())
                    .map(|id| (id, lock)),
            );
        }
        let statuses = stream::iter(in_use).map(|(id, lock)| async move {
            let lock = self.without_released(&id, lock).await?;
            let status = status(&id, &lock, self.context.timer.wall());
            Ok(status.is_in_use().then_some(status))
        });
        statuses.buffered(PAGE).try_filter_map(|status| async { Ok(status) }).try_collect().await
    }

    /// The same for a monitor, which comes again: free locks' records stay in the store, and a lock
    /// that was released a moment ago may still show.
    pub(crate) async fn peek_at_all(&self) -> Result<Vec<LockStatus>> {
        let with_entries = ValueFilter { below: String::new(), words: vec!["ticket".into()] };
        let mut records = self.context.records().search(LOCK_KEYS, &with_entries, PAGE);
        let mut in_use = Vec::new();
        while let Some(record) = records.try_next().await? {
            let Some(id) = LeaseId::from_key(&record.key) else { continue };
            let status = status(&id, &decode(&record)?, self.context.timer.wall());
            in_use.extend(status.is_in_use().then_some(status));
        }
        Ok(in_use)
    }

    async fn read(&self, id: &LeaseId) -> Result<LockRecord> {
        Ok(self.context.records().get(&id.key(), Freshness::Latest).await?.unwrap_or_default())
    }

    /// A lock's record, once it no longer has a kept entry that may have been released before now.
    async fn without_released(&self, id: &LeaseId, mut record: LockRecord) -> Result<LockRecord> {
        let timer = &self.context.timer;
        let kept = |record: &LockRecord| {
            record
                .entries
                .first()
                .filter(|entry| entry.may_outlast_release())
                .map(|entry| entry.ticket)
        };
        let first = kept(&record);
        let began = timer.now();
        while first.is_some() && kept(&record) == first && timer.now() < began + KEPT_PATIENCE {
            timer.sleep(kept_pause(timer.now() - began)).await;
            record = self.read(id).await?;
        }
        Ok(record)
    }
}

impl Lock {
    /// Who holds the lock and who waits for it.
    pub async fn status(&self) -> Result<LockStatus> {
        self.id.check()?;
        let record =
            self.table.without_released(&self.id, self.table.read(&self.id).await?).await?;
        Ok(status(&self.id, &record, self.table.context.timer.wall()))
    }

    /// Deposes the holder with `token`, or every holder, and returns them.
    ///
    /// Their fenced writes are refused from when this returns. The lock passes on only once they
    /// have acknowledged, which a live holder does at once, or their leases have run out. No
    /// [minimum hold](Self::min_hold) of theirs counts any more.
    pub async fn revoke(&self, token: Option<u64>) -> Result<Vec<Participant>> {
        // That waits for a kept grant, which may have no holder to depose.
        self.status().await?;
        let context = &self.table.context;
        let mut targets: Vec<LockEntry> = Vec::new();
        let mut fences = BTreeSet::new();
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
                entry.waive_minimum_hold();
                fences.extend(entry.fence.into_iter().chain(entry.shared));
                notify.push(topic(entry.client));
            }
            // One of these may be the holder by now. It loses the lock, and the rest keep their places.
            if token.is_none() {
                for entry in record.entries.iter_mut().filter(|entry| !entry.revoked) {
                    if entry.reserved.take().is_some() {
                        fences.extend(entry.shared);
                        notify.push(topic(entry.client));
                    }
                }
                notify.dedup();
            }
            record.writes += 1;
            Ok(Edit::PutAndNotify(record, notify))
        };
        context.records().update(&self.id.key(), Freshness::Latest, revoke).await?;
        try_join_all(fences.into_iter().map(|id| self.table.fences.delete(id))).await?;
        Ok(targets.iter().map(|entry| describe(entry, context.timer.wall())).collect())
    }
}

/// The holder with a token, or every holder.
fn holders_with(record: &LockRecord, token: Option<u64>) -> Vec<LockEntry> {
    // Only the first process can have relayed the lock to a waiter, ahead of the record.
    let first = record.entries.first().map(|entry| entry.client);
    let may_hold = |entry: &&LockEntry| entry.token.is_some() || Some(entry.client) == first;
    let is_meant = |entry: &&LockEntry| match token {
        Some(token) => entry.has_token(token),
        None => entry.token.is_some() || entry.fence.is_some(),
    };
    record.entries.iter().take_while(may_hold).filter(is_meant).cloned().collect()
}

//! Looking at locks, and breaking one, as an operator.

use std::time::Duration;

use futures_util::TryStreamExt;
use lockstead_core::{
    Error, ErrorKind, Result,
    seam::{Durability, Outcome, RecordWrite},
};

use super::{
    Lock, LockId, Mode, fence,
    id::LOCK_KEYS,
    record::{Entry, LockRecord, millis, topic},
    sweep::pages,
};
use crate::{Service, stored};

/// A lock that somebody holds or waits for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LockStatus {
    /// `named`, `document`, `election`, or `seat` for the fence of an election held elsewhere.
    pub kind: &'static str,
    /// Its name; for a document, the collection and the key.
    pub name: String,
    /// Who has it.
    pub holders: Vec<Claimant>,
    /// Who waits, in order.
    pub waiters: Vec<Claimant>,
}

/// A holder or a waiter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Claimant {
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

fn describe(entry: &Entry, wall: Duration) -> Claimant {
    Claimant {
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

fn status(id: &LockId, record: &LockRecord, wall: Duration) -> LockStatus {
    let (holders, waiters) =
        record.entries.iter().map(|entry| describe(entry, wall)).partition(|c| c.token.is_some());
    let (kind, name) = id.parts();
    LockStatus { kind, name: name.to_owned(), holders, waiters }
}

impl Service {
    /// Every lock that somebody holds or waits for.
    pub async fn locks(&self) -> Result<Vec<LockStatus>> {
        let (mut pages, mut locks) = (pages(self.table(), LOCK_KEYS), Vec::new());
        while let Some(page) = pages.try_next().await? {
            for record in page {
                let lock = LockRecord::decode(Some(&record))?;
                if let Some(id) = LockId::from_key(&record.key).filter(|_| !lock.entries.is_empty())
                {
                    locks.push(status(&id, &lock, self.table().client.clock.wall()));
                }
            }
        }
        Ok(locks)
    }

    /// [Revokes](Lock::revoke) a lock of any [kind](LockStatus::kind), as [`locks`](Self::locks)
    /// names it.
    pub async fn revoke_lock(
        &self,
        kind: &str,
        name: &str,
        token: Option<u64>,
    ) -> Result<Vec<Claimant>> {
        let id = LockId::from_parts(kind, name)
            .ok_or_else(|| Error::invalid(format!("{kind:?} is no kind of lock")))?;
        self.lock_on(id).revoke(token).await
    }
}

impl Lock {
    /// Who holds the lock and who waits for it.
    pub async fn status(&self) -> Result<LockStatus> {
        self.id.check()?;
        let (table, key) = (&self.table, self.id.key());
        let record = stored::fetch(&table.backend, &table.namespace, &key).await?;
        Ok(status(&self.id, &LockRecord::decode(record.as_ref())?, table.client.clock.wall()))
    }

    /// Deposes the holder with `token`, or every holder, and returns them.
    ///
    /// Their fenced writes are refused from when this returns. The lock passes on only once they
    /// have acknowledged, which a live holder does at once, or their leases have run out.
    pub async fn revoke(&self, token: Option<u64>) -> Result<Vec<Claimant>> {
        self.id.check()?;
        let (table, key) = (&self.table, self.id.key());
        // Fixed at the first look, so that a retry cannot hit a successor.
        let mut targets: Option<Vec<Entry>> = None;
        loop {
            let stored = stored::fetch(&table.backend, &table.namespace, &key).await?;
            let mut record = LockRecord::decode(stored.as_ref())?;
            // A waiter with a fence has been relayed the lock, and the record has yet to say so.
            let is_meant = |entry: &&Entry| match token {
                Some(_) => entry.token_or_reserved() == token,
                None => entry.token.is_some() || entry.fence.is_some(),
            };
            let targets = targets
                .get_or_insert_with(|| record.entries.iter().filter(is_meant).cloned().collect());
            if targets.is_empty() {
                let holder = token.map_or_else(
                    || "holder".to_owned(),
                    |token| format!("holder with token {token}"),
                );
                return Err(Error::new(
                    ErrorKind::NotFound,
                    format!("{} has no {holder}", self.id),
                ));
            }
            let (mut fences, mut notify) = (Vec::new(), Vec::new());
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
                    notify.extend(entry.reserved.take().map(|_| topic(entry.client)));
                }
                notify.dedup();
            }
            record.writes += 1;
            let (expect, value) = (stored.map(|stored| stored.version), stored::encode(&record));
            let write = RecordWrite {
                key: key.clone(),
                expect,
                value,
                durability: Durability::Durable,
                notify,
            };
            if let Outcome::Applied(_) =
                table.backend.write(|b| b.put_record(&table.namespace, write)).await?
            {
                for id in fences {
                    fence::delete(table, id).await?;
                }
                return Ok(targets
                    .iter()
                    .map(|entry| describe(entry, table.client.clock.wall()))
                    .collect());
            }
        }
    }
}

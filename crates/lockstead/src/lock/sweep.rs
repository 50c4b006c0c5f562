//! Deleting the records of locks that nobody uses, without letting their tokens start over.
//!
//! The service's floor is raised above a record's last token before the record goes, and whoever
//! makes that record again reads the floor afterwards. Sweeping is therefore safe at any time, by
//! any number of processes at once.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use lockstead_core::{
    Result,
    seam::{Durability, Outcome, Record, RecordWrite, Version},
};
use serde::{Deserialize, Serialize};

use super::{
    Intent, LockId, LockTable,
    contender::Request,
    fence::{self, FENCE_KEYS, FenceRecord, Grantor},
    id::LOCK_KEYS,
    record::{LockRecord, micros, millis},
};
use crate::{
    Service,
    stored::{self, Format},
};

pub(crate) const FLOOR_KEY: &str = "floor";

/// How often a service is swept, by whichever process gets to it.
const INTERVAL: Duration = Duration::from_secs(300);

/// A lock granted more recently than this keeps its record, which makes its next use cheaper.
const IDLE: Duration = Duration::from_secs(60);

/// How long a shutdown waits for a sweep that is under way.
pub(super) const SHUTDOWN_SHARE: Duration = Duration::from_secs(1);

const PAGE: usize = 512;
const AT_ONCE: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Floor {
    format: Format,
    /// No deleted record had a higher token.
    pub token: u64,
    /// The wall clock, in milliseconds, when idle records were last deleted.
    swept: u64,
    /// The same, for the removal of dead entries.
    reaped: u64,
}

impl Service {
    /// Deletes the record of every lock that is not in use, and returns how many. It watches holders
    /// that look dead for one lease, to make sure.
    ///
    /// A process that uses locks does this by itself every few minutes.
    pub async fn sweep_locks(&self) -> Result<u64> {
        reap(self.table()).await?;
        delete_idle(self.table(), Duration::ZERO).await
    }
}

/// Reaping takes a whole lease, so it is left to processes that have already lived for a while.
pub(super) async fn keep_swept(table: Weak<LockTable>) {
    for (is_reaping, pause) in [(false, IDLE), (true, INTERVAL - IDLE)].into_iter().cycle() {
        let Some(table) = table.upgrade() else { return };
        if let Err(error) = sweep_if_due(&table, is_reaping).await {
            tracing::debug!(%error, "a sweep of idle locks failed");
        }
        let (clock, next) = (Arc::clone(&table.client.clock), table.after(pause));
        drop(table);
        clock.sleep_until(next).await;
    }
}

async fn sweep_if_due(table: &Arc<LockTable>, is_reaping: bool) -> Result<()> {
    let _sweeping = if is_reaping { None } else { Some(table.sweeping.lock().await) };
    let last: fn(&mut Floor) -> &mut u64 =
        if is_reaping { |floor| &mut floor.reaped } else { |floor| &mut floor.swept };
    let record = table.backend.read(|b| b.peek_record(&table.namespace, FLOOR_KEY)).await?;
    let mut floor: Floor = record.as_ref().map(stored::decode).transpose()?.unwrap_or_default();
    let wall = millis(table.client.clock.wall());
    if last(&mut floor).abs_diff(wall) < millis(INTERVAL) {
        return Ok(());
    }
    if is_reaping {
        reap(table).await?;
    } else {
        delete_idle(table, IDLE).await?;
    }
    update_floor(table, |floor| *last(floor) = wall).await
}

/// The records whose keys lie between two bounds, a page at a time.
pub(super) fn pages<'a>(
    table: &'a LockTable,
    range: [&'a str; 2],
) -> impl Stream<Item = Result<Vec<Record>>> + Unpin + 'a {
    stored::pages(&table.backend, &table.namespace, range, PAGE)
}

/// Whether any lock has been used in a table's namespace.
pub(crate) async fn has_any_record(table: &LockTable) -> Result<bool> {
    let mut locks = stored::pages(&table.backend, &table.namespace, LOCK_KEYS, 1);
    let has_lock = locks.try_next().await?.is_some_and(|page| !page.is_empty());
    Ok(has_lock || read_floor(table).await?.0.is_some())
}

/// Makes every token that `target` grants from now on higher than any that `source` has granted.
pub(crate) async fn carry_floor(source: &LockTable, target: &LockTable) -> Result<()> {
    let (mut locks, mut highest) = (pages(source, LOCK_KEYS), 0);
    while let Some(page) = locks.try_next().await? {
        for record in page {
            highest = highest.max(LockRecord::decode(Some(&record))?.last_token.unwrap_or(0));
        }
    }
    // Last, since a sweep raises it before it deletes a record.
    highest = highest.max(read_floor(source).await?.1.token);
    update_floor(target, |floor| floor.token = floor.token.max(highest)).await?;
    // Only a new record reads the floor.
    delete_idle(target, Duration::ZERO).await.map(drop)
}

/// Deletes empty lock records and stray fence records. Returns how many locks went. A record
/// that cannot be read is left alone.
async fn delete_idle(table: &LockTable, idle: Duration) -> Result<u64> {
    let mut deleted = 0;
    let mut locks = pages(table, LOCK_KEYS);
    while let Some(page) = locks.try_next().await? {
        let wall = table.client.clock.wall();
        let (mut doomed, mut highest) = (Vec::new(), 0);
        for record in page {
            let Ok(lock) = LockRecord::decode(Some(&record)) else { continue };
            // A token is about the time of its grant.
            let token = lock.last_token.unwrap_or(0);
            if lock.entries.is_empty() && token.abs_diff(micros(wall)) >= micros(idle) {
                highest = highest.max(token);
                doomed.push(record);
            }
        }
        if !doomed.is_empty() {
            update_floor(table, |floor| floor.token = floor.token.max(highest)).await?;
            let mut outcomes = stream::iter(doomed)
                .map(|record| delete_unchanged(table, record))
                .buffer_unordered(AT_ONCE);
            while let Some(outcome) = outcomes.try_next().await? {
                deleted += u64::from(outcome == Outcome::Applied(()));
            }
        }
    }
    let mut fences = pages(table, FENCE_KEYS);
    while let Some(page) = fences.try_next().await? {
        stream::iter(page)
            .map(Ok)
            .try_for_each_concurrent(AT_ONCE, |record| delete_if_stray(table, record))
            .await?;
    }
    Ok(deleted)
}

/// Ends every fence of something whose own record can no longer say which those are.
pub(crate) async fn delete_fences_of(table: &LockTable, id: &LockId) -> Result<()> {
    let mut fences = pages(table, FENCE_KEYS);
    while let Some(page) = fences.try_next().await? {
        for record in page {
            if stored::decode(&record).is_ok_and(|FenceRecord { lock, .. }| lock == *id) {
                let _ = table
                    .backend
                    .write(|b| b.delete_record(&table.namespace, &record.key, None))
                    .await?;
            }
        }
    }
    Ok(())
}

fn looks_dead(lock: &LockRecord, wall: Duration) -> bool {
    lock.entries.iter().any(|entry| !entry.looks_fresh(wall))
}

async fn delete_unchanged(table: &LockTable, record: Record) -> Result<Outcome<()>> {
    table
        .backend
        .write(|b| b.delete_record(&table.namespace, &record.key, Some(record.version)))
        .await
}

async fn delete_if_stray(table: &LockTable, record: Record) -> Result<()> {
    let Ok(FenceRecord { lock, token, .. }) = stored::decode(&record) else { return Ok(()) };
    let key = lock.key();
    let stored = table.backend.read(|b| b.get_record(&table.namespace, &key)).await?;
    let Ok(mut grantor) = Grantor::decode(&lock, stored.as_ref()) else { return Ok(()) };
    // A holder without a fence may be about to enter this one.
    let in_use = grantor
        .fence_of(token)
        .is_some_and(|own| own.is_none_or(|id| fence::key(id) == record.key));
    if in_use { Ok(()) } else { delete_unchanged(table, record).await.map(drop) }
}

/// Removes dead holders and waiters that nobody else is there to remove.
async fn reap(table: &Arc<LockTable>) -> Result<()> {
    let (mut locks, mut watched) = (pages(table, LOCK_KEYS), Vec::new());
    loop {
        let page = locks.try_next().await?;
        let wall = table.client.clock.wall();
        let dead = page
            .iter()
            .flatten()
            .filter(|r| LockRecord::decode(Some(r)).is_ok_and(|lock| looks_dead(&lock, wall)));
        for id in dead.filter_map(|record| LockId::from_key(&record.key)) {
            watched.push(table.claim(&id, Request { intent: Intent::Reap, ..Request::default() })?);
        }
        if page.is_none() || watched.len() >= PAGE {
            for (claim, outcome) in watched.drain(..) {
                outcome.await.ok().transpose()?;
                claim.withdraw(table).await?;
            }
        }
        if page.is_none() {
            return Ok(());
        }
    }
}

pub(super) async fn read_floor(table: &LockTable) -> Result<(Option<Version>, Floor)> {
    let record = table.backend.read(|b| b.get_record(&table.namespace, FLOOR_KEY)).await?;
    Ok((
        record.as_ref().map(|record| record.version),
        record.as_ref().map(stored::decode).transpose()?.unwrap_or_default(),
    ))
}

async fn update_floor(table: &LockTable, change: impl Fn(&mut Floor)) -> Result<()> {
    loop {
        let (expect, mut floor) = read_floor(table).await?;
        change(&mut floor);
        let (key, value) = (FLOOR_KEY.to_owned(), stored::encode(&floor));
        let write =
            RecordWrite { key, expect, value, durability: Durability::Durable, notify: Vec::new() };
        if let Outcome::Applied(_) =
            table.backend.write(|b| b.put_record(&table.namespace, write)).await?
        {
            return Ok(());
        }
    }
}

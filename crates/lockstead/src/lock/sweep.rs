//! Deleting the records of locks that nobody uses, without letting their tokens start over.
//!
//! The service's [floor](super::floor) is raised to a record's last token before the record goes.
//! Sweeping is therefore safe at any time, by any number of processes at once.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{
    Result,
    seam::{Record, WriteOutcome},
};

use super::{
    FLOOR_KEY, Intent, LockRecord, LockTable, floor::Floor, record::LockEntry, state::LockRequest,
};
use crate::{
    context::{Freshness, decode, micros, millis},
    lease::{FENCE_KEYS, LOCK_KEYS, LeaseId},
};

/// How often a service is swept, by whichever process gets to it.
const INTERVAL: Duration = Duration::from_secs(300);

/// A lock granted more recently than this keeps its record, so that the floor stays behind the clock.
const IDLE: Duration = Duration::from_secs(60);

/// How long a routine sweep leaves a dead holder or a dead leader for monitors to find. Without its
/// entry, an election whose last candidate has died looks like one that nobody wants.
const DEAD_HOLDER_SHOWN_FOR: Duration = Duration::from_secs(10 * 60);
const DEAD_LEADER_SHOWN_FOR: Duration = Duration::from_secs(24 * 3600);

/// How long a shutdown waits for a sweep that is under way.
pub(super) const SHUTDOWN_SHARE: Duration = Duration::from_secs(1);

pub(super) const PAGE: usize = 512;
const DELETIONS_AT_ONCE: usize = 64;

/// The two halves of a sweep.
#[derive(Clone, Copy, PartialEq)]
enum SweepPhase {
    DeleteIdle,
    Reap,
}

impl Floor {
    fn last_done(&mut self, phase: SweepPhase) -> &mut u64 {
        match phase {
            SweepPhase::DeleteIdle => &mut self.swept,
            SweepPhase::Reap => &mut self.reaped,
        }
    }
}

/// Reaping takes a whole lease, so it is left to processes that have already lived for a while.
pub(super) async fn keep_swept(table: Weak<LockTable>) {
    for (phase, pause) in
        [(SweepPhase::DeleteIdle, IDLE), (SweepPhase::Reap, INTERVAL - IDLE)].into_iter().cycle()
    {
        let Some(table) = table.upgrade() else { return };
        if let Err(error) = table.sweep_if_due(phase).await {
            tracing::debug!(%error, "a sweep of idle locks failed");
        }
        let timer = table.context.timer.clone();
        drop(table);
        timer.sleep(pause).await;
    }
}

impl LockTable {
    /// Deletes the record of every lock that is not in use, and returns how many.
    pub(crate) async fn sweep(self: &Arc<Self>) -> Result<u64> {
        self.reap(false).await?;
        self.delete_idle(Duration::ZERO).await
    }

    async fn sweep_if_due(self: &Arc<Self>, phase: SweepPhase) -> Result<()> {
        let _sweeping =
            if phase == SweepPhase::Reap { None } else { Some(self.sweeping.lock().await) };
        let floor: Option<Floor> = self.context.records().get(FLOOR_KEY, Freshness::Peek).await?;
        let wall = millis(self.context.timer.wall());
        let is_first = floor.is_none();
        if floor.unwrap_or_default().last_done(phase).abs_diff(wall) < millis(INTERVAL) {
            return Ok(());
        }
        // Noting a sweep is a write, and an idle store should make none. The first comes with a first lock.
        if !is_first && !self.has_anything_to_sweep().await? {
            return Ok(());
        }
        match phase {
            SweepPhase::DeleteIdle => _ = self.delete_idle(IDLE).await?,
            SweepPhase::Reap => self.reap(true).await?,
        }
        self.update_floor(|floor| *floor.last_done(phase) = wall).await
    }

    async fn has_anything_to_sweep(&self) -> Result<bool> {
        let records = self.context.records();
        Ok(records.between(LOCK_KEYS, 1).try_next().await?.is_some()
            || records.between(FENCE_KEYS, 1).try_next().await?.is_some())
    }

    /// Deletes empty lock records and stray fence records. Returns how many locks went. A record
    /// that cannot be read is left alone.
    async fn delete_idle(&self, idle: Duration) -> Result<u64> {
        let records = self.context.records();
        let mut shared_fences = HashSet::new();
        let mut highest = None;
        let mut locks = records.between(LOCK_KEYS, PAGE);
        while let Some(record) = locks.try_next().await? {
            let Ok(LockRecord { entries, last_token, .. }) = decode(&record) else { continue };
            shared_fences.extend(entries.iter().filter_map(|entry| entry.shared));
            // A token is about the time of its grant.
            let age = last_token.abs_diff(micros(self.context.timer.wall()));
            if entries.is_empty() && age >= micros(idle) {
                highest = highest.max(Some(last_token));
            }
        }
        self.fences.delete_strays(&shared_fences, idle).await?;
        let Some(highest) = highest else { return Ok(0) };
        self.raise_floor(highest).await?;

        let is_idle = |record: &Record| {
            decode(record)
                .is_ok_and(|lock: LockRecord| lock.entries.is_empty() && lock.last_token <= highest)
        };
        let mut deleted = 0;
        let mut pages = records.pages(LOCK_KEYS, PAGE, Freshness::Latest);
        while let Some(mut page) = pages.try_next().await? {
            page.retain(is_idle);
            let mut deletions = stream::iter(page)
                .map(|Record { key, version, .. }| self.records.discard(key, version))
                .buffer_unordered(DELETIONS_AT_ONCE);
            while let Some(outcome) = deletions.next().await {
                match outcome {
                    Ok(outcome) => deleted += u64::from(outcome != WriteOutcome::Conflict),
                    // Others are changing these records, and the next sweep looks again.
                    Err(error) if error.is_in_doubt() => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(deleted)
    }

    /// Removes dead holders and waiters that nobody else is there to remove.
    async fn reap(self: &Arc<Self>, is_routine: bool) -> Result<()> {
        let mut pages = self.context.records().pages(LOCK_KEYS, PAGE, Freshness::Latest);
        let mut watched = Vec::new();
        loop {
            let page = pages.try_next().await?;
            let wall = self.context.timer.wall();
            for id in page.iter().flatten().filter_map(|record| to_reap(record, wall, is_routine)) {
                let request = LockRequest { intent: Intent::Reap, ..LockRequest::default() };
                watched.push(self.request(&id, request)?);
            }
            if page.is_none() || watched.len() >= PAGE {
                for (handle, outcome) in watched.drain(..) {
                    self.context.tasks().wait_for(outcome).await?.ok().transpose()?;
                    handle.withdraw(self).await?;
                }
            }
            if page.is_none() {
                return Ok(());
            }
        }
    }
}

/// The lock of a record, if it has a dead entry and no dead holder that should still be seen.
fn to_reap(record: &Record, wall: Duration, is_routine: bool) -> Option<LeaseId> {
    let id = LeaseId::from_key(&record.key)?;
    let lock: LockRecord = decode(record).ok()?;
    let shown_for = match id {
        LeaseId::Election(_) | LeaseId::Seat(_) => DEAD_LEADER_SHOWN_FOR,
        _ => DEAD_HOLDER_SHOWN_FOR,
    };
    let is_alarm = |one: &LockEntry| {
        let is_dead = !one.looks_fresh(wall) && !one.revoked;
        is_dead && one.renewed.abs_diff(millis(wall)) < millis(shown_for)
    };
    let is_shown = is_routine && lock.holders().any(is_alarm);
    (lock.entries.iter().any(|one| !one.looks_fresh(wall)) && !is_shown).then_some(id)
}

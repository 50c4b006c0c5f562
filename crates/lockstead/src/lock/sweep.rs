//! Deleting the records of locks that nobody uses, without letting their tokens start over.
//!
//! The service's floor is raised above a record's last token before the record goes, and whoever
//! makes that record again reads the floor afterwards. Sweeping is therefore safe at any time, by
//! any number of processes at once.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use lockstead_core::{Result, seam::Record};
use serde::{Deserialize, Serialize};

use super::{Intent, LockRecord, LockTable, state::LockRequest};
use crate::{
    context::{Edit, Format, Freshness, decode, micros, millis},
    lease::{LOCK_KEYS, LeaseId},
};

pub(crate) const FLOOR_KEY: &str = "floor";

/// How often a service is swept, by whichever process gets to it.
const INTERVAL: Duration = Duration::from_secs(300);

/// A lock granted more recently than this keeps its record, which makes its next use cheaper.
const IDLE: Duration = Duration::from_secs(60);

/// How long a shutdown waits for a sweep that is under way.
pub(super) const SHUTDOWN_SHARE: Duration = Duration::from_secs(1);

pub(super) const PAGE: usize = 512;
const DELETIONS_AT_ONCE: usize = 32;

#[derive(Default, Serialize, Deserialize)]
struct Floor {
    format: Format,
    /// No deleted record had a higher token.
    token: u64,
    /// The wall clock, in milliseconds, when idle records were last deleted.
    swept: u64,
    /// The same, for the removal of dead entries.
    reaped: u64,
}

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
        self.reap().await?;
        self.delete_idle(Duration::ZERO).await
    }

    async fn sweep_if_due(self: &Arc<Self>, phase: SweepPhase) -> Result<()> {
        let _sweeping =
            if phase == SweepPhase::Reap { None } else { Some(self.sweeping.lock().await) };
        let floor: Option<Floor> = self.context.records().get(FLOOR_KEY, Freshness::Peek).await?;
        let wall = millis(self.context.timer.wall());
        if floor.unwrap_or_default().last_done(phase).abs_diff(wall) < millis(INTERVAL) {
            return Ok(());
        }
        match phase {
            SweepPhase::DeleteIdle => _ = self.delete_idle(IDLE).await?,
            SweepPhase::Reap => self.reap().await?,
        }
        self.update_floor(|floor| *floor.last_done(phase) = wall).await
    }

    /// Whether any lock has been used in this namespace.
    pub(crate) async fn has_any_record(&self) -> Result<bool> {
        let records = self.context.records();
        Ok(records.between(LOCK_KEYS, 1).try_next().await?.is_some()
            || records.exists(FLOOR_KEY).await?)
    }

    /// Makes every token that `target` grants from now on higher than any that was granted here.
    pub(crate) async fn carry_floor_to(&self, target: &Self) -> Result<()> {
        let mut locks = self.context.records().between(LOCK_KEYS, PAGE);
        let mut highest = 0;
        while let Some(record) = locks.try_next().await? {
            highest = highest.max(decode::<LockRecord>(&record)?.last_token.unwrap_or(0));
        }
        // Last, since a sweep raises it before it deletes a record.
        highest = highest.max(self.read_floor().await?);
        target.update_floor(|floor| floor.token = floor.token.max(highest)).await?;
        // Only a new record reads the floor.
        target.delete_idle(Duration::ZERO).await.map(drop)
    }

    /// Deletes empty lock records and stray fence records. Returns how many locks went. A record
    /// that cannot be read is left alone.
    async fn delete_idle(&self, idle: Duration) -> Result<u64> {
        let records = self.context.records();
        let mut deleted = 0;
        let mut pages = records.pages(LOCK_KEYS, PAGE, Freshness::Latest);
        while let Some(page) = pages.try_next().await? {
            let wall = self.context.timer.wall();
            let mut idle_records = Vec::new();
            let mut highest = 0;
            for record in page {
                let Ok(lock) = decode::<LockRecord>(&record) else { continue };
                // A token is about the time of its grant.
                let token = lock.last_token.unwrap_or(0);
                if lock.entries.is_empty() && token.abs_diff(micros(wall)) >= micros(idle) {
                    highest = highest.max(token);
                    idle_records.push(record);
                }
            }
            if idle_records.is_empty() {
                continue;
            }
            self.update_floor(|floor| floor.token = floor.token.max(highest)).await?;
            let mut deletions = stream::iter(idle_records)
                .map(|record| async move { records.delete_at(&record.key, record.version).await })
                .buffer_unordered(DELETIONS_AT_ONCE);
            while let Some(was_deleted) = deletions.try_next().await? {
                deleted += u64::from(was_deleted);
            }
        }
        self.fences.delete_strays().await?;
        Ok(deleted)
    }

    /// Removes dead holders and waiters that nobody else is there to remove.
    async fn reap(self: &Arc<Self>) -> Result<()> {
        let mut pages = self.context.records().pages(LOCK_KEYS, PAGE, Freshness::Latest);
        let mut watched = Vec::new();
        loop {
            let page = pages.try_next().await?;
            let wall = self.context.timer.wall();
            let dead = page.iter().flatten().filter(|record| has_dead_entry(record, wall));
            for id in dead.filter_map(|record| LeaseId::from_key(&record.key)) {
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

    /// A token that no deleted record has passed.
    pub(super) async fn read_floor(&self) -> Result<u64> {
        let floor = self.context.records().get(FLOOR_KEY, Freshness::Linearizable).await?;
        Ok(floor.map_or(0, |floor: Floor| floor.token))
    }

    async fn update_floor(&self, change: impl Fn(&mut Floor)) -> Result<()> {
        let edit = |floor: Option<Floor>| {
            let mut floor = floor.unwrap_or_default();
            change(&mut floor);
            Ok(Edit::Put(floor))
        };
        self.context.records().update(FLOOR_KEY, Freshness::Linearizable, edit).await
    }
}

fn has_dead_entry(record: &Record, wall: Duration) -> bool {
    decode(record)
        .is_ok_and(|lock: LockRecord| lock.entries.iter().any(|one| !one.looks_fresh(wall)))
}

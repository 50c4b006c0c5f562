//! Reading and raising the service's [floor](super::floor).

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::TryStreamExt;
use lockstead_core::Result;

use super::{
    LockRecord, LockTable,
    floor::{Floor, NOTICE, PREFETCH},
    sweep::PAGE,
};
use crate::{
    context::{Edit, Freshness, decode},
    lease::LOCK_KEYS,
};

pub(crate) const FLOOR_KEY: &str = "floor";

impl LockTable {
    /// Reads the floor in the background if what is known of it is about to run out.
    pub(super) fn prefetch_floor(self: &Arc<Self>) {
        let is_due =
            self.client.floor.lock().reading.at(self.context.timer.after(PREFETCH)).is_none();
        if is_due && !self.is_prefetching_floor.swap(true, Ordering::Relaxed) {
            let table = Arc::clone(self);
            self.spawn("floor", async move {
                // After a failure, whoever needs it asks and gets the error.
                let _ = table.refresh_floor(PREFETCH).await;
                table.is_prefetching_floor.store(false, Ordering::Relaxed);
            });
        }
    }

    /// Makes sure that this process has a floor that it trusts until `ahead` after the call began.
    pub(super) async fn refresh_floor(&self, ahead: Duration) -> Result<()> {
        let timer = &self.context.timer;
        let needed_at = timer.after(ahead);
        let _reading = self.reading_floor.lock().await;
        let sent = timer.now();
        let wants_range = {
            let known = self.client.floor.lock();
            if known.reading.at(needed_at).is_some() {
                return Ok(());
            }
            self.client.has_round_trips && known.wants_range(sent) && !self.is_closed()
        };
        let mut latest = Floor::default();
        let mut has_extended = false;
        let edit = |floor: Option<Floor>| {
            latest = floor.unwrap_or_default();
            has_extended = wants_range && latest.take_range(self.client.id, timer.wall());
            Ok(if has_extended { Edit::Put(latest.clone()) } else { Edit::Keep })
        };
        self.context.records().update(FLOOR_KEY, Freshness::Linearizable, edit).await?;
        self.client.floor.lock().learn(&latest, self.client.id, has_extended, [sent, timer.now()]);
        Ok(())
    }

    /// Lets another process have the range at once.
    pub(super) async fn give_up_range(&self) -> Result<()> {
        if !self.client.floor.lock().has_range() {
            return Ok(());
        }
        let edit = |floor: Option<Floor>| {
            let Some(mut floor) = floor else { return Ok(Edit::Keep) };
            floor.give_up_range(self.client.id);
            Ok(Edit::Put(floor))
        };
        self.context.records().update(FLOOR_KEY, Freshness::Latest, edit).await
    }

    /// Raises the floor, and waits until no process trusts a lower one.
    pub(super) async fn raise_floor(&self, token: u64) -> Result<()> {
        self.update_floor(|floor| floor.raise(token)).await?;
        self.context.timer.sleep(NOTICE).await;
        Ok(())
    }

    pub(super) async fn update_floor(&self, change: impl Fn(&mut Floor)) -> Result<()> {
        let edit = |floor: Option<Floor>| {
            let mut floor = floor.unwrap_or_default();
            change(&mut floor);
            Ok(Edit::Put(floor))
        };
        self.context.records().update(FLOOR_KEY, Freshness::Linearizable, edit).await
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
            highest = highest.max(decode::<LockRecord>(&record)?.last_token);
        }
        // Last, since it is raised before a record is deleted.
        let floor = self.context.records().get(FLOOR_KEY, Freshness::Linearizable).await?;
        highest = highest.max(floor.map_or(0, |floor: Floor| floor.token));
        if target.has_any_record().await? {
            return target.raise_floor(highest).await;
        }
        target.update_floor(|floor| floor.raise(highest)).await
    }
}

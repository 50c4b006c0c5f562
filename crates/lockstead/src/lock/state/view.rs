//! The record as last seen, and how reads, writes and notifications change that.

use std::{sync::atomic::Ordering, time::Duration};

use lockstead_core::{
    Result,
    seam::{Durability, Record, Version, WriteOutcome},
};

use super::{LockState, pace::Place};
use crate::lock::record::{LockEntry, LockRecord};

/// The record as last seen.
#[derive(Default)]
pub(super) struct CachedRecord {
    pub version: Option<Version>,
    pub record: LockRecord,
    /// Whether no crash or failover can take it back. Only then does it prove a grant or a renewal.
    pub is_committed: bool,
    /// The step that fetched or wrote it.
    pub step: u64,
    pub was_read: bool,
    /// Whether it is only a guess that the lock is free.
    pub is_assumed: bool,
    pub seen: Duration,
}

impl CachedRecord {
    /// Whether another look would probably show the same: it was read by the step before `step`, or
    /// written a moment ago.
    pub(super) fn is_recent(&self, step: u64, now: Duration) -> bool {
        const MOMENT: Duration = Duration::from_millis(1);
        if self.was_read {
            self.step + 1 == step
        } else {
            !self.is_committed && now < self.seen + MOMENT
        }
    }
}

impl LockState {
    pub(in crate::lock) fn on_read(
        &mut self,
        record: Option<Record>,
        is_committed: bool,
    ) -> Result<()> {
        let version = record.as_ref().map(|record| record.version);
        let record = LockRecord::decode(record.as_ref())?;
        let seen = self.client.clock.now();
        self.observe(CachedRecord {
            version,
            record,
            is_committed,
            step: self.steps,
            was_read: true,
            is_assumed: false,
            seen,
        });
        Ok(())
    }

    /// Takes in the outcome of a write. A record that was discarded has no version.
    pub(in crate::lock) fn on_written(
        &mut self,
        outcome: WriteOutcome<Option<Version>>,
        record: LockRecord,
        durability: Durability,
    ) {
        let before = self.view.take();
        let is_private = std::mem::take(&mut self.is_private);
        self.failing_since = None;
        if let WriteOutcome::Applied(version) = outcome {
            self.on_detached_ops_written();
            before.inspect(|before| self.count_deposed(&before.record, &record));
            let is_committed = durability == Durability::Durable;
            let seen = self.client.clock.now();
            self.observe(CachedRecord {
                version,
                record,
                is_committed,
                step: self.steps,
                was_read: false,
                is_assumed: false,
                seen,
            });
            self.is_private = is_private;
        }
    }

    fn count_deposed(&self, before: &LockRecord, after: &LockRecord) {
        let now = self.client.clock.now();
        let is_deposed = |holder: &&LockEntry| {
            !holder.is_placeholder
                && self.expiry(holder).is_some_and(|at| at <= now)
                && after.holders().all(|kept| kept.is_placeholder || kept.token != holder.token)
        };
        for LockEntry { token, host, pid, .. } in before.holders().filter(is_deposed) {
            tracing::info!(namespace = %self.client.namespace, lock = self.id.key(), token, host, pid, "an expired holder was removed");
            self.client.deposed.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Notes that a write of `record` was not answered, or not as hoped.
    pub(in crate::lock) fn on_doubt(&mut self, expected: Option<Version>, record: &LockRecord) {
        match expected {
            Some(_) => self.in_doubt = expected,
            None => self.doubted_token = self.doubted_token.max(record.last_token),
        }
        // Whatever a later read shows may be from another epoch.
        self.tickets.iter_mut().filter(|own| own.is_waiting()).for_each(|own| own.log_epoch = None);
        self.on_detached_ops_in_doubt();
    }

    pub(in crate::lock) fn on_fence_deleted(&mut self, fence: u64) {
        self.deleted_fences.insert(fence);
    }

    /// Takes in a notification; `None` says that some may have been missed.
    pub(in crate::lock) fn on_notice(&mut self, record: Option<&Record>) {
        match record
            .and_then(|record| Some((record.version, LockRecord::decode(Some(record)).ok()?)))
        {
            Some(notice) => self.notice = Some(notice),
            None => self.is_outdated = true,
        }
    }

    /// Whether a write of unknown outcome may yet land.
    pub(super) fn is_in_doubt(&self) -> bool {
        let is_shut_out = |view: &CachedRecord| {
            view.version.is_some() && view.record.last_token >= self.doubted_token
        };
        self.in_doubt.is_some()
            || self.doubted_token > 0 && !self.view.as_ref().is_some_and(is_shut_out)
    }

    fn observe(&mut self, view: CachedRecord) {
        let entries = &view.record.entries;
        let is_own = |entry: &LockEntry| entry.client == self.client.id;
        let is_detached = |entry: &LockEntry| entry.request.is_some();
        self.watches_detached = entries.iter().any(|entry| is_own(entry) && is_detached(entry));
        let watched = entries.iter().filter(|entry| !is_own(entry) || is_detached(entry));
        self.heartbeats.observe(watched.map(|entry| (entry.ticket, entry.beat)), view.seen);
        self.deleted_fences.retain(|fence| {
            entries.iter().any(|entry| [entry.fence, entry.shared].contains(&Some(*fence)))
        });
        self.in_doubt.take_if(|expected| Some(*expected) != view.version);
        self.is_private &= self.view.as_ref().is_some_and(|before| before.version == view.version);
        self.holder_looks_at = None;
        if self.client.has_round_trips
            && self.pace.observe(self.first_place(&view.record), view.seen)
        {
            *self.client.last_step.lock() = self.pace.step;
            let pause = self.pace.holders_pause().filter(|_| !self.streak.is_long());
            self.holder_looks_at = pause.map(|pause| view.seen + pause);
        }
        self.view = Some(view);
    }

    /// The place of this process's first entry, if that waits or has just been granted.
    fn first_place(&self, record: &LockRecord) -> Option<Place> {
        let mut entries = (0..).zip(&record.entries);
        let (ahead, first) = entries.find(|(_, entry)| entry.client == self.client.id)?;
        self.tickets.iter().find(|own| own.id == first.ticket && own.is_waiting())?;
        let since = Duration::from_millis(record.entries.first()?.since);
        let ahead = if first.token.is_some() { 0 } else { ahead };
        Some(Place { ahead, held_for: self.client.clock.wall().saturating_sub(since) })
    }

    pub(super) fn adopt_notice(&mut self, now: Duration) {
        let (Some((version, record)), Some(view)) = (&self.notice, &self.view) else { return };
        // A record that was swept and made again counts its writes anew, and has higher tokens.
        if (record.last_token, record.writes) > (view.record.last_token, view.record.writes) {
            let version = Some(*version);
            let record = record.clone();
            let step = view.step;
            self.observe(CachedRecord {
                version,
                record,
                is_committed: true,
                step,
                was_read: false,
                is_assumed: false,
                seen: now,
            });
            self.notice = None;
        }
    }
}

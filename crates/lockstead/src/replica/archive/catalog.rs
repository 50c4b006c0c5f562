//! What an archive holds, when it is due a snapshot, and what it can let go. Pure.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{object::SnapshotId, record::Tip};
use crate::replica::{Moment, Standing};

/// How far back a new archive can restore, unless it is told otherwise.
pub(super) const DEFAULT_KEEP: Duration = Duration::from_secs(7 * 24 * 3600);

/// A store that changes gets a snapshot at least this often.
const MAX_SNAPSHOT_INTERVAL: Duration = Duration::from_secs(24 * 3600);

/// Fewer bytes of commits than this replay too quickly to be worth a snapshot.
const MIN_BYTES_BETWEEN_SNAPSHOTS: u64 = 128 << 20;

const MAX_EPOCHS: usize = 1024;

/// What a timeline starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Origin {
    /// An empty store: it has every commit from the first.
    Empty,
    /// A snapshot. The commits just before that are not in the archive.
    Snapshot,
    /// The timeline with this number, as after a restore.
    Fork(u32),
}

/// A stretch of the log whose commits continue one another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Timeline {
    pub number: u32,
    pub origin: Origin,
    /// Its first record, which holds no commits.
    pub opened: u64,
    /// The position that its commits come after.
    pub after: u64,
    /// The time from which it is the store's history.
    pub began: Option<SystemTime>,
    /// When the next was opened.
    pub closed: Option<SystemTime>,
    pub tip: Tip,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub id: SnapshotId,
    pub parts: u64,
    /// The size of the store's file.
    pub size: u64,
    pub timeline: u32,
    /// The commits that it lacks are in the records after this one.
    pub sequence: u64,
    /// [`Tip::bytes`] at that record.
    pub log_bytes: u64,
    /// Its last commit's position and time.
    pub position: u64,
    pub time: Option<SystemTime>,
    pub taken: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Catalog {
    pub keep: Duration,
    /// The records before this one are no longer kept.
    pub floor: u64,
    /// Oldest first, as are the snapshots.
    pub timelines: Vec<Timeline>,
    pub snapshots: Vec<Snapshot>,
    /// The epochs that have written here. None gets the archive back from a successor.
    pub epochs: Vec<u64>,
}

impl Default for Catalog {
    fn default() -> Self {
        let (timelines, snapshots, epochs) = Default::default();
        Self { keep: DEFAULT_KEEP, floor: 0, timelines, snapshots, epochs }
    }
}

impl Catalog {
    pub(super) fn timeline(&self, number: u32) -> Option<&Timeline> {
        self.timelines.iter().find(|timeline| timeline.number == number)
    }

    pub(super) fn snapshots_of(
        &self,
        timeline: &Timeline,
    ) -> impl DoubleEndedIterator<Item = &Snapshot> {
        let number = timeline.number;
        self.snapshots.iter().filter(move |snapshot| snapshot.timeline == number)
    }

    /// Notes how far the last timeline has come.
    pub(super) fn advance_to(&mut self, tip: &Tip) {
        if let Some(current) = self.timelines.last_mut() {
            current.tip = tip.clone();
        }
        for epoch in tip.standing.epoch_ids() {
            if !self.epochs.contains(&epoch) {
                self.epochs.push(epoch);
            }
        }
        self.epochs.drain(..self.epochs.len().saturating_sub(MAX_EPOCHS));
    }

    /// Ends the last timeline, and begins one whose first record is `tip`. Returns its number.
    pub(super) fn open_timeline(
        &mut self,
        origin: Origin,
        tip: &Tip,
        began: Option<SystemTime>,
        now: SystemTime,
    ) -> u32 {
        let mut number = 1;
        if let Some(last) = self.timelines.last_mut() {
            last.closed = Some(now);
            number += last.number;
        }
        let opened = tip.sequence;
        let after = tip.position();
        let tip = tip.clone();
        self.timelines.push(Timeline { number, origin, opened, after, began, closed: None, tip });
        number
    }

    /// The timeline that has the most in common with a store, and the last position that they share.
    pub(super) fn closest_to(&self, store: &Standing) -> Option<(&Timeline, u64)> {
        let shared = self.timelines.iter().map(|own| (own, own.tip.standing.shared_with(store)));
        shared.filter(|(own, shared)| *shared >= own.after).max_by_key(|(_, shared)| *shared)
    }

    /// Whether the last timeline should get a snapshot. An idle store never becomes due.
    pub(super) fn is_due_a_snapshot(&self) -> bool {
        let Some(current) = self.timelines.last() else { return false };
        let Some(last) = self.snapshots_of(current).next_back() else { return true };
        let interval = MAX_SNAPSHOT_INTERVAL.min(self.keep / 2);
        let age = current.tip.time.and_then(|time| time.duration_since(last.taken).ok());
        let bytes_since = current.tip.bytes.saturating_sub(last.log_bytes);
        current.tip.position() > last.position
            && (age >= Some(interval) || bytes_since >= last.size.max(MIN_BYTES_BETWEEN_SNAPSHOTS))
    }

    /// Drops what no moment of the last `keep` needs.
    pub(super) fn expire(&mut self, now: SystemTime) {
        let Some(cutoff) = now.checked_sub(self.keep) else { return };
        let first_needed = |timeline: &Timeline| match self.plan(timeline, Moment::Time(cutoff)) {
            Some(plan) => plan.first_record(),
            None => {
                self.snapshots_of(timeline).next().map_or(timeline.opened, |first| first.sequence)
            }
        };
        let wanted = self.timelines.iter().filter(|own| own.closed.is_none_or(|at| at >= cutoff));
        let floor = wanted.map(first_needed).min().unwrap_or(0);
        // The first record has none before it.
        if floor > self.floor.max(1) {
            self.floor = floor;
            self.snapshots.retain(|snapshot| snapshot.sequence >= floor);
            self.timelines.retain(|timeline| timeline.tip.sequence >= floor);
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::json;

    use super::*;

    pub fn hour(number: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(number * 3600)
    }

    /// A store of one history. Each of `takeovers` is a position that an epoch came after, and its id.
    pub fn standing(position: u64, takeovers: &[(u64, u64)]) -> Standing {
        let epoch = |(number, (after, id)): (usize, &(u64, u64))| json!({ "number": number, "after": after, "offset": id, "is_restore": true });
        let epochs: Vec<_> = [(0, 0)].iter().chain(takeovers).enumerate().map(epoch).collect();
        let standing = json!({
            "role": "primary", "history": vec![1; 16], "position": position,
            "hash": vec![position; 32], "reaches_back_to": 0, "epochs": epochs,
        });
        serde_json::from_value(standing).unwrap()
    }

    /// An archive that gets one record an hour, so that a record's number is its time.
    #[derive(Default)]
    pub struct Story {
        pub catalog: Catalog,
        pub tip: Tip,
        takeovers: Vec<(u64, u64)>,
    }

    impl Story {
        fn record(&mut self, position: u64) {
            let sequence = self.tip.sequence + 1;
            let standing = standing(position, &self.takeovers);
            self.tip = Tip { sequence, standing, time: Some(hour(sequence)), bytes: 0 };
        }

        pub fn open(mut self, origin: Origin, after: u64, takeovers: &[(u64, u64)]) -> Self {
            self.takeovers = takeovers.to_vec();
            self.record(after);
            let now = hour(self.tip.sequence);
            self.catalog.open_timeline(origin, &self.tip, Some(now), now);
            if origin == Origin::Snapshot { self.snapshot() } else { self }
        }

        pub fn commits(mut self, count: u64) -> Self {
            (0..count).for_each(|_| self.record(self.tip.position() + 1));
            self.catalog.advance_to(&self.tip);
            self
        }

        pub fn snapshot(mut self) -> Self {
            let Tip { sequence, time, .. } = self.tip;
            self.catalog.snapshots.push(Snapshot {
                id: SnapshotId { catalog: sequence, random: 0 },
                parts: 1,
                size: 1,
                timeline: self.catalog.timelines.last().unwrap().number,
                sequence,
                log_bytes: 0,
                position: self.tip.position(),
                time,
                taken: hour(sequence),
            });
            self
        }
    }

    fn kept(mut catalog: Catalog, keep_hours: u64, now: u64) -> (u64, Vec<u64>, usize) {
        catalog.keep = Duration::from_secs(keep_hours * 3600);
        catalog.expire(hour(now));
        let snapshots = catalog.snapshots.iter().map(|snapshot| snapshot.sequence).collect();
        (catalog.floor, snapshots, catalog.timelines.len())
    }

    #[test]
    fn the_last_snapshot_before_the_cutoff_stays_with_all_that_follows() {
        let story = Story::default().open(Origin::Empty, 0, &[]);
        let story = story.commits(9).snapshot().commits(10).snapshot().commits(10);
        assert_eq!(kept(story.catalog.clone(), 21, 30), (0, vec![10, 20], 1));
        assert_eq!(kept(story.catalog.clone(), 11, 30), (10, vec![10, 20], 1));
        assert_eq!(kept(story.catalog.clone(), 10, 30), (20, vec![20], 1));
        assert_eq!(kept(story.catalog, 1, 9999), (20, vec![20], 1));
    }

    #[test]
    fn a_fork_keeps_what_it_starts_from_until_its_own_snapshot_is_old_enough() {
        let story =
            Story::default().open(Origin::Snapshot, 100, &[]).commits(9).snapshot().commits(9);
        let story = story.open(Origin::Fork(1), 103, &[(103, 7)]).commits(5).snapshot().commits(5);
        assert_eq!(kept(story.catalog.clone(), 6, 30), (0, vec![1, 10, 25], 2));
        assert_eq!(kept(story.catalog, 5, 30), (25, vec![25], 1));
    }

    #[test]
    fn a_snapshot_is_due_for_a_new_timeline_and_after_a_day_of_commits() {
        let story = Story::default().open(Origin::Empty, 0, &[]).commits(3);
        assert!(story.catalog.is_due_a_snapshot());
        let story = story.snapshot().commits(23);
        assert!(!story.catalog.is_due_a_snapshot());
        assert!(story.commits(1).catalog.is_due_a_snapshot());
    }

    #[test]
    fn a_snapshot_is_due_once_the_commits_outweigh_the_last() {
        let mut story = Story::default().open(Origin::Snapshot, 5, &[]).commits(1);
        for (bytes, is_due) in [(1 << 20, false), (128 << 20, true)] {
            story.tip.bytes = bytes;
            story.catalog.advance_to(&story.tip);
            assert_eq!(story.catalog.is_due_a_snapshot(), is_due);
        }
    }
}

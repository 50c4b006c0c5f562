//! What keeps a lock's tokens rising although its record is deleted. Pure.
//!
//! A record is deleted only [`NOTICE`] after the service's floor was raised to its last token. A
//! process trusts a floor for less than that, from when it *sent* its read. It hands a token out only
//! if that is above a floor that it trusted while the token's entry was in the record. So it can grant
//! a lock without a read of its own, and no two clocks are compared.
//!
//! One busy process at a time may take a *range*: it raises the floor for all others, and goes on
//! granting below it. Those records it may delete at their release, which costs a server least.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    context::{Format, micros},
    lease::valid_for,
};

/// The time from raising the floor to deleting under it. All versions that share a store must agree.
pub(super) const NOTICE: Duration = Duration::from_millis(600);

/// A process that asks for a lock reads the floor again this long before its trust runs out.
pub(super) const PREFETCH: Duration = Duration::from_millis(200);

/// A process is busy if it asks for this many free locks between two reads of the floor.
const BUSY: u32 = 16;

/// How often a busy process extends its range.
const EXTEND_EVERY: Duration = Duration::from_secs(1);

/// Another process may take the range once it has not been extended for this long, by wall clocks.
const ABANDONED: Duration = Duration::from_secs(10);

/// A range is not used for longer, so that tokens stay close to the clock.
const RANGE_LIFE: Duration = Duration::from_secs(60);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Floor {
    format: Format<2>,
    /// No deleted record had a higher token.
    pub token: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    range: Option<Range>,
    /// The wall clock, in milliseconds, when idle records were last deleted.
    pub swept: u64,
    /// The same, for the removal of dead entries.
    pub reaped: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Range {
    client: u64,
    /// No record that another has deleted had a higher token.
    above: u64,
}

impl Floor {
    /// Raises it for every process.
    pub(super) fn raise(&mut self, token: u64) {
        self.token = self.token.max(token);
        if let Some(range) = &mut self.range {
            range.above = range.above.max(token);
        }
    }

    fn range_of(&self, client: u64) -> Option<Range> {
        self.range.filter(|range| range.client == client)
    }

    /// Takes or extends the range, unless another process is using it. Says whether it did.
    pub(super) fn take_range(&mut self, client: u64, wall: Duration) -> bool {
        let is_free = self.range.is_none() || self.token + micros(ABANDONED) < micros(wall);
        let new = is_free.then_some(Range { client, above: self.token });
        let Some(range) = self.range_of(client).or(new) else { return false };
        self.range = Some(range);
        self.token = self.token.max(micros(wall));
        true
    }

    pub(super) fn give_up_range(&mut self, client: u64) {
        self.range.take_if(|range| range.client == client);
    }
}

/// The floor as one read gave it.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    token: u64,
    trusted_until: Duration,
}

impl Reading {
    /// A token that no record had that was deleted before `time`, if this reading can tell.
    pub(super) fn at(self, time: Duration) -> Option<u64> {
        (time < self.trusted_until).then_some(self.token)
    }
}

/// The top of a process's range, and from when it may be used.
#[derive(Clone, Copy)]
struct Ceiling {
    token: u64,
    usable_at: Duration,
}

/// What one process knows of the floor.
#[derive(Default)]
pub(super) struct KnownFloor {
    pub reading: Reading,
    /// Every token that this process grants on an empty record is higher.
    least: u64,
    ceiling: Option<Ceiling>,
    next_ceiling: Option<Ceiling>,
    /// How many free locks it has asked for since the last read.
    demand: u32,
}

impl KnownFloor {
    /// For a process that starts at `wall`. No range of its reaches further back.
    pub(super) fn new(wall: Duration) -> Self {
        Self { least: micros(wall).saturating_sub(1), ..Self::default() }
    }

    pub(super) fn wants_range(&self, now: Duration) -> bool {
        let is_recent = |ceiling: Ceiling| now + NOTICE < ceiling.usable_at + EXTEND_EVERY;
        self.demand >= BUSY && !self.next_ceiling.or(self.ceiling).is_some_and(is_recent)
    }

    pub(super) fn has_range(&self) -> bool {
        self.next_ceiling.or(self.ceiling).is_some()
    }

    /// Takes in the floor from a call that was `sent` then, and has `extended` the range or not.
    pub(super) fn learn(
        &mut self,
        floor: &Floor,
        client: u64,
        extended: bool,
        [sent, now]: [Duration; 2],
    ) {
        let range = floor.range_of(client);
        let token = range.map_or(floor.token, |range| range.above);
        self.reading = Reading { token, trusted_until: sent + valid_for(NOTICE) };
        self.demand = 0;
        self.advance(now);
        if range.is_none() {
            self.ceiling = None;
            self.next_ceiling = None;
        } else if extended {
            self.next_ceiling = Some(Ceiling { token: floor.token, usable_at: now + NOTICE });
        }
    }

    fn advance(&mut self, now: Duration) -> Option<u64> {
        if let Some(next) = self.next_ceiling.take_if(|next| next.usable_at <= now) {
            let passed = self.ceiling.replace(next).map_or(0, |ceiling| ceiling.token);
            self.least = self.least.max(passed);
        }
        self.ceiling.filter(|ceiling| now < ceiling.usable_at + RANGE_LIFE).map(|one| one.token)
    }

    /// A number that the next token of any lock must exceed.
    pub(super) fn lower_bound(&self) -> u64 {
        self.least.max(self.reading.token)
    }

    /// Notes that a free lock is asked for. Says whether the range has a token for it.
    pub(super) fn has_room_above(&mut self, last_token: u64, now: Duration) -> bool {
        self.demand = self.demand.saturating_add(1);
        self.advance(now).is_some_and(|ceiling| last_token.max(self.lower_bound()) < ceiling)
    }

    /// Whether an empty record may be deleted now. If so, later tokens will be higher than its last.
    pub(super) fn allow_deletion(&mut self, last_token: u64, now: Duration) -> bool {
        let is_in_range = self.advance(now).is_some_and(|ceiling| last_token <= ceiling);
        if is_in_range {
            self.least = self.least.max(last_token);
        }
        is_in_range
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WALL: Duration = Duration::from_secs(100);

    #[test]
    fn a_range_is_used_only_once_no_other_process_trusts_the_floor_below_it() {
        let mut floor = Floor::default();
        let mut other = KnownFloor::default();
        let mut owner = KnownFloor::new(WALL / 2);
        other.learn(&floor, 2, false, [Duration::ZERO; 2]);
        assert!(floor.take_range(1, WALL) && !floor.take_range(2, WALL));
        owner.learn(&floor, 1, true, [Duration::ZERO; 2]);

        let token = micros(WALL) - 5;
        assert!(!owner.allow_deletion(token, NOTICE / 2));
        assert!(owner.has_room_above(0, NOTICE) && owner.allow_deletion(token, NOTICE));
        assert!(!owner.allow_deletion(micros(WALL) + 1, NOTICE));
        assert_eq!(owner.lower_bound(), token);
        assert_eq!(other.reading.at(NOTICE), None);
        other.learn(&floor, 2, false, [NOTICE; 2]);
        assert_eq!(other.reading.at(NOTICE), Some(micros(WALL)));
    }

    #[test]
    fn a_sweep_or_a_new_owner_ends_the_range_below() {
        let mut floor = Floor::default();
        let mut owner = KnownFloor::default();
        floor.take_range(1, WALL);
        owner.learn(&floor, 1, true, [Duration::ZERO; 2]);
        floor.raise(70);
        owner.learn(&floor, 1, false, [NOTICE; 2]);
        assert_eq!(owner.reading.at(NOTICE), Some(70));

        assert!(floor.take_range(2, WALL + 2 * ABANDONED));
        assert_eq!(floor.range_of(2).unwrap().above, micros(WALL));
        owner.learn(&floor, 1, false, [NOTICE; 2]);
        assert!(!owner.has_room_above(0, NOTICE) && !owner.allow_deletion(71, NOTICE));
    }
}

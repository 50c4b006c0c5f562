//! When to read the record of a lock that passes quickly from process to process. Pure.
//!
//! A server notifies of a hand-over only once that has reached the disk. A waiter does better to
//! sleep until it is about to be next, and then to read for a while.

use std::time::Duration;

/// A lock that takes longer than this from one holder to the next is left to notifications.
const BRISK: Duration = Duration::from_millis(15);

/// How often a waiter reads without seeing the queue move.
const MAX_LOOKS: u32 = 32;

/// The pause between reads in a process's first wait for a lock. Most such waits are chance meetings,
/// and a watch would cost the server more than they do.
const FIRST_WAIT_PAUSE: Duration = Duration::from_millis(4);

/// No timer is more exact.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);

pub(super) struct Pace {
    /// The usual time from one holder to the next.
    pub step: Option<Duration>,
    wait: Option<Wait>,
    reads_first_wait: bool,
}

/// Where this process's first waiter stands.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// How many entries are ahead of it. There are none once it has been granted.
    pub ahead: u32,
    /// How long the holder has held, by wall clocks.
    pub held_for: Duration,
}

struct Wait {
    began: Duration,
    ahead_at_first: u32,
    place: Place,
    looks: u32,
}

impl Pace {
    /// `step` is a guess, from other locks. On a clock that may stand still, no pause would end, and
    /// so a first wait is left to notifications.
    pub(super) fn new(step: Option<Duration>, is_real_time: bool) -> Self {
        Self { step, wait: None, reads_first_wait: is_real_time }
    }

    /// Takes in the first waiter's place, if anybody waits. Says whether that has ended a wait.
    pub(super) fn observe(&mut self, place: Option<Place>, now: Duration) -> bool {
        match (&mut self.wait, place) {
            (Some(wait), Some(Place { ahead: 0, .. })) => {
                let step = (now - wait.began) / wait.ahead_at_first;
                // One slow round counts for little, so that a hiccup does not end the reading.
                self.step = Some(self.step.map_or(step, |usual| (usual + step) / 2).min(2 * BRISK));
                self.wait = None;
                self.reads_first_wait = false;
                return true;
            }
            (Some(wait), Some(place)) if place.ahead <= wait.place.ahead => {
                wait.looks = if place.ahead < wait.place.ahead { 0 } else { wait.looks + 1 };
                wait.place = place;
            }
            (_, place) => {
                let begin = |place: Place| Wait {
                    began: now,
                    ahead_at_first: place.ahead,
                    place,
                    looks: 0,
                };
                self.wait = place.filter(|place| place.ahead > 0).map(begin);
            }
        }
        false
    }

    fn brisk_step(&self) -> Option<Duration> {
        self.step.filter(|step| !step.is_zero() && *step < BRISK)
    }

    /// How long after its last look the waiter should look again, if reading is worth it. It aims
    /// early, since a late look would lengthen the step that it goes by.
    pub(super) fn pause(&self) -> Option<Duration> {
        let Wait { place, looks, .. } = self.wait.as_ref().filter(|wait| wait.looks < MAX_LOOKS)?;
        let Some(step) = self.brisk_step() else {
            return self.reads_first_wait.then_some(FIRST_WAIT_PAUSE);
        };
        let held_for = if *looks == 0 { place.held_for.min(step) } else { step };
        let expected = (step * place.ahead * 7 / 8).saturating_sub(held_for);
        // Where a step is long, reading without a pause would only take the server from the holder.
        Some(match place.ahead {
            1 if step < 6 * SHORTEST_SLEEP => expected.saturating_sub(SHORTEST_SLEEP),
            _ => expected.saturating_sub(SHORTEST_SLEEP).max(SHORTEST_SLEEP / 10),
        })
    }

    /// How long after its grant a holder should look once. The last holder has usually joined the
    /// queue again by then, and the release would otherwise meet a conflict.
    pub(super) fn holders_pause(&self) -> Option<Duration> {
        self.brisk_step().filter(|step| *step > 2 * SHORTEST_SLEEP).map(|step| step / 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn behind(ahead: u32) -> Option<Place> {
        Some(Place { ahead, held_for: Duration::ZERO })
    }

    fn after_a_wait_behind_four(length: Duration) -> Pace {
        let mut pace = Pace::new(None, true);
        pace.observe(behind(4), Duration::ZERO);
        assert!(pace.observe(behind(0), length));
        pace.observe(behind(4), length);
        pace
    }

    #[test]
    fn a_first_wait_reads_for_a_while_before_it_asks_for_notifications() {
        let mut pace = Pace::new(None, true);
        for _ in 0..MAX_LOOKS {
            pace.observe(behind(1), MS);
            assert_eq!(pace.pause(), Some(FIRST_WAIT_PAUSE));
        }
        pace.observe(behind(1), MS);
        assert_eq!(pace.pause(), None);
    }

    #[test]
    fn a_waiter_reads_only_where_the_lock_passes_quickly_and_only_for_a_while() {
        assert_eq!(after_a_wait_behind_four(400 * MS).pause(), None);
        let mut pace = after_a_wait_behind_four(8 * MS);
        assert_eq!(pace.pause(), Some(6 * MS));
        pace.observe(behind(1), 28 * MS);
        assert_eq!(pace.pause(), Some(MS * 3 / 4));
        for _ in 1..MAX_LOOKS {
            pace.observe(behind(1), 30 * MS);
            assert_eq!(pace.pause(), Some(Duration::ZERO));
        }
        pace.observe(behind(1), 30 * MS);
        assert_eq!(pace.pause(), None);
    }
}

//! When a waiter reads for its turn. Pure.
//!
//! A server notifies of a hand-over only once that has reached the disk. Where a lock has been passing
//! quickly, a waiter does better to sleep until it is about next, and then to read for a while.

use std::time::Duration;

/// A lock that takes longer than this from one holder to the next is left to notifications.
const BRISK: Duration = Duration::from_millis(15);

/// How often a waiter reads without seeing the queue move.
const MAX_LOOKS: u32 = 32;

#[derive(Default)]
pub(super) struct Pace {
    /// The usual time from one holder to the next.
    step: Option<Duration>,
    wait: Option<Wait>,
}

/// The present wait of this process's first waiter.
struct Wait {
    began: Duration,
    ahead_at_first: u32,
    ahead: u32,
    looks: u32,
}

impl Pace {
    /// Takes in how many entries are ahead of the first waiter. With `None`, nobody waits.
    pub(super) fn observe(&mut self, ahead: Option<u32>, now: Duration) {
        match (&mut self.wait, ahead) {
            (Some(wait), Some(0)) => {
                let step = (now - wait.began) / wait.ahead_at_first;
                // One slow round counts for little, so that a hiccup does not end the reading.
                self.step = Some(self.step.map_or(step, |usual| (usual + step.min(4 * BRISK)) / 2));
                self.wait = None;
            }
            (Some(wait), Some(ahead)) if ahead <= wait.ahead => {
                wait.looks = if ahead < wait.ahead { 0 } else { wait.looks + 1 };
                wait.ahead = ahead;
            }
            (_, ahead) => {
                let begin = |ahead| Wait { began: now, ahead_at_first: ahead, ahead, looks: 0 };
                self.wait = ahead.filter(|ahead| *ahead > 0).map(begin);
            }
        }
    }

    /// How long after its last look the waiter should look again, if reading is worth it.
    pub(super) fn pause(&self) -> Option<Duration> {
        let step = self.step.filter(|step| !step.is_zero() && *step < BRISK)?;
        let wait = self.wait.as_ref().filter(|wait| wait.looks < MAX_LOOKS)?;
        Some(step * (wait.ahead - 1) * 3 / 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    fn after_a_wait_behind_four(length: Duration) -> Pace {
        let mut pace = Pace::default();
        pace.observe(Some(4), Duration::ZERO);
        assert_eq!(pace.pause(), None);
        pace.observe(Some(0), length);
        pace.observe(Some(5), length);
        pace
    }

    #[test]
    fn a_waiter_reads_only_where_the_lock_passes_quickly_and_only_for_a_while() {
        assert_eq!(after_a_wait_behind_four(400 * MS).pause(), None);
        let mut pace = after_a_wait_behind_four(8 * MS);
        assert_eq!(pace.pause(), Some(6 * MS));
        for _ in 0..MAX_LOOKS {
            pace.observe(Some(1), 9 * MS);
            assert_eq!(pace.pause(), Some(Duration::ZERO));
        }
        pace.observe(Some(1), 9 * MS);
        assert_eq!(pace.pause(), None);
    }
}

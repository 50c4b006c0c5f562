//! Telling when another process's lease has run out, without comparing clocks. Pure.
//!
//! A *beat* is a number in the holder's record that changes with each renewal.

use std::{collections::HashMap, time::Duration};

/// What this process has seen of one holder. Times are on its own clock.
struct Observation {
    beat: u64,
    /// When this beat was first seen.
    since: Duration,
    first_seen: Duration,
    has_renewed: bool,
}

/// The holders in one record, by id.
#[derive(Default)]
pub(crate) struct Heartbeats(HashMap<u64, Observation>);

impl Heartbeats {
    /// Takes in the id and the beat of every holder that the record has now.
    pub(crate) fn observe(&mut self, beats: impl IntoIterator<Item = (u64, u64)>, now: Duration) {
        let mut earlier = std::mem::take(&mut self.0);
        for (id, beat) in beats {
            let observation = match earlier.remove(&id) {
                Some(same) if same.beat == beat => same,
                Some(other) => Observation { beat, since: now, has_renewed: true, ..other },
                None => Observation { beat, since: now, first_seen: now, has_renewed: false },
            };
            self.0.insert(id, observation);
        }
    }

    /// When a holder may be removed, unless it renews first. `None` if that beat is yet to be seen.
    pub(crate) fn expiry(&self, id: u64, beat: u64, lease: Duration) -> Option<Duration> {
        self.0.get(&id).filter(|seen| seen.beat == beat).map(|seen| seen.since + lease)
    }

    pub(crate) fn first_seen(&self, id: u64) -> Option<Duration> {
        self.0.get(&id).map(|seen| seen.first_seen)
    }

    /// Whether a holder is being watched, and has yet to be seen renewing.
    pub(crate) fn is_silent(&self, id: u64) -> bool {
        self.0.get(&id).is_some_and(|seen| !seen.has_renewed)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_runs_from_the_first_sight_of_its_last_beat() {
        let at = Duration::from_secs;
        let mut heartbeats = Heartbeats::default();
        heartbeats.observe([(1, 0), (2, 0), (3, 0)], at(5));
        heartbeats.observe([(1, 0), (2, 1)], at(8));
        let expiry = |id, beat| heartbeats.expiry(id, beat, at(10));
        assert_eq!(expiry(1, 0), Some(at(15)));
        assert_eq!(expiry(2, 1), Some(at(18)));
        assert_eq!([expiry(2, 2), expiry(3, 0)], [None, None]);
        assert_eq!(heartbeats.first_seen(2), Some(at(5)));
        assert!(heartbeats.is_silent(1) && !heartbeats.is_silent(2));
    }
}

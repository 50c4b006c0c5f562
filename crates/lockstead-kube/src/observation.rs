//! When a follower may take the Lease.

use std::time::Duration;

use crate::record::Record;

/// The record as last read, and when another's hold on it ends.
#[derive(Default)]
pub(crate) struct Observation {
    record: Option<Record>,
    free_at: Duration,
}

impl Observation {
    /// Takes in a read that returned at `now`, and tells from when `identity` may claim the Lease.
    ///
    /// As in client-go, a holder has the record's duration from when the record was last seen to
    /// change. The times in the record come from another machine's clock and are never compared.
    pub fn free_at(
        &mut self,
        record: &Record,
        identity: &str,
        own_lease: Duration,
        now: Duration,
    ) -> Duration {
        let last = self.record.replace(record.clone());
        let is_same =
            |last: &Record| last.has_heartbeat_of(record) && last.is_stored() == record.is_stored();
        if !last.as_ref().is_some_and(is_same) {
            // Deleting a Lease does not tell its holder, who may have just renewed it.
            let held = if record.is_stored() { Some(record) } else { last.as_ref() };
            let held = held.filter(|held| held.holder().is_some_and(|holder| holder != identity));
            self.free_at =
                now + held.map_or(Duration::ZERO, |held| held.duration().unwrap_or(own_lease));
        }
        self.free_at
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::record::tests::stored;

    fn held(holder: &str, renewed: &str) -> Record {
        stored(
            json!({ "holderIdentity": holder, "leaseDurationSeconds": 40, "renewTime": renewed }),
        )
    }

    /// When the Lease is free, after each of some reads that are 10 s apart.
    fn free_at<const N: usize>(reads: [Record; N]) -> [u64; N] {
        let mut observation = Observation::default();
        let mut now = Duration::ZERO;
        reads.map(|record| {
            now += Duration::from_secs(10);
            observation.free_at(&record, "me", Duration::from_secs(15), now).as_secs()
        })
    }

    #[test]
    fn a_holder_has_its_own_duration_from_the_last_change() {
        assert_eq!(free_at([held("a", "2"), held("a", "2"), held("a", "1")]), [50, 50, 70]);
        assert_eq!(free_at([stored(json!({ "holderIdentity": "a" }))]), [25]);
    }

    #[test]
    fn a_lease_that_is_absent_released_or_our_own_is_free() {
        assert_eq!(free_at([Record::blank("l"), held("", "1"), held("me", "1")]), [10, 20, 30]);
    }

    #[test]
    fn the_holder_of_a_deleted_lease_is_waited_for() {
        assert_eq!(free_at([held("a", "1"), Record::blank("l"), Record::blank("l")]), [50, 60, 60]);
    }
}

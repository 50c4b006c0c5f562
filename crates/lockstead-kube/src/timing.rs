//! The periods that follow from the length of a lease.

use std::time::Duration;

use lockstead_core::{Error, Result, time::Clock};

/// The lease unless told otherwise, which is that of Kubernetes' own components.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(15);

/// The shortest lease. Renewals are at least a second apart, and need time to return.
pub const MIN_LEASE: Duration = Duration::from_secs(3);

/// The longest lease.
pub const MAX_LEASE: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timing {
    /// How long others wait for a record that has stopped changing.
    pub lease: Duration,
    /// How long a term lasts from the sending of a renewal.
    pub renew_deadline: Duration,
    /// The time between renewals, and between polls.
    pub retry: Duration,
    /// How long one call may take. A renewal that hangs leaves time for another.
    pub call: Duration,
}

impl Timing {
    pub fn new(lease: Duration) -> Result<Self> {
        if !(MIN_LEASE..=MAX_LEASE).contains(&lease) || lease.subsec_nanos() != 0 {
            return Err(Error::invalid(format!(
                "a Kubernetes Lease lasts a whole number of seconds from {MIN_LEASE:?} to \
                 {MAX_LEASE:?}, which {lease:?} is not"
            )));
        }
        let seconds = Duration::from_secs;
        Ok(Self {
            lease,
            renew_deadline: lease * 2 / 3,
            // client-go compares records to the second, and would miss a renewal within the same one.
            retry: (lease * 2 / 15).clamp(seconds(1), seconds(10)),
            call: (lease / 3).clamp(seconds(2), seconds(10)),
        })
    }

    pub fn grace(&self) -> Duration {
        self.lease - self.renew_deadline
    }
}

/// The output of `future`, unless `limit` passes first.
pub(crate) async fn within<F: Future>(
    clock: &dyn Clock,
    limit: Duration,
    future: F,
) -> Option<F::Output> {
    let expired = clock.sleep_until(clock.now() + limit);
    tokio::select! {
        biased;
        output = future => Some(output),
        () = expired => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_that_of_kubernetes() {
        let timing = Timing::new(DEFAULT_LEASE).unwrap();
        assert_eq!((timing.renew_deadline.as_millis(), timing.retry.as_millis()), (10_000, 2_000));
    }

    #[test]
    fn every_lease_leaves_time_to_renew_and_to_stop() {
        for seconds in MIN_LEASE.as_secs()..=MAX_LEASE.as_secs() {
            let timing = Timing::new(Duration::from_secs(seconds)).unwrap();
            assert!(timing.retry.as_secs() >= 1 && timing.grace().as_secs() >= 1, "{timing:?}");
            assert!(timing.retry * 2 <= timing.renew_deadline, "{timing:?}");
        }
    }

    #[test]
    fn a_lease_that_cannot_be_kept_or_written_is_refused() {
        for lease in [0, 2_000, 3_500, 86_401_000, u64::MAX].map(Duration::from_millis) {
            assert!(Timing::new(lease).unwrap_err().to_string().contains("whole number"));
        }
    }
}

//! The one policy for pauses between attempts. Each is about twice the last, up to a limit. Each is
//! also random, so that callers who failed together do not return together.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// The pauses of one series of attempts.
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    /// Made at the first failure, since most series have none.
    pauses: Option<ExponentialBackoff>,
}

impl Backoff {
    /// For a store that has failed.
    pub(crate) fn after_failure() -> Self {
        Self { first: Duration::from_millis(10), longest: Duration::from_millis(500), pauses: None }
    }

    /// For a race that was lost.
    pub(crate) fn after_conflict() -> Self {
        Self { first: Duration::from_millis(2), longest: Duration::from_millis(100), pauses: None }
    }

    pub(crate) fn next_pause(&mut self) -> Duration {
        // Jitter adds up to a whole pause again, so the bounds are halved.
        let policy = ExponentialBuilder::new()
            .with_min_delay(self.first / 2)
            .with_max_delay(self.longest / 2)
            .without_max_times()
            .with_jitter();
        let pause = self.pauses.get_or_insert_with(|| policy.build()).next();
        pause.map_or(self.longest, |pause| pause.min(self.longest))
    }

    /// Starts a new series.
    pub(crate) fn reset(&mut self) {
        self.pauses = None;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_differ() {
        let mut backoff = Backoff::after_failure();
        let pauses: Vec<_> = (0..50).map(|_| backoff.next_pause()).collect();
        let limits = [10, 20, 40, 80, 160, 320].into_iter().chain(std::iter::repeat(500));
        for (pause, limit) in pauses.iter().zip(limits) {
            assert!((limit / 2 - 1..=limit).contains(&pause.as_millis()), "{pauses:?}");
        }
        assert!(BTreeSet::from_iter(&pauses[10..]).len() > 1);
        backoff.reset();
        assert!(backoff.next_pause().as_millis() <= 10);
    }
}

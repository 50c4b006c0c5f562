//! When a holder renews, and how long it relies on that. Pure.

use std::time::Duration;

use lockstead_core::{Error, Result};

use crate::context::micros;

/// How long a holder that has stopped renewing keeps a lock, unless told otherwise. A holder
/// rides out a store that is away for 7/12 of its lease. Here that is 26 s, and the election of a new
/// MongoDB primary can take 20.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(45);

/// The shortest lease. A shorter one leaves a renewal no time to reach the store and return.
pub const MIN_LEASE: Duration = Duration::from_millis(500);

/// The longest lease.
pub const MAX_LEASE: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) fn check_lease(lease: Duration) -> Result<()> {
    let [asked, least, most] = [lease, MIN_LEASE, MAX_LEASE].map(humantime::format_duration);
    let fault = if lease < MIN_LEASE {
        format!("a lease of {asked} is too short to renew; use at least {least}")
    } else if lease > MAX_LEASE {
        format!("a lease is at most {most}; it renews itself, so it need not cover the work")
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault))
}

/// The last part of a lease, which the holder does not rely on. It absorbs differences in the
/// clocks' rates, and gives work time to stop.
pub(crate) fn grace(lease: Duration) -> Duration {
    lease / 6
}

/// How long after it was sent a grant or a renewal can be relied on.
pub(crate) fn valid_for(lease: Duration) -> Duration {
    lease - grace(lease)
}

/// The time from one renewal to the next.
pub(crate) fn renew_every(lease: Duration) -> Duration {
    lease / 4
}

/// The longest pause after a renewal that failed.
pub(crate) fn retry_renewal_every(lease: Duration) -> Duration {
    lease / 8
}

/// Whether a grant that was last renewed at `sent` has enough time left for work to start under it.
pub(crate) fn is_fit_to_start(lease: Duration, sent: Duration, now: Duration) -> bool {
    now < sent + lease / 2
}

/// The next token. Following the clock lets tokens rise even after a restore has lost the last one.
pub(crate) fn token_after(last: u64, wall: Duration) -> u64 {
    last.saturating_add(1).max(micros(wall))
}

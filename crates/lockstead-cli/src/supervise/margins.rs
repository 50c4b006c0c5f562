//! How the last moments of a command's lease are shared out.

use std::time::Duration;

use lockstead::Lease;

/// Of the grace, half is for a polite stop, and the watchdog steps in before the rest is gone.
pub(super) struct Margins {
    pub polite: Duration,
    pub backstop: Duration,
    /// Often enough that the watchdog hears of even a last-moment renewal before its backstop.
    pub refresh: tokio::time::Interval,
}

impl Margins {
    pub(super) fn of(lease: &impl Lease) -> Self {
        let grace = lease.grace();
        let mut refresh = tokio::time::interval((grace / 8).min(Duration::from_secs(1)));
        refresh.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        Self { polite: grace / 2, backstop: grace * 3 / 4, refresh }
    }
}

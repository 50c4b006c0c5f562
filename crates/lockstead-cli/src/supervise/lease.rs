//! What a command runs under, and how its last moments are shared out.

use std::time::Duration;

use lockstead::{
    election::Term,
    lock::{Fence, Guard},
    workflow::Attempt,
};

/// A lock, a term or a task.
pub trait Lease {
    fn token(&self) -> u64;
    fn fence(&self) -> Option<&Fence>;
    fn remaining(&self) -> Duration;
    fn grace(&self) -> Duration;
    async fn lost(&self);
}

impl Lease for Guard {
    fn token(&self) -> u64 {
        self.token()
    }

    fn fence(&self) -> Option<&Fence> {
        Some(self.fence())
    }

    fn remaining(&self) -> Duration {
        self.remaining()
    }

    fn grace(&self) -> Duration {
        self.grace()
    }

    async fn lost(&self) {
        self.lost().await;
    }
}

impl Lease for Term {
    fn token(&self) -> u64 {
        self.fence().map_or_else(|| self.leader().term, Fence::token)
    }

    fn fence(&self) -> Option<&Fence> {
        self.fence()
    }

    fn remaining(&self) -> Duration {
        self.remaining()
    }

    fn grace(&self) -> Duration {
        self.grace()
    }

    async fn lost(&self) {
        self.lost().await;
    }
}

impl Lease for Attempt {
    fn token(&self) -> u64 {
        self.fence().token()
    }

    fn fence(&self) -> Option<&Fence> {
        Some(self.fence())
    }

    fn remaining(&self) -> Duration {
        self.remaining()
    }

    fn grace(&self) -> Duration {
        self.grace()
    }

    async fn lost(&self) {
        self.lost().await;
    }
}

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

//! Time that passes only when a test says so.

use std::{
    sync::atomic::{AtomicI64, Ordering},
    time::Duration,
};

use futures_util::future::BoxFuture;
use lockstead_core::time::Clock;
use tokio::sync::watch;

/// What every wall clock reads at the start of a test, give or take its skew.
pub const WALL_AT_START: Duration = Duration::from_secs(1_800_000_000);

/// True time, which all the clocks of one test follow.
#[derive(Clone, Default)]
pub struct Timeline(watch::Sender<Duration>);

impl Timeline {
    /// The time since the test began.
    pub fn now(&self) -> Duration {
        *self.0.borrow()
    }

    /// Lets time pass.
    pub fn advance(&self, by: Duration) {
        self.0.send_modify(|now| *now += by);
    }
}

/// One machine's wall clock, which may be wrong.
#[derive(Default)]
pub struct WallClock(AtomicI64);

impl WallClock {
    /// Makes it this many seconds fast, or slow if negative.
    pub fn set_skew(&self, seconds: i64) {
        self.0.store(seconds, Ordering::Relaxed);
    }

    /// What it reads at a true time.
    pub fn at(&self, now: Duration) -> Duration {
        let skew = self.0.load(Ordering::Relaxed);
        let right = WALL_AT_START + now;
        let error = Duration::from_secs(skew.unsigned_abs());
        if skew < 0 { right - error } else { right + error }
    }
}

/// One machine's clocks, on a [`Timeline`].
pub struct TestClock {
    timeline: Timeline,
    /// Machines boot at different times, so their monotonic clocks must never be compared.
    uptime_at_start: Duration,
    /// Its wall clock.
    pub wall: WallClock,
}

impl TestClock {
    /// The clocks of a machine that has been up for a while.
    pub fn new(timeline: Timeline, uptime_at_start: Duration) -> Self {
        Self { timeline, uptime_at_start, wall: WallClock::default() }
    }
}

impl Clock for TestClock {
    fn now(&self) -> Duration {
        self.uptime_at_start + self.timeline.now()
    }

    fn wall(&self) -> Duration {
        self.wall.at(self.timeline.now())
    }

    fn sleep_until(&self, deadline: Duration) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let mut time = self.timeline.0.subscribe();
            time.wait_for(|now| self.uptime_at_start + *now >= deadline).await.unwrap();
        })
    }
}

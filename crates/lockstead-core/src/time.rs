//! Time as leases see it.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::BoxFuture;
use nix::time::ClockId;
use tokio::sync::watch;

/// The source of time for leases. Tests supply their own.
pub trait Clock: Send + Sync + 'static {
    /// Time since an arbitrary origin. It never steps, and it runs while the machine is suspended.
    fn now(&self) -> Duration;

    /// The wall clock, as time since 1970. Nothing that must be safe depends on it.
    fn wall(&self) -> Duration;

    /// Resolves once [`now`](Self::now) has reached `deadline`.
    fn sleep_until(&self, deadline: Duration) -> BoxFuture<'_, ()>;

    /// Whether its time passes by itself, and so also while a task keeps its thread busy.
    fn is_real_time(&self) -> bool {
        false
    }

    /// A random number for the id of a fence record. A sweep visits these records in id order, so a
    /// simulation seeds the number to make its runs repeatable.
    fn random(&self) -> u64 {
        rand::random()
    }
}

/// The machine's clocks, which read the same in all its processes.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Duration {
        // `Instant` stops during a suspend, and so does Linux's monotonic clock.
        #[cfg(target_os = "linux")]
        let clock = ClockId::CLOCK_BOOTTIME;
        #[cfg(not(target_os = "linux"))]
        let clock = ClockId::CLOCK_MONOTONIC;
        // Were the call to fail, every lease would count as over.
        clock.now().map_or(Duration::MAX / 2, Duration::from)
    }

    fn is_real_time(&self) -> bool {
        true
    }

    fn wall(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn sleep_until(&self, deadline: Duration) -> BoxFuture<'_, ()> {
        /// Tokio's timers stop during a suspend too, so a long sleep looks up this often.
        const NAP: Duration = Duration::from_millis(500);
        Box::pin(async move {
            while let Some(left) = deadline.checked_sub(self.now()).filter(|left| !left.is_zero()) {
                tokio::time::sleep(left.min(NAP)).await;
            }
        })
    }
}

/// The time until which a holder may rely on its lease. Once that has passed it stays passed, so a
/// renewal that returns late revives nothing.
pub struct Deadline {
    clock: Arc<dyn Clock>,
    at: watch::Sender<Duration>,
}

impl std::fmt::Debug for Deadline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Deadline(in {:?})", self.remaining())
    }
}

impl Deadline {
    /// A deadline at a time on `clock`.
    pub fn new(clock: Arc<dyn Clock>, at: Duration) -> Self {
        Self { clock, at: watch::Sender::new(at) }
    }

    /// When it passes, or passed.
    pub fn at(&self) -> Duration {
        *self.at.borrow()
    }

    /// The time left, which is zero once it has passed.
    pub fn remaining(&self) -> Duration {
        // The clock is read under the lock, so that this cannot race with `extend_to`.
        let at = self.at.borrow();
        at.saturating_sub(self.clock.now())
    }

    /// Moves it later, unless it has passed.
    pub fn extend_to(&self, later: Duration) {
        self.at.send_if_modified(|at| {
            if self.clock.now() < *at {
                *at = later.max(*at);
            }
            false
        });
    }

    /// Makes it pass now.
    pub fn cut_short(&self) {
        self.at.send_modify(|at| *at = self.clock.now().min(*at));
    }

    /// Resolves once it has passed.
    pub async fn passed(&self) {
        let mut cut = self.at.subscribe();
        while !self.remaining().is_zero() {
            tokio::select! {
                biased;
                () = self.clock.sleep_until(self.at()) => {}
                _ = cut.changed() => {}
            }
        }
    }
}

//! Waiting on the clock that leases run on.

use std::{sync::Arc, time::Duration};

use lockstead_core::time::Clock;

/// A store's clock, and its poll interval.
#[derive(Clone)]
pub(crate) struct Timer {
    pub clock: Arc<dyn Clock>,
    /// How often a waiter looks, in case a notification was lost.
    pub poll: Duration,
}

impl Timer {
    pub(crate) fn now(&self) -> Duration {
        self.clock.now()
    }

    pub(crate) fn wall(&self) -> Duration {
        self.clock.wall()
    }

    /// The time that lies `duration` ahead.
    pub(crate) fn after(&self, duration: Duration) -> Duration {
        self.now().saturating_add(duration)
    }

    pub(crate) async fn sleep(&self, duration: Duration) {
        self.clock.sleep_until(self.after(duration)).await;
    }

    /// Resolves after one poll interval.
    pub(crate) async fn next_poll(&self) {
        self.sleep(self.poll).await;
    }

    /// What `wait` gives, unless the deadline comes first.
    pub(crate) async fn until<T>(
        &self,
        deadline: Duration,
        wait: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            output = wait => Some(output),
            () = self.clock.sleep_until(deadline) => None,
        }
    }
}

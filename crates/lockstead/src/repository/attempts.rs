//! Trying a conditional write again, a bounded number of times.

use std::time::Duration;

use lockstead_core::{Error, ErrorKind, Result};

/// Counts the lost races of one call.
pub(super) struct Attempts {
    made: u32,
    limit: u32,
}

impl Attempts {
    const LONGEST_PAUSE: Duration = Duration::from_millis(100);

    pub(super) fn up_to(limit: u32) -> Self {
        Self { made: 0, limit }
    }

    /// Returns the error unless it is worth another attempt.
    pub(super) async fn pause_after(&mut self, error: Error) -> Result<()> {
        self.made += 1;
        if error.kind() != ErrorKind::Conflict {
            return Err(error);
        }
        if self.made >= self.limit {
            return Err(error.context(format!("gave up after {} attempts", self.made)));
        }
        // Random, so that the losers of one race do not all meet again.
        let longest = Duration::from_millis(2_u64.saturating_pow(self.made));
        tokio::time::sleep(longest.min(Self::LONGEST_PAUSE).mul_f64(rand::random())).await;
        Ok(())
    }
}

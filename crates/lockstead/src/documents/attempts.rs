//! Trying a conditional write again, a bounded number of times.

use lockstead_core::{Error, ErrorKind, Result};

use crate::context::Backoff;

/// Counts the lost races of one call.
pub(super) struct Attempts {
    made: u32,
    limit: u32,
    backoff: Backoff,
}

impl Attempts {
    /// The limit for a change that is worked out again from each new revision: about 20 seconds.
    pub(super) const FOR_STATEMENTS: u32 = 256;

    pub(super) fn up_to(limit: u32) -> Self {
        Self { made: 0, limit, backoff: Backoff::after_conflict() }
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
        tokio::time::sleep(self.backoff.next_pause()).await;
        Ok(())
    }
}

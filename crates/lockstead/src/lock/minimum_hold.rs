//! Keeping others out for a minimum time after a grant, although its holder has gone. Pure.
//!
//! The holder's entry stays as a *placeholder*, which can neither renew nor write. Nobody's safety
//! rests on it, so it ends by wall clocks. A waiter whose clock is behind removes it once it has
//! watched it for the whole minimum.

use std::time::Duration;

use super::record::LockEntry;
use crate::context::millis;

/// The longest minimum hold.
pub(super) const MAX_MIN_HOLD: Duration = Duration::from_secs(366 * 24 * 60 * 60);

impl LockEntry {
    /// Turns the entry of a holder that has gone into a placeholder, if its minimum hold is not over.
    /// `granted` is the wall clock of its grant, in milliseconds. Says whether it did.
    pub(super) fn stay_as_placeholder(&mut self, granted: u64, wall: Duration) -> bool {
        let is_running = |minimum: &u64| millis(wall) < granted.saturating_add(*minimum);
        let Some(minimum) = self.min_hold_ms.take().filter(is_running) else { return false };
        *self = Self {
            is_placeholder: true,
            revoked: true,
            // No process owns it.
            client: 0,
            token: self.token_or_reserved(),
            since: granted,
            renewed: granted,
            lease_ms: minimum,
            reserved: None,
            request: None,
            holds: Vec::new(),
            shared: None,
            fence: None,
            ..self.clone()
        };
        true
    }

    /// How long a placeholder has left.
    pub(super) fn placeholder_left(&self, wall: Duration) -> Option<Duration> {
        let end = Duration::from_millis(self.since).saturating_add(self.lease());
        self.is_placeholder.then(|| end.saturating_sub(wall))
    }

    /// Lets the lock pass on as soon as its holder has gone.
    pub(super) fn waive_minimum_hold(&mut self) {
        self.min_hold_ms = None;
        if self.is_placeholder {
            self.lease_ms = 0;
        }
    }
}

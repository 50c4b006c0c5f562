//! A lock as it is stored: one record with its holders and its queue. Pure.

use std::{fmt, time::Duration};

use lockstead_core::{Result, seam::Record};
use serde::{Deserialize, Serialize};

use crate::{
    context::{Format, decode, encode, is_default, millis},
    lease::{GrantRecord, LOCK_KEYS, token_after},
};

/// With whom a holder shares a lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Nobody.
    #[default]
    Exclusive,
    /// Any number of other shared holders.
    Shared,
    /// Others with the same count, up to that many in all.
    Permits(u32),
}

impl Mode {
    /// Whether a newcomer in this mode can hold the lock beside `others`.
    pub(super) fn fits_beside<'a>(self, others: impl IntoIterator<Item = &'a LockEntry>) -> bool {
        let room = match self {
            Self::Exclusive => 0,
            Self::Shared => usize::MAX,
            Self::Permits(permits) => (permits as usize).saturating_sub(1),
        };
        others.into_iter().enumerate().all(|(place, other)| place < room && other.mode == self)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exclusive => f.write_str("exclusive"),
            Self::Shared => f.write_str("shared"),
            Self::Permits(permits) => write!(f, "one of {permits}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LockRecord {
    format: Format,
    /// Counts writes, to tell a stale notification from a fresh one.
    pub writes: u64,
    /// No token of this lock has been higher. `None` until the service's floor has been read into
    /// a new record; nothing is granted before that.
    pub last_token: Option<u64>,
    /// In order of arrival, and so holders first.
    pub(super) entries: Vec<LockEntry>,
}

/// One holder or waiter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct LockEntry {
    pub ticket: u64,
    /// The process's connection to the store, and the topic that it watches.
    pub client: u64,
    pub host: String,
    pub pid: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// A hash of its request's id, if it is detached: once granted, it is no process's to renew.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// The maximum hold of a detached entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Mode,
    pub lease_ms: u64,
    /// The owner's own clock, in microseconds, when it sent its last renewal. To anybody else it is
    /// only a number that changes.
    pub beat: u64,
    /// The wall clock, in milliseconds, at that renewal. Only ever a hint.
    pub renewed: u64,
    /// The wall clock, in milliseconds, when it joined the queue or was granted.
    pub since: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<u64>,
    /// The token set aside for a waiter whose own process may [relay](LockRecord::reserve) the lock to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved: Option<u64>,
    /// Its fence record, once it has made a fenced write. That must go before the entry does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fence: Option<u64>,
    /// It may neither renew nor write, and stays only until it is known to have stopped.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revoked: bool,
}

/// The topic that a client watches.
pub(super) fn topic(client: u64) -> String {
    format!("client/{client:x}")
}

impl LockEntry {
    pub(super) fn lease(&self) -> Duration {
        Duration::from_millis(self.lease_ms)
    }

    /// The token that it has, or may have been relayed.
    pub(super) fn token_or_reserved(&self) -> Option<u64> {
        self.token.or(self.reserved)
    }

    /// Whether wall clocks, for what they are worth, say that it is still renewing.
    pub(super) fn looks_fresh(&self, wall: Duration) -> bool {
        self.renewed.abs_diff(millis(wall)) < self.lease_ms
    }
}

impl LockRecord {
    pub(super) fn decode(record: Option<&Record>) -> Result<Self> {
        record.map_or_else(|| Ok(Self::default()), decode)
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = &LockEntry> {
        self.entries.iter().take_while(|entry| entry.token.is_some())
    }

    /// Grants the lock to the head of the queue for as long as it fits, and returns the places of
    /// the new holders. Nobody overtakes a waiter that does not fit.
    pub(super) fn grant(&mut self, wall: Duration) -> std::ops::Range<usize> {
        let first = self.holders().count();
        let mut next = first;
        while let Some(last_token) = self.last_token
            && let Some((holders, [head, ..])) = self.entries.split_at_mut_checked(next)
            && head.mode.fits_beside(&*holders)
        {
            head.token = head.reserved.take().or(Some(token_after(last_token, wall)));
            head.since = millis(wall);
            self.last_token = self.last_token.max(head.token);
            next += 1;
        }
        first..next
    }

    /// Sets tokens aside for the waiters that directly follow the holder, while all are exclusive
    /// and `is_own`. Nobody else can be granted before they have gone, so their process can pass
    /// the lock down the line without a write for each.
    pub(super) fn reserve(&mut self, is_own: impl Fn(&LockEntry) -> bool, wall: Duration) {
        let is_in_line = |entry: &&mut LockEntry| entry.mode == Mode::Exclusive && is_own(entry);
        for entry in self.entries.iter_mut().take_while(is_in_line) {
            if entry.token_or_reserved().is_none() {
                entry.reserved = self.last_token.map(|last| token_after(last, wall));
                self.last_token = entry.reserved;
            }
        }
    }
}

impl GrantRecord for LockRecord {
    fn fence_of(&mut self, token: u64) -> Option<&mut Option<u64>> {
        let is_it =
            |entry: &&mut LockEntry| entry.token_or_reserved() == Some(token) && !entry.revoked;
        self.entries.iter_mut().find(is_it).map(|holder| &mut holder.fence)
    }

    fn encode_next(&mut self) -> String {
        self.writes += 1;
        encode(self)
    }
}

/// A lock's record with nobody holding it or waiting, or `None` for any other record.
pub(crate) fn without_entries(key: &str, value: &str) -> Option<String> {
    key.strip_prefix(LOCK_KEYS[0])?;
    let mut lock: LockRecord = serde_json::from_str(value).ok()?;
    if !lock.entries.is_empty() {
        lock.entries.clear();
        lock.writes += 1;
    }
    Some(encode(&lock))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(modes: &[Mode], last_token: Option<u64>) -> LockRecord {
        let entry = |mode| {
            let json = r#"{"ticket":1,"client":1,"host":"h","pid":1,"lease_ms":1,"beat":0,"renewed":0,"since":0}"#;
            LockEntry { mode, ..serde_json::from_str(json).unwrap() }
        };
        LockRecord {
            last_token,
            entries: modes.iter().copied().map(entry).collect(),
            ..LockRecord::default()
        }
    }

    #[test]
    fn the_head_of_the_queue_is_granted_as_far_as_it_fits() {
        use Mode::{Exclusive, Permits, Shared};
        for (modes, granted) in [
            (&[Exclusive, Exclusive][..], 1),
            (&[Shared, Shared, Exclusive, Shared], 2),
            (&[Permits(2), Permits(2), Permits(2)], 2),
            (&[Permits(2), Permits(3)], 1),
            (&[Permits(2), Shared], 1),
        ] {
            assert_eq!(queue(modes, Some(0)).grant(Duration::ZERO), 0..granted, "{modes:?}");
        }
        assert_eq!(queue(&[Exclusive], None).grant(Duration::ZERO), 0..0);
    }

    #[test]
    fn tokens_are_reserved_up_to_the_first_stranger_and_granted_as_reserved() {
        let mut record = queue(&[Mode::Exclusive; 4], Some(0));
        record.entries[2].client = 2;
        record.grant(Duration::ZERO);
        record.reserve(|entry| entry.client == 1, Duration::ZERO);
        let reserved: Vec<_> = record.entries.iter().map(|entry| entry.reserved).collect();
        assert_eq!(reserved, [None, Some(2), None, None]);
        for token in [2, 900] {
            record.entries.remove(0);
            record.grant(Duration::from_micros(900));
            assert_eq!(record.entries[0].token, Some(token));
        }
    }

    #[test]
    fn tokens_rise_whatever_the_wall_clock_says() {
        let tokens = |wall| {
            let mut record = queue(&[Mode::Shared; 2], Some(50));
            record.grant(Duration::from_micros(wall));
            record.entries.iter().map(|entry| entry.token.unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(tokens(7), [51, 52]);
        assert_eq!(tokens(900), [900, 901]);
    }
}

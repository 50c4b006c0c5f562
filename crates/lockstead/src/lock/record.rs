//! A lock as it is stored: one record with its holders and its queue. Pure.

use std::{fmt, ops::Range, time::Duration};

use lockstead_core::{Result, seam::Record};
use serde::{Deserialize, Deserializer, Serialize};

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
    format: Format<2>,
    /// Counts writes, to tell a stale notification from a fresh one.
    pub writes: u64,
    /// No token in this record has been higher. Format 1 has `null` before the first.
    #[serde(deserialize_with = "or_zero")]
    pub last_token: u64,
    /// Counts the entries that were removed without their owners' word that they had stopped. A
    /// failover that undoes such a removal brings back somebody who may still be at work.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) removals: u64,
    /// In order of arrival, and so holders first.
    pub(super) entries: Vec<LockEntry>,
}

fn or_zero<'de, D: Deserializer<'de>>(number: D) -> Result<u64, D::Error> {
    Option::deserialize(number).map(Option::unwrap_or_default)
}

/// Starts the text of a record without entries. Its last token follows, in digits that sort.
const FREE_PREFIX: &str = r#"{"format":2,"free":""#;

/// The texts of the records without entries whose last token is below `token`.
pub(super) fn free_below(token: u64) -> Range<String> {
    FREE_PREFIX.to_owned()..format!("{FREE_PREFIX}{token:020}")
}

/// How long an entry that is kept counts as one that may have been released. Its keeper gives it up
/// far sooner, unless that has stopped.
pub(super) const KEPT_PATIENCE: Duration = Duration::from_secs(1);

/// How long to wait before looking again at a kept entry, after waiting this long.
pub(super) fn kept_pause(waited: Duration) -> Duration {
    (waited / 4).max(Duration::from_millis(1))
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
    /// Hashes of the requests by which its owner holds it, if it is detached and reentrant. Then
    /// `request` stands for the owner.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_hold_ms: Option<u64>,
    /// Whether its holder has gone, and it stays for a [minimum hold](super::minimum_hold).
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_placeholder: bool,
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
    /// The token that is [set aside](LockRecord::reserve) for a waiter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reserved: Option<u64>,
    /// The last of the tokens that a holder's process may grant by itself, while it keeps the lock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_through: Option<u64>,
    /// Whether its holder's release may return before the write that removes it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub releases_early: bool,
    /// Whether it is detached, and nothing shows yet that its token was above the floor.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unchecked: bool,
    /// Its process's shared fence record. That must go before another process removes the entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<u64>,
    /// A fence record of its own, once it has been armed. That must go before the entry does.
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

    /// Whether the grant with this token is its own, revoked or not.
    pub(super) fn has_token(&self, token: u64) -> bool {
        self.token_or_reserved()
            .is_some_and(|first| (first..=self.kept_through.unwrap_or(first)).contains(&token))
    }

    /// Whether it may stay for a moment after its holder's release has returned.
    pub(super) fn may_outlast_release(&self) -> bool {
        self.kept_through.is_some() || self.releases_early
    }

    /// Whether the grant with this token stands.
    pub(super) fn covers(&self, token: u64) -> bool {
        self.has_token(token) && !self.revoked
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

    pub(super) fn encode(&self) -> String {
        let Self { writes, last_token, .. } = self;
        if !self.entries.is_empty() {
            return encode(self);
        }
        format!(
            r#"{FREE_PREFIX}{last_token:020}","writes":{writes},"last_token":{last_token},"entries":[]}}"#
        )
    }

    /// A new token, which is not below `time` in microseconds.
    pub(super) fn next_token(&mut self, time: Duration) -> u64 {
        self.last_token = token_after(self.last_token, time);
        self.last_token
    }

    /// Grants the lock to the head of the queue for as long as it fits, and returns the places of
    /// the new holders. Nobody overtakes a waiter that does not fit.
    pub(super) fn grant(&mut self, token_time: Duration, wall: Duration) -> Range<usize> {
        let first = self.holders().count();
        let mut next = first;
        while let Some((holders, [head, ..])) = self.entries.split_at_checked(next)
            && head.mode.fits_beside(holders)
        {
            let token = head.reserved.unwrap_or_else(|| self.next_token(token_time));
            let head = &mut self.entries[next];
            head.token = Some(token);
            head.reserved = None;
            head.since = millis(wall);
            next += 1;
        }
        first..next
    }

    /// Sets tokens aside for the waiters, in their order. Once that is durable, a waiter needs only
    /// the news that those before it have left. It stops at a detached one, which no process would
    /// put back after a failover.
    pub(super) fn reserve(&mut self, wall: Duration) {
        let waiters = self.entries.iter_mut().filter(|entry| entry.token.is_none());
        for waiter in waiters.take_while(|waiter| waiter.request.is_none()) {
            if waiter.reserved.is_none() {
                self.last_token = token_after(self.last_token, wall);
                waiter.reserved = Some(self.last_token);
            }
        }
    }

    /// Gives the holder at `place` a token above `floor`, in place of one that nobody was told.
    pub(super) fn replace_token(&mut self, place: usize, floor: u64, wall: Duration) {
        self.last_token = self.last_token.max(floor);
        let token = self.next_token(wall);
        self.entries[place].token = Some(token);
        self.entries[place].kept_through = None;
        self.entries.iter_mut().for_each(|entry| entry.reserved = None);
    }
}

impl GrantRecord for LockRecord {
    fn fence_of(&mut self, token: u64) -> Option<&mut Option<u64>> {
        self.entries.iter_mut().find(|entry| entry.covers(token)).map(|holder| &mut holder.fence)
    }

    fn encode_next(&mut self) -> String {
        self.writes += 1;
        self.encode()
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
    Some(lock.encode())
}

#[cfg(test)]
mod tests {
    use super::*;

    const ZERO: Duration = Duration::ZERO;

    fn queue(modes: &[Mode], last_token: u64) -> LockRecord {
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
            assert_eq!(queue(modes, 0).grant(ZERO, ZERO), 0..granted, "{modes:?}");
        }
    }

    #[test]
    fn tokens_are_reserved_up_to_the_first_detached_waiter_and_granted_as_reserved() {
        let mut record = queue(&[Mode::Exclusive; 4], 0);
        record.entries[2].request = Some("r".into());
        record.grant(ZERO, ZERO);
        record.reserve(ZERO);
        let reserved: Vec<_> = record.entries.iter().map(|entry| entry.reserved).collect();
        assert_eq!(reserved, [None, Some(2), None, None]);
        for token in [2, 900] {
            record.entries.remove(0);
            record.grant(Duration::from_micros(900), ZERO);
            assert_eq!(record.entries[0].token, Some(token));
        }
    }

    #[test]
    fn only_a_record_without_entries_and_with_a_lower_token_counts_as_free() {
        for (last_token, is_free) in [(0, true), (99, true), (100, false), (1000, false)] {
            let record = queue(&[], last_token);
            assert_eq!(free_below(100).contains(&record.encode()), is_free, "{last_token}");
            assert_eq!(serde_json::from_str::<LockRecord>(&record.encode()).unwrap(), record);
        }
        assert!(!free_below(100).contains(&queue(&[Mode::Shared], 0).encode()));
    }

    #[test]
    fn tokens_rise_whatever_the_wall_clock_says() {
        let tokens = |wall| {
            let mut record = queue(&[Mode::Shared; 2], 50);
            record.grant(Duration::from_micros(wall), ZERO);
            record.entries.iter().map(|entry| entry.token.unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(tokens(7), [51, 52]);
        assert_eq!(tokens(900), [900, 901]);
    }
}

//! What a file knows about itself: its role, and where its history was taken over.

use std::time::Duration;

use lockstead_core::{Error, ErrorKind, Remedy, Result};
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};

use super::{
    entry::{Hash, History},
    log::{self, Head},
};
use crate::error::{SqlResult, damaged};

/// How much of the journal is kept, unless the store is told otherwise.
pub const DEFAULT_RETENTION: u64 = 128 << 20;

/// Every write reads the list, so it is kept short. A store that has missed more is a stranger.
const MAX_EPOCHS: usize = 64;

/// A follower reports at least every second, so one that has not for this long has stopped.
pub(super) const SILENCE: Duration = Duration::from_secs(10);

/// What a store is for. Only a primary takes writes and locks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It takes writes.
    #[default]
    Primary,
    /// It replays another store's journal.
    Replica(Following),
    /// It was the primary, and made way.
    Demoted {
        /// The [bid](Following::bid) of the replica that asked.
        successor: u64,
    },
    /// It is a copy to restore from.
    Backup {
        /// The checksum of its contents.
        checksum: String,
    },
}

impl Role {
    /// `primary`, `replica`, `demoted` or `backup`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Replica(_) => "replica",
            Self::Demoted { .. } => "demoted",
            Self::Backup { .. } => "backup",
        }
    }

    /// Refuses, unless this is a primary.
    pub fn check_writable(&self) -> Result<()> {
        let (what, advice) = match self {
            Self::Primary => return Ok(()),
            Self::Replica(_) => ("a replica", "use the primary, or promote this"),
            Self::Demoted { .. } => ("a demoted primary", "use its successor"),
            Self::Backup { .. } => ("a backup", "restore it first"),
        };
        let message = format!("this store is {what}, and takes neither writes nor locks; {advice}");
        Err(Error::new(ErrorKind::Denied, message).with_remedy(Remedy::UsePrimary))
    }
}

/// How a replica stands with its source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Following {
    /// The id under which it has asked its source to make way. It is drawn only then, so that a
    /// copy of the file is a rival like any other.
    pub bid: Option<u64>,
    /// Where the source is, if it is a file or a server.
    pub source: Option<String>,
    /// How far the source is known to have come.
    pub source_position: u64,
    /// When it was last heard from, as milliseconds since 1970.
    pub heard: u64,
    /// What keeps the replica from advancing at present.
    pub trouble: Option<String>,
    /// Why it is taken not to be a prefix of its source. Only a snapshot or a clean comparison ends that.
    pub divergence: Option<String>,
    /// Whether it has commits of its own that no hash has shown its source to have too.
    pub was_primary: bool,
}

impl Following {
    /// How long ago the source was last heard from, at a time on the wall clock.
    pub fn silence(&self, wall: Duration) -> Duration {
        Duration::from_secs(wall.saturating_sub(Duration::from_millis(self.heard)).as_secs())
    }

    /// Why the replica is unhealthy at a time on the wall clock, if it is.
    pub fn complaint(&self, wall: Duration) -> Option<String> {
        let silence = || "it has not heard from its source lately; is the follower running?".into();
        self.divergence
            .clone()
            .or(self.trouble.clone())
            .or_else(|| (self.silence(wall) >= SILENCE).then(silence))
    }
}

/// The stretch of a history that one primary wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Epoch {
    pub number: u64,
    /// The last position that it took over.
    pub after: u64,
    /// Random. It is added to a position to make a revision, so that none from a lost history recurs.
    pub offset: u64,
    /// A restored copy is often only a drill, and has replaced nobody.
    pub is_restore: bool,
}

/// The record of the file's own standing, which is never replicated.
#[derive(Serialize, Deserialize)]
pub(crate) struct Local {
    pub role: Role,
    pub epochs: Vec<Epoch>,
    pub retained_bytes: u64,
}

impl Default for Local {
    fn default() -> Self {
        let role = Role::Primary;
        let epochs = vec![Epoch::default()];
        Self { role, epochs, retained_bytes: DEFAULT_RETENTION }
    }
}

impl Local {
    pub(crate) fn read(connection: &Connection) -> SqlResult<Self> {
        let json: Option<String> = connection
            .prepare_cached("SELECT value FROM records WHERE namespace = '' AND key = 'standing'")?
            .query_row([], |row| row.get(0))
            .optional()?;
        let local = json.map(|json| serde_json::from_str(&json)).transpose();
        Ok(local.map_err(|e| damaged("the role", e))?.unwrap_or_default())
    }

    pub(crate) fn write(&self, connection: &Connection) -> SqlResult<()> {
        connection
            .prepare_cached(
                "INSERT INTO records VALUES ('', 'standing', 0, ?)
                 ON CONFLICT DO UPDATE SET value = excluded.value",
            )?
            .execute([serde_json::json!(self).to_string()])?;
        Ok(())
    }

    fn epoch_at(&self, position: u64) -> Epoch {
        self.epochs.iter().rfind(|epoch| epoch.after < position).copied().unwrap_or_default()
    }

    /// The revision or version of what the entry at `position` wrote.
    pub(crate) fn revision_at(&self, position: u64) -> i64 {
        position.wrapping_add(self.epoch_at(position).offset).cast_signed()
    }

    /// The position of the entry that wrote a revision, if that is of this history.
    pub(crate) fn position_of(&self, revision: u64) -> Option<u64> {
        let positions = self.epochs.iter().filter_map(|epoch| revision.checked_sub(epoch.offset));
        positions.filter(|at| self.revision_at(*at).cast_unsigned() == revision).min()
    }

    pub(crate) fn begin_epoch(&mut self, after: u64, offset: u64, is_restore: bool) {
        let number = self.epoch_at(u64::MAX).number + 1;
        self.epochs.push(Epoch { number, after, offset, is_restore });
        self.epochs.drain(..self.epochs.len().saturating_sub(MAX_EPOCHS));
    }
}

/// Where a store stands. One that has never been written to is a primary at position 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Standing {
    /// What it is for.
    pub role: Role,
    /// Which stores it is related to.
    pub history: History,
    /// The position of its last entry.
    pub position: u64,
    /// The hash there.
    pub hash: Hash,
    /// The earliest position that its journal can be read from.
    pub reaches_back_to: u64,
    epochs: Vec<Epoch>,
}

impl Standing {
    pub(crate) fn read(connection: &Connection) -> SqlResult<Self> {
        let Local { role, epochs, .. } = Local::read(connection)?;
        let Head { position, hash, .. } = Head::read(connection)?;
        let history = log::history(connection)?;
        let reaches_back_to = log::reaches_back_to(connection)?;
        Ok(Self { role, history, position, hash, reaches_back_to, epochs })
    }

    /// How many promotions and restores its history has been through.
    pub fn epoch(&self) -> u64 {
        self.epochs.last().map_or(0, |epoch| epoch.number)
    }

    /// The ids of its last epochs, oldest first. That of a store's first is 0, and the others are random.
    pub fn epoch_ids(&self) -> impl DoubleEndedIterator<Item = u64> {
        self.epochs.iter().map(|epoch| epoch.offset)
    }

    /// How its history stood at an earlier position, which had this hash, as a primary without a journal.
    #[must_use]
    pub fn at(&self, position: u64, hash: Hash) -> Self {
        let begun = self.epochs.iter().filter(|epoch| epoch.number == 0 || epoch.after < position);
        Self {
            role: Role::Primary,
            history: self.history,
            position,
            hash,
            reaches_back_to: position,
            epochs: begun.copied().collect(),
        }
    }

    /// Whether a promotion took this store's history over from the epoch that `other` is in.
    pub fn has_replaced(&self, other: &Self) -> bool {
        self.epochs
            .windows(2)
            .any(|pair| pair.first() == other.epochs.last() && !pair[1].is_restore)
    }

    /// What it follows, if it is a replica.
    pub fn following(&self) -> Option<&Following> {
        if let Role::Replica(following) = &self.role { Some(following) } else { None }
    }

    /// How many commits a replica was behind when it last heard from its source.
    pub fn lag(&self) -> Option<u64> {
        Some(self.following()?.source_position.saturating_sub(self.position))
    }

    /// The last position that two stores of one history can have in common. It needs no journal,
    /// and so finds a fork however old.
    pub fn shared_with(&self, other: &Self) -> u64 {
        let end = |standing: &Self, epoch: &Epoch| {
            let mut from_there = standing.epochs.iter().skip_while(|own| *own != epoch);
            from_there.next()?;
            Some(from_there.next().map_or(standing.position, |next| next.after))
        };
        let shared = |epoch| Some(end(self, epoch)?.min(end(other, epoch)?));
        self.epochs.iter().rev().find_map(shared).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn local(takeovers: &[(u64, u64)]) -> Local {
        let mut local = Local::default();
        takeovers.iter().for_each(|(after, offset)| local.begin_epoch(*after, *offset, false));
        local
    }

    #[test]
    fn histories_are_shared_up_to_where_either_was_taken_over() {
        let at = |position, takeovers: &[_]| Standing {
            position,
            epochs: local(takeovers).epochs,
            ..Standing::default()
        };
        for (a, b, shared) in [
            (at(5, &[]), at(9, &[]), 5),
            (at(9, &[]), at(20, &[(7, 100)]), 7),
            (at(6, &[]), at(20, &[(7, 100)]), 6),
            (at(9, &[(7, 200)]), at(20, &[(7, 100)]), 7),
            (at(15, &[(7, 100)]), at(20, &[(7, 100), (12, 300)]), 12),
        ] {
            assert_eq!((a.shared_with(&b), b.shared_with(&a)), (shared, shared));
        }
    }

    #[test]
    fn a_revision_leads_back_to_its_position() {
        let local = local(&[(7, 1000)]);
        assert_eq!([7, 8].map(|position| local.revision_at(position)), [7, 1008]);
        assert_eq!([7, 1008].map(|revision| local.position_of(revision)), [Some(7), Some(8)]);
        assert_eq!(local.position_of(8), None);
    }
}

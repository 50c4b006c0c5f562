//! Putting entries back in order.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use lockstead_core::{Error, ErrorKind, Result, time::Clock};
use lockstead_sqlite::journal::Replayed;

use super::{Entry, Following, Journal, Role, Standing};
use crate::{context::millis, store::Store};

/// What became of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// It is durably in the replica.
    Applied,
    /// It waits for earlier ones, or for a flush.
    Buffered,
    /// The replica or the buffer has it already.
    Duplicate,
    /// It is from another history than the replica's, which now reports itself unhealthy.
    Forked,
}

/// How a replica stands after a [flush](JournalBuffer::flush).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flushed {
    /// The position of its last entry.
    pub position: u64,
    /// The positions that it needs next, if later entries are waiting for them. Fetch those; until
    /// they come, the replica reports itself unhealthy.
    pub gap: Option<Range<u64>>,
    /// Whether the next entry did not continue its history. The buffer has then been emptied.
    pub is_forked: bool,
}

/// Takes a source's entries in any order, and applies them to a replica in theirs. It never skips
/// one, and its position is the replica's own, so it survives a restart.
pub struct JournalBuffer {
    journal: Journal,
    clock: Arc<dyn Clock>,
    waiting: BTreeMap<u64, Arc<Entry>>,
    bytes: usize,
    capacity: usize,
    /// No later than the replica's, which another process may have advanced.
    position: u64,
    source_position: u64,
    has_seen_fork: bool,
    /// Whether the source itself has said how far it is, which after a restore is less than before.
    has_source_spoken: bool,
    /// What is wrong with the source itself, which makes its replica no better.
    source_trouble: Option<String>,
}

impl std::fmt::Debug for JournalBuffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("JournalBuffer").finish_non_exhaustive()
    }
}

/// The role of a store that follows `source` from now on.
pub(super) fn new_replica(standing: &Standing, source: Option<String>, heard: u64) -> Role {
    let was_primary = standing.role == Role::Primary && standing.position > 0;
    let mut following = standing.following().cloned().unwrap_or(Following {
        heard,
        was_primary,
        ..Following::default()
    });
    if following.source != source {
        following.source = source;
        following.source_position = 0;
        following.bid = None;
    }
    Role::Replica(following)
}

impl JournalBuffer {
    /// How many bytes of entries may wait, unless it is told otherwise.
    pub const DEFAULT_CAPACITY: usize = 32 << 20;

    /// A buffer in front of a replica. An empty store becomes one, and any other is refused.
    pub async fn open(replica: &Store) -> Result<Self> {
        let heard = millis(replica.clock().wall());
        let become_replica = move |own: &Standing| match &own.role {
            Role::Replica(_) => Ok(own.role.clone()),
            _ if own.position == 0 => Ok(new_replica(own, None, heard)),
            _ => Err(Error::invalid("the store holds data, and is no replica; use a new file")),
        };
        let position = replica.journal()?.change_role(become_replica).await?.position;
        Self::at(replica, position)
    }

    pub(super) fn at(replica: &Store, position: u64) -> Result<Self> {
        Ok(Self {
            journal: replica.journal()?,
            clock: replica.clock(),
            waiting: BTreeMap::new(),
            bytes: 0,
            capacity: Self::DEFAULT_CAPACITY,
            position,
            source_position: 0,
            has_seen_fork: false,
            has_source_spoken: false,
            source_trouble: None,
        })
    }

    /// Lets this many bytes of entries wait. The one that is needed next is always taken.
    #[must_use]
    pub fn capacity(self, bytes: usize) -> Self {
        Self { capacity: bytes, ..self }
    }

    /// Notes that the source has come at least this far, for the replica's lag.
    pub fn expect(&mut self, position: u64) {
        self.source_position = self.source_position.max(position);
    }

    /// Notes how the source says that it stands.
    pub(super) fn hear(&mut self, position: u64, trouble: Option<String>) {
        self.source_position = position;
        self.source_trouble = trouble;
        self.has_source_spoken = true;
    }

    /// Takes an entry, and applies it, with any that waited for it, if it is the next.
    pub async fn push(&mut self, entry: Entry) -> Result<Verdict> {
        let position = entry.position();
        let hash = entry.hash();
        let verdict = self.hold(entry).await?;
        if verdict == Verdict::Duplicate {
            return Ok(verdict);
        }
        let flushed = self.flush().await?;
        // Another process may have put a different entry in its place.
        let is_in = position <= flushed.position
            && (!flushed.is_forked || self.journal.hash_at(position).await? == Some(hash));
        Ok(match verdict {
            Verdict::Buffered if is_in => Verdict::Applied,
            _ if flushed.is_forked => Verdict::Forked,
            _ => verdict,
        })
    }

    /// Takes an entry and leaves it for the next [`flush`](Self::flush), so that many share one
    /// write. If there is no room, the error is [`Busy`](ErrorKind::Busy) and the entry must come again.
    pub async fn hold(&mut self, entry: Entry) -> Result<Verdict> {
        let position = entry.position();
        let known = match self.waiting.get(&position) {
            Some(waiting) => Some(waiting.hash()),
            // One that is too old to be compared can do no harm.
            None if position <= self.position => {
                Some(self.journal.hash_at(position).await?.unwrap_or(entry.hash()))
            }
            None => None,
        };
        if let Some(known) = known {
            self.has_seen_fork |= known != entry.hash();
            return Ok(if known == entry.hash() { Verdict::Duplicate } else { Verdict::Forked });
        }
        self.expect(position);
        if self.bytes + entry.footprint() > self.capacity && position != self.position + 1 {
            let next = self.position + 1;
            let fault =
                format!("the journal buffer is full; flush it, and fetch from entry {next}");
            return Err(Error::new(ErrorKind::Busy, fault));
        }
        self.bytes += entry.footprint();
        self.waiting.insert(position, entry.into());
        Ok(Verdict::Buffered)
    }

    /// Applies the entries that follow the replica's position without a gap, in one transaction with
    /// that position. It also tells the replica that its source has been heard from.
    pub async fn flush(&mut self) -> Result<Flushed> {
        loop {
            let flushed = self.flush_run().await?;
            // Another process may have filled the gap.
            if self.waiting.keys().next().is_none_or(|first| *first > self.position + 1) {
                return Ok(flushed);
            }
        }
    }

    /// Leaves alone what waits behind a gap, which may be much.
    async fn flush_run(&mut self) -> Result<Flushed> {
        let mut entries = Vec::new();
        let mut reached = self.position;
        for (position, entry) in &self.waiting {
            if *position > reached + 1 {
                break;
            }
            reached = reached.max(*position);
            entries.push(entry.clone());
        }
        let later = self.waiting.keys().nth(entries.len()).copied();
        let has_seen_fork = self.has_seen_fork;
        let source_position = self.source_position;
        let heard = millis(self.clock.wall());
        let before = self.position;
        let source_trouble = self.source_trouble.clone();
        let has_source_spoken = self.has_source_spoken;
        let replay =
            self.journal.replay(entries, move |following, Replayed { position, is_forked }| {
                let known = if has_source_spoken { 0 } else { following.source_position };
                following.source_position = known.max(source_position);
                following.heard = heard;
                following.was_primary &= position == before;
                if is_forked || has_seen_fork {
                    following.divergence =
                        Some(format!("it was sent entries of another history at {position}"));
                }
                let is_stuck = position == before && position < following.source_position;
                let gap = gap_after(position, later).map(|gap| {
                    format!("entries {} to {} have not arrived", gap.start, gap.end - 1)
                });
                following.trouble =
                    gap.or(source_trouble).or(following.trouble.take().filter(|_| is_stuck));
            });
        let replayed = replay.await?;
        self.position = replayed.position;
        self.has_seen_fork = false;
        let done = if replayed.is_forked { u64::MAX } else { reached };
        for (_, entry) in self.waiting.extract_if(..=done, |_, _| true) {
            self.bytes -= entry.footprint();
        }
        let gap = gap_after(self.position, self.waiting.keys().next().copied());
        Ok(Flushed { position: self.position, gap, is_forked: replayed.is_forked })
    }
}

fn gap_after(position: u64, later: Option<u64>) -> Option<Range<u64>> {
    later.map(|later| position + 1..later).filter(|gap| !gap.is_empty())
}

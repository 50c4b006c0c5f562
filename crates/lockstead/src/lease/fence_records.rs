//! How the store comes to refuse a deposed holder's writes.
//!
//! Every fenced commit requires a fence record, and whoever removes the holder deletes that first.
//! Most commits use their process's [shared](super::shared_fence) record. Any other *arms* its fence:
//! it creates a record with a fresh id, and enters that id in the record of its grant.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use lockstead_core::{
    Error, Result,
    seam::{Commit, Durability, Record, RecordWrite, WriteOutcome},
};
use serde::{Deserialize, Serialize};

use super::{CurrentFence, Fence, LeaseId, shared_fence::is_unused};
use crate::context::{
    Backoff, BatchedRecords, Context, Format, Freshness, decode, durable_write, id_from,
};

/// The keys of all fence records lie between these.
pub(crate) const FENCE_KEYS: [&str; 2] = ["fence/", "fence0"];

const PAGE: usize = 512;
const DELETIONS_AT_ONCE: usize = 32;

/// A record that says which grants stand: a lock's, or a run's.
pub(crate) trait GrantRecord: Send {
    /// Where the grant with this token keeps the id of its fence record, if the grant stands.
    fn fence_of(&mut self, token: u64) -> Option<&mut Option<u64>>;

    /// The record's text for one more write.
    fn encode_next(&mut self) -> String;
}

/// Reads the record of any kind of lease. It is passed in, since those kinds are defined above.
pub(crate) type DecodeGrants = fn(&LeaseId, &Record) -> Result<Box<dyn GrantRecord>>;

/// Says whose a fence record is, so that one left behind can be swept.
#[derive(Serialize, Deserialize)]
struct FenceRecord {
    format: Format,
    lock: LeaseId,
    token: u64,
}

pub(super) fn key(id: u64) -> String {
    format!("{}{id:x}", FENCE_KEYS[0])
}

pub(super) fn id_of(key: &str) -> Option<u64> {
    u64::from_str_radix(key.strip_prefix(FENCE_KEYS[0])?, 16).ok()
}

/// How one attempt to arm a fence ended.
enum Arming {
    Armed(u64),
    Refused,
    /// Try again, with a read that is this fresh.
    Again(Freshness),
}

/// The fence records of one namespace.
#[derive(Clone)]
pub(crate) struct FenceRecords {
    pub(super) context: Context,
    pub(super) batched: BatchedRecords,
    pub(crate) current: Arc<CurrentFence>,
    /// Held while the shared record is being created.
    pub(super) creating: Arc<tokio::sync::Mutex<()>>,
    decode_grants: DecodeGrants,
}

impl FenceRecords {
    pub(crate) fn new(
        context: Context,
        batched: BatchedRecords,
        decode_grants: DecodeGrants,
    ) -> Self {
        Self { context, batched, current: Arc::default(), creating: Arc::default(), decode_grants }
    }

    /// The key of a fence's own record.
    pub(super) async fn arm(&self, fence: &Fence) -> Result<String> {
        // The deadline covers the wait for another task that is arming it.
        let arm = fence.use_own()?.get_or_try_init(|| Box::pin(self.arm_anew(fence)));
        match tokio::time::timeout(self.context.timeout, arm).await {
            Ok(armed) => armed.copied().map(key),
            Err(_) => Err(Error::unavailable("the store did not answer; nothing was written")),
        }
    }

    /// Rides out lost replies and failovers, since the caller's write has not been sent yet.
    async fn arm_anew(&self, fence: &Fence) -> Result<u64> {
        let mut created = None;
        let mut freshness = Freshness::Peek;
        let mut backoff = Backoff::after_failure();
        loop {
            match self.try_to_arm(fence, &mut created, freshness).await {
                Ok(Arming::Armed(id)) => return Ok(id),
                Ok(Arming::Refused) => return Err(Commit::fence_refused()),
                Ok(Arming::Again(next)) => freshness = next,
                Err(error) if error.is_transient() => {
                    self.context.timer.sleep(backoff.next_pause()).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// A fence record that is `created` and ends up unused is left for the sweep.
    async fn try_to_arm(
        &self,
        fence: &Fence,
        created: &mut Option<u64>,
        freshness: Freshness,
    ) -> Result<Arming> {
        // A peek is enough to write upon, but not to conclude anything from.
        let conclude = |arming| match freshness {
            Freshness::Linearizable => Ok(arming),
            _ => Ok(Arming::Again(Freshness::Linearizable)),
        };
        let stored = match freshness {
            Freshness::Peek => self.batched.peek(fence.lease().key()).await?,
            _ => self.context.records().fetch(&fence.lease().key(), freshness).await?,
        };
        let Some(stored) = stored else { return conclude(Arming::Refused) };
        let mut grants = (self.decode_grants)(fence.lease(), &stored)?;
        let entry = match grants.fence_of(fence.token()) {
            Some(entry @ None) => entry,
            Some(Some(id)) => return conclude(Arming::Armed(*id)),
            None => return conclude(Arming::Refused),
        };
        let id = match *created {
            Some(id) => id,
            None => *created.insert(self.create(fence).await?),
        };
        *entry = Some(id);
        let write = RecordWrite {
            key: stored.key,
            expect: Some(stored.version),
            or_within: None,
            value: grants.encode_next(),
            durability: Durability::Durable,
            notify: Vec::new(),
        };
        Ok(match self.batched.write(write).await? {
            WriteOutcome::Applied(_) => Arming::Armed(id),
            WriteOutcome::Conflict => Arming::Again(Freshness::Peek),
        })
    }

    pub(super) fn new_id(&self) -> u64 {
        id_from(self.context.timer.clock.random())
    }

    async fn create(&self, fence: &Fence) -> Result<u64> {
        let record =
            FenceRecord { format: Format, lock: fence.lease().clone(), token: fence.token() };
        loop {
            let id = self.new_id();
            if self.batched.write(durable_write(&key(id), None, &record)).await?
                != WriteOutcome::Conflict
            {
                return Ok(id);
            }
        }
    }

    /// Makes the store refuse every write under a fence record from now on.
    pub(crate) async fn delete(&self, id: u64) -> Result<()> {
        self.current.retire(id);
        self.batched.delete(key(id)).await
    }

    /// Ends every fence of something whose own record can no longer say which those are.
    pub(crate) async fn delete_all_of(&self, id: &LeaseId) -> Result<()> {
        let records = self.context.records();
        let mut fences = records.between(FENCE_KEYS, PAGE);
        while let Some(record) = fences.try_next().await? {
            if decode(&record).is_ok_and(|FenceRecord { lock, .. }| lock == *id) {
                records.delete(&record.key).await?;
            }
        }
        Ok(())
    }

    /// Deletes the fence records that no grant names. One that cannot be read is left alone, and so
    /// is a shared one that is `named` or younger than `idle`.
    pub(crate) async fn delete_strays(&self, named: &HashSet<u64>, idle: Duration) -> Result<()> {
        let sweep = async |record: Record| match id_of(&record.key) {
            Some(id) if is_unused(&record, named, self.context.timer.wall(), idle) => {
                self.delete(id).await
            }
            _ => self.delete_if_stray(record).await,
        };
        let fences = self.context.records().between(FENCE_KEYS, PAGE);
        fences.try_for_each_concurrent(DELETIONS_AT_ONCE, &sweep).await
    }

    async fn delete_if_stray(&self, record: Record) -> Result<()> {
        let records = self.context.records();
        let Ok(FenceRecord { lock, token, .. }) = decode(&record) else { return Ok(()) };
        if let Some(stored) = records.fetch(&lock.key(), Freshness::Linearizable).await? {
            let Ok(mut grants) = (self.decode_grants)(&lock, &stored) else { return Ok(()) };
            // A holder without a fence may be about to enter this one.
            let is_its = |own: &mut Option<u64>| own.is_none_or(|id| key(id) == record.key);
            if grants.fence_of(token).is_some_and(is_its) {
                return Ok(());
            }
        }
        records.delete_at(&record.key, record.version).await.map(drop)
    }
}

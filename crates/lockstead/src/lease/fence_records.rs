//! How the store comes to refuse a deposed holder's writes.
//!
//! A holder's first fenced write *arms* its fence: it creates a fence record with a fresh id, and
//! enters that id in the record of its grant. Every fenced commit requires the fence record, and
//! whoever removes the holder deletes it first. A holder that never writes pays for none of this.

use futures_util::TryStreamExt;
use lockstead_core::{
    Error, Result,
    seam::{Commit, Durability, Record, RecordWrite, WriteOutcome},
};
use serde::{Deserialize, Serialize};

use super::{Fence, LeaseId};
use crate::context::{Backoff, Context, Format, Freshness, decode, random_id};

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

fn key(id: u64) -> String {
    format!("{}{id:x}", FENCE_KEYS[0])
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
    context: Context,
    decode_grants: DecodeGrants,
}

impl FenceRecords {
    pub(crate) fn new(context: Context, decode_grants: DecodeGrants) -> Self {
        Self { context, decode_grants }
    }

    /// The key of the record that a commit under a fence must require.
    pub(crate) async fn arm(&self, fence: &Fence) -> Result<String> {
        let here = &self.context.namespace;
        if fence.namespace() != here {
            return Err(Error::invalid(format!(
                "the fence is from a lock of {}, so it cannot guard a write to {here}",
                fence.namespace()
            )));
        }
        // The deadline covers the wait for another task that is arming it.
        let arm = fence.armed().get_or_try_init(|| Box::pin(self.arm_anew(fence)));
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
        let records = self.context.records();
        // A peek is enough to write upon, but not to conclude anything from.
        let conclude = |arming| match freshness {
            Freshness::Linearizable => Ok(arming),
            _ => Ok(Arming::Again(Freshness::Linearizable)),
        };
        let Some(stored) = records.fetch(&fence.lease().key(), freshness).await? else {
            return conclude(Arming::Refused);
        };
        let mut grants = (self.decode_grants)(fence.lease(), &stored)?;
        let entry = match grants.fence_of(fence.token()) {
            Some(entry @ None) => entry,
            Some(Some(id)) => return conclude(Arming::Armed(*id)),
            None => return conclude(Arming::Refused),
        };
        let Some(id) = *created else {
            let id = random_id();
            let lock = fence.lease().clone();
            let record = FenceRecord { format: Format, lock, token: fence.token() };
            if records.create(&key(id), &record).await? != WriteOutcome::Conflict {
                *created = Some(id);
            }
            // The grant's record may have changed meanwhile, and looking is cheaper than a failed write.
            return Ok(Arming::Again(Freshness::Peek));
        };
        *entry = Some(id);
        let write = RecordWrite {
            key: stored.key,
            expect: Some(stored.version),
            value: grants.encode_next(),
            durability: Durability::Durable,
            notify: Vec::new(),
        };
        Ok(match records.write(write).await? {
            WriteOutcome::Applied(_) => Arming::Armed(id),
            WriteOutcome::Conflict => Arming::Again(Freshness::Peek),
        })
    }

    /// Makes the store refuse every write under a fence from now on.
    pub(crate) async fn delete(&self, id: u64) -> Result<()> {
        self.context.records().delete(&key(id)).await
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

    /// Deletes the fence records that no grant names. One that cannot be read is left alone.
    pub(crate) async fn delete_strays(&self) -> Result<()> {
        let fences = self.context.records().between(FENCE_KEYS, PAGE);
        fences.try_for_each_concurrent(DELETIONS_AT_ONCE, |one| self.delete_if_stray(one)).await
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
